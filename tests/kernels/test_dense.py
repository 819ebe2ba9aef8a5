"""The kernels of dense features and maps, against their reference implementations."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import dense as reference
from scipy.special import softmax

from daskgraphtex.dense.features import (
    NEURON_COUNT,
    RIDGE_PENALTY,
    FeatureGrid,
    apply_cell_kernel,
    build_graph_encoder,
    compute_softmax,
    project_features,
    sample_features,
)
from daskgraphtex.dense.predictor import classify_pixels
from daskgraphtex.kernels import dense, grids

seeds, cell_sides = st.integers(0, 2**32 - 1), st.sampled_from([1, 2, 4, 8])


def make_plane(seed, cell_side):
    """Return a random plane with or without ties, and with any masked fraction. The widest spans two tiles."""
    rng = np.random.default_rng(seed)
    plane = rng.normal(0, 30, (cell_side * rng.integers(1, 4), cell_side * rng.choice([1, 3, 9, 70])))
    plane = np.round(plane / 20) * 20 if rng.random() < 0.5 else plane
    plane[rng.random(plane.shape) < rng.choice([0, 0.1, 0.8])] = np.nan
    return plane.astype(np.float32)


@settings(max_examples=20)
@given(seeds, cell_sides)
def test_contrasts_match_the_reference(seed, cell_side):
    plane = make_plane(seed, cell_side)
    sums = dense.compute_contrast_sums(plane, cell_side)
    np.testing.assert_allclose(sums, reference.compute_contrast_sums(plane, cell_side), rtol=1e-4, atol=0.3)
    for is_detailed in (True, False):
        actual = apply_cell_kernel(dense.compute_contrast_features, sums, is_detailed)
        expected = reference.compute_contrast_features(sums.astype(float), is_detailed)
        np.testing.assert_allclose(actual, expected, atol=0.01)


@settings(max_examples=20)
@given(seeds, cell_sides)
def test_the_micrograph_of_each_cell_matches_the_reference(seed, cell_side):
    plane, encoder = make_plane(seed, cell_side), build_graph_encoder()
    sums = dense.compute_graph_sums(plane, cell_side, encoder)
    actual = apply_cell_kernel(dense.solve_graph_weights, sums, NEURON_COUNT + 1, RIDGE_PENALTY)
    expected = reference.compute_graph_weights(plane, cell_side, encoder, RIDGE_PENALTY)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@given(seeds)
def test_downsampling_averages_the_unmasked_pixels(seed):
    plane = make_plane(seed, 2)
    expected = np.ma.masked_invalid(plane).reshape(len(plane) // 2, 2, -1, 2).mean(axis=(1, 3)).filled(np.nan)
    np.testing.assert_allclose(dense.downsample_masked(plane), expected, atol=1e-4)


@settings(max_examples=20)
@given(seeds)
def test_blurring_sampling_and_projection_match_the_reference(seed):
    rng = np.random.default_rng(seed)
    shape, output_count = rng.integers(1, 6, 2), rng.integers(1, 8)
    feature_grids = [
        FeatureGrid(level, rng.standard_normal((rng.integers(1, 12), *(shape << 2 - level)), np.float32))
        for level in (1, 0, 2, 1)
    ]
    values = feature_grids[0].values
    np.testing.assert_allclose(grids.blur_grid(values), reference.blur_grid(values), atol=1e-5)
    x = reference.upsample_to_finest_level(feature_grids)
    cell_indices = rng.integers(x.shape[1], size=99)
    np.testing.assert_allclose(sample_features(feature_grids, cell_indices), x[:, cell_indices].T, atol=1e-5)
    weights = rng.standard_normal((len(x), output_count), np.float32)
    bias = rng.standard_normal(output_count, np.float32)
    actual = compute_softmax(project_features(feature_grids, weights, bias)).reshape(output_count, -1)
    np.testing.assert_allclose(actual, softmax(weights.T @ x + bias[:, None], axis=0), atol=1e-4)


@given(seeds)
def test_an_adam_step_matches_its_definition(seed):
    parameters, gradient, mean, square = state = np.random.default_rng(seed).random((4, 50), np.float32)
    expected = 0.99 * parameters - 0.1 * (0.9 * mean + 0.1 * gradient) / np.sqrt(0.99 * square + 0.01 * gradient**2)
    grids.apply_adam_step(parameters, gradient, state[2:], 0.1, 0.01)
    np.testing.assert_allclose(parameters, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell_side", "plane_count", "masked_fraction"), [(2, 1, 0.7), (2, 3, 0), (4, 1, 0), (4, 3, 0.7)]
)
def test_pixel_classes_match_the_reference(cell_side, plane_count, masked_fraction):
    rng = np.random.default_rng(cell_side + plane_count)
    planes = rng.normal(0, 9, (plane_count, 7 * cell_side, 8 * cell_side)).astype(np.float32)
    planes[:, rng.random(planes.shape[1:]) < masked_fraction] = np.nan
    logits = rng.normal(size=(3, 7, 8))
    logits[0, :, :4] += 9  # in these columns all cells agree
    probabilities = softmax(logits, axis=0).astype(np.float32)
    layers = classify_pixels(probabilities, planes, planes.shape[1:])
    expected = reference.compute_pixel_probabilities(probabilities, planes, cell_side)
    np.testing.assert_array_equal(layers["classes"], (expected.argmax(axis=0) + 1) * expected.any(axis=0))
    np.testing.assert_allclose(layers["confidence"], 100 * expected.max(axis=0), atol=0.51)


@pytest.mark.parametrize("seed", range(4))
def test_pixel_samples_match_the_reference(seed):
    plane, step = make_plane(seed, 4), 2 ** (seed % 3)
    rows, columns = np.divmod(np.flatnonzero(~np.isnan(plane))[:300], plane.shape[1])
    expected = [reference.compute_derivatives(plane, step, y, x) for y, x in zip(rows, columns, strict=True)]
    np.testing.assert_allclose(grids.compute_derivatives(plane, step, rows, columns).T, expected, atol=1e-3)
    grid = np.random.default_rng(seed).normal(size=(2, len(plane) // 4, plane.shape[1] // 4)).astype(np.float32)
    expected = reference.interpolate_cells(grid, 4, rows, columns)
    np.testing.assert_allclose(grids.interpolate_cells(grid, 4, rows, columns), expected, atol=1e-5)
