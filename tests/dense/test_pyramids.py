"""Large maps are pyramids, whose chunks survive an interruption."""

from dataclasses import replace

import numpy as np
import pytest
import rasterio
import tifffile
from affine import Affine

import daskgraphtex as dgt
from daskgraphtex.dense.segmenter import Segmenter
from daskgraphtex.images.chunk_grid import ChunkGrid

TRANSFORM = Affine(10, 0, 500_000, 0, -10, 4_600_000)
# Tiles that are blank, partial and of several chunks. `predicted_origins` takes the pixels for classes.
CLASSES = np.random.default_rng(0).integers(1, 4, (301, 1301), np.uint8)
CLASSES[:, 256:512] = 0


@pytest.fixture
def predicted_origins(monkeypatch):
    """Make small maps pyramids, and classify each pixel as its value. Return the origins of the predicted chunks."""
    origins = []

    def predict(segmenter, strip, origin):
        origins.append(origin)
        return np.rec.fromarrays([strip.pixels[..., 0], 30 * strip.pixels[..., 0]], segmenter.layer_dtype)

    monkeypatch.setattr(Segmenter, "predict", predict)
    monkeypatch.setattr(Segmenter, "chunk_grid", ChunkGrid(768))
    monkeypatch.setattr("daskgraphtex.dense.output_directory.MIN_PYRAMID_SIDE", 1000)
    monkeypatch.setattr("daskgraphtex.dense.pyramids.OVERVIEW_CHUNK_SIZE", 512)
    return origins


@pytest.mark.usefixtures("predicted_origins")
@pytest.mark.parametrize("pixels", [CLASSES, np.stack([CLASSES, CLASSES[::-1]])], ids=["image", "stack"])
def test_large_map_is_an_ome_tiff_whose_overviews_are_not_averaged(model, pixels, tmp_path):
    metadata = {"unit": "um", "axes": "ZYX"[-pixels.ndim :]}
    tifffile.imwrite(tmp_path / "a.tif", pixels, imagej=True, resolution=(4, 2), metadata=metadata)
    dgt.map_images(model, tmp_path, tmp_path / "out", confidence=True)
    for name, expected in (("a.tif", pixels), ("a.confidence.tif", np.where(pixels, 30 * pixels, 255))):
        with tifffile.TiffFile(tmp_path / "out" / name) as tiff:
            metadata, levels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"], tiff.series[0].levels
            assert (metadata["PhysicalSizeY"], metadata["PhysicalSizeX"], len(levels)) == (0.5, 0.25, 4)
            for index, level in enumerate(levels):
                np.testing.assert_array_equal(level.asarray(), expected[..., :: 2**index, :: 2**index])
    maps = dgt.map_images(model, tmp_path, tmp_path / "out")
    assert (maps.kept, maps.computed, maps.failures) == (1, 0, {})
    assert not list(tmp_path.glob("out/.records/*.chunks"))


@pytest.mark.usefixtures("predicted_origins")
def test_large_map_of_a_georaster_is_cloud_optimised(model, tmp_path):
    profile = {"width": 1301, "height": 301, "count": 1, "dtype": "uint8", "crs": "EPSG:32633", "transform": TRANSFORM}
    with rasterio.open(tmp_path / "a.tif", "w", **profile) as dataset:
        dataset.write(CLASSES, 1)
    dgt.map_images(model, tmp_path / "a.tif", tmp_path / "out")
    with rasterio.open(tmp_path / "out/a.tif") as dataset:
        assert dataset.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert (dataset.transform, dataset.crs.to_epsg(), dataset.nodata) == (TRANSFORM, 32633, 0)
        assert (dataset.overviews(1), list(dataset.colormap(1)[2][:3])) == ([2, 4, 8], model.legend.colours[1])
        np.testing.assert_array_equal(dataset.read(1), CLASSES)
    with rasterio.open(tmp_path / "out/a.tif", overview_level=1) as overview:
        np.testing.assert_array_equal(overview.read(1), CLASSES[::4, ::4])
    with tifffile.TiffFile(tmp_path / "out/a.tif") as tiff:
        offsets = [page.offset for page in tiff.pages] + [x for page in tiff.pages[::-1] for x in page.dataoffsets]
    assert offsets == sorted(offsets)


@pytest.mark.slow
def test_workers_write_a_pyramid(model, patchwork, client, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", pixels := np.tile(patchwork[:32], 3))
    dgt.map_images(model, tmp_path / "a.tif", tmp_path / "out", client=client)
    classes = model.map(pixels).to_numpy()
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/a.tif"), classes)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/a.tif", level=2), classes[::4, ::4])


def test_interrupted_image_resumes_with_its_unfinished_chunks(model, predicted_origins, tmp_path, monkeypatch):
    tifffile.imwrite(path := tmp_path / "a.tif", np.tile(CLASSES, 2))

    def interrupt_run(map_model):
        predict = Segmenter.predict

        def predict_or_interrupt(segmenter, strip, origin):
            if origin == (0, 3 * 768):
                raise KeyboardInterrupt
            return predict(segmenter, strip, origin)

        with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patches.setattr(Segmenter, "predict", predict_or_interrupt)
            dgt.map_images(map_model, path, tmp_path / "out")

    interrupt_run(replace(model, notes=["another model"]))
    (other_directory,) = tmp_path.glob("out/.records/*.chunks/*")
    interrupt_run(model)
    assert len(predicted_origins) == 6
    (directory,) = {*tmp_path.glob("out/.records/*.chunks/*")} - {other_directory}
    damaged_path = directory / "0-0-0-768.npz"
    damaged_path.write_bytes(damaged_path.read_bytes()[:-100])
    maps = dgt.map_images(model, path, tmp_path / "out")
    assert predicted_origins[6:] == [(0, 768), (0, 3 * 768)]
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/a.tif"), np.tile(CLASSES, 2))
    assert maps.fractions["pixels"].tolist() == (2 * np.bincount(CLASSES.ravel())[1:]).tolist()
