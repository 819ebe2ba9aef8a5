"""Predicting for an image whose pixel size is not the model's: resample it, predict, and resample the layers back."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
lazy from scipy import sparse

from ..config.lengths import format_length
from ..config.options import ReadOptions
from ..errors import BadImage, IncompatibleImageError
from ..images.arrays import count_image_axes, get_array_pixel_size, transpose_image_dims
from ..images.chunk_grid import ChunkGrid, PixelBox
from ..images.geometry import PixelSize
from ..images.image import ImageHeader, Picture, Strip, get_full_mask
from ..images.resampling import (
    MIN_MASK_WEIGHT,
    TOLERANCE,
    build_lanczos_matrix,
    compute_filter_radius,
    find_nearest_indices,
    is_same_size,
)
from ..images.source import ImageSource, read_source_header
from ..io.storage import resolve_location
from .predictor import DensePredictor, read_box
from .raster_output import TILE_SIZE
lazy from ..descriptors.base import Descriptor
lazy from ..execution.session import ClusterSession

MIN_ZOOM, MAX_ZOOM = 1 / 16, 8  # model pixels for each pixel of the image
MAX_CHUNK_SIZE = 2048
# The cut-off in downsampling, relative to the new Nyquist frequency. A sensor's pixels pass about as much, so a sharper
# cut would give smoother images than the training images, and shift the fractions.
CUTOFF_RATIO = 1.5


def match_pixel_size(predictor: DensePredictor, model_size: float | None, size: PixelSize | None) -> DensePredictor:
    """Return a predictor for pixels of `size`, from one for pixels of `model_size` metres. Either may be unstated."""
    if not model_size or not size or all(is_same_size(side, model_size) for side in size):
        return predictor
    return ResampledPredictor(predictor, (size.y / model_size, size.x / model_size))


def read_scaled_header(
    source: ImageSource, options: ReadOptions, model_size: float | None
) -> tuple[ImageHeader, ReadOptions]:
    """Return the header of `source` as a model of `model_size` metres reads it, and the options that read it so.

    Unless `options` have a resolution, a finer pyramid gets the model's, so that its large levels are never read.
    """
    header = read_source_header(source, options.page, options)
    is_finer = model_size and header.pixel_size and max(header.pixel_size) < (1 - TOLERANCE) * model_size
    if model_size and is_finer and header.is_pyramid and not options.resolution:
        options = replace(options, resolution=format_length(model_size))
        header = read_source_header(source, options.page, options)
    return header, options


def match_image(
    predictor: DensePredictor,
    model_size: float | None,
    image: Any,
    options: ReadOptions,
    bind_shape: Callable[[tuple[int, int]], DensePredictor] | None = None,
) -> tuple[DensePredictor, ReadOptions]:
    """Return the predictor and the options for `predict_image` of a file or an array, with a model of `model_size`.

    An array keeps its own pixels. Its chunks may be predicted without `bind_image`, so a predictor that needs the
    whole shape gets it through `bind_shape`.
    """
    if isinstance(image, str | os.PathLike):
        with suppress(Exception):  # reading its pixels fails with the reason
            header, options = read_scaled_header(ImageSource(resolve_location(image)), options, model_size)
            predictor = match_pixel_size(predictor, model_size, header.pixel_size)
        return predictor, options
    size = get_array_pixel_size(image) or PixelSize.from_lengths(*[options.pixel_size_metres or 0] * 2)
    if not size and options.resolution and not model_size:
        raise BadImage(f"it states no pixel size, which resolution={options.resolution} needs; pass pixel_size=")
    predictor = match_pixel_size(predictor, model_size or options.resolution_metres, size)
    if getattr(image, "ndim", 0) > 1:
        height, width = transpose_image_dims(image).shape[-count_image_axes(image) :][:2]
        if isinstance(predictor, ResampledPredictor):
            inner = bind_shape(predictor.scale_shape((height, width))) if bind_shape else predictor.predictor
            predictor = replace(predictor, predictor=inner, image_shape=(height, width))
            predictor.check_zoom()
        elif bind_shape:
            predictor = bind_shape((height, width))
    return predictor, replace(options, pixel_size=None, resolution=None)


@dataclass(frozen=True)
class ResampledPredictor:
    """Applies `predictor` to an image that is enlarged by `zoom`, which is (y, x).

    The resampled grid is anchored at the image's corner, so the result is still independent of the chunks.
    """

    predictor: DensePredictor
    zoom: tuple[float, float]
    image_shape: tuple[int, int] = (0, 0)  # set by `bind_image`

    @property
    def layer_dtype(self) -> np.dtype[np.void]:
        return self.predictor.layer_dtype

    @property
    def chunk_grid(self) -> ChunkGrid:
        grid, zoom = self.predictor.chunk_grid, np.clip(self.zoom, MIN_ZOOM, MAX_ZOOM)
        halo = (grid.halo + grid.alignment + 2) / zoom.min() + 2 * compute_filter_radius(zoom.min(), CUTOFF_RATIO)
        tile_count = min(grid.chunk_size / zoom.max(), MAX_CHUNK_SIZE) // TILE_SIZE
        return ChunkGrid(TILE_SIZE * max(int(tile_count), 1), math.ceil(halo))

    @property
    def descriptors(self) -> Sequence[Descriptor]:
        return self.predictor.descriptors

    def estimate_seconds(self, pixel_count: int) -> float:
        return self.predictor.estimate_seconds(int(pixel_count * max(math.prod(self.zoom), 0.5)))

    def assign_devices(self, session: ClusterSession, pixel_count: int, in_process: bool) -> Self:
        pixel_count = int(pixel_count * math.prod(self.zoom))
        return replace(self, predictor=self.predictor.assign_devices(session, pixel_count, in_process))

    def check_zoom(self) -> None:
        for factor in self.zoom:
            if not MIN_ZOOM <= factor <= MAX_ZOOM:
                raise IncompatibleImageError(
                    f"its pixel size is {factor:.3g} times the model's, and the limits are 1/{1 / MIN_ZOOM:g} and "
                    f"{MAX_ZOOM}; train a model at this scale, or pass --no-resample if the stated size is wrong"
                )

    def scale_shape(self, shape: tuple[int, int]) -> tuple[int, int]:
        """Return the shape in which `predictor` sees an image of `shape`."""
        return round(shape[0] * self.zoom[0]), round(shape[1] * self.zoom[1])

    def bind_image(self, picture: Picture) -> Self:
        self.check_zoom()
        predictor = self.predictor.bind_image(
            replace(picture, image_shape=self.scale_shape(picture.image_shape), image=None)
        )
        return replace(self, predictor=predictor, image_shape=picture.image_shape)

    def predict(self, strip: Strip, origin: tuple[int, int]) -> np.ndarray:
        spans = [range(start, start + size) for start, size in zip(origin, strip.pixels.shape, strict=False)]
        rows, columns = map(self._get_resampled_span, spans, self.zoom, self.image_shape, strict=True)
        matrices = map(build_lanczos_matrix, spans, (rows, columns), self.zoom, [CUTOFF_RATIO] * 2, strict=True)
        layers = self.predictor.predict(_resample_strip(strip, *matrices), (rows.start, columns.start))
        layers = layers[np.ix_(*map(find_nearest_indices, spans, (rows, columns), self.zoom, strict=True))]
        if strip.inside is not None:
            layers[~strip.inside] = 0
        return layers

    def _get_resampled_span(self, span: range, zoom: float, length: int) -> range:
        """Return the aligned resampled pixels that depend on nothing outside `span`, in an axis of `length` pixels."""
        radius, alignment = compute_filter_radius(zoom, CUTOFF_RATIO), self.predictor.chunk_grid.alignment
        start = math.ceil((span.start + radius) * zoom / alignment) * alignment if span.start else 0
        stop = math.floor((span.stop - radius) * zoom) if span.stop < length else round(length * zoom)
        return range(start, max(stop, start + 1))


def resample_planes(planes: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Resample (plane, y, x) `planes` to `shape`, as a `ResampledPredictor` would. Masked pixels are NaN."""
    sides = zip(planes.shape[1:], shape, strict=True)
    matrices = (build_lanczos_matrix(range(old), range(new), new / old, CUTOFF_RATIO) for old, new in sides)
    strip = _resample_strip(Strip(np.nan_to_num(planes).transpose(1, 2, 0), ~np.isnan(planes[0])), *matrices)
    return np.where(get_full_mask(strip), np.ascontiguousarray(strip.pixels.transpose(2, 0, 1)), np.nan)


def resample_picture(picture: Picture, size: PixelSize | None, model_size: float | None) -> Picture:
    """Return `picture`, whose pixels have `size`, at `model_size` metres. If that differs, it is read whole."""
    if not model_size or not size or all(is_same_size(side, model_size) for side in size):
        return picture
    strip = read_box(picture, box := PixelBox.from_shape(picture.image_shape))
    rows, columns = (range(max(round(len(span) * side / model_size), 1)) for span, side in zip(box, size, strict=True))
    zoom = size.y / model_size, size.x / model_size
    strip = _resample_strip(
        strip, *map(build_lanczos_matrix, box, (rows, columns), zoom, [CUTOFF_RATIO] * 2, strict=True)
    )

    def read_window(*window: slice) -> Iterator[Strip]:
        yield Strip(strip.pixels[window], None if strip.inside is None else strip.inside[window])

    return Picture(read_window, rows, columns, picture.format, picture.bits, (len(rows), len(columns)))


def _resample_strip(strip: Strip, row_matrix: sparse.csr_array, column_matrix: sparse.csr_array) -> Strip:
    """Apply both matrices. Dividing by the resampled mask keeps masked pixels and edges from darkening the rest."""

    def resample_plane(plane: np.ndarray) -> np.ndarray:
        return (column_matrix @ (row_matrix @ plane.astype(np.float32)).T).T

    weights = resample_plane(get_full_mask(strip))
    mask = weights > MIN_MASK_WEIGHT
    pixels = np.dstack([resample_plane(plane) for plane in strip.pixels.transpose(2, 0, 1)])
    pixels = np.divide(pixels, weights[..., None], out=np.zeros_like(pixels), where=mask[..., None])
    pixels = np.rint(pixels).clip(0, 255) if strip.pixels.dtype == np.uint8 else pixels
    return Strip(pixels.astype(strip.pixels.dtype), None if mask.all() else mask)
