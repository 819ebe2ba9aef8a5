"""Stores of earlier releases open unchanged, and the next writer upgrades them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from helpers import ROOT, SMALL_SPEC, make_texture, read_features_by_id, save_image

import daskgraphtex as dgt

pytestmark = pytest.mark.slow
SPECS = [SMALL_SPEC, "lbp"]


def test_format_1_store_and_model_give_their_released_values(tmp_path):
    store = shutil.copytree(ROOT / "tests/store/format-1.zarr", tmp_path / "old.zarr")
    expected_arrays = json.loads((ROOT / "tests/store/format-1.json").read_text())
    dataset = dgt.open_store(store).compute()
    assert {"image", "micrograph"} < set(expected_arrays)
    for name, values in expected_arrays.items():
        np.testing.assert_array_equal(dataset[name].values, np.array(values, dataset[name].dtype))
    assert not dgt.verify(store)
    (evaluation,) = dgt.info(store)["evaluations"]
    assert evaluation["accuracy"] == dgt.evaluate(store)[0].accuracy
    model = dgt.load_model(ROOT / "tests/store/model-1.npz")
    prediction = model.predict(save_image(tmp_path / "a.png", make_texture(50, 2))).iloc[0]
    assert (prediction["label"], prediction["probability"]) == ("oak", pytest.approx(0.928572, abs=1e-5))


def test_format_2_store_gains_arrays_and_detects_stale_writes(release_directory, threaded_client):
    store, manifest = release_directory / "store.zarr", release_directory / "images/manifest.csv"
    expected_features, evaluations = read_features_by_id(store), dgt.info(store)["evaluations"]
    assert len(evaluations) == 6
    assert dgt.extract(manifest, store, SPECS, client=threaded_client).computed == 0
    assert (dgt.info(store)["format"], dgt.info(store)["evaluations"]) == (3, evaluations)
    dataset = xr.open_zarr(store)
    assert dataset["_landmarks"].dims == ("image", "_landmarks_byte")
    assert dataset["_colour_profile"].values.tolist() == [1] * 24
    integrity_arrays = [name for name in dataset if "_generation" in name or "_checksum" in name]
    assert [bool(dataset[name].values.all()) for name in integrity_arrays] == [True] * 7
    assert (read_features_by_id(store), dgt.verify(store)) == (expected_features, [])

    features = zarr.open_array(store / "micrograph")
    features[3] = features[4]
    assert dgt.extract(manifest, store, SPECS, client=threaded_client).computed == 1
    assert read_features_by_id(store) == expected_features


@pytest.mark.parametrize("damage_chunk", [Path.unlink, lambda path: path.write_bytes(b"corrupt")])
def test_upgrade_does_not_validate_damaged_features(damage_chunk, release_directory, threaded_client):
    store, manifest = release_directory / "store.zarr", release_directory / "images/manifest.csv"
    expected_features = dgt.open_store(store).lbp.values
    damage_chunk(store / "lbp/c.0.0")
    assert dgt.extract(manifest, store, SPECS, client=threaded_client).computed == 24
    np.testing.assert_allclose(dgt.open_store(store).lbp.values, expected_features, rtol=1e-5)
