"""Novelty: the Mahalanobis distance from a row to the nearest class."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from ..io.stored_fields import Array
from .base import FittedModel, Predictions, iter_row_batches
from .gaussian import GaussianModel
from .lda import LDA

MAX_AXES = 512  # the principal axes that are kept; all others get the variance of the next one


@dataclass
class WhitenedModel(FittedModel):
    """The base of models that whiten rows, by scaling each feature and damping the principal axes."""

    centre: Annotated[np.ndarray, Array("centre", "f", ("feature",))]
    scale: Annotated[np.ndarray, Array("scale", "f", ("feature",), is_positive=True)]
    axes: Annotated[np.ndarray, Array("axes", "f", ("feature", "axis"), can_be_empty=True)]
    damping: Annotated[np.ndarray, Array("damping", "f", ("axis",))]

    def whiten(self, x: np.ndarray) -> np.ndarray:
        scaled = (x - self.centre) / self.scale
        return scaled - (scaled @ self.axes * self.damping) @ self.axes.T


@dataclass
class MahalanobisModel(WhitenedModel):
    """The whitened mean of each class that has rows, and the indices of those classes."""

    means: Annotated[np.ndarray, Array("means", "f", ("mean", "feature"))]
    class_indices: Annotated[np.ndarray, Array("classes", "i", ("mean",))]

    def predict(self, x: np.ndarray) -> Predictions:
        """Return the nearest class, and the squared Mahalanobis distance to it."""
        nearest, distance = np.empty(len(x), np.int32), np.empty(len(x))
        for rows in iter_row_batches(len(x), max(self.means.shape)):
            whitened = self.whiten(x[rows])
            squares = (whitened**2).sum(axis=1)[:, None] - 2 * whitened @ self.means.T + (self.means**2).sum(axis=1)
            nearest[rows], distance[rows] = self.class_indices[squares.argmin(axis=1)], squares.min(axis=1)
        return nearest, distance


class MahalanobisNovelty(LDA):
    """Fits a `MahalanobisModel`.

    The shrinkage is fixed. One that depended on the row count would change the unit of distance between the folds,
    which give the threshold, and the final fit.
    """

    axis_count = MAX_AXES

    shrinkage: float | None = 1.0

    def count_scores(self, y: np.ndarray) -> int:
        return 0

    def build_model(self, gaussian: GaussianModel) -> MahalanobisModel:
        eigenvalues, rank = gaussian.eigenvalues, len(gaussian.eigenvalues)
        kept_axes = np.arange(max(rank - MAX_AXES, 0), rank)
        min_variance = gaussian.shrinkage + (eigenvalues[kept_axes[0] - 1] if rank > MAX_AXES else 0)
        axes = gaussian.expand((kept_axes[:, None] == np.arange(rank)).astype(np.float64)).T
        damping = 1 - np.sqrt(min_variance / (eigenvalues[kept_axes] + gaussian.shrinkage))
        whitening = WhitenedModel(gaussian.centre, gaussian.scale * np.sqrt(min_variance), axes, damping)
        class_indices = np.flatnonzero(gaussian.counts)
        means = whitening.whiten(gaussian.means[class_indices])
        return MahalanobisModel(**vars(whitening), means=means, class_indices=class_indices)
