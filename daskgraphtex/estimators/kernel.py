"""Ridge regression with a Gaussian kernel, through a bounded number of centres (Nyström's method)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import getitem
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from ..config.settings import PositiveInt
from ..features.origins import FeatureOrigins
from ..features.table import read_chunk
from ..io.stored_fields import Array, Shape
from . import base
from .base import CrossValidator, Estimator, FittedModel, StreamingValidator, Units
from .gaussian import solve_cholesky
from .novelty import MahalanobisNovelty, WhitenedModel

MAX_CLASSES, MAX_VALUES = 1000, 2**27
MAX_WHITENING_ROWS, ROW_BATCH_SIZE = 1500, 2048
CLASSIFICATION_RIDGE, REGRESSION_RIDGE = 0.003, 0.1
ROUNDING_ERROR = 1e-6  # times the square root of a matrix's side, this bounds how far float32 moves its eigenvalues
JITTER = 1e-3  # on the centres' kernel matrix, which float32 leaves slightly indefinite

# SᵀS and SᵀY, for the similarities S and the targets Y of some rows.
type NormalEquations = tuple[np.ndarray, np.ndarray]


def _get_weights_shape(sizes: dict[str, int]) -> Shape:
    return (sizes["point"] + 1, "class") if sizes["class"] else (sizes["point"] + 1,)


@dataclass
class KernelModel(WhitenedModel):
    """Scores that are weighted sums of exp(−distance²) to `points`, the whitened centres.

    Each point's mean similarity is subtracted, so that float32 sums keep their precision. The last row of `weights`
    holds the intercepts.
    """

    points: Annotated[np.ndarray, Array("points", "f", ("point", "feature"))]
    mean_similarities: Annotated[np.ndarray, Array("usual", "f", ("point",))]
    weights: Annotated[np.ndarray, Array("weights", "f", _get_weights_shape)]
    class_frequencies: np.ndarray | float = 0.0  # of the training rows; not saved

    def compute_mean_scores(self) -> np.ndarray | float:
        return self.class_frequencies

    def compute_similarities(self, x: np.ndarray) -> np.ndarray:
        """Return rows × (points + 1): the centred similarities, and a column of ones."""
        whitened = self.whiten(x).astype(np.float32, copy=False)
        exponents = whitened @ self.points.T
        exponents *= 2
        exponents -= np.einsum("ij,ij->i", whitened, whitened)[:, None]
        exponents -= np.einsum("ij,ij->i", self.points, self.points)
        design = np.ones((len(x), len(self.points) + 1), np.float32)
        similarities = np.exp(exponents.clip(-80, 0, out=exponents), out=exponents)
        np.subtract(similarities, self.mean_similarities, out=design[:, :-1])
        return design

    def compute_scores(self, x: np.ndarray) -> np.ndarray:
        batches = base.list_batches(len(x), ROW_BATCH_SIZE)
        return np.concatenate([self.compute_similarities(x[rows]) @ self.weights for rows in batches])


class KernelRidge(Estimator):
    """Least squares on Gaussian similarities to some of the training rows. Classes are one-hot encoded.

    Distances are measured after whitening by the within-class covariance plus the identity. The other rows enter
    only through sums, so no process holds them all.
    """

    kind = "kernel"
    supports_regression = True
    is_costly = True

    centres: Annotated[PositiveInt, Field(le=10_000)] = 3000
    gamma: Annotated[float, Field(gt=0)] = 0.25
    ridge: Annotated[float, Field(gt=0)] | None = None

    def is_within_limits(self, row_count: int, feature_count: int, class_count: int) -> bool:
        return class_count <= MAX_CLASSES and min(row_count, self.centres) * feature_count <= MAX_VALUES

    def check_size(self, row_count: int, feature_count: int, class_count: int) -> None:
        base.check_limit(self.kind, class_count, MAX_CLASSES, "classes", "Use lda.")
        value_count = min(row_count, self.centres) * feature_count
        base.check_limit(self.kind, value_count, MAX_VALUES, "values in its centres", "Use fewer centres or features.")

    def fit_model(self, x: np.ndarray, y: np.ndarray, origins: FeatureOrigins, units: Units = None) -> FittedModel:
        return self.fit_ridge_path(x, y, [self.ridge])[0]

    def fit_ridge_path(self, x: np.ndarray, y: np.ndarray, ridges: Sequence[float | None]) -> list[KernelModel]:
        """Return a model for each of `ridges`, from the same normal equations."""
        centre_mask = base.subsample_mask(all_rows := np.ones(len(x), bool), self.centres)
        basis = self.fit_basis(x[centre_mask], y[centre_mask])
        equations = _sum_normal_equations(basis, base.count_classes(y), [y], [all_rows], x)
        return _solve_ridge_path(ridges, basis, equations)

    def fit_basis(self, x: np.ndarray, y: np.ndarray) -> KernelModel:
        """Return an unsolved model whose centres are the rows `x`, scaled to a mean squared norm of `gamma`.

        Its one weight is the offset that is subtracted from the targets.
        """
        is_classifier, subsample = y.dtype.kind != "f", base.subsample_mask(np.ones(len(x), bool), MAX_WHITENING_ROWS)
        labels = np.unique(y[subsample], return_inverse=True)[1] if is_classifier else np.zeros(subsample.sum(), int)
        fit: Any = MahalanobisNovelty().fit_model(x[subsample], labels, FeatureOrigins.from_feature_count(x.shape[1]))
        whitening = WhitenedModel(*(array.astype(x.dtype) for array in (fit.centre, fit.scale, fit.axes, fit.damping)))
        points = whitening.whiten(x).astype(np.float32, copy=False)
        bandwidth = np.float32(np.sqrt(np.einsum("ij,ij->i", points, points).mean() / self.gamma) or 1)
        whitening.scale, points = whitening.scale * bandwidth, points / bandwidth
        zeros = np.zeros(len(points), np.float32)
        offset = np.zeros(1) if is_classifier else y.mean(keepdims=True)
        basis = KernelModel(**vars(whitening), points=points, mean_similarities=zeros, weights=offset)
        similarities = basis.compute_similarities(x[base.subsample_mask(subsample, 128)])
        return replace(basis, mean_similarities=similarities[:, :-1].mean(axis=0))

    def get_validator_class(self, row_count: int, origins: FeatureOrigins) -> type[CrossValidator]:
        return _KernelValidator if row_count > self.centres else CrossValidator


class _KernelValidator(StreamingValidator):
    """Takes two passes over the chunks for each split: one to read the centres, and one to sum."""

    def submit_fits(self, train_masks: Sequence[np.ndarray]) -> list[Any]:
        submit, estimator, y, models = self.executor.submit, self.context.estimator, self.context.y, []
        for train_mask in train_masks:
            centre_mask = base.subsample_mask(train_mask, estimator.centres)
            basis = submit(estimator.fit_basis, self.submit_rows(centre_mask), y[centre_mask])
            inputs = [(chunk, y[rows], train_mask[rows]) for chunk, rows in self.chunks if train_mask[rows].any()]
            task_count = min(math.ceil(self.executor.count_threads() / len(train_masks)), len(inputs), 8)
            sums = [
                submit(_sum_normal_equations, basis, base.count_classes(y[train_mask]), targets, masks, *chunks)
                for chunks, targets, masks in (zip(*inputs[i::task_count], strict=True) for i in range(task_count))
            ]
            models.append(submit(getitem, submit(_solve_ridge_path, [estimator.ridge], basis, *sums), 0))
        return models


def _sum_normal_equations(
    basis: KernelModel, class_count: int, targets: Sequence[np.ndarray], masks: Sequence[np.ndarray], *chunks: Any
) -> NormalEquations:
    """Sum over the masked rows of `chunks`. `targets` and `masks` have one item for each chunk."""
    size = len(basis.points) + 1
    gram, moments = np.zeros((size, size)), np.zeros((size, class_count) if class_count else size)
    batch_gram = np.empty((size, size), np.float32)
    for chunk, y, mask in zip(chunks, targets, masks, strict=True):
        x, row_indices = read_chunk(chunk), np.flatnonzero(mask)
        for rows in (row_indices[batch] for batch in base.list_batches(len(row_indices), ROW_BATCH_SIZE)):
            design = basis.compute_similarities(x[rows])
            gram += np.matmul(design.T, design, out=batch_gram)
            encoded = y[rows, None] == np.arange(class_count) if class_count else y[rows] - basis.weights
            moments += design.T @ encoded.astype(np.float32)
    return gram, moments


def _solve_ridge_path(ridges: Sequence[float | None], basis: KernelModel, *sums: NormalEquations) -> list[KernelModel]:
    gram, moments = (sum(terms[1:], terms[0]) for terms in zip(*sums, strict=True))
    products, is_classifier = basis.points @ basis.points.T, moments.ndim == 2
    penalty = np.exp((2 * products - products.diagonal() - products.diagonal()[:, None]).clip(-80, 0))
    penalty[np.diag_indices(len(penalty))] += JITTER
    batch_count = max(gram[-1, -1] / ROW_BATCH_SIZE, 1)
    rounding_error = ROUNDING_ERROR * np.sqrt(len(penalty) / batch_count) * gram.diagonal()[:-1].mean()
    models = []
    for ridge in ridges:
        penalised = gram.copy()
        penalised[:-1, :-1] += (ridge or (CLASSIFICATION_RIDGE if is_classifier else REGRESSION_RIDGE)) * penalty
        weights = solve_cholesky(penalised, np.append(np.full(len(penalty), rounding_error), 0), moments.T).T
        weights[-1] += basis.weights[0]
        if is_classifier:
            weights[-1, moments[-1] == 0] = -1e6  # a class with no rows is never predicted
        models.append(replace(basis, weights=weights, class_frequencies=moments[-1] / gram[-1, -1]))
    return models
