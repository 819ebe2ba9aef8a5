"""The tasks that `Executor.map` runs, and the watchdog that enforces their timeout and memory budget."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, Protocol

lazy from distributed import KilledWorker, Reschedule, get_worker

from ..errors import BadImage
from .snapshot import USABLE_MEMORY_FRACTION
lazy from ..images.image import InsufficientMemoryError, limit_memory

DEFAULT_TIMEOUT = 120.0  # seconds
MAX_SLOWDOWN = 30  # the multiple of its estimated duration that a step may take, on top of the timeout


class ImageTimeoutError(Exception):
    """A step exceeded its deadline. Arguments: the worker's address, and the indices of the step's items."""


class TaskMemoryError(Exception):
    """An item does not fit in the memory budget. Arguments: its index in the partition, and the bytes required."""


class GraphError(Exception):
    """The graph of a `GraphPartition` failed. Arguments: the addresses of the workers on which it timed out."""


def is_worker_failure(error: BaseException) -> bool:
    """Return whether `error` is one that `Executor.map` recovers from: a crash, a timeout or a lack of memory."""
    return isinstance(error, ImageTimeoutError | TaskMemoryError | GraphError | KilledWorker)


@dataclass
class Watchdog:
    """The deadline of a running task, shared between the task's thread and the thread that waits for it."""

    timeout: float = DEFAULT_TIMEOUT  # seconds
    deadline: float = math.inf  # on the clock of `time.monotonic`
    active_indices: list[int] = field(default_factory=lambda: [0])
    is_cancelled: bool = False

    def start_step(self, indices: Sequence[int], estimated_seconds: float = 0, size_bytes: int = 0) -> None:
        """Give the items at `indices` `timeout + 30 * estimated_seconds + size_bytes / 2**20` seconds from now."""
        self.active_indices = list(indices)
        self.deadline = time.monotonic() + self.timeout + MAX_SLOWDOWN * estimated_seconds + size_bytes / 2**20


class MapTask[Item, Result](ABC):
    """The work that `Executor.map` does on each partition. It must be picklable."""

    @abstractmethod
    def run(self, items: Sequence[Item], watchdog: Watchdog) -> Result:
        """Process `items`. Call `watchdog.start_step` before each step, and stop once `watchdog.is_cancelled`."""

    @abstractmethod
    def fail(self, item: Item, error: BadImage) -> Result:
        """Return the result of an `item` that timed out, crashed its worker or does not fit in memory."""

    def prepare(self) -> list[str]:
        """Set up this process before `run`, outside the timeout, and return notes for the user."""
        return []

    def count_images(self, item: Item) -> int:
        """Return how far `item` advances the progress bar."""
        return 1

    def close(self) -> None:  # noqa: B027
        """Release what `run` has cached in this process. A thread that timed out may still hold its locks."""


class GraphPartition[Item](list[Item]):
    """A partition that a cluster first tries as several tasks. If they fail, `MapTask.run` processes it.

    `submit_graph(executor)` submits those tasks, and returns the future of the partition's result.
    """

    def __init__(self, items: Sequence[Item], submit_graph: Callable[[Any], Any]) -> None:
        super().__init__(items)
        self.submit_graph = submit_graph


class ResultSink[Item](Protocol):
    """Consumes results where they lie. Each is a future, or a plain value from `MapTask.fail`."""

    def add(self, items: Sequence[Item], result: Any, /) -> None:
        """Accept the result of `items`."""

    def poll(self, flush: bool) -> list[tuple[Sequence[Item], Any]]:
        """Start due work, or all with `flush`. Return the `(items, result)` pairs whose work met a worker failure."""

    def is_idle(self) -> bool:
        """Return whether every result has been consumed."""


def run_with_watchdog[T](
    function: Callable[[], T], watchdog: Watchdog, memory_budget: int = 0, *, in_process: bool = False
) -> T:
    """Call `function` within `watchdog.deadline` and `memory_budget` bytes, by default the Dask worker's limit.

    A thread cannot be interrupted, so `function` runs in a daemon thread, which is abandoned at the deadline.
    """
    worker, future = None if in_process else get_worker(), Future[T]()
    if worker and not memory_budget:
        memory_budget = int(USABLE_MEMORY_FRACTION * (worker.memory_manager.memory_limit or 0))

    def run_function() -> None:
        try:
            with limit_memory(memory_budget):
                future.set_result(function())
        except InsufficientMemoryError as error:
            future.set_exception(TaskMemoryError(watchdog.active_indices[0], *error.args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    try:
        while not worker or worker.status.name in ("running", "paused", "closing_gracefully"):
            if wait([future], timeout=0.2).done:
                return future.result()
            if time.monotonic() > watchdog.deadline:
                raise ImageTimeoutError(worker.address if worker else "", watchdog.active_indices)
        raise Reschedule
    finally:
        watchdog.is_cancelled = True
