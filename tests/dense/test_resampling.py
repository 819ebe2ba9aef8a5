"""Images at another pixel size than the model's are resampled, with the same result for any chunking."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile
from PIL import Image
from scenes import make_scene, make_strokes
from scipy import ndimage

import daskgraphtex as dgt
from daskgraphtex.config.options import ReadOptions
from daskgraphtex.dense import predictor
from daskgraphtex.dense.resampling import ResampledPredictor, resample_planes
from daskgraphtex.images.chunk_grid import ChunkGrid

IMAGE, TRUTH = make_scene(1)


class CellMaximum:
    """Depends on a neighbourhood, and on the alignment of its chunk."""

    layer_dtype = np.dtype([("level", float), ("maximum", float)])
    chunk_grid = ChunkGrid(64, halo=4, alignment=4)

    def bind_image(self, picture):
        return self

    def predict(self, strip, origin):
        maximum = ndimage.maximum_filter(strip.grey(), 9) + np.indices(strip.grey().shape).sum(axis=0) % 4
        return np.rec.fromarrays([strip.grey(), maximum], self.layer_dtype)


def resize(pixels, zoom, method):
    return np.asarray(Image.fromarray(pixels).resize([round(zoom * side) for side in pixels.shape[::-1]], method))


def save_calibrated(path, pixels, microns):
    path.parent.mkdir(exist_ok=True)
    tifffile.imwrite(path, pixels, imagej=True, resolution=(1 / microns,) * 2, metadata={"unit": "um"})


def build_reference_matrix(length, zoom):
    """Return normalized Lanczos-3 weights, with the cut-off at 1.5 times the lower Nyquist frequency at most."""
    distances = (np.arange(length) + 0.5 - (np.arange(round(length * zoom))[:, None] + 0.5) / zoom) * min(1.5 * zoom, 1)
    weights = np.sinc(distances) * np.sinc(distances / 3) * (np.abs(distances) < 3)
    return weights / weights.sum(axis=1, keepdims=True)


@pytest.mark.parametrize("zoom", [0.25, 0.625, 3])
def test_resampling_equals_its_definition(zoom):
    image = IMAGE.astype(np.float32) + 0.3
    layers = predictor.predict_image(ResampledPredictor(CellMaximum(), (zoom, zoom)), image, ReadOptions(), None)
    expected = build_reference_matrix(len(image), zoom) @ image @ build_reference_matrix(image.shape[1], zoom).T
    rows, columns = (((np.arange(side) + 0.5) * zoom).astype(int) for side in image.shape)
    np.testing.assert_allclose(layers["level"], expected[rows][:, columns], atol=1e-3)
    np.testing.assert_allclose(resample_planes(image[None], expected.shape)[0], expected, atol=1e-3)


@pytest.mark.usefixtures("no_cross_validation")
def test_model_with_a_pixel_size_maps_coarser_images(tmp_path):
    image, truth = make_scene()
    save_calibrated(tmp_path / "train.tif", image, 0.1)
    save_calibrated(tmp_path / "coarse.tif", resize(IMAGE, 0.5, Image.Resampling.LANCZOS), 0.2)
    classes = dgt.train_map(tmp_path / "train.tif", make_strokes(truth)).map(tmp_path / "coarse.tif")
    assert (classes == resize(TRUTH, 0.5, Image.Resampling.NEAREST)).mean() > 0.9


@pytest.mark.parametrize("zoom", [(0.31, 0.31), (1.7, 0.9), (4.2, 4.2)])
def test_result_is_independent_of_chunks(zoom, monkeypatch):
    arguments = ResampledPredictor(CellMaximum(), zoom), IMAGE, ReadOptions(), TRUTH != 2
    expected = predictor.predict_image(*arguments)
    assert not expected["maximum"].values[TRUTH == 2].any()
    monkeypatch.setattr(predictor, "IN_PROCESS_CHUNK_SIZE", 53)
    assert predictor.predict_image(*arguments).identical(expected)


def test_one_field_gives_the_same_fractions_at_each_pixel_size(model, tmp_path):
    model = replace(model, pixel_size=0.1e-6)
    for name, zoom in (("same", 1), ("fine", 2.5), ("wrong", 0.05)):
        save_calibrated(tmp_path / f"in/{name}.tif", resize(IMAGE, zoom, Image.Resampling.LANCZOS), 0.1 / zoom)
    maps = dgt.map_images(model, tmp_path / "in", tmp_path / "out")
    fractions = maps.fractions.groupby("image")["fraction"].agg(list)
    assert fractions["fine.tif"] == pytest.approx(fractions["same.tif"], abs=0.02)
    assert maps.unknown_fraction < 0.02
    assert maps.notes == ["Resampled to the model's pixel size of 1e-07 m: fine.tif."]
    assert "20 times the model's" in maps.failures["wrong.tif"]
    resampled_map = tifffile.imread(tmp_path / "out/fine.tif")
    assert (resampled_map == resize(TRUTH, 2.5, Image.Resampling.NEAREST)).mean() > 0.93

    np.testing.assert_array_equal(model.map(tmp_path / "in/fine.tif"), resampled_map)

    maps = dgt.map_images(model, tmp_path / "in", tmp_path / "out", resample=False)
    assert (tifffile.imread(tmp_path / "out/fine.tif") == resampled_map).mean() < 0.8
    assert "were not resampled" in maps.notes[0]
