"""The probability that each label is wrong, from classifiers that were trained without the row's unit.

Two classifiers, which err on different rows, give held-out evidence for each class. The true class follows a softmax of
the weighted evidence. With the probability `noise_rate`, the label was then replaced by a random one of the
collection's labels. Both the weights and the rate are estimated from the labels, so contradictions that the
classifiers' own error rate explains leave the rate, and every probability, near 0.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.special import expit, log_expit, softmax

from ..estimators.base import (
    assign_folds,
    compute_standardization,
    iter_row_batches,
    locate_chunks,
    select_top_class,
    submit_masked_rows,
    subsample_mask,
)
from ..estimators.gaussian import RANK_TOLERANCE, GaussianModel, solve_cholesky
from ..estimators.kernel import KernelModel
from ..execution.executor import Executor
from ..features.origins import FeatureOrigins
from ..features.table import FeatureChunk, FeatureReader, read_chunk

KERNEL_RIDGE, SOURCE_COUNT = 0.05, 3
FOLD_COUNT, MAX_TRAINING_VALUES = 5, 2**24
MIN_ROWS_PER_CLASS = 10  # to train on, however many values that makes
# The kernel compares every row with each of its training rows, so a large table gets fewer of those.
MAX_KERNEL_PAIRS, KERNEL_ROW_RANGE = 2**26, (128, 1500)
MAX_NOISE_VALUES, MIN_NOISE_ROWS = 2**20, 500  # rows × classes from which the noise model is fitted
RECALL_RANGE = (0.4, 0.5)  # over these recalls, the limit on a class's error probabilities rises from 0 to 1
# The prior on a noise rate, in labels. It decides the rate where the evidence says nothing about the classes.
PRIOR_NOISY_COUNT, PRIOR_CLEAN_COUNT = 0.5, 10
# The classifiers' weights have a Rayleigh prior with these modes, and the class frequency's weight a half-normal one.
WEIGHT_SCALES, MIN_WEIGHT = np.array([1.0, 10.0, 1.0]), 1e-6
IS_CLASSIFIER = np.array([True, True, False])
# Where classes are separable, low weights explain wrong labels as well as noise does. A penalty on the logarithm of
# the predictions' total Gini impurity decides for noise, and hardly matters where the classes overlap.
IMPURITY_PENALTY, FULL_PENALTY_ROWS = 3, 600
UNGROUPED, MAJORITY, MINORITY = STRATA = range(3)


class LabelChecks(NamedTuple):
    """The result for each row."""

    error_probability: np.ndarray  # NaN if the row's class, or every other class, was not trained on without its unit
    predicted: np.ndarray
    margin: np.ndarray  # of the predicted class's logit over the next
    alternative: np.ndarray  # the most probable class other than the label


class LabelledRows(NamedTuple):
    """Each row's class index and fold, and its stratum and weight in the noise model."""

    y: np.ndarray
    folds: np.ndarray
    strata: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_units(cls, y: np.ndarray, units: np.ndarray) -> LabelledRows:
        """Assign folds, strata and weights to the rows with the labels `y`.

        A label that most of its unit shares can have another noise rate than one that differs from the rest. The rows
        with one label in one unit count as one observation, as they tend to be misclassified together.
        """
        label_count = pd.Series(y).groupby([units, y]).transform("size").to_numpy()
        unit_size = np.bincount(units)[units]
        strata = np.select([unit_size == 1, 2 * label_count > unit_size], [UNGROUPED, MAJORITY], MINORITY)
        return cls(y, assign_folds(y, units, FOLD_COUNT), strata.astype(np.int8), 1 / label_count)

    def select_rows(self, index: np.ndarray | slice) -> LabelledRows:
        return LabelledRows(*(column[index] for column in self))


@dataclass
class EvidenceModel:
    """LDA and kernel ridge regression, fitted to the training rows of one fold."""

    class_counts: np.ndarray
    centre: np.ndarray
    projection: np.ndarray  # features × axes, onto LDA's whitened discriminant space
    class_means: np.ndarray  # classes × axes
    kernel: KernelModel

    @classmethod
    def fit(
        cls, x: np.ndarray, y: np.ndarray, train: np.ndarray, origins: FeatureOrigins, max_kernel_rows: int
    ) -> EvidenceModel | None:
        """Fit LDA to the rows in the mask `train`, and the kernel to at most `max_kernel_rows` of them.

        Return None if they hold fewer than two classes.
        """
        x, y = x[train], y[train]
        if len(np.unique(y)) < 2:
            return None
        lda = GaussianModel.from_rows(x, y, origins, None, axis_count=0)
        means = lda.compute_scaled_means() * (lda.counts > 0)[:, None]
        basis = means if len(means) < x.shape[1] else np.eye(x.shape[1])
        solved = lda.solve(basis)
        variances, axes = np.linalg.eigh(solved @ basis.T)
        is_spanned = variances > RANK_TOLERANCE * abs(variances[-1])
        projection = solved.T @ (axes[:, is_spanned] / np.sqrt(variances[is_spanned]))
        in_kernel = subsample_mask(np.ones(len(y), bool), max_kernel_rows)
        kernel = _fit_kernel_ridge(x[in_kernel], y[in_kernel, None] == np.arange(len(means)))
        return cls(lda.counts, lda.centre, projection / lda.scale[:, None], means @ projection, kernel)

    def compute_evidence(self, x: np.ndarray, class_count: int) -> np.ndarray:
        """Return an array of shape (rows, `class_count`, `SOURCE_COUNT`), with NaN for a class that was not trained on.

        The sources are LDA's distance, the kernel's score and the class's frequency. The distance enters by its
        logarithm, as in Student's t distribution, so a row that is far from every class favours none.
        """
        classes = np.flatnonzero(self.class_counts)
        squared_distances = cdist((x - self.centre) @ self.projection, self.class_means[classes], "sqeuclidean")
        evidence = np.full((len(x), class_count, SOURCE_COUNT), np.nan)
        evidence[:, classes, 0] = -np.log1p(squared_distances)
        evidence[:, classes, 1] = self.kernel.compute_scores(x)[:, classes]
        evidence[:, classes, 2] = np.log(self.class_counts[classes])
        return evidence


def _fit_kernel_ridge(x: np.ndarray, targets: np.ndarray) -> KernelModel:
    """Regress `targets` on a Gaussian kernel of the standardized rows, scaled to a mean squared distance of 1.

    The `kernel` estimator whitens and sums over all rows, which costs several times as much.
    """
    centre, scale = (values.astype(x.dtype) for values in compute_standardization(x))
    scale *= np.sqrt(2 * max(np.isfinite(scale).sum(), 1))
    points, offsets = ((x - centre) / scale).astype(np.float32, copy=False), targets.mean(axis=0)
    no_axes, no_damping = np.empty((x.shape[1], 0), x.dtype), np.empty(0, x.dtype)
    model = KernelModel(centre, scale, no_axes, no_damping, points, np.zeros(len(x), np.float32), np.empty(0))
    gram = model.compute_similarities(x)[:, :-1].astype(np.float64)
    model.weights = np.vstack([solve_cholesky(gram, KERNEL_RIDGE, (targets - offsets).T).T, offsets])
    return model


@dataclass
class NoiseModel:
    """The fitted mixture. Its `evidence` comes from `EvidenceModel.compute_evidence`."""

    weights: np.ndarray  # for each source
    noise_rates: np.ndarray  # for each stratum
    label_frequencies: np.ndarray

    @classmethod
    def fit(cls, evidence: np.ndarray, rows: LabelledRows, frequencies: np.ndarray) -> NoiseModel:
        """Maximize the posterior density. `evidence` must cover the label of each of `rows`."""
        y, _, strata, row_weights = rows
        differences = np.nan_to_num(evidence - evidence[np.arange(len(y)), y, None])
        source_count, log_mask = evidence.shape[2], np.where(np.isnan(evidence[..., 0]), -np.inf, 0)
        penalty = _compute_impurity_penalty(differences @ WEIGHT_SCALES + log_mask, y, row_weights, frequencies.max())

        def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            weights, log_odds = np.split(parameters, [source_count])
            probabilities, rates = softmax(differences @ weights + log_mask, axis=1), expit(log_odds)
            noisy = rates[strata] * frequencies[y]
            likelihood = noisy + (1 - rates[strata]) * probabilities[np.arange(len(y)), y]
            log_prior = (PRIOR_NOISY_COUNT * log_expit(log_odds) + PRIOR_CLEAN_COUNT * log_expit(-log_odds)).sum()
            log_prior += IS_CLASSIFIER @ np.log(weights) - np.square(weights / WEIGHT_SCALES).sum() / 2
            squares = np.square(probabilities)
            impurity = 1 + row_weights @ (1 - squares.sum(axis=1))
            loss = penalty * np.log(impurity) - row_weights @ np.log(likelihood) - log_prior
            noisy_weights = row_weights * noisy / likelihood
            impurity_gradient = 2 * row_weights[:, None] * (probabilities * squares.sum(axis=1)[:, None] - squares)
            logit_gradient = (row_weights - noisy_weights)[:, None] * probabilities
            logit_gradient += penalty / impurity * impurity_gradient
            weight_gradient = np.tensordot(logit_gradient, differences, 2)
            weight_gradient += weights / WEIGHT_SCALES**2 - IS_CLASSIFIER / weights
            noisy_counts = np.bincount(strata, noisy_weights, len(STRATA)) + PRIOR_NOISY_COUNT
            total_counts = np.bincount(strata, row_weights, len(STRATA)) + PRIOR_NOISY_COUNT + PRIOR_CLEAN_COUNT
            return loss, np.append(weight_gradient, rates * total_counts - noisy_counts)

        starts = (np.append(factor * WEIGHT_SCALES, np.full(len(STRATA), -3)) for factor in (0.1, 1))  # two modes
        bounds = [(MIN_WEIGHT, None)] * source_count + [(-30, 30)] * len(STRATA)
        optima = [minimize(compute_loss, start, jac=True, bounds=bounds) for start in starts]
        parameters = min(optima, key=lambda optimum: optimum.fun).x
        return cls(parameters[:source_count], expit(parameters[source_count:]), frequencies)

    def compute_error_probability(self, logits: np.ndarray, y: np.ndarray, strata: np.ndarray) -> np.ndarray:
        """Return the posterior probability that each row's true class is not `y`, from its prior `logits`."""
        label_probability, rates = softmax(logits, axis=1)[np.arange(len(y)), y], self.noise_rates[strata]
        noisy = rates * self.label_frequencies[y]
        return noisy * (1 - label_probability) / (noisy + (1 - rates) * label_probability)


def _compute_impurity_penalty(logits: np.ndarray, y: np.ndarray, row_weights: np.ndarray, baseline: float) -> float:
    """Scale `IMPURITY_PENALTY` by the accuracy above the majority `baseline`, and down for a small sample.

    At full strength it would make a rare class that the features cannot detect, or a few hard rows, look like noise.
    """
    row_count = row_weights.sum()
    accuracy = row_weights @ (logits.argmax(axis=1) == y) / max(row_count, 1)
    return IMPURITY_PENALTY * max((accuracy - baseline) / (1 - baseline), 0) * min(row_count / FULL_PENALTY_ROWS, 1)


def check_labels(
    executor: Executor, chunks: Sequence[FeatureChunk], y: np.ndarray, origins: FeatureOrigins, units: np.ndarray
) -> LabelChecks:
    """Fit the classifiers and the noise model to a bounded sample, and then check every row of `chunks` in one pass."""
    rows, located = LabelledRows.from_units(y, units), locate_chunks(chunks)
    sample_size = max(MAX_TRAINING_VALUES // len(origins.family), MIN_ROWS_PER_CLASS * int(y.max()))
    is_sampled = subsample_mask(np.ones(len(y), bool), sample_size)
    x, sample = submit_masked_rows(executor, located, is_sampled), rows.select_rows(is_sampled)
    kernel_size = int(np.clip(MAX_KERNEL_PAIRS // len(y), *KERNEL_ROW_RANGE))
    training_masks = sample.folds != np.arange(rows.folds.max() + 1)[:, None]
    models = [executor.submit(EvidenceModel.fit, x, sample.y, train, origins, kernel_size) for train in training_masks]
    noise = executor.submit(_fit_noise, x, sample, np.bincount(y) / len(y), *models)
    futures = [executor.submit(_check_chunk, chunk, rows.select_rows(span), noise, *models) for chunk, span in located]
    checks = LabelChecks(*map(np.concatenate, zip(*executor.gather(futures), strict=True)))
    # A class with a low recall would otherwise be mistaken for label noise, and is no valid suggestion.
    limits = np.interp(np.bincount(y, checks.predicted == y) / np.bincount(y), RECALL_RANGE, (0, 1))
    row_limits = np.minimum(limits[y], limits[checks.alternative])
    return checks._replace(error_probability=np.minimum(checks.error_probability, row_limits))


def _iter_evidence(
    x: np.ndarray, rows: LabelledRows, class_count: int, models: Sequence[EvidenceModel | None]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches of the indices of the rows that can be checked, each with their held-out evidence."""
    for fold, model in enumerate(models):
        if model:
            indices = np.flatnonzero((rows.folds == fold) & np.isin(rows.y, np.flatnonzero(model.class_counts)))
            for batch in iter_row_batches(len(indices), max(x.shape[1], class_count)):
                yield indices[batch], model.compute_evidence(x[indices[batch]], class_count)


def _fit_noise(x: np.ndarray, rows: LabelledRows, frequencies: np.ndarray, *models: EvidenceModel | None) -> NoiseModel:
    class_count = len(frequencies)
    is_sampled = subsample_mask(np.ones(len(x), bool), max(MAX_NOISE_VALUES // class_count, MIN_NOISE_ROWS))
    rows, empty_batch = rows.select_rows(is_sampled), (np.empty(0, int), np.empty((0, class_count, SOURCE_COUNT)))
    batches = _iter_evidence(x[is_sampled], rows, class_count, models)
    indices, evidence = map(np.concatenate, zip(empty_batch, *batches, strict=True))
    return NoiseModel.fit(evidence, rows.select_rows(indices), frequencies)


def _check_chunk(
    chunk: np.ndarray | FeatureReader, rows: LabelledRows, noise: NoiseModel, *models: EvidenceModel | None
) -> LabelChecks:
    checks = LabelChecks(np.full(len(rows.y), np.nan), rows.y.copy(), np.zeros(len(rows.y)), rows.y.copy())
    for indices, evidence in _iter_evidence(read_chunk(chunk), rows, len(noise.label_frequencies), models):
        logits, y = np.nan_to_num(evidence @ noise.weights, nan=-np.inf), rows.y[indices]
        checks.error_probability[indices] = noise.compute_error_probability(logits, y, rows.strata[indices])
        checks.predicted[indices], checks.margin[indices] = select_top_class(logits.copy())
        logits[np.arange(len(y)), y] = -np.inf
        checks.alternative[indices] = logits.argmax(axis=1)
    return checks
