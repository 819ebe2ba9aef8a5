"""`auto` on problems with a known best choice, and without leaks."""

import numpy as np
import pytest
from synthetic_features import make_feature_array, make_rings

import daskgraphtex as dgt
from daskgraphtex.estimators.auto import LINEAR_ALPHAS, LinearSubsetSolver
from daskgraphtex.estimators.ridge import Ridge
from daskgraphtex.features.origins import FeatureOrigins


def make_noise_blocks(rng, row_count):
    """Return twelve useless blocks, among which the choice depends on chance alone."""
    return {f"b{index}": rng.normal(size=(row_count, 2)) for index in range(12)}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("row_count", [20, 45, 200])
@pytest.mark.parametrize("is_regression", [False, True])
def test_subset_solver_equals_the_estimator_on_unsplit_descriptors(is_regression, row_count, seed):
    rng, y = np.random.default_rng(seed), np.arange(row_count + 50) % 4
    x = rng.normal(size=(len(y), 60)) @ rng.normal(size=(60, 60)) + y[:, None]
    x_train, x_test, y = x[:row_count], x[row_count:], (y + x[:, 0] if is_regression else y)[:row_count]
    origins = FeatureOrigins(np.repeat([0, 1], 30), np.repeat([0, 1, 2], [10, 20, 30]))
    masks = [origins.descriptor == 0, origins.descriptor == 1, np.ones(60, bool)]
    estimator, penalty_index = (Ridge(LINEAR_ALPHAS[1]), 1) if is_regression else (dgt.LDA(weigh=False), 0)
    predictions = LinearSubsetSolver(x_train, y, origins).predict(x_test, masks)[:, penalty_index]
    for mask, actual in zip(masks, predictions, strict=True):
        model = estimator.fit_model(x_train[:, mask], y, origins.select_columns(mask))
        np.testing.assert_allclose(actual, model.predict(x_test[:, mask])[0], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("target", [None, "radius"])
def test_auto_chooses_the_kernel_for_a_nonlinear_problem(target, tmp_path):
    features, test_features = make_rings(300), make_rings(200, seed=1)
    (evaluation,) = dgt.evaluate(features, None, "auto", "kfold:folds=3", target=target)
    assert sum(count for choice, count in evaluation.chosen.items() if choice.startswith("kernel")) == 3
    assert evaluation.score > 0.9
    model = dgt.train(features, tmp_path / "model.npz", classifier="auto", target=target)
    table = dgt.load_model(tmp_path / "model.npz").predict(test_features)
    assert table.equals(model.predict(test_features))
    is_correct = abs(table.value - test_features.radius) < 0.2 if target else table.label == test_features.label.values
    assert is_correct.mean() > 0.9


def test_auto_chooses_lda_for_a_linear_problem():
    features = make_rings(300)
    (evaluation,) = dgt.evaluate((features + 20 * (features.label == "in")).rename("d"), None, "auto", "kfold:folds=3")
    assert (evaluation.chosen, evaluation.accuracy) == ({"lda on d": 3}, 1)


@pytest.mark.slow
def test_auto_drops_a_block_that_only_identifies_specimens():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(24), 12)
    shape = rng.normal(size=(len(group), 5)) + 2 * np.eye(5)[group % 3]
    colour = rng.normal(size=(24, 30))[group] + 0.02 * rng.normal(size=(len(group), 30))
    features = make_feature_array({"shape": shape, "colour": colour}, label=group % 3, group=group.astype(str))
    (auto,), (lda,) = (dgt.evaluate(features, None, spec, "kfold:folds=4") for spec in ("auto", "lda"))
    assert sum(count for choice, count in auto.chosen.items() if choice.endswith("d/shape")) == 4
    assert auto.accuracy > 0.8
    assert lda.accuracy < 0.6
    model = dgt.train(features, classifier="auto")
    assert (model.features, len(model.parts[0].names)) == ("d/shape", 5)


def test_auto_ignores_the_labels_of_test_rows():
    rng, is_test = np.random.default_rng(1), np.arange(220) >= 120
    blocks, y, split = make_noise_blocks(rng, 220), rng.integers(0, 2, 220), np.where(is_test, "test", "train")
    (original,), (flipped,) = (
        dgt.evaluate(make_feature_array(blocks, label=labels, split=split), None, "auto", "fixed")
        for labels in (y, y ^ is_test)
    )
    assert original.predictions.predicted.equals(flipped.predictions.predicted)


@pytest.mark.slow
def test_auto_leave_one_out_scores_at_chance_on_noise():
    rng = np.random.default_rng(1)
    features = make_feature_array(make_noise_blocks(rng, 220), label=rng.integers(0, 2, 220))
    (evaluation,) = dgt.evaluate(features, None, "auto", "loo")
    assert (sum(evaluation.chosen.values()), len(evaluation.predictions)) == (10, 220)
    assert evaluation.interval[0] < evaluation.chance


@pytest.mark.slow
def test_choosing_among_useless_blocks_does_not_inflate_the_score():
    rng, accuracies = np.random.default_rng(0), []
    for _ in range(12):
        features = make_feature_array(make_noise_blocks(rng, 40), label=np.arange(40) % 2)
        (evaluation,) = dgt.evaluate(features, None, "auto", "kfold:folds=4")
        accuracies.append([evaluation.accuracy, dgt.train(features, classifier="auto").accuracy])
    assert np.mean(accuracies, axis=0).max() < 0.55


def test_auto_handles_one_training_group_and_tiny_classes():
    features = make_rings(12).assign_coords(label=("image", [*"ab"] * 5 + [*"cc"]), group=("image", [*"xxyy"] * 3))
    assert dgt.evaluate(features, None, "auto", "train-on-group")[0].chosen == {"lda on d": 2}
    assert dgt.evaluate(features.drop_vars("group")[:4], None, "auto")[0].rows == 4
