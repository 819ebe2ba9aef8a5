"""What the images say about their labels: which classes look alike, and whether labels fit their image."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
lazy from scipy import ndimage
lazy from scipy.optimize import linear_sum_assignment, nnls

from .features import (
    CELL_SIZE,
    MAX_CELL_SIZE,
    IntensityScaling,
    compute_dense_features,
    pad_to_multiple,
    sample_features,
)

SAMPLES_PER_CLASS, MIN_SAMPLES = 500, 16  # pixels in a patch
MIN_DISTANCE, MAX_DISTANCE = 5, 40  # in pixels from the other classes, of the pixels that are compared with them
SHRINKAGE = 0.3  # added to the variance of each standardized feature
CLASS_QUANTILE = 0.3  # a pixel resembles a class if it scores above this quantile of the class's own pixels
BIN_COUNT = 8  # for each axis of a histogram
MAX_COST_RATIO = 0.3  # labels contradict the others if exchanging them leaves less than this of their distance


class LabelledPatch(NamedTuple):
    """A rectangle of an image, with a class index for each pixel, or 0."""

    planes: np.ndarray  # (plane, y, x), padded to whole cells and scaled
    classes: np.ndarray


def scale_patches(patches: Sequence[LabelledPatch]) -> list[LabelledPatch]:
    """Return unscaled `patches` with the scaling and the padding that the dense features need."""
    plane_count = min(len(planes) for planes, _ in patches)
    scaling = IntensityScaling.fit([planes[:plane_count] for planes, _ in patches])
    return [
        LabelledPatch(scaling.transform(planes[:plane_count]), pad_to_multiple(classes, MAX_CELL_SIZE, 0))
        for planes, classes in patches
    ]


def sample_classes(patches: Sequence[LabelledPatch]) -> dict[int, np.ndarray]:
    """Return (pixel, feature) by class index: the finest dense features of evenly spaced pixels, in raster order."""
    parts: dict[int, list[np.ndarray]] = {}
    for planes, classes in (patch for patch in patches if patch.classes.any()):
        grids = list(compute_dense_features(planes, max_level=0))
        for index in np.flatnonzero(np.bincount(classes.ravel())[1:]) + 1:
            pixels = np.flatnonzero(classes == index)
            rows, columns = np.divmod(pixels[:: len(pixels) // SAMPLES_PER_CLASS + 1], classes.shape[1])
            cells = rows // CELL_SIZE * (classes.shape[1] // CELL_SIZE) + columns // CELL_SIZE
            parts.setdefault(int(index), []).append(sample_features(grids, cells))
    return {index: np.concatenate(arrays) for index, arrays in parts.items()}


def compute_similarities(patches: Sequence[LabelledPatch], index: int) -> tuple[float, float] | None:
    """Return the fraction of class `index` that resembles another class, and the mean of that among those others.

    The first is near 1 for the blank canvas around strokes, and near 0 for the background around objects. The second
    is high where the features cannot separate the classes anyway. Both are means over the patches, as a class can
    vary between images more than from another class. Return None if too few pixels can be compared.
    """
    results = [result for patch in patches if (result := _compare_classes(patch, index))]
    if not results:
        return None
    similarity, baseline = np.mean(results, axis=0).tolist()
    return similarity, baseline


def _compare_classes(patch: LabelledPatch, index: int) -> tuple[float, float] | None:
    is_other = (patch.classes != index) & (patch.classes > 0)
    is_adjacent, is_near = (ndimage.maximum_filter(is_other, 2 * size + 1) for size in (MIN_DISTANCE, MAX_DISTANCE))
    samples = sample_classes([patch._replace(classes=patch.classes * (is_other | (is_near & ~is_adjacent)))])
    samples = {key: rows for key, rows in samples.items() if len(rows) >= MIN_SAMPLES}
    if index not in samples or len(samples) < 2:
        return None
    folds = {key: list(map(_Fold.from_samples, np.array_split(rows, 2))) for key, rows in samples.items()}
    own_folds, other_folds = folds.pop(index), list(folds.values())
    baselines = [_compute_similarity(part, [rest for rest in other_folds if rest is not part]) for part in other_folds]
    return _compute_similarity(own_folds, other_folds), float(np.mean(baselines))


class _Fold(NamedTuple):
    """The first or second half of the `samples` of a class, which lie apart in the images."""

    samples: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray

    @classmethod
    def from_samples(cls, samples: np.ndarray) -> Self:
        covariance = np.cov(samples.T)
        return cls(samples, samples.mean(axis=0), covariance + np.diag(SHRINKAGE * covariance.diagonal() + 1e-6))


def _compute_similarity(folds: list[_Fold], classes: list[list[_Fold]]) -> float:
    """Estimate the fraction of the samples in `folds` that was drawn from one of `classes`.

    LDA separates each class from them. It is fitted on one fold of both, and scores the other.
    """
    fractions = []
    for train, test in ((0, 1), (1, 0)):
        is_similar = np.zeros(len(folds[test].samples), bool)
        for class_folds in classes:
            covariance = class_folds[train].covariance + folds[train].covariance
            weights = np.linalg.solve(covariance, class_folds[train].mean - folds[train].mean).astype(np.float32)
            threshold = np.quantile(class_folds[test].samples @ weights, CLASS_QUANTILE)
            is_similar |= folds[test].samples @ weights >= threshold
        fractions.append(is_similar.mean())
    return min(float(np.mean(fractions)) / (1 - CLASS_QUANTILE), 1)


def compute_mixture_distance(patches: Sequence[LabelledPatch], index: int) -> float:
    """Return the total variation distance, from 0 to 1, of class `index` from the closest mixture of the others.

    It compares histograms of the brightness and roughness of 3×3 pixels, so it applies to a band of a few pixels.
    """
    distances, pixel_counts = [], []
    for planes, classes in patches:
        if not (classes == index).any() or np.isin(classes, (0, index)).all():
            continue
        lightness, bins = np.nan_to_num(planes[0]), classes.astype(np.intp)
        brightness = ndimage.uniform_filter(lightness, 3)
        for values in (brightness, ndimage.uniform_filter(np.abs(lightness - brightness), 3)):
            edges = np.quantile(values[classes > 0], np.arange(1, BIN_COUNT) / BIN_COUNT)
            bins = bins * BIN_COUNT + np.searchsorted(edges, values)
        counts = np.bincount(bins.ravel(), minlength=256 * BIN_COUNT**2).reshape(256, -1)
        others = np.delete(counts, [0, index], axis=0)
        histograms, histogram = others[others.any(axis=1)].T.astype(float), counts[index] / counts[index].sum()
        distances.append(np.abs(histograms @ nnls(histograms, histogram)[0] - histogram).sum() / 2)
        pixel_counts.append(counts[index].sum())
    return float(np.average(distances, weights=pixel_counts)) if distances else 0


def compute_core_fraction(patches: Sequence[LabelledPatch], index: int, size: int) -> float:
    """Return the fraction of class `index` that lies in squares of `size` pixels. A uniform narrower band has none."""
    masks = [classes == index for _, classes in patches]
    core_count = sum(np.count_nonzero(ndimage.grey_opening(mask, size, mode="constant")) for mask in masks)
    return core_count / max(sum(map(np.count_nonzero, masks)), 1)


def compute_separation(patches: Sequence[LabelledPatch]) -> float:
    """Return the mean fraction of the features' variance that the classes explain, with each class weighted equally."""
    if len(samples := list(sample_classes(patches).values())) < 2:
        return 0
    between_variance = np.var([rows.mean(axis=0) for rows in samples], axis=0)
    within_variance = np.mean([rows.var(axis=0) for rows in samples], axis=0)
    return float(np.mean(between_variance / (between_variance + within_variance + 1e-9)))


def find_contradictions(images: Sequence[Sequence[LabelledPatch]]) -> dict[int, dict[int, int]]:
    """Return the `images` whose classes resemble other classes of the rest, with the class index that fits each.

    The class means of each image are centred for the assignment, which its exposure should not affect.
    """
    images_samples = map(sample_classes, images)
    moments = [{key: (rows.mean(axis=0), rows.var(axis=0)) for key, rows in part.items()} for part in images_samples]
    stds = np.sqrt(np.mean([variance for part in moments for _, variance in part.values()], axis=0) + 1e-6)
    means = [{key: mean / stds for key, (mean, _) in part.items()} for part in moments]
    class_means = {key: [part[key] for part in means if key in part] for key in set().union(*means)}
    sums, contradictions = {key: np.sum(rows, axis=0) for key, rows in class_means.items()}, {}
    for image_index, own_means in enumerate(means):
        if len(keys := [key for key in own_means if len(class_means[key]) > 1]) < 2:
            continue
        current = np.array([own_means[key] for key in keys])
        rest = np.array([(sums[key] - own_means[key]) / (len(class_means[key]) - 1) for key in keys])
        costs = np.square((current - current.mean(axis=0))[:, None] - (rest - rest.mean(axis=0))).mean(axis=2)
        rows, columns = linear_sum_assignment(costs)
        rows, columns = rows[rows != columns], columns[rows != columns]
        are_closer = np.square(current[rows] - rest[columns]).sum(axis=1) < np.square(current - rest)[rows].sum(axis=1)
        if are_closer.all() and costs[rows, columns].sum() < MAX_COST_RATIO * costs[rows, rows].sum():
            contradictions[image_index] = {keys[row]: keys[column] for row, column in zip(rows, columns, strict=True)}
    return contradictions
