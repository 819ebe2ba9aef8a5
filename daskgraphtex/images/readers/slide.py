"""The reader of NDPI, SCN, BIF, MRXS and DICOM slides, through OpenSlide, which needs the `slides` extra.

SVS is read as a TIFF, which gives the same pixels in less time, and works on object stores.
"""

import ctypes
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any

import numpy as np
lazy import openslide

from ...errors import BadImage, TransientReadError, describe_missing_extra
from ...io.files import get_location
from ..formats import DICOM_SLIDE_SIGNATURE
from ..geometry import PixelSize, build_tiff_geometry
from ..image import Image
from ..samples import TiledSamples

SIGNATURE = DICOM_SLIDE_SIGNATURE  # the other formats look like a TIFF or a JPEG, and are selected by name
FORMATS = {"hamamatsu": "NDPI", "leica": "SCN", "ventana": "BIF", "mirax": "MRXS", "dicom": "DICOM"}  # by vendor
TILE_SIDE = 512
REMOTE_REASON = "OpenSlide reads this format only from a file system; copy or mount it, or convert it to OME-TIFF"


def read_slide(file: IO[bytes], page: int | None, raw: bool) -> Image:
    """Open the slide at the location of `file`. It has one page, and is closed when the image is released."""
    if remedy := describe_missing_extra("slides"):
        raise TransientReadError(f"this slide needs {remedy}")
    if not os.path.isfile(location := get_location(file)):
        raise BadImage(REMOTE_REASON)
    try:
        slide = openslide.OpenSlide(location)
    except openslide.OpenSlideError as error:
        raise BadImage(f"incomplete, corrupt or unsupported slide ({error})") from None
    properties, pixel_size = slide.properties, None
    with suppress(KeyError):
        pixel_size = PixelSize.from_lengths(*(float(properties[f"openslide.mpp-{axis}"]) / 1e6 for axis in "yx"))
    levels = [_LevelSamples(slide, index) for index in range(slide.level_count)]
    masks = [_LevelMask(level) for level in levels]
    vendor = properties["openslide.vendor"]
    return Image(
        levels[0],
        FORMATS.get(vendor, "TIFF"),
        bits=8,
        has_alpha=False,
        validity_mask=masks[0],
        pixel_size=pixel_size,
        tiff_geometry=build_tiff_geometry(pixel_size) if pixel_size else {},
        open_overviews=lambda: levels[1:],
        open_overview_mask=masks.__getitem__,
        is_pyramid=True,
        is_slide=True,
        tile_shape=levels[0].tile_shape,
        scan_origin=(int(properties.get("openslide.bounds-y", 0)), int(properties.get("openslide.bounds-x", 0))),
    )


class _LevelSamples(TiledSamples):
    """The RGB samples of one level. OpenSlide interpolates by a region's origin, so it is read on a fixed grid."""

    def __init__(self, slide: Any, level: int) -> None:
        width, height = slide.level_dimensions[level]
        super().__init__((height, width, 3), np.dtype(np.uint8), (TILE_SIDE, TILE_SIDE))
        self.slide, self.level, self.downsampling = slide, level, slide.level_downsamples[level]

    def decode_tile(self, row: int, column: int) -> np.ndarray:
        """Return a tile as RGB if it is opaque, and otherwise as RGBA.

        The private `_read_region` fills an array. The public one converts it to a Pillow image, at twice the cost.
        """
        argb = np.empty((TILE_SIDE, TILE_SIDE), np.uint32)
        x, y = (round(index * TILE_SIDE * self.downsampling) for index in (column, row))
        pointer = argb.ctypes.data_as(ctypes.POINTER(ctypes.c_uint32))
        try:
            openslide.lowlevel._read_region(self.slide._osr, pointer, x, y, self.level, TILE_SIDE, TILE_SIDE)
        except openslide.OpenSlideError as error:
            raise BadImage(f"truncated or corrupt slide ({error})") from None
        bgra = argb.astype("<u4", copy=False)[..., None].view(np.uint8)
        is_opaque = argb.min() >= 0xFF000000
        tile = np.stack([bgra[..., index] for index in ((2, 1, 0) if is_opaque else (2, 1, 0, 3))], axis=2)
        if not is_opaque:  # undo premultiplied alpha
            is_partial = (tile[..., 3] > 0) & (tile[..., 3] < 255)
            pixels = tile[is_partial].astype(np.uint16)
            tile[is_partial, :3] = 255 * pixels[:, :3] // pixels[:, 3:]
        return tile


class _LevelMask(TiledSamples):
    """The validity mask of `level`, which is false where nothing was scanned. It shares that level's cached tiles."""

    def __init__(self, level: _LevelSamples) -> None:
        super().__init__((*level.shape[:2], 1), np.dtype(bool), level.tile_shape)
        self.level = level

    def read_tiles(self, positions: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        opaque = np.broadcast_to(True, (*self.tile_shape, 1))
        return [tile[..., 3:] > 0 if tile.shape[2] == 4 else opaque for tile in self.level.read_tiles(positions)]
