"""Maps of slides and OME-Zarr, and of images at a given pixel size or resolution."""

import json
from dataclasses import replace

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
import xarray as xr
import zarr
from helpers import make_collection, save_image
from PIL import Image
from scenes import make_scene
from slides import COARSE, FINE, GeneratedSlide, create_ome_group

import daskgraphtex as dgt
from daskgraphtex.dense.segmenter import Segmenter
from daskgraphtex.images.chunk_grid import ChunkGrid

SLIDE = GeneratedSlide((2048, 4096), microns=0.25)  # its tissue spans rows 512 to 1536, and columns 1024 to 3072
IMAGE, TRUTH = make_scene(1)


@pytest.fixture
def slide_model(model, monkeypatch):
    """A model of 1 µm whose first class is the FINE tissue, by its colour. It fails on a chunk of glass."""

    def predict(segmenter, strip, origin):
        assert strip.inside is None or strip.inside.any()
        red, _, blue = strip.pixels.transpose(2, 0, 1)
        classes = np.where(red > blue, 1, 2) * (True if strip.inside is None else strip.inside)
        return np.rec.fromarrays([classes, classes], segmenter.layer_dtype)

    monkeypatch.setattr(Segmenter, "predict", predict)
    monkeypatch.setattr(Segmenter, "chunk_grid", ChunkGrid(256))
    return replace(model, pixel_size=1e-6)


def get_expected_map(factor):
    return SLIDE.kinds.repeat(256 // factor, 0).repeat(256 // factor, 1)


def test_slide_is_mapped_at_the_models_resolution_without_its_glass(slide_model, tmp_path):
    path, truth = SLIDE.write_ome_tiff(tmp_path / "a.ome.tif"), tmp_path / "truth.tif"
    tifffile.imwrite(truth, np.uint8([3, 1, 2])[get_expected_map(1)], tile=(512, 512), compression="zlib")
    options = {"truth": truth, "objects": True, "polygons": True, "points": 20}
    maps = dgt.map_images(slide_model, path, tmp_path / "out", **options)
    with tifffile.TiffFile(tmp_path / "out/a.ome.tif") as tiff:
        assert 'PhysicalSizeX="1"' in tiff.ome_metadata
        np.testing.assert_array_equal(tiff.asarray(), get_expected_map(4))
    np.testing.assert_array_equal(slide_model.map(path), get_expected_map(4))
    assert (maps.fractions["area"].tolist(), maps.scores.accuracy) == ([256**2, 256**2, 0], 1)

    boxes = maps.read_objects()[["top", "left", "height", "width", "touches_edge"]].to_numpy().tolist()
    assert boxes == [[512, 1024, 1024, 1024, False], [512, 2048, 1024, 1024, False]]
    outline = json.loads((tmp_path / "out/a.geojson").read_text())["features"][0]["geometry"]
    assert shapely.geometry.shape(outline).equals(shapely.box(1024, 512, 2048, 1536))

    assert dgt.map_images(slide_model, path, tmp_path / "again", truth=tmp_path / "out/a.geojson").scores.mean_iou == 1

    points = pd.read_csv(tmp_path / "out/points.csv")
    points["class"] = get_expected_map(1)[points["y"], points["x"]]
    assert {*points["class"]} == {FINE, COARSE}
    points.to_csv(tmp_path / "points.csv")
    maps = dgt.map_images(slide_model, path, tmp_path / "out", truth=tmp_path / "points.csv")
    assert maps.totals()["corrected_fraction"].tolist() == pytest.approx([0.5, 0.5, 0])


def test_map_of_ome_zarr_is_ome_zarr_and_no_image(slide_model, tmp_path):
    SLIDE.write_ome_zarr(tmp_path / "a.ome.zarr", "0.4")
    maps = dgt.map_images(slide_model, tmp_path, tmp_path / "out", objects=True)
    assert maps.read_objects()["area"].tolist() == [256**2] * 2
    group = zarr.open_group(tmp_path / "out/a.ome.zarr", mode="r")
    (multiscale,) = group.attrs["ome"]["multiscales"]
    assert [axis["unit"] for axis in multiscale["axes"]] == ["micrometer"] * 2
    for size, dataset in zip((1, 2, 4), multiscale["datasets"], strict=True):
        scale, translation = dataset["coordinateTransformations"]
        assert (scale["scale"], translation["translation"]) == ([size] * 2, [(size - 0.25) / 2] * 2)
        np.testing.assert_array_equal(group[dataset["path"]], get_expected_map(4 * size))

    maps = dgt.map_images(slide_model, tmp_path, tmp_path / "out")
    assert (maps.computed, maps.kept, maps.failures) == (0, 1, {})
    dgt.map_images(slide_model, tmp_path, tmp_path / "out", resolution="1.01um", confidence=True)
    zarr.open_array(tmp_path / "out/a.ome.zarr/0")[:9] = 3
    with pytest.raises(dgt.Refused, match="was changed after map wrote it"):
        dgt.map_images(slide_model, tmp_path, tmp_path / "out")


def test_stack_in_ome_zarr_keeps_its_spacing_and_another_group_is_never_replaced(model, tmp_path):
    axes = [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
    stack = np.stack([IMAGE[:64], IMAGE[64:128]])
    for name in ("in/a.zarr", "taken/a.ome.zarr"):
        create_ome_group(tmp_path / name, "0.5", axes, [[50, 4, 4]]).create_array("0", data=stack)
    with pytest.raises(dgt.Refused, match="exists and is not a map"):
        dgt.map_images(model, tmp_path / "in", tmp_path / "taken")
    dgt.map_images(model, tmp_path / "in", tmp_path / "out")
    group = zarr.open_group(tmp_path / "out/a.ome.zarr", mode="r")
    (multiscale,) = group.attrs["ome"]["multiscales"]
    assert (multiscale["axes"], multiscale["datasets"][0]["coordinateTransformations"][0]["scale"]) == (
        axes,
        [50, 4, 4],
    )
    np.testing.assert_array_equal(group["0"], [model.map(pixels) for pixels in stack])


def test_model_from_train_maps_at_its_resolution(tmp_path):
    options = {"pixel_size": "0.5um", "resolution": "1um"}
    dgt.extract(make_collection(tmp_path / "images"), tmp_path / "store", "glcm", **options)
    path = save_image(tmp_path / "a.png", IMAGE[:32, :48])
    maps = dgt.map_images(dgt.train(tmp_path / "store", classifier="lda"), path, tmp_path / "out", window=16)
    assert (Image.open(tmp_path / "out/a.png").size, {*maps.fractions["unit"]}) == ((24, 16), {"µm²"})


def test_pixel_size_and_resolution_apply_to_files_and_arrays(model, tmp_path):
    model, enlarged = replace(model, pixel_size=1e-6), IMAGE.repeat(2, 0).repeat(2, 1)
    path = save_image(tmp_path / "a.png", enlarged)
    expected = model.map(path, pixel_size="0.5um")
    assert (expected[::2, ::2] == TRUTH).mean() > 0.93 > (model.map(path)[::2, ::2] == TRUTH).mean()
    np.testing.assert_array_equal(model.map(enlarged, pixel_size="500nm"), expected)
    lazy = xr.DataArray(da.from_array(enlarged, 100), dims=("y", "x"), attrs={"pixel_size": (0.5e-6, 0.5e-6)})
    classes = model.map(lazy)
    assert (bool(classes.chunks), classes.attrs["pixel_size"]) == (True, (0.5e-6, 0.5e-6))
    np.testing.assert_array_equal(classes, expected)

    maps = dgt.map_images(model, path, tmp_path / "out", pixel_size="0.5um", resolution="1um")
    assert maps.fractions["area"].tolist() == maps.fractions["pixels"].tolist()
    assert maps.fractions["area"].tolist() == pytest.approx(np.bincount(TRUTH.ravel())[1:], rel=0.1)
    with pytest.raises(dgt.Refused, match="give it with --pixel-size"):
        dgt.map_images(model, path, tmp_path / "out", resolution="1um")
