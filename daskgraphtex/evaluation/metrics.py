"""The result of an evaluation: its metrics, their confidence intervals over units, and tests between methods."""

from dataclasses import dataclass, field
from math import nan
from typing import Any, TypedDict

import numpy as np
import pandas as pd
lazy from scipy.special import stdtr, stdtrit

lazy from .sample import Sample

PER_CLASS_KEYS = ("split_accuracies", "classes", "per_class", "confusion")
CLASSIFICATION_KEYS = ("accuracy", "balanced_accuracy", "chance", *PER_CLASS_KEYS)
REGRESSION_KEYS = ("r2", "rmse", "mae", "chance_rmse")
RANKING_KEYS = ("auc", "auc_interval", "average_precision", "average_precision_interval")
POSITIVE_KEYS = ("positive", "sensitivity", "sensitivity_interval", "specificity", "specificity_interval", "threshold")
OPTIONAL_KEYS = (
    "alter",
    "augmentations",
    "confounder",
    "chosen",
    "by",
    "pooling",
    "unfamiliar",
    "operating_point",
    *RANKING_KEYS,
    *POSITIVE_KEYS,
)
PERMUTATION_COUNT = 10_000
MAX_ERROR_FACTOR = 100  # between the estimate of 1 - R² and either end of its interval


class Curves(TypedDict):
    """The curves of one class against the rest. The first four lists have one entry for each of some thresholds."""

    threshold: list[float]  # descending; a row is positive from this probability up
    false_positive_rate: list[float]
    recall: list[float]
    precision: list[float]
    # The calibration curve, with one entry for each tenth of the range of probabilities that has rows.
    mean_probability: list[float]
    positive_fraction: list[float]
    bin_size: list[int]


@dataclass(kw_only=True, repr=False)
class Evaluation:
    """The result of `evaluate` for one selection, or of `score`. Metrics that do not apply are NaN or empty.

    Attributes
    ----------
    alter : the perturbation that was applied to the tested images, if any.
    augmentations : in the evaluation of a model that `run` saved, the `alterations` of that model; else None.
    accuracy, balanced_accuracy : from 0 to 1, over all tested rows and as the mean over classes.
    chance : the majority baseline, which is the accuracy of always predicting the most frequent class.
    auc, average_precision : of the class `positive` against the rest, or else the mean over classes.
    sensitivity, specificity : the fractions of `positive` rows, and of the others, that were predicted as such.
    auc_interval, average_precision_interval, sensitivity_interval, specificity_interval : at 95%, over units.
    threshold : the probability from which a model predicts `positive`, if it has one.
    operating_point : in the evaluation of a model that `run` saved, the rate that its threshold was chosen for.
    curves : the ROC, precision-recall and calibration curves of `positive`, or else of up to eight hardest classes.
    by, pooling : the column whose values were the specimens, and how many answers each pooling of their rows gave.
    unfamiliar : in `score`, the number of counted rows that are out of distribution.
    r2, rmse, mae : for a numeric target. `chance_rmse` is the error of always predicting the mean.
    baseline : the accuracy or R² to beat. It is `chance`, or 0 for a number, unless there is a `confounder`.
    confounder : the file metadata, such as "file format", that alone reaches `baseline` on held-out rows, if any.
    interval : the 95% confidence interval of the accuracy, or of R².
    spread : the standard deviation over splits of the accuracy, or of the RMSE.
    rows, left_out : the number of rows, or with `by` of specimens, that were used; and of the rows that were
        excluded, by reason.
    duplicates : the number of rows that repeat another's image.
    chosen : what `auto` chose, such as "lda on structure", and in how many splits.
    confusion : the true class, the predicted class and the count, for each cell that is not zero.
    predictions : `image`, `split`, the true `label` or `value`, `predicted` and `probability_<class>`, for each time
        that a row was tested. With `by`, that column replaces `image`; `rows` and `deciding_image_1` to 3 are added.
    """

    features: str
    classifier: str
    protocol: str
    where: str | None
    alter: str | None = None
    augmentations: list[str] | None = None
    target: str
    by: str | None = None
    positive: str | None = None
    accuracy: float = nan
    balanced_accuracy: float = nan
    chance: float = nan
    auc: float = nan
    auc_interval: tuple[float, float] | None = None
    average_precision: float = nan
    average_precision_interval: tuple[float, float] | None = None
    sensitivity: float = nan
    sensitivity_interval: tuple[float, float] | None = None
    specificity: float = nan
    specificity_interval: tuple[float, float] | None = None
    threshold: float | None = None
    operating_point: dict[str, float] = field(default_factory=dict)
    r2: float = nan
    rmse: float = nan
    mae: float = nan
    chance_rmse: float = nan
    baseline: float = nan
    confounder: str | None = None
    interval: tuple[float, float]
    spread: float | None
    rows: int
    duplicates: int
    left_out: dict[str, int]
    unfamiliar: int | None = None
    notes: list[str]
    pooling: dict[str, int] = field(default_factory=dict)
    chosen: dict[str, int] = field(default_factory=dict)
    split_accuracies: list[float] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    per_class: dict[str, dict[str, float | None]] = field(default_factory=dict)
    confusion: list[tuple[str, str, int]] = field(default_factory=list)
    curves: dict[str, Curves] = field(default_factory=dict)
    predictions: pd.DataFrame

    @property
    def score(self) -> float:
        """The accuracy, or R² for a numeric target."""
        return self.accuracy if self.classes else self.r2

    def summary(self) -> dict[str, Any]:
        """Return every attribute that applies, except `curves` and `predictions`, as JSON values."""
        unset_keys = [key for key in OPTIONAL_KEYS if getattr(self, key) in (None, {}, nan)]
        omitted_keys = (
            "curves",
            "predictions",
            *(REGRESSION_KEYS if self.classes else CLASSIFICATION_KEYS),
            *unset_keys,
        )
        return {key: value for key, value in vars(self).items() if key not in omitted_keys}

    def confusion_matrix(self) -> pd.DataFrame:
        """Return the counts with true classes as rows, and predicted classes as columns."""
        counts = pd.DataFrame(self.confusion, columns=range(3)).pivot(index=0, columns=1, values=2)
        return counts.reindex(index=self.classes, columns=self.classes).fillna(0).astype(int)

    def __repr__(self) -> str:
        items = (f"{key}={value!r}" for key, value in self.summary().items() if key not in PER_CLASS_KEYS)
        return f"Evaluation({', '.join(items)})"


def compute_classification_metrics(
    sample: Sample, test_indices: np.ndarray, split_indices: np.ndarray, predicted: np.ndarray, is_cross_validated: bool
) -> dict[str, Any]:
    """Return the `Evaluation` fields for the class indices `predicted`. The indices are those of a `SplitPlan`."""
    truth, classes = sample.y[test_indices], sample.classes
    is_correct = predicted == truth
    support, positives, hits = (np.bincount(y, minlength=len(classes)) for y in (truth, predicted, truth[is_correct]))
    accuracy, chance = float(is_correct.mean()), float(support.max() / len(truth))
    split_accuracies = np.bincount(split_indices, is_correct) / np.bincount(split_indices)
    cells, cell_counts = np.unique(truth.astype(np.int64) * len(classes) + predicted, return_counts=True)
    # The errors of rows that are in each other's training sets are correlated. At chance that doubles the variance,
    # and the effect shrinks with the error rate.
    inflation = 1 + is_cross_validated * min((1 - accuracy) / max(1 - chance, 1e-9), 1)
    return {
        "accuracy": accuracy,
        "balanced_accuracy": float((hits[support > 0] / support[support > 0]).mean()),
        "chance": chance,
        "interval": compute_accuracy_interval(sample.units, test_indices, is_correct, inflation),
        "spread": _compute_split_deviation(split_accuracies),
        "split_accuracies": split_accuracies.tolist(),
        "classes": classes.tolist(),
        "per_class": {
            name: {
                "precision": float(hits[index] / positives[index]) if positives[index] else None,
                "recall": float(hits[index] / support[index]) if support[index] else None,
                "tested": int(support[index]),
            }
            for index, name in enumerate(classes)
        },
        "confusion": list(zip(*classes[np.array(divmod(cells, len(classes)))], cell_counts.tolist(), strict=True)),
    }


def find_rare_classes(per_class: dict[str, dict[str, Any]]) -> list[str]:
    """Return the tested classes of under half the mean size, lowest recall first."""
    sizes = {name: metrics["tested"] for name, metrics in per_class.items() if metrics["tested"]}
    max_size = np.mean(list(sizes.values())) / 2
    return sorted((name for name in sizes if sizes[name] < max_size), key=lambda name: per_class[name]["recall"])


def compute_positive_metrics(
    sample: Sample, test_indices: np.ndarray, predicted: np.ndarray, is_cross_validated: bool
) -> dict[str, Any]:
    """Return the `Evaluation` fields for `sample.positive`. A rate is left out if none of its rows was tested."""
    is_positive = sample.y[test_indices] == sample.positive_index
    is_correct = (predicted == sample.positive_index) == is_positive
    sides = {name: mask for name, mask in (("sensitivity", is_positive), ("specificity", ~is_positive)) if mask.any()}
    inflation = 1 + is_cross_validated * min(sum(1 - is_correct[mask].mean() for mask in sides.values()), 1)
    fields: dict[str, Any] = {"positive": sample.classes[sample.positive_index]}
    for name, mask in sides.items():
        fields[name] = float(is_correct[mask].mean())
        fields[f"{name}_interval"] = compute_accuracy_interval(
            sample.units, test_indices[mask], is_correct[mask], inflation
        )
    return fields


def compute_regression_metrics(
    sample: Sample, test_indices: np.ndarray, split_indices: np.ndarray, predicted: np.ndarray
) -> dict[str, Any]:
    """Return the `Evaluation` fields for the numbers `predicted`. The indices are those of a `SplitPlan`."""
    truth = sample.truth[test_indices]
    squared_errors = (predicted - truth) ** 2
    r2 = float(1 - squared_errors.mean() / truth.var()) if np.ptp(truth) else 0.0
    factor = _compute_error_factor(pd.factorize(sample.units[test_indices])[0], truth, squared_errors)
    split_errors = np.sqrt(np.bincount(split_indices, squared_errors) / np.bincount(split_indices))
    return {
        "r2": r2,
        "rmse": float(np.sqrt(squared_errors.mean())),
        "mae": float(np.abs(predicted - truth).mean()),
        "chance_rmse": float(truth.std()),
        "interval": (1 - (1 - r2) * factor, 1 - (1 - r2) / factor),
        "spread": _compute_split_deviation(split_errors),
    }


def _compute_split_deviation(split_scores: np.ndarray) -> float | None:
    return float(split_scores.std(ddof=1)) if len(split_scores) > 1 else None


def compute_accuracy_interval(
    units: np.ndarray, test_indices: np.ndarray, is_correct: np.ndarray, variance_inflation: float = 1
) -> tuple[float, float]:
    """Return Wilson's 95% interval, with an effective sample size from the variance between `units`."""
    accuracy, unit_sizes = is_correct.mean(), np.bincount(units[test_indices])
    unit_effects = (np.bincount(units[test_indices], is_correct) - accuracy * unit_sizes) / len(is_correct)
    row_count, unit_count = int(np.count_nonzero(np.bincount(test_indices))), int(np.count_nonzero(unit_sizes))
    return compute_wilson_interval(accuracy, unit_effects, row_count, unit_count, variance_inflation)


def compute_wilson_interval(
    rate: float, unit_effects: np.ndarray, row_count: float, unit_count: float, variance_inflation: float
) -> tuple[float, float]:
    """Return the 95% interval of a `rate` from 0 to 1, whose variance is the sum of the squared `unit_effects`.

    The effective number of trials is at most `row_count`. It is `unit_count` if the rate is 0 or 1.
    """
    trial_count, variance, bernoulli_variance = row_count, (unit_effects**2).sum(), rate * (1 - rate)
    if bernoulli_variance < 1e-12:
        trial_count = unit_count
    elif unit_count > 1 and variance > 0:
        variance += bernoulli_variance / unit_count**2  # a few units can agree by chance
        trial_count = min(trial_count, bernoulli_variance / (variance * unit_count / (unit_count - 1)))
    n, z = trial_count / variance_inflation, stdtrit(max(unit_count - 1, 1), 0.975)
    centre = (rate + z**2 / (2 * n)) / (1 + z**2 / n)
    half_width = z * np.sqrt(max(bernoulli_variance, 0) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    return float(np.clip(centre - half_width, 0, rate)), float(np.clip(centre + half_width, rate, 1))


def _compute_error_factor(units: np.ndarray, truth: np.ndarray, squared_errors: np.ndarray) -> float:
    """Return the factor within which 1 - R² is known at 95%, from a jackknife of its logarithm over `units`."""
    centred = truth - truth.mean()
    errors, squares, sums = (np.bincount(units, values) for values in (squared_errors, centred**2, centred))
    unit_count = len(sizes := np.bincount(units))
    with np.errstate(all="ignore"):  # too few units give NaN or infinity, and so MAX_ERROR_FACTOR
        logs = np.log((errors.sum() - errors) / (squares.sum() - squares - sums**2 / (len(truth) - sizes)))
        variance = (unit_count - 1) * logs.var() + 4 / unit_count**2  # a few units can agree by chance
        return float(np.fmin(np.exp(stdtrit(unit_count - 1, 0.975) * np.sqrt(variance)), MAX_ERROR_FACTOR))


def run_permutation_test(units: np.ndarray, first_correct: np.ndarray, second_correct: np.ndarray) -> float:
    """Return the p-value of two methods' difference in accuracy, by swapping their results within whole `units`."""
    differences = np.bincount(units, first_correct.astype(float) - second_correct).astype(np.int64)
    magnitudes, counts = np.unique(np.abs(differences), return_counts=True)
    unswapped_counts = np.random.default_rng(0).binomial(counts, 0.5, (PERMUTATION_COUNT, len(counts)))
    is_extreme = np.abs((2 * unswapped_counts - counts) @ magnitudes) >= abs(differences.sum())
    return float((1 + is_extreme.sum()) / (1 + PERMUTATION_COUNT))


def run_corrected_t_test(differences: np.ndarray, test_train_ratio: float) -> float:
    """Return the p-value of Nadeau and Bengio's test on per-split `differences`, which allows for shared rows."""
    variance = differences.var(ddof=1) * (1 / len(differences) + test_train_ratio)
    if variance <= 1e-24 * differences.mean() ** 2:  # equal differences give no variance, so this is a sign test
        return 2.0 ** (1 - len(differences)) if differences.any() else 1.0
    return float(2 * stdtr(len(differences) - 1, -abs(differences.mean()) / np.sqrt(variance)))


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Return `p_values` adjusted for multiple comparisons by Holm's method."""
    order, adjusted = np.argsort(p_values, kind="stable"), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(p_values), 0, -1)).clip(max=1)
    return adjusted
