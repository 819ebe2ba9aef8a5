"""Dense features: sums over the 3×3 windows in each cell of an image, and the features derived from them.

A plane is float32, with NaN in masked pixels, and its sides are multiples of `cell_side`. Windows with a masked centre
are excluded, and a masked neighbour takes the centre's value. No sum is reordered, so a cell's values are bit-identical
wherever the image is split into chunks.
"""

import numpy as np

from .jit import Y_ROWS, inner_kernel, kernel
from .micrograph_tiles import (
    ROW_STRIDE,
    TILE_WIDTH,
    VALID,
    X_ROWS,
    allocate_aligned,
    compute_hidden_layer,
    rank_and_standardize,
)
from .simd import LANE_COUNT, exp2, load, load_pair_sums, log2, maximum, splat, store

CONTRAST_SUM_COUNT = 19  # see `_add_contrasts`


@kernel
def downsample_masked(plane: np.ndarray) -> np.ndarray:
    """Return the mean of the unmasked pixels in each 2×2 block, or NaN if it has none."""
    means = np.empty((plane.shape[0] // 2, plane.shape[1] // 2), np.float32)
    for row in range(len(means)):
        upper, lower, out = plane[2 * row], plane[2 * row + 1], means[row]
        for i in range(len(out)):
            total = count = np.float32(0)
            for value in (upper[2 * i], upper[2 * i + 1], lower[2 * i], lower[2 * i + 1]):
                total += value if value == value else np.float32(0)
                count += np.float32(value == value)
            out[i] = total / count
    return means


@inner_kernel
def _gather_row_windows(plane: np.ndarray, row: int, left: int, count: int, x: np.ndarray) -> None:
    """Fill `x[:9]` and `x[VALID]` with `count` windows from `plane[row, left]` on. Invalid windows are zeros."""
    height, width = plane.shape
    centres = plane[row, left : left + count]
    for k in range(9):
        source_row, shift, target = row + k // 3 - 1, k % 3 - 1, x[k]
        start, stop = max(-left - shift, 0), min(count, width - left - shift)
        if not 0 <= source_row < height:
            source_row, shift, start, stop = row, 0, 0, count
        source, source_centres, out = plane[source_row, left + shift + start :], centres[start:], target[start:]
        for i in range(stop - start):
            value, centre = source[i], source_centres[i]
            value = value if value == value else centre
            out[i] = value if centre == centre else np.float32(0)
        for i in (0, count - 1):
            if not start <= i < stop:
                target[i] = centres[i] if centres[i] == centres[i] else np.float32(0)
    valid = x[VALID]
    for i in range(count):
        valid[i] = centres[i] == centres[i]


@inner_kernel
def _reduce_columns(column_sums: np.ndarray, count: int, cell_side: int, sums: np.ndarray, row: int, left: int) -> None:
    """Write the sum of every `cell_side` columns, a power of two, to its cell of `sums`. Reset `column_sums` to 0."""
    for k in range(len(sums)):
        length = count
        while length > count // cell_side:
            length //= 2
            for i in range(0, length, LANE_COUNT):
                store(column_sums, k, i, load_pair_sums(column_sums, k, 2 * i))
        for i in range(length):
            sums[k, row, np.uintp(left // cell_side + i)] = column_sums[k, i]
        for i in range(0, count, LANE_COUNT):
            store(column_sums, k, i, splat(np.float32(0)))


@inner_kernel
def _accumulate(sums: np.ndarray, row: int, column: int, vector: np.ndarray) -> None:
    store(sums, row, column, load(sums, row, column) + vector)


@inner_kernel
def _add_contrasts(x: np.ndarray, count: int, sums: np.ndarray) -> None:
    """Add the contrast measures of `count` windows to the same columns of `sums`.

    Rows 0 to 2 receive 1, the intensity and its square; rows 3 to 10 the absolute first and second differences in four
    directions; rows 11 and 12 the Laplacian's negative and positive parts; rows 13 to 18 the structure tensors of the
    gradient and of the curvature.
    """
    zero, half = splat(np.float32(0)), splat(np.float32(0.5))
    for i in range(0, count, LANE_COUNT):
        centre, laplacian = load(x, 4, i), zero
        _accumulate(sums, 0, i, load(x, VALID, i))
        _accumulate(sums, 1, i, centre)
        _accumulate(sums, 2, i, centre * centre)
        for k in range(4):
            backward, forward = load(x, k, i) - centre, load(x, 8 - k, i) - centre
            _accumulate(sums, 3 + k, i, half * (maximum(backward, zero - backward) + maximum(forward, zero - forward)))
            curvature = backward + forward
            _accumulate(sums, 7 + k, i, maximum(curvature, zero - curvature))
            laplacian = laplacian + curvature
        _accumulate(sums, 11, i, maximum(zero - laplacian, zero))
        _accumulate(sums, 12, i, maximum(laplacian, zero))
        a, b, c, d = load(x, 0, i), load(x, 2, i), load(x, 6, i), load(x, 8, i)  # the corners
        top, left, right, bottom = load(x, 1, i), load(x, 3, i), load(x, 5, i), load(x, 7, i)
        dx, dy = right - left + half * ((b - a) + (d - c)), bottom - top + half * ((c - a) + (d - b))
        _accumulate(sums, 13, i, dx * dx + dy * dy)
        _accumulate(sums, 14, i, dx * dx - dy * dy)
        _accumulate(sums, 15, i, (dx + dx) * dy)
        axial, diagonal = (left + right) - (top + bottom), half * ((a + d) - (b + c))
        _accumulate(sums, 16, i, axial * axial + diagonal * diagonal)
        _accumulate(sums, 17, i, axial * axial - diagonal * diagonal)
        _accumulate(sums, 18, i, (axial + axial) * diagonal)


@kernel
def compute_contrast_sums(plane: np.ndarray, cell_side: int) -> np.ndarray:
    """Return the sums of `_add_contrasts` over each cell, with shape (CONTRAST_SUM_COUNT, rows, columns)."""
    height, width = plane.shape
    sums = np.empty((CONTRAST_SUM_COUNT, height // cell_side, width // cell_side), np.float32)
    x = allocate_aligned(X_ROWS, ROW_STRIDE, plane)
    column_sums = allocate_aligned(CONTRAST_SUM_COUNT, ROW_STRIDE, plane)
    for row in range(height // cell_side):
        for left in range(0, width, TILE_WIDTH):
            count = min(TILE_WIDTH, width - left)
            for y in range(row * cell_side, (row + 1) * cell_side):
                _gather_row_windows(plane, y, left, count, x)
                _add_contrasts(x, count, column_sums)
            _reduce_columns(column_sums, count, cell_side, sums, row, left)
    return sums


@kernel
def compute_contrast_features(sums: np.ndarray, is_detailed: bool) -> np.ndarray:
    """Return (features, cells) from contrast `sums` of shape (sums, cells), for a multiple of LANE_COUNT cells.

    The features are the mean, and the logarithms of the variance and of the first and second differences. If
    `is_detailed`, each direction is a separate feature, followed by the Laplacian's parts, each tensor's log trace and
    coherence, and the gradient's orientation.
    """
    features = np.empty((18 if is_detailed else 4, sums.shape[1]), np.float32)
    zero, one, log_offset = splat(np.float32(0)), splat(np.float32(1)), splat(np.float32(0.25))
    for i in range(0, sums.shape[1], LANE_COUNT):
        scale = one / (load(sums, 0, i) + splat(np.float32(1e-12)))
        mean = load(sums, 1, i) * scale
        store(features, 0, i, mean)
        store(features, 1, i, log2(maximum(load(sums, 2, i) * scale - mean * mean, zero) + log_offset))
        if not is_detailed:
            for feature, k in ((2, 3), (3, 7)):
                total = (load(sums, k, i) + load(sums, k + 1, i)) + (load(sums, k + 2, i) + load(sums, k + 3, i))
                store(features, feature, i, log2(total * scale + one))
            continue
        for k in range(3, 13):
            store(features, k - 1, i, log2(load(sums, k, i) * scale + log_offset))
        for feature, k in ((12, 16), (14, 13)):
            trace = load(sums, k, i) * scale + one
            axial, diagonal = load(sums, k + 1, i) * scale / trace, load(sums, k + 2, i) * scale / trace
            squared_coherence = axial * axial + diagonal * diagonal + splat(np.float32(1e-4))
            store(features, feature, i, log2(trace))
            store(features, feature + 1, i, exp2(log2(squared_coherence) * splat(np.float32(0.5))))
        store(features, 16, i, axial)
        store(features, 17, i, diagonal)
    return features


@kernel
def compute_graph_sums(plane: np.ndarray, cell_side: int, weights: np.ndarray) -> np.ndarray:
    """Return the micro-graph's products S·[S; Y]ᵀ over each cell, where S = [1; sigmoid − ½].

    The result has shape (products, rows, columns). For each row i of S it lists the products with rows i and later of
    S, then with the nine rows of Y. `weights` are those of `compute_hidden_layer`, for unstandardized intensities.
    """
    height, width = plane.shape
    size = len(weights) + 1
    product_count, tile_height = size * (size + 1) // 2 + 9 * size, Y_ROWS + size
    sums = np.empty((product_count, height // cell_side, width // cell_side), np.float32)
    x = allocate_aligned(X_ROWS, ROW_STRIDE, plane)
    tiles = allocate_aligned(cell_side * tile_height, ROW_STRIDE, plane)  # one tile for each pixel row of a cell
    column_sums, identity_scaling = allocate_aligned(product_count, ROW_STRIDE, plane), np.zeros((2, 9))
    for k in range(9):
        identity_scaling[1, k] = 1
    for row in range(height // cell_side):
        for left in range(0, width, TILE_WIDTH):
            count = min(TILE_WIDTH, width - left)
            for y in range(cell_side):
                _gather_row_windows(plane, row * cell_side + y, left, count, x)
                rank_and_standardize(x, count, identity_scaling, 1.0, tiles[y * tile_height :])
                compute_hidden_layer(x, count, weights, tiles[y * tile_height :])
            for column in range(0, count, LANE_COUNT):
                slot = 0
                for i in range(size):
                    for j in range(i, size + 9):
                        right_row, total = Y_ROWS + j if j < size else j - size, splat(np.float32(0))
                        for y in range(cell_side):
                            top = y * tile_height
                            total = total + load(tiles, top + Y_ROWS + i, column) * load(tiles, top + right_row, column)
                        store(column_sums, slot, column, total)
                        slot += 1
            _reduce_columns(column_sums, count, cell_side, sums, row, left)
    return sums


@kernel
def solve_graph_weights(sums: np.ndarray, size: int, ridge: float) -> np.ndarray:
    """Return each cell's ridge solution Mᵀ, with shape (size · 9, cells), for a multiple of LANE_COUNT cells.

    `sums` holds graph sums of shape (products, cells), `size` is the number of rows of S, and `ridge` is per window.
    """
    solution = np.empty((size * 9, sums.shape[1]), np.float32)
    system, width = allocate_aligned(size * (size + 9), LANE_COUNT, sums), size + 9
    for cell in range(0, sums.shape[1], LANE_COUNT):
        scale, slot = splat(np.float32(1)) / (load(sums, 0, cell) + splat(np.float32(1e-12))), 0
        for i in range(size):
            for j in range(i, width):
                store(system, i * width + j, 0, load(sums, slot, cell) * scale + splat(np.float32(ridge * (i == j))))
                slot += 1
        for i in range(size):  # the matrix is symmetric positive definite, so elimination needs no pivoting
            for j in range(i + 1, size):
                factor = load(system, i * width + j, 0) / load(system, i * width + i, 0)
                for k in range(j, width):
                    value = load(system, j * width + k, 0) - factor * load(system, i * width + k, 0)
                    store(system, j * width + k, 0, value)
        for i in range(size - 1, -1, -1):
            inverse = splat(np.float32(1)) / load(system, i * width + i, 0)
            for k in range(9):
                value = load(system, i * width + size + k, 0)
                for j in range(i + 1, size):
                    value = value - load(system, i * width + j, 0) * load(solution, j * 9 + k, cell)
                store(solution, i * 9 + k, cell, value * inverse)
    return solution
