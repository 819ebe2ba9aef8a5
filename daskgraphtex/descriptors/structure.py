"""Rotation-invariant statistics of local shape and colour at five scales."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import combinations, pairwise
from typing import Any

import numpy as np
from scipy.ndimage import minimum_filter

from ..errors import EmptyMaskError
from ..images.arrays import to_picture
from ..images.image import Picture, Strip, clip_levels
from ..kernels import structure as kernels
from ..kernels.cpu import compute_opponent_planes
from ..kernels.structure import COLOUR_INVARIANTS, EDGE, EDGE_AXIS, EDGE_CROSS, RESPONSE_COUNT, SHAPE_INVARIANTS
from .base import Descriptor
from .multiscale import FROM_RGB, TO_RGB, compute_matrix_log
from .sections import require_windows

BLOCKS = ("shape", "colour")
SCALE_COUNT, COVARIANCE_SCALE_COUNT, NEURON_SCALE_COUNT, NEURON_COUNT = 5, 2, 3, 128
FINER_SCALE_COUNT = 2  # each scale also takes `INHERITED_INVARIANTS` from this many finer ones
INHERITED_INVARIANTS = ("edge", "axis", "cross", "spot", "line", "bright_line")
INHERITED_ROWS = [1 + SHAPE_INVARIANTS.index(name) for name in INHERITED_INVARIANTS]
DIRECTION_ROWS = {"axis": EDGE_AXIS, "cross": EDGE_CROSS}
MAX_TILE_SIDE = 512
POSITION_BATCH_SIZE = 2048  # their activations fit in the CPU cache
_get_lower_triangle = cache(np.tril_indices)


class Structure(Descriptor):
    """The distribution of edges, lines, spots and colours, at five scales and regardless of their direction.

    It needs no pretrained weights. Rotations by 90° and reflections have the same features.
    The block `shape` is invariant to hue and brightness, and `colour` depends on both.

    >>> image = np.random.default_rng(0).integers(0, 256, (64, 48, 3), dtype=np.uint8)
    >>> original, rotated = Structure().transform([image, np.rot90(image)])
    >>> bool(np.allclose(original, rotated, atol=1e-4))
    True
    """

    kind = "structure"
    needs_brightness = True
    summary_blocks = ("colour",)

    def feature_names(self) -> list[str]:
        names, scales = [], range(SCALE_COUNT)
        for block in BLOCKS:
            names += [f"{block}.{scale}.{name}" for scale in scales for name in _MeasureSums(block, scale).list_names()]
            invariants = SHAPE_INVARIANTS if block == "shape" else ("contrast", *COLOUR_INVARIANTS)
            names += [f"{block}.{scale}.overall.{name}" for name in invariants for scale in scales]
            if block == "shape":
                names += [f"shape.{i}.with{j}.{name}" for name in DIRECTION_ROWS for i, j in combinations(scales, 2)]
        return names

    def estimate_seconds(self, pixel_count: Any) -> Any:
        return 9e-4 + 7e-8 * pixel_count

    def compile(self) -> None:
        self.describe(to_picture(np.zeros((8, 8, 3), np.uint8)))

    def describe(self, picture: Picture) -> np.ndarray:
        shape_sums, colour_sums = ([_MeasureSums(block, scale) for scale in range(SCALE_COUNT)] for block in BLOCKS)
        totals = np.zeros((SCALE_COUNT, RESPONSE_COUNT + 1))
        for tile in _iter_tiles(picture):
            for scale, (responses, planes, response_sums) in enumerate(_iter_scales(tile)):
                totals[scale] += response_sums
                if planes.size:
                    shape_measures, colour_measures = _compute_local_measures(responses, planes)
                    shape_sums[scale].add(shape_measures)
                    colour_sums[scale].add(colour_measures)
        require_windows(totals[0, -1])
        means = np.ascontiguousarray((totals[:, :-1] / np.maximum(totals[:, -1:], 1e-9)).T, np.float32)
        (contrast, *invariants), (fine, coarse) = kernels.compute_invariants(means), np.triu_indices(SCALE_COUNT, 1)
        features = [sums.compute_features() for sums in shape_sums] + invariants[: len(SHAPE_INVARIANTS)]
        features += [_compute_agreement(means[:, fine], means[:, coarse], row) for row in DIRECTION_ROWS.values()]
        features += [sums.compute_features() for sums in colour_sums]
        features += [np.log(contrast), *invariants[len(SHAPE_INVARIANTS) :]]
        return np.concatenate(features).round(7)  # or a classifier would scale up the rounding errors of zeros


class _MeasureSums:
    """The running sums of the local measures of one `block` at one `scale`."""

    def __init__(self, block: str, scale: int) -> None:
        self.block, self.scale, measure_count = block, scale, len(_list_measures(block, scale))
        self.count, self.sums, self.products = 0, np.zeros(measure_count), np.zeros((measure_count, measure_count))
        self.activations = np.zeros(NEURON_COUNT if scale < NEURON_SCALE_COUNT else 0)
        self.pairs = _get_lower_triangle(measure_count if scale < COVARIANCE_SCALE_COUNT else 0)

    def add(self, measures: np.ndarray) -> None:
        """Add `measures`, of shape (measures, positions)."""
        for start in range(0, measures.shape[1], POSITION_BATCH_SIZE):
            batch = measures[:, start : start + POSITION_BATCH_SIZE]
            float64_batch = batch.astype(np.float64)
            self.count += batch.shape[1]
            self.sums += float64_batch.sum(axis=1)
            self.products += float64_batch @ float64_batch.T
            if len(self.activations):
                weights, thresholds = _draw_neurons(self.block, self.scale)
                kernels.add_rectified(weights @ batch, thresholds, self.activations)

    def list_names(self) -> list[str]:
        """Return the names of the values of `compute_features`."""
        names = [f"{moment}.{name}" for moment in ("mean", "spread") for name in _list_measures(self.block, self.scale)]
        names += [f"covariance.{i}.{j}" for i, j in zip(*self.pairs, strict=True)]
        return names + [f"neuron.{i}" for i in range(len(self.activations))]

    def compute_features(self) -> np.ndarray:
        mean = self.sums / (count := max(self.count, 1))
        covariance = self.products / count - np.outer(mean, mean)
        logs = compute_matrix_log(covariance)[self.pairs] if self.scale < COVARIANCE_SCALE_COUNT else np.empty(0)
        return np.concatenate([mean, np.sqrt(covariance.diagonal() + 0.01), logs, np.sqrt(self.activations / count)])


def _iter_tiles(picture: Picture) -> Iterator[Strip]:
    """Yield tiles of at most `MAX_TILE_SIDE` pixels a side. They are equal in size, so that none is very narrow."""
    sides = picture.height, picture.width
    row_edges, column_edges = (np.linspace(0, side, -(-side // MAX_TILE_SIDE) + 1).astype(int) for side in sides)
    for top, bottom in pairwise(row_edges):
        with suppress(EmptyMaskError):
            pixels, mask = clip_levels(picture.crop(top, 0, bottom - top, picture.width).whole())
            for left, right in pairwise(column_edges):
                yield Strip(pixels[:, left:right], None if mask is None else mask[:, left:right])


def _iter_scales(tile: Strip) -> Iterator[tuple[list[np.ndarray], np.ndarray, np.ndarray]]:
    """Yield three values for each scale of `tile`.

    They are the pooled responses of the finer scales and of this one, each of shape (responses, positions); the colour
    planes at those positions; and the sums of this scale's responses, followed by their total weight. Under a mask,
    every map is pooled together with its weight and then divided by it, so the outside has no effect.
    """
    pixels = np.broadcast_to(tile.pixels, (*tile.pixels.shape[:2], 3))
    planes = compute_opponent_planes(np.require(pixels, requirements=["C", "W"]))
    coverage, pooled = None if tile.inside is None else tile.inside.astype(np.float32), list[np.ndarray]()
    for _ in range(SCALE_COUNT):
        responses = kernels.compute_responses(planes)
        if coverage is not None:
            responses = _apply_weight(responses, minimum_filter(coverage > 0.5, 3, mode="nearest"))
        pooled = [kernels.pool_maps(maps) for maps in (*pooled[-FINER_SCALE_COUNT:], responses)]
        flattened = [maps.reshape(len(maps), -1) for maps in pooled]
        sums = flattened[-1].sum(axis=1)
        if coverage is None:
            planes = kernels.pool_maps(planes)
            yield flattened, planes.reshape(3, -1), np.append(sums, flattened[-1].shape[1])
        else:
            weighted, weights = kernels.pool_maps(_apply_weight(planes, coverage)), flattened[-1][-1]
            planes, coverage, is_kept = _remove_weight(weighted), weighted[-1], weights > weights.max() / 2
            kept_responses = [_remove_weight(maps.compress(is_kept, 1)) for maps in flattened]
            yield kept_responses, planes.reshape(3, -1)[:, is_kept], sums


def _apply_weight(maps: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Multiply `maps` by `weight`, and append it as a further map."""
    return np.concatenate([maps * weight, weight[None]], dtype=np.float32)


def _remove_weight(maps: np.ndarray) -> np.ndarray:
    return maps[:-1] / np.maximum(maps[-1], np.float32(1e-9))


def _list_measures(block: str, scale: int) -> list[str]:
    """Return the names of the rows that `_compute_local_measures` gives for `block`."""
    if block == "colour":
        return ["light", "redgreen", "yellowblue", "contrast", *COLOUR_INVARIANTS, "edge", "axis"]
    finer_scales, names = range(max(scale - FINER_SCALE_COUNT, 0), scale), ("contrast", *INHERITED_INVARIANTS, "with")
    return ["light", "contrast", *SHAPE_INVARIANTS, *(f"{name}{i}" for i in finer_scales for name in names)]


def _compute_local_measures(responses: list[np.ndarray], planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the shape and colour measures as arrays of shape (measures, positions), each scaled to the order of 1."""
    *finer_invariants, invariants = map(kernels.compute_invariants, responses)
    light, *hues = FROM_RGB @ np.log(np.maximum(TO_RGB @ planes, 0) + 4)
    contrast, colour_start = np.log(invariants[0]), 1 + len(SHAPE_INVARIANTS)
    shape = [5 * (light - light.mean()), 2 * (contrast - contrast.mean()), invariants[1:colour_start]]
    for finer, finer_responses in zip(finer_invariants, responses, strict=False):
        agreement = _compute_agreement(finer_responses, responses[-1], EDGE_AXIS)
        shape += [3 * (np.log(finer[0]) - contrast), 1.3 * finer[INHERITED_ROWS], agreement]
    colour = [3.5 * (light - 4.5), 10 * hues[0], 10 * hues[1], 1.2 * (contrast - 2), invariants[colour_start:]]
    return np.vstack(shape, dtype=np.float32), np.vstack([*colour, invariants[1:3]], dtype=np.float32)


def _compute_agreement(fine: np.ndarray, coarse: np.ndarray, row: int) -> np.ndarray:
    """Return the normalised dot product of two scales' edge directions, which are the responses `row` and `row` + 1."""
    product = fine[row] * coarse[row] + fine[row + 1] * coarse[row + 1]
    return 4 * product / ((fine[EDGE] + 0.15) * (coarse[EDGE] + 0.15))


@cache
def _draw_neurons(block: str, scale: int) -> tuple[np.ndarray, np.ndarray]:
    """Return sparse random weights of norm 1, and thresholds. `RandomState` has one stream in every NumPy release."""
    random, input_count = np.random.RandomState(2 * scale + (block == "colour")), len(_list_measures(block, scale))
    weights = random.normal(size=(shape := (NEURON_COUNT, input_count))) * (random.uniform(size=shape) < 0.35)
    weights[np.arange(NEURON_COUNT), np.arange(NEURON_COUNT) % input_count] += random.choice([-1, 1], NEURON_COUNT)
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    return weights.astype(np.float32), random.uniform(0, 1.2, NEURON_COUNT).astype(np.float32)
