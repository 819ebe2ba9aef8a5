"""What a model keeps of its training images, so that `score` finds them, their duplicates and their overlaps."""

import hashlib
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..estimators.base import subsample_mask
from ..evaluation.source import FeatureSource
from ..execution.executor import Executor
from ..features.selection import Selection
from ..features.table import FeatureReader, read_chunk
from ..images.fingerprint import FINGERPRINT_DTYPE, LANDMARKS_DTYPE
from ..io.stored_fields import StoredFields, require
from ..store.schema import FINGERPRINT, LANDMARKS
lazy from ..features.array_table import MIN_DISTINCTIVE_FEATURES, hash_rows
lazy from ..features.duplicates import find_image_sets, find_scenes  # it loads Numba

MAX_SKETCHES = 30_000  # of 1.3 kB each
ORIENTATION_COUNT = 8
# `side` is 0 without a fingerprint, and `landmarks` is zero without any.
SKETCH_DTYPE = np.dtype([("fingerprint", FINGERPRINT_DTYPE), ("landmarks", LANDMARKS_DTYPE), ("side", "<u4")])
HASH_DTYPE = np.dtype("<u8")
ARRAY_PREFIX = "training."


def hash_texts(texts: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of the text of each of `texts`, which is 0 for an empty one."""
    codes, distinct = pd.factorize(texts, use_na_sentinel=False)
    digests = [hashlib.blake2b(str(text).encode(errors="replace"), digest_size=8).digest() for text in distinct]
    return np.where(distinct == "", 0, np.frombuffer(b"".join(digests), HASH_DTYPE))[codes]


def hash_features(features: np.ndarray | FeatureReader) -> np.ndarray:
    """Return a 64-bit hash of each row of `features`, whatever their floating-point type."""
    return hash_rows(read_chunk(features).astype(np.float32, copy=False))


class RowSketches(NamedTuple):
    """The files of some rows. `file_hashes` and `sketch_indices` have one entry for each row."""

    file_hashes: np.ndarray  # 0 if unknown
    sketch_indices: np.ndarray  # into `sketches`, or −1
    sketches: np.ndarray  # of `SKETCH_DTYPE`

    @classmethod
    def from_nothing(cls) -> RowSketches:
        return cls(np.zeros(0, HASH_DTYPE), np.zeros(0, int), np.zeros(0, SKETCH_DTYPE))

    @classmethod
    def from_files(cls, hashes: np.ndarray, sketch_rows: np.ndarray, sketches: np.ndarray) -> RowSketches:
        """Give each row the one of `sketches`, which belong to `sketch_rows`, whose file has its content hash."""
        is_first = ~pd.Index(hashes[sketch_rows]).duplicated()
        indices = pd.Index(hashes[sketch_rows[is_first]]).get_indexer(pd.Index(hashes))
        return cls(hash_texts(hashes), indices, sketches[is_first])

    @classmethod
    def from_source(cls, source: FeatureSource, rows: np.ndarray, max_count: int) -> RowSketches:
        """Read the hashes of the `rows` of `source`, and the sketches of up to `max_count` of their files."""
        if not source.origin:
            is_read = subsample_mask(np.ones(len(rows), bool), max_count)
            landmarks = source.array_table.read_landmarks(rows[is_read]) if source.array_table else None
            sketches, indices = (
                np.zeros(0 if landmarks is None else len(landmarks), SKETCH_DTYPE),
                np.full(len(rows), -1),
            )
            if landmarks is not None:
                sketches["landmarks"], indices[is_read] = landmarks, np.arange(len(landmarks))
            return cls(np.zeros(len(rows), HASH_DTYPE), indices, sketches)
        store, store_rows = source.origin.table.store, source.origin.rows[rows]
        hashes, sides = store.read_column("hash"), store.read_appearances()["side"]
        sketch_rows = np.flatnonzero(subsample_mask((sides > 1) & pd.Index(hashes).isin(hashes[store_rows]), max_count))
        sketches = np.zeros(len(sketch_rows), SKETCH_DTYPE)
        sketches["side"] = sides[sketch_rows]
        for name, array_name in (("fingerprint", FINGERPRINT), ("landmarks", LANDMARKS)):
            if array_name in store.header.get_row_columns():
                sketches[name] = store.read_packed_rows(array_name, SKETCH_DTYPE[name], sketch_rows)
        file_hashes, indices, sketches = cls.from_files(hashes, sketch_rows, sketches)
        return cls(file_hashes[store_rows], indices[store_rows], sketches)


class Matches(NamedTuple):
    """How tested rows relate to the training images, and to each other. Each array has one entry for each row."""

    exclusions: dict[str, np.ndarray]  # masks, by reason
    duplicate_ids: np.ndarray
    links: list[np.ndarray]  # ids that lookalikes share, and ids that a scene's rows share


@dataclass
class TrainingImages:
    """Hashes and sketches of a model's training rows. Each is saved as the bytes of the array `training.<name>`."""

    files: np.ndarray = field(metadata={"dtype": HASH_DTYPE})
    features: np.ndarray = field(metadata={"dtype": HASH_DTYPE})  # only if the rows are not a store's
    groups: np.ndarray = field(metadata={"dtype": HASH_DTYPE})
    sketches: np.ndarray = field(metadata={"dtype": SKETCH_DTYPE})

    @classmethod
    def from_rows(
        cls, source: FeatureSource, selection: Selection, rows: np.ndarray, executor: Executor
    ) -> TrainingImages:
        file_hashes, _, sketches = RowSketches.from_source(source, rows, MAX_SKETCHES)
        features = np.zeros(0, HASH_DTYPE)
        if not source.origin:
            chunks = source.table.get_chunks(selection, rows)
            hashes = executor.gather([executor.submit(hash_features, chunk.features) for chunk in chunks])
            features = np.unique(np.concatenate(hashes))
            if selection.feature_count < MIN_DISTINCTIVE_FEATURES and len(features) < 0.99 * len(rows):
                features = features[:0]  # different images have equal rows
        groups = hash_texts(source.table.read_column("group")[rows])
        return cls(np.setdiff1d(file_hashes, np.uint64(0)), features, np.setdiff1d(groups, np.uint64(0)), sketches)

    @classmethod
    def from_nothing(cls) -> TrainingImages:
        return cls(*(np.zeros(0, member.metadata["dtype"]) for member in fields(cls)))

    def add_to(self, stored: StoredFields) -> None:
        """Add the arrays to a model's file."""
        for member in fields(self):
            values = np.ascontiguousarray(getattr(self, member.name), member.metadata["dtype"])
            stored.arrays[ARRAY_PREFIX + member.name] = values.view(np.uint8)

    @classmethod
    def pop_from(cls, stored: StoredFields) -> TrainingImages | None:
        """Remove and validate the arrays of a model's file. Return None if it has none, as in formats 1 and 2."""
        if not any(name.startswith(ARRAY_PREFIX) for name in stored.arrays):
            return None
        arrays = {}
        for member in fields(cls):
            name, dtype = ARRAY_PREFIX + member.name, member.metadata["dtype"]
            require(name in stored.arrays, f'array "{name}" is missing')
            content = stored.arrays.pop(name)
            is_valid = content.dtype == np.uint8 and content.ndim == 1 and not len(content) % dtype.itemsize
            require(is_valid, f'array "{name}" should hold the bytes of records of size {dtype.itemsize}')
            arrays[member.name] = content.view(dtype)
        orientations = arrays["sketches"]["landmarks"]["orientations"]  # the kernels use them as indices
        require((orientations < ORIENTATION_COUNT).all(), f'array "{ARRAY_PREFIX}sketches" has an invalid orientation')
        return cls(**arrays)

    def match_rows(self, tested: RowSketches, feature_hashes: np.ndarray) -> Matches:
        """Search the training images and the `tested` rows together, as `evaluate` searches one collection."""
        sketches, training_count = np.concatenate([self.sketches, tested.sketches]), len(self.sketches)
        duplicates, lookalikes, scenes = np.tile(np.arange(len(sketches)), (3, 1))
        if len(indices := np.flatnonzero(sketches["side"] > 1)) > 1:
            fingerprints = sketches["fingerprint"][indices]
            sides = sketches["side"][indices].astype(np.uint8)
            sets = find_image_sets(
                np.ascontiguousarray(fingerprints["outline"]), sides, fingerprints["detail"].__getitem__
            )
            duplicates[indices], lookalikes[indices] = len(sketches) + np.array(sets)
        if len(sketches) > 1:
            scenes = find_scenes(np.ascontiguousarray(sketches["landmarks"])).ids

        def get_row_ids(ids: np.ndarray) -> np.ndarray:
            """Return the id of each tested row's file. A row without a sketch gets a negative one of its own."""
            row_ids, has_sketch = -1 - np.arange(len(tested.sketch_indices)), tested.sketch_indices >= 0
            row_ids[has_sketch] = ids[training_count + tested.sketch_indices[has_sketch]]
            return row_ids

        exclusions = {
            "used in training": np.isin(tested.file_hashes, self.files) | np.isin(feature_hashes, self.features),
            "duplicate of a training image": np.isin(get_row_ids(lookalikes), lookalikes[:training_count]),
            "overlaps a training image": np.isin(get_row_ids(scenes), scenes[:training_count]),
        }
        return Matches(exclusions, get_row_ids(duplicates), [get_row_ids(lookalikes), get_row_ids(scenes)])

    def describe_limits(self, tested: RowSketches) -> list[str]:
        """Return notes on what `match_rows` cannot find."""
        notes, sides = [], (self.sketches, tested.sketches)
        has_fingerprints = all(sketches["side"].any() for sketches in sides)
        has_landmarks = all(sketches["landmarks"]["shape"].any() for sketches in sides)
        has_hashes = len(self.features) or (len(self.files) and tested.file_hashes.any())
        checks = {
            "training images": has_hashes or has_landmarks,
            "resaved copies": has_fingerprints,
            "overlaps": has_landmarks,
        }
        if unchecked := [name for name, is_checked in checks.items() if not is_checked]:
            notes.append(
                f"Not checked for: {', '.join(unchecked)}. That needs the training rows and the tested rows to come "
                "from images, or from stores that this release has extracted."
            )
        if len(self.sketches) == MAX_SKETCHES:
            notes.append(f"Resaved copies and overlaps were checked against {MAX_SKETCHES:,} of the training images.")
        return notes
