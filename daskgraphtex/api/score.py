"""`score`: how well a saved model predicts new labelled images."""

import os
from collections.abc import Sequence
from pathlib import PurePosixPath

from ..config import options
from ..config.options import ClusterOptions, DiscoveryOptions, ReadOptions, parse_arguments
from ..errors import Refused
from ..evaluation.metrics import Evaluation
from ..execution.session import DaskClient, open_session
from ..io.storage import PathLike, resolve_location
from ..models.image_model import Model
from ..models.registry import load_model
from ..models.testing import TestInput, evaluate_model
lazy from ..report.model_test import prepare_test_report, write_test_report


def score(
    model: Model | PathLike,
    images: TestInput,
    *,
    by: str | None = None,
    positive: str | int | None = None,
    target: str | None = None,
    where: str | None = None,
    report: PathLike | None = None,
    thumbnails: bool = True,
    descriptors: Sequence[str] = (),
    root: PathLike | None = None,
    include: options.Globs | None = None,
    exclude: options.Globs | None = None,
    label_column: str | None = None,
    annotations: PathLike | None = None,
    group_column: str | None = None,
    label_pattern: str | None = None,
    group_pattern: str | None = None,
    no_groups: bool = False,
    tiles: str | tuple[int, int] | None = None,
    tile_size: int | None = None,
    masks: PathLike | None = None,
    regions: bool = False,
    problem: str | None = None,
    decimal: options.DecimalMark | None = None,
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
) -> Evaluation:
    """Test a model of `train` on new labelled images, with the metrics of `evaluate`.

    Images that the model was trained on, their duplicates and the images that overlap them are not counted.

    Parameters
    ----------
    model : a `Model`, or its path.
    images : labelled images, as `extract` takes them; or their features, as `evaluate` takes them.
    by : give one answer for each value of this column, such as "group", "parent" or "patient".
    positive : the class to detect, if not the model's own.
    target : the column that holds the truth, if it is not named as in training.
    where : a condition on the rows, as for `evaluate`.
    report, thumbnails : an HTML file to write, and whether it shows the images themselves.
    descriptors : the import path of each custom descriptor that the model needs.
    root, include, exclude, label_column, annotations, group_column, label_pattern, group_pattern, no_groups, masks,
        problem, decimal, pixel_size, resolution, volumes : as for `extract`.
    tiles, tile_size, regions, range, page, channel, crop, mask_value, float_white : override the model's values.
    client, workers, scheduler, slurm, wait, device : where to run, as for `extract`.

    Returns
    -------
    The `Evaluation`. Its `unfamiliar` counts the rows that are out of distribution, and its `left_out` those excluded.
    """
    discovery, reading, cluster = parse_arguments(locals(), DiscoveryOptions, ReadOptions, ClusterOptions)
    loaded_model = load_model(model) if isinstance(model, str | os.PathLike) else model
    if not isinstance(loaded_model, Model):
        raise Refused("score takes a model of train. Test a pixel model with map --truth, and a detector with detect.")
    if len(loaded_model.classes) == 1:
        raise Refused("This model has one class, so it has no accuracy. predict gives each image's novelty.")
    output = prepare_test_report(report) if report else None
    with open_session(cluster, client) as session:
        predictor = loaded_model.create_predictor(discovery, reading, descriptors, session, has_scores=True)
        test = evaluate_model(loaded_model, predictor, images, target, where, by, positive)
    if output:
        name = PurePosixPath(resolve_location(images)).stem if isinstance(images, str | os.PathLike) else ""
        write_test_report(output, test, name or "New images", thumbnails)
    return test.evaluation
