"""The overlapping chunk grid: an image is split into disjoint cores, and each core is read with a halo around it."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np


class PixelBox(NamedTuple):
    """A rectangle of pixels, in the coordinates of its image."""

    rows: range
    columns: range

    @classmethod
    def from_shape(cls, shape: tuple[int, ...]) -> PixelBox:
        """Return the box of a whole image whose `shape` starts with (height, width)."""
        return cls(range(shape[0]), range(shape[1]))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def pixel_count(self) -> int:
        return len(self.rows) * len(self.columns)

    @property
    def origin(self) -> tuple[int, int]:
        return self.rows.start, self.columns.start

    def intersect(self, other: PixelBox) -> PixelBox:
        """Return the pixels that are in both boxes. If there are none, its `pixel_count` is 0."""
        return PixelBox(*(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(self, other, strict=True)))

    def to_slices(self, origin: tuple[int, int] = (0, 0)) -> tuple[slice, slice]:
        """Return this box's index in an array whose first pixel is at `origin`, which is (y, x) in the image."""
        (rows, columns), (top, left) = self, origin
        return slice(rows.start - top, rows.stop - top), slice(columns.start - left, columns.stop - left)


class ImageChunk(NamedTuple):
    """One chunk of an image: the `core` that it is responsible for, and the `padded` box that must be read for it."""

    core: PixelBox
    padded: PixelBox  # the core and its halo, clipped to the image

    def trim_halo(self, array: np.ndarray) -> np.ndarray:
        """Return the core of `array`, whose first two axes cover `padded`."""
        return array[self.core.to_slices(self.padded.origin)]


@dataclass(frozen=True)
class ChunkGrid:
    """How images are split into overlapping chunks. All attributes are in pixels.

    Attributes
    ----------
    chunk_size : the side of a core, before it is rounded up to `alignment`. Cores at the far edges are smaller.
    halo : how far beyond its core a chunk is read, on each side.
    alignment : every core and every padded box starts at a multiple of this, so that a computation on a grid of cells
        has the same cells in a chunk as in the whole image.
    """

    chunk_size: int
    halo: int = 0
    alignment: int = 1

    @property
    def stride(self) -> int:
        """The distance between the starts of adjacent cores."""
        return self.chunk_size + -self.chunk_size % self.alignment

    def split_axis(self, extent: range) -> list[range]:
        """Return the cores that partition `extent`, in order."""
        return [extent[start : start + self.stride] for start in range(0, len(extent), self.stride)]

    def add_halo(self, core: range, extent: range) -> range:
        """Return `core` with its halo, clipped to `extent`. Its start is aligned relative to `extent.start`."""
        start = max(core.start - extent.start - self.halo, 0)
        return extent[start - start % self.alignment : core.stop - extent.start + self.halo]

    def split_image(self, shape: tuple[int, ...]) -> list[ImageChunk]:
        """Return the chunks of an image whose `shape` starts with (height, width), in row-major order."""
        image = PixelBox.from_shape(shape)
        cores = (PixelBox(*spans) for spans in product(*map(self.split_axis, image)))
        return [ImageChunk(core, PixelBox(*map(self.add_halo, core, image, strict=True))) for core in cores]

    def compute_dask_chunks(self, length: int) -> tuple[int, ...]:
        """Return the chunk sizes of an axis of `length` pixels, for `dask.array.map_overlap`.

        Dask takes a halo from the adjacent chunk alone, so a last core shorter than `halo` joins the one before it.
        """
        full_count = max((length - max(self.halo, 1)) // self.stride, 0)
        return (*[self.stride] * full_count, length - self.stride * full_count)
