"""Aligning an annotation with its image, by their georeferences, pixel sizes, resampling and EXIF orientation."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np

from ..errors import BadImage
from ..images.chunk_grid import ChunkGrid, PixelBox
from ..images.geometry import Georeference, Orientation
from ..images.image import ImageHeader, Picture
from .annotations import TRANSPARENT, Alignment, Annotation
from .features import compute_planes
from .label_evidence import LabelledPatch, compute_separation, scale_patches
from .predictor import read_box

EVIDENCE_GRID, MAX_EVIDENCE_CHUNKS = ChunkGrid(1024), 12
MIN_SEPARATION, MIN_SEPARATION_RATIO = 0.05, 1.6  # of the orientation that fits, to that of the other
MAX_OFFSET = 0.01  # in pixels; a smaller one is a rounding error in the georeference
MAX_EXTENT_ERROR = 0.01


class AmbiguousOrientationError(BadImage):
    """An annotation fits its image both with and without the image's EXIF orientation."""


def align_annotation(annotation: Annotation, picture: Picture, header: ImageHeader) -> Annotation:
    """Return `annotation` on the pixels of `picture`'s image, which has `header` as it is read, or raise `BadImage`."""
    return align_to_header(annotation, header, picture.rows.stop, lambda: nullcontext(picture))


def align_to_header(
    annotation: Annotation,
    header: ImageHeader,
    row_count: int,
    open_picture: Callable[[], AbstractContextManager[Picture]],
) -> Annotation:
    """Do what `align_annotation` does, but call `open_picture` only if the orientation depends on the pixels.

    The annotation may end at `row_count`, above a data bar. Its source gets the orientation that was found, if any.
    """
    shape, native = (header.height, header.width), header.native or header
    if polygons := annotation.polygons:  # which are in the pixels of the file, or of `header`
        return Annotation.from_polygons(polygons.resize(shape, header.zoom), annotation.source, annotation.noun)
    annotation_header = annotation.image.header
    if header.georeference and annotation_header.georeference:
        return _align_georeferences(annotation, annotation_header.georeference, header.georeference, shape)

    def apply_transform(transform: np.ndarray) -> Annotation:
        """Return `annotation`, given the `transform` to it from the file's own pixels."""
        return replace(annotation, alignment=Alignment(transform / (*header.zoom[::-1], 1), shape))

    readings, (height, width) = {}, annotation.shape
    if width == native.width and (height == native.height or round(height * header.zoom[0]) == row_count):
        readings["displayed"] = apply_transform(np.eye(3)) if header.native else annotation
    elif annotation.shape == shape:  # as a map at this resolution is
        return annotation
    if header.orientation != 1 and annotation_header.orientation == 1 and not annotation.is_map:
        is_transposed = Orientation.from_exif(header.orientation).is_transposed
        if native[:2] == ((width, height) if is_transposed else (height, width)):
            readings["stored"] = apply_transform(_invert_orientation(header.orientation, annotation.shape))
        if readings:
            orientation = _select_orientation(readings, header.orientation, open_picture)
            return replace(readings[orientation], source=annotation.source._replace(orientation=orientation))
    if readings:
        return readings["displayed"]
    if native.pixel_size and annotation_header.pixel_size:
        scales = np.divide(native.pixel_size, annotation_header.pixel_size)
        if np.allclose(scales * native[:2], annotation.shape, rtol=MAX_EXTENT_ERROR, atol=1):
            return apply_transform(np.diag([*scales[::-1], 1]))
    raise BadImage(annotation.describe_wrong_size(native.height, native.width))


def _align_georeferences(
    annotation: Annotation, source: Georeference, target: Georeference, shape: tuple[int, int]
) -> Annotation:
    """Return `annotation`, which has the georeference `source`, on the pixels of an image with `target` and `shape`."""
    if source.crs != target.crs and source.crs.startswith("EPSG:") and target.crs.startswith("EPSG:"):
        raise BadImage(
            f"the {annotation.noun} is georeferenced in {source.crs}, and its image in {target.crs}; "
            f"reproject it with gdalwarp -t_srs {target.crs} -r near"
        )
    transform = np.linalg.solve(*(np.vstack([reference.transform, (0, 0, 1)]) for reference in (source, target)))
    corners = np.array([[0, shape[1], 0, shape[1]], [0, 0, shape[0], shape[0]], [1, 1, 1, 1]])
    if annotation.shape == shape and np.abs(transform @ corners - corners).max() < MAX_OFFSET:
        return annotation
    positions = (transform @ corners)[1::-1]  # rows, then columns
    if (positions.max(axis=1) <= 0).any() or (positions.min(axis=1) >= annotation.shape).any():
        raise BadImage(f"the georeferencing of the {annotation.noun} puts it outside its image; correct or remove it")
    return replace(annotation, alignment=Alignment(transform, shape))


def _invert_orientation(code: int, stored_shape: tuple[int, ...]) -> np.ndarray:
    """Return the transform from an image with the EXIF orientation `code` applied to its stored pixels."""
    orientation, transform = Orientation.from_exif(code), np.eye(3)
    for axis in orientation.flipped_axes:
        transform[1 - axis, 1 - axis], transform[1 - axis, 2] = -1, stored_shape[axis]
    return transform[:, [1, 0, 2]] if orientation.is_transposed else transform


def _select_orientation(
    readings: dict[str, Annotation], code: int, open_picture: Callable[[], AbstractContextManager[Picture]]
) -> str:
    """Return the key of the only one of `readings`, the user's, or the one whose classes look far more distinct."""
    annotation = next(iter(readings.values()))
    if len(readings) == 1:
        return next(iter(readings))
    if annotation.source.orientation:
        return annotation.source.orientation
    with open_picture() as picture:
        separations = {name: _measure_separation(reading, picture) for name, reading in readings.items()}
    if max(separations.values()) < max(MIN_SEPARATION, MIN_SEPARATION_RATIO * min(separations.values())):
        raise AmbiguousOrientationError(
            f"it has the EXIF orientation {code}, and its {annotation.noun} fits both with and without it; pass "
            "--exif-orientation displayed if the annotation tool rotated the image as a viewer does, or else stored"
        )
    return max(separations, key=separations.__getitem__)


def _measure_separation(annotation: Annotation, picture: Picture) -> float:
    """Return `compute_separation` for the labels of `annotation`, in a sample of the chunks that have several."""
    indices = {TRANSPARENT: 0}

    def match_labels(labels: list[int]) -> list[int]:
        return [indices.setdefault(label, min(len(indices), 255)) for label in labels]

    boxes = [chunk.core for chunk in EVIDENCE_GRID.split_image(annotation.shape)]
    boxes = [box for box in boxes if box.intersect(PixelBox(picture.rows, picture.columns)).pixel_count]
    boxes = [box for box in boxes if len(annotation.read_indices(box, match_labels)[1]) > 1]
    patches = []
    for box in boxes[:: len(boxes) // MAX_EVIDENCE_CHUNKS + 1]:
        planes = compute_planes(read_box(picture, box))
        patches.append(LabelledPatch(planes, annotation.read_indices(box, match_labels)[0] * ~np.isnan(planes[0])))
    return compute_separation(scale_patches(patches)) if patches else 0
