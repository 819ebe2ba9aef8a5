"""Training noise along the directions in which features shift when an image is saved with larger pixels.

A perceptron that is trained with it prefers the features that downsampling preserves, whichever filter was used, so
its fractions depend little on the pixel size.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from ..kernels.cpu import downsample_planes
from .augmentation import COARSE_FACTOR_RANGE, DOWNSAMPLING_FILTERS, reduce_resolution
from .features import LEVEL_COUNT, MAX_CELL_SIZE, FeatureGrid, compute_dense_features
from .segmenter import Perceptron, compute_context_features
from .training_set import TrainingPatch

CROP_COUNT, CROP_SIZE, NOISE_ROW_COUNT = 48, 4 * MAX_CELL_SIZE, 2048
# For the first and second perceptrons, in multiples of the measured shifts. Strokes omit the ambiguous regions, which
# shift most, so they need more noise than full labels.
STROKE_NOISE_STDS, FULL_LABEL_NOISE_STDS = (4, 10), (2, 4)


class _Crop(NamedTuple):
    planes: np.ndarray
    grids: list[FeatureGrid]  # the dense features of `planes`


class ResolutionNoise:
    """Measures the shifts on CROP_COUNT random crops of `patches`, each paired with a downsampled copy."""

    def __init__(self, patches: Sequence[TrainingPatch], has_strokes: bool) -> None:
        self.local_std, self.context_std = STROKE_NOISE_STDS if has_strokes else FULL_LABEL_NOISE_STDS
        self.rng, self.pairs = np.random.default_rng(0), list[list[_Crop]]()
        patches = [patch for patch in patches if patch.classes.any()]
        for method in islice(cycle(DOWNSAMPLING_FILTERS), CROP_COUNT):
            original = self._sample_crop(patches[self.rng.integers(len(patches))])
            coarse = reduce_resolution(original, self.rng.uniform(*COARSE_FACTOR_RANGE), method)
            original[np.isnan(coarse)] = np.nan  # the filters dilate the mask
            self.pairs.append([_Crop(crop, list(compute_dense_features(crop))) for crop in (original, coarse)])

    def sample_local_noise(self) -> np.ndarray:
        """Return (row, feature) noise for the first perceptron."""
        return self.local_std * self._sample_shifts(lambda crop: crop.grids)

    def sample_context_noise(self, local_stage: Perceptron) -> np.ndarray:
        """Return (row, feature) noise for a large model's second perceptron, whose first is `local_stage`."""
        return self.context_std * self._sample_shifts(
            lambda crop: compute_context_features(local_stage, crop.grids, crop.planes, pools_units=True)
        )

    def _sample_crop(self, patch: TrainingPatch) -> np.ndarray:
        """Return a copy of at most CROP_SIZE pixels a side of `patch.planes`, around a random annotated pixel."""
        shape = patch.classes.shape
        centre = np.unravel_index(self.rng.choice(np.flatnonzero(patch.classes)), shape)
        top, left = (np.minimum(np.add(centre, CROP_SIZE // 2), shape) - CROP_SIZE).clip(0)
        return patch.planes[:, top : top + CROP_SIZE, left : left + CROP_SIZE].copy()

    def _sample_shifts(self, compute_grids: Callable[[_Crop], Iterable[FeatureGrid]]) -> np.ndarray:
        """Return NOISE_ROW_COUNT random shifts of the features, each times a standard normal factor."""
        shifts = np.vstack(
            [
                _average_grids(compute_grids(coarse)) - _average_grids(compute_grids(original))
                for original, coarse in self.pairs
            ]
        )
        return self.rng.choice(shifts, NOISE_ROW_COUNT) * self.rng.standard_normal((NOISE_ROW_COUNT, 1), np.float32)


def _average_grids(grids: Iterable[FeatureGrid]) -> np.ndarray:
    """Return (cell, feature): the means of `grids` in cells of MAX_CELL_SIZE pixels.

    The shifts of smaller cells are mostly random. They cancel in a fraction, and as noise they cost accuracy.
    """
    means = []
    for level, values in grids:
        for _ in range(level, LEVEL_COUNT - 1):
            values = downsample_planes(values)
        means.append(values.reshape(len(values), -1))
    return np.vstack(means).T
