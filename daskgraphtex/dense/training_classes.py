"""The classes of a new model, from the roles of its annotations' labels, with notes that explain the decision."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from ..config.options import ReadOptions
from ..errors import Refused
from ..progress import log_info
from .annotations import Legend
from .annotations.labels import decode_colour, format_label, format_labels
from .annotations.statistics import MAX_CLASSES
from .label_roles import BLENDING_REMEDY, LabelRoles
from .label_survey import SurveyedExample, are_polygons, refuse_on_error

MIN_CLASS_PIXELS = 16  # several labels with fewer pixels are the edge of a soft brush


class TrainingClasses(NamedTuple):
    """The result of `decide_classes`."""

    legend: Legend
    label_indices: dict[int, int]  # the class index of each common label that has one
    notes: list[str]
    canvas_warning: str  # if a class may be the blank canvas


def decide_classes(
    surveys: Sequence[SurveyedExample],
    options: ReadOptions,
    ignore_label: int | Literal["auto"] | None,
    names: Mapping[int, str],
) -> TrainingClasses:
    """Return the classes of `surveys`, with the user's `names` by label, or refuse if they cannot train a model."""
    if not surveys:
        raise Refused("Nothing is annotated. Annotate at least two classes, including the background.")
    roles = LabelRoles(surveys, options, refuse_on_error, set(names))
    roles.check_label_count()
    names = {roles.find_label(label): name for label, name in names.items()}
    notes: list[str] = []
    if ignore_label == "auto":
        roles.class_labels |= names.keys()
        roles.infer_ignored_labels()
        ignore_label = _select_ignore_label(roles)
        notes += _describe_outside(roles) if are_polygons(surveys) else _iter_decisions(roles)
    elif ignore_label is not None:
        ignore_label = roles.find_label(ignore_label)
        roles.ignored[ignore_label] = "--unpainted names it"
    _check_classes(roles)
    _check_palettes(roles)
    notes += roles.iter_blending_notes()
    canvas_warning = "" if are_polygons(surveys) else _get_canvas_warning(roles)
    if canvas_warning and roles.find_dominant_label() not in roles.candidates:  # which have a note already
        notes.append(canvas_warning)
    file_names = {label: name for label, name in roles.names.items() if label in roles.labels}
    palette = {label: decode_colour(colour) for label, colour in roles.colours.items()}
    if roles.outside_label in roles.labels:
        outside_name = "outside" if "background" in file_names.values() else "background"
        file_names.setdefault(roles.outside_label, outside_name)
    colours_by_name = {name: colour for survey in surveys[::-1] for name, colour in survey.class_colours.items()}
    palette |= {label: list(colours_by_name[name]) for label, name in file_names.items() if name in colours_by_name}
    legend = Legend.from_labels(roles.labels, ignore_label, file_names | names, palette)
    return TrainingClasses(legend, roles.get_class_indices(), notes, canvas_warning)


def _select_ignore_label(roles: LabelRoles) -> int | None:
    """Return the label that the legend stores as not annotated: 0 if that is no class, as in most truths and maps."""
    ignored_labels = sorted(roles.ignored, key=roles.statistics.get_fraction, reverse=True)
    if 0 in roles.labels or (ignored_labels and roles.is_blank(ignored_labels[0])):
        return next(iter(ignored_labels), None)
    return 0


def _iter_decisions(roles: LabelRoles) -> Iterator[str]:
    """Yield a note on each label that was in question. The usual outcome, a canvas of 0, is only logged."""
    for label, reason in roles.ignored.items():
        remedy = "none" if label == 0 or 0 not in roles.ignored else "0"
        note = f"{roles.describe_label(label)}, and counts as not annotated, as {reason}."
        note += f" If it is a class, pass --unpainted {remedy}."
        if label == 0 and roles.statistics.get_fraction(label) > 0.5:
            log_info(note)
        else:
            yield note
    for label in (label for label in roles.candidates if label not in roles.ignored):
        remedy = f"If it marks the pixels that are not annotated, pass --unpainted '{format_label(label)}'."
        yield f"{roles.describe_label(label)}, and counts as a class. {remedy}"


def _describe_outside(roles: LabelRoles) -> list[str]:
    """Return a note if what lies outside the polygons is a class. The usual outcome, that it is not, is only logged."""
    if roles.outside_label in roles.labels:
        return [
            'What lies outside the polygons is the class "background", so every object must be drawn. '
            f"If it is not annotated, draw at least two classes and pass --unpainted {roles.outside_label}."
        ]
    if roles.ignored:
        log_info("What lies outside the polygons is not annotated. If it is a class, pass --unpainted none.")
    return []


def _check_classes(roles: LabelRoles) -> None:
    if len(labels := roles.labels) < 2:
        names = [roles.names.get(label, format_label(label)) for label in labels if label != roles.outside_label]
        subject = f"Only one class, {names[0]}," if names else "Nothing"
        remedy = "Annotate at least two classes, including the background"
        if labels and (ignored_labels := [label for label in roles.ignored if label in roles.pure_labels]):
            remedy += f"; or if {format_label(ignored_labels[0])} is a class too, pass --unpainted none"
        raise Refused(f"{subject} is annotated. {remedy}.")
    if len(labels) > MAX_CLASSES:
        raise Refused(f"There are {len(labels)} classes, and a map has at most {MAX_CLASSES}. Merge some of them.")
    if len(tiny_labels := [label for label in labels if roles.statistics.pixel_counts[label] < MIN_CLASS_PIXELS]) > 2:
        raise Refused(
            f"The values {format_labels(tiny_labels)} cover only a few pixels each. "
            f"If they are classes, annotate more of them. If they are blended, {BLENDING_REMEDY}."
        )


def _check_palettes(roles: LabelRoles) -> None:
    """Refuse annotations in which a class without a name has two colours, as its value may then mean two classes."""
    for survey in roles.surveys:
        for label, colour in survey.colours.items():
            common_label = survey.common_labels[label]
            if common_label in roles.labels and label not in survey.names and roles.colours[common_label] != colour:
                raise Refused(
                    f"Cannot train on {survey.example.name}: the annotation's value {label} has another colour in an "
                    "earlier annotation; save all annotations with one palette, or all as RGB."
                )


def _get_canvas_warning(roles: LabelRoles) -> str:
    """Return a warning if one class is so common that it may be the blank canvas, and otherwise ""."""
    label = roles.find_dominant_label()
    fraction = roles.statistics.get_fraction(label)
    if fraction <= (0.5 if roles.is_blank(label) else 0.75) or roles.has_adjacent_classes(label):
        return ""
    remedy = f"If that is the blank canvas, pass --unpainted '{format_label(label)}'."
    return f"{fraction:.0%} of the pixels have the value {format_label(label)}, and count as a class. {remedy}"
