"""Where the pixels of a map lie: in its image's file, in physical units and on the ground."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np

from ..config.options import ReadOptions
from ..datasets.collection import GEOREFERENCE_COLUMNS
from ..images.geometry import Georeference
from ..images.image import ImageHeader
from ..io.stored_fields import Key
from .volume_slices import VolumeHeader

MICROMETRE, PIXEL_UNIT = 1e-6, "px"


@dataclass(frozen=True)
class VolumeGeometry:
    """The geometry of the map of a volume. Every triple is (z, y, x) in the order of the file, with z the slowest axis.

    Attributes
    ----------
    visible_box : the start and the stop of what a crop leaves of it.
    spacing : the size of a voxel in `length_unit`.
    """

    shape: Annotated[tuple[int, int, int], Key("shape")]
    visible_box: Annotated[tuple[int, int, int, int, int, int], Key("visible_box")]
    spacing: Annotated[tuple[float, float, float], Key("spacing")]
    length_unit: Annotated[str, Key("unit")]

    @classmethod
    def from_header(cls, header: VolumeHeader) -> Self:
        """Return the geometry of the volume with `header`. Without a unit, lengths count a voxel's shortest side."""
        slices, rows, columns = header.stored_box
        scale = header.unit_length / MICROMETRE if header.unit_length else 1 / min(header.stored_spacing)
        z, y, x = (float(f"{side * scale:.9g}") for side in header.stored_spacing)
        box = slices.start, rows.start, columns.start, slices.stop, rows.stop, columns.stop
        return cls(header.stored_shape, box, (z, y, x), "µm" if header.unit_length else PIXEL_UNIT)

    def build_box_columns(self, starts: np.ndarray, stops: np.ndarray) -> dict[str, np.ndarray]:
        """Convert boxes from `starts` to `stops`, each (box, axis), to columns."""
        names = "front", "top", "left", "depth", "height", "width"
        return dict(zip(names, [*starts.T, *(stops - starts).T], strict=True))


@dataclass(frozen=True)
class MapGeometry:
    """The geometry of a map or a heat map. Every pair is (y, x).

    Attributes
    ----------
    shape : in the map's pixels.
    visible_box : the top, left, bottom and right of what a crop or a data bar leaves of it.
    file_scale : the full-resolution pixels of the image's file for each pixel of the map.
    scan_origin : the pixel of the file from which QuPath counts.
    resolution : the read option that gives the image in the map's pixels.
    pixel_size : that of the map in metres, if it is known.
    transform, crs : those of the map's `Georeference`, if it has one.
    volume : that of a volume. The other attributes then describe the slices that were mapped.
    """

    shape: Annotated[tuple[int, int], Key("shape")] = (0, 0)
    visible_box: Annotated[tuple[int, int, int, int], Key("visible_box")] = (0, 0, 0, 0)
    file_scale: Annotated[tuple[float, float], Key("file_scale")] = (1, 1)
    scan_origin: Annotated[tuple[int, int], Key("scan_origin")] = (0, 0)
    resolution: Annotated[str | None, Key("resolution")] = None
    pixel_size: Annotated[tuple[float, float] | None, Key("pixel_size")] = None
    transform: Annotated[list[list[float]] | None, Key("transform")] = None
    crs: Annotated[str, Key("crs")] = ""
    volume: Annotated[VolumeGeometry | None, Key("volume")] = None

    @classmethod
    def from_header(cls, header: ImageHeader, options: ReadOptions) -> Self:
        """Return the geometry of an image that has `header` when it is read with `options`."""
        rows, columns = header.compute_crop_window(options)
        georeference = header.georeference
        return cls(
            shape=(header.height, header.width),
            visible_box=(rows.start, columns.start, rows.stop, columns.stop),
            file_scale=(1 / header.zoom[0], 1 / header.zoom[1]),
            scan_origin=header.scan_origin,
            resolution=options.resolution,
            pixel_size=header.pixel_size,
            transform=georeference.transform.tolist() if georeference else None,
            crs=georeference.crs if georeference else "",
        )

    @property
    def georeference(self) -> Georeference | None:
        return Georeference(np.array(self.transform), self.crs) if self.transform else None

    @property
    def file_pixel_size(self) -> float | None:
        """The side in metres of a square with the area of a full-resolution pixel of the image's file."""
        return math.sqrt(math.prod(self.pixel_size) / math.prod(self.file_scale)) if self.pixel_size else None

    @property
    def slice_distance(self) -> float:
        """The distance in metres between the slices of a volume that were mapped, or 0 if it is unknown."""
        if not self.volume or not self.pixel_size or self.volume.length_unit == PIXEL_UNIT:
            return 0
        return math.prod(self.volume.spacing) * MICROMETRE**3 / math.prod(self.pixel_size)

    @property
    def length_unit(self) -> str:
        return PIXEL_UNIT if not self.pixel_size else "m" if self.transform else "µm"

    @property
    def area_unit(self) -> str:
        """The unit of `pixel_area`."""
        if self.volume:
            return f"{self.volume.length_unit}³"
        return f"{self.length_unit}²" if self.pixel_size else PIXEL_UNIT

    @property
    def spacing(self) -> tuple[float, float]:
        """The size of a pixel in `length_unit`, without the rounding error of converting it."""
        if not self.pixel_size:
            return 1.0, 1.0
        y, x = (float(f"{side / (1 if self.transform else MICROMETRE):.12g}") for side in self.pixel_size)
        return y, x

    @property
    def pixel_area(self) -> float:
        """The area of a pixel, or the volume of a voxel, in `area_unit`."""
        return math.prod((self.volume or self).spacing)

    def build_box_columns(self, starts: np.ndarray, stops: np.ndarray) -> dict[str, np.ndarray]:
        """Convert boxes from `starts` to `stops`, each (box, axis), to columns in the pixels of the image's file."""
        if self.volume:
            return self.volume.build_box_columns(starts, stops)
        starts, stops = (np.rint(corners * self.file_scale).astype(np.int64) for corners in (starts, stops))
        return dict(zip(("top", "left", "height", "width"), [*starts.T, *(stops - starts).T], strict=True))

    def build_ground_columns(self, starts: np.ndarray, stops: np.ndarray) -> dict[str, Any]:
        """Return the GEOREFERENCE_COLUMNS of the boxes from `starts` to `stops`, or nothing without a georeference."""
        if not (georeference := self.georeference):
            return {}
        bounds = georeference.compute_bounds(np.hstack([starts, stops]))
        return dict(zip(GEOREFERENCE_COLUMNS, [*bounds.T, self.crs], strict=True))


NO_GEOMETRY = MapGeometry()
