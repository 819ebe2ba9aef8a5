"""The features that a command is given, a store or an xarray object, and where to compute on them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pandas as pd
lazy import xarray as xr

from ..datasets.collection import sample_indices
from ..errors import Refused
from ..execution.executor import MAX_IN_PROCESS_SECONDS, Executor, open_executor, open_in_process_executor
from ..execution.requirements import WorkerRequirements
from ..execution.session import ClusterSession
from ..features.selection import SelectedFeatures, Selection
from ..features.table import FeatureTable
from ..io.storage import PathLike
from ..store.probe import StoreProbe
from ..store.schema import ORIGIN_ATTRIBUTE
from ..store.table import StoreTable
lazy from ..features.array_table import ArrayTable
lazy from ..features.provenance import has_described_values

type FeatureInput = PathLike | xr.Dataset | xr.DataArray
# The estimated CPU time of cross-validation per stored feature value, so that up to 2**22 values stay in process.
SECONDS_PER_VALUE = MAX_IN_PROCESS_SECONDS / 2**22
COMPARED_ROW_COUNT = 4  # rows of an array that are compared with its store's


class StoreOrigin(NamedTuple):
    """The store that a table's rows come from, and the index of each row in it."""

    table: StoreTable
    rows: np.ndarray


class FeatureSource:
    """A `table` of features and its provenance.

    `store` is set if a store's path was given, and otherwise `array_table`. `origin` is set if the rows are a store's.
    """

    def __init__(self, features: FeatureInput) -> None:
        self.table: FeatureTable
        self.store, self.array_table, self.origin = None, None, None
        if isinstance(features, str | os.PathLike):
            self.table = table = StoreTable.open(features)
            self.store, self.origin = table.store, StoreOrigin(table, np.arange(table.row_count))
        elif isinstance(features, xr.Dataset | xr.DataArray):
            self.table = self.array_table = ArrayTable(features)
            if "image" in features.coords and (location := features["image"].attrs.get(ORIGIN_ATTRIBUTE)):
                self.origin = self.array_table.origin = _find_origin(location, self.table.read_column("image"))
        else:
            raise Refused(
                f"Give a store's path, a Dataset or a DataArray, not {type(features).__name__}. For a matrix x: "
                'xr.DataArray(x, dims=("image", "feature")).assign_coords(label=("image", labels))'
            )

    @contextmanager
    def open_executor(
        self, selections: Iterable[Selection], session: ClusterSession, row_factor: float = 1
    ) -> Iterator[Executor]:
        """Yield the executor for work on `selections`, with an array's features loaded into it.

        An array in memory stays in this process, and a lazy one uses a cluster only if `session` has one.
        `row_factor` is the number of rows that are fitted for each of the table's, as with augmentation.
        """
        widths = {part.name: len(part.columns) for selection in selections for part in selection.parts}
        seconds = row_factor * self.table.row_count * sum(widths.values()) * SECONDS_PER_VALUE if self.store else 0
        is_in_memory = self.array_table and not self.array_table.is_lazy
        requirements = WorkerRequirements(store=StoreProbe.from_store(self.store))
        with open_in_process_executor() if is_in_memory else open_executor(session, seconds, requirements) as executor:
            if self.array_table:
                self.array_table.load_features(widths, executor)
            yield executor

    def clear_stale_records(self, selection: Selection) -> Selection:
        """Return `selection` without the record of each descriptor whose values in the array have been modified.

        A model of rescaled features would otherwise be given unscaled ones from images.
        """
        parts = [part if self._is_unmodified(part) else part._replace(record={}) for part in selection.parts]
        return Selection(selection.text, parts)

    def _is_unmodified(self, part: SelectedFeatures) -> bool:
        if not self.array_table:
            return True
        matrix = self.array_table.get_matrix(part.name)
        if not self.origin:
            return bool(part.record) and has_described_values(matrix)
        table, store_rows = self.origin
        if part.name not in table.descriptors or table.store.read_record(part.name) != part.record:
            return False
        usable = np.flatnonzero(~np.any(list(table.find_excluded_rows(table.descriptors).values()), axis=0)[store_rows])
        stored_selection = Selection("", [part.reindex(table.read_feature_labels(part.name).names)])
        for row in usable[sample_indices(len(usable), COMPARED_ROW_COUNT)]:
            values = matrix[row].values[part.columns]
            stored_values = table.read_rows(stored_selection, store_rows[[row]])
            if not np.isnan(values).all() and not np.allclose(values, stored_values):
                return False
        return True


def _find_origin(location: str, ids: np.ndarray) -> StoreOrigin | None:
    """Return None if the store at `location` cannot be opened, or lacks some of the image `ids`."""
    try:
        table = StoreTable.open(location)
    except Refused:
        return None
    rows = pd.Index(table.read_column("image")).get_indexer(pd.Index(ids))
    return StoreOrigin(table, rows) if (rows >= 0).all() else None
