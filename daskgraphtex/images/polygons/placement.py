"""Converting a drawing's coordinates to the pixels of its image, and checking that it belongs to that image."""

import re
from collections.abc import Iterator

import numpy as np
import rasterio.warp
import shapely
from rasterio.crs import CRS

from ...errors import BadImage
from ...formatting import format_list
from ..geometry import Orientation
from ..image import ImageHeader
from .drawing import DEFAULT_NAME, Drawing
from .files import read_drawing
from .raster import Polygons

MIN_PIXEL_SPAN = 2  # a drawing that spans less is in degrees, although its numbers lie within the image


class OutsideRasterError(BadImage):
    """No shape of a GIS layer lies in a georaster. The layer may belong to other scenes of its collection."""


def read_polygons(
    location: str,
    image_location: str,
    header: ImageHeader,
    plane: int | None = None,
    orientation: str | None = None,
    needs_classes: bool = True,
) -> Polygons:
    """Return the shapes of the file `location` in the pixels of an image as it is read, or raise `BadImage`.

    Parameters
    ----------
    image_location : selects the image in a COCO file.
    header : that of the image. If it is resampled, the coordinates still count the file's own pixels.
    plane : the index of a stack's slice, or None for the shapes of all slices.
    orientation : "stored" or "displayed", if the user said which pixels were annotated.
    needs_classes : whether to drop the shapes that have no class, where others have one. A mask keeps them.
    """
    drawing, native_header = read_drawing(location, image_location), header.native or header
    if needs_classes and drawing.ambiguous_properties:
        properties = format_list(drawing.ambiguous_properties, 8)
        raise BadImage(f'any of the properties {properties} could be the class in {location}; rename it to "class"')
    shapes = [shape for shape in drawing.shapes if not shape.geometry.is_empty]
    if needs_classes and any(shape.name for shape in shapes):
        shapes = [shape for shape in shapes if shape.name]
    shapes = [shape for shape in shapes if plane is None or shape.plane in (None, plane)]
    geometries = np.array([shape.geometry for shape in shapes], object)
    if not np.isfinite(shapely.get_coordinates(geometries)).all():
        raise BadImage(f"{location} has coordinates that are not finite")
    is_stored = _is_stored_orientation(drawing, native_header, orientation, location)
    if shapes:
        geometries = _convert_to_pixels(geometries, drawing, native_header, is_stored, location)
    shapes = [
        shape._replace(geometry=geometry, name=shape.name or DEFAULT_NAME)
        for shape, geometry in zip(shapes, geometries, strict=True)
    ]
    return Polygons(shapes, native_header[:2], drawing.has_objects).resize(header[:2], header.zoom)


def _is_stored_orientation(drawing: Drawing, header: ImageHeader, orientation: str | None, location: str) -> bool:
    """Return whether `drawing` ignores the image's EXIF orientation. Raise `BadImage` if it states another size."""
    is_stored, shape = (orientation or drawing.orientation) == "stored", (header.height, header.width)
    if drawing.image_shape is None:
        return is_stored
    is_rotated = Orientation.from_exif(header.orientation).is_transposed and header.height != header.width
    if is_rotated and drawing.image_shape in (shape, shape[::-1]):
        return drawing.image_shape != shape
    if drawing.image_shape not in (shape, (header.height - header.data_bar_height, header.width)):
        height, width = drawing.image_shape
        raise BadImage(
            f"{location} was drawn on an image of {width}×{height}, and this one is {header.width}×{header.height}; "
            "use the image that was annotated"
        )
    return is_stored


def _convert_to_pixels(
    geometries: np.ndarray, drawing: Drawing, header: ImageHeader, is_stored: bool, location: str
) -> np.ndarray:
    """Return `geometries` in pixels, from the first coordinate space in which they lie in the image."""
    extent, outside_counts = shapely.box(0, 0, header.width, header.height), []
    for is_georeferenced, points in _iter_pixel_coordinates(shapely.get_coordinates(geometries), drawing, header):
        if is_stored and not is_georeferenced:
            points = _apply_orientation(points, header)
        converted = shapely.set_coordinates(geometries.copy(), points)
        is_outside = ~shapely.intersects(shapely.envelope(converted), extent)
        # A GIS layer extends beyond a scene, and a stated size has shown that this is the right image.
        allows_outside = is_georeferenced or drawing.image_shape is not None
        if not (is_outside.all() if allows_outside else is_outside.any()):
            return converted
        outside_counts.append(is_outside.sum())
    if drawing.crs and not header.georeference:
        raise BadImage(f"{location} has coordinates in {drawing.crs}, and the image has no georeference")
    left, top, right, bottom = shapely.total_bounds(geometries)
    outside_count = min(outside_counts, default=len(geometries))
    is_other_scene = header.georeference and "crs" in drawing.coordinate_spaces and outside_count == len(geometries)
    raise (OutsideRasterError if is_other_scene else BadImage)(
        f"{outside_count} of the {len(geometries)} shapes in {location} lie outside the image of "
        f"{header.width}×{header.height} pixels, as they span x from {left:.8g} to {right:.8g} and y from {top:.8g} "
        f"to {bottom:.8g}; check that they were drawn on this image, "
        + ("and that the file states their CRS" if header.georeference else "at its full resolution")
    )


def _iter_pixel_coordinates(
    points: np.ndarray, drawing: Drawing, header: ImageHeader
) -> Iterator[tuple[bool, np.ndarray]]:
    """Yield whether each possible coordinate space of `drawing` is geographic, and `points` converted from it."""
    reference = header.georeference
    may_be_degrees = "crs" in drawing.coordinate_spaces and bool((np.abs(points) <= (180, 90)).all())
    is_degrees = may_be_degrees and 0 < np.ptp(points, axis=0).max() < MIN_PIXEL_SPAN
    for space in drawing.coordinate_spaces:
        if space == "pixels" and not is_degrees:
            yield False, points
        elif space == "qupath" and not is_degrees:
            yield False, points + header.scan_origin[::-1]
        elif space == "qgis" and not is_degrees and not reference:
            yield False, points * (1, -1)
        elif reference and (space == "raster" or (space == "crs" and (drawing.crs or may_be_degrees))):
            map_points = points
            if space == "crs" and reference.crs:
                map_points = _reproject(points, drawing.crs or "CRS84", reference.crs)
            if np.isfinite(map_points).all():
                yield True, np.linalg.solve(reference.transform[:, :2], (map_points - reference.transform[:, 2]).T).T


def _reproject(points: np.ndarray, source_crs: str, target_crs: str) -> np.ndarray:
    """Return `points` in `target_crs`, or NaN if they lie outside its domain. Longitude comes first, as in GeoJSON."""
    source, target = _parse_crs(source_crs), _parse_crs(target_crs)
    try:
        return np.column_stack(rasterio.warp.transform(source, target, points[:, 0], points[:, 1]))
    except Exception:  # rasterio does not export GDAL's error types
        return np.full_like(points, np.nan)


def _parse_crs(name: str) -> CRS:
    """Parse an authority's code, its URN, or WKT. `CRS.from_user_input` would also open a path or a URL."""
    try:
        if name.endswith("CRS84"):
            return CRS.from_epsg(4326)
        if match := re.search(r"(EPSG|ESRI)[:/](?:[\d.]*[:/])?(\d+)$", name, re.IGNORECASE):
            return CRS.from_authority(match[1].upper(), match[2])
        return CRS.from_wkt(name)
    except ValueError:
        raise BadImage(f"the polygons have the unknown CRS {name}; export them in EPSG:4326") from None


def _apply_orientation(points: np.ndarray, header: ImageHeader) -> np.ndarray:
    """Convert (x, y) `points` in the stored pixels of an image to those with its EXIF orientation applied."""
    orientation, points = Orientation.from_exif(header.orientation), points.copy()
    stored_shape = (header.width, header.height) if orientation.is_transposed else (header.height, header.width)
    for axis in orientation.flipped_axes:
        points[:, 1 - axis] = stored_shape[axis] - points[:, 1 - axis]
    return points[:, ::-1] if orientation.is_transposed else points
