"""Run tasks in this process or on Dask. `open_executor` is the only place that chooses between the two."""

import os
import pickle
import sys
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any
from uuid import uuid4

import psutil
from threadpoolctl import threadpool_limits
lazy import cloudpickle
lazy import dask
lazy from dask.bag import from_sequence
lazy from distributed.system import MEMORY_LIMIT

from ..errors import Refused
from ..progress import log_info
from .dispatch import Attempt, Dispatcher, DispatchTarget
from .requirements import WorkerRequirements
from .session import ClusterSession
from .snapshot import USABLE_MEMORY_FRACTION
from .tasks import (
    DEFAULT_TIMEOUT,
    ImageTimeoutError,
    MapTask,
    ResultSink,
    TaskMemoryError,
    Watchdog,
    run_with_watchdog,
)
from .worker import silence_decoder_logs

# A smaller job ends before a cluster would repay its start-up. Estimates are for a fast CPU; a slow one takes 4×.
MAX_IN_PROCESS_SECONDS = 1.5
PARTITIONS_PER_THREAD = 4  # Dask assigns tasks unevenly; with fewer queued per thread, workers become idle
ELASTIC_PARTITION_COUNT = 128  # an adaptive cluster grows only with the tasks that its scheduler can see
MAX_PIECE_BYTES = 2**23  # Dask warns about a submission of over 10 MB
MAX_EMBEDDED_TASK_BYTES = 2**17  # a larger `MapTask` is sent once, and not with each partition


def open_executor(
    session: ClusterSession,
    estimated_seconds: float,
    requirements: WorkerRequirements | None = None,
    *,
    needs_isolation: bool = False,
    is_auxiliary: bool = False,
) -> AbstractContextManager[Executor]:
    """Return the executor for a job: in process if the job is small and `session` has no cluster, and else on Dask.

    Parameters
    ----------
    estimated_seconds : the job's CPU time.
    requirements : what each worker must have and see.
    needs_isolation : use worker processes however small the job, since it may crash its process.
    is_auxiliary : run a small job in process even if there is a cluster, which may be queued or busy.
    """
    is_small = estimated_seconds < MAX_IN_PROCESS_SECONDS and not needs_isolation
    if is_small and (is_auxiliary or not session.has_cluster):
        return open_in_process_executor()
    return nullcontext(DaskExecutor(session, requirements or WorkerRequirements()))


@contextmanager
def open_in_process_executor() -> Iterator[Executor]:
    """Yield an executor with a thread for each CPU, up to 8. Meanwhile BLAS uses one thread, as on a worker."""
    thread_count = min(os.process_cpu_count() or 1, 8)
    with threadpool_limits(1, "blas"), silence_decoder_logs():
        thread_pool = ThreadPoolExecutor(thread_count)
        try:
            yield InProcessExecutor(thread_pool, thread_count)
        finally:
            thread_pool.shutdown(cancel_futures=True)


class Executor(DispatchTarget):
    """Runs tasks. `submit` builds graphs of futures, and `map` processes images with recovery from failures."""

    @abstractmethod
    def submit(
        self, function: Callable[..., Any], *arguments: Any, priority: int = 0, worker: str | None = None
    ) -> Any:
        """Return the future of `function(*arguments)`, preferably on `worker`. Futures in `arguments` are resolved."""

    @abstractmethod
    def persist(self, chunks: Sequence[Any]) -> list[Any]:
        """Compute the Dask collections `chunks` together, and return an argument for `submit` for each."""

    @abstractmethod
    def list_worker_slots(self) -> list[str]:
        """Return the address of each thread's worker."""

    @abstractmethod
    def get_memory_bytes(self) -> int:
        """Return the memory of all workers together."""

    def count_threads(self) -> int:
        """Return the number of tasks that can run concurrently."""
        return len(self.list_worker_slots()) or 1

    def map[Item, Result](
        self,
        task: MapTask[Item, Result],
        partitions: Iterable[Sequence[Item]],
        *,
        timeout: float = DEFAULT_TIMEOUT,
        on_progress: Callable[[int], None] | None = None,
        ordered: bool = False,
        keep_on_workers: bool = False,
    ) -> Generator[tuple[Sequence[Item], Result]]:
        """Run `task` on each of `partitions`, a few per thread at a time, and yield `(items, result)` pairs.

        An item that times out, crashes its worker or does not fit in memory is split from its partition, and its
        result comes from `task.fail`. In process, a crash ends the program.

        Parameters
        ----------
        timeout : the seconds that each of the task's steps may take, beyond what `Watchdog.start_step` adds.
        on_progress : receives the number of images just finished.
        ordered : yield in the order of `partitions`, at the cost of waiting for the slowest.
        keep_on_workers : yield futures in place of the results of `task.run`.
        """
        return Dispatcher(self, task, timeout, on_progress, None, ordered, not keep_on_workers).run(partitions)

    def map_to_sink[Item](
        self,
        task: MapTask[Item, Any],
        partitions: Iterable[Sequence[Item]],
        sink: ResultSink[Item],
        *,
        timeout: float = DEFAULT_TIMEOUT,
        on_progress: Callable[[int], None] | None = None,
    ) -> None:
        """Do as `map`, but leave the results on the workers for `sink`, and return once it has consumed them."""
        list(Dispatcher(self, task, timeout, on_progress, sink).run(partitions))


class InProcessExecutor(Executor):
    """Runs `submit` on this process's threads, and `map` on one partition at a time."""

    is_in_process = True

    def __init__(self, thread_pool: ThreadPoolExecutor, thread_count: int) -> None:
        self._thread_pool, self._thread_count = thread_pool, thread_count
        # Measuring the budget imports distributed, so it waits until the first large image fails this one.
        self._memory_budget = 1

    def submit(
        self, function: Callable[..., Any], *arguments: Any, priority: int = 0, worker: str | None = None
    ) -> Future[Any]:
        # Tasks start in order, so every future that one waits for is already running.
        return self._thread_pool.submit(lambda: function(*self.gather(arguments)))

    def gather(self, futures: Sequence[Any]) -> list[Any]:
        return [future.result() if isinstance(future, Future) else future for future in futures]

    def persist(self, chunks: Sequence[Any]) -> list[Any]:
        return list(dask.compute(*chunks))

    def list_worker_slots(self) -> list[str]:
        return [""] * self._thread_count

    def get_memory_bytes(self) -> int:
        return int(psutil.virtual_memory().available)

    @contextmanager
    def open_task(self, task: MapTask[Any, Any], timeout: float) -> Iterator[Callable[..., list[Any]]]:
        def run_attempt(attempt: Attempt) -> Future[Any]:
            future, watchdog = Future[Any](), Watchdog(timeout=timeout)
            function = partial(task.run, attempt.items, watchdog)
            try:
                future.set_result(run_with_watchdog(function, watchdog, self._memory_budget, in_process=True))
            except (ImageTimeoutError, TaskMemoryError) as error:
                future.set_exception(error)
            return future

        module_count = len(sys.modules)
        log_info(*task.prepare())
        try:
            # An import in `prepare` may have loaded another BLAS. Scanning for it takes milliseconds.
            with threadpool_limits(1, "blas") if len(sys.modules) > module_count else nullcontext():
                yield lambda attempts, worker=None: [run_attempt(attempt) for attempt in attempts]
        finally:
            task.close()

    def allocate_memory(self, required_bytes: int) -> dict[str, int]:
        limit = min(MEMORY_LIMIT, psutil.Process().memory_info().rss + self.get_memory_bytes())
        self._memory_budget = int(USABLE_MEMORY_FRACTION * limit)
        return {"": self._memory_budget}


class DaskExecutor(Executor):
    """Runs tasks on the cluster of `session`, which starts, and is checked, when the first task needs it."""

    is_in_process = False

    def __init__(self, session: ClusterSession, requirements: WorkerRequirements) -> None:
        self._session, self._requirements = session, requirements

    @cached_property
    def _client(self) -> Any:
        client = self._session.client
        if not self._session.is_local:
            for outcome in client.run(self._requirements.check_worker, on_error="return").values():
                if isinstance(outcome, Refused):  # any other error comes from a worker that has just left
                    raise outcome
        return client

    def submit(
        self, function: Callable[..., Any], *arguments: Any, priority: int = 0, worker: str | None = None
    ) -> Any:
        key = f"{getattr(function, '__name__', 'task').strip('_')}-{uuid4().hex}"
        options = {"key": key, "priority": priority} | _get_placement_options(worker)
        return self._client.submit(_call_checked, self._requirements, function, *arguments, **options)

    def gather(self, futures: Sequence[Any]) -> list[Any]:
        return self._session.gather(futures)

    def persist(self, chunks: Sequence[Any]) -> list[Any]:
        return self._client.compute(list(chunks))

    def list_worker_slots(self) -> list[str]:
        return [address for address, thread_count in self._client.nthreads().items() for _ in range(thread_count)]

    def get_memory_bytes(self) -> int:
        workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
        return sum(worker["memory_limit"] or 2**32 for worker in workers)

    @contextmanager
    def open_task(self, task: MapTask[Any, Any], timeout: float) -> Iterator[Callable[..., list[Any]]]:
        client, session = self._client, self._session
        remote_task: Any = _RemoteTask(task, self._requirements, timeout)
        if len(cloudpickle.dumps(task)) > MAX_EMBEDDED_TASK_BYTES:
            remote_task = submit_shared_value(self, remote_task)

        def submit_attempts(attempts: list[Attempt], worker: str | None = None) -> list[Any]:
            # As one blob, a partition passes through the scheduler unparsed. The UUID keeps Dask from reusing a result.
            blobs = [
                pickle.dumps((list(attempt.items), attempt.memory_budget if session.owns_workers else 0, uuid4()))
                for attempt in attempts
            ]
            bag = from_sequence(blobs, partition_size=1).map_partitions(_run_partition, remote_task)
            return client.compute(bag.to_delayed(), **_get_placement_options(worker))

        workers = self.list_worker_slots()[:8]
        notes = self.gather([self.submit(_RemoteTask.prepare, remote_task, worker=worker) for worker in workers])
        if any(notes):
            session.gpus.log_once(note for worker_notes in notes for note in worker_notes)
        try:
            yield submit_attempts
        finally:
            with suppress(Exception):  # the tasks themselves report a lost scheduler
                if client.status == "running":
                    session.restore_memory_limits()
                    if type(task).close is not MapTask.close:
                        client.run(task.close, on_error="ignore")

    def allocate_memory(self, required_bytes: int) -> dict[str, int]:
        return self._session.raise_memory_limits(required_bytes)

    def measure_capacity(self) -> tuple[int, int]:
        thread_count = self._session.wait_for_workers()
        elastic_count = ELASTIC_PARTITION_COUNT if self._session.is_elastic else 0
        return thread_count, max(PARTITIONS_PER_THREAD * thread_count, elastic_count)

    def restart_workers(self, addresses: Sequence[str]) -> None:
        if addresses and self._session.owns_workers:
            self._client.restart_workers(list(addresses), raise_for_error=False)


def submit_shared_value(executor: Executor, value: object) -> Any:
    """Return an argument for `executor.submit` that resolves to `value`.

    The pickle travels in pieces, as tasks. Unlike scattered data, their results are recomputed if a worker dies.
    """
    if executor.is_in_process:
        return value
    content = cloudpickle.dumps(value)
    starts = range(0, len(content), MAX_PIECE_BYTES)
    pieces = [executor.submit(partial(bytes, content[start : start + MAX_PIECE_BYTES])) for start in starts]
    return executor.submit(_unpickle_pieces, *pieces)


def _unpickle_pieces(*pieces: bytes) -> Any:
    return pickle.loads(b"".join(pieces))


def _get_placement_options(worker: str | None) -> dict[str, Any]:
    return {"workers": worker, "allow_other_workers": True} if worker else {}


def _call_checked(requirements: WorkerRequirements, function: Callable[..., Any], *arguments: Any) -> Any:
    requirements.check_worker()
    return function(*arguments)


class _RemoteTask:
    """A `MapTask` as workers receive it. This is not a dataclass, since Dask would search one for futures."""

    def __init__(self, task: MapTask[Any, Any], requirements: WorkerRequirements, timeout: float) -> None:
        self.task, self.requirements, self.timeout = task, requirements, timeout

    def __dask_tokenize__(self) -> str:
        return self.requirements.key

    def prepare(self) -> list[str]:
        self.requirements.check_worker()
        return self.task.prepare()


def _run_partition(blobs: list[bytes], remote_task: _RemoteTask) -> Any:
    items, memory_budget, _ = pickle.loads(blobs[0])
    remote_task.prepare()
    watchdog = Watchdog(timeout=remote_task.timeout)
    return run_with_watchdog(partial(remote_task.task.run, items, watchdog), watchdog, memory_budget)
