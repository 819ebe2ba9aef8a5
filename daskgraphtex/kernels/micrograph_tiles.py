"""The micro-graph's matrix products, computed with SIMD for one cache-sized tile of windows at a time.

`x` holds one window in each column. The rows of `tile` are Y, padded to `Y_ROWS`, then ones, then the neurons.

For a large image the tile is int16, with the sigmoids scaled and rounded. The quantization error falls with the square
root of the window count, and a dither ensures that even if most windows are equal. For a small image too much error
would remain, so its tile holds floats.
"""

import math

import numpy as np

from .jit import BLOCK_SIDE, INT16_IS_FASTER, REGISTER_WIDTH, Y_ROWS, inner_kernel, kernel
from .simd import (
    LANE_COUNT,
    add_square_products,
    add_triangle_products,
    add_y_products,
    count_smaller,
    load,
    pop_lane_sum,
    sigmoid,
    splat,
    store,
)

TILE_WIDTH = 512
TILES_PER_FLUSH = 32  # of the float32 accumulators into float64
ROW_STRIDE = TILE_WIDTH + 32  # rows a power of two apart would compete for the same cache sets

# The rows of `x` after the nine intensities. VALID is 1 or 0. From it and DITHER, `rank_and_standardize` computes the
# GAIN and OFFSET with which sigmoids are stored. The two rows from SCRATCH on belong to `compute_hidden_layer`.
VALID, DITHER, GAIN, OFFSET, SCRATCH, X_ROWS = 9, 10, 11, 12, 13, 15

# An int32 accumulator receives two products in each step. Fewer steps allow finer quantization, which compensates for
# fewer windows. Below MIN_STEPS, floats are as fast.
WINDOWS_PER_STEP, MIN_STEPS, MAX_STEPS = 2**16, 4, 16
# The dither's phase advances by (1 − 1/√2)·2³² per column and (2 − φ)·2³² per row, so it is uniform along any line.
DITHER_STEP_X, DITHER_STEP_Y = 1257966796, 1640531527


def add_tiled_products(
    padded: np.ndarray,
    valid: np.ndarray,
    scaling: np.ndarray,
    hidden_weights: np.ndarray,
    neuron_counts: np.ndarray,
    products: np.ndarray,
    window_count: float,
) -> None:
    """Implement `Backend.add_products` for one plane.

    `scaling` holds the means and inverse standard deviations of the entire image's `window_count` windows.
    """
    dtype: type[np.number]
    step_count = min(int(window_count) // WINDOWS_PER_STEP, MAX_STEPS)
    if INT16_IS_FASTER and step_count >= MIN_STEPS and padded.dtype == np.float32:
        max_value = math.isqrt(2**30 // step_count) - 2  # so that 2 · step_count · (max_value + dither)² < 2³¹
        dtype, gain, dither, run_length = np.int16, 2.0 * max_value, 1.0, 2 * REGISTER_WIDTH * step_count
    else:  # a slight dither keeps a long sum of equal products from rounding in the same direction each time
        dtype, gain, dither, run_length = padded.dtype.type, 1.0, 16 * float(np.finfo(padded.dtype).eps), TILE_WIDTH
    _add_tiles(
        padded, valid, scaling, hidden_weights, neuron_counts, products, np.empty(0, dtype), gain, dither, run_length
    )


@inner_kernel
def allocate_aligned(row_count: int, column_count: int, prototype: np.ndarray) -> np.ndarray:
    """Return a matrix of zeros with the dtype of `prototype`, aligned to a cache line."""
    buffer = np.empty(row_count * column_count + 32, prototype.dtype)
    for i in range(len(buffer)):
        buffer[i] = 0
    start = -np.intp(buffer.ctypes.data) % 64 // buffer.itemsize
    return buffer[start : start + row_count * column_count].reshape(row_count, column_count)


@kernel
def _add_tiles(
    padded: np.ndarray,
    valid: np.ndarray,
    scaling: np.ndarray,
    hidden_weights: np.ndarray,
    neuron_counts: np.ndarray,
    products: np.ndarray,
    tile_prototype: np.ndarray,
    gain: float,
    dither: float,
    run_length: int,
) -> None:
    """Accumulate `products` tile by tile, summing `run_length` columns at a time in registers.

    The tile has the dtype of `tile_prototype`. It holds the sigmoids times `gain`, plus noise of amplitude `dither`.
    """
    weights = allocate_aligned(len(hidden_weights), hidden_weights.shape[1], padded)
    for neuron in range(len(hidden_weights)):
        for k in range(10):  # the bias input is −1, and e⁻ᵃ is computed as a power of two
            weights[neuron, k] = hidden_weights[neuron, k] / math.log(2.0) * (-1 if k else 1)
    row_count = products.shape[1]
    slot_count = (row_count * (row_count + BLOCK_SIDE) - Y_ROWS * (Y_ROWS + BLOCK_SIDE)) // 2
    x = allocate_aligned(np.intp(X_ROWS), np.intp(ROW_STRIDE), padded)
    tile = allocate_aligned(row_count, np.intp(ROW_STRIDE), tile_prototype)
    sums = allocate_aligned(len(neuron_counts) * slot_count, np.intp(REGISTER_WIDTH), padded)
    position, tile_count, end = np.intp(0), 0, (padded.shape[0] - 2) * (padded.shape[1] - 2)
    while valid.size and position < end and not valid[divmod(position, valid.shape[1])]:
        position += 1
    origin = position
    while position < end:
        window_count, position = _gather_windows(padded, valid, origin, position, dither, x)
        column_count = -(-window_count // LANE_COUNT) * LANE_COUNT
        rank_and_standardize(x, column_count, scaling, gain, tile)
        tile_count += 1
        first_neuron = np.intp(0)
        for network in range(len(neuron_counts)):
            neuron_count, slot = neuron_counts[network], network * slot_count
            compute_hidden_layer(x, column_count, weights[first_neuron : first_neuron + neuron_count], tile)
            _multiply_rows(tile, Y_ROWS + 1 + neuron_count, column_count, run_length, sums, slot)
            if tile_count % TILES_PER_FLUSH == 0 or position == end:
                _flush_sums(sums, slot, Y_ROWS + 1 + neuron_count, gain, products[network])
            first_neuron += neuron_count


@inner_kernel
def _gather_windows(
    padded: np.ndarray, valid: np.ndarray, origin: int, position: int, dither: float, x: np.ndarray
) -> tuple[int, int]:
    """Fill `x` with the valid windows from flat index `position` on. Return their count and the next position.

    The dither's phase is relative to the first valid window, at `origin`, so cropping to a mask does not change it.
    """
    width, dither_scale = padded.shape[1] - 2, np.float32(dither / 2**32)
    end = (padded.shape[0] - 2) * width
    top, left = divmod(origin, width)
    count = 0
    while count < TILE_WIDTH and position < end:
        row, column = divmod(position, width)
        length = min(width - column, TILE_WIDTH - count)
        if valid.size:
            run_length, is_valid = 1, valid[row, column]
            while run_length < length and valid[row, column + run_length] == is_valid:
                run_length += 1
            length = run_length
            if not is_valid:
                position += length
                continue
        for k in range(9):
            for i in range(length):  # an unsigned index has no wraparound check, so the loop vectorizes
                x[k, np.uintp(count + i)] = padded[row + k // 3, np.uintp(column + k % 3 + i)]
        phase = (row - top) * DITHER_STEP_Y + (column - left) * DITHER_STEP_X
        for i in range(length):
            x[DITHER, np.uintp(count + i)] = np.float32(np.int32(phase + i * DITHER_STEP_X)) * dither_scale
        count += length
        position += length
    for i in range(TILE_WIDTH):
        x[VALID, i] = i < count
    return count, position


@inner_kernel
def rank_and_standardize(x: np.ndarray, column_count: int, scaling: np.ndarray, gain: float, tile: np.ndarray) -> None:
    """Write the out-degrees Y and the row of ones to `tile`. Then standardize `x`, and set its GAIN and OFFSET."""
    for column in range(0, column_count, LANE_COUNT):
        for k in range(9):
            store(tile, k, column, count_smaller(x, k, column))
        for k in range(9):
            mean, inverse_std = splat(x.dtype.type(scaling[0, k])), splat(x.dtype.type(scaling[1, k]))
            store(x, k, column, (load(x, k, column) - mean) * inverse_std)
        valid = load(x, VALID, column)
        store(tile, Y_ROWS, column, valid)
        store(x, GAIN, column, valid * splat(x.dtype.type(gain)))
        store(x, OFFSET, column, valid * (load(x, DITHER, column) - splat(x.dtype.type(gain / 2))))


@inner_kernel
def compute_hidden_layer(x: np.ndarray, column_count: int, weights: np.ndarray, tile: np.ndarray) -> None:
    """Write one network's activations to `tile`, with zeros in invalid columns.

    Each pass over `x` interleaves the input sums of two neurons with the sigmoids of the previous two. Sums occupy the
    CPU's multipliers and sigmoids its adders, so they overlap.
    """
    neuron_count = len(weights)
    for neuron in range(0, neuron_count + 2, 2):
        even, odd = np.uintp(min(neuron, neuron_count - 1)), np.uintp(min(neuron + 1, neuron_count - 1))
        for column in range(0, column_count, LANE_COUNT):
            even_sum, odd_sum = splat(weights[even, 0]), splat(weights[odd, 0])
            for half in range(2):
                previous = neuron - 2 + half
                if 0 <= previous < neuron_count:
                    value = sigmoid(load(x, SCRATCH + half, column)) * load(x, GAIN, column) + load(x, OFFSET, column)
                    store(tile, Y_ROWS + 1 + previous, column, value)
                if neuron < neuron_count:
                    for k in range(5 * half, 5 + 4 * half):
                        inputs = load(x, k, column)
                        even_sum = even_sum + splat(weights[even, k + 1]) * inputs
                        odd_sum = odd_sum + splat(weights[odd, k + 1]) * inputs
            store(x, SCRATCH, column, even_sum)
            store(x, SCRATCH + 1, column, odd_sum)


@inner_kernel
def _multiply_rows(
    tile: np.ndarray, row_count: int, column_count: int, run_length: int, sums: np.ndarray, slot: int
) -> None:
    """Add the products of the rows of `tile` to `sums`, block by block from `sums[slot]` on."""
    for left_row in range(Y_ROWS, row_count, BLOCK_SIDE):
        for offset in range(0, left_row + 1, BLOCK_SIDE):
            right_row = left_row - offset if left_row % 2 else offset  # alternate directions, to start with cached rows
            start, block_slot = 0, slot + right_row * BLOCK_SIDE
            while start < column_count:
                stop = min(start + run_length, column_count)
                if right_row + BLOCK_SIDE == Y_ROWS:
                    add_y_products(tile, left_row, right_row, start, stop, sums, block_slot)
                elif right_row < left_row:
                    add_square_products(tile, left_row, right_row, start, stop, sums, block_slot)
                else:
                    add_triangle_products(tile, left_row, left_row, start, stop, sums, block_slot)
                start = stop
        slot += (left_row + BLOCK_SIDE) * BLOCK_SIDE


@inner_kernel
def _flush_sums(sums: np.ndarray, slot: int, row_count: int, gain: float, products: np.ndarray) -> None:
    """Move the sums of `_multiply_rows` into `products`, dividing by `gain` once for each neuron's row."""
    inverse_gain = 1 / gain
    for left_row in range(Y_ROWS, row_count, BLOCK_SIDE):
        for right_row in range(0, left_row + 1, BLOCK_SIDE):
            for i in range(left_row, left_row + BLOCK_SIDE):
                for j in range(right_row, right_row + BLOCK_SIDE):
                    scale = (inverse_gain if i > Y_ROWS else 1.0) * (inverse_gain if j > Y_ROWS else 1.0)
                    products[i, j] += pop_lane_sum(sums, slot) * scale
                    slot += 1
