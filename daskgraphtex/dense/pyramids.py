"""Building the pyramid of a large raster from its saved chunks, on the workers: one level, and then the next."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import batched, product
from typing import Any

import numpy as np

from ..execution.executor import Executor
from ..images.chunk_grid import ChunkGrid, PixelBox
from ..images.image import ImageHeader
from ..io.outputs import Output, OutputConflictError
from .chunk_store import ChunkKey, ChunkStore
from .features import pad_to_multiple
from .ome_zarr_output import ZarrOutput
from .pyramid_tiff import write_pyramid_tiff
from .raster_output import TILE_SIZE, RasterLayer, compress_tiles, decompress_tiles

OVERVIEW_CHUNK_SIZE = 2048  # a task reads twice this side of the level before
TASK_BATCH_SIZE = 256


@dataclass(frozen=True)
class Pyramid:
    """One layer of an image, whose first level is in `store` in chunks of `chunk_size`, as its layer `layer_index`."""

    store: ChunkStore
    layer: RasterLayer
    layer_index: int
    shape: tuple[int, int]
    slice_count: int
    chunk_size: int

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The shape of each level. Each halves the one before, and the last is one tile."""
        shapes = [self.shape]
        while max(shapes[-1]) > TILE_SIZE:
            height, width = shapes[-1]
            shapes.append(((height + 1) // 2, (width + 1) // 2))
        return shapes

    def save(self, executor: Executor, output: Output | ZarrOutput, header: ImageHeader) -> None:
        """Have the workers of `executor` build the overviews and write `output`. `header` is that of its image."""
        zarr_output = output if isinstance(output, ZarrOutput) else None
        if zarr_output:
            if not zarr_output.remove():
                raise OutputConflictError(f"{output.location} was changed during this command, so it is left as it is")
            zarr_output.create_levels(self.shapes, self.slice_count, self.layer)
        for level, shape in enumerate(self.shapes):
            boxes = [chunk.core for chunk in ChunkGrid(2 * OVERVIEW_CHUNK_SIZE).split_image(shape)]
            blocks = product(range(self.slice_count), boxes)
            _run_tasks(executor, (partial(self._reduce_block, level, *block, zarr_output) for block in blocks))
        if isinstance(output, ZarrOutput):
            output.finalize(len(self.shapes), self.slice_count, header, self.layer.legend)
        else:
            _run_tasks(executor, [partial(self._write_tiff, output, header)])

    def _reduce_block(self, level: int, slice_index: int, box: PixelBox, output: ZarrOutput | None) -> None:
        """Save `box` of `level` as a chunk of the next level, and write it to any `output`."""
        nodata, origin = self.layer.nodata, (box.rows.start // 2, box.columns.start // 2)
        tiles, overview_tiles = [], {}
        for key in self._list_keys(level, slice_index, box):
            chunk_tiles = self._read_tiles(key).items()
            tiles += [((y, x), data) for (y, x), data in chunk_tiles if y in box.rows and x in box.columns]
        if tiles:
            values = decompress_tiles(tiles, box, self.layer)
            overview_tiles = compress_tiles(_halve_raster(values), origin, nodata)
            if output:
                self.store.check_lease()
                output.write_block(level, slice_index, box, values)
        self.store.write_chunk(ChunkKey(slice_index, level + 1, *origin), [overview_tiles], {})

    def _write_tiff(self, output: Output, header: ImageHeader) -> None:
        with ExitStack() as stack:
            writers = [stack.enter_context(closing(self.layer.create_writer(shape))) for shape in self.shapes]
            for (level, writer), slice_index in product(enumerate(writers), range(self.slice_count)):
                for key in self._list_keys(level, slice_index, PixelBox.from_shape(writer.shape)):
                    writer.add_tiles(self._read_tiles(key), slice_index)
            self.store.check_lease()
            with output.open(allow_other_name=False) as file:
                write_pyramid_tiff(file, writers, header)

    def _list_keys(self, level: int, slice_index: int, box: PixelBox) -> list[ChunkKey]:
        """Return the chunks of `level` that overlap `box`."""
        size = OVERVIEW_CHUNK_SIZE if level else self.chunk_size
        starts = (range(span.start - span.start % size, span.stop, size) for span in box)
        return [ChunkKey(slice_index, level, top, left) for top, left in product(*starts)]

    def _read_tiles(self, key: ChunkKey) -> dict[tuple[int, int], bytes]:
        """An overview's chunk has only the layer that is being saved."""
        return self.store.read_tiles(key, 0 if key.level else self.layer_index)


def _halve_raster(values: np.ndarray) -> np.ndarray:
    """Reduce each 2×2 square to its highest score, so that a small defect stays visible, or to its first integer.

    A mean would invent classes, and mix nodata into the values.
    """
    if values.dtype.kind != "f":
        return values[::2, ::2]
    padded = pad_to_multiple(values, 2, 0)
    rows = np.maximum(padded[::2], padded[1::2])
    return np.maximum(rows[:, ::2], rows[:, 1::2])


def _run_tasks(executor: Executor, tasks: Iterable[Callable[[], Any]]) -> None:
    """Run `tasks` before the chunks of later images, and wait for them."""
    for batch in batched(tasks, TASK_BATCH_SIZE, strict=False):
        executor.gather([executor.submit(task, priority=1) for task in batch])
