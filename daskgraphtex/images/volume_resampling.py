"""Giving a volume a voxel size, and reading it at another resolution."""

from dataclasses import replace
from statistics import median

import numpy as np

from ..config.lengths import format_length
from ..config.options import ReadOptions
from ..errors import BadImage
from .geometry import PixelSize
from .resampling import TOLERANCE, build_axis_filter, needs_resampling
from .volume import MEDICAL_FORMATS, Volume
from .volume_samples import VolumeSamples, VolumeWindow

MAX_SOURCE_VOXELS = 2**24  # resampled at once, which bounds the memory of any box


class ResampledVolumeSamples:
    """`stored` samples enlarged by `zoom` along z, y and x, as `dtype`. A voxel has the same value in every box.

    With `is_nearest`, values are not interpolated. Otherwise the filter is that of images.
    """

    def __init__(self, stored: VolumeSamples, zoom: list[float], dtype: np.dtype, is_nearest: bool) -> None:
        self.stored, self.zoom, self.dtype, self.is_nearest = stored, zoom, dtype, is_nearest
        lengths = (round(length * factor) for length, factor in zip(stored.shape, zoom, strict=False))
        self.shape = (*lengths, stored.shape[3])

    def __getitem__(self, window: VolumeWindow) -> np.ndarray:
        spans = [range(span.start, span.stop) for span in window]
        axis = int(np.argmax(list(map(len, spans))))
        if np.prod(np.divide(list(map(len, spans)), self.zoom)) > MAX_SOURCE_VOXELS and len(spans[axis]) > 1:
            middle = spans[axis][len(spans[axis]) // 2]
            halves = slice(spans[axis].start, middle), slice(middle, spans[axis].stop)
            return np.concatenate([self[*window[:axis], half, *window[axis + 1 :]] for half in halves], axis)
        filters = {
            axis: build_axis_filter(span, self.zoom[axis], self.stored.shape[axis])
            for axis, span in enumerate(spans)
            if self.zoom[axis] != 1
        }
        values = self.stored[tuple(filters[axis].source if axis in filters else window[axis] for axis in range(3))]
        for axis, (_, matrix, nearest_indices) in filters.items():
            rows = np.moveaxis(values, axis, 0)
            if self.is_nearest:
                rows = rows[nearest_indices]
            else:
                rows = (matrix @ rows.reshape(len(rows), -1).astype(np.float32)).reshape(-1, *rows.shape[1:])
            values = np.moveaxis(rows, 0, axis)
        if self.dtype.kind != "f" and not self.is_nearest:
            values = np.rint(values).clip(np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        return values.astype(self.dtype, copy=False)


def get_in_plane_size(volume: Volume) -> PixelSize | None:
    """Return the pixel size of the slices of `volume`, whichever axis is the thick one: its voxels' median side."""
    return volume.voxel_size and PixelSize(*[median(volume.voxel_size)] * 2)


def apply_volume_scale(volume: Volume, options: ReadOptions) -> Volume:
    """Return `volume` with `options.pixel_size` if it states no voxel size, and resampled to `options.resolution`.

    Slices that are thicker than both their pixels and the resolution stay as they are.
    """
    if not volume.voxel_size and (given_size := options.voxel_size_metres):
        if len(set(given_size)) == 1:  # the file may state a voxel's proportions
            volume = replace(volume, unit_length=given_size[0] / median(volume.spacing))
        else:
            volume = replace(volume, stored_spacing=given_size, unit_length=1)
    resolution = options.resolution_metres
    if not resolution or not needs_resampling(get_in_plane_size(volume), resolution):
        return volume
    assert volume.voxel_size
    max_side = max(median(volume.voxel_size), resolution) * (1 + TOLERANCE)
    zoom = [side / resolution if side <= max_side else 1 for side in volume.voxel_size]
    template = volume.template
    is_float = volume.format in MEDICAL_FORMATS and not template.is_rgb  # so that the stored type does not matter
    dtype = np.dtype(np.float32) if is_float else volume.samples.dtype
    samples = ResampledVolumeSamples(volume.samples, zoom, dtype, template.has_alpha or template.nodata is not None)
    if not all(samples.shape):
        raise BadImage(f"it is smaller than one voxel at --resolution {format_length(resolution)}")
    z, y, x = (side / factor for side, factor in zip(volume.voxel_size, zoom, strict=True))
    return Volume(samples, template, (z, y, x), 1, native=volume, version=volume.version)


def align_labels(labels: Volume, volume: Volume) -> Volume:
    """Return `labels`, which has the voxels of the file of `volume`, on the grid on which `volume` is read.

    Unless both have patient coordinates, their files are taken to store voxels in the same order. Labels of another
    size are returned without resampling, for the caller to refuse.
    """
    native = volume.native or volume
    if (labels.affine is None) != (native.affine is None):
        labels = replace(labels, affine=native.affine)
    if not isinstance(volume.stored, ResampledVolumeSamples) or labels.shape[:3] != native.shape[:3]:
        return labels
    samples = ResampledVolumeSamples(labels.samples, volume.stored.zoom, labels.samples.dtype, is_nearest=True)
    return Volume(samples, labels.template, volume.stored_spacing, volume.unit_length, native=labels)
