"""Polygons as the mask of an image, and as its regions."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ...errors import EmptyMaskError
from ...formatting import format_list
from ..chunk_grid import PixelBox
from ..geometry import Window
from ..image import Image, ImageHeader
from ..masks import Mask, Region, is_ignore_name
from .drawing import BACKGROUND_NAME
from .placement import read_polygons
from .raster import Polygons


class PolygonSamples:
    """The classes of `polygons` as lazy samples: `values[0]` outside all shapes, and then a value for each name."""

    def __init__(self, polygons: Polygons, values: Sequence[int]) -> None:
        self.polygons, self.values = polygons, np.array(values, np.int64)
        self.shape, self.dtype = (*polygons.shape, 1), self.values.dtype

    def __getitem__(self, window: Window) -> np.ndarray:
        return self.values[self.polygons.rasterize(_to_box(window))][..., None]

    def to_image(self) -> Image:
        return Image(self, "", 64, has_alpha=False)


def is_foreground_name(name: str) -> bool:
    """Return whether shapes of the class `name` add to a mask. Those of an ignored class or a background cut holes."""
    return not is_ignore_name(name) and name.lower() not in (BACKGROUND_NAME, "background")


class PolygonMask(Mask):
    """The mask that `polygons` enclose. Nothing is rasterised but the windows that are read.

    With `regions`, each shape is a region, whole even where others overlap it, and is selected by its number in the
    file. Otherwise a value selects the classes that have it as their name or colour.
    """

    def __init__(self, polygons: Polygons, regions: bool) -> None:
        super().__init__(PolygonSamples(polygons, [0, *map(is_foreground_name, polygons.names)]).to_image())
        self.polygons, self.has_regions = polygons, regions
        self._isolate_shape = lru_cache(1)(lambda number: Polygons([polygons.shapes[number - 1]], polygons.shape))

    @classmethod
    def from_file(
        cls, location: str, image_location: str, header: ImageHeader, page: int | None, regions: bool
    ) -> PolygonMask:
        """Read the mask of an image, with the arguments of `read_polygons`."""
        return cls(read_polygons(location, image_location, header, page, needs_classes=False), regions)

    def select_pixels(self, rows: slice, columns: slice, value: float | None) -> np.ndarray:
        box = _to_box((rows, columns))
        if self.has_regions and value is not None:
            return self._isolate_shape(int(value)).rasterize(box) > 0
        return np.array([False, *self._select_classes(value)])[self.polygons.rasterize(box)]

    def check_values(self, value: int | None) -> None:
        if not any(self._select_classes(value)):
            names = format_list(self.polygons.names) or "none"
            cause = "" if value is None else " with the --mask-value as its class or colour"
            raise EmptyMaskError(f"empty mask: it has no polygon{cause}; its classes are {names}")

    def find_regions(self, rows: range, columns: range) -> dict[str, Region]:
        if (rows, columns) not in self._region_cache:
            regions = self._region_cache[rows, columns] = {}
            boxes = (box.intersect(PixelBox(rows, columns)) for box in self.polygons.compute_boxes())
            for number, (shape, box) in enumerate(zip(self.polygons.shapes, boxes, strict=True), 1):
                if box.pixel_count and is_foreground_name(shape.name):
                    regions[f"region{number}"] = Region(number, *box)
        return self._region_cache[rows, columns]

    def _select_classes(self, value: float | None) -> list[bool]:
        """Return for each class whether `value` selects it."""
        if value is None:
            return list(map(is_foreground_name, self.polygons.names))
        colours = {name: int.from_bytes(colour) for name, colour in self.polygons.colours.items()}
        return [name == str(value) or colours.get(name) == value for name in self.polygons.names]


def _to_box(window: Window) -> PixelBox:
    return PixelBox(*(range(span.start, span.stop) for span in window))
