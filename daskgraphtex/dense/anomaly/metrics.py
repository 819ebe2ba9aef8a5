"""Metrics of detection: image AUROC, and pixel AUROC and AUPRO from histograms that can be summed."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import ndimage

BINS_PER_OCTAVE, OCTAVE_COUNT = 32, 24  # the bins are centred on a score of 1; a score beyond them is in the outermost
BIN_COUNT = BINS_PER_OCTAVE * OCTAVE_COUNT
MAX_FALSE_POSITIVE_RATE = 0.3  # the limit of AUPRO's integral, as in MVTec AD


def compute_image_auroc(scores: ArrayLike, is_defective: ArrayLike) -> float:
    """Return the probability that a defective image scores above a good one, with ties as half; NaN without both."""
    ranks, labels = np.unique(scores, return_inverse=True)[1], np.asarray(is_defective, bool)
    good_counts, defective_counts = (np.bincount(ranks[mask], minlength=len(ranks)) for mask in (~labels, labels))
    return _integrate_curve(good_counts, defective_counts, 1)


def compute_region_weights(truth: np.ndarray) -> np.ndarray:
    """Return 1 / area for each pixel of a defect in the boolean `truth`, and 0 elsewhere. Diagonal pixels connect."""
    regions = ndimage.label(truth, np.ones((3, 3)))[0]
    weights = 1 / np.maximum(np.bincount(regions.ravel()), 1)
    weights[0] = 0
    return weights.astype(np.float32)[regions]


@dataclass(frozen=True, eq=False)
class ScoreHistograms:
    """The histograms of pixels' scores. Those of chunks and of images add with `+`, and `ScoreHistograms()` is empty.

    `counts` is (3, BIN_COUNT): the good pixels, the defective pixels, and the defective pixels' region weights.
    """

    counts: np.ndarray = field(default_factory=lambda: np.zeros((3, BIN_COUNT)))

    @classmethod
    def from_heat_map(cls, heat_map: np.ndarray, region_weights: np.ndarray | None = None) -> Self:
        """Count the pixels of `heat_map`, except the masked ones, which are 0 or NaN.

        `region_weights` is the same window of `compute_region_weights` for the whole image, or None for a good image.
        """
        is_valid = heat_map > 0
        bins = np.floor(np.log2(heat_map[is_valid]) * BINS_PER_OCTAVE + BIN_COUNT // 2)
        bins = bins.clip(0, BIN_COUNT - 1).astype(np.intp)
        counts = np.zeros((3, BIN_COUNT))
        if region_weights is not None:
            weights = region_weights[is_valid]
            counts[1] = np.bincount(bins[weights > 0], minlength=BIN_COUNT)
            counts[2] = np.bincount(bins[weights > 0], weights[weights > 0], BIN_COUNT)
        counts[0] = np.bincount(bins, minlength=BIN_COUNT) - counts[1]
        return cls(counts)

    @classmethod
    def from_json(cls, rows: list[list[float]]) -> Self:
        """Invert `to_json`."""
        counts, table = np.zeros((3, BIN_COUNT)), np.reshape(rows, (-1, 4))
        counts[:, table[:, 0].astype(int)] = table[:, 1:].T
        return cls(counts)

    def to_json(self) -> list[list[float]]:
        """Return the index and the three counts of each bin that is not empty."""
        return [
            [index, int(good), int(defective), weight]
            for index, (good, defective, weight) in enumerate(self.counts.T.tolist())
            if good or defective
        ]

    def __add__(self, other: Self) -> Self:
        return type(self)(self.counts + other.counts)

    @property
    def pixel_auroc(self) -> float:
        """The probability that a defective pixel scores above a good one, or NaN without both."""
        return _integrate_curve(self.counts[0], self.counts[1], 1)

    @property
    def aupro(self) -> float:
        """The mean detected fraction of a defect region, averaged over false-positive rates of 0 to 0.3; or NaN."""
        return _integrate_curve(self.counts[0], self.counts[2], MAX_FALSE_POSITIVE_RATE)


def _integrate_curve(negatives: np.ndarray, positives: np.ndarray, max_rate: float) -> float:
    """Return the mean height of the ROC curve of two histograms, up to a false-positive rate of `max_rate`."""
    if not negatives.any() or not positives.any():
        return math.nan
    x, y = (np.concatenate([[0], np.cumsum(counts[::-1]) / counts.sum()]) for counts in (negatives, positives))
    end = min(int(np.searchsorted(x, max_rate)), len(x) - 1)  # the first point at or beyond the limit
    last_height = np.interp(max_rate, x[end - 1 : end + 1], y[end - 1 : end + 1])
    return float(np.trapezoid([*y[:end], last_height], [*x[:end], max_rate]) / max_rate)
