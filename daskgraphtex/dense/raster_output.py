"""Raster output: a layer as a PNG or a tiled TIFF, assembled from compressed tiles, and previews for the report."""

import base64
import io
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import batched, product
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NamedTuple

import imagecodecs
import numpy as np
import PIL.Image
import tifffile
from PIL.PngImagePlugin import PngInfo

from ..images.chunk_grid import ChunkGrid, PixelBox
from ..images.image import Image, ImageHeader
from ..images.readers.tiff_tags import GDAL_NODATA_TAG
from ..images.source import MAP_SOFTWARE, ImageSource, open_image
from ..io.outputs import Output
from .annotations import UNKNOWN_CLASS, UNKNOWN_COLOUR, Legend
from .features import pad_to_multiple
lazy from ..images.readers.georaster import encode_geotiff_tags

TILE_SIZE = 256
MAX_IN_MEMORY_BYTES, MAX_CLASSIC_TIFF_BYTES = 2**25, 2**31
MAX_PREVIEW_SIZE, OVERLAY_OPACITY = 800, 0.4

type CompressedTiles = dict[tuple[int, int], bytes]  # by the (y, x) of their first pixel


class RasterLayer(NamedTuple):
    """How the values of one raster are stored.

    Attributes
    ----------
    nodata : the value of masked pixels.
    legend : that of a map of classes, or None for a quantity.
    """

    dtype: type
    nodata: int
    legend: Legend | None = None

    def create_writer(self, shape: tuple[int, int]) -> TiledRasterWriter:
        return TiledRasterWriter(shape, self.dtype, self.legend.build_palette() if self.legend else None, self.nodata)


def compress_tiles(values: np.ndarray, origin: tuple[int, int], nodata: int) -> CompressedTiles:
    """Split the chunk `values`, which starts at `origin` in its image, into zlib-compressed tiles of TILE_SIZE.

    A tile that is all `nodata` is left out.
    """
    padded, (top, left), tiles = pad_to_multiple(values, TILE_SIZE, nodata), origin, {}
    for box, _ in ChunkGrid(TILE_SIZE).split_image(padded.shape):
        if ((tile := padded[box.to_slices()]) != nodata).any():
            tiles[top + box.rows.start, left + box.columns.start] = _compress_tile(tile)
    return tiles


def _compress_tile(tile: np.ndarray) -> bytes:
    """Floats get TIFF's floating-point predictor, which makes them both smaller and faster to compress."""
    if tile.dtype.kind == "f":
        return bytes(imagecodecs.deflate_encode(imagecodecs.floatpred_encode(np.ascontiguousarray(tile)), 1))
    return zlib.compress(tile.tobytes(), 3)


def decompress_tiles(tiles: Iterable[tuple[tuple[int, int], bytes]], box: PixelBox, layer: RasterLayer) -> np.ndarray:
    """Return the values of `box`, from the items of `compress_tiles` that lie in it."""
    values: np.ndarray = np.full(box.shape, layer.nodata, layer.dtype)
    for (top, left), data in tiles:
        tile: np.ndarray = np.frombuffer(imagecodecs.deflate_decode(data), layer.dtype).reshape(TILE_SIZE, TILE_SIZE)
        tile = imagecodecs.floatpred_decode(tile) if tile.dtype.kind == "f" else tile
        target = values[top - box.rows.start :, left - box.columns.start :][:TILE_SIZE, :TILE_SIZE]
        target[:] = tile[: target.shape[0], : target.shape[1]]
    return values


class TiledRasterWriter:
    """Collects the compressed tiles of one file, in any order. Those of a large file are spooled to disk."""

    def __init__(self, shape: tuple[int, int], dtype: type, palette: np.ndarray | None, nodata: int) -> None:
        self.shape, self.dtype, self.palette, self.nodata = shape, np.dtype(dtype), palette, nodata
        self.spool, self.page_count = SpooledTemporaryFile(MAX_IN_MEMORY_BYTES), 1  # noqa: SIM115
        self.byte_ranges: dict[tuple[int, int, int], tuple[int, int]] = {}  # in `spool`, by (page, y, x)
        self.blank_range = 0, self.spool.write(_compress_tile(np.full((TILE_SIZE, TILE_SIZE), nodata, dtype)))

    def close(self) -> None:
        self.spool.close()

    def add_tiles(self, tiles: CompressedTiles, page: int = 0) -> None:
        """Add `tiles` to a page, which counts from 0. All pages have the writer's shape."""
        self.page_count = max(self.page_count, page + 1)
        for origin, data in tiles.items():
            self.byte_ranges[page, *origin] = self.spool.tell(), self.spool.write(data)

    def list_tile_sizes(self) -> list[int]:
        """Return the size in bytes of each item of `iter_tiles`."""
        return [self.byte_ranges.get(key, self.blank_range)[1] for key in self._iter_keys()]

    def iter_tiles(self) -> Iterator[bytes]:
        """Yield every tile of every page in row-major order, with a blank one for each that was not added."""
        return map(self._read_tile, self._iter_keys())

    def read_box(self, page: int, box: PixelBox) -> np.ndarray:
        """Return the values in `box` of `page`."""
        tile_box = PixelBox(*(range(span.start - span.start % TILE_SIZE, span.stop) for span in box))
        origins = product(tile_box.rows[::TILE_SIZE], tile_box.columns[::TILE_SIZE])
        tiles = ((origin, self._read_tile((page, *origin))) for origin in origins)
        values = decompress_tiles(tiles, tile_box, RasterLayer(self.dtype.type, self.nodata))
        return values[box.to_slices(tile_box.origin)]

    def get_tiff_options(self) -> dict[str, Any]:
        """Return the keywords of `TiffWriter.write` that describe `iter_tiles`."""
        return {
            "shape": (self.page_count, *self.shape) if self.page_count > 1 else self.shape,
            "dtype": self.dtype,
            "tile": (TILE_SIZE, TILE_SIZE),
            "compression": "zlib",
            "predictor": self.dtype.kind == "f",
            "photometric": "minisblack" if self.palette is None else "palette",
            "colormap": None if self.palette is None else 257 * self.palette.T.astype(np.uint16),
            "software": MAP_SOFTWARE,
            "metadata": None,
            "extratags": [(GDAL_NODATA_TAG, "s", 0, str(self.nodata), True)],
        }

    def save(self, output: Output, header: ImageHeader) -> None:
        """Write `output` in the format of its extension. `header` is that of its image."""
        with output.open(allow_other_name=False) as file:
            if output.extension == ".tif":
                self.write_tiff(file, header)
            else:
                self.write_png(file)

    def write_png(self, file: IO[bytes]) -> None:
        """Write the only page as a PNG. Only 8-bit values can have the palette."""
        values = self.read_box(0, PixelBox.from_shape(self.shape))
        image, metadata = PIL.Image.fromarray(values), PngInfo()
        if self.palette is not None and self.dtype == np.uint8:
            image.putpalette(self.palette.tobytes())
        metadata.add_text("Software", MAP_SOFTWARE)
        image.save(file, "PNG", pnginfo=metadata)

    def write_tiff(self, file: IO[bytes], header: ImageHeader) -> None:
        """Write a tiled TIFF with the georeference and the pixel size in `header`, which is that of its image.

        GDAL encodes only the georeference. It would compress every tile again, in this one process.
        """
        options, page_count = self.get_tiff_options() | dict(header.tiff_geometry), self.page_count
        if page_count > 1 and "description" in options:  # ImageJ's, which implies one image unless it counts them
            options["description"] += f"images={page_count}\nslices={page_count}\n"
        options["extratags"] += encode_geotiff_tags(header.geocoding) if header.geocoding else []
        with tifffile.TiffWriter(file, bigtiff=sum(self.list_tile_sizes()) > MAX_CLASSIC_TIFF_BYTES) as tiff:
            tiff.write(self.iter_tiles(), **options)

    def _read_tile(self, key: tuple[int, int, int]) -> bytes:
        offset, size = self.byte_ranges.get(key, self.blank_range)
        self.spool.seek(offset)
        return self.spool.read(size)

    def _iter_keys(self) -> Iterator[tuple[int, int, int]]:
        height, width = self.shape
        return product(range(self.page_count), range(0, height, TILE_SIZE), range(0, width, TILE_SIZE))


def open_saved_raster(path: str, slice_index: int) -> AbstractContextManager[Image]:
    """Return a context with the stored values of one slice of the map or heat map at `path`."""
    return open_image(ImageSource(path, sidecars=()), slice_index, raw=True)


def downsample_chunk(pixels: np.ndarray, classes: np.ndarray, image_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Reduce a chunk's `pixels` and `classes` for the preview of an image whose longer side is `image_size`.

    The factor is a power of two up to TILE_SIZE, so that the previews of adjacent chunks fit together.
    """
    factor = min(1 << ((image_size - 1) // MAX_PREVIEW_SIZE).bit_length(), TILE_SIZE)
    dtype = np.uint8 if pixels.dtype == np.uint8 else np.float32
    channels = (PIL.Image.fromarray(channel.astype(dtype, order="C")) for channel in pixels.transpose(2, 0, 1))
    return np.dstack([np.asarray(channel.reduce(factor)) for channel in channels]), classes[::factor, ::factor].copy()


def render_preview(chunks: Sequence[tuple[np.ndarray, np.ndarray]], column_count: int, legend: Legend) -> list[str]:
    """Return the image and its overlay as base64 JPEG, without camera metadata.

    `chunks` are the results of `downsample_chunk` in row-major order, with `column_count` in each row.
    """
    rows = list(batched(chunks, column_count, strict=True))
    classes = np.block([[chunk_classes for _, chunk_classes in row] for row in rows])
    pixels = np.vstack([np.hstack([np.broadcast_to(part, (*part.shape[:2], 3)) for part, _ in row]) for row in rows])
    if classes.any() and pixels.dtype != np.uint8:
        pixels = stretch_levels(pixels, classes > 0)
    return [encode_jpeg(pixels), encode_jpeg(_draw_overlay(pixels, classes, legend))]


def stretch_levels(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Scale `pixels` so that those in `mask` span 0 to 255, for display. Deep images rarely fill their range."""
    black, white = np.quantile(pixels[mask], [0.002, 0.998])
    return ((pixels - black) * (255 / ((white - black) or 1))).clip(0, 255)


def _draw_overlay(pixels: np.ndarray, classes: np.ndarray, legend: Legend) -> np.ndarray:
    """Tint RGB `pixels` by class. Class boundaries are opaque, and unclassified pixels are black."""
    palette = np.zeros((UNKNOWN_CLASS + 1, 3), np.float32)
    palette[1 : len(legend.colours) + 1], palette[UNKNOWN_CLASS] = legend.colours, UNKNOWN_COLOUR
    colours, is_opaque = palette[classes], classes == 0
    for lines, is_boundary in ((classes, is_opaque), (classes.T, is_opaque.T)):
        is_boundary[1:] |= (differs := lines[1:] != lines[:-1])
        is_boundary[:-1] |= differs
    return np.where(is_opaque[..., None], colours, pixels + OVERLAY_OPACITY * (colours - pixels))


def encode_jpeg(pixels: np.ndarray) -> str:
    """Return `pixels`, from 0 to 255, as base64 JPEG."""
    PIL.Image.fromarray(pixels.astype(np.uint8)).save(buffer := io.BytesIO(), "JPEG", quality=82)
    return base64.b64encode(buffer.getvalue()).decode()
