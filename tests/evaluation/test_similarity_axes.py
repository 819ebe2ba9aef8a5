"""The discriminant axes of `similar`."""

import numpy as np

from daskgraphtex.evaluation.similarity import fit_metric
from daskgraphtex.features.origins import FeatureOrigins


def test_axes_of_many_classes_match_their_definition():
    generator, y = np.random.default_rng(0), np.arange(30_000) % 10_000
    x = generator.normal(size=(10_000, 5))[y] * [5, 4, 3, 2, 1] + generator.normal(size=(30_000, 5))
    projections = x @ fit_metric(x, y.astype(str), FeatureOrigins.from_feature_count(5)).axes
    means = projections.reshape(3, 10_000, 5).mean(axis=0)
    np.testing.assert_allclose(np.cov((projections - means[y]).T, bias=True), np.eye(5), atol=1e-3)
    np.testing.assert_allclose(np.corrcoef(means.T), np.eye(5), atol=1e-3)
    assert (np.diff(means.std(axis=0)) < 0).all()
