"""Execute an extraction plan: update the store's rows and arrays, compute and write the features, and finalize."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...errors import Refused
from ...execution.executor import Executor
from ...execution.session import ClusterSession
from ...execution.tasks import is_worker_failure
from ...features.partitions import FINGERPRINT_OUTPUT, FileRows, PartitionResult
from ...features.pipeline import FeaturePipeline
from ...formatting import escape_control_characters, format_count, format_list
from ...images.fingerprint import compile_fingerprint_kernels
from ...progress import track_progress
from ..migrations import rechunk_descriptor
from ..probe import StoreProbe
from ..reader import Store
from ..recovery import RowRange, is_stripe_valid, repair_stale_writes
from ..schema import APPEARANCE, COLOUR_PROFILE, DONE, FAILED, FINGERPRINT, LANDMARKS, PENDING, STRIPE_ROWS
from ..storage import LeaseToken
from ..writer import StoreWriter, ignore_zarr_warnings, write_results
from .plan import ArrayAction, DescriptorTarget, ExtractionPlan, find_affected_rows
lazy from ...features.section_graph import iter_graph_partitions

# Finished partitions wait so that they can share a write: for a tenth of the run so far, within these seconds.
MIN_FLUSH_DELAY, MAX_FLUSH_DELAY = 0.5, 4.0
MAX_CONSECUTIVE_WRITE_FAILURES = 32
MAX_LISTED_FAILURES = 10


@dataclass
class Extraction:
    """The outcome of one run of `extract`. Each row that is present was kept, computed or failed."""

    rows: int
    kept: int = 0
    computed: int = 0
    failed: int = 0
    added: int = 0
    changed: int = 0
    moved: int = 0
    gone: int = 0
    images_per_second: float = 0.0
    seconds: dict[str, float] = field(default_factory=dict)  # "total", and each stage summed over the workers
    failures: dict[str, str] = field(default_factory=dict)  # the reason, by id
    trace: list[str] = field(default_factory=list)  # the traceback of the first unexpected error in a descriptor

    def __str__(self) -> str:
        return "\n".join(map(escape_control_characters, self.lines()))

    def lines(self) -> list[str]:
        """Return the summary that the command prints."""
        lines = [f"{format_count(self.rows, 'row')}: {self.kept} kept, {self.computed} computed, {self.failed} failed."]
        if self.computed:
            lines[0] += f" {self.seconds['total']:.1f} s, {self.images_per_second:.1f} images a second."
        if self.changed or self.moved:
            lines.append(f"{self.changed} had changed, and {self.moved} had been renamed.")
        if self.gone:
            lines.append(f"Left out of results, as gone from the collection: {format_count(self.gone, 'row')}.")
        lines += [f"  {image}: {reason}" for image, reason in list(self.failures.items())[:MAX_LISTED_FAILURES]]
        return lines + (["The first error in a descriptor came from:", *self.trace] if self.trace else [])


def execute_plan(plan: ExtractionPlan, writer: StoreWriter, session: ClusterSession, timeout: float) -> PartitionResult:
    """Change the store as `plan` says, and return the run's `seconds` and `trace`."""
    if not (plan.pending_mask | plan.fingerprint_mask).any():
        _update_store(plan, writer)
        return PartitionResult()
    pipeline = FeaturePipeline({target.path: target.recorded for target in plan.targets}, plan.read_options)
    masks = plan.pending_masks | {FINGERPRINT_OUTPUT: plan.fingerprint_mask}
    needs_isolation = pipeline.has_custom_descriptor or _has_unfinished_rows(plan, writer)
    probe = StoreProbe.from_store(writer, writer.token)
    with ExitStack() as stack:
        # The store is updated while the workers start. Two threads would undo each other's warning filters.
        with ignore_zarr_warnings(), ThreadPoolExecutor(1) as background:
            update = background.submit(_update_store, plan, writer, should_rechunk=True)
            if not session.will_be_local:  # a batch queue can take an hour, and a storage error should not wait for it
                update.result()
            job = stack.enter_context(pipeline.open_job(plan.collection, session, masks, probe, needs_isolation))
            compile_fingerprint_kernels()  # before the workers start, so that they find them cached
            if not job.executor.is_in_process:
                session.wait_for_workers()
            update.result()
        partitions = job.partitions if job.executor.is_in_process else iter_graph_partitions(job, timeout)
        store = Store(writer.location, writer.header)
        sink = StoreSink(job.executor, partial(_write_batch, store, writer.token))
        with track_progress(job.row_count) as advance:

            def report_progress(image_count: int) -> None:
                if not job.executor.is_in_process:  # this process has logged its own
                    session.gpus.log_once(sink.totals.gpu_warnings)
                advance(image_count)

            job.executor.map_to_sink(job.task, partitions, sink, timeout=timeout, on_progress=report_progress)
            report_progress(0)  # the warnings of the last write
        repair_stale_writes(writer, partial(_check_stripes, job.executor, store))
    return sink.totals


def _has_unfinished_rows(plan: ExtractionPlan, store: Store) -> bool:
    """Return whether an earlier run left rows pending. One of them may have crashed it, so they need isolation."""
    rows = plan.changes.store_rows[plan.changes.store_rows < store.header.row_count]
    paths = (target.path for target in plan.targets if target.action is not ArrayAction.CREATE)
    return any((store.read_status_at(path)[rows] == PENDING).any() for path in paths)


def _check_stripes(executor: Executor, store: Store, stripes: Sequence[RowRange]) -> list[bool]:
    return executor.gather([executor.submit(partial(is_stripe_valid, store, stripe)) for stripe in stripes])


def _update_store(plan: ExtractionPlan, writer: StoreWriter, should_rechunk: bool = False) -> None:
    """Give the store its rows and arrays. With `should_rechunk`, also merge the tiny chunks of an old format."""
    _update_rows(plan, writer)
    for name, _, (descriptor, record, *_), action in plan.targets:
        if action is ArrayAction.UPDATE_RECORD:
            writer.update_record(name, record, np.flatnonzero(find_affected_rows(writer, name, record)))
        elif action is ArrayAction.CREATE:
            labels = descriptor.feature_names(), descriptor.feature_blocks(), descriptor.summary_blocks
            writer.add_descriptor(name, record, *labels)
    if any(target.action is ArrayAction.CREATE for target in plan.targets):
        writer.commit()
    for name, path, *_ in plan.targets:
        if should_rechunk and path == name and writer.has_undersized_chunks(name):
            rechunk_descriptor(writer, name)


def _update_rows(plan: ExtractionPlan, writer: StoreWriter) -> None:
    """Apply `plan.changes`. Features are invalidated first, so that a killed run detects the change again."""
    changes = plan.changes
    restored_rows = changes.updated_cells["present"][0]
    if writer.header.tiling_flags and any(map(len, (changes.appended_indices, changes.removed_rows, restored_rows))):
        writer.header.tiling_flags = ""  # until the last commit, a file may look unchanged but lack some of its tiles
        writer.commit()
    committed_header = repr(writer.header)
    writer.reset_rows(plan.invalidated_rows)
    writer.write_values("bytes", plan.outdated_missing_rows, -1)  # if such a file returns, it counts as changed
    for name in changes.new_columns:
        writer.add_column(name)
    for name, (rows, values) in changes.updated_cells.items():
        writer.write_values(name, rows, values)
    writer.write_values("present", changes.removed_rows, False)
    if len(changes.appended_indices):
        writer.append_rows(changes.table, changes.appended_indices)
    writer.header = replace(writer.header, **plan.header_fields)
    if repr(writer.header) != committed_header:
        writer.commit()


class _FinishedPartition(NamedTuple):
    files: Sequence[FileRows]
    result: Any  # a `PartitionResult`, or its future
    stripes: set[int]
    finish_time: float


class StoreSink:
    """A `ResultSink` that runs `write` on batches of results, with at most one task at a time on any stripe."""

    def __init__(self, executor: Executor, write: Callable[..., PartitionResult]) -> None:
        self.executor, self.write = executor, write
        self.queue: list[_FinishedPartition] = []
        self.active_writes: dict[Any, list[_FinishedPartition]] = {}  # by future
        self.totals, self.failure_count, self.start_time = PartitionResult(), 0, time.monotonic()

    def add(self, files: Sequence[FileRows], result: Any, /) -> None:
        stripes = {row.row_index // STRIPE_ROWS for file in files for row in file.rows}
        self.queue.append(_FinishedPartition(files, result, stripes, time.monotonic()))

    def is_idle(self) -> bool:
        return not self.queue and not self.active_writes

    def poll(self, flush: bool) -> list[tuple[Sequence[FileRows], Any]]:
        lost = []
        for future in [future for future in self.active_writes if future.done()]:
            batch = self.active_writes.pop(future)
            try:
                self.totals.merge(future.result())
                self.failure_count = 0
            except Exception as error:  # from the write itself, or from a partition that had to be recomputed
                self.failure_count += 1
                if not is_worker_failure(error) or self.failure_count > MAX_CONSECUTIVE_WRITE_FAILURES:
                    raise
                lost += [(partition.files, partition.result) for partition in batch]
        now = time.monotonic()
        flush_delay = min(max((now - self.start_time) / 10, MIN_FLUSH_DELAY), MAX_FLUSH_DELAY)
        self._submit_writes(now if flush else now - flush_delay)
        return lost

    def _submit_writes(self, cutoff_time: float) -> None:
        """Write each partition that finished by `cutoff_time`, together with all others on its stripes."""
        locked = {stripe for batch in self.active_writes.values() for _, _, stripes, _ in batch for stripe in stripes}
        for _, _, stripes, finish_time in list(self.queue):
            if finish_time <= cutoff_time and not stripes & locked:
                batch = [partition for partition in self.queue if partition.stripes <= stripes]
                self.queue = [partition for partition in self.queue if not partition.stripes <= stripes]
                future = self.executor.submit(self.write, *(partition.result for partition in batch), priority=1)
                self.active_writes[future] = batch
                locked |= stripes


def _write_batch(store: Store, token: LeaseToken, *results: PartitionResult) -> PartitionResult:
    """Write `results` to `store`, and return their `seconds`, `trace` and `gpu_warnings`."""
    start_time, merged = time.monotonic(), PartitionResult()
    for result in results:
        merged.merge(result)
    for row, sketch in merged.sketches.items():
        arrays = zip((FINGERPRINT, APPEARANCE, LANDMARKS, COLOUR_PROFILE), sketch, strict=True)
        merged.image_metadata[row] = merged.image_metadata[row] | dict(arrays)
    write_results(store, token, merged.image_metadata, merged.features, merged.errors)
    merged.seconds["writing"] = time.monotonic() - start_time
    return PartitionResult(trace=merged.trace, gpu_warnings=merged.gpu_warnings, seconds=merged.seconds)


def finalize_extraction(
    plan: ExtractionPlan, writer: StoreWriter, totals: PartitionResult, total_seconds: float
) -> Extraction:
    """Promote complete replacements, and record and return the summary. Counts come from the store, not the tasks."""
    changes, rows, was_pending = plan.changes, plan.changes.store_rows, plan.pending_mask
    statuses = np.array([writer.read_status_at(target.path)[rows] for target in plan.targets])
    if pending_count := int((statuses == PENDING).any(axis=0).sum()):
        unwritten = format_count(pending_count, "row")
        raise Refused(f"{writer.location} does not show {unwritten} that this run wrote. Run it again.")
    failures: dict[str, str] = {}
    for target, status in zip(plan.targets, statuses, strict=True):
        if len(failed_rows := rows[status == FAILED]):
            reasons = writer.read_errors_at(target.path)[failed_rows]
            failures |= zip(writer.read_column("image")[failed_rows], reasons, strict=True)
    is_done = (statuses == DONE).all(axis=0)
    computed_count = int((is_done & was_pending).sum())
    extraction = Extraction(
        rows=len(rows),
        kept=int(is_done.sum()) - computed_count,
        computed=computed_count,
        failed=len(failures),
        added=len(changes.appended_indices),
        changed=len(changes.changed_rows),
        moved=changes.renamed_count,
        gone=len(changes.missing_rows),
        images_per_second=computed_count / total_seconds,
        seconds={**totals.seconds, "total": total_seconds},
        failures=failures,
        trace=totals.trace,
    )
    for target in plan.targets:
        if target.path != target.name:
            _switch_to_replacement(writer, target, rows)
    if was_pending.any():
        writer.write_run_summary(extraction)
    return extraction


def _switch_to_replacement(writer: StoreWriter, replacement: DescriptorTarget, rows: np.ndarray) -> None:
    """Replace the old features if each of their `rows` has new ones or has failed permanently, or raise `Refused`."""
    name, path, *_ = replacement
    has_old, has_new = writer.read_status(name)[rows] == DONE, writer.read_status_at(path)[rows] == DONE
    is_retryable = writer.read_pending_mask(path, retry_failed=False)[rows]
    if (has_old & is_retryable).any() or (has_old.any() and not has_new.any()):
        missing = rows[has_old & ~has_new]
        raise Refused(
            f'The old "{name}" is kept, because the new one lacks {format_list(writer.read_column("image")[missing])}: '
            f"{writer.read_errors_at(path)[missing[0]]}. Fix that, then rerun with --retry-failed."
        )
    writer.promote_staged(name)
