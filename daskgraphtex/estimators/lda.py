"""Linear discriminant analysis, with closed-form leave-one-out and an ensemble for joined descriptors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BeforeValidator, Field
from scipy.special import softmax

from ..features.origins import FeatureOrigins
from . import base
from .base import CrossValidator, Estimator, FitContext, FittedModel, ScoredPredictions, Split, Units
from .gaussian import GaussianModel, ScatterStatistics, compute_log_prior
from .linear import LinearClassifier, ScatterEstimator, ScatterValidator, should_stream
from .scikit import Classifier

MAX_CLASSES = 10_000
MAX_REFITTED_ROWS = 200  # up to this many rows, leave-one-out refits LDA for each
SCALING_FOLD_COUNT = 5
LOO_BATCH_SIZE = 1024  # rows; each batch can cost a Cholesky factorisation
SECONDARY_WEIGHTS = (0, 1 / 16, 1 / 4, 1 / 2, 1)  # of the other descriptors, beside one of weight 1
MIN_ACCURACY_GAIN = 0.0025  # that later candidate weights must have over earlier ones
ENSEMBLE_FOLD_COUNT = 3
# Leave-one-out at the scale of all rows favours the true class by about 2·√(features · classes / rows) / rows standard
# deviations. Up to this value of half that, it is accurate enough for choosing weights.
MAX_SCALE_BIAS = 0.0125


class LDA(Classifier, ScatterEstimator):
    """Linear discriminant analysis that is accurate at any ratio of features to rows.

    Parameters
    ----------
    shrinkage : α in S + α·I, on features scaled to unit within-class variance. 0 gives scikit-learn's
        predictions. None, or "auto", takes the smallest α that leaves three rows for each effective dimension.
    weigh : with fewer rows than features, fit a model to each of several joined descriptors and weight their scores.

    >>> LDA().fit([[0.0], [1.0], [5.0], [6.0]], ["a", "a", "b", "b"]).predict([[4.0]]).tolist()
    ['b']
    """

    kind = "lda"
    max_classes = MAX_CLASSES
    axis_count: ClassVar[int] = 0  # how many principal axes `build_model` needs

    shrinkage: Annotated[
        Annotated[float, Field(ge=0)] | None, BeforeValidator(lambda value: None if value == "auto" else value)
    ] = None
    weigh: bool = True

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return the Gaussian model's posteriors. They are overconfident; `train` calibrates on held-out rows."""
        x = self._validate_input(X)
        return softmax(self.model_.compute_scores(x), axis=1)

    def needs_rows(self, row_count: int, origins: FeatureOrigins) -> bool:
        """Return whether to fit an ensemble, as the rows are too few to estimate the covariance between descriptors."""
        is_joined = bool(origins.descriptor.any())
        return self.weigh and self.shrinkage is None and is_joined and row_count < origins.feature_count

    def fit_model(self, x: np.ndarray, y: np.ndarray, origins: FeatureOrigins, units: Units = None) -> FittedModel:
        if self.needs_rows(len(x), origins):
            return DescriptorEnsemble(x, y, origins, units).to_classifier()
        return self.build_model(GaussianModel.from_rows(x, y, origins, self.shrinkage, self.axis_count))

    def fit_scatter(self, scatter: ScatterStatistics, origins: FeatureOrigins) -> FittedModel:
        return self.build_model(GaussianModel.from_scatter(scatter, origins, self.shrinkage, self.axis_count))

    def build_model(self, gaussian: GaussianModel) -> FittedModel:
        """Return the model that predicts from the fitted Gaussians."""
        return LinearClassifier.from_gaussian_model(gaussian)

    def create_variant_estimator(self, class_count: int, origins: FeatureOrigins) -> Estimator | None:
        return None if self.weigh and origins.descriptor.any() else VariantLDA(self.shrinkage, self.weigh, class_count)

    def is_loo_fast(self, row_count: int, feature_count: int, class_count: int) -> bool:
        return True

    def has_closed_form_loo(self, row_count: int, feature_count: int, class_count: int) -> bool:
        return row_count > MAX_REFITTED_ROWS or self.is_scale_invariant(row_count, feature_count, class_count)

    def is_scale_invariant(self, row_count: int, feature_count: int, class_count: int) -> bool:
        """Return whether predictions are independent of the features' scale: no shrinkage, and full rank."""
        return self.shrinkage == 0 and row_count - class_count > feature_count

    def get_validator_class(self, row_count: int, origins: FeatureOrigins) -> type[CrossValidator]:
        return _StreamingLdaValidator if should_stream(row_count, origins) else _LdaValidator


class VariantLDA(LDA):
    """LDA with a separate mean for each augmentation of a class. Pooling the augmentations would blur the classes."""

    class_count: int = 0

    def count_scores(self, y: np.ndarray) -> int:
        return self.class_count

    def build_model(self, gaussian: GaussianModel) -> FittedModel:
        return replace(LinearClassifier.from_gaussian_model(gaussian), class_count=self.class_count)


class ClosedFormLeaveOneOut:
    """LDA's prediction for each of its training rows, had that row been left out.

    Leaving out a row with residual r, of a class of n rows, moves that class's mean by −r / (n − 1) and subtracts
    c·r·rᵀ from the scatter, with c = n / (n − 1). Sherman–Morrison then gives every distance. The features' scale
    and the shrinkage stay those of `model`.
    """

    def __init__(self, model: GaussianModel) -> None:
        self.model, self.remaining_count = model, model.counts.sum() - 1
        self.inflation = (self.remaining_count + 1) / self.remaining_count
        self.means = model.compute_scaled_means()
        self.mean_products = model.solve(self.means, self.inflation) @ self.means.T

    def predict_scored(self, score_count: int, x: np.ndarray, y: np.ndarray) -> ScoredPredictions:
        batches = (self.compute_scores(x[rows], y[rows]) for rows in base.list_batches(len(x), LOO_BATCH_SIZE))
        parts = [ScoredPredictions.from_scores(scores, mean_scores, score_count) for scores, mean_scores in batches]
        return base.concatenate_scored(parts)

    def compute_scores(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return 2 × rows × classes for the training rows `x` of classes `y`: their scores, and their mean scores."""
        model, true_class = self.model, (np.arange(len(y)), y)
        stretch = model.counts[y] / np.maximum(model.counts[y] - 1, 1)  # c; the only row of a class has r = 0
        residuals = (x - model.means[y]) / model.scale
        solved = model.solve(residuals, self.inflation)
        leverage, mean_terms = np.einsum("ij,ij->i", solved, residuals), solved @ self.means.T

        # With v the row minus a class mean, and A the covariance before the downdate: rᵀA⁻¹v and vᵀA⁻¹v.
        cross_terms = (leverage + mean_terms[true_class])[:, None] - mean_terms
        norms = np.diag(self.mean_products)
        distances = 2 * cross_terms + (norms[y] - leverage)[:, None] + norms - 2 * self.mean_products[y]
        cross_terms[true_class], distances[true_class] = stretch * leverage, stretch**2 * leverage

        # The same for the mean of all rows in place of the row.
        mean_shift, centre_cross_terms, centre_distances = stretch - 1, -mean_terms, np.tile(norms, (len(y), 1))
        centre_distances[true_class] += mean_shift * (mean_shift * leverage - 2 * mean_terms[true_class])
        centre_cross_terms[true_class] += mean_shift * leverage

        downdate_weight = stretch / self.remaining_count
        denominator = 1 - downdate_weight * leverage
        downdate_factor = (downdate_weight / np.maximum(denominator, 1e-300))[:, None]
        distances += downdate_factor * cross_terms**2
        centre_distances += np.where(denominator[:, None] < 1e-7, 0, downdate_factor) * centre_cross_terms**2
        for row in np.flatnonzero(denominator < 1e-7) if not model.shrinkage else ():
            distances[row] = self._compute_singular_distances(residuals[row], y[row], stretch[row])

        log_prior = np.tile(compute_log_prior(model.counts), (len(y), 1))
        log_prior[true_class] = compute_log_prior(model.counts[y] - 1)
        return log_prior - np.array([distances, centre_distances]) / 2

    def _compute_singular_distances(self, residual: np.ndarray, label: int, stretch: float) -> np.ndarray:
        """Return the distances of a row of leverage 1. It alone spans a direction, which the pseudo-inverse drops."""
        residual, means = self.model.project(residual), self.model.project(self.means)
        precisions = 1 / (self.inflation * self.model.eigenvalues)
        direction = residual * precisions
        differences = residual + means[label] - means
        differences[label] = stretch * residual
        differences -= np.outer(differences @ direction / (direction @ direction), direction)
        return differences**2 @ precisions


class DescriptorEnsemble:
    """One LDA for each joined descriptor, with weighted scores.

    In a single model, a weak descriptor degrades a strong one. So the weights start from the primary descriptor alone,
    and include the others as far as cross-validation on the training rows shows a gain. `row_factor` is as for
    `GaussianModel.from_rows`.
    """

    def __init__(
        self, x: np.ndarray, y: np.ndarray, origins: FeatureOrigins, units: Units = None, row_factor: float = 1
    ) -> None:
        descriptors, (row_count, feature_count) = np.arange(origins.descriptor.max() + 1), x.shape
        units = np.arange(row_count) if units is None else units
        scale_bias = np.sqrt(feature_count * len(np.unique(y)) / row_count) / row_count
        use_closed_form = len(np.unique(units)) == row_count > MAX_REFITTED_ROWS and scale_bias <= MAX_SCALE_BIAS
        folds = base.assign_folds(y, units, ENSEMBLE_FOLD_COUNT)
        self.models, self.log_prior, held_out_scores = [], compute_log_prior(np.bincount(y)), []
        for columns in origins.descriptor == descriptors[:, None]:
            part, part_origins = x[:, columns], origins.select_columns(columns)
            self.models.append(model := GaussianModel.from_rows(part, y, part_origins, None, row_factor=row_factor))
            if use_closed_form:
                scores = ClosedFormLeaveOneOut(model).compute_scores(part, y)[0]
            else:
                scores = _compute_out_of_fold_scores(part, y, part_origins, folds)
            held_out_scores.append(_subtract_prior(scores, self.log_prior))
        candidates = [
            np.where(descriptors == primary, 1, weight)
            for primary in sorted(descriptors, key=lambda index: index != origins.primary_descriptor)
            for weight in SECONDARY_WEIGHTS
        ]
        combined_scores = (np.tensordot(weights, held_out_scores, 1) + self.log_prior for weights in candidates)
        error_counts = np.array([(scores.argmax(axis=1) != y).sum() for scores in combined_scores])
        self.weights = candidates[np.argmax(error_counts <= error_counts.min() + MIN_ACCURACY_GAIN * row_count)]

    def to_classifier(self) -> LinearClassifier:
        """Return the one linear classifier that equals the weighted ensemble."""
        members = list(zip(self.weights, map(LinearClassifier.from_gaussian_model, self.models), strict=True))
        intercepts = sum(weight * _subtract_prior(member.intercepts, self.log_prior) for weight, member in members)
        return LinearClassifier(
            np.concatenate([member.centre for _, member in members]),
            np.hstack([weight * member.weights for weight, member in members]),
            intercepts + self.log_prior,
        )

    def predict_leave_one_out(
        self, x: np.ndarray, y: np.ndarray, origins: FeatureOrigins, test_mask: np.ndarray, score_count: int = 0
    ) -> ScoredPredictions:
        """Predict each row of `x` in `test_mask` from all others, with this ensemble's weights, scales and α."""
        log_prior = compute_log_prior(np.bincount(y))
        scores = np.tile(log_prior, (2, test_mask.sum(), 1))
        for index in np.flatnonzero(self.weights):
            columns, tuned = origins.descriptor == index, self.models[index]
            part = x[:, columns]
            model = GaussianModel.from_rows(part, y, origins.select_columns(columns), tuned.shrinkage, 0, tuned.scale)
            part_scores = ClosedFormLeaveOneOut(model).compute_scores(x[test_mask][:, columns], y[test_mask])
            scores += self.weights[index] * _subtract_prior(part_scores, log_prior)
        return ScoredPredictions.from_scores(scores[0], scores[1], score_count)


def _subtract_prior(scores: np.ndarray, log_prior: np.ndarray) -> np.ndarray:
    """Return `scores` without the prior, which must count once; finite, so that a weight of 0 cancels them."""
    return np.maximum(scores - np.maximum(log_prior, 0), -1e200)


def _compute_out_of_fold_scores(x: np.ndarray, y: np.ndarray, origins: FeatureOrigins, folds: np.ndarray) -> np.ndarray:
    scores = np.full((len(y), y.max() + 1), -np.inf)
    for test_mask in base.list_test_masks(folds):
        fold_scores = LDA().fit_model(x[~test_mask], y[~test_mask], origins).compute_scores(x[test_mask])
        scores[test_mask, : fold_scores.shape[1]] = fold_scores
    return scores


class _LdaValidator(CrossValidator):
    """Adds closed-form leave-one-out. A row's scale and shrinkage come from the folds that do not hold it."""

    def predict_leave_one_out(self, test_masks: Sequence[np.ndarray] | None = None) -> ScoredPredictions:
        y, feature_count = self.context.y, self.context.origins.feature_count
        folds = np.argsort(np.argsort(self.context.units, kind="stable")) % SCALING_FOLD_COUNT
        splits = [Split(~mask, mask) for mask in test_masks or folds == np.arange(SCALING_FOLD_COUNT)[:, None]]
        if self.context.estimator.is_scale_invariant(len(y), feature_count, base.count_classes(y)):
            is_tested = np.any([split.test for split in splits], axis=0)
            splits = [Split(np.ones(len(y), bool), is_tested)]
        return base.restore_row_order(self.predict_left_out(splits), [split.test for split in splits])

    def predict_left_out(self, splits: list[Split]) -> list[ScoredPredictions]:
        """Predict each test row of each split from all other rows, with the scale and α of its training rows."""
        return self.map_splits(_predict_left_out, self.matrix, splits)


class _StreamingLdaValidator(_LdaValidator, ScatterValidator):
    """Computes closed-form leave-one-out in two passes over the chunks."""

    def predict_left_out(self, splits: list[Split]) -> list[ScoredPredictions]:
        y, test_masks = self.context.y, np.array([split.test for split in splits])
        total, *scatters = self.submit_scatters([np.ones(len(y), bool), *(split.train for split in splits)])
        models = [self.executor.submit(_fit_closed_form, self.shared_context, total, scatter) for scatter in scatters]
        return base.predict_masked_rows(self.executor, models, self.chunks, test_masks, self.context.score_count, y)


def _predict_left_out(context: FitContext, x: np.ndarray, split: Split) -> ScoredPredictions:
    (train, test), y, origins, row_factor = split, context.y, context.origins, len(x) / split.train.sum()
    if context.estimator.needs_rows(len(x), origins):
        ensemble = DescriptorEnsemble(x[train], y[train], origins, row_factor=row_factor)
        return ensemble.predict_leave_one_out(x, y, origins, test, context.score_count)
    model = GaussianModel.from_rows(x[train], y[train], origins, context.estimator.shrinkage, 0, row_factor=row_factor)
    if not train.all():
        model = GaussianModel.from_rows(x, y, origins, model.shrinkage, 0, model.scale)
    return ClosedFormLeaveOneOut(model).predict_scored(context.score_count, x[test], y[test])


def _fit_closed_form(context: FitContext, total: ScatterStatistics, train: ScatterStatistics) -> ClosedFormLeaveOneOut:
    """Fit to all rows' statistics `total`, with the scale and shrinkage of the training rows' statistics `train`."""
    origins, row_factor = context.origins, total.counts.sum() / train.counts.sum()
    tuned = GaussianModel.from_scatter(train, origins, context.estimator.shrinkage, 0, row_factor=row_factor)
    return ClosedFormLeaveOneOut(GaussianModel.from_scatter(total, origins, tuned.shrinkage, scale=tuned.scale))
