"""The reader of an OME-Zarr's full-resolution level as a volume."""

import math
from dataclasses import replace
from typing import IO, Any

import numpy as np

from ...config.lengths import get_unit_length
from ...errors import BadImage
from ...io.files import get_location
from ...io.storage import call_with_retry, is_storage_error
from ..image import check_memory
from ..volume import Volume, convert_to_template, describe_spacing
from ..volume_samples import VolumeWindow
from . import ome_zarr


def read_ome_zarr_volume(file: IO[bytes], raw: bool) -> Volume:
    """Open the volume in the directory at the location of `file`. Chunks are decoded when they are sliced."""
    first = ome_zarr.read_ome_zarr(file, 0, raw)
    assert first.ome_zarr
    multiscale, (group, _) = first.ome_zarr.multiscale, ome_zarr.find_image_group(get_location(file))
    array = ome_zarr.open_array(group, multiscale["datasets"][0])
    axes = [
        axis if isinstance(axis, dict) else {"name": axis} for axis in multiscale.get("axes", ome_zarr.DEFAULT_AXES)
    ]
    image_axes = ome_zarr.find_image_axes(axes)
    depth_axes = [axis for axis in range(array.ndim) if axis not in image_axes and array.shape[axis] > 1]
    if len(depth_axes) != 1:
        names = " and ".join(axes[axis]["name"] for axis in depth_axes)
        remedy = "save each volume by itself, or pick one slice with --page"
        raise BadImage(f"it has the axes {names} besides y and x; {remedy}" if names else "it has only one slice")
    volume_axes, depth_axis = [*depth_axes, *image_axes[:2]], axes[depth_axes[0]]
    scale, _ = ome_zarr.compose_transformations([multiscale["datasets"][0], multiscale], array.ndim)
    unit_lengths = tuple(get_unit_length(axes[axis].get("unit", "")) for axis in volume_axes)
    is_spatial = depth_axis.get("type", depth_axis["name"].lower()) in ("space", "z")
    z, y, x = (array.chunks[axis] for axis in volume_axes)
    return Volume(
        _ZarrSamples(array, [*depth_axes, *image_axes]),
        replace(convert_to_template(first), ome_zarr=first.ome_zarr),
        declares_z=is_spatial,
        stored_chunk_shape=(z, y, x),
        **describe_spacing(tuple(scale[axis] for axis in volume_axes), unit_lengths) if is_spatial else {},
    )


class _ZarrSamples:
    """The Zarr `array`, whose `axes` are z, y, x and any channels. Its other axes have a length of 1."""

    def __init__(self, array: Any, axes: list[int]) -> None:
        self.array, self.axes = array, axes
        self.shape = (*(array.shape[axis] for axis in axes), 1)[:4]
        self.dtype = np.dtype(np.uint8) if array.dtype == bool else array.dtype.newbyteorder("=")

    def __getitem__(self, window: VolumeWindow) -> np.ndarray:
        shape = (*(span.stop - span.start for span in window), self.shape[3])
        check_memory(math.prod(shape) * self.dtype.itemsize)
        spans = dict(zip(self.axes, (*window, slice(None)), strict=False))
        try:
            values = call_with_retry(self.array.__getitem__, tuple(spans.get(i, 0) for i in range(self.array.ndim)))
        except Exception as error:  # each codec has its own errors
            if is_storage_error(error) or isinstance(error, MemoryError):
                raise
            raise BadImage(f"truncated or corrupt OME-Zarr chunk ({error})") from None
        values = values.transpose([sorted(self.axes).index(axis) for axis in self.axes])
        return values.reshape(shape).astype(self.dtype, copy=False)
