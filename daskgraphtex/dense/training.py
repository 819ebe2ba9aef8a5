"""Fitting a `Segmenter` to augmented patches, and scoring it on annotations that are held out."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.spatial import KDTree

from ..descriptors.networks.patches import PatchFeatures
from . import features
from .augmentation import FLAG_COUNT, augment_patches, has_several_images
from .differences import NEIGHBOUR_DISTANCES, split_planes
from .feature_distribution import DESCRIPTOR_CELL_SIZE, FeatureDistribution, collect_contrasts, compute_descriptors
from .features import CELL_SIZE
from .label_propagation import has_thin_class, mask_blank_regions, propagate_labels
from .measurement import MIN_LABELLED_FRACTION, MapScores, compute_confusion
from .pixel_features import PixelFeatures, find_ambiguous_pixels
from .predictor import classify_pixels
from .resolution_noise import ResolutionNoise
from .segmenter import Perceptron, Segmenter, compute_context_features
from .training_set import TrainingPatch, TrainingSet, find_classes, sample_cells

MIN_SAMPLES, MAX_SAMPLES = 8_000, 240_000
MIN_VOLUME_SAMPLES, MAX_VOLUME_CUTMIX_COUNT = 48_000, 5  # slices are small, and have boundaries at more angles
THIN_JITTER_COUNT = 5  # in place of CutMix, for a volume with a thin class
SAMPLES_PER_STEP, LARGE_MODEL_SAMPLES = 40, 54_000
MAX_DISTRIBUTION_SAMPLES = 6000
MIN_VOLUME_DISTRIBUTION_PIXELS = 2**17  # fewer show too little of how slices vary, and whole ones would be unknown
MAX_BACKBONE_AUGMENTATIONS = 2  # each is a pass of the network over the training images
PIXEL_UNIT_COUNT, PIXEL_FEATURE_SCALE = 24, 3.0
PIXEL_SAMPLING_FACTOR, MIN_PIXEL_SAMPLES = 4, 2000  # ambiguous pixels are a minority, so are sampled more densely
BALANCE_EXPONENT = 0.5  # cells are weighted by this power of 1 / class size: rare classes are learned, but not inflated
GRAPH_FEATURE_SCALE = 0.15  # for strokes on several images; see `features.find_graph_features`

CALIBRATION_PRIOR_PIXELS = 50  # at each confidence, which count as calibrated

FOLD_COUNT, MIN_TEST_CELLS = 3, 4  # the latter for each class
SAME_CLASS_GAP, ANY_CLASS_GAP = 64, 16  # the minimum pixels between a test cell and a training cell
MIN_SLICE_GAP = 5  # slices between a test slice and a training slice
MIN_DEPTH_GAP = 2 * max(NEIGHBOUR_DISTANCES) + 1  # the same in pixels, so that they share no neighbour
GROUP_OFFSET = 2**24  # cells between the coordinates of different groups

type PatchSplit = tuple[list[TrainingPatch], list[TrainingPatch]]  # training and test


class TrainingResult(NamedTuple):
    """A trained `segmenter`, with what `cross_validate` measured."""

    segmenter: Segmenter
    held_out: str
    scores: MapScores | None
    fraction_errors: list[list[float]]  # (image, class): true minus mapped, for each fully labelled held-out image


class Validation(NamedTuple):
    """What `cross_validate` measured."""

    scores: MapScores | None
    fraction_errors: list[list[float]]
    confidence_table: list[int] | None


def train_segmenter(data: TrainingSet, backbone: PatchFeatures | None) -> TrainingResult:
    """Score a segmenter on held-out annotations, and fit one to all of `data`."""
    held_out, validation = cross_validate(data, backbone)
    scores, fraction_errors, confidence_table = validation or Validation(None, [], None)
    segmenter = replace(fit_segmenter(data, backbone), confidence_table=confidence_table)
    return TrainingResult(segmenter, held_out, scores, fraction_errors)


def fit_segmenter(data: TrainingSet, backbone: PatchFeatures | None) -> Segmenter:
    """Fit an uncalibrated segmenter to `data.patches`."""
    trainer = _Trainer(data, backbone)
    local_stage, distribution = trainer.fit_local_stage()
    context_stage = trainer.fit_context_stage(local_stage)
    segmenter = Segmenter(data.scaling, data.bit_depths, backbone, local_stage, context_stage, trainer.is_large)
    segmenter = replace(segmenter, pixel_stage=trainer.fit_pixel_stage(segmenter))
    if data.slice_spacing and sum(patch.classes.size for patch in data.patches) < MIN_VOLUME_DISTRIBUTION_PIXELS:
        return segmenter
    return replace(segmenter, distribution=distribution)


class _Trainer:
    """Fits the stages of one segmenter. It draws a sample for each cell of the patches, up to MAX_SAMPLES."""

    def __init__(self, data: TrainingSet, backbone: PatchFeatures | None) -> None:
        patches, class_count = data.patches, len(data.legend.names)
        self.class_count, self.backbone, self.rng = class_count, backbone, np.random.default_rng(0)
        cell_count = sum(patch.classes.size for patch in patches) / CELL_SIZE**2
        min_sample_count = MIN_VOLUME_SAMPLES if data.slice_spacing else MIN_SAMPLES
        self.sample_count = int(np.clip(cell_count, min_sample_count, MAX_SAMPLES))
        self.is_large = self.sample_count >= LARGE_MODEL_SAMPLES
        self.has_strokes = any(patch.is_sparse for patch in patches)
        self.augmentation_count, self.unit_count = (6, 64) if self.is_large else (1, 32)
        if backbone:
            self.augmentation_count = min(self.augmentation_count, MAX_BACKBONE_AUGMENTATIONS)
        self.cutmix_count, self.jitter_count = int(self.has_strokes or not self.is_large), 0
        # Only a model with a pixel size is given enlarged images, which lack the finest texture.
        self.coarse_count = 1 + self.is_large if data.pixel_size else 0
        self.patches = propagate_labels(mask_blank_regions(patches), class_count, backbone)
        if data.slice_spacing and has_thin_class(self.patches, class_count):
            # Blobs would teach that a class's surroundings are no evidence for it.
            self.cutmix_count, self.jitter_count = 0, THIN_JITTER_COUNT
        elif data.slice_spacing:
            self.cutmix_count *= int(np.clip(MIN_VOLUME_SAMPLES / cell_count, 1, MAX_VOLUME_CUTMIX_COUNT))
        # The noise costs a small model accuracy, and would cost a backbone many passes.
        needs_noise = data.pixel_size and self.is_large and not (backbone or data.slice_spacing)
        self.resolution_noise = ResolutionNoise(self.patches, self.has_strokes) if needs_noise else None
        class_sizes = sum(np.bincount(patch.classes.ravel(), minlength=class_count + 1)[1:] for patch in self.patches)
        exponent = 0.0 if self.has_strokes else BALANCE_EXPONENT  # propagation and CutMix already favour rare classes
        self.class_weights = np.maximum(class_sizes, CELL_SIZE**2) ** -exponent
        self.class_weights *= self.sample_count / (class_sizes @ self.class_weights)  # the samples for each pixel

    def fit_local_stage(self) -> tuple[Perceptron, FeatureDistribution]:
        """Fit the first perceptron and the distribution, which share one pass over the augmented patches."""
        graph_scale = GRAPH_FEATURE_SCALE if self.has_strokes and has_several_images(self.patches) else 1
        descriptors, feature_scales = [], np.ones(0)
        samples, targets = [], []
        for patch, flags, cells, patch_targets in self._sample_patches(seed=0):
            contrasts = list[np.ndarray]()
            grids = list(collect_contrasts(features.compute_dense_features(patch.planes, self.backbone), contrasts))
            samples.append(np.hstack([features.sample_features(grids, cells), flags]))
            targets.append(patch_targets)
            mask = features.compute_cell_mask(patch.planes, DESCRIPTOR_CELL_SIZE)
            descriptors.append(compute_descriptors(contrasts)[:, mask].T)
            feature_scales = np.where(features.find_graph_features(grids), graph_scale, 1)
        distribution = FeatureDistribution.fit(self.rng.permutation(np.vstack(descriptors))[:MAX_DISTRIBUTION_SAMPLES])
        noise = self.resolution_noise.sample_local_noise() if self.resolution_noise else None
        return self._fit_perceptron(samples, targets, self.unit_count, FLAG_COUNT, feature_scales, noise), distribution

    def fit_context_stage(self, local_stage: Perceptron) -> Perceptron:
        """Fit the second perceptron on new augmentations, where `local_stage` errs as it will on new images.

        With a backbone it takes the same ones, whose features are cached.
        """
        samples, targets = [], []
        for patch, flags, cells, patch_targets in self._sample_patches(seed=0 if self.backbone else 1):
            grids = features.compute_dense_features(patch.planes, self.backbone)
            context = list(compute_context_features(local_stage, grids, patch.planes, self.is_large))
            samples.append(np.hstack([features.sample_features(context, cells), flags]))
            targets.append(patch_targets)
        noise = self.resolution_noise.sample_context_noise(local_stage) if self.resolution_noise else None
        return self._fit_perceptron(samples, targets, self.unit_count, FLAG_COUNT, 1, noise)

    def fit_pixel_stage(self, segmenter: Segmenter) -> Perceptron | None:
        """Fit the third perceptron to the pixels that `segmenter` finds ambiguous, if enough of them are labelled."""
        if self.has_strokes or self.sample_count <= MIN_SAMPLES:
            return None
        samples, targets = [], []
        for patch in self.patches:
            probabilities, _ = segmenter.predict_cells(patch.planes)
            planes, _ = split_planes(patch.planes)
            is_ambiguous = find_ambiguous_pixels(classify_pixels(probabilities, planes, patch.classes.shape))
            rows, columns = np.nonzero(is_ambiguous & (patch.classes > 0))
            classes = patch.classes[rows, columns] - 1
            is_sampled = self.rng.random(len(classes)) < PIXEL_SAMPLING_FACTOR * self.class_weights[classes]
            samples.append(PixelFeatures(probabilities, planes).sample(rows[is_sampled], columns[is_sampled]).T)
            targets.append(np.eye(self.class_count, dtype=np.float32)[classes[is_sampled]])
        if sum(map(len, targets)) < MIN_PIXEL_SAMPLES:
            return None
        return self._fit_perceptron(samples, targets, PIXEL_UNIT_COUNT, 0, PIXEL_FEATURE_SCALE)

    def _sample_patches(self, seed: int) -> Iterator[tuple[TrainingPatch, np.ndarray, np.ndarray, np.ndarray]]:
        """Yield each version of each patch, and the flags, indices and class fractions of a sample of its cells."""
        version_counts = self.augmentation_count, self.cutmix_count, self.coarse_count
        weights = self.class_weights / (1 + sum(version_counts) + self.jitter_count)
        for patch, flags in augment_patches(self.patches, *version_counts, seed, self.jitter_count):
            counts = patch.count_cell_pixels(self.class_count)
            if size := int(np.ceil(min((counts @ weights).sum(), self.sample_count))):
                cells = sample_cells(counts, weights, size, self.rng)
                yield patch, np.tile(flags, (size, 1)), cells, counts[cells] / counts[cells].sum(axis=1, keepdims=True)

    def _fit_perceptron(
        self,
        samples: list[np.ndarray],
        targets: list[np.ndarray],
        unit_count: int,
        flag_count: int,
        feature_scales: np.ndarray | float,
        noise: np.ndarray | None = None,
    ) -> Perceptron:
        step_count = self.sample_count // SAMPLES_PER_STEP
        rows = _drain_into_array(samples)
        return Perceptron.fit(rows, np.concatenate(targets), unit_count, step_count, flag_count, feature_scales, noise)


def _drain_into_array(parts: list[np.ndarray]) -> np.ndarray:
    """Concatenate `parts`, removing each from the list once it is copied, so that memory is not needed twice."""
    result = np.empty((end := sum(map(len, parts)), parts[0].shape[1]), np.float32)
    while parts:
        part = parts.pop()
        result[end - len(part) : end] = part
        end -= len(part)
    return result


def cross_validate(data: TrainingSet, backbone: PatchFeatures | None) -> tuple[str, Validation | None]:
    """Return what was held out, as `split_patches` does, and the measurements over all splits."""
    class_count = len(data.legend.names)
    held_out, splits = split_patches(data.patches, class_count, data.slice_spacing)
    if not splits:
        return held_out, None
    confusions = defaultdict[int, np.ndarray](lambda: np.zeros((class_count + 1, class_count), np.int64))  # by image
    unmasked_counts, histogram = Counter[int](), np.zeros((2, 101), np.int64)  # by correctness and confidence
    for train, test in splits:
        segmenter = fit_segmenter(replace(data, patches=[patch for patch in train if patch.classes.any()]), backbone)
        for patch in (patch for patch in test if patch.classes.any()):
            probabilities, _ = segmenter.predict_cells(patch.planes)
            layers = segmenter.predict_pixels(probabilities, patch.planes, patch.classes.shape)
            confusions[patch.image_index] += compute_confusion(patch.classes, layers["classes"], class_count)
            unmasked_counts[patch.image_index] += int(np.count_nonzero(layers["classes"]))
            bins = 101 * (layers["classes"] == patch.classes) + layers["confidence"]
            histogram += np.bincount(bins[patch.classes > 0], minlength=histogram.size).reshape(histogram.shape)
    fraction_errors = [
        ((confusion[:-1].sum(axis=1) - confusion.sum(axis=0)) / confusion.sum()).tolist()
        for index, confusion in sorted(confusions.items())
        if held_out == "images" and confusion.sum() >= MIN_LABELLED_FRACTION * unmasked_counts[index]
    ]
    scores = MapScores.from_confusion(np.sum(list(confusions.values()), axis=0), data.legend.names)
    has_strokes = any(patch.is_sparse for patch in data.patches)
    confidence_table = fit_confidence_table(histogram[0], histogram[1], can_raise=not has_strokes)
    return held_out, Validation(scores, fraction_errors, confidence_table)


def fit_confidence_table(wrong_counts: np.ndarray, correct_counts: np.ndarray, can_raise: bool) -> list[int]:
    """Return the accuracy at each confidence from 0 to 100%, by isotonic regression of the held-out pixels' counts.

    Strokes avoid ambiguous pixels, so they cannot show that a confidence is too low: for them, `can_raise` is false.
    """
    percents, weights = np.arange(101), wrong_counts + correct_counts + CALIBRATION_PRIOR_PIXELS
    accuracies = (100 * correct_counts + CALIBRATION_PRIOR_PIXELS * percents) / weights
    table = np.rint(isotonic_regression(accuracies, weights=weights).x).astype(int)
    table[0] = 0  # masked pixels
    return (table if can_raise else np.minimum(table, percents)).tolist()


def split_patches(
    patches: Sequence[TrainingPatch], class_count: int, slice_spacing: float | None = None
) -> tuple[str, list[PatchSplit]]:
    """Return what can be held out, such as "images", and the splits; or none, unless two classes are tested.

    The slices of a volume have a `slice_spacing`. Strokes on them are as close as their projections along z.
    """
    candidates = {"volumes" if slice_spacing else "images": _split_by_group(patches, class_count)}
    if slice_spacing:
        candidates["slices"] = _split_by_slice(patches, class_count, compute_slice_gap(slice_spacing))
    candidates["strokes"] = _split_by_stroke(patches, class_count)
    for held_out, all_splits in candidates.items():
        splits = [(train, test) for train, test in all_splits if find_classes(test)]
        if len(find_classes(patch for _, test in splits for patch in test)) > 1:
            return held_out, splits
    return "", []


def _split_by_group(patches: Sequence[TrainingPatch], class_count: int) -> Iterator[PatchSplit]:
    """Yield folds that are stratified by each group's classes. A fold tests only the classes that it trains on."""
    group_classes: dict[int, set[int]] = {}
    for patch in patches:
        group_classes.setdefault(patch.group, set()).update(find_classes([patch]))
    groups = sorted(group_classes, key=lambda group: sorted(group_classes[group]))
    for test_groups in (set(groups[fold::FOLD_COUNT]) for fold in range(min(FOLD_COUNT, len(groups)))):
        train = [patch for patch in patches if patch.group not in test_groups]
        test = [patch for patch in patches if patch.group in test_groups]
        yield train, _select_trained_classes(test, train, class_count)


def _select_trained_classes(
    test: list[TrainingPatch], train: list[TrainingPatch], class_count: int
) -> list[TrainingPatch]:
    """Return `test` with only the classes of `train`, or no patches if those are fewer than two."""
    train_classes = find_classes(train)
    lookup = np.array([index * (index in train_classes) for index in range(class_count + 1)], np.uint8)
    return [replace(patch, classes=lookup[patch.classes]) for patch in test] if len(train_classes) > 1 else []


def compute_slice_gap(slice_spacing: float) -> int:
    """Return how many slices a test slice is at least from any training slice. `slice_spacing` is in pixels."""
    return max(math.ceil(round(MIN_DEPTH_GAP / slice_spacing, 3)), MIN_SLICE_GAP)


def _split_by_slice(patches: Sequence[TrainingPatch], class_count: int, gap: int) -> Iterator[PatchSplit]:
    """Yield two folds, which train on the first and on the second half of the slices that show each class.

    A slice goes with its rarest class. A fold tests the other slices that are at least `gap` from all of its own.
    """
    positions = [GROUP_OFFSET * patch.group + patch.slice_index for patch in patches]
    class_positions = defaultdict[int, set[int]](set)
    for patch, position in zip(patches, positions, strict=True):
        for class_index in find_classes([patch]):
            class_positions[class_index].add(position)
    folds = dict[int, bool]()
    for members in sorted(class_positions.values(), key=len):
        for rank, position in enumerate(sorted(members)):
            folds.setdefault(position, 2 * rank >= len(members))
    for fold in (False, True):
        train_positions = [position for position in folds if folds[position] == fold]
        distances = [min((abs(position - other) for other in train_positions), default=gap) for position in positions]
        train = [patch for patch, distance in zip(patches, distances, strict=True) if not distance]
        test = [patch for patch, distance in zip(patches, distances, strict=True) if distance >= gap]
        yield train, _select_trained_classes(test, train, class_count)


def _split_by_stroke(patches: Sequence[TrainingPatch], class_count: int) -> Iterator[PatchSplit]:
    """Yield one split that halves each class's cells, between strokes if possible, and leaves a gap around the test."""
    entries = [np.nonzero(patch.count_cell_pixels(class_count)) for patch in patches]  # cells, and classes from 0
    positions = np.concatenate(list(map(_locate_cells, patches, (cells for cells, _ in entries), strict=True)))
    entry_classes = np.concatenate([classes for _, classes in entries])
    is_train, is_test = np.ones(len(positions), bool), np.zeros(len(positions), bool)
    for members in (np.flatnonzero(entry_classes == class_index) for class_index in np.unique(entry_classes)):
        in_larger_half = _split_positions(positions[members])
        train, test = members[in_larger_half], members[~in_larger_half]
        if (is_distant := _is_distant(positions[test], positions[train], SAME_CLASS_GAP)).sum() >= MIN_TEST_CELLS:
            is_train[test], is_test[test] = False, is_distant
    is_test[is_test] = _is_distant(positions[is_test], positions[is_train], ANY_CLASS_GAP)

    def select_entries(is_selected: np.ndarray) -> Iterator[TrainingPatch]:
        masks = np.split(is_selected, np.cumsum([len(cells) for cells, _ in entries])[:-1])
        for patch, (cells, classes), mask in zip(patches, entries, masks, strict=True):
            lookup = np.zeros((patch.classes.size // CELL_SIZE**2, class_count + 1), np.uint8)
            lookup[cells[mask], classes[mask] + 1] = classes[mask] + 1
            yield replace(patch, classes=lookup[patch.compute_cell_indices(), patch.classes])

    yield list(select_entries(is_train)), list(select_entries(is_test))


def _locate_cells(patch: TrainingPatch, cells: np.ndarray) -> np.ndarray:
    """Return the (y, x) of `cells` in `patch`'s scene, in units of cells, with each group at its own offset."""
    pixels = CELL_SIZE * np.column_stack(np.divmod(cells, patch.classes.shape[1] // CELL_SIZE)) + patch.origin
    return (pixels @ patch.pose[:2, :2].T + patch.pose[:2, 2]) // CELL_SIZE + (GROUP_OFFSET * patch.group, 0)


def _split_positions(positions: np.ndarray) -> np.ndarray:
    """Return a mask of the larger side of a cut across the principal axis: at the most central gap, or the median."""
    centred = positions - positions.mean(axis=0)
    projection = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -1]
    ordered, count = np.sort(projection), len(projection)
    gaps = np.flatnonzero(np.diff(ordered) > ANY_CLASS_GAP / CELL_SIZE)
    gaps = gaps[np.abs(gaps / count - 0.5) < 0.4]
    is_lower = projection <= ordered[gaps[np.abs(gaps - count / 2).argmin()] if len(gaps) else count // 2]
    return is_lower if 2 * is_lower.sum() >= count else ~is_lower


def _is_distant(positions: np.ndarray, other_positions: np.ndarray, gap: int) -> np.ndarray:
    """Return which cells at `positions` have all their pixels at least `gap` pixels from those at `other_positions`."""
    return np.isinf(KDTree(other_positions).query(positions, distance_upper_bound=gap / CELL_SIZE + 1.5)[0])
