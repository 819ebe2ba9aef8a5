"""A field's fractions depend little on its pixel size, whichever filter downsampled it."""

import numpy as np
import pytest
from PIL import Image
from scenes import make_scene, make_strokes
from scipy import ndimage

import daskgraphtex as dgt


def make_field(seed, sigmas):
    """Return noise of one contrast, whose grain size is each pixel's value in `sigmas`."""
    noise, field = np.random.default_rng(seed).normal(size=sigmas.shape), np.zeros(sigmas.shape)
    for sigma in np.unique(sigmas):
        texture = ndimage.gaussian_filter(noise, sigma)
        np.copyto(field, texture / texture.std(), where=sigmas == sigma)
    return (128 + 30 * field).clip(0, 255).astype(np.uint8)


def compute_fractions(classes):
    return [float((classes == value).mean()) for value in (1, 2, 3)]


@pytest.mark.usefixtures("no_cross_validation")
def test_fractions_of_fine_textures_survive_each_downsampling_filter(monkeypatch):
    monkeypatch.setattr("daskgraphtex.dense.training.LARGE_MODEL_SAMPLES", 0)
    _, truth = make_scene()
    sigmas = np.array([0.5, 1, 2])[truth - 1]
    model = dgt.train_map(make_field(0, sigmas), make_strokes(truth), pixel_size="0.1um")
    field = make_field(1, sigmas)
    classes = model.map(field)
    assert (classes == truth).mean() > 0.9
    for method in (Image.Resampling.BOX, Image.Resampling.BILINEAR, Image.Resampling.LANCZOS):
        coarse = np.asarray(Image.fromarray(field).resize([side // 2 for side in field.shape[::-1]], method))
        fractions = compute_fractions(model.map(coarse, pixel_size="0.2um"))
        assert fractions == pytest.approx(compute_fractions(classes), abs=0.03)
