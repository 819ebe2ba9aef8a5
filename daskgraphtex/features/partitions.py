"""Partitions: the files and rows that one task describes, sized by estimated run time, and the task's result."""

import math
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..config.options import ReadOptions
from ..datasets.collection import Collection, iter_sources, mark_first_rows, sample_indices
from ..descriptors.base import RecordedDescriptor
from ..errors import BadImage, IncompatibleImageError, TransientReadError
from ..execution.executor import open_executor
from ..execution.session import ClusterSession
from ..images.source import ImageSource, map_in_threads, read_shape
from ..images.volume_source import count_voxels
from ..io.storage import is_url

# Long enough that the scheduler's overhead is negligible, and short enough that a killed run loses little.
MIN_PARTITION_SECONDS, MAX_PARTITION_SECONDS = 0.2, 10.0
TARGET_PARTITION_COUNT = 256
MAX_CHECK_SHARE, MIN_CHECKED_PARTITION_COUNT = 1 / 16, 32  # partitions grow until verifying a GPU takes that share
ALIGNMENT_ROWS = 2048  # partitions end at multiples of this, a store's stripe, so that few writes conflict
MIN_REMOTE_BLOCK_ROWS = 256  # of a slide's tiles in one task; with fewer, many tiles of the file are fetched twice
SECONDS_PER_ROW, DECODE_SECONDS_PER_PIXEL = 1e-4, 1e-8
SHAPE_SAMPLE_SIZE = 9  # files whose headers are read to estimate the pixel counts of all
ROW_BATCH_SIZE = 8192  # rows that are converted to Python objects at a time
SCAN_SECONDS_PER_FILE, SCAN_SECONDS_PER_BYTE = 2.5e-4, 5 / 2**28  # of hashing a file, or of finding its tiles
MAX_FILES_PER_SCAN_TASK = 500
FINGERPRINT_OUTPUT, TRANSFORM_COLUMN = "_fingerprint", "_transform"  # no user's name for either starts with "_"


class Row(NamedTuple):
    """One row to compute."""

    row_index: int  # in the store, or in the collection if there is no store
    tile: str
    outputs: tuple[str, ...]  # the names of the descriptors to compute, and FINGERPRINT_OUTPUT if that is needed
    transform: str = ""  # an augmentation or a perturbation that is applied first


class FileRows(NamedTuple):
    """One file, and the rows to compute from it. A partition is a list of these."""

    source: ImageSource
    rows: list[Row]
    seconds: float = 0  # estimated


@dataclass
class PartitionResult:
    """The features and failures of one partition. Integer keys are `Row.row_index`, and the others descriptors."""

    features: dict[str, dict[int, np.ndarray]] = field(default_factory=partial(defaultdict, dict))
    errors: dict[str, dict[int, str]] = field(default_factory=partial(defaultdict, dict))
    image_metadata: dict[int, dict[str, Any]] = field(default_factory=dict)  # a store's METADATA_COLUMNS
    # The bytes of a file's fingerprint, appearance and landmarks, and the CRC-32 of its ICC profile.
    sketches: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray, int]] = field(default_factory=dict)
    incompatible_rows: set[int] = field(default_factory=set)  # rows that do not meet a model's input requirements
    trace: list[str] = field(default_factory=list)  # the traceback of the first unexpected error in a descriptor
    gpu_warnings: list[str] = field(default_factory=list)  # why its worker has fallen back to the CPU
    seconds: dict[str, float] = field(default_factory=partial(defaultdict, float))  # by stage

    def add_features(self, name: str, row_index: int, features: np.ndarray) -> None:
        """Record the `features` of one row for the descriptor `name`, or a failure if they are not finite."""
        if np.isfinite(features).all():
            self.features[name][row_index] = features
        else:
            self.errors[name][row_index] = "the features hold NaN or infinity"

    def add_error(self, name: str, row_index: int, error: Exception) -> None:
        """Record that the descriptor `name` raised `error` for one row, and the traceback if it is unexpected."""
        self.errors[name][row_index] = format_failure_reason(error, "cannot be described")
        if not isinstance(error, BadImage | MemoryError) and not self.trace:
            self.trace = _format_traceback(error)
        error.__traceback__ = None  # its frames hold the pixels, in a reference cycle

    def fail_rows(self, rows: Iterable[Row], error: Exception) -> None:
        """Record `error` as the failure of every descriptor that `rows` need."""
        reason = format_failure_reason(error)
        for row in rows:
            for name in {*row.outputs} - {FINGERPRINT_OUTPUT}:
                self.errors[name][row.row_index] = reason
            if isinstance(error, IncompatibleImageError):
                self.incompatible_rows.add(row.row_index)

    def merge(self, other: PartitionResult) -> None:
        """Add all that a store records of `other` to this result, and keep the first `trace`."""
        for name in {*other.features, *other.errors}:
            self.features[name] |= other.features.get(name, {})
            self.errors[name] |= other.errors.get(name, {})
        self.image_metadata |= other.image_metadata
        self.sketches |= other.sketches
        self.trace = self.trace or other.trace
        self.gpu_warnings = list(dict.fromkeys(self.gpu_warnings + other.gpu_warnings))
        for stage, seconds in other.seconds.items():
            self.seconds[stage] += seconds


def format_failure_reason(error: Exception, default_reason: str = "truncated or corrupt file") -> str:
    """Return the message that is recorded for a row that failed with `error`."""
    if isinstance(error, BadImage):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, OSError) and error.errno:  # caused by the system and not by the file's content
        return str(TransientReadError(error.strerror or str(error)[:200]))
    return f"{default_reason} ({type(error).__name__}: {str(error)[:200]})"


def _format_traceback(error: Exception) -> list[str]:
    """Return the lines of the traceback of `error` below `describe_batch` and `RecordedDescriptor.describe`."""
    frames = [  # code that was pickled by value knows its file only through its module's globals
        (frame.f_globals.get("__file__") or frame.f_code.co_filename, line, frame.f_code.co_name, None)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return "".join(traceback.StackSummary.from_list(frames[2:]).format()).splitlines()


def estimate_pixel_counts(collection: Collection, read_options: ReadOptions) -> np.ndarray:
    """Estimate the pixel count of each row, by interpolating between the file sizes of a sample of headers."""
    rows, (tiles, tile_size, tile_shape, regions, _) = collection.rows, collection.tiling
    if read_options.volumes and tile_size:
        return np.full(len(rows), 3.0 * tile_size**3)
    if (tile_shape or tile_size) and not read_options.volumes:
        return np.full(len(rows), math.prod(tile_shape or (tile_size or 0,) * 2), float)
    file_sizes = rows["bytes"].to_numpy(float)
    sample = np.argsort(file_sizes)[sample_indices(len(rows), SHAPE_SAMPLE_SIZE)]
    sources = [source for source, _ in iter_sources(collection.root, rows.iloc[sample])]
    if read_options.volumes:  # each voxel is in three planes
        sample_counts = 3.0 * np.array(map_in_threads(partial(count_voxels, options=read_options), sources))
    else:
        read_sample_shape = partial(read_shape, page=read_options.page, options=read_options)
        sample_counts = np.prod(map_in_threads(read_sample_shape, sources), axis=1, dtype=float)
    pixel_counts = file_sizes + 1
    if (is_readable := sample_counts > 0).any():
        pixel_counts = np.interp(file_sizes, file_sizes[sample][is_readable], sample_counts[is_readable])
    if regions or tile_shape:
        file_indices = np.cumsum(mark_first_rows(rows))
        return pixel_counts / np.bincount(file_indices)[file_indices]
    return pixel_counts / np.prod(tiles or 1)


def estimate_row_seconds(
    descriptors: Mapping[str, RecordedDescriptor], pixel_counts: np.ndarray, pending_masks: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Estimate the run time of each row, given a mask of the rows that each of `descriptors` must compute."""
    seconds = DECODE_SECONDS_PER_PIXEL * pixel_counts + SECONDS_PER_ROW
    for name, recorded in descriptors.items():
        seconds += pending_masks[name] * recorded.estimate_seconds(pixel_counts)
    return seconds


def split_partitions(
    collection: Collection,
    row_seconds: np.ndarray,
    pending_masks: Mapping[str, np.ndarray],
    batch_size: int = 1,
    check_seconds: float = 0,
) -> Iterator[list[FileRows]]:
    """Lazily split the pending rows into partitions of about equal run time, whatever the number of workers.

    Parameters
    ----------
    collection : the index of its rows gives `Row.row_index`, and any column TRANSFORM_COLUMN gives `Row.transform`.
    row_seconds : the estimated run time of each row.
    pending_masks : for each of `Row.outputs`, a mask of the rows that need it.
    batch_size : a partition's row count is a multiple of this, unless it reaches `MAX_PARTITION_SECONDS`.
    check_seconds : the time that each partition spends on verifying a GPU.
    """
    rows = collection.rows.assign(_outputs=_list_outputs(pending_masks), _seconds=row_seconds)
    order = np.argsort(rows.index.to_numpy())
    order = order[np.any(list(pending_masks.values()), axis=0)[order]]
    total_seconds = row_seconds[order].sum()
    checked_target = min(check_seconds / MAX_CHECK_SHARE, total_seconds / MIN_CHECKED_PARTITION_COUNT)
    target = max(total_seconds / TARGET_PARTITION_COUNT, checked_target, MIN_PARTITION_SECONDS)
    block_rows = (
        _choose_block_rows(float(row_seconds.max()), target, is_url(collection.root)) if collection.has_slides else None
    )
    all_files = _group_by_file(collection.root, rows, order, block_rows)
    for _, files in groupby(all_files, lambda file: file.rows[0].row_index // ALIGNMENT_ROWS):
        partition, seconds, row_count = list[FileRows](), 0.0, 0
        for file in files:
            if seconds >= MAX_PARTITION_SECONDS or (seconds >= target and row_count % batch_size == 0):
                yield partition
                partition, seconds, row_count = [], 0.0, 0
            partition.append(file)
            seconds, row_count = seconds + file.seconds, row_count + len(file.rows)
        yield partition


def _choose_block_rows(row_seconds: float, target_seconds: float, is_remote: bool) -> int:
    """Return the number of a slide's tiles that one task describes. It is a power of two, so it divides a stripe."""
    min_rows = MIN_REMOTE_BLOCK_ROWS if is_remote else 1
    row_count = min(max(target_seconds / row_seconds, min_rows), MAX_PARTITION_SECONDS / row_seconds)
    return min(2 ** math.ceil(math.log2(max(row_count, 1))), ALIGNMENT_ROWS)


def _list_outputs(pending_masks: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return an object array with `Row.outputs` for each row. Equal tuples are shared, to save time and memory."""
    codes = reduce(lambda codes, mask: pd.factorize(2 * codes + mask)[0], pending_masks.values(), np.zeros(1, np.intp))
    first_rows = np.unique(codes, return_index=True)[1]
    outputs = (tuple(name for name, mask in pending_masks.items() if mask[row]) for row in first_rows)
    return np.fromiter(outputs, object)[codes]


def _group_by_file(root: str, rows: pd.DataFrame, order: np.ndarray, block_rows: int | None) -> Iterator[FileRows]:
    """Group the rows at the positions `order` by file, so that it is decoded once, unless that is too long a task.

    Slides are decoded by region, so with `block_rows` a file is also split at each multiple of that row index.
    """

    def iter_rows() -> Iterator[tuple[ImageSource, Row, float]]:
        for start in range(0, len(order), ROW_BATCH_SIZE):
            batch = rows.iloc[order[start : start + ROW_BATCH_SIZE]]
            transforms = batch[TRANSFORM_COLUMN].tolist() if TRANSFORM_COLUMN in batch else [""] * len(batch)
            columns = batch.index, batch["_outputs"].tolist(), transforms, batch["_seconds"].tolist()
            records = zip(iter_sources(root, batch), *columns, strict=True)
            for (source, tile), row_index, outputs, transform, seconds in records:
                yield source, Row(row_index, tile, outputs, transform), seconds

    def get_key(record: tuple[ImageSource, Row, float]) -> tuple[ImageSource, int]:
        return record[0], record[1].row_index // block_rows if block_rows else 0

    for (source, _), records in groupby(iter_rows(), get_key):
        file_rows, file_seconds = list[Row](), 0.0
        for _, row, seconds in records:
            if file_seconds > 3 * MAX_PARTITION_SECONDS:
                yield FileRows(source, file_rows, file_seconds)
                file_rows, file_seconds = [], 0.0
            file_rows.append(row)
            file_seconds += seconds
        yield FileRows(source, file_rows, file_seconds)


def map_files[T](
    session: ClusterSession, function: Callable[[ImageSource], T], sources: Sequence[ImageSource]
) -> list[T]:
    """Call `function` once for each distinct file in `sources`. With `session` bound, this is a `FileMapper`."""
    distinct = list(dict.fromkeys(sources))
    seconds = max(SCAN_SECONDS_PER_FILE * len(distinct), SCAN_SECONDS_PER_BYTE * sum(file.size for file in distinct))
    with open_executor(session, seconds if len(distinct) > 1 else 0, is_auxiliary=True) as executor:
        if executor.is_in_process:  # reads wait for storage, so they need more threads than there are CPUs
            return map_in_threads(function, sources)
        step = min(MAX_FILES_PER_SCAN_TASK, len(distinct) // 64 + 1)
        # A partial hides its files from Dask, which would search a list argument for tasks.
        tasks = (partial(_map_serially, function, distinct[i : i + step]) for i in range(0, len(distinct), step))
        batches = executor.gather([executor.submit(task) for task in tasks])
    results = dict(zip(distinct, chain.from_iterable(batches), strict=True))
    return [results[source] for source in sources]


def _map_serially[T](function: Callable[[ImageSource], T], sources: Sequence[ImageSource]) -> list[T]:
    """Apply `function` to one file at a time, as each may need much memory."""
    return list(map(function, sources))
