"""Visibility graphs of a series, in time and memory proportional to the number of edges.

A graph is stored as adjacency lists: `neighbours[offsets[i + 1] : offsets[i]]` are the nodes to the right of node i
that it sees, nearest first. `x` and `y` are the nodes' positions and values.
"""

import math
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from .jit import kernel

GRAPH_KINDS = ("horizontal", "natural", "weighted")
MAX_EDGES = 2**29  # a convex series gives a complete graph, which reaches this at 32,768 values


@kernel
def _fill_horizontal_graph(y: np.ndarray, offsets: np.ndarray, neighbours: np.ndarray) -> None:
    size, edge_count = len(y), 0
    next_higher = np.empty(size, np.int32)
    for i in range(size - 1, -1, -1):
        k = i + 1
        while k < size:
            neighbours[edge_count] = k
            edge_count += 1
            if y[k] >= y[i]:
                break
            k = next_higher[k]
        next_higher[i] = next_higher[k] if k < size and y[k] == y[i] else k
        offsets[i] = edge_count


@kernel
def _fill_natural_graph(x: np.ndarray, y: np.ndarray, offsets: np.ndarray, neighbours: np.ndarray) -> bool:
    """Fill `offsets` and `neighbours`. Return False if `neighbours` is too short.

    After k, the next node that i sees is the first one above the line from i through k. Node k sees it too, and k's
    neighbours are sorted by slope, so binary search finds it.
    """
    size, edge_count = len(y), 0
    for i in range(size - 2, -1, -1):
        if edge_count + size - i > len(neighbours):
            return False
        k = i + 1
        while True:
            neighbours[edge_count] = k
            edge_count += 1
            if k == size - 1:
                break
            dy, dx = y[k] - y[i], x[k] - x[i]
            low, high = offsets[k + 1], offsets[k] - 1
            if (y[neighbours[high]] - y[i]) * dx <= dy * (x[neighbours[high]] - x[i]):
                break
            while low < high:
                middle = (low + high) // 2
                is_above = (y[neighbours[middle]] - y[i]) * dx > dy * (x[neighbours[middle]] - x[i])
                low, high = (low, middle) if is_above else (middle + 1, high)
            k = neighbours[low]
        offsets[i] = edge_count
    return True


@kernel
def _build_graph(x: np.ndarray, y: np.ndarray, is_horizontal: bool) -> tuple[np.ndarray, np.ndarray]:
    offsets, neighbours = np.zeros(len(y) + 1, np.int64), np.empty((2 if is_horizontal else 16) * len(y), np.int32)
    if is_horizontal:
        _fill_horizontal_graph(y, offsets, neighbours)
    while not is_horizontal and not _fill_natural_graph(x, y, offsets, neighbours):
        if len(neighbours) >= MAX_EDGES:
            raise ValueError("The visibility graph has over 2**29 edges. Split the series into shorter ones.")
        neighbours = np.empty(min(4 * len(neighbours), MAX_EDGES), np.int32)
    return offsets, neighbours


@kernel
def _compute_occlusion(x: np.ndarray, y: np.ndarray, peak: int, occluder: int, minimum: float) -> float:
    """Return the distance from `peak` up to which `occluder` hides the baseline, or 0 if they are the same node."""
    drop = y[peak] - y[occluder]
    distance = np.floor((y[peak] - minimum) * abs(x[occluder] - x[peak]) / drop)
    return 0.0 if occluder == peak else distance if drop > 0 else np.inf


@kernel
def _add_visible_run(deltas: np.ndarray, peak_degrees: np.ndarray, peak: int, start: float, end: float) -> None:
    """Record that `peak` sees the baseline nodes in [start, end). The prefix sums of `deltas` count their peaks."""
    deltas[int(start)] += 1
    deltas[int(end)] -= 1
    peak_degrees[peak] += end - start


@kernel
def _fill_unweighted_degrees(batch: np.ndarray, minima: np.ndarray, is_horizontal: bool, degrees: np.ndarray) -> None:
    """Fill `degrees` at distance 1 for each row of `batch`, from the graph of its peaks: the nodes above its minimum.

    After a ReLU most nodes lie on that baseline. They occlude no peak and see only adjacent baseline nodes. A peak sees
    contiguous runs of them, which a prefix sum counts without listing any edge.
    """
    size = batch.shape[1]
    x, y, deltas = np.empty(size), np.empty(size), np.empty(size + 2, np.int32)
    for row in range(len(batch)):
        values, minimum, out, peak_count = batch[row], minima[row], degrees[row], 0
        for i in range(size):
            x[peak_count], y[peak_count] = i, values[i]
            peak_count += values[i] > minimum
        offsets, neighbours = _build_graph(x[:peak_count], y[:peak_count], is_horizontal)
        peak_degrees, left_occluders = np.zeros(peak_count), np.arange(peak_count)
        for i in range(peak_count):
            peak_degrees[i] = offsets[i] - offsets[i + 1]
        for edge in range(offsets[0]):
            peak_degrees[neighbours[edge]] += 1

        if is_horizontal:  # a peak sees only adjacent baseline nodes
            out[:] = 2
            out[0] -= 1
            out[-1] -= 1
            for i in range(peak_count):
                left, right = x[i - 1] if i else -1, x[i + 1] if i + 1 < peak_count else size
                out[int(x[i])] = peak_degrees[i] + (x[i] - left > 1) + (right - x[i] > 1)
            continue

        deltas[:] = 0
        for i in range(peak_count - 1, -1, -1):
            occluder = i
            for edge in range(offsets[i + 1], offsets[i] + 1):  # each run ends at the next visible peak
                j = neighbours[edge] if edge < offsets[i] else -1
                end = x[j] if j >= 0 else size
                start = min(x[i] + _compute_occlusion(x, y, i, occluder, minimum) + 1, end)
                _add_visible_run(deltas, peak_degrees, i, start, end)
                if j >= 0:  # the run that j sees to its left ends at i
                    end = max(x[j] - _compute_occlusion(x, y, j, left_occluders[j], minimum), x[i] + 1)
                    _add_visible_run(deltas, peak_degrees, j, x[i] + 1, end)
                    occluder, left_occluders[j] = j, i
        for j in range(peak_count):
            end = max(x[j] - _compute_occlusion(x, y, j, left_occluders[j], minimum), 0.0)
            _add_visible_run(deltas, peak_degrees, j, 0.0, end)
        visible_count = 0
        for i in range(size):
            visible_count += deltas[i]
            out[i] = visible_count + (i > 0 and values[i - 1] == minimum) + (i + 1 < size and values[i + 1] == minimum)
        for i in range(peak_count):
            out[int(x[i])] = peak_degrees[i]


@kernel
def _propagate_degrees(
    y: np.ndarray, offsets: np.ndarray, neighbours: np.ndarray, is_weighted: bool, degrees: np.ndarray
) -> None:
    """Add Aʳ·1 to row r of `degrees`, where A is the adjacency matrix and row 0 holds ones."""
    weights = np.empty(offsets[0] if is_weighted else 0)
    for distance in range(1, len(degrees)):
        previous, current = degrees[distance - 1], degrees[distance]
        for i in range(len(y)):
            total = 0.0
            for edge in range(offsets[i + 1], offsets[i]):
                j = neighbours[edge]
                if is_weighted and distance == 1:
                    weights[edge] = abs(math.atan((y[j] - y[i]) / (j - i)))
                weight = weights[edge] if is_weighted else 1.0
                total += weight * previous[j]
                current[j] += weight * previous[i]
            current[i] += total


def compute_degrees_by_distance(series: np.ndarray, graph: str, max_distance: int) -> np.ndarray:
    """Return the degrees of one float64 `series`, with one row for each distance from 0 to `max_distance`."""
    degrees = np.zeros((max_distance + 1, len(series)))
    degrees[0] = 1
    offsets, neighbours = _build_graph(np.arange(len(series), dtype=np.float64), series, graph == "horizontal")
    _propagate_degrees(series, offsets, neighbours, graph == "weighted", degrees)
    return degrees


def visibility_degrees(series: ArrayLike, graph: str = "horizontal", distance: int = 1) -> np.ndarray:
    """Return the degrees of the visibility graph of `series`, or of each row of a 2-D batch, as float64.

    Nodes i < j are joined when every value between them lies strictly below min(yᵢ, yⱼ) (`graph="horizontal"`), or
    below the line from (i, yᵢ) to (j, yⱼ) ("natural"). "weighted" gives each natural edge the weight
    |arctan((yⱼ − yᵢ) / (j − i))|. The degree at `distance` r is Aʳ·1, where A is the adjacency matrix.

    >>> visibility_degrees([0, 3, 0, 0, 1, 2, 0, 5, 4, 4], graph="natural").tolist()
    [1.0, 6.0, 5.0, 4.0, 5.0, 5.0, 2.0, 8.0, 2.0, 2.0]
    """
    if graph not in GRAPH_KINDS:
        raise ValueError(f"graph should be one of {', '.join(GRAPH_KINDS)}, not {graph!r}.")
    if not isinstance(distance, Integral) or not 1 <= distance <= 3:
        raise ValueError(f"distance should be 1, 2 or 3, not {distance!r}.")
    values = np.asarray(series, np.float64, order="C")
    if values.ndim not in (1, 2):
        raise ValueError(f"Expected one series or a 2-D batch of rows, not an array of shape {values.shape}.")
    degrees = np.empty_like(values)
    if not values.size:
        return degrees
    batch, minima = np.atleast_2d(values), np.atleast_1d(values.min(axis=-1))
    if not np.isfinite([minima.min(), values.max()]).all():
        raise ValueError("series contains NaN or infinity. A visibility graph needs finite values.")
    if distance == 1 and graph != "weighted":
        _fill_unweighted_degrees(batch, minima, graph == "horizontal", np.atleast_2d(degrees))
    else:
        for row, out in zip(batch, np.atleast_2d(degrees), strict=True):
            out[:] = compute_degrees_by_distance(row, graph, distance)[distance]
    return degrees
