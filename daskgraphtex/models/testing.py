"""Testing a saved model on new labelled rows: which of them count, and their `Evaluation`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
lazy import xarray as xr

from ..datasets.collection import sort_naturally
from ..datasets.discovery import Images
from ..errors import Refused
from ..evaluation.answers import Answers
from ..evaluation.metrics import Evaluation
from ..evaluation.sample import Sample
from ..evaluation.scoring import describe_confounders, measure_answers
from ..evaluation.source import FeatureInput
from ..evaluation.splitters import FixedSplit, SplitPlan
from ..evaluation.units import merge_units
from ..execution.executor import Executor, open_in_process_executor
from ..features.table import FeatureTable
from ..features.targets import LABEL, Target, resolve_column_name
from ..formatting import format_count, format_list
from ..store.row_images import RowImages
from .image_model import FEATURE_HASH_COLUMN, Model
from .prediction import ImagePredictor
from .specimen_answers import SCORE_COLUMN, pool_predictions
from .training_images import Matches, TrainingImages, hash_texts
lazy from ..features.array_table import ArrayTable

PROTOCOL = "score"
UNKNOWN_TRAINING_NOTE = (
    "This model is from release 0.2.0 or earlier, and records nothing of its training images. They, their duplicates "
    "and their overlaps cannot be recognised, and would inflate the score. Train it again to have them checked."
)
type TestInput = Images | FeatureInput


class ModelTest(NamedTuple):
    """A saved model's `evaluation`, with what its report shows besides."""

    evaluation: Evaluation
    predictions: pd.DataFrame  # of every row, counted or not
    sample: Sample  # the counted rows
    exclusions: dict[str, np.ndarray]  # masks of the rows that failed or repeat a training image, by reason
    unknown_classes: list[str]  # which the model lacks
    is_training_checked: bool  # whether copies of the training images would have been recognised
    shared_groups: list[str]  # which are named as in training
    is_confounded: bool  # whether file metadata predicts the truth
    images: RowImages | None


def evaluate_model(
    model: Model,
    predictor: ImagePredictor,
    images: TestInput,
    target_name: str | None,
    where: str | None,
    by: str | None,
    positive: object,
) -> ModelTest:
    """Predict `images` with the `predictor` of `model`, and compare with their truth. The rest are as for `score`."""
    predictions, rows = predictor.predict_with_metadata(images, infer_labels=True, needs_sketches=True, by=by)
    target = _resolve_target(model, rows.column_names, target_name)
    training, sketches = model.training_images or TrainingImages.from_nothing(), rows.read_sketches()
    matches = training.match_rows(sketches, predictions[FEATURE_HASH_COLUMN].fillna(0).to_numpy(np.uint64))
    is_failed = (predictions["error"] != "").to_numpy()
    if (np.any(list(matches.exclusions.values()), axis=0) | is_failed).all() and not is_failed.all():
        raise Refused(
            "Every image was used in training, or duplicates or overlaps one that was, so none can test the model. "
            "Score new images, or run evaluate to cross-validate these."
        )
    with open_in_process_executor() as executor:
        table = rows.store_table or _build_score_table(model, predictions, rows.read_columns(), executor)
        if target.read_values(table)[1].all():
            raise Refused(
                f'No image has a "{target.name}" to compare with. Use subdirectories or a manifest, or run predict.'
            )
        names = [part.name for part in model.parts if part.name in table.descriptors] or table.descriptors[:1]
        exclusions = {"failed": is_failed} | matches.exclusions
        sample = Sample.from_labelled_rows(table, names, where, target, by, exclusions)
    sample = _link_rows(_align_classes(sample, model.classes), matches, table)
    sample = sample.set_positive(model.positive if positive is None else positive)

    counted, row_count = predictions.iloc[sample.rows], len(sample.rows)
    plan = SplitPlan(FixedSplit(), None, np.arange(row_count), np.zeros(row_count, int), {})
    fields = measure_answers(table, sample, plan, _collect_answers(model, counted, sample), is_cross_validated=False)
    limits = training.describe_limits(sketches) if model.training_images else [UNKNOWN_TRAINING_NOTE]
    shared_groups = pd.unique(sample.groups[np.isin(hash_texts(sample.groups), training.groups)]).tolist()
    confounder_notes = describe_confounders(table, sample) if len(np.unique(sample.truth)) > 1 else []
    notes = [
        *target.describe_reading(table),
        *limits,
        *_iter_notes(model, sample, counted, shared_groups),
        *confounder_notes,
    ]
    fields["notes"] = notes + fields["notes"]
    rule = (model.specimen_class_rule if sample.by else None) or model.row_rule
    evaluation = Evaluation(
        features=model.features,
        classifier=model.classifier,
        protocol=PROTOCOL,
        where=where,
        target=target.name,
        baseline=fields.get("chance", 0.0),
        threshold=rule.threshold if rule and sample.positive == model.positive else None,
        unfamiliar=int(counted["unfamiliar"].sum()),
        **fields,
    )
    return ModelTest(
        evaluation=evaluation,
        predictions=predictions,
        sample=sample,
        exclusions=exclusions,
        unknown_classes=evaluation.classes[len(model.classes) :],
        is_training_checked=not limits,
        shared_groups=shared_groups,
        is_confounded=bool(confounder_notes),
        images=rows.images,
    )


def _resolve_target(model: Model, column_names: list[str], name: str | None) -> Target:
    if not name and model.target not in (LABEL, *column_names):
        raise Refused(
            f'The model predicts "{model.target}", and these images have no such column. Name it with --target.'
        )
    return Target(resolve_column_name(column_names, name, "--target") if name else model.target, not model.classes)


def _build_score_table(
    model: Model, predictions: pd.DataFrame, columns: dict[str, np.ndarray], executor: Executor
) -> FeatureTable:
    """Return a table of `columns` whose features are the model's outputs, from which specimens can be inferred."""
    names = [SCORE_COLUMN.format(index) for index in range(len(model.classes))] or ["value"]
    outputs = predictions[[*names, "novelty"]].fillna(0).to_numpy(float).clip(-1e12, 1e12)
    coordinates = {name: ("image", values) for name, values in columns.items()}
    table = ArrayTable(xr.DataArray(outputs, coordinates, ("image", "feature"), "model_outputs"))
    table.load_features(table.descriptors, executor)
    return table


def _align_classes(sample: Sample, model_classes: list[str]) -> Sample:
    """Return `sample` with `model_classes` first, in their order, and then the classes that the model lacks."""
    if not model_classes:
        return sample
    classes = list(model_classes)
    indices = {key: index for index, name in enumerate(classes) for key in (name, str(name))}
    for name in sample.classes:
        if name not in indices:
            indices[name] = indices.get(str(name), len(classes))
            classes += [name] if indices[name] == len(classes) else []
    y = np.array([indices[name] for name in sample.classes], np.int32)[sample.y]
    if y.min() >= len(model_classes):
        raise Refused(
            f"None of these labels ({format_list(sample.classes)}) is a class of the model "
            f"({format_list(model_classes)}). Rename them, or pass --label-column or --label-pattern."
        )
    return replace(sample, classes=np.array(classes, object), y=y)


def _link_rows(sample: Sample, matches: Matches, table: FeatureTable) -> Sample:
    """Return `sample` with the tested images that repeat or overlap each other in one unit."""
    units = sample.units
    for ids in matches.links:
        units = merge_units(units, ids[sample.rows])
    is_whole = table.read_column("parent")[sample.rows] == table.read_column("image")[sample.rows]
    file_ids = np.where(is_whole, matches.duplicate_ids[sample.rows], -1 - sample.rows)
    return replace(sample, units=units, duplicate_ids=merge_units(sample.duplicate_ids, file_ids))


def _collect_answers(model: Model, predictions: pd.DataFrame, sample: Sample) -> Answers:
    if sample.by_values is not None:
        return pool_predictions(model, predictions, pd.factorize(sample.by_values)[0]).answers
    if not model.classes:
        return Answers(predictions["value"].to_numpy(float))
    predicted = pd.Index(model.classes).get_indexer(pd.Index(predictions["label"]))
    return Answers(predicted, predictions[[f"probability_{name}" for name in model.classes]].to_numpy(float))


def _iter_notes(model: Model, sample: Sample, predictions: pd.DataFrame, shared_groups: list[str]) -> Iterator[str]:
    """Yield notes on rows that are out of distribution, on classes that either side lacks, and on shared groups."""
    is_unfamiliar = predictions["unfamiliar"].to_numpy()
    count = format_count(int(is_unfamiliar.sum()), "is", "are")
    yield f"Of {format_count(len(predictions), 'row')}, {count} out of distribution. About 2% is usual."
    if model.classes and (is_unknown := sample.y >= len(model.classes)).any():
        classes = format_list(sort_naturally(sample.classes[np.unique(sample.y[is_unknown])]))
        is_correct = predictions["label"].to_numpy(object) == sample.classes[sample.y]
        yield (
            f"The model lacks {classes}, so {format_count(int(is_unknown.sum()), 'row counts', 'rows count')} as "
            f"wrong; {is_unfamiliar[is_unknown].sum()} of them were flagged as unfamiliar. Of the other rows, "
            f"{is_correct[~is_unknown].mean():.1%} are correct."
        )
    support = np.bincount(sample.y, minlength=len(model.classes))
    if untested := [name for name, count in zip(model.classes, support, strict=False) if not count]:
        yield f"Never tested: {format_list(sort_naturally(untested))}."
    if shared_groups:
        subject = format_count(len(shared_groups), "group is", "groups are")
        yield (
            f"{subject} named as in training: {format_list(shared_groups)}. "
            "If they are the same specimens, the score is inflated; leave them out with --where."
        )
