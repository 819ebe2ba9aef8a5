"""`ImageHeader`, what is known of an image without its pixels, and the window that a crop leaves of it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..config.options import ReadOptions
from ..errors import BadImage
from .geometry import Georeference, OmeZarrGeometry, PixelSize, Zoom


class ImageHeader(NamedTuple):
    """What is known of an `Image` without decoding its pixels, as it is read. `Image` documents the fields."""

    height: int
    width: int
    may_be_masked: bool = False
    data_bar_height: int = 0
    georeference: Georeference | None = None
    tiff_geometry: Mapping[str, Any] = frozendict()
    pixel_size: PixelSize | None = None
    orientation: int = 1
    geocoding: Mapping[str, Any] = frozendict()
    format: str = ""
    is_pyramid: bool = False
    is_slide: bool = False
    tile_shape: tuple[int, int] | None = None
    scan_origin: tuple[int, int] = (0, 0)
    ome_zarr: OmeZarrGeometry | None = None
    zoom: Zoom = (1, 1)
    native: ImageHeader | None = None

    @property
    def native_shape(self) -> tuple[int, int]:
        return (self.native or self)[:2]

    @property
    def native_pixel_size(self) -> PixelSize | None:
        return (self.native or self).pixel_size

    def compute_crop_window(self, options: ReadOptions) -> tuple[range, range]:
        """Return the rows and columns that a picture has. `options.crop` counts the file's own pixels."""
        native = self.native or self
        window = compute_crop_window(native.height, native.width, native.data_bar_height, options)
        rows, columns = map(scale_span, window, self.zoom, self[:2], native[:2], strict=True)
        return rows, columns


def scale_span(span: range, zoom: float, new_length: int, length: int) -> range:
    """Return `span` of an axis of `length` pixels after it is enlarged by `zoom`. It keeps at least one pixel."""
    start = min(round(span.start * zoom), new_length - 1)
    stop = new_length if span.stop == length else min(round(span.stop * zoom), new_length)
    return range(start, max(stop, start + 1))


def compute_crop_window(height: int, width: int, data_bar_height: int, options: ReadOptions) -> tuple[range, range]:
    """Return the rows and columns of a file that lie within `options.crop` and above its data bar.

    For an image that may be resampled, use `ImageHeader.compute_crop_window`.
    """
    left, top, right, bottom = options.crop or (0, 0, 0, 0)
    rows = range(height)[: bottom or None][: height - data_bar_height][top:]
    if not rows or not (columns := range(width)[left : right or None]):
        raise BadImage(f"--crop leaves nothing of its {width}×{height} pixels")
    return rows, columns
