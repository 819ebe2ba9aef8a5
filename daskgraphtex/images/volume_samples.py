"""Lazy (z, y, x, channel) arrays of stored samples, which decode a box only when it is sliced."""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from tempfile import SpooledTemporaryFile
from typing import IO, Any, Protocol

import numpy as np

from ..errors import BadImage
from .geometry import Window
from .image import check_memory
from .samples import Samples
from .volume_geometry import VolumeOrientation, VoxelBox

MAX_SPOOLED_BYTES = 64 * 2**20  # of a volume's decoded slices in memory; more go to a temporary file

type VolumeWindow = tuple[slice, ...]  # z, y and x, each with an explicit start and stop


class VolumeSamples(Protocol):
    """An array of shape (depth, height, width, channels) that may stay on disk until it is sliced."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, window: VolumeWindow, /) -> np.ndarray: ...


class StackedSamples:
    """`depth` slices of one shape and type. `open_slice` returns the samples of the slice with an index."""

    def __init__(self, open_slice: Callable[[int], Samples], depth: int, first: Samples | None = None) -> None:
        first = open_slice(0) if first is None else first
        self.open_slice, self.shape, self.dtype = open_slice, (depth, *first.shape), first.dtype
        self.lock = threading.Lock()  # the slices share a file position

    def __getitem__(self, window: VolumeWindow) -> np.ndarray:
        shape = (*(span.stop - span.start for span in window), self.shape[3])
        check_memory(math.prod(shape) * self.dtype.itemsize)
        result = np.empty(shape, self.dtype)
        with self.lock:
            for index, target in enumerate(result, window[0].start):
                target[:] = self.open_slice(index)[window[1], window[2]]
        return result


class UncompressedSamples:
    """Samples of `shape` (height, width, channels) that are stored row by row from `offset` of `file`."""

    def __init__(self, file: IO[bytes], offset: int, shape: tuple[int, ...], stored_dtype: np.dtype[Any]) -> None:
        self.file, self.offset, self.shape = file, offset, shape
        self.stored_dtype, self.dtype = stored_dtype, stored_dtype.newbyteorder("=")

    def __getitem__(self, window: Window) -> np.ndarray:
        (rows, columns), row_bytes = window, math.prod(self.shape[1:]) * self.dtype.itemsize
        self.file.seek(self.offset + rows.start * row_bytes)
        data = self.file.read(size_bytes := (rows.stop - rows.start) * row_bytes)
        if len(data) < size_bytes:
            raise BadImage("truncated: the header declares more data than the file holds")
        return np.frombuffer(data, self.stored_dtype).reshape(-1, *self.shape[1:])[:, columns]


class SliceSpool:
    """Slices that can only be decoded whole. Each is decoded once, and then read by window from a temporary file.

    `decode_slice` returns an array of `shape` (height, width, channels). If `is_sequential`, as for a compressed
    stream, it is called for the indices 0, 1, 2 and so on, in that order.
    """

    def __init__(
        self,
        decode_slice: Callable[[int], np.ndarray],
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        is_sequential: bool = False,
    ) -> None:
        self.decode_slice, self.shape, self.dtype, self.is_sequential = decode_slice, shape, dtype, is_sequential
        self.file: IO[bytes] = SpooledTemporaryFile(MAX_SPOOLED_BYTES)  # noqa: SIM115
        self.offsets: dict[int, int] = {}
        weakref.finalize(self, self.file.close)

    def open_slice(self, index: int) -> Samples:
        for missing in range(len(self.offsets), index + 1) if self.is_sequential else {index} - self.offsets.keys():
            self.append_slice(missing, self.decode_slice(missing))
        return UncompressedSamples(self.file, self.offsets[index], self.shape, self.dtype)

    def append_slice(self, index: int, values: np.ndarray) -> None:
        offset = self.file.seek(0, 2)
        self.file.write(np.ascontiguousarray(values, self.dtype).tobytes())
        self.offsets[index] = offset

    def stack(self, depth: int) -> StackedSamples:
        """Return the first `depth` slices as a volume. None is decoded yet."""
        return StackedSamples(self.open_slice, depth, UncompressedSamples(self.file, 0, self.shape, self.dtype))


class RescaledSamples:
    """`stored` samples times a slope plus an intercept, as float32. `scalings` has both for each slice."""

    def __init__(self, stored: VolumeSamples, scalings: np.ndarray) -> None:
        self.stored, self.scalings, self.shape, self.dtype = stored, scalings, stored.shape, np.dtype(np.float32)

    def __getitem__(self, window: VolumeWindow) -> np.ndarray:
        stored = self.stored[window]
        result = np.empty(stored.shape, self.dtype)
        for target, values, (slope, intercept) in zip(result, stored, self.scalings[window[0]], strict=True):
            target[:] = values * slope + intercept
        return result


def rescale_samples(stored: VolumeSamples, scalings: Sequence[tuple[float, float]]) -> VolumeSamples:
    """Apply each slice's slope and intercept. If none changes a value, `stored` keeps its type."""
    return stored if set(scalings) == {(1, 0)} else RescaledSamples(stored, np.array(scalings, np.float64))


class OrientedVolumeSamples:
    """The `stored` samples with `orientation` applied."""

    def __init__(self, stored: VolumeSamples, orientation: VolumeOrientation) -> None:
        self.stored, self.orientation, self.dtype = stored, orientation, stored.dtype
        self.shape = (*orientation.reorder(stored.shape), stored.shape[3])

    def __getitem__(self, window: VolumeWindow) -> np.ndarray:
        box = VoxelBox(*(range(span.start, span.stop) for span in window))
        return self.orientation.apply(self.stored[self.orientation.to_stored_box(box, self.shape).to_slices()])


class SliceRows:
    """The `slices` of a `volume` as the samples of one image, each below the previous one."""

    def __init__(self, volume: VolumeSamples, slices: range) -> None:
        self.volume, self.slices, self.dtype = volume, slices, volume.dtype
        self.shape = (len(slices) * volume.shape[1], *volume.shape[2:])

    def __getitem__(self, window: Window) -> np.ndarray:
        (rows, columns), height = window, self.volume.shape[1]
        slices, top = self.slices[rows.start // height : -(-rows.stop // height)], rows.start % height
        row_count, z = rows.stop - rows.start, slice(slices.start, slices.stop)
        if len(slices) == 1:
            return self.volume[z, slice(top, top + row_count), columns][0]
        block = self.volume[z, slice(0, height), columns]
        return block.reshape(-1, *block.shape[2:])[top : top + row_count]
