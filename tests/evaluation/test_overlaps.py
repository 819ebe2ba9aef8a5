"""Images that share pixels stay on one side of every default split."""

import shutil

import numpy as np
import pytest
import xarray as xr
from helpers import ROOT, SMALL_SPEC, make_texture, save_image, write_manifest

import daskgraphtex as dgt

SCENE_COUNT, FRAME_COUNT = 24, 4


def cut_frames(seed):
    """Return frames of one scene, shifted by 8 pixels each. All scenes have the same texture."""
    scene = make_texture(seed, 4, (64, 64 + 8 * FRAME_COUNT))
    return [scene[:, 8 * index : 8 * index + 64] for index in range(FRAME_COUNT)]


@pytest.fixture(scope="module")
def frames():
    return np.array([frame for seed in range(SCENE_COUNT) for frame in cut_frames(seed)])


@pytest.fixture(scope="module")
def frame_store(frames, tmp_path_factory):
    directory = tmp_path_factory.mktemp("frames")
    for index, frame in enumerate(frames):
        save_image(directory / f"images/k{index // FRAME_COUNT % 2}/{index:03d}.jpg", frame, quality=90)
    dgt.extract(directory / "images", directory / "store.zarr", "micrograph")
    return directory / "store.zarr"


def get_scenes(evaluation):
    return evaluation.predictions.image.str.extract(r"(\d+)\.")[0].astype(int) // FRAME_COUNT


@pytest.mark.slow
def test_default_keeps_scenes_together_and_an_explicit_protocol_does_not(frame_store):
    (default,) = dgt.evaluate(frame_store)
    assert default.protocol == "kfold:apart=all"
    assert set(default.predictions.split.groupby(get_scenes(default)).nunique()) == {1}
    assert "96 images overlap another, in 24 scenes" in " ".join(default.notes)
    assert dgt.evaluate(frame_store, protocol=default.protocol)[0].predictions.equals(default.predictions)
    for protocol in ("loo", "kfold"):
        (explicit,) = dgt.evaluate(frame_store, protocol=protocol)
        assert explicit.accuracy > 0.85
        assert "inflates the score" in " ".join(explicit.notes)


@pytest.mark.parametrize("source", ["store", "array", "lazy array"])
@pytest.mark.slow
def test_random_labels_of_scenes_score_the_majority_baseline(source, frames, frame_store):
    if source == "store":
        features = dgt.open_store(frame_store).micrograph.compute()
        features = features.isel(image=np.argsort([name[3:] for name in features.image.values]))
    else:
        images = xr.DataArray(frames, dims=("image", "y", "x"))
        features = dgt.describe(images.chunk(image=40) if source == "lazy array" else images).drop_attrs().compute()
    random, accuracies = np.random.default_rng(0), []
    for _ in range(6):
        labels = np.repeat(random.permutation(["a", "b"] * (SCENE_COUNT // 2)), FRAME_COUNT)
        labelled = features.assign_coords(label=("image", labels))
        accuracies.append([dgt.evaluate(labelled)[0].accuracy, dgt.train(labelled, augment=False).accuracy])
    assert (np.mean(accuracies, axis=0) < 0.6).all()


@pytest.mark.slow
def test_training_rows_that_overlap_a_tested_one_are_left_out(frame_store):
    dataset = dgt.open_store(frame_store)
    indices = np.array([int(name[3:6]) for name in dataset.image.values])
    is_tested = (indices < 6 * FRAME_COUNT) & (indices % FRAME_COUNT == 0)
    (evaluation,) = dgt.evaluate(dataset.assign_coords(split=("image", np.where(is_tested, "test", "train"))))
    assert (evaluation.protocol, evaluation.left_out) == (
        "fixed:apart=duplicates",
        {"too like a tested row to train on": 18},
    )


@pytest.mark.slow
def test_scene_that_holds_a_whole_class_is_cut_with_a_gap():
    lefts = np.tile(np.arange(0, 400, 24), 2)
    kinds = np.repeat([0, 4], len(lefts) // 2)
    tiles = [make_texture(0, kind, (48, 448))[:, left : left + 48] for kind, left in zip(kinds, lefts, strict=True)]
    features = dgt.describe(np.array(tiles), SMALL_SPEC).assign_coords(label=("image", kinds.astype(str)))
    (evaluation,) = dgt.evaluate(features)
    tested, folds = evaluation.predictions.image.to_numpy(), evaluation.predictions.split.to_numpy()
    is_overlap = np.equal.outer(kinds[tested], kinds[tested]) & (np.abs(lefts[tested, None] - lefts[tested]) < 48)
    assert not (is_overlap & np.not_equal.outer(folds, folds)).any()
    assert (evaluation.accuracy, evaluation.left_out) == (1, {"in no split": 2})
    assert "new areas of the same scene" in " ".join(evaluation.notes)
    assert dgt.train(features).accuracy == 1


def test_classes_of_one_small_scene_have_no_score(frames):
    features = dgt.describe(frames[: 2 * FRAME_COUNT], SMALL_SPEC).assign_coords(label=("image", [*"aaaabbbb"]))
    for command in (dgt.evaluate, dgt.train):
        with pytest.raises(dgt.Refused, match="no unbiased score"):
            command(features)


@pytest.mark.slow
def test_released_store_finds_overlaps_after_its_next_extract(tmp_path):
    directory = shutil.copytree(ROOT / "tests/released/0.2.0", tmp_path / "release")
    assert "no landmarks" in " ".join(dgt.evaluate(directory / "store.zarr", "lbp")[0].notes)
    save_image(directory / "images/elm/crop.png", make_texture(0, 1, (32, 40))[:, 3:])
    paths = sorted(path.relative_to(directory / "images") for path in directory.glob("images/*/*.png"))
    manifest = write_manifest(directory / "images/all.csv", path=paths, label=[path.parent for path in paths])
    assert dgt.extract(manifest, directory / "store.zarr", "lbp").computed == 1
    assert "2 images overlap another" in " ".join(dgt.evaluate(directory / "store.zarr", "lbp")[0].notes)


@pytest.fixture(scope="module")
def windows():
    features = dgt.describe_windows(make_texture(0, 4, (96, 192)), SMALL_SPEC, size=32, step=8)
    return features.assign_coords(label=("y", np.where(features.top.values < 32, "a", "b"))).drop_attrs()


@pytest.mark.parametrize("group_width", [None, 8, 64])
def test_windows_of_different_folds_never_overlap(windows, group_width):
    if group_width:
        windows = windows.assign_coords(group=windows.left // group_width)
    (evaluation,) = dgt.evaluate(windows, protocol="kfold:folds=3")
    centres, folds = np.array(evaluation.predictions.image.tolist()), evaluation.predictions.split.to_numpy()
    is_overlap = (np.abs(centres[:, None] - centres) < 32).all(axis=2)
    assert not (is_overlap & np.not_equal.outer(folds, folds)).any()
    assert len(centres) == {None: 18, 8: 18, 64: 87}[group_width]


@pytest.mark.slow
def test_windows_with_a_split_and_no_group_do_not_leak_within_a_side():
    windows = dgt.describe_windows(make_texture(0, 4, (128, 256)), SMALL_SPEC, size=32, step=4).drop_attrs()
    cell_labels = np.random.default_rng(0).permutation([*"ab"] * 16).reshape(4, 8)
    labels = cell_labels[np.ix_((windows.top.values + 16) // 32, (windows.left.values + 16) // 32)]
    split = np.where(windows.left.values < 160, "train", "test")
    windows = windows.assign_coords(label=(("y", "x"), labels), split=("x", split))
    (evaluation,) = dgt.evaluate(windows, protocol="kfold")
    assert evaluation.rows == cell_labels.size
    assert max(evaluation.accuracy, dgt.train(windows, ignore_split=True).accuracy) < 0.7  # overlaps give 0.8


@pytest.mark.slow
def test_train_map_does_not_test_on_the_same_scene():
    scene, annotation = make_texture(0, 4, (160, 300)), np.zeros((160, 300), np.uint8)
    for index, (y, x) in enumerate(np.ndindex(2, 3)):
        annotation[20 + 96 * y : 44 + 96 * y, 30 + 100 * x : 54 + 100 * x] = 1 + index % 2
    crops = [np.s_[:, shift : shift + 276] for shift in (0, 8, 16)]
    images, annotations = (
        [np.rot90(array[crop], quarter_turns) for quarter_turns, crop in enumerate(crops)]
        for array in (scene, annotation)
    )
    model = dgt.train_map(images, annotations)
    assert model.held_out == "strokes"
    assert model.accuracy < 0.8
