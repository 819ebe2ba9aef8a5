"""`auto`: choose the columns and the estimator by cross-validation within the training rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, pairwise
from typing import Any, NamedTuple

import numpy as np

from ..features.origins import FeatureOrigins
from ..features.table import FeatureChunk, read_chunk
from . import base, gaussian
from .base import CrossValidator, Estimator, FittedModel, Predictions, ScoredPredictions, Split, StreamingValidator
from .kernel import CLASSIFICATION_RIDGE, KernelRidge
from .lda import LDA
from .ridge import Ridge

INNER_FOLD_COUNT, MAX_SEARCH_ROWS, MAX_SEARCH_VALUES, SEARCH_CENTRE_COUNT = 3, 4500, 2**25, 2000
MAX_LOO_ROWS, LOO_FOLD_COUNT = 3000, 10
MAX_BLOCKS = 12  # a descriptor with more is not split
MAX_COMBINED_DESCRIPTORS = 4  # more are only tried alone and all together
LINEAR_ALPHAS = (0.001, 0.03, 0.3, 3.0)  # of ridge regression
KERNEL_RIDGES = (CLASSIFICATION_RIDGE, 0.1, 1.0)  # noisy targets need the larger ones
MIN_BLOCK_GAIN = 1.5  # standard errors; the best of many equal candidates often gains 1


class AutoChoice(NamedTuple):
    """The result of one search."""

    column_mask: np.ndarray
    estimator: Estimator

    @property
    def key(self) -> tuple[bytes, str]:
        """A hashable value that is equal for equal choices."""
        return self.column_mask.tobytes(), self.estimator.spec()


class Auto(Estimator):
    """A linear model or kernel ridge regression, on the descriptors or blocks that inner folds favour."""

    kind = "auto"
    supports_regression = True
    is_costly = True

    def check_size(self, row_count: int, feature_count: int, class_count: int) -> None:
        LDA().check_size(row_count, feature_count, class_count)

    def is_loo_fast(self, row_count: int, feature_count: int, class_count: int) -> bool:
        return row_count <= MAX_LOO_ROWS and self.has_closed_form_loo(row_count, feature_count, class_count)

    def has_closed_form_loo(self, row_count: int, feature_count: int, class_count: int) -> bool:
        return class_count > 1 and LDA().has_closed_form_loo(row_count, feature_count, class_count)

    def get_validator_class(self, row_count: int, origins: FeatureOrigins) -> type[CrossValidator]:
        return AutoValidator


class AutoValidator(StreamingValidator):
    """Searches within each set of training rows, and then fits the choice with its estimator's own validator."""

    @cached_property
    def choices(self) -> list[AutoChoice]:
        """The result of every search so far, in order."""
        return []

    def search(self, train_masks: Sequence[np.ndarray]) -> list[AutoChoice]:
        """Return a choice for each of `train_masks`: the columns by a linear model, and then the estimator."""
        choices = []
        for batch in batched(train_masks, self.get_split_batch_size(), strict=False):
            searches = [_InnerSearch(self, train_mask) for train_mask in batch]
            for search in searches:
                search.choose_columns()
            choices += [search.choose_estimator() for search in searches]
        self.choices.extend(choices)
        return choices

    def submit_fits(self, train_masks: Sequence[np.ndarray]) -> list[Any]:
        models = []
        for choice, train_mask in zip(self.search(train_masks), train_masks, strict=True):
            model = self._create_validator(choice).submit_fit(train_mask)
            models.append(self.executor.submit(ColumnSubsetModel, np.flatnonzero(choice.column_mask), model))
        return models

    def predict_held_out(self, splits: Sequence[Split]) -> ScoredPredictions:
        predictions = super().predict_held_out(splits)
        is_kernel = [isinstance(choice.estimator, KernelRidge) for choice in self.choices[-len(splits) :]]
        return _unify_scores(predictions, np.repeat(is_kernel, [split.test.sum() for split in splits]))

    def predict_leave_one_out(self, test_masks: Sequence[np.ndarray] | None = None) -> ScoredPredictions:
        """Search without each row's fold, and then fit the choice to all other rows.

        The kernel has no closed form, so where it is chosen it is fitted without that fold.
        """
        folds = base.assign_folds(self.context.y, np.arange(len(self.context.y)), LOO_FOLD_COUNT)
        test_masks = test_masks or [folds == fold for fold in range(LOO_FOLD_COUNT)]
        choices = self.search([~mask for mask in test_masks])
        parts, part_masks, is_kernel = [], [], np.zeros(len(folds), bool)
        for key, choice in {choice.key: choice for choice in choices}.items():
            masks = [mask for mask, other in zip(test_masks, choices, strict=True) if other.key == key]
            validator, rows = self._create_validator(choice), np.any(masks, axis=0)
            if isinstance(choice.estimator, LDA):
                parts.append(validator.predict_leave_one_out(masks))
                part_masks.append(rows)
            else:
                parts.append(validator.predict_held_out([Split(~mask, mask) for mask in masks]))
                part_masks += masks
                is_kernel |= rows
        return _unify_scores(base.restore_row_order(parts, part_masks), is_kernel[np.any(test_masks, axis=0)])

    def _create_validator(self, choice: AutoChoice) -> CrossValidator:
        context, mask = self.context, choice.column_mask
        chunks = [FeatureChunk(self._mask_chunk(chunk, mask), rows.stop - rows.start) for chunk, rows in self.chunks]
        origins = context.origins.select_columns(mask)
        return choice.estimator.create_validator(self.executor, chunks, context.y, origins, context.units)

    def _mask_chunk(self, chunk: Any, column_mask: np.ndarray) -> Any:
        """Return the columns of `chunk` in `column_mask`. A reader stays lazy, so that it is not kept in memory."""
        if column_mask.all():
            return chunk
        if hasattr(chunk, "read"):
            return _ColumnReader(chunk, column_mask)
        return self.executor.submit(_select_columns, chunk, column_mask)


def _unify_scores(predictions: ScoredPredictions, is_kernel: np.ndarray) -> ScoredPredictions:
    """Bring the scores of the rows that the kernel predicted, and those of the others, to one scale."""
    if is_kernel.all() or not is_kernel.any():
        return predictions
    return predictions.normalize_scores(~is_kernel).replace_rows(is_kernel, predictions.normalize_scores(is_kernel))


class _InnerSearch:
    """The inner folds of one set of training rows. Each step submits tasks that the next step waits for."""

    def __init__(self, validator: AutoValidator, train_mask: np.ndarray) -> None:
        context, self.executor, self.origins = validator.context, validator.executor, validator.context.origins
        feature_count, class_count = self.origins.feature_count, base.count_classes(context.y)
        row_mask = base.subsample_mask(train_mask, min(MAX_SEARCH_ROWS, MAX_SEARCH_VALUES // feature_count))
        self.x, self.y, self.is_regression = validator.submit_rows(row_mask), context.y[row_mask], not class_count
        self.units = np.unique(context.units[row_mask], return_inverse=True)[1]
        self.test_masks = base.list_test_masks(base.assign_folds(self.y, self.units, INNER_FOLD_COUNT))
        self.can_use_kernel = KernelRidge().is_within_limits(int(train_mask.sum()), feature_count, class_count)
        self.candidates, self.unsplit_count = list_candidate_masks(self.origins)
        self.column_mask = self.candidates[0]
        self.alpha: float | None = None
        self.futures = self._submit_folds(_predict_linear_fold, self.origins, self.candidates)

    def choose_columns(self) -> None:
        """Take the simplest of the best unsplit candidates, unless one that splits a descriptor is clearly better."""
        if not self.futures:  # one unit, from which no fold can be held out
            return
        losses = self._gather_losses()
        alpha_indices = losses.sum(axis=2).argmin(axis=1)
        losses = losses[np.arange(len(losses)), alpha_indices]
        totals = losses.sum(axis=1)
        best, challenger = totals[: self.unsplit_count].argmin(), totals.argmin()
        if self._is_significant(losses[best] - losses[challenger], MIN_BLOCK_GAIN):
            best = challenger
        self.column_mask, self.linear_losses = self.candidates[best], losses[best]
        self.alpha = LINEAR_ALPHAS[alpha_indices[best]]
        can_gain = self.can_use_kernel and self._is_significant(self.linear_losses)
        self.futures = self._submit_folds(_predict_kernel_fold, self.column_mask) if can_gain else []

    def choose_estimator(self) -> AutoChoice:
        """Take the kernel if it is clearly better than the linear model."""
        if self.futures:
            losses = self._gather_losses()
            if self._is_significant(self.linear_losses - losses[best := losses.sum(axis=1).argmin()]):
                is_default = best == 0 and not self.is_regression
                return AutoChoice(self.column_mask, KernelRidge(ridge=None if is_default else KERNEL_RIDGES[best]))
        is_joined = self.origins.select_columns(self.column_mask).descriptor.any()
        return AutoChoice(self.column_mask, Ridge(self.alpha) if self.is_regression else LDA(weigh=not is_joined))

    def _submit_folds(self, task: Callable[..., np.ndarray], *arguments: Any) -> list[Any]:
        return [self.executor.submit(task, self.x, self.y, mask, *arguments) for mask in self.test_masks]

    def _gather_losses(self) -> np.ndarray:
        """Return squared errors or 0-1 losses, with the rows along the last axis."""
        order = np.argsort(np.nonzero(self.test_masks)[1])
        predicted = np.concatenate(self.executor.gather(self.futures), axis=-1)[..., order]
        return (predicted - self.y) ** 2 if self.is_regression else (predicted != self.y).astype(float)

    def _is_significant(self, gains: np.ndarray, min_standard_errors: float = 1) -> bool:
        """Test the sum of the rows' `gains`, by the larger of its standard errors between rows and between units."""
        unit_gains = np.bincount(self.units, gains - gains.mean())
        unit_error = np.linalg.norm(unit_gains) * np.sqrt(len(unit_gains) / (len(unit_gains) - 1))
        return bool(gains.sum() > (min_standard_errors + 1e-9) * max(float(np.linalg.norm(gains)), unit_error))


def list_candidate_masks(origins: FeatureOrigins) -> tuple[list[np.ndarray], int]:
    """Return the column masks to try, simplest first, and how many at the start split no descriptor.

    Those are each descriptor, the join without it, and the whole join. The rest are each block alone, each descriptor
    without one block, and the join without a block that descriptors share.
    """
    indices = sorted(np.unique(origins.descriptor), key=lambda index: index != origins.primary_descriptor)
    descriptor_masks = [origins.descriptor == index for index in indices]
    try_combinations = len(indices) <= MAX_COMBINED_DESCRIPTORS
    complements = [~mask for mask in descriptor_masks if try_combinations]
    unsplit = _deduplicate_masks([*descriptor_masks, *complements, np.ones(origins.feature_count, bool)])
    masks, seen_names = list(unsplit), set()
    for descriptor_mask in descriptor_masks if len(origins.block) else ():
        block_names = dict.fromkeys(origins.block[descriptor_mask])
        for name in block_names if len(block_names) <= MAX_BLOCKS else ():
            block_mask = origins.block == name
            if try_combinations:
                masks += [descriptor_mask & ~block_mask, descriptor_mask & block_mask]
            if name in seen_names:
                masks.append(~block_mask)
            seen_names.add(name)
    return _deduplicate_masks(masks), len(unsplit)


def _deduplicate_masks(masks: list[np.ndarray]) -> list[np.ndarray]:
    return list({mask.tobytes(): mask for mask in masks if mask.any()}.values())


class LinearSubsetSolver:
    """LDA or ridge regression on any column subset of some training rows, for one Cholesky factorisation each.

    LDA's shrinkage follows the eigenvalues of whole families, so for part of one it is slightly larger than `LDA`'s.
    """

    def __init__(self, x: np.ndarray, y: np.ndarray, origins: FeatureOrigins) -> None:
        self.family, self.is_regression = origins.family, not base.count_classes(y)
        if self.is_regression:
            (self.centre, self.scale), self.intercept = base.compute_standardization(x), y.mean()
            self.residuals = (x - self.centre) / (self.scale * np.sqrt(len(x)))
            self.right_sides = (y - self.intercept)[None] @ self.residuals / np.sqrt(len(x))
        else:
            self.counts, means, self.residuals = gaussian.compute_class_means(x, y, base.count_classes(y))
            variances = np.einsum("ij,ij->j", self.residuals, self.residuals) / len(x)
            self.centre = self.counts @ means / len(x)
            self.scale = gaussian.compute_within_class_scale(variances, means)
            self.residuals *= 1 / (self.scale * np.sqrt(len(x)))
            self.right_sides = (means - self.centre) / self.scale
        # Subsets share the covariance of all columns, or else that of each descriptor with enough rows.
        starts = np.flatnonzero(np.diff(origins.descriptor, prepend=-1)) if len(x) < x.shape[1] else [0]
        spans = [slice(start, stop) for start, stop in pairwise([*starts, x.shape[1]]) if stop - start <= len(x)]
        self.covariances = [(span, self.residuals[:, span].T @ self.residuals[:, span]) for span in spans]
        family_masks = [] if self.is_regression else gaussian.list_family_masks(origins)
        self.spectra = [np.linalg.eigvalsh(self._compute_gram(mask)) for mask in family_masks]

    def predict(self, x: np.ndarray, column_masks: list[np.ndarray]) -> np.ndarray:
        """Return column masks × penalties × rows. LDA has one penalty, and ridge regression `LINEAR_ALPHAS`."""
        scaled = (x - self.centre) / self.scale
        return np.array([self._predict_subset(scaled, column_mask) for column_mask in column_masks])

    def _predict_subset(self, scaled: np.ndarray, column_mask: np.ndarray) -> list[np.ndarray]:
        if self.is_regression:
            path = self._solve(column_mask, np.ones(column_mask.sum()), LINEAR_ALPHAS)
            return [scaled @ weights[0] + self.intercept for weights in path]
        families, family_indices = np.unique(self.family[column_mask], return_inverse=True)
        alphas = gaussian.choose_family_shrinkages([self.spectra[family] for family in families], self.counts)
        (weights,) = self._solve(column_mask, alphas[family_indices], [1.0])
        scores = scaled @ weights.T + gaussian.compute_log_prior(self.counts)
        return [(scores - (weights * self.right_sides).sum(axis=1) / 2).argmax(axis=1)]

    def _solve(self, column_mask: np.ndarray, alphas: np.ndarray, factors: Sequence[float]) -> np.ndarray:
        """Return right_sides · (covariance + factor · diag(alphas))⁻¹ for each factor, with 0 outside `column_mask`."""
        weights, sides = np.zeros((len(factors), *self.right_sides.shape)), self.right_sides[:, column_mask]
        if len(self.residuals) >= len(alphas):
            gram = self._compute_gram(column_mask)
            solutions = [gaussian.solve_cholesky(gram.copy(), factor * alphas, sides) for factor in factors]
        else:
            roots = np.sqrt(alphas)
            x, sides = self.residuals.compress(column_mask, axis=1) / roots, sides / roots
            gram = x @ x.T
            solutions = [gaussian.solve_woodbury(x, gram, factor, sides) / roots for factor in factors]
        weights[..., column_mask] = solutions
        return weights

    def _compute_gram(self, column_mask: np.ndarray) -> np.ndarray:
        for span, covariance in self.covariances:
            if (span_mask := column_mask[span]).sum() == column_mask.sum():
                return covariance[span_mask].compress(span_mask, axis=1)
        return gaussian.compute_smaller_gram(self.residuals.compress(column_mask, axis=1))


def _predict_linear_fold(
    x: np.ndarray, y: np.ndarray, test_mask: np.ndarray, origins: FeatureOrigins, column_masks: list[np.ndarray]
) -> np.ndarray:
    return LinearSubsetSolver(x[~test_mask], y[~test_mask], origins).predict(x[test_mask], column_masks)


def _predict_kernel_fold(x: np.ndarray, y: np.ndarray, test_mask: np.ndarray, column_mask: np.ndarray) -> np.ndarray:
    x_train, x_test = _select_columns(x[~test_mask], column_mask), _select_columns(x[test_mask], column_mask)
    models = KernelRidge(SEARCH_CENTRE_COUNT).fit_ridge_path(x_train, y[~test_mask], KERNEL_RIDGES)
    similarities = models[0].compute_similarities(x_test)
    scores = np.array([similarities @ model.weights for model in models])
    return scores.argmax(axis=2) if base.count_classes(y) else scores


@dataclass
class ColumnSubsetModel(FittedModel):
    """Applies `model` to the columns `column_indices` of a wider matrix."""

    column_indices: np.ndarray
    model: FittedModel

    def predict(self, x: np.ndarray) -> Predictions:
        return self.model.predict(x.take(self.column_indices, axis=1))

    def predict_scored(self, score_count: int, x: np.ndarray) -> ScoredPredictions:
        return self.model.predict_scored(score_count, x.take(self.column_indices, axis=1))


@dataclass
class _ColumnReader:
    chunk: Any
    column_mask: np.ndarray

    def read(self) -> np.ndarray:
        return _select_columns(self.chunk, self.column_mask)


def _select_columns(chunk: Any, column_mask: np.ndarray) -> np.ndarray:
    return read_chunk(chunk).compress(column_mask, axis=1)
