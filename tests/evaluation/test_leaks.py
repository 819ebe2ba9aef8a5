"""No default inflates a score: not through duplicates, a declared split, small collections or class imbalance."""

import json
import os
import re

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL_SPEC, make_texture, run_cli, save_image, write_manifest
from PIL import Image
from reference.lda import predict_leave_one_out

import daskgraphtex as dgt

COPY_TRANSFORMS = {
    "resaved.bmp": lambda image: image,
    "lossy.jpg": lambda image: image,
    "mirrored.png": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "rotated.jpg": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "smaller.png": lambda image: image.resize((image.width * 3 // 5, image.height * 3 // 5)),
    "darker.png": lambda image: image.point(lambda level: level / 2),
    "deeper.tif": lambda image: Image.fromarray(np.asarray(image).astype(np.uint16) * 200),
}
COPIED_IMAGE_COUNT = 40
DRAW_COUNT = int(os.environ.get("DASKGRAPHTEX_DRAWS", 12))


def get_folds(evaluation):
    return evaluation.predictions.set_index("image").split


@pytest.mark.parametrize("tiles", [None, "2x2"])
@pytest.mark.slow
def test_every_kind_of_copy_stays_with_its_original(tiles, tmp_path):
    for seed in range(28):
        name, transform = list(COPY_TRANSFORMS.items())[seed % len(COPY_TRANSFORMS)]
        image = Image.fromarray(make_texture(seed, 4, (64, 80)))
        save_image(tmp_path / f"images/k{seed % 2}/{seed}-original.png", image)
        save_image(tmp_path / f"images/k{seed % 2}/{seed}-{name}", transform(image))
    dgt.extract(tmp_path / "images", tmp_path / "s", SMALL_SPEC, tiles=tiles)
    for classifier, protocol in (("lda", None), ("svm", None), ("lda", "holdout:repeats=1")):
        (evaluation,) = dgt.evaluate(tmp_path / "s", None, classifier, protocol)
        sides = get_folds(evaluation).groupby(lambda image: image.partition("-")[0])
        assert (set(sides.nunique()), set(sides.size())) == ({1}, {8 if tiles else 2})
        assert evaluation.duplicates == 28 * (4 if tiles else 1)
        assert f"{evaluation.duplicates} images are duplicates of others" in " ".join(evaluation.notes)
    assert dgt.train(tmp_path / "s", augment=False).accuracy < 0.75
    (explicit,) = dgt.evaluate(tmp_path / "s", protocol="loo")
    assert (explicit.protocol, len(explicit.split_accuracies)) == ("loo", 1)
    assert "inflates the score" in " ".join(explicit.notes)
    assert (
        tiles
        or "sets of duplicates" in dgt.write_report(tmp_path / "s", tmp_path / "r.html", thumbnails=False).read_text()
    )


Y, X = np.mgrid[:96, :96] - 47.5
ALIGNED_SCENES = {
    "a disc": lambda surface: np.where(np.hypot(Y, X) < 36, 140 + surface, 20),
    "a small plate": lambda surface: np.where((abs(Y - 5) < 25) & (abs(X) < 20), 140 + surface, 20),
    "one fixture": lambda surface: np.where(np.hypot(Y, X) < 30, 140 + surface, make_texture(0, 8, (96, 96))),
    "flat": lambda surface: np.full((96, 96), 128 + surface[0, 0]),
    "a ramp": lambda surface: 128 + X + surface[0, 0],
}


@pytest.mark.parametrize(
    ("scene", "image_count"),
    [("a disc", 10), ("a small plate", 40), ("one fixture", 10), ("one fixture", 40), ("flat", 10), ("a ramp", 40)],
)
@pytest.mark.slow
def test_aligned_or_flat_images_are_not_duplicates_but_their_copies_are(scene, image_count, tmp_path):
    for seed in range(image_count):
        surface = make_texture(seed, seed % 2, (96, 96)) / 3 - 42
        surface[0, 0] = seed
        save_image(tmp_path / f"images/k{seed % 2}/{seed}.png", ALIGNED_SCENES[scene](surface).astype(np.uint8))
    has_detail = scene not in ("flat", "a ramp")
    if has_detail:
        save_image(tmp_path / "images/k0/copy.jpg", np.rot90(Image.open(tmp_path / "images/k0/0.png")), quality=90)
    dgt.extract(tmp_path / "images", tmp_path / "s", SMALL_SPEC)
    (evaluation,) = dgt.evaluate(tmp_path / "s")
    assert evaluation.duplicates == has_detail
    assert not has_detail or get_folds(evaluation)["k0/copy.jpg"] == get_folds(evaluation)["k0/0.png"]


@pytest.fixture
def misleading_split(tmp_path):
    """The classes swap their textures between the sides."""
    for seed, kind in np.ndindex(12, 2):
        save_image(tmp_path / f"images/Train/k{kind}/{seed}.png", make_texture(seed, 4 * kind))
        if seed < 3:
            save_image(tmp_path / f"images/test/k{kind}/{seed}.png", make_texture(seed + 50, 4 - 4 * kind))
    dgt.extract(tmp_path / "images", tmp_path / "s", SMALL_SPEC)
    return tmp_path / "s"


@pytest.mark.slow
def test_declared_split_is_used_by_evaluate_and_train(misleading_split):
    for classifier in ("lda", "svm"):
        (evaluation,) = dgt.evaluate(misleading_split, classifier=classifier)
        assert (evaluation.protocol, evaluation.accuracy, len(evaluation.predictions)) == ("fixed", 0, 6)
    model = dgt.train(misleading_split, augment=False)
    training_rows_model = dgt.train(misleading_split, where="split == 'train'", augment=False)
    all_rows_model = dgt.train(misleading_split, ignore_split=True, augment=False)
    assert (model.protocol, model.accuracy, training_rows_model.accuracy) == ("fixed", 0, 1)
    predictions = model.predict(misleading_split)
    assert predictions.equals(training_rows_model.predict(misleading_split))
    assert not predictions.equals(all_rows_model.predict(misleading_split))


@pytest.mark.slow
def test_copies_of_test_images_are_not_trained_on(misleading_split, tmp_path):
    for file in tmp_path.glob("images/test/*/*"):
        save_image(tmp_path / f"images/Train/{file.parent.name}/copy{file.stem}.jpg", Image.open(file), quality=95)
    dgt.extract(tmp_path / "images", misleading_split, SMALL_SPEC)
    (evaluation,), (declared,) = (dgt.evaluate(misleading_split, protocol=protocol) for protocol in (None, "fixed"))
    assert (evaluation.protocol, evaluation.accuracy) == ("fixed:apart=duplicates", 0)
    assert evaluation.left_out == {"too like a tested row to train on": 6}
    assert (declared.rows, dgt.train(misleading_split, augment=False).accuracy) == (36, 0)


@pytest.mark.slow
def test_manifest_may_mark_only_its_test_rows_and_share_a_group_with_them(images, tmp_path):
    files = sorted(file.relative_to(images) for file in images.glob("*/*"))
    split = ["Test" if file.stem > "005" else "" for file in files]
    groups = ["late" if file.stem > "004" else file.stem for file in files]
    manifest = write_manifest(
        images / "a.csv", path=files, label=[file.parent for file in files], split=split, group=groups
    )
    dgt.extract(manifest, tmp_path / "s", SMALL_SPEC)
    (evaluation,) = dgt.evaluate(tmp_path / "s")
    assert (evaluation.protocol, evaluation.rows, len(evaluation.predictions)) == ("fixed:apart=groups", 21, 6)


@pytest.mark.slow
def test_leave_one_out_of_few_rows_uses_nothing_of_the_tested_row(tmp_path):
    for seed in range(14):
        save_image(tmp_path / f"images/k{seed % 2}/{seed}.png", make_texture(seed))
    dgt.extract(tmp_path / "images", tmp_path / "s", ["lbp:points=4", "glcm"])
    dataset = dgt.open_store(tmp_path / "s").compute(scheduler="sync")
    y = dataset.label.values.astype(str)
    selections = ["lbp", "glcm", "glcm,lbp"]
    evaluations = dgt.evaluate(tmp_path / "s", selections, "lda:shrinkage=0.5")
    for selection, evaluation in zip(selections, evaluations, strict=True):
        x = np.hstack([dataset[name].values for name in selection.split(",")]).astype(float)
        expected = predict_leave_one_out(x[:, x.std(axis=0) > 0], y, 0.5)
        assert (evaluation.protocol, evaluation.predictions.predicted.tolist()) == ("loo", expected.tolist())


@pytest.fixture(scope="module")
def noise_datasets(tmp_path_factory):
    """Datasets of 200 images of one texture, whole; and of the first 40, with a copy of each, whole and in tiles."""
    directory = tmp_path_factory.mktemp("noise")
    for seed in range(200):
        image = Image.fromarray(make_texture(seed, 0, (32, 32)))
        save_image(directory / f"whole/{seed}.png", image)
        if seed < COPIED_IMAGE_COUNT:
            name, transform = list(COPY_TRANSFORMS.items())[seed % 4]
            save_image(directory / f"tiled/{seed}.png", image)
            for subdirectory in ("whole", "tiled"):
                save_image(directory / f"{subdirectory}/{seed}-{name}", transform(image))
    for name, tiles in (("whole", None), ("tiled", "2x2")):
        dgt.extract(directory / name, directory / f"{name}.zarr", ["glcm", "micrograph", "lbp"], tiles=tiles)
    return {name: dgt.open_store(directory / f"{name}.zarr").compute(scheduler="sync") for name in ("whole", "tiled")}


def draw_labelled_images(dataset, generator, image_count, majority_fraction, has_copies):
    """Return random images of `dataset` with random labels, which their copies and tiles share."""
    seeds = generator.permutation(COPIED_IMAGE_COUNT if has_copies else 200)[:image_count]
    labels_by_seed = dict(
        zip(seeds, np.where(np.arange(image_count) < majority_fraction * image_count, "a", "b"), strict=True)
    )
    labels = np.array([labels_by_seed.get(int(re.match(r"\d+", image)[0]), "") for image in dataset.image.values])
    is_original = np.array(["-" not in image for image in dataset.image.values])
    return dataset.assign_coords(label=("image", labels)).isel(image=(labels != "") & (is_original | has_copies))


@pytest.mark.slow
def test_random_labels_score_the_majority_baseline(noise_datasets):
    """DASKGRAPHTEX_DRAWS=200 gives the test power for each case, and not only over all of them."""
    cases = [  # the image count, the majority fraction, whether each image has a copy, and the dataset
        *((image_count, 0.5, False, "whole") for image_count in (6, 12, 40)),
        (20, 0.5, True, "whole"),
        (10, 0.5, True, "tiled"),
        (200, 0.95, False, "whole"),
    ]
    generator, records = np.random.default_rng(0), []
    for case_index, (image_count, baseline, has_copies, name) in enumerate(cases):
        for draw in range(DRAW_COUNT if image_count < 200 else DRAW_COUNT // 4):
            dataset = draw_labelled_images(noise_datasets[name], generator, image_count, baseline, has_copies)
            if draw != 2 and not has_copies:  # only copies and augmentation need the store, which is slow to open
                dataset = dataset.assign_coords(image=dataset.image.values)
            features = ["glcm", "lbp", "micrograph", "glcm,lbp"][draw % 4]
            for classifier in ("lda", "svm", *["auto"] * (draw % 3 == 0)):
                (evaluation,) = dgt.evaluate(dataset, features, classifier)
                assert (evaluation.chance, bool(evaluation.duplicates)) == (baseline, has_copies)
                records.append(
                    (case_index, classifier, evaluation.accuracy - baseline, evaluation.interval[0] > baseline)
                )
            if image_count < 40 and features != "lbp":
                model = dgt.train(dataset, None, features, augment=draw == 2)
                records.append((case_index, "train", model.accuracy - baseline, False))
    results = pd.DataFrame(records, columns=["case", "method", "gain", "is_significant"])
    by_method = results.groupby("method")[["gain", "is_significant"]].mean()
    assert len(by_method) == 4
    assert (by_method <= [0.03, 0.05]).all(axis=None), by_method
    gains = results.groupby(["case", "method"]).gain
    assert (gains.mean() <= 0.03 + 2 * gains.std(ddof=0) / np.sqrt(gains.size())).all(), gains.mean()


@pytest.mark.slow
def test_random_labels_beat_the_baseline_if_copies_leak(noise_datasets):
    """This is the positive control of the previous test: its data does reveal a leak."""
    dataset = draw_labelled_images(noise_datasets["whole"], np.random.default_rng(0), 20, 0.5, True)
    evaluations = dgt.evaluate(dataset, ["glcm", "lbp", "micrograph"], protocol="loo")
    assert np.mean([evaluation.accuracy for evaluation in evaluations]) > 0.7


@pytest.mark.slow
def test_baseline_and_balanced_accuracy_are_always_shown(tmp_path):
    for seed in range(40):
        save_image(tmp_path / f"images/{'rare' if seed < 4 else 'common'}/{seed}.png", make_texture(seed))
    dgt.extract(tmp_path / "images", store := tmp_path / "s", SMALL_SPEC)
    (summary,) = json.loads(run_cli("evaluate", store, "--json").stdout)
    assert summary["chance"] == 0.9
    for command, *arguments in (["evaluate"], ["info"], ["results"], ["train", tmp_path / "m", "--no-augment"]):
        output = run_cli(command, store, *arguments).stdout
        assert all(text in output for text in ("90.00", "balanced")), output
    report = dgt.write_report(store, tmp_path / "r.html", thumbnails=False).read_text()
    assert "90.0%" in report


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(5, 5), (20, 8)])
def test_default_svm_separates_what_lda_does(sizes):
    images = np.array([make_texture(seed, kind) for kind, size in enumerate(sizes) for seed in range(size)])
    for spec in ("micrograph", "multiscale"):
        features = dgt.describe(images, spec).assign_coords(label=("image", np.repeat(["a", "b"], sizes)))
        assert dgt.evaluate(features, classifier="svm")[0].accuracy == 1
