"""The part of `open_image` for volumes: a lazy DataArray with a dimension `z`."""

import math
import weakref
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from ..config.options import ReadOptions
from ..errors import BadImage
from ..images.volume import Volume
from ..images.volume_arrays import VOLUME_DIMS
from ..images.volume_geometry import VoxelBox
from ..images.volume_source import open_volume

CHUNK_VOXELS, MAX_CHUNK_SIDE = 2**24, 2048
MICROMETRES_PER_METRE = 1e6


@dataclass(frozen=True)
class _VolumeHandle:
    """What a task needs to open a volume. `token` changes with the files and the options."""

    location: str
    token: str
    pixel_size: str | None
    resolution: str | None

    @lru_cache(maxsize=2)  # noqa: B019 - a process keeps its latest volumes open, as opening may decode them
    def get_volume(self) -> Volume:
        files, options = ExitStack(), ReadOptions(pixel_size=self.pixel_size, resolution=self.resolution)
        volume = files.enter_context(open_volume(self.location, options=options))
        weakref.finalize(volume, files.close)
        return volume

    def read_block(self, block_info: dict[None, Any]) -> np.ndarray:
        """Return the chunk that Dask's `block_info` describes."""
        volume, (*spans, channels) = self.get_volume(), block_info[None]["array-location"]
        if volume.shape[:3] != tuple(block_info[None]["shape"][:3]):
            raise BadImage(f"{self.location} has changed since open_image was called")
        return np.array(volume.read_box(VoxelBox(*(range(*span) for span in spans)))[..., slice(*channels)])


def open_volume_array(location: str, token: str, options: ReadOptions) -> xr.DataArray:
    """Return the volume at `location` as (z, y, x), or as (z, y, x, channel) if it has several channels."""
    handle = _VolumeHandle(location, token, options.pixel_size, options.resolution)
    volume = handle.get_volume()
    shape, dtype = (*volume.shape[:3], volume.shape[3] - volume.template.has_alpha), volume.samples.dtype
    chunks = da.core.normalize_chunks((*_choose_chunk_shape(volume), -1), shape)
    meta = np.empty((0,) * len(shape), dtype)
    voxels = da.map_blocks(handle.read_block, name=f"open-volume-{token}", chunks=chunks, dtype=dtype, meta=meta)
    attributes: dict[str, object] = {"format": volume.format, "bits": volume.template.bits}
    if volume.voxel_size:
        attributes |= {"voxel_size": tuple(volume.voxel_size), "pixel_size": volume.voxel_size[1:]}
    if volume.affine is not None:
        attributes["affine"] = tuple(volume.orientation.adjust_affine(volume.affine, volume.shape).ravel().tolist())
    if volume.frame_rate:
        attributes["frame_rate"] = volume.frame_rate
    array = xr.DataArray(voxels, _build_coordinates(volume), volume.axes, name="image", attrs=attributes)
    return array if shape[3] > 1 else array.squeeze("channel")


def _choose_chunk_shape(volume: Volume) -> tuple[int, ...]:
    """Return a shape of about `CHUNK_VOXELS` that is wide, and consists of whole chunks of the file."""
    depth, *file_sides = volume.chunk_shape or (1, 1, 1)
    sides = [
        min(max(MAX_CHUNK_SIDE // side, 1) * side, length)
        for side, length in zip(file_sides, volume.shape[1:3], strict=True)
    ]
    return max(CHUNK_VOXELS // (depth * math.prod(sides)), 1) * depth, *sides


def _build_coordinates(volume: Volume) -> dict[Hashable, Any]:
    """Return the centres of the voxels: in micrometres, or else in the file's own unit if it states a spacing."""
    if not volume.voxel_size and volume.spacing == (1, 1, 1):
        return {}
    units = {"units": "µm"} if volume.voxel_size else {}
    steps = [float(f"{side * MICROMETRES_PER_METRE:.12g}") for side in volume.voxel_size or ()] or volume.spacing
    return {
        dim: (dim, step * (np.arange(length) + 0.5), {"step": step, **units})
        for dim, step, length in zip(VOLUME_DIMS, steps, volume.shape, strict=False)
    }
