"""Where the pixels of a store's or a collection's rows are, so that a report can show some of them."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ..config.options import ReadOptions
from ..datasets.collection import COLLECTION_COLUMNS
from ..descriptors.record import parse_read_options
from ..images.tiling import Tiling
from .reader import Store


class RowImages(NamedTuple):
    """The files of some rows under `root`, and how they were read and tiled."""

    root: str
    read_rows: Callable[[list[int]], pd.DataFrame]  # `COLLECTION_COLUMNS` and `hash`, for row indices
    tiling: Tiling
    read_options: ReadOptions

    @classmethod
    def from_store(cls, store: Store, descriptor: str, store_rows: np.ndarray | None = None) -> Self:
        """Return the images as `descriptor` read them. `store_rows` maps each row index to the store's."""

        def read_rows(rows: list[int]) -> pd.DataFrame:
            table = store.read_columns([*COLLECTION_COLUMNS, "hash"])
            return table.iloc[rows if store_rows is None else store_rows[rows]]

        read_options = parse_read_options(store.read_record(descriptor))
        return cls(store.header.source, read_rows, Tiling.from_options(store.header), read_options)
