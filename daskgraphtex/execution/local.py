"""Start worker processes on this machine, on loopback, and the fork server that speeds up their start."""

import atexit
import logging
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from multiprocessing import forkserver, resource_tracker
from typing import Any

import psutil
lazy import dask
lazy from dask.system import CPU_COUNT
lazy from distributed import LocalCluster
lazy from distributed.system import MEMORY_LIMIT
lazy from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from ..errors import Refused
from .worker import SINGLE_THREAD_ENVIRONMENT, set_environment

LOCAL_CLUSTER_CONFIG = {
    # A paused worker would wait for ever on memory that Dask does not manage. Past its limit it is restarted.
    "distributed.worker.memory.pause": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.profile.enabled": False,
    # By default, Dask monitors every process many times a second, on the cores that the tasks need.
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.worker.memory.monitor-interval": "250ms",
    "distributed.scheduler.allowed-failures": 1,
}
_forkservers: set[psutil.Process] = set()


def start_forkserver(module_names: Iterable[str]) -> None:
    """Start a process that imports `module_names` of this package alongside the client, and later forks the workers.

    Python has one fork server per program, so only the console script may start it. Forking is safe only on Linux.
    """
    if sys.platform != "linux":
        return
    forkserver.set_forkserver_preload([f"daskgraphtex.{name}" for name in ("execution.preload", *module_names)])
    resource_tracker.ensure_running()
    other_children = set(psutil.Process().children())
    # It inherits the ignored SIGINT. Without PYTHONSAFEPATH, it would import from the working directory first.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    variables = SINGLE_THREAD_ENVIRONMENT | {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    with set_environment(**variables), suppress(OSError):
        forkserver.ensure_running()  # it fails if the temporary directory's path is too long for a socket
    signal.signal(signal.SIGINT, handler)
    _forkservers.update(set(psutil.Process().children()) - other_children)
    atexit.register(_kill_forkservers)


def _kill_forkservers() -> None:
    """Kill the fork server, which would otherwise hold our output open until its imports end."""
    for process in _forkservers:
        with suppress(psutil.Error):
            process.kill()
            process.wait()


@contextmanager
def start_local_cluster(worker_count: int | None, worker_memory_bytes: int) -> Iterator[Any]:
    """Yield a `LocalCluster` of `worker_count` processes, by default as many as the CPUs and the memory allow."""
    worker_count = worker_count or min(CPU_COUNT, MEMORY_LIMIT // max(worker_memory_bytes, 1) or 1)
    start_method = {"distributed.worker.multiprocessing-method": "forkserver"} if _forkservers else {}
    # A worker that is killed during start-up makes the whole cluster fail.
    retrying = Retrying(retry=retry_if_exception_type(RuntimeError), stop=stop_after_attempt(3), reraise=True)
    # Resolve the lazy import now. Inside `dask.config.set`, distributed's defaults would be deleted again on exit.
    cluster_class = LocalCluster
    # Dask puts its workers' thread limits in this process's environment, where they would outlast the cluster.
    with dask.config.set(LOCAL_CLUSTER_CONFIG | start_method), _prevent_main_import(), set_environment():
        try:
            cluster = retrying(
                cluster_class,
                n_workers=worker_count,
                threads_per_worker=1,
                memory_limit=max(MEMORY_LIMIT // worker_count, min(2 * worker_memory_bytes, MEMORY_LIMIT)),
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                worker_dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs=logging.CRITICAL,
                preload=[f"{__package__}.worker"],
            )
        except RuntimeError as error:
            raise Refused(f"Worker processes do not start: {error.__cause__ or error}. Try fewer.") from None
        with cluster:
            yield cluster


def replace_workers(cluster: Any) -> None:
    """Replace all workers of `cluster`. Dask gives up on a worker that dies during a restart."""

    async def wait_for_scaling() -> None:
        await cluster

    for worker_count in (0, len(cluster.worker_spec)):
        cluster.scale(worker_count)
        cluster.sync(wait_for_scaling)


@contextmanager
def _prevent_main_import() -> Iterator[None]:
    """Name the main module's spec "__main__", without which a spawned process runs its parent's script again."""
    main_module = sys.modules["__main__"]
    spec, main_module.__spec__ = getattr(main_module, "__spec__", None), ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main_module.__spec__ = spec
