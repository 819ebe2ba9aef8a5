"""The slices of volumes that training reads: which ones, and their addresses."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..config.options import ReadOptions
from ..images.chunk_grid import ChunkGrid
from ..images.image import Picture
from .annotations import TRANSPARENT, Annotation
from .annotations.statistics import MAX_CLASSES
from .volume_reader import VolumeReader
from .volume_slices import VolumeHeader

SURVEY_GRID = ChunkGrid(2048)
# Of one volume. Strokes across the slices, and full labels, annotate many that are nearly duplicates.
MAX_UNSAMPLED_SLICES, MAX_SAMPLED_SLICES, MIN_SAMPLED_SLICES = 32, 16, 4
MAX_TOTAL_SLICES = 512  # of all volumes, unless they are too many for MIN_SAMPLED_SLICES


@dataclass(frozen=True, eq=False)
class VolumeInput:
    """The arguments of a `VolumeReader`, which is opened on demand. Only the latest one stays open."""

    image: Any
    options: ReadOptions
    annotation: Any = None

    def open(self) -> VolumeReader:
        return _open_reader(self)


@lru_cache(maxsize=1)
def _open_reader(volume: VolumeInput) -> VolumeReader:
    return VolumeReader(volume.image, volume.options, volume.annotation)


@contextmanager
def release_volumes() -> Iterator[None]:
    """Close the volume that the latest `VolumeInput` opened, at the end of a block or a decorated function."""
    try:
        yield
    finally:
        _open_reader.cache_clear()


class VolumeSlice(NamedTuple):
    """The slice at `slice_index` of `volume`, which has `header`."""

    volume: VolumeInput
    header: VolumeHeader
    slice_index: int

    def get_picture(self, pixel_size: float | None = None, slice_spacing: float | None = None) -> Picture:
        """Return the slice, with its differences for a model that has this `pixel_size` and a `slice_spacing`."""
        offsets = self.header.compute_offsets(pixel_size, slice_spacing)
        return self.volume.open().slices.get_slice(self.slice_index, offsets)


def compute_median_spacing(slices: Sequence[VolumeSlice], pixel_size: float | None) -> float | None:
    """Return the `slice_spacing` of a model of `slices`, in pixels of `pixel_size` metres; None if there are none."""
    spacings = [item.header.compute_slice_spacing(pixel_size) or 1 for item in slices]
    return float(np.quantile(spacings, 0.5, method="lower")) if spacings else None


def select_annotated_slices(volume: VolumeInput, volume_count: int) -> list[VolumeSlice]:
    """Return the annotated slices of `volume`, which is one of `volume_count`; or if they are many, a sample."""
    reader, counts = volume.open(), list[Counter[int]]()
    for index in range(reader.header.shape[0]):
        with reader.open_annotation(index) as annotation:
            counts.append(_count_labels(annotation))
    totals = sum(counts, Counter[int]())
    canvas_label = max(totals, key=totals.__getitem__)
    canvas_slice_count = sum(slice_counts.keys() == {canvas_label} for slice_counts in counts)
    blank_labels = {0, TRANSPARENT} | ({canvas_label} if 2 * canvas_slice_count > len(counts) else set())
    if not (labels := [label for label, _ in totals.most_common(MAX_CLASSES + 2) if label not in blank_labels]):
        return []
    pixel_counts = np.array([[slice_counts[label] for slice_counts in counts] for label in labels])
    indices = np.flatnonzero(pixel_counts.any(axis=0)).tolist()
    quota = max(MAX_TOTAL_SLICES // volume_count, MIN_SAMPLED_SLICES)
    if len(indices) > min(quota, MAX_UNSAMPLED_SLICES):
        indices = sample_slices(pixel_counts, max(min(quota, MAX_SAMPLED_SLICES), len(labels)))
    return [VolumeSlice(volume, reader.header, index) for index in indices]


def select_even_slices(volume: VolumeInput, max_count: int, max_pixels: int) -> list[VolumeSlice]:
    """Return evenly spaced slices of `volume`, within `max_count` and `max_pixels`, but at least MIN_SAMPLED_SLICES."""
    reader = volume.open()
    picture = reader.slices.picture
    count = max(min(max_count, max_pixels // (picture.height * picture.width)), MIN_SAMPLED_SLICES)
    indices = np.unique(np.linspace(picture.slices[0], picture.slices[-1], count).round().astype(int))
    return [VolumeSlice(volume, reader.header, index) for index in indices.tolist()]


def _count_labels(annotation: Annotation) -> Counter[int]:
    counts = Counter[int]()
    for chunk in SURVEY_GRID.split_image(annotation.shape):
        labels = annotation.read_labels(chunk.core).ravel()
        run_starts = np.flatnonzero(np.append(True, labels[1:] != labels[:-1]))  # far fewer than pixels
        values, inverse = np.unique(labels[run_starts], return_inverse=True)
        sums = np.bincount(inverse, np.diff(run_starts, append=len(labels))).astype(np.int64)
        counts.update(dict(zip(values.tolist(), sums.tolist(), strict=True)))
    return counts


def sample_slices(pixel_counts: np.ndarray, count: int) -> list[int]:
    """Return up to `count` slices from their (label, slice) `pixel_counts`, in ascending order.

    The labels take turns. Each picks the slice that best combines many of its pixels with a distance from the slices
    that already show it. So a painted slice is preferred to those that a stroke merely crosses.
    """
    positions, selected = np.arange(pixel_counts.shape[1]), set[int]()
    distances = np.full(pixel_counts.shape, len(positions))
    for turn in range(count * len(pixel_counts)):
        label_index = turn % len(pixel_counts)
        scores = pixel_counts[label_index] * distances[label_index]
        if scores.any() and len(selected) < count:
            selected.add(index := int(scores.argmax()))
            is_shown = pixel_counts[:, index] > 0
            distances[is_shown] = np.minimum(distances[is_shown], np.abs(positions - index))
    return sorted(selected)
