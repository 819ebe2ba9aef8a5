"""`map` on files: chunks, workers, and images that fail."""

import json
import threading

import faulty
import numpy as np
import pandas as pd
import pytest
import tifffile
from helpers import run_cli, save_image, write_manifest
from PIL import Image
from scenes import make_scene, make_strokes

import daskgraphtex as dgt
from daskgraphtex.dense.segmenter import Segmenter

IMAGE, TRUTH = make_scene(shape=(96, 160))
GEOTIFF_TAGS = [
    (33550, "d", 3, (10.0, 10.0, 0.0), True),
    (33922, "d", 6, (0.0, 0.0, 0.0, 500000.0, 4600000.0, 0.0), True),
    (34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32633), True),
    (34737, "s", 0, "WGS 84|", True),
    (42113, "s", 0, "0", True),
]


def map_with_faulty_descriptor(fault, directory, **options):
    """Map three small images with a descriptor that has `fault` on the second, which is black."""
    tiles = np.random.default_rng(0).integers(1, 100, (12, 16, 16), np.uint8) * np.uint8([1, 2] * 6)[:, None, None]
    features = dgt.describe(tiles, faulty.Mean(fault=fault)).assign_coords(label=("image", ["dark", "light"] * 6))
    for name, pixels in zip("abc", (tiles[0], 0 * tiles[0], tiles[1]), strict=True):
        save_image(directory / f"images/{name}.png", pixels)
    model = dgt.train(features, classifier="lda")
    maps = dgt.map_images(model, directory / "images", directory / "out", window=16, **options)
    assert sorted(path.name for path in directory.glob("out/*.png")) == ["a.png", "c.png"]
    return maps


@pytest.mark.slow
def test_workers_map_a_geotiff_in_chunks_as_one_process_maps_it_whole(model, patchwork, client, tmp_path):
    image = patchwork[:300].clip(1)
    image[100:150, 1500:1600] = 0
    assert len(model.segmenter.chunk_grid.split_image(image.shape)) == 2
    tifffile.imwrite(tmp_path / "scene.tif", image, tile=(128, 128), extratags=GEOTIFF_TAGS, resolution=(300, 300))
    truth = save_image(tmp_path / "truth.png", np.ones_like(image))
    maps = dgt.map_images(model, tmp_path / "scene.tif", tmp_path / "out", truth=truth, confidence=True, client=client)

    expected = model.segmenter.predict(dgt.Strip(image[..., None], image > 0), (0, 0))
    with tifffile.TiffFile(tmp_path / "out/scene.tif") as tiff:
        page = tiff.pages[0]
        np.testing.assert_array_equal(page.asarray(), expected["classes"])
        assert page.is_tiled
        assert [page.tags[code].value for code, *_ in GEOTIFF_TAGS[:2]] == [value for *_, value, _ in GEOTIFF_TAGS[:2]]
        assert (tiff.geotiff_metadata["ProjectedCSTypeGeoKey"], page.nodata) == (32633, 0)
        assert page.resolution == (300, 300)
        assert (page.colormap.T[1:4] // 257).tolist() == model.legend.colours
    confidence = tifffile.imread(tmp_path / "out/scene.confidence.tif")
    np.testing.assert_array_equal(confidence, np.where(image, expected["confidence"], 255))
    assert maps.fractions["pixels"].tolist() == np.bincount(expected["classes"].ravel())[1:].tolist()
    assert maps.scores.accuracy == maps.fractions["fraction"][0]


def test_invalid_files_fail_alone_and_every_map_stays_in_the_directory(model, scenes, tmp_path):
    for name in ("scenes/same.png", "scenes/same.bmp", "outside.png"):
        save_image(tmp_path / name, IMAGE)
    save_image(scenes / "dark.png", IMAGE.astype(np.uint16))
    save_image(scenes / "nested/d.bmp", IMAGE)
    (scenes / "truncated.png").write_bytes((scenes / "same.png").read_bytes()[:999])
    save_image(tmp_path / "truth/b.png", TRUTH[1:])
    save_image(tmp_path / "truth/nested/d.png", np.where(TRUTH == 3, np.uint8(9), TRUTH))
    paths = ["same.png", "same.bmp", "../outside.png", "truncated.png", "dark.png", "b.tif", "nested/d.bmp"]
    manifest = write_manifest(scenes / "list.csv", path=paths)
    maps = dgt.map_images(model, manifest, tmp_path / "out", truth=tmp_path / "truth")
    names = sorted(path.relative_to(tmp_path / "out").as_posix() for path in tmp_path.glob("out/**/*.png"))
    assert names == ["_/outside.png", "nested/d.png", "same.bmp.png", "same.png.png"]
    reasons = {"truncated.png": "truncated", "dark.png": "--range", "b.tif": "wrong size"}
    assert maps.failures.keys() == reasons.keys()
    assert all(reason in maps.failures[name] for name, reason in reasons.items())
    assert maps.scores.accuracy == pytest.approx((TRUTH != 3).mean(), abs=0.04)
    assert "count as wrong: 9" in maps.notes[1]


@pytest.mark.slow
def test_small_job_runs_in_process_and_an_image_that_hangs_fails_alone(model, scenes, tmp_path, monkeypatch):
    original_predict, is_test_over = Segmenter.predict, threading.Event()

    def predict(segmenter, strip, origin):  # a worker process would not have this patch
        if not strip.pixels.any():
            is_test_over.wait()
        return original_predict(segmenter, strip, origin)

    monkeypatch.setattr(Segmenter, "predict", predict)
    save_image(scenes / "b.tif", 0 * IMAGE)
    try:
        maps = dgt.map_images(model, scenes, tmp_path / "out", timeout=1)
    finally:
        is_test_over.set()
    assert (maps.computed, list(maps.failures)) == (2, ["b.tif"])
    assert "timed out" in maps.failures["b.tif"]


@pytest.mark.slow
def test_image_that_hangs_on_a_worker_fails_alone(client, tmp_path):
    assert "timed out" in map_with_faulty_descriptor("hang", tmp_path, client=client, timeout=2).failures["b.png"]


@pytest.mark.slow
def test_image_that_crashes_its_worker_fails_alone(tmp_path):
    assert "crashed its worker" in map_with_faulty_descriptor("crash", tmp_path, workers=1).failures["b.png"]


@pytest.mark.slow
def test_image_over_the_memory_budget_fails_alone(model, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr("daskgraphtex.execution.executor.MEMORY_LIMIT", 2**27)
    monkeypatch.setattr("daskgraphtex.execution.executor.MAX_IN_PROCESS_SECONDS", 1000)  # workers lack that patch
    save_image(scenes / "large.png", Image.new("RGB", (4800, 4800)), compress_level=1)
    maps = dgt.map_images(model, scenes, tmp_path / "out")
    assert (maps.computed, list(maps.failures)) == (3, ["large.png"])
    assert "GiB of memory" in maps.failures["large.png"]


def test_cropped_and_masked_pixels_have_no_class(model, scenes, tmp_path):
    mask = TRUTH != 2
    save_image(tmp_path / "masks/a.png", mask)
    options = {"include": "a.png", "masks": tmp_path / "masks", "crop": (5, 0, 0, -20)}
    maps = dgt.map_images(model, scenes, tmp_path / "out", **options)
    mask[-20:] = mask[:, :5] = False
    np.testing.assert_array_equal(np.array(Image.open(tmp_path / "out/a.png")) > 0, mask)
    assert maps.fractions["pixels"].sum() == mask.sum()


@pytest.mark.slow
def test_commands_and_report_escape_user_text(scenes, browser_page, tmp_path):
    image, truth = make_scene(1)
    save_image(scenes / "b.tif", image)
    save_image(tmp_path / "truth/b.png", truth)
    save_image(tmp_path / "strokes/b.png", make_strokes(truth))
    name = "=<script>document.title=1</script>"
    result = run_cli("train-map", "scenes", "strokes", "model", "--name", f"1={name}", cwd=tmp_path)
    assert "On held-out strokes" in result.stdout
    assert "Skipped 2 images with no annotation: a.png, c.bmp" in result.stderr

    (scenes / "<b>empty.png").touch()
    result = run_cli("map", "model", "scenes", "out", "--truth", "truth", "--json", cwd=tmp_path, exit_code=3)
    summary, table = json.loads(result.stdout), pd.read_csv(tmp_path / "out/fractions.csv")
    assert summary["accuracy"] > 0.95
    assert summary["iou"][name] > 0.9
    assert table["class"][0] == f"'{name}"
    assert table.groupby("image")["fraction"].sum().tolist() == pytest.approx([1, 1, 1])
    assert str(tmp_path) not in (tmp_path / "out/report.html").read_text()
    browser_page.goto((tmp_path / "out/report.html").as_uri())
    assert browser_page.title() == "out: texture maps"
    assert all(text in browser_page.inner_text("body") for text in (name, "<b>empty.png"))
    widths = browser_page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert widths == [160, 160, 224, 224, 160, 160]
