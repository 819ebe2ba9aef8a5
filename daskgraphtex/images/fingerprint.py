"""The summaries that a store keeps of each image: its fingerprint, its appearance and its landmarks.

The *fingerprint*, which duplicates share, comes from the image's means over a grid of 32×32 cells. Its *outline* is
the signs of their 16×16 lowest cosine coefficients, and finds candidates. Its *detail* is the signs of their mixed
differences. There each cell has one vote, so the strong edges that aligned photographs share cannot outvote the
surfaces between them.

The *appearance* is what a model requires of new images: colour, masking and brightness.

A *landmark*, which overlapping images share, is the position of a blob or saddle and a 64-bit hash of the patch around
it. Both depend only on nearby pixels, so they survive cropping. The hash also survives recompression, exposure changes,
flips and rotations by 90°.

The dtypes here are part of the store's format, with their field names.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .arrays import to_picture
from .image import HUGE_PIXELS, Picture
from .volume_picture import VolumePicture, to_preview
lazy from ..kernels import fingerprint as kernels  # reading a store needs only the dtypes, and no Numba

GRID_SIDE, FREQUENCY_COUNT = 32, 16
COSINE_BASIS = np.cos(np.pi / GRID_SIDE * np.outer(np.arange(FREQUENCY_COUNT), np.arange(GRID_SIDE) + 0.5))
FINGERPRINT_DTYPE = np.dtype([("outline", "<u8", 4), ("detail", "<u4", (3, GRID_SIDE - 1))])
# `side` is `Sketch.min_side`. It is 0 until the image has been read, and 1 if that failed.
APPEARANCE_DTYPE = np.dtype([("side", "u1"), ("colour", "?"), ("masked", "?"), ("level", "u1")])
LANDMARK_COUNT = 64
LANDMARK_GRID_SIDE = 16  # each cell gives one candidate
MAX_LANDMARK_IMAGE_SIDE = 2**16
OVERVIEW_SIDE = 256  # at least, of the level from which a huge image is sketched
LANDMARKS_DTYPE = np.dtype(
    [
        ("hashes", "<u8", LANDMARK_COUNT),  # 0 for an unused entry
        ("positions", "<u2", (LANDMARK_COUNT, 2)),  # (y, x) in pixels, as is `shape`
        ("orientations", "u1", LANDMARK_COUNT),
        ("strengths", "u1", LANDMARK_COUNT),
        ("shape", "<u4", 2),
    ]
)


class Sketch(NamedTuple):
    """An image's mean grey level in each cell of the grid, and its appearance."""

    cells: np.ndarray
    min_side: int  # capped at 255
    has_colour: bool
    is_masked: bool
    mean_level: float  # inside the mask


UNREADABLE_SKETCH = Sketch(np.zeros((GRID_SIDE, GRID_SIDE)), 1, False, False, 0)


class DuplicateSets(NamedTuple):
    """Two set ids for each image. Duplicates are also near duplicates."""

    duplicates: np.ndarray  # the same image: resaved, resized, mirrored, rotated by 90° or re-exposed
    near_duplicates: np.ndarray  # similar enough to stay on one side of a split, such as repeated shots of one part


class Scenes(NamedTuple):
    """The scene that each image shows, and its position there."""

    ids: np.ndarray  # equal for images that a chain of overlaps links
    boxes: np.ndarray  # top, left, bottom and right in the scene's pixels; all 0 for an image that overlaps no other

    @classmethod
    def from_separate_images(cls, count: int) -> Scenes:
        return cls(np.arange(count), np.zeros((count, 4), np.int64))

    @property
    def is_overlapping(self) -> np.ndarray:
        return self.boxes.any(axis=1)

    def select(self, indices: np.ndarray) -> Scenes:
        return Scenes(self.ids[indices], self.boxes[indices])


def compile_fingerprint_kernels() -> None:
    """Compile the kernels of landmarks, and those of sketches for 8-bit and deep pictures."""
    compute_landmarks(to_picture(np.zeros((GRID_SIDE, GRID_SIDE), np.uint8)))
    for pixels in (np.zeros((1, 1), np.uint8), np.full((1, 1), 0.5)):
        compute_sketch(to_picture(pixels))


def _should_use_overview(picture: Picture) -> bool:
    """Return whether `picture` is all or much of a slide or a huge pyramid, which must not be read whole."""
    image = picture.image
    if not image or not image.is_pyramid:
        return False
    return picture.size > HUGE_PIXELS or (image.is_slide and 2 * picture.size > image.shape[0] * image.shape[1])


def compute_sketch(picture: Picture) -> Sketch:
    """Average `picture` over the grid, in one pass over its pixels or those of a small level."""
    if isinstance(picture, VolumePicture):
        sketch = _average_cells(to_preview(picture))
        min_side = min(picture.height, picture.width, 255)
        return sketch._replace(min_side=min_side, is_masked=sketch.is_masked or picture.mask is not None)
    if not _should_use_overview(picture):
        return _average_cells(picture)
    sketch = _average_cells(picture.read_overview(OVERVIEW_SIDE))
    return sketch._replace(min_side=min(picture.height, picture.width, 255), is_masked=picture.mask is not None)


def _average_cells(picture: Picture) -> Sketch:
    cells, top, masked_count, has_colour, mean = np.zeros((GRID_SIDE, GRID_SIDE)), 0, 0, False, 0.0
    for pixels, mask in picture.strips():
        rows = np.ascontiguousarray(pixels).reshape(len(pixels), -1)
        rows.setflags(write=False)  # or Numba would compile once for each state of this flag
        strip_has_colour, contribution = kernels.add_cell_means(rows, pixels.shape[2], top, picture.height, cells)
        top, has_colour, mean = top + len(pixels), has_colour or strip_has_colour, mean + contribution
        masked_count += 0 if mask is None else mask.size - int(mask.sum())
    min_side = min(picture.height, picture.width, 255)
    return Sketch(cells, min_side, has_colour, masked_count > 0, mean / (1 - masked_count / picture.size))


def pack_appearances(sketches: Sequence[Sketch]) -> np.ndarray:
    """Return a record of `APPEARANCE_DTYPE` for each of `sketches`."""
    return np.array([(*fields, min(max(level + 0.5, 0), 255)) for _, *fields, level in sketches], APPEARANCE_DTYPE)


def compute_fingerprints(sketches: Sequence[Sketch]) -> np.ndarray:
    """Return a record of `FINGERPRINT_DTYPE` for each of `sketches`.

    The detail has three bit planes: where the mixed difference is positive, where it is negative, and where it is
    either and the local contrast is at most the median. Mixed differences ignore whatever is constant along rows or
    columns: frames, stripes and most shading.
    """
    cells, fingerprints = np.array([sketch.cells for sketch in sketches]), np.zeros(len(sketches), FINGERPRINT_DTYPE)
    signs = (COSINE_BASIS @ cells @ COSINE_BASIS.T > 0).reshape(-1, 8, 2, 8, 2).transpose(0, 2, 4, 1, 3)
    fingerprints["outline"] = _pack_bits(signs.reshape(-1, 4, 64), "<u8")

    differences = np.diff(np.diff(cells, axis=1), axis=2)
    tolerance = 1e-9 * np.abs(cells).max(axis=(1, 2), keepdims=True)
    is_nonzero = (is_positive := differences > tolerance) | (is_negative := differences < -tolerance)
    contrast = np.pad(np.abs(differences, dtype=np.float32), ((0, 0), (1, 1), (1, 1)), mode="edge")
    contrast = contrast[:, :-2] + contrast[:, 1:-1] + contrast[:, 2:]
    contrast = np.where(is_nonzero, contrast[..., :-2] + contrast[..., 1:-1] + contrast[..., 2:], np.inf)
    median = np.sort(contrast.reshape(len(cells), -1))[np.arange(len(cells)), is_nonzero.sum(axis=(1, 2)) // 2]
    is_low_contrast = is_nonzero & (contrast <= median[:, None, None])
    fingerprints["detail"] = _pack_bits(np.stack([is_positive, is_negative, is_low_contrast], axis=1), "<u4")
    return fingerprints


def transpose_outlines(outlines: np.ndarray) -> np.ndarray:
    """Return the outlines of the transposed images, from `outlines` of shape (count, 4)."""
    bits = np.unpackbits(np.ascontiguousarray(outlines[:, [0, 2, 1, 3]]).view(np.uint8), bitorder="little")
    return _pack_bits(bits.reshape(-1, 4, 8, 8).swapaxes(2, 3).reshape(-1, 4, 64), "<u8")


def _pack_bits(bits: np.ndarray, word_dtype: str) -> np.ndarray:
    return np.packbits(bits, axis=-1, bitorder="little").view(word_dtype)[..., 0]


def compute_landmarks(picture: Picture) -> np.ndarray:
    """Return an array with one record of `LANDMARKS_DTYPE`.

    One pass over the strips of `picture` finds the response, position and patch of the strongest peak in each cell of
    the grid. The landmarks are selected from those.
    """
    record, grid, side = np.zeros(1, LANDMARKS_DTYPE), (LANDMARK_GRID_SIDE, LANDMARK_GRID_SIDE), kernels.PATCH_SIDE
    record["shape"] = shape = picture.height, picture.width
    if isinstance(picture, VolumePicture):  # one slice cannot show that two volumes overlap
        return record
    if min(shape) < side or max(shape) > MAX_LANDMARK_IMAGE_SIDE or _should_use_overview(picture):
        return record
    responses = np.full(grid, kernels.MIN_RESPONSE, np.float32)
    positions, patches = np.zeros((*grid, 2), np.int64), np.empty((*grid, side, side), np.float32)
    halo, top = np.empty((0, picture.width), np.float32), 0
    for strip in picture.strips():
        grey = strip.grey() if strip.inside is None else np.where(strip.inside, strip.grey(), np.nan)
        grey = np.concatenate([halo, grey], out=np.empty((len(halo) + len(grey), picture.width), np.float32))
        kernels.update_candidates(grey, top, picture.height, responses, positions, patches)
        halo = grey[1 - side :]
        top += len(grey) - len(halo)
    kernels.select_landmarks(responses.ravel(), positions.reshape(-1, 2), patches.reshape(-1, side, side), record)
    return record
