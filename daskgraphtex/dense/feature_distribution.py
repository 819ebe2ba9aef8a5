"""Out-of-distribution detection for maps: a Gaussian mixture of the training images' local contrasts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from scipy import ndimage

from ..io.stored_fields import Array
from .features import (
    CELL_SIZE,
    COLOUR_FEATURE_COUNT,
    LIGHTNESS_FEATURE_COUNT,
    SCALE_COUNT,
    TARGET_STD,
    FeatureGrid,
    compute_cell_mask,
    project_features,
    upsample_grid,
)

LEVEL = 2
DESCRIPTOR_CELL_SIZE = CELL_SIZE << LEVEL
MAX_COMPONENTS, SAMPLES_PER_COMPONENT, CLUSTERING_ITERATIONS = 10, 150, 4
POOLED_SAMPLE_COUNT = 20  # the weight of the pooled covariance in each component's
MIN_STD = 0.02  # of every descriptor, in octaves of contrast or in TARGET_STD
EXPOSURE_STD, COLOUR_CAST_STD = 0.15, 0.25  # how much whole images vary, in the same units

# Mahalanobis distances, as the root mean square over the descriptors. That of a training cell is about 0.75.
MAX_TYPICAL_DISTANCE, MAX_MEAN_DISTANCE, MAX_CELL_DISTANCE = 0.8, 1.35, 3.0
MAX_DISTANCE = 1e6  # keeps the arithmetic finite
# The descriptors blur an edge, so a cell is far only if it has this fraction of the peak distance in a square of cells.
PEAK_FRACTION, PEAK_SIZE = 0.3, 7
WINDOW_SIZE = 23  # cells; the most that the segmenter's halo allows


@dataclass(frozen=True)
class FeatureDistribution:
    """A Gaussian mixture of `compute_descriptors`. It is fitted to augmented patches too, as new images vary."""

    means: Annotated[np.ndarray, Array("mixture_means", "f", ("mixture", "descriptor"), cast_to=np.float32)]
    whitening: Annotated[
        np.ndarray, Array("mixture_whitening", "f", ("mixture", "descriptor", "descriptor"), cast_to=np.float32)
    ]

    @classmethod
    def fit(cls, samples: np.ndarray) -> Self:
        """Cluster (cell, descriptor) `samples`, and fit a Gaussian with a regularized covariance to each cluster."""
        samples = samples.astype(np.float64)
        clusters = _cluster_samples(samples, min(len(samples) // SAMPLES_PER_COMPONENT + 1, MAX_COMPONENTS))
        scatters = [len(cluster) * np.cov(cluster.T, bias=True) for cluster in clusters]
        prior = POOLED_SAMPLE_COUNT * sum(scatters) / len(samples)
        covariances = np.array(
            [
                (scatter + prior) / (len(cluster) + POOLED_SAMPLE_COUNT)
                for cluster, scatter in zip(clusters, scatters, strict=True)
            ]
        )
        covariances += _build_min_covariance(samples.shape[1])
        whitening = np.linalg.inv(np.linalg.cholesky(covariances)).mT / np.sqrt(samples.shape[1])
        means = np.array([cluster.mean(axis=0) for cluster in clusters], np.float32)
        return cls(means, np.ascontiguousarray(whitening, np.float32))

    def compute_distances(self, descriptors: np.ndarray) -> np.ndarray:
        """Return the (row, column) distances of (descriptor, row, column) `descriptors` from the nearest component."""
        squares, no_bias = np.full(descriptors.shape[1:], np.inf, np.float32), np.zeros(len(descriptors), np.float32)
        for mean, whitening in zip(self.means, self.whitening, strict=True):
            deviations = project_features([FeatureGrid(0, descriptors - mean[:, None, None])], whitening, no_bias)
            np.fmin(squares, np.square(deviations, out=deviations).sum(axis=0), out=squares)
        return np.sqrt(squares)

    def find_unknown_cells(self, descriptors: np.ndarray, planes: np.ndarray) -> np.ndarray:
        """Return a mask of the cells of level 0 that are out of distribution.

        A cell is so if it is far from the mixture, or if it is atypical and so is the window around it on average. That
        average omits the far cells, so that a blank region does not make the material beside it unknown.
        """
        mask = compute_cell_mask(planes, DESCRIPTOR_CELL_SIZE)
        distances = np.minimum(self.compute_distances(descriptors), MAX_DISTANCE)
        is_near = mask & (distances < MAX_CELL_DISTANCE)
        sums = np.stack([is_near * distances, is_near])
        for axis in (1, 2):  # `uniform_filter` keeps a running sum, whose rounding depends on where a chunk starts
            sums = ndimage.correlate1d(sums, np.ones(WINDOW_SIZE), axis, mode="constant")
        window_means = (sums[0] + MAX_CELL_DISTANCE / 4) / (sums[1] + 1 / 4)  # far, if no cell is near
        thresholds = np.maximum(PEAK_FRACTION * ndimage.maximum_filter(distances * mask, PEAK_SIZE), MAX_CELL_DISTANCE)
        window_scores = np.minimum(window_means / MAX_MEAN_DISTANCE, distances / MAX_TYPICAL_DISTANCE)
        scores = np.maximum(distances / thresholds, window_scores).clip(max=2)
        return upsample_grid(scores[None], LEVEL)[0] > 1


def collect_contrasts(grids: Iterable[FeatureGrid], contrasts: list[np.ndarray]) -> Iterator[FeatureGrid]:
    """Yield the dense features `grids`, and append those that `compute_descriptors` takes to `contrasts`."""
    for grid in grids:
        if grid.level == LEVEL and len(grid.values) in (LIGHTNESS_FEATURE_COUNT, COLOUR_FEATURE_COUNT):
            contrasts.append(grid.values)
        yield grid


def compute_descriptors(contrasts: Sequence[np.ndarray]) -> np.ndarray:
    """Return (descriptor, row, column): the means of `contrasts`, then their rotation-invariant parts in octaves."""
    parts = [values[:1] / TARGET_STD for values in contrasts]
    coherences = []
    for values in contrasts:
        parts.append(values[1:2] / 2)
        if len(values) == COLOUR_FEATURE_COUNT:
            parts.append(values[2:])
        else:
            differences = [values[start : start + 4].mean(axis=0, keepdims=True) for start in (2, 6)]
            parts += [*differences, values[10:12], values[12:16:2] / 2]
            coherences.append(2 * values[13:16:2])
    return np.concatenate(parts + coherences)


def count_descriptors(plane_count: int) -> int:
    """Return the number of descriptors that `compute_descriptors` gives for `plane_count` planes."""
    return SCALE_COUNT * (10 + COLOUR_FEATURE_COUNT * (plane_count - 1))


def _build_min_covariance(descriptor_count: int) -> np.ndarray:
    """Return the covariance that exposure and white balance add, which a single training image cannot show."""
    plane_count = 1 if descriptor_count == count_descriptors(1) else 3
    directions = np.zeros((plane_count + 1, descriptor_count))
    for plane in range(plane_count):
        directions[plane, plane * SCALE_COUNT : (plane + 1) * SCALE_COUNT] = COLOUR_CAST_STD if plane else EXPOSURE_STD
    directions[-1, plane_count * SCALE_COUNT : -2 * SCALE_COUNT] = EXPOSURE_STD
    return directions.T @ directions + MIN_STD**2 * np.eye(descriptor_count)


def _cluster_samples(samples: np.ndarray, max_count: int) -> list[np.ndarray]:
    """Split `samples` by k-means. Farthest-point initialization gives a rare but distinct class its own cluster."""
    centres, distances = [samples.mean(axis=0)], np.full(len(samples), np.inf)
    while len(centres) < max_count:
        distances = np.minimum(distances, np.square(samples - centres[-1]).sum(axis=1))
        centres.append(samples[distances.argmax()])
    for _ in range(CLUSTERING_ITERATIONS):
        labels = (np.square(centres).sum(axis=1) - 2 * samples @ np.transpose(centres)).argmin(axis=1)
        clusters = [samples[labels == label] for label in np.unique(labels)]
        centres = [cluster.mean(axis=0) for cluster in clusters]
    return clusters
