"""LDA, its closed-form leave-one-out and the novelty model, against their reference implementations."""

from functools import reduce
from operator import add

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import lda as reference
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from synthetic_features import make_classification

import daskgraphtex as dgt
from daskgraphtex import LDA
from daskgraphtex.estimators import linear, novelty
from daskgraphtex.estimators.gaussian import GaussianModel, ScatterStatistics
from daskgraphtex.estimators.lda import ClosedFormLeaveOneOut, DescriptorEnsemble
from daskgraphtex.estimators.novelty import MahalanobisNovelty
from daskgraphtex.features.origins import FeatureOrigins

SEEDS = st.integers(0, 2**16)


@settings(max_examples=20)
@given(SEEDS, st.sampled_from([1, 5, 30, 90]), st.integers(2, 5))
def test_unshrunk_lda_equals_scikit_learn(seed, feature_count, class_count):
    x, y = make_classification(seed, 100, feature_count, class_count)
    x = np.column_stack([x, x[:, 0], np.ones(100)])  # a duplicate feature and a constant one
    expected = LinearDiscriminantAnalysis().fit(x[:60], y[:60]).predict(x[60:])
    np.testing.assert_array_equal(LDA(0).fit(x[:60], y[:60]).predict(x[60:]), expected)


@settings(max_examples=20)
@given(SEEDS, st.sampled_from([5, 90]), st.sampled_from([0.001, 1, 10]))
def test_shrunk_lda_equals_reference_in_primal_and_dual_form(seed, feature_count, shrinkage):
    x, y = make_classification(seed, 70, feature_count)
    expected = reference.predict_lda(x[:40], y[:40], x[40:], shrinkage)
    np.testing.assert_array_equal(LDA(shrinkage).fit(x[:40], y[:40]).predict(x[40:]), expected)


@settings(max_examples=20)
@given(SEEDS, st.sampled_from([3, 12, 40]), st.sampled_from([0, 0.01, 2]))
def test_closed_form_leave_one_out_equals_refitting(seed, feature_count, shrinkage):
    x, y = make_classification(seed, 25, feature_count)
    y[:5] = [4, 0, 1, 2, 3]  # the first row is the only one of its class
    x = np.column_stack([x, np.arange(25) == 7])  # only row 7 has this feature, so its leverage is 1
    model = GaussianModel.from_rows(x, y, FeatureOrigins.from_feature_count(feature_count + 1), shrinkage)
    expected = reference.predict_leave_one_out_at_fixed_scale(x, y, shrinkage)
    np.testing.assert_array_equal(ClosedFormLeaveOneOut(model).predict_scored(0, x, y).predicted, expected)


@pytest.mark.parametrize(
    ("feature_count", "is_streamed"), [(8, False), (8, True), pytest.param(210, False, marks=pytest.mark.slow)]
)
def test_default_leave_one_out_scales_without_the_test_row(feature_count, is_streamed, monkeypatch):
    if is_streamed:
        monkeypatch.setattr(linear, "MAX_GATHERED_VALUES", 0)
    x, y = make_classification(0, 205, feature_count, separation=0.1)
    features = xr.DataArray(x, {"label": ("image", y.astype(str))}, ("image", "feature"))
    (evaluation,) = dgt.evaluate(features, classifier="lda:shrinkage=1")
    assert evaluation.protocol == "loo"
    for row in range(0, len(y), 1 + feature_count // 20):
        is_scaling, is_training = np.arange(len(y)) % 5 != row % 5, np.arange(len(y)) != row
        scale = reference.compute_residuals(x[is_scaling], y[is_scaling])[1].std(axis=0)
        expected = reference.predict_lda(x[is_training], y[is_training], x[[row]], 1, scale)
        assert evaluation.predictions.predicted[row] == str(expected[0])


@pytest.mark.slow
@pytest.mark.parametrize("classifier", ["lda", "auto"])
def test_leave_one_out_ignores_the_label_of_the_test_row(classifier):
    x, y = make_classification(0, 205, 210, class_count=2, separation=0)
    x[7] *= 30  # an outlier dominates the scale, so a leak of its label would show
    matrices = {"a": (("image", "a_feature"), x[:, :100]), "b": (("image", "b_feature"), x[:, 100:])}

    def predict_outlier(label):
        labels = np.where(np.arange(len(y)) == 7, label, y).astype(str)
        (evaluation,) = dgt.evaluate(xr.Dataset(matrices, {"label": ("image", labels)}), "a,b", classifier, "loo")
        return evaluation.predictions.predicted[7]

    assert predict_outlier(0) == predict_outlier(1)


@settings(max_examples=20)
@given(SEEDS, st.lists(st.integers(1, 59), max_size=4, unique=True).map(sorted))
def test_scatter_statistics_add_up_over_chunks(seed, boundaries):
    x, y = make_classification(seed, 60, 6)
    chunks = zip(np.split(x + 1e6, boundaries), np.split(y, boundaries), strict=True)
    total = reduce(add, (ScatterStatistics.from_rows(*chunk, 4) for chunk in chunks))
    expected = ScatterStatistics.from_rows(x, y, 4)
    np.testing.assert_allclose(total.within, expected.within, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(total.means - 1e6, expected.means)


@pytest.mark.parametrize("family_size", [6, 90])
@pytest.mark.parametrize("shrinkage", [None, 0, 1e-12, 1e-5, 2])
@pytest.mark.parametrize("feature_count", [9, 90])
def test_cholesky_solve_equals_eigendecomposition(feature_count, shrinkage, family_size):
    x, y = make_classification(0, 40, feature_count)
    origins = FeatureOrigins(np.zeros(feature_count, int), np.arange(feature_count) // family_size)
    models = [GaussianModel.from_rows(x, y, origins, shrinkage, axis_count) for axis_count in (0, None)]
    actual, expected = (model.solve(model.compute_scaled_means(), 1.2) for model in models)
    np.testing.assert_allclose(actual, expected, atol=1e-6 * np.abs(expected).max())


def test_family_shrinkage_is_equal_in_primal_and_dual_form():
    (x, y), origins = make_classification(0, 50, 80), FeatureOrigins(np.zeros(80, int), np.arange(80) // 65)
    dual, primal = LDA().fit_model(x, y, origins), LDA().fit_scatter(ScatterStatistics.from_rows(x, y, 4), origins)
    np.testing.assert_allclose(dual.weights, primal.weights, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("feature_count", [50, 95, 100, 400])
def test_default_lda_is_accurate_at_any_ratio_of_features_to_rows(feature_count):
    x, y = make_classification(1, 500, feature_count, separation=4 / np.sqrt(feature_count))
    assert LDA().fit(x[:100], y[:100]).score(x[100:], y[100:]) > 0.85


def test_ensemble_matches_its_best_descriptor_and_gains_from_two_good_ones():
    first, y = make_classification(0, 700, 40, separation=0.35)
    noise = np.random.default_rng(1).normal(size=(700, 300))
    second = noise[:, :40] + 0.35 * np.random.default_rng(2).normal(size=(4, 40))[y]

    def measure_accuracy(*parts):
        x, descriptor = np.hstack(parts), np.repeat(range(len(parts)), [part.shape[1] for part in parts])
        model = DescriptorEnsemble(x[:100], y[:100], FeatureOrigins(descriptor, descriptor)).to_classifier()
        return (model.predict(x[100:])[0] == y[100:]).mean()

    assert measure_accuracy(noise, first) > measure_accuracy(first) - 0.02
    assert measure_accuracy(first, second) > max(measure_accuracy(first), measure_accuracy(second)) + 0.03


@pytest.mark.slow
def test_ensemble_gives_no_weight_to_a_descriptor_that_only_identifies_specimens():
    specimens, descriptor, losses = np.repeat(np.arange(40), 4), np.repeat([0, 1], [10, 300]), []
    for seed in range(8):
        rng, (informative, y) = np.random.default_rng(seed), make_classification(seed, 640, 10, separation=0.9)
        x = np.hstack([informative, rng.normal(size=(640, 300))])
        noise = np.append(0.6 * informative.std(axis=0), np.full(300, 0.1)) * rng.normal(size=(160, 310))
        x_train, y_train, origins = x[specimens] + noise, y[specimens], FeatureOrigins(descriptor, descriptor)
        baseline = LDA().fit(x_train[:, :10], y_train).score(informative[40:], y[40:])
        models = [LDA().fit_model(x_train, y_train, origins, units) for units in (specimens, None)]
        losses.append([baseline - (model.predict(x[40:])[0] == y[40:]).mean() for model in models])
    loss_with_units, loss_without_units = np.mean(losses, axis=0)
    assert loss_with_units < 0.03
    assert loss_without_units > 0.1


@settings(max_examples=10)
@given(SEEDS)
def test_ensemble_leave_one_out_equals_refitting_with_fixed_hyperparameters(seed):
    (x, y), descriptor = make_classification(seed, 24, 30, separation=0.4), np.repeat([0, 1], [10, 20])
    y[:12] = np.arange(12) % 4
    origins, is_test, log_prior = FeatureOrigins(descriptor, descriptor), np.arange(24) >= 18, np.log(np.bincount(y))
    ensemble, expected = DescriptorEnsemble(x[~is_test], y[~is_test], origins), []
    for row in np.flatnonzero(is_test):
        total, train = log_prior.copy(), np.arange(24) != row
        for index, (weight, model) in enumerate(zip(ensemble.weights, ensemble.models, strict=True)):
            part = x[:, descriptor == index]
            (scores,) = reference.compute_lda_scores(part[train], y[train], part[[row]], model.shrinkage, model.scale)
            total += weight * (scores - log_prior)
        expected.append(total.argmax())
    assert ensemble.predict_leave_one_out(x, y, origins, is_test)[0].tolist() == expected


@settings(max_examples=10)
@given(SEEDS, st.sampled_from([4, 80]))
def test_novelty_is_the_squared_mahalanobis_distance(seed, feature_count):
    x, y = make_classification(seed, 50, feature_count)
    means, residuals = reference.compute_residuals(x[:40], y[:40])
    covariance = np.cov(residuals.T, bias=True) + 0.5 * np.diag(residuals.var(axis=0))
    differences = x[40:, None] - means
    expected = np.einsum("nki,ij,nkj->nk", differences, np.linalg.inv(covariance), differences).min(axis=1)
    model = MahalanobisNovelty(0.5).fit_model(x[:40], y[:40], FeatureOrigins.from_feature_count(feature_count))
    np.testing.assert_allclose(model.predict(x[40:])[1], expected, rtol=1e-6)


@pytest.mark.slow
def test_novelty_from_subspace_iteration_equals_full_eigendecomposition(monkeypatch):
    rng, feature_count = np.random.default_rng(0), 2 * novelty.MAX_AXES + 50
    x = rng.normal(size=(1300, feature_count)) / np.arange(1, feature_count + 1) @ rng.normal(size=[feature_count] * 2)
    training_set = x[:1200], np.arange(1200) % 3, FeatureOrigins.from_feature_count(feature_count)
    actual = MahalanobisNovelty().fit_model(*training_set).predict(x[1200:])[1]
    monkeypatch.setattr(MahalanobisNovelty, "axis_count", None)
    np.testing.assert_allclose(actual, MahalanobisNovelty().fit_model(*training_set).predict(x[1200:])[1], rtol=0.01)


def test_one_class_is_refused():
    with pytest.raises(dgt.Refused, match='one class, "oak"'):
        LDA().fit(np.eye(3), ["oak"] * 3)
