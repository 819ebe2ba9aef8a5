"""Everything that adapts a store of an earlier release. A current store never calls this module.

| Written by | Lacks | Migration |
| --- | --- | --- |
| format 1 | sketches; which columns came from a manifest | `upgrade_format`, by the next writer |
| format 1 | a minimum chunk size | `rechunk_descriptor`, before features are written |
| format 1 | some keys of an evaluation | `upgrade_evaluation`, on each read |
| format 2 | landmarks, colour profiles and row checksums | `upgrade_format`, by the next writer |
| formats 1 and 2 | `parent`, `top` and `left` | `legacy_columns` on each read, until `upgrade_format` stores them |
| decoder revision 1 | today's handling of masks and some formats | `find_outdated_rows`, when a run is planned |
| decoder revision 2 | GDAL's decoding of georasters; unscanned tiles | `find_outdated_rows`, when a run is planned |

Readers need nothing else: `StoreHeader` has a default for each later key, and omits the arrays that a format lacks.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from ..errors import BadImage, DamagedStore, Refused
from ..formatting import format_count
from .reader import Store, compute_checksums, get_checksum_path, get_generation_path, get_staging_path
from .schema import (
    DERIVED_COLUMNS,
    DONE,
    FAILED,
    FORMAT_VERSION,
    GENERATION,
    METADATA_CHECKSUM,
    METADATA_COLUMNS,
    POSITION_COLUMNS,
)
from .writer import StoreWriter
lazy from ..datasets.collection import Collection, iter_sources
lazy from ..images.readers.bitmap import parse_png_orientation, split_png_metadata
lazy from ..images.readers.tiff import TIFF_SIGNATURES, is_decoding_revised
lazy from ..images.source import FileMapper, ImageSource, open_hashed, open_unhashed

REVISED_FORMATS = ("TIFF", "AVIF", "JPEG2000", "PPM")  # decoder revision 2 reads these differently
MISSING_SKETCH_NOTES = {
    1: "This store has no fingerprints, so only identical files count as duplicates. Run extract to add them.",
    2: "This store has no landmarks, so overlapping images are not kept together. Run extract to add them.",
}


def upgrade_format(writer: StoreWriter) -> None:
    """Create the arrays that the store's format lacks, and commit it as `FORMAT_VERSION`."""
    _rename_reserved_columns(writer)
    header, existing_columns = writer.header, writer.header.get_row_columns()
    positions = {}
    with suppress(DamagedStore):  # the next extraction fills them in
        positions = {name: writer.read_column(name) for name in POSITION_COLUMNS}
    if header.format_version == 1:
        header.manifest_columns = _infer_manifest_columns(writer)
    header.format_version = FORMAT_VERSION
    for name, spec in header.get_row_columns().items():
        if name not in existing_columns:
            writer.create_column(name, spec)
    for name, values in positions.items():
        writer.write_values(name, np.arange(header.row_count), values)
    # The rows of an unreadable chunk keep the checksum 0, so they are reported as damaged and then recomputed.
    for stripe in writer.list_chunk_rows(METADATA_CHECKSUM):
        writer.token.check_valid()
        with suppress(DamagedStore):
            metadata = {name: writer.read_column(name, stripe) for name in METADATA_COLUMNS}
            checksums = compute_checksums(writer.read_column(GENERATION, stripe), *metadata.values())
            writer.open_array(METADATA_CHECKSUM)[stripe] = np.where(metadata["hash"] != "", checksums, 0)
        for path in header.list_matrix_paths():
            chunks = [_compute_outcome_checksums(writer, path, rows) for rows in writer.list_chunk_rows(path, stripe)]
            writer.open_array(get_checksum_path(path))[stripe] = np.concatenate(chunks)
    writer.commit()


def _rename_reserved_columns(writer: StoreWriter) -> None:
    """Copy each of a manifest's columns that is named like one of `DERIVED_COLUMNS` to its current name."""
    header = writer.header
    if conflicts := [name for name in header.descriptors if name.lower() in DERIVED_COLUMNS]:
        cause = f'{writer.location} has a descriptor named "{conflicts[0]}", which is now the name of a column.'
        raise Refused(f"{cause} It can be read but not updated. Extract into a new store.")
    for name, stored_name in header.user_columns.items():
        if name != stored_name:
            writer.add_column(name)
            writer.write_values(name, np.arange(header.row_count), writer.read_array(stored_name))
            header.columns.remove(stored_name)
            header.manifest_columns = [name if column == stored_name else column for column in header.manifest_columns]
            writer.commit()


def _infer_manifest_columns(store: Store) -> list[str]:
    """Return the columns that came from a manifest. Labels and groups that equal the top two directories did not."""
    if store.header.row_count:
        directories = store.read_columns(["image"])["image"].str.extract("^(?:([^/]*)/)?(?:([^/]*)/)?").fillna("")
        if (directories.to_numpy() == store.read_columns(["label", "group"]).to_numpy()).all():
            return [*store.header.columns]
    return ["label", "group", *store.header.columns]


def _compute_outcome_checksums(store: Store, path: str, rows: slice) -> np.ndarray:
    with suppress(DamagedStore), store.translate_errors(path):
        generations, hashes = store.read_column(get_generation_path(path), rows), store.read_column("hash", rows)
        feature_checksums = compute_checksums(generations, hashes, store.open_array(path)[rows])
        error_checksums = compute_checksums(generations, hashes, store.read_errors_at(path, rows))
        return np.where(store.read_status_at(path, rows) == DONE, feature_checksums, error_checksums)
    return np.zeros(rows.stop - rows.start, np.uint32)


def rechunk_descriptor(writer: StoreWriter, name: str) -> None:
    """Copy the descriptor `name` into chunks of the usual size, unless another replacement of it is in progress."""
    record, header = writer.read_record(name), writer.header
    if name in header.staged and writer.read_record_at(get_staging_path(name)) != record:
        return
    feature_names, block_names = (writer.read_feature_labels(name, kind) for kind in ("feature", "block"))
    path = writer.add_descriptor(name, record, feature_names, block_names, writer.read_summary_blocks(name))
    all_rows, is_done = np.arange(header.row_count), writer.read_status(name) == DONE
    for rows in writer.list_read_batches([path]):
        if is_done[rows].any():
            writer.write_values(path, all_rows[rows], writer.read_features(name, rows, record))
    source_paths, target_paths = (reversed(header.get_descriptor_columns(matrix)) for matrix in (name, path))
    for source_path, target_path in zip(source_paths, target_paths, strict=True):  # the status is copied last
        writer.write_values(target_path, all_rows, writer.read_column(source_path))
    writer.promote_staged(name)


def upgrade_evaluation(summary: dict[str, Any]) -> dict[str, Any]:
    """Return a stored evaluation with the keys that format 1 lacks. Its `svm` is today's `svm:scale=false`."""
    if "target" in summary:
        return summary
    test_counts, spec = [scores["tested"] for scores in summary["per_class"].values()], summary["classifier"]
    if spec.startswith("svm") and "scale=" not in spec:
        spec += ",scale=false" if ":" in spec else ":scale=false"
    majority_baseline = max(test_counts) / sum(test_counts)
    return summary | {"target": "label", "chance": majority_baseline, "duplicates": None, "repeat_with": spec}


def find_outdated_rows(
    store: Store, collection: Collection, store_rows: np.ndarray, file_mapper: FileMapper, notes: list[str]
) -> np.ndarray:
    """Return a mask of the rows of `store` that its decoder revision may have read differently, and add to `notes`.

    `store_rows` has the store's row index for each row of `collection`.
    """
    formats = store.read_column("format")
    is_failed = np.zeros(len(formats), bool)
    for name in store.header.descriptors:
        is_failed |= store.read_status(name) == FAILED
    if store.header.decoder_revision == 1:
        is_outdated = np.isin(formats, REVISED_FORMATS) | (store.read_column("mask") != "") | is_failed
        is_doubtful, is_revised = (formats == "PNG") & ~is_outdated, _is_png_decoding_revised
    else:
        is_outdated = np.zeros(len(formats), bool)
        is_doubtful, is_revised = (formats == "TIFF") | is_failed, _is_tiff_decoding_revised
    indices = np.flatnonzero(np.isin(store_rows, np.flatnonzero(is_doubtful)))
    sources = [source for source, _ in iter_sources(collection.root, collection.rows.iloc[indices])]
    is_outdated |= is_doubtful  # this stays true for a file that is not in the collection
    is_outdated[store_rows[indices]] = file_mapper(is_revised, sources)
    if row_count := int(np.isin(store_rows, np.flatnonzero(is_outdated)).sum()):
        rows = format_count(row_count, "row")
        notes.append(f"This release reads masks and some formats differently, so it recomputes {rows}.")
    return is_outdated


def _is_tiff_decoding_revised(source: ImageSource) -> bool:
    """Return whether `source` is a TIFF that revision 2 decoded differently, or cannot be read to find out."""
    with suppress(Exception), open_unhashed(source) as content:  # each storage backend has its own errors
        is_tiff = content.files[0].read(4) in TIFF_SIGNATURES
        content.files[0].seek(0)
        return is_tiff and is_decoding_revised(content.files[0])
    return True


def _is_png_decoding_revised(source: ImageSource) -> bool:
    """Return whether a PNG is animated, has an orientation in a text chunk, or cannot be read to find out."""
    with suppress(BadImage), open_hashed(source) as content:
        data, texts = split_png_metadata(content.files[0].read())
        return b"acTL" in data[: data.find(b"IDAT")] or (bool(texts) and parse_png_orientation(texts) not in (None, 1))
    return True
