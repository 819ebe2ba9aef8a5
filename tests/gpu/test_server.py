"""GPU kernels and networks, called through a real GPU server. Without a GPU they run in Triton's interpreter."""

import os
import signal
import socket
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from uuid import uuid4

import gpu_server_hooks as hooks
import numpy as np
import pytest
from helpers import compute_relative_error, make_disc_mask, make_texture, wait_until
from PIL import Image
from psutil import Process, pid_exists
from reference.descriptors import compute_micrograph, compute_multiscale

import daskgraphtex as dgt
from daskgraphtex.descriptors.gpu import GpuVerifier
from daskgraphtex.errors import EmptyMaskError
from daskgraphtex.gpu.client import GpuClient, GpuConnection
from daskgraphtex.gpu.protocol import GpuError, Transport, open_connection
from daskgraphtex.gpu.server import MAX_PINNED_CONNECTIONS
from daskgraphtex.images.arrays import to_picture

MICROGRAPH = dgt.Micrograph((4, 9))
MASKED_IMAGE = np.ma.masked_array(make_texture(3), ~make_disc_mask())
IMAGES = [make_texture(0, 4, colour=True), make_texture(1, 8), make_texture(2) / 3, MASKED_IMAGE]


@pytest.fixture(scope="module")
def server(gpu_ids):
    """A connection that keeps one server running for all tests, and the session key of that server."""
    with closing(GpuConnection(key := uuid4().hex, gpu_ids, 0)) as connection:
        connection.connect(["timm"])
        yield connection, key


@pytest.fixture(scope="module")
def connection(server):
    return server[0]


@pytest.fixture(scope="module")
def gpu_client(server, gpu_ids):
    yield (gpu_client := GpuClient(server[1], gpu_ids[:1]))
    gpu_client.release()


def describe_unverified(gpu_client, descriptor, images):
    return GpuVerifier(gpu_client, descriptor).describe_batch(list(map(to_picture, images)))


def describe_on_gpu(gpu_client, descriptor, images):
    verifier = GpuVerifier(gpu_client, descriptor)
    features = verifier.describe_batch(list(map(to_picture, images)))
    assert verifier.verify()
    assert not gpu_client.get_warnings()
    return features


@pytest.mark.slow
@pytest.mark.parametrize(
    ("neurons", "image"),
    [
        ((4, 9), make_texture(1, 1, (16, 64)) * 0.731),
        ((39, 49), MASKED_IMAGE),
        ((70, 5), np.tile(np.arange(32, dtype=np.uint8), (32, 1))),  # the rounding errors of a ramp do not average out
    ],
    ids=["floats, networks share a block", "mask, one block each", "ramp, a network spans two blocks"],
)
def test_micrograph_matches_the_reference(gpu_client, neurons, image):
    (actual,) = describe_on_gpu(gpu_client, dgt.Micrograph(neurons), [image])
    expected = compute_micrograph(np.ma.getdata(image), neurons, mask=~np.ma.getmaskarray(image))
    assert compute_relative_error(actual, expected) < 1e-5


@pytest.mark.slow
def test_a_batch_may_mix_sizes_dtypes_and_masks(gpu_client):
    images = [make_texture(0, shape=(32, 32)), make_texture(1, shape=(3, 4)), make_texture(2, 0, (32, 32), colour=True)]
    images += [make_texture(3, shape=(32, 32)) / 3, make_texture(4, shape=(64, 16)), MASKED_IMAGE[4:36, 4:36]]
    actual, expected = describe_on_gpu(gpu_client, MICROGRAPH, images), MICROGRAPH.transform(images, device="cpu")
    assert max(map(compute_relative_error, actual, expected, strict=True)) < 1e-5


@pytest.mark.slow
def test_multiscale_of_a_colour_image_matches_the_reference(gpu_client):
    image = make_texture(3, 4, (33, 35), colour=True)
    (actual,) = describe_on_gpu(gpu_client, dgt.Multiscale(), [image])
    np.testing.assert_allclose(actual, compute_multiscale(image), atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("descriptor", "compute_reference"),
    [
        (MICROGRAPH, lambda image, mask: compute_micrograph(image, (4, 9), mask=mask)),
        (dgt.Multiscale(), compute_multiscale),
    ],
    ids=["micrograph", "multiscale"],
)
def test_a_large_masked_image_is_streamed_in_strips(gpu_client, descriptor, compute_reference, monkeypatch):
    image, mask = make_texture(1, 4, (48, 40)), np.ones((48, 40), bool)
    mask[:16], mask[31:33, 3:12] = False, False  # an entire strip, and the boundary between two
    describe_on_gpu(gpu_client, descriptor, [make_texture(0, shape=(2, 2))])  # sends the test image, in one call
    monkeypatch.setattr("daskgraphtex.images.image.STRIP_PIXELS", 1)
    monkeypatch.setattr("daskgraphtex.descriptors.gpu.MAX_CALL_BYTES", 1)
    messages, send = [], Transport.send
    monkeypatch.setattr(Transport, "send", lambda self, message: messages.append(message) or send(self, message))
    (actual,) = describe_on_gpu(gpu_client, descriptor, [np.ma.masked_array(image, ~mask)])
    np.testing.assert_allclose(actual, compute_reference(image, mask), atol=2e-3)
    assert len(messages) > 3


@pytest.mark.slow
def test_an_empty_mask_fails_the_image_and_not_the_gpu(gpu_client):
    with pytest.raises(EmptyMaskError):
        describe_on_gpu(gpu_client, MICROGRAPH, [np.ma.masked_array(make_texture(0), np.indices((40, 48)).sum(0) % 2)])
    assert not gpu_client.get_warnings()


@pytest.mark.slow
def test_resizing_matches_pillow_except_for_rare_ties(connection):
    images = [
        make_texture(0, 0, (90, 130), True),
        make_texture(1, 4, (20, 300))[..., None],
        make_texture(2, 1, (64, 64), True),
        make_texture(3, 0, (200, 100), True),  # Pillow resizes a tall image vertically first
    ]
    for actual, image in zip(connection.call_setup(hooks.resize_images, images, 64), images, strict=True):
        expected = Image.fromarray(image.squeeze()).convert("RGB").resize((64, 64), Image.Resampling.BICUBIC)
        assert np.abs(actual - expected).max() <= 1
        assert (actual != expected).mean() < 0.01


@pytest.mark.slow
def test_networks_use_float16_unless_float32_is_requested(gpu_client, backbone):
    images = [make_texture(seed, 4, (32, 32), colour=True) for seed in range(2)] + IMAGES[2:]  # none is resized there
    expected = backbone.transform(images, device="cpu")
    assert 1e-5 < compute_relative_error(describe_on_gpu(gpu_client, backbone, images), expected) < 5e-3
    backbone.set_params(precision="float32")
    assert compute_relative_error(describe_on_gpu(gpu_client, backbone, images), expected) < 1e-5


@pytest.mark.slow
def test_a_row_does_not_depend_on_its_batch(gpu_client, backbone):
    in_batch, alone = (describe_on_gpu(gpu_client, backbone, images) for images in (IMAGES, IMAGES[1:2]))
    np.testing.assert_array_equal(in_batch[1:2], alone)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inject_fault", "arguments"),
    [(hooks.limit_batch_size, [2]), (hooks.inject_overflow, [])],
    ids=["memory", "overflow"],
)
def test_a_network_recovers_without_the_cpu(gpu_client, connection, backbone, inject_fault, arguments):
    connection.call_setup(inject_fault, backbone.get_network(), *arguments)
    expected = backbone.transform(IMAGES, device="cpu")
    assert compute_relative_error(describe_on_gpu(gpu_client, backbone, IMAGES), expected) < 5e-3


@pytest.mark.slow
def test_the_cpu_takes_over_if_no_batch_fits_in_memory(gpu_client, connection, backbone):
    connection.call_setup(hooks.limit_batch_size, backbone.get_network(), 0)
    actual = describe_unverified(gpu_client, backbone, IMAGES)
    assert gpu_client.release() == ["Computing backbone on the CPU, because the GPU failed: out of memory."]
    np.testing.assert_array_equal(actual, backbone.transform(IMAGES, device="cpu"))


@pytest.mark.slow
def test_a_kernel_that_disagrees_with_the_cpu_is_not_used(gpu_client, connection):
    gpu_client.release()  # discards the result of the previous check
    correct_bias = connection.call_setup(hooks.set_saturating_bias, 3)
    actual = describe_unverified(gpu_client, MICROGRAPH, [make_texture(0)])
    connection.call(hooks.set_saturating_bias, correct_bias)
    assert "differ from the CPU's" in gpu_client.release()[0]
    np.testing.assert_array_equal(actual, MICROGRAPH.describe_batch([to_picture(make_texture(0))]))


@pytest.mark.slow
def test_a_client_that_knows_only_the_address_cannot_call_the_server(server, gpu_ids, tmp_path):
    connection, key = server
    process = Process(connection.call(os.getpid))
    public_text = repr([connection.address, process.cmdline(), process.environ(), GpuClient(key)])
    assert key not in public_text
    assert connection.secret.hex()[:16] not in public_text
    with closing(GpuConnection(uuid4().hex, gpu_ids, 0)) as other:
        other.address = connection.address
        with pytest.raises(GpuError, match="authentication"):
            other.call(Path.touch, tmp_path / "called")
    assert not (tmp_path / "called").exists()
    assert connection.call(os.getpid) == process.pid


@pytest.mark.slow
def test_pinned_memory_does_not_grow_with_the_workers(server, gpu_ids):
    connection, key = server
    connection.call(hooks.count_pinned_buffers)
    with ExitStack() as cleanup:
        for _ in range(MAX_PINNED_CONNECTIONS + 2):
            pinned_count = cleanup.enter_context(closing(GpuConnection(key, gpu_ids, 0))).call(
                hooks.count_pinned_buffers
            )
    assert 0 < pinned_count < MAX_PINNED_CONNECTIONS  # `connection` has one


@pytest.mark.slow
def test_a_mismatch_disables_the_gpu_for_every_worker(gpu_client, connection, backbone):
    """The tests from here on break the shared server, so they are the last to use it."""
    gpu_client.release()
    correct, corrupted = (GpuVerifier(gpu_client, descriptor) for descriptor in (backbone, MICROGRAPH))
    correct.describe_batch([to_picture(make_texture(0))])
    corrupted.describe_batch([to_picture(make_texture(0))])
    connection.call(hooks.set_saturating_bias, 3)  # after the test image has passed
    corrupted.describe_batch([to_picture(make_texture(1))])
    corrupted.describe_batch([to_picture(make_texture(2, shape=(4, 4)))])  # the CPU computes it, so it is no sample
    assert not corrupted.verify()
    assert not correct.verify()
    with pytest.raises(GpuError, match="a row differs from the CPU's"):
        connection.call(int)


@pytest.mark.slow
def test_a_killed_server_is_restarted(gpu_client, connection):
    gpu_client.release()
    os.kill(killed_pid := connection.call_on_cpu(os.getpid), signal.SIGKILL)
    assert connection.call(os.getpid) != killed_pid


@pytest.mark.slow
def test_a_fatal_error_reaches_every_worker_and_the_server_exits_with_its_last_connection(gpu_client, connection):
    server_pid = connection.call(os.getpid)
    with pytest.raises(GpuError, match="CUDA error: out of memory"):
        connection.call(hooks.inject_fatal_error, "CUDA error: out of memory")
    describe_unverified(gpu_client, MICROGRAPH, [make_texture(0)])
    assert "CUDA error: out of memory" in gpu_client.release()[0]
    connection.close()
    wait_until(lambda: not pid_exists(server_pid), timeout=30)  # sooner than the idle timeout


def test_a_server_that_crashes_reports_its_last_message(tmp_path, monkeypatch):
    (interpreter := tmp_path / "python").write_text("#!/bin/sh\necho starting >&2; echo no driver >&2; exit 7\n")
    interpreter.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(interpreter))
    with closing(GpuConnection(uuid4().hex, "a", 0)) as connection, pytest.raises(GpuError) as raised:
        connection.call(int)
    assert str(raised.value) == "its server process died twice, with exit status 7: no driver"


def test_workers_are_distributed_evenly_over_the_gpus():
    key = uuid4().hex
    with ExitStack() as cleanup:

        def reserve(gpu_ids):
            return cleanup.enter_context(closing(GpuConnection.reserve(key, gpu_ids)))

        connections = [reserve("abc") for _ in range(7)]
        assert [connection.gpu_index for connection in connections] == [0, 1, 2, 0, 1, 2, 0]
        connections[1].close()  # a worker dies, and its replacement gets its GPU
        assert reserve("abc").gpu_index == 1
        rotated_ids = "xyz", "zxy", "yzx"  # as dask-cuda's workers see them
        assert [gpu_ids[reserve(gpu_ids).gpu_index] for gpu_ids in rotated_ids] == ["x", "z", "y"]


def test_a_peer_of_another_user_is_rejected(monkeypatch):
    local_end, remote_end = socket.socketpair()
    with local_end, remote_end:
        open_connection(remote_end).close()
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(GpuError, match="another user"):
            open_connection(local_end)
