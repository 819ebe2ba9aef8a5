"""Calibration on held-out predictions: class probabilities, the novelty threshold, and prediction intervals."""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.optimize import minimize
from scipy.special import expit, log_expit, softmax, stdtrit

from ..io.stored_fields import Finite, Fraction, Key, PositiveFloat

INLIER_FRACTION, INTERVAL_COVERAGE = 0.98, 0.9
MIN_QUANTILE_UNITS = 19  # the range of n specimens covers (n - 1) / (n + 1) of new ones
OUTLIER_IQR_FACTOR = 4  # interquartile ranges of log distance, past the upper quartile
MIN_BOUND_FRACTION, MIN_BOUND_UNITS = 0.05, 5
Bounds = tuple[float | None, float | None]


@dataclass(frozen=True)
class Calibration:
    """A model of whether a prediction is correct, with log-odds `slope * asinh(margin / margin_scale) + intercept`.

    The margin of an image that is farther from its class than `median_distance` is shrunk in proportion. Such an
    image is noisier than the classifier assumes, and a wide margin far from all training images is weak evidence.
    """

    slope: Annotated[Finite, Field(ge=0), Key("slope")]
    intercept: Annotated[Finite, Key("intercept")]
    margin_scale: Annotated[PositiveFloat, Key("unit")] = 1.0
    median_distance: Annotated[Finite | None, Key("usual_distance")] = None
    min_probability: Annotated[Fraction, Key("least")] = 0.0  # the top class is at least as probable as a random one

    @classmethod
    def fit(cls, margin: np.ndarray, distance: np.ndarray, is_correct: np.ndarray, class_count: int) -> Calibration:
        """Fit by Platt scaling, whose smoothed targets keep a few error-free rows from implying certainty.

        A tie has a probability of at most 0.5. That bound determines the slope if no held-out row was wrong.
        """
        initial = cls(0, 0, min_probability=1 / class_count, median_distance=float(np.median(distance)) or None)
        margin_scale = float(np.median(np.abs(initial._shrink_margin(margin, distance)))) / 4 or 1.0
        evidence = replace(initial, margin_scale=margin_scale)._compute_evidence(margin, distance)
        target = np.where(is_correct, (is_correct.sum() + 1) / (is_correct.sum() + 2), 1 / ((~is_correct).sum() + 2))

        def compute_loss(parameters: np.ndarray) -> float:
            log_odds = parameters[0] * evidence + parameters[1]
            return -(target * log_expit(log_odds) + (1 - target) * log_expit(-log_odds)).mean()

        slope, intercept = minimize(compute_loss, [1.0, 0.0], bounds=[(0, 50), (None, 0)]).x
        return replace(initial, slope=float(slope), intercept=float(intercept), margin_scale=margin_scale)

    def predict_confidence(self, margin: np.ndarray, distance: np.ndarray) -> np.ndarray:
        """Return the probability that each row's top class is correct."""
        log_odds = self.slope * self._compute_evidence(margin, distance) + self.intercept
        return np.maximum(expit(log_odds), self.min_probability)

    def predict_probabilities(self, scores: np.ndarray, margin: np.ndarray, distance: np.ndarray) -> np.ndarray:
        """Return rows × classes of probabilities. The top class has `predict_confidence`; `scores` divide the rest."""
        top = np.arange(len(scores)), scores.argmax(axis=1)
        logits = -self.slope * self._compute_evidence(scores[top][:, None] - scores, distance[:, None])
        logits[top] = -np.inf
        confidence, shares = self.predict_confidence(margin, distance), softmax(logits, axis=1)
        # The shares are blended with uniform ones until no other class exceeds the top one.
        uniform, max_share = 1 / (scores.shape[1] - 1), (1 - 1e-9) * confidence / np.maximum(1 - confidence, 1e-300)
        blend = np.clip((max_share - uniform) / np.maximum(shares.max(axis=1) - uniform, 1e-9), 0, 1)[:, None]
        probabilities = (1 - confidence)[:, None] * (uniform + blend * (shares - uniform))
        probabilities[top] = confidence
        return probabilities

    def _shrink_margin(self, margin: np.ndarray, distance: np.ndarray) -> np.ndarray:
        return np.clip(margin, -1e12, 1e12) / np.maximum(distance / (self.median_distance or np.inf), 1)

    def _compute_evidence(self, margin: np.ndarray, distance: np.ndarray) -> np.ndarray:
        return np.arcsinh(self._shrink_margin(margin, distance) / self.margin_scale)


def discount_by_novelty(probabilities: np.ndarray, novelty: np.ndarray) -> np.ndarray:
    """Move rows × classes of `probabilities` towards the uniform distribution where `novelty` exceeds 1.

    Calibration saw almost no image that far out of distribution, and such an image may be of no trained class.
    """
    weight = np.maximum(novelty, 1)[:, None] ** -2.0
    return weight * probabilities + (1 - weight) / probabilities.shape[1]


def find_outliers(distance: np.ndarray) -> np.ndarray:
    """Return a mask of the one or two held-out rows, if any, whose `distance` from their class far exceeds the rest.

    In a small collection the farthest row sets the novelty threshold, so one outlier would make no image novel.
    """
    if len(distance) < 10 or distance.min() <= 0:
        return np.zeros(len(distance), bool)
    lower, upper = np.percentile(logs := np.log(distance), [25, 75])
    max_count = 1 if len(distance) < 40 else 2
    return logs > max(upper + OUTLIER_IQR_FACTOR * (upper - lower), np.sort(logs)[-1 - max_count])


def compute_novelty_threshold(distance: np.ndarray, unit_count: int) -> float:
    """Return the distance within which 98% of new images of the trained classes lie, from that of held-out rows.

    Fewer than 50 units cannot resolve so thin a tail, which is then assumed to be log-normal.
    """
    threshold = np.sort(distance)[min(int(np.ceil(INLIER_FRACTION * (len(distance) + 1))), len(distance)) - 1]
    if unit_count * (1 - INLIER_FRACTION) < 1 and len(logs := np.log(distance[distance > 0])) > 1:
        deviation_count = stdtrit(unit_count - 1, INLIER_FRACTION) * np.sqrt(1 + 1 / unit_count)
        threshold = max(threshold, np.exp(logs.mean() + deviation_count * logs.std(ddof=1)))
    return float(threshold)


def compute_interval_offsets(residuals: np.ndarray, units: np.ndarray) -> tuple[float, float]:
    """Return what to add to a predicted number for the ends of a 90% interval on a new specimen.

    `residuals` are held-out true minus predicted values. Rows of one of `units` share their error, so each unit has the
    same weight, and the number of units sets how far out the quantiles lie. For independent rows they are split
    conformal prediction's. Under `MIN_QUANTILE_UNITS` no quantile reaches 90%, so Student's t widens the interval.
    """
    _, unit_indices, unit_sizes = np.unique(units, return_inverse=True, return_counts=True)
    weights, unit_count, tail = 1 / unit_sizes[unit_indices], len(unit_sizes), (1 - INTERVAL_COVERAGE) / 2
    level = max(tail - (0.5 - tail) / unit_count - 0.5 / len(residuals) + 1e-9, 0)
    offsets = [-np.quantile(sign * residuals, level, weights=weights, method="inverted_cdf") for sign in (1, -1)]
    min_offset = 0.0
    if unit_count < MIN_QUANTILE_UNITS:
        # As for a line through the units, two degrees of freedom and the variance of the mean go to the fit.
        mean_square = np.average(residuals**2, weights=weights) * (1 + 1 / unit_count)
        min_offset = stdtrit(max(unit_count - 2, 1), 1 - tail) * np.sqrt(mean_square)
    return -float(max(offsets[0], min_offset)), float(max(offsets[1], min_offset))


def infer_bounds(numbers: np.ndarray, units: np.ndarray) -> Bounds:
    """Return the minimum and the maximum of `numbers`, each only if so many `units` have it that it ends the scale."""
    min_count = max(MIN_BOUND_FRACTION * len(np.unique(units)), MIN_BOUND_UNITS)
    extremes = float(numbers.min()), float(numbers.max())
    low, high = (value if len(np.unique(units[numbers == value])) >= min_count else None for value in extremes)
    return low, high


def clip_to_bounds(numbers: np.ndarray, bounds: Bounds) -> np.ndarray:
    """Clip `numbers` to each of `bounds` that is not None."""
    return np.clip(numbers, bounds[0], bounds[1])
