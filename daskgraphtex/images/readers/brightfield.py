"""Recognising a bright-field slide in a general format, such as OME-TIFF or OME-Zarr, whose metadata does not say."""

from contextlib import suppress

import numpy as np

from ...errors import BadImage
from ..image import HUGE_PIXELS, PATCH_SIDE, Image
from ..samples import sample_pixels

MAX_SLIDE_PIXEL_METRES = 20e-6
MIN_MEDIAN_LEVEL = 100  # fluorescence is mostly dark
MIN_GLASS_LEVEL, MAX_GLASS_TINT, GLASS_LEVEL_RANGE, MIN_GLASS_FRACTION = 180, 40, 8, 0.05
MIN_STAIN_LEVELS = 12  # by which green is below red and blue


def is_brightfield_slide(image: Image, is_microscopy: bool) -> bool:
    """Return whether `image` is an 8-bit, three-channel pyramid or huge mosaic from a microscope, with glass or stain.

    `is_microscopy` says that the format implies a microscope. Otherwise the pixel size must.
    """
    is_huge = image.shape[0] * image.shape[1] > HUGE_PIXELS and image.tile_shape
    if image.pixel_size:
        is_microscopy = image.pixel_size.side <= MAX_SLIDE_PIXEL_METRES
    is_colour = image.shape[2] - image.has_alpha == 3 and image.samples.dtype == np.uint8
    if not (is_microscopy and is_colour and (image.is_pyramid or is_huge)) or image.geocoding:
        return False
    with suppress(BadImage):  # a damaged overview fails no other read
        pixels = sample_pixels(image.levels[-1], PATCH_SIDE)[:, :3]
        return _has_slide_colours(pixels[pixels.any(axis=1)].astype(np.int16))  # unscanned areas are black
    return False


def _has_slide_colours(pixels: np.ndarray) -> bool:
    """Return whether RGB `pixels` are bright, and either include much of one pale level or are pink to purple."""
    levels = pixels.sum(axis=1) // 3
    if not levels.size or np.median(levels) < MIN_MEDIAN_LEVEL:
        return False
    is_pale = (levels >= MIN_GLASS_LEVEL) & (np.ptp(pixels, axis=1) <= MAX_GLASS_TINT)
    counts = np.convolve(np.bincount(levels[is_pale], minlength=256), np.ones(GLASS_LEVEL_RANGE))
    red, green, blue = np.median(pixels, axis=0)
    return bool(counts.max() >= MIN_GLASS_FRACTION * levels.size or min(red, blue) - green >= MIN_STAIN_LEVELS)
