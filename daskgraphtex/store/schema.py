"""The arrays and keys that a store saves. docs/reference/store-format.md specifies them.

This module has only declarations. The `*_KEYS` tables map attribute names to stored keys: an attribute may be renamed
together with its entry, but a stored key never changes. Saving an attribute that has no entry raises `KeyError`.
"""

from typing import Any, NamedTuple, TypedDict

import numpy as np

from ..images.fingerprint import APPEARANCE_DTYPE, FINGERPRINT_DTYPE, LANDMARKS_DTYPE

FORMAT_VERSION, FORMAT_KEY = 3, "daskgraphtex_format"
# Increment when the same file and options decode to different pixels, and list the affected rows in `migrations`.
DECODER_REVISION = 3
PENDING, DONE, FAILED = 0, 1, 2
STAGING, RECORDS = "staging", "records"  # directories
ORIGIN_ATTRIBUTE = "store"  # of the ids of `open_store`; it holds the store's location

# The chunk size of every array that workers write divides a stripe, and one task at a time writes a stripe.
STRIPE_ROWS = 2048
LISTING_CHUNK_ROWS = 2**13
MAX_CHUNK_BYTES = 4 * 2**20


class ColumnSpec(NamedTuple):
    """The type, fill value and chunk size of an array with one entry per row."""

    dtype: Any
    fill_value: Any
    chunk_rows: int = STRIPE_ROWS
    byte_count: int = 0  # per row, in an array of packed records


# User columns and descriptors cannot have names that start with "_".
STAMP, FINGERPRINT, APPEARANCE = "_stamp", "_fingerprint", "_appearance"
LANDMARKS, COLOUR_PROFILE = "_landmarks", "_colour_profile"
GENERATION, METADATA_CHECKSUM, SKETCH_CHECKSUM = "_generation", "_metadata_checksum", "_sketch_checksum"
FIRST_FORMAT_VERSIONS = {STAMP: 2, FINGERPRINT: 2, APPEARANCE: 2, LANDMARKS: 3, COLOUR_PROFILE: 3}  # otherwise 1
POSITION_COLUMNS = ("parent", "top", "left")
PIXEL_SIZE = "pixel_size_um"  # the file's own, before any resampling; 0 if it is unknown
VOLUME_COLUMNS = {"slice_count": ColumnSpec(np.int32, 0), "voxel_size": ColumnSpec(str, "")}  # blank for an image
DERIVED_COLUMNS = (*POSITION_COLUMNS, PIXEL_SIZE, *VOLUME_COLUMNS)  # `legacy_columns` supplies them for earlier formats
FIRST_FORMAT_VERSIONS |= dict.fromkeys(DERIVED_COLUMNS, 3)

# Written by the client, from the listing.
TEXT_COLUMN = ColumnSpec(str, "", LISTING_CHUNK_ROWS)
LISTING_COLUMNS = {
    **dict.fromkeys(("image", "label", "group", "file", "mask", "tile", "modified", "parent"), TEXT_COLUMN),
    **dict.fromkeys(("bytes", "top", "left"), ColumnSpec(np.int64, 0, LISTING_CHUNK_ROWS)),
    "present": ColumnSpec(bool, False, LISTING_CHUNK_ROWS),
    STAMP: ColumnSpec(np.int64, 0, LISTING_CHUNK_ROWS),
}
# Written by the worker that reads the file.
METADATA_COLUMNS = dict.fromkeys(("hash", "format"), ColumnSpec(str, ""))
METADATA_COLUMNS |= dict.fromkeys(("width", "height", "bits"), ColumnSpec(np.int32, 0))
METADATA_COLUMNS |= {PIXEL_SIZE: ColumnSpec(np.float64, 0)} | VOLUME_COLUMNS
# A file's sketch is stored in its first row. The appearance is written last, and marks the sketch as complete.
SKETCH_COLUMNS = {
    FINGERPRINT: ColumnSpec(np.uint8, 0, byte_count=FINGERPRINT_DTYPE.itemsize),
    LANDMARKS: ColumnSpec(np.uint8, 0, byte_count=LANDMARKS_DTYPE.itemsize),
    COLOUR_PROFILE: ColumnSpec(np.uint32, 0),  # 0 until the file has been read, which also gives its landmarks
    APPEARANCE: ColumnSpec(np.uint8, 0, byte_count=APPEARANCE_DTYPE.itemsize),
}
# The client invalidates a row by replacing its generation, which invalidates every earlier checksum.
FIRST_GENERATION = 1  # not 0, so that a row of fill values does not match the checksum's fill value
GENERATION_COLUMN, CHECKSUM_COLUMN = ColumnSpec(np.uint32, FIRST_GENERATION), ColumnSpec(np.uint32, 0)
INTEGRITY_COLUMNS = {GENERATION: GENERATION_COLUMN, METADATA_CHECKSUM: CHECKSUM_COLUMN}
INTEGRITY_COLUMNS |= {SKETCH_CHECKSUM: CHECKSUM_COLUMN}
RESERVED_NAMES = {*LISTING_COLUMNS, *METADATA_COLUMNS, STAGING, RECORDS}

# A descriptor's arrays. The attributes of its matrix are its record, which is stored and read whole.
DESCRIPTOR_SUFFIXES = ("_feature", "_block", "_status", "_error", "")
STATUS_COLUMN, ERROR_COLUMN = ColumnSpec(np.uint8, PENDING), ColumnSpec(str, "")
STATUS_ATTRIBUTES = {"flag_values": [PENDING, DONE, FAILED], "flag_meanings": "pending done failed"}
SUMMARY_BLOCKS_KEY = "summary_blocks"  # an attribute of `<name>_block`

# `StoreHeader`, in the root group's attributes. A commit preserves any other attribute of the group.
HEADER_KEYS = {
    **{key: key for key in ("identity", "source", "manifest", "tiles", "tile_size", "regions", "float_white")},
    **{key: key for key in ("columns", "descriptors", "staged", "switching")},
    "format_version": FORMAT_KEY,
    "row_count": "rows",
    "has_slides": "slides",
    "keeps_glass": "keeps_glass",
    "tiling_flags": "cut_with",
    "decoder_revision": "revision",
    "has_masks": "masked",
    "mask_location": "masks",
    "manifest_root": "root",
    "discovery_options": "naming",
    "manifest_columns": "stated",
    "is_float_white_explicit": "float_white_given",
    "uncommitted_arrays": "creating",
}
# `Extraction`, in records/runs/.
RUN_KEYS = {key: key for key in ("rows", "kept", "computed", "failed", "added", "changed", "moved", "gone")}
RUN_KEYS |= {key: key for key in ("images_per_second", "seconds", "failures", "trace")}


class EvaluationProvenance(TypedDict):
    """The stored keys that tie an evaluation to its inputs. `evaluation.stored` declares its others."""

    compared: list[str]  # the descriptors whose status selected the rows
    fingerprint: str  # `compute_input_digest` of those descriptors
    repeat_with: str | None  # the estimator's SPEC, if a command can reproduce the result
    time: str


class LeaseRecord(TypedDict, total=False):
    """The stored keys of a file in records/lock/. A released lease is empty."""

    token: str
    machine: list[Any]  # the host name and the PID namespace
    pid: int
    started: float  # the creation time of the process, which detects a reused PID
    since: str
    expires: float


class CacheSpec(NamedTuple):
    """An .npz file in records/duplicates/ that holds `array_names`, and a digest of its inputs as "key"."""

    file_name: str
    version: bytes  # increment when the same sketches give a different result
    array_names: tuple[str, ...]


DUPLICATE_CACHE = CacheSpec("sets.npz", b"2", ("position", "set"))
OVERLAP_CACHE = CacheSpec("overlaps.npz", b"1", ("indices", "numbers", "boxes"))
