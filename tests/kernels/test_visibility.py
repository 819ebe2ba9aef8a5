"""Visibility graphs, against their definition in exact arithmetic."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference.descriptors import compute_visibility_degrees

from daskgraphtex import visibility_degrees
from daskgraphtex.kernels.visibility import GRAPH_KINDS, compute_degrees_by_distance

values = st.one_of(st.just(0), st.integers(-3, 3), st.integers(0, 2**20).map(lambda n: n / 2**10))


@pytest.mark.parametrize("graph", GRAPH_KINDS)
@given(st.lists(values, max_size=30), st.integers(1, 3))
def test_degrees_match_the_reference_with_ties_and_zeros(graph, series, distance):
    expected = compute_visibility_degrees(series, graph, distance)
    np.testing.assert_allclose(visibility_degrees(series, graph, distance), expected)


@pytest.mark.parametrize("graph", GRAPH_KINDS)
def test_monotone_convex_and_concave_series_match_the_reference(graph):
    t = np.arange(36.0)  # the convex series has more edges than the kernel's first allocation
    batch = np.array([t, -t, (t - 20) ** 2, -((t - 20) ** 2), 0 * t])
    expected = [compute_visibility_degrees(series, graph, 2) for series in batch]
    np.testing.assert_allclose(visibility_degrees(batch, graph, 2), expected)


@pytest.mark.parametrize("graph", ["horizontal", "natural"])
@settings(max_examples=20)
@given(st.integers(0, 2**16), st.floats(-2, 2), st.sampled_from([1, 3, 1000]))
def test_counting_baseline_runs_equals_listing_edges(graph, seed, threshold, scale):
    batch = np.rint(scale * np.random.default_rng(seed).normal(size=(20, 300)).clip(threshold)) + seed % 7
    expected = [compute_degrees_by_distance(series, graph, 1)[1] for series in batch]
    np.testing.assert_array_equal(visibility_degrees(batch, graph), expected)


def test_a_worked_example():
    series = [0, 3, 0, 0, 1, 2, 0, 5, 4, 4]
    assert visibility_degrees(series).tolist() == [1, 5, 2, 2, 3, 4, 2, 4, 2, 1]
    assert visibility_degrees(series, distance=2).tolist() == [5, 14, 7, 5, 11, 14, 8, 13, 5, 2]
    np.testing.assert_allclose(visibility_degrees(series, "weighted")[:3], [1.249, 4.636, 3.086], atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, np.nan],), "NaN or infinity"),
        (([np.inf, 1],), "NaN or infinity"),
        (([1], "upright"), "graph should be"),
        (([1], "natural", 0), "distance should be"),
        (([[[1]]],), "2-D batch"),
    ],
)
def test_invalid_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        visibility_degrees(*arguments)
