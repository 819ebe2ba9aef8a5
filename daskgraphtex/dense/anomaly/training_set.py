"""Reading good images within a fixed budget: their working scale, their features, and the groups to hold out."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Literal, NamedTuple, Self

import numpy as np

from ...config.options import ReadOptions
from ...descriptors.networks.patches import PatchFeatures
from ...errors import BadImage, EmptyMaskError, Refused
from ...evaluation.units import merge_units
from ...features.duplicates import find_image_sets, find_poses
from ...features.partitions import format_failure_reason
from ...formatting import format_count, format_list
from ...images import fingerprint
from ...images.chunk_grid import ChunkGrid, PixelBox
from ...images.image import Picture, split_rows
from ...progress import track_progress
from ..differences import DIFFERENCE_COUNT, split_planes
from ..features import compute_planes
from ..label_survey import TrainingExample, open_example_picture
from ..predictor import read_box
from ..resampling import resample_picture
from ..volume_examples import VolumeSlice
from .cells import (
    CELL_SIZE,
    CONTEXT_CELL_SIZE,
    CellFeatures,
    FeatureExtractor,
    compute_regions,
    merge_differences,
    reduce_planes,
)
from .grids import gather_cells
from .heads import CellRows
from .synthesis import CROP_SIZE, synthesize_rows

# All sizes are in working pixels.
MAX_TOTAL_PIXELS, MAX_IMAGE_COUNT = 80 * 2**20, 2000
MAX_UNSPLIT_PIXELS, WINDOW_SIZE = 6 * 2**20, 1024  # a larger image is sampled in windows
MAX_SYNTHETIC_PIXELS, MAX_SYNTHETIC_RATIO = 150 * CROP_SIZE**2, 8  # the ratio is to the good pixels
PROBE_COUNT, PROBE_SIZE = 12, 1024
MIN_REDUCED_SIDE, MIN_RETAINED_VARIANCE = 384, 0.5
MIN_SIDE = 2 * CELL_SIZE
MIN_SUPPORT = 0.3  # of a region that is trained on
READ_PIXELS = 2**22
MAX_GROUP_SHARE = 0.75

type BackboneFactory = Callable[[int], PatchFeatures]  # from the number of working pixels to train on


@dataclass(frozen=True)
class TrainingWindow:
    """A good image, or a part of a large one. Its `features` are stored as float16."""

    image_index: int
    box: PixelBox
    features: CellFeatures
    region_rows: np.ndarray  # the unmasked cells of `compute_regions`, as (cell, feature)
    synthetic_rows: CellRows | None

    def load_features(self) -> CellFeatures:
        """Return the features as float32."""
        return self.features.convert(lambda grid: grid.astype(np.float32))


class _ImageSummary(NamedTuple):
    """What is needed to find an image's duplicates and overlaps."""

    source: TrainingExample
    shape: tuple[int, int]
    bit_depth: int
    sketch: fingerprint.Sketch
    landmarks: np.ndarray


@dataclass
class GoodImageSet:
    """The windows that were read from good images.

    Attributes
    ----------
    names, shapes : of the images that were read, by `TrainingWindow.image_index`.
    groups : for each window, an id that it shares with those that must be held out with it.
    copies : for each window, an id that it shares with its duplicates.
    """

    extractor: FeatureExtractor
    windows: list[TrainingWindow]
    names: list[str]
    shapes: list[tuple[int, int]]
    groups: np.ndarray
    copies: np.ndarray
    bit_depths: list[int]
    is_masked: bool
    notes: list[str]

    @classmethod
    def from_images(
        cls,
        images: Sequence[TrainingExample],
        options: ReadOptions,
        create_backbone: BackboneFactory | None,
        pixel_size: float | None = None,
        slice_spacing: float | None = None,
    ) -> Self:
        """Read `images` in a random order, until MAX_TOTAL_PIXELS or MAX_IMAGE_COUNT is reached.

        The slices of volumes have a `slice_spacing`, in pixels of `pixel_size`. They are within those limits, and are
        read in order, so that each volume is opened once.
        """
        order = range(len(images)) if slice_spacing else np.random.default_rng(0).permutation(len(images)).tolist()
        reader = _Reader([images[index] for index in order[:MAX_IMAGE_COUNT]], options, pixel_size, slice_spacing)
        extractor, windows, summaries = reader.read_all(create_backbone)
        notes = reader.list_failures()
        if len(windows) < 2:
            raise Refused(" ".join(["A threshold needs at least two good images.", *notes]))
        if extractor.image_plane_count == 1 and any(image.sketch.has_colour for image in summaries):
            notes.append("Some images are grey, so colour is not used.")
        if (unread_count := len(images) - len(summaries) - len(reader.failures)) > 0:
            notes.append(f"Training on a random {len(summaries)} images, and not on the other {unread_count}.")
        groups, copies = _assign_groups(summaries, windows, notes)
        names, shapes = [image.source.name for image in summaries], [image.shape for image in summaries]
        bit_depths = sorted({image.bit_depth for image in summaries})
        is_masked = any(image.sketch.is_masked for image in summaries)
        return cls(extractor, windows, names, shapes, groups, copies, bit_depths, is_masked, notes)


class _GreyImageError(Exception):
    """An image is grey, although all the probed ones were in colour."""


@dataclass
class _Reader:
    """Reads `images`, and records the reason for each that fails."""

    images: list[TrainingExample]
    options: ReadOptions
    pixel_size: float | None
    slice_spacing: float | None
    failures: dict[int, str] = field(default_factory=dict)  # by index in `images`

    def read_all(
        self, create_backbone: BackboneFactory | None
    ) -> tuple[FeatureExtractor, list[TrainingWindow], list[_ImageSummary]]:
        """Choose the features from the first images, and then compute them for as many as the budget allows."""
        if not (probes := list(islice(self._iter_probes(), PROBE_COUNT))):
            raise Refused(f"No image can be trained on. {' '.join(self.list_failures())}")
        shapes, all_planes = [shape for shape, _ in probes], [planes for _, planes in probes]
        reduction = choose_reduction(shapes, all_planes)
        image_pixel_count = int(np.mean(np.prod(shapes, axis=1))) // reduction**2
        pixel_count = min(image_pixel_count * len(self.images), MAX_TOTAL_PIXELS)
        uses_colour = all(len(split_planes(planes)[0]) == 3 for planes in all_planes)
        uses_colour = uses_colour and any((np.abs(planes[1:3]) > 0).any() for planes in all_planes)

        def read_with(plane_count: int) -> tuple[FeatureExtractor, list[TrainingWindow], list[_ImageSummary]]:
            extractor = FeatureExtractor.fit(
                [merge_differences(planes, plane_count) for planes in all_planes], reduction
            )
            extractor = replace(extractor, backbone=create_backbone and create_backbone(pixel_count))
            return extractor, *self._read_windows(extractor, pixel_count)

        try:
            return read_with(3 if uses_colour else 1)
        except _GreyImageError:
            return read_with(1)

    def list_failures(self) -> list[str]:
        """Return a note on the images that could not be read, if there are any."""
        reasons = sorted(f"{self.images[index].name} ({reason})" for index, reason in self.failures.items())
        return [f"Skipped {format_count(len(reasons), 'image')}: {format_list(reasons, 3)}."] if reasons else []

    def _map_pictures[T](self, function: Callable[[TrainingExample, Picture], T]) -> Iterator[T]:
        """Yield the result of `function` for each image on which it succeeds."""
        for index, source in enumerate(self.images):
            try:
                with open_example_picture(source, self.options) as picture:
                    if min(picture.height, picture.width) < MIN_SIDE:
                        raise BadImage(f"it is {picture.width}×{picture.height}, and the minimum side is {MIN_SIDE}")
                    result = function(source, picture)
            except Refused, _GreyImageError, MemoryError:
                raise
            except Exception as error:  # each decoder has its own errors
                self.failures[index] = format_failure_reason(error)
            else:
                yield result

    def _add_differences(self, source: TrainingExample, picture: Picture) -> Picture:
        """Return `picture`; or if `source` is a slice of a volume, that with its differences, at `pixel_size`."""
        if not isinstance(source.image, VolumeSlice):
            return picture
        picture = source.image.get_picture(self.pixel_size, self.slice_spacing)
        return resample_picture(picture, source.image.header.slice_header.pixel_size, self.pixel_size)

    def _iter_probes(self) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
        """Yield each image's size, and the planes of its first unmasked window, from the centre outwards."""

        def read_probe(source: TrainingExample, picture: Picture) -> tuple[tuple[int, int], np.ndarray]:
            picture = self._add_differences(source, picture)
            boxes = _split_picture(picture, PROBE_SIZE)
            for box in boxes[len(boxes) // 2 :] + boxes[: len(boxes) // 2]:
                if not np.isnan(planes := compute_planes(read_box(picture, box))).all():
                    return (picture.height, picture.width), planes
            raise EmptyMaskError("every pixel is masked out")

        return self._map_pictures(read_probe)

    def _read_windows(
        self, extractor: FeatureExtractor, expected_pixel_count: int
    ) -> tuple[list[TrainingWindow], list[_ImageSummary]]:
        rng, windows, summaries = np.random.default_rng(0), list[TrainingWindow](), list[_ImageSummary]()
        synthetic_ratio = min(MAX_SYNTHETIC_PIXELS / expected_pixel_count, MAX_SYNTHETIC_RATIO)
        max_window_count = max(MAX_TOTAL_PIXELS // WINDOW_SIZE**2 // len(self.images), 1)

        def read_image(source: TrainingExample, picture: Picture) -> tuple[list[TrainingWindow], _ImageSummary]:
            full_picture = self._add_differences(source, picture)
            boxes = _list_boxes(full_picture, extractor.reduction, is_only_image=len(self.images) == 1)
            all_planes = ((box, _read_planes(full_picture, box, extractor)) for box in _shuffle(boxes, rng))
            image_windows, unmasked = [], ((box, planes) for box, planes in all_planes if not np.isnan(planes).all())
            for box, planes in islice(unmasked, max_window_count):
                features = extractor.compute_features(planes)
                crop_pixel_count = math.prod(min(side, CROP_SIZE) for side in planes.shape[1:])
                crop_count = int(synthetic_ratio * planes[0].size / crop_pixel_count + rng.random())
                rows = synthesize_rows(planes, features, crop_count, rng) if crop_count else None
                regions, support = compute_regions(features.residual, features.weights)
                region_rows = gather_cells(regions, np.flatnonzero(support >= min(support.max(), MIN_SUPPORT)))
                stored = features.convert(_to_float16)
                image_windows.append(TrainingWindow(len(summaries), box, stored, region_rows, rows))
            sketch, landmarks = fingerprint.compute_sketch(picture), fingerprint.compute_landmarks(picture)
            return image_windows, _ImageSummary(source, full_picture.image_shape, picture.bits, sketch, landmarks)

        pixel_count = 0
        with track_progress(len(self.images)) as advance:
            for image_windows, summary in self._map_pictures(read_image):
                windows += image_windows
                summaries.append(summary)
                pixel_count += CELL_SIZE**2 * sum(window.features.weights.size for window in image_windows)
                advance(1)
                if pixel_count >= MAX_TOTAL_PIXELS:
                    break
        return windows, summaries


def choose_reduction(shapes: Sequence[tuple[int, int]], images: Sequence[np.ndarray]) -> Literal[1, 2]:
    """Return 2 if images of `shapes` are large, and the planes in `images` keep most of their variance when halved.

    It is never more, since a line that is 3 pixels wide still fills a pixel of the halved image.
    """
    if np.median(np.min(shapes, axis=1)) < 2 * MIN_REDUCED_SIDE:
        return 1
    retained = [(np.nanvar(reduce_planes(planes[:1], 2)) + 1e-6) / (np.nanvar(planes[0]) + 1e-6) for planes in images]
    return 2 if np.median(retained) >= MIN_RETAINED_VARIANCE else 1


def _shuffle[T](items: Sequence[T], rng: np.random.Generator) -> list[T]:
    return [items[index] for index in rng.permutation(len(items))]


def _split_picture(picture: Picture, max_side: int) -> list[PixelBox]:
    """Split `picture` into boxes of nearly equal size, in the coordinates of its file."""
    spans = []
    for extent in (picture.rows, picture.columns):
        spans.append(ChunkGrid(math.ceil(len(extent) / math.ceil(len(extent) / max_side))).split_axis(extent))
    return [PixelBox(rows, columns) for rows in spans[0] for columns in spans[1]]


def _list_boxes(picture: Picture, reduction: int, is_only_image: bool) -> list[PixelBox]:
    """Return the whole image, or the windows of a large one. An only image is split, so that parts can be held out."""
    image_box, max_side = PixelBox.from_shape(picture.image_shape), WINDOW_SIZE * reduction
    if is_only_image:
        return _split_picture(picture, min(max_side, math.ceil(math.sqrt(picture.size) / 2)))
    is_large = image_box.pixel_count > MAX_UNSPLIT_PIXELS * reduction**2
    return _split_picture(picture, max_side) if is_large else [image_box]


def _read_planes(picture: Picture, box: PixelBox, extractor: FeatureExtractor) -> np.ndarray:
    """Return the working planes of `box`. It is read in bands, as deep pixels take 16 times the memory of these."""
    bands = []
    for rows in split_rows(box.rows, len(box.columns), READ_PIXELS, CONTEXT_CELL_SIZE * extractor.reduction):
        strip = read_box(picture, PixelBox(range(rows.start, rows.stop), box.columns))
        if strip.inside is not None and not strip.inside.any():  # it may have one channel
            channel_count = extractor.image_plane_count + DIFFERENCE_COUNT * extractor.has_differences
            strip = strip._replace(pixels=np.zeros((*strip.inside.shape, channel_count), np.uint8))
        elif len(split_planes(strip.pixels.T)[0]) < extractor.image_plane_count:
            raise _GreyImageError
        bands.append(extractor.compute_working_planes(strip))
    return np.concatenate(bands, axis=1)


def _to_float16(grid: np.ndarray) -> np.ndarray:
    return grid.clip(np.finfo(np.float16).min, np.finfo(np.float16).max).astype(np.float16)


def _assign_groups(
    images: Sequence[_ImageSummary], windows: Sequence[TrainingWindow], notes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each window's group and its set of copies.

    A link that would put over MAX_GROUP_SHARE of the windows in one group is ignored, with a note, since too few would
    remain to train on. Distinct aligned parts can be linked in that way.
    """
    fingerprints = fingerprint.compute_fingerprints([image.sketch for image in images])
    outlines, min_sides = np.ascontiguousarray(fingerprints["outline"]), np.array([i.sketch.min_side for i in images])
    duplicates, lookalikes = find_image_sets(outlines, min_sides, fingerprints["detail"].__getitem__)
    links = {
        "are copies of one image": duplicates,
        "are parts of one image": np.arange(len(images)),
        "belong to one group": np.array([image.source.group for image in images], object),
        "look alike": lookalikes,
        "overlap": find_poses(np.concatenate([image.landmarks for image in images]))[0],
    }
    image_indices, groups = np.array([window.image_index for window in windows]), np.arange(len(windows))
    copies, ignored_relations = groups, []
    for relation, keys in links.items():
        merged = merge_units(groups, keys[image_indices])
        if np.bincount(merged).max() > MAX_GROUP_SHARE * len(windows):
            ignored_relations.append(relation)
            continue
        groups = merged
        if keys is duplicates and len(windows) == len(images):  # the windows of a large image are not copies
            copies = merged
    if ignored_relations:
        relation = ignored_relations[0] if len(images) > 1 else "are parts of one image"
        notes.append(
            f"Most good examples {relation}, so they could not be held out together. Unless they show different parts, "
            "new images may be flagged more often than asked."
        )
    return groups, copies
