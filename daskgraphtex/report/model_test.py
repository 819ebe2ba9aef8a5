"""The report of `score`: a saved model's evaluation on new images, and the images that were not counted."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from .. import __version__
from ..evaluation.pooling import DECIDING_COLUMNS
from ..evaluation.stored import Summary
from ..formatting import format_count
from ..io.outputs import Output
from ..io.storage import PathLike
from ..models.testing import ModelTest
from . import results
from .charts import FigureSet
from .overview import CONFOUNDER_CAVEAT, EvaluationContext, get_row_noun
from .rendering import load_template, prepare_report_output
from .thumbnails import render_with_thumbnails

TITLE = "test on new images"
MAX_UNFAMILIAR_EXAMPLES = 16
MIN_UNFAMILIAR_FRACTION = 0.1  # for a caveat; about 0.02 is usual
GENERAL_CAVEAT = "the score holds for images like these, and can differ with another site, camera or preparation"


def prepare_test_report(path: PathLike) -> Output:
    """Return the output at `path`, which may replace only a previous report of `score`."""
    return prepare_report_output(path, TITLE, "a report of score")


def write_test_report(output: Output, test: ModelTest, name: str, thumbnails: bool) -> None:
    """Write the report of `test` to `output`, under the heading `name`."""
    evaluation, figures = test.evaluation, FigureSet()
    summary = _convert_summary(evaluation.summary() | {"curves": evaluation.curves})
    predictions = _convert_answers(test)
    noun = get_row_noun(test.images.tiling) if test.images else "image"
    context = EvaluationContext(
        row_noun=noun,
        tested_count=len(predictions),
        unit_count=len(np.unique(test.sample.units)),
        is_verified=test.is_training_checked,
        unknown_classes=list(map(str, test.unknown_classes)),
        caveats=list(_iter_caveats(test, noun)),
        general_caveat=GENERAL_CAVEAT,
    )
    ranking = results.summarize_ranking([summary])
    build_analysis = results.build_error_analysis if evaluation.classes else results.build_regression_analysis
    analysis = build_analysis(summary, predictions, figures)
    analysis["errors"] = analysis["errors"].to_dict("records")
    counted = test.predictions.iloc[test.sample.rows]
    render = partial(
        load_template("model_test.html").render,
        name=name,
        title=TITLE,
        version=__version__,
        ids=test.predictions["image"].astype(str).to_numpy(),
        headlines=[results.build_headline(summary, predictions, context, figures)],
        comparisons=[ranking | {"p_value": None}] if evaluation.classes else [],
        regressions=[] if evaluation.classes else [ranking | analysis],
        error_analyses=[analysis] if evaluation.classes else [],
        row_count=len(counted),
        unfamiliar=counted.loc[counted["unfamiliar"], "novelty"].nlargest(MAX_UNFAMILIAR_EXAMPLES).to_dict(),
        unknown_classes=context.unknown_classes,
        exclusions=_list_exclusions(test),
    )
    page = render_with_thumbnails(render, test.images if thumbnails else None)
    with output.open() as file:
        file.write(page.encode())


def _convert_summary(summary: Summary) -> Summary:
    """Return `summary` with every label as text, as a store has them. An array's labels can be numbers."""
    if "classes" not in summary:
        return summary
    converted: dict[str, Any] = {
        "classes": list(map(str, summary["classes"])),
        "confusion": [(str(truth), str(predicted), count) for truth, predicted, count in summary["confusion"]],
    }
    for key in ("per_class", "curves"):
        converted[key] = {str(label): value for label, value in summary[key].items()}
    return summary | converted | ({"positive": str(summary["positive"])} if "positive" in summary else {})


def _convert_answers(test: ModelTest) -> pd.DataFrame:
    """Return the predictions of `test.evaluation` in the form of `StoredEvaluation.predictions`."""
    evaluation, answers = test.evaluation, test.evaluation.predictions
    if evaluation.classes:
        table = answers[["label", "predicted"]].astype(str).rename(columns={"label": "truth"})
    else:
        table = answers[["value", "predicted"]].rename(columns={"value": "truth"})
    if not evaluation.by:
        return table.assign(row=test.sample.rows)
    row_by_id = dict(zip(test.predictions["image"], range(len(test.predictions)), strict=True))
    columns = {"specimen": answers[evaluation.by], "row_count": answers["rows"]}
    for image_column, row_column in zip(DECIDING_COLUMNS, results.DECIDING_ROW_COLUMNS, strict=True):
        columns[row_column] = answers[image_column].map(lambda image: row_by_id.get(image, -1))
    for index, label in enumerate(evaluation.classes):
        columns[f"probability_{index}"] = answers.get(f"probability_{label}", pd.Series(0.0, answers.index))
    return pd.concat([table, pd.DataFrame(columns | {"row": columns[results.DECIDING_ROW_COLUMNS[0]]})], axis=1)


def _iter_caveats(test: ModelTest, noun: str) -> Iterator[str]:
    """Yield the clauses of `EvaluationContext.caveats`."""
    if test.shared_groups:
        groups = format_count(len(test.shared_groups), "group is", "groups are")
        yield f"{groups} named as in training, which inflates the score if the specimens are the same"
    if test.is_confounded:
        yield CONFOUNDER_CAVEAT
    count, row_count = test.evaluation.unfamiliar or 0, len(test.sample.rows)
    if count >= MIN_UNFAMILIAR_FRACTION * row_count:
        verb = "is" if count == 1 else "are"
        yield f"{count} of the {format_count(row_count, noun)} {verb} unlike anything that the model was trained on"


def _list_exclusions(test: ModelTest) -> dict[str, dict[str, str]]:
    """Return the id and the error, or "", of each image that was left out, by its first reason."""
    is_listed, exclusions = np.zeros(len(test.predictions), bool), {}
    for reason, is_excluded in test.exclusions.items():
        rows = test.predictions[is_excluded & ~is_listed]
        is_listed |= is_excluded
        if len(rows):
            exclusions[reason] = dict(zip(rows["parent"].astype(str), rows["error"], strict=True))
    return exclusions
