"""A GPU that this process drives gives wrong results or cannot be used, and the CPU takes over."""

import dask.array as da
import gpu_server_hooks as hooks
import numpy as np
import pytest
import tifffile
from helpers import compute_relative_error, make_texture
lazy import torch

import daskgraphtex as dgt
from daskgraphtex.config.options import ClusterOptions
from daskgraphtex.descriptors.gpu import Workload
from daskgraphtex.descriptors.networks.gpu_model import get_gpu_model
from daskgraphtex.descriptors.networks.model import run_model
from daskgraphtex.execution.session import open_session
from daskgraphtex.gpu.client import GpuClient
from daskgraphtex.gpu.cuda import get_current_device, get_local_gpu
from daskgraphtex.gpu.selection import is_simulated
from daskgraphtex.images.arrays import to_picture

pytestmark = pytest.mark.slow
MAX_CPU_ERROR = 1e-5  # a network's last bits depend on the thread count; float16 differs by far more
IMAGES = np.stack([make_texture(seed, seed, (32, 32)) for seed in range(8)])


@pytest.fixture(autouse=True)
def fresh_gpu(gpu_ids, monkeypatch, caplog):
    """A GPU that no other test has disabled, with two images in a batch. Commands run in this process."""
    monkeypatch.setattr("daskgraphtex.execution.executor.MAX_IN_PROCESS_SECONDS", 1000)
    monkeypatch.setattr("daskgraphtex.descriptors.networks.gpu_model.GPU_BATCH_SIZE", 2)
    monkeypatch.setattr(dgt.Backbone, "gpu_batch_size", 2)
    caplog.set_level("INFO", "daskgraphtex")
    yield
    GpuClient().release()
    get_local_gpu.cache_clear()


def extract_features(descriptor, directory):
    """Extract `IMAGES` from TIFFs, which are read lazily. The last file is corrupt."""
    (directory / "images").mkdir()
    for index, image in enumerate(IMAGES):
        tifffile.imwrite(directory / f"images/{index}.tif", image)
    (directory / "images/9.tif").write_text("not an image")
    extraction = dgt.extract(directory / "images", directory / "store", descriptor, device="cuda")
    assert (extraction.computed, extraction.failed) == (8, 1)
    return dgt.open_store(directory / "store").backbone.values[:8]


INTERFACES = {
    "extract": extract_features,
    "transform": lambda descriptor, _: descriptor.transform(map(to_picture, IMAGES), device="cuda"),
    "describe": lambda descriptor, _: dgt.describe(IMAGES, descriptor, device="cuda").values,
}


@pytest.mark.parametrize("compute_features", INTERFACES.values(), ids=INTERFACES)
def test_a_mismatch_discards_every_row_since_the_last_check(compute_features, backbone, tmp_path, caplog):
    get_local_gpu(0).call_setup(hooks.corrupt_batches, backbone.get_network(), 2)
    actual, expected = compute_features(backbone, tmp_path), backbone.transform(IMAGES, device="cpu")
    assert compute_relative_error(actual, expected) < MAX_CPU_ERROR
    assert caplog.text.count("Computing backbone on the CPU, because the GPU failed: a row differs from the CPU's") == 1


def test_partitions_that_passed_their_check_keep_their_rows(backbone, tmp_path, monkeypatch):
    monkeypatch.setattr("daskgraphtex.features.partitions.ALIGNMENT_ROWS", 4)
    get_local_gpu(0).call_setup(hooks.corrupt_batches, backbone.get_network(), 3)
    actual, expected = extract_features(backbone, tmp_path), backbone.transform(IMAGES, device="cpu")
    assert MAX_CPU_ERROR < compute_relative_error(actual[:4], expected[:4]) < 5e-3  # in float16
    assert compute_relative_error(actual[4:], expected[4:]) < MAX_CPU_ERROR


def test_small_blocks_of_a_lazy_array_share_a_check(backbone):
    stack = da.from_array(IMAGES, (1, -1, -1))
    assert dgt.describe(stack, backbone, masks=stack > 0, device="cuda").chunks[0] == (8,)
    assert dgt.describe(stack, backbone, device="cpu").chunks[0] == (1,) * 8


def test_an_old_gpu_runs_networks_but_compiles_no_kernel(backbone, monkeypatch, caplog):
    monkeypatch.setattr("daskgraphtex.descriptors.gpu.get_compute_capability", lambda: (7, 5))
    monkeypatch.delattr("daskgraphtex.descriptors.micrograph.call_with_gpu_backend")
    micrograph = dgt.Micrograph((4, 9))
    np.testing.assert_array_equal(*(micrograph.transform(IMAGES, device=device) for device in ("cuda", "cpu")))
    backbone.transform(IMAGES, device="cuda")
    assert [message for message in caplog.messages if "GPU" in message] == [
        "Computing micrograph on the CPU, because the GPU failed: "
        "its compute capability is 7.5, and the kernels need 8.0."
    ]


def test_a_torch_without_cuda_does_not_limit_the_workers_where_there_is_no_server(backbone, monkeypatch, caplog):
    monkeypatch.setattr("daskgraphtex.execution.gpus.CAN_SHARE_GPU", False)
    monkeypatch.setattr("daskgraphtex.gpu.cuda.is_simulated", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with open_session(ClusterOptions()) as session:
        assert session.gpus.select_gpu_clients([Workload(backbone, np.full(10_000, 1024))]) == [None]
        assert session.gpus.gpu_client is None
    assert "cannot use CUDA" in caplog.text


def test_a_forward_pass_does_not_wait_for_the_gpu(backbone):
    if is_simulated():
        pytest.skip("only a real GPU has streams")

    def run_without_synchronization(network):
        model, images = get_gpu_model(network).model, torch.ones((2, 3, 32, 32), device=get_current_device())
        torch.cuda.set_sync_debug_mode("error")
        try:
            return len(run_model(network, model, images, 2))
        finally:
            torch.cuda.set_sync_debug_mode("default")

    assert get_local_gpu(0).call_setup(run_without_synchronization, backbone.get_network()) == 2
