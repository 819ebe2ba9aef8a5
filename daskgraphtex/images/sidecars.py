"""Finding the files that georeference an image from beside it. Each directory is listed once, not probed per image."""

import os
import posixpath
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from urllib.parse import unquote

from ..io.archives import Archive, find_archive, read_bytes
from ..io.storage import call_with_retry, is_http, is_transient_error, is_url, open_filesystem

WORLD_FILE_SUFFIX, PROJECTION_SUFFIX, RPC_SUFFIX, PAM_SUFFIX = ".wld", ".prj", ".rpb", ".aux.xml"
REMOTE_LISTING_SECONDS = 60  # for which a remote directory's listing is reused
TIMESTAMP_RESOLUTION_SECONDS = 0.05  # a directory that changed more recently can change again with the same time

type SidecarLocations = tuple[tuple[str, str], ...]  # a standard suffix and a location; any world file's is ".wld"
type Sidecars = Mapping[str, bytes]  # the contents, by that suffix


def find_sidecars(location: str) -> SidecarLocations:
    """Return the sidecars of the image at `location`, whatever their letter case, from a cached listing."""
    directory = posixpath.dirname(location)
    if is_url(location):
        version = time.monotonic() // REMOTE_LISTING_SECONDS
    elif os.path.isdir(directory) and abs(time.time() - os.path.getmtime(directory)) > TIMESTAMP_RESOLUTION_SECONDS:
        version = os.path.getmtime(directory)
    else:
        return _match_sidecars(location, _index_directory(directory))
    return _match_sidecars(location, _index_directory_cached(directory, version))


def find_all_sidecars(locations: Sequence[str]) -> list[SidecarLocations]:
    """Return the sidecars of each of `locations`, from one new listing of each directory."""
    directories = list({posixpath.dirname(location) for location in locations})
    with ThreadPoolExecutor(16) as threads:
        indices = dict(zip(directories, threads.map(_index_directory, directories), strict=True))
    return [_match_sidecars(location, indices[posixpath.dirname(location)]) for location in locations]


def read_sidecars(locations: SidecarLocations | None) -> Sidecars:
    """Return the content of each sidecar in `locations`."""
    return {suffix: read_bytes(location) for suffix, location in locations or ()}


def _match_sidecars(location: str, index: Mapping[str, str]) -> SidecarLocations:
    if not index:
        return ()
    directory, name = posixpath.split(location)
    stem, extension = posixpath.splitext(name)
    world_names = f"{stem}{extension[:2]}{extension[-1:]}w", f"{name}w", stem + WORLD_FILE_SUFFIX  # .tfw, .tifw, .wld
    candidates = {WORLD_FILE_SUFFIX: world_names, PAM_SUFFIX: (name + PAM_SUFFIX,)}
    candidates |= {suffix: (stem + suffix,) for suffix in (PROJECTION_SUFFIX, RPC_SUFFIX)}
    sidecars = []
    for suffix, names in candidates.items():
        if matches := [index[name.casefold()] for name in names if name.casefold() in index]:
            sidecars.append((suffix, posixpath.join(directory, matches[0])))
    return tuple(sidecars)


def _index_names(names: Iterable[str]) -> dict[str, str]:
    """Return the `names` that can be sidecars, by their case-folded form."""
    suffixes = ("w", WORLD_FILE_SUFFIX, PAM_SUFFIX, PROJECTION_SUFFIX, RPC_SUFFIX)
    return {name.casefold(): name for name in names if name.casefold().endswith(suffixes)}


@lru_cache(maxsize=16)
def _index_archive(archive: Archive) -> dict[str, dict[str, str]]:
    """Return `_index_names` for each directory of `archive` that has a sidecar."""
    indices: dict[str, dict[str, str]] = {}
    for directory, name in map(posixpath.split, _index_names(archive.members).values()):
        indices.setdefault(directory, {})[name.casefold()] = name
    return indices


@lru_cache(maxsize=1024)
def _index_directory_cached(directory: str, version: float) -> dict[str, str]:
    """Return `_index_directory`. `version` is part of the cache key."""
    return _index_directory(directory)


def _index_directory(directory: str) -> dict[str, str]:
    """Return `_index_names` for `directory`, which may be in an archive."""
    if member := find_archive(directory):
        return _index_archive(member[0]).get(member[1], {})
    return _index_names(_list_directory(directory))


def _list_directory(directory: str) -> list[str]:
    """Return the names in `directory`, or [] if it cannot be listed, as on a web server without index pages."""
    try:
        if not is_url(directory):
            return call_with_retry(os.listdir, directory or ".")
        filesystem, path = open_filesystem(f"{directory}/")
        names = map(posixpath.basename, filesystem.ls(path, detail=False))
        return list(map(unquote, names) if is_http(directory) else names)
    except Exception as error:  # each storage backend has its own errors
        if is_transient_error(error):
            raise
        return []
