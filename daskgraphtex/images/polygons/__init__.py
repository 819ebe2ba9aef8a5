"""Polygons, lines and points from annotation tools: GeoJSON, LabelMe, COCO and ImageJ's ROIs.

`files` parses a file into the `Drawing` of one image, `placement` converts that to the image's pixels, and
`raster.Polygons` rasterises the result. `datasets.polygons` finds the file of each image.
"""

lazy from .files import has_polygons, is_polygon_file, read_drawing
lazy from .placement import read_polygons
lazy from .raster import Polygons

__all__ = ["Polygons", "has_polygons", "is_polygon_file", "read_drawing", "read_polygons"]
