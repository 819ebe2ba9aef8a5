"""A volume's geometry: boxes of voxels, the voxel size, and the orientation of its stored axes."""

import math
from collections.abc import Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

type Spacing = tuple[float, float, float]  # along z, y and x
RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])  # NIfTI's patient coordinates to DICOM's; it is its own inverse
METRES_PER_MILLIMETRE = 1e-3
MAX_CELL_SIDE = 32  # in voxels, which bounds the halo of a block


class VoxelBox(NamedTuple):
    """A box of voxels, in the coordinates of its volume."""

    slices: range
    rows: range
    columns: range

    @classmethod
    def from_shape(cls, shape: tuple[int, ...]) -> VoxelBox:
        """Return the box of a whole volume whose `shape` starts with (depth, height, width)."""
        return cls(*map(range, shape[:3]))

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.slices), len(self.rows), len(self.columns)

    @property
    def voxel_count(self) -> int:
        return math.prod(self.shape)

    @property
    def origin(self) -> tuple[int, int, int]:
        return self.slices.start, self.rows.start, self.columns.start

    def to_slices(self, origin: tuple[int, int, int] = (0, 0, 0)) -> tuple[slice, ...]:
        """Return this box's index in an array whose first voxel is at `origin`, which is (z, y, x) in the volume."""
        return tuple(slice(span.start - start, span.stop - start) for span, start in zip(self, origin, strict=True))


class VoxelSize(NamedTuple):
    """The physical size of a voxel, in metres."""

    z: float
    y: float
    x: float


class VolumeOrientation(NamedTuple):
    """How a file's stored axes, slowest first, become (z, y, x): transpose by `axes`, then flip `flipped_axes`."""

    axes: tuple[int, ...] = (0, 1, 2)
    flipped_axes: tuple[int, ...] = ()

    @classmethod
    def from_affine(cls, affine: np.ndarray) -> VolumeOrientation:
        """Return the orientation in which z, y and x point closest to a patient's head, back and left.

        That is the order of an axial DICOM series. `affine` is as in `Volume.affine`.
        """
        directions = (RAS_TO_LPS @ affine)[2::-1, 2::-1]  # a row for each of z, y and x; a column for each stored axis
        cosines = directions / np.linalg.norm(directions, axis=0)
        axes = max(permutations(range(3)), key=lambda order: np.abs(cosines[range(3), order]).sum())
        return cls(axes, tuple(axis for axis in range(3) if cosines[axis, axes[axis]] < 0))

    def reorder[T](self, stored_values: tuple[T, ...]) -> tuple[T, T, T]:
        """Return one value for each stored axis, such as its length, in the order (z, y, x)."""
        z, y, x = (stored_values[axis] for axis in self.axes)
        return z, y, x

    def apply(self, stored: np.ndarray) -> np.ndarray:
        """Return a (z, y, x) view of the first three axes of `stored`."""
        return np.flip(stored.transpose(*self.axes, *range(3, stored.ndim)), self.flipped_axes)

    def to_stored(self, array: np.ndarray) -> np.ndarray:
        """Return a view of a (z, y, x) `array` in the stored order. This is the inverse of `apply`."""
        return np.flip(array, self.flipped_axes).transpose(*np.argsort(self.axes), *range(3, array.ndim))

    def adjust_affine(self, affine: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Convert `Volume.affine` to that of the oriented indices (x, y, z), in a volume of the oriented `shape`."""
        adjusted = affine[:, [*(2 - axis for axis in reversed(self.axes)), 3]]
        for axis in self.flipped_axes:
            adjusted[:, 3] += (shape[axis] - 1) * adjusted[:, 2 - axis]
            adjusted[:, 2 - axis] *= -1
        return adjusted

    def to_stored_box(self, box: VoxelBox, shape: tuple[int, ...]) -> VoxelBox:
        """Return the stored voxels of `box`, in a volume whose oriented `shape` starts with (depth, height, width)."""
        spans = [_flip_span(span, shape[axis]) if axis in self.flipped_axes else span for axis, span in enumerate(box)]
        return VoxelBox(*(spans[self.axes.index(axis)] for axis in range(3)))

    def from_stored_box(self, stored_box: VoxelBox, shape: tuple[int, ...]) -> VoxelBox:
        """Return the inverse of `to_stored_box`, for the same oriented `shape`."""
        spans = enumerate(self.reorder(stored_box))
        return VoxelBox(*(_flip_span(span, shape[axis]) if axis in self.flipped_axes else span for axis, span in spans))


class PlaneFamily(NamedTuple):
    """All planes of a volume that are perpendicular to one of its axes."""

    axes: tuple[int, int, int]  # of the normal, the rows and the columns
    cell_shape: tuple[int, int]  # the voxels along rows and columns that form one roughly square pixel


def list_families(spacing: Spacing) -> list[PlaneFamily]:
    """Return the xy, xz and yz planes of voxels with `spacing`. Only a plane's finer axis is averaged."""
    families = []
    for axes in ((0, 1, 2), (1, 0, 2), (2, 0, 1)):
        height, width = spacing[axes[1]], spacing[axes[2]]
        ratios = (round(max(height, width) / side, 3) for side in (height, width))  # formats round a size differently
        rows, columns = (min(int(ratio + 0.5), MAX_CELL_SIDE) for ratio in ratios)
        families.append(PlaneFamily(axes, (rows, columns)))
    return families


def compute_cell_alignment(families: Sequence[PlaneFamily]) -> list[int]:
    """Return, for each of z, y and x, the smallest number of voxels that is whole cells in all `families`."""
    alignments = [1, 1, 1]
    for axes, cell_shape in families:
        for axis, side in zip(axes[1:], cell_shape, strict=True):
            alignments[axis] = math.lcm(alignments[axis], side)
    return alignments


def _flip_span(span: range, length: int) -> range:
    return range(length - span.stop, length - span.start)
