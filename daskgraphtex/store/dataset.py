"""A store as a lazy xarray Dataset."""

from collections.abc import Callable
from functools import partial
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np
import xarray as xr

from ..io.storage import PathLike
from .reader import READ_BATCH_BYTES, Store, split_range
from .schema import (
    ORIGIN_ATTRIBUTE,
    PIXEL_SIZE,
    POSITION_COLUMNS,
    STATUS_ATTRIBUTES,
    SUMMARY_BLOCKS_KEY,
    VOLUME_COLUMNS,
)


def open_store(store: PathLike) -> xr.Dataset:
    """Open `store` as a lazy Dataset, as of its last commit.

    Labels, groups, a manifest's columns and each row's `parent`, `top`, `left` and any `pixel_size_um` are coordinates,
    so they follow any selection and work in `groupby`.
    Any part of the Dataset can be given to `evaluate`, `train` and `predict`.

    Unlike `xarray.open_zarr`, it is safe during and after an interrupted run: a row that is not done reads
    as NaN, and a missing or corrupt chunk raises `DamagedStore` when it is computed.
    """
    reader = Store.open(store)
    header, specs = reader.header, reader.header.get_row_columns()
    ids = "image", reader.read_column("image").astype(object), {ORIGIN_ATTRIBUTE: reader.location}
    dataset = xr.Dataset(coords={"image": ids}, attrs=header.to_attributes())
    if not header.row_count:
        return dataset
    coordinates = ("label", "group", "present", *POSITION_COLUMNS, *reader.list_volume_columns(), *header.user_columns)
    coordinates = tuple(name for name in coordinates if name not in header.descriptors)  # as released stores allow
    dataset = dataset.assign_coords({name: ("image", reader.read_column(name)) for name in coordinates})
    if (pixel_sizes := reader.read_pixel_sizes()) is not None:
        dataset.coords[PIXEL_SIZE] = "image", pixel_sizes, {"units": "um"}
    omitted_names = {*dataset.coords, PIXEL_SIZE, *VOLUME_COLUMNS}
    paths = {name: name for name in specs if name not in omitted_names and name[0] != "_" and "/" not in name}
    for name in header.descriptors:
        paths |= {name + suffix: header.get_matrix_path(name) + suffix for suffix in ("_status", "_error")}
    batches = split_range(0, header.row_count, READ_BATCH_BYTES // 512)
    for name, path in paths.items():
        dtype = object if specs[path].dtype is str else specs[path].dtype
        column = _build_lazy_array(partial(reader.read_column, path), batches, dtype)
        is_status = name.removesuffix("_status") in header.descriptors
        dataset[name] = xr.Variable("image", column, STATUS_ATTRIBUTES if is_status else {})
    for name in header.descriptors:
        dimension, record = f"{name}_feature", reader.read_record(name)
        block_attributes = {SUMMARY_BLOCKS_KEY: reader.read_summary_blocks(name)}
        dataset.coords[dimension] = reader.read_feature_labels(name, "feature")
        dataset.coords[f"{name}_block"] = dimension, reader.read_feature_labels(name, "block"), block_attributes
        read_features, batches = partial(reader.read_features, name, record=record), reader.list_read_batches([name])
        matrix = _build_lazy_array(read_features, batches, np.float32, dataset.sizes[dimension])
        dataset[name] = xr.Variable(("image", dimension), matrix, record)
    return dataset


def _build_lazy_array(read_rows: Callable[[slice], np.ndarray], batches: list[slice], dtype: Any, *width: int) -> Any:
    """Return a Dask array with one chunk `read_rows(batch)` per batch. A `width` makes it two-dimensional."""
    name = f"store-{uuid4().hex}"
    graph = {(name, index, *[0] * len(width)): (partial(read_rows, batch),) for index, batch in enumerate(batches)}
    chunks = (tuple(batch.stop - batch.start for batch in batches), *((size,) for size in width))
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))
