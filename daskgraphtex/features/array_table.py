"""An xarray object as a `FeatureTable`."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import dask
import numpy as np
import pandas as pd
import xarray as xr
from scipy import ndimage

from ..datasets.layouts import SPLIT_ALIASES
from ..descriptors.record import is_record
from ..errors import Refused
from ..execution.executor import Executor
from ..images.fingerprint import Scenes
from .origins import find_summary_features
from .provenance import LANDMARKS_PREFIX, PROBE_PREFIX, decode_landmarks
from .selection import Selection
from .table import FeatureChunk, FeatureLabels, FeatureReader, FeatureTable, read_chunk
lazy from .duplicates import find_scenes  # it loads Numba

VALUES_PER_CHUNK = 2**23
MIN_DISTINCTIVE_FEATURES = 8  # with fewer, rows can be equal by chance


class ArrayTable(FeatureTable):
    """The `FeatureTable` of a DataArray or a Dataset. Call `load_features` before reading any.

    Each matrix is a descriptor, and each variable along their rows is a column.
    """

    name = "the array"

    def __init__(self, data: xr.Dataset | xr.DataArray) -> None:
        if isinstance(data, xr.DataArray):
            is_usable = isinstance(data.name, str) and data.name.isidentifier() and data.name not in data.coords
            data = data.to_dataset(name=data.name if is_usable else "features")
        row_dims = {  # by matrix
            str(name): [dim for dim in array.dims if dim != feature_dim]
            for name, array in data.data_vars.items()
            if (feature_dim := _find_feature_dim(array))
        }
        if not row_dims:
            raise Refused("There are no features here. Give an array of rows × features, such as describe returns.")
        if not (dims := next(iter(row_dims.values()))):
            raise Refused("These are the features of one image. Keep the dimension of the rows, as in isel(image=[0]).")
        self.descriptors = [name for name in row_dims if {*row_dims[name]} == {*dims}]
        self.data, self.row_dim = (data, dims[0]) if len(dims) == 1 else (data.stack(row=dims), "row")
        names = [str(name) for name, variable in self.data.variables.items() if variable.dims == (self.row_dim,)]
        self._landmarks_name = next((name for name in names if name.startswith(LANDMARKS_PREFIX)), None)
        names = [name for name in names if not name.startswith((LANDMARKS_PREFIX, PROBE_PREFIX))]
        self.row_count, self.columns = self.data.sizes[self.row_dim], list(dict.fromkeys(["image", *names]))
        # The rows of a store have a parent, and their positions are not those of overlapping windows.
        self.has_windows = ("top" in names or "left" in names) and "parent" not in names
        self.columns += ["parent"] if self.has_windows else []
        self.origin: tuple[FeatureTable, np.ndarray] | None = None  # a store, and the index of each row in it
        self._chunks: dict[str, list[Any]] = {}  # by descriptor: arrays, futures or readers
        self._is_finite, self._row_hashes = dict[str, np.ndarray](), dict[str, np.ndarray]()  # by descriptor

    @property
    def is_lazy(self) -> bool:
        return any(self.data[name].chunks for name in self.descriptors)

    def get_matrix(self, descriptor: str) -> xr.DataArray:
        """Return the features of `descriptor`, as rows × features."""
        return self.data[descriptor].transpose(self.row_dim, ...)

    def get_image_attributes(self, descriptors: Iterable[str]) -> dict[str, Any]:
        """Return what `describe` recorded about the images of `descriptors`: `grey` and `float_white`."""
        matrices = map(self.get_matrix, descriptors)
        return {key: value for matrix in matrices for key, value in matrix[matrix.dims[1]].attrs.items()}

    def read_column(self, name: str) -> np.ndarray:
        if name == "image":
            index = self.data.indexes.get(self.row_dim)
            return np.arange(self.row_count) if index is None else index.to_flat_index().to_numpy()
        if name not in self.columns:
            return np.full(self.row_count, "")
        if name == "parent" and self.has_windows:
            return self._read_window_parents()
        values = self.data[name].values
        if name == "split":
            texts = pd.Series(values, dtype=object).fillna("").astype(str).str.lower()
            return texts.replace(SPLIT_ALIASES).to_numpy(object)
        if name != "group" and values.dtype.kind in "biuf":
            return values
        return np.where(pd.isna(values), "", values.astype(object))

    def read_feature_labels(self, descriptor: str) -> FeatureLabels:
        matrix = self.get_matrix(descriptor)
        has_names = matrix.dims[1] in matrix.coords
        names = np.array([str(name) for name in matrix[matrix.dims[1]].values], object)  # or their indices
        blocks = next((matrix[key] for key in ("block", f"{descriptor}_block") if key in matrix.coords), None)
        if blocks is not None and "summary_blocks" in blocks.attrs:
            is_summary = np.isin(blocks.values, blocks.attrs["summary_blocks"])
        else:
            is_summary = find_summary_features(names if has_names else None, len(names))
        record = dict(matrix.attrs) if has_names and is_record(matrix.attrs) else {}
        return FeatureLabels(record, names, np.array([name.partition(".")[0] for name in names], object), is_summary)

    def load_features(self, descriptors: Iterable[str], executor: Executor) -> None:
        """Split the features into chunks and scan every row. Lazy ones are persisted if they fit in memory."""
        self._executor, arrays = executor, {name: self.get_matrix(name).data for name in descriptors}
        lazy_arrays = list(filter(dask.is_dask_collection, arrays.values()))
        step = max(VALUES_PER_CHUNK // sum(array.shape[1] for array in arrays.values()), 1)
        sizes = lazy_arrays[0].chunks[0] if lazy_arrays else (*[step] * (self.row_count // step), self.row_count % step)
        self._chunk_starts = np.cumsum([0, *sizes[:-1]])
        for name, array in arrays.items():
            if not dask.is_dask_collection(array):
                chunks: list[Any] = np.split(np.asarray(array), self._chunk_starts[1:])
            elif 4 * sum(lazy_array.nbytes for lazy_array in lazy_arrays) <= executor.get_memory_bytes():
                chunks = executor.persist(array.rechunk((sizes, -1)).to_delayed().ravel().tolist())
            else:
                blocks = (dask.optimize(block)[0] for block in array.rechunk((sizes, -1)).blocks)
                chunks = [_DeferredReader(partial(block.compute, scheduler="sync")) for block in blocks]
            scans = executor.gather([executor.submit(_scan_rows, chunk) for chunk in chunks])
            self._is_finite[name], self._row_hashes[name] = map(np.concatenate, zip(*scans, strict=True))
            self._chunks[name] = chunks

    def get_chunks(self, selection: Selection, rows: np.ndarray) -> list[FeatureChunk]:
        columns, feature_chunks = [part.columns for part in selection.parts], []
        for index, chunk_rows in enumerate(np.split(rows, np.searchsorted(rows, self._chunk_starts[1:]))):
            if len(chunk_rows):
                offsets = chunk_rows - self._chunk_starts[index]
                chunks = [self._chunks[name][index] for name in selection.descriptor_names]
                if all(isinstance(chunk, np.ndarray | _DeferredReader) for chunk in chunks):
                    features = _DeferredReader(partial(_select_values, offsets, columns, *chunks))
                else:
                    features = self._executor.submit(_select_values, offsets, columns, *chunks)
                feature_chunks.append(FeatureChunk(features, len(offsets)))
        return feature_chunks

    def read_rows(self, selection: Selection, rows: np.ndarray) -> np.ndarray:
        futures = [self._executor.submit(read_chunk, chunk.features) for chunk in self.get_chunks(selection, rows)]
        return np.concatenate(self._executor.gather(futures))

    def find_excluded_rows(self, descriptors: Iterable[str]) -> dict[str, np.ndarray]:
        masks = {"file has gone": self.read_column("present") != 1} if "present" in self.columns else {}
        return masks | {"no features": ~np.all([self._is_finite[name] for name in descriptors], axis=0)}

    def _read_window_parents(self) -> np.ndarray:
        """Return the index of the image that each window is from. Along several dimensions, it is joined by "/"."""
        first, *others = list(self.get_window_sources().values()) or [np.zeros(self.row_count, int)]
        if not others:
            return first
        return (
            pd.Series(first)
            .astype(str)
            .str.cat([pd.Series(values).astype(str) for values in others], "/")
            .to_numpy(object)
        )

    def get_window_sources(self) -> dict[str, np.ndarray]:
        index = self.data.indexes.get(self.row_dim)
        if not self.has_windows or not isinstance(index, pd.MultiIndex):
            return {}
        return {str(name): index.get_level_values(name).to_numpy() for name in index.names if name not in ("y", "x")}

    def find_overlapping_rows(self) -> np.ndarray:
        """Return a mask of the windows to exclude, so that any two that overlap have the same group and split.

        One grid of non-overlapping windows is always kept. A window with no group is kept only on that grid.
        """
        if not self.has_windows:
            return super().find_overlapping_rows()
        groups, splits = (pd.factorize(self.read_column(name))[0] for name in ("group", "split"))
        is_ungrouped = self.read_column("group") == ""
        unit_ids = np.where(is_ungrouped, -1 - np.arange(self.row_count), groups * (splits.max() + 1) + splits)
        # A window's position is (image, top, left), as ranks. It overlaps the windows within `radii` of that.
        sources = pd.DataFrame(self.get_window_sources(), range(self.row_count)).assign(_=0)
        positions, radii = [sources.groupby([*sources]).ngroup().to_numpy()], [0]
        is_on_grid = np.ones(self.row_count, bool)
        for start_name, stop_name in (("top", "bottom"), ("left", "right")):
            if start_name in self.columns:
                starts, ranks = np.unique(self.read_column(start_name), return_inverse=True)
                next_disjoint = np.searchsorted(starts, starts + max(self._get_window_size(start_name, stop_name), 1))
                grid_ranks = [0]
                while next_disjoint[grid_ranks[-1]] < len(starts):
                    grid_ranks.append(next_disjoint[grid_ranks[-1]])
                is_on_grid &= np.isin(ranks, grid_ranks)
                positions.append(ranks)
                radii.append((next_disjoint - np.arange(len(starts))).max() - 1)
        overlaps_other_unit = np.zeros(self.row_count, bool)
        for ids in (unit_ids, -unit_ids):  # the neighbourhood's maximum, and then its minimum
            max_ids = np.full(np.max(positions, axis=1) + 1, ids.min())
            np.maximum.at(max_ids, tuple(positions), ids)
            overlaps_other_unit |= ndimage.maximum_filter(max_ids, 2 * np.array(radii) + 1)[*positions] != ids
        return (overlaps_other_unit | is_ungrouped) & ~is_on_grid

    def _get_window_size(self, start_name: str, stop_name: str) -> int:
        """Return the side of the windows in pixels. Arrays that 0.2.0 saved have it as an attribute of the starts."""
        if stop_name in self.columns:
            return int((self.read_column(stop_name) - self.read_column(start_name)).max())
        return int(self.data[start_name].attrs.get("size", 0))

    def get_duplicate_ids(self, descriptors: Iterable[str]) -> np.ndarray:
        """Return the store's duplicate ids, or without a store, ids that only rows with equal features share."""
        if self.origin:
            return self.origin[0].get_duplicate_ids(descriptors)[self.origin[1]]
        names = [name for name in descriptors if self.get_matrix(name).shape[1] >= MIN_DISTINCTIVE_FEATURES]
        return np.sum([self._row_hashes[name] for name in names], axis=0) if names else np.arange(self.row_count)

    def get_duplicate_notes(self) -> list[str]:
        if self.origin:
            return self.origin[0].get_duplicate_notes()
        return ["An array has no fingerprints, so only equal rows count as duplicates. Give other copies one group."]

    def get_lookalike_ids(self) -> np.ndarray:
        return self.origin[0].get_lookalike_ids()[self.origin[1]] if self.origin else np.arange(self.row_count)

    def find_scenes(self) -> Scenes:
        return self._scenes

    @cached_property
    def _scenes(self) -> Scenes:
        if self.origin:
            return self.origin[0].find_scenes().select(self.origin[1])
        if not self._landmarks_name:
            return Scenes.from_separate_images(self.row_count)
        return find_scenes(decode_landmarks(self.data[self._landmarks_name].values))

    def read_landmarks(self, rows: np.ndarray) -> np.ndarray | None:
        """Return the landmarks that `describe` recorded for `rows`, if any."""
        return decode_landmarks(self.data[self._landmarks_name].values[rows]) if self._landmarks_name else None

    def can_infer_specimens(self) -> bool:
        if self.origin and not self.origin[0].can_infer_specimens():
            return False
        groups = self.read_column("group")
        is_stored = self.origin and np.array_equal(groups, self.origin[0].read_column("group")[self.origin[1]])
        return bool(is_stored or (groups == "").all())


def _find_feature_dim(array: xr.DataArray) -> Hashable | None:
    """Return the dimension named `feature` or `*_feature`, or else a matrix's last; None if these are not features."""
    named_dims = [dim for dim in array.dims if dim == "feature" or str(dim).endswith("_feature")]
    if array.dtype.kind not in "iuf" or not (named_dims or array.ndim == 2) or str(array.name).startswith("_"):
        return None
    return named_dims[0] if named_dims else array.dims[array.dims[1] != "image"]


@dataclass(eq=False)
class _DeferredReader:
    """A `FeatureReader` whose features each task computes for itself, and then releases."""

    read: Callable[[], np.ndarray]


def _select_values(rows: np.ndarray, columns: list[np.ndarray], *chunks: np.ndarray | FeatureReader) -> np.ndarray:
    """Return the `rows` and the respective `columns` of each of `chunks`, side by side. Whole chunks are not copied."""
    matrices = []
    for values, chunk_columns in zip(map(read_chunk, chunks), columns, strict=True):
        values = values if len(rows) == len(values) else values[rows]
        matrices.append(values if np.array_equal(chunk_columns, range(values.shape[1])) else values[:, chunk_columns])
    joined = matrices[0] if len(matrices) == 1 else np.hstack(matrices)
    return joined.astype(np.result_type(np.float32, joined), copy=False)


def _scan_rows(chunk: np.ndarray | FeatureReader) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the finite rows of `chunk`, and a 64-bit hash of each row."""
    values = read_chunk(chunk)
    return np.isfinite(values).all(axis=1), hash_rows(values)


def hash_rows(values: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row of `values`. Model files hold these hashes, so it must never change."""
    factors = np.random.RandomState(0).randint(0, 2**63, values.shape[1], dtype=np.uint64) * 2 + 1
    return np.einsum("ij,j->i", np.ascontiguousarray(values).view(f"u{values.itemsize}"), factors, dtype=np.uint64)
