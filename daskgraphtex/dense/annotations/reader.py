"""Reading the labels of an annotation: a label image, one binary mask for each class, or polygons."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from ...errors import BadImage
from ...images.arrays import transpose_image_dims
from ...images.chunk_grid import ChunkGrid, PixelBox
from ...images.image import Image, ImageHeader, wrap_array
from ...images.masks import Mask, find_unclassified_values, is_lossy
from ...images.polygons.files import is_polygon_file
from ...images.source import ImageSource, open_image, read_source_header
from ...io.storage import resolve_location
from .labels import TRANSPARENT, encode_colours
from .names import LabelNames
from .polygons import list_labels
lazy from ...images.polygons.mask import PolygonSamples, is_foreground_name
lazy from ...images.polygons.placement import read_polygons
lazy from ...images.polygons.raster import Polygons

MASK_GRID, MAX_WINDOW_PIXELS = ChunkGrid(2048), 2**23
MAX_MASK_OVERLAP = 0.5  # two masks with a higher intersection over union are versions of one mask


class AnnotationSource(NamedTuple):
    """The files that annotate one image, and how to interpret them.

    Attributes
    ----------
    rasters : one label image, or binary masks, or one file of polygons.
    mask_labels : the label of each of `rasters`, if they are binary masks.
    names, names_file : the names of the labels, and the file that states them, if any.
    may_count_from_one : whether that file is a list whose first line could stand for 0 or for 1.
    orientation : "stored" or "displayed", if the user said which pixels of an image were annotated.
    class_indices, pure_labels : what `resolve_truths` decided: the class index of some labels, which are keyed by
        `Annotation.get_colour`; and if borders are blended, the labels that are not blends.
    image, outside_index, default_index : for polygons: the location of their image; and as `resolve_truths` decided,
        the class index of the pixels outside them, and that of a class whose name the model lacks.
    """

    rasters: tuple[str, ...] = ()
    mask_labels: tuple[int, ...] = ()
    names: LabelNames = ()
    names_file: str = ""
    may_count_from_one: bool = False
    orientation: str | None = None
    class_indices: tuple[tuple[int, int], ...] = ()
    pure_labels: tuple[int, ...] = ()
    image: str = ""
    outside_index: int = 0
    default_index: int | None = None

    @property
    def has_polygons(self) -> bool:
        return bool(self.rasters) and is_polygon_file(self.rasters[0])

    @property
    def files(self) -> tuple[str, ...]:
        return (*self.rasters, self.names_file) if self.names_file else self.rasters


class Alignment(NamedTuple):
    """Where the pixels of an image of `shape` lie in its annotation."""

    transform: np.ndarray  # 3×3, from the image's (column, row, 1) to the annotation's
    shape: tuple[int, int]


@dataclass(frozen=True)
class Annotation:
    """The labels that `read_stored` gives for the pixels of `image`. `noun` is what error messages call them."""

    image: Image
    read_stored: Callable[[PixelBox], np.ndarray]
    source: AnnotationSource
    noun: str
    alignment: Alignment | None = None
    polygons: Polygons | None = None

    @classmethod
    def from_images(cls, images: Sequence[Image], source: AnnotationSource, noun: str) -> Annotation:
        """Return the annotation of the raw `images` of `source.rasters`."""
        reader = _ClassMasks(images, source, noun) if source.mask_labels else _LabelImage(images[0], noun)
        return cls(images[0], reader.read_labels, source, noun)

    @classmethod
    def from_polygons(cls, polygons: Polygons, source: AnnotationSource, noun: str) -> Annotation:
        image = PolygonSamples(polygons, list_labels(polygons)).to_image()
        source = source._replace(names=tuple(enumerate(polygons.names, 1)))
        return cls(image, lambda box: image.read_region(*box.to_slices())[..., 0], source, noun, polygons=polygons)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.alignment.shape if self.alignment else self.image.shape[:2]

    @property
    def palette(self) -> np.ndarray | None:
        return None if self.source.mask_labels else self.image.palette

    @property
    def is_map(self) -> bool:
        """Whether `map` wrote this annotation, so that each of its labels is a class."""
        return bool(find_unclassified_values(self.palette))

    def get_colour(self, label: int) -> int:
        """Return the label of the palette colour of `label`, or `label` if there is no palette."""
        if self.palette is None or label == TRANSPARENT:
            return label
        return int(encode_colours(self.palette.take(label, axis=0, mode="clip")))

    def get_name(self, label: int) -> str:
        """Return the name that the source gives to `label`, or ""."""
        colour = self.get_colour(label)
        is_chromatic = colour > 255  # the label of a grey would be taken for a value
        return (self._names.get(colour) if is_chromatic else "") or self._names.get(label, "")

    @cached_property
    def _names(self) -> dict[int, str]:
        return dict(self.source.names)

    def describe_wrong_size(self, height: int, width: int) -> str:
        return (
            f"the {self.noun} is the wrong size: {self.shape[1]}×{self.shape[0]} for an image of {width}×{height}; "
            "annotate a layer over the whole image, and save it without cropping or scaling"
        )

    def read_labels(self, box: PixelBox) -> np.ndarray:
        """Return the int64 labels in `box`. Under an alignment, a pixel has the label at its centre, or TRANSPARENT."""
        if not self.alignment:
            return self.read_stored(box)
        stored_pixel_count = box.pixel_count * abs(np.linalg.det(self.alignment.transform))
        if stored_pixel_count > MAX_WINDOW_PIXELS and len(box.rows) > 1:
            halves = box.rows[: len(box.rows) // 2], box.rows[len(box.rows) // 2 :]
            return np.vstack([self.read_labels(PixelBox(rows, box.columns)) for rows in halves])
        y, x = np.add(box.rows, 0.5)[:, None], np.add(box.columns, 0.5)
        columns, rows = (np.floor(a * x + b * y + c).astype(np.int64) for a, b, c in self.alignment.transform[:2])
        is_covered = (rows >= 0) & (rows < self.image.shape[0]) & (columns >= 0) & (columns < self.image.shape[1])
        labels, rows, columns = np.full(box.shape, TRANSPARENT), rows[is_covered], columns[is_covered]
        if rows.size:
            window = PixelBox(range(rows.min(), rows.max() + 1), range(columns.min(), columns.max() + 1))
            labels[is_covered] = self.read_stored(window)[rows - window.rows.start, columns - window.columns.start]
        return labels

    def read_indices(
        self, box: PixelBox, match_labels: Callable[[list[int]], list[int]]
    ) -> tuple[np.ndarray, dict[int, int]]:
        """Return the uint8 index that `match_labels` gives to each pixel in `box`, and the index of each label."""
        labels = self.read_labels(box)
        run_starts = np.flatnonzero(np.diff(labels.ravel(), prepend=TRANSPARENT - 1))  # far fewer than pixels
        unique_labels, inverse = np.unique(labels.ravel()[run_starts], return_inverse=True)
        lookup = match_labels(unique_labels.tolist())
        indices = np.array(lookup, np.uint8)[inverse].repeat(np.diff(run_starts, append=labels.size))
        return indices.reshape(labels.shape), dict(zip(unique_labels.tolist(), lookup, strict=True))


class _LabelImage:
    """The labels in the raw samples of `image`."""

    def __init__(self, image: Image, noun: str) -> None:
        self.image, self.noun, self.unclassified_values = image, noun, find_unclassified_values(image.palette)
        if is_lossy(image):
            raise BadImage(f"the {noun} is a {image.format} file, whose compression blends its colours; save it as PNG")
        if image.shape[2] - image.has_alpha not in (1, 3):
            raise BadImage(f"the {noun} has {image.shape[2]} channels; save it as grey, with a palette or as RGB")

    def read_labels(self, box: PixelBox) -> np.ndarray:
        """Return the labels in `box`. Pixels that are NaN, nodata or nearly transparent are TRANSPARENT."""
        image, samples = self.image, self.image.read_region(*box.to_slices())
        values, is_transparent = samples[..., : -1 if image.has_alpha else None], np.zeros(samples.shape[:2], bool)
        if image.has_alpha:  # the colour of a soft brush's faint edge is inexact
            is_unsigned = image.bits <= 16 and samples.dtype.kind == "u"
            is_transparent |= samples[..., -1] <= (2**image.bits // 16 if is_unsigned else 0)
        if image.nodata is not None:
            is_transparent |= (values == image.nodata).all(axis=2)
        if image.validity_mask is not None:
            is_transparent |= image.validity_mask[box.to_slices()][..., 0] == 0
        if self.unclassified_values:
            is_transparent |= np.isin(values[..., 0], self.unclassified_values)
        if values.dtype.kind == "f":
            is_transparent |= np.isnan(values).any(axis=2)
            values = np.where(is_transparent[..., None], 0, values)
            if (values != np.rint(values)).any() or np.abs(values).max() > 2**32:
                raise BadImage(f"the {self.noun} has values that are not integers; number its classes 1, 2, 3")
        if values.shape[2] == 3 and image.bits == 16 and values.dtype.kind == "u":
            values = values >> 8
        labels = encode_colours(values) if values.shape[2] == 3 else values[..., 0].astype(np.int64)
        labels[is_transparent] = TRANSPARENT
        return labels


class _ClassMasks:
    """The labels of binary masks, with 0 outside them all. Where masks overlap, the smaller one lies on top."""

    def __init__(self, images: Sequence[Image], source: AnnotationSource, noun: str) -> None:
        if len({image.shape[:2] for image in images}) > 1:
            raise BadImage(f"the masks of the {noun} differ in size; save each at the size of the image")
        self.masks, self.labels = list(map(Mask, images)), source.mask_labels
        boxes = [chunk.core for chunk in MASK_GRID.split_image(images[0].shape)]
        self.thresholds = [max(mask.read_values(*box.to_slices()).max() for box in boxes) / 2 for mask in self.masks]
        intersections = np.zeros((len(images), len(images)))
        for box in boxes:
            selections = np.array([self._select_pixels(index, box).ravel() for index in range(len(images))])
            intersections += [np.count_nonzero(selections[:, selection], axis=1) for selection in selections]
        areas = intersections.diagonal()
        is_duplicate = intersections > MAX_MASK_OVERLAP * (areas[:, None] + areas - intersections)
        for first, second in np.argwhere(is_duplicate & np.not_equal.outer(self.labels, self.labels)):
            raise BadImage(
                f"{source.rasters[first]} and {source.rasters[second]} mark mostly the same pixels, so they are not "
                "the masks of two classes; name a directory that holds one of them"
            )
        self.drawing_order = np.argsort(-areas, stable=True).tolist()

    def read_labels(self, box: PixelBox) -> np.ndarray:
        labels = np.zeros(box.shape, np.int64)
        for index in self.drawing_order:
            labels[self._select_pixels(index, box)] = self.labels[index]
        return labels

    def _select_pixels(self, index: int, box: PixelBox) -> np.ndarray:
        """Return the pixels of `box` that exceed half the maximum of mask `index`, as its borders may be blended."""
        return self.masks[index].read_values(*box.to_slices()) > self.thresholds[index]


@contextmanager
def open_annotation(
    source: Any, page: int | None = None, noun: str = "annotation", header: ImageHeader | None = None
) -> Iterator[Annotation]:
    """Open an `AnnotationSource`, a file, an array or a Pillow image. An array's masked pixels are TRANSPARENT.

    Polygons are placed in the pixels of `header`, which by default is that of their source's image file.
    """
    if isinstance(source, str | os.PathLike):
        source = AnnotationSource((resolve_location(source),))
    if isinstance(source, AnnotationSource) and source.has_polygons:
        yield Annotation.from_polygons(_read_source_polygons(source, page, header, needs_classes=True), source, noun)
        return
    with ExitStack() as files:
        if isinstance(source, AnnotationSource):
            images = [_open_raster(path, page, noun, files) for path in source.rasters]
        else:
            images, source = [_wrap_labels(source)], AnnotationSource()
        yield Annotation.from_images(images, source, noun)


@contextmanager
def open_binary_annotation(source: AnnotationSource, page: int | None, noun: str) -> Iterator[Annotation]:
    """Open a mask or polygons as an annotation whose labels are positive inside, whatever the classes."""
    with ExitStack() as files:
        if source.has_polygons:
            polygons = _read_source_polygons(source, page, None, needs_classes=False)
            names = {name: "foreground" if is_foreground_name(name) else "ignore" for name in polygons.names}
            shapes = [shape._replace(name=names[shape.name]) for shape in polygons.shapes]
            yield Annotation.from_polygons(Polygons(shapes, polygons.shape), source, noun)
        else:
            mask = Mask(_open_raster(source.rasters[0], page, noun, files))

            def read_stored(box: PixelBox) -> np.ndarray:
                return mask.select_pixels(*box.to_slices(), None).astype(np.int8)

            yield Annotation(mask.image, read_stored, source, noun)


def _open_raster(location: str, page: int | None, noun: str, files: ExitStack) -> Image:
    try:
        return files.enter_context(open_image(ImageSource(location), page, raw=True))
    except (BadImage, OSError) as error:
        raise BadImage(f"the {noun} is unreadable: {getattr(error, 'strerror', None) or error}") from None


def _read_source_polygons(
    source: AnnotationSource, page: int | None, header: ImageHeader | None, needs_classes: bool
) -> Polygons:
    header = header or read_source_header(ImageSource(source.image), page)
    return read_polygons(source.rasters[0], source.image, header, page, source.orientation, needs_classes)


def _wrap_labels(labels: Any) -> Image:
    if isinstance(labels, PIL.Image.Image) and labels.mode == "P":
        return replace(wrap_array(np.asarray(labels)), palette=np.array(labels.getpalette(), np.uint8).reshape(-1, 3))
    if np.ma.isMaskedArray(labels):
        return wrap_array(np.ma.filled(labels.astype(float), np.nan))
    return wrap_array(np.asarray(transpose_image_dims(labels)))
