"""Mask images: the stored value of each pixel, and the regions that those values mark."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..errors import BadImage, EmptyMaskError
from ..formatting import format_list
from .image import BLOCK_PIXELS, Image, split_rows

LOSSY_FORMATS = ("JPEG", "WEBP", "HEIC", "AVIF")
BOX_AGGREGATIONS = {"top": "min", "bottom": "max", "left": "min", "right": "max"}
UNKNOWN_COLOUR = (255, 0, 255)  # of a map's out-of-distribution pixels
MIN_UNKNOWN_VALUE = 250  # a map gives those pixels its highest free value up to 255
IGNORE_NAMES = {"ignore", "ignored", "unlabeled", "unlabelled", "unannotated", "nodata"}


def is_ignore_name(name: str) -> bool:
    """Return whether a label's `name` says that its pixels are not annotated."""
    return re.sub(r"[\W_]", "", name).lower() in IGNORE_NAMES


def is_lossy(image: Image) -> bool:
    """Return whether compression may have changed the values of `image`."""
    return image.format in LOSSY_FORMATS and not image.is_lossless


def find_unclassified_values(palette: np.ndarray | None) -> list[int]:
    """Return the unknown and nodata values of the map that has `palette`, or [] if this is not a map's palette.

    A PNG has no nodata tag, but `map` leaves every value without a class black. A black class has the value 0, and
    nodata then lies above the unknown value; or it is the first of the colours that are numbered from 1.
    """
    if palette is None or len(palette) < 256:
        return []
    is_black = ~palette[:256].any(axis=1)
    unknown_values = [value for value in range(MIN_UNKNOWN_VALUE, 256) if tuple(palette[value]) == UNKNOWN_COLOUR]
    if not unknown_values or is_black.mean() < 0.5:
        return []
    is_black[0], is_black[1] = is_black[0] and not is_black[unknown_values[-1] :].any(), False
    return [unknown_values[-1], *np.flatnonzero(is_black).tolist()]


def format_region_name(value: float) -> str:
    """Return the name of the region that has `value` in a mask, such as "region2"."""
    return f"region{value}".removesuffix(".0")


class Region(NamedTuple):
    """One value of a mask, and the bounding box of its pixels."""

    value: float
    rows: range
    columns: range


class Mask:
    """One number for each pixel of `image`, as it is stored. A colour is the number 0xRRGGBB, and 0 is background."""

    def __init__(self, image: Image) -> None:
        self.image, self.shape = image, image.shape[:2]
        self._unclassified_values = find_unclassified_values(image.palette)
        self._region_cache: dict[tuple[range, range], dict[str, Region]] = {}

    def wrap_part(self, part: Image) -> Mask:
        """Return the mask of `part`, some pixels of `image`. Whether they are colours is decided for the whole."""
        mask = Mask(part)
        mask._has_colours = self._has_colours
        return mask

    def read_values(self, rows: slice, columns: slice) -> np.ndarray:
        """Return the numbers in a window. Transparent, NaN and nodata pixels are background.

        A lossy format is thresholded at half its range, because compression leaves faint noise in the background.
        A map's unclassified pixels are -1, as 0 can be one of its classes.
        """
        image, block = self.image, self.image.read_region(rows, columns)
        colours = block[..., : -1 if image.has_alpha else None]
        values = colours[..., 0] if colours.shape[2] == 1 else colours.max(axis=2)
        if self._unclassified_values:
            return np.where(np.isin(values, self._unclassified_values), -1, values.astype(np.int32))
        if is_lossy(image):
            values = np.where(values >= 2**image.bits // 2, 2**image.bits - 1, 0)
        elif self._has_colours:
            values = colours @ np.array([2**16, 2**8, 1], np.int32)
        if image.has_alpha:
            values = np.where(block[..., -1] > 0, values, 0)
        if image.nodata is not None:
            values = np.where(values == image.nodata, 0, values)
        return np.nan_to_num(values) if values.dtype.kind == "f" else values

    def select_pixels(self, rows: slice, columns: slice, value: float | None) -> np.ndarray:
        """Return which pixels of a window equal `value`, or are positive if `value` is None."""
        values = self.read_values(rows, columns)
        return values > 0 if value is None else values == value

    def check_size(self, height: int, width: int, data_bar_height: int) -> None:
        """Raise `BadImage` unless the mask has its image's size, with or without the data bar."""
        if self.shape not in ((height, width), (height - data_bar_height, width)):
            size = f"{self.shape[1]}×{self.shape[0]}"
            raise BadImage(f"the mask is the wrong size: {size} for an image of {width}×{height}")

    def check_values(self, value: int | None) -> None:
        """Raise `BadImage` if no pixel equals `value`, or if that is None and several values have no background."""
        extent = range(self.shape[0]), range(self.shape[1])
        if any((block <= 0 if value is None else block == value).any() for _, block in self._iter_blocks(*extent)):
            return
        values = np.unique(np.concatenate([np.unique(block) for _, block in self._iter_blocks(*extent)]))
        listing = format_list(f"#{number:06x}" if self._has_colours else number for number in values)
        if value is not None:
            raise EmptyMaskError(f"empty mask: it has no pixel of the --mask-value, only {listing}")
        if len(values) > 1:
            raise BadImage(f"the mask has the values {listing} and no background of 0; pick one with --mask-value")

    def find_regions(self, rows: range, columns: range) -> dict[str, Region]:
        """Return the region of each positive value in a window, in ascending order, by names such as "region2"."""
        if (rows, columns) not in self._region_cache:
            boxes = pd.concat(_find_boxes(top, values) for top, values in self._iter_blocks(rows, columns))
            self._region_cache[rows, columns] = {
                format_region_name(value): Region(value, range(top, bottom), columns[left:right])
                for value, top, bottom, left, right in boxes.groupby("value").agg(BOX_AGGREGATIONS).itertuples()
            }
        return self._region_cache[rows, columns]

    def _iter_blocks(self, rows: range, columns: range) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the first row and the values of each block of a window."""
        for span in split_rows(rows, len(columns), BLOCK_PIXELS, 256):
            yield span.start, self.read_values(span, slice(columns.start, columns.stop))

    @cached_property
    def _has_colours(self) -> bool:
        image, (height, width) = self.image, self.shape
        if image.shape[2] - image.has_alpha != 3 or image.samples.dtype != np.uint8 or is_lossy(image):
            return False
        blocks = (image.samples[rows, 0:width] for rows in split_rows(range(height), width, BLOCK_PIXELS, 256))
        return any((block[..., 1:3] != block[..., :1]).any() for block in blocks)


def _find_boxes(top: int, values: np.ndarray) -> pd.DataFrame:
    """Return the bounding box of each positive value in a block that starts at row `top`.

    The block is run-length encoded first, since runs are far fewer than pixels.
    """
    is_run_start = np.ones(values.shape, bool)
    np.not_equal(values[:, 1:], values[:, :-1], out=is_run_start[:, 1:])
    starts = np.flatnonzero(is_run_start)
    y, x = np.divmod(starts, values.shape[1])
    right = x + np.diff(starts, append=values.size)
    runs = pd.DataFrame({"value": values[y, x], "top": top + y, "bottom": top + y + 1, "left": x, "right": right})
    return runs[runs["value"] > 0].groupby("value", as_index=False).agg(BOX_AGGREGATIONS)
