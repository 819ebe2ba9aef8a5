"""`detect`, and the other commands that take a detector."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import rasterio
import tifffile
import zarr
from georasters import TRANSFORM, UTM, save_raster
from helpers import RELEASE_DIRECTORY, make_collection, make_texture, run_cli, save_image, write_manifest
from skimage.measure import label, regionprops
from sklearn.metrics import roc_auc_score
from slides import create_ome_group

import daskgraphtex as dgt
from daskgraphtex.dense import regions
from daskgraphtex.dense.anomaly.metrics import ScoreHistograms, compute_region_weights
from daskgraphtex.dense.anomaly.scorer import AnomalyScorer

SHAPE, TRAINING_COUNT = (96, 96), 6
DEFECTS = {"cut": np.s_[40:46, 20:70], "hole": np.s_[20:44, 56:80]}


def make_part(seed, defect=np.s_[:0], shape=SHAPE):
    """Return a texture with a white `defect`, and its mask."""
    pixels, mask = make_texture(seed, 0, shape) // 2 + 32, np.zeros(shape, np.uint8)
    pixels[defect] = mask[defect] = 255
    return pixels, mask


TEST_PARTS = {"good/0": make_part(20), "good/1": make_part(21)}
TEST_PARTS |= {f"{kind}/0": make_part(seed, DEFECTS[kind]) for seed, kind in enumerate(DEFECTS, 30)}


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """A collection in MVTec's layout, with the kinds nested under test/defect."""
    root = tmp_path_factory.mktemp("detect") / "parts"
    for seed in range(TRAINING_COUNT):
        save_image(root / f"train/good/{seed}.png", make_part(seed)[0])
    for name, (pixels, mask) in TEST_PARTS.items():
        save_image(root / f"test/{'defect/' if mask.any() else ''}{name}.png", pixels)
        if mask.any():
            save_image(root / f"ground_truth/{name}_mask.png", mask)
    return root


@pytest.fixture(scope="module")
def model_path(parts):
    result = run_cli("train-detector", parts, path := parts.parent / "parts.model", "--json")
    assert json.loads(result.stdout)["image_count"] == TRAINING_COUNT
    return path


@pytest.fixture(scope="module")
def detector(model_path):
    return dgt.load_model(model_path)


@pytest.fixture(scope="module")
def expected_metrics(detector):
    heat_maps = np.array([detector.heat_map(pixels) for pixels, _ in TEST_PARTS.values()])
    masks = np.array([mask > 0 for _, mask in TEST_PARTS.values()])
    histograms = ScoreHistograms.from_heat_map(heat_maps, np.array(list(map(compute_region_weights, masks))))
    metrics = {"image_auroc": 1, "sensitivity": 1, "false_alarm_rate": 0, "good_count": 2, "defective_count": 2}
    return metrics | {"pixel_auroc": roc_auc_score(masks.ravel(), heat_maps.ravel()), "aupro": histograms.aupro}


@pytest.fixture
def without_report(monkeypatch):
    """The report's chart takes longer than all the rest of a small run."""
    monkeypatch.setattr("daskgraphtex.api.detect.write_detection_report", lambda *arguments: None)


def check_metrics(summary, expected_metrics):
    assert {name: summary[name] for name in expected_metrics} == pytest.approx(expected_metrics, abs=1e-3)


@pytest.mark.parametrize("subdirectory", ["", "test"])
@pytest.mark.usefixtures("without_report")
def test_mvtec_layout_is_scored_on_its_test_images(subdirectory, parts, model_path, expected_metrics, tmp_path):
    summary = json.loads(run_cli("detect", model_path, parts / subdirectory, tmp_path, "--json").stdout)
    check_metrics(summary, expected_metrics)
    assert [(row["kind"], row["detection_rate"]) for row in summary["kinds"]] == [("cut", 1), ("hole", 1)]
    assert len(summary["images"]) == len(TEST_PARTS) + TRAINING_COUNT * (not subdirectory)
    for row in summary["images"]:
        assert row["is_anomalous"] == ("defect" in row["image"]) == (row["score"] > 1) == (row["region_count"] > 0)
        assert tifffile.imread((tmp_path / row["image"]).with_suffix(".heatmap.tif")).max() == row["score"]


@pytest.mark.parametrize("layout", ["suffix", "extension", "truth", "manifest", "two surfaces", "training class"])
@pytest.mark.usefixtures("without_report")
def test_other_layouts_give_the_same_scores(layout, parts, detector, expected_metrics, tmp_path):
    images, options, rows = tmp_path / "images", {}, []
    for index, (name, (pixels, mask)) in enumerate(TEST_PARTS.items()):
        kind = name.partition("/")[0]
        image_path, mask_path = {
            "suffix": (f"{index}.png", f"{index}_GT.png"),
            "extension": (f"MT_{kind.replace('good', 'Free')}/Imgs/{index}.bmp", None),
            "training class": (f"test/{kind.replace('good', 'felt')}/{index}.png", None),
            "two surfaces": (f"{('wood', 'felt')[index % 2]}/test/{kind}/{index}.png", None),
        }.get(layout, (f"{index}.png", f"../truth/{index}.png"))
        save_image(images / image_path, pixels)
        if layout == "extension":
            save_image((images / image_path).with_suffix(".png"), mask)
        elif mask.any() or layout == "suffix":
            save_image(images / (mask_path or image_path.replace("test", "ground_truth")), mask)
        rows.append((image_path, kind, mask_path if mask.any() else ""))
    if layout == "extension":  # there is no split, so only its content identifies a training image
        shutil.copy(parts / "train/good/0.png", images / "MT_Free/Imgs/copy.bmp")
    elif layout == "training class":
        save_image(images / "train/felt/9.png", make_part(9)[0])
        save_image(images / "test/torn/9.png", TEST_PARTS["hole/0"][0])  # only its label shows the defect
        expected_metrics = expected_metrics | {"defective_count": 3}
    elif layout == "truth":
        options["truth"] = tmp_path / "truth"
    elif layout == "manifest":
        paths, labels, masks = zip(*rows, strict=True)
        images = write_manifest(images / "parts.csv", path=paths, label=labels, mask=masks)
    elif layout == "two surfaces":
        for surface in ("wood", "felt"):
            save_image(images / surface / "train/good/9.png", make_part(9)[0])
    check_metrics(dgt.detect(detector, images, tmp_path / "out", **options).summary(), expected_metrics)


@pytest.mark.usefixtures("without_report")
def test_meaningless_labels_score_at_chance(detector, tmp_path):
    for seed in range(16):  # each image has both labels
        save_image(tmp_path / f"images/{('good', 'bad')[seed % 2]}/{seed}.png", make_part(40 + seed // 2)[0])
    scores = dgt.detect(detector, tmp_path / "images", tmp_path / "out").scores
    assert (scores.image_auroc, scores.sensitivity, scores.summary()["aupro"]) == (0.5, scores.false_alarm_rate, None)


@pytest.mark.usefixtures("without_report")
def test_a_new_threshold_or_mask_computes_no_heat_map(parts, detector, tmp_path):
    root = shutil.copytree(parts, tmp_path / "parts")
    first = dgt.detect(detector, root / "test", output_directory := root / "test/results")
    lower, higher = first.images["score"].nlargest(2)[::-1]
    second = dgt.detect(detector, root / "test", output_directory, threshold=(lower + higher) / 2)
    assert (second.computed, second.kept, second.scores.sensitivity) == (0, len(TEST_PARTS), 0.5)
    assert 0 < second.regions["pixels"].sum() < first.regions["pixels"].max()
    save_image(root / "ground_truth/cut/0_mask.png", np.zeros((5, 5), np.uint8))
    third = dgt.detect(detector, root / "test", output_directory)
    assert (third.computed, third.scores.sensitivity) == (0, 1)
    assert "wrong size" in third.notes[0]
    assert third.scores.aupro != first.scores.aupro


def test_a_failed_image_is_never_reported_as_good(model_path, tmp_path):
    image = save_image(tmp_path / "images/a.png", make_part(20)[0])
    command = "detect", model_path, image.parent, tmp_path / "out", "--fail-on-defect"
    assert "No anomaly in 1 image." in run_cli(*command).stdout
    image.write_bytes(image.read_bytes()[:99])
    run_cli(*command, exit_code=2)
    assert not (tmp_path / "out/detections.csv").exists()

    save_image(tmp_path / "images/b.png", make_part(20)[0])
    tifffile.imwrite(tmp_path / "images/c.tif", np.full(SHAPE, np.nan, np.float32))
    summary = json.loads(run_cli(*command, "--json", exit_code=3).stdout)
    assert [row["is_anomalous"] for row in summary["images"]] == [None, False, None]
    assert "image_auroc" not in summary
    assert pd.read_csv(tmp_path / "out/detections.csv")["error"].notna().tolist() == [True, False, True]
    assert not (tmp_path / "out/a.heatmap.tif").exists()
    table = json.loads(run_cli("predict", model_path, image.parent, "--json", exit_code=3).stdout)
    assert [(row["label"], row["unfamiliar"]) for row in table] == [("", True), ("good", False), ("", True)]

    save_image(image, TEST_PARTS["hole/0"][0])
    run_cli(*command, exit_code=4)
    run_cli(*command[:-1], exit_code=3)


def test_heat_map_of_a_finer_pyramid_has_the_detectors_pixels_and_physical_sizes(detector, tmp_path):
    (pixels, mask), detector = make_part(50, DEFECTS["hole"], (96, 300)), replace(detector, pixel_size=1e-6)
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"]
    group = create_ome_group(tmp_path / "in/a.zarr", "0.5", axes, [[0.5, 0.5], [1, 1]])
    group.create_array("0", shape=(192, 600), dtype=np.uint8)  # black, so only the second level shows the defect
    group.create_array("1", data=pixels)
    truth = save_image(tmp_path / "truth.png", mask.repeat(2, 0).repeat(2, 1))
    detections = dgt.detect(detector, tmp_path / "in", tmp_path / "out", truth=truth)
    heat_map, levels = detector.heat_map(pixels).to_numpy(), zarr.open_group(tmp_path / "out/a.heatmap.ome.zarr")
    np.testing.assert_array_equal(levels["0"], heat_map)
    np.testing.assert_array_equal(levels["1"], heat_map.reshape(48, 2, 150, 2).max(axis=(1, 3)))
    np.testing.assert_array_equal(detector.heat_map(tmp_path / "in/a.zarr"), heat_map)
    expected = max(regionprops(label(heat_map > 1), heat_map), key=lambda region: region.intensity_max)
    row = detections.regions.iloc[0]
    assert (row["top"], row["left"], row["unit"]) == (2 * expected.bbox[0], 2 * expected.bbox[1], "µm²")
    assert (row["area"], row["axis_major_length"]) == pytest.approx((expected.area, expected.axis_major_length))
    assert detections.scores.pixel_auroc > 0.95
    assert ">50 µm<" in (tmp_path / "out/report.html").read_text()


def test_chunks_change_no_heat_map_region_or_score(detector, tmp_path, monkeypatch):
    pixels, mask = make_part(50, np.s_[240:270, 230:290], (300, 400))
    pixels[20:50, 20:40] = mask[20:50, 20:40] = 255
    heat_map, grid = detector.heat_map(pixels).to_numpy(), detector.scorer.chunk_grid
    monkeypatch.setattr(AnomalyScorer, "chunk_grid", replace(grid, chunk_size=256))
    monkeypatch.setattr(regions, "BLOCK_PIXELS", 256**2)
    image, truth = save_raster(tmp_path / "a.tif", pixels), save_image(tmp_path / "truth.png", mask)
    detections = dgt.detect(detector, image, tmp_path / "out", truth=truth)
    with rasterio.open(tmp_path / "out/a.heatmap.tif") as dataset:
        assert (dataset.transform, dataset.crs) == (TRANSFORM, UTM)
        np.testing.assert_array_equal(dataset.read(1), heat_map)
    expected_regions = sorted(regionprops(label(heat_map > 1), heat_map), key=lambda region: -region.intensity_max)
    assert len(expected_regions) >= 2
    for row, region in zip(detections.regions.itertuples(), expected_regions, strict=True):
        assert (row.top, row.left, row.top + row.height, row.left + row.width) == region.bbox
        assert (row.area, row.unit) == (pytest.approx(200 * region.area), "m²")
        assert (row.map_left, row.map_top) == TRANSFORM @ (row.left, row.top)
    expected_aupro = ScoreHistograms.from_heat_map(heat_map, compute_region_weights(mask > 0)).aupro
    assert detections.scores.aupro == pytest.approx(expected_aupro)
    tiles = detector.predict(image, tile_size=200)
    assert tiles["novelty"].tolist() == [heat_map[:, :200].max(), heat_map[:, 200:].max()]


@pytest.mark.usefixtures("without_report")
def test_an_image_of_another_pixel_size_is_resampled(detector, tmp_path):
    detector, image = replace(detector, pixel_size=2e-6), tmp_path / "a.tif"
    pixels = np.kron(TEST_PARTS["hole/0"][0], np.ones((2, 2), np.uint8))
    tifffile.imwrite(image, pixels, resolution=(1e4, 1e4), resolutionunit="centimeter")
    resampled, unscaled = (dgt.detect(detector, image, tmp_path / "out", resample=flag) for flag in (True, False))
    assert resampled.images["score"][0] == pytest.approx(detector.score(TEST_PARTS["hole/0"][0]), rel=0.15)
    assert unscaled.images["score"][0] == detector.score(pixels) != resampled.images["score"][0]
    assert detector.predict([image])["novelty"][0] == resampled.images["score"][0]
    assert resampled.regions["area"].tolist() == pytest.approx(resampled.regions["pixels"].tolist())
    assert {*resampled.regions["unit"]} == {"µm²"}


def test_a_stack_is_inspected_slice_by_slice_on_workers(detector, client, tmp_path):
    slices, masks = zip(TEST_PARTS["good/0"], TEST_PARTS["hole/0"], strict=True)
    for name, pages in (("a.tif", slices), ("truth.tif", masks)):
        tifffile.imwrite(tmp_path / name, np.array(pages), photometric="minisblack")
    detections = dgt.detect(detector, tmp_path / "a.tif", tmp_path / "out", truth=tmp_path / "truth.tif", client=client)
    assert {*detections.regions["page"]} == {1}
    assert detections.scores.pixel_auroc > 0.9
    expected_heat_maps = [detector.heat_map(pixels) for pixels in slices]
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/a.heatmap.tif"), expected_heat_maps)


def test_predict_and_map_take_a_detector(detector, tmp_path):
    good, hole = TEST_PARTS["good/0"][0], TEST_PARTS["hole/0"][0]
    table = detector.predict([good, image := save_image(tmp_path / "hole.png", hole)])
    assert table["novelty"].tolist() == [detector.score(good), detector.score(hole)]
    assert (table["image"].tolist(), table["label"].tolist()) == (["0", str(image)], ["good", ""])
    fractions = dgt.map_images(detector, image, tmp_path / "out").fractions.set_index("class")
    assert fractions["pixels"]["defect"] == (detector.heat_map(hole) > 1).sum()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("a b --backbone", True),
        ("--backbone a b", True),
        ("a b --backbone --device cpu", True),
        ("--backbone resnet a b", "resnet"),
        ("a b --device cpu --backbone resnet", "resnet"),
        ("a b", False),
    ],
)
def test_the_backbones_name_is_optional(arguments, expected, detector, monkeypatch):
    calls = []

    def record_call(images, model, backbone, **options):
        calls.append((images, model, backbone))
        return detector

    monkeypatch.setattr(dgt, "train_detector", record_call)
    run_cli("train-detector", *arguments.split())
    assert calls == [("a", "b", expected)]


def test_invalid_requests_are_refused_before_any_work(parts, detector, tmp_path):
    for model, options, message in (
        (RELEASE_DIRECTORY / "models/one-class.npz", {}, "needs a model from train-detector"),
        (detector, {"threshold": 0}, "positive number"),
        (detector, {"truth": "labels.csv"}, "in place of IMAGES"),
    ):
        with pytest.raises(dgt.Refused, match=message):
            dgt.detect(model, parts, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_one_class_model_refuses_tiles_of_another_size(tmp_path):
    dgt.extract(make_collection(tmp_path / "images", ["good"], shape=(48, 48)), tmp_path / "store", "glcm")
    model, image = dgt.train(tmp_path / "store"), save_image(tmp_path / "a.png", make_texture(9, 0, (96, 96)))
    assert model.predict(image, tile_size=48)["error"].tolist() == [""] * 4
    with pytest.raises(dgt.Refused, match="trained on images of 48×48"):
        model.predict(image, tile_size=32)
    released_model = dgt.load_model(RELEASE_DIRECTORY / "models/one-class.npz")
    with pytest.raises(dgt.Refused, match="tiles of another size"):
        released_model.predict(image, tile_size=16)


@pytest.mark.slow
def test_run_on_one_training_class_trains_and_tests_a_detector(parts, expected_metrics, tmp_path):
    outcome = dgt.run(parts, output=tmp_path)
    assert isinstance(dgt.load_model(outcome.model_file), dgt.Detector)
    check_metrics(outcome.detections.summary(), expected_metrics)
    assert "2 of 2 defective images detected" in outcome.lines()[1]
    report = outcome.report.read_text()
    assert 'href="detections/report.html"' in report
    assert "daskgraphtex evaluate" not in report


@pytest.mark.slow
def test_report_opens_with_the_verdict_and_shows_the_errors(detector, browser_page, tmp_path):
    for name, part in {"good/<u>.png": "hole/0", "good/b.png": "good/0", "cut/c.png": "good/1"}.items():
        save_image(tmp_path / "images" / name, TEST_PARTS[part][0])
    dgt.detect(detector, tmp_path / "images", tmp_path / "out")
    browser_page.set_viewport_size({"width": 375, "height": 800})
    browser_page.goto((tmp_path / "out/report.html").as_uri())
    assert browser_page.text_content("body > :first-child") == "1 of 3 images is anomalous."
    assert browser_page.evaluate("document.documentElement.scrollWidth") <= 375
    assert browser_page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 2 * 5 + 1
    assert browser_page.text_content("h2:text('Misses: 1') + div b") == "cut/c.png"
    assert browser_page.text_content("h2:text('False alarms: 1') + div b") == "good/<u>.png"
    assert str(tmp_path) not in browser_page.content()
