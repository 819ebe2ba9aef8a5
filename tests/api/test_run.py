"""`run` of images: from a directory to a model, whatever the directory holds."""

import json
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import (
    make_collection,
    make_texture,
    run_cli,
    run_cli_process,
    save_image,
    snapshot_directory,
    write_manifest,
)

import daskgraphtex as dgt


@pytest.mark.slow
def test_run_prints_a_predict_command_that_works(images, tmp_path):
    (images / "oak/empty.png").touch()
    shutil.copy(images / "ash/000.png", images / "ash/copy.png")
    summary = run_cli_process("run", "images", "-o", "my results", cwd=tmp_path, exit_code=3).stdout
    assert {path.name for path in (tmp_path / "my results").iterdir()} == {
        *("features.zarr", "report.html", "model.npz", "job.toml")
    }
    for expected in (
        "100.0% on held-out",
        "majority baseline is 36.0%",
        "linear discriminant analysis on",
        "1 image failed; 1 set of duplicates",
    ):
        assert expected in summary
    save_image(tmp_path / "NEW_IMAGES/a.png", make_texture(50, 2))
    save_image(tmp_path / "NEW_IMAGES/b.png", np.tile(np.uint8([0, 255]), (40, 24)))
    result = run_cli(*shlex.split(summary.splitlines()[-1].partition("daskgraphtex")[2]), "--json", cwd=tmp_path)
    oak, stripes = json.loads(result.stdout)
    assert oak["label"] == "oak"
    assert stripes["novelty"] > 3 * oak["novelty"] > 0
    assert "2 rows: " in result.stderr
    assert "Most novel: b.png" in result.stderr


@pytest.mark.slow
def test_job_file_repeats_the_run_and_is_never_overwritten_once_edited(tmp_path, monkeypatch):
    make_collection(tmp_path / 'a "b"', "xy", images_per_class=3)
    monkeypatch.chdir(tmp_path)
    dgt.run('a "b"', tiles="1x2", range="0:200")
    first = dgt.run('a "b"', descriptors="lbp")  # the tiles and the range persist
    directory = tmp_path / 'a "b"-results'
    shutil.rmtree(directory / "features.zarr")
    repeated = dgt.run(directory / "job.toml")
    assert (repeated.extraction.rows, repeated.lines()) == (12, first.lines())
    assert dgt.info(repeated.store)["descriptors"]["lbp"]["settings"]["reading_range"] == [0, 200]

    make_collection(tmp_path / 'other/a "b"', "xy", images_per_class=2)
    with pytest.raises(dgt.Refused, match="holds the results of"):
        dgt.run('other/a "b"')
    (directory / "job.toml").write_text((directory / "job.toml").read_text() + "# edited\n")
    before = snapshot_directory(directory)
    with pytest.raises(dgt.Refused, match="left as it is"):
        dgt.run('a "b"')
    assert snapshot_directory(directory) == before


@pytest.mark.parametrize("name", ["model.npz", "report.html", "job.toml"])
def test_existing_user_files_are_refused_before_any_work(name, images, tmp_path):
    (tmp_path / name).write_text("user data")
    with pytest.raises(dgt.Refused, match="left as it is"):
        dgt.run(images, output=tmp_path)
    assert not (tmp_path / "features.zarr").exists()


@pytest.mark.slow
def test_without_labels_the_manifest_can_be_filled_in_and_run(tmp_path):
    for seed in range(12):
        save_image(tmp_path / f"images/={'abcdefghijkl'[seed]}.png", make_texture(seed, seed % 2 * 8))
    outcome = dgt.run(tmp_path / "images", output=tmp_path / "out")
    assert (outcome.evaluations, len(outcome.audit.clusters)) == ([], 2)
    assert "there are no labels" in outcome.lines()[0]
    assert dgt.run(outcome.to_label).to_label == outcome.to_label
    table = pd.read_csv(outcome.to_label)
    table.assign(label=[f"k{ord(path[-5]) % 2}" * (path[-5] < "k") for path in table.path]).to_csv(
        outcome.to_label, index=False
    )
    dgt.run(tmp_path / "images", output=tmp_path / "out")
    labelled = dgt.run(outcome.to_label)
    assert (labelled.model.accuracy, labelled.store, labelled.extraction.kept) == (1, outcome.store, 12)
    assert "for the 2 with no label: daskgraphtex predict" in labelled.lines()[-2]
    assert labelled.model.predict(labelled.store).label.tolist() == ["k1", "k0"] * 6


@pytest.mark.parametrize("has_split", [False, True])
@pytest.mark.slow
def test_model_of_one_class_gives_novelty(has_split, tmp_path):
    make_collection(tmp_path / "parts/train", ["good"], images_per_class=30)
    for seed, label in enumerate(("good", "scratched")):
        save_image(tmp_path / f"parts/test/{label}/0.png", make_texture(40, 4 * seed))
    dgt.extract(tmp_path / ("parts" if has_split else "parts/train"), tmp_path / "s", "glcm")
    dgt.train(tmp_path / "s", tmp_path / "m.npz")
    predictions = dgt.load_model(tmp_path / "m.npz").predict(
        [make_texture(seed, 4 * (seed >= 70)) for seed in range(50, 75)]
    )
    assert predictions.unfamiliar.tolist() == (predictions.novelty > 1).tolist()
    assert predictions.unfamiliar[:20].sum() <= 2
    assert predictions.novelty[20:].min() > 2
    assert predictions.label.tolist() == ["" if is_unfamiliar else "good" for is_unfamiliar in predictions.unfamiliar]
    assert predictions.probability.isna().all()


@pytest.mark.slow
def test_numeric_target_is_predicted(images, tmp_path):
    files = sorted(file.relative_to(images) for file in images.glob("*/*"))
    manifest = write_manifest(images / "a.csv", path=files, mass=[row // 8 + row % 8 / 50 for row in range(24)])
    outcome = dgt.run(manifest, output=tmp_path / "out", target="mass")
    assert (outcome.model.r2 > 0.8, outcome.to_label) == (True, None)
    assert outcome.model.r2 == outcome.evaluations[0].r2
    assert "R²" in outcome.lines()[0]
    with pytest.raises(dgt.Refused, match='did you mean "mass"'):
        dgt.run(manifest, output=tmp_path / "out", target="mas")


@pytest.mark.slow
def test_too_few_images_get_a_report_and_the_reason(tmp_path):
    make_collection(tmp_path / "images", images_per_class=1)
    outcome = dgt.run(tmp_path / "images", output=tmp_path / "out")
    assert (outcome.model, outcome.report.exists()) == (None, True)
    assert "Add images" in outcome.lines()[0]


def test_options_for_the_other_kind_of_input_are_refused(images, tmp_path):
    (tmp_path / "job").write_text('collection.images = "images"')
    with pytest.raises(dgt.Refused, match="are for images"):
        dgt.run(tmp_path / "job", output=tmp_path / "out")
    with pytest.raises(dgt.Refused, match="are for a job file"):
        dgt.run(images, store=tmp_path / "s")
