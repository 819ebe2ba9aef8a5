"""A first pass over the annotations: where their labels lie, and which labels of different files are one class."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count, zip_longest
from typing import Any, NamedTuple

import numpy as np

from ..config.options import ReadOptions
from ..errors import BadImage, Refused
from ..features.partitions import format_failure_reason
from ..images.arrays import to_picture
from ..images.chunk_grid import ChunkGrid, ImageChunk, PixelBox
from ..images.image import ImageHeader, Picture
from ..images.source import ImageSource, open_picture, read_source_header
from .alignment import AmbiguousOrientationError, align_to_header
from .annotations import TRANSPARENT, Alignment, Annotation, AnnotationSource, open_annotation, pair_slices
from .annotations.labels import BLACK, RGB_OFFSET
from .annotations.polygons import MAX_CLASS_CODE, OUTSIDE, number_classes, sample_chunks
from .annotations.statistics import LabelStatistics
from .features import MAX_CELL_SIZE, compute_planes
from .label_evidence import LabelledPatch
from .predictor import read_box
from .volume_examples import VolumeInput, VolumeSlice, select_annotated_slices

MAX_UNSPLIT_PIXELS, MAX_LABELS = 2**20, 2**15
PATCH_GRID = ChunkGrid(768, halo=128, alignment=MAX_CELL_SIZE)  # for images above MAX_UNSPLIT_PIXELS
# Polygons on a larger image are sampled in smaller patches, so that few pixels come from many positions.
MAX_UNSAMPLED_PIXELS, MAX_SAMPLE_PIXELS = 2**25, 2**22  # the latter is what training reads of one such image
SAMPLE_GRID = ChunkGrid(384, halo=64, alignment=MAX_CELL_SIZE)

type ErrorHandler = Callable[[TrainingExample], AbstractContextManager[object]]


class TrainingExample(NamedTuple):
    """An image, as an `ImageSource`, a `VolumeSlice` or in memory, and any annotation for `open_annotation`."""

    name: str
    image: Any
    annotation: Any = None
    group: str = ""
    pages: tuple[int, int] | None = None  # of the image and the annotation, for a slice of a stack


class AnnotatedRegion(NamedTuple):
    """A box of one example, and the stored labels in it."""

    box: PixelBox
    labels: frozenset[int]
    dominant_label: int
    minority_box: PixelBox  # around the pixels of the other labels


@dataclass(eq=False)
class SurveyedExample:
    """An example, and what its annotation holds. All keys are the labels as that annotation stores them.

    Attributes
    ----------
    colours : the label of each palette colour, or {} if there is no palette.
    common_labels : the label that means the same in all annotations.
    class_colours, has_objects : for polygons, the colour of each name, and whether they are objects on a background.
    max_pixels : how many of its pixels training may read.
    scale : the factor by which training resamples the image.
    """

    example: TrainingExample
    header: ImageHeader
    source: AnnotationSource
    alignment: Alignment | None
    is_map: bool
    statistics: LabelStatistics = field(default_factory=LabelStatistics)
    regions: list[AnnotatedRegion] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)
    colours: dict[int, int] = field(default_factory=dict)
    common_labels: dict[int, int] = field(default_factory=dict)
    class_colours: dict[str, tuple[int, int, int]] = field(default_factory=dict)
    has_objects: bool = False
    max_pixels: float = math.inf
    scale: float = 1

    def read_patches(
        self, picture: Picture, boxes: Sequence[PixelBox], class_indices: Mapping[int, int], options: ReadOptions
    ) -> Iterator[tuple[PixelBox, LabelledPatch]]:
        """Yield the unscaled patch of each of `boxes` that has a class. `class_indices` is keyed by common label."""

        def match_labels(labels: list[int]) -> list[int]:
            return [class_indices.get(self.common_labels.get(label, TRANSPARENT), 0) for label in labels]

        with open_example_annotation(self.example, options) as stored_annotation:
            annotation = replace(stored_annotation, alignment=self.alignment)
            for box in boxes:
                if box.intersect(PixelBox(picture.rows, picture.columns)).pixel_count:
                    planes = compute_planes(read_box(picture, box))
                    if (classes := annotation.read_indices(box, match_labels)[0] * ~np.isnan(planes[0])).any():
                        yield box, LabelledPatch(planes, classes)


@contextmanager
def refuse_on_error(example: TrainingExample) -> Iterator[None]:
    """Convert any error in reading `example` to `Refused`."""
    try:
        yield
    except Refused:
        raise
    except Exception as error:  # each decoder has its own errors
        raise Refused(f"Cannot train on {example.name}: {format_failure_reason(error)}.") from None


def open_example_picture(example: TrainingExample, options: ReadOptions) -> AbstractContextManager[Picture]:
    """Open the picture of `example`."""
    if isinstance(example.image, VolumeSlice):
        return nullcontext(example.image.get_picture())
    if not isinstance(example.image, ImageSource):
        return nullcontext(to_picture(example.image, options))
    return open_picture(example.image, replace(options, page=example.pages[0]) if example.pages else options)


def open_example_annotation(example: TrainingExample, options: ReadOptions) -> AbstractContextManager[Annotation]:
    """Open the annotation of `example`, which is not yet aligned."""
    if isinstance(example.image, VolumeSlice):
        return example.image.volume.open().open_annotation(example.image.slice_index)
    has_polygons = isinstance(example.annotation, AnnotationSource) and example.annotation.has_polygons
    header = read_example_header(example, options) if has_polygons else None
    return open_annotation(example.annotation, example.pages[1] if example.pages else options.page, header=header)


def read_example_header(example: TrainingExample, options: ReadOptions) -> ImageHeader:
    """Return the header of the image of `example`, with the pixel size and resolution of `options`."""
    if isinstance(example.image, VolumeSlice):
        return example.image.header.slice_header
    if isinstance(example.image, ImageSource):
        return read_source_header(example.image, example.pages[0] if example.pages else options.page, options)
    picture = to_picture(example.image, options)
    return picture.image.header if picture.image else ImageHeader(*picture.image_shape)


def split_slices(example: TrainingExample, options: ReadOptions, example_count: int) -> list[TrainingExample]:
    """Return an example for each slice if `example` is a stack and no page is selected, and otherwise `example`.

    Of a volume, it returns annotated slices, whose number is limited by the `example_count` of all volumes.
    """
    if options.volumes:
        volume = VolumeInput(example.image, options, example.annotation)
        return [build_slice_example(example, item) for item in select_annotated_slices(volume, example_count)]
    if options.page is not None or not isinstance(example.image, ImageSource):
        return [example]
    source = example.annotation if isinstance(example.annotation, AnnotationSource) else None
    return [
        example._replace(name=f"{example.name}, page {pages[0]}", group=example.group or example.name, pages=pages)
        for pages in pair_slices(example.image, source, "annotation").items()
    ] or [example]


def build_slice_example(example: TrainingExample, volume_slice: VolumeSlice) -> TrainingExample:
    """Return the example of one slice of the volume `example`. All its slices share a group."""
    name = f"{example.name}, slice {volume_slice.slice_index}"
    return example._replace(name=name, image=volume_slice, group=example.group or example.name)


def survey_examples(
    examples: Sequence[TrainingExample], options: ReadOptions, handle_errors: ErrorHandler
) -> list[SurveyedExample]:
    """Read the annotations of `examples`, each within `handle_errors`. Blank slices of a stack are left out."""
    surveys: dict[int, SurveyedExample] = {}
    ambiguous_indices = []
    for index, example in enumerate(examples):
        with handle_errors(example):
            try:
                surveys[index] = _survey_example(example, options)
            except AmbiguousOrientationError:
                ambiguous_indices.append(index)
    orientation = get_common_orientation(surveys.values())
    for index in ambiguous_indices:
        with handle_errors(examples[index]):
            surveys[index] = _survey_example(examples[index], options, orientation)
    selected = [survey for _, survey in sorted(surveys.items()) if not _is_blank_slice(survey)]
    _shift_names(selected)
    return selected


def get_common_orientation(surveys: Collection[SurveyedExample]) -> str | None:
    """Return the orientation of all `surveys` that have one, as the annotations of one tool do, or else None."""
    orientations = {survey.source.orientation for survey in surveys} - {None}
    return orientations.pop() if len(orientations) == 1 else None


def _is_blank_slice(survey: SurveyedExample) -> bool:
    return bool(survey.example.pages) and survey.statistics.pixel_counts.keys() <= {0, TRANSPARENT}


def _survey_example(example: TrainingExample, options: ReadOptions, orientation: str | None = None) -> SurveyedExample:
    header = read_example_header(example, options)
    row_count = header.compute_crop_window(options)[0].stop
    with open_example_annotation(example, options) as annotation:
        if orientation:
            annotation = replace(annotation, source=annotation.source._replace(orientation=orientation))
        annotation = align_to_header(annotation, header, row_count, partial(open_example_picture, example, options))
        survey = SurveyedExample(example, header, annotation.source, annotation.alignment, annotation.is_map)
        extent = PixelBox.from_shape(annotation.shape)
        is_large = extent.pixel_count > MAX_UNSPLIT_PIXELS
        if polygons := annotation.polygons:
            survey.class_colours, survey.has_objects = polygons.colours, polygons.has_objects
        if polygons and extent.pixel_count > MAX_UNSAMPLED_PIXELS:
            chunks = sample_chunks(polygons, SAMPLE_GRID.split_image(extent.shape))
            survey.max_pixels = MAX_SAMPLE_PIXELS
        else:
            chunks = PATCH_GRID.split_image(extent.shape) if is_large else [ImageChunk(extent, extent)]
        for core, padded in chunks:
            labels = annotation.read_labels(core)
            statistics = LabelStatistics.from_labels(labels)
            survey.statistics.add(statistics)
            if len(survey.statistics.pixel_counts) > MAX_LABELS:
                raise BadImage(f"the annotation has over {MAX_LABELS:,} colours or values, so it is no label image")
            ((dominant_label, _),) = statistics.pixel_counts.most_common(1)
            minority_box = _find_bounding_box(labels != dominant_label, core, extent) if is_large else core
            survey.regions.append(
                AnnotatedRegion(padded, frozenset(statistics.pixel_counts), dominant_label, minority_box)
            )
    for label in survey.statistics.pixel_counts.keys() - {TRANSPARENT}:
        if name := annotation.get_name(label):
            survey.names[label] = name
        if annotation.palette is not None:
            survey.colours[label] = annotation.get_colour(label)
    return survey


def _find_bounding_box(is_selected: np.ndarray, box: PixelBox, extent: PixelBox) -> PixelBox:
    """Return the bounding box of `is_selected`, which covers `box`, with PATCH_GRID's halo."""
    if not is_selected.any():
        return box
    rows, columns = (np.flatnonzero(is_selected.any(axis)).tolist() for axis in (1, 0))
    bounds = box.rows[rows[0] : rows[-1] + 1], box.columns[columns[0] : columns[-1] + 1]
    return PixelBox(*map(PATCH_GRID.add_halo, bounds, extent, strict=True))


def _shift_names(surveys: Sequence[SurveyedExample]) -> None:
    """Count a list of names without a background from 1, unless the values are 0 and up to its last line from 0."""
    labels = set[int]().union(*(survey.statistics.pixel_counts for survey in surveys))
    for survey in (survey for survey in surveys if survey.source.may_count_from_one):
        name_count = len(survey.source.names)
        if name_count < 2 or name_count in labels or not {0, name_count - 1} <= labels:
            names = tuple((label + 1, name) for label, name in survey.source.names)
            survey.source = survey.source._replace(names=names)
            survey.names = {label: name for label, name in names if label in survey.statistics.pixel_counts}


def are_polygons(surveys: Sequence[SurveyedExample]) -> bool:
    """Return whether all `surveys` are of polygons, whose labels need no interpretation but for the outside."""
    return all(survey.source.has_polygons for survey in surveys)


def unify_labels(surveys: Sequence[SurveyedExample]) -> None:
    """Set the `common_labels` of `surveys`. A class is identified by its name, else its colour, else its value."""
    if are_polygons(surveys):
        labels_by_name = number_classes(name for survey in surveys for name in survey.names.values())
        outside_label = MAX_CLASS_CODE + 1 if OUTSIDE in labels_by_name.values() else OUTSIDE
        for survey in surveys:
            labels = {OUTSIDE: outside_label} | {label: labels_by_name[name] for label, name in survey.names.items()}
            survey.common_labels = {label: labels.get(label, label) for label in survey.statistics.pixel_counts}
        return
    uses_colours = _are_colours_classes(surveys)
    labels_by_name = {}
    for survey in surveys:
        survey.common_labels = {label: label for label in survey.statistics.pixel_counts}
        survey.common_labels |= survey.colours if uses_colours else {}
    used_labels = {label for survey in surveys for label in survey.common_labels.values()}
    free_labels = (label for label in count(1) if label not in used_labels)
    for survey in surveys:
        for label, name in sorted(survey.names.items()):
            if name not in labels_by_name:
                is_taken = survey.common_labels[label] in labels_by_name.values()
                labels_by_name[name] = next(free_labels) if is_taken else survey.common_labels[label]
            survey.common_labels[label] = labels_by_name[name]


def _are_colours_classes(surveys: Sequence[SurveyedExample]) -> bool:
    """Return whether palette colours recur at other indices, or in the annotations that have no palette."""
    palettes = [survey.colours for survey in surveys if len({*survey.colours.values()}) == len(survey.colours)]
    entries = {entry for palette in palettes for entry in palette.items()}
    colours = {colour for _, colour in entries}
    direct_labels = {label for survey in surveys if not survey.colours for label in survey.statistics.pixel_counts}
    has_rgb = max(direct_labels, default=0) >= RGB_OFFSET
    return len(colours) < len(entries) or has_rgb or bool(colours & direct_labels - {BLACK})


def select_regions(
    surveys: Sequence[SurveyedExample], labels: Collection[int], max_pixels: int
) -> tuple[dict[SurveyedExample, list[PixelBox]], int]:
    """Return the boxes to read for the common `labels`, by example, and how many boxes `max_pixels` excludes.

    They are drawn round-robin by label, and each label gets at least one.
    """
    regions = list[tuple[SurveyedExample, PixelBox, set[int]]]()
    for survey in surveys:
        for region in survey.regions:
            if region_labels := {survey.common_labels[label] for label in region.labels}.intersection(labels):
                is_dense = survey.common_labels[region.dominant_label] in labels
                regions.append((survey, region.box if is_dense else region.minority_box, region_labels))
    shuffled = np.random.default_rng(0).permutation(len(regions)).tolist()
    queues = [[index for index in shuffled if label in regions[index][2]] for label in sorted(labels)]
    selected, pixel_count, survey_pixel_counts = set[int](), 0, Counter[SurveyedExample]()
    for position, index in enumerate(chain.from_iterable(zip_longest(*queues))):
        if index is None or index in selected:
            continue
        survey, box, _ = regions[index]
        if position < len(queues) or (pixel_count < max_pixels and survey_pixel_counts[survey] < survey.max_pixels):
            selected.add(index)
            pixel_count += math.ceil(box.pixel_count * survey.scale**2)
            survey_pixel_counts[survey] += box.pixel_count
    boxes: dict[SurveyedExample, list[PixelBox]] = {}
    for survey, box, _ in map(regions.__getitem__, sorted(selected)):
        boxes.setdefault(survey, []).append(box)
    return boxes, len(regions) - len(selected)
