"""The cluster of one command: start or join it when first needed, check its workers, and detect stalls."""

import math
import os
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Protocol

lazy from distributed import Client, KilledWorker, default_client, futures_of, wait
lazy from distributed.client import ClosedClientError, FutureCancelledError
lazy from distributed.comm import CommClosedError
lazy from distributed.system import MEMORY_LIMIT

from ..config.options import ClusterOptions
from ..errors import Refused
from ..io.storage import is_url, resolve_location
from ..progress import log_info
from .requirements import check_scheduler, check_workers
from .snapshot import USABLE_MEMORY_FRACTION, ClusterSnapshot, compute_memory_budgets, set_memory_limit, take_snapshot
lazy from ..descriptors.base import Descriptor
lazy from ..gpu.selection import CAN_SHARE_GPU
lazy from .gpus import ClusterGpus
lazy from .local import replace_workers, start_local_cluster
lazy from .plugin import ConfigurationPlugin, isolate_tls_errors
lazy from .slurm import SlurmJobManager, get_job_name, start_slurm_cluster

POLL_INTERVAL_SECONDS = 2
WORKER_TIMEOUT, PAUSE_TIMEOUT, QUEUE_TIMEOUT = 30, 15, 3600  # seconds
MIN_WORKER_BYTES = 350 * 2**20


class DaskClient(Protocol):
    """A `distributed.Client`, identified by two of its methods so that a signature needs no slow import."""

    def submit(self, func: Any, /, *args: Any, **kwargs: Any) -> Any: ...

    def gather(self, futures: Any, /) -> Any: ...


class ClusterSession:
    """The cluster of one command: the one that the caller names or has running, or else a local one."""

    def __init__(self, options: ClusterOptions, user_client: Any) -> None:
        if sum(map(bool, (options.workers, options.scheduler, options.slurm))) > 1:
            raise Refused("workers, scheduler and slurm each say where to run. Give one of them.")
        self.options, self._user_client = options, user_client
        self.worker_timeout = options.wait or (QUEUE_TIMEOUT if options.slurm else WORKER_TIMEOUT)
        self.owns_workers = False  # whether they may be restarted, and their memory limits changed
        self.is_local = self._was_empty = False
        self.descriptors: list[Descriptor] = []
        self.exit_stack = ExitStack()
        self._client: Any = None
        self._gpus: ClusterGpus | None = None
        self._slurm_jobs: SlurmJobManager | None = None
        self._checked_workers: set[str] = set()
        self._original_memory_limit = 0  # of each worker, while the limits are raised

    def prepare_descriptors(self, descriptors: Iterable[Descriptor]) -> None:
        """Compile the kernels of `descriptors`, and size the workers for their memory."""
        self.descriptors = list(descriptors)
        for descriptor in self.descriptors:
            descriptor.compile()

    @property
    def has_cluster(self) -> bool:
        """Whether a cluster is running, or the caller gave any option for one."""
        has_option = any(value for key, value in self.options.to_dict().items() if key != "device")
        return bool(self._client or self._user_client or has_option or _get_default_client())

    @property
    def will_be_local(self) -> bool:
        """Whether the workers are, or will be, started by this session on this machine."""
        options = self.options
        is_external = self._user_client or options.scheduler or (not options.workers and _get_default_client())
        return self.is_local or not (is_external or options.slurm)

    @property
    def is_elastic(self) -> bool:
        """Whether the caller's cluster may grow with the number of tasks. Dask has no public flag for that."""
        return not self.owns_workers and (self._was_empty or bool(getattr(self.client.cluster, "_adaptive", None)))

    @property
    def min_worker_bytes(self) -> int:
        """The memory that a worker's imports and weights take by themselves."""
        return max([MIN_WORKER_BYTES, *(descriptor.memory // 2 for descriptor in self.descriptors)])

    @property
    def gpus(self) -> ClusterGpus:
        """The command's use of GPUs."""
        self._gpus = self._gpus or ClusterGpus(self)
        return self._gpus

    @property
    def client(self) -> Any:
        """The Dask client. The first access starts or joins the cluster, and waits for a worker."""
        if self._client is None and self.will_be_local:
            self._client = self._start_local_cluster()
            self.wait_for_workers()
        elif self._client is None:
            self.exit_stack.enter_context(isolate_tls_errors())
            self._client = self._user_client or self._connect()
            check_scheduler(self._client)
            self.wait_for_workers()
            self._client.register_plugin(plugin := ConfigurationPlugin())
            self.exit_stack.callback(self._unregister_plugin, plugin.name)
        return self._client

    def _start_local_cluster(self) -> Any:
        self.owns_workers = self.is_local = True
        # Where workers cannot share a GPU server, each loads its own copy of a network.
        gpu_worker_count = 2 if self._gpus and self._gpus.gpu_client and not CAN_SHARE_GPU else None
        memory_bytes = max((descriptor.memory for descriptor in self.descriptors), default=0)
        cluster = self.exit_stack.enter_context(
            start_local_cluster(self.options.workers or gpu_worker_count, memory_bytes)
        )
        return self.exit_stack.enter_context(Client(cluster, set_as_default=False))

    def _connect(self) -> Any:
        enter_context = self.exit_stack.enter_context
        if self.options.scheduler:
            return enter_context(connect_to_scheduler(self.options.scheduler, self.worker_timeout))
        if not self.options.slurm:
            return _get_default_client()
        self.owns_workers = True
        cluster, self._slurm_jobs = enter_context(start_slurm_cluster(self.options.slurm, self.min_worker_bytes))
        return enter_context(Client(cluster, set_as_default=False))

    def _unregister_plugin(self, name: str) -> None:
        with suppress(Exception):  # the tasks themselves report a lost scheduler
            if self._client.status == "running":
                self._client.unregister_worker_plugin(name)

    def wait_for_workers(self) -> int:
        """Wait until a worker runs, check any new ones, and return the number of threads that accept tasks."""
        start_time = log_time = time.monotonic()
        placeholder_future = None  # an adaptive cluster starts workers only once a task waits
        while not (snapshot := self._poll_cluster()).running_workers:
            if any(worker.executing_count for worker in snapshot.workers):
                break
            elapsed = time.monotonic() - start_time
            self._was_empty |= not snapshot.workers
            placeholder_future = placeholder_future or self.client.submit(int, pure=False)
            if self.is_local and elapsed > self.worker_timeout / 2:
                replace_workers(self.client.cluster)
            self._check_wait_time(snapshot, elapsed)
            if time.monotonic() - log_time > min(10 + elapsed / 2, 300):
                log_time = time.monotonic()
                subject = "Slurm to start a worker" if self._slurm_jobs else "a worker"
                log_info(f"Waiting for {subject}, for {elapsed:.0f} s so far.")
            time.sleep(0.2)
        new_workers = [worker for worker in snapshot.workers if worker.address not in self._checked_workers]
        if new_workers and not self.is_local:
            check_workers(self.client, new_workers, self.min_worker_bytes, is_first_check=not self._checked_workers)
            self._checked_workers.update(worker.address for worker in new_workers)
        return sum(worker.thread_count for worker in snapshot.running_workers) or 1

    def _poll_cluster(self) -> ClusterSnapshot:
        snapshot = take_snapshot(self.client)
        if self._slurm_jobs:
            self._slurm_jobs.reconcile_jobs(snapshot)
        return snapshot

    def _check_wait_time(self, snapshot: ClusterSnapshot, elapsed: float) -> None:
        paused = next((worker for worker in snapshot.workers if worker.status == "paused"), None)
        if paused and elapsed > min(self.worker_timeout, PAUSE_TIMEOUT):
            raise Refused(
                f"Dask has paused every worker for lack of memory: {paused.address} uses "
                f"{paused.process_bytes / 2**20:.0f} of its {paused.memory_limit / 2**20:.0f} MiB. Restart them, or "
                "give them a larger --memory-limit, and rerun; what was written is kept."
            )
        is_queued = not self.is_local and not self.options.wait and getattr(self.client.cluster, "plan", None)
        if elapsed > (timeout := QUEUE_TIMEOUT if is_queued else self.worker_timeout):
            remedy = "See squeue for the reason" if self._slurm_jobs else "Start workers (dask worker ADDRESS)"
            raise Refused(
                f"No worker joined {self.client.scheduler.address} within {timeout:g} s. "
                f"{remedy}, or allow longer with --wait."
            )

    def gather(self, futures: Any) -> Any:
        """Return the results of `futures`. Poll the cluster meanwhile, as Dask would wait for ever on a stalled one."""
        pending = [future for future in futures_of(futures) if future.status != "finished"]
        while pending and not any(future.status in ("error", "cancelled") for future in pending):
            with suppress(TimeoutError, CancelledError), self.client.as_current():
                wait(pending, timeout=POLL_INTERVAL_SECONDS)
            if not all(future.done() for future in pending):
                self.wait_for_workers()
            pending = [future for future in pending if future.status != "finished"]
        if pending:
            self.client.gather([future for future in pending if future.done()])  # raises without waiting for others
        return self.client.gather(futures)

    def raise_memory_limits(self, required_bytes: int) -> dict[str, int]:
        """Return the result of `compute_memory_budgets`, and raise the workers' limits to it if they are ours."""
        while not (workers := self._poll_cluster().running_workers):
            time.sleep(0.2)
            self.wait_for_workers()
        get_group = get_job_name if self._slurm_jobs else lambda worker: "" if self.is_local else worker.address
        budgets = compute_memory_budgets(
            workers, required_bytes, get_group, MEMORY_LIMIT if self.is_local else math.inf
        )
        if self.owns_workers and (budget := min(budgets.values())) >= required_bytes:
            # Every worker gets the higher limit, since Dask may move a task. The caller bounds the concurrency.
            set_memory_limit(self.client, int(budget / USABLE_MEMORY_FRACTION))
            self._original_memory_limit = workers[0].memory_limit
        return budgets

    def restore_memory_limits(self) -> None:
        """Undo `raise_memory_limits`."""
        if self._original_memory_limit:
            set_memory_limit(self.client, self._original_memory_limit)
            self._original_memory_limit = 0

    def release_nodes(self) -> None:
        """Cancel any Slurm jobs, since only the client has work left. Further tasks would submit new ones."""
        if self._slurm_jobs:
            self._slurm_jobs.close()

    def close_gpus(self) -> None:
        """Close the connections to any GPU servers."""
        if self._gpus:
            self._gpus.close(self._client)


@contextmanager
def open_session(options: ClusterOptions, client: Any = None) -> Iterator[ClusterSession]:
    """Yield the session of one command. The steps of a job pass their shared session as `client`."""
    if isinstance(client, ClusterSession):
        yield client
        return
    session = ClusterSession(options, client)
    with session.exit_stack:
        try:
            yield session
        except Exception as error:
            if "distributed" in sys.modules:
                _translate_dask_error(error)
            raise
        finally:
            session.close_gpus()


def _translate_dask_error(error: Exception) -> None:
    if isinstance(error, KilledWorker):
        raise Refused(
            f"Workers keep dying on the task {error.task}, probably out of memory. Use fewer workers or larger ones."
        ) from None
    if isinstance(error, ClosedClientError | FutureCancelledError | CommClosedError):
        raise Refused("The scheduler has gone. Start it again and rerun; what was written is kept.") from None


def _get_default_client() -> Any:
    with suppress(ValueError):
        return default_client() if "distributed" in sys.modules else None


def is_scheduler_address(scheduler: str) -> bool:
    """Return whether `scheduler` is a network address, and not the path of a scheduler file."""
    return is_url(scheduler) or scheduler.rpartition(":")[2].isdigit()


def connect_to_scheduler(scheduler: str, timeout: float) -> Any:
    """Return a client of `scheduler`, an address or a scheduler file, or refuse after `timeout` seconds."""
    target = {"address": scheduler}
    if not is_scheduler_address(scheduler):
        target, deadline = {"scheduler_file": resolve_location(scheduler)}, time.monotonic() + timeout
        while not os.path.exists(target["scheduler_file"]):
            if time.monotonic() > deadline:
                raise Refused(f"No scheduler file appeared at {scheduler} within {timeout:g} s. Check the path.")
            time.sleep(0.2)

    class SelfClosingClient(Client):
        """A client that closes if it cannot connect. Left to the garbage collector, its finalizer can deadlock."""

        def start(self, **keywords: Any) -> None:
            with ExitStack() as on_error:
                on_error.callback(self.close)
                super().start(**keywords)
                on_error.pop_all()

    try:
        return SelfClosingClient(**target, timeout=timeout, set_as_default=False)
    except Exception as error:
        raise Refused(
            f"Cannot connect to the scheduler {scheduler}: {str(error.__cause__ or error).rstrip('.')}. Check that "
            "it is running and, for tls://, that Dask's configuration names the authority and your certificate."
        ) from None
