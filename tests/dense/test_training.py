"""What `train_map` learns, and whether its held-out scores are unbiased."""

import dask.array as da
import numpy as np
import pytest
from helpers import make_texture, save_image, write_manifest
from scenes import make_scene, make_strokes
from scipy import ndimage
from sklearn.metrics import jaccard_score
lazy import timm
lazy import torch
lazy from safetensors.torch import save_file

import daskgraphtex as dgt
from daskgraphtex.config.options import ReadOptions
from daskgraphtex.dense import training, training_set
from daskgraphtex.dense.features import count_dense_features
from daskgraphtex.dense.measurement import compute_confusion
from daskgraphtex.dense.training_set import TrainingExample, TrainingPatch, TrainingSet

IMAGE, TRUTH = make_scene()
STROKES = make_strokes(TRUTH)


def compute_accuracy(model, image, truth):
    return (model.map(image).values == truth).mean()


def test_few_strokes_map_the_training_image_and_another(model):
    assert compute_accuracy(model, IMAGE, TRUTH) > 0.96
    assert compute_accuracy(model, *make_scene(1)) > 0.96
    assert model.held_out == "strokes"
    assert model.accuracy > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("image", [IMAGE * np.uint16(16), IMAGE / 1e6, IMAGE - 500.0], ids=["12-bit", "tiny", "signed"])
@pytest.mark.usefixtures("no_cross_validation")
def test_image_of_any_scale_needs_no_range(image):
    assert compute_accuracy(dgt.train_map(image, STROKES), image, TRUTH) > 0.96


@pytest.mark.slow
@pytest.mark.usefixtures("no_cross_validation")
def test_classes_that_differ_only_in_colour_are_separated():
    grey = make_texture(0, 1, TRUTH.shape).clip(30, 220)
    image = (grey[..., None] + np.array([[0, 0, 0], [12, 0, -12], [-12, 0, 12]])[TRUTH - 1]).astype(np.uint8)
    model = dgt.train_map(image, STROKES)
    assert compute_accuracy(model, image, TRUTH) > 0.99
    for grey_image in (grey, np.dstack([grey] * 3)):
        with pytest.raises(dgt.Refused, match="it is grey, and the model was trained on colour"):
            model.map(grey_image)


@pytest.mark.slow
@pytest.mark.usefixtures("no_cross_validation")
def test_boundaries_follow_edges_and_not_cells():
    y, x = np.indices((150, 170))
    truth = 1 + (np.hypot(y - 71, x - 83) < 45.3).astype(np.uint8)
    image = (60 * truth + np.random.default_rng(0).normal(0, 3, truth.shape)).astype(np.uint8)
    model = dgt.train_map(image, truth * (np.abs(x - 83) < 4) * (np.abs(np.abs(y - 71) - 45) > 12))
    assert np.count_nonzero(model.map(image) != truth) < 30  # the boundary has 285 pixels; cells would miss about 250


@pytest.mark.slow
@pytest.mark.usefixtures("no_cross_validation")
def test_one_narrow_stroke_finds_thin_cracks_and_small_grains():
    rng = np.random.default_rng(0)
    coarse, fine = (ndimage.gaussian_filter(rng.normal(size=(224, 224)), sigma) for sigma in (16, 3))
    truth = np.where(np.abs(coarse) < 1.7 * np.hypot(*np.gradient(coarse)), 3, 1 + (fine > 1.2 * fine.std()))
    image = (np.array([0, 120, 190, 50])[truth] + rng.normal(0, 10, truth.shape)).clip(0, 255).astype(np.uint8)
    annotation = np.zeros_like(truth)
    annotation[:, 100:112] = truth[:, 100:112]
    prediction = dgt.train_map(image, annotation).map(image).values
    assert jaccard_score(truth.ravel(), prediction.ravel(), average=None).min() > 0.8


@pytest.mark.slow
def test_random_labels_score_at_chance_on_held_out_images():
    annotations = np.random.default_rng(0).integers(1, 3, (6, 4, 4)).repeat(24, axis=1).repeat(24, axis=2)
    model = dgt.train_map([make_texture(seed, 4, (96, 96)) for seed in range(6)], list(annotations))
    assert model.held_out == "images"
    assert model.accuracy < 0.6
    assert model.scores.mean_iou < 0.43


@pytest.mark.slow
def test_random_labels_score_at_chance_on_held_out_strokes():
    accuracies = []
    for seed in range(3):
        labels = np.random.default_rng(seed).permutation(np.arange(36) % 2 + 1).reshape(6, 6)
        annotation = np.kron(labels, np.pad(np.ones((16, 16), int), 16))
        example = TrainingExample("noise", make_texture(seed, 4, (288, 288)), annotation)
        held_out, result = training.cross_validate(TrainingSet.from_examples([example], ReadOptions(), 0, {}), None)
        assert held_out == "strokes"
        accuracies.append(result.scores.accuracy)
    assert np.mean(accuracies) < 0.65


@pytest.mark.slow
def test_duplicates_and_groups_are_held_out_together(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "SAMPLES_PER_STEP", 10**9)  # only the splits matter
    assert dgt.train_map([IMAGE, IMAGE[:, ::-1]], [TRUTH, TRUTH[:, ::-1]]).held_out == "strokes"
    for seed in (0, 1):
        for directory, pixels in zip(("images", "labels"), make_scene(seed, (96, 96)), strict=True):
            save_image(tmp_path / directory / f"{seed}.png", pixels)
    manifest = write_manifest(tmp_path / "list.csv", path=["images/0.png", "images/1.png"], group=["a", "a"])
    assert dgt.train_map(tmp_path / "images", tmp_path / "labels").held_out == "images"
    assert dgt.train_map(manifest, tmp_path / "labels").held_out != "images"


@pytest.mark.parametrize("classes", [STROKES, make_scene(0, (320, 224))[1]], ids=["strokes", "full"])
def test_no_test_pixel_is_near_a_training_pixel(classes):
    _, [([train], [test])] = training.split_patches([TrainingPatch(np.zeros((1, *classes.shape)), classes)], 3)
    assert ndimage.distance_transform_edt(train.classes == 0)[test.classes > 0].min() >= training.ANY_CLASS_GAP
    for index in (1, 2, 3):
        distances = ndimage.distance_transform_edt(train.classes != index)
        assert distances[test.classes == index].min() >= training.SAME_CLASS_GAP


@pytest.mark.slow
def test_one_stroke_for_each_class_gives_no_score_and_a_reason():
    model = dgt.train_map(IMAGE[:90], STROKES[:90])
    assert model.scores is None
    assert "Add another stroke" in model.notes[-1]


def test_scores_match_scikit_learn():
    truth, prediction = np.random.default_rng(0).integers(0, 4, (2, 5000))
    scores = dgt.MapScores.from_confusion(compute_confusion(truth, prediction, 3), "abc")
    truth, prediction = (classes[(truth > 0) & (prediction > 0)] for classes in (truth, prediction))
    assert list(scores.iou.values()) == pytest.approx(jaccard_score(truth, prediction, average=None))
    assert scores.accuracy == pytest.approx((truth == prediction).mean())
    assert scores.chance == pytest.approx(np.bincount(truth).max() / len(truth))


def test_cells_are_sampled_by_class_weight():
    counts = np.eye(3)[[0] * 90 + [1] * 10 + [2] * 50]
    cells = training_set.sample_cells(counts, np.array([1, 9, 0]), 180, np.random.default_rng(0))
    assert counts[cells].sum(axis=0).tolist() == [90, 90, 0]


def test_large_image_is_read_only_around_its_strokes(monkeypatch):
    monkeypatch.setattr(training_set, "MAX_TRAINING_PIXELS", 1)
    image, annotation = np.tile(IMAGE, (9, 4)), np.zeros((1440, 896), np.uint8)
    annotation[:160, :224] = annotation[-160:, :224] = STROKES
    data = TrainingSet.from_examples([TrainingExample("large", image, annotation)], ReadOptions(), 0, {})
    assert data.notes == ["Training on 1 of the 2 annotated images or tiles."]
    (patch,) = data.patches
    assert patch.classes.size < image.size / 10
    (top, left), is_annotated = patch.origin, patch.classes > 0
    rows, columns = np.nonzero(is_annotated)
    np.testing.assert_array_equal(patch.classes[is_annotated], STROKES[STROKES > 0])
    expected = (image[top + rows, left + columns] - data.scaling.means[0]) * data.scaling.gain
    np.testing.assert_allclose(patch.planes[0, is_annotated], expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("no_cross_validation")
def test_backbone_features_are_used_saved_and_seamless(tmp_path):
    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet").state_dict(), weights := tmp_path / "weights.safetensors")
    trained = dgt.train_map(IMAGE[:96], STROKES[:96], tmp_path / "model", backbone="test_resnet", weights=weights)
    assert len(trained.segmenter.local_stage.hidden_weights) == count_dense_features(1) + 96
    model, image = dgt.load_model(tmp_path / "model"), np.tile(IMAGE[:96], (1, 7))
    expected = model.map(image, confidence=True)
    assert (expected.values == np.tile(TRUTH[:96], (1, 7))).mean() > 0.9
    lazy_map = model.map(da.from_array(image, 100), confidence=True)
    assert lazy_map.data.npartitions > 1
    assert lazy_map.compute(scheduler="sync").identical(expected)
