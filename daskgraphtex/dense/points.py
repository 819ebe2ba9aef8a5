"""Point counting: a random sample of pixels for the user to label, and reading those labels back."""

import posixpath
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import IO, NamedTuple

import numpy as np
import pandas as pd

from ..datasets.spreadsheets import WORKBOOK_SUFFIXES, read_sheets
from ..errors import Refused
from ..formatting import format_count, format_list
from ..images.image import BLOCK_PIXELS, Image, split_rows
from ..images.polygons import has_polygons
from ..io.outputs import EditedOutputError, Output
from ..io.storage import PathLike, resolve_location
from .annotations import Legend
from .fractions import FractionSummary
from .intervals import normalize_counts
from .raster_output import TILE_SIZE, open_saved_raster

POINTS_FILE_NAME, MAX_POINTS = "points.csv", 5000
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES)
REQUIRED_COLUMNS = ("image", "x", "y", "class")
NO_CLASS_NAMES = ("none", "unknown")  # for a point outside the material
MAX_UNSAMPLED_EXCESS = 0.3  # of the area, in images without a point, beyond what chance would leave


class LabelledPoint(NamedTuple):
    """A row of a table of points. `class_index` counts from 0, and is the class count for a point of no class."""

    line_number: int
    image: str
    page: int | None
    x: int
    y: int
    class_index: int


def is_point_table(path: PathLike) -> bool:
    """Return whether the truth at `path` is a table of points, and not annotations."""
    location = resolve_location(path)
    return location.lower().endswith(TABLE_SUFFIXES) and not has_polygons(location)


def prepare_points_output(output_directory: str, point_count: int) -> Output:
    """Return the output for a sample of `point_count` points. It replaces only a table that has no labels yet."""
    if not 1 <= point_count <= MAX_POINTS:
        raise Refused(f"--points should be from 1 to {MAX_POINTS}, not {point_count}.")
    location = posixpath.join(output_directory, POINTS_FILE_NAME)

    def is_unlabelled(file: IO[bytes], extension: str) -> bool:
        table = pd.read_csv(file, dtype=str, keep_default_na=False)
        if table.drop(columns=["point", "image", "page", "x", "y"], errors="ignore").any(axis=None):
            raise EditedOutputError(f"{location} holds labels, so it is left as it is. Move it away, or omit --points.")
        return "class" in table

    return Output.from_path(location, "a table of points", None, is_unlabelled)


def draw_points(summary: FractionSummary, map_paths: Mapping[str, str], point_count: int) -> pd.DataFrame:
    """Return a table of `point_count` pixels, drawn uniformly from all unmasked ones, with an empty `class` column.

    The rows are in random order, so the first few are a random sample too. The map's classes play no part in the
    draw, so the labels also serve any later model.
    """
    ends = np.cumsum(summary.stratum_sizes.sum(axis=1))
    if not ends[-1]:
        raise Refused("Every pixel is masked out, so there is no point to draw.")
    ranks = np.random.default_rng(0).integers(ends[-1], size=point_count)
    field_indices = np.searchsorted(ends, ranks, side="right")
    ranks -= np.append(0, ends)[field_indices]
    positions = np.zeros((point_count, 2), int)
    for is_selected, class_map, file_scale in _iter_maps(summary, map_paths, field_indices):
        positions[is_selected] = (
            _locate_ranks(class_map, summary.legend.nodata, ranks[is_selected]) + 0.5
        ) * file_scale
    images, pages = zip(*map(summary.fields.__getitem__, field_indices), strict=True)
    table = pd.DataFrame({"point": range(1, point_count + 1), "image": images, "page": pd.array(pages, "Int64")})
    return table.dropna(axis=1, how="all").assign(x=positions[:, 1], y=positions[:, 0], **{"class": ""})


def _iter_maps(
    summary: FractionSummary, map_paths: Mapping[str, str], field_indices: np.ndarray
) -> Iterator[tuple[np.ndarray, Image, tuple[float, float]]]:
    """Yield a mask of each distinct value in `field_indices`, with that field's open map and its `file_scale`."""
    for field_index in np.unique(field_indices):
        image, page = summary.fields[field_index]
        record = summary.records[image]
        with open_saved_raster(map_paths[image], 0 if page is None else record.pages.index(page)) as class_map:
            yield field_indices == field_index, class_map, record.geometry.file_scale


def _locate_ranks(class_map: Image, nodata: int, ranks: np.ndarray) -> np.ndarray:
    """Return the (y, x) of the pixels that have `ranks` among the unmasked pixels of `class_map`, in raster order."""
    (height, width, _), positions, offset = class_map.shape, np.zeros((len(ranks), 2), int), 0
    for rows in split_rows(range(height), width, BLOCK_PIXELS, TILE_SIZE):
        indices = np.flatnonzero(class_map.read_region(rows, slice(0, width)) != nodata)
        is_in_block = (offset <= ranks) & (ranks < offset + len(indices))
        positions[is_in_block] = np.column_stack(np.divmod(indices[ranks[is_in_block] - offset], width))
        positions[is_in_block, 0] += rows.start
        offset += len(indices)
    return positions


def read_points(path: PathLike, legend: Legend) -> list[LabelledPoint]:
    """Return the rows of the table at `path` that have a class. It is a name or a value of `legend`, in any case."""
    class_indices = dict.fromkeys(NO_CLASS_NAMES, len(legend.names))
    for keys in (map(str, legend.values), map(_normalize_name, legend.names), legend.names):  # later ones win
        class_indices |= {key: index for index, key in enumerate(keys)}
    points = []
    for line_number, cells in _iter_rows(path):
        if not (text := cells["class"]):
            continue
        class_index = class_indices.get(text, class_indices.get(_normalize_name(text)))
        if class_index is None:
            classes = format_list([*legend.names, NO_CLASS_NAMES[0]], 20)
            raise Refused(f'{path}, line {line_number}: there is no class "{text}". The classes are {classes}.')
        try:
            x, y = (int(float(cells[name].replace(",", "."))) for name in "xy")
            page = int(cells["page"]) if cells.get("page") else None
        except ValueError, OverflowError:
            raise Refused(f"{path}, line {line_number}: x, y and any page should be numbers, from 0.") from None
        points.append(LabelledPoint(line_number, cells["image"], page, x, y, class_index))
    if not points:
        raise Refused(f"No point in {path} has a class. Fill in its class column.")
    return points


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _iter_rows(path: PathLike) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the number and the cells of each line below the header, without `format_csv`'s escape of formulas."""
    for sheet in read_sheets(resolve_location(path)):
        for header_number, header in sheet.head:
            if {*REQUIRED_COLUMNS} <= {*(names := [name.strip().lower() for name in header])}:
                for line_number, cells in sheet.read_lines(header_number + 1):
                    cells = [cell.strip().removeprefix("'") for cell in cells]
                    yield line_number, dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
                return
    raise Refused(f"{path} is no table of points: it needs the columns {', '.join(REQUIRED_COLUMNS)}.")


def locate_points(
    points: Sequence[LabelledPoint], summary: FractionSummary, map_paths: Mapping[str, str], path: PathLike
) -> tuple[np.ndarray, list[str]]:
    """Return `points`, which are from `path`, as `estimate_from_points` takes them, and a note on unused ones."""
    indices = {(unicodedata.normalize("NFC", image), page): index for index, (image, page) in enumerate(summary.fields)}
    field_indices = np.array([indices.get((point.image, point.page), -1) for point in points])
    mapped_points = [point for point, index in zip(points, field_indices, strict=True) if index >= 0]
    values, rows = [*summary.legend.values, summary.legend.unknown_value], []
    for is_selected, class_map, file_scale in _iter_maps(summary, map_paths, field_indices[field_indices >= 0]):
        for point in map(mapped_points.__getitem__, np.flatnonzero(is_selected)):
            y, x = np.floor(np.divide((point.y + 0.5, point.x + 0.5), file_scale)).astype(int).tolist()
            if not (0 <= y < class_map.shape[0] and 0 <= x < class_map.shape[1]):
                raise Refused(f"{path}, line {point.line_number}: x={point.x}, y={point.y} is outside {point.image}.")
            value = class_map.read_region(slice(y, y + 1), slice(x, x + 1)).item()
            with suppress(ValueError):  # the pixel is masked
                rows.append((indices[point.image, point.page], values.index(value), point.class_index))
    if not rows:
        raise Refused(f"No point in {path} lies in a mapped image, such as {summary.fields[0][0]}. Check its names.")
    located_points = np.array(rows)
    _check_coverage(located_points[:, 0], summary, path)
    unused_count = format_count(len(points) - len(rows), "point")
    return located_points, [f"Not used, as masked or in no mapped image: {unused_count}."] * (len(rows) < len(points))


def _check_coverage(field_indices: np.ndarray, summary: FractionSummary, path: PathLike) -> None:
    """Refuse points that were evidently drawn from only some of the fields, as they say nothing of the others."""
    weights = normalize_counts(summary.stratum_sizes.sum(axis=1))
    unsampled_weight = 1 - weights[np.unique(field_indices)].sum()
    expected_weight = weights @ (1 - weights) ** len(field_indices)
    if unsampled_weight > expected_weight + MAX_UNSAMPLED_EXCESS:
        raise Refused(
            f"The images that have no point in {path} are {unsampled_weight:.0%} of the area, so it is not a random "
            "sample of these images. Map only its own images, or draw another sample with --points."
        )
