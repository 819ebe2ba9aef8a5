"""The shapes that a file holds for one image, in the file's own coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import rasterio.features
import shapely
from numpy.typing import ArrayLike

BACKGROUND_NAME = "_background_"  # LabelMe's name for what lies outside all objects, with which it cuts holes
DEFAULT_NAME = "foreground"  # the class of a drawing that names none

type Colour = tuple[int, int, int]


class Shape(NamedTuple):
    """One object of a drawing."""

    geometry: shapely.Geometry
    name: str  # of its class, or "" if it has none
    colour: Colour | None = None
    plane: int | None = None  # the index of its slice in a stack, or None for every slice
    line_width: float = 0  # in pixels, if the tool states one


@dataclass(frozen=True)
class Drawing:
    """The shapes of one image, and what their file says about their coordinates.

    Attributes
    ----------
    image_shape : the height and width of the image, if the file states them.
    coordinate_spaces : what the coordinates may be, most probable first: "pixels", "qupath" (pixels from the corner of
        a slide's scanned area), "qgis" (pixels with y negated, as QGIS shows an image without a georeference), "crs"
        (those of `crs`, or else degrees) or "raster" (those of the image's CRS).
    crs : the coordinate reference system that the file states, or "".
    orientation : "stored" if the tool ignores an image's EXIF orientation, and otherwise "displayed".
    has_objects : whether the format is for objects on a background, which is not drawn.
    ambiguous_properties : the properties that could equally be the class. The shapes then have no names.
    """

    shapes: Sequence[Shape]
    image_shape: tuple[int, int] | None = None
    coordinate_spaces: tuple[str, ...] = ("pixels",)
    crs: str = ""
    orientation: str = "displayed"
    has_objects: bool = False
    ambiguous_properties: tuple[str, ...] = ()


def is_outside_name(name: str) -> bool:
    """Return whether shapes of the class `name` count as if nothing were drawn there.

    QuPath marks with an asterisk the classes that are no tissue, such as the Region* that contains other objects.
    """
    return name == BACKGROUND_NAME or name.endswith("*")


def build_line(points: ArrayLike) -> shapely.Geometry:
    """Return the line through the (x, y) `points`, or the point if there is only one."""
    coordinates = np.reshape(np.asarray(points, float), (-1, 2))
    return shapely.LineString(coordinates) if len(coordinates) > 1 else shapely.MultiPoint(coordinates)


def build_polygon(points: ArrayLike) -> shapely.Geometry:
    """Return the polygon with the (x, y) vertices `points`, or a line if they are too few."""
    coordinates = np.reshape(np.asarray(points, float), (-1, 2))
    return shapely.Polygon(coordinates) if len(coordinates) > 2 else build_line(coordinates)


def build_ellipse(left: float, top: float, right: float, bottom: float) -> shapely.Geometry:
    """Return the ellipse that is inscribed in a box."""
    circle = shapely.Point(1, 1).buffer(1, quad_segs=32)
    return shapely.transform(circle, lambda points: points * (right - left, bottom - top) / 2 + (left, top))


def trace_mask(mask: np.ndarray, left: float, top: float) -> shapely.Geometry:
    """Return the exact outline of the boolean `mask`, whose first pixel has its corner at (`left`, `top`)."""
    outlines = rasterio.features.shapes(mask.astype(np.uint8), mask, transform=rasterio.Affine.translation(left, top))
    return shapely.MultiPolygon([shapely.geometry.shape(outline) for outline, _ in outlines])
