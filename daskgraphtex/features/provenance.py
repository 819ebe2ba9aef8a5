"""Coordinates in which `describe` records where its features came from.

Unlike attributes, they follow their rows through selection, concatenation, arithmetic and `drop_attrs`, and are lazy.
"""

import base64
import zlib
from collections.abc import Iterable
from functools import partial

import dask.array as da
import numpy as np
import xarray as xr

from ..datasets.collection import sample_indices
from ..images.fingerprint import LANDMARKS_DTYPE

# The coordinates' names end in a digest of the settings, so that several descriptors can share a Dataset.
LANDMARKS_PREFIX, PROBE_PREFIX = "_landmarks_", "_probe_"
RUN_COUNT, RUN_LENGTH = 4, 256  # of the rows that are checked; runs compute few chunks of a lazy array
TEXT_DTYPE = np.dtype(object, metadata={"element_type": str})  # xarray then saves a lazy array without loading it


def encode_landmarks(record: np.ndarray) -> str:
    """Return a record of `LANDMARKS_DTYPE` as text, which Zarr and netCDF can store."""
    return base64.b64encode(record.tobytes()).decode()


def decode_landmarks(texts: Iterable[object]) -> np.ndarray:
    """Return the records that `encode_landmarks` encoded. A missing value gives a record with no landmarks."""
    blank = bytes(LANDMARKS_DTYPE.itemsize)
    records = (base64.b64decode(text) if isinstance(text, str) and text else blank for text in texts)
    return np.frombuffer(bytearray().join(records), LANDMARKS_DTYPE)


def compute_probes(features: np.ndarray | da.Array, names: Iterable[str]) -> np.ndarray | da.Array:
    """Return one int64 for each row of `features`: the hash of one feature's name, and then the bits of its value.

    A hash of the row selects the feature, so that some dozens of rows cover every block, whatever the chunks.
    """
    name_hashes = _hash_names(names)
    if not isinstance(features, da.Array):
        return _compute_block_probes(features, name_hashes)
    meta = np.empty((0,) * (features.ndim - 1), np.int64)
    return da.map_blocks(partial(_compute_block_probes, name_hashes=name_hashes), features, drop_axis=-1, meta=meta)


def _compute_block_probes(features: np.ndarray, name_hashes: np.ndarray) -> np.ndarray:
    bits = features.view(np.uint32)
    columns = bits.sum(axis=-1, dtype=np.int64, keepdims=True) % len(name_hashes)
    return (name_hashes[columns] << 32 | np.take_along_axis(bits, columns, -1))[..., 0]


def has_described_values(matrix: xr.DataArray) -> bool:
    """Return whether `matrix`, of rows × features, still holds the values that `describe` computed."""
    starts = sample_indices(max(len(matrix) - RUN_LENGTH + 1, 1), RUN_COUNT)
    sample = matrix[np.unique(starts[:, None] + np.arange(min(RUN_LENGTH, len(matrix))))]
    probe_names = [name for name in sample.coords if str(name).startswith(PROBE_PREFIX)]
    sample = sample.drop_vars([name for name in sample.coords if str(name).startswith(LANDMARKS_PREFIX)]).compute()
    columns = {key: column for column, key in enumerate(_hash_names(map(str, sample[sample.dims[1]].values)))}
    for name in probe_names:
        probes = np.broadcast_to(np.nan_to_num(sample[name].values).astype(np.int64), len(sample))
        probed = np.array([columns.get(key, -1) for key in probes >> 32])
        expected = probes.astype(np.uint32).view(np.float32)
        rows = np.flatnonzero((probed >= 0) & np.isfinite(sample.values).all(axis=1))
        if len(rows) and np.allclose(sample.values[rows, probed[rows]], expected[rows], rtol=1e-3, atol=1e-7):
            return True
    return False


def _hash_names(names: Iterable[str]) -> np.ndarray:
    return np.array([zlib.crc32(name.encode()) >> 11 for name in names], np.int64)  # a probe then survives float64
