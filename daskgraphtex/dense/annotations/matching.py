"""Finding each image's annotation among the files that an annotation tool exported."""

import os
import posixpath
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple, NoReturn

import numpy as np

from ...errors import BadImage, Refused
from ...formatting import format_list
from ...images.chunk_grid import PixelBox
from ...images.polygons.files import is_polygon_file, parse_file, read_drawing
from ...images.source import ImageSource, list_slice_pages, read_source_header
from ...io.archives import find_archive
from ...io.storage import PathLike, is_url, resolve_location
from .labels import TRANSPARENT
from .names import NAMES_FILE_NAMES, read_label_names
from .reader import AnnotationSource, open_annotation
from .statistics import LabelStatistics
lazy from ...datasets.collection import Collection, iter_sources, resolve_path  # workers need no pandas
lazy from ...datasets.layouts import IMAGE_WORDS, SPLIT_ALIASES, split_words
lazy from ...datasets.listing import BITMAP_PATTERN, is_single_image, list_files, stat_file
lazy from ...datasets.masks import find_preferred_polygons, list_masks
lazy from ...datasets.pairing import ROLE_WORDS, group_masks
lazy from ...datasets.polygons import match_polygons
lazy from ...datasets.volume_entries import ROOT_ENTRY
lazy from ...images.polygons.drawing import Drawing

ORIENTATIONS = ("stored", "displayed")
# Exports hold such files beside the class labels.
AUXILIARY_WORDS = {"object", "instance", "instances", "viz", "visualization", "overlay", "overlays", "preview"}
AUXILIARY_WORDS |= {"confidence", "probabilities", "uncertainty"}
UNSUPPORTED_CONTENTS = {
    "shapes in a format": (".xml", ".shp", ".gpkg", ".kml", ".qpdata"),
    "arrays or layers in a format": (".npy", ".npz", ".h5", ".ilp", ".xcf", ".psd"),
}
INSPECTED_FILE_COUNT, INSPECTED_SIZE = 8, 2048


class _Candidate(NamedTuple):
    """A file that is named after an image."""

    location: str
    variant: tuple[str, ...]  # the words of its path that the image's path lacks, such as a suffix or a class

    @property
    def extra_words(self) -> list[str]:
        """The words of `variant` that do not merely say that this is an annotation."""
        return [word for word in self.variant if word not in ROLE_WORDS]


def is_single_file(path: PathLike) -> bool:
    """Return whether `path` names a file, and neither a directory nor an archive of files."""
    location = resolve_location(path)
    return is_polygon_file(location) or is_single_image(location)


def match_annotations(
    collection: Collection, path: PathLike | None, noun: str, orientation: str | None = None
) -> tuple[Collection, list[AnnotationSource | None]]:
    """Return `collection` without the annotations at `path`, and each image's annotation, or None if it has none.

    A single label image applies to every image. `orientation` is the value of --exif-orientation.
    """
    check_orientation(orientation)
    if not path:
        return collection, [None] * len(collection.rows)
    location, root = resolve_location(path), collection.root
    if not is_url(location) and not find_archive(location) and not os.path.exists(location):
        raise Refused(f"There is no {noun} at {path}. Check the path.")
    nested_prefixes = (f"{location}/",) if location.startswith(f"{root}/") else ()
    files = (source.file for source, _ in iter_sources(root, collection.rows))
    rows = collection.rows.loc[[file != location and not file.startswith(nested_prefixes) for file in files]]
    if rows.empty:
        raise Refused(f"{path} is given both as the images and as their {noun}. Check the paths.")
    collection, ids = replace(collection, rows=rows), rows["image"].tolist()
    if is_polygon_file(location):
        return collection, _locate_polygons(collection, match_polygons(root, location, ids), orientation)
    if is_single_file(location):
        return collection, [locate_annotation(location, orientation)] * len(rows)
    paths_by_id = list_masks(root, location, ids, collection.has_volumes)
    candidates = _list_candidates(root, ids, paths_by_id)
    if polygons := find_preferred_polygons(root, location, ids, [files[0].location for files in candidates if files]):
        return collection, _locate_polygons(collection, polygons, orientation)
    if collection.has_volumes and not any(candidates) and _holds_slices(paths_by_id.values()):
        return collection, [locate_annotation(location, orientation)] * len(rows)
    if not any(candidates):
        _refuse_unmatched(location, ids[0], list(paths_by_id), noun)
    sources, names_finder = _select_candidates(candidates, location, noun), _NamesFinder(location)
    sources = [source and names_finder.add_names(source._replace(orientation=orientation)) for source in sources]
    return collection, sources


def _holds_slices(paths: Iterable[str]) -> bool:
    """Return whether the `paths` that a directory lists are the slices of one volume, or one slice."""
    names = list(map(posixpath.basename, paths))
    return len(names) == 1 and (names[0] == ROOT_ENTRY or bool(BITMAP_PATTERN.search(names[0])))


def _locate_polygons(
    collection: Collection, locations: list[str], orientation: str | None
) -> list[AnnotationSource | None]:
    images = (source.file for source, _ in iter_sources(collection.root, collection.rows))
    pairs = zip(locations, images, strict=True)
    return [locate_annotation(location, orientation, image) if location else None for location, image in pairs]


def can_annotate_several(source: AnnotationSource) -> bool:
    """Return whether the file of `source` has other shapes for each image, as a COCO file and a GIS layer have."""
    if not source.has_polygons:
        return False
    contents = parse_file(source.rasters[0])
    with suppress(Exception):  # an unreadable image fails with the reason when it is read
        if isinstance(contents, Drawing):
            return "crs" in contents.coordinate_spaces and bool(
                read_source_header(ImageSource(source.image)).georeference
            )
    return True


def check_orientation(orientation: str | None) -> None:
    """Refuse an invalid value of --exif-orientation."""
    if orientation not in (None, *ORIENTATIONS):
        raise Refused(f"--exif-orientation takes {' or '.join(ORIENTATIONS)}, not {orientation!r}.")


def locate_annotation(path: PathLike, orientation: str | None = None, image: str = "") -> AnnotationSource:
    """Return the source of the label image `path` with the names beside it, or of its polygons for the file `image`."""
    _check_contents([location := resolve_location(path)], location)
    if is_polygon_file(location):
        return AnnotationSource((location,), orientation=orientation, image=image)
    return _NamesFinder(location).add_names(AnnotationSource((location,), orientation=orientation))


def has_planes(source: AnnotationSource) -> bool:
    """Return whether the polygons of `source` state which slice of their image they lie in."""
    return any(shape.plane is not None for shape in read_drawing(source.rasters[0], source.image).shapes)


def pair_slices(image: ImageSource, annotation: AnnotationSource | None, noun: str) -> dict[int, int]:
    """Return the annotation's page for the page of each slice of the stack `image`, or {} if that is no stack."""
    if not (image_pages := list_slice_pages(image)):
        return {}
    if annotation and annotation.has_polygons:
        if not has_planes(annotation._replace(image=image.file)):
            raise BadImage(
                f"it is a stack of {len(image_pages)} slices, and the polygons of its {noun} state no slice; "
                "select the annotated slice with --page"
            )
        return {page: plane for plane, page in enumerate(image_pages)}
    pages = list_slice_pages(ImageSource(annotation.rasters[0])) if annotation else []
    if len(pages) != len(image_pages):
        raise BadImage(
            f"it is a stack of {len(image_pages)} slices, and its {noun} has {len(pages) or 1}; "
            "give a label stack of the same length, or select the annotated slice with --page"
        )
    return dict(zip(image_pages, pages, strict=True))


def _check_contents(paths: Iterable[str], location: str) -> None:
    """Refuse `location` if any of `paths` is an annotation in an unsupported format."""
    for path in paths:
        for contents, extensions in UNSUPPORTED_CONTENTS.items():
            if path.lower().endswith(extensions):
                subject = location if path == location else f"{path} in {location}"
                raise Refused(
                    f"{subject} holds {contents} that is not supported. Export GeoJSON, or label images as PNG or TIFF."
                )


def _list_candidates(root: str, ids: list[str], paths_by_id: dict[str, str]) -> list[list[_Candidate]]:
    """Return the files from `list_masks` that may annotate each of `ids`. Exact names exclude the others."""
    candidates = list[list[_Candidate]]()
    for image_id, mask_ids in zip(ids, group_masks(ids, list(paths_by_id)), strict=True):
        files = [_Candidate(resolve_path(root, paths_by_id[name]), _find_variant(name, image_id)) for name in mask_ids]
        files = [file for file in files if not {*file.variant} & (AUXILIARY_WORDS | IMAGE_WORDS)] or files
        exact_files = [file for file in files if not file.variant][:1]
        candidates.append(exact_files or [file for file in files if not file.extra_words] or files)
    if any(not file.extra_words for files in candidates for file in files):  # then a_1 belongs to another image than a
        candidates = [[file for file in files if not "".join(file.extra_words).isdigit()] for files in candidates]
    return candidates


def _refuse_unmatched(location: str, image_id: str, label_paths: list[str], noun: str) -> NoReturn:
    """Refuse the directory `location`, which has the label images `label_paths`, as it annotates no image."""
    other_paths = [] if label_paths else list_files(location).other_paths
    cause = f"No {noun} in {location} is named like an image, such as {image_id}."
    if paths := label_paths or [path for path in other_paths if is_polygon_file(f"{location}/{path}")]:
        raise Refused(f"{cause} Start the name of each, such as {min(paths)}, with that of its image.")
    _check_contents(other_paths, location)
    raise Refused(f"{cause} It holds no label images or polygons.")


def _find_variant(path: str, image_id: str) -> tuple[str, ...]:
    words, image_words = (split_words(posixpath.splitext(name)[0]) for name in (path, image_id))
    for word in image_words:
        if word in words:
            words.remove(word)
    return tuple(words)


def _select_candidates(candidates: list[list[_Candidate]], location: str, noun: str) -> list[AnnotationSource | None]:
    """Return each image's label image, or its binary masks if the variants of the files are classes."""
    class_names = _name_variants({file.variant for files in candidates for file in files})
    locations = {name: list[str]() for name in sorted(set(class_names.values()))}
    for file in (file for files in candidates for file in files):
        locations[class_names[file.variant]].append(file.location)
    are_unique, has_splits = all(len(files) <= 1 for files in candidates), locations.keys() & SPLIT_ALIASES.keys()
    are_names = len(locations) > 1 and all(name and not name.isdigit() for name in locations)
    if are_unique and (has_splits or not are_names):
        return _get_label_images(candidates)
    label_variants = [name for name in locations if not all(map(_is_binary, locations[name][:INSPECTED_FILE_COUNT]))]
    if are_unique and label_variants:
        return _get_label_images(candidates)
    if len(label_variants) == 1:  # a label image, beside the masks of its classes
        candidates = [[file for file in files if class_names[file.variant] in label_variants] for files in candidates]
        if all(len(files) <= 1 for files in candidates):
            return _get_label_images(candidates)
    if label_variants or has_splits or "" in locations:
        examples = format_list(file.location.removeprefix(f"{location}/") for file in max(candidates, key=len))
        raise Refused(
            f"{location} has several files for one image, which are not the binary masks of its classes: {examples}. "
            f"Name a directory that holds one {noun} for each image."
        )
    labels = {name: label for label, name in enumerate(locations, 1)}
    names, sources = tuple(enumerate(locations, 1)), list[AnnotationSource | None]()
    for files in candidates:
        mask_labels = tuple(labels[class_names[file.variant]] for file in files)
        sources.append(AnnotationSource(tuple(file.location for file in files), mask_labels, names) if files else None)
    return sources


def _get_label_images(candidates: list[list[_Candidate]]) -> list[AnnotationSource | None]:
    return [AnnotationSource((files[0].location,)) if files else None for files in candidates]


def _name_variants(variants: set[tuple[str, ...]]) -> dict[tuple[str, ...], str]:
    """Return a class name for each of `variants`: the words that tell it from the others.

    Numbers count instances, unless there is nothing else.
    """
    shared_words = set.intersection(*map(set, variants))
    if shared_words & {"object", "instance"}:
        return dict.fromkeys(variants, "object")
    words = {variant: [word for word in variant if word not in shared_words | ROLE_WORDS] for variant in variants}
    texts = {variant: " ".join(word for word in words[variant] if not word.isdigit()) for variant in variants}
    return {variant: texts[variant] or " ".join(words[variant]) for variant in variants}


def _is_binary(location: str) -> bool:
    """Return whether the file `location` has 0 and one other label at most, apart from blended borders."""
    try:
        with open_annotation(location) as annotation:
            box = PixelBox.from_shape(tuple(np.minimum(annotation.shape, INSPECTED_SIZE)))
            statistics = LabelStatistics.from_labels(annotation.read_labels(box))
    except BadImage:  # a lossy mask can be thresholded, and an unreadable one fails with its image
        return True
    return len(statistics.pixel_counts.keys() - statistics.find_blended_labels() - {TRANSPARENT, 0}) <= 1


class _NamesFinder:
    """Finds the nearest names file of each label image, up to the directory above its own or above `location`."""

    def __init__(self, location: str) -> None:
        self.location, self.find_file, self.read_names = location, cache(self._find_file), cache(read_label_names)

    def add_names(self, source: AnnotationSource) -> AnnotationSource:
        path = "" if source.mask_labels else self.find_file(posixpath.dirname(source.rasters[0]), True)
        if not path:
            return source
        names, may_count_from_one = self.read_names(path)
        return source._replace(names=names, names_file=path, may_count_from_one=may_count_from_one)

    def _find_file(self, directory: str, search_parent: bool) -> str:
        with suppress(OSError):  # a bucket or server may deny what lies beside the annotations
            if path := next(filter(stat_file, (f"{directory}/{name}" for name in NAMES_FILE_NAMES)), ""):
                return path
        if not search_parent or (is_url(directory) and directory.count("/") < 3):
            return ""
        return self.find_file(posixpath.dirname(directory), directory.startswith(f"{self.location}/"))
