"""`info` and `results`: summaries of stores and of their saved evaluations."""

import os
import posixpath
from collections.abc import Iterable
from itertools import islice
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from ..io.storage import PathLike
from ..store.reader import Store
from ..store.schema import DONE, FAILED, PENDING, PIXEL_SIZE
from ..store.storage import RecordDirectory
from .stored import Summary, read_current_evaluations

FIXED_KEYS = ("features", "classifier", "protocol", "where", "accuracy", "interval", "spread", "balanced_accuracy")
OPTIONAL_KEYS = ("chance", "rows", "alter", "target", "r2", "rmse", "mae", "chance_rmse", "baseline", "confounder")
DECISION_KEYS = ("by", "positive", "auc", "average_precision", "sensitivity", "specificity")
REPORTED_KEYS = (*FIXED_KEYS, *OPTIONAL_KEYS, "augmentations", *DECISION_KEYS)
MAX_LISTED_FAILURES = 100


class DescriptorInfo(TypedDict):
    """The entry of one descriptor in `StoreInfo`."""

    settings: dict[str, object]
    features: int
    blocks: list[str]
    done: int
    pending: int
    failed: int
    failures: dict[str, str]


class StoreInfo(TypedDict):
    """The JSON-serializable result of `info`."""

    store: str
    format: int
    source: str
    rows: int
    gone: int
    classes: dict[str, int]
    groups: int
    columns: list[str]
    pixel_size_um: list[float] | None  # the smallest and the largest of the files
    descriptors: dict[str, DescriptorInfo]
    evaluations: list[dict[str, Any]]
    outdated_evaluations: int
    last_run: dict[str, Any] | None


def info(store: PathLike) -> StoreInfo:
    """Summarise `store`: its rows, classes, descriptors with their status counts, evaluations, and the last run."""
    reader = Store.open(store)
    return summarize_store(reader, *read_current_evaluations(reader))


def summarize_store(store: Store, evaluations: dict[str, Summary], outdated_count: int) -> StoreInfo:
    """Return `info` of an open `store`, given the results of `read_current_evaluations`."""
    is_present, runs = store.read_column("present").astype(bool), RecordDirectory(store.location, "runs")
    labels, groups = (pd.Series(store.read_column(name)[is_present]) for name in ("label", "group"))
    sizes = store.read_column(PIXEL_SIZE)
    sizes = sizes[is_present & (sizes > 0)]
    return {
        "store": store.location,
        "format": store.header.format_version,
        "source": store.header.source,
        "rows": store.header.row_count,
        "gone": int((~is_present).sum()),
        "classes": labels[labels != ""].value_counts().sort_index().to_dict(),
        "groups": groups[groups != ""].nunique(),
        "columns": list(store.header.user_columns),
        "pixel_size_um": [float(sizes.min()), float(sizes.max())] if len(sizes) else None,
        "descriptors": {name: _summarize_descriptor(store, name, is_present) for name in store.header.descriptors},
        "evaluations": [_select_reported_keys(summary) for summary in evaluations.values()],
        "outdated_evaluations": outdated_count,
        "last_run": runs.read_json(run_names[-1]) if (run_names := runs.list_names()) else None,
    }


def _summarize_descriptor(store: Store, name: str, is_present: np.ndarray) -> DescriptorInfo:
    status, blocks = store.read_status(name)[is_present], store.read_feature_labels(name, "block")
    return {
        "settings": store.read_record(name),
        "features": len(blocks),
        "blocks": list(dict.fromkeys(blocks)),
        "done": int((status == DONE).sum()),
        "pending": int((status == PENDING).sum()),
        "failed": int((status == FAILED).sum()),
        "failures": dict(islice(read_failures(store, name).items(), MAX_LISTED_FAILURES)),
    }


def read_failures(store: Store, name: str) -> dict[str, str]:
    """Return the error message of each present image that the descriptor `name` failed on, by id."""
    if not (is_failed := (store.read_status(name) == FAILED) & store.read_column("present")).any():
        return {}
    return dict(zip(store.read_column("image")[is_failed], store.read_errors(name)[is_failed], strict=True))


def _select_reported_keys(summary: Summary) -> dict[str, Any]:
    return {key: summary[key] for key in REPORTED_KEYS if key in summary}


def open_named_stores(arguments: Iterable[PathLike | Iterable[PathLike]]) -> dict[str, Store]:
    """Open the stores in `arguments`, which are locations or lists of them, by the shortest distinct names."""
    location_lists = ([argument] if isinstance(argument, str | os.PathLike) else argument for argument in arguments)
    stores = [Store.open(location) for locations in location_lists for location in locations]
    names = [posixpath.basename(store.location).removesuffix(".zarr") for store in stores]
    if len(set(names)) < len(names):
        common_path = posixpath.commonpath([store.location for store in stores])
        names = [store.location.removeprefix(f"{common_path}/") for store in stores]
    return dict(zip(names, stores, strict=True))


def results(*stores: PathLike | Iterable[PathLike]) -> pd.DataFrame:
    """Return one table of the current evaluations of `stores`, which are given one by one or as a list."""
    rows = [
        {"store": name, **_select_reported_keys(summary)}
        for name, store in open_named_stores(stores).items()
        for summary in read_current_evaluations(store)[0].values()
    ]
    columns = [key for key in REPORTED_KEYS if not rows or key in FIXED_KEYS or any(key in row for row in rows)]
    return pd.DataFrame(rows, columns=["store", *columns])
