"""Chunked inference on arrays, with both kinds of `DensePredictor` and with one that has other layers."""

from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from helpers import make_texture, save_image
from PIL import Image
from scenes import TEXTURE_KINDS, make_scene
from scipy import ndimage

import daskgraphtex as dgt
from daskgraphtex.config.options import ReadOptions
from daskgraphtex.dense import predictor
from daskgraphtex.dense.annotations import UNKNOWN_CLASS
from daskgraphtex.dense.features import CELL_SIZE, compute_planes
from daskgraphtex.images.chunk_grid import ChunkGrid
from daskgraphtex.models.sliding_window import SlidingWindow

IMAGE, TRUTH = make_scene()


class LocalMaximum:
    layer_dtype = np.dtype([("maximum", np.float32), ("is_peak", bool), ("index", int)])
    chunk_grid = ChunkGrid(32, halo=4, alignment=4)

    def bind_image(self, picture):
        assert picture.image_shape == IMAGE.shape
        return self

    def predict(self, strip, origin):
        maximum = ndimage.maximum_filter(strip.grey(), 9)
        y, x = np.indices(maximum.shape) + np.reshape(origin, (2, 1, 1))
        return np.rec.fromarrays([maximum, maximum == strip.grey(), y * IMAGE.shape[1] + x], self.layer_dtype)


@pytest.fixture(scope="module")
def image_model():
    """A model from `train`, on tiles of 32 pixels of the three textures of a scene."""
    tiles = np.array([make_texture(seed, kind, (32, 32)) for kind in TEXTURE_KINDS for seed in range(24)])
    features = dgt.describe(tiles, "micrograph:neurons=4").assign_coords(label=("image", np.repeat([*"abc"], 24)))
    return dgt.train(features, classifier="lda")


@pytest.mark.parametrize("image", [IMAGE, da.from_array(IMAGE, 50)], ids=["NumPy", "Dask"])
def test_layers_keep_their_names_types_and_positions_across_chunks(image, monkeypatch):
    monkeypatch.setattr(predictor, "IN_PROCESS_CHUNK_SIZE", 50)
    layers = predictor.predict_image(LocalMaximum(), image, ReadOptions(), None)
    assert {name: layer.dtype for name, layer in layers.items()} == {
        "maximum": np.float32,
        "is_peak": bool,
        "index": int,
    }
    np.testing.assert_array_equal(layers["maximum"], ndimage.maximum_filter(IMAGE, 9))
    np.testing.assert_array_equal(layers["index"].values.ravel(), np.arange(IMAGE.size))


def test_halo_covers_everything_that_a_cell_depends_on(model, patchwork):
    segmenter, halo = model.segmenter, model.segmenter.chunk_grid.halo
    size, margin = 2 * halo + 160, 64
    planes = segmenter.scaling.transform(compute_planes(dgt.Strip(patchwork[:size, :size, None], None)))
    core = slice(halo // CELL_SIZE - 2, halo // CELL_SIZE + 10)  # with the two cells on each side that vote for a pixel
    expected = segmenter.predict_cells(planes)[0][:, margin // CELL_SIZE :, margin // CELL_SIZE :]
    actual = segmenter.predict_cells(planes[:, margin:-margin, margin:-margin].copy())[0]
    np.testing.assert_array_equal(actual[:, core, core], expected[:, core, core])


@pytest.mark.slow
def test_map_of_lazy_array_is_lazy_and_independent_of_chunks(model, patchwork):
    image = np.vstack([patchwork[:, :1130], patchwork[:61, -1130:]]).astype(np.float32) / 255
    image[300:340, 430:470], image[:9, :9] = np.nan, 0.123
    data_array = xr.DataArray(image.T, {"x": np.arange(1130) * 2.0}, ("x", "y"))
    expected = model.map(data_array, confidence=True)
    assert expected.dims == ("y", "x")
    assert expected.x[1] == 2
    np.testing.assert_array_equal(expected == 0, np.isnan(image))
    for chunks, partition_count in (({"y": 37, "x": 500}, 4), ({"y": 600, "x": 77}, 3)):
        with dask.config.set(scheduler=lambda *_, **__: pytest.fail("the map was computed eagerly")):
            lazy_map = model.map(data_array.chunk(chunks), confidence=True)
        assert lazy_map.data.npartitions == partition_count
        assert lazy_map.compute().identical(expected)


def test_every_kind_of_mask_gives_the_same_map(model, tmp_path):
    expected = model.map(IMAGE, masks=TRUTH > 1)
    np.testing.assert_array_equal(expected == 0, TRUTH == 1)
    rgba = np.dstack([IMAGE] * 3 + [np.uint8(255) * (TRUTH > 1)])
    masked_array, path = np.ma.array(IMAGE, mask=TRUTH == 1), save_image(tmp_path / "a.png", rgba)
    for image in (masked_array, rgba, Image.fromarray(rgba), path):
        np.testing.assert_array_equal(model.map(image), expected)
    np.testing.assert_array_equal(model.map(da.stack([IMAGE, IMAGE]), masks=TRUTH > 1)[1], expected)


def test_image_smaller_than_a_cell_is_mapped(model):
    assert model.map(IMAGE[:1, :3]).values.all()


def test_image_on_another_scale_needs_a_range(model):
    with pytest.raises(dgt.Refused, match=r"16 bits and is far darker.*--range"):
        model.map(IMAGE * np.uint16(16))
    np.testing.assert_array_equal(model.map(IMAGE * np.uint16(16), range=(0, 4080)), model.map(IMAGE))


def test_saved_model_gives_the_same_map_and_replaces_only_a_model(model, tmp_path):
    for _ in range(2):
        model.save(tmp_path / "model")
    loaded = dgt.load_model(tmp_path / "model")
    assert loaded.map(IMAGE, confidence=True).identical(model.map(IMAGE, confidence=True))
    assert (loaded.scores, loaded.classes, loaded.to_bytes()) == (model.scores, model.classes, model.to_bytes())
    with pytest.raises(dgt.Refused, match="Use map"):
        loaded.predict(IMAGE)
    with pytest.raises(dgt.Refused, match="exists and is not a model"):
        dgt.train_map(IMAGE, TRUTH, save_image(tmp_path / "image", IMAGE, format="PNG"))


@pytest.mark.slow
def test_image_model_maps_files_and_lazy_arrays_identically(image_model, tmp_path):
    image, truth = make_scene(shape=(64, 448))
    arguments = image_model, save_image(tmp_path / "a.png", image), tmp_path / "out"
    options = {"window": 32, "truth": save_image(tmp_path / "truth.png", truth)}
    maps = dgt.map_images(*arguments, **options)
    assert maps.scores.accuracy > 0.9
    assert maps.fractions["class"].tolist() == ["a", "b", "c"]
    assert dgt.map_images(*arguments, **options).kept == 1
    sliding_window = SlidingWindow.from_model(image_model, 32, ())
    classes = predictor.predict_image(sliding_window, da.from_array(image, 50), ReadOptions(), None)["classes"]
    assert classes.data.npartitions > 1
    np.testing.assert_array_equal(classes, Image.open(tmp_path / "out/a.png"))


def test_image_model_marks_glass_as_unknown_but_not_the_boundaries_of_its_classes(image_model, tmp_path):
    image = np.hstack([make_scene(shape=(48, 192))[0], np.random.default_rng(0).normal(240, 1, (48, 112))])
    path = save_image(tmp_path / "a.png", image.astype(np.uint8))
    sliding_window = SlidingWindow.from_model(image_model, 32, ())
    classes = predictor.predict_image(sliding_window, path, ReadOptions(), None)["classes"].values
    assert (classes[:, :176] != UNKNOWN_CLASS).all()
    assert (classes[:, 192:] == UNKNOWN_CLASS).mean() > 0.9


def test_window_defaults_to_the_size_of_the_training_tiles(image_model):
    tiled_model = replace(image_model, input_requirements=replace(image_model.input_requirements, sides=(40, 48)))
    assert SlidingWindow.from_model(tiled_model, None, ()).window_size == 44
    with pytest.raises(dgt.Refused, match="--window should be from 8 to 1024 pixels, not 7"):
        SlidingWindow.from_model(tiled_model, 7, ())
