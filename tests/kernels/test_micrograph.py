"""The micro-graph's CPU kernels, against the reference implementation."""

import tracemalloc

import numpy as np
import pytest
from helpers import compute_relative_error, make_texture
from hypothesis import given, settings
from hypothesis import strategies as st
from reference.descriptors import compute_micrograph, extract_windows, solve_output_weights

from daskgraphtex import Micrograph
from daskgraphtex.images.arrays import to_picture
from daskgraphtex.kernels import cpu, micrograph_tiles

seeds = st.integers(0, 2**16)
shapes = st.tuples(st.integers(1, 70), st.integers(1, 70))
neuron_counts = st.sets(st.integers(1, 80), min_size=1, max_size=2).map(tuple)


@pytest.fixture(autouse=True)
def no_numpy_fallback():
    yield
    assert not cpu._simd_failed.is_set()


@given(seeds, shapes, st.sampled_from([1, 2, 5, 256]), neuron_counts, st.booleans())
def test_features_match_the_reference(seed, shape, level_count, neurons, scale_ridge):
    image = np.random.default_rng(seed).integers(0, level_count, shape, dtype=np.uint8)
    (actual,) = Micrograph(neurons, scale_ridge).transform([image])
    assert compute_relative_error(actual, compute_micrograph(image, neurons, scale_ridge)) < 1e-5


@settings(max_examples=20)
@given(seeds, st.integers(8, 60))
def test_only_windows_entirely_inside_the_mask_count(seed, height):
    image, mask = make_texture(seed, shape=(height, 50)), make_texture(seed, 8, shape=(height, 50)) > 90
    mask[:4, :4] = True
    (actual,) = Micrograph().transform([np.ma.masked_array(image, ~mask)])
    assert compute_relative_error(actual, compute_micrograph(image, mask=mask)) < 3e-5


@given(
    seeds,
    st.integers(micrograph_tiles.MIN_STEPS, micrograph_tiles.MAX_STEPS),
    st.integers(1, 30),
    st.sampled_from([1, 1e4]),
)
def test_int16_products_match_the_reference_and_never_overflow(seed, step_count, neuron_count, bias_scale):
    """A large `bias_scale` saturates every neuron, which gives the largest possible sums."""
    rng = np.random.default_rng(seed)
    image = make_texture(seed, shape=rng.integers(30, 90, 2))
    mask = np.ones(image.shape, bool)
    mask[: seed % 9, seed % 20 :] = False
    padded, valid = np.pad(image, 1, "edge").astype(np.float32), extract_windows(mask).all(axis=0).reshape(image.shape)
    hidden_weights, counts = rng.normal(size=(neuron_count, 10)), np.array([neuron_count])
    hidden_weights[:, 0] *= bias_scale
    moments, products = np.zeros((3, 9)), cpu.allocate_products(counts)
    cpu.add_moments(padded, valid, moments)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(micrograph_tiles, "WINDOWS_PER_STEP", valid.sum() // step_count)
        cpu.add_products(padded, valid, moments, hidden_weights, counts, products)
    (expected,) = solve_output_weights(image, [hidden_weights], 1000, mask)
    np.testing.assert_allclose(cpu.solve_output_weights(products[0], neuron_count, 1000.0).T, expected, atol=3e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern",
    [lambda y, x: x // 2, lambda y, x: (y + x) // 4, lambda y, x: (y + x) % 2, lambda y, x: (y // 8 + x // 8) % 2],
    ids=["ramp", "diagonal ramp", "fine chequerboard", "chequerboard"],
)
def test_quantization_errors_average_out_when_most_windows_are_equal(pattern):
    image = pattern(*np.indices((512, 512))).astype(np.uint8)  # the smallest size that uses int16
    actual, repeated = Micrograph(19).transform([image, image])
    assert compute_relative_error(actual, compute_micrograph(image, [19])) < 5e-5
    np.testing.assert_array_equal(actual, repeated)


@pytest.mark.parametrize("is_masked", [False, True])
def test_strips_sum_to_the_entire_image(is_masked, monkeypatch):
    monkeypatch.setattr("daskgraphtex.images.image.STRIP_PIXELS", 32 * 90)
    image, mask = make_texture(1, 4, shape=(70, 90), colour=True), np.ones((70, 90), bool)
    mask[31:33, 10:40] = mask[:20, :5] = not is_masked  # the first region crosses the boundary between two strips
    picture = to_picture(np.ma.masked_array(image, np.broadcast_to(~mask[..., None], image.shape)))
    assert [len(strip.pixels) for strip in picture.strips()] == [32, 32, 6]
    (actual,) = Micrograph(9).transform([picture])
    assert compute_relative_error(actual, compute_micrograph(image, [9], mask=mask)) < 1e-5


def test_low_contrast_on_a_large_offset_keeps_its_precision():
    image = 1e9 + make_texture(0).astype(np.float64) / 7
    assert compute_relative_error(Micrograph().transform([image])[0], compute_micrograph(image)) < 1e-5


@pytest.mark.slow
def test_a_large_image_takes_little_memory():
    image = np.tile(make_texture(0, shape=(96, 128), colour=True), (10, 10, 1))
    Micrograph().transform([image[:512, :512]])  # so that compilation is not traced
    tracemalloc.start()
    Micrograph().transform([image])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20e6
