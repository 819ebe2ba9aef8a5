"""Finding the file that holds the polygons of each image of a collection."""

import os
import posixpath
from collections.abc import Sequence
from contextlib import suppress

from ..errors import BadImage, Refused
from ..formatting import format_list
from ..images.polygons.files import POLYGON_EXTENSIONS, is_polygon_file, parse_file
from ..images.source import ImageSource, map_in_threads, read_source_header
from ..io.archives import find_archive
from ..io.storage import is_url
from .collection import resolve_path, to_image_id
from .layouts import split_words
from .listing import IMAGE_EXTENSIONS, has_image_extension, is_single_image, list_files
from .pairing import group_masks
lazy from ..images.polygons.objects import CocoFile
lazy from ..images.polygons.placement import OutsideRasterError, read_polygons

MAX_COCO_FILES = 16  # the number of JSON files that are parsed although no image has their name
EXTENSIONS = IMAGE_EXTENSIONS | {*POLYGON_EXTENSIONS, ".zip", ".ome"}


def match_polygons(root: str, location: str, ids: Sequence[str]) -> list[str]:
    """Return the location of the polygon file of each of the images `ids` under `root`, or "" where there is none.

    `location` is a file, or a directory, which may hold the images too. A COCO file serves the images that it lists,
    and any other the image that it is named like, as slide.svs.geojson and slide.geojson are. A single file that is
    named like no image serves them all, or if it is a GIS layer, those that it overlaps.
    """
    if is_polygon_file(location):
        return _match_single_file(root, location, ids)
    if is_single_image(location) or not (os.path.isdir(location) or is_url(location) or find_archive(location)):
        return [""] * len(ids)
    paths = [path for path in list_files(location).other_paths if _is_polygon_path(f"{location}/{path}")]
    paths_by_image = _match_names(ids, paths, location)
    unmatched_paths = [path for path in sorted({*paths} - {*paths_by_image}) if path.lower().endswith(".json")]
    coco_locations = _match_coco_files(root, [f"{location}/{path}" for path in unmatched_paths[:MAX_COCO_FILES]], ids)
    return [f"{location}/{path}" if path else coco for path, coco in zip(paths_by_image, coco_locations, strict=True)]


def _is_polygon_path(location: str) -> bool:
    with suppress(Refused):  # an unrelated archive may be damaged or encrypted
        return is_polygon_file(location)
    return False


def _match_single_file(root: str, location: str, ids: Sequence[str]) -> list[str]:
    try:
        contents = parse_file(location)
    except BadImage as error:
        raise Refused(f"Cannot read the polygons: {error}.") from None
    if isinstance(contents, CocoFile):
        if not any(locations := _match_coco_files(root, [location], ids)):
            raise Refused(f"{location} lists none of the images, such as {ids[0]}. Check its file_name entries.")
        return locations
    if len(ids) == 1:
        return [location]
    is_named = [_get_stem(image_id) == _get_stem(location) for image_id in ids]
    if sum(is_named) == 1:
        return [location if is_match else "" for is_match in is_named]
    if "crs" not in contents.coordinate_spaces:
        return [location] * len(ids)

    def is_other_scene(source: ImageSource) -> bool:
        with suppress(Exception):  # the image fails with the reason when it is read
            try:
                if (header := read_source_header(source)).georeference:
                    read_polygons(location, source.file, header, needs_classes=False)
            except OutsideRasterError:
                return True
        return False

    is_outside = map_in_threads(is_other_scene, [ImageSource(resolve_path(root, image_id)) for image_id in ids])
    return ["" if is_other and not all(is_outside) else location for is_other in is_outside]


def _match_coco_files(root: str, locations: Sequence[str], ids: Sequence[str]) -> list[str]:
    """Return for each of `ids` the COCO file among `locations` that lists it, or "".

    An entry that has the name of several images belongs to the one whose directories it shares best, or to none.
    """
    matches, best_counts = [""] * len(ids), [0] * len(ids)
    for location in locations:
        try:
            contents = parse_file(location)
        except BadImage:  # any other JSON
            continue
        if not isinstance(contents, CocoFile):
            continue
        claims: dict[object, list[tuple[int, int]]] = {}  # by entry, the shared component count and index of each image
        for index, image_id in enumerate(ids):
            if match := contents.find_image(resolve_path(root, image_id)):
                claims.setdefault(match[0]["id"], []).append((match[1], index))
        for *others, (count, index) in map(sorted, claims.values()):
            if count > best_counts[index] and (not others or others[-1][0] < count):
                matches[index], best_counts[index] = location, count
    return matches


def _match_names(ids: Sequence[str], paths: Sequence[str], location: str) -> list[str]:
    """Return the one of `paths` that is named like each of `ids`, or "". An exact name excludes longer ones."""
    if not paths:
        return [""] * len(ids)
    paths_by_name: dict[str, list[str]] = {}
    for path in paths:  # in order, so a.geojson precedes a.json
        paths_by_name.setdefault(f"{_strip_extensions(to_image_id(path))}.json", []).append(path)
    image_names, matches = [f"{_strip_extensions(image_id)}.png" for image_id in ids], []
    for image_id, names in zip(ids, group_masks(image_names, list(paths_by_name)), strict=True):
        candidates = [path for name in names for path in paths_by_name[name] if _can_belong(path, image_id)]
        exact_paths = [path for path in candidates if _get_stem(path) == _get_stem(image_id)]
        if len(candidates) > 1 and not exact_paths:
            raise Refused(
                f"{location} has several polygon files for {image_id}: {format_list(candidates)}. "
                "Export all its shapes to one file, and name that like the image."
            )
        matches.append(next(iter(exact_paths or candidates), ""))
    return matches


def _can_belong(path: str, image_id: str) -> bool:
    """Return False if `path` names another image, as a_2.json and a.tif.json do for a.png."""
    name = posixpath.splitext(path)[0]
    if has_image_extension(name) and posixpath.splitext(name)[1].lower() != posixpath.splitext(image_id)[1].lower():
        return False
    next_words = split_words(_get_stem(path).removeprefix(_get_stem(image_id)))[:1]
    return not _get_stem(path).startswith(_get_stem(image_id)) or not "".join(next_words).isdigit()


def _get_stem(path: str) -> str:
    return _strip_extensions(to_image_id(posixpath.basename(path)))


def _strip_extensions(path: str) -> str:
    """Return `path` without its extensions of images and polygons, as slide for slide.ome.tif.geojson."""
    stem, extension = posixpath.splitext(path)
    return _strip_extensions(stem) if extension.lower() in EXTENSIONS else path
