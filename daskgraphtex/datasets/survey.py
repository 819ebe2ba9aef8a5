"""What a sample of a collection's headers decides for all its files: their resolution, and whether they are slides."""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np

from ..config.lengths import format_length
from ..config.options import ReadOptions
from ..formatting import format_count
from ..images import formats
from ..images.image import ImageHeader
from ..images.resampling import is_same_size
from ..images.source import ImageSource, attach_sidecars, map_in_threads, read_source_header
from ..images.volume_source import read_volume_header
from .collection import resolve_path, sample_indices
from .listing import BITMAP_PATTERN, FileEntry

SLIDE_EXTENSIONS = (".svs", *formats.OPENSLIDE_EXTENSIONS)
SAMPLE_SIZE, LARGEST_FILE_COUNT, BITMAP_SAMPLE_SIZE = 128, 8, 4
# The resolution is the coarsest pixel size, so that no image is enlarged, except for these outliers.
RESOLUTION_QUANTILE, MAX_MEDIAN_RATIO = 0.9, 4.2


class Survey(NamedTuple):
    """The readable `headers` of a sample of files, and the number of sampled files that state no pixel size."""

    headers: Sequence[ImageHeader] = ()
    unsized_count: int = 0

    @classmethod
    def from_files(cls, root: str, files: Sequence[FileEntry], page: int | None, has_volumes: bool = False) -> Self:
        """Read the headers of evenly spaced `files` and of the largest. Bitmaps without sidecars are not opened."""

        def to_sources(entries: Sequence[FileEntry], count: int) -> list[ImageSource]:
            sample = (entries[index] for index in sample_indices(len(entries), count))
            return attach_sidecars([ImageSource(resolve_path(root, file.path), "", file.size) for file in sample])

        def read_header(source: ImageSource) -> ImageHeader | None:
            with suppress(Exception):  # a worker records the error
                return read_volume_header(source) if has_volumes else read_source_header(source, page)
            return None

        bitmaps, others = list[FileEntry](), list[FileEntry]()
        for file in files:
            (bitmaps if BITMAP_PATTERN.search(file.path[-5:]) else others).append(file)
        if any(source.sidecars for source in to_sources(bitmaps, BITMAP_SAMPLE_SIZE)):
            bitmaps, others = [], list(files)
        largest = sorted(others, key=lambda file: file.size)[-LARGEST_FILE_COUNT:]
        sources = dict.fromkeys(to_sources(others, SAMPLE_SIZE) + to_sources(largest, LARGEST_FILE_COUNT))
        headers = list(filter(None, map_in_threads(read_header, list(sources))))
        return cls(headers, len(bitmaps) + sum(not header.pixel_size for header in headers))

    @property
    def has_slides(self) -> bool:
        return any(header.is_slide for header in self.headers)

    def choose_scale(self, options: ReadOptions, notes: list[str]) -> dict[str, Any]:
        """Return the values of `options` at which all files can be compared, or {} if none has a pixel size.

        Files that state none are read as they are, unless `options.pixel_size` gives theirs.
        """
        sizes = [header.pixel_size for header in self.headers if header.pixel_size]
        sides = [size.side for size in sizes]
        if options.voxel_size_metres and self.unsized_count:
            sides += [statistics.median(options.voxel_size_metres)] * min(self.unsized_count, SAMPLE_SIZE)
        if options.resolution or not sides:
            return {}
        median = float(np.quantile(sides, 0.5, method="higher"))
        if is_same_size(min(sides), max(sides)):
            if not all(is_same_size(*size) for size in sizes):  # resampling would make equal pixels square
                return {}
            resolution = _format_size(median)
            notes.append(f"The pixel size is {resolution}. Later images are resampled to it.")
        else:
            coarse_side = np.quantile(sides, RESOLUTION_QUANTILE, method="higher")
            resolution = _format_size(
                max(side for side in sides if side <= min(coarse_side, MAX_MEDIAN_RATIO * median))
            )
            notes.append(
                f"Pixel sizes range from {_format_size(min(sides))} to {_format_size(max(sides))}, so all images are "
                f"read at {resolution}; --resolution changes that."
            )
        if self.unsized_count and not options.pixel_size:
            subject = format_count(
                self.unsized_count, "file states no pixel size, and is", "files state no pixel size, and are"
            )
            notes.append(f"At least {subject} not resampled; --pixel-size gives the size of such files.")
        return {"resolution": resolution, "pixel_size": options.pixel_size or resolution}


def _format_size(metres: float) -> str:
    return format_length(float(f"{metres:.4g}"))


def has_slide_extension(files: Sequence[FileEntry]) -> bool:
    """Return whether the name of any of `files` shows it to be a slide, even if it is unreadable."""
    return any(file.path.lower().endswith(SLIDE_EXTENSIONS) for file in files)
