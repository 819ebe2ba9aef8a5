"""Deciding from evidence what each label is: a class, the blank canvas, an ignore index or a blended border."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..config.options import ReadOptions
from ..errors import Refused
from ..images.masks import is_ignore_name
from .annotations.labels import (
    BLACK,
    RGB_OFFSET,
    TRANSPARENT,
    WHITE,
    format_label,
    format_labels,
    resolve_blended_label,
)
from .annotations.names import is_background_name
from .annotations.polygons import OUTSIDE
from .annotations.statistics import MAX_CLASSES, LabelStatistics
from .label_evidence import (
    LabelledPatch,
    compute_core_fraction,
    compute_mixture_distance,
    compute_similarities,
    scale_patches,
)
from .label_survey import (
    ErrorHandler,
    SurveyedExample,
    are_polygons,
    open_example_picture,
    select_regions,
    unify_labels,
)

IGNORE_INDICES = {255, 2**16 - 1, 2**32 - 1}  # as is any negative value
VOC_BORDER_COLOUR = RGB_OFFSET + 0xE0E0C0
MAX_BAND_WIDTH, MAX_GAP_WIDTH = 20, 4  # in pixels; a gap is what adjacent polygons leave blank
MAX_CORE_FRACTION = 0.03  # of a uniform band, where it has over twice its mean width
MIN_BAND_DISTANCE = 0.45  # of a band that is a class, as a visible grain boundary is, from a mixture of the others
MIN_WIDE_BLANK_DISTANCE = 0.2  # the same for a blank band that is wider than a gap, which no tool draws
MIN_DENSE_CONTACT = 0.25  # the fraction of the borders that lie between two classes
MIN_SPARSE_FRACTION = 0.8  # of a canvas that suggests strokes even if their classes are adjacent
MIN_SPARSE_SIMILARITY, MIN_DENSE_SIMILARITY = 0.5, 0.7  # of a blank canvas, if the geometry suggests strokes or not
MIN_SIMILARITY_MARGIN = 0.25  # in the latter case, above the similarity among the classes themselves
MAX_BLENDED_FRACTION, MAX_EVIDENCE_PIXELS = 0.5, 2**21
BLENDING_REMEDY = "draw with a pencil or a hard brush, without anti-aliasing or resizing, and save as PNG"


@dataclass
class LabelRoles:
    """The roles of the common labels of `surveys`. At first, all but the blended ones are classes.

    Attributes
    ----------
    class_labels : those that are known to be classes, as the user named them or a model has them.
    candidates : those that could be a blank canvas or an ignore index, and were examined.
    ignored : the reason for each label that marks pixels as not annotated.
    """

    surveys: Sequence[SurveyedExample]
    options: ReadOptions
    handle_errors: ErrorHandler
    class_labels: set[int] = field(default_factory=set)
    candidates: list[int] = field(default_factory=list)
    ignored: dict[int, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        unify_labels(self.surveys)
        self.statistics, self.names, self.colours = LabelStatistics(), dict[int, str](), dict[int, int]()
        for survey in self.surveys:
            self.statistics.add(survey.statistics, survey.common_labels.__getitem__)
            self.names |= {survey.common_labels[label]: name for label, name in survey.names.items()}
            self.colours = {
                survey.common_labels[label]: colour for label, colour in survey.colours.items()
            } | self.colours
            if survey.is_map:
                self.class_labels |= {*survey.common_labels.values()}
        for label, name in self.names.items():
            if not (is_background_name(name) and (self.is_blank(label) or label in IGNORE_INDICES)):
                self.class_labels.add(label)
        drawn_labels = [survey.common_labels for survey in self.surveys if survey.source.has_polygons]
        outside_labels = {labels[OUTSIDE] for labels in drawn_labels if OUTSIDE in labels}
        self.outside_label = min(outside_labels, default=None)
        known_labels = self.class_labels | self.names.keys() | outside_labels
        self.blended_labels = self.statistics.find_blended_labels(known_labels)
        self.pure_labels = sorted(self.statistics.pixel_counts.keys() - self.blended_labels - {TRANSPARENT})

    @property
    def labels(self) -> list[int]:
        """The labels that are classes, as far as decided."""
        return [label for label in self.pure_labels if label not in self.ignored]

    def find_dominant_label(self) -> int:
        """Return the class that has the most pixels."""
        return max(self.labels, key=self.statistics.get_fraction)

    def check_label_count(self) -> None:
        """Refuse annotations whose labels cannot be classes."""
        if len(self.pure_labels) > MAX_CLASSES + 1:
            raise Refused(
                f"There are {len(self.pure_labels)} annotated colours or values, and a map has at most {MAX_CLASSES} "
                f"classes. If they number objects, export the classes instead. If they are blended, {BLENDING_REMEDY}."
            )
        if sum(map(self.statistics.get_fraction, self.blended_labels)) > MAX_BLENDED_FRACTION:
            raise Refused(f"Most pixels of the annotations are blended, or are no labels at all: {BLENDING_REMEDY}.")

    def get_class_indices(self) -> dict[int, int]:
        """Return the class index of each label that has one. Blended labels may get that of the nearest class."""
        indices = {label: index for index, label in enumerate(self.labels, 1)}
        if not self.ignored:  # the faint edge of a stroke is not worth learning from
            nearest = {label: resolve_blended_label(label, self.pure_labels) for label in self.blended_labels}
            indices |= {label: indices[pure] for label, pure in nearest.items() if pure in indices}
        return indices

    def infer_ignored_labels(self) -> None:
        """Decide which labels mark the pixels that are not annotated, from their names, geometry and images."""
        if are_polygons(self.surveys):
            if self.outside_label is not None and not self._is_background(self.outside_label):
                self.ignored[self.outside_label] = "they lie outside the polygons"
            return
        for label in (label for label, name in self.names.items() if is_ignore_name(name)):
            self.ignored[label] = f'it is named "{self.names[label]}"'
        self.candidates = sorted(self._iter_candidates(), key=self.statistics.get_fraction, reverse=True)
        for label in filter(self._is_unlisted, self.candidates):
            self.ignored[label] = "it is missing from the class names"
        bands = list(filter(self._is_band, self.candidates))
        for label in bands:
            min_distance = (
                MIN_BAND_DISTANCE if self._is_gap(label) or not self.is_blank(label) else MIN_WIDE_BLANK_DISTANCE
            )
            if compute_mixture_distance(*self._select_evidence(label)) < min_distance:
                self.ignored.setdefault(label, "it only lines the borders between classes")
        for label in (label for label in self.candidates if label not in self.ignored and label not in bands):
            if self._is_unannotated_area(label):
                self.ignored[label] = "those pixels look like the annotated ones"
                break  # no annotation has two blank values

    def _is_background(self, label: int) -> bool:
        """Return whether `label`, which lies outside the polygons, is a class.

        It is around a single class. Around the objects of LabelMe or COCO, it is unless it looks like them.
        """
        if any(name.casefold() == "background" for name in self.names.values()):
            return False
        if len(self.names) == 1 or label in self.class_labels:
            return True
        has_objects = all(survey.has_objects for survey in self.surveys)
        return has_objects and bool(self.names) and not self._is_unannotated_area(label)

    def _iter_candidates(self) -> Iterator[int]:
        """Yield the most common label that is a blank canvas in some tool, and those that are an ignore index."""
        blank_label = max(filter(self.is_blank, self.labels), key=self.statistics.get_fraction, default=None)
        counts = self.statistics.pixel_counts
        has_transparent_canvas = 2 * counts[TRANSPARENT] > counts.total()
        for label in (label for label in self.labels if label not in self.class_labels):
            is_stroke = has_transparent_canvas and self.statistics.get_fraction(label) < MIN_SPARSE_FRACTION
            if (label == blank_label and not is_stroke) or self._is_ignore_index(label):
                yield label

    def is_blank(self, label: int) -> bool:
        """Return whether `label` has the value or colour that tools give to a new canvas."""
        colour = self.colours.get(label, label)
        return label == 0 or colour == BLACK or (colour == WHITE and self.statistics.get_fraction(label) > 0.5)

    def has_adjacent_classes(self, label: int) -> bool:
        """Return whether the labels other than `label` often border each other, which strokes rarely do."""
        return self.statistics.get_contact_fraction(label) >= MIN_DENSE_CONTACT

    def _is_unlisted(self, label: int) -> bool:
        """Return whether `label` is an ignore index, and the only label that has no name."""
        return self._is_ignore_index(label) and {*self.pure_labels} - self.names.keys() == {label}

    def _is_ignore_index(self, label: int) -> bool:
        """Return whether `label` is a conventional ignore index: far from the other values, or along their borders."""
        other_labels = [other for other in self.pure_labels if other != label]
        if len(other_labels) < 2 or not (label < 0 or label in IGNORE_INDICES or label == VOC_BORDER_COLOUR):
            return False
        return label < 0 or max(other_labels) <= MAX_CLASSES or self.statistics.is_border(label, MAX_BAND_WIDTH)

    def _is_gap(self, label: int) -> bool:
        return self.is_blank(label) and self.statistics.get_width(label) <= MAX_GAP_WIDTH

    def _is_band(self, label: int) -> bool:
        """Return whether `label` has a uniform width, and is a gap among classes or separates them."""
        if len(self.labels) < 3 or not (self._is_gap(label) or self.statistics.is_border(label, MAX_BAND_WIDTH)):
            return False
        width = self.statistics.get_width(label)
        return compute_core_fraction(*self._select_evidence(label), round(2 * width) + 1) < MAX_CORE_FRACTION

    def _is_unannotated_area(self, label: int) -> bool:
        """Return whether the pixels of `label` resemble the other classes. The geometry sets how much is required."""
        if len(self.labels) < 2:
            return self.is_blank(label)
        is_sparse = self._is_sparse(label) if self.is_blank(label) else self.statistics.get_width(label) > MAX_GAP_WIDTH
        if not (similarities := compute_similarities(*self._select_evidence(label))):
            return is_sparse
        similarity, baseline = similarities
        if is_sparse:
            return similarity >= MIN_SPARSE_SIMILARITY
        return similarity >= max(MIN_DENSE_SIMILARITY, baseline + MIN_SIMILARITY_MARGIN)

    def _is_sparse(self, label: int) -> bool:
        """Return whether names and geometry suggest strokes of several classes on a canvas of `label`."""
        min_fraction = MIN_SPARSE_FRACTION if self.has_adjacent_classes(label) else 0.5
        return len(self.labels) > 2 and label not in self.names and self.statistics.get_fraction(label) > min_fraction

    def _select_evidence(self, label: int) -> tuple[list[LabelledPatch], int]:
        """Return the sampled patches without the labels that are ignored so far, and the index of `label` in them."""
        lookup = np.array([0, *(index * (key not in self.ignored) for index, key in enumerate(self.pure_labels, 1))])
        patches = [LabelledPatch(planes, lookup.astype(np.uint8)[classes]) for planes, classes in self._patches]
        return patches, self.pure_labels.index(label) + 1

    @cached_property
    def _patches(self) -> list[LabelledPatch]:
        """A sample of the images around all but the most common label, with the indices of `pure_labels` from 1."""
        indices = {label: index for index, label in enumerate(self.pure_labels, 1)}
        minority_labels = sorted(self.pure_labels, key=self.statistics.get_fraction)[:-1]
        patches = []
        for survey, boxes in select_regions(self.surveys, minority_labels, MAX_EVIDENCE_PIXELS)[0].items():
            with self.handle_errors(survey.example), open_example_picture(survey.example, self.options) as picture:
                patches += [patch for _, patch in survey.read_patches(picture, boxes, indices, self.options)]
        return scale_patches(patches) if patches else []

    def describe_label(self, label: int) -> str:
        """Return the start of a sentence about `label`."""
        return f"The value {format_label(label)} covers {self.statistics.get_fraction(label):.1%} of the pixels"

    def iter_blending_notes(self) -> Iterator[str]:
        """Yield a note on the blended labels, if there are any."""
        if self.blended_labels:
            role = "the nearest class" if len(self.labels) == len(self.pure_labels) == 2 else "not annotated"
            yield f"The values {format_labels(sorted(self.blended_labels))} are blended borders, and count as {role}."

    def find_label(self, label: int) -> int:
        """Return the common label that a user's `label` means, as a colour can stand for its palette index."""
        if label in self.statistics.pixel_counts:
            return label
        return next((key for key, colour in self.colours.items() if colour == label), label)
