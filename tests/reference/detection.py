"""The detector's metrics and features, computed slowly from their definitions."""

import numpy as np
from skimage.measure import label


def compute_auroc(scores, is_positive):
    """Return the fraction of pairs in which the positive scores higher. A tie counts half."""
    differences = np.subtract.outer(scores[is_positive], scores[~is_positive])
    return np.mean((differences > 0) + (differences == 0) / 2)


def compute_aupro(heat_maps, truths, max_rate=0.3):
    """Integrate the mean overlap of the 8-connected regions over the false-positive rate, threshold by threshold."""
    negatives = np.concatenate([heat_map[~truth] for heat_map, truth in zip(heat_maps, truths, strict=True)])
    regions = []
    for heat_map, truth in zip(heat_maps, truths, strict=True):
        labels = label(truth, connectivity=2)
        regions += [heat_map[labels == index] for index in range(1, labels.max() + 1)]
    thresholds = [np.inf, *np.unique(heat_maps)[::-1]]
    rates = [np.mean(negatives >= threshold) for threshold in thresholds]
    overlaps = [np.mean([np.mean(region >= threshold) for region in regions]) for threshold in thresholds]
    return np.interp((np.arange(10**5) + 0.5) * max_rate / 10**5, rates, overlaps).mean()


def compute_line_extremes(plane, step):
    """Return the highest and the negated lowest mean ridge along 8 `step`s, in each cell of 4×4 pixels."""
    step = np.array(step)
    normal = np.array([step[1], -step[0]]) * (2 // np.abs(step).max())

    def get_value(position):
        return plane[*position] if (position >= 0).all() and (position < plane.shape).all() else np.nan

    extremes = np.zeros((2, plane.shape[0] // 4, plane.shape[1] // 4))
    for y, x in np.ndindex(plane.shape):
        positions = [np.array([y, x]) + count * step for count in range(-3, 5)]
        ridges = [get_value(p) - (get_value(p + normal) + get_value(p - normal)) / 2 for p in positions]
        mean = np.nansum(ridges) / 8
        extremes[:, y // 4, x // 4] = np.maximum(extremes[:, y // 4, x // 4], [mean, -mean])
    return extremes


def compute_context(grid, weights):
    """Return for each 8×8 cells of a 2-D `grid` the median of the means of the surrounding 6×6 blocks of 4×4 cells."""
    context = np.zeros((grid.shape[0] // 8, grid.shape[1] // 8))
    for row, column in np.ndindex(context.shape):
        tops, lefts = (range(max(8 * index - 8, 0), 8 * index + 16, 4) for index in (row, column))
        blocks = [np.s_[top : top + 4, left : left + 4] for top in tops for left in lefts]
        means = [np.average(grid[block], weights=weights[block]) for block in blocks if weights[block].any()]
        context[row, column] = np.median(means or 0)
    return context
