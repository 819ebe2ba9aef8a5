"""A slide's tissue mask, from a small level of its pyramid.

Tissue is what absorbs more light than the slide's own glass. The thresholds are optical densities, and not a split of
the histogram, which would also divide a slide that is all tissue or all glass.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import numpy.typing as npt
lazy from scipy import ndimage

from ..config.options import ReadOptions
from .image import Image, Picture, concatenate_strips, get_full_mask
from .readers.brightfield import MAX_GLASS_TINT, MIN_GLASS_LEVEL, MIN_STAIN_LEVELS
from .source import ImageSource, open_image

MAX_CELL_PIXELS = 64  # the side of a cell of the mask in the file's pixels, within these limits on the longer side:
MIN_MASK_SIDE, MAX_MASK_SIDE = 256, 2048
MAX_UNSCANNED_LEVEL, MIN_PADDING_LEVEL = 12, 252  # scanners fill what they skip with black or with white
MAX_GLASS_GRADIENT, GLASS_LEVEL_RANGE, MIN_GLASS_FRACTION = 1.5, 12, 0.005
DEFAULT_GLASS_LEVEL = 250
MIN_DENSITY, MIN_COLOUR_DENSITY, MIN_PALE_COLOUR_DENSITY = 0.15, 0.08, 0.025
DEFAULT_PIXEL_METRES = 0.5e-6
MAX_GAP_METRES, MAX_FAT_CELL_METRES = 50e-6, 150e-6  # the side of a square of the same area
MAX_FAT_DENSE_FRACTION = 0.4


@dataclass(frozen=True, eq=False)
class TissueMask:
    """Where a slide has tissue. Both arrays cover the whole image, whatever its crop.

    Attributes
    ----------
    mask : true for each cell that is tissue.
    thumbnail : the RGB colour of each cell, as uint8. Unscanned cells are white.
    image_shape : the height and width of the image as it is read, to which all boxes refer.
    """

    mask: np.ndarray
    thumbnail: np.ndarray
    image_shape: tuple[int, int]

    @property
    def scale(self) -> np.ndarray:
        """The cells for each pixel of the image, along y and x."""
        return np.divide(self.mask.shape, self.image_shape)

    def compute_fractions(self, boxes: npt.ArrayLike) -> np.ndarray:
        """Return the fraction of tissue in each of `boxes`, which are rows of (top, left, bottom, right) in pixels."""
        cells = np.reshape(boxes, (-1, 4)) * np.tile(self.scale, 2)
        top, left, bottom, right = cells.T

        def sum_to_corner(y: np.ndarray, x: np.ndarray) -> np.ndarray:
            return ndimage.map_coordinates(self._integral, [y, x], float, order=1, mode="nearest")

        sums = sum_to_corner(bottom, right) - sum_to_corner(top, right)
        sums -= sum_to_corner(bottom, left) - sum_to_corner(top, left)
        return np.clip(sums / np.maximum((bottom - top) * (right - left), 1e-9), 0, 1).round(6)

    @cached_property
    def _integral(self) -> np.ndarray:
        return np.pad(self.mask, ((1, 0), (1, 0))).cumsum(axis=0, dtype=np.int32).cumsum(axis=1, dtype=np.int32)


def read_tissue_mask(source: ImageSource, options: ReadOptions) -> TissueMask:
    """Return the tissue mask of `source`, in the coordinates in which `options` read it."""
    with open_image(source, options.page, options=options) as image:
        return detect_tissue(image)


def detect_tissue(image: Image) -> TissueMask:
    """Return the tissue mask of a bright-field `image`, which may be resampled."""
    native = image.native or image
    colours, is_scanned = _read_cells(native)
    is_black = ndimage.minimum_filter(colours.max(axis=0) <= MAX_UNSCANNED_LEVEL, 3)  # a dark nucleus is smaller
    is_scanned &= ~ndimage.maximum_filter(is_black, 5)  # with the cells that are partly black
    is_exposed = is_scanned & (colours.min(axis=0) < MIN_PADDING_LEVEL)

    densities = np.log(_estimate_glass_colour(colours, is_exposed)[:, None, None] / np.maximum(colours, 1))
    is_dense = (densities.mean(axis=0) > MIN_DENSITY) | (np.ptp(densities, axis=0) > MIN_COLOUR_DENSITY)
    # Pale tissue shows only in a mean over several cells, which excludes dense ones so that they do not grow.
    pale_densities = ndimage.uniform_filter(densities * (is_exposed & ~is_dense), (1, 3, 3))
    is_pale = (np.ptp(pale_densities, axis=0) > MIN_PALE_COLOUR_DENSITY) & (pale_densities.mean(axis=0) > 0)

    pixel_metres = native.pixel_size.side if native.pixel_size else DEFAULT_PIXEL_METRES
    cell_metres = pixel_metres * native.shape[1] / colours.shape[2]
    mask = _fill_holes((is_dense | is_pale) & is_exposed, is_dense & is_exposed, cell_metres) & is_scanned
    thumbnail = np.dstack([np.where(is_scanned, np.rint(plane), 255).astype(np.uint8) for plane in colours])
    return TissueMask(mask, thumbnail, (image.shape[0], image.shape[1]))


def _read_cells(image: Image) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean colours of the cells, with shape (3, y, x), and whether all pixels of each are valid."""
    side = int(np.clip(max(image.shape[:2]) / MAX_CELL_PIXELS, MIN_MASK_SIDE, MAX_MASK_SIDE))
    picture = Picture.from_image(image.find_overview(side), ReadOptions())
    factor = min(math.ceil(max(picture.image_shape) / MAX_MASK_SIDE), *picture.image_shape)
    if factor == 1:
        strip = concatenate_strips(list(picture.read_rows(picture.rows)))
        planes = np.broadcast_to(strip.pixels.transpose(2, 0, 1), (3, *picture.image_shape))
        return planes.astype(np.float32, order="C"), get_full_mask(strip)
    y_edges, x_edges = (np.linspace(0, length, length // factor + 1).astype(int) for length in picture.image_shape)
    colours, is_valid = np.empty((3, len(y_edges) - 1, len(x_edges) - 1), np.float32), []
    row_count = max(256 // factor, 1)  # of cells, read at once
    for first in range(0, colours.shape[1], row_count):
        edges = y_edges[first : first + row_count + 1]
        strip = concatenate_strips(list(picture.read_rows(range(edges[0], edges[-1]))))
        starts = edges[:-1] - edges[0]
        sums = np.add.reduceat(np.add.reduceat(strip.pixels, starts, dtype=np.float32), x_edges[:-1], axis=1)
        colours[:, first : first + row_count] = sums.transpose(2, 0, 1) / np.outer(np.diff(edges), np.diff(x_edges))
        is_valid.append(np.minimum.reduceat(np.minimum.reduceat(get_full_mask(strip), starts), x_edges[:-1], axis=1))
    return colours, np.concatenate(is_valid)


def _estimate_glass_colour(colours: np.ndarray, is_exposed: np.ndarray) -> np.ndarray:
    """Return the median of the brightest cells that are smooth and nearly neutral, or white if there are too few."""
    smoothed = ndimage.uniform_filter(colours, (1, 3, 3))
    levels = smoothed.mean(axis=0)
    is_smooth = np.hypot(*np.gradient(np.pad(levels, 1, "edge")))[1:-1, 1:-1] < MAX_GLASS_GRADIENT
    magenta = np.minimum(smoothed[0], smoothed[2]) - smoothed[1]
    is_neutral = (np.ptp(smoothed, axis=0) <= MAX_GLASS_TINT) & (magenta <= MIN_STAIN_LEVELS)
    is_glass = is_exposed & is_smooth & is_neutral & (levels >= MIN_GLASS_LEVEL)
    if is_glass.sum() <= MIN_GLASS_FRACTION * is_exposed.sum():
        return np.full(3, DEFAULT_GLASS_LEVEL, np.float32)
    is_glass &= levels >= np.quantile(levels[is_glass], 0.95) - GLASS_LEVEL_RANGE
    return np.array([np.median(plane[is_glass]) for plane in smoothed])


def _fill_holes(mask: np.ndarray, is_dense: np.ndarray, cell_metres: float) -> np.ndarray:
    """Return `mask` with its small gaps filled, and its fat cells, which are holes with little dense tissue around."""
    labels = ndimage.label(np.pad(~mask, 1, constant_values=True))[0]
    outside_label, labels = labels[0, 0], labels[1:-1, 1:-1]
    cell_counts = np.bincount(labels.ravel(), minlength=outside_label + 1).clip(1)
    window_side = 3 * math.ceil(MAX_FAT_CELL_METRES / cell_metres)
    nearby_dense = ndimage.uniform_filter(is_dense, window_side, np.float32)
    dense_fractions = np.bincount(labels.ravel(), nearby_dense.ravel(), len(cell_counts)) / cell_counts
    max_sides = np.where(dense_fractions < MAX_FAT_DENSE_FRACTION, MAX_FAT_CELL_METRES, MAX_GAP_METRES)
    is_filled = np.sqrt(cell_counts) * cell_metres <= max_sides
    is_filled[outside_label] = False
    return mask | is_filled[labels]
