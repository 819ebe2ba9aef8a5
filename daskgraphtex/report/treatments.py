"""A report's section on a comparison of treatments: its findings, a plot of each quantity, and its tables."""

from itertools import islice
from typing import NamedTuple

import pandas as pd

from .. import __version__
from ..evaluation.treatments import TreatmentComparison
from ..io.outputs import Output
from ..io.storage import PathLike
from .charts import FigureSet, plot_treatments
from .rendering import load_template, prepare_report_output

MAX_PLOT_COUNT = 12
PREDICTIONS_TITLE = "comparison of predictions"


class TreatmentSection(NamedTuple):
    """What `treatments.html` shows. `plots` has the data URI of each quantity."""

    comparison: TreatmentComparison
    findings: list[str]
    plots: dict[str, str]
    tables: tuple[pd.DataFrame, pd.DataFrame]


def build_treatment_section(comparison: TreatmentComparison, as_percent: bool) -> TreatmentSection:
    """Return the section on `comparison`. With `as_percent`, its quantities are area fractions."""
    figures, specimens, plots = FigureSet(), comparison.specimens, {}
    for quantity, means in islice(comparison.means.groupby("quantity", sort=False), MAX_PLOT_COUNT):
        axis_label, factor = ("area, %", 100) if as_percent else ("predicted value", 1)
        figure = plot_treatments(specimens[specimens["quantity"] == quantity], means, axis_label, factor)
        plots[str(quantity)] = figures.add_inline(str(quantity), figure)
    findings = comparison.describe_differences(as_percent)
    return TreatmentSection(comparison, findings, plots, comparison.format_tables(as_percent))


def prepare_prediction_report(path: PathLike) -> Output:
    """Return the output at `path`, which may replace only a previous report of `predict`."""
    return prepare_report_output(path, PREDICTIONS_TITLE, "a report of predict")


def write_prediction_report(output: Output, comparison: TreatmentComparison, target: str) -> None:
    """Write the page on a `comparison` of the predicted `target`."""
    page = load_template("predictions.html").render(
        name=f"{target} by {comparison.by}",
        title=PREDICTIONS_TITLE,
        version=__version__,
        target=target,
        specimen_count=comparison.specimens["specimen"].nunique(),
        treatments=build_treatment_section(comparison, as_percent=False),
    )
    with output.open() as file:
        file.write(page.encode())
