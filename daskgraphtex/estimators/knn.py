"""k nearest neighbours."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from ..config.settings import PositiveInt
from ..features.origins import FeatureOrigins
from ..io.stored_fields import Array, require
from . import base
from .base import SMOOTHING, Estimator, FittedModel, Units

MAX_VALUES = 100_000_000


@dataclass
class KnnModel(FittedModel):
    """The standardised training rows, of which the `k` nearest vote with inverse-distance weights."""

    mean: Annotated[np.ndarray, Array("centre", "f", ("feature",))]
    std: Annotated[np.ndarray, Array("spread", "f", ("feature",), is_positive=True, infinity=np.inf)]
    points: Annotated[np.ndarray, Array("points", "f", ("point", "feature"))]
    y: Annotated[np.ndarray, Array("y", "if", ("point",), index_of="class")]
    k: Annotated[int, Array("k", "i", is_positive=True)]

    def compute_scores(self, x: np.ndarray) -> np.ndarray:
        neighbours, weights = self._find_neighbours(x)
        if not (class_count := base.count_classes(self.y)):
            return (self.y[neighbours] * weights).sum(axis=1)
        votes = np.zeros((len(x), class_count))
        np.add.at(votes, (np.arange(len(x))[:, None], self.y[neighbours]), weights)
        return np.log(votes + SMOOTHING)

    def compute_mean_scores(self) -> np.ndarray:
        return np.log(np.bincount(self.y) / len(self.y) + SMOOTHING)

    def validate(self, class_count: int) -> None:
        require(base.count_classes(self.y) == class_count, f'array "rule.y" does not hold {class_count} classes')

    def _find_neighbours(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return rows × k of indices into `points`, and their weights, which sum to 1 in each row."""
        k, squared_norms = min(self.k, len(self.y)), np.einsum("ij,ij->i", self.points, self.points)
        neighbours, weights = np.empty((len(x), k), np.intp), np.empty((len(x), k))
        for rows in base.iter_row_batches(len(x), len(self.y) // 16 + 1):
            scaled = (x[rows] - self.mean) / self.std
            squares = (scaled**2).sum(axis=1)[:, None] - 2 * scaled @ self.points.T + squared_norms
            neighbours[rows] = np.argpartition(squares, k - 1, axis=1)[:, :k]
            weights[rows] = np.take_along_axis(squares, neighbours[rows], 1).clip(1e-12) ** -0.5
        return neighbours, weights / weights.sum(axis=1, keepdims=True)


class KNN(Estimator):
    """The weighted vote or mean of the `k` nearest training rows, on standardised features."""

    kind = "knn"
    supports_regression = True

    k: PositiveInt = 5

    def check_size(self, row_count: int, feature_count: int, class_count: int) -> None:
        base.check_limit(self.kind, row_count * feature_count, MAX_VALUES, "values (rows × features)")

    def fit_model(self, x: np.ndarray, y: np.ndarray, origins: FeatureOrigins, units: Units = None) -> FittedModel:
        mean, std = base.compute_standardization(x)
        return KnnModel(mean, std, (x - mean) / std, y, self.k)
