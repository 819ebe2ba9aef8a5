"""Ridge regression, kernel ridge regression and kNN, against their reference implementations."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import sqrtm
from scipy.spatial.distance import cdist
from sklearn import linear_model
from sklearn.metrics import r2_score
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from synthetic_features import make_regression, make_rings

import daskgraphtex as dgt
from daskgraphtex.estimators.base import CrossValidator
from daskgraphtex.estimators.kernel import JITTER, ROUNDING_ERROR, KernelRidge
from daskgraphtex.estimators.knn import KNN
from daskgraphtex.estimators.registry import resolve_estimator
from daskgraphtex.estimators.ridge import Ridge
from daskgraphtex.features.origins import FeatureOrigins


def fit_rows_and_scatter(estimator, x, y):
    origins = FeatureOrigins.from_feature_count(x.shape[1])
    return estimator.fit_model(x, y, origins), estimator.fit_scatter(estimator.compute_scatter(x, y, 0), origins)


@pytest.mark.parametrize("alpha", [1e-6, 0.01, 3])
@pytest.mark.parametrize("feature_count", [4, 70])
def test_ridge_equals_scikit_learn_on_standardised_features(feature_count, alpha):
    x, y = make_regression(0, 60, feature_count)
    expected = make_pipeline(StandardScaler(), linear_model.Ridge(alpha * 40)).fit(x[:40], y[:40]).predict(x[40:])
    for model in fit_rows_and_scatter(Ridge(alpha), x[:40], y[:40]):
        np.testing.assert_allclose(model.predict(x[40:])[0], expected, atol=1e-7)


def test_default_ridge_penalty_is_near_optimal():
    (x, y), origins = make_regression(0, 3400, 100), FeatureOrigins.from_feature_count(100)

    def score_model(model):
        return r2_score(y[400:], model.predict(x[400:])[0])

    best_score = max(score_model(Ridge(alpha).fit_model(x[:400], y[:400], origins)) for alpha in np.logspace(-3, 1, 20))
    assert min(map(score_model, fit_rows_and_scatter(Ridge(), x[:400], y[:400]))) > best_score - 0.01


@pytest.mark.parametrize("feature_count", [4, 70])
def test_knn_equals_scikit_learn_on_standardised_features(feature_count):
    x, y = make_regression(0, 60, feature_count)
    pipeline = make_pipeline(StandardScaler(), KNeighborsRegressor(weights="distance")).fit(x[:40], y[:40])
    model = KNN().fit_model(x[:40], y[:40], FeatureOrigins.from_feature_count(feature_count))
    np.testing.assert_allclose(model.predict(x[40:])[0], pipeline.predict(x[40:]), atol=1e-7)


def compute_reference_kernel_scores(x, y, x_test, centre_rows, ridge):
    """Fit penalised least squares on the similarities to the centres, with an unpenalised intercept."""
    is_regression, centres = y.dtype.kind == "f", x[centre_rows]
    labels = np.zeros(len(centres)) if is_regression else y[centre_rows]
    residuals = centres - [centres[labels == label].mean(axis=0) for label in labels]
    std = residuals.std(axis=0)
    whitening = np.linalg.inv(sqrtm(np.cov((residuals / std).T, bias=True) + np.eye(x.shape[1])))
    points, train, test = ((rows - centres.mean(axis=0)) / std @ whitening for rows in (centres, x, x_test))

    def compute_kernel(rows):
        return np.exp(-0.25 * cdist(rows, points, "sqeuclidean") / (points**2).sum(axis=1).mean())

    design = np.column_stack([compute_kernel(train), np.ones(len(x))])
    rounding_error = ROUNDING_ERROR * np.sqrt(len(points)) * compute_kernel(train).var(axis=0).mean() * len(x)
    penalty = ridge * compute_kernel(points) + (ridge * JITTER + rounding_error) * np.eye(len(points))
    targets = y if is_regression else np.eye(3)[y]
    weights = np.linalg.solve(design.T @ design + np.pad(penalty, (0, 1)), design.T @ targets)
    return compute_kernel(test) @ weights[:-1] + weights[-1]


@settings(max_examples=15)
@given(st.integers(0, 99), st.integers(2, 60), st.sampled_from([30, 3000]), st.booleans())
def test_kernel_ridge_equals_reference(seed, feature_count, centre_count, is_regression):
    rng, y = np.random.default_rng(seed), np.arange(80) % 3
    x = (rng.normal(size=(100, feature_count)) + np.arange(100)[:, None] % 3) * rng.uniform(1, 50, feature_count) + 100
    y = y + rng.normal(size=80) if is_regression else y
    model = KernelRidge(centre_count, ridge=0.1).fit_model(x[:80], y, FeatureOrigins.from_feature_count(feature_count))
    centre_rows = np.sort(np.random.RandomState(0).permutation(80)[:centre_count])
    expected = compute_reference_kernel_scores(x[:80], y, x[80:], centre_rows, 0.1)
    np.testing.assert_allclose(model.compute_scores(x[80:]), expected, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("target", [None, "radius"])
def test_kernel_ridge_streams_chunks_without_gathering_the_matrix(target, client, monkeypatch):
    features = make_rings(900)
    monkeypatch.setattr(CrossValidator, "matrix", None)
    (evaluation,) = dgt.evaluate(
        features.chunk(image=130), None, "kernel:centres=50", "kfold:folds=2", target=target, client=client
    )
    y = features.radius.values if target else (features.label == "out").values.astype(int)
    first_fold = evaluation.predictions.query("split == 0")
    train_rows = np.setdiff1d(np.arange(900), first_fold.image)
    model = KernelRidge(50).fit_model(features.values[train_rows], y[train_rows], FeatureOrigins.from_feature_count(2))
    actual = first_fold.predicted if target else first_fold.predicted == "out"
    np.testing.assert_allclose(actual, model.predict(features.values[first_fold.image])[0], atol=1e-3)


@pytest.mark.parametrize(
    ("spec", "size", "message"),
    [
        ("auto", (20_000, 20_000, 2), "16,384 of either rows or features"),
        ("lda", (100, 10, 10_001), "10,000 classes"),
        ("ridge", (100, 10, 1001), "1,000 classes"),
        ("kernel", (100, 10, 1001), "1,000 classes"),
        ("kernel", (10**6, 50_000, 2), "values in its centres, not 150,000,000"),
        ("knn", (10**6, 101, 2), "100,000,000 values"),
        ("forest", (10**6, 501, 2), "forest takes up to 500,000,000 values"),
    ],
)
def test_problem_over_a_size_limit_is_refused(spec, size, message):
    estimator = resolve_estimator(spec).bind_classes(np.arange(2))
    estimator.check_size(100, 10, 2)
    with pytest.raises(dgt.Refused, match=message):
        estimator.check_size(*size)
