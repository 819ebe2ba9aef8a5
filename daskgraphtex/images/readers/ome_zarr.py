"""The reader of OME-Zarr 0.4 and 0.5. Its "file" holds the attributes of the directory's group, as JSON.

Axes are found by name or type, in any order. Those besides y, x and the channels are flattened to pages.
"""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import IO, Any
from xml.etree import ElementTree

import numpy as np
lazy import zarr

from ...config.lengths import get_unit_length
from ...errors import BadImage
from ...io.files import MAX_CONCURRENT_REQUESTS, get_location
from ...io.storage import call_with_retry, get_storage_options, is_storage_error, is_url
from ..formats import ASSOCIATED_IMAGE_PATTERN, read_metadata_file, read_zarr_attributes
from ..geometry import OmeZarrGeometry, PixelSize, build_tiff_geometry
from ..image import Image, check_memory, check_pixel_count, select_page
from ..samples import PlanarSamples, Samples, TiledSamples
from .brightfield import is_brightfield_slide

SIGNATURE = rb'\{"ome_zarr":'
FORMAT = "OME-Zarr"
DEFAULT_AXES = "tczyx"  # before version 0.3
RGB_COLOURS = ["FF0000", "00FF00", "0000FF"]


def read_ome_zarr(file: IO[bytes], page: int | None, raw: bool) -> Image:
    """Open the image in the directory at the location of `file`. Chunks are decoded when they are sliced."""
    try:
        return _read_multiscale(*find_image_group(get_location(file)), page)
    except BadImage:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, FileNotFoundError) as error:
        raise BadImage(f"incomplete or invalid OME-Zarr ({type(error).__name__}: {error})") from None


def read_chunk_bytes(location: str) -> float:
    """Return the uncompressed size of a full-resolution chunk or shard of the OME-Zarr at `location`."""
    with suppress(LookupError, TypeError, ValueError, AttributeError, FileNotFoundError):  # the reader reports these
        group, attributes = find_image_group(location)
        array = open_array(group, attributes["multiscales"][0]["datasets"][0])
        return math.prod(array.shards or array.chunks) * array.dtype.itemsize
    return math.inf


def find_image_group(location: str) -> tuple[str, dict[str, Any]]:
    """Return the location and attributes of the group with the pyramid. bioformats2raw puts it one level down."""
    attributes = read_zarr_attributes(location)
    if "multiscales" in attributes:
        return location, attributes
    if attributes.keys() & {"plate", "well"}:
        raise BadImage("it is a plate or a well; list its fields, such as plate.zarr/A/1/0, in a manifest")
    names, groups = _read_series_names(location), {}
    for index in count():
        if "multiscales" not in (series := read_zarr_attributes(f"{location}/{index}")):
            break
        name = names[index] if index < len(names) else series["multiscales"][0].get("name", "")
        if not index or not ASSOCIATED_IMAGE_PATTERN.search(name):
            groups[f"{location}/{index}"] = series
    if len(groups) > 1:
        raise BadImage(f"it holds {len(groups)} images; list them in a manifest, as NAME.zarr/0, NAME.zarr/1 and so on")
    if not groups:
        raise BadImage("incomplete OME-Zarr: its series 0 is missing")
    return groups.popitem()


def _read_series_names(location: str) -> list[str]:
    with suppress(ElementTree.ParseError):
        root = ElementTree.fromstring(read_metadata_file(f"{location}/OME/METADATA.ome.xml"))
        return [image.get("Name", "") for image in root.iterfind("{*}Image")]
    return []


def open_array(group: str, dataset: Mapping[str, Any]) -> Any:
    """Open the Zarr array of one level of a pyramid. Its path must lie inside `group`."""
    path = str(dataset["path"])
    if {"", ".."} & {*path.split("/")} or "::" in path:  # fsspec chains URLs with "::"
        raise BadImage(f"invalid OME-Zarr: the dataset {path!r} is not inside the image")
    options = get_storage_options(group) if is_url(group) else None
    return call_with_retry(zarr.open_array, f"{group}/{path}", mode="r", storage_options=options)


def _read_multiscale(group: str, attributes: dict[str, Any], page: int | None) -> Image:
    multiscale = attributes["multiscales"][0]
    datasets, array = multiscale["datasets"], open_array(group, multiscale["datasets"][0])
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in multiscale.get("axes", DEFAULT_AXES)]
    if len(axes) != array.ndim or array.dtype.kind not in "buif" or not array.size:
        raise ValueError(f"{len(axes)} axes, and an array of {array.dtype} with shape {array.shape}")
    image_axes = find_image_axes(axes)
    y, x, *channel_axes = image_axes
    page_axes = [axis for axis in range(array.ndim) if axis not in image_axes]
    page_shape = [array.shape[axis] for axis in page_axes]
    page = select_page(math.prod(page_shape), page, range(math.prod(page_shape)))
    page_indices = dict(zip(page_axes, map(int, np.unravel_index(page, page_shape)), strict=True)) if page_axes else {}
    channel_count = math.prod(array.shape[axis] for axis in channel_axes)
    is_rgb = channel_count == 3 and _has_rgb_channels(attributes, array.dtype)

    def wrap_level(level: Any) -> Samples:
        is_remote = is_url(group)
        if is_rgb or channel_count == 1:
            return _ArraySamples(level, image_axes, page_indices, is_remote)
        planes = (page_indices | {channel_axes[0]: channel} for channel in range(channel_count))
        return PlanarSamples([_ArraySamples(level, [y, x], indices, is_remote) for indices in planes])

    def open_overviews() -> list[Samples]:
        overviews = []
        for dataset in datasets[1:]:
            with suppress(FileNotFoundError):  # a finer level serves instead
                level = open_array(group, dataset)
                if all(level.shape[axis] == array.shape[axis] for axis in page_axes + channel_axes):
                    overviews.append(wrap_level(level))
        return overviews

    scale, translation = compose_transformations([datasets[0], multiscale], array.ndim)
    units = (axes[y].get("unit", ""), axes[x].get("unit", ""))
    size = PixelSize.from_lengths(scale[y] * get_unit_length(units[0]), scale[x] * get_unit_length(units[1]))
    version = str(attributes.get("version") or multiscale.get("version", "0.4"))
    geometry = OmeZarrGeometry(version, units, (scale[y], scale[x]), (translation[y], translation[x]), multiscale)
    image = Image(
        wrap_level(array),
        FORMAT,
        bits=1 if array.dtype == bool else 8 * array.dtype.itemsize,
        has_alpha=False,
        is_rgb=is_rgb,
        pixel_size=size,
        tiff_geometry=build_tiff_geometry(size) if size else {},
        open_overviews=open_overviews,
        is_pyramid=len(datasets) > 1,
        tile_shape=(array.chunks[y], array.chunks[x]),
        ome_zarr=geometry,
    )
    return replace(image, is_slide=is_rgb and is_brightfield_slide(image, is_microscopy=True))


def find_image_axes(axes: Sequence[Mapping[str, Any]]) -> list[int]:
    """Return the indices of y, x and any channel axis. Spatial axes with other names are taken to end in y and x."""
    names = [axis["name"].lower() for axis in axes]
    if {"y", "x"} <= set(names):
        y, x = names.index("y"), names.index("x")
    else:
        y, x = [index for index, axis in enumerate(axes) if axis.get("type") == "space"][-2:]
    channels = [index for index, axis in enumerate(axes) if axis.get("type", names[index]) in ("channel", "c")]
    return [y, x, *channels[:1]]


def _has_rgb_channels(attributes: Mapping[str, Any], dtype: np.dtype[Any]) -> bool:
    """Return whether three channels are red, green and blue: they have 8 bits, and no other display colours."""
    colours = [str(channel.get("color", "")).upper() for channel in attributes.get("omero", {}).get("channels", ())]
    return dtype == np.uint8 and (colours == RGB_COLOURS or len(set(colours)) <= 1)


def compose_transformations(owners: Sequence[Mapping[str, Any]], axis_count: int) -> tuple[list[float], list[float]]:
    """Return the scale and translation of each axis, after the `coordinateTransformations` of all `owners` in turn."""
    scale, translation = np.ones(axis_count), np.zeros(axis_count)
    for owner in owners:
        for step in owner.get("coordinateTransformations") or ():
            scale *= step.get("scale", 1)
            translation = translation * step.get("scale", 1) + step.get("translation", 0)
    return scale.tolist(), translation.tolist()


class _ArraySamples(TiledSamples):
    """A plane of the Zarr `array`. `image_axes` are y, x and any channels, and `indices` fix all other axes."""

    def __init__(self, array: Any, image_axes: list[int], indices: dict[int, int], is_remote: bool) -> None:
        height, width, *channel_counts = (array.shape[axis] for axis in image_axes)
        dtype = np.dtype(np.uint8) if array.dtype == bool else array.dtype.newbyteorder("=")
        tile_shape = array.chunks[image_axes[0]], array.chunks[image_axes[1]]
        super().__init__((height, width, math.prod(channel_counts)), dtype, tile_shape)
        self.array, self.image_axes, self.indices, self.is_remote = array, image_axes, indices, is_remote
        check_pixel_count(*tile_shape)
        check_memory(2 * math.prod(array.chunks) * dtype.itemsize)

    def decode_tiles(self, positions: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        if not self.is_remote:
            return super().decode_tiles(positions)
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as threads:
            return list(threads.map(lambda position: self.decode_tile(*position), positions))

    def decode_tile(self, row: int, column: int) -> np.ndarray:
        selection: list[int | slice] = [self.indices.get(axis, slice(None)) for axis in range(self.array.ndim)]
        for axis, index, side in zip(self.image_axes, (row, column), self.tile_shape, strict=False):
            selection[axis] = slice(index * side, (index + 1) * side)
        try:
            values = call_with_retry(self.array.__getitem__, tuple(selection))
        except Exception as error:  # each codec has its own errors
            if is_storage_error(error) or isinstance(error, MemoryError):
                raise
            raise BadImage(f"truncated or corrupt OME-Zarr chunk ({error})") from None
        values = np.atleast_3d(values.transpose([sorted(self.image_axes).index(axis) for axis in self.image_axes]))
        return np.stack(list(values.transpose(2, 0, 1)), axis=2, dtype=self.dtype)  # faster than a strided copy
