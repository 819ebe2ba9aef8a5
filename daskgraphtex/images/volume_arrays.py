"""Volumes in memory: DataArrays with a dimension `z`, and NumPy arrays that are said to be volumes."""

from dataclasses import replace
from typing import Any

import numpy as np
lazy import xarray as xr

from ..config.lengths import get_unit_length
from ..config.options import ReadOptions
from .volume import describe_spacing, wrap_volume_array
from .volume_picture import VolumePicture
from .volume_resampling import align_labels, apply_volume_scale

VOLUME_DIMS = ("z", "y", "x")
MAX_CHANNELS = 7  # a longer last axis is the width of a stack of grey images


def has_volume_dims(array: Any) -> bool:
    """Return whether `array` is a DataArray with the dimensions `z`, `y` and `x`."""
    return {*VOLUME_DIMS} <= {*getattr(array, "dims", ())}


def name_volume_dims(array: Any) -> Any:
    """Wrap a NumPy or Dask `array` of ([image,] z, y, x[, channel]) in a DataArray. Return other values unchanged."""
    if isinstance(array, list | tuple):
        return [name_volume_dims(item) for item in array]
    if hasattr(array, "dims") or not 3 <= getattr(array, "ndim", 0) <= 5:
        return array
    has_channels = array.ndim == 5 or (array.ndim == 4 and array.shape[-1] <= MAX_CHANNELS)
    return xr.DataArray(array, dims=("image", *VOLUME_DIMS, "channel")[: 4 + has_channels][-array.ndim :])


def describe_array_volume(array: Any) -> dict[str, Any]:
    """Return the format and the spacing of a DataArray, for `to_volume_picture`.

    Its coordinates give the spacing, if all of `z`, `y` and `x` have numeric ones.
    """
    axes = [array.coords[dim] for dim in VOLUME_DIMS if dim in getattr(array, "coords", ())]
    properties = {"format": str(getattr(array, "attrs", {}).get("format", ""))}
    if len(axes) < 3 or any(axis.dtype.kind not in "iuf" or axis.size < 2 for axis in axes):
        return properties
    sides = tuple(float(f"{np.ptp(axis.values) / (axis.size - 1):.6g}") for axis in axes)
    unit_lengths = tuple(get_unit_length(str(axis.attrs.get("units", ""))) for axis in axes)
    return properties | describe_spacing(sides, unit_lengths)


def to_volume_picture(
    voxels: np.ndarray, options: ReadOptions, mask: np.ndarray | None = None, format: str = "", **spacing: Any
) -> VolumePicture:
    """Return the picture of (z, y, x[, channel]) `voxels`. Masked elements and zeros of `mask` are outside.

    It is resampled to `options.resolution` if it has a voxel size: in `spacing`, or in `options`.
    """
    volume = wrap_volume_array(np.ma.getdata(voxels))
    volume = replace(volume, template=replace(volume.template, format=format), **spacing)
    if np.ma.isMaskedArray(voxels):
        unmasked = ~np.ma.getmaskarray(voxels).reshape(volume.shape).any(axis=3)
        mask = unmasked if mask is None else unmasked & (mask.reshape(unmasked.shape) > 0)
    if volume.voxel_size or options.pixel_size:
        volume = apply_volume_scale(volume, options)
    labels = None if mask is None else align_labels(wrap_volume_array(np.asarray(mask) > 0), volume)
    return VolumePicture.from_volume(volume, replace(options, mask_value=None), labels)
