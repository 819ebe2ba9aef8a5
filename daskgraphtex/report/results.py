"""The sections on one evaluation, which the reports of a store and of `score` share.

Each takes the evaluation's summary, and its predictions in the form of `StoredEvaluation.predictions`.
"""

from typing import Any

import numpy as np
import pandas as pd

from ..datasets.collection import sample_indices, sort_naturally
from ..evaluation.display_names import describe_baseline
from ..evaluation.pooling import DECIDING_COLUMNS
from ..evaluation.stored import Summary, is_regression_summary, score_predictions
from . import charts
from .overview import EvaluationContext, describe_evaluation
from .rendering import MAX_LISTED

MAX_CHART_POINTS, MAX_CONFUSED_PAIRS, MAX_MISCLASSIFICATIONS, MAX_REGRESSION_ERRORS = 3000, 8, 36, 16
DECIDING_ROW_COLUMNS = [name.replace("image", "row") for name in DECIDING_COLUMNS]

type Section = dict[str, Any]  # variables of a template


def build_headline(
    summary: Summary, predictions: pd.DataFrame, context: EvaluationContext, figures: charts.FigureSet
) -> Section:
    """Return the opening of a report: three sentences, the curves, and the table by specimen."""
    return {
        "summary": summary,
        "context": context,
        "sentences": describe_evaluation(summary, context),
        "curves": _plot_curves(summary, figures) if summary.get("curves") else None,
        "specimens": _list_specimens(summary, predictions) if "by" in summary else None,
    }


def _plot_curves(summary: Summary, figures: charts.FigureSet) -> dict[str, str]:
    """Return the data URI of each of the three curves, by name."""
    curves, point = summary["curves"], None
    if "sensitivity" in summary and "specificity" in summary:
        point = 1 - summary["specificity"], summary["sensitivity"]
    plots = {
        "roc": charts.plot_roc_curves(curves, point),
        "precision-recall": charts.plot_precision_recall_curves(curves),
        "calibration": charts.plot_calibration_curves(curves),
    }
    return {name: figures.add_inline(name, figure) for name, figure in plots.items()}


def _list_specimens(summary: Summary, predictions: pd.DataFrame) -> Section:
    """Return up to `MAX_LISTED` specimens, the worst answers first. One that was tested repeatedly shows its worst."""
    table = predictions.assign(score=score_predictions(summary, predictions), certainty=0.0)
    if classes := summary.get("classes"):
        columns = [f"probability_{index}" for index in range(len(classes))]
        probabilities, rows = table.reindex(columns=columns, fill_value=0).to_numpy(), np.arange(len(table))
        table["certainty"] = probabilities[rows, pd.Index(classes).get_indexer(pd.Index(table["truth"]))]
        shown_classes = [summary["positive"]] * len(table) if "positive" in summary else table["predicted"]
        table["probability"] = probabilities[rows, pd.Index(classes).get_indexer(pd.Index(shown_classes))]
    is_repeated = bool(table["specimen"].duplicated().any())
    table = table.sort_values(["score", "certainty"], kind="stable").drop_duplicates("specimen")
    entries = table.head(MAX_LISTED).to_dict("records")
    for entry in entries:
        entry["deciding_rows"] = [entry[name] for name in DECIDING_ROW_COLUMNS if entry[name] >= 0]
    error_count = int((table["score"] == 0).sum()) if classes else None
    return {"entries": entries, "count": len(table), "error_count": error_count, "is_repeated": is_repeated}


def summarize_ranking(summaries: list[Summary]) -> Section:
    """Return comparable `summaries`, their distinct notes, and the baseline that file metadata sets, if any."""
    baseline_note = None
    if confounded := next((summary for summary in summaries if "confounder" in summary), None):
        is_number = is_regression_summary(confounded)
        baseline_note = describe_baseline(confounded["confounder"], confounded["baseline"], is_number)
        if not any(summary["interval"][0] > confounded["baseline"] for summary in summaries):
            baseline_note += " No method clearly beats it."
    notes = list(dict.fromkeys(note for summary in summaries for note in summary["notes"]))
    lowest_bound = min(summary["interval"][0] for summary in summaries)
    axis_start = max(np.floor(lowest_bound * 20 - 0.2) / 20, 0)
    return {"summaries": summaries, "notes": notes, "baseline_note": baseline_note, "axis_start": axis_start}


def build_regression_analysis(summary: Summary, predictions: pd.DataFrame, figures: charts.FigureSet) -> Section:
    """Return the chart of predicted against true values, and the table of the rows with the largest `errors`."""
    errors = predictions.iloc[np.argsort(score_predictions(summary, predictions), kind="stable")].drop_duplicates("row")
    shown = predictions.iloc[sample_indices(len(predictions), MAX_CHART_POINTS)]
    chart = charts.plot_regression(shown["truth"].to_numpy(), shown["predicted"].to_numpy(), summary["target"])
    has_own_images = "alter" not in summary and "by" not in summary
    return {
        "chart": figures.add_inline(format_title("predicted", summary, "target", "protocol"), chart),
        "errors": errors.head(MAX_REGRESSION_ERRORS if has_own_images else 0),
    }


def build_error_analysis(summary: Summary, predictions: pd.DataFrame, figures: charts.FigureSet) -> Section:
    """Return the confusion matrix, the most confused pairs, and the most frequent `errors` of each class in turn.

    The errors of specimens are in the table by specimen instead.
    """
    is_correct = score_predictions(summary, predictions) == 1
    errors = predictions[~is_correct]
    pairs = errors.groupby(["truth", "predicted"])["row"].agg(["size", "first"])
    errors = errors.iloc[np.argsort(-errors.groupby("row")["row"].transform("size").to_numpy(), kind="stable")]
    errors = errors.drop_duplicates("row")
    errors = errors.iloc[np.argsort(errors.groupby("truth").cumcount().to_numpy(), kind="stable")]
    chart = charts.plot_confusion_matrix(sort_naturally(summary["classes"]), summary["confusion"])
    return summary | {
        "chart": figures.add_inline(format_title("confusion", summary, "features", "classifier", "protocol"), chart),
        "confused_pairs": list(pairs.nlargest(MAX_CONFUSED_PAIRS, "size").itertuples()),
        "class_examples": predictions[is_correct].groupby("truth")["row"].first().to_dict(),
        "errors": errors.head(0 if "by" in summary else MAX_MISCLASSIFICATIONS),
        "error_count": len(errors),
    }


def format_title(prefix: str, summary: Summary, *keys: str) -> str:
    """Return the title of a figure, from the values of `keys` in `summary`."""
    return " ".join(filter(None, [prefix, *map(summary.get, (*keys, "alter", "by"))]))
