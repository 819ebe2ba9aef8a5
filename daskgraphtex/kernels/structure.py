"""Kernels of the `structure` descriptor: responses to 3×3 derivative filters, pooling, and rotation invariants."""

import numpy as np
from numpy import float32 as f32

from .jit import fastmath_kernel, kernel

# Indices of the response maps. An orientation takes two: its magnitude times the cosine and sine of 2θ or 4θ.
EDGE, EDGE_AXIS, EDGE_CROSS, SPOT, BRIGHT_SPOT = 0, 1, 3, 5, 6
SADDLE, LINE_AXIS, BRIGHT_LINE, BEND, TWIST = 7, 8, 10, 11, 12
# Each colour plane has four maps: its gradient's magnitude, that gradient's component along the lightness gradient,
# and its absolute and signed Laplacian.
FIRST_COLOUR_MAP = 13
RESPONSE_COUNT = FIRST_COLOUR_MAP + 8
SHAPE_INVARIANTS = ("edge", "axis", "cross", "spot", "bright_spot", "line", "bright_line", "bend", "twist")
COLOUR_INVARIANTS = tuple(
    f"{plane}_{name}" for plane in ("redgreen", "yellowblue") for name in ("share", "along", "spot", "sign")
)


@kernel
def _get_filter_taps(length: int) -> tuple[np.float32, np.float32, np.float32, np.float32]:
    """Return the binomial taps with which downsampling an axis of this `length` is symmetric about its centre."""
    if length % 2:
        return f32(0.25), f32(0.5), f32(0.25), f32(0)
    return f32(0.125), f32(0.375), f32(0.375), f32(0.125)


@fastmath_kernel
def pool_maps(maps: np.ndarray) -> np.ndarray:
    """Blur (maps, height, width) with a binomial filter and edge padding, and downsample both axes by 2."""
    map_count, height, width = maps.shape
    pooled, line = np.empty((map_count, (height + 1) // 2, (width + 1) // 2), f32), np.empty(width + 3, f32)
    (a0, a1, a2, a3), (b0, b1, b2, b3) = _get_filter_taps(height), _get_filter_taps(width)
    for k in range(map_count):
        for row in range(pooled.shape[1]):
            row0, row1 = maps[k, max(2 * row - 1, 0)], maps[k, 2 * row]
            row2, row3 = maps[k, min(2 * row + 1, height - 1)], maps[k, min(2 * row + 2, height - 1)]
            for i in range(width):
                line[i + 1] = a0 * row0[i] + a1 * row1[i] + a2 * row2[i] + a3 * row3[i]
            line[0], line[width + 1], line[width + 2] = line[1], line[width], line[width]
            out = pooled[k, row]
            for i in range(len(out)):
                out[i] = b0 * line[2 * i] + b1 * line[2 * i + 1] + b2 * line[2 * i + 2] + b3 * line[2 * i + 3]
    return pooled


@kernel
def _compute_derivatives(plane: np.ndarray) -> np.ndarray:
    """Return Scharr's gradient, half the Laplacian and the Hessian's two traceless components, as (5, pixels)."""
    (height, width), outer, inner = plane.shape, f32(3 / 32), f32(10 / 32)
    derivatives, padded = np.empty((5, height, width), f32), np.empty((height + 2, width + 2), f32)
    for row in range(height + 2):
        source = plane[min(max(row - 1, 0), height - 1)]
        for i in range(width):
            padded[row, i + 1] = source[i]
        padded[row, 0], padded[row, width + 1] = source[0], source[width - 1]
    for row in range(height):
        a, b, c = padded[row], padded[row + 1], padded[row + 2]
        for i in range(width):
            derivatives[0, row, i] = outer * (a[i + 2] - a[i] + c[i + 2] - c[i]) + inner * (b[i + 2] - b[i])
            derivatives[1, row, i] = outer * (c[i] - a[i] + c[i + 2] - a[i + 2]) + inner * (c[i + 1] - a[i + 1])
        for i in range(width):
            sides, corners = a[i + 1] + c[i + 1] + b[i] + b[i + 2], a[i] + a[i + 2] + c[i] + c[i + 2]
            derivatives[2, row, i] = (f32(4) * sides + corners - f32(20) * b[i + 1]) * f32(1 / 12)
            derivatives[3, row, i] = (b[i] + b[i + 2] - a[i + 1] - c[i + 1]) * f32(0.5)
            derivatives[4, row, i] = (a[i] + c[i + 2] - a[i + 2] - c[i]) * f32(0.25)
    return derivatives.reshape(5, height * width)


@kernel
def compute_responses(planes: np.ndarray) -> np.ndarray:
    """Return (RESPONSE_COUNT, height, width) maps from the lightness plane and the two colour planes.

    Each loop writes only a few maps, so that it vectorizes.
    """
    _, height, width = planes.shape
    lightness, pixel_count, epsilon = _compute_derivatives(planes[0]), height * width, f32(0.01)
    maps = np.empty((RESPONSE_COUNT, pixel_count), f32)
    for i in range(pixel_count):
        x, y = lightness[0, i], lightness[1, i]
        edge = np.sqrt(x * x + y * y)
        inverse = f32(1) / (edge + epsilon)
        cosine, sine = (x * x - y * y) * inverse * inverse, f32(2) * x * y * inverse * inverse
        maps[EDGE, i], maps[EDGE_AXIS, i], maps[EDGE_AXIS + 1, i] = edge, edge * cosine, edge * sine
        maps[EDGE_CROSS, i] = edge * (cosine * cosine - sine * sine)
        maps[EDGE_CROSS + 1, i] = f32(2) * edge * cosine * sine
    for i in range(pixel_count):
        spot, a, b = lightness[2, i], lightness[3, i], lightness[4, i]
        maps[SPOT, i], maps[BRIGHT_SPOT, i], maps[SADDLE, i] = abs(spot), -spot, np.sqrt(a * a + b * b)
    for i in range(pixel_count):
        ratio = lightness[2, i] / (maps[SPOT, i] + maps[SADDLE, i] + epsilon)
        maps[LINE_AXIS, i], maps[LINE_AXIS + 1, i] = ratio * lightness[3, i], ratio * lightness[4, i]
        maps[BRIGHT_LINE, i] = -ratio * maps[SADDLE, i]
    for i in range(pixel_count):
        a, b, inverse = lightness[3, i], lightness[4, i], f32(1) / (maps[EDGE, i] + epsilon)
        cosine, sine = maps[EDGE_AXIS, i] * inverse, maps[EDGE_AXIS + 1, i] * inverse
        maps[BEND, i], maps[TWIST, i] = a * cosine + b * sine, abs(a * sine - b * cosine)
    for plane in range(2):
        colour, first_map = _compute_derivatives(planes[plane + 1]), FIRST_COLOUR_MAP + 4 * plane
        for i in range(pixel_count):
            x, y = colour[0, i], colour[1, i]
            maps[first_map, i] = np.sqrt(x * x + y * y)
            maps[first_map + 1, i] = (x * lightness[0, i] + y * lightness[1, i]) / (maps[EDGE, i] + epsilon)
        for i in range(pixel_count):
            maps[first_map + 2, i], maps[first_map + 3, i] = abs(colour[2, i]), colour[2, i]
    return maps.reshape(RESPONSE_COUNT, height, width)


@kernel
def _compute_magnitude(maps: np.ndarray, first_map: int, i: int) -> np.float32:
    return np.sqrt(maps[first_map, i] * maps[first_map, i] + maps[first_map + 1, i] * maps[first_map + 1, i])


@kernel
def compute_invariants(maps: np.ndarray) -> np.ndarray:
    """Return the contrast, SHAPE_INVARIANTS and COLOUR_INVARIANTS from pooled `maps` of shape (responses, positions).

    All but the contrast are ratios. Their constants centre each on 0 and scale it to the order of 1.
    """
    position_count = maps.shape[1]
    out = np.empty((1 + len(SHAPE_INVARIANTS) + len(COLOUR_INVARIANTS), position_count), f32)
    for i in range(position_count):
        contrast, edge = maps[EDGE, i] + maps[SPOT, i] + maps[SADDLE, i] + f32(0.3), maps[EDGE, i] + f32(0.15)
        out[0, i], out[1, i] = contrast, f32(8) * maps[EDGE, i] / contrast - f32(3.5)
        out[2, i] = f32(4) * _compute_magnitude(maps, EDGE_AXIS, i) / edge - f32(1.8)
        out[3, i] = f32(4) * _compute_magnitude(maps, EDGE_CROSS, i) / edge - f32(1.3)
    for i in range(position_count):
        out[4, i] = f32(12) * (maps[SPOT, i] - maps[SADDLE, i]) / out[0, i]
        out[5, i] = f32(8) * maps[BRIGHT_SPOT, i] / out[0, i]
        out[6, i] = f32(7) * _compute_magnitude(maps, LINE_AXIS, i) / (maps[SADDLE, i] + f32(0.1)) - f32(1.5)
    for i in range(position_count):
        inverse = f32(1) / (maps[SADDLE, i] + f32(0.1))
        out[7, i] = f32(6) * maps[BRIGHT_LINE, i] * inverse - f32(1.5) * out[5, i]
        out[8, i] = f32(4) * maps[BEND, i] * inverse + f32(0.75) * out[5, i]
        out[9, i] = f32(6) * maps[TWIST, i] * inverse - f32(2.7)
    for plane in range(2):
        first_map, first_row = FIRST_COLOUR_MAP + 4 * plane, 1 + len(SHAPE_INVARIANTS) + 4 * plane
        for i in range(position_count):
            contrast = maps[first_map, i] + maps[first_map + 2, i] + f32(0.1)
            out[first_row, i] = f32(6) * contrast / (contrast + f32(0.3) * out[0, i]) - f32(2.5)
            out[first_row + 1, i] = f32(3) * maps[first_map + 1, i] / contrast
        for i in range(position_count):
            contrast = maps[first_map, i] + maps[first_map + 2, i] + f32(0.1)
            out[first_row + 2, i] = f32(6) * maps[first_map + 2, i] / contrast - f32(2.2)
            out[first_row + 3, i] = f32(4) * maps[first_map + 3, i] / contrast
    return out


@fastmath_kernel
def add_rectified(values: np.ndarray, thresholds: np.ndarray, sums: np.ndarray) -> None:
    """Add the sum of max(values[k] − thresholds[k], 0) to `sums[k]`, for each row k."""
    for k in range(len(values)):
        total = f32(0)
        for i in range(values.shape[1]):
            total += max(values[k, i] - thresholds[k], f32(0))
        sums[k] += total
