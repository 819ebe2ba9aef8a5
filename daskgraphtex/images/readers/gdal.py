"""Running GDAL on open files, through rasterio, from any thread.

GDAL never gets a real path. It gets one driver, and a virtual directory that holds only an image and its sidecars.
Datasets are never asked for overviews or mask bands, for which GDAL would open any path that the metadata names.
"""

import atexit
import contextvars
import io
import posixpath
import threading
import warnings
from collections.abc import Buffer, Callable, Mapping
from functools import cache
from typing import IO, Any
from uuid import uuid4

import numpy as np
import rasterio
import tifffile
from rasterio.abc import FileContainer

from ...errors import BadImage

IMAGE_NAME = "image.tif"  # the driver is explicit, so this extension serves every format
MAX_CACHED_READ_BYTES, MAX_CACHED_READS = 2**14, 256
_mount_lock = threading.Lock()


class SharedFile:
    """A `file` that several readers use at once.

    The first small reads are cached. Each dataset repeats them, which would discard a remote file's read-ahead.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.size = file, file.seek(0, io.SEEK_END)
        self.lock, self.cached_reads = threading.Lock(), dict[tuple[int, int], bytes]()

    def read_range(self, offset: int, size: int) -> bytes:
        with self.lock:
            if (data := self.cached_reads.get((offset, size))) is None:
                self.file.seek(offset)
                data = self.file.read(size)
                if size <= MAX_CACHED_READ_BYTES and len(self.cached_reads) < MAX_CACHED_READS:
                    self.cached_reads[offset, size] = data
        return data


class _FileHandle(io.RawIOBase):
    """GDAL's own position in a shared `file`. Exceptions cannot pass through GDAL, so they are added to `errors`."""

    def __init__(self, file: SharedFile, errors: list[Exception]) -> None:
        self.file, self.errors, self.position = file, errors, 0

    def readinto(self, buffer: Buffer, /) -> int:
        view = memoryview(buffer)
        try:
            data = self.file.read_range(self.position, len(view))
        except Exception as error:
            self.errors.append(error)
            return 0
        view[: len(data)] = data
        self.position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self.position = min(offset + (0, self.position, self.file.size)[whence], self.file.size)
        return self.position


class _VirtualFileSystem(FileContainer):
    """The files that GDAL can open: for each directory name, its files by name and the errors of reading them."""

    def __init__(self) -> None:
        self.directories: dict[str, tuple[Mapping[str, SharedFile], list[Exception]]] = {}

    def open(self, path: str, mode: str = "r", **options: object) -> _FileHandle:
        directory, name = posixpath.split(path)
        files, errors = self.directories[directory]
        return _FileHandle(files[name], errors)

    def isfile(self, path: str) -> bool:
        directory, name = posixpath.split(path)
        return self.isdir(directory) and name in self.ls(directory)

    def isdir(self, path: str) -> bool:
        return path in self.directories

    def ls(self, path: str) -> list[str]:
        return list(self.directories[path][0])

    def size(self, path: str) -> int:
        return self.open(path).file.size if self.isfile(path) else 0

    def mtime(self, path: str) -> int:
        return 0

    def rm(self, path: str) -> None:
        raise PermissionError(path)


@cache
def create_blank_tiff() -> SharedFile:
    """Return a TIFF of one pixel, whose type can represent any nodata value."""
    tifffile.imwrite(file := io.BytesIO(), np.zeros((1, 1)), metadata=None)
    return SharedFile(file)


@cache
def _mount_filesystem() -> tuple[_VirtualFileSystem, str, contextvars.Context]:
    """Return this process's virtual file system, its path prefix, and the context in which rasterio finds it.

    rasterio mounts an `opener` for as long as one dataset is open, and GDAL's table of mounts is not thread-safe. So
    a blank dataset keeps one mount for all files.
    """
    filesystem, context, path = _VirtualFileSystem(), contextvars.Context(), f"blank/{IMAGE_NAME}"
    filesystem.directories["blank"] = {IMAGE_NAME: create_blank_tiff()}, []
    dataset = context.run(rasterio.open, path, driver="GTiff", opener=filesystem)
    atexit.register(context.run, dataset.close)
    return filesystem, dataset.name.removesuffix(path), context


def ignore_georeference_warning() -> None:
    """Silence rasterio's warning about a raster with no transform. `warnings.catch_warnings` is not thread-safe."""
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)


def call_with_dataset[T](
    function: Callable[[Any], T], files: Mapping[str, SharedFile], driver: str, ifd_offset: int = 0, **options: str
) -> T:
    """Open `files[IMAGE_NAME]` with `driver` and the open `options`, and return `function(dataset)`.

    `ifd_offset` selects a TIFF's page, whose colour space GDAL then leaves unconverted, except for a JPEG's YCbCr.
    """
    ignore_georeference_warning()
    with _mount_lock:
        filesystem, prefix, context = _mount_filesystem()
    directory, errors = uuid4().hex, list[Exception]()
    page_prefix = f"GTIFF_RAW:GTIFF_DIR:off:{ifd_offset}:" if ifd_offset else ""

    def open_and_call() -> T:
        # The default environment would look for cloud credentials. A user's could hide the sidecars.
        environment = rasterio.Env(session=rasterio.session.DummySession(), GDAL_DISABLE_READDIR_ON_OPEN="FALSE")
        path = f"{page_prefix}{prefix}{directory}/{IMAGE_NAME}"
        with environment, rasterio.open(path, driver=driver, **options) as dataset:
            return function(dataset)

    filesystem.directories[directory] = files, errors
    try:
        return context.copy().run(open_and_call)
    except rasterio.errors.RasterioError as error:
        reason = str(error.__cause__ or error).replace(f"{prefix}{directory}/", "")
        raise BadImage(f"truncated or corrupt georaster ({reason})") from None
    finally:
        del filesystem.directories[directory]
        if errors:
            raise errors[0]
