"""The SVM against scikit-learn's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, Normalizer, StandardScaler
from sklearn.svm import SVC
from synthetic_features import make_classification

from daskgraphtex import SVM, Refused

SEEDS = st.integers(0, 2**16)


@settings(max_examples=15)
@given(SEEDS, st.sampled_from([3, 70]), st.integers(2, 6), st.booleans())
def test_svm_equals_scikit_learn_on_normalised_rows(seed, feature_count, class_count, scale):
    x, y = make_classification(seed, 90, feature_count, class_count)
    x -= 50
    pipeline = make_pipeline(MinMaxScaler() if scale else None, Normalizer(), SVC(kernel="linear"))
    expected = pipeline.fit(x[:50], y[:50]).predict(x[50:])
    np.testing.assert_array_equal(SVM(scale=scale).fit(x[:50], y[:50]).predict(x[50:]), expected)


@settings(max_examples=15)
@given(SEEDS, st.sampled_from([3, 70]), st.integers(2, 6))
def test_default_svm_equals_scikit_learn_on_standardised_features(seed, feature_count, class_count):
    x, y = make_classification(seed, 90, feature_count, class_count)
    pipeline = make_pipeline(StandardScaler(), SVC(kernel="linear", C=30 / feature_count)).fit(x[:50], y[:50])
    # libsvm stops at a tolerance, so a row on the boundary can fall on either side.
    assert (SVM().fit(x[:50], y[:50]).predict(x[50:]) != pipeline.predict(x[50:])).sum() <= 1


def test_binary_decision_function_equals_scikit_learn():
    x, y = make_classification(0, 90, 6, 2)
    pipeline = make_pipeline(StandardScaler(), SVC(kernel="linear", C=5)).fit(x[:50], y[:50])
    actual = SVM().fit(x[:50], y[:50]).decision_function(x[50:])
    np.testing.assert_allclose(actual, pipeline.decision_function(x[50:]), atol=0.01)


def test_too_many_rows_are_refused():
    with pytest.raises(Refused, match="SVM takes up to 50,000 rows, not 50,001"):
        SVM().fit(np.zeros((50_001, 1)), np.arange(50_001) % 2)
