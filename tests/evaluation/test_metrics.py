"""Confidence intervals and tests between methods hold their nominal levels."""

from itertools import permutations

import numpy as np
import pytest

from daskgraphtex.evaluation.metrics import (
    apply_holm_correction,
    compute_accuracy_interval,
    run_corrected_t_test,
    run_permutation_test,
)

ROWS = np.arange(200)
IS_CORRECT = ROWS >= 40


def test_accuracy_interval_counts_units_and_not_rows():
    wilson_interval = (0.739, 0.850)  # for 160 of 200
    assert compute_accuracy_interval(ROWS, ROWS, IS_CORRECT) == pytest.approx(wilson_interval, abs=0.002)
    assert np.ptp(compute_accuracy_interval(ROWS // 20, ROWS, IS_CORRECT)) > 0.4


def test_permutation_test_counts_units_and_not_rows():
    assert run_permutation_test(ROWS, ROWS >= 0, IS_CORRECT) < 0.001
    assert run_permutation_test(ROWS // 20, ROWS >= 0, IS_CORRECT) == pytest.approx(0.5, abs=0.02)  # two units differ


def test_corrected_t_test_holds_its_level_for_equal_methods():
    generator, p_values = np.random.default_rng(0), []
    for _ in range(400):
        row_differences = np.tile(generator.normal(size=100), (30, 1))  # noise that all 30 splits share
        p_values.append(run_corrected_t_test(generator.permuted(row_differences, axis=1)[:, :20].mean(axis=1), 20 / 80))
    assert 0.01 < np.mean(np.array(p_values) < 0.05) < 0.08


def test_corrected_t_test_of_equal_differences_is_a_sign_test():
    assert (run_corrected_t_test(np.zeros(3), 1), run_corrected_t_test(np.full(3, 0.1), 1)) == (1, 0.25)


@pytest.mark.parametrize("order", [list(order) for order in permutations(range(3))], ids=str)
def test_holm_correction_ignores_the_order(order):
    p_values, expected = np.array([0.01, 0.04, 0.03]), np.array([0.03, 0.06, 0.06])
    np.testing.assert_allclose(apply_holm_correction(p_values[order]), expected[order])
