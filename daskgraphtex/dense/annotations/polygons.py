"""Polygons as an annotation: their labels, the chunks that are worth reading, and the classes of their names.

The labels of one file number its classes from 1 in alphabetical order, so only names relate files to each other.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from ...images.chunk_grid import ImageChunk
from ...images.masks import is_ignore_name
from .labels import TRANSPARENT
lazy from ...images.polygons.drawing import is_outside_name
lazy from ...images.polygons.raster import Polygons

OUTSIDE = 0  # the label of the pixels that no shape covers
CHUNKS_PER_CLASS = 64
MAX_CLASS_CODE = 254


def list_labels(polygons: Polygons) -> list[int]:
    """Return the label of the pixels outside `polygons`, and then that of each of their names."""
    labels = [OUTSIDE]
    for label, name in enumerate(polygons.names, 1):
        labels.append(TRANSPARENT if is_ignore_name(name) else OUTSIDE if is_outside_name(name) else label)
    return labels


def sample_chunks(polygons: Polygons, chunks: Sequence[ImageChunk]) -> list[ImageChunk]:
    """Return a sample of the `chunks` that have each class, and of those along the outlines of `polygons`."""
    boxes = np.array([[(y.start, x.start, y.stop, x.stop) for y, x in chunk] for chunk in chunks])
    coverage, padded_coverage = (polygons.compute_coverage(boxes[:, index]) for index in (0, 1))
    is_on_outline = padded_coverage.any(axis=1) & (coverage.sum(axis=1) < 0.99)
    rng, indices = np.random.default_rng(0), set[int]()
    for is_candidate in (*(coverage.T > 0), is_on_outline):
        indices.update(rng.permutation(np.flatnonzero(is_candidate))[:CHUNKS_PER_CLASS].tolist())
    return [chunks[index] for index in sorted(indices)]


def number_classes(names: Iterable[str]) -> dict[str, int]:
    """Return a label for each of `names`: its number if all are class codes, and otherwise its alphabetical rank.

    Names that differ only in case are one class.
    """
    keys = {name: name.casefold() for name in names}
    ranks = {key: rank for rank, key in enumerate(sorted({*keys.values()}), 1)}
    are_codes = len(ranks) > 1 and {*ranks} <= {*map(str, range(MAX_CLASS_CODE + 1))}
    return {name: int(key) if are_codes else ranks[key] for name, key in keys.items()}
