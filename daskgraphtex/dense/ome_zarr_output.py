"""A map or a heat map as OME-Zarr 0.5, whose chunks workers write."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec

from ..errors import Refused
from ..images.chunk_grid import PixelBox
from ..images.image import ImageHeader
from ..images.readers.ome_zarr import compose_transformations
from ..images.source import MAP_SOFTWARE
from ..io.storage import open_filesystem, translate_storage_errors
from ..store.storage import open_zarr_store
from .annotations import UNKNOWN_COLOUR, Legend
from .chunk_store import remove_directory
from .raster_output import RasterLayer

ZARR_EXTENSION, ZARR_CHUNK_SIZE = ".ome.zarr", 1024
SOFTWARE_KEY = "software"


@dataclass(frozen=True)
class ZarrOutput:
    """A validated destination. The group becomes an OME-Zarr image only with `finalize`, once it has every chunk."""

    location: str

    @classmethod
    def from_path(cls, location: str) -> ZarrOutput:
        """Return the output at `location`. Refuse anything there that is not a map."""
        if not (output := cls(location))._is_replaceable():
            raise Refused(f"{location} exists and is not a map, so it is left as it is. Name another directory.")
        return output

    def remove(self) -> bool:
        """Delete the previous map, if any. Return False if something else is there now, which stays."""
        if is_replaceable := self._is_replaceable():
            filesystem, path = open_filesystem(self.location)
            with translate_storage_errors(self.location), suppress(FileNotFoundError):
                for child in filesystem.ls(path, detail=True):  # first, so that an interruption leaves a known map
                    if child["type"] == "directory":
                        remove_directory(f"{self.location}/{child['name'].rstrip('/').rpartition('/')[2]}")
            remove_directory(self.location)
        return is_replaceable

    def create_levels(self, shapes: Sequence[tuple[int, int]], slice_count: int, layer: RasterLayer) -> None:
        """Create the group, with an empty array for each of `shapes`. Several slices are its axis z."""
        with translate_storage_errors(self.location):
            group = zarr.create_group(open_zarr_store(self.location), attributes={SOFTWARE_KEY: MAP_SOFTWARE})
            ndim = 2 + (slice_count > 1)
            for level, shape in enumerate(shapes):
                group.create_array(
                    str(level),
                    shape=(slice_count, *shape)[-ndim:],
                    dtype=layer.dtype,
                    chunks=(1, ZARR_CHUNK_SIZE, ZARR_CHUNK_SIZE)[-ndim:],
                    fill_value=layer.nodata,
                    compressors=[ZstdCodec(), Crc32cCodec()],
                    dimension_names=list("zyx"[-ndim:]),
                )

    def write_block(self, level: int, slice_index: int, box: PixelBox, values: np.ndarray) -> None:
        """Write `values` to `box`, which starts at a multiple of ZARR_CHUNK_SIZE and shares no chunk with another."""
        with translate_storage_errors(self.location):
            array = zarr.open_array(open_zarr_store(self.location), path=str(level), mode="r+")
            array[(slice_index, *box.to_slices())[-array.ndim :]] = values

    def finalize(self, level_count: int, slice_count: int, header: ImageHeader, legend: Legend | None) -> None:
        """Write the OME metadata, with the coordinates of the image that has `header`, and any `legend`'s classes."""
        axes = ([_describe_slice_axis(header)] if slice_count > 1 else []) + _describe_image_axes(header)
        scale, translation = np.array([axis.scale for axis in axes]), np.array([axis.translation for axis in axes])
        datasets = []
        for level in range(level_count):
            level_scale = scale * [1, 2**level, 2**level][-len(axes) :]
            steps = {"scale": level_scale, "translation": translation + (level_scale - scale) / 2}
            transformations = [{"type": name, name: values.tolist()} for name, values in steps.items()]
            datasets.append({"path": str(level), "coordinateTransformations": transformations})
        names = [{"name": axis.name, "type": "space"} | ({"unit": axis.unit} if axis.unit else {}) for axis in axes]
        metadata: dict[str, Any] = {"version": "0.5", "multiscales": [{"axes": names, "datasets": datasets}]}
        metadata |= {"image-label": _describe_classes(legend)} if legend else {}
        with translate_storage_errors(self.location):
            zarr.open_group(open_zarr_store(self.location), mode="r+").attrs["ome"] = metadata

    def _is_replaceable(self) -> bool:
        filesystem, path = open_filesystem(self.location)
        with translate_storage_errors(self.location):
            with suppress(FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
                attributes = json.loads(filesystem.cat_file(f"{path}/zarr.json"))["attributes"]
                return bool(attributes[SOFTWARE_KEY] == MAP_SOFTWARE)
            return not filesystem.exists(path) or (filesystem.isdir(path) and not filesystem.ls(path))


class _Axis(NamedTuple):
    name: str
    unit: str = ""
    scale: float = 1.0
    translation: float = 0.0  # of the first pixel's centre


def _describe_image_axes(header: ImageHeader) -> list[_Axis]:
    """Return y and x as the image's file has them, unless only an option gave it a pixel size."""
    geometry, size = header.ome_zarr, header.pixel_size
    if geometry and (all(geometry.units) or not size):
        return list(map(_Axis, "yx", geometry.units, geometry.scale, geometry.translation, strict=True))
    if not size:
        return [_Axis("y"), _Axis("x")]
    return [_Axis(name, "micrometer", float(f"{side * 1e6:.12g}")) for name, side in zip("yx", size, strict=True)]


def _describe_slice_axis(header: ImageHeader) -> _Axis:
    """Return z, with the coordinates that the image's file gives it, if any."""
    with suppress(AttributeError, LookupError, TypeError, ValueError):  # it has no such axis
        multiscale: Any = header.ome_zarr and header.ome_zarr.multiscale
        index = [axis["name"] for axis in multiscale["axes"]].index("z")
        scale, translation = compose_transformations([multiscale["datasets"][0], multiscale], len(multiscale["axes"]))
        return _Axis("z", multiscale["axes"][index].get("unit", ""), float(scale[index]), float(translation[index]))
    return _Axis("z")


def _describe_classes(legend: Legend) -> dict[str, Any]:
    values = [*legend.values, legend.unknown_value]
    colours, names = [*legend.colours, UNKNOWN_COLOUR], [*legend.names, "unknown"]
    return {
        "colors": [{"label-value": value, "rgba": [*rgb, 255]} for value, rgb in zip(values, colours, strict=True)],
        "properties": [{"label-value": value, "class": name} for value, name in zip(values, names, strict=True)],
    }
