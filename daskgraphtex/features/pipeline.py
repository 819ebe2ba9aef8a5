"""`FeaturePipeline`: the one path from an image to its features, for files, arrays and windows.

For files, a bad image is a result and not an exception, so that a run continues past it.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, islice
from math import prod
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import pandas as pd

from ..config.options import EACH_BAND, ReadOptions
from ..datasets.collection import Collection
from ..descriptors import base
from ..descriptors.base import RecordedDescriptor
from ..descriptors.gpu import GpuVerifier, take_group
from ..descriptors.record import ASSUMED_SIZE_KEY, check_same_dimensions, parse_read_options
from ..errors import BadImage, EmptyMaskError, IncompatibleImageError, Refused, TransientReadError
from ..execution.executor import Executor, open_executor
from ..execution.requirements import SharedStore, build_requirements
from ..execution.session import ClusterSession
from ..execution.tasks import MapTask, Watchdog
from ..images import fingerprint
from ..images.arrays import InMemorySource
from ..images.image import Picture
from ..images.requirements import InputRequirements
from ..images.source import ImageSource
from ..images.tiling import Tiling
from ..images.transforms import transform_picture
from ..progress import log_info, track_progress
from . import partitions
from .partitions import DECODE_SECONDS_PER_PIXEL, FINGERPRINT_OUTPUT, FileRows, PartitionResult, Row
from .selection import SelectedFeatures
from .sketches import SketchCollector
from .sources import close_idle_sources, describe_geometry, list_array_tiles, open_sources, release_source

MAX_BATCH_PIXELS = 2**26  # of the pictures that wait for a descriptor that takes batches
# Small pictures are read together and then described together, as each stage evicts the other from the CPU's caches.
MAX_QUEUED_PICTURES, MAX_QUEUED_BYTES = 32, 2**21
ARRAYS_PER_PARTITION = 256
type Postprocess[T] = Callable[[PartitionResult], T]


@dataclass(frozen=True, eq=False)
class FeaturePipeline:
    """How images become features: how they are read, which descriptors compute them, and which features are kept.

    Attributes
    ----------
    descriptors : by name, or in an extraction by the path of their arrays in the store.
    read_options : those of the first descriptor. The others differ from it as their records do.
    parts : the selected features. By default all of them.
    input_requirements : of the model that the features are for.
    has_size_override : whether `read_options.pixel_size` is the caller's, in place of the recorded one.
    """

    descriptors: Mapping[str, RecordedDescriptor]
    read_options: ReadOptions
    parts: Sequence[SelectedFeatures] = ()
    input_requirements: InputRequirements | None = None
    has_size_override: bool = False

    @classmethod
    def from_selection(
        cls, parts: Sequence[SelectedFeatures], trusted_paths: Sequence[str] = (), float_white: float | None = None
    ) -> FeaturePipeline:
        """Rebuild the descriptors of `parts` from their records.

        A user's descriptor is imported only if it is in `trusted_paths`, so that a file alone cannot run code.
        """
        descriptors, reindexed_parts = {}, []
        for part in parts:
            kind = part.record["descriptor"]
            if kind not in (*base.BUILT_IN_DESCRIPTORS, *trusted_paths) and not base.get_loaded_class(kind):
                raise Refused(f"These features need the code of {kind}. If you trust it, add -d {kind}.")
            descriptor = base.rebuild_descriptor(part.record)
            names = descriptor.feature_names()
            descriptors[part.name] = RecordedDescriptor(descriptor, part.record, len(names))
            reindexed_parts.append(part.reindex(names))
        return cls(descriptors, replace(parse_read_options(parts[0].record), float_white=float_white), reindexed_parts)

    @property
    def batch_size(self) -> int:
        return max(recorded.batch_size for recorded in self.descriptors.values())

    @property
    def has_custom_descriptor(self) -> bool:
        """Whether it runs a user's code, which may crash its process."""
        return not all(base.is_built_in(type(recorded.descriptor)) for recorded in self.descriptors.values())

    @cached_property
    def given_pixel_size(self) -> float | None:
        """The pixel size in metres that the user gave for files that state none."""
        return None if self._is_size_assumed and not self.has_size_override else self.read_options.pixel_size_metres

    @property
    def _is_size_assumed(self) -> bool:
        return ASSUMED_SIZE_KEY in next(iter(self.descriptors.values())).record

    @cached_property
    def read_groups(self) -> list[tuple[ReadOptions, set[str]]]:
        """Each distinct way to read a file, such as one band, with the `Row.outputs` that need it."""
        groups = {repr(self.read_options.to_dict()): (self.read_options, {FINGERPRINT_OUTPUT})}
        for name, differences in self._read_differences.items():
            options = replace(self.read_options, **differences)
            groups.setdefault(repr(options.to_dict()), (options, set()))[1].add(name)
        return list(groups.values())

    @cached_property
    def _read_differences(self) -> dict[str, dict[str, Any]]:
        """For each descriptor, the read options in which its record differs from the first descriptor's."""
        options = {name: parse_read_options(recorded.record).to_dict() for name, recorded in self.descriptors.items()}
        first = next(iter(options.values()))
        return {name: {key: row[key] for key in first if row[key] != first[key]} for name, row in options.items()}

    def override_read_options(self, overrides: ReadOptions) -> FeaturePipeline:
        """Return a pipeline in which the values that are set in `overrides` replace the recorded ones."""
        values = {key: value for key, value in overrides.to_dict().items() if value not in (None, EACH_BAND)}
        if self._is_size_assumed and overrides.resolution:
            values.setdefault("pixel_size", None)  # it stood for the recorded resolution
        check_same_dimensions(self.read_options, overrides)
        if conflicts := [key for keys in self._read_differences.values() for key in keys if key in values]:
            raise Refused(f"These descriptors were each read with their own --{conflicts[0]}. Leave it out.")
        return replace(
            self, read_options=replace(self.read_options, **values), has_size_override=bool(overrides.pixel_size)
        )

    def assign_devices(
        self, session: ClusterSession, pixel_counts: Any, repeat_count: float = 1, in_process: bool = False
    ) -> FeaturePipeline:
        """Return a pipeline that uses a GPU where that is faster for `repeat_count` times these `pixel_counts`."""
        counts = dict.fromkeys(self.descriptors, np.empty(0) if self.read_options.volumes else pixel_counts)
        descriptors = session.gpus.assign_devices(self.descriptors, counts, repeat_count, in_process)
        return replace(self, descriptors=descriptors)

    def load_descriptors(self) -> list[str]:
        """Load the descriptors in this process, and return any GPU warnings. An error stops the whole run."""
        for name, recorded in self.descriptors.items():
            try:
                provenance = recorded.load()
            except Refused:
                raise
            except Exception as error:
                raise Refused(f'A worker cannot load "{name}": {type(error).__name__}: {error}') from error
            if any(recorded.record[key] != value for key, value in provenance.items()):
                raise Refused(f'A worker has other weights for "{name}" than this client. Use one file everywhere.')
        return self.get_gpu_warnings()

    def get_gpu_warnings(self) -> list[str]:
        """Return the reasons why this process has fallen back to the CPU."""
        clients = filter(None, (recorded.gpus for recorded in self.descriptors.values()))
        return [warning for client in clients for warning in client.get_warnings()]

    def create_verifiers(self) -> dict[str, GpuVerifier]:
        """Return a new verifier for each descriptor that has a GPU."""
        pairs = self.descriptors.items()
        return {name: GpuVerifier(recorded.gpus, recorded.descriptor) for name, recorded in pairs if recorded.gpus}

    def describe_batch(
        self, name: str, pictures: Sequence[Picture], verifier: GpuVerifier | None = None
    ) -> Sequence[np.ndarray | Exception]:
        """Return the features of each picture for the descriptor `name`, or the exception that the picture caused.

        A batch that fails is retried picture by picture. `Refused` is not caused by a picture, and propagates.
        """
        try:
            return list(self.descriptors[name].describe(pictures, verifier))
        except Refused:
            raise
        except Exception as error:
            if len(pictures) == 1:
                return [error]
        return [self.describe_batch(name, [picture], verifier)[0] for picture in pictures]

    def iter_features(self, pictures: Iterable[Picture]) -> Iterator[np.ndarray]:
        """Yield the selected features of each picture. An empty mask gives NaN, and any other error is raised."""
        remaining, has_gpu = iter(pictures), any(recorded.gpus for recorded in self.descriptors.values())
        while group := take_group(remaining) if has_gpu else list(islice(remaining, self.batch_size)):
            matrices, verifiers = {}, self.create_verifiers()
            for name in self.descriptors:
                matrices[name] = self._compute_matrix(name, group, verifiers.get(name))
                if name in verifiers and not verifiers[name].verify():
                    matrices[name] = self._compute_matrix(name, group, None)
            yield from self._join_selected(matrices)

    def _compute_matrix(self, name: str, pictures: Sequence[Picture], verifier: GpuVerifier | None) -> np.ndarray:
        batches = batched(pictures, self.batch_size, strict=False)
        matrix = np.empty((len(pictures), self.descriptors[name].feature_count), np.float32)
        outcomes = (outcome for batch in batches for outcome in self.describe_batch(name, batch, verifier))
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, Exception) and not isinstance(outcome, EmptyMaskError):
                raise outcome
            matrix[index] = np.nan if isinstance(outcome, EmptyMaskError) else outcome
        return matrix

    def build_matrix(self, result: PartitionResult) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
        """Return the sorted indices of the rows that succeeded, their selected features, and the other rows' errors."""
        errors = {row: reason for name in self.descriptors for row, reason in result.errors[name].items()}
        rows = sorted(result.features[next(iter(self.descriptors))].keys() - errors.keys())
        matrices = {
            name: np.array([result.features[name][row] for row in rows], np.float32).reshape(-1, recorded.feature_count)
            for name, recorded in self.descriptors.items()
        }
        return np.array(rows, np.intp), self._join_selected(matrices), errors

    def _join_selected(self, matrices: Mapping[str, np.ndarray]) -> np.ndarray:
        selected = [matrices[part.name][:, part.columns] for part in self.parts]
        return np.concatenate(selected or list(matrices.values()), axis=1)

    @contextmanager
    def open_job(
        self,
        collection: Collection,
        session: ClusterSession,
        pending_masks: Mapping[str, np.ndarray] | None = None,
        store: SharedStore | None = None,
        needs_isolation: bool = False,
    ) -> Iterator[DescribeJob]:
        """Choose the executor and the devices for describing `collection`, and yield the job, not yet started.

        Parameters
        ----------
        pending_masks : for each of `Row.outputs`, a mask of the rows that need it. By default, every descriptor.
        store : the store that the workers will write to.
        needs_isolation : use worker processes however small the job.
        """
        pixel_counts = partitions.estimate_pixel_counts(collection, self.read_options)
        masks = pending_masks or dict.fromkeys(self.descriptors, np.ones(len(pixel_counts), bool))
        is_pending = np.any(list(masks.values()), axis=0)
        seconds = partitions.estimate_row_seconds(self.descriptors, pixel_counts, masks)[is_pending].sum()
        requirements = build_requirements(collection, self.descriptors.values(), store)
        options = {"needs_isolation": needs_isolation, "is_auxiliary": len(is_pending) == 1 and not store}
        with open_executor(session, seconds, requirements, **options) as executor:
            session.prepare_descriptors(recorded.descriptor for recorded in self.descriptors.values())
            counts = {name: pixel_counts[masks[name] & (not self.read_options.volumes)] for name in self.descriptors}
            descriptors = session.gpus.assign_devices(self.descriptors, counts, in_process=executor.is_in_process)
            pipeline = replace(self, descriptors=descriptors)
            task_class, job_id = (TileTask, uuid4().hex) if collection.tiling.has_tiles else (DescribeTask, "")
            task = task_class(pipeline, collection.tiling, has_fingerprints=FINGERPRINT_OUTPUT in masks, job_id=job_id)
            row_seconds = partitions.estimate_row_seconds(descriptors, pixel_counts, masks)
            on_gpu = [recorded.descriptor for recorded in descriptors.values() if recorded.gpus]
            check_seconds = sum(descriptor.estimate_seconds(pixel_counts.mean()) for descriptor in on_gpu)
            split = partitions.split_partitions(collection, row_seconds, masks, pipeline.batch_size, check_seconds)
            yield DescribeJob(executor, task, split, int(is_pending.sum()), row_seconds[is_pending].sum())

    def map_collection[T](
        self, postprocess: Postprocess[T], collection: Collection, session: ClusterSession
    ) -> list[T]:
        """Describe `collection`, and return `postprocess` of each partition's result, computed beside the features."""
        with self.open_job(collection, session) as job:
            pairs = job.map(lambda result: (postprocess(result), result.trace))
        log_info(*next((trace for _, trace in pairs if trace), ()))
        return [output for output, _ in pairs]

    def map_arrays[T](
        self, postprocess: Postprocess[T], images: Mapping[int, Any], tiling: Tiling, session: ClusterSession
    ) -> tuple[pd.DataFrame, list[T]]:
        """Do as `map_collection` for arrays and Pillow images.

        First return the rows, with the columns `item` (the key in `images`), `tile`, `top` and `left`.
        """
        records, files = list[tuple[int, str, int, int]](), []
        tiling = tiling._replace(regions=False)  # a masked array is one region
        for key, image in images.items():
            image_tiles = list_array_tiles(image, tiling, self.read_options)
            rows = [Row(len(records) + i, tile[0], tuple(self.descriptors)) for i, tile in enumerate(image_tiles)]
            files.append(FileRows(ImageSource(str(key)), rows))
            records += [(key, *tile) for tile in image_tiles]
        pixel_count = sum(map(base.estimate_pixel_count, images.values())) / len(records)
        task = DescribeTask(self.assign_devices(session, pixel_count, len(records), True), tiling, images=images)
        # Arrays stay in this process and need no decoder, and an executor would double the latency for one image.
        results = [task.run(batch, Watchdog()) for batch in batched(files, ARRAYS_PER_PARTITION, strict=False)]
        log_info(*next((result.trace for result in results if result.trace), ()))
        return pd.DataFrame(records, columns=["item", "tile", "top", "left"]), list(map(postprocess, results))


class DescribeJob(NamedTuple):
    """A task, its partitions and the executor that is to run them."""

    executor: Executor
    task: DescribeTask
    partitions: Iterable[Sequence[FileRows]]
    row_count: int
    seconds: float  # estimated, for one thread

    def map(self, postprocess: Postprocess[Any], keep_on_workers: bool = False) -> list[Any]:
        """Return `postprocess` of each partition's result, or with `keep_on_workers` its future, in row order."""
        task = replace(self.task, postprocess=postprocess)
        with track_progress(self.row_count) as advance:
            pairs = self.executor.map(task, self.partitions, on_progress=advance, keep_on_workers=keep_on_workers)
            return [output for _, output in sorted(pairs, key=lambda pair: pair[0][0].rows[0].row_index)]


@dataclass(frozen=True, eq=False)
class DescribeTask(MapTask[FileRows, Any]):
    """Describes partitions with `pipeline`, and returns `postprocess` of each `PartitionResult`."""

    pipeline: FeaturePipeline
    tiling: Tiling
    postprocess: Postprocess[Any] = lambda result: result
    images: Mapping[int, Any] | None = None  # arrays in place of files, by `ImageSource.file`
    has_fingerprints: bool = False  # whether any row needs FINGERPRINT_OUTPUT
    skipped_names: tuple[str, ...] = ()  # descriptors whose features other tasks compute, in sections
    job_id: str = ""  # if it is set, pyramids stay open for the job's later partitions

    def prepare(self) -> list[str]:
        if self.has_fingerprints:
            fingerprint.compile_fingerprint_kernels()
        return self.pipeline.load_descriptors()

    def run(self, items: Sequence[FileRows], watchdog: Watchdog) -> Any:
        describer = _PartitionDescriber(self, items, watchdog, self.pipeline.create_verifiers())
        result = describer.run()
        if not describer.is_verified:
            result = _PartitionDescriber(self, items, watchdog, {}).run()
        result.gpu_warnings = self.pipeline.get_gpu_warnings()
        return self.postprocess(result)

    def fail(self, item: FileRows, error: BadImage) -> Any:
        result = PartitionResult()
        result.fail_rows(item.rows, error)
        return self.postprocess(result)

    def count_images(self, item: FileRows) -> int:
        return len(item.rows)


class TileTask(DescribeTask):
    """A `DescribeTask` with a `job_id`. Only such a task costs a cluster the call of `close`."""

    def close(self) -> None:
        close_idle_sources()


class _QueuedPicture(NamedTuple):
    file_index: int  # in the partition
    row: Row
    picture: Picture


class _PartitionDescriber:
    """Reads and describes one partition, and tells the watchdog which files each step concerns."""

    def __init__(
        self, task: DescribeTask, files: Sequence[FileRows], watchdog: Watchdog, verifiers: dict[str, GpuVerifier]
    ) -> None:
        self.task, self.pipeline, self.files, self.watchdog = task, task.pipeline, files, watchdog
        self.verifiers, self.is_verified = verifiers, False
        self.open_files: dict[int, Any] = {}  # by index in `files`
        self.samples: dict[str, _QueuedPicture] = {}  # each verifier's sample, whose file stays open
        self.result, self.queue, self.batch_size = PartitionResult(), list[_QueuedPicture](), task.pipeline.batch_size
        self.stage, self.stage_start = "reading", time.monotonic()
        self.open_bytes = 0  # an estimate for the open files: their bytes, their pixels and those of their rows
        self.sketches = SketchCollector()

    def run(self) -> PartitionResult:
        """Describe every row of the partition."""
        sources, images = [file.source for file in self.files], self.task.images
        arrays = (InMemorySource(images[int(key)]) for key, *_ in sources) if images else None
        contents = arrays or open_sources(self.task.job_id, sources)
        max_queue_length = MAX_QUEUED_PICTURES if self.batch_size == 1 else self.batch_size
        with ExitStack() as cleanup, closing(contents):
            cleanup.callback(self._close_files)
            for index in range(len(self.files)):
                if self.watchdog.is_cancelled:
                    break
                for row, picture in self._read_file(index, contents):
                    self.queue.append(_QueuedPicture(index, row, picture))
                    self.open_bytes += picture.size
                    if len(self.queue) == max_queue_length or (self.batch_size == 1 and self._is_queue_too_large()):
                        self._describe_queue()
                if not self.queue or self._is_queue_too_large():
                    self._describe_queue()
                    self._close_files(kept_indices=[sample.file_index for sample in self.samples.values()])
            self._describe_queue()
            self.is_verified = all(map(self._verify_sample, self.samples))
        self._start_step("fingerprinting", self.watchdog.active_indices)
        self.result.sketches = self.sketches.compute_records()
        self.result.seconds[self.stage] += time.monotonic() - self.stage_start
        return self.result

    def _close_files(self, kept_indices: Iterable[int] = ()) -> None:
        for index in self.open_files.keys() - kept_indices:
            content = self.open_files.pop(index)
            # After an error, OpenSlide fails every read of that handle.
            if self.task.job_id and index == len(self.files) - 1 and not any(self.result.errors.values()):
                release_source(self.task.job_id, self.files[index].source, content)
            else:
                content.__exit__(None, None, None)
        self.open_bytes = 0

    def _verify_sample(self, name: str) -> bool:
        """Return whether the GPU's rows of the descriptor `name` can be kept."""
        verifier, (index, _, picture) = self.verifiers[name], self.samples[name]
        self._start_step("computing", [index], self.batch_size * verifier.descriptor.estimate_seconds(picture.size))
        with suppress(Exception):  # the CPU meets the error again, and records it
            return verifier.verify()
        return False

    def _is_queue_too_large(self) -> bool:
        """Return whether to describe the queue before more is read. A network's batch justifies more memory."""
        if self.batch_size == 1:
            return self.open_bytes > MAX_QUEUED_BYTES
        return sum(queued.picture.size for queued in self.queue) > MAX_BATCH_PIXELS

    def _start_step(self, stage: str, indices: Sequence[int], estimated_seconds: float = 0) -> None:
        """Account for the time of the previous step, and set the deadline of one on the files at `indices`."""
        now = time.monotonic()
        self.result.seconds[self.stage] += now - self.stage_start
        self.stage, self.stage_start = stage, now
        self.watchdog.start_step(indices, estimated_seconds, sum([self.files[index].source.size for index in indices]))

    def _read_file(self, index: int, contents: Iterator[Any]) -> Iterator[tuple[Row, Picture]]:
        """Open the file at `index`, which is the next of `contents`, and yield its rows with their pictures."""
        source, rows, _ = self.files[index]
        self._start_step("reading", [index])
        try:
            if isinstance(content := next(contents), BadImage):
                raise content
            self.open_files[index] = content
            self.open_bytes += source.size
            if self.pipeline.read_options.resolution and not self.task.images:  # a sidecar can hold the pixel size
                content.sidecars = source.read_sidecars()
            if source.hash not in ("", content.hash):
                raise TransientReadError(
                    "the file has changed since its other features were computed; touch it and rerun"
                )
        except Exception as error:
            self.result.fail_rows(rows, error)
            return
        self.result.image_metadata |= {row.row_index: {"hash": content.hash} for row in rows}
        for read_options, outputs in self.pipeline.read_groups:
            group_rows = rows
            if len(self.pipeline.read_groups) > 1:
                group_rows = [row._replace(outputs=(*needed,)) for row in rows if (needed := outputs & {*row.outputs})]
            if group_rows:
                yield from self._read_rows(index, content, read_options, group_rows)

    def _read_rows(
        self, index: int, content: Any, read_options: ReadOptions, rows: list[Row]
    ) -> Iterator[tuple[Row, Picture]]:
        """Decode `content` once, and yield the pictures of `rows` one at a time, as transformed ones take memory."""
        requirements, tiling = self.pipeline.input_requirements, self.task.tiling
        self._start_step("reading", [index])
        try:
            image = content.read_picture(read_options, tiling.regions)
            self.open_bytes += prod(image.image_shape)
            geometry = describe_geometry(content, image, read_options, self.pipeline.given_pixel_size)
            if requirements:
                image = requirements.convert_to_match(image, bool(self.files[index].source.mask))
        except Exception as error:
            self.result.fail_rows(rows, error)
            return
        for row in rows:
            if FINGERPRINT_OUTPUT in row.outputs:
                self._start_step("fingerprinting", [index], DECODE_SECONDS_PER_PIXEL * image.size)
                self.sketches.add_image(row.row_index, image)
        for row in rows:
            self._start_step("reading", [index])
            try:
                picture = tiling.extract_tile(image, row.tile) if any(tiling) else image
                if requirements and (reason := requirements.get_size_mismatch_reason(picture.height, picture.width)):
                    raise IncompatibleImageError(reason)
                picture = transform_picture(picture, row.transform) if row.transform else picture
            except Exception as error:
                self.result.fail_rows([row], error)
                continue
            metadata = {name: getattr(picture, name) for name in ("width", "height", "format", "bits")} | geometry
            metadata["slice_count"] = getattr(picture, "depth", 0)
            self.result.image_metadata[row.row_index] = metadata | self.result.image_metadata[row.row_index]
            yield row, picture

    def _describe_queue(self) -> None:
        """Compute what the queued pictures need, and empty the queue."""
        for name, recorded in self.pipeline.descriptors.items():
            pending = [queued for queued in self.queue if name in queued.row.outputs]
            for batch in batched(() if name in self.task.skipped_names else pending, self.batch_size, strict=False):
                if self.watchdog.is_cancelled:
                    break
                indices, rows, pictures = zip(*batch, strict=True)
                seconds = sum(recorded.descriptor.estimate_seconds(picture.size) for picture in pictures)
                self._start_step("computing", sorted({*indices}), seconds)
                verifier = self.verifiers.get(name)
                outcomes = self.pipeline.describe_batch(name, pictures, verifier)
                if verifier and verifier.sample and verifier.sample[0] in pictures:
                    self.samples[name] = batch[pictures.index(verifier.sample[0])]
                for row, outcome in zip(rows, outcomes, strict=True):
                    if isinstance(outcome, Exception):
                        self.result.add_error(name, row.row_index, outcome)
                    else:
                        self.result.add_features(name, row.row_index, outcome)
        self.queue.clear()
