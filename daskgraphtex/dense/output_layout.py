"""The names of the files that `map` and `detect` write for each image."""

import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..errors import Refused
from ..images.formats import TILED_EXTENSIONS
from ..images.volume_formats import NIFTI_EXTENSIONS
from .measurement import RasterRecord
from .ome_zarr_output import ZARR_EXTENSION
from .volume_output import strip_volume_extension

RASTER_EXTENSIONS = (".png", ".tif", ZARR_EXTENSION, *NIFTI_EXTENSIONS)
SIDECAR_EXTENSIONS = (".pgw", ".aux.xml")
POLYGON_EXTENSION = ".geojson"


@dataclass(frozen=True)
class DirectoryLayout[Record: RasterRecord]:
    """What a command writes into its output directory.

    Attributes
    ----------
    command, table_name : the command's name, and the file name of its table of all images.
    layer_suffixes : what each raster adds to its image's stem. All but the first are optional.
    is_always_tiff : whether the raster of a PNG or a JPEG is a TIFF too.
    volume_extensions : the extension of the rasters of each volume, by id.
    """

    command: str
    table_name: str
    record_class: type[Record]
    layer_suffixes: tuple[str, ...]
    is_always_tiff: bool = False
    volume_extensions: Mapping[str, str] = frozendict()

    def build_file_names(self, image_ids: Sequence[str]) -> list[tuple[str, ...]]:
        """Return the names of each image's rasters. Images that differ only in their extension keep it."""
        split_ids, names = list(map(self._split_id, image_ids)), []
        stem_counts = Counter((stem.casefold(), raster_extension) for stem, _, raster_extension in split_ids)
        for stem, extension, raster_extension in split_ids:
            unique_stem = stem + extension if stem_counts[stem.casefold(), raster_extension] > 1 else stem
            names.append(tuple(unique_stem + suffix + raster_extension for suffix in self.layer_suffixes))
        name_counts = Counter(name.casefold() for image_names in names for name in image_names)
        if collisions := [name for name, count in name_counts.items() if count > 1]:
            raise Refused(f"Two images would share the file {collisions[0]}. Rename one of them.")
        return names

    def _split_id(self, image_id: str) -> tuple[str, str, str]:
        """Return the stem and the extension of `image_id`, inside the directory, and the extension of its rasters."""
        parts = (part for part in re.split(r"\w+://|/", image_id) if part not in ("", "."))
        path = "/".join("_" if part == ".." else part for part in parts)
        if match := re.fullmatch(r"(.+?)((?:\.ome)?\.zarr)", path, re.IGNORECASE | re.DOTALL):
            return match[1], match[2], ZARR_EXTENSION
        if ".zarr/" in path.lower():  # a field of a plate
            return path, "", ZARR_EXTENSION
        if image_id in self.volume_extensions:
            stem = strip_volume_extension(path)
            return stem, path.removeprefix(stem), self.volume_extensions[image_id]
        stem, extension = posixpath.splitext(path)
        return stem, extension, ".tif" if self.is_always_tiff or extension.lower() in TILED_EXTENSIONS else ".png"


def build_polygon_names(map_names: Sequence[str]) -> list[str]:
    """Return the name of the GeoJSON file of each of `map_names`. Maps that differ only in their extension keep it."""
    stems = [posixpath.splitext(name)[0].removesuffix(".ome") for name in map_names]
    counts = Counter(map(str.casefold, stems))
    pairs = zip(stems, map_names, strict=True)
    return [(stem if counts[stem.casefold()] == 1 else name) + POLYGON_EXTENSION for stem, name in pairs]
