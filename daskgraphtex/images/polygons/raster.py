"""Shapes in the pixels of an image: their classes for any window, and the area that they cover in any boxes."""

from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from itertools import product

import numpy as np
import rasterio.features
import shapely

from ..chunk_grid import PixelBox
from ..geometry import Zoom
from .drawing import Colour, Shape

BLOCK_SIZE, CACHED_BLOCK_COUNT = 512, 16
MIN_LINE_WIDTH = 5  # in pixels as they are read, and also the diameter of a point


class Polygons:
    """The `shapes` of an image of `shape`, which is (height, width), with a spatial index.

    A pixel belongs to the shape that contains its centre. Where shapes overlap, lines and points lie on top, and then
    the smaller area, so that a region inside another is kept.

    Attributes
    ----------
    names, colours : the sorted names of the classes, and the colour of each that has one.
    has_objects : whether the file's format is for objects on a background, which is not drawn.
    """

    def __init__(self, shapes: Sequence[Shape], shape: tuple[int, int], has_objects: bool = False) -> None:
        self.shapes, self.shape, self.has_objects = shapes, shape, has_objects
        self.names = sorted({item.name for item in shapes})
        self.colours: dict[str, Colour] = {item.name: item.colour for item in reversed(shapes) if item.colour}
        parts, shape_indices = _split_parts(np.array([item.geometry for item in shapes], object))
        order = np.argsort(-shapely.area(parts), stable=True)
        self._parts, self._shape_indices = parts[order], shape_indices[order]  # in drawing order
        indices_by_name = {name: index for index, name in enumerate(self.names)}
        self._class_indices = np.array([indices_by_name[shapes[index].name] for index in self._shape_indices], int)
        self._is_area = shapely.get_dimensions(self._parts) == 2
        widths = np.array([max(shapes[index].line_width, MIN_LINE_WIDTH) for index in self._shape_indices])
        self._outlines = self._parts.copy()
        self._outlines[~self._is_area] = shapely.buffer(self._parts[~self._is_area], widths[~self._is_area] / 2)
        self._tree = shapely.STRtree(self._outlines)
        self._read_block = lru_cache(CACHED_BLOCK_COUNT)(partial(_rasterize_block, self._tree, self._class_indices + 1))

    def resize(self, shape: tuple[int, int], zoom: Zoom | None = None) -> Polygons:
        """Return the shapes on the same image, resampled to `shape`. `zoom` is the exact ratio, if that was rounded."""
        if shape == self.shape:
            return self
        factors = np.array(zoom or np.divide(shape, self.shape))[::-1]
        geometries = shapely.transform([item.geometry for item in self.shapes], lambda points: points * factors)
        shapes = [
            item._replace(geometry=geometry, line_width=item.line_width * factors.mean())
            for item, geometry in zip(self.shapes, geometries, strict=True)
        ]
        return Polygons(shapes, shape, self.has_objects)

    def rasterize(self, box: PixelBox) -> np.ndarray:
        """Return the class of each pixel in `box`, as an index into `names` plus 1, or 0 outside all shapes.

        Only the blocks of one fixed grid are rasterised, so that rounding is the same for every window.
        """
        classes = np.zeros(box.shape, np.int32)
        starts = (range(span.start - span.start % BLOCK_SIZE, span.stop, BLOCK_SIZE) for span in box)
        for top, left in product(*starts):
            if (block := self._read_block(top, left)) is not None:
                overlap = box.intersect(PixelBox(range(top, top + BLOCK_SIZE), range(left, left + BLOCK_SIZE)))
                classes[overlap.to_slices(box.origin)] = block[overlap.to_slices((top, left))]
        return classes

    def compute_boxes(self) -> list[PixelBox]:
        """Return for each of `shapes` the pixels whose centres lie within its bounds, with the width of its lines."""
        bounds = shapely.bounds(self._outlines) - 0.5
        starts, stops = np.full((len(self.shapes), 2), 2.0**40), np.zeros((len(self.shapes), 2))
        np.minimum.at(starts, self._shape_indices, np.ceil(bounds[:, :2]))
        np.maximum.at(stops, self._shape_indices, np.floor(bounds[:, 2:]) + 1)
        rows = np.hstack([starts, stops]).astype(np.int64).tolist()
        return [PixelBox(range(top, bottom), range(left, right)) for left, top, right, bottom in rows]

    def compute_coverage(self, boxes: np.ndarray) -> np.ndarray:
        """Return the fraction of each of `boxes` that each class covers, with shape (box, class), without rasterising.

        `boxes` has rows of (top, left, bottom, right). Lines and points have no area, but do label a box: those in it
        share what the polygons leave of it, by their lengths, with 1 for a point.
        """
        top, left, bottom, right = np.asarray(boxes, float).reshape(-1, 4).T - 1e-7  # a border belongs to one box
        rectangles = shapely.box(left, top, right, bottom)
        box_indices, part_indices = self._tree.query(rectangles)
        parts, intersections = self._visible_parts[part_indices], rectangles[box_indices]
        is_partial = ~shapely.contains_properly(parts, intersections)
        intersections[is_partial & ~shapely.intersects(parts, intersections)] = None
        intersections[is_partial] = shapely.intersection(parts[is_partial], intersections[is_partial])
        is_touched, is_area = ~shapely.is_missing(intersections), self._is_area[part_indices]
        areas, lengths = np.zeros((2, len(rectangles), len(self.names)))
        for sums, selection, sizes in (
            (areas, is_touched & is_area, shapely.area(intersections)),
            (lengths, is_touched & ~is_area, np.maximum(shapely.length(intersections), 1)),
        ):
            np.add.at(sums, (box_indices[selection], self._class_indices[part_indices[selection]]), sizes[selection])
        fractions = areas / shapely.area(rectangles)[:, None]
        remainders = 1 - fractions.sum(axis=1, keepdims=True)
        return (fractions + remainders * lengths / lengths.sum(axis=1, keepdims=True).clip(min=1)).round(6).clip(0, 1)

    @cached_property
    def _visible_parts(self) -> np.ndarray:
        """Each part without the polygons that lie on top of it, prepared for many predicates."""
        parts = self._parts.copy()
        lower, upper = self._tree.query(self._parts, "intersects")
        is_covered = (lower < upper) & self._is_area[upper]
        lower, upper = lower[is_covered], upper[is_covered]
        indices, starts = np.unique(lower, return_index=True)
        for index, covers in zip(indices, np.split(upper, starts[1:]), strict=False):
            parts[index] = shapely.difference(parts[index], shapely.union_all(self._parts[covers]))
        shapely.prepare(parts)
        return parts


def _rasterize_block(tree: shapely.STRtree, values: np.ndarray, top: int, left: int) -> np.ndarray | None:
    """Draw the polygons of `tree` in order, with `values`, in the block at `top` and `left`; None if it has none."""
    bounds = left - 1, top - 1, left + BLOCK_SIZE + 1, top + BLOCK_SIZE + 1
    indices = np.sort(tree.query(shapely.box(*bounds), "intersects"))
    clipped = shapely.clip_by_rect(tree.geometries[indices], *bounds)  # so that GDAL gets few vertices
    pairs = [(outline, int(value)) for outline, value in zip(clipped, values[indices], strict=True) if outline]
    if not pairs:
        return None
    transform = rasterio.Affine.translation(left, top)
    return rasterio.features.rasterize(pairs, (BLOCK_SIZE, BLOCK_SIZE), transform=transform, dtype="int32")


def _split_parts(geometries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the valid polygons, lines and points that make up `geometries`, and the index of the source of each.

    The repair fills every loop of a self-intersecting outline, and turns a polygon without area into a line.
    """
    parts, indices = geometries.copy(), np.arange(len(geometries))
    is_invalid = ~shapely.is_valid(parts)
    parts[is_invalid] = shapely.make_valid(parts[is_invalid], method="structure")
    while (shapely.get_type_id(parts) >= shapely.GeometryType.MULTIPOINT).any():
        parts, sources = shapely.get_parts(parts, return_index=True)
        indices = indices[sources]
    is_kept = ~shapely.is_empty(parts)
    return parts[is_kept], indices[is_kept]
