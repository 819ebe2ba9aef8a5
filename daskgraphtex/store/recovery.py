"""Bring a store to a consistent state: open it for writing, and find and repair corrupt chunks and stale rows."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import compress
from typing import NamedTuple
from uuid import uuid4

import numpy as np
import zarr
from zarr.errors import ContainsGroupError

from ..errors import DamagedStore
from ..images.fingerprint import APPEARANCE_DTYPE
from ..io.files import VERSION_KEYS
from ..io.storage import translate_storage_errors
from . import schema
from .migrations import upgrade_format
from .reader import Store, StoreHeader, compute_checksums, get_checksum_path, get_generation_path, read_header
from .schema import DONE, FAILED, GENERATION, METADATA_CHECKSUM, METADATA_COLUMNS, SKETCH_CHECKSUM, SKETCH_COLUMNS
from .storage import RecordDirectory, acquire_lease, open_zarr_store
from .writer import StoreWriter

THREAD_COUNT = 4
MAX_PASSES = 3  # a corrupt chunk hides the stale rows of its stripe until the next pass; the last one confirms
METADATA, SKETCHES = "hash", schema.FINGERPRINT  # the paths that represent `METADATA_COLUMNS` and `SKETCH_COLUMNS`
type StripeChecker = Callable[[Sequence[RowRange]], Sequence[bool]]


class RowRange(NamedTuple):
    """Consecutive rows of the array at `path`."""

    path: str
    start: int
    stop: int

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)


class CorruptChunk(RowRange):
    """The rows of a chunk that cannot be read. Any other damaged `RowRange` is readable, but fails its checksums."""


@contextmanager
def open_writer(location: str) -> Iterator[StoreWriter]:
    """Acquire the lease of the store at `location`. Create the store, recover it and upgrade it as needed."""
    with translate_storage_errors(location):
        if not read_header(location):
            attributes = StoreHeader(uuid4().hex).to_attributes()
            with suppress(ContainsGroupError):  # a concurrent run created it first
                zarr.create_group(open_zarr_store(location, durable=True), attributes=attributes)
        with acquire_lease(location) as token:
            writer = StoreWriter(location, Store.open(location).header, token)
            writer.recover()
            if writer.header.format_version < schema.FORMAT_VERSION:
                upgrade_format(writer)
            yield writer


def repair_stale_writes(writer: StoreWriter, check_stripes: StripeChecker | None = None) -> int:
    """Inspect the stripes that changed since their last inspection, and return the number of rows that were reset.

    `check_stripes` computes `is_stripe_valid` elsewhere, so that only damaged stripes are read in this process.
    """
    records, recorded_versions, reset_rows = RecordDirectory(writer.location, "verified"), set[str](), set[int]()
    with suppress(FileNotFoundError, DamagedStore):
        recorded_versions = set(records.read_json("stripes").get("versions", ()))
    valid_versions = recorded_versions
    for _ in range(MAX_PASSES):
        versions = _read_stripe_versions(writer)  # before the data, so that a write in between is noticed next time
        stripes = [stripe for stripe, version in versions.items() if version not in valid_versions]
        if check_stripes and stripes:
            stripes = [stripe for stripe, is_valid in zip(stripes, check_stripes(stripes), strict=True) if not is_valid]
        damage_by_stripe = inspect_stripes(writer, stripes, include_unfinished=True)
        valid_versions = {version for stripe, version in versions.items() if not damage_by_stripe.get(stripe)}
        if not (damaged_ranges := set().union(*damage_by_stripe.values())):
            break
        repair_damage(writer, damaged_ranges)
        reset_rows.update(*(range(start, stop) for _, start, stop in damaged_ranges))
    if valid_versions != recorded_versions:
        records.write_json("stripes", {"versions": sorted(valid_versions)})
    return len(reset_rows)


def _read_stripe_versions(writer: StoreWriter) -> dict[RowRange, str]:
    """Return for each stripe a digest of its chunks' sizes and ETags or modification times, from listings alone."""

    @cache
    def list_chunk_versions(path: str) -> dict[str, tuple[int, object]]:
        return {
            posixpath.basename(file): (info["size"], next((info[key] for key in VERSION_KEYS if key in info), None))
            for file, info in writer.filesystem.find(f"{writer.root}/{path}").items()
        }

    versions = {}
    for stripe in list_stripes(writer):
        chunk_versions = [
            list_chunk_versions(path).get(_get_chunk_key(writer, path, rows.start))
            for path in _list_inspected_arrays(writer, stripe.path)
            for rows in writer.list_chunk_rows(path, stripe.rows)
        ]
        # The digests are stored, so this text must not depend on the names of a class or its fields.
        text = "(RowRange(path={!r}, start={}, stop={}), {})".format(*stripe, chunk_versions)
        versions[stripe] = hashlib.sha256(text.encode()).hexdigest()[:16]
    return versions


def _get_chunk_key(store: Store, path: str, row: int) -> str:
    """Return the file name of the chunk that holds `row` of the array at `path`."""
    array = store.open_array(path)
    return array.metadata.encode_chunk_key((row // array.chunks[0], 0)[: array.ndim])


def list_stripes(store: Store) -> list[RowRange]:
    """Return the units of inspection: each stripe of `METADATA`, of `SKETCHES` and of every feature matrix."""
    header = store.header
    return [
        RowRange(path, start, min(start + schema.STRIPE_ROWS, header.row_count))
        for path in [METADATA, SKETCHES] * header.has_checksums + header.list_matrix_paths()
        for start in range(0, header.row_count, schema.STRIPE_ROWS)
    ]


def _list_inspected_arrays(store: Store, path: str) -> list[str]:
    """Return the arrays that `_inspect_stripe` reads for a stripe of `path`."""
    if path == METADATA:
        status_paths = [f"{matrix_path}_status" for matrix_path in store.header.list_matrix_paths()]
        return [*METADATA_COLUMNS, GENERATION, METADATA_CHECKSUM, *status_paths]
    if path == SKETCHES:
        return [*SKETCH_COLUMNS, "hash", GENERATION, SKETCH_CHECKSUM]
    return [path, "hash", *store.header.get_descriptor_columns(path)]


def is_stripe_valid(store: Store, stripe: RowRange) -> bool:
    """Return whether `stripe` is readable and all its rows match their checksums."""
    return not _inspect_stripe(store, stripe, include_unfinished=True)


def inspect_stripes(store: Store, stripes: list[RowRange], include_unfinished: bool) -> dict[RowRange, set[RowRange]]:
    """Return the damaged rows of each of `stripes`.

    `include_unfinished` also looks for leftover values in rows that are not done, as a killed run can leave them too.
    """
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        return dict(executor.map(lambda stripe: (stripe, _inspect_stripe(store, stripe, include_unfinished)), stripes))


def _inspect_stripe(store: Store, stripe: RowRange, include_unfinished: bool) -> set[RowRange]:
    """Return the stale rows of `stripe`, or else the corrupt chunks that prevent checking them."""
    find_stale = {METADATA: _find_stale_metadata, SKETCHES: _find_stale_sketches}.get(stripe.path, _find_stale_outcomes)
    try:
        is_stale = find_stale(store, stripe, include_unfinished)
    except DamagedStore:
        return find_corrupt_chunks(store, _list_inspected_arrays(store, stripe.path), stripe.rows)
    edges = stripe.start + np.flatnonzero(np.diff(is_stale, prepend=False, append=False))
    return {RowRange(stripe.path, *bounds) for bounds in edges.reshape(-1, 2).tolist()}


def _find_stale_metadata(store: Store, stripe: RowRange, include_unfinished: bool) -> np.ndarray:
    read_column = partial(store.read_column, rows=stripe.rows)
    is_done = np.any([read_column(f"{path}_status") == DONE for path in store.header.list_matrix_paths()], axis=0)
    columns, checksums = {name: read_column(name) for name in METADATA_COLUMNS}, read_column(METADATA_CHECKSUM)
    is_blank = np.all([checksums == 0, *(columns[name] == METADATA_COLUMNS[name].fill_value for name in columns)], 0)
    is_mismatch = checksums != compute_checksums(read_column(GENERATION), *columns.values())
    return np.where(is_done, is_mismatch | (columns["width"] == 0), is_mismatch & ~is_blank & include_unfinished)


def _find_stale_sketches(store: Store, stripe: RowRange, include_unfinished: bool) -> np.ndarray:
    read_column = partial(store.read_column, rows=stripe.rows)
    columns = {name: read_column(name) for name in reversed(SKETCH_COLUMNS)}  # opposite to the order of writes
    generations = read_column(GENERATION)
    is_complete = columns[schema.APPEARANCE].view(APPEARANCE_DTYPE)["side"][:, 0] > 0
    # A sketch that format 2 stored has neither a colour profile nor a checksum.
    has_checksum = (columns[schema.COLOUR_PROFILE] != 0) | (generations != schema.FIRST_GENERATION)
    checksums = compute_checksums(generations, read_column("hash"), *reversed(columns.values()))
    is_mismatch = has_checksum & (checksums != read_column(SKETCH_CHECKSUM))
    has_values = np.any([column.reshape(len(column), -1).any(axis=1) for column in columns.values()], axis=0)
    return np.where(is_complete, is_mismatch, has_values & include_unfinished)


def _find_stale_outcomes(store: Store, stripe: RowRange, include_unfinished: bool) -> np.ndarray:
    path, read_column = stripe.path, partial(store.read_column, rows=stripe.rows)
    status, errors, stale_masks, feature_masks = read_column(f"{path}_status"), read_column(f"{path}_error"), [], []
    for chunk_rows in store.list_chunk_rows(path, stripe.rows):
        features, _, is_stale = store.read_checked_features(path, chunk_rows)
        stale_masks.append(is_stale)
        feature_masks.append(~np.isnan(features[:, 0]))
    is_failed = status == FAILED
    is_stale = np.concatenate(stale_masks) | (is_failed & np.concatenate(feature_masks) & include_unfinished)
    if store.header.has_checksums:
        generations, checksums = read_column(get_generation_path(path)), read_column(get_checksum_path(path))
        is_stale |= (status == DONE) & (errors != "")
        if is_failed.any():
            # A row that failed before its file was hashed may since have got a hash from another descriptor.
            is_mismatch = compute_checksums(generations, errors) != checksums
            is_mismatch &= compute_checksums(generations, read_column("hash"), errors) != checksums
            is_stale |= is_failed & is_mismatch
    return is_stale


def find_corrupt_chunks(store: Store, paths: Iterable[str], rows: slice | None = None) -> set[RowRange]:
    """Return the unreadable chunks of the arrays at `paths`, within `rows` or the whole store."""
    candidates, matrix_paths = [], store.header.list_matrix_paths()
    for path in paths:
        try:
            candidates += [CorruptChunk(path, part.start, part.stop) for part in store.list_chunk_rows(path, rows)]
        except DamagedStore:
            cause = f"{store.location}/{path}/zarr.json is missing or damaged, and cannot be repaired."
            raise DamagedStore(f"{cause} Restore it from a backup, or extract into a new store.") from None

    def is_corrupt(chunk: RowRange) -> bool:
        with suppress(DamagedStore), store.translate_errors(chunk.path):
            store.open_array(chunk.path, allow_missing_chunks=chunk.path in matrix_paths)[chunk.rows]
            return False
        return True

    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        return set(compress(candidates, executor.map(is_corrupt, candidates)))


def repair_damage(writer: StoreWriter, damaged_ranges: set[RowRange]) -> None:
    """Replace the corrupt chunks with fill values, and leave all affected rows for the next extraction to compute."""
    rows_by_path = defaultdict[str, list[int]](list)
    # Columns first: setting rows pending needs their status to be readable.
    for damage in sorted(damaged_ranges, key=lambda damage: damage.path in writer.header.list_matrix_paths()):
        if isinstance(damage, CorruptChunk):
            _clear_chunk(writer, damage)
        rows_by_path[damage.path] += range(damage.start, damage.stop)
    for path, rows in rows_by_path.items():
        _invalidate_rows(writer, path, np.unique(rows))


def _clear_chunk(writer: StoreWriter, chunk: RowRange) -> None:
    path, rows = chunk.path, np.arange(chunk.start, chunk.stop)
    if path in writer.header.list_matrix_paths():
        writer.write_values(f"{path}_status", rows, schema.PENDING)
    writer.token.check_valid()
    with suppress(FileNotFoundError):
        writer.filesystem.rm_file(f"{writer.root}/{path}/{_get_chunk_key(writer, path, chunk.start)}")
    values = np.array([f"lost#{row}" for row in rows]) if path == "image" else writer.open_array(path).fill_value
    writer.write_values(path, rows, values)


def _invalidate_rows(writer: StoreWriter, path: str, rows: np.ndarray) -> None:
    """Reset whatever depends on `rows` of the damaged array at `path`."""
    matrix_paths = writer.header.list_matrix_paths()
    matrices = {array: matrix for matrix in matrix_paths for array in writer.header.list_descriptor_arrays(matrix)}
    if path in matrices:
        writer.reset_features(matrices[path], rows)
    elif path in (*METADATA_COLUMNS, GENERATION, METADATA_CHECKSUM):
        writer.reset_rows(rows)
    elif path in (*SKETCH_COLUMNS, SKETCH_CHECKSUM):
        writer.remove_directory(f"{schema.RECORDS}/duplicates")  # these caches are keyed by hashes, not by sketches
        writer.reset_sketches(rows)
    elif path != schema.STAMP:  # the features are valid; the next extraction finds their files again, by id or by hash
        writer.write_values("present", rows, False)
