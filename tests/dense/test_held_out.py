"""What `train_map` derives from held-out annotations: calibrated confidence, and the errors of the fractions."""

import numpy as np
import pytest
from helpers import make_texture

import daskgraphtex as dgt
from daskgraphtex.dense.training import fit_confidence_table


@pytest.fixture(scope="module")
def random_label_model():
    """Two images of one texture. Class 1 covers three quarters of the first, and a quarter of the second."""
    rng = np.random.default_rng(0)
    blocks = [1 + (rng.permutation(16) >= count).reshape(4, 4) for count in (12, 4)]
    annotations = [labels.repeat(24, axis=0).repeat(24, axis=1) for labels in blocks]
    return dgt.train_map([make_texture(seed, 4, (96, 96)) for seed in range(2)], annotations)


@pytest.mark.slow
def test_confidence_on_random_labels_is_at_most_chance(random_label_model):
    assert random_label_model.map(make_texture(9, 4, (96, 96)), confidence=True).confidence.mean() < 55


@pytest.mark.slow
def test_fraction_errors_are_true_minus_mapped(random_label_model):
    first, second = random_label_model.fraction_errors  # each image is mapped with the other's class frequencies
    assert first[0] > 0.2
    assert second[0] < -0.2
    assert [sum(first), sum(second)] == pytest.approx([0, 0])


def test_strokes_give_no_fraction_errors(model):
    assert not model.fraction_errors


@pytest.mark.parametrize(("can_raise", "expected"), [(True, [80, 85, 90]), (False, [60, 85, 90])])
def test_confidence_table_is_the_monotonic_accuracy(can_raise, expected):
    correct_counts, percents = np.zeros(101, int), [60, 90, 95, 100]
    correct_counts[percents] = 800_000, 880_000, 820_000, 900_000
    table = fit_confidence_table((10**6 - correct_counts) * (correct_counts > 0), correct_counts, can_raise)
    assert [table[60], table[95], table[100]] == expected
    assert table == sorted(table)
