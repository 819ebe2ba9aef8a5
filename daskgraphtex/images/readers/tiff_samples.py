"""Decoding regions of a TIFF page, and converting their colours to grey or RGB.

GDAL decodes a georaster's pages where tifffile would give other samples. Other regions are read by a loop over strips
or tiles here, because tifffile's `aszarr` took 1.2 to 3.6 times as long.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from itertools import groupby, product
from typing import Any

import numpy as np
import PIL.Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from ...errors import BadImage
from ...io.files import RemoteFile
from ..geometry import Window
from ..image import MAX_STREAMED_PIXELS, check_memory, check_pixel_count, translate_decoder_errors
from ..samples import TiledSamples, paste_tile
from . import tiff_tags

MAX_CACHED_PAGE_BYTES = 64 * 2**20  # a larger page is decoded by region
JPEG_END, JPEG2000_CODESTREAM, JPEG2000_COD = b"\xff\xd9", b"\xff\x4f\xff\x51", b"\xff\x52\x00"  # markers
# For the lossless codecs, tifffile gives GDAL's samples, and unlike GDAL it detects a damaged Deflate stream.
GDAL_CODECS = COMPRESSION.LERC, COMPRESSION.JPEG, COMPRESSION.WEBP
TRUNCATED_SEGMENT_REASON = "truncated: a strip or tile of the TIFF is incomplete"


class _RejectPadding:
    """A value for the private `_fillvalue` of `TiffPage.decode`, which raises `BadImage` if it is used.

    tifffile pads a truncated strip or tile with that value, and reports this only to a logger that users can disable.
    """

    def __bool__(self) -> bool:
        raise BadImage(TRUNCATED_SEGMENT_REASON)


class ScannedTileMask:
    """A validity mask for the pyramid level of `shape`, which is 0 in the tiles that any of a slide's `pages` omits."""

    def __init__(self, pages: Sequence[Any], shape: tuple[int, ...]) -> None:
        self.shape, self.dtype, self.grids = (*shape[:2], 1), np.dtype(bool), []
        for page in pages:
            tile_shape, page_shape = _get_segment_shape(page), (page.imagelength, page.imagewidth)
            grid_shape = (math.ceil(length / side) for length, side in zip(page_shape, tile_shape, strict=True))
            is_scanned = np.logical_and(page.databytecounts, page.dataoffsets).reshape(-1, *grid_shape).all(axis=0)
            self.grids.append((is_scanned, np.divide(page_shape, shape[:2]) / tile_shape))

    def __getitem__(self, window: Window) -> np.ndarray:
        y, x = (np.arange(span.start, span.stop) + 0.5 for span in window)
        mask = np.ones((len(y), len(x)), bool)
        for is_scanned, (y_scale, x_scale) in self.grids:
            rows, columns = (y * y_scale).astype(int), (x * x_scale).astype(int)
            if mask.size and not is_scanned[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].all():
                mask &= is_scanned[rows][:, columns]
        return mask[..., None]


def _get_segment_shape(page: Any) -> tuple[int, int]:
    return page.tilelength or page.rowsperstrip, page.tilewidth or page.imagewidth


class PageSamples(TiledSamples):
    """The samples of `page` as grey or RGB, followed by any extra bands.

    A pyramid's page is decoded by tile, and another small page once.
    With `raw`, palettes and white-is-zero are not applied: they are display settings, and not data.
    """

    def __init__(self, page: Any, raw: bool = False) -> None:
        _validate_page(page)
        self.page, self.cached_samples = page, np.empty(0)
        is_display_setting = page.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.MINISWHITE)
        is_unconverted = page.photometric == PHOTOMETRIC.MASK or (raw and is_display_setting)
        self.photometric = PHOTOMETRIC.MINISBLACK if is_unconverted else page.photometric
        self.last_extra_sample = page.extrasamples[-1] if len(page.extrasamples) else EXTRASAMPLE.UNSPECIFIED
        metadata = None if page.is_mask else page.parent.metadata
        self.nodata = self.stored_nodata = tiff_tags.fit_nodata(metadata.nodata, page.dtype) if metadata else None
        self.needs_gdal = bool(page.parent.geotiff) and (page.compression in GDAL_CODECS or tiff_tags.is_sparse(page))
        self.has_unscanned_tiles = tiff_tags.has_unscanned_tiles(page)
        self.bits = page.bitspersample if isinstance(page.bitspersample, int) else 8  # RGB565 is decoded to 8 bits
        self.white = {"f": 1, "i": -1}.get(page.dtype.kind) or 2**self.bits - 1  # a sample plus its inverse
        pixel = self._convert_colours(np.zeros((1, 1, page.samplesperpixel), page.dtype))
        super().__init__((page.imagelength, page.imagewidth, pixel.shape[2]), pixel.dtype, _get_segment_shape(page))
        if self.photometric == PHOTOMETRIC.PALETTE:
            self.bits = 8 * self.dtype.itemsize
            if self.nodata is not None:  # several indices can share a colour, so this index becomes transparent
                self.nodata, self.last_extra_sample = None, EXTRASAMPLE.UNASSALPHA
        elif self.photometric == PHOTOMETRIC.MINISWHITE and self.nodata is not None:
            self.nodata = self.white - self.nodata

    def __getitem__(self, window: Window) -> np.ndarray:
        if self.page.is_tiled and self.page.parent.is_pyramid:
            return super().__getitem__(window)
        if self.page.nbytes > MAX_CACHED_PAGE_BYTES:
            return self._read_window(*window)
        if not self.cached_samples.size:
            self.cached_samples = self._read_window(slice(0, self.shape[0]), slice(0, self.shape[1]))
        return self.cached_samples[window]

    def decode_tiles(self, positions: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        page, file = self.page, self.page.parent.file
        if isinstance(file, RemoteFile):
            windows = [self._get_tile_window(*position) for position in positions]
            indices = [index for window in windows for index, *_ in self._iter_segments(*window)]
            file.prefetch((page.dataoffsets[index], page.databytecounts[index]) for index in indices)
        if not self.needs_gdal:
            return super().decode_tiles(positions)
        tiles = []  # opening a dataset takes longer than decoding a tile, so each row of tiles is one window
        for _, group in groupby(positions, operator.itemgetter(0)):
            windows = [self._get_tile_window(*position) for position in group]
            (rows, first), (_, last) = windows[0], windows[-1]
            block = self._read_window(rows, slice(first.start, last.stop))
            tiles += [block[:, span.start - first.start : span.stop - first.start].copy() for _, span in windows]
        return tiles

    def decode_tile(self, row: int, column: int) -> np.ndarray:
        return self._read_window(*self._get_tile_window(row, column))

    def _get_tile_window(self, row: int, column: int) -> Window:
        (height, width), top, left = self.tile_shape, row * self.tile_shape[0], column * self.tile_shape[1]
        return slice(top, min(top + height, self.shape[0])), slice(left, min(left + width, self.shape[1]))

    def _read_window(self, rows: slice, columns: slice) -> np.ndarray:
        page, file = self.page, self.page.parent.filehandle
        if self.needs_gdal:
            if page.compression == COMPRESSION.JPEG:
                self._check_jpeg_segments(rows, columns)
            return self._convert_colours(page.parent.geotiff.read_window(page, rows, columns))
        plane_count, _, height, width, channel_count = page.shaped
        window_shape = rows.stop - rows.start, columns.stop - columns.start
        stored = np.zeros((*window_shape, plane_count, channel_count), page.dtype)
        if page.is_final:  # uncompressed and contiguous, however the strips are declared
            dtype = page.dtype.newbyteorder(page.parent.byteorder)
            row_bytes = width * channel_count * dtype.itemsize
            for plane, row in product(range(plane_count), range(rows.start, rows.stop)):
                file.seek(page.dataoffsets[0] + (plane * height + row) * row_bytes)
                values = np.frombuffer(file.read(row_bytes), dtype).reshape(width, channel_count)
                stored[row - rows.start, :, plane] = values[columns]
        else:
            tile_height, tile_width = self.tile_shape
            for index, plane, i, j in self._iter_segments(rows, columns):
                segment = self._decode_segment(index, (tile_height, tile_width, channel_count))
                top, left = i * tile_height - rows.start, j * tile_width - columns.start
                paste_tile(stored[:, :, plane], segment, top, left, self.tile_shape)
        return self._convert_colours(stored.reshape(*window_shape, -1))

    def _iter_segments(self, rows: slice, columns: slice) -> Iterator[tuple[int, int, int, int]]:
        """Yield the index, plane, grid row and grid column of each strip or tile that a window touches."""
        plane_count, _, height, width, _ = self.page.shaped
        tile_height, tile_width = self.tile_shape
        grid_height, grid_width = math.ceil(height / tile_height), math.ceil(width / tile_width)
        grid_rows = range(rows.start // tile_height, math.ceil(rows.stop / tile_height))
        grid_columns = range(columns.start // tile_width, math.ceil(columns.stop / tile_width))
        for plane, i, j in product(range(plane_count), grid_rows, grid_columns):
            yield (plane * grid_height + i) * grid_width + j, plane, i, j

    def _check_jpeg_segments(self, rows: slice, columns: slice) -> None:
        """Raise `BadImage` if a strip or tile in a window has no end marker. GDAL would fill in the missing rows."""
        page = self.page
        for index, *_ in self._iter_segments(rows, columns):
            size = page.databytecounts[index]
            if size and JPEG_END not in page.parent.geotiff.file.read_range(page.dataoffsets[index], size)[-4096:]:
                raise BadImage(TRUNCATED_SEGMENT_REASON)

    def _decode_segment(self, index: int, shape: tuple[int, int, int]) -> np.ndarray:
        """Decode the strip or tile `index`. Slides omit unscanned ones; in other files a gap is damage."""
        page, file = self.page, self.page.parent.filehandle
        if not page.databytecounts[index] or not page.dataoffsets[index]:
            if not self.has_unscanned_tiles:
                raise BadImage("truncated: a strip or tile of the TIFF was never written")
            return np.zeros(shape, page.dtype)
        file.seek(page.dataoffsets[index])
        data = file.read(page.databytecounts[index])
        if page.compression == COMPRESSION.JPEG and not page.jpegheader and JPEG_END not in data[-4096:]:
            raise BadImage(TRUNCATED_SEGMENT_REASON)  # the decoder would fill in the missing rows
        with translate_decoder_errors("TIFF"):
            jpeg_options = {"jpegtables": page.jpegtables, "jpegheader": page.jpegheader}
            segment = page.decode(data, index, **jpeg_options, _fillvalue=_RejectPadding())[0][0]
        if page.compression == COMPRESSION.APERIO_JP2000_YCBC and shape[2] == 3 and _is_decoded_as_ycbcr(data):
            return np.asarray(PIL.Image.frombytes("YCbCr", segment.shape[1::-1], segment.tobytes()).convert("RGB"))
        return segment

    def _convert_colours(self, stored: np.ndarray) -> np.ndarray:
        """Undo premultiplied alpha, and convert `stored` from the page's colour space to grey or RGB."""
        stored, white = stored.view(np.uint8) if stored.dtype == bool else stored, np.float32(self.white)
        alpha, is_premultiplied = stored[..., -1:], self.last_extra_sample == EXTRASAMPLE.ASSOCALPHA
        if is_premultiplied and stored.dtype.kind != "i" and (alpha != white).any():
            colours = stored[..., :-1] * white / np.where(alpha > 0, alpha, white)
            colours = colours if stored.dtype.kind == "f" else colours.clip(0, white)
            stored = np.concatenate([_round_to_dtype(colours, stored.dtype), alpha], axis=2)
        rgb_codecs = COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.APERIO_JP2000_YCBC
        is_decoded_as_rgb = self.photometric == PHOTOMETRIC.YCBCR and self.page.compression in rgb_codecs
        if is_decoded_as_rgb or self.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB):
            return stored
        if self.photometric == PHOTOMETRIC.MINISWHITE:
            bands = [self.white - stored[..., :1], stored[..., 1:]]
        elif self.photometric == PHOTOMETRIC.PALETTE:
            bands = [read_palette(self.page)[stored[..., 0]], stored[..., 1:]]
            if self.stored_nodata is not None:
                bands.append(stored[..., :1] != self.stored_nodata)
        elif self.photometric == PHOTOMETRIC.SEPARATED and stored.shape[2] >= 4:
            rgb = (white - stored[..., :3]) * (white - stored[..., 3:4]) / white
            bands = [_round_to_dtype(rgb, stored.dtype), stored[..., 4:]]
        else:
            name = getattr(self.photometric, "name", self.photometric)
            raise BadImage(f"unsupported TIFF colour space {name}; save the image as RGB or grey")
        return np.concatenate(bands, axis=2, dtype=bands[0].dtype, casting="unsafe")


def _round_to_dtype(values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    return (values if dtype.kind == "f" else np.rint(values)).astype(dtype)


def _is_decoded_as_ycbcr(data: bytes) -> bool:
    """Return whether a JPEG 2000 tile stays YCbCr. The decoder converts one with subsampling or a colour transform."""
    return data.startswith(JPEG2000_CODESTREAM) and data[46] == 1 and not data[data.index(JPEG2000_COD, 51) + 8]


def _validate_page(page: Any) -> None:
    """Raise `BadImage` if the header shows `page` to be unsupported, too large or truncated."""
    if page.dtype is None or page.dtype.kind not in "buif":
        raise BadImage("unsupported TIFF sample format; save the image with integer or float samples")
    if not (page.is_tiled and page.parent.is_pyramid):
        check_pixel_count(page.imagelength, page.imagewidth, MAX_STREAMED_PIXELS)
    ends = list(map(operator.add, page.dataoffsets, page.databytecounts, strict=False))
    is_dense = page.is_final and not page.parent.geotiff  # a georaster can be sparse
    is_incomplete = sum(page.databytecounts) < page.nbytes if is_dense else len(ends) < math.prod(page.chunked)
    if not ends or is_incomplete or max(ends) > page.parent.filehandle.size:
        raise BadImage("truncated: the TIFF header declares more data than the file holds")
    if not page.is_final:
        check_pixel_count(*_get_segment_shape(page))
        check_memory(math.prod(page.chunks) * page.dtype.itemsize + 2 * max(page.databytecounts))


def read_palette(page: Any) -> np.ndarray:
    """Return the colours of `page` by index. Writers store 8-bit colours unchanged, shifted or scaled to 16 bits."""
    palette = page.colormap.T
    if palette.max() < 256:
        return palette.astype(np.uint8)
    return palette if (palette % 256).any() and (palette % 257).any() else (palette >> 8).astype(np.uint8)
