"""`discover_collection`: from a directory, an archive, a manifest, a file or a list of paths to a `Collection`."""

import fnmatch
import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..config.options import DiscoveryOptions, ReadOptions
from ..config.settings import describe_unknown_name
from ..errors import Refused
from ..formatting import format_count, format_list
from ..images.readers.unsupported import UnsupportedFormat, find_unsupported_by_extension, find_unsupported_by_signature
from ..images.source import MAP_REASON, MISSING_MASK, FileMapper, ImageSource, map_in_threads, read_signature
from ..images.tiling import Tiling
from ..io.archives import find_archive, read_bytes
from ..io.storage import PathLike, resolve_location, translate_storage_errors
from . import listing
from .collection import (
    COLLECTION_COLUMNS,
    GEOREFERENCE_COLUMNS,
    Collection,
    encode_path,
    find_common_prefix,
    resolve_path,
    sample_indices,
    to_image_id,
)
from .layouts import IMAGE_WORDS, MASK_WORDS, Columns, get_stem, infer_columns, split_words
from .listing import MASK_SIDECAR_SUFFIX, FileEntry, Listing, apply_to_paths, has_image_extension, stat_file
from .manifest import Manifest, PathResolver, build_manifest, read_manifest
from .masks import detect_masks, match_masks
from .metadata_files import read_metadata_files
from .spreadsheets import TABLE_SUFFIXES
from .survey import Survey, has_slide_extension
from .tiles import expand_tiles
from .volume_entries import ROOT_ENTRY
from .volumes import check_volume_support, drop_other_dimensions, has_mostly_volumes
lazy from .tile_labels import label_rows

type Images = PathLike | Iterable[PathLike] | pd.DataFrame
EXCLUSIVE_OPTIONS = (
    ("tiles", "tile_size", "regions"),
    ("label_column", "label_pattern", "annotations"),
    ("annotations", "regions"),
    ("group_column", "group_pattern", "no_groups"),
    ("mask_value", "regions"),
    ("volumes", "page"),
    ("volumes", "annotations"),
)


class StoredOptions(NamedTuple):
    """What a store remembers of its collection."""

    root: str = ""  # it is kept, so that ids do not change with a list of paths
    mask_location: str = ""  # perhaps relative to the root
    overridable_columns: Container[str] = ()  # a manifest that has one of these overrides the options for it
    inherited_options: Container[str] = ()  # the options that come from the store, and not from this run
    tile_rows: pd.DataFrame | None = None
    has_slides: bool | None = None  # None if there is no store, or it has no rows

    def resolve_mask_location(self, options: DiscoveryOptions, root: str) -> str | None:
        """Return the absolute location of the masks that `options` name, or else of the stored ones."""
        if options.masks is not None or not self.mask_location:
            return options.masks and resolve_location(options.masks)
        return root if self.mask_location == "." else resolve_path(root, self.mask_location)


class _FileTable(NamedTuple):
    """The image files under `root`, and the `columns` that the `manifests` give them."""

    root: str
    files: list[FileEntry]
    columns: Columns
    use_paths: bool = False  # whether directory and file names supply the missing columns
    manifests: Sequence[Manifest] = ()
    manifest_location: str | None = None  # "" for a DataFrame
    other_paths: set[str] | None = None  # the files that are not images, if the root was listed


def discover_collection(
    images: Images,
    options: DiscoveryOptions,
    read_options: ReadOptions | None = None,
    *,
    tiling: Tiling | None = None,
    stored_options: StoredOptions | None = None,
    file_mapper: FileMapper = map_in_threads,
    infer_labels: bool = True,
    needs_columns: bool = False,
    slide_tile_size: int | None = None,
    infer_resolution: bool = False,
    infer_volumes: bool = False,
) -> Collection:
    """Return the collection of `images`. `tiling` overrides the tiling in `options`.

    Parameters
    ----------
    infer_labels : without it, no labels or groups are inferred, so an ambiguous layout is not refused.
    needs_columns : read the tables beside a directory's images even without `infer_labels`.
    slide_tile_size : the tile size of a collection that has slides and no tiling. By default, slides stay whole.
    infer_resolution : choose the `Collection.inferred_scale`, unless `read_options` has a resolution.
    infer_volumes : add `volumes` to it if most files declare a z axis, unless `read_options` has a page.
    """
    read_options, stored, notes = read_options or ReadOptions(), stored_options or StoredOptions(), list[str]()
    tiling = tiling or Tiling.from_options(options)
    _check_exclusive_options(options, read_options)
    list_images = partial(_list_images, images, options, stored, infer_labels or needs_columns, notes)
    table, inferred = list_images(read_options), dict[str, Any]()
    check_volume_support([file.path for file in table.files])
    if infer_volumes and _should_read_volumes(table, read_options):
        read_options, inferred = replace(read_options, volumes=True), {"volumes": True}
        _check_exclusive_options(options, read_options)
        if table.other_paths is not None:  # a directory has other rows then
            notes.clear()
            table = list_images(read_options)
    root, files, reserved_names = table.root, table.files, {*COLLECTION_COLUMNS, *GEOREFERENCE_COLUMNS}
    reserved_names -= {"label", "group", "mask"}
    columns = {f"manifest_{name}" if name in reserved_names else name: cells for name, cells in table.columns.items()}
    for name in sorted(reserved_names & table.columns.keys()):
        notes.append(f'The column "{name}" is named "manifest_{name}", as every collection has a "{name}" of its own.')
    manifest_columns = None if table.manifest_location is None else tuple(columns)
    options = _reconcile_options(options, stored, table)

    listing.check_slide_support(file.path for file in files)
    has_volumes = bool(read_options.volumes)
    needs_survey = infer_resolution or (slide_tile_size and stored.has_slides is None)
    survey = Survey.from_files(root, files, read_options.page, has_volumes) if needs_survey else Survey()
    has_slides = bool(slide_tile_size and (stored.has_slides or survey.has_slides or has_slide_extension(files)))
    if has_slides and not any(tiling):
        tiling = Tiling(tile_size=slide_tile_size)
        notes.append(f"Slides are cut into tiles of {slide_tile_size} pixels, without glass; --tile-size changes that.")
    scale = inferred | (survey.choose_scale(read_options, notes) if infer_resolution else {})
    read_options = replace(read_options, **scale)

    ids = paths = [to_image_id(file.path) for file in files]
    columns = infer_columns(paths, columns, options, table.use_paths, notes, has_slides) if infer_labels else columns
    if options.annotations and any(columns.get("label", ())):
        columns["manifest_label"] = columns.pop("label")
    if options.masks:
        columns["mask"] = match_masks(root, options.masks, paths, has_volumes)
    if len(set(paths)) < len(paths):
        ids, columns["group"] = _make_ids_unique(root, files, paths, columns)
    with translate_storage_errors(root):
        if not any(columns.get("mask", ())):
            if options.regions or (infer_labels and read_options.mask_value is not None):
                flag = "--regions" if options.regions else "--mask-value"
                raise Refused(f"{flag} needs masks. Give them with --masks, or in a manifest's mask column.")
            columns["mask"] = apply_to_paths(root, partial(_find_mask_sidecar, table), files)
        if any(columns["mask"]):
            files = apply_to_paths(root, partial(_add_mask_version, root), files, columns["mask"])
            columns["mask"] = [encode_path(mask) for mask in columns["mask"]]

    data: dict[str, Any] = dict.fromkeys(COLLECTION_COLUMNS, "") | columns
    data |= {"image": ids, "parent": ids, "top": 0, "left": 0}
    data["file"] = ["" if name == file.path else encode_path(file.path) for name, file in zip(ids, files, strict=True)]
    data["bytes"], data["modified"] = [file.size for file in files], [file.modified for file in files]
    rows = pd.DataFrame(data | {"_stamp": np.array([file.stamp for file in files], np.int64)})
    if any(tiling):
        rows = expand_tiles(root, rows, tiling, read_options, stored.tile_rows, file_mapper, has_slides)
    if options.annotations:
        rows["label"] = label_rows(root, rows, options.annotations, tiling, read_options, notes)
    manifest = table.manifest_location or ""
    return Collection(root, rows, options, tiling, notes, manifest, manifest_columns, has_slides, scale, has_volumes)


def _should_read_volumes(table: _FileTable, read_options: ReadOptions) -> bool:
    return not read_options.volumes and read_options.page is None and has_mostly_volumes(table.root, table.files)


def _check_exclusive_options(options: DiscoveryOptions, read_options: ReadOptions) -> None:
    is_set = options.to_dict() | {key: value is not None for key, value in read_options.to_dict().items()}
    for keys in EXCLUSIVE_OPTIONS:
        if len(flags := [f"--{key.replace('_', '-')}" for key in keys if is_set[key]]) > 1:
            raise Refused(f"{' and '.join(flags)} contradict each other. Give one of them.")


def _reconcile_options(options: DiscoveryOptions, stored: StoredOptions, table: _FileTable) -> DiscoveryOptions:
    """Drop the inherited `options` that `table` overrides or lacks a column for. Refuse an explicit unknown column."""
    changes: dict[str, Any] = {"masks": stored.resolve_mask_location(options, table.root)}
    if location := options.annotations:
        if "annotations" in stored.inherited_options and f"{location}/".startswith(f"{stored.root}/"):
            location = table.root + location.removeprefix(stored.root)  # they move with their images
        changes["annotations"] = resolve_location(location)
    for key in ("label_column", "group_column"):
        if (header := getattr(options, key)) and not any(manifest.find_column(header) for manifest in table.manifests):
            if key not in stored.inherited_options:
                names = list(dict.fromkeys(name for manifest in table.manifests for name in manifest.columns))
                remedy = "pass the manifest in place of the directory"
                cause = describe_unknown_name("column", header, names) if names else remedy
                raise Refused(f"--{key.replace('_', '-')}: {cause}.")
            changes[key] = None
    for column in ("label", "group") if table.manifest_location is not None else ():
        if column in table.columns and column in stored.overridable_columns:
            changes |= {"label_pattern": None} if column == "label" else {"group_pattern": None, "no_groups": False}
    return replace(options, **changes)


def _make_ids_unique(root: str, files: list[FileEntry], paths: list[str], columns: Columns) -> tuple[list[str], ...]:
    """Return the ids and the groups where an image has several masks. Its ids get their masks' names, and one group."""
    counts, masks = Counter(paths), columns.get("mask") or [""] * len(paths)
    if len(counts) < len({file.path for file in files}):
        conflicts = format_list(path for path, count in counts.items() if count > 1)
        raise Refused(f"Two files in {root} differ only in how accents are encoded: {conflicts}. Rename one.")
    if len({*(pairs := list(zip(paths, masks, strict=True)))}) < len(paths):
        raise Refused("The manifest gives an image several masks, and --masks would replace them with one. Omit it.")
    stem_counts = Counter((path, get_stem(mask)) for path, mask in pairs)
    pairs = [(path, get_stem(mask) if stem_counts[path, get_stem(mask)] == 1 else mask) for path, mask in pairs]
    ids = [f"{path}#{to_image_id(suffix)}" if counts[path] > 1 and suffix else path for path, suffix in pairs]
    return ids, [group or path for group, path in zip(columns.get("group") or paths, paths, strict=True)]


def _find_mask_sidecar(table: _FileTable, file: FileEntry) -> str:
    """Return the path of the mask that GDAL stores beside `file`, or ""."""
    path = file.path + MASK_SIDECAR_SUFFIX
    if table.other_paths is not None:
        return path if path in table.other_paths else ""
    return path if file.path.lower().endswith((".tif", ".tiff")) and stat_file(resolve_path(table.root, path)) else ""


def _add_mask_version(root: str, file: FileEntry, mask: str) -> FileEntry:
    """Combine the size, time and stamp of `mask` with those of `file`, so that a changed mask is a changed file."""
    if not mask:
        return file
    size, modified, stamp = (mask != MISSING_MASK and stat_file(resolve_path(root, mask))) or (0, "", 0)
    return FileEntry(file.path, file.size + size, f"{file.modified} {modified}", file.stamp ^ stamp >> 1)


def _list_images(
    images: Images,
    options: DiscoveryOptions,
    stored: StoredOptions,
    infer_labels: bool,
    notes: list[str],
    read_options: ReadOptions,
) -> _FileTable:
    root = resolve_location(options.root) if options.root else ""
    if not isinstance(images, str | os.PathLike):
        is_array = getattr(images, "ndim", 1) > 1 and not isinstance(images, pd.DataFrame)
        manifest = build_manifest([images] if is_array else images, root or ".")
        resolver = PathResolver(root or _find_common_root(manifest.columns["path"], stored.root))
        location = "" if len(manifest.columns) > 1 else None  # a bare list of paths is labelled like a directory
        return _list_manifest(manifest, resolver, location, options, notes, infer_labels, skip_maps=infer_labels)
    location = resolve_location(images)
    if location.lower().endswith(TABLE_SUFFIXES) and not os.path.isdir(location):
        resolver = PathResolver(root or posixpath.dirname(location))
        manifest = read_manifest(location, resolver)
        return _list_manifest(manifest, resolver, location, options, notes, infer_labels, skip_maps=True)
    if root:
        raise Refused(f"--root says where a manifest's paths start, and {location} is no manifest. Leave it out.")
    with translate_storage_errors(location):
        is_file = listing.is_single_image(location)
        status = stat_file(location) if is_file else None
    if not status and not (is_file and not find_archive(location) and os.path.lexists(location)):
        return _list_directory(location, options, stored, infer_labels, notes, read_options)
    _check_formats([location], location)
    file = FileEntry(posixpath.basename(location), *status or ())
    if file.size and listing.is_map_file(location):
        raise Refused(f"Cannot use {location} as an image: {MAP_REASON}.")
    return _FileTable(posixpath.dirname(location), [file], {})


def _find_common_root(paths: list[str], stored_root: str) -> str:
    """Return the deepest directory that holds all `paths`, or `stored_root` if it holds any, so that ids are stable."""
    if stored_root and any(path.startswith(f"{stored_root}/") for path in paths):
        return stored_root
    extreme_paths = (select(filter(None, paths), default="") for select in (min, max))
    return "/".join(find_common_prefix([path.split("/")[:-1] for path in extreme_paths])) or "/"


def _list_manifest(
    manifest: Manifest,
    resolver: PathResolver,
    location: str | None,
    options: DiscoveryOptions,
    notes: list[str],
    infer_labels: bool,
    skip_maps: bool,
) -> _FileTable:
    """Resolve `manifest`. Without `skip_maps`, a map keeps its row and fails later, as `predict` answers each item."""
    with translate_storage_errors(location or resolver.root):
        files = resolver.resolve_rows(manifest)
    _check_formats([file.path for file in files], manifest.name)
    notes += [*manifest.notes, *resolver.describe_padded_ids()]
    columns = manifest.assign_labels(options, notes, needs_targets=infer_labels)
    if location is not None:
        notes.insert(0, f"Read {', '.join(columns)} from {posixpath.basename(location) or 'the table'}.")
    map_paths = listing.find_map_files(resolver.root, files) if skip_maps else set()
    if map_paths or options.include or options.exclude:
        images = [file for file in files if file.path not in map_paths]
        notes += [describe_skipped_maps(manifest.name, map_paths, len(images))] if map_paths else []
        is_selected = list(map({*_apply_globs(images, options, notes)}.__contains__, files))
        columns = {name: list(compress(cells, is_selected)) for name, cells in columns.items()}
        files = list(compress(files, is_selected))
    del columns["path"]
    return _FileTable(resolver.root, files, columns, location is None, [manifest], location)


def _list_directory(
    root: str,
    options: DiscoveryOptions,
    stored: StoredOptions,
    infer_labels: bool,
    notes: list[str],
    read_options: ReadOptions,
) -> _FileTable:
    contents, is_excluded = listing.list_files(root, bool(read_options.volumes)), _compile_globs(options.exclude or ())
    notes += [describe_skipped_maps(root, contents.maps, len(contents.images))] if contents.maps else []
    if not contents.images:
        raise Refused(_describe_missing_images(root, contents.other_paths))
    files = _select_images(root, contents, options, stored.resolve_mask_location(options, root), notes)
    if read_options.page is None:
        files = drop_other_dimensions(root, files, bool(read_options.volumes), notes)
    if [file.path for file in files] == [ROOT_ENTRY]:
        return _FileTable(posixpath.dirname(root), [files[0]._replace(path=posixpath.basename(root))], {})
    tables = [path for path in contents.other_paths if path.lower().endswith(TABLE_SUFFIXES) and not is_excluded(path)]
    has_metadata = infer_labels and bool(tables)
    columns, manifests = read_metadata_files(root, files, tables, options, notes) if has_metadata else ({}, [])
    used_paths = {manifest.name.removeprefix(f"{root}/") for manifest in manifests}
    polygon_paths = _find_polygon_files(
        contents.images, [path for path in contents.other_paths if path not in used_paths]
    )
    if polygon_paths and infer_labels and not (options.annotations or options.masks):
        subject = format_count(len(polygon_paths), "polygon file")
        notes.append(f"Found {subject}, such as {min(polygon_paths)}; --annotations labels tiles by their classes.")
    used_paths |= polygon_paths
    unused_paths = [path for path in contents.other_paths if path not in used_paths]
    notes += _describe_skipped_files([path for path in unused_paths if not path.endswith(MASK_SIDECAR_SUFFIX)])
    return _FileTable(root, files, columns, True, manifests, other_paths={*contents.other_paths})


def _find_polygon_files(images: list[FileEntry], paths: list[str]) -> set[str]:
    """Return the `paths` that have a polygon format's own extension, or are JSON or zip files named like `images`."""
    polygon_paths = {path for path in paths if path.lower().endswith((".geojson", ".roi"))}
    if candidates := [path for path in paths if path.lower().endswith((".json", ".zip"))]:
        names = {posixpath.basename(file.path).partition(".")[0] for file in images}
        polygon_paths |= {path for path in candidates if posixpath.basename(path).partition(".")[0] in names}
    return polygon_paths


def _select_images(
    root: str, contents: Listing, options: DiscoveryOptions, mask_location: str | None, notes: list[str]
) -> list[FileEntry]:
    """Return the images of `contents` that the globs select, without masks and a README's illustrations."""
    paths, masks = [file.path for file in contents.images], set[str]()
    if mask_location and mask_location.startswith(f"{root}/"):
        prefix = f"{mask_location.removeprefix(f'{root}/')}/"
        masks = {path for path in paths if f"{path}/".startswith(prefix)}
        masks = masks if len(masks) < len(paths) else set()
    illustrations = _find_readme_illustrations(root, paths, contents.other_paths)
    if _has_mask_candidates(candidates := [path for path in paths if path not in masks and path not in illustrations]):
        masks |= detect_masks(root, candidates)
    files = _apply_globs(contents.images, options, notes)
    if mask_globs := [glob for glob in options.include or () if MASK_WORDS & {*split_words(glob)}]:
        masks -= {*filter(_compile_globs(mask_globs), masks)}
    if not (images := [file for file in files if file.path not in masks and file.path not in illustrations]):
        return files  # the user selected nothing but such files
    if masks:
        usage = "they are applied" if mask_location else "--masks applies them"
        notes.append(f"Took {format_count(len(masks), 'file')} such as {min(masks)} for masks, not images; {usage}.")
    notes += [f"Left out what a README shows: {format_list(sorted(illustrations))}."] if illustrations else []
    return images


def _has_mask_candidates(paths: Sequence[str]) -> bool:
    """Return whether the names of the sorted `paths` give `detect_masks` anything to inspect."""
    words = {*split_words("/".join({path.rpartition("/")[0] for path in paths}))}
    if words & (MASK_WORDS | IMAGE_WORDS) or listing.find_companion_files(paths):
        return True
    all_names = "\n".join(path.rpartition("/")[2] for path in paths).lower()
    return any(word in all_names for word in MASK_WORDS)


def _find_readme_illustrations(root: str, paths: list[str], other_paths: list[str]) -> set[str]:
    """Return the `paths` that a README embeds. One that shares its directory with other images is a sample of those."""
    illustrations = set[str]()
    for readme in (path for path in other_paths if posixpath.basename(path).lower().startswith("readme")):
        prefix = readme[: readme.rfind("/") + 1]
        with suppress(Refused):
            text = read_bytes(f"{root}/{readme}").decode(errors="replace")
            links = re.findall(r"""(?:!\[[^\]\n]*\]\(|<img[^>]* src=["']|image:: )([^)"'\s]+)""", text)
            stems = {posixpath.splitext(posixpath.normpath(prefix + link))[0] for link in links}
            nested_paths = {path for path in paths if path.startswith(prefix)} if stems else set()
            embedded_paths = {path for path in nested_paths if posixpath.splitext(path)[0] in stems}
            data_directories = set(map(posixpath.dirname, nested_paths - embedded_paths))
            if len(data_directories.union(map(posixpath.dirname, embedded_paths))) > 1:
                illustrations |= {path for path in embedded_paths if posixpath.dirname(path) not in data_directories}
    return illustrations


def _apply_globs(files: list[FileEntry], options: DiscoveryOptions, notes: list[str]) -> list[FileEntry]:
    """Return the `files` that --include and --exclude select."""
    total_count, flags = len(files), list[str]()
    for flag, globs, keep_matches in (("--include", options.include, True), ("--exclude", options.exclude, False)):
        if globs:
            is_match, example, flags = _compile_globs(globs), files[0].path, [*flags, flag]
            if not (files := [file for file in files if is_match(file.path) == keep_matches]):
                raise Refused(f"{flag} {' '.join(globs)} leaves no images. It is matched to paths like {example}.")
    if flags:
        subject = f"{' and '.join(flags)} {'leave' if flags[1:] else 'leaves'}"
        notes.append(f"{subject} out {total_count - len(files)} of {format_count(total_count, 'file')}.")
    return files


def _compile_globs(globs: Sequence[str]) -> Callable[[str], bool]:
    """Return a test of whether any run of a path's components matches one of `globs`, ignoring case."""
    patterns = {re.sub(r"^(\./|\*\*/)+", "", to_image_id(glob).replace("\\", "/")).strip("/") for glob in globs}
    patterns |= {pattern.replace("**/", "") for pattern in patterns}
    regex = re.compile("|".join(fnmatch.translate(f"*/{pattern}/*") for pattern in patterns), re.IGNORECASE)
    return lambda path: bool(globs and regex.match(f"/{to_image_id(path)}/"))


def describe_skipped_maps(source: str, map_paths: set[str] | list[str], image_count: int) -> str:
    """Return a note on the skipped `map_paths`, or refuse a `source` that has no images besides them."""
    if not image_count:
        raise Refused(f"{source} holds only maps, such as {min(map_paths)}: {MAP_REASON}. Name the images.")
    return f"Skipped {format_count(len(map_paths), 'file')} that map or detect wrote, such as {min(map_paths)}."


def _describe_skipped_files(paths: list[str]) -> list[str]:
    formats = list(map(find_unsupported_by_extension, paths))
    format_counts = Counter(filter(None, formats))
    notes = [f"Skipped {format_count(count, 'file')}: {kind.format_reason()}." for kind, count in format_counts.items()]
    unknown_paths = (path for path, kind in zip(paths, formats, strict=True) if not kind)
    extensions = Counter(posixpath.splitext(path)[1].lower() or "no extension" for path in unknown_paths)
    summary = ", ".join(f"{count} {extension}" for extension, count in extensions.most_common(8))
    return [*notes, f"Skipped by extension: {summary}."] if extensions else notes


def _check_formats(paths: Sequence[str], source: str) -> None:
    """Refuse `paths` if all of them have unsupported formats."""
    if all(not has_image_extension(path) and find_unsupported_by_extension(path) for path in paths):
        raise Refused(_describe_unsupported(source, map(find_unsupported_by_extension, paths)))


def _describe_unsupported(source: str, formats: Iterable[UnsupportedFormat | None]) -> str:
    return f"Cannot read {source}: {'. '.join(kind.format_reason() for kind in dict.fromkeys(formats) if kind)}."


def _describe_missing_images(root: str, paths: list[str]) -> str:
    """Explain why `paths` include no image. A sample of them is opened, as DICOM files often have no extension."""
    signatures = (read_signature(ImageSource(f"{root}/{paths[index]}")) for index in sample_indices(len(paths), 8))
    if any(formats := [*map(find_unsupported_by_extension, paths), *map(find_unsupported_by_signature, signatures)]):
        return _describe_unsupported(root, formats)
    if archives := [path for path in paths if path.lower().endswith(".zip")]:
        return f"{root} holds archives and no images. Name one of them, such as {root}/{archives[0]}."
    return " ".join([f"No images in {root}. Check the path.", *_describe_skipped_files(paths)])
