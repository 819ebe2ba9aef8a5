"""The sources of a partition: their tiles and pixel sizes, and pyramids that stay open between partitions."""

import os
import sys
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any

import numpy as np

from ..config.lengths import format_sides
from ..config.options import ReadOptions
from ..errors import BadImage
from ..images.arrays import InMemorySource, get_array_pixel_size, to_picture
from ..images.image import Picture
from ..images.source import ImageSource, SourceFiles, open_hashed
from ..images.tiling import Tiling
from ..images.volume_picture import VolumePicture
from ..images.volume_resampling import get_in_plane_size
from ..io.archives import MAX_IN_MEMORY_BYTES
from ..io.storage import is_url

MAX_PREFETCH_FILES, MAX_PREFETCH_BYTES = 16, 2**27
MAX_IDLE_FILES = 4  # in each process

type _IdleKey = tuple[str, ImageSource]  # a job's id, so that a later job sees a file's new version
_idle_files, _idle_lock = list[tuple[_IdleKey, SourceFiles]](), threading.Lock()


def list_array_tiles(image: Any, tiling: Tiling, read_options: ReadOptions) -> list[tuple[str, int, int]]:
    """Return the name, top and left of each tile. Without any, one row stands for `image`, or for its error."""
    tiles = []
    with suppress(BadImage):
        if any(tiling):
            picture = to_picture(image, read_options)
            if isinstance(picture, VolumePicture):
                return [(name, *box.origin[1:]) for name, box in tiling.list_boxes(picture).items()] or [("", 0, 0)]
            grid_shape = tiling.get_grid_shape(picture.height, picture.width)
            height, width = tiling.get_tile_shape(picture.height, picture.width)
            top, left = picture.rows.start, picture.columns.start
            tiles = [(f"{i},{j}", top + i * height, left + j * width) for i, j in np.ndindex(grid_shape)]
    return tiles or [("", 0, 0)]


def describe_geometry(
    content: SourceFiles | InMemorySource, picture: Picture, options: ReadOptions, default_metres: float | None
) -> dict[str, float | str]:
    """Return a store's `pixel_size_um` and `voxel_size` for `picture`, which was read from `content` with `options`.

    They are what `content` states, or else `default_metres`, which is given if `options.pixel_size` is the user's.
    """
    voxel_size = None
    if isinstance(picture, VolumePicture):
        volume = picture.volume.native or picture.volume
        volume = content.volumes[0] if isinstance(content, SourceFiles) and not default_metres else volume
        size, voxel_size = get_in_plane_size(volume), volume.voxel_size
    elif isinstance(content, SourceFiles):
        size = content.decoded_pages[options.page][0].pixel_size
    else:
        size = get_array_pixel_size(content.image)
    pixel_size_um = float(f"{1e6 * (size.side if size else default_metres or 0):.6g}")
    sides = [float(f"{side:.6g}") for side in reversed(voxel_size or ())]
    return {"pixel_size_um": pixel_size_um, "voxel_size": format_sides(sides) if sides else ""}


def prefetch_sources(sources: list[ImageSource]) -> Generator[SourceFiles | BadImage]:
    """Yield the hashed files of each source, or its error, in order. Later ones are read in the background."""

    def try_open(source: ImageSource) -> SourceFiles | BadImage:
        try:
            return open_hashed(source)
        except BadImage as error:
            return error

    if is_url(sources[0].file):
        depth = min(MAX_PREFETCH_BYTES // max(1, *(source.size for source in sources)), MAX_PREFETCH_FILES) or 1
        with ThreadPoolExecutor(depth) as executor:
            yield from executor.map(try_open, sources, buffersize=depth)
    else:
        if sys.platform == "linux":
            threading.Thread(target=_warm_page_cache, args=(sources[1:],), daemon=True).start()
        yield from map(try_open, sources)


def _warm_page_cache(sources: list[ImageSource]) -> None:
    """Ask the kernel to read the small local `sources` ahead. A pipe or a device has size 0, and is skipped."""
    for path in (source.file for source in sources if 0 < source.size <= MAX_IN_MEMORY_BYTES):
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)


def open_sources(job_id: str, sources: Sequence[ImageSource]) -> Generator[SourceFiles | BadImage]:
    """Do as `prefetch_sources`, but reuse the first of `sources` if an earlier partition has left it open."""
    with _idle_lock:
        indices = [index for index, (key, _) in enumerate(_idle_files) if key == (job_id, sources[0])]
        reused = [_idle_files.pop(index)[1] for index in indices[:1]]
    yield from reused
    if remaining := list(sources[len(reused) :]):
        with closing(prefetch_sources(remaining)) as contents:
            yield from contents


def release_source(job_id: str, source: ImageSource, content: SourceFiles) -> None:
    """Close `content`, or if it is a pyramid or a volume, leave it for one later partition, as it is slow to open."""
    unused = [content]
    if content.volumes or any(image.is_pyramid or image.ome_zarr for image, _ in content.decoded_pages.values()):
        with _idle_lock:
            _idle_files.append(((job_id, source), content))
            unused = [_idle_files.pop(0)[1]] if len(_idle_files) > MAX_IDLE_FILES else []
    for files in unused:
        files.__exit__()


def close_idle_sources() -> None:
    """Close the files that `release_source` has left open in this process."""
    with _idle_lock:
        while _idle_files:
            _idle_files.pop()[1].__exit__()
