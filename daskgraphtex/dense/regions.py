"""The connected regions of a raster with any number of dimensions, which is read block by block.

A *slab* is the blocks that share one span of the first axis, and a *part* is a connected piece of a region within one
block. After each slab, the parts that touch are merged, and the regions that end in it are yielded. So memory grows
with the raster's cross-section, and not with its size. Pixels connect through faces, edges and corners.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
lazy from scipy import ndimage
lazy from scipy.sparse import coo_array, csgraph

BLOCK_PIXELS = 2**20
NO_PART = -1

type BlockIndex = tuple[slice, ...]
type PartDescriber = Callable[[np.ndarray, BlockIndex], tuple[np.ndarray, np.ndarray]]


class RegionBatch(NamedTuple):
    """Some finished `regions`, with the `items` that describe their parts, and the index of each item's region."""

    regions: np.ndarray
    items: np.ndarray
    owners: np.ndarray


def build_region_dtype(ndim: int) -> np.dtype[np.void]:
    """Return the fields of a region of `ndim` dimensions.

    `first_pixel` is a flat index into the raster, `maximum` the highest value, and `start` and `stop` the bounding box.
    `sums` and `products` are the first and second moments of the pixels' offsets from `start`. Being integers, they
    are exact below 2**53, in whatever order the parts are merged.
    """
    scalars = [("class_index", np.int64), ("pixel_count", np.int64), ("first_pixel", np.int64), ("maximum", np.float64)]
    box = [("start", np.int64, (ndim,)), ("stop", np.int64, (ndim,))]
    return np.dtype([*scalars, *box, ("sums", np.float64, (ndim,)), ("products", np.float64, (ndim, ndim))])


def split_blocks(shape: Sequence[int]) -> list[list[slice]]:
    """Return the spans along each axis of blocks of about BLOCK_PIXELS, whose sides are a power of two."""
    side = 2 ** round(math.log2(BLOCK_PIXELS) / len(shape))
    return [[slice(start, min(start + side, length)) for start in range(0, length, side)] for length in shape]


def label_parts(classes: np.ndarray) -> np.ndarray:
    """Number from 1 the connected parts of each class in the unsigned or boolean `classes`, except for class 0."""
    labels, label_count = np.zeros(classes.shape, np.int32), 0
    for class_index in np.flatnonzero(np.bincount(classes.ravel())[1:]) + 1:
        is_member = classes == classes.dtype.type(class_index)
        class_labels, count = ndimage.label(is_member, np.ones((3,) * classes.ndim))
        np.add(class_labels, label_count, out=labels, where=is_member)
        label_count += count
    return labels


def iter_regions(
    read_block: Callable[[BlockIndex], np.ndarray],
    shape: tuple[int, ...],
    classify: Callable[[np.ndarray], np.ndarray],
    describe_parts: PartDescriber | None = None,
) -> Iterator[RegionBatch]:
    """Yield each connected region of one class once, in a batch for each slab, sorted by `first_pixel`.

    Parameters
    ----------
    read_block : returns the values of a block of the raster, which has `shape`.
    classify : converts values to the classes of `label_parts`.
    describe_parts : takes the result of `label_parts` for a block, and the block's index. It returns an object array
        of any items, such as outlines, and the label that each belongs to.
    """
    open_batch = RegionBatch(np.empty(0, build_region_dtype(len(shape))), np.empty(0, object), np.empty(0, int))
    slab_spans, *other_spans = split_blocks(shape)
    previous_face = np.full(shape[1:], NO_PART)
    for slab_span in slab_spans:
        batches, part_count = [open_batch], len(open_batch.regions)
        faces = _SlabFaces(slab_span, shape)
        for index in product([slab_span], *other_spans):
            values = read_block(index)
            if not (classes := classify(values)).any():
                continue
            labels = label_parts(classes)
            parts = _measure_parts(labels, classes, values, index, shape)
            items, item_labels = describe_parts(labels, index) if describe_parts else (np.empty(0), np.empty(0, int))
            batches.append(RegionBatch(parts, items, part_count + item_labels - 1))
            faces.add_block(labels, index, part_count)
            part_count += len(parts)

        parts, items, owners = map(np.concatenate, zip(*batches, strict=True))
        groups = _group_parts(parts["class_index"], faces.list_contacts(previous_face))
        merged = RegionBatch(_merge_parts(parts, groups), items, groups[owners])
        is_open = (merged.regions["stop"][:, 0] == slab_span.stop) & (slab_span.stop < shape[0])
        order = np.argsort(merged.regions["first_pixel"])
        yield _select_regions(merged, order[~is_open[order]])
        open_batch = _select_regions(merged, np.flatnonzero(is_open))
        open_indices = np.append((np.cumsum(is_open) - 1)[groups], NO_PART)  # NO_PART selects the last item
        previous_face = open_indices[faces.last_faces[0, slab_span.stop]]


class _SlabFaces:
    """The part indices on both sides of each border between the blocks of a slab, by (axis, the border's position)."""

    def __init__(self, span: slice, shape: tuple[int, ...]) -> None:
        self.span, self.shape = span, (span.stop - span.start, *shape[1:])
        self.first_faces, self.last_faces = _Faces(self.shape), _Faces(self.shape)

    def add_block(self, labels: np.ndarray, index: BlockIndex, first_part: int) -> None:
        """Add the faces of the block at `index`, in which label 1 is the part `first_part`."""
        index_in_slab = (slice(None), *index[1:])
        for axis, span in enumerate(index):
            window = index_in_slab[:axis] + index_in_slab[axis + 1 :]
            for faces, position, side in ((self.first_faces, span.start, 0), (self.last_faces, span.stop, -1)):
                face = labels.take(side, axis)
                faces[axis, position][window] = np.where(face > 0, face + np.int64(first_part - 1), NO_PART)

    def list_contacts(self, previous_face: np.ndarray) -> np.ndarray:
        """Return the (2, count) parts that touch. `previous_face` is the last face of the slab before this one."""
        self.last_faces[0, self.span.start] = previous_face
        contacts = [np.empty((2, 0), int)]
        for border in self.first_faces.keys() & self.last_faces.keys():
            before, after = self.last_faces[border], self.first_faces[border]
            shifts = (slice(None), slice(None)), (slice(1, None), slice(-1)), (slice(-1), slice(1, None))
            for shift in product(shifts, repeat=before.ndim):
                pairs = np.stack([before[*(pair[0] for pair in shift)], after[*(pair[1] for pair in shift)]])
                pairs = pairs.reshape(2, -1)
                contacts.append(pairs[:, (pairs != NO_PART).all(axis=0)])
        return np.concatenate(contacts, axis=1)


class _Faces(dict[tuple[int, int], np.ndarray]):
    """Creates the missing face of a slab of `shape` with no parts."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    def __missing__(self, border: tuple[int, int]) -> np.ndarray:
        axis, _ = border
        return self.setdefault(border, np.full(self.shape[:axis] + self.shape[axis + 1 :], NO_PART))


def _group_parts(class_indices: np.ndarray, contacts: np.ndarray) -> np.ndarray:
    """Return the index of the region of each part. Parts in `contacts` share one if their `class_indices` match."""
    sources, targets = contacts[:, class_indices[contacts[0]] == class_indices[contacts[1]]]
    graph = coo_array((np.ones(len(sources), bool), (sources, targets)), (len(class_indices),) * 2)
    return csgraph.connected_components(graph, directed=False)[1]


def _select_regions(batch: RegionBatch, indices: np.ndarray) -> RegionBatch:
    new_indices = np.full(len(batch.regions), NO_PART)
    new_indices[indices] = np.arange(len(indices))
    owners = new_indices[batch.owners]
    return RegionBatch(batch.regions[indices], batch.items[owners != NO_PART], owners[owners != NO_PART])


def _measure_parts(
    labels: np.ndarray, classes: np.ndarray, values: np.ndarray, index: BlockIndex, shape: tuple[int, ...]
) -> np.ndarray:
    """Return a region for each label of the block at `index`, by merging its runs of pixels along the last axis."""
    is_start = np.ones(labels.shape, bool)
    is_start[..., 1:] = labels[..., 1:] != labels[..., :-1]
    starts = np.flatnonzero(is_start)
    is_labelled = labels.ravel()[starts] > 0
    lengths = np.diff(starts, append=labels.size)[is_labelled]
    maxima = np.maximum.reduceat(values.ravel(), starts)[is_labelled]
    starts = starts[is_labelled]

    runs = np.zeros(len(starts), build_region_dtype(labels.ndim))
    runs["class_index"], runs["pixel_count"], runs["maximum"] = classes.ravel()[starts], lengths, maxima
    runs["start"] = np.column_stack(np.unravel_index(starts, labels.shape)) + [span.start for span in index]
    runs["first_pixel"] = np.ravel_multi_index(tuple(runs["start"].T), shape)
    runs["stop"] = runs["start"] + 1
    runs["stop"][:, -1] += lengths - 1
    runs["sums"][:, -1] = lengths * (lengths - 1) // 2
    runs["products"][:, -1, -1] = lengths * (lengths - 1) * (2 * lengths - 1) // 6
    return _merge_parts(runs, labels.ravel()[starts] - 1)


def _merge_parts(parts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return a region for each distinct value of `groups`, which numbers the regions of `parts` from 0."""
    order = np.argsort(groups, kind="stable")
    parts, groups = parts[order], groups[order]
    firsts = np.flatnonzero(np.diff(groups, prepend=NO_PART))
    regions = parts[firsts]
    reductions = {"pixel_count": np.add, "maximum": np.maximum, "stop": np.maximum}
    for name, function in (reductions | {"first_pixel": np.minimum, "start": np.minimum}).items():
        regions[name] = function.reduceat(parts[name], firsts)
    shifts = parts["start"] - regions["start"][groups]
    sums = parts["sums"] + parts["pixel_count"][:, None] * shifts
    products = parts["products"] + _multiply_outer(shifts, sums) + _multiply_outer(parts["sums"], shifts)
    regions["sums"], regions["products"] = np.add.reduceat(sums, firsts), np.add.reduceat(products, firsts)
    return regions


def _multiply_outer(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left[:, :, None] * right[:, None, :]


class RegionShapes(NamedTuple):
    """The properties of regions as scikit-image's `regionprops` defines them, in the unit of a spacing.

    Attributes
    ----------
    sizes, equivalent_diameters : the area or volume, and the diameter of a disc or ball of that size.
    centroids : (region, axis), from the centre of the raster's first pixel.
    axis_lengths : (region, axis), those of the ellipse or ellipsoid with the same second moments, the longest first.
    orientations : the angle in radians of the major axis in the plane of the last two axes, from the first of these.
    """

    sizes: np.ndarray
    equivalent_diameters: np.ndarray
    centroids: np.ndarray
    axis_lengths: np.ndarray
    orientations: np.ndarray


def compute_shapes(regions: np.ndarray, spacing: Sequence[float]) -> RegionShapes:
    """Return the shapes of `regions`, whose pixels measure `spacing` along each of two or more axes."""
    ndim, counts, sums = len(spacing), regions["pixel_count"].astype(np.float64), regions["sums"]
    sizes, unit_ball_size = counts * math.prod(spacing), math.pi ** (ndim / 2) / math.gamma(ndim / 2 + 1)
    centroids = (regions["start"] + sums / counts[:, None]) * spacing
    scatter = counts[:, None, None] * regions["products"] - _multiply_outer(sums, sums)
    covariances = scatter / counts[:, None, None] ** 2 * np.outer(spacing, spacing)
    axis_lengths = 2 * np.sqrt((ndim + 2) * np.linalg.eigvalsh(covariances)[:, ::-1].clip(0))
    cross, difference = covariances[:, -2, -1], covariances[:, -2, -2] - covariances[:, -1, -1]
    diagonal_angles = np.where(cross > 0, math.pi / 4, -math.pi / 4)  # a disc has no major axis, and gets the latter
    orientations = np.where(difference == 0, diagonal_angles, np.arctan2(2 * cross, difference) / 2)
    return RegionShapes(sizes, 2 * (sizes / unit_ball_size) ** (1 / ndim), centroids, axis_lengths, orientations)
