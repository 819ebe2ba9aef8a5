"""The plan of an extraction: which rows and arrays change, and what must be computed. Planning writes nothing."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...config.options import ReadOptions, UpdateOptions
from ...config.settings import format_spec_value
from ...datasets.collection import Collection, iter_sources, mark_first_rows
from ...datasets.intensity import sample_float_statistics
from ...datasets.listing import MASK_SIDECAR_SUFFIX
from ...descriptors.base import BUILT_IN_DESCRIPTORS, RecordedDescriptor, rebuild_descriptor
from ...descriptors.record import ASSUMED_SIZE_KEY, DescriptorRecord, find_record_differences, parse_read_options
from ...errors import Refused
from ...formatting import format_count
from ...images.source import FileMapper, compute_content_hash
from ..migrations import find_outdated_rows
from ..reader import Store, StoreHeader, get_staging_path
from ..schema import DECODER_REVISION, DONE, FAILED, LISTING_COLUMNS, PIXEL_SIZE, STAMP
from .options import format_tiling_flags, get_discovery_fields, restore_manifest_values


class ArrayAction(Enum):
    """What happens to a descriptor's arrays before its rows are computed."""

    KEEP = auto()
    UPDATE_RECORD = auto()  # the change of its record affects only the rows of `find_affected_rows`
    CREATE = auto()


class DescriptorTarget(NamedTuple):
    """A descriptor of a run, and the `path` of its arrays: its `name`, or the staging path of a replacement."""

    name: str
    path: str
    recorded: RecordedDescriptor
    action: ArrayAction


@dataclass(frozen=True)
class ExtractionPlan:
    """Everything that one run will do to a store. Masks have one entry for each row of `collection`."""

    collection: Collection  # indexed by the store's rows, and with each file's `hash` where that is still valid
    read_options: ReadOptions
    changes: RowChanges
    invalidated_rows: np.ndarray  # the store's rows whose features are no longer valid
    outdated_missing_rows: np.ndarray  # the store's rows whose files are missing, and would now be decoded differently
    header_fields: dict[str, Any]  # new values for the `StoreHeader`
    targets: list[DescriptorTarget]
    pending_masks: dict[str, np.ndarray]  # the rows to compute, by the path of each target
    fingerprint_mask: np.ndarray  # the rows to fingerprint
    notes: list[str]

    @property
    def pending_mask(self) -> np.ndarray:
        """The rows for which any descriptor is computed."""
        return np.any(list(self.pending_masks.values()), axis=0)


def plan_extraction(
    store: Store,
    collection: Collection,
    descriptors: Mapping[str, RecordedDescriptor],
    read_options: ReadOptions,
    options: UpdateOptions,
    file_mapper: FileMapper,
) -> ExtractionPlan:
    """Return the plan that brings `store` up to date with `collection` and `descriptors`, or raise `Refused`."""
    header = store.header
    _check_descriptor_names(store, descriptors, list(collection.rows.columns), options.replace)
    _check_one_dimensionality(store, descriptors, options.replace)
    if collection.tiling.tile_size:
        _check_one_scale(store, descriptors)
    tiling_fields = _get_tiling_fields(store, collection)
    stored = store.read_columns([*LISTING_COLUMNS, "hash", *header.columns])
    collection = _exclude_dangling_links(collection, stored)
    changes = RowChanges(store, stored, collection, file_mapper)
    store_rows, is_new, notes = changes.store_rows, changes.store_rows >= header.row_count, changes.notes

    def to_collection_mask(store_mask: np.ndarray) -> np.ndarray:
        """Convert a mask of the store's rows to one of the collection's rows, in which new rows are False."""
        return np.append(store_mask.astype(bool), False)[np.where(is_new, -1, store_rows)]

    is_outdated = np.zeros(header.row_count, bool)
    if header.row_count and header.decoder_revision < DECODER_REVISION:
        is_outdated = find_outdated_rows(store, collection, store_rows, file_mapper, notes)
    must_read = is_new | np.isin(store_rows, changes.changed_rows) | to_collection_mask(is_outdated)
    is_first_row = mark_first_rows(collection.rows)
    is_unsketched = (store.read_appearances()["side"] == 0) | (store.read_colour_profiles() == 0)
    lacks_fingerprint = to_collection_mask(is_unsketched)
    targets = [_choose_target(store, name, recorded, options.replace) for name, recorded in descriptors.items()]

    float_white, creates_arrays = header.float_white, any(target.action is ArrayAction.CREATE for target in targets)
    reads_files = creates_arrays or (is_first_row & (must_read | lacks_fingerprint)).any()
    if read_options.float_white or (reads_files and collection.may_have_floats):
        needs_brightness = any(recorded.descriptor.needs_brightness for recorded in descriptors.values())
        float_white, is_stale = _resolve_float_white(store, collection, read_options, needs_brightness, notes)
        must_read |= to_collection_mask(is_stale)

    def find_pending_rows(path: str) -> np.ndarray:
        return must_read | to_collection_mask(store.read_pending_mask(path, options.retry_failed))

    pending_masks = {}
    for name, path, recorded, action in targets:
        pending_masks[path] = np.ones_like(is_new) if action is ArrayAction.CREATE else find_pending_rows(path)
        if action is ArrayAction.UPDATE_RECORD:
            pending_masks[path] |= to_collection_mask(find_affected_rows(store, name, recorded.record))
    for name in header.descriptors:
        if name not in descriptors and (is_pending := find_pending_rows(name)).any():
            try:
                targets.append(_rebuild_target(store, name))
                pending_masks[name] = is_pending
            except Refused as error:
                notes.append(f'"{name}" has rows that stay pending. {error}')

    # A file that could not be decoded is fingerprinted only when it is retried.
    is_readable = np.any([*pending_masks.values(), to_collection_mask(store.read_column("width") > 0)], axis=0)
    hashes = np.append(stored["hash"].to_numpy(object), "")[np.where(must_read, -1, store_rows)]
    dropped_rows = changes.droppable_rows if options.drop_missing else changes.droppable_rows[:0]
    header_fields = get_discovery_fields(header, collection) | tiling_fields
    header_fields |= {"float_white": float_white, "is_float_white_explicit": bool(read_options.float_white)}
    header_fields |= {"manifest_columns": changes.manifest_columns, "decoder_revision": DECODER_REVISION}
    header_fields["tiling_flags"] = format_tiling_flags(read_options) if any(collection.tiling) else ""
    return ExtractionPlan(
        collection=replace(collection, rows=collection.rows.assign(hash=hashes).set_axis(store_rows)),
        read_options=replace(read_options, float_white=float_white),
        changes=changes,
        invalidated_rows=np.union1d(store_rows[must_read & ~is_new], dropped_rows),
        outdated_missing_rows=np.setdiff1d(np.flatnonzero(is_outdated), store_rows),
        header_fields=header_fields,
        targets=targets,
        pending_masks=pending_masks,
        fingerprint_mask=is_first_row & (must_read | lacks_fingerprint) & is_readable,
        notes=notes,
    )


def _resolve_float_white(
    store: Store, collection: Collection, read_options: ReadOptions, needs_brightness: bool, notes: list[str]
) -> tuple[float | None, np.ndarray]:
    """Return the white level of floating-point images, and a mask of the store's rows that may have used another.

    The level is inferred once for each store, and changes only if `read_options.float_white` says so.
    """
    header, is_stale = store.header, np.zeros(store.header.row_count, bool)
    if header.float_white and read_options.float_white in (None, header.float_white):
        return header.float_white, is_stale
    include_scaled = not header.row_count  # existing rows were read from stored values
    statistics = sample_float_statistics(collection.root, collection.rows, read_options.page, include_scaled)
    if white := read_options.float_white or statistics.infer_white_level(needs_brightness and not read_options.range):
        if not read_options.range:
            notes.append(f"Images of floats are read from 0 to {white:g}; --float-white changes that.")
        if not all(store.read_record(name)["reading_range"] for name in header.descriptors):
            is_stale = np.isin(store.read_column("bits"), [32, 64, *statistics.bit_depths])
        if stale_count := int(is_stale.sum()):
            notes.append(f"Computing {format_count(stale_count, 'row')} again, as the white level may have changed.")
    return white, is_stale


def _check_descriptor_names(
    store: Store, descriptors: Mapping[str, RecordedDescriptor], columns: list[str], can_replace: bool
) -> None:
    """Raise `Refused` if a name in `descriptors` is taken, or is stored with different settings."""
    for name, recorded in descriptors.items():
        if name not in store.header.descriptors:
            if store.header.has_name_conflict(name, {*descriptors} - {name}, columns):
                raise Refused(f'"{name}" is the name of a column in {store.location}. Add name=... to the SPEC.')
        elif not can_replace and (keys := _find_conflicting_keys(store, name, recorded)):
            old_settings, new_settings = (
                ", ".join(f"{key.removeprefix('reading_')}={format_spec_value(record.get(key))}" for key in keys)
                for record in (store.read_record(name), recorded.record)
            )
            raise Refused(
                f'{store.location} holds "{name}" with {old_settings}, not {new_settings}. Add name=... to the SPEC '
                "to keep both (in Python, pass {name: descriptor}), or pass --replace."
            )


def _check_one_dimensionality(store: Store, descriptors: Mapping[str, RecordedDescriptor], can_replace: bool) -> None:
    """Raise `Refused` if `store` would hold the features of both volumes and 2-D images."""
    has_volumes = any(recorded.record.get("reading_volumes") for recorded in descriptors.values())
    for name in store.header.descriptors:
        is_other = bool(store.read_record(name).get("reading_volumes")) != has_volumes
        if is_other and not (name in descriptors and (can_replace or not (store.read_status(name) == DONE).any())):
            kinds = ("2-D images", "volumes") if has_volumes else ("volumes", "2-D images")
            raise Refused(f'{store.location} holds "{name}" of {kinds[0]}, and these are {kinds[1]}. Name a new store.')


def _check_one_scale(store: Store, descriptors: Mapping[str, RecordedDescriptor]) -> None:
    """Raise `Refused` if a tile of a fixed size would show another area to each descriptor of `store`."""
    records = {name: store.read_record(name) for name in store.header.descriptors}
    records |= {name: recorded.record for name, recorded in descriptors.items()}
    scales = {(record.get("reading_resolution"), record.get("reading_pixel_size")) for record in records.values()}
    if len(scales) > 1 and any(resolution for resolution, _ in scales):
        raise Refused(
            f"The descriptors of {store.location} share their tiles, so they need one --resolution and --pixel-size. "
            f"Name all of them ({', '.join(records)}) with --replace, or name a new store."
        )


def _find_conflicting_keys(store: Store, name: str, recorded: RecordedDescriptor) -> list[str]:
    """Return the keys in which `recorded` differs from the stored record, if incompatible features would be mixed."""
    stored_record = store.read_record(name)
    keys = find_record_differences(stored_record, recorded.record)
    if len(keys) == 1 and keys[0] in _list_unset_keys(stored_record):  # the affected rows are recomputed
        return []
    return keys if keys and (store.read_status(name) == DONE).any() else []


def _list_unset_keys(record: DescriptorRecord) -> list[str]:
    """Return the keys that the user has not set in `record`, and whose first value affects only some rows."""
    keys = ["reading_page"] if record["reading_page"] is None else []
    return keys + ["reading_pixel_size"] * (ASSUMED_SIZE_KEY in record or "reading_pixel_size" not in record)


def find_affected_rows(store: Store, name: str, record: DescriptorRecord) -> np.ndarray:
    """Return a mask of the rows that can change when `record` replaces that of the descriptor `name`.

    Besides failures, a first `--pixel-size` affects files that state none, and a first `--page` TIFFs.
    """
    is_failed = store.read_status(name) == FAILED
    if find_record_differences(store.read_record(name), record) == ["reading_pixel_size"]:
        return np.asarray(is_failed | (store.read_column(PIXEL_SIZE) == 0))
    return np.asarray(is_failed | (store.read_column("format") == "TIFF"))


def _choose_target(store: Store, name: str, recorded: RecordedDescriptor, can_replace: bool) -> DescriptorTarget:
    """Return the target of a requested descriptor: its current arrays if they are compatible, or else new ones."""
    if name not in store.header.descriptors:
        return DescriptorTarget(name, name, recorded, ArrayAction.CREATE)
    if _has_intact_labels(store, name, can_replace):
        if (stored_record := store.read_record(name)) == recorded.record:
            return DescriptorTarget(name, name, recorded, ArrayAction.KEEP)
        keys = find_record_differences(stored_record, recorded.record)
        if keys in ([], ["reading_page"], ["reading_pixel_size"]) and not _find_conflicting_keys(store, name, recorded):
            return DescriptorTarget(name, name, recorded, ArrayAction.UPDATE_RECORD)
    path = get_staging_path(name)
    is_staged = name in store.header.staged
    can_resume = is_staged and not find_record_differences(store.read_record_at(path), recorded.record)
    return DescriptorTarget(name, path, recorded, ArrayAction.KEEP if can_resume else ArrayAction.CREATE)


def _has_intact_labels(store: Store, name: str, can_replace: bool) -> bool:
    """Return whether the feature and block names of `name` are readable. Without `can_replace`, damage is raised."""
    try:
        return all(len(store.read_feature_labels(name, kind)) for kind in ("feature", "block"))
    except Refused:
        if can_replace:
            return False
        raise


def _rebuild_target(store: Store, name: str) -> DescriptorTarget:
    """Return the target of a stored descriptor that was not requested, so that it stays up to date too.

    Raise `Refused` for a user's descriptor, as a store alone must not cause code to be imported.
    """
    record = store.read_record(name)
    if record["descriptor"] not in BUILT_IN_DESCRIPTORS:
        raise Refused("Name it with -d, and with the options that it was made with.")
    recorded = RecordedDescriptor.from_descriptor(rebuild_descriptor(record), parse_read_options(record))
    return DescriptorTarget(name, name, recorded, ArrayAction.KEEP)


def _get_tiling_fields(store: Store, collection: Collection) -> dict[str, Any]:
    """Return the header fields that determine the pixels of each id. Raise `Refused` if `store` has other values."""
    tiles, tile_size, _, regions, _ = collection.tiling
    has_masks = not all(mask.endswith(MASK_SIDECAR_SUFFIX) for mask in {*collection.rows["mask"].unique()} - {""})
    fields: dict[str, Any] = {"tiles": list(tiles) if tiles else None, "tile_size": tile_size, "regions": regions}
    fields["has_masks"] = has_masks
    if store.header.row_count and (new_header := replace(store.header, **fields)) != store.header:
        raise Refused(
            f"{store.location} was made with {_format_tiling(store.header)}, not {_format_tiling(new_header)}. "
            "Give the same options, or name a new store."
        )
    return fields


def _format_tiling(header: StoreHeader) -> str:
    flag = f"--tile-size {header.tile_size}" if header.tile_size else "--regions" if header.regions else "no tiles"
    flag = "--tiles {}x{}".format(*header.tiles) if header.tiles else flag
    return f"{flag} and {'masks' if header.has_masks else 'no masks'}"


def _exclude_dangling_links(collection: Collection, stored: pd.DataFrame) -> Collection:
    """Drop the dangling links that have stored features. Their disk may be unmounted, so they count as missing."""
    rows = collection.rows
    is_dangling = (rows["modified"] == "") | rows["modified"].str.startswith(" ")
    if is_dangling.any():
        is_dangling &= rows["image"].isin(stored["image"][stored["hash"] != ""])
    if is_dangling.all():
        raise Refused(f"Every image in {collection.root} is a broken link. Check that their disk is mounted.")
    return replace(collection, rows=rows[~is_dangling].reset_index(drop=True)) if is_dangling.any() else collection


class RowChanges:
    """The changes that make the `stored` rows match `collection`. Files are matched by id, and then by content hash.

    Attributes
    ----------
    table, manifest_columns : the collection's rows as they are to be stored, and the columns that a manifest gave.
    store_rows : the index in the store of each row of `table`.
    appended_indices : the indices in `table` of the new rows.
    changed_rows, missing_rows : the store's rows whose files have different content, or are not in the collection.
    removed_rows, droppable_rows : those of `missing_rows` that the last run still had, or that still have features.
    updated_cells : by column, the store's rows that get new values, and those values.
    """

    def __init__(self, store: Store, stored: pd.DataFrame, collection: Collection, file_mapper: FileMapper) -> None:
        header, has_hash, ids = store.header, stored["hash"].to_numpy() != "", pd.Index(collection.rows["image"])
        self.store_rows = pd.Index(stored["image"]).get_indexer(ids) if header.row_count else np.full(len(ids), -1)
        matched = replace(collection, rows=collection.rows[self.store_rows >= 0])
        matched_rows = self.store_rows[self.store_rows >= 0]
        self.changed_rows = matched_rows[_find_changed_files(matched, stored.iloc[matched_rows], file_mapper)]
        # A row that was never read has no features to lose, so it counts as unchanged.
        present_count, same_count = stored["present"].sum(), len(matched_rows) - has_hash[self.changed_rows].sum()
        if collection.root != header.source and present_count and 2 * same_count <= present_count:
            raise Refused(
                f"{store.location} holds {format_count(int(present_count), 'image')} from {header.source}, and "
                f"{collection.root} has only {same_count} of them. If the collection has moved, give its new "
                "directory; for other images, name a new store."
            )
        _match_renamed_files(collection, stored, self.store_rows, file_mapper)
        self.notes = notes = list[str]()
        self.table, self.manifest_columns = restore_manifest_values(header, collection, stored, self.store_rows, notes)
        self.new_columns = self.table.columns.difference(list(stored.columns), sort=False).tolist()
        self.appended_indices = np.flatnonzero(self.store_rows < 0)
        known_indices = np.argsort(self.store_rows)[len(self.appended_indices) :]  # in the store's order
        known, known_rows, self.updated_cells = self.table.iloc[known_indices], self.store_rows[known_indices], {}
        for name in (*LISTING_COLUMNS, *header.columns, *self.new_columns):
            values = known[name].to_numpy() if name in known else np.full(len(known), "", object)
            is_updated = values != (stored[name].to_numpy()[known_rows] if name in stored else "")
            self.updated_cells[name] = known_rows[is_updated], values[is_updated]
        self.store_rows[self.appended_indices] = header.row_count + np.arange(len(self.appended_indices))
        self.renamed_count = len(known_rows) - len(matched_rows)
        self.missing_rows = np.setdiff1d(np.arange(header.row_count), known_rows)
        self.removed_rows = self.missing_rows[stored["present"].to_numpy(bool)[self.missing_rows]]
        self.droppable_rows = self.missing_rows[has_hash[self.missing_rows]]


def _find_changed_files(collection: Collection, stored: pd.DataFrame, file_mapper: FileMapper) -> np.ndarray:
    """Return a mask of the rows whose content is not known to be that of the `stored` row at the same position."""
    rows, old_hashes = collection.rows, stored["hash"].to_numpy()
    differs = {name: rows[name].to_numpy() != stored[name].to_numpy() for name in ("bytes", "modified", "mask", STAMP)}
    is_modified = differs["bytes"] | differs["modified"] | differs["mask"]
    # Two files that swap names keep their size and time, but not their stamp. New permissions also change the stamp.
    is_restamped = ~is_modified & (old_hashes != "") & differs[STAMP]
    may_be_unchanged = is_modified & (old_hashes != "") & (~differs["bytes"] | (stored["bytes"].to_numpy() == 0))
    must_hash, new_hashes = may_be_unchanged | is_restamped, np.full(len(rows), "changed", object)
    # The stored hash says whether a slide is identified by its content, as in released stores, or by a version token.
    new_hashes[must_hash] = _hash_files(collection.root, rows.assign(hash=old_hashes)[must_hash], file_mapper)
    if may_be_unchanged.sum() > 1 and not any(new_hashes[may_be_unchanged]):
        raise Refused(f"None of the touched files in {collection.root} can be read. Check its permissions and mount.")
    return (is_modified | (is_restamped & (new_hashes != ""))) & (new_hashes != old_hashes)


def _match_renamed_files(
    collection: Collection, stored: pd.DataFrame, store_rows: np.ndarray, file_mapper: FileMapper
) -> None:
    """Replace each −1 in `store_rows` by an unmatched `stored` row with the same hash and tile, if there is one."""
    unmatched = stored.drop(index=store_rows[store_rows >= 0])
    unmatched = unmatched[unmatched["hash"] != ""]
    rows_by_content = defaultdict(list)
    for row, content_hash, tile in zip(unmatched.index, unmatched["hash"], unmatched["tile"], strict=True):
        rows_by_content[content_hash, tile].append(row)
    indices = np.flatnonzero((store_rows < 0) & collection.rows["bytes"].isin(unmatched["bytes"]))
    candidates = collection.rows.iloc[indices]
    candidates = candidates.assign(hash=candidates["bytes"].map(unmatched.groupby("bytes")["hash"].first()))
    hashes = _hash_files(collection.root, candidates, file_mapper)
    for index, content_hash, tile in zip(indices, hashes, candidates["tile"], strict=True):
        if matching_rows := rows_by_content[content_hash, tile]:
            store_rows[index] = matching_rows.pop(0)


def _hash_files(root: str, rows: pd.DataFrame, file_mapper: FileMapper) -> list[str]:
    return file_mapper(compute_content_hash, [source for source, _ in iter_sources(root, rows)])
