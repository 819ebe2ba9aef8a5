"""95% intervals for area fractions, from whatever is known about the classifier's error.

A *field* is an image, or one slice of a stack. A field's interval covers the classifier's error in it. The interval of
the total also covers the variation between images, so it is one for the material that the images were drawn from.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, stdtrit

TAIL_PROBABILITY = 0.025
PRIOR_DEGREES_OF_FREEDOM = 2  # the weight of the assumed spread of errors, against the spread that is observed


class Estimate(NamedTuple):
    """Estimates of true fractions with their bounds. The last axis of each array is the class."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def include(self, fractions: np.ndarray) -> Estimate:
        """Return this estimate with its bounds extended to `fractions`, and all values clipped to 0 to 1."""
        low, high = np.minimum(self.low, fractions), np.maximum(self.high, fractions)
        return Estimate(self.value.clip(0, 1), low.clip(0, 1), high.clip(0, 1))


class Estimates(NamedTuple):
    """An `Estimate` of (field, class), and one of (class,) for the pixels of all fields together."""

    fields: Estimate
    total: Estimate


def normalize_counts(counts: np.ndarray) -> np.ndarray:
    """Divide `counts` by their sums along the last axis. Where a sum is 0, the result is NaN."""
    with np.errstate(invalid="ignore"):
        return counts / counts.sum(axis=-1, keepdims=True)


def estimate_from_confidence(pixel_counts: np.ndarray, error_counts: np.ndarray) -> Estimates:
    """Bound the fractions by the errors that the classifier expects, assuming that none of them cancel.

    Both arguments are (field, class). `error_counts` sums 1 − confidence over the pixels that are mapped as a class.
    """

    def estimate(counts: np.ndarray, errors: np.ndarray) -> Estimate:
        fractions = normalize_counts(counts)
        false_fractions = errors / np.maximum(counts.sum(axis=-1, keepdims=True), 1)
        missed_fractions = false_fractions.sum(axis=-1, keepdims=True) - false_fractions
        return Estimate(fractions, fractions - false_fractions, fractions + missed_fractions)

    return Estimates(estimate(pixel_counts, error_counts), estimate(pixel_counts.sum(axis=0), error_counts.sum(axis=0)))


def estimate_from_errors(
    pixel_counts: np.ndarray, true_fractions: np.ndarray, errors: np.ndarray, error_rate: float
) -> Estimates:
    """Add the mean error of some fully labelled images to the fractions of the others, with Student's t intervals.

    Parameters
    ----------
    pixel_counts, true_fractions : (field, class). The latter is NaN for a field with no full truth.
    errors : (labelled image, class): true minus mapped fractions.
    error_rate : the fraction of those images' pixels that is misclassified. Half of it is the assumed standard
        deviation of an error, as one or two images cannot show that.
    """
    sample_size, bias = len(errors), errors.mean(axis=0)
    degrees_of_freedom = sample_size - 1 + PRIOR_DEGREES_OF_FREEDOM
    squares = np.square(errors - bias).sum(axis=0) + PRIOR_DEGREES_OF_FREEDOM * (error_rate / 2) ** 2
    spread = stdtrit(degrees_of_freedom, 1 - TAIL_PROBABILITY) * np.sqrt(squares / degrees_of_freedom)

    def correct_fractions(counts: np.ndarray) -> np.ndarray:
        return normalize_counts((normalize_counts(counts) + bias).clip(0))

    is_estimated = np.isnan(true_fractions[:, :1])
    values = np.where(is_estimated, correct_fractions(pixel_counts), true_fractions)
    margins = is_estimated * spread * np.sqrt(1 + 1 / sample_size)

    weights = normalize_counts(pixel_counts.sum(axis=1))
    estimated_weights = weights[is_estimated[:, 0]]
    # The estimated fields are corrected together, as clipping each of them at 0 would add a bias.
    estimated_fractions = np.nan_to_num(correct_fractions(pixel_counts[is_estimated[:, 0]].sum(axis=0)))
    total = weights @ np.nan_to_num(true_fractions) + estimated_weights.sum() * estimated_fractions
    margin = spread * np.sqrt(estimated_weights.sum() ** 2 / sample_size + np.square(estimated_weights).sum())
    return Estimates(
        Estimate(values, values - margins, values + margins), Estimate(total, total - margin, total + margin)
    )


def estimate_from_points(stratum_sizes: np.ndarray, points: np.ndarray) -> Estimates:
    """Estimate the fractions from a simple random sample of pixels, post-stratified by the map (Olofsson et al. 2014).

    A field is corrected by the error rates of all points. Its bounds rest on its own points alone, since those rates
    vary greatly between fields.

    Parameters
    ----------
    stratum_sizes : (field, stratum): the pixel count of each mapped class, and last that of the unknown pixels.
    points : (point, 3): the field, the stratum and the true class, from 0. The index after the last class is for a
        point that belongs to no class.
    """
    stratum_count = stratum_sizes.shape[1]

    def count_points(selected: np.ndarray) -> np.ndarray:
        bins = selected[:, 1] * stratum_count + selected[:, 2]
        return np.bincount(bins, minlength=stratum_count**2).reshape(stratum_count, stratum_count)

    counts = count_points(points)
    # (stratum, class). In a stratum with no points, the map is taken to be right.
    rates = np.where(counts.any(axis=1, keepdims=True), normalize_counts(counts), np.eye(stratum_count))[:, :-1]

    def estimate(sizes: np.ndarray, own_counts: np.ndarray) -> Estimate:
        value, mapped_weights = normalize_counts(sizes @ rates), normalize_counts(sizes * rates.sum(axis=1))[:-1]
        return Estimate(value, *_compute_stratified_bounds(mapped_weights, own_counts[:, :-1])).include(value)

    fields = [estimate(sizes, count_points(points[points[:, 0] == index])) for index, sizes in enumerate(stratum_sizes)]
    return Estimates(Estimate(*np.stack(fields, axis=1)), estimate(stratum_sizes.sum(axis=0), counts))


def _compute_stratified_bounds(mapped_weights: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's bounds, from the fraction that is mapped as it and from `counts` of (stratum, true class).

    They combine Clopper-Pearson intervals in two strata, where the class is mapped and where it is not, by recovering
    the variances (Zou and Donner 2008). A normal approximation would fail for rare classes.
    """
    weights, mapped_sizes = np.stack([mapped_weights, 1 - mapped_weights]), counts.sum(axis=1)[:-1]
    sizes = np.stack([mapped_sizes, counts.sum() - mapped_sizes])
    hits = np.stack([counts.diagonal(), counts.sum(axis=0) - counts.diagonal()])
    rates = np.where(sizes > 0, hits / np.maximum(sizes, 1), [[1], [0]])
    lows = np.where(hits > 0, betaincinv(hits, sizes - hits + 1, TAIL_PROBABILITY), 0)
    highs = np.where(hits < sizes, betaincinv(hits + 1, sizes - hits, 1 - TAIL_PROBABILITY), 1)
    centre = (weights * rates).sum(axis=0)
    return centre - np.hypot(*weights * (rates - lows)), centre + np.hypot(*weights * (highs - rates))


def add_image_variation(total: Estimate, image_counts: np.ndarray) -> Estimate:
    """Widen `total` by the standard error of a ratio over images. `image_counts` are pixels, as (image, class)."""
    sizes = image_counts.sum(axis=1, keepdims=True)
    if (image_count := np.count_nonzero(sizes)) < 2:
        return total
    residuals = (image_counts - sizes * normalize_counts(image_counts.sum(axis=0))) / sizes.sum()
    standard_error = np.sqrt(np.square(residuals).sum(axis=0) * image_count / (image_count - 1))
    margin = stdtrit(image_count - 1, 1 - TAIL_PROBABILITY) * standard_error
    value, low, high = total
    return Estimate(value, value - np.hypot(value - low, margin), value + np.hypot(high - value, margin))
