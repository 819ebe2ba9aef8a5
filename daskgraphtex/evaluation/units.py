"""Units, the sets of rows that stay on one side of a split, and the inference of specimens that were not declared."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ..datasets.layouts import split_words
from ..estimators.base import Split, compute_standardization
from ..features.selection import Selection
from ..features.table import FeatureTable
from ..features.targets import list_target_columns
from ..images.fingerprint import Scenes

CELL_SIDE = 4  # of the cells that a scene is cut into, in image sides; most images then lie within one cell
SPECIMEN_WORDS = (
    *("patient", "subject", "donor", "participant", "individual", "animal", "case"),
    *("specimen", "sample", "slide", "lesion", "leaf"),
)
MAX_PREFIX_NUMBERS = 5  # in the prefix of a file name that identifies a specimen
MIN_SPECIMEN_COUNT = 5  # fewer values are more often a factor, such as the magnification or the kind of tumour
MIN_TESTABLE_FRACTION = 0.8  # of the rows, in classes that have two or more specimens
SCREENED_ROW_COUNT, COMPARED_ROW_COUNT, COMPARED_FEATURE_COUNT = 2**14, 600, 1024
PERMUTATION_COUNT, SIGNIFICANCE_LEVEL = 199, 0.01


def merge_units(units: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Merge the `units` that share one of `keys`, except "". Return new unit indices in the same order."""
    has_key, unit_count = keys != "" if keys.dtype.kind in "OU" else np.ones(len(keys), bool), units.max() + 1
    key_nodes = unit_count + pd.factorize(keys[has_key])[0]
    edges = coo_array((np.ones(len(key_nodes), bool), (units[has_key], key_nodes)), (unit_count + len(keys),) * 2)
    return pd.factorize(connected_components(edges, directed=False)[1][:unit_count])[0][units].astype(np.int32)


def count_units_per_class(units: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the number of units that hold each class of `y`."""
    class_count = int(y.max()) + 1
    return np.bincount(np.unique(units.astype(np.int64) * class_count + y) % class_count)


def find_leaking_rows(units: np.ndarray, splits: Iterable[Split] | None) -> np.ndarray:
    """Return a mask of the rows that are tested while their unit is trained on. `splits` is None for leave-one-out."""
    if splits is None:
        return np.bincount(units)[units] > 1
    return sum((test & np.isin(units, units[train]) for train, test in splits), np.zeros(len(units), bool))


def has_leak(units: np.ndarray, splits: Iterable[Split] | None) -> bool:
    """Return whether a split has rows of one unit on both sides. `splits` is None for leave-one-out."""
    return bool(find_leaking_rows(units, splits).any())


def cut_scenes(scenes: Scenes, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut each scene that holds a whole class into cells, so that the class can be both trained on and tested.

    Return an id for each row's scene or cell, and a mask of the rows that cross a border between cells. Those
    form the gap, and get an id each. A scene stays whole if no such class would then lie in two cells.
    """
    ids, is_gap = pd.factorize(scenes.ids)[0], np.zeros(len(y), bool)
    is_confined = (count_units_per_class(ids, y) == 1)[y] & scenes.is_overlapping
    confining_rows = np.flatnonzero(np.isin(ids, ids[is_confined]))
    for indices in pd.Series(confining_rows).groupby(ids[confining_rows]).indices.values():
        rows = confining_rows[indices]
        cells = _assign_cells(scenes.boxes[rows])
        is_usable = is_confined[rows] & (cells >= 0)
        if is_usable.any() and count_units_per_class(cells[is_usable], y[rows][is_usable]).max() > 1:
            is_gap[rows] = cells < 0
            _, first_indices, cell_indices = np.unique(cells, return_index=True, return_inverse=True)
            ids[rows] = len(y) + np.where(cells < 0, rows, rows[first_indices][cell_indices])
    return ids, is_gap


def _assign_cells(boxes: np.ndarray) -> np.ndarray:
    """Return the cell of a grid over the scene that holds each box, or −1 for a box that crosses a border."""
    origin = boxes[:, :2].min(axis=0)
    starts, stops = boxes[:, :2] - origin, boxes[:, 2:] - origin
    extent = stops.max(axis=0)
    extent_in_sides = extent / np.median(stops - starts, axis=0)
    counts = np.maximum(np.round(extent_in_sides / CELL_SIDE), 1).astype(int)
    counts[extent_in_sides.argmax()] = max(counts.max(), 2)
    first, last = starts * counts // extent, (stops - 1) * counts // extent
    return np.where((first == last).all(axis=1), first[:, 0] * counts[1] + first[:, 1], -1)


class _Candidate(NamedTuple):
    """A column or a part of the file names that may identify specimens."""

    source: str
    read_keys: Callable[[np.ndarray], np.ndarray]  # for rows of the table
    is_named: bool = False  # by one of `SPECIMEN_WORDS`
    read_parent_keys: Callable[[np.ndarray], np.ndarray] | None = None  # a grouping that it must subdivide


def infer_specimens(
    table: FeatureTable, descriptors: Sequence[str], target: str, rows: np.ndarray, y: np.ndarray, units: np.ndarray
) -> tuple[np.ndarray, str]:
    """Find the first candidate grouping of `rows` whose members are more similar than other rows of their class.

    `y` holds their classes, and `units` the rows that are already kept together. Return each row's specimen, and
    their source for messages, as in 'the column "patient", such as p01'. Both are "" where there is none.
    """
    head = slice(SCREENED_ROW_COUNT)
    for candidate in _list_candidates(table, target) if table.can_infer_specimens() else ():
        head_keys = candidate.read_keys(rows[head])
        if not _is_identifier(candidate, head_keys, rows[head], y[head]):
            continue
        keys = candidate.read_keys(rows) if len(rows) > SCREENED_ROW_COUNT else head_keys
        specimens = merge_units(units, keys)
        if not _can_be_held_out(specimens, y, candidate.is_named):
            continue
        if len(indices := _sample_rows(specimens[head], units[head], y[head])):
            features = table.read_rows(Selection.parse(table, ",".join(descriptors)), rows[indices])
            if _is_clustered(features, specimens[indices], y[indices]):
                return keys, f"{candidate.source}, such as {min(filter(None, head_keys))}"
    return np.full(len(rows), ""), ""


def _list_candidates(table: FeatureTable, target: str) -> list[_Candidate]:
    """Return the candidates in order of preference: the named ones, then columns, then prefixes; coarse before fine."""
    columns = {name: table.read_column(name) for name in list_target_columns(table) if name not in (target, "y", "x")}
    for name, values in (columns | table.get_window_sources()).items():
        columns[name] = pd.Series(values).astype("string").fillna("").str.strip().str.casefold().to_numpy(object)
    candidates = [
        _Candidate(f'the column "{name}"', keys.__getitem__, bool({*split_words(name)} & {*SPECIMEN_WORDS}))
        for name, keys in sorted(columns.items(), key=lambda item: len(pd.unique(item[1])))
    ]
    if isinstance((ids := table.read_column("image"))[0], str):
        candidates += _iter_name_candidates(ids)
    return sorted(candidates, key=lambda candidate: not candidate.is_named)


def _iter_name_candidates(ids: np.ndarray) -> Iterator[_Candidate]:
    """Yield the parts of a file name that can identify a specimen."""

    def read_matches(pattern: str, rows: np.ndarray) -> np.ndarray:
        regex = re.compile(pattern, re.IGNORECASE)
        matches = (regex.match(str(image).rpartition("/")[2]) for image in ids[rows])
        return np.array([match[1].casefold() if match else "" for match in matches], object)

    source = "the file names"
    yield _Candidate(source, partial(read_matches, rf".*?((?:{'|'.join(SPECIMEN_WORDS)})[-_ ]?\d+)"), is_named=True)
    for count in range(MAX_PREFIX_NUMBERS):
        prefix = rf"(?:\D*+\d++){{{count}}}\D*+"
        yield _Candidate(source, partial(read_matches, rf"({prefix}\d++)"), False, partial(read_matches, f"({prefix})"))
    yield _Candidate(source, partial(read_matches, r"(\D+)[-_ ]\D*\d"))


def _is_identifier(candidate: _Candidate, keys: np.ndarray, rows: np.ndarray, y: np.ndarray) -> bool:
    """Return whether `keys` look like the names of specimens, and not like measurements, categories or a year."""
    has_key = keys != ""
    pairs = pd.DataFrame({"key": keys, "y": y})[has_key].drop_duplicates()
    if len(pairs) == has_key.sum():
        return False
    if candidate.is_named:
        return True
    if candidate.read_parent_keys:
        parents = pd.DataFrame({"key": candidate.read_parent_keys(rows), "y": y})[has_key].drop_duplicates()
        return len(pairs) >= 1.5 * len(parents)
    names = pairs["key"].astype(str)
    has_fractions = names.str.fullmatch(r"-?\d*[.,]\d*[1-9]\d*").any()
    has_codes = names.str.contains(r"\d|(?:^|[-_ ])\w$").all()
    return not has_fractions and bool(has_codes or len(pairs) >= MIN_SPECIMEN_COUNT * pairs["y"].nunique())


def _can_be_held_out(units: np.ndarray, y: np.ndarray, is_named: bool) -> bool:
    unit_counts = count_units_per_class(units, y)
    is_nested = len(unit_counts) > 1 and unit_counts.sum() == units.max() + 1
    has_enough = is_named or is_nested or units.max() + 1 >= MIN_SPECIMEN_COUNT
    return bool(has_enough and (unit_counts > 1)[y].mean() >= MIN_TESTABLE_FRACTION)


def _sample_rows(specimens: np.ndarray, units: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the sorted indices of up to `COMPARED_ROW_COUNT` rows: one per unit, and several per specimen."""
    frame = pd.DataFrame({"specimen": specimens, "unit": units, "y": y})
    frame = frame.sample(frac=1, random_state=0).drop_duplicates(["unit", "y"])
    frame = frame[frame.duplicated(["specimen", "y"], keep=False)]
    frame = frame.groupby(["y", "specimen"]).head(max(COMPARED_ROW_COUNT // max(frame["specimen"].nunique(), 1), 4))
    frame["rank"] = frame.groupby("y")["specimen"].rank(method="dense") // 8  # so that each class has several specimens
    return np.sort(frame.sort_values(["rank", "y", "specimen"]).index[:COMPARED_ROW_COUNT].to_numpy())


def _is_clustered(features: np.ndarray, specimens: np.ndarray, y: np.ndarray) -> bool:
    """Return whether rows of one specimen are more similar than those of one class, by a permutation test.

    The features are partly whitened, as a classifier also recognises a specimen by directions of little variance.
    """
    features = features[:, :: -(-features.shape[1] // COMPARED_FEATURE_COUNT)]
    residuals = features - pd.DataFrame(features).groupby(y).transform("mean").to_numpy(np.float64)
    residuals /= compute_standardization(residuals)[1]
    variances, vectors = np.linalg.eigh(residuals @ residuals.T)
    points = vectors * np.sqrt(variances.clip(0) / (variances + 4 * variances.mean() + 1e-12))
    points /= np.linalg.norm(points, axis=1, keepdims=True).clip(1e-12)
    similarities = points @ points.T

    first, second = np.nonzero(np.triu(np.equal.outer(specimens, specimens) & np.equal.outer(y, y), 1))
    observed, random, class_order = similarities[first, second].sum(), np.random.RandomState(0), np.argsort(y)
    permutation, exceeding_count = np.empty(len(y), np.intp), 0
    for _ in range(PERMUTATION_COUNT):
        permutation[class_order] = np.lexsort((random.random_sample(len(y)), y))
        exceeding_count += similarities[permutation[first], permutation[second]].sum() >= observed - 1e-9
    return (1 + exceeding_count) / (1 + PERMUTATION_COUNT) <= SIGNIFICANCE_LEVEL
