"""The columns `parent`, `top` and `left`, in new stores and in those of released versions."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import RELEASE_DIRECTORY, SMALL_SPEC, make_texture, save_image, snapshot_directory, write_manifest

import daskgraphtex as dgt

POSITIONS = ["parent", "top", "left"]
PATHS = ["a/x#1,2.png", "a/y.png", "b/x.png", "b/y.png"]
EXPECTED = [[path, top, left] for path in PATHS for top in (2, 21) for left in (4, 26)]


def read_positions(store):
    return dgt.open_store(store)[POSITIONS].to_dataframe()[POSITIONS].values.tolist()


@pytest.fixture(scope="module")
def tiled_store(tmp_path_factory):
    directory = tmp_path_factory.mktemp("positions")
    for seed, path in enumerate(PATHS):
        save_image(directory / path, make_texture(seed, kind=seed // 2))
    manifest = write_manifest(directory / "rows.csv", path=PATHS, label=[*"aabb"], top=[*"wxyz"])
    dgt.extract(manifest, directory / "store.zarr", SMALL_SPEC, tiles="2x2", crop=(4, 2, 48, 40))
    return directory / "store.zarr"


def test_tiles_have_typed_positions_in_stores_exports_and_predictions(tiled_store, tmp_path):
    assert read_positions(tiled_store) == EXPECTED
    dgt.export(tiled_store, tmp_path / "rows.parquet")
    exported = pd.read_parquet(tmp_path / "rows.parquet")
    assert exported[POSITIONS].values.tolist() == EXPECTED
    assert exported["manifest_top"].tolist() == [*np.repeat([*"wxyz"], 4)]
    model = dgt.train(tiled_store)
    for images in (tiled_store, tiled_store.parent / "rows.csv"):
        assert model.predict(images)[POSITIONS].values.tolist() == EXPECTED
    assert model.predict([make_texture(0)])[POSITIONS].values.tolist() == [["0", *row[1:]] for row in EXPECTED[:4]]


def test_format_2_derives_positions_and_keeps_a_manifest_column_of_such_a_name(tiled_store, tmp_path):
    store = shutil.copytree(tiled_store, tmp_path / "store.zarr")
    for name in (*POSITIONS, "pixel_size_um"):
        shutil.rmtree(store / name)
    (store / "manifest_top").rename(store / "top")
    document = json.loads((store / "zarr.json").read_text())
    document["attributes"] |= {"daskgraphtex_format": 2, "columns": ["top"], "stated": ["group", "label", "top"]}
    (store / "zarr.json").write_text(json.dumps(document | {"consolidated_metadata": None}))
    snapshot = snapshot_directory(store)
    assert read_positions(store) == EXPECTED
    assert dgt.open_store(store).manifest_top.values[::4].tolist() == [*"wxyz"]
    assert snapshot_directory(store) == snapshot

    assert dgt.extract(tiled_store.parent / "rows.csv", store, SMALL_SPEC).kept == len(EXPECTED)
    assert read_positions(store) == EXPECTED
    assert zarr.open_array(store / "manifest_top")[::4].tolist() == [*"wxyz"]


def test_a_whole_image_of_a_released_store_is_its_own_parent():
    for store in RELEASE_DIRECTORY.glob("*.zarr"):
        data = dgt.open_store(store)
        is_whole = data.tile.values == ""
        assert (data.parent.values == data.image.values).tolist() == is_whole.tolist()
        assert not data.top.values[is_whole].any()
