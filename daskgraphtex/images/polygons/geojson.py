"""GeoJSON, as QuPath writes it in pixels, and as QGIS and other GIS write it in map coordinates."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import shapely

from .drawing import Colour, Drawing, Shape, build_line, build_polygon

QUPATH_PROPERTIES = {"objectType", "object_type", "isLocked"}
CLASS_WORDS = {"class", "classes", "classname", "classification", "label", "category", "landcover", "landuse", "lulc"}
TEXT_WORDS = {"name", "description", "comment", "comments", "note", "notes", "path", "layer", "date"}
ID_WORDS = {"id", "fid", "gid", "uuid", "objectid", "index"}

type Feature = Mapping[str, Any]


def parse_geojson(document: Any) -> Drawing:
    """Return the shapes of a feature collection, a list of features, a feature or a geometry."""
    features = list(_iter_features(document))
    properties = [feature.get("properties") or {} for feature in features]
    is_qupath = any(QUPATH_PROPERTIES & {*item} or isinstance(item.get("classification"), dict) for item in properties)
    ambiguous_properties: list[str] = []
    if is_qupath:
        classes = list(map(_parse_classification, properties))
        if not any(name for name, _ in classes):
            classes = [(_format_name(item.get("name")), _parse_colour(item)) for item in properties]
    elif len(keys := _find_class_properties(properties)) == 1:
        classes = [(_format_name(item.get(keys[0])), _parse_colour(item)) for item in properties]
    else:
        classes, ambiguous_properties = [("", None)] * len(features), keys
    planes = [_parse_plane(feature["geometry"]) for feature in features]
    shapes = [
        Shape(_parse_geometry(feature["geometry"]), name, colour, plane if any(planes) else None)
        for feature, (name, colour), plane in zip(features, classes, planes, strict=True)
    ]
    crs = (document.get("crs") or {}).get("properties", {}).get("name", "") if isinstance(document, dict) else ""
    spaces = ("crs", "qupath", "raster") if is_qupath else ("crs", "raster", "pixels", "qgis")
    return Drawing(
        shapes,
        coordinate_spaces=("crs", "qgis") if crs else spaces,
        crs=str(crs),
        ambiguous_properties=tuple(ambiguous_properties),
    )


def _iter_features(node: Any) -> Iterator[Feature]:
    """Yield the features under `node` that have a geometry, including the children of QuPath's objects."""
    if isinstance(node, list):
        for item in node:
            yield from _iter_features(item)
    elif node["type"] == "FeatureCollection":
        yield from _iter_features(node["features"])
    elif node["type"] == "Feature":
        if node.get("geometry"):
            yield node
        yield from _iter_features((node.get("properties") or {}).get("childObjects", []))
    else:
        yield {"geometry": node}


def _parse_geometry(geometry: Feature) -> shapely.Geometry:
    """Return `geometry` in two dimensions. Unlike shapely, accept the degenerate rings that a stray click leaves."""
    try:
        return shapely.force_2d(shapely.geometry.shape(geometry))
    except ValueError, shapely.errors.GEOSException:
        coordinates = geometry["coordinates"]
        if geometry["type"].startswith("Multi"):
            parts = ({"type": geometry["type"].removeprefix("Multi"), "coordinates": part} for part in coordinates)
            return shapely.GeometryCollection(list(map(_parse_geometry, parts)))
        if geometry["type"] != "Polygon":
            return build_line(coordinates)
        holes = [ring for ring in coordinates[1:] if len(ring) > 3]
        return shapely.Polygon(coordinates[0], holes) if holes else build_polygon(coordinates[0])


def _parse_plane(geometry: Feature) -> int:
    """Return the index of the z-slice or time point. QuPath omits the first."""
    plane = geometry.get("plane") or {}
    return int(plane.get("z") or plane.get("t") or 0)


def _parse_classification(properties: Feature) -> tuple[str, Colour | None]:
    """Return the name and colour of a QuPath object's class. A derived class is named as QuPath shows it."""
    classification = properties.get("classification")
    if not isinstance(classification, dict):
        return _format_name(classification), None
    name = classification.get("name") or ": ".join(classification.get("names", ()))
    return _format_name(name), _parse_colour(classification)


def _parse_colour(properties: Feature) -> Colour | None:
    """Return a colour that is [red, green, blue], "#rrggbb", or the packed integer of QuPath before version 0.4."""
    match next((properties[key] for key in ("color", "colorRGB", "colour", "fill") if key in properties), None):
        case [int(red), int(green), int(blue), *_]:
            return red % 256, green % 256, blue % 256
        case int(number):
            return number >> 16 & 255, number >> 8 & 255, number & 255
        case str(text) if re.fullmatch("#[0-9a-fA-F]{6}", text):
            return _parse_colour({"color": int(text[1:], 16)})
    return None


def _format_name(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value).strip()


def _find_class_properties(properties: Sequence[Feature]) -> list[str]:
    """Return the keys that are most likely to hold the class of features with these `properties`."""
    values_by_key: dict[str, list[object]] = {}
    for item in properties:
        for key, value in item.items():
            if value not in (None, "") and key not in ("color", "colour", "fill", "stroke"):
                values_by_key.setdefault(key, []).append(value)
    ranks = {key: rank for key, values in values_by_key.items() if (rank := _rank_property(key, values))}
    return [key for key, rank in ranks.items() if rank == max(ranks.values())]


def _rank_property(key: str, values: Sequence[object]) -> tuple[bool, ...]:
    """Return the evidence that `key` holds classes, strongest first, or () for a measurement or an identifier."""
    is_text = all(isinstance(value, str) for value in values)
    if not is_text and not all(isinstance(value, int | float) and value % 1 == 0 for value in values):
        return ()
    words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", key)}
    is_named_class, distinct_count = bool(words & CLASS_WORDS), len({*values})
    is_repeated = distinct_count < len(values)
    if words & ID_WORDS and not is_named_class and not is_repeated:
        return ()
    is_specific = not words or not words <= TEXT_WORDS | ID_WORDS or (is_repeated and "name" in words)
    return is_named_class, distinct_count > 1, is_specific, is_text, key.lower() == "class", is_repeated
