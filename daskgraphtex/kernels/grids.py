"""Smoothing, resampling and classifying grids of cells, which are float32 arrays of shape (channels, rows, columns).

Each value is computed in a fixed order, and never by BLAS, so it does not depend on where its grid starts or ends.
"""

import numpy as np

from .jit import fastmath_kernel, kernel
from .simd import LANE_COUNT, exp2, load, maximum, splat, store

VOTE_RADIUS = 2  # the number of cells on each side of a pixel's cell that vote for its class
NOISE_VARIANCE = 4.0  # added to each cell's variance, in the planes' units, so that no flat cell dominates a vote


@kernel
def blur_grid(grid: np.ndarray) -> np.ndarray:
    """Return `grid` filtered with (1, 2, 1) / 4 along both axes, with zero padding."""
    channel_count, height, width = grid.shape
    result, line, zeros = np.empty_like(grid), np.zeros(width + 2, np.float32), np.zeros(width, np.float32)
    for channel in range(channel_count):
        for row in range(height):
            above = grid[channel, row - 1] if row else zeros
            below = grid[channel, row + 1] if row + 1 < height else zeros
            middle, out = grid[channel, row], result[channel, row]
            for i in range(width):
                line[i + 1] = (above[i] + below[i]) + (middle[i] + middle[i])
            for i in range(width):
                out[i] = ((line[i] + line[i + 2]) + (line[i + 1] + line[i + 1])) * np.float32(1 / 16)
    return result


@kernel
def add_upsampled(coarse: np.ndarray, fine: np.ndarray) -> None:
    """Add `coarse` to `fine`, which has twice its sides, by bilinear interpolation between cell centres."""
    channel_count, height, width = coarse.shape
    line, near_weight, far_weight = np.empty(width + 2, np.float32), np.float32(0.75), np.float32(0.25)
    for channel in range(channel_count):
        for row in range(2 * height):
            near_row = coarse[channel, row // 2]
            far_row = coarse[channel, min(max(row // 2 + 2 * (row % 2) - 1, 0), height - 1)]
            for i in range(width):
                line[i + 1] = near_weight * near_row[i] + far_weight * far_row[i]
            line[0], line[-1] = line[1], line[-2]
            out = fine[channel, row]
            for i in range(width):
                out[2 * i] += near_weight * line[i + 1] + far_weight * line[i]
                out[2 * i + 1] += near_weight * line[i + 1] + far_weight * line[i + 2]


@kernel
def add_projection(weights: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    """Add weightsᵀ·x to `out`. Both `x` and `out` have shape (channels, cells), for a multiple of LANE_COUNT cells."""
    input_count, output_count = weights.shape
    block = np.empty((input_count, LANE_COUNT), np.float32)  # a contiguous copy avoids cache conflicts between rows
    for cell in range(0, x.shape[1], LANE_COUNT):
        for k in range(input_count):
            store(block, k, 0, load(x, k, cell))
        for even in range(0, output_count, 2):
            odd = min(even + 1, output_count - 1)
            even_sum, odd_sum = load(out, even, cell), load(out, odd, cell)
            for k in range(input_count):
                inputs = load(block, k, 0)
                even_sum = even_sum + splat(weights[k, even]) * inputs
                odd_sum = odd_sum + splat(weights[k, odd]) * inputs
            store(out, even, cell, even_sum)
            store(out, odd, cell, odd_sum)


@kernel
def apply_softmax(logits: np.ndarray) -> None:
    """Convert `logits` of shape (classes, cells) to probabilities in place, for a multiple of LANE_COUNT cells."""
    for cell in range(0, logits.shape[1], LANE_COUNT):
        max_logit, total = load(logits, 0, cell), splat(np.float32(0))
        for k in range(1, len(logits)):
            max_logit = maximum(load(logits, k, cell), max_logit)
        for k in range(len(logits)):
            odds = exp2((load(logits, k, cell) - max_logit) * splat(np.float32(np.log2(np.e))))
            store(logits, k, cell, odds)
            total = total + odds
        for k in range(len(logits)):
            store(logits, k, cell, load(logits, k, cell) / total)


@kernel
def gather_cells(grid: np.ndarray, cell_indices: np.ndarray, out: np.ndarray, first_column: int) -> None:
    """Copy `grid[:, cell_indices].T` into `out`, from `first_column` on. `grid` has shape (channels, cells)."""
    for start in range(0, len(cell_indices), 64):
        for channel in range(len(grid)):
            for i in range(start, min(start + 64, len(cell_indices))):
                out[i, first_column + channel] = grid[channel, cell_indices[i]]


@fastmath_kernel
def apply_adam_step(
    parameters: np.ndarray, gradient: np.ndarray, moments: np.ndarray, learning_rate: float, weight_decay: float
) -> None:
    """Update `parameters` by one step of AdamW. `moments` holds the running means of the gradient and of its square."""
    step, retention, means, squares = np.float32(learning_rate), np.float32(1 - weight_decay), moments[0], moments[1]
    for i in range(len(parameters)):
        slope = gradient[i] + np.float32(1e-12)  # a dead unit's moments would decay to denormals, which are slow
        means[i] += np.float32(0.1) * (slope - means[i])
        squares[i] += np.float32(0.01) * (slope * slope - squares[i])
        parameters[i] = retention * parameters[i] - step * means[i] / (np.sqrt(squares[i]) + np.float32(1e-8))


@kernel
def _compute_cell_moments(planes: np.ndarray, cell_side: int, row: int, column: int, out: np.ndarray) -> None:
    """Write a cell's mean in each plane to `out[:-1]` and its total variance to `out[-1]`, or NaN if it is masked."""
    out[-1] = NOISE_VARIANCE
    for plane in range(len(planes)):
        count = total = square_total = 0.0
        for y in range(row * cell_side, (row + 1) * cell_side):
            for x in range(column * cell_side, (column + 1) * cell_side):
                value = np.float64(planes[plane, y, x])
                if value == value:
                    count, total, square_total = count + 1, total + value, square_total + value * value
        out[plane] = total / count
        out[-1] += square_total / count - (total / count) ** 2


@kernel
def upsample_classes(
    probabilities: np.ndarray,
    cell_classes: np.ndarray,
    planes: np.ndarray,
    cell_side: int,
    classes: np.ndarray,
    confidence: np.ndarray,
) -> None:
    """Write each pixel's 1-based class to `classes` and its probability in percent to `confidence`; 0 if it is masked.

    `probabilities` has shape (classes, rows, columns), and `cell_classes` is its argmax. Where all cells within
    VOTE_RADIUS agree, a pixel takes their class. Elsewhere they vote with their probabilities, weighted by their
    distance and by the pixel's likelihood under their mean and variance (joint bilateral upsampling), so that class
    boundaries follow the edges in `planes`.
    """
    class_count, row_count, column_count = probabilities.shape
    span, area = 2 * VOTE_RADIUS + 1, cell_side * cell_side
    offsets = (np.arange(cell_side).reshape(-1, 1) + 0.5) / cell_side - 0.5 - (np.arange(span) - VOTE_RADIUS)
    gaussian = np.exp(-0.5 * (offsets / 0.8) ** 2).astype(np.float32)
    # A ring buffer of `span` rows of cell moments, and the row that each entry holds.
    moments = np.empty((span, column_count, len(planes) + 1), np.float32)
    cached_rows = np.full((span, column_count), -1)
    is_candidate, votes = np.zeros(class_count, np.bool_), np.empty((class_count, area), np.float32)
    pixels, spatial_weights = np.empty((len(planes), area), np.float32), np.empty((span * span, area), np.float32)
    weights, total = np.empty(area, np.float32), np.empty(area, np.float32)
    for k in range(span * span):
        spatial_weights[k] = np.outer(gaussian[:, k // span].copy(), gaussian[:, k % span].copy()).ravel()
    for row in range(row_count):
        top, bottom = max(row - VOTE_RADIUS, 0), min(row + VOTE_RADIUS + 1, row_count)
        for column in range(column_count):
            left, right = max(column - VOTE_RADIUS, 0), min(column + VOTE_RADIUS + 1, column_count)
            cell_class, is_unanimous = cell_classes[row, column], True
            for i in range(top, bottom):
                for j in range(left, right):
                    is_unanimous &= cell_classes[i, j] == cell_class
            if is_unanimous:
                percent = np.uint8(100 * probabilities[cell_class, row, column] + 0.5)
                for y in range(row * cell_side, (row + 1) * cell_side):
                    for x in range(column * cell_side, (column + 1) * cell_side):
                        is_valid = planes[0, y, x] == planes[0, y, x]
                        classes[y, x], confidence[y, x] = (cell_class + 1) * is_valid, percent * is_valid
                continue
            is_candidate[:], votes[:], total[:] = False, 0, 0
            for i in range(top, bottom):
                for j in range(left, right):
                    is_candidate[cell_classes[i, j]] = True
            for plane in range(len(planes)):
                for pixel in range(area):
                    y, x = row * cell_side + pixel // cell_side, column * cell_side + pixel % cell_side
                    pixels[plane, pixel] = planes[plane, y, x]
            for i in range(top, bottom):
                for j in range(left, right):
                    if cached_rows[i % span, j] != i:
                        _compute_cell_moments(planes, cell_side, i, j, moments[i % span, j])
                        cached_rows[i % span, j] = i
                    variance = moments[i % span, j, -1]
                    if variance != variance:
                        continue
                    weights[:] = 0
                    for plane in range(len(planes)):
                        for pixel in range(area):
                            weights[pixel] += (pixels[plane, pixel] - moments[i % span, j, plane]) ** 2
                    neighbour = (i - row + VOTE_RADIUS) * span + j - column + VOTE_RADIUS
                    inverse_std = 1 / np.sqrt(variance)
                    for pixel in range(area):  # the density of Student's t with three degrees of freedom
                        ratio = variance / (variance + weights[pixel] * np.float32(1 / 3))
                        weights[pixel] = spatial_weights[neighbour, pixel] * inverse_std * ratio * ratio
                        total[pixel] += weights[pixel]
                    for k in range(class_count):
                        for pixel in range(area if is_candidate[k] else 0):
                            votes[k, pixel] += weights[pixel] * probabilities[k, i, j]
            for pixel in range(area):
                y, x = row * cell_side + pixel // cell_side, column * cell_side + pixel % cell_side
                winner = int(cell_class)
                for k in range(class_count):
                    winner = k if votes[k, pixel] > votes[winner, pixel] else winner
                if total[pixel] > 0:
                    classes[y, x], confidence[y, x] = winner + 1, 100 * votes[winner, pixel] / total[pixel] + 0.5
                else:
                    classes[y, x], confidence[y, x] = 0, 0


@kernel
def interpolate_cells(grid: np.ndarray, cell_side: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return (channels, pixels): `grid` at the pixels (`rows`, `columns`), bilinear between cell centres."""
    channel_count, height, width = grid.shape
    result = np.empty((channel_count, len(rows)), np.float32)
    # For each pixel: the cells above left and below right of it, and the weights of the second row and column.
    corners, weights = np.empty((4, len(rows)), np.uint32), np.empty((2, len(rows)), np.float32)
    for i in range(len(rows)):
        y, x = (rows[i] + 0.5) / cell_side - 0.5, (columns[i] + 0.5) / cell_side - 0.5
        top, left = np.floor(y), np.floor(x)
        corners[0, i], corners[1, i] = max(top, 0), max(left, 0)
        corners[2, i], corners[3, i] = min(top + 1, height - 1), min(left + 1, width - 1)
        weights[0, i], weights[1, i] = y - top, x - left
    for channel in range(channel_count):
        cells = grid[channel]
        for i in range(len(rows)):
            above, before, below, after = corners[0, i], corners[1, i], corners[2, i], corners[3, i]
            upper = cells[above, before] + weights[1, i] * (cells[above, after] - cells[above, before])
            lower = cells[below, before] + weights[1, i] * (cells[below, after] - cells[below, before])
            result[channel, i] = upper + weights[0, i] * (lower - upper)
    return result


@kernel
def compute_derivatives(plane: np.ndarray, step: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return (3, pixels): the Laplacian, the gradient's norm and the Hessian's anisotropy at (`rows`, `columns`).

    They are differences in a 3×3 window of `plane` whose samples are `step` pixels apart. A sample that is NaN or
    outside `plane` takes the centre's value.
    """
    (height, width), half = plane.shape, np.float32(0.5)
    result, window = np.empty((3, len(rows)), np.float32), np.empty(9, np.float32)
    for i in range(len(rows)):
        centre = plane[rows[i], columns[i]]
        for k in range(9):
            y, x = rows[i] + (k // 3 - 1) * step, columns[i] + (k % 3 - 1) * step
            value = plane[np.uintp(y), np.uintp(x)] if 0 <= y < height and 0 <= x < width else centre
            window[k] = value - centre if value == value else 0
        a, top, b, left, right, c, bottom, d = (
            window[0], window[1], window[2], window[3], window[5], window[6], window[7], window[8]
        )  # fmt: skip
        dx, dy = right - left + half * ((b - a) + (d - c)), bottom - top + half * ((c - a) + (d - b))
        axial, diagonal = (left + right) - (top + bottom), half * ((a + d) - (b + c))
        result[0, i] = (left + right) + (top + bottom) + half * ((a + d) + (b + c))
        result[1, i], result[2, i] = np.sqrt(dx * dx + dy * dy), np.sqrt(axial * axial + diagonal * diagonal)
    return result
