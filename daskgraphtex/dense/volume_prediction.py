"""Inference for one volume in this process or as a lazy array, as `predictor.predict_image` does for an image."""

import os
from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
lazy import dask
lazy import dask.array as da  # the commands need neither Dask arrays nor xarray
lazy import xarray as xr

from ..config.options import ReadOptions
from ..errors import Refused
from ..images.chunk_grid import ChunkGrid, ImageChunk, PixelBox
from ..images.source import ImageSource
from ..images.volume import wrap_volume_array
from ..images.volume_geometry import VoxelBox
from ..images.volume_picture import VolumePicture
from ..io.storage import resolve_location
from .predictor import DensePredictor, predict_core, read_box
from .resampling import match_pixel_size
from .volume_reader import VolumeReader, split_volume_array
from .volume_slices import SLAB_DEPTH, NeighbourOffsets, SlicedVolume, split_slice

SIZE_ATTRIBUTES = ("pixel_size", "voxel_size")


def predict_volume(
    predictor: DensePredictor,
    pixel_size: float | None,
    slice_spacing: float | None,
    image: Any,
    options: ReadOptions,
    masks: Any,
) -> xr.Dataset:
    """Return a variable of (z, y, x) for each layer of a file or an array, with a model of this geometry."""
    is_file = isinstance(image, str | os.PathLike)
    if masks is not None and isinstance(masks, str | os.PathLike) != is_file:
        raise Refused("masks must be a file if image is a file, and an array if image is an array.")
    if is_file:
        reader = VolumeReader(ImageSource(resolve_location(image), resolve_location(masks) if masks else ""), options)
    else:
        reader = VolumeReader(image, options, masks=masks)
    header, volume = reader.header, reader.slices
    predictor = match_pixel_size(predictor, pixel_size, header.slice_header.pixel_size).bind_image(volume.picture)
    offsets = header.compute_offsets(pixel_size, slice_spacing)
    task = _SlabTask(predictor, offsets, volume.picture.level_options)
    arrays = [] if is_file else split_volume_array(image, masks)
    if any(map(dask.is_dask_collection, arrays)):
        if any(options.crop or ()):
            raise Refused("The model's crop cannot apply to a lazy array. Slice the array, and pass crop=(0, 0, 0, 0).")
        layers = task.predict_lazily([da.asarray(array).transpose(*volume.slicing.axes, 3) for array in arrays])
    else:
        layers = np.empty(header.shape, predictor.layer_dtype)
        for chunk in split_slice(predictor.chunk_grid, header.shape[1:]):
            layers[:, *chunk.core.to_slices()] = task.predict_slab(volume, range(len(layers)), chunk, (0, 0))
    reader.close()
    dims, layers = list[Hashable](["z", "y", "x"]), layers.transpose(*np.argsort(volume.slicing.axes).tolist())
    coordinates = {
        name: axis.variable for name, axis in getattr(image, "coords", {}).items() if {*axis.dims} <= {*dims}
    }
    attributes = {name: value for name, value in getattr(image, "attrs", {}).items() if name in SIZE_ATTRIBUTES}
    names = predictor.layer_dtype.names or ()
    return xr.Dataset({name: (dims, layers[name].copy(), attributes) for name in names}, coordinates)


@dataclass(frozen=True)
class _SlabTask:
    """Applies `predictor` to slices with the neighbours at `offsets`. `level_options` are those of the whole volume."""

    predictor: DensePredictor
    offsets: NeighbourOffsets
    level_options: ReadOptions

    def predict_slab(
        self, volume: SlicedVolume, slices: range, chunk: ImageChunk, origin: tuple[int, int]
    ) -> np.ndarray:
        """Return the layers of the core of `chunk` in `slices`. `origin` is the (y, x) at which `volume` starts."""
        box = PixelBox(*(range(span.start, span.stop) for span in chunk.padded.to_slices(origin)))
        strips = (read_box(volume.get_slice(index, self.offsets), box) for index in slices)
        return np.stack([predict_core(self.predictor, strip, chunk) for strip in strips])

    def predict_lazily(self, arrays: list[da.Array]) -> da.Array:
        """Return the layers of `arrays`: voxels of (z, y, x, channel), and perhaps their mask."""
        extent, slab_grid = range(len(arrays[0])), ChunkGrid(SLAB_DEPTH, max(self.offsets, default=0))
        spans, chunks = slab_grid.split_axis(extent), split_slice(self.predictor.chunk_grid, arrays[0].shape[1:3])
        blocks = dict[int, dict[int, list[da.Array]]]()  # by the first slice and the first row
        for span, chunk in product(spans, chunks):
            box = VoxelBox(slab_grid.add_halo(span, extent), *chunk.padded)
            slices = range(span.start - box.slices.start, span.stop - box.slices.start)
            inputs = [array[box.to_slices()] for array in arrays]
            result = dask.delayed(self._predict_block, pure=True)(_Window(slices, chunk), *inputs)
            block = da.from_delayed(result, (len(span), *chunk.core.shape), self.predictor.layer_dtype)
            blocks.setdefault(span.start, {}).setdefault(chunk.core.rows.start, []).append(block)
        return da.block([list(rows.values()) for rows in blocks.values()])

    def _predict_block(self, window: _Window, *arrays: np.ndarray) -> np.ndarray:
        volumes = list(map(wrap_volume_array, arrays))
        picture = VolumePicture.from_volume(volumes[0], self.level_options, volumes[1] if volumes[1:] else None)
        volume = SlicedVolume(replace(picture, level_options=self.level_options))
        return self.predict_slab(volume, window.slices, window.chunk, window.chunk.padded.origin)


@dataclass(frozen=True)
class _Window:
    """The `slices` of a block to predict, and its `chunk` in the volume."""

    slices: range
    chunk: ImageChunk
