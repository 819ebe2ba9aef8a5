"""Ridge regression on standardised features, with its penalty chosen on the training rows."""

from typing import Annotated

import numpy as np
from pydantic import Field

from ..features.origins import FeatureOrigins
from .base import FittedModel, Units, compute_standardization, count_classes, list_test_masks, mask_constant_features
from .gaussian import MIN_SHRINKAGE, ScatterStatistics, solve_cholesky
from .linear import LinearClassifier, LinearRegressor, ScatterEstimator

ALPHAS, INNER_FOLD_COUNT = np.logspace(-5, 4, 37), 4


class Ridge(ScatterEstimator):
    """Least squares with a penalty of `alpha` · ‖weights‖² for each row. Classes are one-hot encoded.

    The default `alpha` has the lowest error over inner folds, which keep groups and duplicates together.
    """

    kind = "ridge"
    max_classes = 1000
    supports_regression = True

    alpha: Annotated[float, Field(gt=0)] | None = None

    def fit_model(self, x: np.ndarray, y: np.ndarray, origins: FeatureOrigins, units: Units = None) -> FittedModel:
        targets, (mean, std) = _encode_targets(y, count_classes(y)), compute_standardization(x)
        scaled = (x - mean) / std
        alpha = self.alpha or _choose_alpha(scaled, targets, np.arange(len(y)) if units is None else units)
        weights = _solve_ridge(scaled, targets - targets.mean(axis=0), alpha) / std
        if not count_classes(y):
            return LinearRegressor(mean, weights[0], targets.mean())
        return LinearClassifier(mean, weights, np.where(targets.any(axis=0), targets.mean(axis=0), -np.inf))

    def needs_rows(self, row_count: int, origins: FeatureOrigins) -> bool:
        """Statistics ignore groups, and choose `alpha` well only if rows far outnumber features."""
        return row_count < min(10 * origins.feature_count, 2**26 / origins.feature_count) and self.alpha is None

    def compute_scatter(self, x: np.ndarray, y: np.ndarray, class_count: int) -> ScatterStatistics:
        """Return the statistics of the features and the encoded targets, side by side, as one class."""
        joined = np.hstack([x, _encode_targets(y, class_count)], dtype=np.float64)
        return ScatterStatistics.from_rows(joined, np.zeros(len(y), np.intp), 1)

    def fit_scatter(self, scatter: ScatterStatistics, origins: FeatureOrigins) -> FittedModel:
        """Fit to `scatter`, choosing the default `alpha` by generalised cross-validation."""
        features, targets = slice(origins.feature_count), slice(origins.feature_count, None)
        row_count, mean, target_means = scatter.counts[0], scatter.means[0, features], scatter.means[0, targets]
        covariance = scatter.within / row_count
        std = mask_constant_features(mean, np.sqrt(np.diag(covariance)[features]))
        variances, axes = np.linalg.eigh(covariance[features, features] / np.outer(std, std))
        variances, moments = variances.clip(0), axes.T @ (covariance[features, targets] / std[:, None])
        damped = variances + ALPHAS[:, None]
        explained = ((damped + ALPHAS[:, None]) / damped**2) @ (moments**2).sum(axis=1)
        mean_leverage = (variances / damped).sum(axis=1) / row_count
        errors = (np.diag(covariance)[targets].sum() - explained) / (1 - mean_leverage) ** 2
        weights = (axes @ (moments / (variances + (self.alpha or ALPHAS[errors.argmin()]))[:, None])).T / std
        if len(target_means) == 1:
            return LinearRegressor(mean, weights[0], target_means[0])
        return LinearClassifier(mean, weights, np.where(target_means > 0, target_means, -np.inf))


def _encode_targets(y: np.ndarray, class_count: int) -> np.ndarray:
    return (y[:, None] == np.arange(class_count)).astype(float) if class_count else y[:, None]


def _solve_ridge(x: np.ndarray, targets: np.ndarray, alpha: float) -> np.ndarray:
    """Return targets × features of weights for centred data, by Cholesky factorisation unless `alpha` is tiny."""
    if alpha < MIN_SHRINKAGE:
        axes, variances, moments = _compute_ridge_path(x, targets)
        return (axes @ (moments / (variances + alpha)[:, None])).T
    if len(x) >= x.shape[1]:
        return solve_cholesky(x.T @ x, alpha * len(x), targets.T @ x)
    return solve_cholesky(x @ x.T, alpha * len(x), targets.T) @ x


def _compute_ridge_path(x: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return factors of centred data such that the weights for any α are axes · (moments / (variances + α))."""
    if len(x) >= x.shape[1]:
        variances, axes = np.linalg.eigh(x.T @ x / len(x))
        return axes, variances.clip(0), axes.T @ (x.T @ targets) / len(x)
    variances, vectors = np.linalg.eigh(x @ x.T / len(x))
    return x.T @ vectors, variances.clip(0), vectors.T @ targets / len(x)


def _choose_alpha(x: np.ndarray, targets: np.ndarray, units: np.ndarray) -> float:
    """Return the one of `ALPHAS` with the lowest squared error over inner folds, or 1 if there is only one unit."""
    test_masks = list_test_masks(np.unique(units, return_inverse=True)[1] % INNER_FOLD_COUNT)
    errors = np.zeros(len(ALPHAS))
    for mask in test_masks:
        mean, target_means = x[~mask].mean(axis=0), targets[~mask].mean(axis=0)
        axes, variances, moments = _compute_ridge_path(x[~mask] - mean, targets[~mask] - target_means)
        projected, expected = (x[mask] - mean) @ axes, targets[mask] - target_means
        errors += [((projected @ (moments / (variances + alpha)[:, None]) - expected) ** 2).sum() for alpha in ALPHAS]
    return ALPHAS[errors.argmin()] if test_masks else 1.0
