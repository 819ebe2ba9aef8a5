"""The intervals of area fractions cover the truth, on simulated maps whose errors vary between images."""

import numpy as np
import pytest
from scipy import stats

from daskgraphtex.dense import intervals
from daskgraphtex.dense.intervals import normalize_counts

PRIORS = np.array([0.16, 0.13, 0.69, 0.02])


def simulate_pair_counts(rng, image_count, error_rate):
    """Return pixel counts of (image, mapped class, true class). With an `error_rate` of 1 the map means nothing."""
    true_fractions = rng.dirichlet(12 * PRIORS, image_count)
    rates = np.minimum(error_rate * rng.uniform(0.3, 1.7, (image_count, 1, 1)) + (error_rate == 1), 1)
    mistakes = rng.dirichlet([6, 2, 1, 1], image_count)[:, :, None]
    counts = 1e5 * true_fractions[:, None] * ((1 - rates) * np.eye(4) + rates * mistakes)
    return np.pad(counts, [(0, 0), (0, 1), (0, 1)])


def is_covered(estimate, expected):
    return (estimate.low - 1e-9 <= expected) & (expected <= estimate.high + 1e-9)


@pytest.mark.parametrize("error_rate", [0.02, 0.3, 1])
def test_200_points_give_unbiased_fractions_and_covering_intervals(error_rate):
    rng = np.random.default_rng(0)
    counts = simulate_pair_counts(rng, 3, error_rate)
    true_counts, results = counts.sum(axis=1)[:, :-1], []
    for _ in range(200):
        indices = rng.choice(counts.size, 200, p=normalize_counts(counts.ravel()))
        points = np.column_stack(np.unravel_index(indices, counts.shape))
        results.append(intervals.estimate_from_points(counts.sum(axis=2), points))
    expected = normalize_counts(true_counts.sum(axis=0))
    assert np.mean([is_covered(total, expected) for _, total in results], axis=0).min() >= 0.92
    assert np.mean([is_covered(fields, normalize_counts(true_counts)) for fields, _ in results], axis=0).min() >= 0.92
    np.testing.assert_allclose(np.mean([total.value for _, total in results], axis=0), expected, atol=0.01)
    widths = np.mean([total.high - total.low for _, total in results], axis=0)
    point_count_width = 2 * 1.96 * np.sqrt(expected[2] * (1 - expected[2]) / 200)  # without the map
    assert widths[2] < point_count_width * (0.6 if error_rate == 0.02 else 1.15)


def test_points_in_one_stratum_give_the_clopper_pearson_interval():
    points = np.array([(0, 0, 0)] * 43 + [(0, 0, 1)] * 7)
    total = intervals.estimate_from_points(np.array([[900, 0, 0]]), points).total
    np.testing.assert_allclose([total.low[1], total.high[1]], stats.binomtest(7, 50).proportion_ci())


def test_points_of_no_class_leave_their_area_out():
    points = np.array([(0, 0, 0)] * 10 + [(0, 1, 1)] * 10 + [(0, 2, 2)] * 18 + [(0, 2, 1)] * 2)
    total = intervals.estimate_from_points(np.array([[100, 100, 1000]]), points).total
    np.testing.assert_allclose(total.value, [1 / 3, 2 / 3])


@pytest.mark.parametrize("labelled_count", [1, 3, 8])
def test_truth_of_some_images_corrects_the_others(labelled_count):
    rng, coverages, errors = np.random.default_rng(0), [], []
    for _ in range(200):
        counts = simulate_pair_counts(rng, 12, 0.25)[:, :-1, :-1]
        pixel_counts, expected = counts.sum(axis=2), normalize_counts(counts.sum(axis=1))
        known = np.where(np.arange(12)[:, None] < labelled_count, expected, np.nan)
        known_errors = (expected - normalize_counts(pixel_counts))[:labelled_count]
        error_rate = 1 - np.trace(normalize_counts(counts[:labelled_count].sum(axis=0).ravel()).reshape(4, 4))
        fields, total = intervals.estimate_from_errors(pixel_counts, known, known_errors, error_rate)
        coverages.append([is_covered(fields, expected)[-1], is_covered(total, expected.mean(axis=0))])
        errors.append([total.value, normalize_counts(pixel_counts.sum(axis=0))] - expected.mean(axis=0))
    assert np.mean(coverages, axis=0).min() >= 0.92
    corrected_bias, mapped_bias = np.abs(np.mean(errors, axis=0)).max(axis=1)
    assert corrected_bias < 0.015 < 0.1 < mapped_bias


def test_corrected_total_keeps_the_area_that_the_truth_shows():
    pixel_counts, true_fractions = np.array([[70, 30], [100, 0]]), np.array([[0.94, 0.06], [np.nan, np.nan]])
    _, total = intervals.estimate_from_errors(pixel_counts, true_fractions, np.array([[0.24, -0.24]]), 0.24)
    np.testing.assert_allclose(total.value, [0.97, 0.03])


def test_total_of_a_perfect_map_has_the_t_interval_of_its_images():
    pixel_counts = np.array([[10, 90], [30, 70], [25, 75], [15, 85]])
    total = intervals.estimate_from_confidence(pixel_counts, 0 * pixel_counts).total
    total = intervals.add_image_variation(total, pixel_counts)
    expected = stats.ttest_1samp(pixel_counts[:, 0] / 100, 0).confidence_interval()
    np.testing.assert_allclose([total.low[0], total.high[0]], expected)


def test_confidence_bounds_assume_that_no_errors_cancel():
    fields, _ = intervals.estimate_from_confidence(np.array([[20, 30, 50]]), np.array([[2.0, 3, 1]]))
    np.testing.assert_allclose([fields.low[0], fields.high[0]], [[0.18, 0.27, 0.49], [0.24, 0.33, 0.55]])
