"""Probabilities, ranking metrics, thresholds, and one answer for each specimen."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.calibration import calibration_curve
from sklearn.model_selection import KFold
from synthetic_features import make_classification, make_feature_array, make_specimens

import daskgraphtex as dgt
from daskgraphtex.estimators.gaussian import GaussianModel
from daskgraphtex.estimators.lda import ClosedFormLeaveOneOut
from daskgraphtex.estimators.linear import LinearClassifier
from daskgraphtex.features.origins import FeatureOrigins


@pytest.mark.parametrize("classifier", ["lda", "svm", "knn", "auto", "forest:trees=3"])
def test_ranking_metrics_and_curves_equal_scikit_learn(classifier):
    x, y = make_classification(0, 230, 5, 3)
    (result,) = dgt.evaluate(make_feature_array({"x": x}, label=y.astype(str)), classifier=classifier)
    table = result.predictions
    probabilities = table[[f"probability_{name}" for name in result.classes]].to_numpy()
    is_class = table.label.to_numpy()[:, None] == np.array(result.classes)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert 0.7 < result.auc == pytest.approx(metrics.roc_auc_score(is_class, probabilities))
    assert result.average_precision == pytest.approx(metrics.average_precision_score(is_class, probabilities))

    curves, arguments = result.curves["0"], (is_class[:, 0], probabilities[:, 0])
    roc = pd.DataFrame(zip(*metrics.roc_curve(*arguments, drop_intermediate=False), strict=True)).set_index(2)
    precision = pd.DataFrame(zip(*metrics.precision_recall_curve(*arguments), strict=False)).set_index(2)[0]
    np.testing.assert_allclose(roc.loc[curves["threshold"]].T, [curves["false_positive_rate"], curves["recall"]])
    np.testing.assert_allclose(precision[curves["threshold"]], curves["precision"])
    expected = calibration_curve(*arguments, n_bins=10, strategy="uniform")
    np.testing.assert_allclose([curves["positive_fraction"], curves["mean_probability"]], expected)


def test_probabilities_of_a_rare_class_are_calibrated_and_its_recall_is_shown():
    rng = np.random.default_rng(0)
    is_rare, x = rng.random(4000) < 0.05, rng.normal(size=(4000, 3))
    x[:, 0] += 1.5 * is_rare
    features = make_feature_array({"x": x}, label=np.where(is_rare, "rare", "usual"))
    (result,) = dgt.evaluate(features, classifier="svm", protocol="kfold:folds=2", positive="rare")
    table = result.predictions.sort_values("image")
    posterior = 1 / (1 + 19 * np.exp(1.125 - 1.5 * x[:, 0]))
    assert table.probability_rare.mean() == pytest.approx(is_rare.mean(), abs=0.005)
    assert result.sensitivity == metrics.recall_score(is_rare, table.predicted == "rare") < 0.3
    assert "recall of rare classes: rare" in " ".join(result.notes)
    table = dgt.evaluate(features)[0].predictions
    assert np.abs(table.probability_rare - posterior).mean() < 0.015


def test_leave_one_out_mean_scores_equal_those_of_refitted_models():
    x, y = make_classification(0, 20, 3, 2)
    origins = FeatureOrigins.from_feature_count(3)
    closed_form = ClosedFormLeaveOneOut(GaussianModel.from_rows(x, y, origins, 0))
    for row, mean_scores in enumerate(closed_form.compute_scores(x, y)[1]):
        refitted = GaussianModel.from_rows(np.delete(x, row, 0), np.delete(y, row), origins, 0)
        expected = LinearClassifier.from_gaussian_model(refitted).compute_scores(x.mean(axis=0)[None])[0]
        np.testing.assert_allclose(np.diff(mean_scores), np.diff(expected), atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("by", [None, "patient"])
def test_meaningless_labels_give_an_auc_near_one_half(by):
    results = [dgt.evaluate(make_specimens(seed, 10, 6, specimen_effect=1), by=by)[0] for seed in range(60)]
    assert np.mean([result.auc for result in results]) == pytest.approx(0.5, abs=0.05)
    assert np.mean([result.auc_interval[0] <= 0.5 <= result.auc_interval[1] for result in results]) >= 0.92


def test_intervals_count_groups_and_not_rows():
    features = make_specimens(0, 20, 50, separation=3, specimen_effect=1)
    (grouped,) = dgt.evaluate(features, positive="ill")
    (ungrouped,) = dgt.evaluate(features.drop_vars(["group", "patient"]), positive="ill")
    for key in ("auc_interval", "average_precision_interval", "sensitivity_interval", "specificity_interval"):
        assert np.ptp(getattr(grouped, key)) > 2.5 * np.ptp(getattr(ungrouped, key))


def test_a_condition_in_a_tenth_of_the_tiles_is_found_with_its_tiles(tmp_path):
    features, new_features = (make_specimens(seed, 60, 50, 5, 0.1, 0.3) for seed in (0, 1))
    (result,) = dgt.evaluate(features, by="patient", positive="ill")
    assert result.rows == len(result.predictions) == 60
    assert result.auc >= 0.95
    deciding = result.predictions.query("label == 'ill'").deciding_image_1.astype(int)
    assert features.is_affected.values[deciding].mean() > 0.9

    dgt.train(features, tmp_path / "model.npz")
    model = dgt.load_model(tmp_path / "model.npz")
    table, tested = model.predict(new_features, by="patient"), dgt.score(model, new_features, by="patient")
    assert table.label.tolist() == tested.predictions.predicted.tolist()
    assert tested.accuracy > 0.85
    assert tested.auc >= 0.95


def test_a_specimen_never_straddles_a_split_when_groups_are_finer():
    features = make_specimens(0, 12, 8, specimen_effect=3)
    features = features.assign_coords(group=("image", np.arange(96) // 2))
    for protocol in (None, "loo", "holdout:repeats=2"):
        (result,) = dgt.evaluate(features, protocol=protocol, by="patient")
        assert set(result.predictions.rows) == {8}
    for protocol in ("leave-group-out", KFold(3, shuffle=True, random_state=0)):
        with pytest.raises(dgt.Refused, match="both train on and test rows of s0p0"):
            dgt.evaluate(features, protocol=protocol, by="patient")


def test_the_test_labels_of_a_fixed_split_do_not_affect_the_answers():
    features = make_specimens(0, 30, 10, 4, 0.2)
    is_tested = np.arange(300) >= 200
    features = features.assign_coords(split=("image", np.where(is_tested, "test", "train")))
    relabelled = features.assign_coords(
        label=("image", np.where(is_tested, np.roll(features.label, 10), features.label))
    )
    first, second = (dgt.evaluate(data, by="patient")[0].predictions for data in (features, relabelled))
    pd.testing.assert_frame_equal(first.drop(columns="label"), second.drop(columns="label"))


def test_a_specimen_with_several_classes_needs_a_positive_class():
    features = make_specimens(0, 20, 10, 5, 0.2)
    features = features.assign_coords(label=("image", np.where(features.is_affected, "tumour", "normal")))
    with pytest.raises(dgt.Refused, match=r"10 values have rows of several classes.*--positive"):
        dgt.evaluate(features, by="patient")
    (result,) = dgt.evaluate(features, by="patient", positive="tumour")
    assert result.per_class["tumour"]["tested"] == 10
    assert result.auc > 0.95


def test_numbers_are_pooled_and_meaningless_ones_get_no_credit():
    def make_features(seed):
        features, masses = make_specimens(seed, 40, 30, specimen_effect=0), np.random.default_rng(seed).random((2, 40))
        features[:, 0] += 3 * masses[0].repeat(30)
        return features.assign_coords(mass=("image", masses[0].repeat(30)), noise=("image", masses[1].repeat(30)))

    features, new_features = make_features(0), make_features(1)
    assert dgt.evaluate(features, target="mass")[0].r2 < 0.6
    assert dgt.evaluate(features, target="mass", by="patient")[0].r2 > 0.9
    assert dgt.evaluate(features, target="noise", by="patient")[0].r2 < 0.15
    model = dgt.train(features, target="mass")
    table, truth = model.predict(new_features, by="patient"), new_features.mass.values[::30]
    assert dgt.score(model, new_features, by="patient").r2 == pytest.approx(metrics.r2_score(truth, table.value))
    assert ((table.low <= truth) & (truth <= table.high)).mean() >= 0.75
    assert (table.high - table.low).mean() < 0.35


@pytest.mark.slow
@pytest.mark.parametrize("rate", ["sensitivity", "specificity"])
def test_a_threshold_reaches_its_rate_on_new_specimens(rate, tmp_path):
    new_features, rates = make_specimens(100, 400, 4, 2), []
    for seed in range(8):
        dgt.train(make_specimens(seed, 30, 4, 2), tmp_path / "model.npz", positive="ill", **{rate: 0.95})
        model = dgt.load_model(tmp_path / "model.npz")
        rates.append([getattr(dgt.score(model, new_features, by=by), rate) for by in (None, "patient")])
    assert (np.mean(rates, axis=0) >= 0.93).all()
    assert (np.mean(rates, axis=0) < 0.995).all()
    for by, threshold in ((None, model.threshold), ("patient", model.specimen_threshold)):
        table = model.predict(new_features, probabilities=True, by=by)
        assert (table.label == "ill").equals(table.probability_ill >= threshold)


@pytest.mark.parametrize("rate", ["sensitivity", "specificity"])
def test_a_threshold_lies_in_the_gap_between_separable_classes(rate):
    model = dgt.train(make_specimens(0, 16, 4, separation=30), positive="ill", **{rate: 0.9})
    result = dgt.score(model, make_specimens(1, 200, 4, separation=30), by="patient")
    assert (result.sensitivity, result.specificity) == (1, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sensitivity": 0.9}, "Add --positive"),
        ({"sensitivity": 95, "positive": "ill"}, "below 1"),
        ({"sensitivity": 0.9, "specificity": 0.9, "positive": "ill"}, "One threshold"),
        ({"sensitivity": 0.9, "positive": "ill"}, "3 or more positive specimens"),
        ({"positive": "sick"}, "sick"),
        ({"by": "ward"}, "ward"),
        ({"by": "parent"}, "no row has a parent"),
    ],
)
def test_an_impossible_request_is_refused(arguments, message):
    with pytest.raises(dgt.Refused, match=message):
        dgt.train(make_specimens(0, 4, 3), **arguments)


def test_windows_are_pooled_by_their_parent_image():
    images = np.random.default_rng(0).integers(0, 255, (6, 32, 32), np.uint8)
    windows = dgt.describe_windows(images, "lbp", size=16)
    windows = windows.assign_coords(label=(windows.dims[0], ["a", "b"] * 3))
    table = dgt.evaluate(windows, by="parent")[0].predictions
    assert (sorted(table.parent), set(table.rows)) == (list(range(6)), {4})


def test_a_model_with_a_threshold_reports_its_rates_on_the_test_rows_of_a_split():
    features = make_specimens(0, 40, 4, 2).assign_coords(split=("image", ["train"] * 120 + ["test"] * 40))
    for by in (None, "patient"):
        model = dgt.train(features, positive="ill", specificity=0.9, by=by)
        result = dgt.score(model, features, by=by)
        assert (model.sensitivity, model.specificity) == (result.sensitivity, result.specificity)
        assert model.auc == pytest.approx(result.auc)
