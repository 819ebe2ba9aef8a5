"""The output directory of `map`: it resumes, holds the maps of one model, and is never read as images."""

import hashlib
import json
import logging
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import (
    RELEASE_DIRECTORY,
    SMALL_SPEC,
    make_texture,
    read_column_by_id,
    save_image,
    snapshot_directory,
    write_manifest,
)
from locking import lock_file
from PIL import Image
from scenes import make_scene

import daskgraphtex as dgt
from daskgraphtex.datasets import listing

RELEASED_MAP = RELEASE_DIRECTORY / "maps/scene.png"


@pytest.fixture(scope="module")
def other_model(model):
    """Its classes have the values 11 to 13, and those of `model` 1 to 3."""
    return replace(model, legend=replace(model.legend, values=[11, 12, 13], labels=[11, 12, 13]))


def identify_models(directory):
    """Return which model wrote each map in `directory`: 0 for `model`, and 1 for `other_model`."""
    return {path.name: np.asarray(Image.open(path)).max() // 10 for path in directory.glob("?.*") if path.is_file()}


@contextmanager
def call_after_planning(callback):
    """Call `callback` when `map_images` logs its plan, before it computes anything."""

    def filter_record(record):
        if "to map" in record.getMessage():
            callback()

    logger = logging.getLogger("daskgraphtex")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addFilter(filter_record)
    try:
        yield
    finally:
        logger.removeFilter(filter_record)
        logger.setLevel(level)


@pytest.mark.slow
def test_rerun_maps_only_what_has_changed(model, scenes):
    def run_map(model=model, **options):
        maps = dgt.map_images(model, scenes, scenes / "maps", exclude="c.*", **options)  # its maps are not images
        return maps.computed, maps.kept

    assert run_map() == (2, 0)
    before = snapshot_directory(scenes)
    assert run_map() == (0, 2)
    assert snapshot_directory(scenes) == before
    (scenes / "maps/b.tif").unlink()
    assert run_map() == (1, 1)
    save_image(scenes / "b.tif", make_scene(7, (96, 128))[0])
    assert run_map() == (1, 1)
    assert run_map(confidence=True) == (2, 0)
    assert run_map() == (0, 2)
    confidence = (scenes / "maps/b.confidence.tif").read_bytes()
    assert run_map(RELEASE_DIRECTORY / "map-model.npz") == (2, 0)
    assert (scenes / "maps/b.confidence.tif").read_bytes() != confidence


@pytest.mark.parametrize("get_model", [str, dgt.load_model], ids=["path", "object"])
def test_released_directory_gets_the_same_map_with_intervals(get_model, tmp_path):
    image = shutil.copytree(RELEASE_DIRECTORY / "scenes", tmp_path / "scenes") / "scene.png"
    (record_path,) = shutil.copytree(RELEASED_MAP.parent, tmp_path / "out").glob(".records/*.json")
    model_path, status = RELEASE_DIRECTORY / "map-model.npz", image.stat()
    # The key of version 0.2.0, which has the image's path and modification time.
    stamp = (status.st_ino * 0x9E3779B97F4A7C15 + status.st_ctime_ns) % 2**63
    version = [status.st_size, str(status.st_mtime_ns), stamp]
    inputs = hashlib.sha256(model_path.read_bytes()).hexdigest(), "collection", (str(image), ""), version, ""
    record = json.loads(record_path.read_text()) | {"key": hashlib.sha256(ascii(inputs).encode()).hexdigest()}
    record_path.write_text(json.dumps(record))
    shutil.copy(RELEASED_MAP, tmp_path / "out/earlier.png")  # the same model's map of an image that is not listed now
    earlier_record = record | {"hashes": {"earlier.png": record["hashes"]["scene.png"]}}
    record_path.with_stem("earlier").write_text(json.dumps(earlier_record))
    maps = dgt.map_images(get_model(model_path), image.parent, tmp_path / "out", confidence=True)
    assert maps.fractions["pixels"].tolist() == record["pixels"]
    assert (maps.fractions["low"] < maps.fractions["high"]).all()
    np.testing.assert_array_equal(Image.open(tmp_path / "out/scene.png"), Image.open(RELEASED_MAP))
    assert dgt.map_images(get_model(model_path), image.parent, tmp_path / "out").kept == 1


def test_only_an_unedited_map_is_replaced(model, scenes, tmp_path):
    dgt.map_images(model, scenes, tmp_path / "edited")
    with open(tmp_path / "edited/b.tif", "ab") as file:
        file.write(b"corrected")
    for path in (tmp_path / "report/report.html", tmp_path / "table/fractions.csv"):
        path.parent.mkdir()
        path.write_text("user data")
    before = snapshot_directory(tmp_path)
    for directory, message in (
        ("scenes", "would overwrite an input"),
        ("truth", "exists and is not a map"),
        ("edited", "was changed after map wrote it"),
        ("report", "exists and is not a report"),
        ("table", "exists and is not a table"),
        ("scenes/b.tif", "is a file"),
    ):
        with pytest.raises(dgt.Refused, match=message):
            dgt.map_images(model, scenes, tmp_path / directory)
    assert snapshot_directory(tmp_path) == before


def test_damaged_record_is_ignored(model, scenes, tmp_path):
    dgt.map_images(model, scenes, tmp_path / "out")
    for path, content in zip(tmp_path.glob("out/.records/*.json"), ["{", "[1]", '{"key": 1}'], strict=True):
        path.write_text(content)
    assert dgt.map_images(model, scenes, tmp_path / "out").computed == 3


def test_map_is_written_atomically(model, scenes, tmp_path, monkeypatch):
    def write_part(writer, file, geometry):
        file.write(b"partial")
        raise OSError("No space left on device")

    with monkeypatch.context() as patches:
        patches.setattr("daskgraphtex.dense.raster_output.TiledRasterWriter.write_tiff", write_part)
        with pytest.raises(dgt.Refused, match="No space"):
            dgt.map_images(model, scenes, tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [".records", "a.png"]
    assert dgt.map_images(model, scenes, tmp_path / "out").kept == 1


@pytest.mark.slow
def test_moved_and_copied_maps_are_not_listed_as_images(model, scenes, images, tmp_path):
    dgt.map_images(model, scenes, images / "maps", confidence=True)
    shutil.copytree(images / "maps", images / "copies", ignore=shutil.ignore_patterns(".*", "*.csv", "*.html"))
    shutil.copy(images / "maps/b.confidence.tif", images / "oak/stray.tiff")
    shutil.copy(RELEASED_MAP, images / "elm/stray.png")
    paths = [path for path in images.glob("*/*") if path.suffix in (".png", ".tif", ".tiff")]
    manifest = write_manifest(tmp_path / "list.csv", path=paths, label=[path.parent.name for path in paths])
    archive = shutil.make_archive(tmp_path / "archive", "zip", images)
    for source in (images, archive, manifest, paths):
        assert dgt.extract(source, tmp_path / "store.zarr", SMALL_SPEC, dry_run=True).rows == 24
    assert dgt.map_images(model, [scenes / "a.png", RELEASED_MAP], tmp_path / "out").failures == {}

    classifier = dgt.load_model(RELEASE_DIRECTORY / "models/lda.npz")
    assert len(classifier.predict(images)) == 24
    errors = classifier.predict([RELEASED_MAP, RELEASE_DIRECTORY / "new/oak.png"])["error"]
    assert errors.str.contains("output of daskgraphtex map").tolist() == [True, False]
    for source in (RELEASED_MAP, images / "copies"):
        with pytest.raises(dgt.Refused, match="output of daskgraphtex map"):
            classifier.predict(source)


def test_large_listing_opens_only_a_sample_and_directories_with_maps(tmp_path, monkeypatch):
    content = save_image(tmp_path / "image.png", make_texture(0)).read_bytes()
    for name in ("ash", "elm", "oak", "copies"):
        (tmp_path / "images" / name).mkdir(parents=True)
        for index in range(3 if name == "copies" else 300):
            path = tmp_path / f"images/{name}/{index}.png"
            path.write_bytes(RELEASED_MAP.read_bytes() if name == "copies" else content)
    opened_paths = []
    monkeypatch.setattr(listing, "LOCAL_SAMPLE_SIZE", 10)
    monkeypatch.setattr(listing, "open", lambda path, *_, **__: opened_paths.append(path) or open(path, "rb"), False)  # noqa: SIM115
    assert dgt.extract(tmp_path / "images", tmp_path / "store.zarr", SMALL_SPEC, dry_run=True).rows == 900
    assert 3 < len(opened_paths) < 40


@pytest.mark.slow
@pytest.mark.usefixtures("no_cross_validation")
def test_maps_serve_as_truth_annotation_and_mask(model, scenes, tmp_path):
    dgt.map_images(model, scenes, maps := scenes / "maps", confidence=True)
    assert dgt.map_images(model, scenes, tmp_path / "out", truth=maps).scores.accuracy == 1
    assert len(dgt.train_map(scenes / "a.png", maps / "a.png").classes) == 3
    dgt.extract(scenes, tmp_path / "store.zarr", "lbp", masks=maps, regions=True)
    assert len(read_column_by_id(tmp_path / "store.zarr", "label")) == 9


def test_maps_nested_among_annotations_are_no_truth(model, scenes, tmp_path):
    dgt.map_images(model, scenes, tmp_path / "labels/segmented")
    save_image(tmp_path / "labels/a.png", np.ones((96, 160), np.uint8))
    (tmp_path / "labels/segmented/b.tif").rename(tmp_path / "labels/b.tif")
    notes = dgt.map_images(model, scenes, tmp_path / "out", truth=tmp_path / "labels").notes
    assert notes == ["No truth for 1 image: c.bmp."]


def test_other_model_must_replace_every_map(model, other_model, scenes, tmp_path):
    output_directory = tmp_path / "out"
    for pattern in ("a.*", "[bc].*"):
        dgt.map_images(model, scenes, output_directory, include=pattern)
    before = snapshot_directory(output_directory)
    with pytest.raises(dgt.Refused, match=r"another model may have written: b\.tif, c\.png"):
        dgt.map_images(other_model, scenes, output_directory, include="a.*")
    assert snapshot_directory(output_directory) == before
    (output_directory / "c.png").unlink()
    dgt.map_images(other_model, scenes, output_directory, exclude="c.*")
    assert identify_models(output_directory) == {"a.png": 1, "b.tif": 1}


def test_model_object_and_its_file_share_directory(tmp_path):
    classifier = dgt.load_model(RELEASE_DIRECTORY / "models/lda.npz")
    classifier.save(tmp_path / "model.npz")
    images = [save_image(tmp_path / f"{seed}.png", make_texture(seed)) for seed in (0, 1)]
    dgt.map_images(classifier, images[0], tmp_path / "out")
    assert dgt.map_images(tmp_path / "model.npz", images[1], tmp_path / "out").computed == 1


@pytest.mark.parametrize("ignored_pattern", ["", ".records"])
def test_released_maps_are_not_mixed_with_new_ones(ignored_pattern, model, scenes, tmp_path):
    shutil.copytree(RELEASED_MAP.parent, tmp_path / "out", ignore=shutil.ignore_patterns(ignored_pattern))
    with pytest.raises(dgt.Refused, match=r"another model may have written: scene\.confidence\.png, scene\.png"):
        dgt.map_images(model, scenes, tmp_path / "out")


def test_concurrent_run_is_refused(model, other_model, scenes, tmp_path):
    is_planned, can_continue = threading.Event(), threading.Event()
    with call_after_planning(lambda: is_planned.is_set() or is_planned.set() or can_continue.wait(60)):
        with ThreadPoolExecutor(1) as executor:
            first_run = executor.submit(dgt.map_images, model, scenes, tmp_path / "out")
            assert is_planned.wait(60)
            try:
                with pytest.raises(dgt.Refused, match="is being written by process"):
                    dgt.map_images(other_model, scenes, tmp_path / "out")
            finally:
                can_continue.set()
        assert first_run.result().computed == 3


def test_failed_image_loses_its_earlier_map(model, other_model, scenes, tmp_path):
    dgt.map_images(model, scenes, output_directory := tmp_path / "out", confidence=True)
    (scenes / "a.png").write_bytes(b"truncated")
    assert list(dgt.map_images(other_model, scenes, output_directory).failures) == ["a.png"]
    assert identify_models(output_directory).keys() == {"b.tif", "b.confidence.tif", "c.png", "c.confidence.png"}
    (scenes / "c.bmp").write_bytes(b"truncated")
    assert dgt.map_images(other_model, scenes, output_directory).kept == 1
    assert identify_models(output_directory).keys() == {"b.tif", "b.confidence.tif"}


def test_interrupted_run_leaves_only_new_maps(model, other_model, scenes, tmp_path, monkeypatch):
    def raise_interrupt(*arguments, **options):
        raise KeyboardInterrupt

    dgt.map_images(model, scenes, tmp_path / "out")
    monkeypatch.setattr("tifffile.TiffWriter.write", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        dgt.map_images(other_model, scenes, tmp_path / "out")
    assert identify_models(tmp_path / "out") == {"a.png": 1}
    assert not (tmp_path / "out/fractions.csv").exists()


def test_column_added_before_or_during_run_is_kept(model, other_model, scenes, tmp_path):
    dgt.map_images(model, scenes, tmp_path / "out")
    table = pd.read_csv(path := tmp_path / "out/fractions.csv").assign(site="north")
    with call_after_planning(lambda: table.to_csv(path, index=False)):
        dgt.map_images(other_model, scenes, tmp_path / "out")
    assert pd.read_csv(tmp_path / "out/fractions-1.csv")["value"].min() == 11
    with pytest.raises(dgt.Refused, match=r'added columns \("site"\)'):
        dgt.map_images(model, scenes, tmp_path / "out")
    pd.testing.assert_frame_equal(pd.read_csv(path), table)


def test_locked_files_do_not_end_run(model, other_model, scenes, tmp_path, monkeypatch):
    dgt.map_images(model, scenes, output_directory := tmp_path / "out")
    with monkeypatch.context() as patches:
        for name in ("fractions.csv", "b.tif"):
            lock_file(patches, output_directory / name)
        maps = dgt.map_images(other_model, scenes, output_directory)
    assert "open in another program" in maps.failures["b.tif"]
    assert {*pd.read_csv(output_directory / "fractions-1.csv")["image"]} == {"a.png", "c.bmp"}
    assert dgt.map_images(other_model, scenes, output_directory).computed == 1
    assert identify_models(output_directory) == {"a.png": 1, "b.tif": 1, "c.png": 1}
