"""Open files that know their location, and objects that are read by exact byte ranges."""

import io
import os
from collections.abc import Buffer, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from .cache import BufferCache
from .storage import open_filesystem

VERSION_KEYS = ("ETag", "etag", "mtime", "LastModified", "Last-Modified", "last_modified", "created")
MAX_SMALL_READ_BYTES, BLOCK_BYTES = 512, 2048  # parsers read a header in small pieces, which share aligned blocks
MAX_REQUEST_BYTES, MAX_CONCURRENT_REQUESTS = 2**22, 8
MAX_PREFETCH_BYTES = 2**24

type ByteRange = tuple[int, int]  # an offset and a size

_range_cache = BufferCache[bytes](3 * MAX_PREFETCH_BYTES)  # it outlives a file, which each task opens again


def set_location[File: IO[bytes]](file: File, location: str) -> File:
    """Record that `file` was opened from `location`, for readers that need its path or its neighbours."""
    vars(file)["location"] = location
    return file


def get_location(file: IO[bytes]) -> str:
    """Return the location that `set_location` recorded, or ""."""
    return getattr(file, "location", "")


def get_object_version(info: dict[str, Any]) -> str:
    """Return the ETag or the modification time in fsspec's `info` of an object."""
    return str(next((info[key] for key in VERSION_KEYS if key in info), "")).strip('"')


def read_modification_stamp(file: IO[bytes]) -> str:
    """Return the ETag or the modification time of `file`, or "" if it is neither an object nor a local file."""
    if isinstance(file, RemoteFile):
        return file.version
    return str(os.stat(location).st_mtime_ns) if os.path.isfile(location := get_location(file)) else ""


class RemoteFile(io.RawIOBase):
    """The object at `location`, read without read-ahead. Each process caches the ranges that it has fetched."""

    def __init__(self, location: str) -> None:
        self.filesystem, self.path = open_filesystem(location)
        info = self.filesystem.info(self.path)
        self.location, self.size, self.version = location, int(info["size"] or 0), get_object_version(info)
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def read(self, size: int = -1, /) -> bytes:
        start, remaining = self.position, max(self.size - self.position, 0)
        size = remaining if size < 0 else min(size, remaining)
        if not size:
            return b""
        self.position += size
        if size > MAX_SMALL_READ_BYTES or _range_cache.get(self._get_key(start, size)):
            return self._read_range(start, size)
        offsets = range(start - start % BLOCK_BYTES, start + size, BLOCK_BYTES)
        blocks = b"".join(self._read_range(offset, min(BLOCK_BYTES, self.size - offset)) for offset in offsets)
        return blocks[start % BLOCK_BYTES :][:size]

    def readinto(self, buffer: Buffer, /) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def prefetch(self, ranges: Iterable[ByteRange]) -> None:
        """Cache the first `MAX_PREFETCH_BYTES` of `ranges`. Requests are concurrent, and adjacent ranges share one."""
        groups, total_bytes = list[list[ByteRange]](), 0
        for offset, size in sorted(set(ranges)):
            if not size or _range_cache.get(self._get_key(offset, size)):
                continue
            total_bytes += size
            if total_bytes > MAX_PREFETCH_BYTES:
                break
            is_adjacent = groups and offset - sum(groups[-1][-1]) <= 16  # writers pad and frame their tiles
            if is_adjacent and offset - groups[-1][0][0] < MAX_REQUEST_BYTES:
                groups[-1].append((offset, size))
            else:
                groups.append([(offset, size)])
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as threads:
            list(threads.map(self._fetch_group, groups))

    def _fetch_group(self, ranges: list[ByteRange]) -> None:
        start = ranges[0][0]
        data = self.filesystem.cat_file(self.path, start=start, end=max(map(sum, ranges)))
        for offset, size in ranges:
            _range_cache.put(self._get_key(offset, size), data[offset - start : offset - start + size])

    def _read_range(self, offset: int, size: int) -> bytes:
        data = _range_cache.get(key := self._get_key(offset, size))
        if data is None:
            data = self.filesystem.cat_file(self.path, start=offset, end=offset + size)
            _range_cache.put(key, data)
        return data

    def _get_key(self, offset: int, size: int) -> tuple[object, ...]:
        return self.location, self.version, self.size, offset, size
