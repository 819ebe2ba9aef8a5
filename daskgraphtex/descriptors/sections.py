"""Describe a picture piecewise: as strips with the border that 3×3 windows need, and if very large, in sections.

A section is a range of rows whose sums add, so that several workers can share one picture. Sections depend only on
the picture's shape, and their sums are added from top to bottom, so the features are bit-identical on any schedule.
"""

from collections.abc import Iterable, Iterator
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from ..errors import EmptyMaskError
from ..images.chunk_grid import ChunkGrid
from ..images.image import ROW_MULTIPLE, Picture, Strip
from ..kernels import cpu
from ..kernels.backend import Backend, DeviceArray

ALL_WINDOWS_VALID = np.empty((0, 0), bool)
MIN_FLOAT32_PIXELS = 1024  # with fewer pixels, float32's rounding errors do not average out
MAX_CACHED_PIXELS = 2**21  # up to this size, padded strips are cached for the second pass
MAX_UNSECTIONED_PIXELS = 2**26
SECTION_PIXELS = 2**24
SECTION_ROWS = 1024  # or a multiple, since each halo costs the decoding of one row of the file's tiles
HALO_ROWS = ROW_MULTIPLE  # they are read as one strip, and still give a border at the coarsest scale


class PaddedStrip(NamedTuple):
    """Some rows of a picture, with the border that their windows need."""

    padded: DeviceArray  # (planes, rows + 2, columns + 2)
    valid: DeviceArray  # (rows, columns): whether a window lies wholly inside the mask; or ALL_WINDOWS_VALID


class SectionContext(NamedTuple):
    """What the strips of a section need from the rest of their picture."""

    has_top_halo: bool = False  # the first strip only provides the border of the second
    has_bottom_halo: bool = False  # and likewise the last
    sample: np.ndarray | None = None  # the pixels that give the typical level, in place of the strips' own


WHOLE_IMAGE = SectionContext()


class StripPadder:
    """Pads each strip with the adjacent strips' rows, or at the picture's edge by replication.

    A strip's bottom border is the next strip's first row, so the output lags the input by one strip.
    """

    def __init__(self, dtype: type[np.floating], kernels: Backend, context: SectionContext) -> None:
        self.dtype, self.kernels = dtype, kernels
        self.should_skip_next, self.should_skip_last = context.has_top_halo, context.has_bottom_halo
        self.previous: tuple[DeviceArray, DeviceArray | None] | None = None

    def push(self, planes: DeviceArray, mask: DeviceArray | None) -> PaddedStrip | None:
        """Take the next strip, of shape (planes, rows, columns), and return the previous one unless it is a halo."""
        padded, completed = self.kernels.pad_edges(planes, self.dtype), None
        mask = None if mask is None else self.kernels.pad_edges(mask, bool)
        if self.previous:
            above, mask_above = self.previous
            above[:, -1], padded[:, 0] = padded[:, 1], above[:, -2]
            if mask is not None or mask_above is not None:
                mask, mask_above = self._ensure_mask(mask, padded), self._ensure_mask(mask_above, above)
                mask_above[-1], mask[0] = mask[1], mask_above[-2]
            completed = None if self.should_skip_next else _build_padded_strip(above, mask_above)
            self.should_skip_next = False
        self.previous = padded, None if mask is None or mask.all() else mask
        return completed

    def flush(self) -> PaddedStrip | None:
        """Return the last strip, unless it is a halo."""
        return _build_padded_strip(*self.previous) if self.previous and not self.should_skip_last else None

    def _ensure_mask(self, mask: DeviceArray | None, padded: DeviceArray) -> DeviceArray:
        return self.kernels.to_device(np.ones(padded.shape[1:], bool)) if mask is None else mask


def _build_padded_strip(padded: DeviceArray, mask: DeviceArray | None) -> PaddedStrip:
    return PaddedStrip(padded, ALL_WINDOWS_VALID if mask is None else erode_mask(mask))


def erode_mask(mask: DeviceArray) -> DeviceArray:
    """Return which 3×3 windows of the last two axes of the padded `mask` lie wholly inside it."""
    eroded = mask[..., :-2, :] & mask[..., 1:-1, :] & mask[..., 2:, :]
    return eroded[..., :-2] & eroded[..., 1:-1] & eroded[..., 2:]


def pad_strips(
    strips: Iterable[tuple[DeviceArray, DeviceArray | None]],
    dtype: type[np.floating],
    kernels: Backend = cpu,
    context: SectionContext = WHOLE_IMAGE,
) -> Iterator[PaddedStrip]:
    """Yield each of `strips`, which are pairs of planes and mask, with its border. Halos are skipped."""
    padder = StripPadder(dtype, kernels, context)
    yield from filter(None, (padder.push(*strip) for strip in strips))
    yield from filter(None, [padder.flush()])


def require_windows(window_count: float) -> None:
    """Raise `EmptyMaskError` if `window_count` is 0."""
    if not window_count:
        raise EmptyMaskError("empty mask: no whole 3×3 window lies inside it")


class Section(NamedTuple):
    """The strips of some rows of a picture, between those of any halos."""

    strips: Iterator[Strip]
    context: SectionContext


class SectionedDescriptor:
    """A descriptor that makes two passes over a picture, and whose sums of each pass add with `+`."""

    def get_views(self, picture: Picture) -> list[Picture]:
        """Return the pictures whose features are averaged."""
        return [picture]

    def prepare_strip(self, strip: Strip) -> Strip:
        """Convert `strip` to the input of both passes."""
        raise NotImplementedError

    def compute_first_pass(self, section: Section, /) -> Any:
        """Return the sums of `section` that the second pass depends on."""
        raise NotImplementedError

    def compute_second_pass(self, section: Section, first_sums: Any, /) -> Any:
        """Return the remaining sums of `section`, given the `first_sums` of the whole picture."""
        raise NotImplementedError

    def compute_features(self, first_sums: Any, second_sums: Any, /) -> np.ndarray:
        """Return the features, given the whole picture's sums of both passes."""
        raise NotImplementedError


class SectionLayout(NamedTuple):
    """The sections of one view of a picture. It holds no open file, so it can be pickled."""

    grid: ChunkGrid
    cores: list[range]  # the rows of each section, without its halos
    sample: np.ndarray  # all sections take their typical level from these pixels

    @classmethod
    def from_view(cls, descriptor: SectionedDescriptor, view: Picture) -> SectionLayout:
        grid = ChunkGrid(max(SECTION_PIXELS // (view.width * SECTION_ROWS), 1) * SECTION_ROWS, HALO_ROWS)
        samples = (descriptor.prepare_strip(strip).sample() for strip in view.strips())
        return cls(grid, grid.split_axis(view.rows), next(filter(len, samples)).copy())

    def compute_sums(self, descriptor: SectionedDescriptor, view: Picture, core: range, first_sums: Any = None) -> Any:
        """Return the sums of the section `core`: of the first pass, or given the view's `first_sums`, of the second."""
        padded = self.grid.add_halo(core, view.rows)
        above, below = range(padded.start, core.start), range(core.stop, padded.stop)
        strips = (descriptor.prepare_strip(strip) for rows in (above, core, below) for strip in view.read_rows(rows))
        section = Section(strips, SectionContext(bool(above), bool(below), self.sample))
        if first_sums is None:
            return descriptor.compute_first_pass(section)
        return descriptor.compute_second_pass(section, first_sums)


def has_sections(picture: Picture) -> bool:
    """Return whether `picture` is large enough to be described in sections."""
    return picture.size > MAX_UNSECTIONED_PIXELS


def add_sums(sums: Iterable[Any]) -> Any:
    """Add the `sums` of sections, which must be in order from top to bottom."""
    return reduce(add, sums)


def compute_mean_features(descriptor: SectionedDescriptor, totals: Iterable[tuple[Any, Any]]) -> np.ndarray:
    """Return the features of a picture, given each view's `totals` of both passes."""
    return np.mean([descriptor.compute_features(*sums) for sums in totals], axis=0)


def describe_in_sections(descriptor: SectionedDescriptor, picture: Picture) -> np.ndarray:
    """Return the features of `picture`, computed one section at a time in this thread."""
    totals = []
    for view in descriptor.get_views(picture):
        layout = SectionLayout.from_view(descriptor, view)
        first = add_sums(layout.compute_sums(descriptor, view, core) for core in layout.cores)
        totals.append((first, add_sums(layout.compute_sums(descriptor, view, core, first) for core in layout.cores)))
    return compute_mean_features(descriptor, totals)
