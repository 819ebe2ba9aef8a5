"""The detector's own features, against their definitions."""

import numpy as np
from reference import detection as reference

from daskgraphtex.dense.anomaly import cells


def test_line_extremes_match_their_definition():
    plane = np.random.default_rng(0).normal(size=(8, 12)).astype(np.float32)
    plane[3, 5] = np.nan
    expected = [reference.compute_line_extremes(plane, step) for step in cells.LINE_STEPS]
    np.testing.assert_allclose(cells.compute_line_extremes(plane), expected, atol=1e-6)


def test_context_is_the_median_of_the_unmasked_surroundings():
    grid, weights = np.random.default_rng(0).random((2, 1, 24, 40), np.float32)
    weights[..., :18] = 0
    expected = reference.compute_context(grid[0], weights[0])
    np.testing.assert_allclose(cells.compute_context(grid, weights)[0], expected, atol=1e-6)
