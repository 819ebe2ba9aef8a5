"""`structure` against its definition, and its invariances."""

import numpy as np
import pytest
from helpers import make_texture
from hypothesis import given, settings
from hypothesis import strategies as st
from reference.structure import compute_structure
from scipy.ndimage import rotate

import daskgraphtex as dgt

STRUCTURE = dgt.Structure()
FEATURE_NAMES = np.array(STRUCTURE.feature_names())


@pytest.mark.slow
@settings(max_examples=10)
@given(st.integers(0, 99), st.tuples(st.integers(66, 110), st.integers(66, 110)), st.booleans(), st.booleans())
def test_features_equal_reference(seed, shape, is_colour, is_masked):
    image, mask = make_texture(seed, seed % 9, shape, is_colour), np.ones(shape, bool)
    mask[:7, 20 + seed % 30 :] = not is_masked
    (features,) = STRUCTURE.transform([np.dstack([image, 255 * mask.astype(np.uint8)])])
    np.testing.assert_allclose(features, compute_structure(image, mask), atol=3e-3)


@pytest.mark.parametrize("shape", [(45, 62), (64, 64), (3, 17)])
def test_features_are_invariant_to_right_angles_and_reflections(shape):
    image = make_texture(0, 2, shape, colour=True)
    features = STRUCTURE.transform([image, np.rot90(image), image[::-1], image.swapaxes(0, 1)])
    np.testing.assert_allclose(features[1:], features[[0, 0, 0]], atol=2e-4)


@pytest.mark.slow
def test_rotation_and_size_matter_less_than_texture():
    large, other_texture = make_texture(0, 5, (400, 600), colour=True), make_texture(0, 2, (256, 256), colour=True)
    rotated = rotate(large[:, :400], 30, reshape=False)[72:-72, 72:-72]
    features = STRUCTURE.transform([large[:256, :256], rotated, large, other_texture])
    finest = features[:, np.char.startswith(FEATURE_NAMES, "shape.0")]
    rotation_distance, size_distance, texture_distance = np.linalg.norm(finest[1:] - finest[0], axis=1)
    assert max(rotation_distance, size_distance) < texture_distance / 2


def test_shape_block_is_invariant_to_hue():
    grey = make_texture(0, 4, (64, 64)) // 2 + 60
    difference = abs(np.subtract(*STRUCTURE.transform([grey, np.dstack([grey + 10, grey, grey - 10])])))
    is_shape = np.char.startswith(FEATURE_NAMES, "shape")
    assert difference[is_shape].max() < 0.01
    assert difference[~is_shape].max() > 0.5


def test_masked_out_tiles_of_a_large_image_have_no_effect():
    image = np.dstack([make_texture(0, 4, (600, 520)), np.zeros((600, 520), np.uint8)])
    image[:150, :150, 1] = 255
    np.testing.assert_array_equal(*STRUCTURE.transform([image, image[:300, :260]]))
