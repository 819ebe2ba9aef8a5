"""LDA's model: one Gaussian for each class, with a shared covariance that is shrunk towards the identity.

It is fitted from scatter statistics, which add up over chunks, or in the dual form if rows are fewer than features.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy import sparse
from scipy.linalg import cho_solve

from ..features.origins import FeatureOrigins

RANK_TOLERANCE = 1e-8  # on eigenvalues; scikit-learn's 1e-4 on singular values
ROWS_PER_DIMENSION = 3  # automatic shrinkage leaves so many rows for each effective dimension
MIN_SHRINKAGE, MAX_SHRINKAGE = 1e-5, 1.0


def compute_class_means(x: np.ndarray, y: np.ndarray, class_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each class's row count and mean, and each row's residual from its class mean, in float64."""
    counts = np.bincount(y, minlength=class_count)
    residuals = x.astype(np.float64)
    membership = sparse.csr_array((np.ones(len(y)), (y, np.arange(len(y)))), shape=(class_count, len(y)))
    means = (membership @ residuals) / np.maximum(counts, 1)[:, None]
    for start in range(0, len(y), 32):  # in place and in cache
        residuals[start : start + 32] -= means[y[start : start + 32]]
    return counts, means, residuals


@dataclass
class ScatterStatistics:
    """The sufficient statistics of some rows: class counts, class means and the within-class scatter matrix."""

    counts: np.ndarray
    means: np.ndarray
    within: np.ndarray

    @classmethod
    def from_rows(cls, x: np.ndarray, y: np.ndarray, class_count: int) -> ScatterStatistics:
        counts, means, residuals = compute_class_means(x, y, class_count)
        return cls(counts, means, residuals.T @ residuals)

    def __add__(self, other: ScatterStatistics) -> ScatterStatistics:
        """Merge by the pairwise update of Chan, Golub and LeVeque, which subtracts no large sums."""
        counts = self.counts + other.counts
        fractions, mean_differences = other.counts / np.maximum(counts, 1), other.means - self.means
        between = mean_differences * np.sqrt(self.counts * fractions)[:, None]
        within = between.T @ between
        within += self.within
        within += other.within
        return ScatterStatistics(counts, self.means + fractions[:, None] * mean_differences, within)


@dataclass
class GaussianModel:
    """The class means and their shared covariance.

    On features divided by `scale`, the covariance is U·diag(eigenvalues)·Uᵀ + shrinkage·I.
    """

    counts: np.ndarray
    means: np.ndarray
    scale: np.ndarray
    eigenvalues: np.ndarray  # ascending
    factors: tuple[np.ndarray, ...]  # their product is U, which the dual form never builds
    shrinkage: float

    @classmethod
    def from_rows(
        cls,
        x: np.ndarray,
        y: np.ndarray,
        origins: FeatureOrigins,
        shrinkage: float | None,
        axis_count: int | None = None,
        scale: np.ndarray | None = None,
        row_factor: float = 1,
    ) -> GaussianModel:
        """Fit the model to `x` and `y`.

        Parameters
        ----------
        shrinkage : None chooses it from the eigenvalues, as for `row_factor` times as many rows.
        axis_count : how many principal axes the caller needs, or None for all. With 0 it may only call `solve`.
            Fitting many features is far faster without the other axes.
        scale : replaces the features' within-class standard deviations.
        """
        row_count, class_count = len(x), y.max() + 1
        if row_count >= x.shape[1]:
            scatter = ScatterStatistics.from_rows(x, y, class_count)
            return cls.from_scatter(scatter, origins, shrinkage, axis_count, scale, row_factor)
        counts, means, residuals = compute_class_means(x, y, class_count)
        if scale is None:
            scale = compute_within_class_scale(np.einsum("ij,ij->j", residuals, residuals) / row_count, means)
        residuals *= 1 / (scale * np.sqrt(row_count))
        if shrinkage is None and origins.family.any():
            grams = [compute_smaller_gram(residuals[:, mask]) for mask in list_family_masks(origins)]
            family_scale = _compute_family_scale(grams, origins, row_factor * counts)
            scale, shrinkage = scale * family_scale, 1.0
            residuals /= family_scale
        gram = residuals @ residuals.T
        if axis_count == 0 and (alpha := _choose_cholesky_shrinkage(shrinkage, gram, row_factor * counts)):
            return _CholeskyModel(counts, means, scale, np.empty(0), (residuals, gram), alpha)
        eigenvalues, eigenvectors = _compute_eigenpairs(gram, axis_count)
        shrinkage = _choose_shrinkage(eigenvalues, row_factor * counts) if shrinkage is None else shrinkage
        return cls(counts, means, scale, eigenvalues, (residuals.T, eigenvectors / np.sqrt(eigenvalues)), shrinkage)

    @classmethod
    def from_scatter(
        cls,
        scatter: ScatterStatistics,
        origins: FeatureOrigins,
        shrinkage: float | None,
        axis_count: int | None = None,
        scale: np.ndarray | None = None,
        row_factor: float = 1,
    ) -> GaussianModel:
        """Fit the model to `scatter`. The other parameters are as for `from_rows`."""
        counts, means, covariance = scatter.counts, scatter.means, scatter.within / scatter.counts.sum()
        if scale is None:
            scale = compute_within_class_scale(np.diag(covariance), means)
        covariance /= np.outer(scale, scale)
        if shrinkage is None and origins.family.any():
            covariances = [covariance[np.ix_(mask, mask)] for mask in list_family_masks(origins)]
            family_scale = _compute_family_scale(covariances, origins, row_factor * counts)
            scale, shrinkage = scale * family_scale, 1.0
            covariance /= np.outer(family_scale, family_scale)
        if axis_count == 0 and (alpha := _choose_cholesky_shrinkage(shrinkage, covariance, row_factor * counts)):
            return _CholeskyModel(counts, means, scale, np.empty(0), (covariance,), alpha)
        eigenvalues, eigenvectors = _compute_eigenpairs(covariance, axis_count)
        shrinkage = _choose_shrinkage(eigenvalues, row_factor * counts) if shrinkage is None else shrinkage
        return cls(counts, means, scale, eigenvalues, (eigenvectors,), shrinkage)

    @property
    def centre(self) -> np.ndarray:
        """The mean of all rows."""
        return self.counts @ self.means / self.counts.sum()

    def compute_scaled_means(self) -> np.ndarray:
        return (self.means - self.centre) / self.scale

    def project(self, scaled: np.ndarray) -> np.ndarray:
        """Return scaled · U."""
        return reduce(np.matmul, self.factors, scaled)

    def expand(self, projected: np.ndarray) -> np.ndarray:
        """Return projected · Uᵀ."""
        return reduce(np.matmul, (factor.T for factor in reversed(self.factors)), projected)

    def solve(self, scaled: np.ndarray, inflation: float = 1.0) -> np.ndarray:
        """Multiply the rows `scaled` by the inverse covariance, or without shrinkage by the pseudo-inverse.

        `inflation` multiplies the covariance before it is shrunk.
        """
        precisions = 1 / (inflation * self.eigenvalues + self.shrinkage)
        if not self.shrinkage or len(self.eigenvalues) == len(self.scale):
            return self.expand(self.project(scaled) * precisions)
        # Outside the span of U, the covariance is the shrinkage alone.
        return (scaled - self.expand(self.project(scaled) * (1 - self.shrinkage * precisions))) / self.shrinkage


class _CholeskyModel(GaussianModel):
    """A model without an eigendecomposition.

    Its `factors` are the covariance, or in the dual form the scaled residuals and their Gram matrix.
    """

    def solve(self, scaled: np.ndarray, inflation: float = 1.0) -> np.ndarray:
        if len(self.factors) == 1:
            return solve_cholesky(inflation * self.factors[0], self.shrinkage, scaled)
        residuals, gram = self.factors
        return solve_woodbury(residuals, gram, self.shrinkage / inflation, scaled) / inflation


def solve_woodbury(x: np.ndarray, gram: np.ndarray, alpha: float, rows: np.ndarray) -> np.ndarray:
    """Return rows · (xᵀ·x + alpha·I)⁻¹, from `gram` = x·xᵀ, for an `x` with fewer rows than columns."""
    return (rows - solve_cholesky(gram.copy(), alpha, rows @ x.T) @ x) / alpha


def solve_cholesky(matrix: np.ndarray, diagonal: np.ndarray | float, rows: np.ndarray) -> np.ndarray:
    """Return rows · (matrix + diag(diagonal))⁻¹. `matrix` is overwritten."""
    matrix[np.diag_indices(len(matrix))] += diagonal
    return cho_solve((np.linalg.cholesky(matrix).T, False), rows.T, check_finite=False).T


def compute_smaller_gram(x: np.ndarray) -> np.ndarray:
    """Return the smaller of x·xᵀ and xᵀ·x, which have the same non-zero eigenvalues."""
    return x @ x.T if len(x) < x.shape[1] else x.T @ x


def compute_within_class_scale(variances: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return the within-class standard deviations, with 1 for a feature that varies only by rounding."""
    std = np.sqrt(variances)
    return np.where(std > 1e-13 * np.abs(means).max(axis=0), std, 1.0)


def compute_log_prior(counts: np.ndarray) -> np.ndarray:
    """Return the logarithm of each class's row count, which is −∞ for an empty class."""
    with np.errstate(divide="ignore"):
        return np.log(counts)


def list_family_masks(origins: FeatureOrigins) -> list[np.ndarray]:
    """Return a column mask for each family of features."""
    return [origins.family == family for family in np.unique(origins.family)]


def choose_family_shrinkages(spectra: list[np.ndarray], counts: np.ndarray) -> np.ndarray:
    """Return the shrinkage of each family of features, from the eigenvalues of its covariance in `spectra`."""
    return np.array([_choose_shrinkage(eigenvalues.clip(0), counts, len(spectra)) for eigenvalues in spectra])


def _compute_family_scale(grams: list[np.ndarray], origins: FeatureOrigins, counts: np.ndarray) -> np.ndarray:
    """Return √α for each feature, so that adding the identity after dividing by it shrinks each family by its own α."""
    alphas = choose_family_shrinkages([np.linalg.eigvalsh(gram) for gram in grams], counts)
    return np.sqrt(alphas)[np.unique(origins.family, return_inverse=True)[1]]


def _choose_shrinkage(eigenvalues: np.ndarray, counts: np.ndarray, family_count: int = 1) -> float:
    """Return the smallest α for which the class `counts` support the effective dimension, Σ λ / (λ + α)."""
    max_dimension = (counts.sum() - np.count_nonzero(counts)) / ROWS_PER_DIMENSION / np.sqrt(family_count)
    low, high = MIN_SHRINKAGE, MAX_SHRINKAGE
    for _ in range(24):
        middle = np.sqrt(low * high)
        low, high = (middle, high) if (eigenvalues / (eigenvalues + middle)).sum() > max_dimension else (low, middle)
    return float(high)


def _choose_cholesky_shrinkage(shrinkage: float | None, matrix: np.ndarray, counts: np.ndarray) -> float:
    """Return the given or automatic shrinkage, or 0 if it is too small for a stable Cholesky factorisation."""
    if shrinkage is None:
        return _choose_shrinkage(np.linalg.eigvalsh(matrix).clip(0), counts)
    return shrinkage if shrinkage >= MIN_SHRINKAGE else 0


def _compute_eigenpairs(matrix: np.ndarray, axis_count: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the non-zero eigenvalues, ascending, and their vectors. A few of many come from subspace iteration."""
    if axis_count and len(matrix) > 2 * axis_count:
        basis = np.random.RandomState(0).normal(size=(len(matrix), axis_count + axis_count // 4))
        for _ in range(2):
            basis = np.linalg.qr(matrix @ basis)[0]
        eigenvalues, eigenvectors = np.linalg.eigh(basis.T @ (matrix @ basis))
        eigenvectors = basis @ eigenvectors
    else:
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    is_nonzero = eigenvalues > max(RANK_TOLERANCE, 1e-13 * eigenvalues[-1])
    return eigenvalues[is_nonzero], eigenvectors[:, is_nonzero]
