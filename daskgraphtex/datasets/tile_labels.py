"""Label the rows of a collection by the polygons that cover them."""

import numpy as np
import pandas as pd

from ..config.options import ReadOptions
from ..errors import BadImage, Refused
from ..formatting import format_count, format_list
from ..images import polygons
from ..images.masks import is_ignore_name
from ..images.polygons.drawing import is_outside_name
from ..images.source import ImageSource, map_in_threads, read_source_header
from ..images.tiling import Tiling
from .collection import decode_path, iter_sources, mark_first_rows, to_image_id
from .polygons import match_polygons

MIN_COVERAGE, MIN_COVERAGE_RATIO = 0.5, 1.5  # of a tile's class: of its area, and to the coverage of the next class


def label_rows(
    root: str, rows: pd.DataFrame, location: str, tiling: Tiling, options: ReadOptions, notes: list[str]
) -> np.ndarray:
    """Return the label that the polygons at `location` give each of `rows`, or "". A file's rows are consecutive."""
    files = rows[is_first_row := mark_first_rows(rows)]
    ids = [
        to_image_id(decode_path(file)) or parent for file, parent in zip(files["file"], files["parent"], strict=True)
    ]
    locations = match_polygons(root, location, ids)
    if not any(locations):
        raise Refused(f"--annotations: {location} has no polygon file that is named like an image, such as {ids[0]}.")
    if missing_ids := [image_id for image_id, match in zip(ids, locations, strict=True) if not match]:
        notes.append(f"Found no polygons for {format_count(len(missing_ids), 'image')}: {format_list(missing_ids)}.")

    def label_file(source: ImageSource, polygon_location: str, origins: np.ndarray) -> np.ndarray:
        try:
            return _label_tiles(source, polygon_location, origins, tiling, options)
        except BadImage as error:
            raise Refused(f"--annotations: cannot label {source.file}: {error}.") from None

    sources = [source for source, _ in iter_sources(root, files)]
    origins = np.split(rows[["top", "left"]].to_numpy(), np.flatnonzero(is_first_row)[1:])
    arguments = dict(zip(sources, zip(locations, origins, strict=True), strict=True))
    labels = np.concatenate(map_in_threads(lambda source: label_file(source, *arguments[source]), sources))
    labels[(rows["tile"] == "").to_numpy() & tiling.has_tiles] = ""  # such a row stands for a file without tiles
    notes.append(
        f"Read labels from polygons: {int((labels != '').sum())} of {len(labels)} rows lie mostly in one class."
    )
    return labels


def _label_tiles(
    source: ImageSource, location: str, origins: np.ndarray, tiling: Tiling, options: ReadOptions
) -> np.ndarray:
    """Return the label of each tile of `source` that starts at one of `origins`, or without tiles, of the image."""
    no_labels = np.full(len(origins), "", object)
    if not location:
        return no_labels
    try:
        header = read_source_header(source, options.page, options)
        y_range, x_range = header.compute_crop_window(options)
    except Exception:  # a worker records the error
        return no_labels
    if tiling.has_tiles:
        boxes = np.hstack([origins, origins + tiling.get_tile_shape(len(y_range), len(x_range))])
    else:
        boxes = np.array([[y_range.start, x_range.start, y_range.stop, x_range.stop]])
    shapes = polygons.read_polygons(location, source.file, header.native or header, options.page)
    if not shapes.names:
        return no_labels
    coverage = np.pad(shapes.compute_coverage(boxes / np.tile(header.zoom, 2)), ((0, 0), (0, 1)))
    second, first = np.sort(coverage, axis=1)[:, -2:].T
    is_clear = (first > MIN_COVERAGE) & (first >= MIN_COVERAGE_RATIO * second)
    names = ["" if is_outside_name(name) or is_ignore_name(name) else name for name in shapes.names]
    return np.where(is_clear, np.array(names, object)[coverage.argmax(axis=1)], "")
