"""Describe a volume by a 2-D descriptor's sums over all of its xy, xz and yz planes.

A volume is read in blocks with a halo. The planes of a block are laid one below another, so that the 2-D kernels take
many in one call. Blocks depend only on the volume's shape and spacing, so the features do not depend on its format.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any, ClassVar

import numpy as np

from ..errors import EmptyMaskError
from ..images.chunk_grid import ChunkGrid
from ..images.image import STRIP_PIXELS, Strip
from ..images.volume_geometry import PlaneFamily, VolumeOrientation, VoxelBox, compute_cell_alignment, list_families
from ..images.volume_picture import VolumePicture
from ..kernels import cpu
from .sections import MAX_CACHED_PIXELS, PaddedStrip, SectionedDescriptor, add_sums, erode_mask

MAX_BLOCK_VOXELS = 2**23  # with the halo
MIN_WIDE_BLOCK_SIDE = 64  # along z and y; files are stored by row, so x is split last

type Pyramid = Iterable[tuple[int, PaddedStrip, np.ndarray]]  # a scale, some windows, and the subtracted colour


class PlanewiseDescriptor(SectionedDescriptor):
    """A descriptor whose sums also add across the planes of a volume, and can be weighted with `*`."""

    scale_counts: ClassVar[tuple[int, int]] = (1, 1)  # that the first and the second pass read

    def get_volume_views(self) -> Sequence[VolumeOrientation]:
        """Return the orientations of a volume whose sums are added."""
        return [VolumeOrientation()]

    def centre_planes(self, pixels: np.ndarray, sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (planes, rows, columns) of prepared `pixels` less the level of `sample`, and that level."""
        raise NotImplementedError

    def sum_first_pass(self, pyramid: Pyramid, /) -> Any:
        """Return the sums of `pyramid` that the second pass depends on."""
        raise NotImplementedError

    def sum_second_pass(self, pyramid: Pyramid, first_sums: Any, /) -> Any:
        """Return the remaining sums of `pyramid`, given the `first_sums` of the whole volume."""
        raise NotImplementedError

    def describe_volume(self, picture: VolumePicture) -> np.ndarray:
        """Return the features of the sums over the three orthogonal families of planes of `picture`."""
        reader, (first_scale_count, second_scale_count) = _PlaneReader(self, picture), self.scale_counts
        first_parts = second_parts = reader.iter_pyramids(first_scale_count)
        if picture.box.voxel_count * len(reader.views) <= MAX_CACHED_PIXELS:
            first_parts = second_parts = [(weight, list(pyramid)) for weight, pyramid in first_parts]
        else:
            second_parts = reader.iter_pyramids(second_scale_count)
        first = add_sums(self.sum_first_pass(pyramid) * weight for weight, pyramid in first_parts)
        second = add_sums(self.sum_second_pass(pyramid, first) * weight for weight, pyramid in second_parts)
        return self.compute_features(first, second)


class _PlaneReader:
    """Reads the planes of each view of `picture` for `descriptor`, block by block."""

    def __init__(self, descriptor: PlanewiseDescriptor, picture: VolumePicture) -> None:
        self.descriptor, self.picture, self.views = descriptor, picture, descriptor.get_volume_views()
        self.sample = np.empty(0)  # of the first block that is not masked out; it gives all blocks one typical level

    def iter_pyramids(self, scale_count: int) -> Iterable[tuple[int, Pyramid]]:
        """Yield the windows of each block by weight: the number of voxels that one pixel of their planes averages."""
        for view in self.views:
            families = list_families(view.reorder(self.picture.spacing))
            families_by_weight = defaultdict(list)
            for family in families:
                families_by_weight[math.prod(family.cell_shape)].append(family)
            alignments = [side << (scale_count - 1) for side in compute_cell_alignment(families)]
            for core, padded in split_blocks(view.reorder(self.picture.box.shape), alignments):
                if block := self._read_block(view, padded):
                    core_spans = core.to_slices(padded.origin)
                    for weight, group in families_by_weight.items():
                        yield weight, _build_pyramid(*block, core_spans, group, scale_count)
        if not self.sample.size:
            raise EmptyMaskError("empty mask: every voxel is masked out, transparent or NaN")

    def _read_block(
        self, view: VolumeOrientation, box: VoxelBox
    ) -> tuple[np.ndarray, np.ndarray | None, np.ndarray] | None:
        """Return the (planes, z, y, x) values of `box` of `view`, their mask and their offset; None if masked out."""
        stored_box = view.to_stored_box(box, view.reorder(self.picture.box.shape))
        spans = (extent[span] for extent, span in zip(self.picture.box, stored_box.to_slices(), strict=True))
        voxels, mask = self.picture.read_box(VoxelBox(*spans))
        if mask is not None and not mask.any():
            return None
        width = voxels.shape[2]
        strip = Strip(voxels.reshape(-1, width, voxels.shape[3]), None if mask is None else mask.reshape(-1, width))
        strip = self.descriptor.prepare_strip(strip)
        if not self.sample.size:
            self.sample = strip.sample().copy()
        planes, offset = self.descriptor.centre_planes(strip.pixels, self.sample)
        planes = view.apply(planes.reshape(-1, *stored_box.shape).transpose(1, 2, 3, 0)).transpose(3, 0, 1, 2)
        return planes, None if mask is None else view.apply(mask), offset


def split_blocks(shape: tuple[int, ...], alignments: Sequence[int]) -> Iterator[tuple[VoxelBox, VoxelBox]]:
    """Yield the core and the padded box of each block. An axis's halo is its alignment: one coarsest pixel."""
    extent, sides = VoxelBox.from_shape(shape), list(shape)

    def count_padded_voxels() -> int:
        return math.prod(
            min(side + 2 * halo, length) for side, halo, length in zip(sides, alignments, shape, strict=True)
        )

    while count_padded_voxels() > MAX_BLOCK_VOXELS and (axes := [a for a in range(3) if sides[a] > alignments[a]]):
        slow_axes = [axis for axis in axes if axis < 2 and sides[axis] > max(MIN_WIDE_BLOCK_SIDE, 4 * alignments[axis])]
        axis = max(slow_axes or axes, key=lambda axis: sides[axis] / alignments[axis])
        sides[axis] = math.ceil(sides[axis] / (2 * alignments[axis])) * alignments[axis]
    grids = [ChunkGrid(side, alignment, alignment) for side, alignment in zip(sides, alignments, strict=True)]
    for core in product(*map(ChunkGrid.split_axis, grids, extent, strict=True)):
        yield VoxelBox(*core), VoxelBox(*map(ChunkGrid.add_halo, grids, core, extent, strict=True))


def _build_pyramid(
    block: np.ndarray,
    block_mask: np.ndarray | None,
    offset: np.ndarray,
    core: tuple[slice, ...],
    families: Sequence[PlaneFamily],
    scale_count: int,
) -> Pyramid:
    """Yield the windows whose centres lie in `core` of the (planes, z, y, x) `block`, at each scale."""
    for axes, cell_shape in families:
        stack, (normal, rows, columns) = block.transpose(0, *(axis + 1 for axis in axes)), (core[a] for a in axes)
        batch_size = max(STRIP_PIXELS * math.prod(cell_shape) // math.prod(stack.shape[2:]), 1)
        for start in range(normal.start, normal.stop, batch_size):
            batch = slice(start, min(start + batch_size, normal.stop))
            planes = _sum_cells(stack[:, batch], cell_shape)
            mask = None if block_mask is None else _sum_cells(~block_mask.transpose(axes)[batch], cell_shape) == 0
            for scale in range(scale_count):
                if scale:
                    planes, mask = _downsample(planes), None if mask is None else _downsample(~mask) == 0
                window = _scale_span(rows, cell_shape[0] << scale), _scale_span(columns, cell_shape[1] << scale)
                yield scale, _join_planes(planes, mask, *window, math.prod(cell_shape)), offset


def _sum_cells(planes: np.ndarray, cell_shape: tuple[int, int]) -> np.ndarray:
    """Return the sum of each cell of the last two axes of `planes`. An incomplete cell repeats its last pixel."""
    for axis, side in zip((-2, -1), cell_shape, strict=True):
        if side > 1:
            rows = planes.swapaxes(axis, 0)
            sums = rows[::side].astype(np.float32)
            for phase in range(1, side):
                complete_count = len(part := rows[phase::side])
                sums[:complete_count] += part
                sums[complete_count:] += rows[-1]
            planes = sums.swapaxes(0, axis)
    return planes


def _downsample(planes: np.ndarray) -> np.ndarray:
    means = cpu.downsample(np.ascontiguousarray(planes, np.float32).reshape(-1, *planes.shape[-2:]))
    return means.reshape(*planes.shape[:-2], *means.shape[1:])


def _scale_span(span: slice, side: int) -> slice:
    """Return the cells of `side` voxels in `span`, with the border of one that `pad_edges` adds on each side."""
    return slice(span.start // side, -(-span.stop // side) + 2)


def _join_planes(planes: np.ndarray, mask: np.ndarray | None, rows: slice, columns: slice, divisor: int) -> PaddedStrip:
    """Lay the bordered `rows` and `columns` of (planes, count, y, x) one below another, as one strip.

    The windows that span two of them are not valid. Cell sums are divided by `divisor` only here, as rounding them
    before a scale is halved would break ties.
    """
    padded = np.ascontiguousarray(cpu.pad_edges(planes, np.float32)[..., rows, columns])
    if divisor > 1:
        padded /= divisor
    plane_count, count, height, width = padded.shape
    valid = np.zeros((count, height, width - 2), bool)
    valid[:, :-2] = True if mask is None else erode_mask(cpu.pad_edges(mask, bool)[:, rows, columns])
    return PaddedStrip(padded.reshape(plane_count, -1, width), valid.reshape(-1, width - 2)[:-2])
