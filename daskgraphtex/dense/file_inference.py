"""Chunked inference for files: each task predicts one chunk, and the chunks of each image are then assembled.

The tiles of a small image return to the client. Those of a large one stay in its `ChunkStore`, for a `Pyramid`.
A task of a volume predicts its chunk in a slab of consecutive slices, which share their reads and their neighbours.
"""

import ctypes
import math
import sys
import threading
import time
import weakref
from abc import abstractmethod
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import batched, chain, groupby
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple, cast
from uuid import uuid4

import numpy as np

from ..config.options import ReadOptions
from ..descriptors.base import is_built_in
from ..errors import BadImage, Refused, StackError
from ..execution.executor import Executor, open_executor
from ..execution.requirements import build_requirements
from ..execution.session import ClusterSession
from ..execution.tasks import MapTask, Watchdog
from ..features.partitions import format_failure_reason
from ..images.chunk_grid import ImageChunk, PixelBox
from ..images.image import ImageHeader, Picture
from ..images.source import ImageSource, open_picture
from ..progress import LOG_INTERVAL_SECONDS, log_info
from .alignment import align_annotation
from .annotations import Annotation, AnnotationSource, open_annotation, pair_slices
from .chunk_store import ChunkKey, ChunkStore
from .glass import mask_glass
from .map_geometry import NO_GEOMETRY, MapGeometry, VolumeGeometry
from .predictor import DensePredictor, predict_core, read_box
from .pyramids import Pyramid
from .raster_output import CompressedTiles, RasterLayer
from .resampling import match_pixel_size, read_scaled_header
from .volume_output import save_volume
from .volume_reader import VolumeReader
from .volume_slices import SLAB_DEPTH, VolumeHeader, split_slice
lazy from ..datasets.collection import Collection

SECONDS_PER_IMAGE = 0.005
MIN_TRIM_PIXELS = 2**20  # after a chunk of this size, freed memory is returned to the system


class MapInput(NamedTuple):
    """One image or one slice of a stack or a volume to map, and the outputs that it needs."""

    image_id: str
    source: ImageSource
    truth: AnnotationSource | None = None
    with_all_layers: bool = False  # or only the first
    with_preview: bool = False
    header: ImageHeader = ImageHeader(0, 0)  # set by `list_slices`, unless it is unreadable
    geometry: MapGeometry = NO_GEOMETRY  # likewise
    slice_index: int = 0
    pages: tuple[int, int] | None = None  # of the image and the truth, for a slice
    error: str = ""  # why it cannot be mapped, if planning found that
    chunk_store: ChunkStore | None = None  # if its rasters are pyramids
    volume: VolumeHeader | None = None  # for a slice of a volume


class ChunkResult[Summary](NamedTuple):
    """What a task returns for one chunk: the tiles for each of its layers, and its measurements."""

    rasters: list[CompressedTiles]
    summary: Summary


type ChunkItem = tuple[Sequence[MapInput], ImageChunk]  # one image, or a slab of a volume
type SlabResult[Summary] = list[ChunkResult[Summary]] | BadImage
type OpenInput = tuple[DensePredictor, Picture, Annotation | None]  # the image's predictor, the image and its truth
type RasterSaver = Callable[[Any, ImageHeader], None]  # writes a layer to its output, given the image's header
type MapResult[Record] = tuple[list[RasterSaver], Record]
type MapResults[Record] = Generator[tuple[str, MapResult[Record] | BadImage]]  # by image id


@dataclass(frozen=True)
class ChunkTask[Summary, Record](MapTask[ChunkItem, SlabResult[Summary]]):
    """Applies `predictor` to one chunk. Each partition has exactly one item.

    A subclass converts a chunk's layers to raster tiles and a `Summary`, and an image's summaries to a `Record`.
    If it writes rasters, `summary_class` is a named tuple of arrays and numbers, which a `ChunkStore` can hold.
    """

    summary_class: ClassVar[Any]

    predictor: DensePredictor
    read_options: ReadOptions
    pixel_size: float | None = None  # in metres; images that state another are resampled to it
    slice_spacing: float | None = None  # that of a model of volumes, in its pixels
    run_id: str = field(default_factory=lambda: uuid4().hex)

    @abstractmethod
    def list_layers(self) -> list[RasterLayer]:
        """Return each raster that an image can have."""

    @abstractmethod
    def process_chunk(self, map_input: MapInput, chunk: ImageChunk) -> ChunkResult[Summary]:
        """Predict and measure `chunk`, on a worker."""

    @abstractmethod
    def combine_chunks(self, slices: Sequence[MapInput], chunks: Sequence[Summary]) -> Record | BadImage:
        """Return the result of an image, on the client. `chunks` are those of each of its `slices` in turn."""

    def get_predictor(self, map_input: MapInput) -> DensePredictor:
        return match_pixel_size(self.predictor, self.pixel_size, map_input.header.pixel_size)

    def list_slices(self, map_input: MapInput) -> list[MapInput]:
        """Return `map_input` with its header; or one for each slice of a volume, or of a stack without a page."""
        source, truth = map_input.source, map_input.truth
        if self.read_options.volumes:
            return self._list_volume_slices(map_input)
        with suppress(Exception):  # the task then fails with the reason
            try:
                return [self._add_header(map_input, self.read_options.page)]
            except StackError as stack:
                pages = stack.args[1]
            try:
                pairs = pair_slices(source, truth, "truth").items() if truth else zip(pages, pages, strict=True)
            except BadImage as error:
                return [map_input._replace(error=str(error))]
            map_input = self._add_header(map_input, pages[0])
            preview_page = pages[len(pages) // 2] if map_input.with_preview else None
            return [
                map_input._replace(pages=pair, slice_index=index, with_preview=pair[0] == preview_page)
                for index, pair in enumerate(pairs)
            ]
        return [map_input]

    def _list_volume_slices(self, map_input: MapInput) -> list[MapInput]:
        try:
            volume = VolumeReader(map_input.source, self.read_options).header
        except Refused:
            raise
        except Exception as error:  # each decoder has its own errors
            return [map_input._replace(error=format_failure_reason(error))]
        geometry = MapGeometry.from_header(volume.slice_header, ReadOptions())
        geometry = replace(geometry, volume=VolumeGeometry.from_header(volume))
        map_input = map_input._replace(header=volume.slice_header, geometry=geometry, volume=volume)
        preview_index = volume.shape[0] // 2 if map_input.with_preview else None
        return [
            map_input._replace(slice_index=index, with_preview=index == preview_index)
            for index in range(volume.shape[0])
        ]

    def _add_header(self, map_input: MapInput, page: int | None) -> MapInput:
        header, options = read_scaled_header(map_input.source, replace(self.read_options, page=page), self.pixel_size)
        return map_input._replace(header=header, geometry=MapGeometry.from_header(header, options))

    def split_image(self, map_input: MapInput) -> list[ImageChunk]:
        """Return the chunks of an image. If its header is unreadable, one empty chunk will fail with the reason."""
        box, grid = PixelBox.from_shape(map_input.header[:2]), self.get_predictor(map_input).chunk_grid
        chunks = split_slice(grid, box.shape) if map_input.volume else grid.split_image(box.shape)
        return chunks or [ImageChunk(box, box)]

    def run(self, items: Sequence[ChunkItem], watchdog: Watchdog) -> SlabResult[Summary]:
        ((slab, chunk),) = items
        results = []
        for map_input in slab:
            if isinstance(result := self._run_slice(map_input, chunk, watchdog), BadImage):
                return result
            results.append(result)
        return results

    def _run_slice(self, map_input: MapInput, chunk: ImageChunk, watchdog: Watchdog) -> ChunkResult[Summary] | BadImage:
        if map_input.error:
            return BadImage(map_input.error)
        seconds = self.get_predictor(map_input).estimate_seconds(chunk.padded.pixel_count)
        watchdog.start_step([0], seconds, map_input.source.size)
        try:
            if map_input.chunk_store:
                return ChunkResult([], self._save_chunk(map_input, chunk, map_input.chunk_store))
            return self.process_chunk(map_input, chunk)
        except Refused:
            raise
        except Exception as error:  # each decoder has its own errors
            return BadImage(format_failure_reason(error))
        finally:
            # glibc keeps the freed memory in fragments. Dask counts those, and would pause a small worker for good.
            is_large = chunk.core.pixel_count >= MIN_TRIM_PIXELS
            if sys.platform == "linux" and is_large and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
                libc.malloc_trim(0)

    def _save_chunk(self, map_input: MapInput, chunk: ImageChunk, store: ChunkStore) -> Summary:
        """Return the summary of `chunk`. It is computed and saved only if no earlier run has left it in `store`."""
        key = ChunkKey(map_input.slice_index, 0, *chunk.core.origin)
        if saved := store.find_chunk(key):
            return cast(Summary, self.summary_class(**saved.summary))
        result = self.process_chunk(map_input, chunk)
        store.write_chunk(key, result.rasters, self.summary_class._asdict(result.summary))
        return result.summary

    def fail(self, item: ChunkItem, error: BadImage) -> BadImage:
        return error

    def close(self) -> None:
        _get_shared_reader.cache_clear()

    @contextmanager
    def open_input(self, map_input: MapInput, chunk: ImageChunk) -> Iterator[OpenInput]:
        """Yield the open files of `map_input`, for exclusive reading. Its other chunks reuse them."""
        shape, key = map_input.header[:2], (self.run_id, map_input.image_id, map_input.pages)
        reader = _ImageReader() if chunk.core.shape == shape and not map_input.volume else _get_shared_reader(key)
        with reader.lock, reader.open(self, map_input) as (predictor, picture, truth):
            if picture.image_shape != shape:
                raise BadImage("the file changed while it was being mapped; run the command again")
            yield predictor, picture, truth

    def compute_layers(self, map_input: MapInput, chunk: ImageChunk) -> np.ndarray:
        """Return the layers of `chunk`, without its halo."""
        with self.open_input(map_input, chunk) as (predictor, picture, _):
            strip = read_box(picture, chunk.padded)
        return predict_core(predictor, strip, chunk)


class _ImageReader:
    """An image and its truth, which stay open until this object is released."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # one for each image, so that a read that hangs blocks no other image
        self.images: OpenInput | None = None
        self.volume: tuple[DensePredictor, VolumeReader] | None = None

    def open(self, task: ChunkTask[Any, Any], map_input: MapInput) -> AbstractContextManager[OpenInput]:
        """Open and check both files at the first call."""
        return self._open_slice(task, map_input) if map_input.volume else nullcontext(self._open_image(task, map_input))

    @contextmanager
    def _open_slice(self, task: ChunkTask[Any, Any], map_input: MapInput) -> Iterator[OpenInput]:
        if not self.volume:
            reader = VolumeReader(map_input.source, task.read_options, map_input.truth, "truth")
            self.volume = task.get_predictor(map_input).bind_image(reader.slices.picture), reader
        (predictor, reader), index = self.volume, map_input.slice_index
        picture = reader.slices.get_slice(index, reader.header.compute_offsets(task.pixel_size, task.slice_spacing))
        with reader.open_annotation(index) if map_input.truth else nullcontext() as truth:
            yield predictor, picture, truth

    def _open_image(self, task: ChunkTask[Any, Any], map_input: MapInput) -> OpenInput:
        if not self.images:
            with ExitStack() as files:
                page, truth_page = map_input.pages or (task.read_options.page,) * 2
                resolution = map_input.geometry.resolution or task.read_options.resolution
                options = replace(task.read_options, page=page, resolution=resolution)
                picture = mask_glass(files.enter_context(open_picture(map_input.source, options)))
                predictor, truth = task.get_predictor(map_input).bind_image(picture), None
                if map_input.truth:
                    truth = files.enter_context(open_annotation(map_input.truth, truth_page, "truth"))
                    truth = align_annotation(truth, picture, map_input.header)
                self.images = predictor, picture, truth
                weakref.finalize(self, files.pop_all().close)
        return self.images


@lru_cache(maxsize=1)
def _get_shared_reader(key: Hashable) -> _ImageReader:
    """Return this process's reader for an image of several chunks, since opening one can mean decoding all of it."""
    return _ImageReader()


def map_files[Record](
    task: ChunkTask[Any, Record],
    inputs: Mapping[str, Sequence[MapInput]],
    session: ClusterSession,
    collection: Collection,
    timeout: float,
) -> MapResults[Record]:
    """Yield the result or the error of each image of `collection` in `inputs`, which has its slices by id, in order.

    A result's savers can be called only until the next one is requested.
    """
    if not inputs:
        return
    predictor, descriptors, failed_ids = task.predictor, task.predictor.descriptors, set[str]()
    all_inputs, pixel_count, seconds = list(chain.from_iterable(inputs.values())), 0, 0.0
    for map_input in all_inputs:
        pixel_count += (size := math.prod(map_input.header[:2]))
        seconds += task.get_predictor(map_input).estimate_seconds(size) + SECONDS_PER_IMAGE
    requirements = build_requirements(collection, [])
    extras = [descriptor.extra for descriptor in descriptors if descriptor.extra]
    requirements = replace(requirements, extras=(*requirements.extras, *extras))
    may_crash = not all(is_built_in(type(descriptor)) for descriptor in descriptors)
    session.prepare_descriptors(descriptors)
    with open_executor(session, seconds, requirements, needs_isolation=may_crash) as executor:
        task = replace(task, predictor=predictor.assign_devices(session, pixel_count, executor.is_in_process))
        slabs = chain.from_iterable(map(_split_slabs, inputs.values()))
        items = ((slab, chunk) for slab in slabs for chunk in task.split_image(slab[0]))
        partitions = ([(slab, chunk)] for slab, chunk in items if slab[0].image_id not in failed_ids)
        with closing(executor.map(task, partitions, timeout=timeout, ordered=True)) as pairs:
            results = ((slab[0].image_id, result) for [(slab, _)], result in pairs)
            for image_id, group in groupby(results, itemgetter(0)):
                with ExitStack() as stack:
                    result = _assemble_chunks(task, inputs[image_id], map(itemgetter(1), group), executor, stack)
                    if isinstance(result, BadImage):
                        failed_ids.add(image_id)
                    yield image_id, result


def _split_slabs(slices: Sequence[MapInput]) -> Iterator[Sequence[MapInput]]:
    return batched(slices, SLAB_DEPTH if slices[0].volume else 1, strict=False)


def _assemble_chunks[Summary, Record](
    task: ChunkTask[Summary, Record],
    slices: Sequence[MapInput],
    results: Iterator[SlabResult[Summary]],
    executor: Executor,
    stack: ExitStack,
) -> MapResult[Record] | BadImage:
    """Collect the `results` of the `slices` of one image, up to the first error. `stack` closes the writers."""
    shape, layers, writers = slices[0].geometry.shape, task.list_layers(), []
    if store := slices[0].chunk_store:
        chunk_size = task.get_predictor(slices[0]).chunk_grid.stride
        pyramids = (Pyramid(store, layer, index, shape, len(slices), chunk_size) for index, layer in enumerate(layers))
        savers: list[RasterSaver] = [partial(pyramid.save, executor) for pyramid in pyramids]
    else:
        writers = [stack.enter_context(closing(layer.create_writer(shape))) for layer in layers]
        volume, pairs = slices[0].volume, zip(writers, layers, strict=True)
        savers = [partial(save_volume, writer, layer, volume) if volume else writer.save for writer, layer in pairs]
    chunk_count = len(task.split_image(slices[0]))
    summaries: list[list[Summary]] = [[] for _ in slices]
    slabs = [slab for slab in _split_slabs(slices) for _ in range(chunk_count)]
    logged_at = time.monotonic()
    # `slabs` ends the loop, without waiting for the next image's first chunk.
    for count, (slab, slab_result) in enumerate(zip(slabs, results, strict=False), 1):
        if isinstance(slab_result, BadImage):
            return slab_result
        for map_input, result in zip(slab, slab_result, strict=True):
            for writer, tiles in zip(writers, result.rasters, strict=False):
                writer.add_tiles(tiles, map_input.slice_index)
            summaries[map_input.slice_index].append(result.summary)
        if time.monotonic() - logged_at > LOG_INTERVAL_SECONDS and count < len(slabs):
            log_info(f"{slices[0].image_id}: {count} of {len(slabs)} chunks")
            logged_at = time.monotonic()
    record = task.combine_chunks(slices, list(chain.from_iterable(summaries)))
    return record if isinstance(record, BadImage) else (savers, record)
