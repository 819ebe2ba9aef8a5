"""The geometry of an annotation's labels: their areas and widths, and which ones only lie between others."""

import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from itertools import combinations_with_replacement, permutations
from typing import Self

import numpy as np

from .labels import TRANSPARENT, get_label_vector

MAX_CLASSES = 64
MIN_SEPARATING_FRACTION = 0.6
MAX_BLEND_WIDTH, MAX_RAMP_WIDTH, MIN_RAMP_LABELS = 1.6, 4, 8  # widths are in pixels
MAX_RAMP_END_WIDTH, MAX_RAMP_END_DISTANCE = 16, 6  # a ramp flattens towards its ends
MAX_OVERSHOOT = 0.2  # of the distance between two labels, as bicubic and Lanczos filters ring
MIN_THIN_CLASS_FRACTION = 0.02  # of the pixels of all thin labels; blends of three classes are rarer
MIN_RAMP_CLASS_FRACTION = 0.004  # the same among the many labels of a ramp


@dataclass
class LabelStatistics:
    """Counts by label, from the runs of equal labels along rows and columns.

    Attributes
    ----------
    pixel_counts, edge_counts : the area, and the length of the border with other labels.
    run_counts, separating_counts : the runs that end at other labels on both sides, and those where these differ.
    """

    pixel_counts: Counter[int] = field(default_factory=Counter)
    edge_counts: Counter[int] = field(default_factory=Counter)
    run_counts: Counter[int] = field(default_factory=Counter)
    separating_counts: Counter[int] = field(default_factory=Counter)

    @classmethod
    def from_labels(cls, labels: np.ndarray) -> Self:
        statistics = cls()
        for lines in (labels.T, labels):
            is_start = np.ones(lines.shape, bool)
            np.not_equal(lines[:, 1:], lines[:, :-1], out=is_start[:, 1:])
            starts, run_labels = np.flatnonzero(is_start), lines[is_start]
            has_previous = starts % lines.shape[1] > 0
            has_next = np.roll(has_previous, -1)
            is_separating = has_previous & has_next & (np.roll(run_labels, 1) != np.roll(run_labels, -1))
            unique_labels, inverse = np.unique(run_labels, return_inverse=True)
            for counts, weights in (
                (statistics.pixel_counts, np.diff(starts, append=lines.size) * (lines is labels)),
                (statistics.edge_counts, has_previous.astype(int) + has_next),
                (statistics.run_counts, has_previous & has_next),
                (statistics.separating_counts, is_separating),
            ):
                sums = np.bincount(inverse, weights).astype(np.int64)
                counts.update(dict(zip(unique_labels.tolist(), sums.tolist(), strict=True)))
        return statistics

    def add(self, other: LabelStatistics, convert_label: Callable[[int], int] = int) -> None:
        """Add the counts of `other`, each under the label that `convert_label` gives."""
        for name in (counts.name for counts in fields(self)):
            for label, count in getattr(other, name).items():
                getattr(self, name)[convert_label(label)] += count

    def get_fraction(self, label: int) -> float:
        """Return the fraction of the pixels that have `label`, among those that are not TRANSPARENT."""
        return self.pixel_counts[label] / max(self.pixel_counts.total() - self.pixel_counts[TRANSPARENT], 1)

    def get_width(self, label: int) -> float:
        """Return twice the area of `label` over its perimeter, which for a band is its width in pixels."""
        return 2 * self.pixel_counts[label] / max(self.edge_counts[label], 1)

    def is_border(self, label: int, max_width: float) -> bool:
        """Return whether `label` forms thin bands between two other labels. A crack has one label on both sides."""
        is_separating = self.separating_counts[label] >= MIN_SEPARATING_FRACTION * self.run_counts[label]
        return is_separating and self.get_width(label) <= max_width

    def get_contact_fraction(self, label: int) -> float:
        """Return the fraction of all borders that lie between two labels other than `label`."""
        return 1 - 2 * self.edge_counts[label] / max(self.edge_counts.total(), 1)

    def find_blended_labels(self, class_labels: Collection[int] = ()) -> set[int]:
        """Return the labels that resampling or anti-aliasing made: borders whose values lie between two others.

        `class_labels` are known to be no blends.
        """
        labels = self.pixel_counts.keys() - {TRANSPARENT}
        blends = {label for label in labels if self.is_border(label, MAX_BLEND_WIDTH) and self.run_counts[label]}
        min_fraction = MIN_THIN_CLASS_FRACTION
        if len(blends) >= MIN_RAMP_LABELS:
            min_fraction = MIN_RAMP_CLASS_FRACTION
            blends = {label for label in labels if self.get_width(label) <= MAX_RAMP_WIDTH}
            blends |= self._find_ramp_ends(labels - blends)
        blends -= {*class_labels}
        min_count = min_fraction * sum(self.pixel_counts[label] for label in blends)
        while frequent_blends := sorted(label for label in blends if self.pixel_counts[label] >= min_count):
            if len(labels - blends) > MAX_CLASSES:
                break
            distances = _compute_blend_distances(frequent_blends, labels - blends)
            if not distances.any():
                break
            blends.remove(frequent_blends[distances.argmax()])  # a thin class
        return blends

    def _find_ramp_ends(self, labels: set[int]) -> set[int]:
        """Return those of `labels` that are borders, and nearly equal to a more common one."""
        return {
            label
            for label, other in permutations(labels if len(labels) <= 4 * MAX_CLASSES else (), 2)
            if self.pixel_counts[label] < self.pixel_counts[other]
            and self.is_border(label, MAX_RAMP_END_WIDTH)
            and math.dist(get_label_vector(label), get_label_vector(other)) <= MAX_RAMP_END_DISTANCE
        }


def _compute_blend_distances(labels: list[int], pure_labels: set[int]) -> np.ndarray:
    """Return the distance of each of `labels` from the nearest blend of two `pure_labels`, less MAX_OVERSHOOT."""
    points, distances = np.array(list(map(get_label_vector, labels)), float), np.full(len(labels), np.inf)
    for start, end in combinations_with_replacement(np.array(list(map(get_label_vector, pure_labels)), float), 2):
        length = np.linalg.norm(end - start)
        weights = ((points - start) @ (end - start) / (length**2 or 1)).clip(0, 1)
        residuals = np.linalg.norm(points - start - weights[:, None] * (end - start), axis=1)
        distances = np.minimum(distances, residuals - MAX_OVERSHOOT * length)
    return distances.clip(min=0)
