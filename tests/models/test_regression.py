"""Predicting a number: its evaluation, its model and its prediction interval."""

import json

import numpy as np
import pytest
from helpers import SMALL_SPEC, run_cli, save_image, write_manifest
from scipy.ndimage import gaussian_filter
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error
from synthetic_features import make_feature_array, make_regression

import daskgraphtex as dgt
from daskgraphtex.features.targets import parse_numbers


def make_features(x, **columns):
    return make_feature_array({"block": x}, **columns)


@pytest.fixture(scope="module")
def grain_store(tmp_path_factory):
    """A store of noise whose grain size is the target, from a manifest with semicolons and decimal commas."""
    directory, rng = tmp_path_factory.mktemp("grains"), np.random.default_rng(0)
    lines = ["Path;Grain size;Batch;Kind"]
    for index, size in enumerate(rng.uniform(0.5, 2, 80).round(2)):
        noise = gaussian_filter(rng.normal(size=(32, 32)), size)
        save_image(directory / f"{index}.png", np.uint8((128 + 30 * noise / noise.std()).clip(0, 255)))
        size_text = "n/a" if index == 7 else str(size).replace(".", ",")
        lines.append(f"{index}.png;{size_text};{index % 3};{'fine' if size < 1.2 else 'coarse'}")
    (directory / "list.csv").write_text("\n".join(lines))
    dgt.extract(directory / "list.csv", directory / "store.zarr", SMALL_SPEC)
    return directory / "store.zarr"


@pytest.mark.slow
def test_regression_is_evaluated_reported_and_run_from_a_job(grain_store, tmp_path):
    (evaluation,) = dgt.evaluate(grain_store, target="Grain size")
    metrics = (r2_score, root_mean_squared_error, mean_absolute_error)
    expected = [metric(evaluation.predictions.value, evaluation.predictions.predicted) for metric in metrics]
    assert [evaluation.r2, evaluation.rmse, evaluation.mae] == pytest.approx(expected)
    assert (evaluation.classifier, evaluation.left_out) == ("ridge", {"no grain_size": 1})
    assert 0.8 < evaluation.interval[0] < evaluation.r2 < evaluation.interval[1]
    (printed,) = json.loads(run_cli("evaluate", grain_store, "--target", "grain_size", "--json").stdout)
    assert printed["r2"] == pytest.approx(evaluation.r2)
    assert "accuracy" not in printed

    (tmp_path / "job.toml").write_text(
        f'descriptors = "{SMALL_SPEC}"\ncollection.images = "{grain_store.parent}/list.csv"\n'
        '[[evaluations]]\ntarget = "grain_size"\n[[evaluations]]\ntarget = "kind"\n'
    )
    stdout, report = run_cli("run", tmp_path / "job.toml").stdout, (tmp_path / "job.html").read_text()
    for text in (f"{evaluation.r2:.3f}", "RMSE", "accuracy %"):
        assert text in stdout
    for text in ("Predicted against true", "--target grain_size", "kind, measured by leave-one-out"):
        assert text in report
    assert dgt.results([tmp_path / "job.zarr"]).r2[0] == pytest.approx(evaluation.r2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "classifier", [None, "knn", "forest:trees=10", Ridge(), RandomForestRegressor(5, random_state=0)], ids=repr
)
def test_saved_regressor_predicts_a_value_and_an_interval(classifier, grain_store, tmp_path):
    path = tmp_path / "model.npz"
    model = dgt.train(grain_store, path, None, classifier, target="grain_size", augment=classifier is None)
    table = dgt.load_model(path).predict(grain_store.parent / "list.csv")
    assert list(table) == ["image", "value", "low", "high", "unfamiliar", "error", "novelty"]
    assert model.r2 > 0.7
    assert table.value.between(table.low, table.high, "neither").all()
    np.testing.assert_allclose(table.value, model.predict(grain_store).value, rtol=1e-5)


def test_interval_covers_90_percent():
    x, y = make_regression(0, 6000, 20)
    table = dgt.train(make_features(x[:2000], mass=y[:2000]), target="mass").predict(make_features(x[2000:]))
    assert 0.87 < ((table.low <= y[2000:]) & (y[2000:] <= table.high)).mean() < 0.93


def test_interval_is_clipped_only_at_a_bound_that_many_specimens_share(tmp_path):
    x, y = make_regression(0, 3000, 20)
    y = y.clip(max=1)
    dgt.train(make_features(x[:1000], mass=y[:1000]), tmp_path / "model.npz", target="mass")
    model = dgt.load_model(tmp_path / "model.npz")
    table = model.predict(make_features(x[1000:]))
    assert (model.bounds, table.high.max(), table.value.max()) == ((None, 1), 1, 1)
    assert (table.low < table.high).all()
    assert 0.87 < ((table.low <= y[1000:]) & (y[1000:] <= table.high)).mean() < 0.95
    group = np.arange(100) // 10
    assert dgt.train(make_features(x[:100], mass=group / 2, group=group), target="mass").bounds == (None, None)


@pytest.mark.slow
def test_random_targets_score_no_better_than_their_mean():
    rng, evaluations = np.random.default_rng(0), []
    for group_count, feature_count in [(6, 300), (20, 8), (30, 300)] * 8:
        group = np.repeat(np.arange(group_count), 2)
        x, y = rng.normal(size=(group_count, feature_count))[group], rng.normal(size=group_count)[group]
        features = make_features(x + 0.05 * rng.normal(size=x.shape), mass=y, group=group)
        evaluations += dgt.evaluate(features, target="mass")
    assert np.mean([evaluation.r2 for evaluation in evaluations]) < 0
    assert np.mean([evaluation.interval[0] > 0 for evaluation in evaluations]) <= 0.05


def test_numbers_are_parsed_in_either_decimal_convention():
    texts = ["0,5", "1.234,5", "2.5", "-1,250", "", "N/A", "1e-3", " 7 ", "−2"]
    numbers, invalid_texts = parse_numbers(np.array(texts, object))
    np.testing.assert_array_equal(numbers, [0.5, 1234.5, 2.5, -1.25, np.nan, np.nan, 0.001, 7, -2])
    assert not invalid_texts


@pytest.mark.parametrize("texts", [["1,250", "900"], ["5 kg", "7 mm", "8 mm"]])
def test_ambiguous_number_or_unit_is_reported(texts):
    assert parse_numbers(np.array(texts, object))[1] == texts[:1]


@pytest.mark.slow
def test_where_accepts_decimal_commas(grain_store):
    queries = ("grain_size > 1.25", "grain_size > 1,25", "grain_size > 1,25 and batch in (0,1,2) and kind != '1,5'")
    (row_count,) = {dgt.evaluate(grain_store, target="grain_size", where=query)[0].rows for query in queries}
    assert 20 < row_count < 60


@pytest.mark.slow
def test_estimator_and_column_determine_the_task(grain_store):
    assert dgt.evaluate(grain_store, target="batch", classifier="lda")[0].classes == ["0", "1", "2"]
    assert dgt.evaluate(grain_store, target="kind", classifier="knn")[0].accuracy > 0.8
    with pytest.raises(dgt.Refused, match="did you mean"):
        dgt.evaluate(grain_store, target="grain")
    with pytest.raises(dgt.Refused, match="should hold numbers"):
        dgt.evaluate(grain_store, target="kind", classifier=Ridge())


@pytest.mark.slow
def test_fractional_labels_suggest_regression(grain_store, tmp_path):
    paths, store = [grain_store.parent / f"{index}.png" for index in range(24)], tmp_path / "store.zarr"
    dgt.extract(write_manifest(tmp_path / "list.csv", path=paths, label=np.arange(24) / 7), store, SMALL_SPEC)
    assert "--target label" in run_cli("evaluate", store, exit_code=2).stderr
    assert "R²" in run_cli("train", store, tmp_path / "model.npz", "--target", "label", "--no-augment").stdout
    dgt.extract(write_manifest(tmp_path / "list.csv", path=paths, label=np.arange(24) % 4 / 3), store, SMALL_SPEC)
    assert "--target label" in dgt.evaluate(store)[0].notes[-1]
