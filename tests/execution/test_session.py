"""No state of a cluster stalls a run, and large images get the memory that they need."""

import asyncio
import socket
import subprocess
import time
from contextlib import suppress
from functools import partial

import dask
import numpy as np
import psutil
import pytest
from distributed import Security
from distributed.client import ClosedClientError
from distributed.comm import CommClosedError
from helpers import COMMAND, SMALL_SPEC, make_collection, make_environment, read_features_by_id, wait_until
from PIL import Image
from tornado.iostream import SSLIOStream, StreamClosedError

import daskgraphtex as dgt
from daskgraphtex.config.options import ClusterOptions
from daskgraphtex.execution.plugin import isolate_tls_errors
from daskgraphtex.execution.requirements import WorkerRequirements
from daskgraphtex.execution.session import open_session
from daskgraphtex.execution.snapshot import WorkerSnapshot, compute_memory_budgets
from daskgraphtex.io.storage import translate_storage_errors
from daskgraphtex.store.probe import StoreProbe
from daskgraphtex.store.reader import Store


def pause_worker(client, address):
    def lower_threshold(dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = 1e-6

    client.run(lower_threshold, workers=[address])
    wait_until(lambda: client.scheduler_info()["workers"][address]["status"] == "paused")


@pytest.mark.slow
def test_tasks_leave_paused_worker_and_fully_paused_cluster_is_refused(images, store, tmp_path, start_cluster):
    with dask.config.set({"distributed.scheduler.work-stealing": False}):  # stealing would move some of the tasks
        client = start_cluster(2, processes=False, memory_limit="1TB")
    with open_session(ClusterOptions(), client) as session:
        first_worker, second_worker = session.client.nthreads()
        futures = client.map(time.sleep, [1, 1.01], workers=first_worker, allow_other_workers=True)
        pause_worker(client, first_worker)
        assert session.gather(futures) == [None, None]
    assert dgt.extract(images, tmp_path / "s", SMALL_SPEC, client=client).computed == 24
    pause_worker(client, second_worker)
    for command in (partial(dgt.evaluate, store), partial(dgt.extract, images, store, "lbp")):
        with pytest.raises(dgt.Refused, match=r"paused every worker.*--memory-limit"):
            command(client=client, wait=0.3)


@pytest.mark.slow
def test_adaptive_cluster_starts_from_zero_and_grows(tmp_path, start_cluster):
    images, client = make_collection(tmp_path / "images"), start_cluster(0, processes=False, memory_limit=0)
    client.cluster.adapt(minimum=0, maximum=2, interval="100ms", wait_count=100, target_duration="100ms")
    assert dgt.extract(images, tmp_path / "s", "faulty.Mean:pause=0.1", client=client).computed == 24
    assert len(client.cluster.plan) == 2


@pytest.mark.slow
def test_private_cluster_attribute_adaptive_marks_elastic_cluster(start_cluster):
    """`ClusterSession.is_elastic` reads `distributed.deploy.Cluster._adaptive`."""
    client = start_cluster(1, processes=False, memory_limit=0)
    with open_session(ClusterOptions(), client) as session:
        assert not session.is_elastic
        client.cluster.adapt(minimum=1, maximum=1)
        assert session.is_elastic


@pytest.mark.slow
def test_small_or_mismatched_worker_is_refused_before_any_work(images, tmp_path, start_cluster):
    client = start_cluster(1, memory_limit="340MiB")
    with pytest.raises(dgt.Refused, match="may use 340 MiB"):
        dgt.extract(images, tmp_path / "s", client=client)

    def change_worker(dask_worker):
        __import__("daskgraphtex").__version__ = "0.0.1"

    def remove_limits(dask_scheduler):
        for worker in dask_scheduler.workers.values():
            worker.memory_limit = 0

    client.run(change_worker)
    client.run_on_scheduler(remove_limits)
    with pytest.raises(dgt.Refused, match=r"daskgraphtex 0\.0\.1.*same versions"):
        dgt.extract(images, tmp_path / "s", client=client)


def test_worker_requirements_name_each_mismatch(store):
    probe = StoreProbe.from_store(Store.open(store))
    WorkerRequirements(probe).check_worker()
    for requirements, message in (
        (WorkerRequirements(probe._replace(location=f"{store}-moved")), "does not see this run's store"),
        (WorkerRequirements(probe._replace(identity="another")), "does not see this run's store"),
        (WorkerRequirements(files=((f"{store}/a.png", 5),)), "does not see the same images"),
        (WorkerRequirements(version="0.0.1"), "same version"),
    ):
        with pytest.raises(dgt.Refused, match=message):
            requirements.check_worker()


@pytest.mark.slow
def test_local_cluster_listens_on_loopback_and_replaces_lost_workers():
    with open_session(ClusterOptions(workers=1)) as session:
        (nanny,) = session.client.cluster.workers.values()
        processes = [psutil.Process(), psutil.Process(nanny.pid)]
        connections = [connection for process in processes for connection in process.net_connections()]
        assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} == {"127.0.0.1"}

        session.client.cluster.sync(nanny.close)
        wait_until(lambda: not session.client.nthreads())
        session.worker_timeout = 4
        assert session.wait_for_workers() == 1


@pytest.mark.slow
def test_large_image_fails_on_small_worker_and_fits_after_raising_nanny_memory_limit(tmp_path, start_cluster):
    """This pins `memory_manager.memory_limit` of Dask's `Worker`, which is read, and of its `Nanny`, which is set."""
    images, spec = make_collection(tmp_path / "images", images_per_class=1), "faulty.Corner"
    Image.new("I;16", (16_000, 16_000), 7).save(images / "oak/giant.png", compress_level=1)  # 512 MB of pixels
    client = start_cluster(1, memory_limit="600MiB")
    workers = client.nthreads()
    extraction = dgt.extract(images, tmp_path / "s", spec, client=client)
    assert (extraction.computed, client.nthreads()) == (3, workers)
    assert "GiB of memory, and no worker can have over 0.6" in extraction.failures["oak/giant.png"]

    command = [*COMMAND, "extract", images, tmp_path / "s", "-d", spec, "--workers", "2"]
    limited_command = ["bash", "-c", 'ulimit -m 1300000; exec "$@"', "bash", *command]  # Dask reads this limit
    subprocess.run(limited_command, check=True, env=make_environment())
    assert read_features_by_id(tmp_path / "s", "corner")["oak/giant.png"] == np.float32([7 / 257]).tobytes()


def test_as_many_workers_as_possible_share_their_groups_memory():
    workers = [WorkerSnapshot(f"{job}{i}", job, "running", 1, 1000, 200, 0, 0, 0) for job in "ab" for i in range(4)]

    def compute_budgets(required_bytes, max_group_bytes=10**9):
        return compute_memory_budgets(workers, required_bytes, lambda worker: worker.name, max_group_bytes)

    assert compute_budgets(900) == {worker.address: 950 for worker in workers}
    assert compute_budgets(1500) == dict.fromkeys(["a0", "a1", "b0", "b1"], 1710)
    assert compute_budgets(1500, max_group_bytes=3000) == dict.fromkeys(["a0", "b0"], 2280)
    assert list(compute_budgets(9000).values()) == [3230]


async def connect_tls_pair(security):
    contexts = security.get_listen_args("scheduler"), security.get_connection_args("client")
    streams = [
        SSLIOStream(context["ssl_context"].wrap_socket(endpoint, is_server, do_handshake_on_connect=False))
        for endpoint, context, is_server in zip(socket.socketpair(), contexts, (True, False), strict=True)
    ]
    await asyncio.gather(*(stream.wait_for_handshake() for stream in streams))
    return streams


@pytest.mark.slow
def test_patch_of_tornado_ssliostream_close_isolates_lost_connection():
    async def exchange_messages():
        security = Security.temporary()
        (to_worker, worker), (to_client, client) = await connect_tls_pair(security), await connect_tls_pair(security)
        worker.close()
        with suppress(StreamClosedError):
            await to_worker.write(b"to a closed peer")
        message = to_client.read_bytes(5)
        await client.write(b"hello")
        return await message

    original_close = SSLIOStream.close
    with isolate_tls_errors():
        assert asyncio.run(exchange_messages()) == b"hello"
    assert SSLIOStream.close is original_close


@pytest.mark.parametrize("error_type", [CommClosedError, ClosedClientError])
def test_lost_scheduler_is_not_reported_as_storage_error(error_type, tmp_path):
    with (
        pytest.raises(dgt.Refused, match="scheduler has gone"),
        open_session(ClusterOptions()),
        translate_storage_errors(str(tmp_path)),
    ):
        raise error_type
