"""Intervals of a regression count specimens, not images."""

import numpy as np
import pytest
import xarray as xr
from sklearn.metrics import r2_score

import daskgraphtex as dgt


def draw_specimens(random, specimen_count, images_per_specimen, specimen_effect, signal=0.7):
    """Return features of specimens that each have one `mass`, and an offset with the scale `specimen_effect`."""
    groups = np.repeat(np.arange(specimen_count), images_per_specimen)
    mass = random.normal(size=specimen_count)[groups]
    offsets = specimen_effect * random.normal(size=(specimen_count, 8))[groups]
    features = signal * mass[:, None] + offsets + random.normal(size=offsets.shape)
    return xr.DataArray(features).assign_coords(mass=("dim_0", mass), group=("dim_0", groups))


def measure_coverage(model, dataset):
    predictions = model.predict(dataset)
    return ((predictions.low <= dataset.mass.values) & (dataset.mass.values <= predictions.high)).mean()


@pytest.mark.parametrize(
    ("specimen_count", "images_per_specimen", "specimen_effect", "draw_count", "max_coverage"),
    [(5, 20, 2, 80, 0.97), (5, 20, 0.2, 40, 0.99), (10, 10, 2, 40, 0.96), (200, 3, 2, 10, 0.92)],
)
@pytest.mark.slow
def test_prediction_interval_covers_new_specimens(
    specimen_count, images_per_specimen, specimen_effect, draw_count, max_coverage
):
    random, coverages = np.random.default_rng(0), []
    for _ in range(draw_count):
        model = dgt.train(draw_specimens(random, specimen_count, images_per_specimen, specimen_effect), target="mass")
        coverages.append(measure_coverage(model, draw_specimens(random, 400, 1, specimen_effect)))
    assert 0.87 <= np.mean(coverages) <= max_coverage


@pytest.mark.parametrize("signal", [0, 0.7])
@pytest.mark.slow
def test_r2_interval_of_five_specimens_contains_r2_on_new_specimens(signal):
    random, is_covered = np.random.default_rng(0), []
    for _ in range(30):
        training_set, test_set = (draw_specimens(random, *size, 1, signal) for size in ((5, 20), (1000, 1)))
        low, high = dgt.evaluate(training_set, target="mass")[0].interval
        predictions = dgt.train(training_set, target="mass").predict(test_set)
        is_covered.append(low <= r2_score(test_set.mass, predictions.value) <= high)
    assert np.mean(is_covered) >= 0.9


def test_r2_interval_of_one_tested_specimen_is_finite_and_wide():
    dataset = draw_specimens(np.random.default_rng(0), 8, 10, 1)
    dataset["mass"] = dataset.mass + dataset[:, 0].values
    dataset["split"] = xr.where(dataset.group == 0, "test", "train")
    (evaluation,) = dgt.evaluate(dataset, target="mass")
    assert evaluation.interval == pytest.approx((1 - 100 * (1 - evaluation.r2), 1 - (1 - evaluation.r2) / 100))
