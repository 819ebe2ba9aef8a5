"""Rerunning `extract` on a store whose images or settings have changed."""

import os
import re
import shutil
import tempfile
import time
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from helpers import SMALL_SPEC, make_collection, make_texture, read_features_by_id, save_image, snapshot_directory
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from PIL import Image, PngImagePlugin

import daskgraphtex as dgt
from daskgraphtex.config.options import DiscoveryOptions, ReadOptions, UpdateOptions
from daskgraphtex.datasets.discovery import discover_collection
from daskgraphtex.descriptors.base import RecordedDescriptor
from daskgraphtex.execution.executor import open_in_process_executor
from daskgraphtex.features import pipeline
from daskgraphtex.images.source import SourceFiles, map_in_threads
from daskgraphtex.store.extraction import execute
from daskgraphtex.store.extraction.plan import plan_extraction
from daskgraphtex.store.reader import Store
from daskgraphtex.store.storage import _SyncedStore

MICROGRAPH = dgt.Micrograph((4, 9))


@pytest.fixture
def computing_forbidden(store, monkeypatch):
    monkeypatch.setattr(pipeline, "open_executor", lambda *_, **__: pytest.fail("opened an executor"))
    monkeypatch.setattr(SourceFiles, "read_picture", lambda *_: pytest.fail("decoded an image"))


@pytest.fixture
def isolation_requests(monkeypatch):
    """The `needs_isolation` of each extraction. All run in process regardless, which saves starting clusters."""
    requests = []

    def open_recording_executor(*_, needs_isolation, is_auxiliary):
        requests.append(needs_isolation)
        return open_in_process_executor()

    monkeypatch.setattr(pipeline, "open_executor", open_recording_executor)
    return requests


def get_counts(extraction):
    return extraction.kept, extraction.computed, extraction.failed


def test_rerun_reads_and_writes_nothing(store, images, computing_forbidden):
    snapshot = snapshot_directory(store)
    assert get_counts(dgt.extract(images, store, SMALL_SPEC)) == (24, 0, 0)
    assert snapshot_directory(store) == snapshot


@pytest.mark.slow
def test_moves_renames_and_new_labels_need_no_computing(store, images, tmp_path, computing_forbidden):
    expected = {image.replace("oak", "quercus"): features for image, features in read_features_by_id(store).items()}
    moved = shutil.copytree(images, tmp_path / "moved", copy_function=shutil.copy)
    (moved / "oak").rename(moved / "quercus")
    extraction = dgt.extract(moved, store, SMALL_SPEC, group_pattern=r"(\d+)")
    assert (extraction.kept, extraction.moved, extraction.gone) == (24, 8, 0)
    assert read_features_by_id(store) == expected
    info = dgt.info(store)
    assert (info["classes"]["quercus"], info["groups"]) == (8, 8)


@pytest.mark.slow
def test_changed_file_is_recomputed_for_every_descriptor(store, images):
    dgt.extract(images, store, "lbp")
    save_image(images / "oak/001.png", make_texture(77))
    save_image(images / "fir/new.png", make_texture(78))
    assert get_counts(dgt.extract(images, store, SMALL_SPEC)) == (23, 2, 0)
    assert read_features_by_id(store, "lbp")["oak/001.png"] == dgt.LBP().transform([make_texture(77)]).tobytes()


@pytest.mark.slow
def test_missing_files_are_excluded_and_dropped_only_on_request(store, images, tmp_path, isolation_requests):
    dgt.evaluate(store)
    removed_path = (images / "oak/001.png").rename(tmp_path / "removed.png")
    assert dgt.extract(images, store, SMALL_SPEC).gone == 1
    info = dgt.info(store)
    assert (info["evaluations"], info["outdated_evaluations"]) == ([], 1)
    assert dgt.evaluate(store)[0].left_out == {"file has gone": 1}
    similar_ids = dgt.similar(store, "oak/000.png", k=99).image.tolist()
    assert (len(similar_ids), "oak/001.png" in similar_ids) == (22, False)
    assert np.isfinite(dgt.open_store(store).micrograph.sel(image="oak/001.png")).all()
    dgt.extract(images, store, SMALL_SPEC, drop_missing=True)
    assert np.isnan(dgt.open_store(store).micrograph.sel(image="oak/001.png")).all()
    removed_path.rename(images / "oak/001.png")
    assert get_counts(dgt.extract(images, store, SMALL_SPEC)) == (23, 1, 0)


@pytest.mark.slow
def test_dangling_link_keeps_its_features(store, images, tmp_path, computing_forbidden):
    link, expected = images / "oak/001.png", read_features_by_id(store)
    target = link.rename(tmp_path / "unmounted.png")
    link.symlink_to(tmp_path / "mounted.png")
    assert dgt.extract(images, store, SMALL_SPEC).gone == 1
    target.rename(tmp_path / "mounted.png")
    assert dgt.extract(images, store, SMALL_SPEC).kept == 24
    assert read_features_by_id(store) == expected


@pytest.mark.slow
def test_empty_or_unrelated_directory_changes_nothing(store, images, tmp_path):
    (tmp_path / "empty").mkdir()
    snapshot, same_names = snapshot_directory(store), make_collection(tmp_path / "same-names", shape=(30, 30))
    for directory in (tmp_path / "empty", same_names, images / "oak", tmp_path / "nonexistent"):
        with pytest.raises(dgt.Refused):
            dgt.extract(directory, store, SMALL_SPEC, drop_missing=True)
    with pytest.raises(dgt.Refused, match="made with no tiles and no masks, not --tiles 2x2 and no masks"):
        dgt.extract(images, store, SMALL_SPEC, tiles="2x2")
    assert snapshot_directory(store) == snapshot


@pytest.mark.slow
def test_failed_row_is_retried_after_a_change_or_on_request(store, images, tmp_path, isolation_requests):
    (images / "oak/bad.png").write_bytes(b"not yet")
    (images / "oak/link.png").symlink_to(tmp_path / "later.png")
    os.mkfifo(images / "oak/pipe.png")
    (fault_flag := tmp_path / "flag").touch()
    save_image(images / "oak/odd.png", np.zeros((9, 9), np.uint8))
    specs = [SMALL_SPEC, f"faulty.Mean:fault=raise,only_if={fault_flag}"]
    failures = dgt.extract(images, store, specs).failures
    assert failures.pop("oak/odd.png").startswith("cannot be described (ZeroDivisionError: ")
    assert failures == {
        "oak/bad.png": "not an image in any supported format",
        "oak/link.png": "read error: No such file or directory",
        "oak/pipe.png": "not a regular file",
    }
    fault_flag.unlink()
    for path in (images / "oak/bad.png", tmp_path / "later.png"):
        save_image(path, make_texture(len(path.name)))
    assert get_counts(dgt.extract(images, store, specs)) == (24, 2, 2)
    assert get_counts(dgt.extract(images, store, specs, retry_failed=True)) == (26, 1, 1)
    assert isolation_requests == [True] * 3  # for the user's descriptor


@pytest.mark.slow
def test_run_after_an_interrupted_one_is_isolated(store, images, isolation_requests):
    save_image(images / "oak/new.png", make_texture(77))
    with mock.patch.object(execute, "write_results", side_effect=dgt.Refused("stop")), pytest.raises(dgt.Refused):
        dgt.extract(images, store, SMALL_SPEC)
    assert get_counts(dgt.extract(images, store, SMALL_SPEC)) == (24, 1, 0)
    assert isolation_requests == [False, True]


@pytest.mark.slow
def test_first_page_option_recomputes_only_the_stacks(store, images):
    pages = {"save_all": True, "append_images": [Image.fromarray(make_texture(2))]}
    save_image(images / "oak/stack.tif", make_texture(1), **pages)
    assert get_counts(dgt.extract(images, store, SMALL_SPEC)) == (24, 0, 1)
    assert get_counts(dgt.extract(images, store, SMALL_SPEC, page=1)) == (24, 1, 0)
    features = read_features_by_id(store)
    assert features["oak/stack.tif"] == features["ash/002.png"]


@pytest.mark.slow
def test_other_settings_need_another_name_or_replace(store, images):
    with pytest.raises(dgt.Refused, match=r"neurons=4\+9, not neurons=5\. Add name="):
        dgt.extract(images, store, "micrograph:neurons=5")
    with pytest.raises(dgt.Refused, match="range=none"):
        dgt.extract(images, store, SMALL_SPEC, range="0:99")
    with mock.patch.object(dgt.Micrograph, "version", 2), pytest.raises(dgt.Refused, match="version=1, not version=2"):
        dgt.extract(images, store, SMALL_SPEC)
    for name in ("label", "micrograph_status"):
        with pytest.raises(dgt.Refused, match="name of a column"):
            dgt.extract(images, store, f"lbp:name={name}")
    dgt.extract(images, store, "micrograph:neurons=5", replace=True)
    assert dgt.open_store(store).micrograph.shape == (24, 30)
    assert not list(store.glob("staging/*/"))


@pytest.mark.slow
def test_masks_and_manifest_columns_are_stored(images, tmp_path):
    mask, manifest, store = np.pad(np.ones((20, 20), bool), ((10, 10), (14, 14))), images / "list.csv", tmp_path / "s"
    save_image(images / "m.png", mask)
    manifest.write_text("path;mask;Width;site\noak/000.png;m.png;9;007\noak/001.png;;8;NA\n")
    dgt.extract(manifest, store, SMALL_SPEC)
    dataset = dgt.open_store(store).compute()
    columns = [dataset[name].values.tolist() for name in ("site", "manifest_width", "width")]
    assert columns == [["007", "NA"], ["9", "8"], [48, 48]]
    expected = MICROGRAPH.transform([np.ma.array(make_texture(0, 2), mask=~mask)])
    np.testing.assert_array_equal(dataset.micrograph[:1], expected)
    save_image(images / "m.png", mask & False)
    assert "empty mask" in dgt.extract(manifest, store, SMALL_SPEC).failures["oak/000.png"]


@pytest.mark.slow
def test_images_can_be_a_list_or_a_dataframe(extracted, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = sorted(images.relative_to(tmp_path).glob("*/*"))
    dgt.extract(paths, "listed", SMALL_SPEC)
    xr.testing.assert_equal(dgt.open_store("listed").micrograph, dgt.open_store(extracted / "store.zarr").micrograph)
    frame = pd.DataFrame({"Filename": paths, "Class": [1, 2, np.nan] * 8, "mass": 0.5})
    assert dgt.extract(frame[:8], "listed", SMALL_SPEC).kept == 8
    dataset = dgt.open_store("listed")
    assert (dataset.label.values[:3].tolist(), dataset.mass.values[0]) == (["1", "2", ""], "0.5")


def extract_with_write_limit(max_writes, *arguments, **options):
    """Call `extract`, but fail every synced write after the first `max_writes`. Return whether it finished."""
    write_counter, original_set = count(), _SyncedStore.set

    async def set_within_limit(self, key, *set_arguments, **set_options):
        if "lock" not in key and next(write_counter) >= max_writes:
            raise PermissionError("interrupted")
        await original_set(self, key, *set_arguments, **set_options)

    with mock.patch.object(_SyncedStore, "set", set_within_limit):
        try:
            dgt.extract(*arguments, **options)
        except dgt.Refused as error:
            if "interrupted" not in str(error):
                raise
            time.sleep(0.05)  # for the writes that were started beside the one that failed
            return False
    return True


@pytest.mark.slow
def test_old_features_stay_until_their_replacement_is_complete(store, images, tmp_path, isolation_requests):
    old_features, spec, outcomes = read_features_by_id(store), "micrograph:neurons=5", set()
    for max_writes in count(0, 3):
        copy = shutil.copytree(store, tmp_path / str(max_writes))
        is_finished = extract_with_write_limit(max_writes, images, copy, spec, replace=True)
        features = read_features_by_id(copy)
        assert features.keys() == old_features.keys()
        assert features == old_features or {len(row) for row in features.values()} == {30 * 4}
        outcomes.add(features == old_features)
        assert dgt.extract(images, copy, spec, replace=True).failed == 0
        assert (dgt.info(copy)["descriptors"]["micrograph"]["done"], dgt.verify(copy)) == (24, [])
        if is_finished:
            break
    assert outcomes == {True, False}


@pytest.mark.slow
def test_any_history_ends_like_a_fresh_extraction(tmp_path, isolation_requests):
    image_ids = st.builds("{}/{}.png".format, st.sampled_from("ab"), st.integers(0, 2))

    class History(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            root = Path(tempfile.mkdtemp(dir=tmp_path))
            self.images, self.store, self.clock = root / "images", root / "store", count(1)
            self.expected, self.past_features = {}, set()
            self.write_file("c/permanent.png", 99)

        @rule(image_id=image_ids, seed=st.integers(0, 5))
        def write_file(self, image_id, seed):
            path = save_image(self.images / image_id, make_texture(seed), compress_level=0)
            os.utime(path, (next(self.clock),) * 2)
            self.expected[image_id] = MICROGRAPH.transform([make_texture(seed)]).tobytes()
            self.past_features.add(self.expected[image_id])

        @rule(image_id=image_ids)
        def delete_file(self, image_id):
            if self.expected.pop(image_id, None):
                (self.images / image_id).unlink()

        @rule(old_id=image_ids, new_id=image_ids)
        def rename_file(self, old_id, new_id):
            if old_id in self.expected:
                (self.images / new_id).parent.mkdir(exist_ok=True)
                (self.images / old_id).rename(self.images / new_id)
                self.expected[new_id] = self.expected.pop(old_id)

        @rule(max_writes=st.integers(1, 70), drop_missing=st.booleans())
        def interrupt_extraction(self, max_writes, drop_missing):
            extract_with_write_limit(max_writes, self.images, self.store, SMALL_SPEC, drop_missing=drop_missing)
            if self.store.exists() and "micrograph" in dgt.open_store(self.store):
                assert set(read_features_by_id(self.store).values()) <= self.past_features

        @rule()
        def run_extraction(self):
            dgt.extract(self.images, self.store, SMALL_SPEC)
            assert read_features_by_id(self.store) == self.expected
            table = Store.open(self.store).read_columns(["image", "label"])
            assert table.image.str[0].tolist() == table.label.tolist()

        def teardown(self):
            self.run_extraction()

    run_state_machine_as_test(History, settings=settings(max_examples=4, stateful_step_count=14))


@pytest.mark.slow
def test_everything_but_the_tasks_rows_is_synced_to_disk(images, tmp_path, monkeypatch):
    synced, store = set(), tmp_path / "store"
    monkeypatch.setattr(os, "fsync", lambda file: synced.add(((status := os.fstat(file)).st_ino, status.st_mtime_ns)))
    for spec in (SMALL_SPEC, "micrograph:neurons=5"):
        dgt.extract(images, store, spec, replace=True)
        for pattern in ("**/zarr.json", "image/c*", "*_feature/c*"):
            paths = list(store.glob(pattern))
            assert paths, pattern
            for path in (*paths, store):
                assert (path.stat().st_ino, path.stat().st_mtime_ns) in synced, path


@pytest.mark.slow
def test_several_workers_write_several_stripes(tmp_path, client):
    images = [make_texture(0, kind, (304, 304)) for kind in range(3)]
    for name, image in zip("abc", images, strict=True):
        save_image(tmp_path / f"images/{name}.png", image)
    extraction = dgt.extract(tmp_path / "images", tmp_path / "store", SMALL_SPEC, tile_size=8, client=client)
    assert extraction.computed == 3 * 38**2 > 2 * 2048
    expected = dgt.describe_windows(np.array(images), SMALL_SPEC, size=8).values.reshape(extraction.computed, -1)
    np.testing.assert_array_equal(dgt.open_store(tmp_path / "store").micrograph, expected)


def test_planning_changes_nothing(store, images):
    save_image(images / "oak/001.png", make_texture(77))
    save_image(images / "fir/new.png", make_texture(78))
    (images / "ash/000.png").unlink()
    reader, collection = Store.open(store), discover_collection(images, DiscoveryOptions())
    snapshot, header = snapshot_directory(store), repr(reader.header)
    descriptors = {"lbp": RecordedDescriptor.from_descriptor(dgt.LBP(), ReadOptions())}
    plan = plan_extraction(reader, collection, descriptors, ReadOptions(), UpdateOptions(), map_in_threads)
    assert {path: mask.sum() for path, mask in plan.pending_masks.items()} == {"lbp": 24, "micrograph": 2}
    assert (plan.invalidated_rows.tolist(), plan.changes.removed_rows.tolist()) == ([17], [0])
    assert plan.fingerprint_mask.sum() == 2
    assert (snapshot_directory(store), repr(reader.header)) == (snapshot, header)


@pytest.mark.slow
def test_only_rows_whose_decoding_was_revised_are_recomputed(images, tmp_path, caplog, isolation_requests):
    png_info = PngImagePlugin.PngInfo()
    png_info.add_itxt("XML:com.adobe.xmp", "<tiff:Orientation>6</tiff:Orientation>")
    save_image(images / "oak/rotated.png", make_texture(50), pnginfo=png_info)
    for seed, name in enumerate(("oak/map.tif", "oak/absent.tif", "oak/photo.jpg"), 60):
        save_image(images / name, make_texture(seed))
    dgt.extract(images, store := tmp_path / "store", [SMALL_SPEC, "lbp"])
    expected = [read_features_by_id(store, name) for name in ("micrograph", "lbp")]
    group = zarr.open_group(store, mode="r+", use_consolidated=False)
    del group.attrs["revision"]
    for name in ("micrograph", "lbp"):
        group[name][np.flatnonzero([not re.search(r"\d|photo", image) for image in group["image"][:]])] = 7

    (images / "oak/absent.tif").rename(tmp_path / "absent.tif")
    with caplog.at_level("INFO", "daskgraphtex"):
        assert dgt.extract(images, store, SMALL_SPEC).computed == 2
    assert "recomputes 2 rows" in caplog.text
    (tmp_path / "absent.tif").rename(images / "oak/absent.tif")
    assert dgt.extract(images, store, SMALL_SPEC).computed == 1
    assert [read_features_by_id(store, name) for name in ("micrograph", "lbp")] == expected
