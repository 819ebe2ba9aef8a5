"""Slow reference implementations of fingerprints and their comparison. A thumbnail is a 32×32 array of cell means."""

import numpy as np
from scipy.fft import dctn
from scipy.ndimage import uniform_filter


def compute_cell_means(pixels, side=32):
    """Return the thumbnail of `pixels`. Upscaling by `side` first makes each cell an integer number of pixels."""
    height, width = pixels.shape[:2]
    upscaled = np.repeat(np.repeat(pixels.astype(float), side, axis=0), side, axis=1)
    return upscaled.reshape(side, height, side, width, -1).mean(axis=(1, 3))


def list_orientations(thumbnail):
    return [np.rot90(pose, rotation) for pose in (thumbnail, thumbnail.T) for rotation in range(4)]


def compute_outline_distance(first, second):
    """Return the minimum number of differing signs in the lowest DCT coefficients, over all orientations."""
    return min(((dctn(first)[:16, :16] > 0) != (dctn(pose)[:16, :16] > 0)).sum() for pose in list_orientations(second))


def compute_detail_agreement(first, second):
    """Return the sign agreement of the mixed differences where both have low contrast, and in the worst region."""
    details = [cells[1:, 1:] - cells[1:, :-1] - cells[:-1, 1:] + cells[:-1, :-1] for cells in (first, second)]
    agreement = np.sign(details[0] * details[1])
    contrasts = [uniform_filter(abs(detail), 3, mode="nearest") for detail in details]
    is_low_contrast = (contrasts[0] <= np.median(contrasts[0])) & (contrasts[1] <= np.median(contrasts[1]))
    symmetric = np.delete(np.delete(agreement, 15, 0), 15, 1)
    regions = [symmetric[y : y + 10, x : x + 10].mean() for y in range(0, 21, 5) for x in range(0, 21, 5)]
    return agreement[is_low_contrast].mean(), min(regions)
