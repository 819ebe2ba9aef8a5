"""Lazy arrays of stored samples, which decode a window only when it is sliced."""

from collections.abc import Sequence
from functools import reduce
from itertools import batched, product
from typing import Any, Protocol

import numpy as np

from ..io.cache import BufferCache
from .geometry import Orientation, Window

MAX_CACHED_TILE_BYTES = 64 * 2**20  # for all open images of a process; one row of a slide's tiles fits
TILE_BATCH_BYTES = 16 * 2**20

_tile_cache = BufferCache[np.ndarray](MAX_CACHED_TILE_BYTES)


class Samples(Protocol):
    """An array of shape (height, width, channels) that may stay on disk until it is sliced."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, window: Window, /) -> np.ndarray: ...


class TiledSamples:
    """Samples that a subclass decodes in tiles of `tile_shape`. Recent tiles are cached for adjacent windows.

    A decoded tile may be clipped at the image's edge, and may have more channels than `shape`.
    """

    def __init__(self, shape: tuple[int, int, int], dtype: np.dtype[Any], tile_shape: tuple[int, int]) -> None:
        self.shape, self.dtype, self.tile_shape = shape, dtype, tile_shape
        self.cache_key = object()  # unlike `self`, it keeps no file open

    def decode_tile(self, row: int, column: int) -> np.ndarray:
        """Return the tile at this position in the grid, with shape (rows, columns, channels)."""
        raise NotImplementedError

    def decode_tiles(self, positions: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        """Return `decode_tile` for each of `positions`. A remote reader overrides this to overlap its requests."""
        return [self.decode_tile(*position) for position in positions]

    def read_tiles(self, positions: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        """Return the tiles at `positions`, and decode those that are not cached."""
        tiles = {position: _tile_cache.get((self.cache_key, position)) for position in positions}
        missing = [position for position, tile in tiles.items() if tile is None]
        for position, tile in zip(missing, self.decode_tiles(missing) if missing else (), strict=True):
            tiles[position] = tile
            _tile_cache.put((self.cache_key, position), tile)
        return [tile for tile in tiles.values() if tile is not None]

    def __getitem__(self, window: Window) -> np.ndarray:
        rows, columns = (range(length)[span] for span, length in zip(window, self.shape, strict=False))
        (height, width), channel_count = self.tile_shape, self.shape[2]
        result = np.empty((len(rows), len(columns), channel_count), self.dtype)
        grid_rows = range(rows.start // height, -(-rows.stop // height))
        grid_columns = range(columns.start // width, -(-columns.stop // width))
        batch_size = max(TILE_BATCH_BYTES // (height * width * channel_count * result.itemsize), 1)
        for positions in batched(product(grid_rows, grid_columns), batch_size, strict=False):
            for (row, column), tile in zip(positions, self.read_tiles(positions), strict=True):
                paste_tile(result, tile, row * height - rows.start, column * width - columns.start, self.tile_shape)
        return result


def paste_tile(window: np.ndarray, tile: np.ndarray, top: int, left: int, tile_shape: tuple[int, int]) -> None:
    """Copy the part of `tile` that overlaps `window`. Its corner is at `top` and `left`, which can be negative."""
    target = window[max(top, 0) : top + tile_shape[0], max(left, 0) : left + tile_shape[1]]
    target[:] = tile[max(-top, 0) :, max(-left, 0) :][: target.shape[0], : target.shape[1], : target.shape[2]]


class PlanarSamples:
    """Samples whose channels are stored as separate `planes`, so that unused ones need not be decoded."""

    def __init__(self, planes: Sequence[Samples]) -> None:
        self.planes, self.dtype, self.shape = planes, planes[0].dtype, (*planes[0].shape[:2], len(planes))

    def __getitem__(self, window: Window) -> np.ndarray:
        return np.concatenate([plane[window] for plane in self.planes], axis=2)


class OrientedSamples:
    """The `stored` samples with the EXIF orientation `code` applied."""

    def __init__(self, stored: Samples, code: int) -> None:
        self.stored, self.dtype, self.orientation = stored, stored.dtype, Orientation.from_exif(code)
        height, width, channels = stored.shape
        self.shape = (width, height, channels) if self.orientation.is_transposed else (height, width, channels)

    def __getitem__(self, window: Window) -> np.ndarray:
        return self.orientation.apply(self.stored[self.orientation.get_source_window(window, self.stored.shape)])


def sample_pixels(samples: Samples, side: int = 256) -> np.ndarray:
    """Return the pixels of a 3×3 grid of patches of `side` pixels, with shape (count, channels)."""
    tops, lefts = (np.unique(np.linspace(0, max(size - side, 0), 3, dtype=int)) for size in samples.shape[:2])
    height, width = (min(side, size) for size in samples.shape[:2])
    patches = [samples[top : top + height, left : left + width] for top in tops for left in lefts]
    return np.concatenate(patches).reshape(-1, samples.shape[2])


def find_measured_pixels(stored: np.ndarray, nodata: float) -> np.ndarray:
    """Mask out `nodata` in any band, or only in all bands if it can be an ordinary level, as 0 is in pure red."""
    combine = np.logical_or if nodata == 0 or stored.dtype == np.uint8 else np.logical_and
    return reduce(combine, (band != nodata for band in stored.transpose(2, 0, 1)))


def is_opacity(samples: Samples, bits: int) -> bool:
    """Return whether the last channel, which is tagged as alpha, really is opacity. GDAL tags infrared so too.

    Non-zero opacity is often full, or mostly of one value. A measured band is neither.
    """
    alpha = sample_pixels(samples)[:, -1]
    values, counts = np.unique(alpha[alpha > 0], return_counts=True)
    opaque = values.max(initial=0) if alpha.dtype.kind == "f" else 0.98 * (2**bits - 1)
    return bool(10 * counts[values >= opaque].sum() >= counts.sum() or 2 * counts.max() >= counts.sum())
