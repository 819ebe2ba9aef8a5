"""`open_image`: any supported image as a lazy DataArray with physical coordinates."""

import threading
import weakref
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.tokenize import tokenize

from ..config.lengths import get_unit_length
from ..config.options import ReadOptions, parse_arguments
from ..datasets.listing import check_slide_support, stat_file
from ..errors import BadImage, Refused
from ..images import source as image_source
from ..images.arrays import VALIDITY_COORDINATE
from ..images.image import Image
from ..images.samples import PlanarSamples, find_measured_pixels
from ..images.sidecars import find_sidecars
from ..images.source import ImageSource
from ..images.volume_source import is_declared_volume
from ..io.storage import PathLike, resolve_location, translate_storage_errors
from .open_volume import open_volume_array

CHUNK_SIDE = 2048  # rounded to whole tiles of the file
METRES_PER_MICROMETRE = 1e-6

type AxisIndex = int | slice | np.ndarray

_thread_state = threading.local()


def open_image(
    path: PathLike,
    *,
    resolution: str | None = None,
    pixel_size: str | None = None,
    page: int | None = None,
    volumes: bool | None = None,
) -> xr.DataArray:
    """Open an image file, a slide or a volume as a lazy array. Each task reads only its own region.

    Parameters
    ----------
    path : a local path or a URL, which Dask's workers must be able to read too.
    resolution : the pixel size to resample to, such as "0.5um". By default, the file's own.
    pixel_size : the pixel size, if the file states none.
    page : the page of a stack, counting from 0.
    volumes : read a stack of pages or a directory of slices as a volume. A file that declares a z axis needs none.

    Returns
    -------
    The stored values, as (y, x) if there is one channel and otherwise as (y, x, channel). `y` and `x` are the pixels'
    centres, in micrometres or in a georaster's CRS, if the pixel size is known; `attrs["pixel_size"]` is then its
    height and width in metres. If pixels can be transparent, unscanned or nodata, the coordinate `is_valid` marks the
    others. A volume has `z` first, and `attrs["voxel_size"]`.
    """
    (options,) = parse_arguments(locals(), ReadOptions)
    check_slide_support([location := resolve_location(path)])
    try:
        with translate_storage_errors(location):
            version = stat_file(location)
            source = ImageSource(location, size=version[0] if version else 0, sidecars=find_sidecars(location))
            token = tokenize(source, version, [stat_file(file) for _, file in source.sidecars or ()], options.to_dict())
            if options.page is None and (options.volumes or is_declared_volume(source)):
                return open_volume_array(location, token, options)
            with image_source.open_image(source, options.page, options=options) as image:
                return _build_array(image, _ImageHandle(source, options, token, image.shape))
    except BadImage as error:
        raise Refused(f"Cannot open {location}: {error}.") from None


@dataclass(frozen=True)
class _ImageHandle:
    """What a task needs to open an image. `token` changes with the file and the options."""

    source: ImageSource
    options: ReadOptions
    token: str
    shape: tuple[int, ...]

    def get_image(self) -> Image:
        """Return the open image. Each thread keeps its latest one, if that is decoded by region."""
        if getattr(_thread_state, "token", None) == self.token:
            return _thread_state.image
        files = ExitStack()
        image = files.enter_context(image_source.open_image(self.source, self.options.page, options=self.options))
        weakref.finalize(image, files.close)
        if image.shape != self.shape:
            raise BadImage(f"{self.source.file} has changed since open_image was called")
        if _is_decoded_by_region(image):
            _thread_state.token, _thread_state.image = self.token, image
        return image


@dataclass(frozen=True)
class _LazyArray:
    """The `channels` of an image, or its validity mask if that is None, with the indexing that Dask's tasks use."""

    handle: _ImageHandle
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    channels: tuple[int, ...] | None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: tuple[AxisIndex, ...]) -> np.ndarray:
        key = (*key, *[slice(None)] * (self.ndim - len(key)))
        bounds, local_key = zip(*map(_split_index, key[:2], self.shape[:2], strict=True), strict=True)
        image = self.handle.get_image()
        values = self._read_validity(image, *bounds) if self.channels is None else self._read_channels(image, *bounds)
        return np.array(values[*local_key, *key[2:]])  # a copy, since readers cache what they return

    def _read_channels(self, image: Image, rows: slice, columns: slice) -> np.ndarray:
        channels = list(self.channels or ())
        if isinstance(image.samples, PlanarSamples):
            values = PlanarSamples([image.samples.planes[channel] for channel in channels])[rows, columns]
        else:
            values = image.samples[rows, columns]
            values = values if channels == [*range(image.shape[2])] else values[..., channels]
        return values if self.ndim == 3 else values[..., 0]

    def _read_validity(self, image: Image, rows: slice, columns: slice) -> np.ndarray:
        is_valid = np.ones((rows.stop - rows.start, columns.stop - columns.start), bool)
        if image.validity_mask:
            is_valid &= image.validity_mask[rows, columns][..., 0] > 0
        if image.has_alpha:
            is_valid &= image.samples[rows, columns][..., -1] > 0
        if image.nodata is not None and not np.isnan(image.nodata):
            is_valid &= find_measured_pixels(image.samples[rows, columns], image.nodata)
        return is_valid


def _split_index(index: AxisIndex, length: int) -> tuple[slice, AxisIndex]:
    """Return the contiguous span that covers `index` in an axis of `length`, and the same index within that span."""
    positions = np.arange(length)[index]
    if not positions.size:
        return slice(0, 1), slice(0, 0)
    span = slice(int(positions.min()), int(positions.max()) + 1)
    return span, slice(None, None, index.step) if isinstance(index, slice) else positions - span.start


def _is_decoded_by_region(image: Image) -> bool:
    return image.tile_shape is not None or image.format == "TIFF"


def _build_array(image: Image, handle: _ImageHandle) -> xr.DataArray:
    shape = (image.shape[0] - image.data_bar_height, image.shape[1])
    channels = image.default_bands or tuple(range(image.shape[2] - image.has_alpha))
    tile_shape = (1, 1) if image.native else image.tile_shape or (1, 1)
    chunks = tuple(max(CHUNK_SIDE // side, 1) * side for side in tile_shape)

    def wrap_lazily(name: str, array: _LazyArray) -> da.Array:
        read_chunks = (*chunks, -1)[: array.ndim] if _is_decoded_by_region(image) else -1
        meta = np.empty((0,) * array.ndim, array.dtype)
        # With its default options, Dask fuses a later slice into the task, which then reads only that window.
        lazy_array = da.from_array(array, read_chunks, name=f"{name}-{handle.token}", meta=meta)
        return lazy_array.rechunk(dict(enumerate(chunks)))

    pixel_shape = shape if len(channels) == 1 else (*shape, len(channels))
    pixels = wrap_lazily("open-image", _LazyArray(handle, pixel_shape, image.samples.dtype, channels))
    coordinates = _build_coordinates(image, shape)
    if image.validity_mask or image.has_alpha or image.nodata is not None:
        mask = wrap_lazily("open-mask", _LazyArray(handle, shape, np.dtype(bool), None))
        coordinates[VALIDITY_COORDINATE] = ("y", "x"), mask
    dims = ("y", "x", "channel")[: pixels.ndim]
    return xr.DataArray(pixels, coordinates, dims, name="image", attrs=_build_attributes(image))


def _build_coordinates(image: Image, shape: tuple[int, int]) -> dict[Hashable, Any]:
    """Return the centres of the pixels along y and x. A rotated georaster has distances from its corner."""
    unit = "µm"
    if image.georeference and not image.georeference.transform[[0, 1], [1, 0]].any():
        steps, unit = image.georeference.transform[[1, 0], [1, 0]], ""
        first_centres = image.georeference.transform[::-1, 2] + steps / 2
    elif image.pixel_size:
        steps = np.array([float(f"{side / METRES_PER_MICROMETRE:.12g}") for side in image.pixel_size])
        first_centres = steps / 2
        if image.ome_zarr:
            unit_lengths = np.array([get_unit_length(name) / METRES_PER_MICROMETRE for name in image.ome_zarr.units])
            first_centres = np.where(np.isnan(unit_lengths), first_centres, unit_lengths * image.ome_zarr.translation)
    else:
        return {}
    units = {"units": unit} if unit else {}
    return {
        dim: (dim, first + step * np.arange(length), {"step": float(step), **units})
        for dim, first, step, length in zip("yx", first_centres, steps, shape, strict=True)
    }


def _build_attributes(image: Image) -> dict[str, object]:
    attributes: dict[str, object] = {"format": image.format, "bits": image.bits}
    if image.pixel_size:
        attributes["pixel_size"] = tuple(image.pixel_size)
    if image.georeference:
        attributes |= {"crs": image.georeference.crs, "transform": tuple(image.georeference.transform.ravel().tolist())}
    if image.nodata is not None:
        attributes["nodata"] = image.nodata
    if image.band_scaling is not None:
        attributes["scales"], attributes["offsets"] = map(tuple, image.band_scaling.tolist())
    return attributes
