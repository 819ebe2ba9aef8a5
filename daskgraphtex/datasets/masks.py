"""Detect the masks among a collection's files, and pair each image with its mask.

File and directory names select the candidates, and the pixels of a few files decide.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from posixpath import basename, splitext
from typing import NamedTuple

import numpy as np

from ..errors import Refused
from ..images.polygons.files import is_polygon_file
from ..images.samples import sample_pixels
from ..images.source import MISSING_MASK, ImageSource, list_slice_pages, open_image
from ..io.archives import find_archive
from ..io.storage import is_url
from .collection import find_common_prefix, resolve_path, sample_indices, to_image_id
from .layouts import IMAGE_WORDS, MASK_WORDS, TRUTH_WORDS, get_stem, split_words
from .listing import (
    BITMAP_PATTERN,
    find_companion_files,
    find_map_directories,
    has_image_extension,
    is_single_image,
    list_files,
    stat_file,
)
from .pairing import pair_masks
from .polygons import match_polygons
from .volume_entries import ROOT_ENTRY

INSPECTED_FILE_COUNT = 3
DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)  # it leaves few distinct file names to parse


class CandidateDirectory(NamedTuple):
    """A directory name that may denote masks."""

    name: str
    is_beside_images: bool


def match_masks(root: str, mask_location: str, ids: list[str], has_volumes: bool = False) -> list[str]:
    """Return the path of the mask of each of `ids`, or `MISSING_MASK`.

    `mask_location` is a directory, which may contain the images too, or one file that serves every image. A mask is
    an image, or polygons as `match_polygons` finds them.
    """

    def to_mask_paths(locations: list[str]) -> list[str]:
        return [location.removeprefix(f"{root}/") or MISSING_MASK for location in locations]

    if is_polygon_file(mask_location):
        return to_mask_paths(match_polygons(root, mask_location, ids))
    if has_image_extension(mask_location) and is_single_image(mask_location) and stat_file(mask_location):
        return to_mask_paths([mask_location] * len(ids))
    if not is_url(mask_location) and not find_archive(mask_location) and not os.path.isdir(mask_location):
        raise Refused(f"{mask_location} is neither a mask nor a directory of masks. Check the path.")
    paths_by_id = list_masks(root, mask_location, ids, has_volumes)
    if [*map(basename, paths_by_id)] == [ROOT_ENTRY]:  # the directory holds the slices of one mask
        return to_mask_paths([mask_location] * len(ids))
    mask_ids = pair_masks(ids, list(paths_by_id))
    if polygons := find_preferred_polygons(root, mask_location, ids, [paths_by_id[key] for key in mask_ids if key]):
        return to_mask_paths(polygons)
    if not any(mask_ids):
        cause = f"No mask in {mask_location} is named like an image, such as {ids[0]}."
        raise Refused(f"{cause} Check the directory and the file names.")
    return [paths_by_id[mask_id] if mask_id else MISSING_MASK for mask_id in mask_ids]


def find_preferred_polygons(root: str, directory: str, ids: list[str], mask_paths: Sequence[str]) -> list[str]:
    """Return `match_polygons` for `directory`, or [] if it has none, or if its files `mask_paths` are to be used.

    Those are named like the images. An export of polygons often holds copies of the images, which are no masks.
    """
    if mask_paths and _has_mask_pixels(root, mask_paths) is not False:
        return []
    locations = match_polygons(root, directory, ids)
    return locations if any(locations) else []


def list_masks(root: str, mask_location: str, ids: list[str], has_volumes: bool = False) -> dict[str, str]:
    """Return the path of each file under `mask_location` that is none of the images `ids`, by its id for pairing."""
    listing, directory = list_files(mask_location, has_volumes), f"{mask_location}/"
    paths, is_under_root = [file.path for file in listing.images], directory.startswith(f"{root}/")
    if is_under_root or f"{root}/".startswith(directory):
        image_locations = {resolve_path(root, image_id) for image_id in ids}
        if any(directory + to_image_id(path) in image_locations for path in paths):
            paths = sorted(detect_masks(mask_location, paths))
    # Maps can serve as masks, except those of a `map` run that is nested among other masks.
    nested_runs = tuple(filter(None, find_map_directories(listing.other_paths))) if paths else ()
    paths = sorted(paths + [path for path in listing.maps if not path.startswith(nested_runs)])
    prefix = directory.removeprefix(f"{root}/")
    return {(prefix if is_under_root else "") + to_image_id(path): prefix + path for path in paths}


def detect_masks(root: str, paths: Sequence[str]) -> set[str]:
    """Return those of the sorted `paths` that are masks or annotations of the others."""
    masks = set[str]()
    for detect in (_detect_by_directory, _detect_by_file_name, _detect_by_companion):
        masks.update(detect(root, [path for path in paths if path not in masks] if masks else paths))
    return masks


def _detect_by_directory(root: str, paths: Sequence[str]) -> Iterator[str]:
    if not (candidates := _find_candidate_directories({path.rpartition("/")[0] for path in paths})):
        return
    groups, images = defaultdict[CandidateDirectory, list[str]](list), list[str]()
    for path in paths:
        (groups[candidate] if (candidate := candidates.get(path.rpartition("/")[0])) else images).append(path)
    has_masks = {candidate: _has_mask_pixels(root, files) for candidate, files in groups.items()}
    images = images or [path for key in has_masks if has_masks[key] is False for path in groups.pop(key)]
    has_photographs = cache(lambda: _has_mask_pixels(root, images) is False)
    for candidate, files in groups.items() if images else ():
        words = {*split_words(candidate.name)}
        # A class can be called "masks" or "labels", and its files be numbered like those of the other classes.
        may_be_class = has_masks[candidate] is False and not candidate.is_beside_images and not words & TRUTH_WORDS
        is_named_mask = words & MASK_WORDS and not may_be_class
        if (has_masks[candidate] and has_photographs()) or (is_named_mask and _is_mostly_paired(images, files)):
            yield from files


def _find_candidate_directories(directories: set[str]) -> dict[str, CandidateDirectory]:
    """Return for each directory its deepest component with a mask word, or else with a sibling that holds images."""
    paths = {directory: directory.split("/") for directory in directories}
    shared_depth = len(find_common_prefix(list(paths.values())))
    components = {
        directory: [(tuple(parts[:depth]), parts[depth]) for depth in range(shared_depth, len(parts))]
        for directory, parts in paths.items()
    }
    all_components = set().union(*components.values())
    words = {name: {*split_words(name)} for name in {name for _, name in all_components}}
    image_names = {name for name in words if words[name] & IMAGE_WORDS and not words[name] & MASK_WORDS}
    parents, candidates = {parent for parent, name in all_components if name in image_names}, {}
    for directory, pairs in components.items():
        levels = [CandidateDirectory(name, parent in parents) for parent, name in pairs if name not in image_names]
        named_levels = [level for level in levels if words[level.name] & MASK_WORDS]
        if levels := named_levels or [level for level in levels if level.is_beside_images]:
            candidates[directory] = levels[-1]
    return candidates


def _detect_by_file_name(root: str, paths: Sequence[str]) -> Iterator[str]:
    names = [path.rpartition("/")[2] for path in paths]
    all_names = "\n".join(names).lower()
    if not (occurring_words := [word for word in MASK_WORDS if word in all_names]):
        return
    groups, search = defaultdict(list), re.compile("|".join(occurring_words), re.IGNORECASE).search
    find_words = cache(lambda name: frozenset(MASK_WORDS & {*split_words(get_stem(name))} if search(name) else ()))
    for path, name in zip(paths, names, strict=True):
        groups[find_words(name.translate(DIGITS_TO_ZERO))].append(path)
    images = groups.pop(frozenset(), [])
    for files in groups.values() if images else ():
        if _has_masks_of_photographs(root, images, files) or _is_mostly_paired(images, files):
            yield from files


def _detect_by_companion(root: str, paths: Sequence[str]) -> Iterator[str]:
    """Yield masks that have an image's stem and another suffix, such as a.png or a_lesion.png beside a.jpg."""
    for suffix, pairs in sorted(find_companion_files(paths).items(), key=lambda item: -len(item[1]))[:4]:
        if _has_masks_of_photographs(root, *zip(*pairs, strict=True)):
            stems = {splitext(path)[0] for path in paths if not path.endswith(suffix)}
            yield from (path for path in paths if path.endswith(suffix) and path.removesuffix(suffix) in stems)


def _is_mostly_paired(images: Sequence[str], masks: Sequence[str]) -> bool:
    return 2 * len({*pair_masks(images, masks)} - {None}) >= len(masks)


def _has_masks_of_photographs(root: str, images: Sequence[str], masks: Sequence[str]) -> bool:
    return bool(_has_mask_pixels(root, masks)) and _has_mask_pixels(root, images) is False


def _has_mask_pixels(root: str, paths: Sequence[str]) -> bool | None:
    """Return whether most of a sample of `paths` look like masks, or None if none can be read.

    A mask has few values, or flat areas, or is nearly all black and white, as a blurred one is.
    """
    votes = []
    for index in sample_indices(len(paths), INSPECTED_FILE_COUNT):
        source = ImageSource(resolve_path(root, paths[index]))
        pages = list_slice_pages(source) if not BITMAP_PATTERN.search(source.file) else []
        with suppress(Exception), open_image(source, pages[len(pages) // 2] if pages else None) as image:
            pixels = sample_pixels(image.samples)[:, : -1 if image.has_alpha else None]
            values, counts = np.unique(levels := pixels.max(axis=1), return_counts=True)
            foreground = np.flatnonzero(levels[1:] != values[counts.argmax()])
            is_flat = (pixels[foreground] == pixels[foreground + 1]).all(axis=1).sum() > 0.75 * len(foreground)
            is_binary = image.bits == 8 and values[-1] > 224 and ((levels < 32) | (levels > 224)).mean() > 0.9
            votes.append(bool(len(values) <= 16 or is_flat or is_binary))
    return 2 * sum(votes) > len(votes) if votes else None
