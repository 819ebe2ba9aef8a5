"""Pooling, smoothing and interpolating float32 grids of (channel, row, column) cells, some of which are masked.

A cell's `weights` entry is its unmasked fraction. No function here reorders a sum, so a cell's values are bit-identical
wherever its image is split into chunks.
"""

import numpy as np

from ...kernels.cpu import downsample_planes
from ...kernels.grids import add_upsampled, blur_grid
from ..features import FeatureGrid, project_features

EPSILON = np.float32(1e-12)


def pool_weights(weights: np.ndarray, level_count: int) -> np.ndarray:
    """Return the mean of `weights` in cells that are `level_count` levels higher. Each level doubles a cell's side."""
    for _ in range(level_count):
        weights = downsample_planes(weights)
    return weights


def pool_cells(grid: np.ndarray, weights: np.ndarray, level_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted mean of `grid`, and the mean of `weights`, `level_count` levels higher."""
    sums, weights = pool_weights(grid * weights, level_count), pool_weights(weights, level_count)
    return sums / (weights + EPSILON), weights


def blur_cells(grid: np.ndarray, pass_count: int) -> np.ndarray:
    """Return `grid` after `pass_count` binomial blurs, with zeros beyond its edges."""
    for _ in range(pass_count):
        grid = blur_grid(grid)
    return grid


def smooth_cells(grid: np.ndarray, weights: np.ndarray, pass_count: int) -> np.ndarray:
    """Return the weighted mean of `grid` around each cell, under `pass_count` binomial blurs."""
    return blur_cells(grid * weights, pass_count) / (blur_cells(weights, pass_count) + EPSILON)


def upsample_cells(grid: np.ndarray, level: int) -> np.ndarray:
    """Return `grid`, which is at `level`, interpolated to level 0."""
    for _ in range(level):
        coarse, grid = grid, np.zeros(np.multiply(grid.shape, (1, 2, 2)), np.float32)
        add_upsampled(coarse, grid)
    return grid


def interpolate_pixels(cells: np.ndarray, cell_size: int) -> np.ndarray:
    """Return (y, x) from (row, column) `cells` of `cell_size` pixels, interpolated linearly between their centres."""
    fractions = ((np.arange(cell_size, dtype=np.float32) + 0.5) / cell_size)[:, None]

    def interpolate_rows(values: np.ndarray) -> np.ndarray:
        padded = np.concatenate([values[:1], values, values[-1:]])[:, None]
        rows = np.diff(padded, axis=0) * fractions
        rows += padded[:-1]
        return rows.reshape(-1, values.shape[1])[cell_size // 2 : -cell_size // 2]

    return interpolate_rows(np.ascontiguousarray(interpolate_rows(cells.T).T))


def project_cells(grid: np.ndarray, matrix: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Return `matrix.T @ cell + bias` for each cell of `grid`."""
    return project_features([FeatureGrid(0, grid)], matrix, bias)


def sum_squares(grid: np.ndarray) -> np.ndarray:
    """Return the squared norm of each cell, as one channel. `np.sum` would choose its order by the grid's shape."""
    total = np.zeros((1, *grid.shape[1:]), np.float32)
    for channel in grid:
        total += channel * channel
    return total


def gather_cells(grid: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return float32 (cell, channel) for the row-major `indices` of `grid`."""
    return grid.reshape(len(grid), -1).take(indices, axis=1).T.astype(np.float32)


def convert_to_grid(rows: np.ndarray) -> np.ndarray:
    """Return (cell, channel) `rows` as a grid of one row."""
    return np.ascontiguousarray(rows.T[:, None])
