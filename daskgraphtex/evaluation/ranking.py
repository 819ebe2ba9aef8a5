"""How well probabilities rank the rows: AUC and average precision with intervals over units, and their curves."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .metrics import Curves, compute_wilson_interval
from .sample import Sample

MAX_CURVE_POINTS, MAX_CURVE_CLASSES, CALIBRATION_BIN_COUNT = 200, 8, 10


class _ClassRanking(NamedTuple):
    """The metrics of one class against the rest, and the first-order effect on them of each unit."""

    values: np.ndarray  # AUC and average precision
    unit_effects: np.ndarray  # 2 × units
    row_counts: np.ndarray  # positive and negative
    unit_counts: np.ndarray


def compute_ranking_metrics(
    sample: Sample, test_indices: np.ndarray, probabilities: np.ndarray, is_cross_validated: bool
) -> tuple[dict[str, Any], dict[str, dict[str, float | None]]]:
    """Return the `Evaluation` fields of `sample.positive`, or their means over classes; and those of `per_class`.

    `probabilities` has a row for each of `test_indices`. A class counts if it has a column, and some but not all rows.
    """
    truth, units, classes = sample.y[test_indices], pd.factorize(sample.units[test_indices])[0], sample.classes
    support, positive = np.bincount(truth, minlength=len(classes)), sample.positive_index
    repeat_count = len(test_indices) / np.count_nonzero(np.bincount(test_indices))
    rankings = {
        index: _rank_class(column, truth == index, units)
        for index, column in enumerate(probabilities.T)
        if 0 < support[index] < len(truth)
    }
    per_class: dict[str, dict[str, float | None]] = {name: {"auc": None, "average_precision": None} for name in classes}
    for index, ranking in rankings.items():
        per_class[classes[index]] = dict(zip(("auc", "average_precision"), ranking.values.tolist(), strict=True))
    if not (reported := {index: ranking for index, ranking in rankings.items() if positive in (None, index)}):
        return {}, per_class

    values, unit_effects, *_ = (np.mean(field, axis=0) for field in zip(*reported.values(), strict=True))
    # The number of independent trials that each metric is worth if rows, or else units, are independent. For AUC it
    # is Newcombe's variance near 1. The two classes of a binary target give one AUC, so they do not add up.
    trial_counts = np.zeros((2, 2))
    for ranking in reported.values():
        positive_counts, negative_counts = np.transpose([ranking.row_counts / repeat_count, ranking.unit_counts])
        trial_counts += [2 / (1 / positive_counts + 1 / negative_counts), positive_counts]
    trial_counts[0] /= 2 if len(reported) == 2 else 1
    # As for the accuracy, cross-validation doubles the variance at chance.
    inflation = 1 + is_cross_validated * min(2 * (1 - values[0]), 1)
    fields: dict[str, Any] = {}
    for name, value, effects, counts in zip(
        ("auc", "average_precision"), values, unit_effects, trial_counts, strict=True
    ):
        fields[name] = float(value)
        fields[f"{name}_interval"] = compute_wilson_interval(value, effects, counts[0], counts[1], inflation)
    hardest = sorted(reported, key=lambda index: reported[index].values[0])[:MAX_CURVE_CLASSES]
    fields["curves"] = {classes[index]: compute_curves(probabilities[:, index], truth == index) for index in hardest}
    return fields, per_class


def _rank_class(probability: np.ndarray, is_positive: np.ndarray, units: np.ndarray) -> _ClassRanking:
    """Compute AUC from DeLong's placements, and average precision as the mean precision at the positive rows."""
    positives, negatives = probability[is_positive], probability[~is_positive]
    order, sorted_negatives = np.argsort(positives), np.sort(negatives)
    positives, positive_units, negative_units = positives[order], units[is_positive][order], units[~is_positive]

    def count_lower(reference: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.searchsorted(reference, values, "left"), np.searchsorted(reference, values, "right")

    negatives_below, negatives_up_to = count_lower(sorted_negatives, positives)
    positives_below, positives_up_to = count_lower(positives, negatives)
    peers_below, peers_up_to = count_lower(positives, positives)
    positive_placements = (negatives_below + negatives_up_to) / (2 * len(negatives))
    negative_placements = 1 - (positives_below + positives_up_to) / (2 * len(positives))

    # A row changes the precision at every positive row that it is not below.
    selected_counts = len(probability) - peers_below - negatives_below
    precisions = (len(positives) - peers_below) / selected_counts
    gains = np.append(0, np.cumsum((1 - precisions) / selected_counts))[peers_up_to]
    losses = np.append(0, np.cumsum(precisions / selected_counts))[positives_up_to]

    def sum_by_unit(positive_terms: np.ndarray, negative_terms: np.ndarray) -> np.ndarray:
        sums = np.bincount(positive_units, positive_terms - positive_terms.mean(), units.max() + 1)
        return sums + np.bincount(negative_units, negative_terms - negative_terms.mean(), units.max() + 1)

    auc_effects = sum_by_unit(positive_placements / len(positives), negative_placements / len(negatives))
    return _ClassRanking(
        np.array([positive_placements.mean(), precisions.mean()]),
        np.array([auc_effects, sum_by_unit(precisions + gains, -losses) / len(positives)]),
        np.array([len(positives), len(negatives)]),
        np.array([np.count_nonzero(np.bincount(side)) for side in (positive_units, negative_units)]),
    )


def compute_curves(probability: np.ndarray, is_positive: np.ndarray) -> Curves:
    """Return the curves, at up to `MAX_CURVE_POINTS` thresholds that are evenly spaced along the ROC curve."""
    thresholds, indices = np.unique(-probability, return_inverse=True)
    true_counts, false_counts = (np.cumsum(np.bincount(indices, side)) for side in (is_positive, ~is_positive))
    recall, false_positive_rate = true_counts / true_counts[-1], false_counts / false_counts[-1]
    points = np.arange(len(thresholds))
    if len(points) > MAX_CURVE_POINTS:
        points = np.unique(np.searchsorted(recall + false_positive_rate, np.linspace(0, 2, MAX_CURVE_POINTS)))
    bins = np.searchsorted(np.linspace(0, 1, CALIBRATION_BIN_COUNT + 1)[1:-1], probability)
    bin_sizes, probability_sums, positive_counts = (
        np.bincount(bins, terms) for terms in (None, probability, is_positive)
    )
    is_used = bin_sizes > 0
    return Curves(
        threshold=(-thresholds[points]).tolist(),
        false_positive_rate=false_positive_rate[points].tolist(),
        recall=recall[points].tolist(),
        precision=(true_counts / (true_counts + false_counts))[points].tolist(),
        mean_probability=(probability_sums[is_used] / bin_sizes[is_used]).tolist(),
        positive_fraction=(positive_counts[is_used] / bin_sizes[is_used]).tolist(),
        bin_size=bin_sizes[is_used].tolist(),
    )
