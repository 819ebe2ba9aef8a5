"""An image's geometry: its pixel size, its position on a map, and its orientation."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

type Window = tuple[slice, slice]  # rows and columns, each with an explicit start and stop
type Zoom = tuple[float, float]  # new pixels for each old one, along y and x
TIFF_CENTIMETRE_UNIT = 3
METRES_PER_INCH, MAX_DISPLAY_DPI = 0.0254, 600
DEFAULT_DPIS = (72, 75, 90, 96, 100, 120, 144, 150, 180, 192, 200, 220, 240, 300, 330, 350, 360, 400, 600, 720, 1200)


class PixelSize(NamedTuple):
    """The physical size of a pixel, in metres."""

    y: float
    x: float

    @property
    def side(self) -> float:
        """The side of a square pixel of the same area."""
        return math.sqrt(self.y * self.x)

    @classmethod
    def from_lengths(cls, y: float, x: float) -> PixelSize | None:
        """Return this size, or None unless both lengths are positive and finite."""
        return cls(float(y), float(x)) if 0 < y < math.inf and 0 < x < math.inf else None


def build_tiff_geometry(size: PixelSize) -> dict[str, Any]:
    """Return the keywords of `TiffWriter.write` that state the pixel `size`."""
    return {"resolution": (0.01 / size.x, 0.01 / size.y), "resolutionunit": TIFF_CENTIMETRE_UNIT}


def is_default_resolution(size: PixelSize, is_per_inch: bool) -> bool:
    """Return whether `size` is a screen's, printer's or camera's setting, which says nothing of the subject.

    That is any up to `MAX_DISPLAY_DPI` that was stated per inch. In metric units, it is one of `DEFAULT_DPIS` after
    rounding, or a coarser one.
    """
    dpi = METRES_PER_INCH / size.x
    min_dpi = MAX_DISPLAY_DPI if is_per_inch else min(DEFAULT_DPIS)
    return dpi < min_dpi or any(abs(dpi - default_dpi) < 2.54 for default_dpi in DEFAULT_DPIS)  # 1 pixel per cm


class Georeference(NamedTuple):
    """An image's position in a coordinate reference system."""

    transform: np.ndarray  # 2×3, from (column, row, 1) of a pixel's top left corner to (x, y)
    crs: str  # "EPSG:<code>", or WKT where there is no such code, or "" if it is unknown

    def compute_bounds(self, boxes: np.ndarray) -> np.ndarray:
        """Convert `boxes` of (top, left, bottom, right) in pixels to (min x, max y, max x, min y)."""
        rows, columns = boxes[:, [0, 0, 2, 2]], boxes[:, [1, 3, 1, 3]]
        x, y = (per_column * columns + per_row * rows + offset for per_column, per_row, offset in self.transform)
        return np.column_stack([x.min(axis=1), y.max(axis=1), x.max(axis=1), y.min(axis=1)])


class OmeZarrGeometry(NamedTuple):
    """The physical coordinates of an OME-Zarr's pixels as they are read. Pairs are (y, x)."""

    version: str  # such as "0.4"
    units: tuple[str, str]  # such as "micrometer", or "" if none is stated
    scale: tuple[float, float]
    translation: tuple[float, float]  # the coordinates of the first pixel's centre
    multiscale: Mapping[str, Any]  # the file's own entry of `multiscales`, with all axes and levels

    def apply_zoom(self, zoom: Zoom) -> OmeZarrGeometry:
        """Return the geometry of a grid with `zoom` times as many pixels, and the same top left corner."""
        scale = np.divide(self.scale, zoom)
        translation = self.translation + (scale - self.scale) / 2
        return self._replace(scale=tuple(scale.tolist()), translation=tuple(translation.tolist()))


class Orientation(NamedTuple):
    """One of the eight EXIF and TIFF orientations: flip `flipped_axes`, then transpose if `is_transposed`."""

    flipped_axes: tuple[int, ...]
    is_transposed: bool

    @classmethod
    def from_exif(cls, code: int) -> Orientation:
        is_flipped = (code in (3, 4, 6, 7), code in (2, 3, 7, 8))
        return cls(tuple(axis for axis in (0, 1) if is_flipped[axis]), code in (5, 6, 7, 8))

    def get_source_window(self, window: Window, shape: tuple[int, ...]) -> Window:
        """Return the window of an array of `shape` that `apply` maps to `window` of the oriented array."""
        rows, columns = (
            slice(shape[axis] - span.stop, shape[axis] - span.start) if axis in self.flipped_axes else span
            for axis, span in enumerate(window[::-1] if self.is_transposed else window)
        )
        return rows, columns

    def adjust_transform(self, transform: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Convert the `Georeference.transform` of stored pixels to that of the oriented image, which has `shape`."""
        adjusted, stored_shape = transform.copy(), shape[1::-1] if self.is_transposed else shape
        for axis in self.flipped_axes:
            adjusted[:, 2] += stored_shape[axis] * transform[:, 1 - axis]
            adjusted[:, 1 - axis] *= -1
        return adjusted[:, [1, 0, 2]] if self.is_transposed else adjusted

    def apply(self, array: np.ndarray) -> np.ndarray:
        flipped = np.flip(array, self.flipped_axes)
        return flipped.swapaxes(0, 1) if self.is_transposed else flipped
