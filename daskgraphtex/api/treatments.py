"""`compare_predictions`: whether a predicted number differs between treatments or sites."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from ..config import options
from ..config.options import ClusterOptions, DiscoveryOptions, ReadOptions, parse_arguments, select_options
from ..datasets.treatments import SPECIMEN_COLUMN, assign_treatments
from ..errors import Refused
from ..evaluation.treatments import TreatmentComparison, compare_treatments
from ..execution.session import DaskClient, open_session
from ..formatting import format_count
from ..io.storage import PathLike
from ..models.image_model import Model, PredictInput
from ..models.prediction import ColumnPredictions
from ..models.registry import load_model
from ..models.specimen_answers import build_specimen_table
lazy from ..report.treatments import prepare_prediction_report, write_prediction_report

OPTION_CLASSES = (DiscoveryOptions, ReadOptions, ClusterOptions)
MAX_UNREQUESTED_TREATMENTS = 12  # a column with more values is likely to name specimens


class ComparedPredictions(NamedTuple):
    """The `table` of `Model.predict` with `by`, and the `comparison` of that column's values if they are treatments."""

    table: pd.DataFrame
    comparison: TreatmentComparison | None


def compare_predictions(
    model: Model | PathLike,
    images: PredictInput,
    by: str,
    *,
    report: PathLike | None = None,
    descriptors: Sequence[str] = (),
    root: PathLike | None = None,
    include: options.Globs | None = None,
    exclude: options.Globs | None = None,
    group_column: str | None = None,
    group_pattern: str | None = None,
    tiles: str | tuple[int, int] | None = None,
    tile_size: int | None = None,
    masks: PathLike | None = None,
    regions: bool = False,
    range: options.Range | None = None,
    page: int | None = None,
    channel: options.Channel | None = None,
    crop: options.Crop | None = None,
    mask_value: int | str | None = None,
    float_white: float | None = None,
    pixel_size: str | None = None,
    resolution: str | None = None,
    volumes: bool | None = None,
    client: DaskClient | None = None,
    workers: int | None = None,
    scheduler: PathLike | None = None,
    slurm: options.SlurmOptions | None = None,
    wait: float | None = None,
    device: options.Device | None = None,
) -> TreatmentComparison:
    """Predict a number for `images`, and compare it between treatments or sites, over specimens.

    Parameters
    ----------
    model : a `Model` of a number, or its path.
    images : files or stored features, as `Model.predict` takes them.
    by : the column of the treatments. If no table gives the images any columns, their subdirectories serve.
    report : an HTML file to write, with a plot.

    Every other argument is that of `Model.predict`.
    """
    arguments = select_options(locals(), *OPTION_CLASSES)
    loaded_model = load_model(model) if isinstance(model, str | os.PathLike) else model
    _, comparison = predict_and_compare(loaded_model, images, by, report, descriptors, arguments, client, True)
    assert comparison
    return comparison


def predict_and_compare(
    model: object,
    images: PredictInput,
    by: str,
    report: PathLike | None,
    descriptors: Sequence[str],
    arguments: dict[str, object],
    client: DaskClient | None = None,
    requires_comparison: bool = False,
) -> ComparedPredictions:
    """Do `predict --by` for a model of a number. `arguments` are the keywords of `OPTION_CLASSES`.

    Unless a comparison or its `report` is required, there is none if the values of `by` are specimens.
    """
    if not isinstance(model, Model) or model.classes:
        raise Refused("Comparing predictions needs a model of a number. For classes, use score --report or map --by.")
    discovery, reading, cluster = parse_arguments(arguments, *OPTION_CLASSES)
    output = prepare_prediction_report(report) if report else None
    with open_session(cluster, client) as session:
        predictor = model.create_predictor(discovery, reading, descriptors, session)
        predictions = predictor.predict_with_column(images, by)
    table = build_specimen_table(model, predictions, probabilities=False)
    has_specimens = predictions.by == "parent" or SPECIMEN_COLUMN.fullmatch(predictions.by)
    if not (requires_comparison or output) and (has_specimens or not 1 < len(table) <= MAX_UNREQUESTED_TREATMENTS):
        return ComparedPredictions(table, None)
    comparison = _compare_rows(predictions, model.target, discovery)
    if output:
        write_prediction_report(output, comparison, model.target)
    return ComparedPredictions(table, comparison)


def _compare_rows(predictions: ColumnPredictions, target: str, discovery: DiscoveryOptions) -> TreatmentComparison:
    """Compare the treatments by the predicted `target`. A specimen's value is the mean of its rows."""
    table, by, rows = predictions
    if by == "parent":
        raise Refused("--by parent has one image for each value. To compare, name a column of treatments or sites.")
    parents = table["parent"].astype(str)
    names = [by, *filter(SPECIMEN_COLUMN.fullmatch, rows.column_names)]
    columns = pd.DataFrame({name: rows.read_column(name) for name in names}).astype("string").fillna("")
    columns = columns.mask(columns.eq(parents, axis=0), "")  # a group that only keeps one image's tiles together
    design = assign_treatments(columns.assign(parent=parents), by, discovery)
    comparison = compare_treatments(
        design, pd.DataFrame({"image": parents, "quantity": target, "value": table["value"], "weight": 1.0})
    )
    if count := int((table["error"] != "").sum()):
        comparison.notes.append(f"{format_count(count, 'row')} failed, and had no part in the comparison.")
    if count := int(table["unfamiliar"].sum()):
        subject = f"Of {format_count(len(table), 'row')}, {format_count(count, 'is', 'are')}"
        comparison.notes.append(f"{subject} out of distribution, where predictions are unreliable. About 2% is usual.")
    return comparison
