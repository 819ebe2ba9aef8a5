"""Scenes that encode the same reflectance with different scales and offsets give the same results."""

import numpy as np
import pytest
import tifffile
from georasters import save_raster
from scenes import make_scene, make_strokes

import daskgraphtex as dgt

IMAGE, TRUTH = make_scene(shape=(96, 160))


@pytest.fixture
def scenes(tmp_path):
    stored = 32 * IMAGE.astype(np.uint16)
    save_raster(tmp_path / "in/a.tif", stored, scaling=(2**-13, 0))
    save_raster(tmp_path / "in/b.tif", 4 * stored + 8192, scaling=(2**-15, -0.25))
    return tmp_path / "in"


def test_features_are_equal(scenes, tmp_path):
    dgt.extract(scenes, tmp_path / "store", "glcm")
    np.testing.assert_array_equal(*dgt.open_store(tmp_path / "store")["glcm"].values)


def test_maps_are_equal(scenes, tmp_path):
    model = dgt.train_map(scenes / "a.tif", make_strokes(TRUTH))
    dgt.map_images(model, scenes, tmp_path / "out")
    np.testing.assert_array_equal(*(tifffile.imread(tmp_path / "out" / name) for name in ("a.tif", "b.tif")))
