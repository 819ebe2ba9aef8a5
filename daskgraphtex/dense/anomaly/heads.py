"""The models that score a cell: its distance from good cells, a classifier's logit, and its distance from templates.

Each is fitted with BLAS, and predicts with kernels that keep a fixed order of summation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import numpy as np
lazy from scipy import sparse

from ...io.stored_fields import Array
from ..features import FeatureGrid, project_features
from ..segmenter import Perceptron
from .cells import BORDER_FEATURE_COUNT, CellFeatures
from .grids import pool_cells, project_cells, smooth_cells, sum_squares, upsample_cells

COMPONENT_COUNT, SHRINKAGE = 48, 0.3
KMEANS_ITERATION_COUNT, MIN_ROWS_PER_PROTOTYPE = 3, 8
PROTOTYPE_BATCH_SIZE = 64  # bounds the memory of the distances
MAX_WHITENING_ROW_COUNT = 16_000
MIN_STD = 0.02  # of a feature; a surface that was constant in training may vary slightly later
UNIT_COUNT, MAX_STEP_COUNT, ROWS_PER_STEP, CONTEXT_COMPONENT_COUNT = 32, 2000, 20, 6
MAX_TEMPLATE_COUNT, TEMPLATE_COMPONENT_COUNT = 24, 12
MAX_ALIGNED_DISTANCE_RATIO = 0.6  # between the distances to templates in place and to shifted ones


class CellRows(NamedTuple):
    """Cells as float32 rows of (cell, feature)."""

    residual: np.ndarray
    context: np.ndarray
    border: np.ndarray  # see `compute_border_features`

    def select(self, indices: np.ndarray | slice) -> CellRows:
        return CellRows(*(values[indices] for values in self))

    @classmethod
    def concatenate(cls, parts: Sequence[CellRows]) -> CellRows:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def fit_whitening(rows: np.ndarray, shrinkage: float, component_count: int | None = None) -> tuple[np.ndarray, ...]:
    """Return the matrix and the bias that whiten the leading principal components of standardized `rows`.

    `shrinkage` is added to each component's variance, so that directions of mere noise are not amplified.
    """
    rows = rows[:: len(rows) // MAX_WHITENING_ROW_COUNT + 1]
    mean, std = rows.mean(axis=0), np.maximum(rows.std(axis=0), MIN_STD)
    scaled = (rows - mean) / std
    variances, axes = np.linalg.eigh((scaled.T @ scaled).astype(float) / len(rows))
    matrix = (axes / np.sqrt(variances + shrinkage) / std[:, None])[:, ::-1][:, :component_count]
    return np.ascontiguousarray(matrix, np.float32), (-mean @ matrix).astype(np.float32)


def _declare_array(name: str, *shape: str | int, is_positive: bool = False) -> Array:
    return Array(name, "f", shape, is_positive=is_positive, cast_to=np.float32)


@dataclass(frozen=True)
class Prototypes:
    """The k-means centres of whitened good cells. Being means, they do not memorize a defect among those cells."""

    matrix: Annotated[np.ndarray, _declare_array("matrix", "feature", "component")]
    bias: Annotated[np.ndarray, _declare_array("bias", "component")]
    centres: Annotated[np.ndarray, _declare_array("centres", "centre", "component")]

    @classmethod
    def fit(cls, rows: np.ndarray, max_count: int, whitening: tuple[np.ndarray, ...] = ()) -> Self:
        """Fit at most `max_count` centres to `rows`, under the matrix and bias in `whitening`, or else their own."""
        matrix, bias = whitening or fit_whitening(rows, SHRINKAGE, COMPONENT_COUNT)
        points, count = rows @ matrix + bias, min(max_count, len(rows) // MIN_ROWS_PER_PROTOTYPE + 1)
        centres = points[np.random.default_rng(0).choice(len(points), count, replace=False)]
        for _ in range(KMEANS_ITERATION_COUNT):
            closeness = points @ centres.T
            closeness -= (centres**2).sum(axis=1) / 2
            _, labels, sizes = np.unique(closeness.argmax(axis=1), return_inverse=True, return_counts=True)
            members = sparse.csr_array((1 / sizes[labels], (labels, np.arange(len(points)))), dtype=np.float32)
            centres = members @ points
        return cls(matrix, bias, centres)

    def compute_distances(self, grid: np.ndarray) -> np.ndarray:
        """Return the distance from each cell of `grid` to the nearest centre, as one channel."""
        points = project_cells(grid, self.matrix, self.bias)
        nearest = np.full(points.shape[1:], np.inf, np.float32)
        for start in range(0, len(self.centres), PROTOTYPE_BATCH_SIZE):
            centres = self.centres[start : start + PROTOTYPE_BATCH_SIZE]
            squares = project_cells(points, np.ascontiguousarray(-2 * centres.T), (centres**2).sum(axis=1))
            np.minimum(nearest, squares.min(axis=0), out=nearest)
        return np.sqrt(np.maximum(nearest + sum_squares(points), 0))


@dataclass(frozen=True)
class DefectClassifier:
    """A perceptron that tells synthetic defects from good cells, given the residual, the border and the context."""

    context_matrix: Annotated[np.ndarray, _declare_array("context_matrix", "feature", "context_component")]
    context_bias: Annotated[np.ndarray, _declare_array("context_bias", "context_component")]
    residual_weights: Annotated[np.ndarray, _declare_array("residual_weights", "feature", "unit")]
    border_weights: Annotated[np.ndarray, _declare_array("border_weights", BORDER_FEATURE_COUNT, "unit")]
    context_weights: Annotated[np.ndarray, _declare_array("context_weights", "context_component", "unit")]
    hidden_bias: Annotated[np.ndarray, _declare_array("hidden_bias", "unit")]
    output_weights: Annotated[np.ndarray, _declare_array("output_weights", "unit", 1)]

    @classmethod
    def fit(cls, typical: CellRows, rare: CellRows, defective: CellRows) -> Self:
        """Fit to `typical` and `rare` good cells, and synthetic `defective` ones. The last two count twice.

        Another cell's residual is added to each context as noise. The context then still tells the kind of surface,
        but a slight drift in it moves no logit.
        """
        matrix, bias = fit_whitening(typical.residual, SHRINKAGE)
        rows = CellRows.concatenate([typical, rare, rare, defective, defective])
        contexts = rows.context + np.random.default_rng(0).choice(typical.residual, len(rows.context))
        context_matrix, context_bias = fit_whitening(contexts[: len(typical.context)], 1, CONTEXT_COMPONENT_COUNT)
        inputs = np.hstack([rows.residual @ matrix + bias, rows.border, contexts @ context_matrix + context_bias])
        is_defective = np.arange(len(inputs)) >= len(inputs) - 2 * len(defective.residual)
        targets = np.column_stack([~is_defective, is_defective]).astype(np.float32)
        step_count = min(MAX_STEP_COUNT, 100 + len(inputs) // ROWS_PER_STEP)
        network = Perceptron.fit(inputs, targets, UNIT_COUNT, step_count, 0)
        ends = len(bias), len(bias) + BORDER_FEATURE_COUNT
        whitened_weights, border_weights, context_weights = np.split(network.hidden_weights, ends)
        hidden_weights = matrix @ whitened_weights, border_weights, context_weights
        hidden_bias, output_weights = network.hidden_bias + bias @ whitened_weights, np.diff(network.output_weights)
        return cls(context_matrix, context_bias, *hidden_weights, hidden_bias, output_weights)

    def compute_logits(self, residual: np.ndarray, border: np.ndarray, context: FeatureGrid) -> np.ndarray:
        """Return the logit of a defect in each cell of these grids, up to a constant, as one channel."""
        components = upsample_cells(
            project_cells(context.values, self.context_matrix, self.context_bias), context.level
        )
        weights = np.concatenate([self.residual_weights, self.border_weights, self.context_weights])
        hidden = project_features(
            [FeatureGrid(0, grid) for grid in (residual, border, components)], weights, self.hidden_bias
        )
        return project_cells(np.maximum(hidden, 0, out=hidden), self.output_weights, np.zeros(1, np.float32))


@dataclass(frozen=True)
class Templates:
    """The whitened residuals of some good images of an aligned part, in cells of `level`.

    `spread` is the usual distance to the nearest template at each position. It is large at edges that move.
    """

    matrix: Annotated[np.ndarray, _declare_array("matrix", "feature", "component")]
    bias: Annotated[np.ndarray, _declare_array("bias", "component")]
    grids: Annotated[np.ndarray, _declare_array("grids", "template", "component", "row", "column")]
    spread: Annotated[np.ndarray, _declare_array("spread", 1, "row", "column", is_positive=True)]
    level: Annotated[int, Array("level", "i", index_of="level")]

    @classmethod
    def fit(cls, images: Sequence[CellFeatures], rows: CellRows, level: int) -> Self:
        """Fit to `images` of nearly one size, whose cells `rows` are a sample of."""
        matrix, bias = fit_whitening(rows.residual, 3, TEMPLATE_COMPONENT_COUNT)
        grids = [_pool_projection(image, matrix, bias, level)[0] for image in images]
        shape = np.max([grid.shape[1:] for grid in grids], axis=0).tolist()
        stack = np.stack([_select_window(grid, (0, 0), shape) for grid in grids])
        spread = np.ones((1, *shape), np.float32)
        if len(stack) > 1:
            spread = _compute_leave_one_out_distances(stack, stack).mean(axis=0)
            spread = smooth_cells(spread, np.ones_like(spread), 1) + max(np.median(spread), MIN_STD)
        return cls(matrix, bias, stack, spread, level)

    @property
    def is_aligned(self) -> bool:
        """Whether a position says much about a cell: the templates agree far better in place than when shifted.

        Identical templates are copies of one image, and show nothing.
        """
        shift = [side // 3 for side in self.grids.shape[2:]]
        in_place = _compute_leave_one_out_distances(self.grids, self.grids)
        shifted = _compute_leave_one_out_distances(np.roll(self.grids, shift, (2, 3)), self.grids)
        return bool(0 < (in_place**2).mean() < MAX_ALIGNED_DISTANCE_RATIO * (shifted**2).mean())

    def compute_distances(self, features: CellFeatures, origin: tuple[int, int]) -> np.ndarray:
        """Return each cell's distance to the nearest template, over `spread`. `origin` is in cells of level 0."""
        points, weights = _pool_projection(features, self.matrix, self.bias, self.level)
        start = origin[0] >> self.level, origin[1] >> self.level
        grids, spread = (_select_window(grid, start, points.shape[1:]) for grid in (self.grids, self.spread))
        distances = _compute_nearest_distances(points, grids) / spread
        return upsample_cells(smooth_cells(distances, weights, 1), self.level)


def _pool_projection(
    features: CellFeatures, matrix: np.ndarray, bias: np.ndarray, level: int
) -> tuple[np.ndarray, ...]:
    return pool_cells(project_cells(features.residual, matrix, bias), features.weights, level)


def _select_window(grid: np.ndarray, origin: tuple[int, int], shape: Sequence[int]) -> np.ndarray:
    """Return `shape` cells of `grid` from `origin` on. Its last row and column repeat beyond its end."""
    rows, columns = (np.arange(start, start + size) for start, size in zip(origin, shape, strict=True))
    return grid.take(rows, axis=-2, mode="clip").take(columns, axis=-1, mode="clip")


def _compute_nearest_distances(points: np.ndarray, templates: np.ndarray) -> np.ndarray:
    return np.sqrt(sum_squares((templates - points).swapaxes(0, 1)).min(axis=1))


def _compute_leave_one_out_distances(grids: np.ndarray, templates: np.ndarray) -> np.ndarray:
    """Return the distances from each of `grids` to the nearest of the `templates` that have another index."""
    return np.stack([_compute_nearest_distances(grid, np.delete(templates, i, axis=0)) for i, grid in enumerate(grids)])
