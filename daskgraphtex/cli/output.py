"""Print results on stdout. Users' text is never interpreted as markup or as a terminal's control codes."""

import json
import logging
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import Any

lazy import pandas as pd
lazy from tabulate import tabulate

import daskgraphtex as dgt

from ..evaluation.display_names import describe_baseline, describe_protocol
from ..formatting import escape_control_characters, format_count, format_list
from ..io.outputs import is_standard_output
lazy from ..api.compare import METHOD_COLUMNS
lazy from ..io.tables import Bold, format_evaluations, to_records

log = logging.getLogger("daskgraphtex")
MAX_LISTED_ITEMS = 10
# The title, the factor and the format of each key of an evaluation's summary.
DECISION_METRIC_FORMATS = {
    "auc": ("AUC", 1, ".3f"),
    "average_precision": ("average precision", 1, ".3f"),
    "sensitivity": ("sensitivity %", 100, ".1f"),
    "specificity": ("specificity %", 100, ".1f"),
    "threshold": ("threshold", 1, ".3g"),
}


def redirect_for_output(*output_paths: str | None) -> AbstractContextManager[Any]:
    """Redirect printing to standard error if one of the files `output_paths` is written to standard output."""
    return redirect_stdout(sys.stderr) if any(map(is_standard_output, filter(None, output_paths))) else nullcontext()


def print_lines(*lines: object) -> None:
    """Print each of `lines` with its control characters escaped, and flush, so that later logs stay in order."""
    print("".join(f"{escape_control_characters(line)}\n" for line in lines), end="", flush=True)


def print_json(value: Any) -> None:
    """Print `value` as indented JSON."""
    print(json.dumps(value, indent=2, allow_nan=False), flush=True)


def print_table(table: pd.DataFrame, as_json: bool = False) -> None:
    """Print `table` in aligned columns that are never truncated or wrapped, or as a JSON list of objects."""
    if as_json:
        print_json(to_records(table))
        return
    rows = [list(map(_format_cell, row)) for row in [list(table), *table.itertuples(index=False)]]
    # With `headers`, tabulate would widen each column by two. Without, it puts a rule above and below.
    rule, header, *body, _ = tabulate(rows, disable_numparse=True, preserve_whitespace=True).split("\n")
    print_lines(header, rule, *body)


def _format_cell(value: Any) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, float):
        return f"{value:.3g}" if 0 < abs(value) < 0.1 else f"{value:.3f}"
    return escape_control_characters(value)


def format_numbers(values: Iterable[Any], pattern: str = "{:.2f}") -> list[str]:
    """Format `values` by `pattern`. A missing value becomes an empty string."""
    return ["" if pd.isna(value) else pattern.format(value) for value in values]


def print_evaluations(summaries: list[dict[str, Any]]) -> None:
    """Print the evaluations' `summaries` as a table, and then their notes."""
    if not summaries:
        return
    print_table(format_evaluations(pd.DataFrame(summaries)))
    if ranked := [summary for summary in summaries if "auc_interval" in summary or "positive" in summary]:
        print_lines("")
        print_table(pd.DataFrame(map(_format_decision_metrics, ranked)))
    notes = [note for summary in summaries for note in summary.get("notes", ())]
    for summary in (summary for summary in summaries if "chosen" in summary):
        notes.append(
            f"auto chose {format_list((f'{name} ({count})' for name, count in summary['chosen'].items()), 3)}."
        )
    for summary in (summary for summary in summaries if "pooling" in summary):
        poolings = format_list((f"{name} ({count})" for name, count in summary["pooling"].items()), 3)
        notes.append(f"Each {summary['by']} was answered by {poolings}.")
    for summary in (summary for summary in summaries if "confounder" in summary):
        notes.append(describe_baseline(summary["confounder"], summary["baseline"], "r2" in summary))
    notes += [note for summary in summaries for note in _describe_exclusions(summary.get("left_out", {}))]
    print_lines(*(f"Note: {note}" for note in dict.fromkeys(notes)))


def _format_decision_metrics(summary: dict[str, Any]) -> dict[str, str]:
    """Return the cells of AUC, average precision, sensitivity and specificity, each with its 95% interval."""
    cells: dict[str, str] = {
        key: str(summary[key]) for key in ("store", "features", "alter", "positive") if key in summary
    }
    for key, (title, factor, pattern) in DECISION_METRIC_FORMATS.items():
        if key in summary:
            value, *bounds = (
                format(factor * number, pattern) for number in (summary[key], *summary.get(f"{key}_interval", ()))
            )
            cells[title] = f"{value} ({'–'.join(bounds)})" if bounds else value
    return cells


def _describe_exclusions(counts: dict[str, int]) -> list[str]:
    return [f"{format_count(count, 'row was', 'rows were')} left out: {reason}." for reason, count in counts.items()]


def print_outcome(outcome: dgt.Outcome, as_json: bool = False) -> None:
    """Print the result of `run` or `demo`. With `as_json`, the text summary goes to standard error."""
    summaries = [
        ({"store": name} if name else {}) | evaluation.summary()
        for name, collection_outcome in (outcome.collections or {"": outcome}).items()
        for evaluation in collection_outcome.evaluations
    ]
    detection_summaries = [outcome.detections.summary()] if outcome.detections else []
    with redirect_for_output(str(outcome.report)):
        if as_json:
            print_json(summaries + detection_summaries)
        elif not outcome.audit or len(summaries) > 1:
            print_evaluations(summaries)
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            print_lines(*outcome.lines())
    if outcome.report and not outcome.audit:
        log.info("Store:  %s", outcome.store)
        log.info("Report: %s", outcome.report)


def print_audit(audit: dgt.Audit, as_json: bool = False) -> None:
    """Print the first entries of each of the lists of `audit`, or all as JSON."""
    if as_json:
        print_json(audit.summary())
        return
    problems = "; ".join(audit.problems()) or "nothing wrong was found"
    print_lines(f"{format_count(audit.rows, 'row')}, by {audit.features}: {problems}.")
    if audit.duplicates:
        print_lines("", "Duplicates")
    for index, images in enumerate(audit.duplicates[:MAX_LISTED_ITEMS]):
        print_lines(f"  {format_list(images)}" + " (labels disagree)" * (index < len(audit.conflicting_duplicates)))
    for title, table in (("Suspect labels", audit.suspect_labels), ("Outliers", audit.outliers)):
        if len(table):
            print_lines("", title)
            print_table(table.head(MAX_LISTED_ITEMS))
    clusters = format_count(len(audit.clusters), "cluster, with its", "clusters, with their")
    print_lines("", f"{clusters} most typical images")
    print_lines(*(f"  {format_list(images, 2)}" for images in audit.clusters[:MAX_LISTED_ITEMS]), "")
    print_lines(*(f"Note: {note}" for note in [*audit.notes, *_describe_exclusions(audit.left_out)]))
    print_lines("--json lists everything, and report shows the images.")


def print_info(info: dgt.StoreInfo) -> None:
    """Print the result of `info`."""
    missing = f" ({format_count(info['gone'], 'of a file that has', 'of files that have')} gone)" * bool(info["gone"])
    print_lines(f"{info['store']}: {format_count(info['rows'], 'row')}{missing} from {info['source']}")
    columns = f"; columns: {', '.join(info['columns'])}" if info["columns"] else ""
    classes = format_count(len(info["classes"]), "class") if info["classes"] else "No labels"
    groups = format_count(info["groups"], "group") if info["groups"] else "no groups"
    sizes = " to ".join(f"{size:g}" for size in dict.fromkeys(info["pixel_size_um"] or ()))
    print_lines(f"{classes}, {groups}{columns}" + (f"; pixel size: {sizes} µm" if sizes else ""), "")
    if descriptors := info["descriptors"]:
        table = pd.DataFrame(descriptors.values()).assign(descriptor=list(descriptors))
        table["blocks"] = table["blocks"].map(" ".join)
        print_table(table[["descriptor", "blocks", "features", "done", "pending", "failed"]])
    failures = {image: reason for entry in descriptors.values() for image, reason in entry["failures"].items()}
    print_lines(*(f"Failed: {image}: {reason}" for image, reason in list(failures.items())[:20]))
    if info["evaluations"]:
        print()
        print_evaluations(info["evaluations"])
    if outdated_count := info["outdated_evaluations"]:
        subject = format_count(outdated_count, "evaluation no longer matches", "evaluations no longer match")
        print_lines("", f"{subject} the rows. Run evaluate again.")


def print_model(model: dgt.Model, path: str) -> None:
    """Print the held-out scores of `model`, which was saved to `path`."""
    protocol = describe_protocol(model.protocol)
    if len(model.classes) == 1:
        scores = "one class, so predict only gives each image's novelty"
    elif model.classes:
        scores = (
            f"{len(model.classes)} classes, {model.accuracy:.2%} accuracy by {protocol} "
            f"(balanced: {model.balanced_accuracy:.2%}; majority baseline: {model.chance:.2%})"
        )
    else:
        scores = f"{model.target}, R² {model.r2:.3f} by {protocol} (RMSE: {model.rmse:.4g}; MAE: {model.mae:.4g})"
    baseline = f" {describe_baseline(model.confounder, model.baseline, not model.classes)}" if model.confounder else ""
    with redirect_for_output(path):
        print_lines(f"{path}: {scores}.{baseline}", *_describe_decisions(model))


def _describe_decisions(model: dgt.Model) -> list[str]:
    """Return the lines on the model's `by`, its positive class and its thresholds."""
    lines = [f"The scores are for one answer by {model.by}."] if model.by else []
    if model.positive is not None:
        rates = {"sensitivity": model.sensitivity, "specificity": model.specificity}
        scores = [f"{name} {rate:.1%}" for name, rate in rates.items() if pd.notna(rate)]
        scores += [f"AUC {model.auc:.3f}"] if pd.notna(model.auc) else []
        lines.append(f"Held-out scores for {model.positive}: {', '.join(scores)}.")
    if model.threshold is not None:
        suffix = f", or {model.specimen_threshold:.3g} with --by" if model.specimen_threshold != model.threshold else ""
        lines.append(f"The threshold for {model.positive} is a probability of {model.threshold:.3g}{suffix}.")
    return lines


def summarize_predictions(table: pd.DataFrame) -> list[str]:
    """Return a few lines that summarize the `table` of `predict`."""
    predicted = table[table["error"] == ""]
    unfamiliar = predicted[predicted["unfamiliar"]].sort_values("novelty", ascending=False)
    lines = [f"{format_count(len(table), 'row')}: {len(unfamiliar)} unfamiliar, {len(table) - len(predicted)} failed."]
    if "runner_up" in predicted and len(predicted):
        counts = predicted["label"].value_counts().items()
        labels = format_list((f"{label} ({format_count(count, 'row')})" for label, count in counts), MAX_LISTED_ITEMS)
        lines.append(f"Labels: {labels}.")
    elif "value" in predicted and predicted["value"].nunique() > 1:
        minimum, median, maximum = predicted["value"].quantile([0, 0.5, 1])
        lines.append(f"Values: from {minimum:.4g} to {maximum:.4g}, with a median of {median:.4g}.")
    if len(unfamiliar):
        images = (
            f"{name} ({novelty:.1f})"
            for name, novelty in zip(unfamiliar.iloc[:, 0], unfamiliar["novelty"], strict=True)
        )
        lines.append(f"Most novel: {format_list(images, 3)}.")
    return lines


def build_score_table(comparison: dgt.Comparison, has_spread_columns: bool = False) -> pd.DataFrame:
    """Return the table of methods × collections, with accuracies in percent and the best in bold."""
    methods = comparison.methods.sort_values("alter", kind="stable")
    index = pd.MultiIndex.from_frame(methods[METHOD_COLUMNS])
    columns = [
        (name, [*map(escape_control_characters, methods[name])]) for name in METHOD_COLUMNS if methods[name].any()
    ]
    for collection, rows in comparison.scores.groupby("collection", sort=False):
        suffix, factor, pattern = (" R²", 1, "{:.3f}") if rows["is_number"].any() else ("", 100, "{:.2f}")
        title, rows = escape_control_characters(collection) + suffix, rows.set_index(METHOD_COLUMNS).reindex(index)
        scores, spreads = (format_numbers(factor * rows[key], pattern) for key in ("score", "spread"))
        cells = [" ± ".join(filter(None, pair)) for pair in zip(scores, spreads, strict=True)]
        cells = [Bold(cell) if is_best else cell for cell, is_best in zip(cells, rows["is_best"].eq(True), strict=True)]
        columns += [(title, scores), (f"{title} spread", spreads)] if has_spread_columns else [(title, cells)]
    columns += [
        ("mean rank", format_numbers(methods["mean_rank"])),
        ("feature count", methods["width"].tolist()),
        ("ms per image", format_numbers(methods["milliseconds"], "{:.1f}")),
    ]
    titles, values = zip(*columns, strict=True)
    return pd.DataFrame(list(zip(*values, strict=True)), columns=titles, dtype=object)


def build_test_table(comparison: dgt.Comparison) -> pd.DataFrame:
    """Return the table of paired tests, with differences of accuracy in percentage points."""
    tests, regression_collections = comparison.tests, comparison.scores.query("is_number")["collection"]
    difference = tests["difference"].where(tests["collection"].isin(regression_collections), 100 * tests["difference"])
    p_values = {key: format_numbers(tests[key], "{:.2g}") for key in ("p", "adjusted_p")}
    table = tests.assign(difference=format_numbers(difference, "{:.3f}"), **p_values)
    table = table if tests["alter"].any() else table.drop(columns="alter")
    return table.rename(columns={"adjusted_p": "p, Holm"}).map(escape_control_characters)
