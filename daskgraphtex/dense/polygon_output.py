"""The regions of a map as GeoJSON, with the properties by which QuPath and QGIS know their classes."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
lazy import rasterio.features
lazy import shapely
lazy from affine import Affine

from ..images.source import MAP_SOFTWARE
from ..io.outputs import Output
from .annotations import Legend
from .map_geometry import MapGeometry
from .regions import BlockIndex, RegionBatch

FILE_START = f'{{"type": "FeatureCollection", "generator": "{MAP_SOFTWARE}"'.encode()


def prepare_polygon_output(path: str) -> Output:
    """Return the output at `path`, which may replace only the polygons of a map."""

    def is_polygon_output(file: IO[bytes], extension: str) -> bool:
        return file.read(len(FILE_START)) == FILE_START

    return Output.from_path(path, "the polygons of a map", None, is_polygon_output)


def trace_parts(labels: np.ndarray, index: BlockIndex) -> tuple[np.ndarray, np.ndarray]:
    """Return polygons along the pixel edges of the `labels` of the block at `index`, and the label of each.

    Pixels that share only a corner get separate polygons, as a valid one's interior is connected.
    """
    transform = Affine.translation(index[1].start, index[0].start)
    outlines = list(rasterio.features.shapes(labels, labels > 0, connectivity=4, transform=transform))
    polygons = (shapely.Polygon(outline["coordinates"][0], outline["coordinates"][1:]) for outline, _ in outlines)
    return np.fromiter(polygons, object), np.array([label for _, label in outlines], int)


class PolygonWriter:
    """Writes a feature for each region of one map, in the pixels of the image's file or else in its CRS."""

    def __init__(self, file: IO[bytes], geometry: MapGeometry, legend: Legend) -> None:
        self.file, self.legend, self.separator = file, legend, b"\n"
        (y_scale, x_scale), georeference = geometry.file_scale, geometry.georeference
        top, left = geometry.scan_origin
        self.transform = georeference.transform if georeference else np.array([[x_scale, 0, -left], [0, y_scale, -top]])

    def write_regions(self, batch: RegionBatch, columns: Mapping[str, Any], slice_index: int) -> None:
        """Write the regions of `batch`, whose items are from `trace_parts`. `columns` become their properties."""
        order = np.argsort(batch.owners, kind="stable")
        pieces = np.split(batch.items[order], np.flatnonzero(np.diff(batch.owners[order])) + 1)
        for row, class_index in enumerate(batch.regions["class_index"] - 1):
            name, colour = self.legend.names[class_index], self.legend.colours[class_index]
            properties = {"objectType": "annotation", "classification": {"name": name, "color": colour}}
            properties |= {"class": name, "value": self.legend.values[class_index]}
            properties |= {key: values[row] for key, values in columns.items()}
            outline = json.loads(shapely.to_geojson(self._join_pieces(pieces[row])))
            outline |= {"plane": {"c": -1, "z": slice_index, "t": 0}} if slice_index else {}  # QuPath's extension
            feature = {"type": "Feature", "properties": properties, "geometry": outline}
            self.file.write(self.separator + json.dumps(feature, separators=(",", ":")).encode())
            self.separator = b",\n"

    def _join_pieces(self, pieces: np.ndarray) -> shapely.Geometry:
        """Return the union of `pieces`, without the vertices that block borders add, in the output's coordinates."""
        outline = pieces[0] if len(pieces) == 1 else shapely.simplify(shapely.union_all(pieces), 0)
        outline = shapely.transform(outline, lambda points: points @ self.transform[:, :2].T + self.transform[:, 2])
        return shapely.orient_polygons(outline)


@contextmanager
def open_polygon_writer(output: Output, geometry: MapGeometry, legend: Legend) -> Iterator[PolygonWriter]:
    """Yield the writer of `output`, for a map with `geometry` and `legend`."""
    with output.open(allow_other_name=False) as file:
        file.write(FILE_START)
        if crs := geometry.crs:  # RFC 7946 dropped this member, but GDAL reads it, and reprojecting would bend edges
            name = "urn:ogc:def:crs:OGC:1.3:CRS84" if crs == "EPSG:4326" else crs
            name = name.replace("EPSG:", "urn:ogc:def:crs:EPSG::") if name.startswith("EPSG:") else name
            file.write(b', "crs": ' + json.dumps({"type": "name", "properties": {"name": name}}).encode())
        file.write(b', "features": [')
        yield PolygonWriter(file, geometry, legend)
        file.write(b"\n]}\n")
