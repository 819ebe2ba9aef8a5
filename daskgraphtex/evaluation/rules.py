"""Decision rules: from held-out scores to a pooling, calibrated probabilities or numbers, and a threshold."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field
from scipy.special import softmax, stdtrit

from ..errors import Refused
from ..estimators.base import ScoredPredictions
from ..io.stored_fields import Finite, Fraction, Key, PositiveFloat, require
from .pooling import Pooling, compute_margins

MAX_DEFICIT = 100  # in median margins; a class without training rows trails by this much
MAX_FITTED_VALUES, MIN_FITTED_CLASS_ROWS = 2**14, 3  # two parameters need no more
MAX_NEWTON_STEPS, MAX_SAMPLED_ROWS = 50, 1024
PRIOR_PRECISIONS, TOLERANCE = np.array([1 / 400, 1 / 4]), 1e-4  # of the slope and of the priors' weight; of the loss
MIN_LIKELIHOOD_RATIO = 2.7  # the deviance, over units, that noise exceeds in a tenth of samples
MAX_REVERSAL = 1.15  # in standard errors; scores that are further on the wrong side of chance are not used
MIN_POOLING_GAIN = 1.0  # in log likelihood, over the mean of all rows
MIN_RESCALED_SPECIMENS, MIN_RESCALING_GAIN = 8, 1.5  # the gain is in standard errors
MIN_TAIL_UNITS = 3  # with fewer units beyond a threshold, its quantile is unreliable


def prepare_scores(predictions: ScoredPredictions, truth: np.ndarray) -> np.ndarray:
    """Return the finite scores of cross-validated `predictions`, made comparable between splits.

    Holding out rows of one class leaves the model with fewer of them, so it favours the others. Pooled over splits,
    that pushes the AUC of meaningless labels below 0.5. Each model's mean scores are therefore moved to their average
    over splits. The correction fades with the error rate, as the mean scores of a good model vary for other reasons.
    """
    class_sizes = np.bincount(truth)
    error_rates = np.bincount(truth, predictions.predicted != truth)[class_sizes > 0] / class_sizes[class_sizes > 0]
    weight = min(error_rates.mean() / max(1 - 1 / len(error_rates), 0.5), 1) ** 2
    is_trained = predictions.mean_scores > -1e20
    mean_scores = np.where(is_trained, predictions.mean_scores, 0)
    averages = mean_scores.sum(axis=0, dtype=float) / np.maximum(is_trained.sum(axis=0), 1)
    return limit_scores(predictions.scores - weight * is_trained * (mean_scores - averages))


def limit_scores(scores: np.ndarray) -> np.ndarray:
    """Return `scores` minus each row's highest, and no lower than `MAX_DEFICIT` times a typical difference."""
    deficits = scores.max(axis=1, keepdims=True) - scores
    typical_deficits = deficits[(deficits > 0) & (deficits < 1e5 * max(_compute_median_margin(deficits), 1))]
    return -np.minimum(deficits, MAX_DEFICIT * (typical_deficits.mean() if len(typical_deficits) else 1))


def _compute_median_margin(deficits: np.ndarray) -> float:
    sample = deficits[:: len(deficits) // MAX_SAMPLED_ROWS + 1]
    return float(np.median(np.partition(sample, 1, axis=1)[:, 1].clip(max=1e12)))


class OperatingPoint(NamedTuple):
    """The sensitivity, or the specificity, that a threshold is to reach on new specimens."""

    rate: float
    is_sensitivity: bool

    @classmethod
    def from_arguments(
        cls, sensitivity: float | None, specificity: float | None, positive: object
    ) -> OperatingPoint | None:
        """Validate the arguments of `train`. Return None if they request no threshold."""
        if sensitivity is not None and specificity is not None:
            raise Refused("One threshold sets both rates. Give --sensitivity or --specificity, and read the other.")
        if (rate := specificity if sensitivity is None else sensitivity) is None:
            return None
        point = cls(rate, sensitivity is not None)
        if not isinstance(rate, int | float) or not 0 < rate < 1:
            raise Refused(f"--{point.name} should be above 0 and below 1, such as 0.95, not {rate!r}.")
        if positive is None:
            raise Refused(f"--{point.name} needs the class to detect. Add --positive LABEL.")
        return point

    @property
    def name(self) -> str:
        return "sensitivity" if self.is_sensitivity else "specificity"


@dataclass(frozen=True)
class ClassRule:
    """Probabilities whose logit is `intercepts - slope * asinh(deficit / scale)`, for a deficit from the top score.

    `shift` is first added to the score of the pooling's background, which selecting rows against it has lowered.
    With a `threshold`, the positive class is predicted from that probability up.
    """

    pooling: Annotated[Pooling, Key("pooling")]
    shift: Annotated[Finite, Key("shift")]
    scale: Annotated[PositiveFloat, Key("scale")]
    slope: Annotated[Finite, Field(ge=0), Key("slope")]
    intercepts: Annotated[list[Finite], Key("intercepts")]
    threshold: Annotated[Fraction | None, Key("threshold")] = None

    @classmethod
    def fit(
        cls, candidates: Mapping[Pooling, np.ndarray], y: np.ndarray, units: np.ndarray, is_fitted: np.ndarray
    ) -> ClassRule:
        """Calibrate the held-out scores of each of `candidates`, and return the rule that best predicts `y`.

        Only the labels in the mask `is_fitted` are used. Their rows are weighted to the class proportions of all rows,
        so that the rule does not depend on which classes happen to be masked out.
        """
        class_count = candidates[Pooling()].shape[1]
        priors = np.bincount(y, minlength=class_count).clip(0.5)
        priors, rows = priors / priors.sum(), np.flatnonzero(is_fitted)
        rows = rows[_subsample_classes(y[rows], max(MAX_FITTED_VALUES // class_count**2, MIN_FITTED_CLASS_ROWS))]
        weights = priors[y[rows]] / np.bincount(y[rows])[y[rows]]
        unit_count, fits = int(np.count_nonzero(np.bincount(units))), []
        for pooling, scores in candidates.items():
            rule = cls._from_scores(pooling, scores, rows, y[rows])
            problem = _LogitProblem(rule._compute_evidence(scores[rows]), y[rows], weights, priors, len(y), unit_count)
            (slope, prior_weight), loss = problem.solve()
            rule = replace(rule, slope=float(slope), intercepts=(prior_weight * np.log(priors)).tolist())
            fits.append((loss + MIN_POOLING_GAIN * (pooling.fraction < 1), rule))
        return min(fits, key=lambda fit: fit[0])[1]

    @classmethod
    def _from_scores(cls, pooling: Pooling, scores: np.ndarray, rows: np.ndarray, y: np.ndarray) -> ClassRule:
        """Return an uncalibrated rule with the `scale` of all `scores`, and the `shift` for `rows` of classes `y`."""
        rule, is_background = cls(pooling, 0.0, 1.0, 1.0, []), y == pooling.background
        if pooling.fraction < 1 and is_background.any() and not is_background.all():
            margins = compute_margins(scores[rows], pooling.background)
            midpoint = (np.median(margins[is_background]) + np.median(margins[~is_background])) / 2
            rule = replace(rule, shift=-float(midpoint))
        sampled_scores = scores[:: len(scores) // MAX_SAMPLED_ROWS + 1]
        return replace(rule, scale=_compute_median_margin(rule._compute_deficits(sampled_scores)) or 1.0)

    def predict(self, scores: np.ndarray) -> np.ndarray:
        """Return rows × classes of probabilities for pooled `scores`."""
        return softmax(self.slope * self._compute_evidence(scores) + self.intercepts, axis=1)

    def decide(self, probabilities: np.ndarray, positive: int | None) -> np.ndarray:
        """Return each row's class index. Below the threshold, it is the most probable class but `positive`."""
        if self.threshold is None:
            return probabilities.argmax(axis=1)
        ranking = probabilities.copy()
        ranking[:, positive] = np.where(probabilities[:, positive] >= self.threshold, 2, -1)
        return ranking.argmax(axis=1)

    def fit_threshold(
        self, scores: np.ndarray, units: np.ndarray, is_counted: np.ndarray, positive: int, point: OperatingPoint
    ) -> ClassRule:
        """Return the rule with the threshold for `point`, which is a rate of the held-out rows that `is_counted` marks.

        The bound is found on the scale of the scores, where a normal tail is plausible. If no other row reaches it,
        it moves halfway to the nearest one, which raises the rate at no measured cost.
        """
        probabilities, sign = self.predict(scores), 1 if point.is_sensitivity else -1
        intercept = self.intercepts[positive] - np.logaddexp.reduce(np.delete(self.intercepts, positive))
        others = np.delete(probabilities, positive, axis=1).sum(axis=1)
        logits = np.log(probabilities[:, positive].clip(1e-300) / others.clip(1e-300))
        margins = sign * np.clip((logits - intercept) / (self.slope or 1), -20, 20)
        bound = np.arcsinh(compute_lower_bound(np.sinh(margins[is_counted]), units[is_counted], point.rate))
        if not is_counted.all():
            bound = min(bound, (bound + margins[~is_counted].max()) / 2)
        logit = self.slope * sign * bound + intercept
        return replace(self, threshold=float(softmax([logit - sign * 1e-6, 0])[0]))

    def validate(self, class_count: int) -> None:
        """Raise `ValueError` if a loaded rule does not fit a model of `class_count` classes."""
        is_valid = len(self.intercepts) == class_count > max(self.pooling.background, 1)
        require(is_valid, f"a rule's intercepts or background do not fit {class_count} classes")

    def _compute_deficits(self, scores: np.ndarray) -> np.ndarray:
        shifted = scores + self.shift * (np.arange(scores.shape[1]) == self.pooling.background)
        return shifted.max(axis=1, keepdims=True) - shifted

    def _compute_evidence(self, scores: np.ndarray) -> np.ndarray:
        return -np.arcsinh(np.minimum(self._compute_deficits(scores) / self.scale, MAX_DEFICIT))


def _subsample_classes(y: np.ndarray, max_count: int) -> np.ndarray:
    """Return the indices of up to about `max_count` evenly spaced rows of each class."""
    order, sizes = np.argsort(y, kind="stable"), np.bincount(y)
    ranks = np.arange(len(y)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return order[ranks % np.repeat(-(-sizes // max_count), sizes) == 0]


class _LogitProblem:
    """The slope a and the weight b for which softmax(a · `evidence` + b · log(`priors`)) best predicts `y`.

    `weights` sum to 1, and are scaled to between `row_count` and `unit_count`. As in Platt scaling, smoothed targets
    keep a few error-free rows from implying certainty. The loss is convex, and Newton's method minimises it.
    """

    def __init__(
        self,
        evidence: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        priors: np.ndarray,
        row_count: int,
        unit_count: int,
    ) -> None:
        effective_count = np.sqrt(row_count * unit_count)
        self.weights, self.unit_share = effective_count * weights, unit_count / effective_count
        self.min_slope = 1 / np.sqrt(unit_count)  # well within the standard error of a slope
        self.terms = np.array(
            [evidence.T, np.broadcast_to(np.log(priors)[:, None], evidence.T.shape)]
        )  # 2 × classes × rows
        smoothing = 1 / (effective_count + 2)
        self.targets = (1 - smoothing) * self.terms[:, y, np.arange(len(y))] + smoothing * priors @ self.terms

    def solve(self) -> tuple[np.ndarray, float]:
        """Return a and b, and their loss.

        They shrink to `min_slope` and 1 unless the evidence is significant. A slope that followed noise would be
        lowest where the masked rows are right, which would bias the AUC of cross-fitted probabilities. Scores that
        clearly point the wrong way, as cross-validation makes those of meaningless labels, give just the priors.
        """
        no_evidence, default = np.array([0.0, 1]), np.array([self.min_slope, 1])
        prior_loss, priors = self._compute_loss(no_evidence)
        gradient, hessian = self._compute_derivatives(no_evidence, priors)
        step = np.linalg.solve(hessian, gradient)
        if step[0] > 0 and self.unit_share * step @ gradient > MAX_REVERSAL**2:
            return no_evidence, prior_loss
        fitted = default if step[0] > 0 else self._minimize_loss()
        deviance = 2 * self.unit_share * (prior_loss - self._compute_loss(fitted)[0])
        weight = 1 - (MIN_LIKELIHOOD_RATIO / max(deviance, MIN_LIKELIHOOD_RATIO)) ** 3
        parameters = default + weight * (fitted - default)
        return parameters, self._compute_loss(parameters)[0] if weight else prior_loss

    def _compute_loss(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss, with a weak prior on `parameters`, and classes × rows of probabilities."""
        logits = parameters[0] * self.terms[0] + parameters[1] * self.terms[1]
        maxima = logits.max(axis=0)
        exponentials = np.exp(logits - maxima)
        sums = exponentials.sum(axis=0)
        penalty = PRIOR_PRECISIONS @ (parameters - (0, 1)) ** 2 / 2
        return float(self.weights @ (np.log(sums) + maxima - parameters @ self.targets) + penalty), exponentials / sums

    def _compute_derivatives(self, parameters: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient and the Hessian of the loss at `parameters`, which give these `probabilities`."""
        weighted_terms = self.terms * probabilities
        means = weighted_terms.sum(axis=1)
        gradient = (means - self.targets) @ self.weights + PRIOR_PRECISIONS * (parameters - (0, 1))
        products = (weighted_terms * self.weights).reshape(2, -1) @ self.terms.reshape(2, -1).T
        return gradient, products - (means * self.weights) @ means.T + np.diag(PRIOR_PRECISIONS)

    def _minimize_loss(self) -> np.ndarray:
        parameters = np.array([0.0, 1])
        loss, probabilities = self._compute_loss(parameters)
        for _ in range(MAX_NEWTON_STEPS):
            gradient, hessian = self._compute_derivatives(parameters, probabilities)
            step = np.linalg.solve(hessian, gradient)
            if step @ gradient < TOLERANCE:
                break
            while (trial := self._compute_loss(parameters - step))[0] > loss:
                step /= 2
            parameters, (loss, probabilities) = parameters - step, trial
        return np.maximum(parameters, (self.min_slope, -np.inf))


def compute_lower_bound(values: np.ndarray, units: np.ndarray, rate: float) -> float:
    """Return a bound that `rate` of the values of new `units` reach, on average.

    Each unit has the same weight. The effective number of independent values sets the quantile, as in split conformal
    prediction. Where too few lie beyond it, the bound is no higher than Student's prediction limit.
    """
    _, unit_indices, unit_sizes = np.unique(units, return_inverse=True, return_counts=True)
    weights, unit_count = 1 / unit_sizes[unit_indices], len(unit_sizes)
    unit_means, unit_degrees = np.bincount(unit_indices, weights * values), max(unit_count - 1, 1)
    between = unit_means.var() * (unit_count + 1) / unit_degrees  # for a new unit, about the estimated mean
    within = np.average((values - unit_means[unit_indices]) ** 2, weights=weights)
    # Satterthwaite's degrees of freedom, for a variance within units that is known well.
    degrees = min(unit_degrees * (1 + within / between) ** 2, len(values) - 1) if between else unit_degrees
    level = max((1 - rate) - (rate - 0.5) / (degrees + 1) - 0.5 / len(values) + 1e-9, (1 - rate) / 2)
    bound = float(np.quantile(values, min(level, 1), weights=weights, method="inverted_cdf"))
    if (1 - rate) * unit_count >= MIN_TAIL_UNITS:
        return bound
    return min(bound, float(unit_means.mean() - stdtrit(degrees, rate) * np.sqrt(between + within)))


@dataclass(frozen=True)
class NumberRule:
    """A specimen's number is `slope * pooled + intercept`, and `interval` is added for the ends of its interval."""

    pooling: Annotated[Pooling, Key("pooling")] = field(default_factory=Pooling)
    slope: Annotated[Finite, Key("slope")] = 1.0
    intercept: Annotated[Finite, Key("intercept")] = 0.0
    interval: Annotated[tuple[Finite, Finite], Key("interval")] = (0.0, 0.0)

    @classmethod
    def fit(cls, candidates: Mapping[Pooling, np.ndarray], y: np.ndarray) -> NumberRule:
        """Return the plain mean, unless a rising line through one of `candidates` clearly predicts `y` better.

        A model of noisy rows predicts too near the overall mean, and pooling removes the noise but not that bias.
        """
        best_rule, best_errors = cls(), (candidates[Pooling()][:, 0] - y) ** 2
        for pooling, pooled in candidates.items() if len(y) >= MIN_RESCALED_SPECIMENS else ():
            centred = pooled[:, 0] - pooled.mean()
            if (covariance := centred @ (y - y.mean())) <= 0:
                continue
            slope = covariance / (centred @ centred)
            leverage = 1 / len(y) + centred**2 / (centred @ centred)
            errors = ((slope * centred + y.mean() - y) / np.maximum(1 - leverage, 1e-6)) ** 2  # leave-one-out
            gains = best_errors - errors
            if gains.sum() > MIN_RESCALING_GAIN * gains.std() * np.sqrt(len(y)):
                best_rule, best_errors = cls(pooling, float(slope), float(y.mean() - slope * pooled.mean())), errors
        return best_rule

    def predict(self, pooled: np.ndarray) -> np.ndarray:
        """Return the number for each row of the one-column matrix `pooled`."""
        return self.slope * pooled[:, 0] + self.intercept
