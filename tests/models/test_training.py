"""Training an image model: its augmentation, its probabilities and its novelty threshold."""

import json
import logging
import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import SMALL_SPEC, make_collection, make_texture, run_cli, save_image
from PIL import Image

import daskgraphtex as dgt
from daskgraphtex.config.options import ClusterOptions
from daskgraphtex.evaluation.calibration import Calibration
from daskgraphtex.execution.session import open_session
from daskgraphtex.features.pipeline import FeaturePipeline
from daskgraphtex.features.selection import Selection
from daskgraphtex.images.transforms import AUGMENTATIONS
from daskgraphtex.models.augmented_features import compute_augmented_features
from daskgraphtex.store.reader import Store
from daskgraphtex.store.table import StoreTable

TEXTURE_KINDS = (0, 4, 8)


def write_images(directory, seeds, kinds=TEXTURE_KINDS, **options):
    for kind in kinds:
        for seed in seeds:
            save_image(directory / f"k{kind}/{seed}.png", make_texture(seed, kind, **options))
    return directory


def extract_store(images, descriptor=SMALL_SPEC, **options):
    dgt.extract(images, store := images.parent / "store.zarr", descriptor, **options)
    return store


@pytest.mark.slow
def test_unaugmented_model_predicts_as_evaluate_in_process_and_on_a_cluster(tmp_path, client):
    write_images(tmp_path / "images/train", range(20), (3, 4, 5), shape=(9, 9))
    test_images = write_images(tmp_path / "images/test", range(20, 40), (3, 4, 5), shape=(9, 9))
    store, path = extract_store(tmp_path / "images"), tmp_path / "model.npz"
    for classifier in ("lda", "svm"):
        (evaluation,) = dgt.evaluate(store, classifier=classifier, protocol="fixed")
        dgt.train(store, path, classifier=classifier, augment=False, where="split == 'train'")
        table = dgt.load_model(path).predict(test_images)
        assert evaluation.accuracy < 1
        assert table.label.tolist() == evaluation.predictions.predicted.tolist()
        pd.testing.assert_frame_equal(dgt.load_model(path).predict(test_images, client=client), table)


@pytest.mark.slow
@pytest.mark.parametrize(("kinds", "is_isotropic"), [((1, 3), False), ((0, 8), True)])
def test_only_harmless_augmentations_are_kept(kinds, is_isotropic, tmp_path, caplog):
    store = extract_store(write_images(tmp_path / "images", range(15), kinds, shape=(48, 48)))
    test_images = write_images(tmp_path / "new", range(15, 25), kinds, shape=(48, 48))
    for classifier in ("lda", "svm"):
        caplog.clear()
        with caplog.at_level(logging.INFO, "daskgraphtex"):
            model = dgt.train(store, classifier=classifier)
        table = model.predict(test_images)
        assert model.accuracy == 1
        assert table.label.tolist() == table.image.str.partition("/")[0].tolist()
        assert {"jpeg75", "turn180"} <= set(model.alterations)
        assert ("turn90" in model.alterations) == is_isotropic
        assert ("original images: 90° rotations" in caplog.text) != is_isotropic


@pytest.mark.slow
def test_augmented_model_labels_transformed_images_and_flags_novel_ones(tmp_path, client):
    images, path = make_collection(tmp_path / "images", images_per_class=15, shape=(64, 64)), tmp_path / "model.npz"
    model = dgt.train(store := extract_store(images), path, client=client)
    assert dgt.load_model(path).alterations == model.alterations != []
    for kind, label in enumerate(("ash", "elm", "oak")):
        save_image(tmp_path / f"new/{label}.jpg", np.rot90(make_texture(99, kind, (64, 64))), quality=90)
    save_image(tmp_path / "new/stripes.png", np.tile(np.uint8([0, 0, 250]), (64, 20)))
    (tmp_path / "new/void.png").touch()
    result = run_cli("predict", path, tmp_path / "new", "--json", "-o", tmp_path / "labels.csv", exit_code=3)
    rows = json.loads(result.stdout)
    assert [row["label"] for row in rows[:3]] == ["ash", "elm", "oak"]
    assert [row["unfamiliar"] for row in rows] == [False, False, False, True, False]
    assert rows[3]["label"] in model.classes
    assert (rows[4]["label"], rows[4]["error"]) == (None, "empty file")
    assert pd.read_csv(tmp_path / "labels.csv").probability[0] == pytest.approx(rows[0]["probability"])

    shutil.rmtree(images / "oak")
    with pytest.raises(dgt.Refused, match="--no-augment"):
        dgt.train(store)


@pytest.mark.slow
def test_inapplicable_augmentation_does_not_affect_the_others(tmp_path):
    for seed, kind in np.ndindex(6, 2):  # 16-bit images are never saved as JPEG
        save_image(tmp_path / f"images/k{kind}/{seed}.png", make_texture(seed, kind).astype(np.uint16) * 255 + seed)
    store = Store.open(extract_store(tmp_path / "images"))
    pipeline = FeaturePipeline.from_selection(Selection.parse_or_all(StoreTable(store), None).parts)
    with open_session(ClusterOptions(), None) as session:
        rows = np.array([1, 7]), np.arange(2)
        augmented = compute_augmented_features(store, pipeline, *rows, session, keep_on_workers=False)
    assert set(augmented.list_augmentations()) == set(AUGMENTATIONS) - {"jpeg90", "jpeg75"}
    x = np.concatenate([chunk.features for chunk in augmented.chunks])
    rotated = np.rot90(np.asarray(Image.open(tmp_path / "images/k1/1.png")))
    expected = dgt.Micrograph((4, 9)).transform([rotated])
    np.testing.assert_array_equal(x[(augmented.source_rows == 1) & (augmented.variants == 1)], expected)


def test_calibration_recovers_the_true_probability():
    rng = np.random.default_rng(0)
    margin, distance = rng.exponential(30, 20_000), np.ones(20_000)
    probability = 1 / (1 + np.exp(0.5 - 1.5 * np.arcsinh(margin / 5)))
    calibration = Calibration.fit(margin, distance, rng.random(20_000) < probability, 9)
    np.testing.assert_allclose(calibration.predict_confidence(margin, distance), probability, atol=0.03)


@pytest.mark.slow
def test_model_without_held_out_errors_is_less_confident_on_mixed_images(tmp_path):
    model = dgt.train(extract_store(write_images(tmp_path / "images", range(20))), augment=False)
    pure = [make_texture(seed, kind) for seed in range(50, 60) for kind in TEXTURE_KINDS]
    mixed = [np.hstack([make_texture(seed, 0)[:, :20], make_texture(seed, 4)[:, 20:]]) for seed in range(50, 60)]
    pure_probability, mixed_probability = (model.predict(images).probability.mean() for images in (pure, mixed))
    assert model.accuracy == 1
    assert pure_probability > 0.9
    assert mixed_probability < pure_probability - 0.2


def test_probability_falls_towards_chance_far_from_every_class():
    labels = np.arange(300) % 3
    x = np.random.default_rng(0).normal(size=(300, 6)) + 6 * np.eye(6)[labels]
    model = dgt.train(xr.DataArray(x, {"label": ("dim_0", labels.astype(str))}))
    table = model.predict(xr.DataArray(np.outer([6, 15, 25, 60], np.eye(6)[0])), probabilities=True)
    assert (table.label.tolist(), table.unfamiliar.tolist()) == (["0"] * 4, [False, True, True, True])
    assert table.probability.is_monotonic_decreasing
    assert table.probability[0] > 0.95
    assert table.probability[1] < 0.6
    assert table.probability[3] < 0.35
    np.testing.assert_allclose(table.filter(like="probability_").sum(axis=1), 1)


def test_training_outlier_does_not_raise_the_novelty_threshold():
    x = np.random.default_rng(0).normal(size=(250, 30))
    x[0, 0] += 40
    model = dgt.train(xr.DataArray(x[:50]))
    assert model.predict(xr.DataArray(x[50:])).unfamiliar.mean() < 0.06
    assert model.predict(xr.DataArray(x[50:] + 2)).unfamiliar.all()


@pytest.fixture(scope="module")
def small_textures():
    """The `micrograph` features of 490 images of each kind, interleaved."""
    seeds = [*range(330), *range(1000, 1160)]
    images = [make_texture(seed, kind, (32, 32)) for seed in seeds for kind in TEXTURE_KINDS]
    features = dgt.describe(np.array(images), "micrograph")
    return features.assign_coords(label=(features.dims[0], np.resize(["ash", "elm", "oak"], len(images))))


def assert_only_novel_images_are_flagged(model, ordinary_images):
    table = model.predict(ordinary_images)
    assert len(table) == 480
    assert table.unfamiliar.mean() <= 0.035
    assert model.predict(np.tile(np.uint8([0, 0, 250, 9]), (32, 8))).unfamiliar.tolist() == [True]


@pytest.mark.slow
@pytest.mark.parametrize("images_per_class", [10, 170, 330])
def test_novelty_false_alarm_rate_is_low_for_any_training_size(images_per_class, small_textures):
    assert_only_novel_images_are_flagged(dgt.train(small_textures[: 3 * images_per_class]), small_textures[-480:])


@pytest.mark.slow
def test_novelty_false_alarm_rate_is_low_for_tiles_of_few_images(tmp_path):
    store = extract_store(write_images(tmp_path / "images", range(4), shape=(128, 128)), "micrograph", tiles="4x4")
    test_images = write_images(tmp_path / "new", range(1000, 1010), shape=(128, 128))
    assert_only_novel_images_are_flagged(dgt.train(store, augment=False), test_images)
