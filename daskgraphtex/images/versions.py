"""Version tokens, which stand in for the content hash of slides and pyramids. Those are too large to read whole.

A token digests the metadata, the compressed size of every tile or chunk, and a few blocks of data. It does not depend
on the location, so a copy has the same token. Where tiles are not compressed, their sizes say nothing of their
content, and the modification time or ETag is digested too.
"""

import hashlib
import io
import json
import math
import posixpath
import time
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import IO

import numpy as np

from ..io.files import RemoteFile, read_modification_stamp
from ..io.storage import is_url
from .formats import MRXS_EXTENSION, MemberFile, list_member_files
from .readers import tiff_pyramids
lazy from .readers.ome_zarr import read_chunk_bytes

TOKEN_PREFIX = "v"  # no hexadecimal digit, so a token differs from every content hash
SAMPLE_COUNT, SAMPLE_BYTES = 8, 1024
LISTING_SECONDS = 600  # for which a process reuses the digest of a directory, as each of its tasks needs it


def format_token(parts: Iterable[bytes]) -> str:
    """Return the token of `parts`, which is as long as a content hash."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return TOKEN_PREFIX + digest.hexdigest()[:31]


def iter_blocks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield all of `file`."""
    file.seek(0)
    while block := file.read(2**22):
        yield block


def iter_file_parts(file: IO[bytes]) -> Iterator[bytes]:
    """Yield what identifies a slide or a pyramid that is one `file`."""
    size = file.seek(0, io.SEEK_END)
    yield str(size).encode()
    ranges = [(int(offset), SAMPLE_BYTES) for offset in np.linspace(0, max(size - SAMPLE_BYTES, 0), SAMPLE_COUNT)]
    if isinstance(file, RemoteFile):
        file.prefetch(ranges)
    tag_ranges, has_raw_tiles = tiff_pyramids.list_tag_ranges(file)
    for offset, count in ranges + tag_ranges:
        file.seek(offset)
        yield file.read(count)
    if has_raw_tiles:
        stamp = read_modification_stamp(file)
        yield from [stamp.encode()] if stamp else iter_blocks(file)  # an archive's member has been read whole anyway


def compute_directory_digest(location: str, size_bytes: int) -> bytes:
    """Return what identifies the OME-Zarr or the data directory of the MRXS at `location`.

    `size_bytes` is the total from this run's listing, or 0 to list the directory again.
    """
    if not size_bytes:
        _digest_directory.cache_clear()
    return _digest_directory(location, size_bytes, time.monotonic() // LISTING_SECONDS)


@lru_cache(maxsize=256)
def _digest_directory(location: str, size_bytes: int, period: float) -> bytes:
    """Digest a directory. `size_bytes` and `period` are part of the cache key."""
    is_mrxs = location.lower().endswith(MRXS_EXTENSION)
    directory = posixpath.splitext(location)[0] if is_mrxs else location
    files = [file for file in list_member_files(directory) if not _is_unrelated(file)]
    raw_bytes = math.inf if is_mrxs else read_chunk_bytes(location)
    listing = [file if file.size >= raw_bytes else file[:2] for file in files]
    parts = [json.dumps(listing).encode()]
    for file in files[:: len(files) // SAMPLE_COUNT + 1]:
        path = f"{directory}/{file.name}"
        with RemoteFile(path) if is_url(path) else open(path, "rb") as stream:
            stream.seek(max(file.size - SAMPLE_BYTES, 0) // 2)
            parts.append(stream.read(SAMPLE_BYTES))
    return format_token(parts).encode()


def _is_unrelated(file: MemberFile) -> bool:
    """Return whether `file` is no part of the pixels: a label image that was added, or a file manager's metadata."""
    return file.name.startswith("labels/") or posixpath.basename(file.name) in (".DS_Store", "Thumbs.db")
