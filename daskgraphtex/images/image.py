"""`Image`, a file's stored samples with their meaning and geometry, and `Picture`, its 2-D view in levels of 0 to 255.

Readers build an `Image` within the limits that are checked here. Descriptors read a `Picture`, strip by strip.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, product
from typing import Any, NamedTuple, Protocol

import numpy as np
import psutil

from ..config.options import ReadOptions
from ..errors import BadImage, EmptyMaskError, StackError
from .geometry import Georeference, OmeZarrGeometry, Orientation, PixelSize, Zoom
from .header import ImageHeader, scale_span
from .samples import PlanarSamples, Samples, find_measured_pixels
lazy from ..kernels.fingerprint import compute_luma  # reading a store imports this module, and needs no Numba

SIGNATURE_BYTES = 1024  # at the start of a file, which identify its format
MAX_PIXELS = 500_000_000  # decoded in one piece
MAX_STREAMED_PIXELS = 4_000_000_000  # in a TIFF that is decoded by region, unless it is a pyramid
HUGE_PIXELS = 2**26  # a larger pyramid is sampled where another image would be scanned
PATCH_GRID_SIDE, PATCH_SIDE = 4, 64  # of that sample
HEADROOM_BYTES = 2**26  # every worker has this much to spare, and a picture's strips need as much
STRIP_PIXELS = 2**18  # a strip fits in the CPU cache
BLOCK_PIXELS = 2**23  # read in one call, so that few of a large file's own tiles are decoded twice
ROW_MULTIPLE = 16  # a strip can be halved four times without a remainder
MAX_OVERSHOOT = 32  # levels outside 0 to 255 that `clip_levels` accepts
MAX_UNIT_FLOAT = 4  # floats within ± this would be black on a scale of 0 to 255, so their white is 1

_memory_budget = ContextVar("memory_budget", default=0)


class InsufficientMemoryError(BaseException):
    """Decoding an image would exceed this process's memory budget. The argument is the required budget in bytes.

    It is not an `Exception`, because the image is valid, and handlers that fail an image must not catch it.
    """


def limit_memory(budget_bytes: int) -> AbstractContextManager[object]:
    """Return a context in which `check_memory` enforces `budget_bytes`, where 0 means no limit."""
    return _memory_budget.set(budget_bytes)


def check_memory(size_bytes: float) -> None:
    """Raise `InsufficientMemoryError` if allocating `size_bytes` would exceed the budget, and so kill the worker."""
    if size_bytes > HEADROOM_BYTES and (budget_bytes := _memory_budget.get()):
        required_bytes = psutil.Process().memory_info().rss + size_bytes + HEADROOM_BYTES
        if required_bytes > budget_bytes:
            raise InsufficientMemoryError(int(required_bytes))


def check_pixel_count(height: int, width: int, limit: int = MAX_PIXELS) -> None:
    """Raise `BadImage` if `height` × `width` exceeds `limit`."""
    if height * width > limit:
        limits = f"{MAX_PIXELS:,}, or {MAX_STREAMED_PIXELS:,} for a tiled TIFF that is no pyramid"
        raise BadImage(f"too large: {width}×{height} pixels. The limit is {limits}")


def select_page(page_count: int, page: int | None, slice_pages: Sequence[int] = ()) -> int:
    """Return the index of the page to read. A single-page file ignores `page`, and a stack requires it.

    `slice_pages` are the pages that start a slice, if these are known to have one size.
    """
    if page_count == 1:
        return 0
    if page is None or page >= page_count:
        reason = f"several pages ({page_count}); pick one with --page, from 0 to {page_count - 1}"
        reason += ", or read them as a volume with --volumes" if slice_pages else ""
        raise StackError(reason, slice_pages) if slice_pages else BadImage(reason)
    return page


@contextmanager
def translate_decoder_errors(format: str) -> Iterator[None]:
    """Convert the errors that decoders raise for damaged data to `BadImage`."""
    try:
        yield
    except BadImage:
        raise
    except (OSError, RuntimeError, SyntaxError, ValueError, IndexError, struct.error) as error:
        raise BadImage(f"truncated or corrupt {format} file ({error})") from None


@dataclass(frozen=True)
class Image:
    """The stored samples of one page of a file, or of an array, with the orientation applied.

    Attributes
    ----------
    samples : the full-resolution pixels, in the order of `axes`.
    format, bits : the file format, or "" for an array, and the significant bits of a sample.
    has_alpha : whether the last channel is opacity.
    is_rgb : whether three channels, besides any alpha, are red, green and blue.
    default_bands : the channels to read if none are requested, where the file or the page selects some.
    nodata, validity_mask : the value of pixels that were not measured, and a mask that is 0 for such pixels.
    band_scaling : the scale and the offset of each channel, with shape (2, channels), if the file has any.
    data_bar_height : the number of rows at the bottom that are an instrument's caption.
    palette : the colours, if the samples are raw palette indices.
    colour_profile : the ICC profile, which is not applied.
    pixel_size, georeference : the physical geometry, where the file states it.
    tiff_geometry : the keywords of `TiffWriter.write` that give a raster of this shape the same pixel size.
    geocoding : the keywords of `rasterio.open` that georeference a raster of this shape alike, if it is a georaster.
    orientation : the EXIF orientation that was applied to the stored pixels, from 1 to 8.
    is_lossless : whether a file of a format that is usually lossy, such as WebP, is known to be lossless.
    open_overviews : returns the reduced-resolution levels, largest first.
    open_overview_mask : returns the `validity_mask` of the level with an index above 0, if it has one.
    is_pyramid : whether the file is tiled and has overviews or is a slide, so that it is never read whole.
    is_slide : whether it is a bright-field whole-slide image.
    tile_shape : the height and width of the tiles or chunks in which the file is decoded, in the file's pixels.
    scan_origin : the (y, x) corner of a slide's scanned area in the file's pixels, from which QuPath counts.
    ome_zarr : the coordinates of an OME-Zarr, for an output that is aligned with it.
    zoom, native : if it is resampled, its pixels for each of the file's, and the image before resampling.
    version : a token that changes with the content of the file or its mask; "" unless they were hashed.
    """

    axes = ("y", "x", "channel")

    samples: Samples
    format: str
    bits: int
    has_alpha: bool
    is_rgb: bool = True
    default_bands: tuple[int, ...] = ()
    nodata: float | None = None
    validity_mask: Samples | None = None
    band_scaling: np.ndarray | None = None
    data_bar_height: int = 0
    palette: np.ndarray | None = None
    colour_profile: bytes = b""
    pixel_size: PixelSize | None = None
    georeference: Georeference | None = None
    tiff_geometry: Mapping[str, Any] = frozendict()
    geocoding: Mapping[str, Any] = frozendict()
    orientation: int = 1
    is_lossless: bool = False
    open_overviews: Callable[[], Iterable[Samples]] = tuple
    open_overview_mask: Callable[[int], Samples | None] | None = None
    is_pyramid: bool = False
    is_slide: bool = False
    tile_shape: tuple[int, int] | None = None
    scan_origin: tuple[int, int] = (0, 0)
    ome_zarr: OmeZarrGeometry | None = None
    zoom: Zoom = (1, 1)
    native: Image | None = None
    version: str = ""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.samples.shape

    @cached_property
    def levels(self) -> tuple[Samples, ...]:
        """The pyramid, from `samples` down. It is opened on first use, so a damaged overview fails no other read."""
        return (self.samples,) if self.native else (self.samples, *self.open_overviews())

    @property
    def header(self) -> ImageHeader:
        (height, width, _), has_nodata = self.shape, self.nodata is not None or self.samples.dtype.kind == "f"
        may_be_masked = self.has_alpha or has_nodata or self.validity_mask is not None
        fields = {name: getattr(self, name) for name in ImageHeader._fields[3:]}
        fields["native"] = self.native and self.native.header
        return ImageHeader(height, width, may_be_masked, **fields)

    def get_level(self, index: int) -> Image:
        """Return the samples and mask of one of `levels`, as an image. Its geometry is still that of level 0."""
        if not index:
            return self
        mask = self.open_overview_mask(index) if self.open_overview_mask else None
        return replace(self, samples=self.levels[index], validity_mask=mask, data_bar_height=0, open_overviews=tuple)

    def find_overview(self, min_side: int) -> Image:
        """Return the smallest of the file's levels whose longer side has `min_side` pixels, as `get_level` does."""
        native = self.native or self
        indices = [index for index, level in enumerate(native.levels) if max(level.shape[:2]) >= min_side]
        return native.get_level(max(indices, default=0))

    def read_region(self, rows: slice, columns: slice, level: int = 0) -> np.ndarray:
        """Return the stored samples of a window. The slices have a start and a stop, in the pixels of `level`."""
        return (self.levels[level] if level else self.samples)[rows, columns]


def wrap_array(array: np.ndarray, format: str = "", bits: int | None = None) -> Image:
    """Return the `Image` of a grey, grey and alpha, RGB or RGBA `array`."""
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "buif":
        actual = f"{array.dtype} of shape {array.shape}"
        raise BadImage(f"an image should be a height × width (× channels) array of numbers, not {actual}")
    if array.dtype == bool:
        array, bits = array.astype(np.uint8), 1
    samples = np.atleast_3d(array)
    return Image(samples, format, bits or 8 * array.itemsize, has_alpha=samples.shape[2] in (2, 4))


class Strip(NamedTuple):
    """Consecutive full-width rows of a `Picture`.

    Attributes
    ----------
    pixels : shape (rows, width, 1 or 3); uint8 for an 8-bit picture, and otherwise float64. Masked-out pixels are 0.
    inside : which pixels are inside the mask, with shape (rows, width), or None if all are.
    """

    pixels: np.ndarray
    inside: np.ndarray | None

    def grey(self) -> np.ndarray:
        """Return the luma. For 8-bit colour it is Pillow's, rounding included, because ties decide a graph's edges."""
        if self.pixels.shape[2] == 1:
            return self.pixels[..., 0]
        if self.pixels.dtype == np.uint8:
            flat_pixels = np.ascontiguousarray(self.pixels).ravel()
            flat_pixels.setflags(write=False)  # or Numba would compile once for each state of this flag
            return compute_luma(flat_pixels).reshape(self.pixels.shape[:2])
        red, green, blue = self.pixels.transpose(2, 0, 1)
        return green + 0.299 * (red - green) + 0.114 * (blue - green)

    def values(self) -> np.ndarray:
        """Return the pixels inside the mask, with shape (count, channels)."""
        return self.pixels.reshape(-1, self.pixels.shape[2]) if self.inside is None else self.pixels[self.inside]

    def sample(self) -> np.ndarray:
        """Return a few hundred evenly spaced `values`."""
        values = self.values()
        return values[:: len(values) // 256 | 1]


def get_full_mask(strip: Strip) -> np.ndarray:
    """Return `strip.inside` as an array, even if every pixel is inside."""
    return np.ones(strip.pixels.shape[:2], bool) if strip.inside is None else strip.inside


def split_rows(rows: range, width: int, pixel_count: int, multiple: int = ROW_MULTIPLE) -> Iterator[slice]:
    """Split `rows` into slices of about `pixel_count` pixels. All but the last have a multiple of `multiple` rows."""
    step = max(1, pixel_count // (width * multiple)) * multiple
    return (slice(top, min(top + step, rows.stop)) for top in rows[::step])


def concatenate_strips(strips: list[Strip]) -> Strip:
    """Join consecutive `strips`, without a copy if they are adjacent views of one array."""
    if len(strips) == 1:
        return strips[0]
    parts = [strip.pixels for strip in strips]
    first, (*tops, row_count) = parts[0], accumulate(map(len, parts), initial=0)
    are_views = all(part.base is first.base is not None and part.strides == first.strides for part in parts)
    if are_views and [part.ctypes.data for part in parts] == [first.ctypes.data + y * first.strides[0] for y in tops]:
        pixels = np.lib.stride_tricks.as_strided(first, (row_count, *first.shape[1:]))
    else:
        pixels = np.concatenate(parts)
    is_masked = any(strip.inside is not None for strip in strips)
    return Strip(pixels, np.concatenate(list(map(get_full_mask, strips))) if is_masked else None)


def clip_levels(strip: Strip) -> Strip:
    """Clip `strip` to 0 to 255, for descriptors that need absolute brightness.

    Resampling and noise push a few pixels slightly out of range. More than 5% of them, or a distance of over
    `MAX_OVERSHOOT`, means a wrong range and raises `BadImage`.
    """
    pixels = strip.pixels
    if pixels.dtype == np.uint8 or (overshoot := max(-pixels.min(), pixels.max() - 255)) <= 1e-9:
        return strip
    if overshoot > MAX_OVERSHOOT or np.count_nonzero((pixels < 0) | (pixels > 255 + 1e-9)) > 1 + pixels.size // 20:
        raise BadImage("values lie outside 0 to 255; set the black and white values with --range LOW:HIGH")
    return Strip(pixels.clip(0, 255), strip.inside)


class PixelSelector(Protocol):
    """The part of `masks.Mask` that a `Picture` reads."""

    def select_pixels(self, rows: slice, columns: slice, value: float | None) -> np.ndarray: ...


@dataclass(eq=False)
class Picture:
    """A grey or RGB view of an image or of a tile. It may be larger than memory, so prefer `strips` to `whole`.

    Attributes
    ----------
    read_window : yields the strips of a window of the image.
    rows, columns : the extent of this view, within an image of `image_shape`, which is (height, width).
    format, bits, colour_profile : those of the image.
    mask : the mask that came from a separate file or array.
    image, options : what it is a view of, and how that is read; None if it was derived from another picture.
    cache : intermediate results that several descriptors share.
    """

    read_window: Callable[[slice, slice], Iterator[Strip]]
    rows: range
    columns: range
    format: str = ""
    bits: int = 8
    image_shape: tuple[int, int] = (0, 0)
    mask: PixelSelector | None = None
    colour_profile: bytes = b""
    image: Image | None = None
    options: ReadOptions | None = None
    cache: dict[object, Any] = field(default_factory=dict, init=False)

    @classmethod
    def from_image(cls, image: Image, options: ReadOptions, mask: PixelSelector | None = None) -> Picture:
        """Return the view of `image` with the crop, bands and range of `options`, under `mask`."""
        rows, columns = image.header.compute_crop_window(options)
        read_window, shape = _StripReader(image, options, mask, rows, columns).read_window, image.header[:2]
        return cls(
            read_window, rows, columns, image.format, image.bits, shape, mask, image.colour_profile, image, options
        )

    def read_overview(self, min_side: int) -> Picture:
        """Return this view in the smallest pyramid level where its longer side has `min_side` pixels, without `mask`.

        The picture itself is returned if no level is smaller.
        """
        if not self.image or not self.options or not self.image.is_pyramid:
            return self
        level = self.image.find_overview(min_side * max(self.image_shape) // max(self.height, self.width))
        if level.shape[1] >= self.image_shape[1] and not self.image.native:
            return self
        picture = Picture.from_image(level, replace(self.options, crop=None))
        zoom = np.divide(picture.image_shape, self.image_shape).tolist()
        rows, columns = map(
            scale_span, (self.rows, self.columns), zoom, picture.image_shape, self.image_shape, strict=True
        )
        return replace(picture, rows=rows, columns=columns)

    @property
    def height(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        return len(self.columns)

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    def strips(self) -> Iterator[Strip]:
        """Yield the picture from top to bottom. Every strip but the last has a multiple of 16 rows."""
        has_valid_pixel = False
        for strip in self.read_rows(self.rows):
            has_valid_pixel = has_valid_pixel or strip.inside is None or bool(strip.inside.any())
            yield strip
        if not has_valid_pixel:
            raise EmptyMaskError("empty mask: every pixel is masked out, transparent or NaN")

    def read_rows(self, rows: range) -> Iterator[Strip]:
        """Yield the strips of a part of `self.rows`, which may be masked out entirely."""
        for block_rows in split_rows(rows, self.width, BLOCK_PIXELS, 256):
            yield from self.read_window(block_rows, slice(self.columns.start, self.columns.stop))

    def whole(self) -> Strip:
        """Return the picture as one strip."""
        return concatenate_strips(list(self.strips()))

    def crop(self, top: int, left: int, height: int, width: int) -> Picture:
        """Return a view of this box, clipped to the picture. No pixels are read."""
        return replace(self, rows=self.rows[top : top + height], columns=self.columns[left : left + width])

    def oriented(self, orientation: int) -> Picture:
        """Return a view that is rotated or mirrored by the EXIF `orientation`, from 1 to 8."""
        transform = Orientation.from_exif(orientation)

        def read_window(rows: slice, columns: slice) -> Iterator[Strip]:
            window = transform.get_source_window((rows, columns), (self.height, self.width))
            y, x = self.rows[window[0]], self.columns[window[1]]
            pixels, mask = concatenate_strips(list(self.read_window(slice(y.start, y.stop), slice(x.start, x.stop))))
            pixels, mask = transform.apply(pixels), None if mask is None else transform.apply(mask)
            for span in split_rows(range(len(pixels)), pixels.shape[1], STRIP_PIXELS):
                yield Strip(pixels[span], None if mask is None else mask[span])

        height, width = (self.width, self.height) if transform.is_transposed else (self.height, self.width)
        return Picture(read_window, range(height), range(width), self.format, self.bits, (height, width))


class _StripReader:
    """Converts windows of an image to strips: selects the bands, combines the masks, and scales values to levels."""

    def __init__(
        self, image: Image, options: ReadOptions, mask: PixelSelector | None, rows: range, columns: range
    ) -> None:
        self.image, self.options, self.mask, self.rows, self.columns = image, options, mask, rows, columns
        self.samples, bands = image.samples, _select_bands(image, options.get_bands())
        self.has_alpha = image.has_alpha and image.shape[2] - 1 not in bands
        self.scaling = _select_band_scaling(image, bands, options)
        if isinstance(self.samples, PlanarSamples):
            self.samples, bands = PlanarSamples([self.samples.planes[i] for i in bands]), tuple(range(len(bands)))
        is_contiguous = bands == tuple(range(bands[0], bands[-1] + 1))
        self.bands = slice(bands[0], bands[-1] + 1) if is_contiguous else list(bands)
        self.black, self.white = options.range or self._infer_range()
        is_unscaled_byte = image.samples.dtype == np.uint8 and self.scaling is None
        self.is_identity = is_unscaled_byte and (self.black, self.white) == (0, 255)
        self.is_eight_bit = self.is_identity or all(map(self._has_integer_levels, self._iter_valid_values()))

    def read_window(self, rows: slice, columns: slice) -> Iterator[Strip]:
        for stored, mask in self._read_stored(rows, columns):
            pixels = stored if mask is None else np.where(mask[..., None], stored, 0)
            if not self.is_identity:
                pixels = self._scale_to_levels(pixels)
                if mask is not None:
                    pixels[~mask] = 0
                pixels = np.rint(pixels).astype(np.uint8) if self.is_eight_bit else pixels
            yield Strip(pixels, mask)

    def _read_stored(self, rows: slice, columns: slice) -> Iterator[Strip]:
        """Yield the unscaled values of the selected bands, with the intersection of all masks."""
        block = self.samples[rows, columns]
        block_masks = [self.mask.select_pixels(rows, columns, self.options.mask_value)] if self.mask else []
        block_masks += [self.image.validity_mask[rows, columns][..., 0] > 0] if self.image.validity_mask else []
        for span in split_rows(range(len(block)), block.shape[1], STRIP_PIXELS):
            stored, masks = block[span][..., self.bands], [block_mask[span] for block_mask in block_masks]
            if self.has_alpha:
                masks.append(block[span, :, -1] > 0)
            if stored.dtype.kind == "f":
                masks.append(np.isfinite(stored).all(axis=2))
            if self.image.nodata is not None:
                masks.append(find_measured_pixels(stored, self.image.nodata))
            mask = np.logical_and.reduce(masks) if masks else None
            yield Strip(stored, None if mask is None or mask.all() else mask)

    def _iter_valid_values(self) -> Iterator[np.ndarray]:
        rows, columns = self.rows, self.columns
        row_spans, column_spans = (
            split_rows(rows, len(columns), BLOCK_PIXELS, 256),
            [slice(columns.start, columns.stop)],
        )
        if (self.image.is_pyramid or self.image.ome_zarr) and len(rows) * len(columns) > HUGE_PIXELS:
            row_spans, column_spans = _space_patches(rows), list(_space_patches(columns))
        for window in product(row_spans, column_spans):
            yield from map(Strip.values, self._read_stored(*window))

    def _infer_range(self) -> tuple[float, float]:
        """Return the values of black and white. Floats are scanned only if no `float_white` was decided."""
        kind, bits = self.samples.dtype.kind, self.image.bits
        if kind == "f" or self.scaling is not None:
            is_unit = (np.abs(values).max(initial=0) <= MAX_UNIT_FLOAT for values in self._iter_valid_values())
            return 0, self.options.float_white or (1 if all(is_unit) else 255)
        if bits > 16:
            return 0, 255
        return (0, 2**bits - 1) if kind == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

    def _scale_to_levels(self, stored: np.ndarray) -> np.ndarray:
        values = stored if self.scaling is None else stored * self.scaling[0] + self.scaling[1]
        levels = np.subtract(values, self.black, dtype=np.float64)
        levels *= 255 / (self.white - self.black)
        return np.clip(levels, 0, 255, out=levels) if self.options.range else levels

    def _has_integer_levels(self, stored: np.ndarray) -> bool:
        """Return whether `stored` holds 8-bit levels in a wider type, up to the rounding error of float32."""
        levels = self._scale_to_levels(stored)
        rounded = np.clip(np.rint(levels), 0, 255)
        return bool((np.abs(levels - rounded) <= 2e-7 * rounded).all())


def _space_patches(extent: range) -> Iterator[slice]:
    """Yield the spans of `PATCH_GRID_SIDE` evenly spaced patches within `extent`."""
    for index in range(PATCH_GRID_SIDE):
        start = extent[len(extent) * (2 * index + 1) // (2 * PATCH_GRID_SIDE)]
        yield slice(start, min(start + PATCH_SIDE, extent.stop))


def _select_band_scaling(image: Image, bands: tuple[int, ...], options: ReadOptions) -> np.ndarray | None:
    """Return the scales and offsets of `bands`, or None if their stored values are to be read.

    Scaled bands are floats, and need `options.float_white`. A store or a model that has none was made from stored
    values. An `options.range` far above every possible scaled value, as 0:10000 is for reflectance, is in stored ones.
    """
    if image.band_scaling is None or not options.float_white:
        return None
    scales, offsets = scaling = image.band_scaling[:, bands]
    max_value = (np.abs(scales) * 2.0**image.bits + np.abs(offsets)).max()
    return None if options.range and options.range[1] > 10 * max_value else scaling


def _select_bands(image: Image, requested_bands: tuple[int, ...]) -> tuple[int, ...]:
    """Return the channels to read. A grey image ignores `requested_bands`, so a collection can mix grey and colour."""
    band_count = image.shape[2] - image.has_alpha
    if band_count == 1 or (not requested_bands and band_count == 3 and image.is_rgb):
        return tuple(range(band_count))
    if not (bands := requested_bands or image.default_bands) or max(bands) >= image.shape[2]:
        hint = ", or three for colour, such as --channel 0+1+2" if band_count > 2 else ""
        if image.format == "TIFF" and isinstance(image.samples, PlanarSamples):  # writers mislabel slices as channels
            hint += "; if they are slices, pass --volumes"
        raise BadImage(f"several channels ({band_count}); pick one with --channel, from 0 to {band_count - 1}{hint}")
    return bands
