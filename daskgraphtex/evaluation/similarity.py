"""A distance between rows of features, fitted to a bounded sample of a table."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..estimators.gaussian import GaussianModel
from ..features.origins import FeatureOrigins
from ..features.selection import Selection
from ..features.table import FeatureTable

MAX_SAMPLE_VALUES, SAMPLE_RUN_COUNT, MAX_AXES = 2**23, 16, 64
DISTANCE_BATCH_SIZE = 256  # rows, so that a batch stays in the CPU's cache


@dataclass
class DistanceMetric:
    """A squared distance that is the mean over standardized features, plus the sum over the discriminant axes.

    The axes dominate. The first term still ranks similar images first where two or three classes give few axes.
    """

    scale: np.ndarray  # each feature's standard deviation
    axes: np.ndarray  # features × axes; there are none without labels

    def compute_distances(self, x: np.ndarray, query: np.ndarray) -> np.ndarray:
        """Return the distance of each row of `x` from the feature vector `query`."""
        axes, weights = self.axes.astype(np.float32), (1 / (self.scale**2 * len(query))).astype(np.float32)
        squares = np.empty(len(x))
        for start in range(0, len(x), DISTANCE_BATCH_SIZE):
            offsets = x[batch := slice(start, start + DISTANCE_BATCH_SIZE)] - query
            projected = offsets @ axes
            squares[batch] = np.einsum("ij,ij->i", projected, projected) + np.square(offsets, out=offsets) @ weights
        return np.sqrt(squares)


def read_row_sample(table: FeatureTable, selection: Selection, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a bounded sample of `rows`, and its features. It is made of evenly spaced runs, to read few chunks."""
    if len(rows) > (max_count := MAX_SAMPLE_VALUES // selection.feature_count):
        run_length = max(max_count // SAMPLE_RUN_COUNT, 1)
        starts = np.linspace(0, len(rows) - run_length, SAMPLE_RUN_COUNT).astype(int)
        rows = rows[np.unique(starts[:, None] + np.arange(run_length))]
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 2048) + 1)
    return rows, np.concatenate([table.read_rows(selection, run) for run in runs])


def fit_metric(x: np.ndarray, labels: np.ndarray, origins: FeatureOrigins) -> DistanceMetric:
    """Fit a metric to the rows `x`, with discriminant axes if they have `labels`."""
    scale, axes, is_labelled = x.std(axis=0, dtype=np.float64), np.zeros((x.shape[1], 0)), labels != ""
    y, classes = pd.factorize(labels[is_labelled], sort=True)
    if 1 < len(classes) < len(y):
        model = GaussianModel.from_rows(x[is_labelled], y, origins, None, axis_count=0)
        means = model.compute_scaled_means() * np.sqrt(model.counts)[:, None]
        if len(means) > x.shape[1]:  # the same between-class scatter, from fewer rows
            means = np.linalg.qr(means, mode="r")
        solved = model.solve(means)
        eigenvalues, eigenvectors = (array[..., ::-1] for array in np.linalg.eigh(solved @ means.T))
        axis_count = min(int((eigenvalues > 1e-9 * eigenvalues[0]).sum()), MAX_AXES)
        axes = (solved / model.scale).T @ eigenvectors[:, :axis_count] / np.sqrt(eigenvalues[:axis_count])
    return DistanceMetric(np.where(scale > 1e-12, scale, 1), axes)
