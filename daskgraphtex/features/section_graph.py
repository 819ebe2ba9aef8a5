"""Distribute the sections of one very large TIFF over all workers, for the descriptors whose sums add.

    layouts ─┬─ first pass × shards ─ totals ─ second pass × shards ─ totals ─┬─ result
             └─ the ordinary task: hash, fingerprint, other descriptors ──────┘

No step here fails a row. After any error, one worker describes the whole file and handles the error as usual.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, takewhile
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
lazy from distributed import Reschedule

from ..datasets.listing import stat_file
from ..descriptors import sections
from ..descriptors.base import is_built_in
from ..descriptors.sections import SectionedDescriptor, SectionLayout
from ..execution.executor import Executor
from ..execution.tasks import GraphError, GraphPartition, ImageTimeoutError, Watchdog, run_with_watchdog
from ..images.image import Picture
from ..images.readers.tiff import TIFF_SIGNATURES
from ..images.source import ImageSource, open_unhashed, read_signature
from ..io.archives import find_archive
from ..io.storage import is_http
from .partitions import DECODE_SECONDS_PER_PIXEL, FileRows, PartitionResult
from .pipeline import DescribeJob, DescribeTask

SHARDS_PER_THREAD = 2  # few, as each reopens the file, which can mean reading all of it or of its mask
type ViewKey = tuple[str, int]  # a descriptor's name, and the index of one of its views


class PassSums(NamedTuple):
    """The sums that some tasks of one pass computed, and their run time."""

    sums: dict[tuple[ViewKey, int], Any]  # by view and first row
    seconds: float


def iter_graph_partitions(job: DescribeJob, timeout: float) -> Iterator[list[FileRows]]:
    """Yield the partitions of `job`, with a `GraphPartition` for each file that would leave other workers idle.

    Such a file takes over half of one thread's share of `job.seconds`. Many large files keep all workers busy anyway.
    Its sections run on the CPU even if there is a GPU, for which one worker would decode it twice and then verify it.
    """
    for partition in job.partitions:
        remaining = []
        for file in partition:
            descriptors = _select_sectioned_descriptors(file, job.task)
            thread_count = job.executor.count_threads() if descriptors else 1
            if thread_count > 1 and file.seconds > job.seconds / (2 * thread_count):
                yield GraphPartition([file], partial(_submit_graph, file, job.task, descriptors, timeout))
            else:
                remaining.append(file)
        if remaining:
            yield remaining


def _select_sectioned_descriptors(file: FileRows, task: DescribeTask) -> dict[str, SectionedDescriptor]:
    """Return the descriptors that would describe `file` in sections, as far as its estimated run time tells."""
    if file.seconds < DECODE_SECONDS_PER_PIXEL * sections.MAX_UNSECTIONED_PIXELS or any(task.tiling):
        return {}
    if task.pipeline.read_options.volumes:
        return {}
    descriptors, min_seconds = dict[str, SectionedDescriptor](), 0.0
    for name, recorded in task.pipeline.descriptors.items():
        descriptor = recorded.descriptor  # a user's subclass may compute something else than the passes
        is_pending = name in file.rows[0].outputs
        if is_pending and isinstance(descriptor, SectionedDescriptor) and is_built_in(type(descriptor)):
            descriptors[name] = descriptor
            min_seconds += recorded.estimate_seconds(sections.MAX_UNSECTIONED_PIXELS)
    is_seekable = not any(find_archive(path) or is_http(path) for path in file.source[:2])
    return descriptors if is_seekable and file.seconds > min_seconds else {}


def _submit_graph(
    file: FileRows, task: DescribeTask, descriptors: dict[str, SectionedDescriptor], timeout: float, executor: Executor
) -> Any:
    """Return the future of the `PartitionResult` of `file`. It raises `GraphError` if any step failed."""
    workers = executor.list_worker_slots() or [""]
    max_pixel_count = file.seconds / DECODE_SECONDS_PER_PIXEL
    for name, recorded in task.pipeline.descriptors.items():
        if name in descriptors and recorded.gpus:  # the timeouts must allow for the CPU
            file = file._replace(seconds=file.seconds + recorded.descriptor.estimate_seconds(max_pixel_count))
    graph = SectionGraph(
        file, task, descriptors, timeout, _read_file_stats(file.source), SHARDS_PER_THREAD * len(workers)
    )

    def submit_step(step: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return executor.submit(partial(graph.run_step, step), *arguments, **options)

    def submit_pass(*inputs: Any) -> Any:
        # Without explicit workers, Dask would run every shard on the worker that holds the inputs.
        shard_workers = enumerate(workers * SHARDS_PER_THREAD)
        shards = [submit_step(SectionGraph.sum_shard, index, *inputs, worker=worker) for index, worker in shard_workers]
        return submit_step(SectionGraph.add_shards, *shards)

    layouts = submit_step(SectionGraph.compute_layouts)
    remainder = submit_step(SectionGraph.describe_remainder, layouts, worker=workers[-1], priority=1)
    first_totals = submit_pass(layouts)
    result = submit_step(SectionGraph.merge_results, remainder, first_totals, submit_pass(layouts, first_totals))
    return executor.submit(_raise_if_error, result)


@dataclass(frozen=True)
class SectionGraph:
    """The steps that describe one `file` in sections."""

    file: FileRows
    task: DescribeTask
    descriptors: dict[str, SectionedDescriptor]
    timeout: float
    file_stats: list[Any]  # from before any step opened the file
    shard_count: int  # the tasks of each pass

    def run_step(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """Return `step(self, watchdog, *arguments)`, or a `GraphError` if it fails or the file has changed.

        The error is returned and not raised, so that the last step waits for all others and learns where they hung.
        """
        if errors := [argument for argument in arguments if isinstance(argument, GraphError)]:
            return GraphError(*{worker for error in errors for worker in error.args})
        try:
            self.task.prepare()
            watchdog = Watchdog(timeout=self.timeout)
            watchdog.start_step([0], self.file.seconds / self.shard_count, self.file.source.size)
            result = run_with_watchdog(partial(step, self, watchdog, *arguments), watchdog)
        except Reschedule:
            raise
        except Exception as error:
            return GraphError(*error.args[:1]) if isinstance(error, ImageTimeoutError) else GraphError()
        return result if _read_file_stats(self.file.source) == self.file_stats else GraphError()

    def compute_layouts(self, _: Watchdog) -> dict[ViewKey, SectionLayout]:
        """Return the sections of each view. Only a TIFF can be read in parts."""
        if not self.file_stats or read_signature(self.file.source)[:4] not in TIFF_SIGNATURES:
            raise GraphError
        with self._open_views() as views:
            if not all(map(sections.has_sections, views.values())):
                raise GraphError
            return {key: SectionLayout.from_view(self.descriptors[key[0]], view) for key, view in views.items()}

    def describe_remainder(self, watchdog: Watchdog, layouts: dict[ViewKey, SectionLayout]) -> PartitionResult:
        """Compute all other outputs. This waits for `layouts`, so as not to decode a file that has no sections."""
        return replace(self.task, skipped_names=tuple(self.descriptors)).run([self.file], watchdog)

    def sum_shard(
        self, watchdog: Watchdog, index: int, layouts: dict[ViewKey, SectionLayout], first: PassSums | None = None
    ) -> PassSums:
        """Sum the sections of the shard at `index`: for the first pass, or given its totals `first`, for the second."""
        shard = [(key, rows) for key, layout in layouts.items() for rows in layout.cores][index :: self.shard_count]
        start_time, sums = time.monotonic(), {}
        if shard:
            with self._open_views() as views:
                for key, rows in takewhile(lambda _: not watchdog.is_cancelled, shard):
                    descriptor, totals = self.descriptors[key[0]], first.sums[key, 0] if first else None
                    sums[key, rows.start] = layouts[key].compute_sums(descriptor, views[key], rows, totals)
        return PassSums(sums, time.monotonic() - start_time)

    def add_shards(self, _: Watchdog, *shards: PassSums) -> PassSums:
        """Return the totals of each view, as the sums of one section that starts at row 0."""
        sums = {position: value for shard in shards for position, value in shard.sums.items()}
        by_view = groupby(sorted(sums), itemgetter(0))
        totals = {(key, 0): sections.add_sums(sums[position] for position in positions) for key, positions in by_view}
        return PassSums(totals, sum(shard.seconds for shard in shards))

    def merge_results(
        self, _: Watchdog, remainder: PartitionResult, first: PassSums, second: PassSums
    ) -> PartitionResult:
        """Return `remainder` with the features of the sectioned descriptors, unless it has failed the row."""
        result, row_index = deepcopy(remainder), self.file.rows[0].row_index
        for name, descriptor in self.descriptors.items():
            totals = ((sums, second.sums[position]) for position, sums in first.sums.items() if position[0][0] == name)
            if row_index not in result.errors[name]:
                features = sections.compute_mean_features(descriptor, totals)
                result.add_features(name, row_index, features.astype(np.float32))
        result.seconds["computing"] += first.seconds + second.seconds
        return result

    @contextmanager
    def _open_views(self) -> Iterator[dict[ViewKey, Picture]]:
        options = {name: group_options for group_options, names in self.task.pipeline.read_groups for name in names}
        with open_unhashed(self.file.source) as content:
            yield {
                (name, index): view
                for name, descriptor in self.descriptors.items()
                for index, view in enumerate(descriptor.get_views(content.read_picture(options[name])))
            }


def _raise_if_error(result: PartitionResult | GraphError) -> PartitionResult:
    if isinstance(result, GraphError):
        raise result
    return result


def _read_file_stats(source: ImageSource) -> list[Any]:
    """Return values that change when the file or its mask does, or [] on an error, which the ordinary task records."""
    with suppress(Exception):
        return [stat_file(path) for path in source[:2] if path]
    return []
