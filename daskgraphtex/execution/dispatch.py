"""The loop of `Executor.map`. It bounds the partitions in flight, and narrows each failure down to one item."""

import math
import time
from abc import ABC, abstractmethod
from bisect import insort
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, ClassVar

lazy from distributed import Future as DaskFuture

from ..errors import BadImage, Refused, TransientReadError
from .session import POLL_INTERVAL_SECONDS
from .tasks import (
    GraphError,
    GraphPartition,
    ImageTimeoutError,
    MapTask,
    ResultSink,
    TaskMemoryError,
    is_worker_failure,
)

MAX_MEMORY_RETRIES = 8  # of an item that turns out to need more than the budget that it asked for
MAX_FAILURES_PER_THREAD = 20  # with no success at all, the cause is not in the images


@dataclass(eq=False)
class Attempt:
    """One submission of a partition, or of part of one."""

    items: Sequence[Any]
    partition_index: int
    is_isolated: bool = False  # a crash is then this item's own doing
    memory_budget: int = 0  # bytes; 0 for the worker's own limit
    memory_retry_count: int = 0

    def select_items(self, indices: Iterable[int]) -> Attempt:
        return Attempt([self.items[index] for index in indices], self.partition_index)


class DispatchTarget(ABC):
    """The part of an `Executor` that `Dispatcher` drives."""

    is_in_process: ClassVar[bool]

    @abstractmethod
    def gather(self, futures: Sequence[Any]) -> list[Any]:
        """Wait for `futures`, and return their results. Other values pass through."""

    @abstractmethod
    def open_task(self, task: MapTask[Any, Any], timeout: float) -> AbstractContextManager[Callable[..., list[Any]]]:
        """Prepare `task`, and yield `submit(attempts, worker=None)`, which returns a future for each attempt."""

    @abstractmethod
    def allocate_memory(self, required_bytes: int) -> dict[str, int]:
        """Return `{worker: budget_bytes}` for the workers that can use `required_bytes`, or else for the largest."""

    def measure_capacity(self) -> tuple[int, int]:
        """Return the number of threads for `map`, and the maximum number of partitions in flight."""
        return 1, 1

    def restart_workers(self, addresses: Sequence[str]) -> None:  # noqa: B027
        """Stop the abandoned threads of timed-out tasks, where that is possible."""


@dataclass
class Dispatcher:
    """The state of one call of `Executor.map`. With `should_fetch`, results come to the client in place of futures."""

    executor: DispatchTarget
    task: MapTask[Any, Any]
    timeout: float
    on_progress: Callable[[int], None] | None
    sink: ResultSink[Any] | None
    is_ordered: bool = False
    should_fetch: bool = False

    def __post_init__(self) -> None:
        self.running: dict[Any, Attempt] = {}  # by future
        self.retry_queue, self.isolation_queue = deque[Attempt](), deque[Attempt]()
        self.large_queue: list[tuple[int, Attempt]] = []  # sorted by the bytes required
        self.high_memory_workers: dict[str, Attempt | None] = {}  # with the large item that each was last given
        self.results: list[tuple[Attempt, Any]] = []  # finished, and not yet yielded
        self.memory_budget = self.success_count = self.failure_count = 0

    def run(self, partitions: Iterable[Sequence[Any]]) -> Generator[tuple[Sequence[Any], Any]]:
        """Process `partitions`, and yield the results unless there is a sink."""
        new_attempts = (Attempt(items, index) for index, items in enumerate(partitions))
        with self.executor.open_task(self.task, self.timeout) as self.submit_attempts:
            start_time, poll_time = time.monotonic(), -math.inf
            try:
                while True:
                    if time.monotonic() - poll_time > POLL_INTERVAL_SECONDS:
                        self.thread_count, self.capacity = self.executor.measure_capacity()
                        poll_time = time.monotonic()
                        self._report_progress([])  # so that a stalled run is logged
                    self._collect_finished()
                    yield from self._pop_results()
                    if not self._submit_next(new_attempts):
                        return
                    if not any(future.done() for future in self.running):
                        # A short run should notice its end at once; a long one should leave the CPUs to its workers.
                        elapsed = time.monotonic() - start_time
                        task_seconds = elapsed * self.thread_count / (self.success_count + 1)
                        time.sleep(min(0.005 + elapsed / 200, task_seconds, 0.05))
            finally:
                self.running.clear()  # Dask cancels the tasks of released futures

    def _collect_finished(self) -> None:
        for future in [future for future in self.running if future.done()]:
            attempt = self.running.pop(future)
            try:
                is_fetched = self.should_fetch or self.executor.is_in_process or future.status != "finished"
                result = self.executor.gather([future])[0] if is_fetched else future
            except Exception as error:
                if not is_worker_failure(error):
                    raise
                self._recover(attempt, error)
            else:
                self.success_count += 1
                self._finish(attempt, result)

    def _pop_results(self) -> Iterator[tuple[Sequence[Any], Any]]:
        """Yield the results, or if ordered, those that precede every unfinished partition."""
        large_attempts = (attempt for _, attempt in self.large_queue)
        unfinished = chain(self.running.values(), self.retry_queue, self.isolation_queue, large_attempts)
        stop_index = math.inf
        if self.is_ordered:
            stop_index = min((attempt.partition_index for attempt in unfinished), default=stop_index)
        self.results.sort(key=lambda pair: pair[0].partition_index)
        while self.results and self.results[0][0].partition_index < stop_index:
            attempt, result = self.results.pop(0)
            yield attempt.items, result

    def _submit_next(self, new_attempts: Iterator[Attempt]) -> bool:
        """Submit retries and new partitions, then large items, then suspects one at a time. Return False at the end."""
        # Creating partitions takes time, so idle workers get one each before the rest are created.
        free_count = max(self.capacity - len(self.running), 0) if self.running else self.thread_count
        batch = [self.retry_queue.popleft() for _ in range(min(free_count, len(self.retry_queue)))]
        batch += islice(new_attempts, max(min(free_count - len(batch), self.capacity - len(self.results)), 0))
        if self.sink:
            self._poll_sink(self.sink, flush=not self.running and not batch)
        if self.large_queue and not batch and {*self.running.values()} <= {*self.high_memory_workers.values()}:
            self._submit_large_items()
        elif not self.running and not batch and (not self.sink or self.sink.is_idle()):
            if not self.isolation_queue:
                return False
            batch = [self.isolation_queue.popleft()]
        plain_batch = []
        for attempt in batch:
            if isinstance(attempt.items, GraphPartition) and not self.executor.is_in_process:
                self.running[attempt.items.submit_graph(self.executor)] = attempt
            else:
                plain_batch.append(attempt)
        if plain_batch:
            self.running.update(zip(self.submit_attempts(plain_batch), plain_batch, strict=True))
        return True

    def _poll_sink(self, sink: ResultSink[Any], flush: bool) -> None:
        """Take back the results whose consumption met a worker failure. Dask recomputes those that were lost."""
        for items, result in sink.poll(flush):
            if isinstance(result, DaskFuture):
                self._report_progress(items, sign=-1)
                self.running[result] = Attempt(items, 0)
            else:
                sink.add(items, result)

    def _submit_large_items(self) -> None:
        """Give the largest waiting items to the workers with enough memory, or fail one that fits nowhere."""
        required_bytes, attempt = self.large_queue[-1]
        if not self.running:
            budgets = self.executor.allocate_memory(required_bytes)
            self.high_memory_workers, self.memory_budget = dict.fromkeys(budgets), min(budgets.values())
            if required_bytes > self.memory_budget or attempt.memory_retry_count > MAX_MEMORY_RETRIES:
                reason = (
                    f"it needs {required_bytes / 2**30:.1f} GiB of memory, "
                    f"and no worker can have over {self.memory_budget / 2**30:.1f}"
                )
                self._fail(self.large_queue.pop()[1], TransientReadError(reason))
                return
        for worker, previous in self.high_memory_workers.items():
            is_idle = previous not in self.running.values()
            if is_idle and self.large_queue and self.large_queue[-1][0] <= self.memory_budget:
                attempt = replace(self.large_queue.pop()[1], is_isolated=True, memory_budget=self.memory_budget)
                self.high_memory_workers[worker] = attempt
                self.running[self.submit_attempts([attempt], worker)[0]] = attempt

    def _recover(self, attempt: Attempt, error: Exception) -> None:
        """Narrow a failure down from a partition to single items, and from those to one that runs in isolation."""
        indices = range(len(attempt.items))
        if isinstance(attempt.items, GraphPartition) and not self.executor.is_in_process:
            self.executor.restart_workers(error.args if isinstance(error, GraphError) else ())
            self.retry_queue.append(attempt.select_items(indices))  # one worker finds out what is wrong, if anything
            return
        if isinstance(error, TaskMemoryError):  # the item waits for the end, when fewer workers can share the memory
            index, required_bytes = error.args
            large_attempt = replace(attempt.select_items([index]), memory_retry_count=attempt.memory_retry_count + 1)
            insort(self.large_queue, (required_bytes, large_attempt), key=lambda pair: pair[0])
            self._retry_other_items(attempt, [index])
            return
        self.failure_count += 1
        if not self.success_count and self.failure_count > MAX_FAILURES_PER_THREAD * self.thread_count:
            raise Refused("Every image so far has killed or hung its worker. Check the workers and their memory.")
        if isinstance(error, ImageTimeoutError):
            worker, active_indices = error.args
            self.executor.restart_workers([worker])
            if len(active_indices) == 1:
                reason = f"timed out: it hung for over {self.timeout:g} s"
                self._fail(attempt.select_items(active_indices), BadImage(reason))
            else:
                self.retry_queue.extend(attempt.select_items([index]) for index in active_indices)
            self._retry_other_items(attempt, active_indices)
        elif attempt.is_isolated:
            self._fail(attempt, BadImage("crashed its worker, or took all of its memory"))
        elif len(indices) == 1:
            self.isolation_queue.append(replace(attempt, is_isolated=True))
        else:
            self.retry_queue.extend(attempt.select_items([index]) for index in indices)

    def _retry_other_items(self, attempt: Attempt, excluded_indices: Sequence[int]) -> None:
        if indices := [index for index in range(len(attempt.items)) if index not in excluded_indices]:
            self.retry_queue.append(attempt.select_items(indices))

    def _fail(self, attempt: Attempt, error: BadImage) -> None:
        self._finish(attempt, self.task.fail(attempt.items[0], error))

    def _finish(self, attempt: Attempt, result: Any) -> None:
        if self.sink:
            self.sink.add(attempt.items, result)
        else:
            self.results.append((attempt, result))
        self._report_progress(attempt.items)

    def _report_progress(self, items: Sequence[Any], sign: int = 1) -> None:
        if self.on_progress:
            self.on_progress(sign * sum(map(self.task.count_images, items)))
