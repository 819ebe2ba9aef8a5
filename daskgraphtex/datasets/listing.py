"""List the files under a directory, an archive or a URL, and separate the images from maps and other files."""

import hashlib
import os
import random
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import compress
from posixpath import splitext
from typing import Any, NamedTuple
from urllib.parse import unquote
from zipfile import ZipInfo

from ..errors import Refused, require_extra
from ..images import formats, volume_formats
from ..io.archives import Archive, find_archive
from ..io.files import get_object_version
from ..io.storage import call_with_retry, is_http, is_url, open_filesystem, translate_storage_errors
from .collection import resolve_path, sample_indices
lazy from ..images.image import SIGNATURE_BYTES
lazy from ..images.source import is_map_header, open_file
lazy from .volume_entries import find_volume_entries

IMAGE_EXTENSIONS = formats.FILE_EXTENSIONS | {formats.ZARR_EXTENSION, *volume_formats.VOLUME_EXTENSIONS}
# Such a file is no slide and no volume, and only a sidecar can give it a pixel size.
BITMAP_PATTERN = re.compile(r"(?i)\.(png|jpe?g|jpe|jfif|bmp|dib|gif|webp|p[bgpnf]m|ras|sun|tga|avif|hei[cf]|hif)$")
# Recycle bins, snapshots and thumbnails of operating systems and file servers, in lower case. "trash" can be a class.
SYSTEM_DIRECTORIES = frozenset(
    {"__macosx", "network trash folder", "temporary items", "lost+found"}
    | {"$recycle.bin", "recycler", "system volume information", "found.000"}
    | {"#recycle", "#snapshot", "@eadir", "@sharebin", "@tmp"}
    | {"@recycle", "@recently-snapshot", "@__thumb", "~snapshot"}
)
MAX_HTTP_DEPTH = 20
MASK_SIDECAR_SUFFIX = ".msk"  # GDAL's mask of a.tif is a.tif.msk
FRACTIONS_FILE_NAME = "fractions.csv"
MAP_EXTENSIONS = (".png", ".tif", ".tiff", ".zarr", *volume_formats.NIFTI_EXTENSIONS)  # what `map` writes
DETECTIONS_FILE_NAME = "detections.csv"  # `detect` writes it beside its heat maps, which are marked as maps
LOCAL_SAMPLE_SIZE, REMOTE_SAMPLE_SIZE, COMPANION_SAMPLE_SIZE = 4096, 16, 200


class FileEntry(NamedTuple):
    """One file under a collection's root. The defaults represent a file that cannot be accessed."""

    path: str  # relative, with forward slashes
    size: int = 0
    modified: str = ""  # nanoseconds, an object's ETag, or the CRC in an archive
    stamp: int = 0  # differs between local files, and after any change, even where size and time do not


class _DirectoryEntry(FileEntry):
    """An OME-Zarr directory, which is an image whatever its name."""


class Listing(NamedTuple):
    """The files under a root, each list in order of path."""

    images: list[FileEntry]
    other_paths: list[str]
    maps: list[str]  # written by `map`, and therefore not among the images


def list_files(root: str, has_volumes: bool = False) -> Listing:
    """List the files under `root`, except hidden files and those inside a store. An image is one entry.

    That holds for an OME-Zarr directory, an MRXS with its data directory, the files of a DICOM slide or series, and
    with `has_volumes` a directory of slices. Videos are images only then, or where there are no others.
    """
    images, other_paths = [], []
    with translate_storage_errors(root):
        walk = _walk_http if is_http(root) else _walk_object_store if is_url(root) else _walk_local
        for file in _walk_archive(*member) if (member := find_archive(root)) else walk(root):
            if isinstance(file, _DirectoryEntry) or has_image_extension(file.path):
                images.append(FileEntry(*file))
            else:
                other_paths.append(file.path)
        images.sort()
        images = _select_dicom_slides(root, images, other_paths)
        volume_paths, member_paths = find_volume_entries(root, [file.path for file in images], other_paths, has_volumes)
        if volume_paths or member_paths:
            other_paths = [path for path in other_paths if path not in member_paths]
            images = [file for file in images if file.path not in member_paths]
            images = sorted(images + [FileEntry(path, *stat_file(f"{root}/{path}") or ()) for path in volume_paths])
    videos = {file.path for file in images if volume_formats.is_video(file.path)}
    if videos and not has_volumes and len(videos) < len(images):
        images, other_paths = [file for file in images if file.path not in videos], [*other_paths, *videos]
    map_paths = find_map_files(root, images, find_map_directories(other_paths))
    return Listing([file for file in images if file.path not in map_paths], sorted(other_paths), sorted(map_paths))


def has_image_extension(path: str) -> bool:
    """Return whether `path` ends in one of `IMAGE_EXTENSIONS`, ignoring case."""
    return path[path.rfind(".") :].lower() in IMAGE_EXTENSIONS or volume_formats.is_nifti(path)


def is_single_image(location: str) -> bool:
    """Return whether `location` names one image, which can be an OME-Zarr directory, and not a collection."""
    if formats.is_ome_zarr(location):
        return True
    is_file_name = has_image_extension(location) and not location.lower().endswith(formats.ZARR_EXTENSION)
    is_container = os.path.isdir(location) or location.lower().endswith(".zip")
    return not is_container and (is_file_name or os.path.isfile(location))


def check_slide_support(paths: Iterable[str]) -> None:
    """Raise `Refused` if one of `paths` needs OpenSlide, and the `slides` extra is not installed."""
    for path in paths:
        if formats.needs_openslide(path):
            return require_extra("slides", f"Reading {path}")


def _select_dicom_slides(root: str, images: list[FileEntry], other_paths: list[str]) -> list[FileEntry]:
    """Return `images` with only the largest level of each DICOM slide. Other DICOM files go to `other_paths`."""

    def read_instance(path: str) -> formats.DicomInstance | None:
        if not formats.is_dicom_slide(_read_first_bytes(location := resolve_path(root, path))):
            return None
        require_extra("slides", f"Reading {path}")
        with suppress(Exception), open_file(location, 0) as file:
            return formats.read_dicom_instance(file)
        return formats.DicomInstance(series=path, pixel_count=1)  # its row fails with the reason

    paths = [file.path for file in images if file.path.lower().endswith(formats.DICOM_EXTENSIONS)]
    levels_by_slide = defaultdict(list)
    for path, instance in zip(paths, apply_to_paths(root, read_instance, paths), strict=True):
        if instance:
            levels_by_slide[path.rpartition("/")[0], instance.series].append((-instance.pixel_count, path))
        else:
            other_paths.append(path)
    excluded_paths = set(paths) - {min(levels)[1] for levels in levels_by_slide.values()}
    return [file for file in images if file.path not in excluded_paths]


def apply_to_paths[T](root: str, function: Callable[..., T], *columns: Sequence[object]) -> list[T]:
    """Return `list(map(function, *columns))`. If `root` is a URL, the calls run in threads so that requests overlap."""
    with ThreadPoolExecutor(16) as executor:
        return list((executor.map if is_url(root) else map)(function, *columns))


def stat_file(location: str) -> tuple[int, str, int] | None:
    """Return the `size`, `modified` and `stamp` of a `FileEntry` for `location`, or None if there is no such file."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if formats.is_ome_zarr(location):
            return _summarise_members(formats.list_member_files(location))
        if volume_listing := volume_formats.list_volume_directory(location):
            return _summarise_members([*volume_listing.members])
        if member := find_archive(location):
            return _convert_zip_info(member[0].get_member(member[1]))
        if location.lower().endswith(formats.MRXS_EXTENSION) and os.path.isfile(location):
            return _summarise_members(formats.list_member_files(splitext(location)[0]), os.path.getsize(location))
        if is_url(location):
            filesystem, path = open_filesystem(location)
            return _convert_object_info(filesystem.info(path))
        return _convert_stat_result(call_with_retry(os.stat, location))
    return None


def _summarise_members(files: list[formats.MemberFile], extra_bytes: int = 0) -> tuple[int, str, int]:
    """Return the total size of an image's `files`, and a `modified` that changes with any of them."""
    return extra_bytes + sum(file.size for file in files), hashlib.sha256(repr(files).encode()).hexdigest()[:16], 0


def _convert_stat_result(status: os.stat_result) -> tuple[int, str, int]:
    return status.st_size, str(status.st_mtime_ns), (status.st_ino * 0x9E3779B97F4A7C15 + status.st_ctime_ns) % 2**63


def _convert_object_info(info: dict[str, Any]) -> tuple[int, str, int]:
    return info["size"] or 0, get_object_version(info), 0


def _convert_zip_info(info: ZipInfo) -> tuple[int, str, int]:
    return info.file_size, f"{info.CRC:08x}", 0


def _walk_local(root: str) -> Iterator[FileEntry]:
    if not os.path.isdir(root):
        raise Refused(f"There is no directory, manifest or image at {root}. Check the path.")
    # Real directories precede links, so that a directory reached both ways is listed once, under its own name.
    directories, links, visited, real_root = [""], list[str](), set[str](), os.path.realpath(root) + os.sep
    while directories or links:
        prefix = directories.pop() if directories else links.pop(0)
        real_path = os.path.join(os.path.realpath(directory := os.path.join(root, prefix)), "")
        if real_path in visited or (prefix and real_root.startswith(real_path)):
            continue
        visited.add(real_path)
        if prefix and any(os.path.exists(directory + name) for name in formats.ZARR_METADATA_NAMES):
            if formats.is_ome_zarr(directory[:-1]):
                yield _DirectoryEntry(prefix[:-1], *stat_file(directory[:-1]) or ())
            continue
        entries = call_with_retry(lambda path: list(os.scandir(path)), directory)
        data_directories = _find_mrxs_directories(entry.name for entry in entries)
        for entry in entries:
            if _is_hidden(entry.name) or entry.name in data_directories:
                continue
            try:
                if entry.is_dir():
                    (links if entry.is_symlink() else directories).append(f"{prefix}{entry.name}/")
                elif data_directories and splitext(entry.name)[0] in data_directories:
                    yield FileEntry(prefix + entry.name, *stat_file(entry.path) or ())
                else:
                    yield FileEntry(prefix + entry.name, *_convert_stat_result(entry.stat()))
            except OSError:
                status = None
                with suppress(OSError):  # this call retries; a broken link becomes a failed row
                    status = stat_file(entry.path)
                yield FileEntry(prefix + entry.name, *status or ())
        links.sort()


def _find_mrxs_directories(paths: Iterable[str]) -> set[str]:
    return {splitext(path)[0] for path in paths if path.lower().endswith(formats.MRXS_EXTENSION)}


def _walk_object_store(root: str) -> Iterator[FileEntry]:
    filesystem, base = open_filesystem(root)
    infos = {path[len(base) :].lstrip("/"): info for path, info in filesystem.find(base).items()}
    yield from (FileEntry(path, *_convert_object_info(infos[path])) for path in _select_visible_files(infos))
    paths = sorted(infos)
    for directory in _find_ome_zarr_directories(root, paths):
        members = paths[bisect_left(paths, f"{directory}/") : bisect_left(paths, f"{directory}0")]  # 0 follows /
        files = formats.to_member_files({path: infos[path] for path in members}, f"{directory}/")
        yield _DirectoryEntry(directory, *_summarise_members(files))


def _find_zarr_directories(paths: Iterable[str]) -> list[str]:
    """Return the outermost directories of the relative `paths` that are Zarr groups or arrays."""
    pairs, directories = (path.rpartition("/") for path in paths), list[str]()
    for prefix in sorted({f"{parent}/" for parent, _, name in pairs if parent and name in formats.ZARR_METADATA_NAMES}):
        if not directories or not prefix.startswith(f"{directories[-1]}/"):
            directories.append(prefix[:-1])
    return directories


def _find_ome_zarr_directories(root: str, paths: Iterable[str]) -> list[str]:
    directories = [path for path in _find_zarr_directories(paths) if not any(map(_is_hidden, path.split("/")))]
    return list(
        compress(directories, apply_to_paths(root, formats.is_ome_zarr, [f"{root}/{path}" for path in directories]))
    )


def _walk_archive(archive: Archive, directory: str) -> Iterator[FileEntry]:
    prefix = directory and f"{directory}/"
    infos = {path.removeprefix(prefix): info for path, info in archive.members.items() if path.startswith(prefix)}
    return (FileEntry(path, *_convert_zip_info(infos[path])) for path in _select_visible_files(infos))


def _walk_http(root: str) -> Iterator[FileEntry]:
    """Follow the links of a server's index pages downwards. They give no sizes, so each image needs a request."""
    directories, paths = [""], list[str]()
    while directories:
        filesystem, url = open_filesystem(f"{root}/{(directory := directories.pop())}")
        links = {link.removeprefix(url).removeprefix("./") for link in filesystem.ls(url, detail=False)}
        for name in (unquote(link) for link in links if re.fullmatch(r"[^./?#][^/?#]*/?", link)):
            (directories if name.endswith("/") and name.count("/") == 1 else paths).append(directory + name)
        if directory.count("/") > MAX_HTTP_DEPTH:
            raise Refused(f"The directories of {root} link to each other in a cycle. List the images in a manifest.")
    paths = _select_visible_files(paths)
    statuses = apply_to_paths(root, lambda path: has_image_extension(path) and stat_file(f"{root}/{path}"), paths)
    return (FileEntry(path, *status or ()) for path, status in zip(paths, statuses, strict=True))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in SYSTEM_DIRECTORIES


def _select_visible_files(paths: Collection[str]) -> list[str]:
    """Return the `paths` that are files, and neither hidden nor inside a store or another image's directory."""
    prefixes = tuple(f"{directory}/" for directory in (*_find_zarr_directories(paths), *_find_mrxs_directories(paths)))
    files = (path for path in paths if path and path[-1] != "/" and not path.startswith(prefixes))
    return [path for path in files if not any(map(_is_hidden, path.split("/")))]


def find_companion_files(paths: Sequence[str]) -> dict[str, list[tuple[str, str]]]:
    """Return pairs such as a.jpg and a_lesion.png in a sample of the sorted `paths`, by the companion's suffix."""
    pairs = defaultdict(list)
    for image in (path for i in sample_indices(len(paths), COMPANION_SAMPLE_SIZE) for path in paths[i : i + 2]):
        stem = splitext(image)[0]
        for first in (bisect_left(paths, stem + separator) for separator in "._-"):
            for path in paths[first : first + 3]:
                if path != image and path.startswith(stem) and re.fullmatch(r"[-_.][^/]*", suffix := path[len(stem) :]):
                    pairs[suffix].append((image, path))
    return pairs


def find_map_files(root: str, files: list[FileEntry], map_directories: tuple[str, ...] = ()) -> set[str]:
    """Call `find_maps` on the `files` that have a size. A named pipe has none, and opening it would block."""
    return find_maps(root, (file.path for file in files if file.size), map_directories)


def find_maps(root: str, paths: Iterable[str], map_directories: tuple[str, ...] = ()) -> set[str]:
    """Return the `paths`, relative to `root`, whose header shows that `map` wrote them.

    Opening a million files is too slow, so each round reads a random sample of the files, and one file from each of a
    sample of the directories. A directory with a map, or under `map_directories`, is read completely. The search ends
    with a round that finds no map. `read_image` rejects any map that the samples miss.
    """
    sample_size, generator = REMOTE_SAMPLE_SIZE if is_url(root) else LOCAL_SAMPLE_SIZE, random.Random(0)
    unread_paths, map_paths = defaultdict[str, list[str]](list), set[str]()
    for path in paths:
        if path.lower().endswith(MAP_EXTENSIONS):
            unread_paths[path[: path.rfind("/") + 1]].append(path)

    def sample(population: list[str]) -> list[str]:
        return generator.sample(population, min(len(population), sample_size))

    def select_maps(paths: list[str]) -> set[str]:
        return set(compress(paths, apply_to_paths(root, is_map_file, [resolve_path(root, path) for path in paths])))

    directories = {directory for directory in unread_paths if directory.startswith(map_directories)}
    while True:
        map_paths |= select_maps([path for directory in directories for path in unread_paths.pop(directory)])
        sampled_paths = {*sample([path for group in unread_paths.values() for path in group])}
        sampled_paths |= {unread_paths[directory][0] for directory in sample(list(unread_paths))}
        if not (directories := {path[: path.rfind("/") + 1] for path in select_maps(list(sampled_paths))}):
            return map_paths


def find_map_directories(paths: Iterable[str]) -> tuple[str, ...]:
    """Return the directory prefix of each table of `map` or `detect` among the relative `paths`; "" is the root."""
    tables = (path for path in paths if path.rpartition("/")[2] in (FRACTIONS_FILE_NAME, DETECTIONS_FILE_NAME))
    return tuple(path[: path.rfind("/") + 1] for path in tables)


def is_map_file(location: str) -> bool:
    """Return whether `map` wrote the file at `location`. An unreadable file is no map, and fails when it is decoded."""
    return is_map_header(_read_first_bytes(location))


def _read_first_bytes(location: str) -> bytes:
    """Return `SIGNATURE_BYTES` of a file, or b"". `images.source.read_signature` would load all of a small one."""
    with suppress(Exception):  # each storage backend has its own errors
        if location.lower().endswith(formats.ZARR_EXTENSION):
            return open_file(location, 0).read(SIGNATURE_BYTES)
        member = find_archive(location)
        if is_url(location) and not member:
            filesystem, path = open_filesystem(location)
            return bytes(filesystem.cat_file(path, start=0, end=SIGNATURE_BYTES))[:SIGNATURE_BYTES]
        with member[0].open_stream(member[1]) if member else open(location, "rb", buffering=0) as stream:
            return stream.read(SIGNATURE_BYTES)
    return b""
