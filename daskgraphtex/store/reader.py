"""Read a store as of one commit: its header, and its arrays with their checksums verified."""

import json
import posixpath
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import zarr

from ..errors import TRANSIENT_ERROR_PREFIX, DamagedStore, Refused
from ..formatting import format_count
from ..images.fingerprint import APPEARANCE_DTYPE
from ..images.formats import is_ome_zarr
from ..io.storage import PathLike, open_filesystem, resolve_location, translate_storage_errors
from . import schema
from .legacy_columns import derive_column, rename_user_columns
from .schema import DESCRIPTOR_SUFFIXES, DONE, FAILED, FORMAT_KEY, FORMAT_VERSION, HEADER_KEYS, PENDING, ColumnSpec
from .storage import RetryingStore, open_zarr_store

READ_BATCH_BYTES = 32 * 2**20
PACKED_BATCH_ROWS = 8 * schema.STRIPE_ROWS


@dataclass
class StoreHeader:
    """The attributes of the root group. Writing them is the commit: rows and arrays that they omit do not exist."""

    identity: str
    format_version: int = FORMAT_VERSION
    row_count: int = 0
    source: str = ""
    tiles: list[int] | None = None
    tile_size: int | None = None
    regions: bool = False
    has_slides: bool = False
    keeps_glass: bool = True  # as releases before format 3 did, so that their stores keep their rows
    tiling_flags: str = ""  # the read options for which each present file has exactly its tiles; empty during an update
    decoder_revision: int = 1
    has_masks: bool = False
    mask_location: str = ""  # relative to `source` if it lies within it
    manifest: str = ""  # the last one that was read
    manifest_root: str = ""  # the --root that it was read with
    discovery_options: dict[str, Any] = field(default_factory=dict)  # those that selected, labelled and grouped rows
    manifest_columns: list[str] = field(default_factory=list)  # directory names must not replace their values
    float_white: float | None = None
    is_float_white_explicit: bool = False  # otherwise it was inferred from the images
    columns: list[str] = field(default_factory=list)  # the split, and a manifest's extra columns
    descriptors: list[str] = field(default_factory=list)
    uncommitted_arrays: list[str] = field(default_factory=list)  # being created; the next writer deletes them
    staged: list[str] = field(default_factory=list)  # descriptors with an incomplete replacement under staging/
    switching: list[str] = field(default_factory=list)  # descriptors whose complete replacement is being copied

    def to_attributes(self) -> dict[str, Any]:
        """Return the fields by their stored keys."""
        return {HEADER_KEYS[name]: value for name, value in vars(self).items()}

    @property
    def has_checksums(self) -> bool:
        return self.format_version >= 3

    @property
    def has_positions(self) -> bool:
        """Whether `DERIVED_COLUMNS` are stored, and not derived."""
        return self.format_version >= 3

    @property
    def user_columns(self) -> dict[str, str]:
        """The array of each of `columns`, by the name under which it is read."""
        return rename_user_columns(self.columns)

    def get_reserved_names(self) -> set[str]:
        """Return the names that a manifest's column cannot have."""
        return schema.RESERVED_NAMES | {name + suffix for name in self.descriptors for suffix in DESCRIPTOR_SUFFIXES}

    def has_name_conflict(self, name: str, new_descriptors: Iterable[str], new_columns: Iterable[str]) -> bool:
        """Return whether an array of the new descriptor `name` would collide with another array, ignoring case."""
        descriptors = (*self.descriptors, *new_descriptors)
        used_names = {(descriptor + suffix).lower() for descriptor in descriptors for suffix in DESCRIPTOR_SUFFIXES}
        used_names |= {*schema.RESERVED_NAMES, "split", *self.columns, *new_columns}
        return any((name + suffix).lower() in used_names for suffix in DESCRIPTOR_SUFFIXES)

    def get_matrix_path(self, name: str) -> str:
        """Return the path of the current feature matrix of the descriptor `name`."""
        return get_staging_path(name) if name in self.switching else name

    def list_matrix_paths(self) -> list[str]:
        """Return the paths of all feature matrices, including incomplete replacements."""
        return [*map(self.get_matrix_path, self.descriptors), *map(get_staging_path, self.staged)]

    def get_descriptor_columns(self, path: str) -> dict[str, ColumnSpec]:
        """Return the arrays with one value per row that belong to the feature matrix at `path`."""
        columns = {f"{path}_status": schema.STATUS_COLUMN, f"{path}_error": schema.ERROR_COLUMN}
        if self.has_checksums:
            columns[get_generation_path(path)] = schema.GENERATION_COLUMN
            columns[get_checksum_path(path)] = schema.CHECKSUM_COLUMN
        return columns

    def list_descriptor_arrays(self, path: str) -> list[str]:
        """Return the paths of the feature matrix at `path` and of all arrays that belong to it."""
        return [f"{path}_feature", f"{path}_block", *self.get_descriptor_columns(path), path]

    def get_row_columns(self) -> dict[str, ColumnSpec]:
        """Return every array that has one entry per row, except the feature matrices."""
        columns = schema.LISTING_COLUMNS | schema.METADATA_COLUMNS | schema.SKETCH_COLUMNS
        columns |= schema.INTEGRITY_COLUMNS if self.has_checksums else {}
        first_versions = schema.FIRST_FORMAT_VERSIONS
        columns = {name: spec for name, spec in columns.items() if self.format_version >= first_versions.get(name, 1)}
        columns |= dict.fromkeys(self.columns, schema.TEXT_COLUMN)
        for path in self.list_matrix_paths():
            columns |= self.get_descriptor_columns(path)
        return columns


def get_staging_path(name: str) -> str:
    """Return the path at which the replacement of the array `name` is built."""
    return f"{schema.STAGING}/{name}"


def get_generation_path(path: str) -> str:
    """Return the path of the generations of the feature matrix at `path`."""
    return posixpath.join(posixpath.dirname(path), f"_generation_{posixpath.basename(path)}")


def get_checksum_path(path: str) -> str:
    """Return the path of the row checksums of the feature matrix at `path`."""
    return posixpath.join(posixpath.dirname(path), f"_checksum_{posixpath.basename(path)}")


def compute_checksums(generations: np.ndarray, *columns: np.ndarray) -> np.ndarray:
    """Return the CRC-32 of each row's values in `columns`, starting from its entry in `generations`.

    Text is hashed as UTF-8, and numbers as little-endian bytes. This ties the values that a worker wrote to each other
    and to the row's generation. A chunk's own CRC cannot detect a stale write, as an outdated chunk is self-consistent.
    """
    checksums = generations.tolist()
    for column in columns if checksums else ():
        if column.dtype.kind in "OTU":
            encoded_rows: Iterable[Any] = map(str.encode, column.tolist())
        else:
            encoded_rows = np.ascontiguousarray(column, column.dtype.newbyteorder("<")).reshape(len(column), -1)
        checksums = list(map(zlib.crc32, encoded_rows, checksums, strict=True))
    return np.array(checksums, np.uint32)


def split_range(start: int, stop: int, step: int) -> list[slice]:
    """Return consecutive slices of at most `step` rows that cover `start` to `stop`."""
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def is_store(location: str) -> bool:
    """Return whether `location` is a Zarr group, and therefore not a directory of images. An OME-Zarr is none."""
    filesystem, path = open_filesystem(location)
    with translate_storage_errors(location):
        return bool(filesystem.isfile(f"{path}/zarr.json")) and not is_ome_zarr(location)


def read_header(location: str) -> StoreHeader | None:
    """Return the header of the store at `location`, or None if it is absent or empty. Refuse any other content."""
    filesystem, path = open_filesystem(location)
    with translate_storage_errors(location):
        try:
            document = filesystem.cat_file(f"{path}/zarr.json")
        except FileNotFoundError, NotADirectoryError:
            names = filesystem.ls(path, detail=False) if filesystem.exists(path) else []
            names = {name.removeprefix(path).strip("/") for name in names} - {""} if filesystem.isdir(path) else names
            # Ignore Finder's metadata, and the temporary file of a run that was killed during its first write.
            if all(re.fullmatch(r"\.DS_Store|(zarr)?\.[0-9a-f]{32}\.partial", name) for name in names):
                return None
            if "zarr.json" in names:  # a concurrent run has just created it
                return read_header(location)
            document = b"{}"
    try:
        attributes = json.loads(document).get("attributes", {})
    except ValueError:
        raise DamagedStore(f"{location}/zarr.json is damaged. Restore it from a backup, or extract anew.") from None
    if FORMAT_KEY not in attributes:
        remedy = "Name a store, or create one in a new directory with extract."
        raise Refused(f"{location} is not a daskgraphtex store, and is left as it is. {remedy}")
    if (version := attributes[FORMAT_KEY]) not in range(1, FORMAT_VERSION + 1):
        cause = f"{location} has format version {version}, newer than this release's {FORMAT_VERSION}."
        raise Refused(f"{cause} Upgrade daskgraphtex.")
    return StoreHeader(**{name: attributes[key] for name, key in HEADER_KEYS.items() if key in attributes})


class Store:
    """A store as of the commit that `header` was read from.

    A parameter `name` is a descriptor's name. A `path` is that of an array, which may be a replacement under staging/.
    """

    def __init__(self, location: str, header: StoreHeader) -> None:
        self.location, self.header = location, header
        self._arrays: dict[tuple[str, bool], Any] = {}

    @classmethod
    def open(cls, location: PathLike) -> Store:
        location = resolve_location(location)
        if not (header := read_header(location)):
            raise Refused(f"There is no store at {location}. Check the path, or make one with extract.")
        return cls(location, header)

    def __reduce__(self) -> Any:
        return Store, (self.location, self.header)

    @cached_property
    def backend(self) -> RetryingStore:
        return open_zarr_store(self.location)

    @contextmanager
    def translate_errors(self, subject: str) -> Iterator[None]:
        """Raise storage errors as `Refused`, and decoding errors as a `DamagedStore` that names `subject`."""
        with translate_storage_errors(self.location):
            try:
                yield
            except Refused:
                raise
            except (ValueError, RuntimeError, IndexError, FileNotFoundError) as error:
                cause = f"{self.location} is damaged in {subject}: {str(error).rstrip('.')}."
                raise DamagedStore(f"{cause} Run verify --repair, then extract again.") from None

    def open_array(self, path: str, allow_missing_chunks: bool = True) -> Any:
        """Return the Zarr array at `path`. With `allow_missing_chunks`, a missing chunk reads as the fill value."""
        if (key := (path, allow_missing_chunks)) not in self._arrays:
            backend = RetryingStore(self.backend.inner, allow_missing_chunks)
            with self.translate_errors(path):
                array = zarr.open_array(backend, path=path, mode="r+", zarr_format=3)
            self._arrays[key] = array.with_config({"write_empty_chunks": True})
        return self._arrays[key]

    def read_column(self, name: str, rows: slice | None = None) -> np.ndarray:
        """Return `rows` of the column `name`, as the current format would store it."""
        header = self.header
        if header.has_positions:
            return self.read_array(name, rows)
        if name not in schema.DERIVED_COLUMNS:
            return self.read_array(header.user_columns.get(name, name), rows)
        crop = self.read_record(header.descriptors[0]).get("reading_crop") if header.descriptors else None
        return derive_column(name, self.read_array, header.tile_size, crop)[rows or slice(None)]

    def read_array(self, path: str, rows: slice | None = None) -> np.ndarray:
        """Return `rows` of the array at `path`, by default all committed rows. Text has the dtype object."""
        if not self.header.row_count:
            return np.empty(0, self.header.get_row_columns()[path].dtype)
        with self.translate_errors(path):
            values = self.open_array(path, allow_missing_chunks=False)[rows or slice(self.header.row_count)]
        return values.astype(object) if values.dtype.kind == "T" else values

    def read_pixel_sizes(self) -> np.ndarray | None:
        """Return each row's pixel size in µm, with NaN where it is unknown; None if no row has one."""
        sizes = self.read_column(schema.PIXEL_SIZE)
        return np.where(sizes > 0, sizes, np.nan) if sizes.any() else None

    def list_volume_columns(self) -> list[str]:
        """Return `VOLUME_COLUMNS` if the store's features are of volumes, and otherwise none."""
        has_volumes = any(self.read_record(name).get("reading_volumes") for name in self.header.descriptors[:1])
        return [*schema.VOLUME_COLUMNS] if has_volumes else []

    def read_columns(self, paths: Iterable[str]) -> pd.DataFrame:
        return pd.DataFrame({path: self.read_column(path) for path in paths})

    def read_appearances(self) -> np.ndarray:
        """Return one `APPEARANCE_DTYPE` record per row. It is zero in a row that has no sketch."""
        if schema.APPEARANCE not in self.header.get_row_columns() or not self.header.row_count:
            return np.zeros(self.header.row_count, APPEARANCE_DTYPE)
        return self.read_column(schema.APPEARANCE).view(APPEARANCE_DTYPE)[:, 0]

    def read_colour_profiles(self) -> np.ndarray:
        """Return each row's `COLOUR_PROFILE`. It is 0 in a row that has no landmarks."""
        if schema.COLOUR_PROFILE not in self.header.get_row_columns():
            return np.zeros(self.header.row_count, np.uint32)
        return self.read_column(schema.COLOUR_PROFILE)

    def read_packed_rows(self, path: str, dtype: np.dtype, rows: np.ndarray, field_name: str = "") -> np.ndarray:
        """Return `rows` of the byte array at `path` as records of `dtype`, or only their `field_name`.

        `rows` may be in any order. At most `PACKED_BATCH_ROWS` whole records are in memory at a time.
        """
        values = np.empty(len(rows), dtype[field_name] if field_name else dtype)
        for indices in pd.Series(rows).groupby(rows // PACKED_BATCH_ROWS).indices.values():
            batch = slice(rows[indices].min(), rows[indices].max() + 1)
            records = self.read_column(path, batch).view(dtype)[:, 0]
            values[indices] = (records[field_name] if field_name else records)[rows[indices] - batch.start]
        return values

    def read_status(self, name: str, rows: slice | None = None) -> np.ndarray:
        return self.read_status_at(self.header.get_matrix_path(name), rows)

    def read_status_at(self, path: str, rows: slice | None = None) -> np.ndarray:
        return self.read_column(f"{path}_status", rows)

    def read_errors(self, name: str) -> np.ndarray:
        return self.read_errors_at(self.header.get_matrix_path(name))

    def read_errors_at(self, path: str, rows: slice | None = None) -> np.ndarray:
        return self.read_column(f"{path}_error", rows)

    def read_record(self, name: str) -> dict[str, Any]:
        """Return the descriptor kind, version and settings that computed the features of `name`."""
        return self.read_record_at(self.header.get_matrix_path(name))

    def read_record_at(self, path: str) -> dict[str, Any]:
        return dict(self.open_array(path).attrs)

    def read_pending_mask(self, path: str, retry_failed: bool) -> np.ndarray:
        """Return a mask of the rows to compute: pending, failed with a transient error, or with `retry_failed` any."""
        status = self.read_status_at(path)
        should_retry = status == FAILED
        if should_retry.any() and not retry_failed:
            errors = self.read_errors_at(path)[should_retry]
            should_retry[should_retry] = [error.startswith(TRANSIENT_ERROR_PREFIX) for error in errors]
        return (status == PENDING) | should_retry

    def read_feature_labels(self, name: str, kind: str) -> np.ndarray:
        """Return each feature's name if `kind` is "feature", or its block if it is "block"."""
        with self.translate_errors(path := f"{self.header.get_matrix_path(name)}_{kind}"):
            return self.open_array(path, allow_missing_chunks=False)[:].astype(object)

    def read_summary_blocks(self, name: str) -> list[str]:
        array = self.open_array(f"{self.header.get_matrix_path(name)}_block", allow_missing_chunks=False)
        return array.attrs[schema.SUMMARY_BLOCKS_KEY]

    def list_read_batches(self, names: Iterable[str]) -> list[slice]:
        """Return chunk-aligned row slices that hold about `READ_BATCH_BYTES` of the descriptors `names`."""
        matrices = [self.open_array(self.header.get_matrix_path(name)) for name in names]
        chunk_rows = max(matrix.chunks[0] for matrix in matrices)
        chunk_bytes = 4 * chunk_rows * sum(matrix.shape[1] for matrix in matrices)
        return split_range(0, self.header.row_count, max(1, READ_BATCH_BYTES // chunk_bytes) * chunk_rows)

    def list_chunk_rows(self, path: str, rows: slice | None = None) -> list[slice]:
        """Return the rows of each chunk of the array at `path`, within the chunk-aligned `rows` or the whole store."""
        start, stop, _ = (rows or slice(None)).indices(self.header.row_count)
        return split_range(start, stop, self.open_array(path).chunks[0])

    def read_features(self, name: str, rows: slice, record: dict[str, Any]) -> np.ndarray:
        """Return the features of `rows`, with NaN where a row is not done. Refuse if `record` has been replaced."""
        if self.read_record(name) != record:
            raise Refused(f'"{name}" in {self.location} was replaced while it was being read. Try again.')
        for _ in range(2):  # a concurrent run may have invalidated rows between the reads of two arrays
            features, is_done, is_stale = self.read_checked_features(self.header.get_matrix_path(name), rows)
            if not is_stale.any():
                features[~is_done] = np.nan
                return features
        raise DamagedStore(
            f'{self.location} is damaged in "{name}", rows {rows.start} to {rows.stop - 1}: missing or stale features '
            f"in {format_count(int(is_stale.sum()), 'finished row')}. Run extract again to recompute them, or "
            "verify --repair to set them pending."
        )

    def read_checked_features(self, path: str, rows: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `rows` of the feature matrix at `path`, a mask of the done rows, and a mask of the stale done rows.

        A done row is stale if its features are missing or fail its checksum.
        """
        is_done = self.read_status_at(path, rows) == DONE  # read first, because it is written last
        with self.translate_errors(f'"{path}", rows {rows.start} to {rows.stop - 1}'):
            features = self.open_array(path)[rows]
        is_stale = np.isnan(features[:, 0])
        if self.header.has_checksums and is_done.any():
            hashes, generations = self.read_column("hash", rows), self.read_column(get_generation_path(path), rows)
            checksums = compute_checksums(generations, hashes, features)
            is_stale |= checksums != self.read_column(get_checksum_path(path), rows)
        return features, is_done, is_done & is_stale
