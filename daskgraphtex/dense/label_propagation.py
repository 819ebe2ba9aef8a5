"""Label propagation: extend strokes over the regions that they lie in, to give the perceptrons more training cells.

Texture decides for cells, through LDA. Where a class differs clearly in brightness or colour, intensity then decides
for single pixels.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, ndimage

from ..descriptors.networks.patches import PatchFeatures
from . import features
from .augmentation import has_several_images
from .differences import split_planes
from .features import CELL_SIZE
from .segmenter import compute_column_statistics
from .training_set import TrainingPatch, find_classes, sample_cells

BLANK_VARIANCE_RATIO, BLANK_WINDOW_SIZE = 0.4, 7  # to the flattest cells of any class, in a square of cells
VARIANCE_TOLERANCE = 0.05  # exceeds the rounding error of a constant cell's variance

REFIT_COUNT, SAMPLED_CELL_COUNT, INTERIOR_SIZE = 2, 3000, 3
SHRINKAGE, MAX_GRAPH_SHRINKAGE = 0.1, 30  # see `features.find_graph_features`
SMOOTHING_SIGMAS = (2.8, 1.4, 0.7)  # cells
MIN_CONFIDENCE = 0.7  # a smoothed probability
MIN_STROKE_RECALL, MIN_CONNECTED_FRACTION = 0.9, 0.7  # of a class's annotated cells, and of its confident cells
MAX_THIN_INTERIOR = 0.25  # of the cells of a class
MAX_CACHED_PIXELS = 2**21  # up to this area, features are kept between iterations

# Mahalanobis distances. The two halves of a unimodal distribution are less than 3.5 apart.
MIN_CLASS_DISTANCE, MIN_MODE_DISTANCE, MAX_INLIER_DISTANCE = 3.0, 4.0, 3.0
SMOOTHING_PASSES = 2  # a blur of one pixel
MIN_MODE_VARIANCE = 2.0  # in the units of scaled planes
MAX_SPLIT_DEPTH, MIN_MODE_PIXELS, MAX_SAMPLED_PIXELS = 2, 32, 4096
MIN_MODE_FRACTION = 0.12  # of its class's pixels; a smaller mode is an edge or noise
INLIER_WINDOW_SIZE = 17  # the side of the square in which most pixels must be inliers

type Discriminant = tuple[np.ndarray, np.ndarray]  # (feature, class) weights, and biases


def mask_blank_regions(patches: Sequence[TrainingPatch]) -> list[TrainingPatch]:
    """Return `patches`, with the unannotated regions masked that are far flatter than any class's annotations.

    Those are bare glass or untagged nodata. Left in, they would be learned as the nearest class, and not be unknown.
    """
    variances = [_compute_cell_variances(split_planes(patch.planes)[0]) for patch in patches]
    pixel_variances, pixel_classes = [], []  # of the annotated pixels
    for patch, variance in zip(patches, variances, strict=True):
        rows, columns = np.nonzero(patch.classes)
        pixel_variances.append(variance[rows // CELL_SIZE, columns // CELL_SIZE])
        pixel_classes.append(patch.classes[rows, columns])
    all_variances, all_classes = np.concatenate(pixel_variances), np.concatenate(pixel_classes)
    class_variances = [np.quantile(all_variances[all_classes == index], 0.05) for index in find_classes(patches)]
    max_variance, result = BLANK_VARIANCE_RATIO * min(class_variances) - VARIANCE_TOLERANCE, []
    for patch, variance in zip(patches, variances, strict=True):
        is_blank = ndimage.uniform_filter(np.nan_to_num(variance), BLANK_WINDOW_SIZE) < max_variance
        is_blank = ndimage.maximum_filter(is_blank & ~np.isnan(variance), BLANK_WINDOW_SIZE)
        if is_blank.any():
            is_blank = is_blank.repeat(CELL_SIZE, 0).repeat(CELL_SIZE, 1) & (patch.classes == 0)
            patch = replace(patch, planes=np.where(is_blank, np.nan, patch.planes))
        result.append(patch)
    return result


def _compute_cell_variances(planes: np.ndarray) -> np.ndarray:
    """Return the variance within each cell, summed over `planes`, or NaN where the cell is masked."""
    means, mean_squares = features.compute_cell_means(planes), features.compute_cell_means(np.square(planes))
    return (mean_squares - np.square(means)).sum(axis=0)


def propagate_labels(
    patches: Sequence[TrainingPatch], class_count: int, backbone: PatchFeatures | None
) -> list[TrainingPatch]:
    """Return `patches`, with the strokes of the sparse ones extended to the pixels whose class is confident.

    LDA takes the two finest levels, so that a stroke's wider surroundings are no evidence for its class. On one image
    it is refitted to the cells labelled so far. On several, where its errors would grow that way, it must agree with a
    second LDA that almost ignores the micro-graph.
    """
    if not any(patch.is_sparse for patch in patches):
        return list(patches)
    refit_count, graph_shrinkages = REFIT_COUNT, [SHRINKAGE]
    if has_several_images(patches):
        refit_count, graph_shrinkages = 0, [SHRINKAGE, MAX_GRAPH_SHRINKAGE]
    rng, should_cache = np.random.default_rng(0), sum(patch.classes.size for patch in patches) <= MAX_CACHED_PIXELS
    stroke_counts = [patch.count_cell_pixels(class_count) for patch in patches]
    pixel_counts = np.array([counts.sum(axis=0) for counts in stroke_counts])  # (patch, class)
    quotas = SAMPLED_CELL_COUNT / class_count * pixel_counts / np.maximum(pixel_counts.sum(axis=0), 1)
    intensity_model, discriminants = IntensityModel(patches, class_count), list[Discriminant]()
    cached_grids, cell_classes = dict[int, list[features.FeatureGrid]](), dict[int, np.ndarray]()
    for iteration in range(refit_count + 2):
        is_last, samples, targets = iteration > refit_count, [], []  # the last one only applies the discriminants
        for index, (patch, counts, quota) in enumerate(zip(patches, stroke_counts, quotas, strict=True)):
            grids = cached_grids.get(index) or list(features.compute_dense_features(patch.planes, backbone, 1))
            cached_grids[index] = grids if should_cache else []
            if discriminants and patch.is_sparse:
                logits = [features.project_features(grids, *discriminant) for discriminant in discriminants]
                probabilities = np.mean(list(map(features.compute_softmax, logits)), axis=0)
                cell_classes[index] = _label_confident_cells(probabilities, counts, patch, intensity_model.is_separable)
                counts = counts + np.float32(CELL_SIZE**2) * _encode_interior_cells(cell_classes[index], class_count)
            if not is_last:
                cells = sample_cells(counts, quota / np.maximum(counts.sum(axis=0), 1), int(quota.sum()) + 1, rng)
                samples.append(features.sample_features(grids, cells))
                targets.append(counts[cells].argmax(axis=1))
        if not is_last:
            shrinkages = [np.where(features.find_graph_features(grids), value, SHRINKAGE) for value in graph_shrinkages]
            discriminants = _fit_discriminants(np.vstack(samples), np.concatenate(targets), class_count, shrinkages)
    patches = list(patches)
    for index, classes in cell_classes.items():
        patch = patches[index]
        classes = intensity_model.refine_classes(classes.repeat(CELL_SIZE, 0).repeat(CELL_SIZE, 1), patch.planes)
        classes = np.where(patch.classes > 0, patch.classes, classes * ~np.isnan(patch.planes[0]))
        patches[index] = replace(patch, classes=classes)
    return patches


def has_thin_class(patches: Sequence[TrainingPatch], class_count: int) -> bool:
    """Return whether some class has few interior cells in the propagated `patches`, as membranes and cracks have."""
    grids = [patch.classes[::CELL_SIZE, ::CELL_SIZE] for patch in patches]
    interior_counts = sum(_encode_interior_cells(grid, class_count).sum(axis=0) for grid in grids)
    cell_counts = sum(np.bincount(grid.ravel(), minlength=class_count + 1)[1:] for grid in grids)
    return bool(np.any(interior_counts < MAX_THIN_INTERIOR * cell_counts))


def _encode_interior_cells(classes: np.ndarray, class_count: int) -> np.ndarray:
    """Return the one-hot (cell, class) form of `classes`, without the cells near a boundary, which are mixtures."""
    is_interior = ndimage.minimum_filter(classes, INTERIOR_SIZE) == ndimage.maximum_filter(classes, INTERIOR_SIZE)
    return (classes * is_interior).reshape(-1, 1) == np.arange(1, class_count + 1)


def _fit_discriminants(
    samples: np.ndarray, targets: np.ndarray, class_count: int, shrinkages: Sequence[np.ndarray]
) -> list[Discriminant]:
    """Return an LDA with equal priors for each of `shrinkages`.

    `targets` count from 0, and a shrinkage has a value for each feature.
    """
    mean, std = compute_column_statistics(samples)
    samples, one_hot = (samples - mean) / std, (targets == np.arange(class_count)[:, None]).astype(np.float32)
    class_sizes = one_hot.sum(axis=1)
    class_means = one_hot @ samples / np.maximum(class_sizes, 1)[:, None]
    samples -= class_means[targets]
    covariance, discriminants = samples.T @ samples / len(samples), []
    relevance = _compute_relevance(class_means[class_sizes > 0], np.diag(covariance))
    for shrinkage in shrinkages:
        weights = linalg.solve(covariance + np.diag(shrinkage / relevance), class_means.T, assume_a="pos")
        bias = np.where(class_sizes > 0, -((class_means / 2 + mean / std) * weights.T).sum(axis=1), -1e9)
        discriminants.append((np.ascontiguousarray(weights / std[:, None], np.float32), bias.astype(np.float32)))
    return discriminants


def _compute_relevance(class_means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return each feature's highest Fisher score for any two classes, relative to the best feature for those two.

    A few strokes differ by chance in hundreds of features, which together would outweigh the informative one.
    """
    first, second = np.triu_indices(len(class_means), 1)
    scores = (class_means[first] - class_means[second]) ** 2 / (variances + 0.05)
    return (scores / (scores.max(axis=1, keepdims=True) + 1e-12)).max(axis=0, initial=0) + 0.01


def _label_confident_cells(
    probabilities: np.ndarray, stroke_counts: np.ndarray, patch: TrainingPatch, is_separable: np.ndarray
) -> np.ndarray:
    """Return the class index of each cell whose smoothed probability exceeds MIN_CONFIDENCE, and 0 elsewhere.

    The smoothing is the widest that keeps MIN_STROKE_RECALL for each class that intensity does not separate. If most of
    a class's confident cells are connected to its strokes, the others are dropped as probable errors.
    """
    mask = features.compute_cell_mask(patch.planes)
    has_stroke = stroke_counts.T.reshape(-1, *mask.shape) > 0  # (class, row, column)
    channels = np.flatnonzero(has_stroke.any(axis=(1, 2)))
    textured_channels = channels[~is_separable[channels + 1]]
    for sigma in SMOOTHING_SIGMAS:
        sums = ndimage.gaussian_filter(np.concatenate([probabilities, [mask]]) * mask, (0, sigma, sigma), truncate=2.5)
        is_confident = mask & (sums[:-1] > MIN_CONFIDENCE * sums[-1])
        if all(is_confident[channel][has_stroke[channel]].mean() >= MIN_STROKE_RECALL for channel in textured_channels):
            break
    classes, is_unannotated = np.zeros(mask.shape, np.uint8), ~has_stroke.any(axis=0)
    for channel in channels:
        components, _ = ndimage.label(confident := is_confident[channel])
        connected = confident & np.isin(components, components[has_stroke[channel]])
        accepted = connected if connected.sum() >= MIN_CONNECTED_FRACTION * confident.sum() else confident
        classes[accepted & (has_stroke[channel] | is_unannotated)] = channel + 1
    return classes


class IntensityMode(NamedTuple):
    """One Gaussian mode of the intensities of a class's pixels."""

    class_index: int
    mean: np.ndarray
    covariance: np.ndarray
    pixel_count: int

    @classmethod
    def fit(cls, class_index: int, intensities: np.ndarray) -> Self:
        """Fit to `intensities` of (plane, pixel)."""
        covariance = np.cov(intensities, bias=True) + MIN_MODE_VARIANCE * np.eye(len(intensities))
        return cls(class_index, intensities.mean(axis=1), covariance, intensities.shape[1])

    def compute_distance(self, other: IntensityMode) -> float:
        """Return the Mahalanobis distance between the means, under the average covariance."""
        covariance = (self.covariance + other.covariance) / 2
        return float(np.sqrt(_compute_squared_distances(self.mean - other.mean, covariance)))


class IntensityModel:
    """The intensity modes of all classes. Strokes of a few hundred pixels are enough to estimate them.

    `is_separable` tells, by class index, whether a class's modes are far from those of all other classes.
    """

    def __init__(self, patches: Sequence[TrainingPatch], class_count: int) -> None:
        intensities = np.hstack([_smooth_intensities(patch.planes)[:, patch.classes > 0] for patch in patches])
        classes = np.concatenate([patch.classes[patch.classes > 0] for patch in patches])
        self.modes = list[IntensityMode]()
        for class_index in np.unique(classes):
            samples = intensities[:, classes == class_index]
            samples = samples[:, :: samples.shape[1] // MAX_SAMPLED_PIXELS + 1].astype(np.float64)
            modes = _find_modes(class_index, samples, MAX_SPLIT_DEPTH)
            self.modes += [mode for mode in modes if mode.pixel_count >= MIN_MODE_FRACTION * samples.shape[1]]
        self.is_separable = np.isin(np.arange(class_count + 1), classes)
        for first, second in combinations(self.modes, 2):
            if first.class_index != second.class_index and first.compute_distance(second) < MIN_CLASS_DISTANCE:
                self.is_separable[[first.class_index, second.class_index]] = False

    def refine_classes(self, classes: np.ndarray, planes: np.ndarray) -> np.ndarray:
        """Return `classes`, with each separable class where its modes are nearest, however thin those regions are.

        Where the intensities are outliers of all modes, as in a shadow, `classes` is unchanged.
        """
        if not self.is_separable.any():
            return classes
        intensities = _smooth_intensities(planes)
        covariance = np.mean([mode.covariance for mode in self.modes], axis=0)
        min_distances, nearest = np.full(classes.shape, np.inf, np.float32), np.zeros_like(classes)
        is_inlier = np.isnan(planes[0]).astype(np.float32)
        for mode in self.modes:
            deviations = intensities - mode.mean[:, None, None].astype(np.float32)
            is_nearer = (distances := _compute_squared_distances(deviations, covariance)) < min_distances
            np.copyto(min_distances, distances, where=is_nearer)
            np.copyto(nearest, mode.class_index, where=is_nearer)
            is_inlier[_compute_squared_distances(deviations, mode.covariance) < MAX_INLIER_DISTANCE**2] = 1
        refined = np.where(self.is_separable[nearest], nearest, classes * ~self.is_separable[classes])
        return np.where(ndimage.uniform_filter(is_inlier, INLIER_WINDOW_SIZE) > 0.5, refined, classes)


def _smooth_intensities(planes: np.ndarray) -> np.ndarray:
    return features.smooth_planes(split_planes(planes)[0], SMOOTHING_PASSES)


def _find_modes(class_index: int, intensities: np.ndarray, max_depth: int) -> list[IntensityMode]:
    """Split (plane, pixel) `intensities` by 2-means along the principal axis, while the parts are far apart."""
    mode = IntensityMode.fit(class_index, intensities)
    projection = np.linalg.eigh(mode.covariance)[1][:, -1] @ intensities
    is_upper = projection > projection.mean()
    for _ in range(8 if 0 < is_upper.sum() < len(is_upper) else 0):
        is_upper = projection > (projection[is_upper].mean() + projection[~is_upper].mean()) / 2
    parts = intensities[:, is_upper], intensities[:, ~is_upper]
    if max_depth and min(part.shape[1] for part in parts) >= MIN_MODE_PIXELS:
        upper, lower = (IntensityMode.fit(class_index, part) for part in parts)
        if upper.compute_distance(lower) > MIN_MODE_DISTANCE:
            return [submode for part in parts for submode in _find_modes(class_index, part, max_depth - 1)]
    return [mode]


def _compute_squared_distances(deviations: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return the squared Mahalanobis norms of `deviations` along its first axis."""
    whitening = np.linalg.inv(np.linalg.cholesky(covariance)).astype(deviations.dtype)
    return np.square(np.tensordot(whitening, deviations, 1)).sum(axis=0)
