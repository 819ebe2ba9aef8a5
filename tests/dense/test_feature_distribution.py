"""Which pixels a model from `train_map` marks as unknown."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import make_texture
from scenes import make_scene, make_strokes
from scipy import ndimage
from sklearn.datasets import load_sample_image

import daskgraphtex as dgt
from daskgraphtex.dense.annotations import UNKNOWN_CLASS

IMAGE, TRUTH = make_scene()
GLASS = np.random.default_rng(0).normal(238, 2, IMAGE.shape).astype(np.uint8)
FOREIGN_IMAGES = {
    "photograph": lambda: load_sample_image("china.jpg")[::2, ::2, 1],
    "black": lambda: np.zeros_like(IMAGE),
    "blurred": lambda: ndimage.gaussian_filter(IMAGE, 4),
    "glass": lambda: GLASS,
}


def find_unknown(model, image):
    return model.map(image).values == model.legend.unknown_value


@pytest.mark.parametrize("name", FOREIGN_IMAGES)
def test_foreign_image_is_unknown_with_no_confidence(model, name):
    result = model.map(FOREIGN_IMAGES[name](), confidence=True)
    is_unknown = result.values == model.legend.unknown_value
    assert is_unknown.mean() > 0.95
    assert not result.confidence.values[is_unknown].any()


def test_new_images_of_the_material_are_known(model):
    other_image, _ = make_scene(1, (150, 333))
    for image in (other_image, other_image[:, ::-1], (0.8 * other_image + 10).astype(np.uint8)):
        assert find_unknown(model, image).mean() < 0.02


@pytest.mark.parametrize("value", [0, 128])
def test_constant_region_is_unknown_up_to_near_its_edge(model, value):
    image, _ = make_scene(2, (260, 224))
    image[130:] = value
    is_unknown = find_unknown(model, image)
    assert is_unknown[146:].all()
    assert is_unknown[:110].mean() < 0.02


def test_masked_pixels_are_not_unknown(model):
    result = model.map(GLASS, masks=TRUTH > 1).values
    np.testing.assert_array_equal(result, np.where(TRUTH > 1, model.legend.unknown_value, 0))


@pytest.mark.slow
@pytest.mark.usefixtures("no_cross_validation")
@pytest.mark.parametrize("is_annotated", [True, False])
def test_glass_in_the_training_image_is_known_only_if_annotated(is_annotated):
    image, annotation = np.hstack([IMAGE, GLASS[:, :96]]), np.pad(make_strokes(TRUTH), ((0, 0), (0, 96)))
    annotation[60:100, -50:-40] = 4 * is_annotated
    model = dgt.train_map(image, annotation)
    assert (model.map(GLASS).values == (4 if is_annotated else model.legend.unknown_value)).mean() > 0.98
    assert (model.map(IMAGE).values == TRUTH).mean() > 0.95


def test_halo_covers_everything_that_unknown_depends_on(model):
    """The blur varies around the level at which cells become unknown, so any change of a score would show."""
    texture, (y, x) = make_texture(7, 0, (640, 1280)).astype(float), np.indices((640, 1280))
    weights = 0.25 + 0.75 * x / 1280 + 0.15 * np.sin(y / 11) * np.sin(x / 13)
    pixels = (texture + weights * (ndimage.gaussian_filter(texture, 1.5) - texture)).astype(np.uint8)[..., None]
    segmenter, halo = model.segmenter, model.segmenter.chunk_grid.halo
    expected = segmenter.predict(dgt.Strip(pixels, None), (0, 0))[32 + halo :]
    assert 0.1 < (expected["classes"] == UNKNOWN_CLASS).mean() < 0.9
    np.testing.assert_array_equal(segmenter.predict(dgt.Strip(pixels[32:], None), (32, 0))[halo:], expected)


def test_distribution_of_the_wrong_size_is_refused(model, tmp_path):
    means, whitening = model.segmenter.distribution.means, model.segmenter.distribution.whitening
    distribution = replace(model.segmenter.distribution, means=means[:, 1:], whitening=whitening[:, 1:, 1:])
    replace(model, segmenter=replace(model.segmenter, distribution=distribution)).save(tmp_path / "model")
    with pytest.raises(dgt.Refused, match='"mixture_means" has 39 columns, not 40'):
        dgt.load_model(tmp_path / "model")
