"""The CPU `Backend`, whose docstrings specify these functions, and the micro-graph's ridge regression.

The output weights M = Y·Zᵀ·(Z·Zᵀ + λI)⁻¹ need only two matrix products, and both are sums over 3×3 windows. So X, Y
and Z exist for one tile at a time (see `micrograph_tiles`), and the parts of an image combine by addition.
"""

import logging
import threading
from functools import cache

import numba
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .jit import BLOCK_SIDE, Y_ROWS, fastmath_kernel, inner_kernel, kernel
lazy from .micrograph_tiles import add_tiled_products

DIFFERENCE_SUM_COUNT = 15  # for each plane; see `Backend.add_differences`
MAX_FLOAT32_TERMS = 4096  # a longer sum loses precision, and more so with narrow registers
LOG_OFFSET = 4  # added to intensities before taking their logarithm

_simd_failed = threading.Event()


def to_device(array: np.ndarray) -> np.ndarray:
    return array


def stack_centred_planes(planes: list[np.ndarray], offsets: np.ndarray) -> np.ndarray:
    stacked = np.empty((len(planes), *planes[0].shape), np.result_type(planes[0], np.int16))
    for plane, offset, out in zip(planes, offsets, stacked, strict=True):
        np.subtract(plane, offset, out=out, dtype=out.dtype)
    return stacked


def compute_colour_planes(pixels: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    if pixels.shape[2] == 3:
        planes = compute_opponent_planes(np.require(pixels, requirements=["C", "W"]))
    else:
        planes = pixels.astype(np.float32, order="C").reshape(1, *pixels.shape[:2])
    planes -= offsets[:, None, None]
    return planes


@kernel
def compute_opponent_planes(pixels: np.ndarray) -> np.ndarray:
    """Return the lightness, red − green and yellow − blue planes of RGB `pixels`, as float32 (3, height, width).

    The results for integer pixels are exact, so ties are preserved.
    """
    height, width, _ = pixels.shape
    planes = np.empty((3, height * width), np.float32)
    flat = pixels.ravel()
    for i in range(height * width):
        red, green, blue = np.float32(flat[3 * i]), np.float32(flat[3 * i + 1]), np.float32(flat[3 * i + 2])
        planes[0, i] = (red + green + green + blue) * np.float32(0.25)
        planes[1, i] = red - green
        planes[2, i] = (red + green) * np.float32(0.5) - blue
    return planes.reshape(3, height, width)


def downsample(planes: np.ndarray) -> np.ndarray:
    if planes.dtype == bool:
        return downsample_planes(planes[None].astype(np.float32, order="C"))[0] == 1
    return downsample_planes(planes)


@kernel
def downsample_planes(planes: np.ndarray) -> np.ndarray:
    """Return the mean of each 2×2 cell of float32 `planes`. Repeat an odd last row or column."""
    plane_count, height, width = planes.shape
    means = np.empty((plane_count, (height + 1) // 2, (width + 1) // 2), np.float32)
    for plane in range(plane_count):
        for row in range(means.shape[1]):
            upper, lower, out = planes[plane, 2 * row], planes[plane, min(2 * row + 1, height - 1)], means[plane, row]
            for i in range(width // 2):
                out[i] = ((upper[2 * i] + upper[2 * i + 1]) + (lower[2 * i] + lower[2 * i + 1])) * np.float32(0.25)
            if width % 2:
                out[-1] = (upper[-1] + lower[-1]) * np.float32(0.5)
    return means


def pad_edges(values: np.ndarray, dtype: type) -> np.ndarray:
    *leading_shape, height, width = values.shape
    padded: np.ndarray = np.empty((*leading_shape, height + 2, width + 2), dtype)
    padded[..., 1:-1, 1:-1] = values
    padded[..., 1:-1, 0], padded[..., 1:-1, -1] = values[..., 0], values[..., -1]
    padded[..., 0, :], padded[..., -1, :] = padded[..., 1, :], padded[..., -2, :]
    return padded


def add_moments(padded: np.ndarray, valid: np.ndarray, moments: np.ndarray) -> None:
    for plane in range(len(padded)) if padded.ndim == 3 else [...]:
        _add_plane_moments(padded[plane], valid, moments[plane])


@kernel
def _add_plane_moments(padded: np.ndarray, valid: np.ndarray, moments: np.ndarray) -> None:
    """Sum by column. A row whose windows are all valid is read once, and any other for each of the nine positions."""
    height, width = padded.shape[0] - 2, padded.shape[1] - 2
    full_sums, partial_sums = np.zeros((2, width + 2)), np.zeros((2, width + 2))  # of the values and of their squares
    row_counts, window_count = np.zeros(height + 2, np.intp), 0  # of valid windows, from an empty row above the first
    for row in range(height):
        count = 0 if valid.size else width
        for i in range(width if valid.size else 0):
            count += valid[row, i]
        row_counts[row + 1], window_count = count, window_count + count
        if count == width:
            _add_row(padded, row, 1.0, full_sums)
    for k in range(9):
        offset_y, offset_x = divmod(k, 3)
        for row in range(height):
            if 0 < row_counts[row + 1] < width:
                for i in range(width):
                    column = np.uintp(i + offset_x)  # unsigned, so there is no wraparound check and the loop vectorizes
                    value = np.float64(padded[row + offset_y, column]) * valid[row, i]
                    partial_sums[0, column] += value
                    partial_sums[1, column] += value * value
        for row in range(height + 1 if k and not offset_x else 0):  # slide each run of full rows down by one
            if (row_counts[row] == width) != (row_counts[row + 1] == width):
                _add_row(padded, row + offset_y - 1, 1.0 if row_counts[row] == width else -1.0, full_sums)
        total = square_total = 0.0
        for i in range(offset_x, offset_x + width):
            total += full_sums[0, i] + partial_sums[0, i]
            square_total += full_sums[1, i] + partial_sums[1, i]
            partial_sums[0, i] = partial_sums[1, i] = 0
        moments[0, k] += window_count
        moments[1, k] += total
        moments[2, k] += square_total


@inner_kernel
def _add_row(padded: np.ndarray, row: int, sign: float, column_sums: np.ndarray) -> None:
    for i in range(padded.shape[1]):
        value = np.float64(padded[row, i])
        column_sums[0, i] += sign * value
        column_sums[1, i] += sign * value * value


@cache
def generate_hidden_weights(neuron_count: int) -> np.ndarray:
    """Return the (neuron_count, 10) weights of Fares et al., from their linear congruential generator.

    Their published results need the recurrence to run in float32.
    """
    length = 10 * neuron_count
    multiplier, increment, modulus = np.float32(length + 2), np.float32(length + 3), np.float32(length**2)
    values = [np.float32(length + 1)]
    while len(values) < length:
        values.append((multiplier * values[-1] + increment) % modulus)
    series = np.array(values, np.float64)
    return ((series - series.mean()) / series.std(ddof=1)).reshape(neuron_count, 10)


def allocate_products(neuron_counts: np.ndarray) -> np.ndarray:
    """Return one zeroed matrix for each network. Its rows are Y, padded to `Y_ROWS`, then ones, then the neurons."""
    row_count = Y_ROWS + -(-(neuron_counts.max() + 1) // BLOCK_SIDE) * BLOCK_SIDE
    return np.zeros((len(neuron_counts), row_count, row_count))


def add_products(
    padded: np.ndarray,
    valid: np.ndarray,
    moments: np.ndarray,
    hidden_weights: np.ndarray,
    neuron_counts: np.ndarray,
    products: np.ndarray,
) -> None:
    """Run the SIMD kernel, or fall back to NumPy if a release of Numba breaks the private API that it uses."""
    for plane in range(len(padded)) if padded.ndim == 3 else [...]:
        scaling = _compute_scaling(moments[plane])
        arguments = padded[plane], valid, scaling, hidden_weights, neuron_counts, products[plane]
        if not _simd_failed.is_set():
            try:
                add_tiled_products(*arguments, moments[plane][0, 0])
                continue
            except MemoryError:
                raise
            except Exception as error:  # raised by the import or the compiler, so `products` is unchanged
                _simd_failed.set()
                logging.getLogger("daskgraphtex").warning(
                    "Numba %s could not compile the micro-graph kernel (%s). Falling back to NumPy, which is much "
                    "slower. Upgrade daskgraphtex, or install an earlier Numba.",
                    numba.__version__,
                    repr(error)[:200],
                )
        _add_products_with_numpy(*arguments)


@kernel
def _compute_scaling(moments: np.ndarray) -> np.ndarray:
    """Return the mean and the inverse standard deviation of each row of X, with shape (2, 9)."""
    scaling = np.empty((2, moments.shape[1]))
    for k in range(9):
        window_count, total, square_total = moments[0, k], moments[1, k], moments[2, k]
        variance = max(square_total - total * total / window_count, 0.0) / max(window_count - 1, 1.0)
        scaling[0, k], scaling[1, k] = total / window_count, 1 / (np.sqrt(variance) + 0.001)
    return scaling


def _add_products_with_numpy(
    padded: np.ndarray,
    valid: np.ndarray,
    scaling: np.ndarray,
    hidden_weights: np.ndarray,
    neuron_counts: np.ndarray,
    products: np.ndarray,
) -> None:
    """Compute the same sums as `add_tiled_products`, for one row of windows at a time."""
    for row, windows in enumerate(sliding_window_view(padded, (3, 3))):
        x = (windows[valid[row]] if valid.size else windows).reshape(-1, 9)
        y = (x[:, :, None] > x[:, None, :]).sum(axis=2)
        activations = (x - scaling[0]) * scaling[1] @ hidden_weights[:, 1:].T - hidden_weights[:, 0]
        for sums, layer in zip(products, np.split(activations, neuron_counts.cumsum()[:-1], axis=1), strict=True):
            s = np.column_stack([np.ones(len(x)), np.tanh(layer / 2) / 2])
            rows = slice(Y_ROWS, Y_ROWS + s.shape[1])
            sums[rows, :9] += s.T @ y
            sums[rows, rows] += np.tril(s.T @ s)


@kernel
def solve_output_weights(products: np.ndarray, neuron_count: int, ridge: float) -> np.ndarray:
    """Return Mᵀ, of shape (neuron_count + 1, 9), from one network's `products`.

    LAPACK is not used, because its result depends on its number of threads.
    """
    size = neuron_count + 1
    system = np.empty((size, size + 9))  # [Z·Zᵀ + λI, Z·Yᵀ], where Z = [−1; sigmoid] = gain·S + offset
    for i in range(size):
        gain_i, offset_i = (1.0, 0.5) if i else (0.0, -1.0)
        for j in range(i, size):
            gain_j, offset_j = (1.0, 0.5) if j else (0.0, -1.0)
            system[i, j] = (
                gain_i * gain_j * products[Y_ROWS + j, Y_ROWS + i]
                + gain_i * offset_j * products[Y_ROWS + i, Y_ROWS]
                + offset_i * gain_j * products[Y_ROWS + j, Y_ROWS]
                + offset_i * offset_j * products[Y_ROWS, Y_ROWS]
            )
        system[i, i] += ridge
        for k in range(9):
            system[i, size + k] = gain_i * products[Y_ROWS + i, k] + offset_i * products[Y_ROWS, k]
    for i in range(size):  # the matrix is symmetric positive definite, so elimination needs no pivoting
        for j in range(i + 1, size):
            factor = system[i, j] / system[i, i]
            for k in range(j, size + 9):
                system[j, np.uintp(k)] -= factor * system[i, np.uintp(k)]
    solution = np.empty((size, 9))
    for i in range(size - 1, -1, -1):
        for k in range(9):
            residual = system[i, size + k]
            for j in range(i + 1, size):
                residual -= system[i, np.uintp(j)] * solution[np.uintp(j), k]
            solution[i, k] = residual / system[i, i]
    return solution


@kernel
def summarize_weights(weights: np.ndarray) -> np.ndarray:
    """Return the mean, standard deviation, skewness, kurtosis and sum of squares of each row of Mᵀ, as 5 rows."""
    summary = np.empty((5, len(weights)))
    for i in range(len(weights)):
        total = energy = second_moment = third_moment = fourth_moment = 0.0
        for k in range(9):
            total, energy = total + weights[i, k], energy + weights[i, k] ** 2
        mean = total / 9
        for k in range(9):
            deviation = weights[i, k] - mean
            second_moment += deviation**2
            third_moment += deviation**3
            fourth_moment += deviation**4
        std = np.sqrt(second_moment / 8)
        has_variance = std > 1e-12 * abs(mean)  # below that, nine equal values differ only by rounding
        summary[0, i], summary[1, i], summary[4, i] = mean, std, energy
        summary[2, i] = third_moment / 9 / std**3 if has_variance else 0.0
        summary[3, i] = fourth_moment / 9 / std**4 if has_variance else 0.0
    return summary


@fastmath_kernel
def add_differences(padded: np.ndarray, valid: np.ndarray, sums: np.ndarray) -> None:
    """See `Backend`. Scalar accumulators stay in registers: x1 to x3 for powers, a0 to a4 for |d|, s0 to s4 for d²."""
    width = padded.shape[2] - 2
    weights = np.ones(width, np.float32)
    for row in range(padded.shape[1] - 2):
        for i in range(width if valid.size else 0):
            weights[i] = valid[row, i]
        for plane in range(len(padded)):
            above, middle, below = padded[plane, row], padded[plane, row + 1], padded[plane, row + 2]
            n = x1 = x2 = x3 = a0 = a1 = a2 = a3 = a4 = s0 = s1 = s2 = s3 = s4 = signed = np.float32(0)
            for i in range(width):
                w, x = weights[i], middle[i + 1]
                d0, d1 = w * (middle[i + 2] - x), w * (below[i + 1] - x)
                d2, d3 = w * (below[i + 2] - x), w * (below[i] - x)
                d4 = d0 + d1 + w * ((middle[i] - x) + (above[i + 1] - x))
                n, x1, x2, x3 = n + w, x1 + w * x, x2 + w * x * x, x3 + w * x * x * x
                a0, a1, a2, a3, a4 = a0 + abs(d0), a1 + abs(d1), a2 + abs(d2), a3 + abs(d3), a4 + abs(d4)
                s0, s1, s2, s3, s4 = s0 + d0 * d0, s1 + d1 * d1, s2 + d2 * d2, s3 + d3 * d3, s4 + d4 * d4
                signed += d4 * abs(d4)
            for k, value in enumerate((n, x1, x2, x3, a0, a1, a2, a3, a4, s0, s1, s2, s3, s4, signed)):
                sums[plane, k] += value


def _gather_positions(padded: np.ndarray, valid: np.ndarray, positions: list[tuple[int, int]]) -> np.ndarray:
    """Return a row of ones, then a row for each plane and each of the `positions` in the valid windows.

    Each row is indexed by itself, as NumPy copies whole runs only if the mask has all the array's axes.
    """
    height, width = padded.shape[1] - 2, padded.shape[2] - 2
    views = [plane[y : y + height, x : x + width] for plane in padded for y, x in positions]
    vectors = np.empty((1 + len(views), np.count_nonzero(valid) if valid.size else height * width), np.float32)
    vectors[0] = 1
    for vector, view in zip(vectors[1:], views, strict=True):
        selected = view[valid] if valid.size else view
        vector.reshape(selected.shape)[:] = selected
    return vectors


def add_cell_products(padded: np.ndarray, valid: np.ndarray, products: np.ndarray) -> None:
    vectors = _gather_positions(padded, valid, [(1, 1), (1, 2), (2, 1), (2, 2)])
    for start in range(0, vectors.shape[1], MAX_FLOAT32_TERMS):
        batch = vectors[:, start : start + MAX_FLOAT32_TERMS]
        products[: len(vectors), : len(vectors)] += batch @ batch.T


def add_colour_waves(
    padded: np.ndarray, valid: np.ndarray, to_rgb: np.ndarray, waves: np.ndarray, sums: np.ndarray
) -> None:
    centres = _gather_positions(padded, valid, [(1, 1)])[1:]
    rgb = to_rgb[:, : len(centres)] @ centres + to_rgb[:, 3:4]
    _add_waves(np.log(np.maximum(rgb, 0) + LOG_OFFSET) - to_rgb[:, 4:], waves, sums)


@fastmath_kernel
def _add_waves(log_rgb: np.ndarray, waves: np.ndarray, sums: np.ndarray) -> None:
    for k in range(len(waves)):
        a, b, c, phase = waves[k, 0], waves[k, 1], waves[k, 2], waves[k, 3]
        for start in range(0, log_rgb.shape[1], MAX_FLOAT32_TERMS):
            end = start + MAX_FLOAT32_TERMS
            red, green, blue = log_rgb[0, start:end], log_rgb[1, start:end], log_rgb[2, start:end]
            total = np.float32(0)
            for i in range(len(red)):
                cycles = a * red[i] + b * green[i] + c * blue[i] + phase
                u = cycles - np.rint(cycles)
                parabola = np.float32(1) - np.float32(4) * u * u
                total += parabola * parabola
            sums[k] += 2 * total - len(red)
