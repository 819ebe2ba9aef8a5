"""The threshold for a false-alarm rate, from the scores of held-out good images.

An image's score is a maximum over many cells, so its logarithm is modelled by a Gumbel distribution wherever the
scores are too few to speak for themselves.
"""

import math

import numpy as np
from scipy.special import ndtri, stdtrit

PRIOR_STD, PRIOR_COUNT = 0.1, 3  # of the log scores; the prior counts as so many images
MIN_SCORE = 1e-3  # identical images have distances of 0
GUMBEL_SCALE = math.sqrt(6) / math.pi  # of the distribution with a standard deviation of 1
GUMBEL_QUARTILE_RANGE = GUMBEL_SCALE * math.log(math.log(4) / math.log(4 / 3))
MIN_OUTLIER_IMAGE_COUNT = 5
MAX_OUTLIER_RATE, MAX_FALSE_OUTLIERS = 1e-3, 0.05  # expected of good images: for each one, and in total


def estimate_threshold(scores: np.ndarray, false_alarm_rate: float) -> float:
    """Return the value that a new good image's score exceeds with a probability of `false_alarm_rate`.

    From 1 / `false_alarm_rate` − 1 `scores` on, it is their quantile, which assumes no distribution. With fewer, it is
    extrapolated, and is at least their maximum.
    """
    log_scores = _compute_log_scores(scores)
    if (len(scores) + 1) * false_alarm_rate >= 1:
        return math.exp(np.quantile(log_scores, 1 - false_alarm_rate, method="weibull"))
    limit = _compute_prediction_limit(log_scores.mean(), _compute_std(log_scores), len(scores), false_alarm_rate)
    return math.exp(max(limit, log_scores.max()))


def estimate_tail_exponent(scores: np.ndarray) -> float:
    """Return β, such that an image of k times the area has the same false-alarm rate at k^β times the threshold."""
    return min(GUMBEL_SCALE * _pool_with_prior(_compute_std(_compute_log_scores(scores)), len(scores)), 1)


def find_outliers(scores: np.ndarray, margin: float = 1) -> np.ndarray:
    """Return a mask of the `scores` that exceed those of good images by a factor of `margin`. Under a quarter may."""
    if len(scores) < MIN_OUTLIER_IMAGE_COUNT:
        return np.zeros(len(scores), bool)
    log_scores = _compute_log_scores(scores)
    lower, median, upper = np.quantile(log_scores, [0.25, 0.5, 0.75])
    std = (upper - lower) / GUMBEL_QUARTILE_RANGE
    rate = min(MAX_OUTLIER_RATE, MAX_FALSE_OUTLIERS / len(scores))
    return log_scores > _compute_prediction_limit(median, std, len(scores), rate) + math.log(margin)


def _compute_log_scores(scores: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(scores, MIN_SCORE, dtype=float))


def _compute_std(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) if len(values) > 1 else 0


def _pool_with_prior(std: float, count: int) -> float:
    return math.sqrt(((count - 1) * std**2 + PRIOR_COUNT * PRIOR_STD**2) / (count - 1 + PRIOR_COUNT))


def _compute_prediction_limit(mean: float, std: float, count: int, rate: float) -> float:
    """Return the Gumbel quantile for the upper tail `rate`, widened as Student's t widens a normal prediction limit."""
    quantile = GUMBEL_SCALE * (-math.log(-math.log1p(-rate)) - np.euler_gamma)
    widening = stdtrit(count - 1 + PRIOR_COUNT, rate) / ndtri(rate) * math.sqrt(1 + 1 / count)
    return mean + quantile * widening * _pool_with_prior(std, count)
