"""Write a store, in an order that keeps it consistent if the process is killed at any point.

The client changes the store's structure through `StoreWriter`. Workers write their results with `write_results`.
"""

import posixpath
import secrets
import shutil
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec
from zarr.errors import ZarrUserWarning

from ..errors import Refused
from ..io.storage import call_with_retry, is_url, open_filesystem, sync_to_disk
from . import schema
from .reader import Store, StoreHeader, compute_checksums, get_checksum_path, get_generation_path, get_staging_path
from .schema import GENERATION, METADATA_CHECKSUM, METADATA_COLUMNS, PENDING, SKETCH_COLUMNS, ColumnSpec
from .storage import LeaseToken, RecordDirectory, open_zarr_store

APPEND_BATCH_ROWS = 2**16
WRITE_BATCH_CHUNKS = 64
MAX_RECORDED_FAILURES = 100
type RowValues = Mapping[int, Mapping[str, Any]]  # by row, and then by array


def ignore_zarr_warnings() -> AbstractContextManager[object]:
    """Ignore Zarr's warnings that consolidated metadata is an extension, and that the group contains our records."""
    return warnings.catch_warnings(action="ignore", category=ZarrUserWarning)


def compute_chunk_rows(feature_count: int) -> int:
    """Return the rows per chunk of a feature matrix. It is a power of two, so that it divides a stripe."""
    return min(schema.STRIPE_ROWS, 1 << max(schema.MAX_CHUNK_BYTES // (4 * feature_count), 1).bit_length() - 1)


def _create_generation() -> int:
    """Return a random generation. A counter would repeat if its chunk were lost or overwritten."""
    return schema.FIRST_GENERATION + 1 + secrets.randbelow(2**32 - schema.FIRST_GENERATION - 1)


def _assign_rows(array: Any, rows: np.ndarray, values: Any) -> None:
    """Set the ascending `rows` of `array` to `values`, with one read and one write per batch of adjacent chunks."""
    values = np.broadcast_to(values, (len(rows), *array.shape[1:]))
    chunk_indices = rows // array.chunks[0]
    boundaries = np.flatnonzero((np.diff(chunk_indices) > 1) | (np.diff(chunk_indices // WRITE_BATCH_CHUNKS) > 0)) + 1
    for batch_rows, batch_values in zip(np.split(rows, boundaries), np.split(values, boundaries), strict=True):
        span, span_values = slice(batch_rows[0], batch_rows[-1] + 1), batch_values
        if len(batch_rows) < span.stop - span.start:
            span_values = array[span]
            span_values[batch_rows - span.start] = batch_values
        array[span] = span_values


class StoreWriter(Store):
    """A store whose lease this run holds. `recovery.open_writer` creates it."""

    def __init__(self, location: str, header: StoreHeader, token: LeaseToken) -> None:
        super().__init__(location, header)
        self.token, self.backend = token, open_zarr_store(location, durable=True)
        self.filesystem, self.root = open_filesystem(location)

    def commit(self) -> None:
        """Write the header, and then the consolidated metadata that plain xarray reads."""
        self.token.check_valid()
        group = zarr.open_group(self.backend, mode="r+", zarr_format=3, use_consolidated=False)
        group.update_attributes(self.header.to_attributes())
        if not self.header.switching:
            with ignore_zarr_warnings():
                zarr.consolidate_metadata(self.backend, zarr_format=3)

    def recover(self) -> None:
        """Create the arrays of a new store, and complete or roll back whatever a killed run left unfinished."""
        header, records = self.header, RecordDirectory(self.location)
        if not self.filesystem.exists(f"{records.path}/zarr.json"):
            records.write_json("zarr", {"zarr_format": 3, "node_type": "group"})
        if not header.row_count:
            for name, spec in StoreHeader(header.identity).get_row_columns().items():
                self._create_array(name, spec, {"image": 0})
        self._finish_promotion()
        was_resized = self._resize_arrays(header.row_count)
        is_unconsolidated = b'"inline"' not in self.filesystem.cat_file(f"{self.root}/zarr.json") and header.row_count
        if self._remove_unlisted_arrays() or was_resized or header.uncommitted_arrays or is_unconsolidated:
            header.uncommitted_arrays.clear()
            self.commit()

    def write_values(self, path: str, rows: np.ndarray, values: Any) -> None:
        """Set the ascending `rows` of the array at `path` to `values`, which may be a scalar."""
        if len(rows):
            self.token.check_valid()
            _assign_rows(self.open_array(path), rows, values)

    def write_run_summary(self, extraction: object) -> None:
        """Record the `Extraction` of this run, with its first failures and without its traceback."""
        summary = {schema.RUN_KEYS[name]: value for name, value in vars(extraction).items()}
        summary |= {"failures": dict(islice(summary["failures"].items(), MAX_RECORDED_FAILURES)), "trace": []}
        RecordDirectory(self.location, "runs").write_json(f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}", summary)

    def create_column(self, path: str, spec: ColumnSpec, attributes: dict[str, Any] | None = None) -> None:
        """Create an array with one entry per row, and write all its chunks, since a missing one means damage."""
        self._create_array(path, spec, {"image": self.header.row_count}, attributes)[:] = spec.fill_value

    def add_column(self, name: str) -> None:
        """Add an empty text column. The next commit publishes it."""
        self._reserve_paths([name])
        self.create_column(name, schema.TEXT_COLUMN)
        self.header.columns.append(name)
        self.header.uncommitted_arrays.clear()

    def append_rows(self, table: pd.DataFrame, positions: np.ndarray) -> None:
        """Append the rows of `table` at `positions` as pending rows. Columns that it lacks get their fill values."""
        self._resize_arrays(self.header.row_count + len(positions))
        for batch in np.split(positions, range(APPEND_BATCH_ROWS, len(positions), APPEND_BATCH_ROWS)):
            rows, values = slice(self.header.row_count, self.header.row_count + len(batch)), table.iloc[batch]
            for name, spec in self.header.get_row_columns().items():
                self.open_array(name)[rows] = values[name].to_numpy() if name in values else spec.fill_value
            self.header.row_count = rows.stop

    def reset_rows(self, rows: np.ndarray) -> None:
        """Clear all that workers wrote to `rows`. The hash is cleared last, so a killed run detects a change again."""
        for path in self.header.list_matrix_paths():
            self.reset_features(path, rows)
        self.reset_sketches(rows)
        self.write_values(GENERATION, rows, _create_generation())
        for name, spec in ({METADATA_CHECKSUM: schema.CHECKSUM_COLUMN} | METADATA_COLUMNS).items():
            self.write_values(name, rows, spec.fill_value)

    def reset_features(self, path: str, rows: np.ndarray) -> None:
        """Set `rows` of the feature matrix at `path` pending, and invalidate any write to them that is in flight."""
        self.write_values(f"{path}_status", rows, PENDING)
        self.write_values(get_generation_path(path), rows, _create_generation())
        self.write_values(f"{path}_error", rows, "")
        self.write_values(path, rows, np.nan)

    def reset_sketches(self, rows: np.ndarray) -> None:
        """Clear `rows` of the `SKETCH_COLUMNS`, starting with the one that marks them as complete."""
        for name, spec in reversed(SKETCH_COLUMNS.items()):
            self.write_values(name, rows, spec.fill_value)

    def add_descriptor(
        self, name: str, record: dict[str, Any], feature_names: Any, block_names: Any, summary_blocks: Sequence[str]
    ) -> str:
        """Create the arrays of a descriptor, and return its matrix path. That is in staging if `name` exists."""
        header, is_replacement = self.header, name in self.header.descriptors
        if name in header.staged:
            header.staged.remove(name)
            self.commit()
        if not is_replacement:
            self._reserve_paths(header.list_descriptor_arrays(name))
        path, feature_count = get_staging_path(name) if is_replacement else name, len(feature_names)
        feature_axis, label_spec = {f"{name}_feature": feature_count}, ColumnSpec(str, "", feature_count)
        block_attributes = {schema.SUMMARY_BLOCKS_KEY: list(summary_blocks)}
        self._create_array(f"{path}_feature", label_spec, feature_axis)[:] = np.array(feature_names, str)
        self._create_array(f"{path}_block", label_spec, feature_axis, block_attributes)[:] = np.array(block_names, str)
        self.create_column(f"{path}_status", schema.STATUS_COLUMN, schema.STATUS_ATTRIBUTES)
        self.create_column(f"{path}_error", schema.ERROR_COLUMN)
        row_axis = {"image": header.row_count}
        self._create_array(get_generation_path(path), schema.GENERATION_COLUMN, row_axis)[:] = _create_generation()
        self.create_column(get_checksum_path(path), schema.CHECKSUM_COLUMN)
        matrix_spec = ColumnSpec(np.float32, np.nan, compute_chunk_rows(feature_count))
        self._create_array(path, matrix_spec, row_axis | feature_axis, record)
        (header.staged if is_replacement else header.descriptors).append(name)
        header.uncommitted_arrays.clear()
        return path

    def has_undersized_chunks(self, name: str) -> bool:
        """Return whether the descriptor `name` has many chunks of at most 1/16 of the usual size, as in format 1."""
        chunk_rows, feature_count = self.open_array(name).chunks
        return 16 * chunk_rows <= compute_chunk_rows(feature_count) and 16 * chunk_rows < self.header.row_count

    def update_record(self, name: str, record: dict[str, Any], affected_rows: np.ndarray) -> None:
        """Replace the record of the descriptor `name`, and set the `affected_rows` pending."""
        self.reset_features(name, affected_rows)
        self.open_array(name).attrs.put(record)
        self._arrays.clear()
        self.commit()

    def promote_staged(self, name: str) -> None:
        """Replace the descriptor `name` by its complete staged version. Readers use that from the first commit on."""
        self.header.staged.remove(name)
        self.header.switching.append(name)
        self.commit()
        self._finish_promotion()

    def remove_directory(self, path: str) -> None:
        """Delete the array or directory at `path`, if it exists."""
        self._arrays.clear()
        directory = f"{self.root}/{path}"
        if is_url(self.location):  # fsspec's `rm` would expand the path as a glob
            for file in (file for file in self.filesystem.find(f"{directory}/") if file.startswith(f"{directory}/")):
                self.filesystem.rm_file(file)
        else:
            with suppress(FileNotFoundError):
                call_with_retry(shutil.rmtree, directory)

    def _create_array(self, path: str, spec: ColumnSpec, sizes: dict[str, int], attributes: Any = None) -> Any:
        """Create an array with `sizes` by dimension name, chunked along the first. Overwrite a killed run's array."""
        self._arrays.clear()
        sizes = sizes | ({f"{path}_byte": spec.byte_count} if spec.byte_count else {})
        return zarr.create_array(
            self.backend,
            name=path,
            shape=(shape := tuple(sizes.values())),
            chunks=(spec.chunk_rows, *shape[1:]),
            dtype=spec.dtype,
            fill_value=spec.fill_value,
            dimension_names=tuple(sizes),
            attributes=attributes,
            compressors=(ZstdCodec(level=1), Crc32cCodec()),
            chunk_key_encoding={"name": "default", "separator": "."},
            overwrite=True,
            config={"write_empty_chunks": True},
        )

    def _resize_arrays(self, row_count: int) -> bool:
        """Give every array `row_count` rows, and return whether any had another size."""
        self._arrays.clear()
        arrays = map(self.open_array, (*self.header.get_row_columns(), *self.header.list_matrix_paths()))
        mismatched_arrays = [array for array in arrays if array.shape[0] != row_count]
        for array in mismatched_arrays:
            array.resize((row_count, *array.shape[1:]))
        self._arrays.clear()
        return bool(mismatched_arrays)

    def _reserve_paths(self, paths: list[str]) -> None:
        """Commit the `paths` of arrays about to be created, so that a later run can tell them from a user's files."""
        if existing_paths := [path for path in paths if self.filesystem.exists(f"{self.root}/{path}")]:
            raise Refused(f"{self.location}/{existing_paths[0]} is in the way. Move it, or choose another name.")
        self.header.uncommitted_arrays = paths
        self.commit()

    def _remove_unlisted_arrays(self) -> bool:
        """Delete our arrays that the header does not list, and return whether there were any. Keep a user's files."""
        header, reserved, unlisted_paths = self.header, self.header.uncommitted_arrays, []
        descriptor_arrays = map(header.list_descriptor_arrays, header.list_matrix_paths())
        listed_paths = set(header.get_row_columns()).union(*descriptor_arrays)
        for prefix in ("", f"{schema.STAGING}/"):
            with suppress(FileNotFoundError):
                for entry in self.filesystem.ls(f"{self.root}/{prefix}", detail=False):
                    path = prefix + posixpath.basename(entry)
                    if path not in listed_paths and (self.filesystem.isdir(entry) if prefix else path in reserved):
                        unlisted_paths.append(path)
        for path in unlisted_paths:
            self.remove_directory(path)
        return bool(unlisted_paths)

    def _finish_promotion(self) -> None:
        """Copy the arrays of the `switching` descriptors from staging to their final paths. It is idempotent."""
        if not (paths := [path for name in self.header.switching for path in self.header.list_descriptor_arrays(name)]):
            return
        for path in paths:
            self.remove_directory(path)
        for path in paths:
            self._copy_array(f"{self.root}/{get_staging_path(path)}", f"{self.root}/{path}")
        self.header.switching.clear()
        self.commit()
        self._remove_unlisted_arrays()
        self.commit()

    def _copy_array(self, source: str, target: str) -> None:
        copies = {file: f"{target}/{posixpath.basename(file)}" for file in self.filesystem.find(source)}
        for file, copy in copies.items():  # zarr.json sorts last
            self.filesystem.cp_file(file, copy)
        for path in () if is_url(self.location) else (*copies.values(), target):
            call_with_retry(sync_to_disk, path)


def write_results(
    store: Store,
    token: LeaseToken,
    metadata: RowValues,
    features: Mapping[str, Mapping[int, np.ndarray]],
    errors: Mapping[str, Mapping[int, str]],
) -> None:
    """Write the image `metadata` of some rows, and their `features` or `errors` by matrix path. It is idempotent.

    Generations are always read before `token` is checked, so a task that outlives its run cannot write a valid
    checksum for a row that a later run has invalidated.
    """
    with store.translate_errors("a chunk that is being updated"):
        _write_metadata(store, token, metadata)
        _write_sketches(store, token, metadata)
        for path in dict.fromkeys([*features, *errors]):
            _write_outcomes(store, token, path, metadata, features.get(path, {}), errors.get(path, {}))


def _write_metadata(store: Store, token: LeaseToken, metadata: RowValues) -> None:
    rows = np.array(sorted(metadata), int)
    # A file that could not be decoded gives only its hash, which must not clear what another descriptor recorded.
    is_decoded = np.array(["width" in metadata[row] for row in rows], bool)
    if not is_decoded.all():
        rows = rows[is_decoded | (_read_rows(store, METADATA_CHECKSUM, rows) == 0)]
    if len(rows):
        columns = _build_columns(METADATA_COLUMNS, metadata, rows)
        checksums = compute_checksums(_read_rows(store, GENERATION, rows), *columns.values())
        _write_columns(store, token, rows, columns | {METADATA_CHECKSUM: checksums})


def _write_sketches(store: Store, token: LeaseToken, metadata: RowValues) -> None:
    if len(rows := np.array(sorted(row for row in metadata if schema.APPEARANCE in metadata[row]), int)):
        columns, hashes = _build_columns(SKETCH_COLUMNS, metadata, rows), [metadata[row]["hash"] for row in rows]
        checksums = compute_checksums(_read_rows(store, GENERATION, rows), np.array(hashes), *columns.values())
        _write_columns(store, token, rows, {schema.SKETCH_CHECKSUM: checksums} | columns)


def _write_outcomes(
    store: Store,
    token: LeaseToken,
    path: str,
    metadata: RowValues,
    features_by_row: Mapping[int, np.ndarray],
    errors_by_row: Mapping[int, str],
) -> None:
    if not len(rows := np.array(sorted({*features_by_row, *errors_by_row}), int)):
        return
    is_done = np.array([row not in errors_by_row for row in rows])
    features = np.full((len(rows), store.open_array(path).shape[1]), np.nan, np.float32)
    for index in np.flatnonzero(is_done):
        features[index] = features_by_row[rows[index]]
    errors = np.array([errors_by_row.get(row, "") for row in rows])
    hashes = np.array([metadata.get(row, {}).get("hash", "") for row in rows])
    generations = _read_rows(store, get_generation_path(path), rows)
    checksums = compute_checksums(generations, hashes, errors)
    checksums[is_done] = compute_checksums(generations[is_done], hashes[is_done], features[is_done])
    columns = {path: features, f"{path}_error": errors, get_checksum_path(path): checksums}
    # The status is last, so that a row marked done always has its features, its hash and its checksum.
    _write_columns(store, token, rows, columns | {f"{path}_status": np.where(is_done, schema.DONE, schema.FAILED)})


def _build_columns(specs: Mapping[str, ColumnSpec], metadata: RowValues, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Return the `metadata` of `rows` for each array in `specs`, in its stored type. A missing value is filled."""
    columns = {}
    for name, spec in specs.items():
        default = np.full(spec.byte_count, spec.fill_value) if spec.byte_count else spec.fill_value
        columns[name] = np.array([metadata[row].get(name, default) for row in rows], spec.dtype)
    return columns


def _read_rows(store: Store, path: str, rows: np.ndarray) -> np.ndarray:
    return store.open_array(path, allow_missing_chunks=False).oindex[rows]


def _write_columns(store: Store, token: LeaseToken, rows: np.ndarray, columns: Mapping[str, np.ndarray]) -> None:
    token.check_valid()
    for path, values in columns.items():
        _assign_rows(store.open_array(path), rows, values)
