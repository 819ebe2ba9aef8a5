"""What a released version wrote opens whole, and gives the answers that it gave then."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import RELEASE_DIRECTORY, SMALL_SPEC, read_features_by_id
from PIL import Image

import daskgraphtex as dgt

EXPECTED = json.loads((RELEASE_DIRECTORY / "expected.json").read_text())


@pytest.fixture
def release_directory(tmp_path):
    return shutil.copytree(RELEASE_DIRECTORY, tmp_path / "release")


def assert_store_is_unchanged(store):
    dataset = dgt.open_store(store).compute()
    for name, values in EXPECTED["store"].items():
        if name != "modified":  # a checkout gives the files new times
            np.testing.assert_array_equal(dataset[name].values, np.array(values, dataset[name].dtype), name)
    expected_results = pd.DataFrame(EXPECTED["results"])
    pd.testing.assert_frame_equal(dgt.results(store)[expected_results.columns], expected_results, check_dtype=False)
    assert not dgt.verify(store)


def test_store_opens_with_all_rows_and_evaluations(release_directory):
    assert_store_is_unchanged(release_directory / "store.zarr")
    report = dgt.write_report(release_directory / "store.zarr", release_directory / "report.html").read_text()
    assert "holdout:repeats=2" in report
    assert "no longer match" not in report


def test_extract_upgrades_store_without_recomputing_features(release_directory, client):
    store = release_directory / "store.zarr"
    features = read_features_by_id(store)
    extraction = dgt.extract(release_directory / "images/manifest.csv", store, [SMALL_SPEC, "lbp"], client=client)
    assert (extraction.kept, extraction.computed) == (24, 0)
    assert read_features_by_id(store) == features
    assert_store_is_unchanged(store)


@pytest.mark.parametrize("name", EXPECTED["predictions"])
def test_model_gives_released_predictions(name, tmp_path):
    model = dgt.load_model(RELEASE_DIRECTORY / "models" / name)
    model.save(tmp_path / name)
    expected = pd.DataFrame(EXPECTED["predictions"][name])
    for loaded_model in (model, dgt.load_model(tmp_path / name)):
        predictions = loaded_model.predict(RELEASE_DIRECTORY / "new")[expected.columns]
        pd.testing.assert_frame_equal(predictions, expected, check_dtype=False, rtol=1e-2, atol=1e-3)
        np.testing.assert_array_equal([loaded_model.accuracy, loaded_model.r2], EXPECTED["scores"][name])


def test_map_model_gives_released_map():
    model = dgt.load_model(RELEASE_DIRECTORY / "map-model.npz")
    expected_map = np.asarray(Image.open(RELEASE_DIRECTORY / "maps/scene.png"))
    assert (model.classes, model.accuracy) == (["fine", "tall", "wide"], EXPECTED["map_accuracy"])
    assert (model.map(RELEASE_DIRECTORY / "scenes/scene.png").values == expected_map).mean() > 0.999


def test_map_directory_can_be_updated(release_directory):
    paths = (release_directory / name for name in ("map-model.npz", "scenes", "maps"))
    dgt.map_images(*paths, confidence=True)
    expected = pd.read_csv(RELEASE_DIRECTORY / "maps/fractions.csv")
    fractions = pd.read_csv(release_directory / "maps/fractions.csv")[expected.columns]
    pd.testing.assert_frame_equal(fractions, expected, rtol=1e-3)
