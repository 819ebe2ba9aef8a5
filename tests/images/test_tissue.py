import numpy as np
import pytest
from slides import FINE, GLASS, make_tile

from daskgraphtex.config.options import ReadOptions
from daskgraphtex.images.image import wrap_array
from daskgraphtex.images.source import ImageSource
from daskgraphtex.images.tissue import detect_tissue, read_tissue_mask

LEFT_AND_RIGHT = [(0, 0, 256, 240), (0, 272, 256, 512)]


def make_glass(colour):
    return np.clip(np.random.default_rng(0).normal(colour, 2, (256, 256, 3)), 0, 255).astype(np.uint8)


def make_fat():
    pixels = make_glass((243, 242, 244))
    pixels[1::63] = pixels[:, 1::63] = (225, 195, 215)
    return pixels


@pytest.mark.parametrize("format", ["svs", "ome-zarr-0.5"])
def test_fractions_are_in_the_pixels_of_the_resolution(format, slide, slide_paths):
    tissue = read_tissue_mask(ImageSource(str(slide_paths[format])), ReadOptions(resolution="1um"))
    corners = np.argwhere(np.ones(slide.kinds.shape)) * 128
    fractions = tissue.compute_fractions(np.hstack([corners, corners + 128]))
    np.testing.assert_allclose(fractions, slide.is_tissue.ravel(), atol=0.05)
    assert tissue.compute_fractions([128, 96, 256, 224]) == pytest.approx(0.75, abs=0.02)
    assert (tissue.thumbnail[0, 0] == 255).all()


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        (make_tile(FINE, 256), make_tile(FINE, 256), (1, 1)),
        (make_glass((243, 242, 244)), make_glass((238, 237, 239)), (0, 0)),
        (make_glass((228, 220, 200)), make_tile(FINE, 256), (0, 1)),
        (make_glass((205, 215, 225)), np.full((256, 256, 3), 255, np.uint8), (0, 0)),
        (make_glass((243, 242, 244)), np.zeros((256, 256, 3), np.uint8), (0, 0)),
        (make_glass((243, 242, 244)), make_glass((238, 225, 236)), (0, 1)),
        (make_glass((243, 242, 244)), make_fat(), (0, 1)),
    ],
    ids=["all tissue", "all glass", "tint", "white padding", "black padding", "pale stain", "fat"],
)
def test_tissue_is_told_from_glass(left, right, expected):
    fractions = detect_tissue(wrap_array(np.hstack([left, right]))).compute_fractions(LEFT_AND_RIGHT)
    np.testing.assert_allclose(fractions, expected, atol=0.03)


def test_glass_within_dense_tissue_is_not_fat():
    pixels = np.tile(make_tile(FINE, 256), (3, 3, 1))
    pixels[256:512, 256:512] = make_tile(GLASS, 256)
    assert detect_tissue(wrap_array(pixels)).compute_fractions([256, 256, 512, 512]) == 0
