"""`score`, and `--by` on images and stores."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import RELEASE_DIRECTORY, SMALL_SPEC, make_texture, run_cli, save_image, write_manifest
from synthetic_features import make_specimens

import daskgraphtex as dgt

SHAPE = (96, 96)
RULE_KEYS = "pooling shift scale slope intercepts threshold"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A store and a model of tiles, and new images with a class that the model lacks and three leaked images."""
    directory = tmp_path_factory.mktemp("score")
    for kind, label in ((0, "ash"), (4, "elm")):
        for seed in range(5):
            save_image(directory / f"images/{label}/{seed}.png", make_texture(seed, kind, (144, 96))[:96])
            save_image(directory / f"new/{label}/{seed}.png", make_texture(seed + 10, kind, SHAPE))
    save_image(directory / "new/fir/0.png", np.tile(np.uint8([0, 0, 250]), (96, 32)))
    shutil.copy(directory / "images/ash/0.png", directory / "new/ash/same.png")
    save_image(directory / "new/elm/resaved.jpg", np.rot90(make_texture(1, 4, (144, 96))[:96]), quality=90)
    save_image(directory / "new/elm/shifted.png", make_texture(2, 4, (144, 96))[40:136])
    dgt.extract(directory / "images", directory / "store.zarr", SMALL_SPEC, tile_size=48)
    run_cli("train", "store.zarr", "m.npz", "--no-augment", "--positive", "elm", "--sensitivity", 0.9, cwd=directory)
    return directory


def test_training_images_are_not_counted_and_an_unknown_class_is_wrong(directory):
    dgt.extract(directory / "new", directory / "new.zarr", SMALL_SPEC, tile_size=48)
    for images in ("new", "new.zarr"):
        summary = json.loads(run_cli("score", "m.npz", images, "--by", "parent", "--json", cwd=directory).stdout)
        reasons = ("used in training", "duplicate of a training image", "overlaps a training image")
        assert summary["left_out"] == dict.fromkeys(reasons, 4)
        assert (summary["rows"], summary["per_class"]["fir"]["recall"], summary["positive"]) == (11, 0, "elm")
        assert summary["per_class"]["ash"]["recall"] == 1
        assert 4 <= summary["unfamiliar"] < 12
        assert "The model lacks fir, so 4 rows count as wrong; 4 of them" in " ".join(summary["notes"])
    for images in ("images", "store.zarr"):
        assert "used in training" in run_cli("score", "m.npz", images, cwd=directory, exit_code=2).stderr


def test_training_rows_of_an_array_are_not_counted():
    features = make_specimens(0, 20, 3, 3)
    result = dgt.score(dgt.train(features[:30]), features)
    assert (result.rows, result.left_out) == (30, {"used in training": 30})


def test_a_released_model_says_that_it_cannot_check_its_training_images():
    model = dgt.load_model(next((RELEASE_DIRECTORY / "models").glob("lda.*")))
    images = RELEASE_DIRECTORY / "images"
    result, table = dgt.score(model, images), model.predict(images).query("error == ''").set_index("image")
    assert result.predictions.predicted.tolist() == table.label[result.predictions.image].tolist()
    assert "records nothing of its training images" in result.notes[0]


def test_predict_points_to_score_only_for_labelled_images(directory):
    labelled, unlabelled = (run_cli("predict", "m.npz", name, cwd=directory).stderr for name in ("new", "new/ash"))
    assert "run score" in labelled
    assert "run score" not in unlabelled
    assert "%" not in labelled


def test_predict_pools_by_a_column_of_a_manifest_and_reports_failures(directory):
    (directory / "empty.png").touch()
    paths = ["new/ash/0.png", "new/elm/0.png", "new/ash/1.png", "empty.png"]
    write_manifest(directory / "cases.csv", path=paths, patient=["a", "b", "a", "c"])
    for _ in range(2):  # the second run replaces the table
        run_cli("predict", "m.npz", "cases.csv", "--by", "patient", "-o", "answers.csv", cwd=directory, exit_code=3)
    table = pd.read_csv(directory / "answers.csv", keep_default_na=False)
    expected = [["a", "ash", 8, ""], ["b", "elm", 4, ""], ["c", "", 0, "empty file"]]
    assert table[["patient", "label", "rows", "error"]].to_numpy().tolist() == expected
    assert table.deciding_image_1[1].startswith("new/elm/0.png#")


def test_an_evaluation_by_parent_is_exported_stored_and_reported(directory):
    for by in ([], ["--by", "parent"]):
        run_cli("evaluate", "store.zarr", "--positive", "elm", *by, "--predictions", "held-out.csv", cwd=directory)
    table = pd.read_csv(directory / "held-out.csv")
    assert (len(table), set(table.rows)) == (10, {4})
    assert ((table.probability_elm > 0.5) == (table.label == "elm")).all()
    assert dgt.results(directory / "store.zarr").rows.tolist() == [40, 10]
    dgt.write_report(directory / "store.zarr", directory / "report.html", thumbnails=False)


def test_the_stored_names_of_rules_and_training_images_are_pinned_and_validated(directory, tmp_path):
    arrays = dict(np.load(directory / "m.npz"))
    keys = json.loads(arrays["model"].tobytes())
    assert set(keys["row_rule"]) == set(keys["specimen_class_rule"]) == set(RULE_KEYS.split())
    assert set(keys["row_rule"]["pooling"]) == {"fraction", "background"}
    for name in ("files", "features", "groups", "sketches"):
        np.savez(tmp_path / "damaged.npz", **arrays | {f"training.{name}": np.zeros(3, np.uint8)})
        with pytest.raises(dgt.Refused, match=f'"training.{name}" should hold'):
            dgt.load_model(tmp_path / "damaged.npz")


def test_a_number_is_scored_from_a_manifest(directory, tmp_path):
    for name in ("images", "new"):
        paths = [f"{name}/{label}/{seed}.png" for label in ("ash", "elm") for seed in range(5)]
        write_manifest(directory / f"{name}.csv", path=paths, grain=[1.5] * 5 + [4.5] * 5, part=[*"aabbcddeef"])
    dgt.extract(directory / "images.csv", tmp_path / "store.zarr", SMALL_SPEC)
    model = dgt.train(tmp_path / "store.zarr", target="grain", augment=False)
    result = dgt.score(model, directory / "new.csv", by="part")
    assert result.predictions.value.tolist() == [1.5] * 3 + [4.5] * 3
    assert result.r2 > 0.9
    with pytest.raises(dgt.Refused, match="no such column"):
        dgt.score(model, directory / "new")
