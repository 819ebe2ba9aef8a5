"""Slow reference implementations of landmarks and their matching, written from docs/methods.md."""

import numpy as np
from scipy import ndimage
from scipy.fft import dctn

RADIUS, STEP = 8, 3
ORDERS = sorted(np.ndindex(10, 10), key=lambda order: np.hypot(*order))[6:70]


def compute_response(grey):
    smooth = ndimage.convolve(grey.astype(float), np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1]) / 256)

    def shift(y, x):
        return np.roll(smooth, (-y * STEP, -x * STEP), (0, 1))

    xx, yy = shift(0, 1) + shift(0, -1) - 2 * smooth, shift(1, 0) + shift(-1, 0) - 2 * smooth
    return np.abs(xx * yy - ((shift(1, 1) + shift(-1, -1) - shift(1, -1) - shift(-1, 1)) / 4) ** 2)


def select_positions(grey):
    """Return the 64 candidates that lie farthest from a stronger one."""
    response, best = compute_response(grey), {}
    is_peak = response == ndimage.maximum_filter(response, 3)
    height, width = np.subtract(grey.shape, 2 * RADIUS)
    for y, x in np.argwhere(is_peak[RADIUS:-RADIUS, RADIUS:-RADIUS]):
        cell = y * 16 // height, ((x + 1) * 16 - 1) // width
        best[cell] = max(best.get(cell, (0,)), (response[y + RADIUS, x + RADIUS], y + RADIUS, x + RADIUS))
    candidates = [best[cell] for cell in sorted(best)]

    def compute_radius(candidate):
        strength, y, x = candidate
        return min([(y - v) ** 2 + (x - u) ** 2 for other, v, u in candidates if other > strength], default=np.inf)

    return [candidate[1:] for candidate in sorted(candidates, key=compute_radius, reverse=True)[:64]]


def hash_patch(grey, y, x):
    """Try all eight poses of the patch, and hash the canonical one."""
    patch = grey[y - RADIUS : y + RADIUS + 1, x - RADIUS : x + RADIUS + 1].astype(float)
    poses = (dctn(np.rot90(pose, turns)) for pose in (patch, patch.T) for turns in range(4))
    canonical = next(pose for pose in poses if pose[1, 0] >= pose[0, 1] >= 0)
    return sum(int(canonical[order] > 0) << bit for bit, order in enumerate(ORDERS))


def compute_overlap_shares(corners, side):
    """Return, for each pair of square crops with these top left `corners`, the share of its area that both cover."""
    return (side - np.abs(corners[:, None] - corners)).clip(0).prod(axis=2) / side**2
