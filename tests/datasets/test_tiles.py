"""Mask regions, and the tiles of masked and georeferenced images."""

import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import tifffile
from helpers import (
    SMALL_SPEC,
    compute_relative_error,
    make_disc_mask,
    make_texture,
    read_column_by_id,
    read_features_by_id,
    save_image,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import daskgraphtex as dgt
from daskgraphtex.config.options import ReadOptions
from daskgraphtex.datasets import tiles
from daskgraphtex.errors import EmptyMaskError
from daskgraphtex.images.arrays import to_picture
from daskgraphtex.images.image import ROW_MULTIPLE, wrap_array
from daskgraphtex.images.masks import Mask
from daskgraphtex.images.source import ImageSource, open_picture
from daskgraphtex.images.tiling import Tiling


def make_block_mask(seed, shape, block_size, values):
    coarse = np.random.default_rng(seed).choice(values, (shape[0] // block_size + 1, shape[1] // block_size + 1))
    return coarse.repeat(block_size, 0).repeat(block_size, 1)[: shape[0], : shape[1]]


@given(st.integers(0, 999), st.integers(1, 9), st.integers(0, 20), st.integers(0, 20))
@pytest.mark.slow
def test_region_boxes_bound_their_pixels(seed, block_size, top, left):
    values = make_block_mask(seed, (300, 31), block_size, [0, 0, *range(1, 400, 7)]).astype(np.uint16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("daskgraphtex.images.masks.BLOCK_PIXELS", 1)
        actual = Mask(wrap_array(values)).find_regions(range(top, 300), range(left, 31))
    values[:top], values[:, :left] = 0, 0
    expected = {}
    for value in np.unique(values[values > 0]):
        rows, columns = np.nonzero(values == value)
        expected[f"region{value}"] = value, range(rows.min(), rows.max() + 1), range(columns.min(), columns.max() + 1)
    assert list(actual.items()) == list(expected.items())


@given(st.integers(0, 999), st.integers(1, 5), st.sampled_from([1, 2, 5, 19, 40]))
@pytest.mark.slow
def test_tile_is_a_row_exactly_if_it_can_be_described(seed, block_size, size):
    shape = (min(6 * size, 81), min(4 * size, 43))
    picture = to_picture(make_texture(0, shape=shape), mask=make_block_mask(seed, shape, block_size, [0, 0, 1]))
    tiling = Tiling(None, size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("daskgraphtex.images.image.STRIP_PIXELS", ROW_MULTIPLE)
        is_describable = tiles.find_describable_tiles(picture, tiling)
    for index in np.ndindex(is_describable.shape):
        try:
            is_described = dgt.LBP().describe(tiling.extract_tile(picture, "{},{}".format(*index))) is not None
        except EmptyMaskError:
            is_described = False
        assert is_describable[index] == is_described


@pytest.mark.parametrize("descriptor", [dgt.Micrograph((9,)), dgt.Multiscale(), dgt.LBP(), dgt.GLCM()], ids=repr)
@pytest.mark.slow
def test_region_has_the_features_of_the_masked_image(descriptor, tmp_path):
    pixels, values = make_texture(0, 4, (150, 170), colour=True), np.zeros((150, 170), np.uint16)
    values[:48, 32:96], values[53:131, 17:75], values[64:, 112:] = 1, 300, 2
    source = ImageSource(str(save_image(tmp_path / "a.png", pixels)), str(save_image(tmp_path / "m.png", values)))
    with open_picture(source, ReadOptions(), regions=True) as picture:
        for value in (1, 2, 300):
            actual = descriptor.describe(Tiling(regions=True).extract_tile(picture, f"region{value}"))
            assert compute_relative_error(actual, descriptor.describe(to_picture(pixels, mask=values == value))) < 1e-4


@pytest.fixture(scope="module")
def extracted_cells(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cells")
    for kind, seed in np.ndindex(2, 4):
        path = f"{'ab'[kind]}x/{seed}.png"
        save_image(directory / "in" / path, make_texture(seed, 4 * kind))
        save_image(directory / "masks" / path, np.where(make_disc_mask(seed), 5, 1).astype(np.uint8))
    dgt.extract(directory / "in", directory / "s", SMALL_SPEC, masks=directory / "masks", regions=True)
    return directory


@pytest.fixture
def cells(extracted_cells, tmp_path):
    """Two classes of four images, each with the regions 1 and 5 and no background, and their store "s"."""
    directory = shutil.copytree(extracted_cells, tmp_path / "cells")
    dgt.extract(directory / "in", directory / "s", SMALL_SPEC, masks=directory / "masks")
    return directory


@pytest.mark.slow
def test_regions_are_grouped_by_image_and_predicted_by_region(cells):
    groups = read_column_by_id(cells / "s", "group")
    assert list(groups.items())[:2] == [("ax/0.png#region1", "ax/0.png"), ("ax/0.png#region5", "ax/0.png")]
    assert len(groups) == 16
    model = dgt.train(cells / "s", augment=False)
    for images in (cells / "in", [cells / "in/bx/1.png"]):
        table = model.predict(images, masks=cells / ("masks/bx" if isinstance(images, list) else "masks"))
        assert table["image"].str.contains("1.png#region5").any()
        assert all(f"{label}/" in image for image, label in zip(table["image"], table["label"], strict=True))
    with pytest.raises(dgt.Refused, match="--masks"):
        model.predict(cells / "in")


@pytest.mark.slow
def test_path_with_several_masks_gives_the_same_rows_as_regions(cells):
    for value in (1, 5):
        save_image(cells / f"part{value}.png", np.asarray(Image.open(cells / "masks/ax/0.png")) == value)
    pd.DataFrame({"Image": ["in/ax/0.png"] * 2, "Mask": ["part1.png", "part5.png"]}).to_csv(cells / "list.csv")
    dgt.extract(cells / "list.csv", cells / "files", SMALL_SPEC)
    assert read_column_by_id(cells / "files", "group") == {
        "in/ax/0.png#part1": "in/ax/0.png",
        "in/ax/0.png#part5": "in/ax/0.png",
    }
    assert [*read_features_by_id(cells / "files").values()] == [*read_features_by_id(cells / "s").values()][:2]
    frame = pd.DataFrame({"path": cells / "in/ax/0.png", "mask": [cells / f"part{value}.png" for value in (5, 1, 5)]})
    model = dgt.train(cells / "s", augment=False)
    stored = (
        model.predict(cells / "s")
        .drop(columns=["image", "parent", "top", "left"])
        .iloc[[1, 0, 1]]
        .reset_index(drop=True)
    )
    predicted = model.predict(frame).drop(columns=["image", "parent", "top", "left"])
    pd.testing.assert_frame_equal(predicted, stored, rtol=1e-9, atol=0)


@pytest.mark.slow
def test_only_a_changed_mask_is_read_again(cells, monkeypatch):
    monkeypatch.setattr(tiles, "list_tiles", list_tiles := mock.Mock(wraps=tiles.list_tiles))
    assert dgt.extract(cells / "in", cells / "s", SMALL_SPEC).kept == 16
    save_image(cells / "masks/ax/2.png", np.where(make_disc_mask(), 12, 3).astype(np.uint8))
    assert dgt.extract(cells / "in", cells / "s", SMALL_SPEC).computed == 2
    extraction = dgt.extract(cells / "in", cells / "s", SMALL_SPEC)
    assert (extraction.kept, extraction.gone, list_tiles.call_count) == (16, 2, 1)


@pytest.mark.slow
def test_run_interrupted_while_appending_regions_loses_none(cells, client, monkeypatch):
    save_image(cells / "masks/ax/2.png", np.where(make_disc_mask(), 9, 1).astype(np.uint8))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr("daskgraphtex.store.writer.StoreWriter.append_rows", lambda *_: 1 / 0)
        dgt.extract(cells / "in", cells / "s", SMALL_SPEC)
    dgt.extract(cells / "in", cells / "s", SMALL_SPEC, client=client)
    assert "ax/2.png#region9" in read_features_by_id(cells / "s")


@pytest.mark.slow
def test_mask_without_background_fails_until_a_value_is_selected(cells):
    extraction = dgt.extract(cells / "in", cells / "masked", SMALL_SPEC, masks=cells / "masks")
    assert extraction.failures["ax/0.png"].endswith("values 1, 5 and no background of 0; pick one with --mask-value")
    assert dgt.extract(cells / "in", cells / "masked", SMALL_SPEC, mask_value=5).computed == 8
    expected = dgt.Micrograph((4, 9)).transform([np.ma.masked_array(make_texture(0), ~make_disc_mask())])
    assert read_features_by_id(cells / "masked")["ax/0.png"] == expected.tobytes()
    for options in ({"regions": True}, {"mask_value": 2}):
        with pytest.raises(dgt.Refused, match="needs masks"):
            dgt.extract(cells / "in", cells / "other", **options)


@pytest.mark.slow
def test_nodata_tiles_are_omitted_and_the_others_are_georeferenced(tmp_path):
    pixels = make_texture(0, shape=(64, 96)).clip(1)
    pixels[:34, :66] = 0
    keys = (1, 1, 0, 1, 3072, 0, 1, 32633)
    tags = [(42113, "s", 0, "0"), (33550, "d", 3, (10, 20, 0)), (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0))]
    (tmp_path / "in").mkdir()
    tifffile.imwrite(tmp_path / "in/a.tif", pixels, extratags=[*tags, (34735, "H", 8, keys)])
    assert not dgt.extract(tmp_path / "in", tmp_path / "s", SMALL_SPEC, tile_size=32).failed
    assert dgt.extract(tmp_path / "in", tmp_path / "s", SMALL_SPEC).kept == 4
    store = dgt.open_store(tmp_path / "s")
    assert store.image.values.tolist() == [f"a.tif#{tile}" for tile in ("0,2", "1,0", "1,1", "1,2")]
    bounds = [store[f"map_{name}"].item(3) for name in ("left", "top", "right", "bottom", "crs")]
    assert bounds == ["500640", "3999360", "500960", "3998720", "EPSG:32633"]
    dgt.extract(tmp_path / "in", tmp_path / "cropped", SMALL_SPEC, tile_size=32, crop="60,3,0,0")
    assert [read_column_by_id(tmp_path / "cropped", f"map_{name}")["a.tif#0,0"] for name in ("left", "top")] == [
        "500600",
        "3999940",
    ]


@pytest.mark.slow
def test_fully_masked_image_gives_one_failed_row(tmp_path):
    save_image(tmp_path / "in/a.png", np.zeros((40, 48, 4), np.uint8))
    failures = dgt.extract(tmp_path / "in", tmp_path / "s", SMALL_SPEC, tiles="2x2").failures
    assert list(failures) == ["a.png"]
    assert failures["a.png"].startswith("empty mask")


@pytest.mark.slow
def test_model_of_masked_rasters_predicts_an_unmasked_one(tmp_path):
    for kind, seed in np.ndindex(2, 3):
        (directory := tmp_path / f"in/{'ab'[kind]}x").mkdir(parents=True, exist_ok=True)
        pixels = make_texture(seed, 4 * kind).clip(1) * (np.arange(48) > 4)
        tifffile.imwrite(directory / f"{seed}.tif", pixels, extratags=[(42113, "s", 0, "0")])
    dgt.extract(tmp_path / "in", tmp_path / "s", SMALL_SPEC)
    assert dgt.train(tmp_path / "s", augment=False).predict([make_texture(9, 4)])["label"].tolist() == ["bx"]
