"""Read zip archives in place, as in woods.zip/oak/1.png, and tables within their size limits.

Only the needed byte ranges of a remote archive are fetched.
"""

import io
import lzma
import posixpath
import re
import shutil
import tempfile
import threading
import zipfile
import zlib
from bisect import bisect_right
from collections.abc import Buffer, Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import IO, cast

from ..errors import BadImage, Refused
from ..formatting import format_list
from .limits import MAX_TABLE_BYTES, TABLE_LIMIT_REMEDY, LimitExceededError, check_limit, check_table_expansion
from .storage import FileSystem, call_with_retry, is_http, is_url, open_filesystem, translate_storage_errors

MAX_READ_AHEAD_BYTES = 8 * 2**20
MAX_IN_MEMORY_BYTES = 64 * 2**20  # a larger file is hashed and decoded as a stream
SUPPORTED_METHODS = {
    zipfile.ZIP_STORED,
    zipfile.ZIP_DEFLATED,
    zipfile.ZIP_BZIP2,
    zipfile.ZIP_LZMA,
    zipfile.ZIP_ZSTANDARD,
}
UNSUPPORTED_METHOD_NAMES = {9: "Deflate64", 95: "XZ", 98: "PPMd"}
_UTF8_FLAG = 1 << 11
_UNICODE_PATH_FIELD = re.compile(rb"\x75\x70..\x01", re.DOTALL)  # its id, size and version
_ZIP_SUFFIX = re.compile(r"\.zip(?=/|$)", re.IGNORECASE)
_open_lock = threading.Lock()  # without it, each thread would fetch the archive's central directory


class _ReadAheadWindow(threading.local):
    """One thread's cached `data` from offset `start`, and the offset `stop` at which read-ahead ends."""

    start, stop, data = 0, 0, b""


class RangeReader(io.RawIOBase):
    """A seekable remote file that reads ahead only within the byte range that the calling thread has announced.

    fsspec's files read ahead by a fixed block, which is wasted when a zip's members are read out of order.
    """

    def __init__(self, filesystem: FileSystem, path: str, size: int) -> None:
        self._filesystem, self._path, self._size = filesystem, path, size
        self._position, self._window = 0, _ReadAheadWindow()

    def prefetch_range(self, start: int, stop: int) -> None:
        """Announce that this thread will read from `start` to `stop`, and fetch the first block."""
        self._window.stop = stop
        self._fill_window(start, start + 1)

    def _fill_window(self, start: int, min_stop: int) -> None:
        window = self._window
        stop = max(min_stop, min(window.stop, start + MAX_READ_AHEAD_BYTES))
        window.start, window.data = start, self._filesystem.cat_file(self._path, start=start, end=stop)

    def read(self, size: int = -1, /) -> bytes:
        window, start = self._window, self._position
        stop = self._size if size < 0 else min(start + size, self._size)
        if stop <= start:
            return b""
        if start < window.start or stop > window.start + len(window.data):
            self._fill_window(start, stop)
        data = window.data[start - window.start : stop - window.start]
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def seekable(self) -> bool:
        return True


def _open_seekable(url: str, size: int) -> IO[bytes]:
    """Open `url` for random access. From a web server that ignores range requests, download it to a temporary file."""
    filesystem, path = open_filesystem(url)
    if is_http(url) and not _can_request_ranges(filesystem, path):
        return call_with_retry(_download_file, url, tempfile.TemporaryFile)
    return cast(IO[bytes], RangeReader(filesystem, path, size))


def _can_request_ranges(filesystem: FileSystem, path: str) -> bool:
    """Request the last byte. fsspec raises `ValueError`, without reading the body, if the reply is no range."""
    with filesystem.open(path, "rb", cache_type="none") as file:
        try:
            file.seek(-1, io.SEEK_END)
            file.read(1)
        except ValueError:
            return False
    return True


class _TableBuffer(io.BytesIO):
    """A buffer that raises `LimitExceededError` beyond `MAX_TABLE_BYTES`."""

    def write(self, data: Buffer, /) -> int:
        check_limit(self.tell(), MAX_TABLE_BYTES, "bytes")
        return super().write(data)


def _download_file[T: IO[bytes]](url: str, create_file: Callable[[], T]) -> T:
    """Stream `url` into the result of `create_file`, so that a retry starts with an empty file."""
    filesystem, path = open_filesystem(url)
    filesystem.inner.get_file(path, file := create_file())
    return file


class Archive:
    """An open zip file."""

    def __init__(self, location: str, size: int) -> None:
        self._file = _open_seekable(location, size) if is_url(location) else open(location, "rb")  # noqa: SIM115
        try:
            self.zip = zipfile.ZipFile(self._file)
            _decode_unflagged_names(self.zip.infolist())
        except UnicodeDecodeError as error:
            raise Refused(
                f"{location} has a name whose encoding is not UTF-8: {error.object.decode(errors='backslashreplace')}. "
                "Unpack it on the system that packed it, or pack it again with UTF-8 names."
            ) from None
        except zipfile.BadZipFile, NotImplementedError:
            raise Refused(f"{location} is not a whole zip archive. Download or pack it again.") from None
        self.members = _index_members(location, self.zip.infolist())
        self._offsets = sorted([self.zip.start_dir, *(info.header_offset for info in self.zip.infolist())])
        if any(info.flag_bits & 1 for info in self.members.values()):
            raise Refused(f"{location} has a password. Unpack it first.")
        for method in {info.compress_type for info in self.members.values()} - SUPPORTED_METHODS:
            name = UNSUPPORTED_METHOD_NAMES.get(method, f"method {method}")
            raise Refused(f"{location} is compressed with {name}, which cannot be read in place. Unpack it first.")

    def get_member(self, name: str) -> zipfile.ZipInfo:
        """Return the directory entry of `name`, or raise `FileNotFoundError`."""
        if name not in self.members:
            raise FileNotFoundError(2, "No such file in the archive", name)
        return self.members[name]

    @contextmanager
    def open_stream(self, name: str) -> Iterator[IO[bytes]]:
        """Yield the member `name` for sequential reading. Corrupt data raises `BadImage`."""
        info = self.get_member(name)
        if isinstance(self._file, RangeReader):  # outside zipfile's lock, so that threads' requests overlap
            next_index = bisect_right(self._offsets, info.header_offset, hi=len(self._offsets) - 1)
            self._file.prefetch_range(info.header_offset, self._offsets[next_index])
        try:
            with self.zip.open(info) as stream:
                yield stream
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError) as error:
            raise BadImage(f"cannot be unpacked from its archive ({error})") from None

    def open(self, name: str) -> IO[bytes]:
        """Return a seekable copy of the member `name`. Seeking back in the stream would decompress it again."""
        copy = io.BytesIO() if self.get_member(name).file_size <= MAX_IN_MEMORY_BYTES else tempfile.TemporaryFile()  # noqa: SIM115
        with self.open_stream(name) as stream:
            shutil.copyfileobj(stream, copy)
        copy.seek(0)
        return copy


def _decode_unflagged_names(entries: list[zipfile.ZipInfo]) -> None:
    """Decode as UTF-8 the names that zipfile took for cp437, because macOS and Info-ZIP do not set the UTF-8 flag.

    `metadata_encoding` would also reject a legacy name whose extra field gives it in UTF-8, as WinRAR's does.
    """
    for info in (info for info in entries if not info.filename.isascii()):
        if not info.flag_bits & _UTF8_FLAG and not _UNICODE_PATH_FIELD.search(info.extra):
            info.filename = info.filename.encode("cp437").decode()


def _normalize_name(name: str) -> str:
    """Return a member's `name` with forward slashes, and without empty, "." or ".." components."""
    return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")


def _index_members(location: str, entries: list[zipfile.ZipInfo]) -> dict[str, zipfile.ZipInfo]:
    """Return the files among `entries` by normalized name. Refuse a name, unless hidden, that has two contents."""
    members, conflicts = dict[str, zipfile.ZipInfo](), set[str]()
    for info in entries:
        if not info.filename.endswith(("/", "\\")) and (name := _normalize_name(info.filename)):
            first_info = members.setdefault(name, info)
            if (first_info.CRC, first_info.file_size) != (info.CRC, info.file_size) and "/." not in f"/{name}":
                conflicts.add(name)
    if conflicts:
        raise Refused(
            f"{location} has members with the same name and different contents: {format_list(sorted(conflicts))}. "
            "Pack it again with unique names."
        )
    return members


def find_archive(location: str) -> tuple[Archive, str] | None:
    """Return the archive that is or contains `location`, and the path within it; or None if there is none."""
    for match in _ZIP_SUFFIX.finditer(location) if ".zip" in location.lower() else ():
        filesystem, path = open_filesystem(archive_location := location[: match.end()])
        try:
            info = filesystem.info(path)
        except FileNotFoundError, NotADirectoryError:
            continue
        if info["type"] == "file":
            version = str(info | {"url": ""})  # a web server may redirect each request to another signed URL
            with _open_lock:
                archive = _open_archive(archive_location, info["size"], version)
            return archive, _normalize_name(location[match.end() :])
    return None


@lru_cache(maxsize=16)  # a manifest may alternate between archives
def _open_archive(location: str, size: int, version: str) -> Archive:
    """Return the cached archive. `version` is part of the cache key, so that a replaced file is opened again."""
    return Archive(location, size)


def read_bytes(location: str) -> bytes:
    """Return the content of a table or text at `location`: a file, a URL or an archive's member, within the limits."""
    with translate_storage_errors(location):
        try:
            if member := find_archive(location):
                archive, name = member
                info = archive.get_member(name)
                check_table_expansion(info.file_size, info.compress_size)
                with archive.open_stream(name) as stream:
                    return stream.read(info.file_size + 1)  # an unbounded read ignores the declared size
            if is_http(location):  # the size is checked during the download, since the server may gzip it
                return call_with_retry(_download_file, location, _TableBuffer).getvalue()
            filesystem, path = open_filesystem(location)
            check_limit(filesystem.info(path)["size"], MAX_TABLE_BYTES, "bytes")
            return bytes(filesystem.cat_file(path))
        except BadImage as error:
            raise Refused(f"{location} {error}.") from None
        except LimitExceededError as error:
            raise Refused(f"{location} {error}. {TABLE_LIMIT_REMEDY}") from None
