"""`evaluate` gives the predictions of each split's own model, with and without perturbations, and stores them."""

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL_SPEC, make_texture, save_image
from PIL import Image
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import balanced_accuracy_score, confusion_matrix, precision_score
from sklearn.model_selection import LeaveOneOut, cross_val_predict

import daskgraphtex as dgt
from daskgraphtex.estimators import linear
from daskgraphtex.estimators.base import CrossValidator
from daskgraphtex.images.transforms import resolve_perturbation
from daskgraphtex.store.reader import Store
from daskgraphtex.store.storage import RecordDirectory

SPLIT_COUNTS = {"kfold:folds=3": 3, "holdout:repeats=2": 2, "leave-group-out": 5, "train-on-group": 5, "fixed": 1}


@pytest.fixture(scope="module")
def hard_store(tmp_path_factory):
    """Four classes of tiny images, in five groups that span the classes, with a split."""
    directory, lines = tmp_path_factory.mktemp("hard"), ["path,label,group,split"]
    for kind, seed in np.ndindex(4, 30):
        save_image(directory / f"{kind}-{seed}.png", make_texture(seed, (1, 2, 4, 5)[kind], (8, 8)))
        lines.append(f"{kind}-{seed}.png,k{kind},g{seed % 5},{'Train' if seed < 20 else 'TEST'}")
    (directory / "list.csv").write_text("\n".join(lines))
    dgt.extract(directory / "list.csv", directory / "store.zarr", [SMALL_SPEC, "lbp:points=4"])
    return directory / "store.zarr"


@pytest.fixture(scope="module")
def hard_dataset(hard_store):
    return dgt.open_store(hard_store).compute(scheduler="sync")


@pytest.mark.slow
def test_leave_one_out_and_its_metrics_equal_scikit_learn(hard_store, hard_dataset):
    x = hard_dataset.micrograph.values[:, hard_dataset.micrograph_block == "Q4"].astype(float)
    y = hard_dataset.label.values.astype(str)
    expected = cross_val_predict(LinearDiscriminantAnalysis(), x, y, cv=LeaveOneOut())
    (result,) = dgt.evaluate(hard_store, "micrograph/Q4", "lda:shrinkage=0", "loo")
    assert result.predictions.predicted.tolist() == expected.tolist()
    assert 0.2 < result.interval[0] < result.accuracy == np.mean(expected == y) < result.interval[1] < 1
    assert result.balanced_accuracy == pytest.approx(balanced_accuracy_score(y, expected))
    precisions = [metrics["precision"] for metrics in result.per_class.values()]
    assert precisions == precision_score(y, expected, average=None).tolist()
    np.testing.assert_array_equal(result.confusion_matrix(), confusion_matrix(y, expected))
    assert "inflates the score" in " ".join(result.notes)


@pytest.mark.slow
@pytest.mark.parametrize("classifier", [dgt.LDA(), dgt.SVM(), dgt.SVM(scale=False), dgt.SVM(scale=True)], ids=repr)
@pytest.mark.parametrize("protocol", SPLIT_COUNTS)
def test_each_split_is_fitted_on_its_training_rows_only(protocol, classifier, hard_dataset):
    (result,) = dgt.evaluate(hard_dataset, "micrograph", classifier, protocol)
    assert result.predictions.split.nunique() == len(result.split_accuracies) == SPLIT_COUNTS[protocol]
    for _, predictions in result.predictions.groupby("split"):
        ids = predictions.image.tolist()
        test, train = hard_dataset.sel(image=ids), hard_dataset.drop_sel(image=ids)
        assert protocol == "fixed" or not set(test.group.values) & set(train.group.values)
        expected = classifier.fit(train.micrograph.values, train.label.values).predict(test.micrograph.values)
        assert predictions.predicted.tolist() == expected.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["loo", "kfold", "kfold:folds=4,repeats=5", "holdout:repeats=3", "fixed"])
def test_streaming_chunks_gives_the_predictions_of_one_matrix(protocol, hard_store, request, monkeypatch):
    selections = ["lbp", "micrograph,lbp"]
    expected = dgt.evaluate(hard_store, selections, protocol=protocol)
    monkeypatch.setattr(linear, "MAX_GATHERED_VALUES", 0)
    batches = [slice(start, start + 17) for start in range(0, 120, 17)]
    monkeypatch.setattr(Store, "list_read_batches", lambda store, names: batches)
    monkeypatch.setattr(CrossValidator, "matrix", None)  # gathering the rows would now raise
    client = request.getfixturevalue("client") if protocol == "kfold" else None
    actual = dgt.evaluate(hard_store, selections, protocol=protocol, client=client)
    for one, other in zip(actual, expected, strict=True):
        pd.testing.assert_frame_equal(one.predictions, other.predictions, atol=1e-3)


@pytest.mark.slow
def test_compared_selections_share_their_rows(store, images, client):
    save_image(images / "oak/black.png", np.zeros((9, 9), np.uint8))
    dgt.extract(images, store, [SMALL_SPEC, "faulty.Mean:fault=raise"], client=client)
    assert [(result.rows, result.left_out) for result in dgt.evaluate(store)] == [(24, {"failed": 1})] * 2


@pytest.mark.slow
def test_read_only_store_is_evaluated_and_not_written(store, monkeypatch, caplog):
    def raise_permission_error(*arguments):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(RecordDirectory, "write_bytes", raise_permission_error)
    assert dgt.evaluate(store)[0].accuracy > 0.9
    assert "cannot be written" in caplog.text
    assert not dgt.info(store)["evaluations"]


@pytest.mark.slow
def test_perturbed_predictions_equal_those_of_a_model_on_perturbed_images(images, store, tmp_path):
    dgt.extract(images, store, "glcm")
    results = dgt.evaluate(store, ["micrograph/Q9", "glcm"], protocol="kfold:folds=2", alter=["noise:0", "rotation:90"])
    assert [result.alter for result in results] == [None, "noise:sigma=0", "rotation:degrees=90"] * 2
    for original, noiseless, rotated in (results[:3], results[3:]):
        assert noiseless.predictions.equals(original.predictions)
        tested = rotated.predictions.query("split == 1")
        model = dgt.train(store, None, original.features, where=f"image not in {tested.image.tolist()}", augment=False)
        expected = model.predict([np.rot90(Image.open(images / image)) for image in tested.image]).label
        assert tested.predicted.tolist() == expected.tolist()
    assert results[2].accuracy < results[0].accuracy
    assert dgt.results(store)["alter"].notna().sum() == 4
    assert "--alter rotation:degrees=90" in dgt.write_report(store, tmp_path / "r.html", thumbnails=False).read_text()


@pytest.mark.slow
def test_invalid_perturbation_is_refused_with_its_cause(images, store):
    for spec, message in (("nois:3", 'did you mean "noise"'), ("jpeg:quality=0", "greater than or equal to 1")):
        with pytest.raises(dgt.Refused, match=message):
            dgt.evaluate(store, alter=spec)
    with pytest.raises(dgt.Refused, match="needs the images"):
        dgt.evaluate(dgt.open_store(store).micrograph.assign_coords(label=("image", [0, 1] * 12)) * 2, alter="blur")
    save_image(images / "oak/000.png", make_texture(99))
    with pytest.raises(dgt.Refused, match=r"oak/000\.png"):
        dgt.evaluate(store, alter="blur")


IMAGE = make_texture(0, 8, (60, 80), colour=True)


def apply_perturbation(spec, pixels=IMAGE, mask=None):
    return resolve_perturbation(spec).apply(dgt.Strip(pixels, mask))


def test_noise_scale_and_jpeg_follow_their_settings():
    assert np.std(apply_perturbation("noise:7").pixels - IMAGE.astype(float)) == pytest.approx(7, rel=0.03)
    assert np.array_equal(apply_perturbation("noise").pixels, apply_perturbation("noise").pixels)
    assert apply_perturbation("scale:0.5").pixels.shape == (30, 40, 3)
    errors = [abs(apply_perturbation(f"jpeg:{quality}").pixels - IMAGE.astype(float)).mean() for quality in (20, 95)]
    assert errors[0] > errors[1]


@pytest.mark.parametrize("degrees", [30, -110])
def test_rotation_equals_the_centre_of_pillows(degrees):
    rotated = apply_perturbation(f"rotation:{degrees}", square := IMAGE[:, 10:70]).pixels
    margin = (60 - len(rotated)) / 2
    expected = Image.fromarray(square).rotate(degrees, Image.Resampling.BICUBIC, translate=(-margin, -margin))
    assert abs(np.asarray(expected, float)[: len(rotated), : len(rotated)] - rotated).mean() < 1.5


@pytest.mark.parametrize("spec", ["blur:3", "rotation:30"])
def test_masked_background_does_not_bleed_into_the_image(spec):
    mask = np.pad(np.ones((30, 40), bool), ((15, 15), (20, 20)))
    pixels, perturbed_mask = apply_perturbation(spec, 200 * mask[..., None].astype(np.uint8), mask)
    assert set(pixels[perturbed_mask].ravel()) == {200}
