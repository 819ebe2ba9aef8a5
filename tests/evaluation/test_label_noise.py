"""A suspect's score is the probability that its label is wrong."""

import numpy as np
import pytest
import xarray as xr
from scipy.special import softmax

import daskgraphtex as dgt
from daskgraphtex.evaluation import audit


@pytest.fixture(autouse=True)
def small_reference_sample(monkeypatch):
    """Clustering takes most of an audit's time, and does not affect the suspects."""
    monkeypatch.setattr(audit, "MAX_REFERENCE_ROWS", 100)


def audit_rows(features, labels, **columns):
    coordinates = {name: ("image", values) for name, values in {"label": labels, **columns}.items()}
    return dgt.audit(xr.DataArray(features, coordinates, ("image", "feature")))


def make_blobs(separation=6.0, feature_count=30):
    """Return the features and classes of 600 rows in six Gaussian classes."""
    classes, centres = np.arange(600) % 6, separation * np.eye(6).repeat(feature_count // 6, 1)
    return np.random.default_rng(0).normal(size=(600, feature_count)) + centres[classes], classes


def make_overlapping_classes(seed, row_count=1500):
    """Return the features and classes of five Gaussian classes with a Bayes error of about 6%, and the posteriors."""
    classes = np.arange(row_count) % 5
    features = np.random.default_rng(seed).normal(size=(row_count, 10)) + 3 * np.eye(5, 10)[classes]
    return features, classes, softmax(3 * features[:, :5], axis=1)


def corrupt_labels(classes, fraction):
    generator = np.random.default_rng(1)
    return (classes + (generator.random(len(classes)) < fraction) * generator.integers(1, 5, len(classes))) % 5


def test_wrong_labels_rank_first_with_their_true_class():
    features, classes = make_blobs(separation=1.8)
    wrong_rows, labels = np.arange(0, 600, 21), classes.copy()
    labels[wrong_rows] = (classes[wrong_rows] + 1 + wrong_rows % 5) % 6
    labels = np.where(np.arange(600) % 50 == 1, "", labels.astype(str))
    suspects = audit_rows(features, labels).suspect_labels
    top = suspects.head(len(wrong_rows))
    assert top.image.isin(wrong_rows).mean() >= 0.9
    assert len(top) >= 0.8 * len(wrong_rows)
    assert (top.suggested == classes[top.image].astype(str)).mean() >= 0.9
    assert suspects.score.is_monotonic_decreasing
    assert (suspects.label == labels[suspects.image]).all()
    assert "" not in {*suspects.label, *suspects.suggested}


def test_outlier_scores_low_and_wrong_label_high():
    features, labels = make_blobs()
    features[0], labels[1] = (features[1] + features[2]) / 2, 3
    suspects = audit_rows(features, labels).suspect_labels
    assert suspects.image[suspects.score > 0.8].tolist() == [1]


def test_single_wrong_label_among_separable_classes_is_a_strong_suspect():
    features, labels = make_blobs()
    labels[1] = 3
    assert audit_rows(features, labels).suspect_labels[["image", "strong"]].to_numpy().tolist() == [[1, True]]


def test_mislabelled_group_is_checked_without_its_own_rows():
    (features, classes), groups = make_blobs(1.2, 120), np.arange(600) % 60
    features += 2 * np.random.default_rng(1).normal(size=(60, 120))[groups] * (np.arange(120) % 2)
    suspects = audit_rows(features, np.where(groups == 0, 3, classes), group=groups).suspect_labels
    assert (groups[suspects.image[:10]] == 0).sum() >= 8


def test_inseparable_classes_give_a_warning_and_no_suspects():
    result = audit_rows(make_blobs(separation=0)[0], np.arange(600) % 2)
    assert (result.suspect_labels.empty, result.outliers.empty) == (True, True)
    assert "hard to tell apart" in " ".join(result.notes)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_hard_images_with_correct_labels_are_not_suspect(seed):
    features, classes, posteriors = make_overlapping_classes(seed)
    assert (posteriors.argmax(axis=1) != classes).mean() > 0.04
    assert len(audit_rows(features, classes).suspect_labels) < 0.005 * len(classes)


@pytest.mark.slow
@pytest.mark.parametrize("noise_rate", [0.05, 0.2])
def test_score_approximates_the_bayes_probability_of_a_wrong_label(noise_rate):
    features, classes, posteriors = make_overlapping_classes(0)
    labels = corrupt_labels(classes, noise_rate)
    label_posterior = posteriors[np.arange(len(labels)), labels]
    wrong_likelihood = noise_rate / 4 * (1 - label_posterior)
    expected = wrong_likelihood / (wrong_likelihood + (1 - noise_rate) * label_posterior)
    suspects = audit_rows(features, labels).suspect_labels
    assert np.abs(suspects.score - expected[suspects.image]).mean() < 0.12
    assert suspects.score.mean() == pytest.approx((labels != classes)[suspects.image].mean(), abs=0.07)
    assert np.isin(np.flatnonzero(expected > 0.8), suspects.image).mean() > 0.98


@pytest.mark.slow
def test_wrong_label_outranks_the_labels_of_a_hard_specimen():
    features, classes, _ = make_overlapping_classes(0, 300)
    specimens = np.arange(300).repeat(4)
    features = features[specimens] + 0.3 * np.random.default_rng(2).normal(size=(1200, 10))
    labels = corrupt_labels(classes[specimens], 0.05)
    wrong_rows = np.flatnonzero(labels != classes[specimens])
    suspects = audit_rows(features, labels, group=specimens).suspect_labels
    assert suspects.image[: len(wrong_rows)].isin(wrong_rows).mean() >= 0.95


@pytest.mark.parametrize("frequencies", [[0.5, 0.5], [0.9, 0.1], [0.1] * 10])
@pytest.mark.parametrize("group_size", [1, 10])
def test_random_labels_are_not_suspect(frequencies, group_size):
    generator, groups = np.random.default_rng(0), np.arange(600) // group_size
    features = generator.normal(size=(600, 20))[groups] + 0.3 * generator.normal(size=(600, 20))
    labels = generator.choice(len(frequencies), 600, p=frequencies)[groups]
    assert audit_rows(features, labels, group=groups).suspect_labels.empty
