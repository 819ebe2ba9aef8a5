"""`Executor.map` gives the same results in process and on Dask, and one policy chooses between the two."""

import logging
import threading
import time
from contextlib import closing

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from daskgraphtex.config.options import ClusterOptions
from daskgraphtex.errors import Refused
from daskgraphtex.execution.executor import MAX_EMBEDDED_TASK_BYTES, open_executor, open_in_process_executor
from daskgraphtex.execution.session import open_session
from daskgraphtex.execution.tasks import GraphError, GraphPartition, MapTask
from daskgraphtex.images.image import check_memory

HANG_SECONDS = 2  # finite, since the shared workers are not restarted


def make_task(payload_bytes=0):
    class EchoTask(MapTask):  # local, so that it is pickled by value
        def __init__(self):
            self.payload = bytes(payload_bytes)

        def run(self, items, watchdog):
            for index, item in enumerate(items):
                watchdog.start_step([index])
                time.sleep({"hang": HANG_SECONDS, "slow": 0.1}.get(item, 0))
                check_memory({"large": 2**27, "huge": 2**50}.get(item, 0))
                if item == "refuse":
                    raise Refused("refused by the task")
            return list(items)

        def fail(self, item, error):
            return [str(error)]

    return EchoTask()


@pytest.fixture(params=["in_process", pytest.param("dask", marks=pytest.mark.slow)])
def executor(request):
    client = request.getfixturevalue("client") if request.param == "dask" else None
    with open_session(ClusterOptions(), client) as session, open_executor(session, 0) as executor:
        assert executor.is_in_process == (client is None)
        yield executor


def collect_by_item(pairs):
    return {item: value for items, result in pairs for item, value in zip(items, result, strict=True)}


@pytest.mark.parametrize(
    ("options", "job", "is_in_process"),
    [
        ({}, {"estimated_seconds": 1.4}, True),
        ({}, {"estimated_seconds": 1.5}, False),
        ({}, {"estimated_seconds": 0, "needs_isolation": True}, False),
        ({"device": "cpu"}, {"estimated_seconds": 0}, True),
        ({"workers": 1}, {"estimated_seconds": 0}, False),
        ({"wait": 9}, {"estimated_seconds": 0}, False),
        ({"slurm": "cores=1"}, {"estimated_seconds": 0}, False),
        ({"scheduler": "scheduler.json"}, {"estimated_seconds": 0, "is_auxiliary": True}, True),
        ({"scheduler": "scheduler.json"}, {"estimated_seconds": 5, "is_auxiliary": True}, False),
    ],
)
def test_policy_runs_only_small_jobs_without_cluster_options_in_process(options, job, is_in_process):
    with open_session(ClusterOptions(**options)) as session, open_executor(session, **job) as executor:
        assert executor.is_in_process == is_in_process


def test_timeout_fails_only_its_item(executor):
    counts = []
    pairs = executor.map(make_task(), [[1, "hang", 2], [3]], timeout=0.5, on_progress=counts.append)
    assert collect_by_item(pairs) == {1: 1, 2: 2, 3: 3, "hang": "timed out: it hung for over 0.5 s"}
    assert sum(counts) == 4


def test_item_beyond_memory_budget_fails_with_transient_error(executor):
    results = collect_by_item(executor.map(make_task(), [[1, "huge", "large"], [2]]))
    assert results.pop("huge").startswith("read error: it needs 104857")
    assert results == {1: 1, 2: 2, "large": "large"}


def test_ordered_results_follow_partitions_despite_delays_and_retries(executor):
    partitions = [["slow"], ["huge"], *([number] for number in range(20))]
    assert [items for items, _ in executor.map(make_task(), partitions, ordered=True)] == partitions


def test_partitions_are_consumed_lazily(executor):
    numbers = iter(range(1000))
    with closing(executor.map(make_task(), ([number] for number in numbers))) as pairs:
        next(pairs)
    assert 1 <= next(numbers) <= 4 * executor.count_threads()


def test_task_error_propagates(executor):
    with pytest.raises(Refused, match="refused by the task"):
        list(executor.map(make_task(), [[1], ["refuse"]]))


def test_results_of_large_task_feed_further_tasks(executor):
    pairs = executor.map(make_task(2 * MAX_EMBEDDED_TASK_BYTES), [[1, 2], [3, 4]], keep_on_workers=True)
    assert sorted(executor.gather([executor.submit(sum, result) for _, result in pairs])) == [3, 7]


def test_graph_partition_runs_only_on_dask_and_falls_back_to_task(executor):
    def raise_graph_error():
        raise GraphError

    partitions = [
        GraphPartition([1], lambda executor: executor.submit(list, ["from graph"])),
        GraphPartition([2], lambda executor: executor.submit(raise_graph_error)),
    ]
    expected = {1: 1 if executor.is_in_process else "from graph", 2: 2}
    assert collect_by_item(executor.map(make_task(), partitions)) == expected


def test_sink_gets_returned_result_again(executor):
    class ReturningSink:
        def __init__(self):
            self.pieces, self.add_count = [], 0

        def add(self, items, result):
            self.pieces.append((items, result))
            self.add_count += 1

        def poll(self, flush):
            return [self.pieces.pop()] if self.add_count == 1 and self.pieces else []

        def is_idle(self):
            return self.add_count > 1

    counts = []
    executor.map_to_sink(make_task(), [[1, 2]], sink := ReturningSink(), on_progress=counts.append)
    assert executor.gather([result for _, result in sink.pieces]) == [[1, 2]]
    assert (sink.add_count, sum(counts)) == (2, 2)


def test_in_process_executor_restores_callers_process():
    def get_state():
        return [library["num_threads"] for library in threadpool_info()], logging.getLogger("tifffile").level

    with threadpool_limits(2):
        expected, threads = get_state(), set(threading.enumerate())
        with open_in_process_executor() as executor:
            list(executor.map(make_task(), [[1]]))
            assert executor.submit(get_state).result() != expected
        assert get_state() == expected
    assert all(thread.daemon for thread in set(threading.enumerate()) - threads)
