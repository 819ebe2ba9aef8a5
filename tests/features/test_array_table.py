"""Evaluation, training and prediction on labelled arrays, with built-in and scikit-learn estimators."""

from pathlib import Path

import dask.array as da
import matplotlib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import SMALL_SPEC, make_collection, make_texture, run_cli, save_image
from PIL import Image
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import daskgraphtex as dgt
from daskgraphtex.estimators import linear
from daskgraphtex.execution.executor import DaskExecutor, InProcessExecutor

LABELS, GROUPS = np.arange(60) % 3, np.arange(60) // 3 * 7 % 11
IMAGES = np.array([make_texture(seed, (1, 2, 4)[label], (12, 12)) for seed, label in enumerate(LABELS)])
SAVABLE_CLASSIFIERS = [
    *("lda", "svm", "ridge", "logistic", "knn", "forest:trees=5"),
    ExtraTreesClassifier(5, random_state=0),
    make_pipeline(StandardScaler(), LogisticRegression()),
]


@pytest.fixture(scope="module")
def features():
    return dgt.describe(IMAGES, SMALL_SPEC).assign_coords(label=("image", LABELS), group=("image", GROUPS))


@pytest.mark.parametrize(
    "estimator",
    [RandomForestClassifier(5, class_weight={0: 9, 1: 1, 2: 1}, random_state=0), SVC(), dgt.LDA()],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore:The groups parameter")
@pytest.mark.parametrize("splitter", [GroupKFold(4), StratifiedKFold(3)], ids=repr)
def test_any_estimator_and_splitter_match_scikit_learn(estimator, splitter, features):
    (evaluation,) = dgt.evaluate(features, classifier=estimator, protocol=splitter)
    expected = cross_val_predict(estimator, features.values, LABELS, groups=GROUPS, cv=splitter)
    assert evaluation.predictions.sort_values("image").predicted.tolist() == expected.tolist()
    assert ("inflates the score" in " ".join(evaluation.notes)) == isinstance(splitter, StratifiedKFold)
    assert not hasattr(estimator, "classes_")


@pytest.mark.slow
@pytest.mark.parametrize("memory_bytes", [2**40, 0])
def test_persisted_and_streamed_lazy_arrays_give_equal_predictions(memory_bytes, features, client, monkeypatch):
    for executor_class in (DaskExecutor, InProcessExecutor):
        monkeypatch.setattr(executor_class, "get_memory_bytes", lambda self: memory_bytes)
    monkeypatch.setattr(linear, "MAX_GATHERED_VALUES", 0)
    lazy = dgt.describe(da.from_array(IMAGES, (23, -1, -1)), SMALL_SPEC).assign_coords(features.coords)
    (expected,) = dgt.evaluate(features, "micrograph/Q4")
    for options in ({}, {"client": client}):
        (actual,) = dgt.evaluate(lazy.transpose(), "micrograph/Q4", **options)
        assert actual.predictions.equals(expected.predictions)


@pytest.mark.slow
def test_subset_of_a_store_is_evaluated_as_with_where(store, images):
    save_image(images / "oak/copy.png", make_texture(0, 2)[::-1])
    (images / "oak/bad.png").touch()
    dgt.extract(images, store, [SMALL_SPEC, "multiscale"])
    dataset, selections = dgt.open_store(store), ["multiscale", "micrograph/Q4,multiscale/fine"]
    assert dataset.groupby("label").mean().multiscale.sizes["label"] == 3
    assert dataset.multiscale.groupby("label").count().sel(label="oak").max() == 9
    expected_results = dgt.evaluate(store, selections, where="label != 'ash'")
    assert len(expected_results) == 2
    is_selected = dataset.label != "ash"
    for subset in (
        dataset.sel(image=is_selected),
        dataset.where(is_selected),
        dataset.compute().isel(image=slice(8, None)),
    ):
        for actual, expected in zip(dgt.evaluate(subset, selections), expected_results, strict=True):
            assert (actual.duplicates, actual.rows, actual.protocol) == (1, 17, "kfold")
            assert actual.predictions.equals(expected.predictions)
    assert dgt.evaluate(dataset.multiscale[::-1])[0].accuracy == dgt.evaluate(store, "multiscale")[0].accuracy
    assert len(dgt.info(store)["evaluations"]) == 3
    assert dgt.evaluate(xr.open_zarr(store), "multiscale")[0].rows == 25


def test_windows_are_rows():
    image = np.hstack([make_texture(0, 0, (48, 48)), make_texture(0, 8, (48, 48))])
    windows = dgt.describe_windows(image, SMALL_SPEC, size=12)
    (evaluation,) = dgt.evaluate(windows.assign_coords(label=("x", ["fine"] * 4 + ["coarse"] * 4)))
    assert (evaluation.rows, evaluation.accuracy) == (32, 1)


def test_equal_rows_stay_on_one_side_of_a_split():
    duplicated = np.tile(np.random.default_rng(0).normal(size=(40, 50)), (2, 1))
    (evaluation,) = dgt.evaluate(xr.DataArray(duplicated, {"label": ("dim_0", np.arange(80) % 2)}))
    assert evaluation.duplicates == 40
    assert evaluation.accuracy < 0.7


@pytest.mark.slow
def test_overlapping_windows_do_not_leak():
    windows = dgt.describe_windows(make_texture(0, 0, (256, 256)), SMALL_SPEC, size=32, step=8)
    windows = windows.assign_coords(label=(windows.top // 64 + windows.left // 64) % 2)
    (evaluation,) = dgt.evaluate(windows, classifier="knn")
    assert (evaluation.rows, evaluation.left_out) == (64, {"overlaps another window": 29**2 - 64})
    assert evaluation.accuracy < 0.7
    assert len(dgt.train(windows).predict(windows)) == 29**2
    # 6 rows of windows overlap the other group, and only 8 of their windows lie on the grid.
    assert dgt.evaluate(windows.assign_coords(group=windows.top // 128))[0].rows == (29 - 6) * 29 + 8


@pytest.mark.slow
def test_lda_estimator_is_the_model_that_evaluate_and_train_fit():
    features = dgt.describe(IMAGES, "multiscale").assign_coords(label=("image", LABELS))
    (evaluation,) = dgt.evaluate(features.assign_coords(split=("image", ["Train"] * 30 + ["test"] * 30)))
    expected = dgt.train(features[:30]).fitted_model.compute_scores(features.values[30:])
    for x in (features, features.values, features.to_pandas()):
        estimator = dgt.LDA().fit(x[:30], LABELS[:30])
        np.testing.assert_allclose(estimator.decision_function(x[30:]), expected, rtol=1e-6)
        assert estimator.predict(x[30:]).tolist() == evaluation.predictions.predicted.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("classifier", SAVABLE_CLASSIFIERS, ids=repr)
def test_loaded_model_predicts_as_the_trained_one(classifier, class_count, features, tmp_path):
    model = dgt.train(features[:45][LABELS[:45] < class_count], tmp_path / "model", classifier=classifier)
    assert model.accuracy > 1 / class_count
    assert np.load(tmp_path / "model", allow_pickle=False)["model"].size
    table = dgt.load_model(tmp_path / "model").predict(IMAGES[45:], probabilities=True)
    pd.testing.assert_frame_equal(table, model.predict(list(IMAGES[45:]), probabilities=True), atol=1e-5)
    assert table.label.tolist() == model.predict(features[45:]).label.tolist()
    probabilities = table.filter(regex=r"^probability_\d").to_numpy()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    np.testing.assert_allclose(np.sort(probabilities)[:, -2:], table[["runner_up_probability", "probability"]])
    assert (table.label != table.runner_up).all()
    assert (probabilities[range(15), table.label] == table.probability).all()


@pytest.mark.slow
def test_model_that_needs_pickle_predicts_but_cannot_be_saved(features, tmp_path):
    estimator = HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=3)
    with pytest.raises(dgt.Refused, match="without pickle"):
        dgt.train(features, tmp_path / "model", classifier=estimator)
    model = dgt.train(features, classifier=estimator)
    assert model.predict(IMAGES).label.tolist() == estimator.fit(features, LABELS).predict(features).tolist()
    with pytest.raises(dgt.Refused, match="without pickle"):
        model.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("classifier", ["ridge", "logistic", "knn", "forest:trees=5"])
def test_each_classifier_scores_at_chance_on_random_labels(classifier):
    """The two rows of a group are near copies, so a leak between folds would score near 100%."""
    x = np.repeat((rng := np.random.default_rng(0)).normal(size=(240, 30)), 2, axis=0) + 0.1 * rng.normal(
        size=(480, 30)
    )
    coords = {"label": ("dim_0", np.arange(480) // 2 % 2), "group": ("dim_0", np.arange(480) // 2)}
    (evaluation,) = dgt.evaluate(xr.DataArray(x).assign_coords(coords), classifier=classifier, protocol="kfold:folds=4")
    assert evaluation.accuracy < 0.56


@pytest.mark.slow
def test_model_of_a_store_subset_accepts_every_kind_of_image(store, images):
    model = dgt.train(dgt.open_store(store).isel(image=slice(0, None, 2)))
    assert model.alterations
    paths = [images / "oak/001.png", images / "ash/003.png", images / "elm/005.png"]
    expected = model.predict(images).set_index("image").loc[[str(path.relative_to(images)) for path in paths]]
    for inputs, names in (
        ([make_texture(1, 2), str(paths[1]), Image.open(paths[2])], ["0", str(paths[1]), "2"]),
        (pd.DataFrame({"File": paths, "site": 1}, index=[7, 8, 9]), [*map(str, paths)]),
        (np.array([make_texture(1, 2), make_texture(3, 0), make_texture(5, 1)]), ["0", "1", "2"]),
        (dgt.open_store(store).sel(image=expected.index.tolist()), expected.index.tolist()),
    ):
        actual = model.predict(inputs).set_index("image")
        pd.testing.assert_frame_equal(actual, expected.set_axis(pd.Index(names, name="image")), check_dtype=False)
    assert model.predict([paths[0], paths[1], paths[0]]).label.tolist() == ["oak", "ash", "oak"]
    distant_path = Path(matplotlib.get_data_path(), "sample_data/grace_hopper.jpg")  # may share only the root
    assert model.predict([paths[0], distant_path]).error.tolist() == ["", ""]
    assert model.predict(make_texture(1, 2)).label.tolist() == ["oak"]
    errors = model.predict([make_texture(0), np.zeros(3)]).error
    assert ["height" in error for error in errors] == [False, True]


@pytest.mark.slow
def test_predict_accepts_a_store_and_reports_tile_positions(tmp_path):
    images, store = make_collection(tmp_path / "images", images_per_class=2, shape=(41, 62)), tmp_path / "store"
    (images / "oak/bad.png").touch()
    dgt.extract(images, store, SMALL_SPEC, tile_size=20)
    model = dgt.train(store, tmp_path / "model", augment=False)
    table = model.predict(images)
    pd.testing.assert_frame_equal(table, model.predict(store))
    assert table.set_index("image").loc["ash/000.png#1,2", "top":].tolist() == [20, 40, 20, 20]
    from_array, from_file = model.predict([make_texture(0, 0, (41, 62))]), model.predict([images / "ash/000.png"])
    assert from_array.drop(columns=["image", "parent"]).equals(from_file.drop(columns=["image", "parent"]))
    assert "empty file" in run_cli("predict", tmp_path / "model", store, "--probabilities", exit_code=3).stdout
    for spec, tile_size, message in (("micrograph:neurons=4", 20, "neurons"), (SMALL_SPEC, 8, "tiles of 20×20")):
        dgt.extract(images, tmp_path / str(tile_size), spec, tile_size=tile_size)
        with pytest.raises(dgt.Refused, match=message):
            model.predict(tmp_path / str(tile_size))


def test_model_of_rescaled_store_features_refuses_images(extracted):
    rescaled = 2 * dgt.open_store(extracted / "store.zarr").micrograph
    model = dgt.train(rescaled)
    assert (model.predict(rescaled).label == rescaled.label.values).all()
    with pytest.raises(dgt.Refused, match="features and not images"):
        model.predict(extracted / "images")
