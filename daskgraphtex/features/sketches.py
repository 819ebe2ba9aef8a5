"""The fingerprints, appearances and landmarks of a partition's files, as a store keeps them."""

import zlib
from itertools import batched

import numpy as np

from ..images import fingerprint
from ..images.image import Picture

SKETCH_BATCH_SIZE = 32  # fits in the CPU's cache


class SketchCollector:
    """Sketches each image while it is open, and later computes the fingerprints in batches."""

    def __init__(self) -> None:
        self.sketches: list[tuple[int, fingerprint.Sketch, np.ndarray, int]] = []  # row, ..., landmarks, profile's CRC

    def add_image(self, row_index: int, image: Picture) -> None:
        """Sketch a whole `image`. An error fails no row here; the descriptors meet it too if it affects them."""
        try:
            sketch, landmarks = fingerprint.compute_sketch(image), fingerprint.compute_landmarks(image)
        except OSError, MemoryError:  # the next run retries
            return
        except Exception:
            sketch, landmarks = fingerprint.UNREADABLE_SKETCH, np.zeros(1, fingerprint.LANDMARKS_DTYPE)
        self.sketches.append((row_index, sketch, landmarks.view(np.uint8), zlib.crc32(image.colour_profile) or 1))

    def compute_records(self) -> dict[int, tuple[np.ndarray, np.ndarray, np.ndarray, int]]:
        """Return `PartitionResult.sketches` for the images that were added."""
        records = dict[int, tuple[np.ndarray, np.ndarray, np.ndarray, int]]()
        for batch in batched(self.sketches, SKETCH_BATCH_SIZE, strict=False):
            rows, sketches, landmarks, profiles = zip(*batch, strict=True)
            fingerprints = fingerprint.compute_fingerprints(sketches)[:, None].view(np.uint8)
            appearances = fingerprint.pack_appearances(sketches)[:, None].view(np.uint8)
            records.update(zip(rows, zip(fingerprints, appearances, landmarks, profiles, strict=True), strict=True))
        return records
