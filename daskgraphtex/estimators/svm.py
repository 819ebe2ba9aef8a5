"""A linear support vector machine."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
lazy from sklearn.svm import SVC

from ..features.origins import FeatureOrigins
from ..io.stored_fields import Array, require
from . import base
from .base import CrossValidator, FitContext, FittedModel, Predictions, ScoredPredictions, Split, Units
from .scikit import Classifier

MAX_ROWS, MAX_VALUES, MAX_CLASSES = 50_000, 100_000_000, 1_000
SMALL_KERNEL_ROWS = 5_000  # up to this many, a kernel matrix is fast and small, however few the features
MEAN_SQUARED_NORM = 30  # of a standardised row, so that C = 1 means the same for any feature count


@dataclass
class OneVsOneModel(FittedModel):
    """libsvm's one-versus-one classifiers, as functions of the kernel with their support vectors."""

    class_indices: Annotated[np.ndarray, Array("classes", "i", ("class",), index_of="class")]
    support_counts: Annotated[np.ndarray, Array("supports", "i", ("class",))]
    coefficients: Annotated[np.ndarray, Array("coefficients", "f", lambda sizes: (sizes["class"] - 1, "vector"))]
    intercepts: Annotated[np.ndarray, Array("intercepts", "f", lambda sizes: (math.comb(sizes["class"], 2),))]

    def count_votes(self, kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return rows × classes of scores, and each row's margin, from the rows × support vectors `kernel`.

        The class with most votes scores above 0, and each other trails it by their pairwise margin. The row's margin
        is the smallest of those, and is negative where the votes form a cycle.
        """
        class_count, bounds = len(self.class_indices), np.cumsum([0, *self.support_counts])
        is_upper, is_other = np.triu(np.ones((class_count, class_count), bool), 1), ~np.eye(class_count, dtype=bool)
        intercepts = np.zeros((class_count, class_count))
        intercepts[is_upper] = self.intercepts
        scores, min_margins = np.full((len(kernel), self.class_indices.max() + 1), -np.inf), np.empty(len(kernel))
        for rows in base.iter_row_batches(len(kernel), class_count**2 // 8 + 1):
            batch = kernel[rows]
            pairwise = np.zeros((len(batch), class_count, class_count))
            for index in range(class_count):
                vectors = slice(bounds[index], bounds[index + 1])
                pairwise[:, index, is_other[index]] = batch[:, vectors] @ self.coefficients[:, vectors].T
            pairwise = pairwise + pairwise.transpose(0, 2, 1) + intercepts + intercepts.T  # > 0 if the lower index wins
            winner = (((pairwise > 0) == is_upper) & is_other).sum(axis=2).argmax(axis=1)
            margins = pairwise[np.arange(len(batch)), winner] * np.where(is_upper[winner], 1, -1)
            min_margins[rows] = margins.min(axis=1, where=is_other[winner], initial=np.inf)
            deficits = np.where(is_other[winner], np.maximum(margins, 1e-12), 0)
            scores[rows, self.class_indices] = min_margins[rows, None].clip(1e-12, 1e12) / 2 - deficits
        return scores, min_margins


@dataclass
class SvmModel(OneVsOneModel):
    """A fitted SVM: its scaled support vectors, and the scaling of rows."""

    vectors: Annotated[np.ndarray, Array("vectors", "f", ("vector", "feature"))]
    offset: Annotated[np.ndarray, Array("low", "f", ("feature",))]
    scale: Annotated[np.ndarray, Array("span", "f", ("feature",), is_positive=True, infinity=np.inf)]
    descriptor: Annotated[np.ndarray, Array("descriptor", "i", ("feature",), index_of="feature")]
    is_normalised: Annotated[bool, Array("normalised", "b")] = True

    def compute_scores(self, x: np.ndarray) -> np.ndarray:
        return np.concatenate([scores for scores, _ in self._iter_votes(x)])

    def compute_mean_scores(self) -> np.ndarray | float:
        """Score the mean row, where `offset` is that. With over two classes, the scores are not linear in the row."""
        is_linear = len(self.class_indices) == 2 and not self.is_normalised
        return self.compute_scores(self.offset[None])[0] if is_linear else 0.0

    def predict(self, x: np.ndarray) -> Predictions:
        return base.concatenate_predictions([(scores.argmax(axis=1), margin) for scores, margin in self._iter_votes(x)])

    def validate(self, class_count: int) -> None:
        require(len(np.unique(self.class_indices)) == class_count, 'array "rule.classes" has duplicates')
        total, vector_count = self.support_counts.sum(), len(self.vectors)
        require(total == vector_count, f'array "rule.supports" sums to {total}, not {vector_count} support vectors')

    def _iter_votes(self, x: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for rows in base.iter_row_batches(len(x), max(self.vectors.shape) // 4 + 1):
            scaled = (x[rows] - self.offset) / self.scale
            scaled = _normalize_rows(scaled, self.descriptor) if self.is_normalised else scaled
            yield self.count_votes(scaled @ self.vectors.T)


class SVM(Classifier):
    """scikit-learn's `SVC(kernel="linear")`: hinge loss, one versus one.

    Parameters
    ----------
    C : the penalty for a row on the wrong side of the margin.
    scale : "standard" gives each feature mean 0 and equal variance over the training rows. False is the VisGraphNet
        paper's setting, which only normalises each row to length 1. True first maps each feature's range to 0–1.

    >>> SVM().fit([[1, 0], [2, 0], [0, 1], [0, 3]], ["a", "a", "b", "b"]).predict([[1, 5]]).tolist()
    ['b']
    """

    kind = "svm"

    C: Annotated[float, Field(gt=0)] = 1.0
    scale: Literal["standard"] | bool = "standard"

    def check_size(self, row_count: int, feature_count: int, class_count: int) -> None:
        base.check_limit("SVM", row_count, MAX_ROWS, "rows")
        base.check_limit("SVM", row_count * feature_count, MAX_VALUES, "values (rows × features)")
        base.check_limit("SVM", class_count, MAX_CLASSES, "classes", "Use lda, or select rows with --where.")

    def fit_model(self, x: np.ndarray, y: np.ndarray, origins: FeatureOrigins, units: Units = None) -> FittedModel:
        offset, scale, is_normalised = np.zeros(x.shape[1]), np.ones(x.shape[1]), self.scale != "standard"
        if not is_normalised:
            offset, std = base.compute_standardization(x)
            feature_counts = np.bincount(origins.descriptor, np.isfinite(std)).clip(1)  # descriptors count equally
            scale = std * np.sqrt(len(feature_counts) * feature_counts[origins.descriptor] / MEAN_SQUARED_NORM)
        elif self.scale:
            offset, ranges = x.min(axis=0), np.ptp(x, axis=0)
            scale = np.where(ranges, ranges, 1)
        scaled = _normalize_rows((x - offset) / scale, origins.descriptor) if is_normalised else (x - offset) / scale
        kernel = "precomputed" if _should_precompute_kernel(*x.shape) else "linear"
        dual, support = self.solve_dual(scaled if kernel == "linear" else scaled @ scaled.T, y, kernel)
        scaling = {"offset": offset, "scale": scale, "descriptor": origins.descriptor}
        return SvmModel(**vars(dual), vectors=scaled[support], **scaling, is_normalised=is_normalised)

    def solve_dual(self, data: np.ndarray, y: np.ndarray, kernel: str) -> tuple[OneVsOneModel, np.ndarray]:
        """Return the pairwise classifiers and their support vectors' row indices. `data` is as `SVC.fit` takes it."""
        if len(classes := np.unique(y)) == 1:
            return OneVsOneModel(classes, np.ones(1, int), np.zeros((0, 1)), np.zeros(0)), np.zeros(1, int)
        svc = SVC(C=self.C, kernel=kernel).fit(data, y)
        sign = -1 if len(classes) == 2 else 1  # scikit-learn flips libsvm's sign for two classes
        return OneVsOneModel(classes, svc.n_support_, sign * svc.dual_coef_, sign * svc.intercept_), svc.support_

    def get_validator_class(self, row_count: int, origins: FeatureOrigins) -> type[CrossValidator]:
        can_share_kernel = not self.scale and _should_precompute_kernel(row_count, origins.feature_count)
        return _SharedKernelValidator if can_share_kernel else CrossValidator


class _SharedKernelValidator(CrossValidator):
    """Computes one kernel matrix for all splits, which leaks nothing if scaling a row involves no other row."""

    @cached_property
    def kernel(self) -> Any:
        """The future of the kernel matrix."""
        return self.executor.submit(_compute_kernel, self.matrix, self.context.origins)

    def predict_splits(self, splits: Sequence[Split]) -> list[ScoredPredictions]:
        return self.map_splits(_predict_from_kernel, self.kernel, splits)


def _should_precompute_kernel(row_count: int, feature_count: int) -> bool:
    return row_count <= max(feature_count, SMALL_KERNEL_ROWS)


def _normalize_rows(x: np.ndarray, descriptor: np.ndarray) -> np.ndarray:
    """Return rows of length 1, to which each descriptor contributes equally."""
    normalised, boundaries = x.astype(np.float64), np.flatnonzero(np.diff(descriptor)) + 1
    for part in np.split(normalised, boundaries, axis=1):
        norms = np.sqrt(np.einsum("ij,ij->i", part, part) * (len(boundaries) + 1))
        part /= np.where(norms, norms, 1)[:, None]
    return normalised


def _compute_kernel(x: np.ndarray, origins: FeatureOrigins) -> np.ndarray:
    normalised = _normalize_rows(x, origins.descriptor)
    return normalised @ normalised.T


def _predict_from_kernel(context: FitContext, kernel: np.ndarray, split: Split) -> ScoredPredictions:
    train, test = split
    dual, support = context.estimator.solve_dual(kernel[np.ix_(train, train)], context.y[train], "precomputed")
    scores, _ = dual.count_votes(kernel[np.ix_(test, np.flatnonzero(train)[support])])
    return ScoredPredictions.from_scores(scores, 0.0, context.score_count)
