"""Evaluations that are saved in a store, with their held-out predictions, and whether they still match its rows."""

import hashlib
import io
import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, cached_property
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from ..errors import DamagedStore, Refused
from ..features.queries import match_rows
from ..features.targets import Target
from ..io.storage import translate_storage_errors
from ..store.migrations import upgrade_evaluation
from ..store.reader import Store
from ..store.schema import DONE, EvaluationProvenance
from ..store.storage import RecordDirectory
from ..store.table import StoreTable
lazy from .metrics import Evaluation, run_corrected_t_test, run_permutation_test  # these load SciPy and scikit-learn
lazy from .pooling import DECIDING_COLUMNS
lazy from .sample import Sample
lazy from .splitters import FixedSplit, resolve_protocol

log = logging.getLogger("daskgraphtex")
type Summary = dict[str, Any]  # the stored keys of `EVALUATION_KEYS` and `EvaluationProvenance`
# The attributes of `Evaluation` by their keys in records/evaluations/. An attribute may be renamed, but no stored key.
EVALUATION_KEYS = {
    **{key: key for key in ("features", "classifier", "protocol", "where", "alter", "augmentations", "target")},
    **{key: key for key in ("accuracy", "balanced_accuracy", "chance", "r2", "rmse", "mae", "chance_rmse")},
    **{key: key for key in ("baseline", "confounder", "interval", "spread", "rows", "duplicates", "left_out")},
    **{key: key for key in ("notes", "chosen", "split_accuracies", "classes", "per_class", "confusion")},
    **{key: key for key in ("auc", "auc_interval", "average_precision", "average_precision_interval", "curves")},
    **{key: key for key in ("sensitivity", "sensitivity_interval", "specificity", "specificity_interval")},
    **{key: key for key in ("positive", "threshold", "operating_point", "by", "pooling", "unfamiliar")},
}


def compute_digest(*values: Any) -> str:
    """Return a short hash of JSON-serializable `values`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def compute_input_digest(store: Store, names: Iterable[str]) -> str:
    """Return a hash of the rows, columns and settings that an evaluation of the descriptors `names` depends on."""
    names = sorted(names)
    is_used = store.read_column("present") & np.all([store.read_status(name) == DONE for name in names], axis=0)
    hasher = hashlib.sha256(np.flatnonzero(is_used).astype("<i8").tobytes())
    for column in ("image", "label", "group", "hash", *sorted(store.header.columns)):
        if any(values := store.read_column(column)[is_used]):
            hasher.update("\0".join([column, *values]).encode())
    if store.header.float_white:
        hasher.update(str(store.header.float_white).encode())
    return compute_digest(hasher.hexdigest(), [store.read_record(name) for name in names])


def is_regression_summary(summary: Summary) -> bool:
    """Return whether the stored evaluation `summary` has a numeric target."""
    return "r2" in summary


def score_predictions(summary: Summary, predictions: pd.DataFrame) -> np.ndarray:
    """Return 1 for each of `predictions` that is correct and 0 if not; for a number, its negated squared error."""
    truth, predicted = predictions["truth"].to_numpy(), predictions["predicted"].to_numpy()
    return -((truth - predicted) ** 2) if is_regression_summary(summary) else (truth == predicted).astype(float)


def compute_evaluation_key(summary: Summary) -> str:
    """Return the name of an evaluation's record, which is equal for equal requests."""
    request = [summary[key] for key in ("features", "classifier", "protocol", "where")]
    request += [{"alter": summary["alter"]}] if "alter" in summary else []
    request += [{"model": True}] if "augmentations" in summary else []
    request += [summary["target"]] if summary["target"] != "label" or is_regression_summary(summary) else []
    request += [{key: summary[key]} for key in ("by", "positive") if key in summary]
    return compute_digest(*request)


def save_evaluation(
    store: Store, evaluation: Evaluation, compared: list[str], input_digest: str, is_repeatable: bool
) -> None:
    """Save `evaluation`, and replace an earlier one for the same request. Warn if `store` is read-only.

    `compared` names the descriptors that selected the rows, and `input_digest` is their `compute_input_digest` from
    before the evaluation. `is_repeatable` says whether `evaluate` with the evaluation's SPECs gives the same result.
    """
    spec, time = evaluation.classifier if is_repeatable else None, datetime.now(UTC).isoformat()
    values = evaluation.summary() | ({"curves": evaluation.curves} if evaluation.curves else {})
    summary = {EVALUATION_KEYS[name]: value for name, value in values.items()}
    summary |= EvaluationProvenance(compared=compared, fingerprint=input_digest, repeat_with=spec, time=time)
    key, predictions = compute_evaluation_key(summary), _encode_predictions(store, evaluation)
    try:
        with translate_storage_errors(store.location):
            records = RecordDirectory(store.location, "evaluations")
            records.write_bytes(f"{key}.npz", predictions)
            records.write_json(key, summary)  # last, because it commits the evaluation
    except Refused:
        message = "%s cannot be written to, so the evaluation of %s is not kept."
        log.warning(message, store.location, evaluation.features)


def _encode_predictions(store: Store, evaluation: Evaluation) -> bytes:
    """Return an .npz file of the columns of `read_predictions`."""
    table, ids, classes = evaluation.predictions, pd.Index(store.read_column("image")), pd.Index(evaluation.classes)

    def encode_values(name: str) -> np.ndarray:
        return classes.get_indexer(pd.Index(table[name])) if len(classes) else table[name].to_numpy()

    row_names = table[DECIDING_COLUMNS[0] if evaluation.by else "image"]
    arrays = {"row": ids.get_indexer(pd.Index(row_names)), "split": table["split"].to_numpy()}
    arrays["predicted"] = encode_values("predicted")
    if evaluation.by:
        arrays |= {"truth": encode_values("label" if len(classes) else "value"), "row_count": table["rows"].to_numpy()}
        for name in DECIDING_COLUMNS:
            arrays[name.replace("image", "row")] = ids.get_indexer(pd.Index(table[name]))
        for index, label in enumerate(classes):
            arrays[f"probability_{index}"] = table[f"probability_{label}"].to_numpy(np.float32)
    arrays = {name: array if array.dtype.kind == "f" else array.astype(np.int32) for name, array in arrays.items()}
    np.savez_compressed(buffer := io.BytesIO(), allow_pickle=False, **arrays)
    return buffer.getvalue()


def read_predictions(store: Store, key: str) -> pd.DataFrame:
    """Return `row`, `split` and the `predicted` class index or value, for each time that a row was tested.

    With `by` there is one entry for each tested specimen, and `row` is its first deciding row. The entry also has
    `truth`, `row_count`, `deciding_row_1` to 3 (−1 for none), and `probability_<class index>`.
    """
    records = RecordDirectory(store.location, "evaluations")
    try:
        return pd.DataFrame(dict(np.load(io.BytesIO(records.read_bytes(f"{key}.npz")))))
    except OSError, ValueError, EOFError, BadZipFile:
        raise DamagedStore(f"{store.location}/{records.key}/{key}.npz is damaged. Evaluate again.") from None


def read_current_evaluations(store: Store) -> tuple[dict[str, Summary], int]:
    """Return the evaluations that match the rows of `store`, by key and oldest first, and the number of the others."""

    @cache
    def get_current_digest(*names: str) -> str:
        return compute_input_digest(store, names) if set(names) <= set(store.header.descriptors) else ""

    records = RecordDirectory(store.location, "evaluations")
    summaries = {key: upgrade_evaluation(records.read_json(key)) for key in records.list_names()}
    current_summaries = {
        key: summary
        for key, summary in sorted(summaries.items(), key=lambda item: item[1]["time"])
        if summary["fingerprint"] == get_current_digest(*summary["compared"])
        and _matches_tested_rows(store, key, summary["where"])
        and _has_tested_targets(store, key, summary)
    }
    return current_summaries, len(summaries) - len(current_summaries)


def _matches_tested_rows(store: Store, key: str, where: str | None) -> bool:
    """Return whether the query `where` still selects all tested rows. Earlier releases compared text literally."""
    try:
        return not where or bool(match_rows(StoreTable(store), where)[read_predictions(store, key)["row"]].all())
    except Refused:
        return False


def _has_tested_targets(store: Store, key: str, summary: Summary) -> bool:
    """Return whether all tested rows still have a number. Earlier releases took −9999 for a measurement."""
    if not is_regression_summary(summary):
        return True
    _, is_missing = Target(summary["target"], is_number=True).read_values(StoreTable(store))
    return not is_missing[read_predictions(store, key)["row"]].any()


@dataclass(eq=False)
class StoredEvaluation:
    """One current evaluation of a store, with its held-out predictions and the rows and splits behind them."""

    table: StoreTable
    key: str
    summary: Summary

    @property
    def target(self) -> Target:
        return Target(self.summary["target"], is_regression_summary(self.summary))

    @cached_property
    def sample(self) -> Sample:
        summary = self.summary
        by, positive = summary.get("by"), summary.get("positive")
        return Sample.from_table(self.table, summary["compared"], summary["where"], self.target, by, positive)

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """The table of `read_predictions`, with `truth` and `predicted` as labels or as numbers.

        With `by`, `specimen` holds each entry's value of that column.
        """
        predictions = read_predictions(self.table.store, self.key)
        labels = np.array(self.summary.get("classes", ()), object)
        if "by" in self.summary:
            predictions["specimen"] = self._get_specimens()[np.searchsorted(self.sample.rows, predictions["row"])]
            truth = predictions["truth"].to_numpy() if self.target.is_number else labels[predictions["truth"]]
        else:
            truth = self.target.read_values(self.table)[0][predictions["row"]]
        if self.target.is_number:
            return predictions.assign(truth=truth)
        return predictions.assign(truth=np.array(truth.tolist(), object), predicted=labels[predictions["predicted"]])

    def _get_specimens(self) -> np.ndarray:
        """Return what each row of the sample is tested as: its value of `by`, or else its own index in the store."""
        return self.sample.rows if self.sample.by_values is None else self.sample.by_values

    @property
    def _specimen_column(self) -> str:
        return "specimen" if "by" in self.summary else "row"

    @cached_property
    def scores(self) -> np.ndarray:
        return score_predictions(self.summary, self.predictions)

    def has_same_splits(self, other: StoredEvaluation) -> bool:
        return self.predictions[[self._specimen_column, "split"]].equals(
            other.predictions[[other._specimen_column, "split"]]
        )

    def get_unit_indices(self) -> np.ndarray:
        """Return the unit of each prediction's row, which it shares with its group and its duplicates."""
        return self.sample.units[np.searchsorted(self.sample.rows, self.predictions["row"])]

    def run_paired_test(self, other: StoredEvaluation) -> tuple[str, float]:
        """Return the name and the p-value of the test that suits the splits, which `other` must share."""
        differences, splits = self.scores - other.scores, self.predictions["split"].to_numpy()
        if splits.any():
            test_size = len(splits) / (splits.max() + 1)
            split_means = np.bincount(splits, differences) / np.bincount(splits)
            return "corrected t", run_corrected_t_test(split_means, test_size / (self.summary["rows"] - test_size))
        if not self.target.is_number:
            return "permutation", run_permutation_test(self.get_unit_indices(), self.scores, other.scores)
        unit_sums = np.bincount(pd.factorize(self.get_unit_indices())[0], differences)
        return "paired t", run_corrected_t_test(unit_sums, 0) if len(unit_sums) > 1 else 1.0

    def get_training_masks(self, predictions: pd.DataFrame) -> np.ndarray:
        """Return, for each of some `predictions`, a mask of the sample's rows that its model was trained on."""
        spec = self.summary["protocol"]
        if spec == "loo":
            return self._get_specimens() != predictions[self._specimen_column].to_numpy()[:, None]
        test_rows = self.predictions.groupby("split")[self._specimen_column]
        specimens = pd.Index(self._get_specimens())
        masks = np.array([~specimens.isin(test_rows.get_group(split)) for split in predictions["split"]])
        if spec.partition(":")[0] == FixedSplit.kind and (protocol := resolve_protocol(spec)):
            masks &= next(protocol.iter_splits(self.sample)).train  # a fixed split may leave rows unused
        return masks
