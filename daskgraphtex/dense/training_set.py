"""The training set: the classes that the annotations hold, and the annotated patches of the images."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import numpy as np
import PIL.Image

from ..config.options import ReadOptions
from ..errors import Refused
from ..evaluation.units import merge_units
from ..features.duplicates import find_image_sets, find_poses
from ..formatting import format_count, format_list
from ..images.arrays import to_picture
from ..images.chunk_grid import PixelBox
from ..images.fingerprint import LANDMARKS_DTYPE, compute_fingerprints, compute_landmarks, compute_sketch
from ..images.resampling import is_same_size
from .annotations import Legend
from .differences import select_planes, split_planes
from .features import CELL_SIZE, MAX_CELL_SIZE, IntensityScaling, pad_to_multiple
from .label_evidence import LabelledPatch, find_contradictions
from .label_survey import (
    SurveyedExample,
    TrainingExample,
    open_example_picture,
    refuse_on_error,
    select_regions,
    split_slices,
    survey_examples,
)
from .resampling import MAX_ZOOM, resample_planes
from .training_classes import decide_classes
from .volume_examples import VolumeSlice, compute_median_spacing

MAX_TRAINING_PIXELS = 12 * 2**20


@dataclass(frozen=True)
class TrainingPatch:
    """A rectangle of a training image, with its annotation."""

    planes: np.ndarray  # (plane, y, x)
    classes: np.ndarray  # class indices; 0 where a pixel is not annotated, or is masked
    image_index: int = 0
    origin: tuple[int, int] = (0, 0)  # (y, x) in that image
    group: int = 0  # an image, its duplicates, its scene and its group are held out together
    pose: np.ndarray = field(default_factory=lambda: np.eye(3, dtype=int))  # from the image's (y, x, 1) to the scene's
    slice_index: int = 0  # in a volume

    @property
    def is_sparse(self) -> bool:
        """Whether under half of the unmasked pixels are annotated, as with strokes."""
        return bool(2 * np.count_nonzero(self.classes) < np.count_nonzero(~np.isnan(self.planes[0])))

    def compute_cell_indices(self) -> np.ndarray:
        """Return the row-major index of each pixel's cell."""
        height, width = self.classes.shape
        return (np.arange(height) // CELL_SIZE * (width // CELL_SIZE))[:, None] + np.arange(width) // CELL_SIZE

    def count_cell_pixels(self, class_count: int) -> np.ndarray:
        """Return float32 (cell, class): the number of annotated pixels."""
        bins = (self.compute_cell_indices() * (class_count + 1) + self.classes).ravel()
        counts = np.bincount(bins, minlength=len(bins) // CELL_SIZE**2 * (class_count + 1))
        return counts.reshape(-1, class_count + 1)[:, 1:].astype(np.float32)


def find_classes(patches: Iterable[TrainingPatch]) -> set[int]:
    """Return the class indices that occur in `patches`."""
    return {int(index) for patch in patches for index in np.flatnonzero(np.bincount(patch.classes.ravel()))} - {0}


def sample_cells(counts: np.ndarray, class_weights: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `size` cell indices in proportion to `counts @ class_weights`. Stratification avoids needless repeats."""
    cumulative = np.cumsum(counts @ class_weights, dtype=np.float64)
    positions = np.arange(size) + rng.uniform(1e-6, 1, size)
    return np.searchsorted(cumulative, positions * (cumulative[-1] / size * (1 - 1e-12)))


class _LoadedImage(NamedTuple):
    """The unscaled patches of one example, and what is needed to find its duplicates and overlaps."""

    name: str
    patches: list[TrainingPatch]
    group: str
    bit_depth: int
    landmarks: np.ndarray


@dataclass
class TrainingSet:
    """Scaled patches, padded to whole cells, with their classes."""

    patches: list[TrainingPatch]
    legend: Legend
    scaling: IntensityScaling
    bit_depths: list[int]
    notes: list[str]
    canvas_warning: str  # if a class may be the blank canvas
    pixel_size: float | None = None  # of the patches, in metres, if the images state one
    slice_spacing: float | None = None  # in those pixels, if the patches are slices of volumes

    @classmethod
    def from_examples(
        cls,
        examples: list[TrainingExample],
        options: ReadOptions,
        ignore_label: int | Literal["auto"] | None,
        names: Mapping[int, str],
    ) -> Self:
        """Read all annotations, and then only those regions of the images that are selected for training."""
        slices = []
        for example in examples:
            with refuse_on_error(example):
                slices += split_slices(example, options, len(examples))
        surveys = survey_examples(slices, options, refuse_on_error)
        legend, label_indices, notes, canvas_warning = decide_classes(surveys, options, ignore_label, names)
        pixel_size = _set_scales(surveys, options.resolution_metres if options.volumes else None)
        slice_spacing = compute_median_spacing([example.image for example in slices if options.volumes], pixel_size)
        notes += _describe_geometry(surveys, pixel_size)
        boxes, omitted_count = select_regions(surveys, legend.labels, MAX_TRAINING_PIXELS)
        if omitted_count:
            count = sum(map(len, boxes.values()))
            notes.append(f"Training on {count} of the {count + omitted_count} annotated images or tiles.")

        images = list(_load_images(boxes, label_indices, options, pixel_size, slice_spacing))
        patches = [replace(patch, image_index=index) for index, image in enumerate(images) for patch in image.patches]
        class_indices = find_classes(patches)
        if masked_names := [name for index, name in enumerate(legend.names, 1) if index not in class_indices]:
            subject = f"Classes {format_list(masked_names)} are" if masked_names[1:] else f"Class {masked_names[0]} is"
            raise Refused(f"{subject} annotated only where the image is masked or cropped. Annotate unmasked pixels.")
        all_planes = (split_planes(patch.planes)[0] for patch in patches)
        grey_count = sum(len(planes) == 1 for planes in all_planes)
        if 0 < grey_count < len(patches):
            notes.append("Some images are grey, so colour is not used.")
        uses_colour = not grey_count and any((np.abs(patch.planes[1:3]) > 0).any() for patch in patches)
        plane_count = 3 if uses_colour else 1
        scaling = IntensityScaling.fit([patch.planes[:plane_count] for patch in patches])

        scene_ids, poses = find_poses(np.concatenate([image.landmarks for image in images]))
        if overlap_count := int((np.bincount(scene_ids)[scene_ids] > 1).sum()):
            notes.append(f"{overlap_count} images overlap another. No held-out pixel is among the training pixels.")
        groups = _assign_groups(images, scene_ids)
        for index, patch in enumerate(patches):
            planes = scaling.transform(select_planes(patch.planes, plane_count))
            classes = pad_to_multiple(patch.classes, MAX_CELL_SIZE, 0)
            group, pose = groups[patch.image_index], poses[patch.image_index] @ patch.pose
            patches[index] = replace(patch, planes=planes, classes=classes, group=group, pose=pose)
        notes += () if options.volumes else _describe_contradictions(images, patches, legend)
        bit_depths = sorted({image.bit_depth for image in images})
        return cls(patches, legend, scaling, bit_depths, notes, canvas_warning, pixel_size, slice_spacing)


def _set_scales(surveys: Sequence[SurveyedExample], resolution: float | None) -> float | None:
    """Return `resolution`, or the median pixel size of `surveys`. Set the `scale` of those that state another."""
    sizes = {survey: survey.header.pixel_size.side for survey in surveys if survey.header.pixel_size}
    if not sizes:
        return None
    pixel_size = resolution or float(np.median(list(sizes.values())))
    for survey, size in sizes.items():
        if size > MAX_ZOOM * pixel_size:
            raise Refused(
                f"Cannot train on {survey.example.name}: its pixels measure {size:.3g} m, over {MAX_ZOOM} times "
                f"the median of {pixel_size:.3g} m. Correct its pixel size, or leave it out with --exclude."
            )
        survey.scale = 1 if is_same_size(size, pixel_size) else size / pixel_size
    return pixel_size


def _describe_geometry(surveys: Sequence[SurveyedExample], pixel_size: float | None) -> Iterator[str]:
    """Yield a note for each way in which annotations were aligned or images resampled."""
    aligned_surveys = [survey for survey in surveys if survey.alignment]
    if names := [survey.example.name for survey in aligned_surveys if _is_registered(survey)]:
        yield f"Aligned the annotations of {format_list(names)} by their georeferencing or pixel size."
    if names := [survey.example.name for survey in aligned_surveys if survey.source.orientation == "stored"]:
        yield f"The annotations of {format_list(names)} were made without the EXIF orientation, which is now applied."
    if names := [survey.example.name for survey in surveys if survey.scale != 1]:
        count = format_count(len(names), "image")
        yield f"Resampled {count} to the median pixel size of {pixel_size:.3g} m: {format_list(names)}."


def _is_registered(survey: SurveyedExample) -> bool:
    """Return whether the alignment of `survey` is due neither to an EXIF orientation nor to --resolution."""
    return survey.source.orientation != "stored" and not survey.header.native


def _describe_contradictions(
    images: Sequence[_LoadedImage], patches: Sequence[TrainingPatch], legend: Legend
) -> Iterator[str]:
    """Yield a warning for each of `images` whose labels contradict those of the others."""
    if len(images) < 2:
        return
    images_patches: list[list[LabelledPatch]] = [[] for _ in images]
    for patch in patches:
        images_patches[patch.image_index].append(LabelledPatch(patch.planes, patch.classes))
    for index, matches in find_contradictions(images_patches).items():
        pairs = (
            f"its {legend.names[first - 1]} looks like their {legend.names[second - 1]}"
            for first, second in matches.items()
        )
        yield (
            f"The labels of {images[index].name} contradict those of the other images: {format_list(pairs)}. "
            "Correct its annotation, or leave it out with --exclude."
        )


def _load_images(
    boxes: Mapping[SurveyedExample, list[PixelBox]],
    label_indices: Mapping[int, int],
    options: ReadOptions,
    pixel_size: float | None,
    slice_spacing: float | None,
) -> Iterator[_LoadedImage]:
    """Read the `boxes` of each example, and yield those that have an annotated, unmasked pixel in them."""
    for survey, example_boxes in boxes.items():
        example = survey.example
        with refuse_on_error(example), open_example_picture(example, options) as picture:
            crop_pose = np.array([[1, 0, -picture.rows.start], [0, 1, -picture.columns.start], [0, 0, 1]])
            volume_slice = example.image if isinstance(example.image, VolumeSlice) else None
            source = volume_slice.get_picture(pixel_size, slice_spacing) if volume_slice else picture
            slice_index = volume_slice.slice_index if volume_slice else 0
            patches = [
                _resample_patch(
                    TrainingPatch(*patch, origin=box.origin, pose=crop_pose, slice_index=slice_index), survey.scale
                )
                for box, patch in survey.read_patches(source, example_boxes, label_indices, options)
            ]
            if patches := [patch for patch in patches if patch.classes.any()]:
                can_overlap = len(boxes) > 1 and not volume_slice
                landmarks = compute_landmarks(picture) if can_overlap else np.zeros(1, LANDMARKS_DTYPE)
                yield _LoadedImage(example.name, patches, example.group or example.name, picture.bits, landmarks)


def _resample_patch(patch: TrainingPatch, scale: float) -> TrainingPatch:
    """Return `patch` with `scale` times as many pixels on each side."""
    if scale == 1:
        return patch
    size = max(round(scale * patch.classes.shape[1]), 1), max(round(scale * patch.classes.shape[0]), 1)
    planes = resample_planes(patch.planes, (size[1], size[0]))
    classes = np.asarray(PIL.Image.fromarray(patch.classes).resize(size, PIL.Image.Resampling.NEAREST))
    pose, (top, left) = patch.pose.copy(), patch.origin
    pose[:2, 2] = np.rint(scale * pose[:2, 2])
    origin = round(scale * top), round(scale * left)
    return replace(patch, planes=planes, classes=classes * ~np.isnan(planes[0]), origin=origin, pose=pose)


def _assign_groups(images: list[_LoadedImage], scene_ids: np.ndarray) -> list[int]:
    """Return an id for each image, which it shares with its group, its scene and its duplicates."""
    if len(images) == 1:
        return [0]
    options = ReadOptions(float_white=255)
    sketches = [compute_sketch(to_picture(image.patches[0].planes[0], options)) for image in images]
    fingerprints, min_sides = compute_fingerprints(sketches), np.array([sketch.min_side for sketch in sketches])
    outlines = np.ascontiguousarray(fingerprints["outline"])
    duplicate_ids = find_image_sets(outlines, min_sides, fingerprints["detail"].__getitem__).near_duplicates
    group_names = np.array([image.group for image in images], object)
    return merge_units(merge_units(scene_ids, duplicate_ids), group_names).tolist()
