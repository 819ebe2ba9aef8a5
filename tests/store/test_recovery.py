"""A write that lands after its run has lost the store is detected, never used, and recomputed by `extract`."""

import asyncio
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import zarr
from helpers import SMALL_SPEC, make_texture, save_image, wait_until
from zarr.storage import LocalStore
lazy import s3fs
lazy from moto.server import ThreadedMotoServer

import daskgraphtex as dgt

pytestmark = pytest.mark.slow
METADATA_ARRAYS = ("hash", "format", "width", "height", "bits")
SKETCH_ARRAYS = ("_fingerprint", "_colour_profile", "_appearance")
DESCRIPTOR_ARRAYS = ("micrograph", "micrograph_status", "micrograph_error")
INTEGRITY_ARRAYS = (
    *("_generation", "_metadata_checksum", "_sketch_checksum"),
    *("_generation_micrograph", "_checksum_micrograph"),
)


def read_worker_arrays(store):
    group = zarr.open_group(store, mode="r", use_consolidated=False)
    return {name: group[name][:] for name in (*METADATA_ARRAYS, *SKETCH_ARRAYS, "_landmarks", *DESCRIPTOR_ARRAYS)}


def assert_extract_restores(expected_arrays, images, store, client, spec=SMALL_SPEC):
    dgt.extract(images, store, spec, client=client)
    np.testing.assert_equal(read_worker_arrays(store), expected_arrays)
    assert not dgt.verify(store)


def install_stall(key, signal_directory):
    """In a worker process, block the next write of the chunk `key`, after it has been read, merged and encoded."""
    original_set = LocalStore.original_set = LocalStore.set

    async def set_after_stall(self, chunk_key, value):
        if chunk_key == key and not (signal_directory / "stalled").exists():
            (signal_directory / "stalled").touch()
            while not (signal_directory / "resumed").exists():
                await asyncio.sleep(0.01)
        await original_set(self, chunk_key, value)

    LocalStore.set = set_after_stall


def remove_stall():
    LocalStore.set = LocalStore.original_set


@contextmanager
def stall_extraction(images, store, key, client):
    """Start an extraction whose worker stalls while it writes `key`, and let its lease expire. Resume it on exit."""
    client.run(install_stall, key, store.parent)
    with ThreadPoolExecutor(1) as executor:
        extraction = executor.submit(dgt.extract, images, store, SMALL_SPEC, client=client)
        try:
            wait_until(lambda: (store.parent / "stalled").exists() or extraction.done())
            assert not extraction.done(), "the worker never reached the write"
            lease_path = max((store / "records/lock").glob("*.json"))
            expiry = {"machine": ["another-host", 0], "expires": time.time() - 1}
            lease_path.write_text(json.dumps(json.loads(lease_path.read_text()) | expiry | {"token": "expired"}))
            yield
        finally:
            (store.parent / "resumed").touch()
            error = extraction.exception()
            client.run(remove_stall)
    assert isinstance(error, dgt.Refused), error


@pytest.mark.parametrize("key", ["micrograph/c.0.0", "hash/c.0"])
def test_stalled_worker_cannot_restore_features_of_changed_files(key, images, store, client, tmp_path, threaded_client):
    save_image(images / "ash/001.png", make_texture(50))
    with stall_extraction(images, store, key, client):
        save_image(images / "ash/001.png", make_texture(51))
        save_image(images / "elm/002.png", make_texture(52))
        assert dgt.extract(images, store, SMALL_SPEC, client=threaded_client).computed == 2
        expected_arrays = read_worker_arrays(store)

    assert {image for damage in dgt.verify(store) for image in damage.images} == {"ash/001.png", "elm/002.png"}
    for read_features in (
        lambda: dgt.open_store(store).micrograph.compute(),
        lambda: dgt.evaluate(store),
        lambda: dgt.export(store, tmp_path / "features.csv"),
    ):
        with pytest.raises(dgt.DamagedStore, match="stale features in 2 finished rows"):
            read_features()
    assert_extract_restores(expected_arrays, images, store, threaded_client)


@pytest.mark.parametrize("spec", ["micrograph:neurons=9+4", "micrograph:neurons=3"])
def test_stalled_worker_cannot_restore_a_replaced_descriptor(spec, images, store, client, threaded_client):
    save_image(images / "ash/001.png", make_texture(50))
    with stall_extraction(images, store, "micrograph/c.0.0", client):
        dgt.extract(images, store, spec, replace=True, client=threaded_client)
        expected_arrays = read_worker_arrays(store)
    assert [(damage.array, damage.rows) for damage in dgt.verify(store)] == [("micrograph", range(24))]
    assert_extract_restores(expected_arrays, images, store, threaded_client, spec)


@pytest.fixture(scope="module")
def updated_directory(extracted, tmp_path_factory):
    """The images, and their store before and after an update that changes every array that workers write."""
    directory = tmp_path_factory.mktemp("updated")
    images, store = shutil.copytree(extracted / "images", directory / "images"), directory / "store.zarr"
    (images / "elm/002.png").write_bytes(b"not an image")
    dgt.extract(images, store, SMALL_SPEC)
    shutil.copytree(store, directory / "outdated.zarr")
    save_image(images / "ash/001.png", make_texture(50, shape=(44, 52)))
    save_image(images / "elm/002.png", make_texture(51))
    (images / "oak/003.png").write_bytes(b"not an image")
    dgt.extract(images, store, SMALL_SPEC)
    return directory


WORKER_ARRAYS = (*METADATA_ARRAYS, *SKETCH_ARRAYS, *DESCRIPTOR_ARRAYS, *INTEGRITY_ARRAYS)
# Arrays under one checksum share their repair, so one of each kind is repaired and the others are only detected.
REPAIRED_ARRAYS = ("hash", "_appearance", "micrograph_status", "_generation", "_checksum_micrograph")


@pytest.mark.parametrize(
    "names",
    [
        *([name] for name in WORKER_ARRAYS),
        [*DESCRIPTOR_ARRAYS, "_checksum_micrograph"],
        [name for name in WORKER_ARRAYS if not name.startswith("_generation")],
    ],
    ids=lambda names: f"{names[0]}-{len(names)}",
)
def test_outdated_chunks_are_detected_and_recomputed(names, updated_directory, tmp_path, threaded_client):
    store = shutil.copytree(updated_directory / "store.zarr", tmp_path / "store.zarr")
    expected_arrays = read_worker_arrays(store)
    for name in names:
        for chunk_path in (updated_directory / "outdated.zarr" / name).glob("c.*"):
            shutil.copyfile(chunk_path, store / name / chunk_path.name)
    damaged_images = {image for damage in dgt.verify(store) for image in damage.images}
    assert set() < damaged_images <= {"ash/001.png", "elm/002.png", "oak/003.png"}
    if names[-1] in REPAIRED_ARRAYS:
        assert_extract_restores(expected_arrays, updated_directory / "images", store, threaded_client)


def test_extract_reads_only_the_features_that_changed(images, tmp_path, threaded_client):
    store, read_keys, original_get = tmp_path / "tiles.zarr", [], LocalStore.get
    options = {"descriptors": "lbp", "tiles": "10x9", "client": threaded_client}
    assert dgt.extract(images, store, **options).computed == 2160

    def record_get(self, key, *arguments, **keywords):
        read_keys.append(key)
        return original_get(self, key, *arguments, **keywords)

    with mock.patch.object(LocalStore, "get", record_get):
        dgt.extract(images, store, **options)
        assert not [key for key in read_keys if key.startswith(("lbp/c", "_fingerprint/c", "_landmarks/c"))]
        expected_arrays = zarr.open_array(store / "lbp")[:]
        (store / "lbp/c.1.0").write_bytes((store / "lbp/c.0.0").read_bytes())
        read_keys.clear()
        assert dgt.extract(images, store, **options).computed == 2160 - 2048
        assert {key for key in read_keys if key.startswith("lbp/c")} == {"lbp/c.1.0"}
    np.testing.assert_array_equal(zarr.open_array(store / "lbp")[:], expected_arrays)


def test_stale_object_on_s3_is_recomputed(images, monkeypatch, threaded_client):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "test")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        s3fs.S3FileSystem.clear_instance_cache()  # an instance keeps the endpoint that it was created with
        filesystem, store = s3fs.S3FileSystem(), "s3://stale/store.zarr"
        filesystem.mkdir("stale")
        dgt.extract(images, store, SMALL_SPEC)
        outdated_chunk = filesystem.cat_file(f"{store}/micrograph/c.0.0")
        save_image(images / "ash/001.png", make_texture(50))
        dgt.extract(images, store, SMALL_SPEC)
        filesystem.pipe_file(f"{store}/micrograph/c.0.0", outdated_chunk)
        assert dgt.extract(images, store, SMALL_SPEC, client=threaded_client).computed == 1
        features = dgt.open_store(store).micrograph.sel(image="ash/001.png")
        np.testing.assert_array_equal(features, dgt.Micrograph((4, 9)).transform([make_texture(50)])[0])
    finally:
        s3fs.S3FileSystem.clear_instance_cache()
        server.stop()


def test_run_that_stops_between_two_writes_leaves_no_damage(updated_directory, tmp_path, threaded_client):
    """Copy the store after each chunk that an update writes, which is the state that a kill would leave."""
    store = shutil.copytree(updated_directory / "outdated.zarr", tmp_path / "store.zarr")
    snapshots, original_setitem = [], zarr.Array.__setitem__

    def set_and_copy(self, selection, values):
        original_setitem(self, selection, values)
        snapshots.append(tmp_path / f"{len(snapshots)}.zarr")
        shutil.copytree(store, snapshots[-1], ignore=shutil.ignore_patterns("lock", ".*"))

    with mock.patch.object(zarr.Array, "__setitem__", set_and_copy):
        dgt.extract(updated_directory / "images", store, SMALL_SPEC)
    assert len(snapshots) > 2 * len(WORKER_ARRAYS) - 2
    assert [snapshot.name for snapshot in snapshots if dgt.verify(snapshot)] == []
    for snapshot in snapshots[::11]:
        assert_extract_restores(read_worker_arrays(store), updated_directory / "images", snapshot, threaded_client)
