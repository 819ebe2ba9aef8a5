import numpy as np
import pytest
from helpers import make_texture
from hypothesis import given, settings
from hypothesis import strategies as st
from reference.descriptors import compute_multiscale

import daskgraphtex as dgt


@pytest.mark.slow
@settings(max_examples=15)
@given(st.integers(0, 99), st.tuples(st.integers(40, 90), st.integers(40, 90)), st.booleans(), st.booleans())
def test_features_equal_reference(seed, shape, is_colour, is_masked):
    image, mask = make_texture(seed, seed % 9, shape, is_colour), np.ones(shape, bool)
    mask[:5, seed % 30 :] = not is_masked
    (features,) = dgt.Multiscale().transform([np.dstack([image, 255 * mask.astype(np.uint8)])])
    np.testing.assert_allclose(features, compute_multiscale(image, mask), atol=2e-3)


def test_size_matters_less_than_texture():
    periodic = np.pad(make_texture(0, 1, (128, 128), colour=True), ((0, 128), (0, 128), (0, 0)), mode="symmetric")
    images = [periodic, np.tile(periodic, (3, 3, 1)), make_texture(0, 2, (256, 256), colour=True)]
    small, large, other_texture = dgt.Multiscale().transform(images)
    assert np.median(abs(small - large)) < np.median(abs(small - other_texture)) / 10


def test_invariant_setting_removes_right_angles_and_reflections():
    image = make_texture(0, 1, (45, 62), colour=True)
    features = dgt.Multiscale(invariant=True).transform([image, np.rot90(image), image[::-1], image.swapaxes(0, 1)])
    np.testing.assert_allclose(features[1:], features[[0, 0, 0]], atol=1e-6)
    assert not np.allclose(*dgt.Multiscale().transform([image, np.rot90(image)]), atol=1e-2)
