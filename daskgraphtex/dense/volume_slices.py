"""A volume as the slices that dense models work on, each with its differences from its neighbours.

The slices are those with the squarest pixels, which are the thick slices of an anisotropic scan in any orientation.
Except where it says "stored", z is the axis across them.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

import numpy as np

from ..errors import BadImage
from ..images.chunk_grid import ChunkGrid, ImageChunk
from ..images.image import ImageHeader, Picture, Strip, concatenate_strips
from ..images.resampling import is_same_size
from ..images.volume import Volume
from ..images.volume_geometry import Spacing, VolumeOrientation, VoxelBox
from ..images.volume_picture import VolumePicture
from ..images.volume_samples import OrientedVolumeSamples, VolumeSamples, VolumeWindow
from .differences import NEIGHBOUR_DISTANCES
from .features import compute_planes

SLAB_DEPTH = 16  # the slices of one task
MAX_SLAB_BYTES = 2**25
MAX_UNSPLIT_SIZE, MAX_CHUNK_SIZE = 1024, 512  # with its differences, a chunk of either fits a worker of 1 GB
CACHED_SLICE_COUNT = 2 * max(NEIGHBOUR_DISTANCES) + 2

type NeighbourOffsets = tuple[int, ...]  # in slices, for each of NEIGHBOUR_DISTANCES; none for a 2-D model


def split_slice(grid: ChunkGrid, shape: tuple[int, ...]) -> list[ImageChunk]:
    """Return the chunks of a slice of `shape`, for a predictor whose chunks of a 2-D image are those of `grid`."""
    max_size = MAX_UNSPLIT_SIZE if max(shape) <= MAX_UNSPLIT_SIZE else MAX_CHUNK_SIZE
    return replace(grid, chunk_size=min(grid.chunk_size, max_size)).split_image(shape)


def select_slicing(spacing: Spacing) -> VolumeOrientation:
    """Return the transposition of a volume with `spacing` whose slices have the squarest pixels, if its own do not."""
    if is_same_size(spacing[1], spacing[2]):
        return VolumeOrientation()
    orders = (0, 1, 2), (1, 0, 2), (2, 0, 1)
    return VolumeOrientation(min(orders, key=lambda axes: abs(math.log(spacing[axes[1]] / spacing[axes[2]]))))


def combine_orientations(first: VolumeOrientation, transposition: VolumeOrientation) -> VolumeOrientation:
    """Return the orientation that applies `first` and then `transposition`, which flips no axis."""
    flipped_axes = tuple(index for index, axis in enumerate(transposition.axes) if axis in first.flipped_axes)
    return VolumeOrientation(transposition.reorder(first.axes), flipped_axes)


def orient_volume(volume: Volume, orientation: VolumeOrientation) -> Volume:
    """Return the stored voxels of `volume` with `orientation` in place of its own, to be read slice by slice."""
    samples = _SlabCache(OrientedVolumeSamples(volume.stored, orientation))
    return Volume(samples, volume.template, orientation.reorder(volume.stored_spacing), volume.unit_length)


class _SlabCache:
    """Reads a slice of `samples` with those around it, since one can cost as much as all that share its chunks."""

    def __init__(self, samples: VolumeSamples) -> None:
        self.samples, self.shape, self.dtype = samples, samples.shape, samples.dtype
        self.read_slab = lru_cache(maxsize=2)(samples.__getitem__)

    def __getitem__(self, window: VolumeWindow) -> np.ndarray:
        slices, rows, columns = window
        if slices.stop - slices.start > 1:
            return self.samples[window]
        slice_bytes = (rows.stop - rows.start) * (columns.stop - columns.start) * self.shape[3] * self.dtype.itemsize
        depth = min(max(MAX_SLAB_BYTES // slice_bytes, 1), SLAB_DEPTH)
        start = slices.start - slices.start % depth
        slab = self.read_slab((slice(start, min(start + depth, self.shape[0])), rows, columns))
        return slab[slices.start - start][None]


class VolumeHeader(NamedTuple):
    """What planning a map and writing it need to know of a volume. `Volume` documents the other fields.

    Attributes
    ----------
    orientation : from the stored axes to the slices.
    stored_shape, stored_box : the voxels, and those that a crop leaves.
    slice_header, stored_header : the geometry of one slice, and that of one stored slice.
    """

    orientation: VolumeOrientation
    stored_shape: tuple[int, int, int]
    stored_box: VoxelBox
    stored_spacing: Spacing
    unit_length: float | None
    slice_header: ImageHeader
    stored_header: ImageHeader
    affine: np.ndarray | None
    nifti_header: Any
    tiff_metadata: Mapping[str, Any]

    @classmethod
    def from_picture(cls, picture: VolumePicture) -> Self:
        volume = picture.volume
        orientation = combine_orientations(volume.orientation, select_slicing(volume.spacing))
        if orientation.reorder(volume.stored.shape)[0] < 2:
            raise BadImage("it has only one slice, and is no volume")
        headers = (orient_volume(volume, order).get_slice(0).header for order in (orientation, VolumeOrientation()))
        return cls(
            orientation,
            VolumeOrientation().reorder(volume.stored.shape),
            volume.orientation.to_stored_box(picture.box, volume.shape),
            volume.stored_spacing,
            volume.unit_length,
            next(headers),
            next(headers),
            volume.affine,
            volume.nifti_header,
            volume.tiff_metadata,
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.orientation.reorder(self.stored_shape)

    def compute_slice_spacing(self, pixel_size: float | None) -> float | None:
        """Return the distance between slices in pixels of `pixel_size` metres, or else in its own; None if unstated."""
        z, y, x = spacing = self.orientation.reorder(self.stored_spacing)
        if self.unit_length and pixel_size:
            return z * self.unit_length / pixel_size
        return z / math.sqrt(y * x) if self.unit_length or spacing != (1, 1, 1) else None

    def compute_offsets(self, pixel_size: float | None, slice_spacing: float | None) -> NeighbourOffsets:
        """Return the neighbours that a model with this `pixel_size` and `slice_spacing` compares a slice with.

        They are the whole slices that are nearest to the distances in training, so no slice is ever interpolated.
        """
        if not slice_spacing:
            return ()
        ratio = slice_spacing / (self.compute_slice_spacing(pixel_size) or slice_spacing)
        training_offsets = (max(_round_half_up(distance / slice_spacing), 1) for distance in NEIGHBOUR_DISTANCES)
        return tuple(min(max(_round_half_up(offset * ratio), 1), self.shape[0] // 2) for offset in training_offsets)

    def align_labels(self, labels: Volume, noun: str) -> Volume:
        """Return the volume `labels` in the order of the slices. `noun` is what an error message calls it.

        It is matched by its own affine if that covers the same space, and otherwise voxel by voxel as it is stored.
        """
        orientation = self.orientation
        if labels.affine is not None and self.affine is not None:
            centres = _locate_centre(labels.affine, labels.stored.shape), _locate_centre(self.affine, self.stored_shape)
            if math.dist(*centres) < min(self.stored_spacing) / 2:
                orientation = combine_orientations(labels.orientation, select_slicing(labels.spacing))
        if (aligned := orient_volume(labels, orientation)).shape[:3] != self.shape:
            sizes = ["×".join(map(str, shape[2::-1])) for shape in (labels.stored.shape, self.stored_shape)]
            raise BadImage(
                f"the {noun} is the wrong size: {sizes[0]} for a volume of {sizes[1]}; "
                "annotate a layer over the whole volume, and save all of its slices"
            )
        return aligned


def _round_half_up(value: float) -> int:
    """Round `value`. Formats store a size with different precision, which must not decide a tie."""
    return int(value + 0.501)


def _locate_centre(affine: np.ndarray, stored_shape: tuple[int, ...]) -> np.ndarray:
    return affine[:3] @ [*(np.array(stored_shape[2::-1]) - 1) / 2, 1]


class SlicedVolume:
    """The slices of `picture`. The latest ones are kept, so reading them in order converts each only once."""

    def __init__(self, picture: VolumePicture) -> None:
        self.header, self.slicing = VolumeHeader.from_picture(picture), select_slicing(picture.spacing)
        volume, mask = orient_volume(picture.volume, self.header.orientation), picture.mask_volume
        mask = mask and orient_volume(mask, combine_orientations(mask.orientation, self.slicing))
        picture = replace(picture, volume=volume, mask_volume=mask, image_shape=self.header.shape[1:])
        self.picture = picture.select_box(VoxelBox(*self.slicing.reorder(picture.box)))
        self._read_slice = lru_cache(CACHED_SLICE_COUNT)(partial(_read_slice, self.picture))

    def get_slice(self, index: int, offsets: NeighbourOffsets = ()) -> Picture:
        """Return the slice at `index`. With `offsets`, its strips have the channels that `differences` describes."""

        def read_window(rows: slice, columns: slice) -> Iterator[Strip]:
            if index not in self.picture.slices:
                shape = rows.stop - rows.start, columns.stop - columns.start
                yield Strip(np.zeros((*shape, 1), np.uint8), np.zeros(shape, bool))
            elif offsets:
                yield self._read_with_differences(index, offsets, (rows, columns))
            else:
                yield from picture.read_window(rows, columns)

        picture = self.picture.get_slice(index)
        return replace(picture, read_window=read_window)

    def _read_with_differences(self, index: int, offsets: NeighbourOffsets, window: tuple[slice, slice]) -> Strip:
        """Where a neighbour is masked or outside the volume, the trend from the opposite one is continued."""
        channels, lightness = self._read_slice(index, window)
        planes = np.full((len(channels) + 2 * len(offsets), *lightness.shape), np.nan, np.float32)
        planes[: len(channels)] = channels
        for offset, pair in zip(offsets, np.split(planes[len(channels) :], len(offsets)), strict=True):
            for neighbour, difference in zip((index - offset, index + offset), pair, strict=True):
                if neighbour in self.picture.slices:
                    np.subtract(self._read_slice(neighbour, window)[1], lightness, out=difference)
            if (is_missing := np.isnan(pair)).any():
                np.copyto(pair, np.nan_to_num(-pair[::-1]), where=is_missing)
        mask = ~np.isnan(lightness)
        return Strip(planes.transpose(1, 2, 0), None if mask.all() else mask)


def _read_slice(picture: VolumePicture, index: int, window: tuple[slice, slice]) -> tuple[np.ndarray, np.ndarray]:
    """Return the (channel, y, x) levels in `window` of a slice, and its lightness, which is NaN where it is masked."""
    strip = concatenate_strips(list(picture.get_slice(index).read_window(*window)))
    channels = strip.pixels.transpose(2, 0, 1)
    return channels if channels.dtype == np.uint8 else channels.astype(np.float32), compute_planes(strip)[0].copy()
