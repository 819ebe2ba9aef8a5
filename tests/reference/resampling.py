"""Lanczos resampling, from its definition."""

import numpy as np


def resample_lanczos(pixels, zoom, is_valid=None):
    """Return the weighted mean of the valid `pixels` around the centre of each pixel of a grid with `zoom`."""
    is_valid = np.ones(pixels.shape, bool) if is_valid is None else is_valid

    def compute_weights(index, length):
        distances = (np.arange(length) + 0.5 - (index + 0.5) / zoom) * min(zoom, 1)
        return np.sinc(distances) * np.sinc(distances / 3) * (np.abs(distances) < 3)

    result = np.empty([round(side * zoom) for side in pixels.shape])
    for y, x in np.ndindex(result.shape):
        weights = np.outer(compute_weights(y, pixels.shape[0]), compute_weights(x, pixels.shape[1])) * is_valid
        result[y, x] = (weights * pixels).sum() / weights.sum() if weights.sum() else np.nan
    return result
