"""The threshold keeps its false-alarm rate, whether it is a quantile or is extrapolated."""

import numpy as np
import pytest
from scipy.stats import gumbel_r

from daskgraphtex.dense.anomaly.threshold import estimate_tail_exponent, estimate_threshold, find_outliers

LOG_SCORES = gumbel_r(scale=0.1)


def draw_scores(*shape):
    return np.exp(LOG_SCORES.rvs(shape, random_state=0))


@pytest.mark.parametrize(("image_count", "rate"), [(4, 0.01), (20, 0.01), (300, 0.01), (40, 0.1)])
def test_the_mean_false_alarm_rate_is_near_the_requested_one(image_count, rate):
    thresholds = [estimate_threshold(scores, rate) for scores in draw_scores(200, image_count)]
    assert rate / 10 < LOG_SCORES.sf(np.log(thresholds)).mean() < 1.3 * rate


def test_the_tail_exponent_keeps_the_rate_for_an_image_of_100_times_the_area():
    scores = draw_scores(2000)
    threshold = estimate_threshold(scores, 0.05) * 100 ** estimate_tail_exponent(scores)
    assert 1 - LOG_SCORES.cdf(np.log(threshold)) ** 100 == pytest.approx(0.05, rel=0.4)


def test_outliers_do_not_hide_each_other():
    scores = draw_scores(40)
    assert not find_outliers(scores).any()
    scores[:6] *= 4
    assert np.flatnonzero(find_outliers(scores)).tolist() == list(range(6))
