"""Reading an image at another pixel size: from the nearest finer level of its pyramid, through a Lanczos filter.

The resampled grid is anchored at the image's top left corner, and each weight depends only on positions in the whole
image. A pixel therefore has the same value in every window.
"""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
lazy import affine
lazy from scipy import sparse

from ..config.lengths import format_length
from ..config.options import ReadOptions
from ..errors import BadImage
from .geometry import Georeference, PixelSize, Window, Zoom, build_tiff_geometry
from .image import Image, ImageHeader
from .samples import PlanarSamples, Samples, find_measured_pixels

TOLERANCE = 0.03  # pixel sizes that differ by less than this fraction count as equal
MAX_UPSAMPLING = 16
LANCZOS_RADIUS, MIN_MASK_WEIGHT = 3, 0.25
SOURCE_BLOCK_SHAPE = 512, 4096  # resampled at once, which bounds the memory of any window


def is_same_size(first: float, second: float) -> bool:
    """Return whether two pixel sizes are too close for resampling to be worthwhile."""
    return math.isclose(first, second, rel_tol=TOLERANCE)


def compute_filter_radius(zoom: float, cutoff_ratio: float = 1) -> float:
    """Return the filter's radius in source pixels. `cutoff_ratio` is its cut-off over the new Nyquist frequency."""
    return LANCZOS_RADIUS / min(cutoff_ratio * zoom, 1)


def build_lanczos_matrix(source: range, target: range, zoom: float, cutoff_ratio: float = 1) -> sparse.csr_array:
    """Return the (target, source) weights along one axis. Each depends only on positions in the whole image."""
    radius, centres = compute_filter_radius(zoom, cutoff_ratio), (np.array(target)[:, None] + 0.5) / zoom - 0.5
    positions = np.ceil(centres - radius).astype(int) + np.arange(int(2 * radius) + 1)
    distances = (positions - centres) / radius
    weights = np.sinc(distances * LANCZOS_RADIUS) * np.sinc(distances) * LANCZOS_RADIUS / radius
    is_used = (np.abs(distances) < 1) & (positions >= source.start) & (positions < source.stop)
    indices = np.nonzero(is_used)[0], positions[is_used] - source.start
    return sparse.csr_array((weights[is_used].astype(np.float32), indices), (len(target), len(source)))


def find_nearest_indices(source: range, target: range, zoom: float) -> np.ndarray:
    """Return the index within `target` of the resampled pixel that holds the centre of each pixel of `source`."""
    return (((np.array(source) + 0.5) * zoom).astype(int) - target.start).clip(0, len(target) - 1)


def apply_matrices(values: np.ndarray, row_matrix: sparse.csr_array, column_matrix: sparse.csr_array) -> np.ndarray:
    """Resample (y, x, channel) `values` along both axes, in float32 unless they need float64."""
    height, width, channel_count = values.shape
    resampled = row_matrix @ values.astype(np.result_type(values, np.float32)).reshape(height, -1)
    by_column = np.ascontiguousarray(resampled.T).reshape(width, -1)
    return (column_matrix @ by_column).reshape(-1, channel_count, len(resampled)).transpose(2, 0, 1)


class _AxisFilter(NamedTuple):
    source: slice
    matrix: sparse.csr_array  # its rows sum to 1
    nearest_indices: np.ndarray  # within `source`


@lru_cache(maxsize=512)  # the tiles of one row or column share a filter
def build_axis_filter(target: range, zoom: float, length: int) -> _AxisFilter:
    """Return the filter for the pixels `target` of an axis that has `length` source pixels."""
    radius = compute_filter_radius(zoom)
    start = min(max(math.floor((target.start + 0.5) / zoom - radius), 0), length - 1)
    source = range(start, min(math.ceil((target.stop - 0.5) / zoom + radius), length))
    matrix = build_lanczos_matrix(source, target, zoom)
    sums = np.maximum(matrix @ np.ones(len(source), np.float32), MIN_MASK_WEIGHT)
    matrix.data /= np.repeat(sums, np.diff(matrix.indptr))
    return _AxisFilter(slice(source.start, source.stop), matrix, find_nearest_indices(target, source, 1 / zoom))


class NearestSamples:
    """`stored` samples enlarged by `zoom` to `shape`, with no interpolation, as masks and labels need."""

    def __init__(self, stored: Samples, zoom: Zoom, shape: tuple[int, ...]) -> None:
        self.stored, self.zoom, self.dtype, self.shape = stored, zoom, stored.dtype, (*shape[:2], stored.shape[2])

    def __getitem__(self, window: Window) -> np.ndarray:
        spans = [range(length)[span] for span, length in zip(window, self.shape, strict=False)]
        result = np.empty((*map(len, spans), self.shape[2]), self.dtype)
        height, width = (max(int(side * factor), 8) for side, factor in zip(SOURCE_BLOCK_SHAPE, self.zoom, strict=True))
        for top, left in product(range(0, len(spans[0]), height), range(0, len(spans[1]), width)):
            rows, columns = slice(top, top + height), slice(left, left + width)
            result[rows, columns] = self._resample_block(spans[0][rows], spans[1][columns])
        return result

    def _resample_block(self, rows: range, columns: range) -> np.ndarray:
        y = find_nearest_indices(rows, range(self.stored.shape[0]), 1 / self.zoom[0])
        x = find_nearest_indices(columns, range(self.stored.shape[1]), 1 / self.zoom[1])
        block = self.stored[int(y[0]) : int(y[-1]) + 1, int(x[0]) : int(x[-1]) + 1]
        return block[y - y[0]][:, x - x[0]]


class LanczosSamples(NearestSamples):
    """The samples of `image`, resampled by `zoom` to `shape`. Masked pixels and the data bar have no weight.

    Alpha, and a pixel whose centre is masked, are copied from the nearest pixel. So nodata and NaN stay what they are.
    """

    def __init__(self, image: Image, zoom: Zoom, shape: tuple[int, ...]) -> None:
        super().__init__(image.samples, zoom, shape)
        self.image = image

    def _resample_block(self, rows: range, columns: range) -> np.ndarray:
        image = self.image
        y = build_axis_filter(rows, self.zoom[0], image.shape[0] - image.data_bar_height)
        x = build_axis_filter(columns, self.zoom[1], image.shape[1])
        block = self.stored[y.source, x.source]
        is_invalid = self._find_invalid_samples(block, (y.source, x.source))
        if is_invalid is None:
            return self._round(apply_matrices(block, y.matrix, x.matrix))
        nearest = np.ix_(y.nearest_indices, x.nearest_indices)
        weights = 1 - apply_matrices(is_invalid, y.matrix, x.matrix)  # exactly 1 far from any masked pixel
        values = apply_matrices(np.where(is_invalid, 0, block), y.matrix, x.matrix)
        values = self._round(values / np.maximum(weights, MIN_MASK_WEIGHT))
        is_copied = np.broadcast_to(is_invalid[nearest] | (weights < MIN_MASK_WEIGHT), values.shape).copy()
        if image.nodata is not None:
            is_copied |= values == image.nodata  # ringing must not make a hole
        is_copied[..., -1] |= image.has_alpha
        return np.where(is_copied, block[nearest], values)

    def _find_invalid_samples(self, block: np.ndarray, window: Window) -> np.ndarray | None:
        """Return a mask that broadcasts to `block`, or None if the result needs no sample of the nearest pixel."""
        image, is_invalid = self.image, np.zeros((*block.shape[:2], 1), bool)
        if image.validity_mask:
            is_invalid |= image.validity_mask[window][..., :1] == 0
        if image.has_alpha:
            is_invalid |= block[..., -1:] == 0
        if image.nodata == 0 or (image.nodata is not None and block.dtype == np.uint8):
            is_invalid |= ~find_measured_pixels(block, image.nodata)[..., None]
        elif image.nodata is not None:
            is_invalid = is_invalid | (block == image.nodata)
        if block.dtype.kind == "f":
            is_invalid = is_invalid | ~np.isfinite(block)
        return is_invalid if image.has_alpha or image.nodata is not None or is_invalid.any() else None

    def _round(self, values: np.ndarray) -> np.ndarray:
        if self.dtype.kind == "f":
            return values.astype(self.dtype)
        limits = np.iinfo(self.dtype)
        max_value = 2**self.image.bits - 1 if self.dtype.kind == "u" else limits.max
        return np.rint(values, out=values).clip(limits.min, max_value, out=values).astype(self.dtype)


class _ResamplingPlan(NamedTuple):
    level: int
    level_zoom: Zoom  # from that level to the result; (1, 1) if the level is read as it is
    header: ImageHeader  # of the result


def apply_scale(image: Image, options: ReadOptions, is_label: bool = False) -> Image:
    """Return `image` with `options.pixel_size` if it states none, and resampled to `options.resolution`.

    With `is_label`, values are not interpolated.
    """
    if not image.pixel_size and options.pixel_size:
        image = replace(image, **_describe_given_size(options))
    resolution = options.resolution_metres
    if not resolution or not needs_resampling(image.pixel_size, resolution):
        return image
    level_shapes = [image.shape] if is_label else [level.shape for level in image.levels]
    level, zoom, header = _plan_resampling(image.header, level_shapes, resolution)
    source = image.get_level(level)
    samples, mask = source.samples, source.validity_mask
    if zoom != (1, 1):
        mask = mask and NearestSamples(mask, zoom, header[:2])
        samples = NearestSamples(samples, zoom, header[:2]) if is_label else _filter_samples(source, zoom, header[:2])
    fields = _scale_geometry(image.header, header.zoom, header[:2])
    return replace(image, samples=samples, validity_mask=mask, native=image, **fields)


def apply_scale_to_header(header: ImageHeader, options: ReadOptions) -> ImageHeader:
    """Return the header that `apply_scale` gives an image without a pyramid."""
    if not header.pixel_size and options.pixel_size:
        header = header._replace(**_describe_given_size(options))
    resolution = options.resolution_metres
    if not resolution or not needs_resampling(header.pixel_size, resolution):
        return header
    return _plan_resampling(header, [header[:2]], resolution).header


def resample_labels(labels: Image, header: ImageHeader) -> Image:
    """Return `labels`, which has the pixels of an image's file, on the grid on which `header` reads that image.

    Labels of any other size are returned unchanged: they are on that grid already, or the caller refuses them.
    """
    native = header.native
    if not native or labels.shape[1] != native.width:
        return labels
    heights = {native.height - native.data_bar_height: header.height - header.data_bar_height}
    heights[native.height] = header.height
    if labels.shape[0] not in heights:
        return labels
    shape = heights[labels.shape[0]], header.width
    mask = labels.validity_mask and NearestSamples(labels.validity_mask, header.zoom, shape)
    samples = NearestSamples(labels.samples, header.zoom, shape)
    geometry = _scale_geometry(labels.header, header.zoom, shape)
    return replace(labels, samples=samples, validity_mask=mask, native=labels, **geometry)


def _filter_samples(image: Image, zoom: Zoom, shape: tuple[int, ...]) -> Samples:
    if not isinstance(image.samples, PlanarSamples) or image.nodata is not None:
        return LanczosSamples(image, zoom, shape)
    return PlanarSamples([LanczosSamples(replace(image, samples=plane), zoom, shape) for plane in image.samples.planes])


def _describe_given_size(options: ReadOptions) -> dict[str, Any]:
    size = PixelSize(*(options.voxel_size_metres or (0, 0, 0))[1:])
    return {"pixel_size": size, "tiff_geometry": build_tiff_geometry(size)}


def needs_resampling(size: PixelSize | None, resolution: float) -> bool:
    """Return whether pixels of `size` differ from `resolution`. Raise `BadImage` if they cannot be resampled to it."""
    flag = f"--resolution {format_length(resolution)}"
    if not size:
        raise BadImage(f"it states no pixel size, which {flag} needs; give it with --pixel-size")
    if max(size) > MAX_UPSAMPLING * resolution * (1 + TOLERANCE):
        raise BadImage(f"its pixels of {format_length(max(size))} are over {MAX_UPSAMPLING} times as large as {flag}")
    return not all(is_same_size(side, resolution) for side in size)


def _plan_resampling(header: ImageHeader, shapes: Sequence[tuple[int, ...]], resolution: float) -> _ResamplingPlan:
    """Select the coarsest of the levels with `shapes` that is as fine as `resolution`, and compute the new header."""
    assert header.pixel_size
    size = np.array(header.pixel_size)
    factors = [_compute_downsampling(header, shape) for shape in shapes]
    level = max(
        (index for index, factor in enumerate(factors) if (size * factor * (1 - TOLERANCE) <= resolution).all()),
        default=0,
    )
    if all(is_same_size(side, resolution) for side in size * factors[level]):
        zoom, level_zoom, shape = 1 / factors[level], np.ones(2), shapes[level][:2]
    else:
        zoom = size / resolution
        level_zoom, shape = zoom * factors[level], tuple(np.rint(zoom * header[:2]).astype(int).tolist())
    if not min(shape):
        raise BadImage(f"it is smaller than one pixel at --resolution {format_length(resolution)}")
    fields = _scale_geometry(header, tuple(zoom.tolist()), shape)
    scaled_header = header._replace(height=shape[0], width=shape[1], native=header, **fields)
    return _ResamplingPlan(level, (float(level_zoom[0]), float(level_zoom[1])), scaled_header)


def _compute_downsampling(header: ImageHeader, level_shape: tuple[int, ...]) -> np.ndarray:
    """Return the (y, x) size of a level's pixels in those of the image.

    GDAL stretches an overview over the whole image. Other writers divide by an integer, and round the shape.
    """
    ratios = np.divide(header[:2], level_shape[:2])
    factor = round(ratios[np.argmax(header[:2])])
    is_integer = not header.georeference and (np.abs(np.divide(header[:2], factor) - level_shape[:2]) < 1).all()
    return np.full(2, float(factor)) if is_integer else ratios


def _scale_geometry(header: ImageHeader, zoom: Zoom, shape: tuple[int, ...]) -> dict[str, Any]:
    """Return the geometric fields of an image with `header` that is enlarged by `zoom` to `shape`."""
    size, georeference, bar_height = header.pixel_size, header.georeference, header.data_bar_height
    if size:
        size = PixelSize(*(float(f"{side / factor:.12g}") for side, factor in zip(size, zoom, strict=True)))
    if georeference:
        georeference = Georeference(georeference.transform / (zoom[1], zoom[0], 1), georeference.crs)
    return {
        "zoom": zoom,
        "data_bar_height": bar_height and max(shape[0] - round((header.height - bar_height) * zoom[0]), 0),
        "pixel_size": size,
        "tiff_geometry": build_tiff_geometry(size) if size and not georeference else {},
        "georeference": georeference,
        "ome_zarr": header.ome_zarr and header.ome_zarr.apply_zoom(zoom),
        "geocoding": _scale_geocoding(header.geocoding, zoom),
    }


def _scale_geocoding(geocoding: Mapping[str, Any], zoom: Zoom) -> dict[str, Any]:
    scaled = dict(geocoding)
    if "transform" in scaled:
        scaled["transform"] = scaled["transform"] @ affine.Affine.scale(1 / zoom[1], 1 / zoom[0])
    if "gcps" in scaled:
        scaled["gcps"] = [copy(point) for point in scaled["gcps"]]
        for point in scaled["gcps"]:
            point.row, point.col = point.row * zoom[0], point.col * zoom[1]
    if "rpcs" in scaled:  # they count from the centre of the first pixel
        scaled["rpcs"] = rpcs = dict(scaled["rpcs"])
        for axis, factor in zip(("LINE", "SAMP"), zoom, strict=True):
            rpcs[f"{axis}_OFF"] = str((float(rpcs[f"{axis}_OFF"]) + 0.5) * factor - 0.5)
            rpcs[f"{axis}_SCALE"] = str(float(rpcs[f"{axis}_SCALE"]) * factor)
    return scaled
