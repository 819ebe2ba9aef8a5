"""Outliers, clusters and representative rows, measured against a bounded sample so that time is linear in the rows."""

from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import pdist, squareform
lazy from sklearn.utils.extmath import randomized_svd

from ..estimators.base import compute_standardization, iter_row_batches
from ..features.table import FeatureReader, read_chunk

AXIS_COUNT, MAX_NEIGHBOURS = 48, 10
OUTLIER_DEVIATIONS, MIN_OUTLIER_SCORE = 3, 1.3
MAX_CLUSTERS, MIN_POINTS_PER_CLUSTER, KMEANS_ITERATIONS = 24, 3, 10
SILHOUETTE_TOLERANCE = 0.9  # the silhouette favours few clusters, so the finest cut with this fraction of the best wins


@dataclass
class ReferenceSample:
    """Sampled rows on their principal axes, and the centres of their clusters."""

    mean: np.ndarray
    scale: np.ndarray
    axes: np.ndarray  # features × axes
    points: np.ndarray  # rows × axes
    duplicate_ids: np.ndarray  # of each point, ascending; a row's own duplicate is not its neighbour
    centres: np.ndarray

    @classmethod
    def fit(cls, x: np.ndarray, duplicate_ids: np.ndarray) -> ReferenceSample:
        """Project the rows `x`, and cluster those that are not outliers."""
        mean, scale = (array.astype(x.dtype) for array in compute_standardization(x))
        scaled = (x - mean) / scale
        axes = randomized_svd(scaled, min(AXIS_COUNT, *x.shape), n_iter=4, random_state=0)[2].T
        sample = cls(mean, scale, axes, (scaled @ axes).astype(np.float32), duplicate_ids, np.ones((1, axes.shape[1])))
        is_outlier, _ = score_outliers(sample.measure_rows(x, duplicate_ids)[0])
        sample.centres = _find_cluster_centres(normalize_rows(sample.points[~is_outlier]))
        return sample

    def measure_rows(self, chunk: np.ndarray | FeatureReader, duplicate_ids: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return each row's distance to its k-th nearest point, its cluster, and its cosine to that one's centre."""
        x, point_count = read_chunk(chunk), len(self.points)
        distances, clusters, similarities = (np.empty(len(x), dtype) for dtype in (np.float32, np.int32, np.float32))
        rank, norms = np.clip(point_count // 10, 1, MAX_NEIGHBOURS) - 1, np.einsum("ij,ij->i", self.points, self.points)
        point_indices = np.searchsorted(self.duplicate_ids, duplicate_ids).clip(max=point_count - 1)
        is_sampled = (self.duplicate_ids[point_indices] == duplicate_ids) & (point_count > 1)
        for batch in iter_row_batches(len(x), max(point_count, x.shape[1])):
            scaled = (x[batch] - self.mean) / self.scale
            points = (scaled @ self.axes).astype(np.float32, copy=False)
            squares = points @ (-2 * self.points.T)
            squares += norms
            squares[is_sampled[batch], point_indices[batch][is_sampled[batch]]] = np.inf
            squares.partition(rank, axis=1)
            # The norm is that of the unprojected row, so that the residual off the axes counts too.
            distances[batch] = np.sqrt((squares[:, rank] + np.einsum("ij,ij->i", scaled, scaled)).clip(0))
            cosines = normalize_rows(points) @ self.centres.T
            clusters[batch], similarities[batch] = cosines.argmax(axis=1), cosines.max(axis=1)
        return distances, clusters, similarities


def score_outliers(distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the outliers among the neighbour `distances`, and each distance divided by the median."""
    scores = distances / (np.median(distances[distances > 0]) if distances.any() else 1)
    log_deviation = 1.4826 * np.median(np.abs(np.log(scores[scores > 0]))) if distances.any() else 0
    return scores > max(np.exp(OUTLIER_DEVIATIONS * log_deviation), MIN_OUTLIER_SCORE), scores


def normalize_rows(points: np.ndarray) -> np.ndarray:
    """Scale each row to unit length, which gives loose and tight clusters about the same diameter."""
    return points / np.linalg.norm(points, axis=1, keepdims=True).clip(1e-12)


def _find_cluster_centres(points: np.ndarray) -> np.ndarray:
    """Cut Ward's dendrogram of the normalized `points` where the silhouette is high, and refine by k-means."""
    labels = np.zeros(len(points), np.intp)
    if (max_count := min(MAX_CLUSTERS, len(points) // MIN_POINTS_PER_CLUSTER)) > 1:
        tree, matrix = linkage(distances := pdist(points), "ward"), squareform(distances)
        cuts = [fcluster(tree, count, "maxclust") - 1 for count in range(2, max_count + 1)]
        scores = np.array([compute_silhouette(matrix, cut) for cut in cuts])
        if scores.max() > 0:
            labels = cuts[np.flatnonzero(scores >= SILHOUETTE_TOLERANCE * scores.max())[-1]]
    for _ in range(KMEANS_ITERATIONS):
        centres = normalize_rows((np.unique(labels)[:, None] == labels) @ points)
        labels = (points @ centres.T).argmax(axis=1)
    return centres


def compute_silhouette(distances: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean silhouette coefficient of the clusters `labels`, from a square matrix of `distances`.

    scikit-learn's `silhouette_score` takes four times as long, which would add about a second to an audit.
    """
    sizes, own_cells = np.bincount(labels), (np.arange(len(labels)), labels)
    if len(sizes) < 2:
        return 0.0
    sums = distances @ (labels[:, None] == np.arange(len(sizes))).astype(float)
    within, means = sums[own_cells] / np.maximum(sizes[labels] - 1, 1), sums / sizes
    means[own_cells] = np.inf
    nearest = means.min(axis=1)
    return float(((nearest - within) / np.maximum(nearest, within).clip(1e-12) * (sizes[labels] > 1)).mean())


def select_representatives(points: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of `count` normalized `points` by greedy facility location, so any prefix covers the rest."""
    similarities, coverage, indices = points @ points.T, np.full(len(points), -1, points.dtype), list[int]()
    for _ in range(min(count, len(points))):
        gains = np.maximum(similarities, coverage).sum(axis=1, dtype=np.float64)
        gains[indices] = -np.inf
        indices.append(int(gains.argmax()))
        coverage = np.maximum(coverage, similarities[indices[-1]])
    return np.array(indices, np.intp)
