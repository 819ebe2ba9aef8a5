"""Relating the labels of a ground truth to the classes of a model, before any image is mapped."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from ..config.options import ReadOptions
from ..datasets.collection import Collection, iter_sources, sample_indices
from ..errors import Refused
from ..formatting import format_list
from .annotations import AnnotationSource, Legend
from .annotations.labels import RGB_OFFSET, format_label
from .annotations.statistics import MAX_CLASSES
from .label_roles import LabelRoles
from .label_survey import (
    SurveyedExample,
    TrainingExample,
    are_polygons,
    get_common_orientation,
    open_example_annotation,
    split_slices,
    survey_examples,
)
from .volume_examples import release_volumes
lazy from ..images.polygons.drawing import DEFAULT_NAME

MAX_SURVEYED_TRUTHS = 32
NAMES_REMEDY = "Beside the truth, save a classes.csv with a line VALUE,CLASS or CLASS,RED,GREEN,BLUE for each."


@release_volumes()
def resolve_truths(
    collection: Collection, truths: list[AnnotationSource | None], legend: Legend, options: ReadOptions
) -> tuple[list[AnnotationSource | None], list[str]]:
    """Return the `truths` of `collection` with what a sample of them shows about their labels, and notes on that.

    `Legend.read_classes` sees one chunk, which cannot show what is a blank canvas, an ignore index or a blend.
    """
    if not (surveys := _survey_sample(collection, truths, options)):
        return truths, []
    if are_polygons(surveys):
        outside_index, default_index, notes = _match_polygons(surveys, legend)
        truths = [item and item._replace(outside_index=outside_index, default_index=default_index) for item in truths]
        return truths, notes
    roles = LabelRoles(surveys, options, _skip_on_error)
    if len(roles.pure_labels) > MAX_CLASSES + 1:  # as for a model from train, whose values need no interpretation
        return truths, []
    indices, colours = _match_common_labels(surveys, legend, options)
    class_labels = {label for label, index in indices.items() if 0 < index < legend.missing_index}
    roles = LabelRoles(surveys, options, _skip_on_error, class_labels)
    roles.infer_ignored_labels()
    overrides = dict.fromkeys(roles.ignored, 0)
    notes = [f"In the truth: {note}" for note in roles.iter_blending_notes()]
    for label, reason in roles.ignored.items():
        if indices[label]:
            notes.append(f"In the truth: {roles.describe_label(label)}, and is not scored, as {reason}.")
    if _is_renumbered(roles, class_labels, legend):
        overrides |= {label: index for index, label in enumerate(roles.labels, 1)}
        pairs = ", ".join(f"{label} as {name}" for label, name in zip(roles.labels, legend.names, strict=True))
        notes.append(f"The truth has other values than the model. They are scored in ascending order: {pairs}.")
    else:
        _check_shared_classes(roles, indices, legend)
        if len(roles.labels) > len(legend.labels):  # or else the blank pixels may hold the model's other classes
            overrides |= {label: legend.missing_index for label in roles.labels if not indices[label]}

    class_indices = tuple(sorted((colour, index) for label, index in overrides.items() for colour in colours[label]))
    pure_labels = tuple(roles.pure_labels) if roles.blended_labels else ()
    names = {survey.source.names_file: survey.source.names for survey in surveys if survey.source.names_file}
    orientation = get_common_orientation(surveys)

    def resolve_truth(truth: AnnotationSource) -> AnnotationSource:
        truth = truth._replace(
            names=names.get(truth.names_file, truth.names), orientation=truth.orientation or orientation
        )
        return truth._replace(class_indices=class_indices, pure_labels=pure_labels)

    return [truth and resolve_truth(truth) for truth in truths], notes


def _match_polygons(surveys: Sequence[SurveyedExample], legend: Legend) -> tuple[int, int | None, list[str]]:
    """Return the `outside_index` and `default_index` of a truth of polygons, and notes on them.

    As in training, only a single class or the objects of LabelMe and COCO imply a background. It is scored if the
    model has such a class, and the truth does not draw it.
    """
    indices = {name: legend.find_class(name) for survey in surveys for name in survey.names.values()}
    background_index, default_index, notes = legend.find_class("background") or legend.find_class("0"), None, []
    if background_index and len(legend.names) == 2 and list(indices.values()) == [None]:
        name, index = next(iter(indices)), 3 - background_index
        if name == DEFAULT_NAME or legend.names[index - 1] in (DEFAULT_NAME, format_label(legend.labels[index - 1])):
            indices[name] = default_index = index  # one side does not name its only foreground
            notes.append(f"The truth's class {name} is scored as {legend.names[index - 1]}.")
    missing_names = format_list(sorted(name for name, index in indices.items() if not index), 20)
    if indices and not any(indices.values()):
        raise Refused(
            f"The truth has the classes {missing_names}, and the model has {format_list(legend.names, 20)}. "
            "Give the polygons the model's names, or train with --name."
        )
    if missing_names:
        notes.append(f"The model lacks these classes of the truth, which count as wrong: {missing_names}.")
    implies_background = len({*indices.values()}) <= 1 or all(survey.has_objects for survey in surveys)
    is_background = background_index and (legend.find_class("background") or len(indices) + 1 >= len(legend.names))
    if background_index and is_background and implies_background and background_index not in indices.values():
        notes.append(f"What lies outside the truth's polygons is scored as {legend.names[background_index - 1]}.")
        return background_index, default_index, notes
    return 0, default_index, notes


def _skip_on_error(example: TrainingExample) -> AbstractContextManager[object]:
    return suppress(Exception)  # its image then fails alone when it is mapped, with the reason


def _survey_sample(
    collection: Collection, truths: Sequence[AnnotationSource | None], options: ReadOptions
) -> list[SurveyedExample]:
    """Survey up to MAX_SURVEYED_TRUTHS images or slices that have a truth."""
    sources = (source for source, _ in iter_sources(collection.root, collection.rows))
    examples = [
        example
        for example in map(TrainingExample, collection.rows["image"], sources, truths, strict=True)
        if example.annotation
    ]
    slices = []
    for example in map(examples.__getitem__, sample_indices(len(examples), MAX_SURVEYED_TRUTHS)):
        with _skip_on_error(example):
            slices += split_slices(example, options, len(examples))
    selected = [slices[index] for index in sample_indices(len(slices), MAX_SURVEYED_TRUTHS)]
    return survey_examples(selected, options, _skip_on_error)


def _match_common_labels(
    surveys: Sequence[SurveyedExample], legend: Legend, options: ReadOptions
) -> tuple[dict[int, int], dict[int, set[int]]]:
    """Return the class index in `legend` of each common label, and the results of `Annotation.get_colour` for it."""
    indices, colours = dict[int, int](), dict[int, set[int]]()
    for survey in surveys:
        labels = list(survey.common_labels)
        with open_example_annotation(survey.example, options) as annotation:
            matches = legend.match_labels(replace(annotation, source=survey.source), labels)
        for label, index in zip(labels, matches, strict=True):
            indices[survey.common_labels[label]] = index
            colours.setdefault(survey.common_labels[label], set()).add(survey.colours.get(label, label))
    return indices, colours


def _is_renumbered(roles: LabelRoles, class_labels: set[int], legend: Legend) -> bool:
    """Return whether the truth has the model's number of classes on another scale, such as 0, 85, 170 for 1, 2, 3."""
    is_numeric = max(*roles.labels, *legend.labels, 0) < RGB_OFFSET and not roles.names
    shares_only_zero = class_labels & {*roles.labels} <= {0}
    return is_numeric and len(roles.labels) == len(legend.labels) and shares_only_zero


def _check_shared_classes(roles: LabelRoles, indices: dict[int, int], legend: Legend) -> None:
    """Refuse a truth that has no class of the model, or whose values may be those of the model less 1."""
    matches = [indices[label] for label in roles.labels]
    is_shifted = len(matches) == len(legend.labels) and 0 in matches and legend.missing_index not in matches
    is_unnamed_mask = any(survey.source.mask_labels for survey in roles.surveys) and not {*roles.names.values()} & {
        *legend.names
    }
    if (matches and {*matches} <= {0, legend.missing_index}) or is_shifted or is_unnamed_mask:
        labels = format_list((roles.names.get(label, format_label(label)) for label in roles.labels), 20)
        remedy = "Name each mask after its class." if is_unnamed_mask else NAMES_REMEDY
        raise Refused(
            f"The truth has the classes {labels}, and the model has {format_list(legend.names, 20)}. {remedy}"
        )
