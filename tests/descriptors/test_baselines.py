"""LBP and GLCM, computed strip by strip, equal scikit-image on the whole image."""

import numpy as np
import pytest
from helpers import make_texture
from skimage.feature import graycomatrix, graycoprops, local_binary_pattern

import daskgraphtex as dgt

IMAGE = make_texture(0, 4, (100, 70))


@pytest.fixture(autouse=True)
def small_strips(monkeypatch):
    monkeypatch.setattr("daskgraphtex.images.image.STRIP_PIXELS", 1)


def test_lbp_equals_scikit_image():
    codes = local_binary_pattern(np.pad(IMAGE, 1, mode="edge"), 8, 1)[1:-1, 1:-1].astype(int)
    expected = np.bincount(codes.ravel(), minlength=256) / codes.size
    np.testing.assert_allclose(dgt.LBP().transform([IMAGE])[0], expected, atol=2e-3)


def test_glcm_equals_scikit_image():
    pairs = graycomatrix(IMAGE // 4, [1, 2], np.radians([0, 45, 90, 135]), 64, symmetric=True)
    expected = np.stack([graycoprops(pairs, name) for name in ("contrast", "correlation", "energy", "homogeneity")], 1)
    np.testing.assert_allclose(dgt.GLCM().transform([IMAGE])[0], expected.ravel(), rtol=1e-6)
