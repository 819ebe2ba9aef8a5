"""Recognising and parsing the files that hold polygons."""

import hashlib
import json
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

lazy import shapely  # a job without polygons does not need it

from ...errors import BadImage, Refused
from ...io.archives import find_archive, read_bytes
from ...io.storage import is_storage_error, open_filesystem
lazy from .drawing import Drawing
lazy from .geojson import parse_geojson
lazy from .imagej import parse_rois
lazy from .objects import CocoFile, parse_labelme

POLYGON_EXTENSIONS = (".geojson", ".json", ".roi")


class UnknownFormatError(BadImage):
    """A JSON file is in none of the polygon formats."""


def is_polygon_file(location: str) -> bool:
    """Return whether `location` has the extension of a polygon format, or is a zip archive of ImageJ's ROIs."""
    return location.lower().endswith(POLYGON_EXTENSIONS) or bool(_list_rois(location))


def has_polygons(location: str) -> bool:
    """Return `is_polygon_file`, unless the content of `location` shows that it is other JSON, such as a table."""
    try:
        return is_polygon_file(location) and parse_file(location) is not None
    except BadImage as error:
        return not isinstance(error, UnknownFormatError)


def _list_rois(location: str) -> list[str]:
    """Return the members of `location` if it is a RoiSet, and otherwise []."""
    if not location.lower().endswith(".zip") or not (member := find_archive(location)) or member[1]:
        return []
    names = [name for name in member[0].members if name and not posixpath.basename(name).startswith(".")]
    names = [name for name in names if not member[0].members[name].is_dir()]
    return names if all(name.lower().endswith(".roi") for name in names) else []


def read_drawing(location: str, image_location: str) -> Drawing:
    """Return the shapes that the file `location` has for the image at `image_location`, or raise `BadImage`."""
    contents = parse_file(location)
    if isinstance(contents, Drawing):
        return contents
    if not (match := contents.find_image(image_location)):
        name = posixpath.basename(image_location)
        raise BadImage(f"{location} does not list exactly one image" + (name and f" named {name}"))
    with _translate_parse_errors(location):
        return contents.build_drawing(match[0])


def compute_drawing_hash(location: str, image_location: str) -> bytes:
    """Return a hash of `read_drawing`, which the other images of a COCO file do not affect."""
    drawing = read_drawing(location, image_location)
    digest = hashlib.sha256(ascii((drawing.crs, drawing.image_shape)).encode())
    for geometry, *attributes in drawing.shapes:
        digest.update(shapely.to_wkb(geometry, byte_order=1) + ascii(attributes).encode())
    return digest.digest()


def parse_file(location: str) -> Drawing | CocoFile:
    """Parse the file `location`, or raise `BadImage`. It is cached until it changes, as it may serve many images."""
    with _translate_parse_errors(location):
        if (member := find_archive(location)) and member[1]:
            return _parse_version(location, str(member[0].get_member(member[1]).CRC))
        filesystem, path = open_filesystem(location)
        return _parse_version(location, str(filesystem.info(path)))


@lru_cache(maxsize=4)
def _parse_version(location: str, version: str) -> Drawing | CocoFile:
    if location.lower().endswith(".roi"):
        return parse_rois({"": read_bytes(location)})
    if names := _list_rois(location):
        return parse_rois({posixpath.basename(name)[:-4]: read_bytes(f"{location}/{name}") for name in names})
    match document := json.loads(read_bytes(location)):
        case {"shapes": _}:
            return parse_labelme(document)
        case {"images": _, "annotations": _, "categories": _}:
            return CocoFile(document, location)
        case {"type": _} | [{"type": "Feature"} | {"coordinates": _}, *_] | []:
            return parse_geojson(document)
    raise UnknownFormatError(f"{location} is not GeoJSON, LabelMe or COCO; export polygons in one of these formats")


@contextmanager
def _translate_parse_errors(location: str) -> Iterator[None]:
    try:
        yield
    except BadImage, MemoryError:
        raise
    except FileNotFoundError:
        raise BadImage(f"there are no polygons at {location}") from None
    except Exception as error:  # malformed content raises many types, in json, roifile and shapely
        if is_storage_error(error):
            raise
        reason = f"the key {error} is missing" if isinstance(error, KeyError) else str(error).removesuffix(".")
        raise BadImage(reason if isinstance(error, Refused) else f"{location} is malformed ({reason})") from None
