"""Dense features: local contrasts and micro-graph weights around every cell of an image, at several scales.

A cell of level 0 is 4×4 pixels, and each further level doubles its side. Pixels outside the mask are NaN.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field

from ..descriptors.networks.patches import PatchFeatures
from ..images.image import STRIP_PIXELS, Strip, split_rows
from ..io.stored_fields import Finite, Key
from ..kernels import dense as kernels
from ..kernels.cpu import compute_opponent_planes, downsample_planes, generate_hidden_weights
from ..kernels.grids import add_projection, add_upsampled, apply_softmax, blur_grid, gather_cells
from ..kernels.simd import LANE_COUNT
from .differences import (
    DIFFERENCE_FEATURE_COUNT,
    NEIGHBOUR_DISTANCES,
    compute_difference_features,
    iter_difference_sums,
    split_planes,
)

CELL_SIZE, LEVEL_COUNT = 4, 4
MAX_CELL_SIZE = CELL_SIZE * 2 ** (LEVEL_COUNT - 1)  # pixels
SCALE_COUNT = 4  # the image, and three downsamplings by 2
FINE_SCALE_COUNT = 2  # these scales also have micro-graphs and unsmoothed cells
LIGHTNESS_FEATURE_COUNT, COLOUR_FEATURE_COUNT = 18, 4  # in one grid of contrasts of one plane
NEURON_COUNT, RIDGE_PENALTY, GRAPH_LEVELS = 7, 0.02, (1, 2)
GRAPH_FEATURE_COUNT = 9 * (NEURON_COUNT + 1)  # in one grid
MAX_DIFFERENCE_LEVEL = 1  # wider means of the differences along z blur the boundaries
TARGET_STD = 32  # of the training images' lightness, after scaling
SAMPLING_BATCH_SIZE = 18  # features; a batch this small stays in the CPU cache

Float32 = Annotated[Finite, Field(ge=float(np.finfo(np.float32).min), le=float(np.finfo(np.float32).max))]


class FeatureGrid(NamedTuple):
    """Features of every cell of one level."""

    level: int
    values: np.ndarray  # float32, (feature, row, column)


@dataclass(frozen=True)
class IntensityScaling:
    """Maps any bit depth to one scale. It is fixed in training, so that no pixel depends on the rest of its image."""

    means: Annotated[list[Float32], Key("centre")]  # of each plane
    gain: Annotated[Float32, Field(gt=0), Key("gain")]

    @classmethod
    def fit(cls, images: Sequence[np.ndarray]) -> Self:
        """Fit to every ninth pixel of `images`, each of which is (plane, y, x)."""
        values = np.concatenate([planes[:, ::3, ::3].reshape(len(planes), -1) for planes in images], axis=1)
        values = values[:, ~np.isnan(values[0])]
        if not values.size:
            return cls([0.0] * len(values), 1.0)
        means, stds = values.mean(axis=1, dtype=np.float64), values.std(axis=1, dtype=np.float64)
        return cls(means.tolist(), TARGET_STD / (max(stds[0], stds.max() / 4) or TARGET_STD))

    def is_out_of_range(self, mean_lightness: float) -> bool:
        """Return whether an image of this `mean_lightness` is probably on another scale than the training images."""
        low, high = sorted((abs(mean_lightness), abs(self.means[0])))
        return high > 4 * low and abs(mean_lightness - self.means[0]) * self.gain > TARGET_STD

    def transform(self, planes: np.ndarray) -> np.ndarray:
        """Return scaled `planes`, padded with NaN to a multiple of MAX_CELL_SIZE. Any differences keep their zero."""
        scaled = pad_to_multiple(planes, MAX_CELL_SIZE, np.nan)
        scaled[: len(self.means)] -= np.array(self.means, np.float32)[:, None, None]
        scaled *= np.float32(self.gain)
        return scaled


def compute_planes(strip: Strip) -> np.ndarray:
    """Return float32 (plane, y, x): lightness, for colour two opponent colours, and a slice's differences.

    Masked pixels are NaN.
    """
    channels, differences = split_planes(strip.pixels.transpose(2, 0, 1))
    channel_count, height, width = channels.shape
    planes = np.empty((strip.pixels.shape[2], height, width), np.float32)
    image_planes, planes[channel_count:] = planes[:channel_count], differences
    for rows in split_rows(range(height), width, STRIP_PIXELS):
        pixels = strip.pixels[rows, :, :channel_count]
        if pixels.dtype != np.uint8:  # an image of near-integers is read as integers, so each of its chunks must be too
            rounded = np.rint(pixels)
            pixels = np.where(np.abs(pixels - rounded) <= 2e-7 * rounded, rounded, pixels)
        if channel_count == 1:
            image_planes[:, rows] = pixels[..., 0]
        else:
            image_planes[:, rows] = compute_opponent_planes(np.require(pixels, None, ["C", "W"]))
    if strip.inside is not None:
        planes[:, ~strip.inside] = np.nan
    return planes


def compute_cell_mask(planes: np.ndarray, cell_size: int = CELL_SIZE) -> np.ndarray:
    """Return which cells have an unmasked pixel. The sides of `planes` are multiples of `cell_size`."""
    row_mask = ~np.isnan(planes[0]).reshape(-1, cell_size, planes.shape[2]).all(axis=1)
    return np.logical_or.reduce([row_mask[:, offset::cell_size] for offset in range(cell_size)])


def compute_cell_means(planes: np.ndarray) -> np.ndarray:
    """Return (plane, row, column): the mean of each cell's unmasked pixels, or NaN if it has none."""
    return np.stack([kernels.downsample_masked(kernels.downsample_masked(plane)) for plane in planes])


def smooth_planes(planes: np.ndarray, pass_count: int) -> np.ndarray:
    """Apply `blur_grid` to the unmasked pixels of `planes`, `pass_count` times. Masked pixels stay NaN."""
    is_masked = np.isnan(planes[:1])
    sums = np.concatenate([~is_masked, np.where(is_masked, 0, planes)])
    for _ in range(pass_count):
        sums = blur_grid(sums)
    return sums[1:] / np.where(is_masked, np.nan, sums[:1])


def compute_dense_features(
    planes: np.ndarray, backbone: PatchFeatures | None = None, max_level: int = LEVEL_COUNT - 1
) -> Iterator[FeatureGrid]:
    """Yield the features of scaled `planes`, up to `max_level`. Each level smooths the sums over its own cells."""
    planes, differences = split_planes(planes)
    for plane_index, plane in enumerate(planes):
        is_lightness = plane_index == 0
        for scale in range(SCALE_COUNT):
            plane = kernels.downsample_masked(plane) if scale else plane
            cell_size = max(CELL_SIZE >> scale, 1)
            sums = kernels.compute_contrast_sums(plane, cell_size)
            if scale < FINE_SCALE_COUNT:
                yield FeatureGrid(0, apply_cell_kernel(kernels.compute_contrast_features, sums, is_lightness))
            for level, smoothed in build_gaussian_pyramid(sums, max(scale - 2, 0), max_level):
                yield FeatureGrid(level, apply_cell_kernel(kernels.compute_contrast_features, smoothed, is_lightness))
            if is_lightness and scale < FINE_SCALE_COUNT:
                sums = kernels.compute_graph_sums(plane, cell_size << GRAPH_LEVELS[0], build_graph_encoder())
                for level, smoothed in build_gaussian_pyramid(sums, GRAPH_LEVELS[0], min(GRAPH_LEVELS[-1], max_level)):
                    weights = apply_cell_kernel(kernels.solve_graph_weights, smoothed, NEURON_COUNT + 1, RIDGE_PENALTY)
                    yield FeatureGrid(level, weights)
    if backbone:
        yield FeatureGrid(1, backbone.transform(planes))
    for sums in iter_difference_sums(planes[0], differences, CELL_SIZE) if len(differences) else ():
        yield FeatureGrid(0, compute_difference_features(sums))
        for level, smoothed in build_gaussian_pyramid(sums, 0, min(MAX_DIFFERENCE_LEVEL, max_level)):
            yield FeatureGrid(level, compute_difference_features(smoothed))


def count_dense_features(plane_count: int, has_differences: bool = False) -> int:
    """Return the number of features that `compute_dense_features` yields for `plane_count` planes and no backbone."""
    contrast_grid_count = FINE_SCALE_COUNT + sum(LEVEL_COUNT - max(scale - 2, 0) for scale in range(SCALE_COUNT))
    contrast_count = LIGHTNESS_FEATURE_COUNT + COLOUR_FEATURE_COUNT * (plane_count - 1)
    graph_count = FINE_SCALE_COUNT * len(GRAPH_LEVELS) * GRAPH_FEATURE_COUNT
    difference_count = len(NEIGHBOUR_DISTANCES) * (MAX_DIFFERENCE_LEVEL + 2) * DIFFERENCE_FEATURE_COUNT
    return contrast_grid_count * contrast_count + graph_count + has_differences * difference_count


def find_graph_features(grids: Iterable[FeatureGrid]) -> np.ndarray:
    """Return which features of the dense `grids` are micro-graph weights.

    Those respond to a sensor's noise as much as to the texture, so they transfer worse to other images.
    """
    return np.concatenate([np.full(len(values), len(values) == GRAPH_FEATURE_COUNT) for _, values in grids])


@cache
def build_graph_encoder() -> np.ndarray:
    """Return the micro-graph's hidden weights, made invariant to a window's mean.

    The descriptor standardizes by the whole image, which a cell's features must not depend on.
    """
    weights = generate_hidden_weights(NEURON_COUNT).copy()
    weights[:, 1:] -= weights[:, 1:].mean(axis=1, keepdims=True)
    weights[:, 1:] *= 6 / TARGET_STD / np.linalg.norm(weights[:, 1:], axis=1, keepdims=True)
    return (weights / np.log(2)).astype(np.float32)


def build_gaussian_pyramid(values: np.ndarray, first_level: int, last_level: int) -> Iterator[FeatureGrid]:
    """Yield `values`, which are at `first_level`, blurred at each level up to `last_level` inclusive."""
    for level in range(first_level, last_level + 1):
        values = blur_grid(values if level == first_level else downsample_planes(values))
        yield FeatureGrid(level, values)


def project_features(grids: Iterable[FeatureGrid], weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Return `weights.T @ features + bias` as (output, row, column), with all `grids` interpolated to level 0.

    Both steps are linear, so each grid is projected at its own level, where it has fewer cells, and is then released.
    """
    sums, shapes, offset = dict[int, np.ndarray](), {}, 0
    for level, values in grids:
        flat, shapes[level] = _flatten_cells(values), values.shape[1:]
        if level not in sums:
            sums[level] = np.full((len(bias), flat.shape[1]), 0 if level else bias[:, None], np.float32)
        add_projection(weights[offset : offset + len(flat)], flat, sums[level])
        offset += len(flat)
    if offset != len(weights):
        raise ValueError(f"weights has {len(weights)} rows, but the grids have {offset} features")
    max_level = max(sums)
    total = _unflatten_cells(sums.pop(max_level), *shapes[max_level])
    for level in reversed(range(max_level)):
        add_upsampled(total, total := _unflatten_cells(sums.pop(level), *shapes[level]))
    return total


def sample_features(grids: Sequence[FeatureGrid], cell_indices: np.ndarray) -> np.ndarray:
    """Return (cell, feature) for `cell_indices`, which count the cells of level 0 in row-major order."""
    samples, offset = np.empty((len(cell_indices), sum(len(grid.values) for grid in grids)), np.float32), 0
    for level, values in grids:
        for start in range(0, len(values), SAMPLING_BATCH_SIZE):
            batch = upsample_grid(values[start : start + SAMPLING_BATCH_SIZE], level)
            gather_cells(batch.reshape(len(batch), -1), cell_indices, samples, offset + start)
        offset += len(values)
    return samples


def upsample_grid(values: np.ndarray, level: int) -> np.ndarray:
    """Return (channel, row, column) `values`, which are at `level`, interpolated to level 0."""
    for _ in range(level):
        coarse, values = values, np.zeros(np.multiply(values.shape, (1, 2, 2)), np.float32)
        add_upsampled(coarse, values)
    return values


def compute_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the probabilities of (class, row, column) `logits`, which may be overwritten."""
    apply_softmax(flat := _flatten_cells(logits))
    return _unflatten_cells(flat, *logits.shape[1:])


def apply_cell_kernel(kernel: Callable[..., np.ndarray], values: np.ndarray, *arguments: object) -> np.ndarray:
    """Apply a `kernel` that takes and returns (channel, cell) to `values` of (channel, row, column)."""
    return _unflatten_cells(kernel(_flatten_cells(values), *arguments), *values.shape[1:])


def pad_to_multiple(array: np.ndarray, multiple: int, fill_value: float) -> np.ndarray:
    """Return a copy of `array` whose last two axes are padded at the end to a `multiple`."""
    *batch_shape, height, width = array.shape
    padded = np.full((*batch_shape, height + -height % multiple, width + -width % multiple), fill_value, array.dtype)
    padded[..., :height, :width] = array
    return padded


def _flatten_cells(values: np.ndarray) -> np.ndarray:
    """Return `values` as (channel, cell), padded with zeros to fill the kernels' last SIMD vector."""
    flat = values.reshape(len(values), -1)
    padding = -flat.shape[1] % LANE_COUNT
    return np.hstack([flat, np.zeros((len(flat), padding), np.float32)]) if padding else flat


def _unflatten_cells(flat: np.ndarray, row_count: int, column_count: int) -> np.ndarray:
    return np.ascontiguousarray(flat[:, : row_count * column_count]).reshape(-1, row_count, column_count)
