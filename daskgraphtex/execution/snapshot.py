"""Read the state of a cluster's workers, and compute how they can share memory for a large image."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

USABLE_MEMORY_FRACTION = 0.95  # the nanny kills a worker that uses more of its memory limit


class WorkerSnapshot(NamedTuple):
    """The state of one worker."""

    address: str
    name: str
    status: str
    thread_count: int
    memory_limit: int  # bytes, or 0 for none
    process_bytes: int
    result_bytes: int
    assigned_count: int  # tasks
    executing_count: int


class ClusterSnapshot(NamedTuple):
    """The state of a cluster."""

    workers: list[WorkerSnapshot]
    unassigned_count: int  # tasks

    @property
    def running_workers(self) -> list[WorkerSnapshot]:
        return [worker for worker in self.workers if worker.status == "running"]


def take_snapshot(client: Any) -> ClusterSnapshot:
    """Return the cluster's state. Also reschedule the tasks queued on paused workers, which Dask leaves there."""

    def inspect_scheduler(dask_scheduler: Any) -> tuple[list[tuple[Any, ...]], int]:  # local, to be pickled by value
        rows = []
        for worker in dask_scheduler.workers.values():
            if worker.status.name == "paused" and dask_scheduler.running:
                queued_keys = [task.key for task in worker.processing if task not in worker.executing]
                dask_scheduler.transitions(dict.fromkeys(queued_keys, "released"), "worker-paused")
            identity = worker.address, str(worker.name), worker.status.name, worker.nthreads
            memory = worker.memory_limit or 0, worker.memory.process, worker.nbytes
            rows.append((*identity, *memory, len(worker.processing), len(worker.executing)))
        return rows, len(dask_scheduler.queued) + len(dask_scheduler.unrunnable)

    rows, unassigned_count = client.run_on_scheduler(inspect_scheduler)
    return ClusterSnapshot([WorkerSnapshot(*row) for row in rows], unassigned_count)


def compute_memory_budgets(
    workers: Iterable[WorkerSnapshot],
    required_bytes: int,
    get_group: Callable[[WorkerSnapshot], str],
    max_group_bytes: float,
) -> dict[str, int]:
    """Return `{address: budget_bytes}` for as many `workers` as can each use `required_bytes` while the others idle.

    The workers of one group pool their memory limits, up to `max_group_bytes`. If no worker can use `required_bytes`,
    return the one with the largest budget.
    """
    groups, budgets = defaultdict(list), dict[str, int]()
    for worker in workers:
        groups[get_group(worker)].append(worker)
    for group in groups.values():
        total_bytes = min(sum(worker.memory_limit or 2**60 for worker in group), max_group_bytes)
        for active_count in range(len(group), 0, -1):
            idle_bytes = sum(worker.process_bytes for worker in group[active_count:])
            budget = int(USABLE_MEMORY_FRACTION * (total_bytes - idle_bytes) / active_count)
            if budget >= required_bytes or active_count == 1:
                budgets |= {worker.address: budget for worker in group[:active_count]}
                break
    sufficient_budgets = {address: budget for address, budget in budgets.items() if budget >= required_bytes}
    return sufficient_budgets or dict(sorted(budgets.items(), key=lambda item: item[1])[-1:])


def set_memory_limit(client: Any, limit_bytes: int) -> None:
    """Set the limit at which every nanny kills its worker. Dask has no public call that changes it after start-up."""

    def update_nanny(dask_worker: Any) -> None:
        dask_worker.memory_manager.memory_limit = limit_bytes

    client.run(update_nanny, nanny=True, on_error="ignore")
