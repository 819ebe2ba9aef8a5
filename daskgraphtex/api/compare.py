"""`compare`: stored evaluations as methods × collections, with mean ranks and paired tests."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial
from itertools import combinations, compress
from typing import Any

import numpy as np
import pandas as pd

from ..errors import Refused
from ..evaluation.metrics import apply_holm_correction
from ..evaluation.results import open_named_stores
from ..evaluation.stored import StoredEvaluation, read_current_evaluations
from ..features.selection import Selection
from ..io.storage import PathLike
from ..models.descriptor_timing import measure_milliseconds_per_image
from ..store.table import StoreTable

METHOD_COLUMNS = ["features", "classifier", "alter"]
TEST_COLUMNS = ["collection", "alter", "first", "second", "difference", "test", "p", "adjusted_p"]


@dataclass
class Comparison:
    """The result of `compare`. A method is a selection with a classifier, and its score an accuracy or R².

    Attributes
    ----------
    scores : for each method, `alter` and `collection`: the `score`, its `spread` over splits, and `is_best`.
    methods : for each method and `alter`: its `mean_rank` over the collections that all were scored on, its `width` in
        features, and the `milliseconds` that describing an image takes on this machine, if the images are available.
    tests : for each pair with the same rows and splits: the `difference` of `first` over `second`, the `test`, its
        `p`, and Holm's `adjusted_p` for all pairs of that collection.
    """

    scores: pd.DataFrame
    methods: pd.DataFrame
    tests: pd.DataFrame


def compare(*stores: PathLike | Iterable[PathLike]) -> Comparison:
    """Compare the current evaluations of several `stores`, given one by one or as a list."""
    records, tests = [], list[tuple[Any, ...]]()
    for store_name, store in open_named_stores(stores).items():
        table = StoreTable(store)
        measure_milliseconds = cache(partial(measure_milliseconds_per_image, table))
        evaluations = [StoredEvaluation(table, *item) for item in read_current_evaluations(store)[0].items()]
        for collection, members in _group_by_setup(store_name, evaluations).items():
            for evaluation in members:
                selection = Selection.parse(table, evaluation.summary["features"])
                milliseconds = sum(map(measure_milliseconds, selection.descriptor_names))
                record = {"collection": collection, "width": selection.feature_count, "milliseconds": milliseconds}
                records.append(record | _summarize_method(evaluation))
            tests += ((collection, *test) for test in _run_paired_tests(members))
    if not records:
        raise Refused("These stores have no current evaluations. Run evaluate first.")
    scores = pd.DataFrame(records)
    by_collection = scores.groupby(["collection", "alter"])["score"]
    has_all_methods = by_collection.transform("size") == scores.groupby("alter")["method"].transform("nunique")
    scores["rank"] = by_collection.rank(ascending=False).where(has_all_methods)
    scores["is_best"] = scores["score"] == by_collection.transform("max")
    methods = scores.groupby(METHOD_COLUMNS, sort=False).agg(
        mean_rank=("rank", "mean"), width=("width", "max"), milliseconds=("milliseconds", "mean")
    )
    score_columns = [*METHOD_COLUMNS, "collection", "protocol", "score", "spread", "is_number", "is_best"]
    return Comparison(scores[score_columns], methods.reset_index(), pd.DataFrame(tests, columns=TEST_COLUMNS))


def _group_by_setup(store_name: str, evaluations: list[StoredEvaluation]) -> dict[str, list[StoredEvaluation]]:
    """Group one store's evaluations by protocol, target, `where`, metric and `by`. Titles name what varies."""
    setups = [
        (
            summary["protocol"],
            summary["target"],
            summary["where"],
            "r2" if "r2" in summary else "accuracy",
            f"by {summary['by']}" if "by" in summary else None,
        )
        for summary in (evaluation.summary for evaluation in evaluations)
    ]
    is_varying = [len(set(values)) > 1 for values in zip(*setups, strict=True)]
    groups: dict[str, list[StoredEvaluation]] = {}
    for evaluation, setup in zip(evaluations, setups, strict=True):
        qualifier = "; ".join(filter(None, compress(setup, is_varying)))
        groups.setdefault(f"{store_name} ({qualifier})" if qualifier else store_name, []).append(evaluation)
    return groups


def _summarize_method(evaluation: StoredEvaluation) -> dict[str, Any]:
    """Return the method and its score. A model that `run` saved is another method than its classifier unaugmented."""
    summary, is_number = evaluation.summary, evaluation.target.is_number
    classifier = summary["classifier"] + (" (saved model)" if "augmentations" in summary else "")
    return {key: summary.get(key, "") for key in ("features", "alter", "protocol")} | {
        "classifier": classifier,
        "method": f"{summary['features']} by {classifier}",
        "score": summary["r2" if is_number else "accuracy"],
        "spread": np.nan if is_number or summary["spread"] is None else summary["spread"],  # RMSE's is not R²'s
        "is_number": is_number,
    }


def _run_paired_tests(evaluations: list[StoredEvaluation]) -> list[tuple[Any, ...]]:
    """Return the `TEST_COLUMNS` after "collection" for each comparable pair, with the better method first."""
    methods = zip(evaluations, map(_summarize_method, evaluations), strict=True)
    tests = [
        (one["alter"], one["method"], other["method"], one["score"] - other["score"], *first.run_paired_test(second))
        for (first, one), (second, other) in combinations(sorted(methods, key=lambda pair: -pair[1]["score"]), 2)
        if one["alter"] == other["alter"] and first.has_same_splits(second)
    ]
    adjusted_p_values = apply_holm_correction(np.array([test[-1] for test in tests]))
    return [(*test, p_value) for test, p_value in zip(tests, adjusted_p_values, strict=True)]
