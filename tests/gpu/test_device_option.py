"""`--device`: which work goes to a GPU, and that stores and models do not depend on the device."""

import subprocess
import sys
from contextlib import closing

import dask.array as da
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster
from helpers import (
    SMALL_SPEC,
    compute_relative_error,
    make_collection,
    make_disc_mask,
    make_environment,
    make_texture,
    run_cli,
    save_image,
    start_cli,
    wait_until,
)

import daskgraphtex as dgt
from daskgraphtex.descriptors.gpu import Workload, select_gpu_descriptors
from daskgraphtex.gpu.client import SESSION_KEY, GpuConnection
from daskgraphtex.gpu.cuda import get_local_gpu


class MicrographSubclass(dgt.Micrograph):
    pass


def find_gpu_servers():
    """Return the running GPU servers that descend from this process."""
    children = {child.pid for child in psutil.Process().children(recursive=True)}
    processes = (process for process in psutil.process_iter(["cmdline"]) if process.pid in children)
    return [process for process in processes if "daskgraphtex.gpu.server" in (process.info["cmdline"] or ())]


@pytest.mark.parametrize(
    ("descriptor", "side", "image_count", "core_count", "uses_gpu"),
    [
        (dgt.Micrograph(), 1100, 10_000, 16, True),
        (dgt.Micrograph(), 1100, 50, 2, False),
        (dgt.Micrograph(), 128, 1_000_000, 16, False),
        (dgt.Multiscale(), 1100, 10_000, 16, True),
        (dgt.Backbone(), 128, 1000, 16, True),
        (dgt.Backbone(), 128, 10, 2, False),
        (dgt.LBP(), 1100, 10_000, 2, False),
        (MicrographSubclass(), 1100, 10_000, 2, False),
    ],
)
def test_auto_selects_a_gpu_only_if_that_saves_time(descriptor, side, image_count, core_count, uses_gpu, gpu_ids):
    workloads = [Workload(descriptor, np.full(image_count, side**2))]
    assert bool(select_gpu_descriptors(workloads, None, core_count)) == uses_gpu
    assert not select_gpu_descriptors(workloads, "cpu", core_count)


@pytest.mark.slow
def test_a_small_job_starts_no_server_and_imports_no_torch(gpu_ids, images, tmp_path):
    code = """
import sys, daskgraphtex as dgt
from daskgraphtex.gpu.client import GpuConnection
del GpuConnection.connect
assert dgt.extract("images", "store").computed == 24
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=make_environment(), check=True)


def test_cuda_without_a_gpu_is_refused_before_any_work(images, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # the driver's list is cached, and the simulated one is not
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = run_cli("extract", images, tmp_path / "store", "--device", "CUDA", exit_code=2)
    assert "needs an NVIDIA GPU" in result.stderr
    assert not (tmp_path / "store").exists()


def test_an_unknown_device_is_refused():
    with pytest.raises(dgt.Refused, match="'auto', 'cpu' or 'cuda'"):
        dgt.LBP().transform([make_texture(0)], device="gpu")


@pytest.mark.slow
def test_rows_from_both_devices_share_a_store_and_a_model(gpu_ids, tmp_path):
    images, store = make_collection(tmp_path / "images", ("ash", "elm"), images_per_class=4), tmp_path / "store"
    dgt.extract(images, store, SMALL_SPEC, device="cpu")
    model = dgt.train(store, classifier="lda", augment=False)
    for kind, label in enumerate(("ash", "elm")):
        save_image(images / label / "new.png", make_texture(9, kind))
    chequered_alpha = np.indices((40, 48)).sum(0).astype(np.uint8) % 2 * 255
    save_image(images / "ash/no-window.png", np.dstack([make_texture(7), chequered_alpha]))
    (images / "ash/truncated.png").write_bytes((images / "ash/new.png").read_bytes()[:200])

    process = start_cli("extract", images, store, "-d", SMALL_SPEC, "--device", "cuda", "--workers", "1")
    servers = wait_until(find_gpu_servers)
    stderr = process.communicate()[1]
    assert process.returncode == 3, stderr
    assert "Computing micrograph on" in stderr
    assert "the GPU failed" not in stderr
    assert "8 kept, 2 computed, 2 failed" in stderr
    assert "no-window.png: empty mask" in stderr
    wait_until(lambda: not any(server.is_running() and server.status() != "zombie" for server in servers), timeout=30)

    actual = dgt.open_store(store).micrograph.sel(image="elm/new.png").values
    (expected,) = dgt.Micrograph((4, 9)).transform([make_texture(9, 1)], device="cpu")
    assert 0 < compute_relative_error(actual, expected) < 1e-5
    assert model.predict(store).set_index("image").label[["ash/new.png", "elm/new.png"]].tolist() == ["ash", "elm"]


@pytest.mark.slow
def test_existing_workers_share_one_server_per_gpu_and_import_no_torch(gpu_ids, images, backbone, tmp_path, caplog):
    scene, annotation = make_texture(0, 4, (64, 64)), 1 + make_disc_mask(0, (64, 64)).astype(np.uint8)
    scene_path = save_image(tmp_path / "scene.png", scene)
    pixel_model = dgt.train_map(scene, annotation, backbone=backbone.model, weights=backbone.weights, device="cpu")
    expected_totals = dgt.map_images(pixel_model, scene_path, tmp_path / "cpu", device="cpu").totals()
    stack = np.stack([make_texture(seed) for seed in range(8)])
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 2}
    with LocalCluster(n_workers=2, memory_limit=0, **options) as cluster, Client(cluster) as client:
        features = dgt.describe(da.from_array(stack, (2, -1, -1)), backbone, device="cuda").values
        assert 0 < compute_relative_error(features, backbone.transform(stack, device="cpu")) < 5e-3
        assert 1 <= len(find_gpu_servers()) <= len(gpu_ids)
        with closing(GpuConnection(SESSION_KEY, gpu_ids, 0)) as connection, caplog.at_level("INFO", "daskgraphtex"):
            connection.connect()  # keeps the server running between the commands, which saves importing torch again
            assert dgt.extract(images / "oak", tmp_path / "store", backbone, device="cuda").computed == 8
            totals = dgt.map_images(pixel_model, scene_path, tmp_path / "cuda", device="cuda").totals()
        wait_until(lambda: not find_gpu_servers(), timeout=30)  # sooner than the idle timeout
        np.testing.assert_allclose(totals["fraction"], expected_totals["fraction"], atol=0.005)
        assert caplog.text.count("Computing backbone on") == 2
        assert "the GPU failed" not in caplog.text
        assert list(client.run(lambda: "torch" in sys.modules).values()) == [False, False]


@pytest.mark.slow
def test_a_small_prediction_drives_the_gpu_in_process(gpu_ids, images, backbone, tmp_path):
    dgt.extract(images, tmp_path / "store", backbone, device="cpu")
    dgt.train(tmp_path / "store", tmp_path / "model", classifier="lda", augment=False, device="cpu")
    result = run_cli("predict", tmp_path / "model", images / "elm/000.png", "--device", "cuda", "--json")
    assert "the GPU failed" not in result.stderr
    assert backbone.spec() in get_local_gpu(0).prepared
    assert not find_gpu_servers()


@pytest.mark.slow
def test_a_float32_store_keeps_its_precision_and_its_model_accepts_the_default(images, backbone, tmp_path, monkeypatch):
    monkeypatch.setattr("daskgraphtex.execution.executor.MAX_IN_PROCESS_SECONDS", 1000)  # saves starting workers
    spec, float32_store, auto_store = backbone.spec(), tmp_path / "float32", tmp_path / "auto"
    dgt.extract(images, float32_store, f"{spec},precision=float32")
    assert dgt.extract(images, float32_store, spec).kept == 24
    dgt.extract(images, auto_store, spec)
    precisions = [dgt.open_store(store).backbone.attrs["precision"] for store in (float32_store, auto_store)]
    assert precisions == ["float32", "auto"]
    assert len(dgt.train(float32_store, classifier="lda", augment=False).predict(auto_store)) == 24
    with pytest.raises(dgt.Refused, match="precision=auto, not precision=float32"):
        dgt.extract(images, auto_store, f"{spec},precision=float32")
    assert dgt.extract(images, float32_store, spec, replace=True).computed == 24
