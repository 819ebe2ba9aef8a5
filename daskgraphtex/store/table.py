"""A store as a `FeatureTable`. Its duplicates and overlaps are searched once per set of files, and cached."""

import hashlib
import io
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from ..datasets.collection import decode_path, to_image_id
from ..errors import Refused
from ..features.selection import SelectedFeatures, Selection
from ..features.table import FeatureChunk, FeatureLabels, FeatureTable
from ..images.fingerprint import FINGERPRINT_DTYPE, LANDMARKS_DTYPE, DuplicateSets, Scenes
from ..io.storage import PathLike, translate_storage_errors
from .migrations import MISSING_SKETCH_NOTES
from .reader import Store
from .schema import (
    DUPLICATE_CACHE,
    FAILED,
    FINGERPRINT,
    LANDMARKS,
    OVERLAP_CACHE,
    PENDING,
    PIXEL_SIZE,
    POSITION_COLUMNS,
    CacheSpec,
)
from .storage import RecordDirectory
lazy from ..features.duplicates import find_image_sets, find_scenes  # it loads Numba


class StoreTable(FeatureTable):
    """The `FeatureTable` of a store. It reads on demand, and returns chunks that workers read for themselves."""

    def __init__(self, store: Store) -> None:
        header, self.store = store.header, store
        self.name, self.row_count, self.descriptors = store.location, header.row_count, header.descriptors
        self.columns = ["image", "label", "group", "format", "width", "height", "bits", *POSITION_COLUMNS]
        self.columns += [PIXEL_SIZE, *header.user_columns]

    @classmethod
    def open(cls, location: PathLike) -> StoreTable:
        return cls(Store.open(location))

    def read_column(self, name: str) -> np.ndarray:
        return self.store.read_column(name) if name in self.columns else np.full(self.row_count, "")

    def read_feature_labels(self, descriptor: str) -> FeatureLabels:
        names, blocks = (self.store.read_feature_labels(descriptor, kind) for kind in ("feature", "block"))
        is_summary = np.isin(blocks, self.store.read_summary_blocks(descriptor))
        return FeatureLabels(self.store.read_record(descriptor), names, blocks, is_summary)

    def find_excluded_rows(self, descriptors: Iterable[str]) -> dict[str, np.ndarray]:
        statuses = np.array([self.store.read_status(name) for name in descriptors])
        is_failed, is_pending = ((statuses == status).any(axis=0) for status in (FAILED, PENDING))
        return {"file has gone": ~self.store.read_column("present"), "failed": is_failed, "pending": is_pending}

    def get_duplicate_ids(self, descriptors: Iterable[str] = ()) -> np.ndarray:
        return self._duplicate_sets.duplicates

    def get_lookalike_ids(self) -> np.ndarray:
        return self._duplicate_sets.near_duplicates

    def find_scenes(self) -> Scenes:
        return self._scenes

    @cached_property
    def _duplicate_sets(self) -> DuplicateSets:
        return find_duplicate_rows(self.store)

    @cached_property
    def _scenes(self) -> Scenes:
        return find_row_scenes(self.store)

    def get_duplicate_notes(self) -> list[str]:
        return [note] if (note := MISSING_SKETCH_NOTES.get(self.store.header.format_version)) else []

    def can_infer_specimens(self) -> bool:
        """Return whether no groups were given. Groups that only keep the tiles of one file together do not count."""
        if self.store.header.discovery_options.get("no_groups"):
            return False
        groups = self.read_column("group")
        is_grouped = groups != ""
        if not is_grouped.any():
            return True
        images, parents, files = (self.store.read_column(name)[is_grouped] for name in ("image", "parent", "file"))
        paths = np.array([to_image_id(decode_path(file)) if file else "" for file in files], object)
        groups = groups[is_grouped]
        return bool((((groups == parents) | (groups == paths)) & (groups != images)).all())

    def read_colour_profiles(self) -> np.ndarray:
        profiles = pd.Series(self.store.read_colour_profiles())  # only the first row of a tiled file has its profile
        return profiles.groupby(self.store.read_column("hash")).transform("max").to_numpy()

    def get_chunks(self, selection: Selection, rows: np.ndarray) -> list[FeatureChunk]:
        starts = [batch.start for batch in self.store.list_read_batches(selection.descriptor_names)]
        batches = filter(len, np.split(rows.astype(np.int32), np.searchsorted(rows, starts[1:])))
        parts = [SelectedFeatures(*part[:3]) for part in selection.parts]  # workers do not need the feature names
        return [FeatureChunk(StoredRows(self.store, parts, batch), len(batch)) for batch in batches]


class StoredRows:
    """A picklable reader of the features `parts` of some done `rows`, which are in ascending order."""

    def __init__(self, store: Store, parts: list[SelectedFeatures], rows: np.ndarray) -> None:
        self.store, self.parts, self.rows = store, parts, rows

    def read(self) -> np.ndarray:
        span, matrices = slice(int(self.rows[0]), int(self.rows[-1]) + 1), []
        for part in self.parts:
            values = self.store.read_features(part.name, span, part.record)
            values = values if len(values) == len(self.rows) else values[self.rows - span.start]
            if np.isnan(values[:, 0]).any():
                raise Refused(f"Rows of {self.store.location} changed while they were being read. Try again.")
            has_all_columns = np.array_equal(part.columns, np.arange(values.shape[1]))
            matrices.append(values if has_all_columns else values[:, part.columns])
        return matrices[0] if len(matrices) == 1 else np.hstack(matrices)


def find_duplicate_rows(store: Store) -> DuplicateSets:
    """Return two ids per row, which are equal for the same tile of duplicate and of near-duplicate files."""
    file_ids, hashes = pd.factorize(store.read_column("hash"))
    min_sides = store.read_appearances()["side"]
    rows = _select_file_rows(store, min_sides > 1, hashes[file_ids])

    def search_duplicates() -> Sequence[np.ndarray]:
        """Return the indices in `rows` of the files that have a match, and their set ids, of shape (2, indices)."""
        read_fingerprints = partial(store.read_packed_rows, FINGERPRINT, FINGERPRINT_DTYPE)
        outlines = read_fingerprints(rows, "outline")
        ids = np.array(find_image_sets(outlines, min_sides[rows], lambda i: read_fingerprints(rows[i], "detail")))
        indices = np.flatnonzero(ids[0] >= len(rows))
        return indices, ids[:, indices]

    set_ids = np.tile(np.arange(len(hashes)), (2, 1))
    if len(rows) > 1:
        indices, matched_ids = _load_or_compute(store, DUPLICATE_CACHE, hashes[file_ids[rows]], search_duplicates)
        set_ids[:, file_ids[rows]] = len(hashes) + np.argsort(np.argsort(file_ids[rows]))  # a set of its own
        set_ids[:, file_ids[rows[indices]]] = len(hashes) + matched_ids
    tile_ids, tile_names = pd.factorize(store.read_column("tile"))
    return DuplicateSets(*(set_ids[:, file_ids] * len(tile_names) + tile_ids))


def find_row_scenes(store: Store) -> Scenes:
    """Return the scene id and the box of each row's file. A row whose file overlaps no other has its own scene."""
    file_ids, hashes = pd.factorize(store.read_column("hash"))
    rows = _select_file_rows(store, store.read_colour_profiles() > 0, hashes[file_ids])

    def search_overlaps() -> Sequence[np.ndarray]:
        """Return the indices in `rows` of the files that overlap another, and their scene ids and boxes."""
        scenes = find_scenes(store.read_packed_rows(LANDMARKS, LANDMARKS_DTYPE, rows))
        indices = np.flatnonzero(scenes.is_overlapping)
        return indices, *scenes.select(indices)

    scene_ids, boxes = np.arange(len(file_ids)) + len(hashes), np.zeros((len(file_ids), 4), np.int64)
    if len(rows) > 1:
        indices, *scene_arrays = _load_or_compute(store, OVERLAP_CACHE, hashes[file_ids[rows]], search_overlaps)
        matches = pd.Index(file_ids[rows[indices]]).get_indexer(pd.Index(file_ids))
        scene_ids[matches >= 0], boxes[matches >= 0] = Scenes(*scene_arrays).select(matches[matches >= 0])
    return Scenes(scene_ids, boxes)


def _select_file_rows(store: Store, has_sketch: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return the first present row with a sketch of each distinct file. Sorting by hash makes row order irrelevant."""
    rows = np.flatnonzero(has_sketch & store.read_column("present"))
    return rows[np.unique(hashes[rows].astype("S32"), return_index=True)[1]]


def _load_or_compute(
    store: Store, spec: CacheSpec, hashes: np.ndarray, compute: Callable[[], Sequence[np.ndarray]]
) -> Sequence[np.ndarray]:
    """Return the arrays of the cache `spec` if it was built for the files `hashes`; else `compute` and cache them."""
    records = RecordDirectory(store.location, "duplicates")
    key = hashlib.sha256(spec.version + hashes.astype("S32").tobytes()).hexdigest()
    with suppress(Refused, ValueError, KeyError, EOFError, BadZipFile), translate_storage_errors(store.location):
        if (cache := np.load(io.BytesIO(records.read_bytes(spec.file_name))))["key"] == key:
            return [cache[name] for name in spec.array_names]
    arrays, buffer = compute(), io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, key=key, **dict(zip(spec.array_names, arrays, strict=True)))
    with suppress(Refused), translate_storage_errors(store.location):  # a read-only store is searched each time
        records.write_bytes(spec.file_name, buffer.getvalue())
    return arrays
