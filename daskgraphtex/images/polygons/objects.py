"""The JSON formats of object annotation: LabelMe, with a file for each image, and COCO, with one for many."""

import base64
import io
import math
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import numpy as np
import shapely

from ..image import check_pixel_count
from ..readers.bitmap import read_bitmap
from .drawing import Drawing, Shape, build_ellipse, build_line, build_polygon, trace_mask

type JsonObject = Mapping[str, Any]


def parse_labelme(document: JsonObject) -> Drawing:
    """Return the shapes of a LabelMe file."""
    shapes = [Shape(_parse_labelme_shape(shape), str(shape["label"]).strip()) for shape in document["shapes"]]
    image_shape = _parse_image_shape(document.get("imageHeight"), document.get("imageWidth"))
    return Drawing(shapes, image_shape, has_objects=True)


def _parse_labelme_shape(shape: JsonObject) -> shapely.Geometry:
    points = shape["points"]
    match shape.get("shape_type") or "polygon":
        case "polygon" | "oriented_rectangle" | "rotation":
            return build_polygon(points)
        case "rectangle":
            return shapely.box(*shapely.MultiPoint(points).bounds)
        case "circle":
            (x, y), radius = points[0], math.dist(*points)
            return build_ellipse(x - radius, y - radius, x + radius, y + radius)
        case "line" | "linestrip":
            return build_line(points)
        case "point" | "points":
            return shapely.MultiPoint(points)
        case "mask":
            image = read_bitmap(io.BytesIO(base64.b64decode(shape["mask"])), None, True)
            mask = image.read_region(slice(0, image.shape[0]), slice(0, image.shape[1]))[..., 0] > 0
            return trace_mask(mask, int(points[0][0]), int(points[0][1]))
    raise ValueError(f"unknown shape_type {shape['shape_type']!r}")


def _parse_image_shape(height: Any, width: Any) -> tuple[int, int] | None:
    return (int(height), int(width)) if height and width else None


class CocoFile:
    """The annotations of a COCO file at `location`, indexed by image. They are converted only when requested."""

    def __init__(self, document: JsonObject, location: str) -> None:
        self._directory, self._images = posixpath.dirname(location), document["images"]
        self._names = {category["id"]: str(category["name"]).strip() for category in document["categories"]}
        self._images_by_stem, self._annotations = defaultdict(list), defaultdict(list)
        for image in self._images:
            self._images_by_stem[_split_path(image["file_name"])[0]].append(image)
        for annotation in document["annotations"]:
            self._annotations[annotation["image_id"]].append(annotation)

    def find_image(self, image_location: str) -> tuple[JsonObject, int] | None:
        """Return the one entry whose path ends most like `image_location`, and how many components they share.

        An array, whose location is "", gets the entry of a file that has only one.
        """
        if not image_location and len(self._images) == 1:
            return self._images[0], 0
        parts = _split_path(image_location)

        def count_shared_parts(image: JsonObject) -> int:
            pairs = zip(parts, _split_path(f"{self._directory}/{image['file_name']}"), strict=False)
            return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

        images = self._images_by_stem.get(parts[0], [])
        counts = list(map(count_shared_parts, images))
        if not counts or counts.count(max(counts)) > 1:
            return None
        return images[counts.index(max(counts))], max(counts)

    def build_drawing(self, image: JsonObject) -> Drawing:
        """Return the shapes of an entry from `find_image`."""
        shapes = [
            Shape(_parse_coco_annotation(annotation), self._names[annotation["category_id"]])
            for annotation in self._annotations.get(image["id"], ())
        ]
        return Drawing(shapes, _parse_image_shape(image.get("height"), image.get("width")), has_objects=True)


def _split_path(path: str) -> list[str]:
    """Return the stem of `path`, and then its directories from the innermost. Exports convert images' formats."""
    return unicodedata.normalize("NFC", posixpath.splitext(path.replace("\\", "/"))[0]).split("/")[::-1]


def _parse_coco_annotation(annotation: JsonObject) -> shapely.Geometry:
    segmentation = annotation.get("segmentation")
    if not segmentation:
        left, top, width, height = map(float, annotation["bbox"])
        return shapely.box(left, top, left + width, top + height)
    if isinstance(segmentation, dict):
        return _trace_runs(segmentation["counts"], *segmentation["size"])
    return shapely.GeometryCollection(list(map(build_polygon, segmentation)))


def _trace_runs(counts: str | list[int], height: int, width: int) -> shapely.Geometry:
    """Return the outline of a run-length encoded mask. Its runs go down the columns, and start with the background."""
    check_pixel_count(height, width)
    lengths = np.array(_decompress_counts(counts) if isinstance(counts, str) else counts, np.int64)
    if lengths.min() < 0 or lengths.sum() != height * width:
        raise ValueError(f"the runs of a mask do not add up to its {width}×{height} pixels")
    if len(lengths) < 2:
        return shapely.MultiPolygon()
    left, lengths[0] = divmod(lengths[0], height)  # empty columns on either side are not decoded
    if len(lengths) % 2:
        lengths[-1] %= height
    columns = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(-1, height)
    return trace_mask(np.ascontiguousarray(columns.T), left, 0) if columns.size else shapely.MultiPolygon()


def _decompress_counts(text: str) -> list[int]:
    """Decode COCO's string of run lengths.

    Each is a signed little-endian number in characters of 5 bits and a continuation bit, counted from "0". From the
    fourth on, it is the difference from the length two before.
    """
    counts, value, shift = list[int](), 0, 0
    for code in (ord(character) - ord("0") for character in text):
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            value -= (1 << shift) if code & 16 else 0
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts
