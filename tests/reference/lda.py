"""Slow reference implementations of linear discriminant analysis, written from its definition."""

import numpy as np


def predict_lda(x, y, x_test, shrinkage, scale=None):
    return np.unique(y)[compute_lda_scores(x, y, x_test, shrinkage, scale).argmax(axis=1)]


def compute_residuals(x, y):
    """Return the class means, and each row of `x` minus its class mean."""
    classes, class_indices = np.unique(y, return_inverse=True)
    means = np.array([x[y == label].mean(axis=0) for label in classes])
    return means, x - means[class_indices]


def compute_lda_scores(x, y, x_test, shrinkage, scale):
    """Return (test rows, classes) log posteriors up to a constant, from the full covariance matrix."""
    means, residuals = compute_residuals(x, y)
    scale = residuals.std(axis=0) if scale is None else scale
    covariance = (residuals / scale).T @ (residuals / scale) / len(x) + shrinkage * np.eye(x.shape[1])
    deviations = (x_test[:, None] - means) / scale
    distances = np.einsum("nki,ij,nkj->nk", deviations, np.linalg.pinv(covariance, 1e-10), deviations)
    return np.log(np.unique(y, return_counts=True)[1]) - distances / 2


def predict_leave_one_out(x, y, shrinkage, scale=None):
    """Predict each row from a model that is fitted to all other rows."""
    train_masks = ~np.eye(len(x), dtype=bool)
    return np.concatenate([predict_lda(x[train], y[train], x[~train], shrinkage, scale) for train in train_masks])


def predict_leave_one_out_at_fixed_scale(x, y, shrinkage):
    """Refit for each row, but with the feature scale computed once from all rows, as the closed form does."""
    return predict_leave_one_out(x, y, shrinkage, compute_residuals(x, y)[1].std(axis=0))
