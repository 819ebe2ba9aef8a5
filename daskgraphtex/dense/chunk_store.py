"""The finished chunks of one large image, which workers save in the output directory. They survive an interruption."""

import io
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from ..datasets.listing import apply_to_paths
from ..errors import Refused
from ..io.storage import is_url, open_atomic, open_filesystem, translate_storage_errors
from ..store.storage import LeaseToken
from .raster_output import CompressedTiles


class ChunkKey(NamedTuple):
    """A chunk of the pyramid: its slice of a stack, its level, and its first pixel in that level."""

    slice_index: int
    level: int
    top: int
    left: int


class SavedChunk(NamedTuple):
    """The tiles of each layer of a chunk, and its measurements by name."""

    rasters: list[CompressedTiles]
    summary: dict[str, np.ndarray]


@dataclass(frozen=True)
class ChunkStore:
    """A directory with an .npz file for each chunk. Its `location` identifies everything that the chunks depend on."""

    location: str
    lease: LeaseToken

    def check_lease(self) -> None:
        """Refuse unless this process sees the run's lease, and so the same output directory as its client."""
        if not self.lease.is_valid():
            raise Refused(
                f"A worker does not see this run's lock in {self.lease.location}. Workers write large maps themselves, "
                "so put the output directory on storage that every worker has at the same path, or on S3."
            )

    def write_chunk(self, key: ChunkKey, rasters: Sequence[CompressedTiles], summary: Mapping[str, object]) -> None:
        """Save a chunk atomically. The values of `summary` are numbers, arrays, or None, which is left out."""
        arrays = {f"summary.{name}": np.asarray(value) for name, value in summary.items() if value is not None}
        index = [(layer, *origin, len(data)) for layer, tiles in enumerate(rasters) for origin, data in tiles.items()]
        content = np.frombuffer(b"".join(data for tiles in rasters for data in tiles.values()), np.uint8)
        arrays |= {"layer_count": np.array(len(rasters)), "index": np.array(index, np.int64), "content": content}
        self.check_lease()
        with open_atomic(self._get_path(key)) as file:
            np.savez(file, allow_pickle=False, **arrays)

    def find_chunk(self, key: ChunkKey) -> SavedChunk | None:
        """Return a chunk, or None if it is missing or fails its checksum, as after a power failure."""
        filesystem, path = open_filesystem(location := self._get_path(key))
        with translate_storage_errors(location), suppress(FileNotFoundError, BadZipFile, EOFError, ValueError):
            arrays = dict(np.load(io.BytesIO(filesystem.cat_file(path))))
            rasters: list[CompressedTiles] = [{} for _ in range(arrays.pop("layer_count"))]
            content = io.BytesIO(arrays.pop("content"))
            for layer, top, left, size in arrays.pop("index").tolist():
                rasters[layer][top, left] = content.read(size)
            return SavedChunk(rasters, {name.removeprefix("summary."): array for name, array in arrays.items()})
        return None

    def read_tiles(self, key: ChunkKey, layer_index: int) -> CompressedTiles:
        """Return one layer of a chunk that this run has written or verified."""
        if not (chunk := self.find_chunk(key)):
            raise Refused(f"{self._get_path(key)} was removed or damaged during this run. Run the same command again.")
        return chunk.rasters[layer_index]

    def _get_path(self, key: ChunkKey) -> str:
        return f"{self.location}/{'-'.join(map(str, key))}.npz"


def remove_directory(location: str) -> None:
    """Delete the directory at `location`, if there is one. fsspec's own `rm` would expand `[`, `*` and `?`."""
    with translate_storage_errors(location):
        if is_url(location):
            filesystem, path = open_filesystem(location)
            apply_to_paths(location, filesystem.rm_file, list(filesystem.find(f"{path}/")))
        elif os.path.isdir(location):
            shutil.rmtree(os.path.realpath(location))
