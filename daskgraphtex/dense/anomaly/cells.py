"""What the detector computes for each cell of an image: local contrasts, split into a context and a residual.

*Working pixels* are the image's pixels after `FeatureExtractor.reduction`. A cell of level 0 is 8×8 working pixels, and
each further level doubles its side. Planes are float32 (plane, y, x), with NaN in masked pixels. A slice
of a volume has one more plane, from `merge_differences`, which is described as a colour is.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field

from ...descriptors.networks.patches import PatchFeatures
from ...images.image import Strip
from ...io.stored_fields import Key
from ...kernels import dense as kernels
from ..differences import split_planes
from ..features import Float32, IntensityScaling, apply_cell_kernel, compute_planes, pad_to_multiple
from .grids import blur_cells, pool_cells, pool_weights, smooth_cells, upsample_cells

CELL_LEVELS = 3  # the halvings from working pixels to cells
CELL_SIZE = 1 << CELL_LEVELS
PATCH_LEVEL, REGION_LEVEL, CONTEXT_LEVEL = 1, 2, 3
CONTEXT_CELL_SIZE = CELL_SIZE << CONTEXT_LEVEL
CONTEXT_SPAN = 6  # the side of the context's window, in cells of REGION_LEVEL
SCALE_COUNT, SPOT_SCALE_COUNT = 4, 3  # a scale is the working pixels, halved so many times
# Which features of `compute_contrast_features` are logarithms of an energy; the others are means and orientations.
LIGHTNESS_IS_ENERGY = (False, *[True] * 12, False, True, False, False, False)
COLOUR_IS_ENERGY = (False, True, True, True)
LINE_STEPS = ((0, 1), (1, 0), (1, 1), (1, -1), (1, 2), (2, 1), (1, -2), (2, -1))  # (y, x)
LINE_LENGTH = 8  # in steps at scale 1
BORDER_FEATURE_COUNT = 4
KNEE_FRACTION = 0.25  # of the mean level
LOSS_COMPRESSION = 0.7


class CellFeatures(NamedTuple):
    """The features of an image, or of a chunk, as grids of (channel, row, column).

    Attributes
    ----------
    residual : how each cell's contrasts differ from their context, at level 0.
    context : the median contrasts of the surrounding 192×192 working pixels, at CONTEXT_LEVEL.
    weights : the unmasked fraction of each cell, as one channel at level 0.
    patches : the backbone's features at PATCH_LEVEL, or None without a backbone.
    """

    residual: np.ndarray
    context: np.ndarray
    weights: np.ndarray
    patches: np.ndarray | None

    def convert(self, function: Callable[[np.ndarray], np.ndarray]) -> CellFeatures:
        """Apply `function` to the two large grids, `residual` and `patches`."""
        patches = None if self.patches is None else function(self.patches)
        return self._replace(residual=function(self.residual), patches=patches)


@dataclass(frozen=True)
class FeatureExtractor:
    """Converts pixels to `CellFeatures`.

    Attributes
    ----------
    reduction : the side of a working pixel, in pixels of the image.
    mean_level : the mean absolute lightness of the training images.
    scaling : applies to the planes after `compress_levels`.
    """

    reduction: Annotated[Literal[1, 2], Key("reduction")]
    mean_level: Annotated[Float32, Field(ge=1e-30), Key("mean_level")]
    scaling: Annotated[IntensityScaling, Key("scaling")]
    backbone: Annotated[PatchFeatures | None, Key("backbone")]

    @classmethod
    def fit(cls, images: Sequence[np.ndarray], reduction: Literal[1, 2]) -> Self:
        """Fit the intensity scale to `images`, each of which is unreduced planes. The result has no backbone."""
        mean_level = float(np.mean([np.nanmean(np.abs(planes[0])) for planes in images])) or 1.0
        compressed = [compress_levels(reduce_planes(planes, reduction), mean_level) for planes in images]
        return cls(reduction, mean_level, IntensityScaling.fit(compressed), None)

    @property
    def plane_count(self) -> int:
        return len(self.scaling.means)

    @property
    def has_differences(self) -> bool:
        """Whether a plane of `merge_differences` follows the 1 or 3 of the image."""
        return self.plane_count % 2 == 0

    @property
    def image_plane_count(self) -> int:
        return self.plane_count - self.has_differences

    def compute_working_planes(self, strip: Strip) -> np.ndarray:
        """Return the scaled planes of `strip` in working pixels, padded with NaN to whole cells of CONTEXT_LEVEL."""
        planes = reduce_planes(merge_differences(compute_planes(strip), self.image_plane_count), self.reduction)
        scaled = self.scaling.transform(compress_levels(planes, self.mean_level))
        return pad_to_multiple(scaled, CONTEXT_CELL_SIZE, np.nan)

    def compute_features(self, planes: np.ndarray) -> CellFeatures:
        """Return the features of working `planes`."""
        contrasts, weights = compute_contrasts(planes)
        context = compute_context(contrasts, weights)
        residual = compute_residual(contrasts, upsample_cells(context, CONTEXT_LEVEL), len(planes))
        image_planes = planes[: self.image_plane_count]
        patches = pool_cells(self.backbone.transform(image_planes), weights, PATCH_LEVEL)[0] if self.backbone else None
        return CellFeatures(residual, context, weights, patches)


def merge_differences(planes: np.ndarray, image_plane_count: int) -> np.ndarray:
    """Return the first `image_plane_count` of `planes`, and for a slice its mean distance from its two neighbours."""
    if not len(differences := split_planes(planes)[1]):
        return planes[:image_plane_count]
    return np.concatenate([planes[:image_plane_count], np.abs(differences[:2]).mean(axis=0, keepdims=True)])


def reduce_planes(planes: np.ndarray, reduction: int) -> np.ndarray:
    """Return the mean of the unmasked pixels in each block of `reduction` × `reduction`, which is 1 or 2."""
    if reduction == 1:
        return planes
    if planes.shape[1] % 2 or planes.shape[2] % 2:
        planes = pad_to_multiple(planes, 2, np.nan)
    return np.stack([kernels.downsample_masked(plane) for plane in planes])


def compress_levels(planes: np.ndarray, mean_level: float) -> np.ndarray:
    """Return the logarithm of the lightness, and the colours relative to it, so that exposure changes no contrast.

    The curve is linear below KNEE_FRACTION of `mean_level`, where noise dominates, and odd for negative levels.
    """
    knee = np.float32(KNEE_FRACTION * mean_level)
    magnitude = np.abs(planes[0]) + knee
    compressed = planes / magnitude
    compressed[0] = np.copysign(np.log(magnitude / knee), planes[0])
    return compressed


@cache
def build_energy_mask(plane_count: int) -> np.ndarray:
    """Return which channels of `compute_contrasts` are logarithms of an energy. Its length is their number."""
    extreme_count = 2 * (SPOT_SCALE_COUNT + len(LINE_STEPS))
    colours = COLOUR_IS_ENERGY * (SCALE_COUNT - 1) * (plane_count - 1)
    return np.array([*LIGHTNESS_IS_ENERGY * SCALE_COUNT, *colours, *[True] * extreme_count])


def compute_contrasts(planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the contrast features of working `planes`, and the cells' weights.

    Where a scale has pixels enough, logarithms are taken in cells of half the side and then averaged. One bright speck
    then moves a feature less than a fault that fills the cell.
    """
    grids, pyramids = [], [_build_pyramid(plane, SPOT_SCALE_COUNT + 2) for plane in planes]
    for plane_index, pyramid in enumerate(pyramids):
        for scale in range(1 if plane_index else 0, SCALE_COUNT):  # cameras and JPEG halve the resolution of colour
            plane, is_subdivided = pyramid[scale], scale < CELL_LEVELS
            sums = blur_cells(kernels.compute_contrast_sums(plane, CELL_SIZE >> scale >> is_subdivided), 1)
            grid = apply_cell_kernel(kernels.compute_contrast_features, sums, plane_index == 0)
            grids.append(pool_cells(grid, sums[:1], 1)[0] if is_subdivided else grid)
    weights = pool_weights(_get_validity(planes[:1]), CELL_LEVELS)
    extremes = np.concatenate([*_compute_spot_extremes(pyramids[0]), *compute_line_extremes(pyramids[0][1])])
    grids.append(np.log2(smooth_cells(extremes * extremes, weights, 1) + 3) / 2)
    return np.concatenate(grids), weights


def _build_pyramid(plane: np.ndarray, scale_count: int) -> list[np.ndarray]:
    pyramid = [plane]
    while len(pyramid) < scale_count:
        pyramid.append(kernels.downsample_masked(pyramid[-1]))
    return pyramid


def _get_validity(values: np.ndarray) -> np.ndarray:
    return (~np.isnan(values)).astype(np.float32)


def _pool_extremes(values: np.ndarray, level_count: int) -> np.ndarray:
    """Return how far (y, x) `values` reach above and below 0 in cells of `level_count` halvings, as two channels."""
    extremes = []
    for select in (np.fmax, np.fmin):
        pooled = values
        for _ in range(level_count):
            pooled = select(pooled[::2], pooled[1::2])
            pooled = select(pooled[:, ::2], pooled[:, 1::2])
        extremes.append(np.abs(select(pooled, 0)))
    return np.stack(extremes)


def _compute_spot_extremes(pyramid: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the contrast of each cell's brightest and darkest pixel with its surroundings, at each scale."""
    extremes = []
    for scale in range(SPOT_SCALE_COUNT):
        coarse = pyramid[scale + 2][None]
        surroundings = upsample_cells(smooth_cells(np.nan_to_num(coarse), _get_validity(coarse), 1), 2)[0]
        extremes.append(_pool_extremes(pyramid[scale] - surroundings, CELL_LEVELS - scale))
    return extremes


def compute_line_extremes(plane: np.ndarray) -> list[np.ndarray]:
    """Return the contrast of each cell's brightest and darkest line in each direction, from the `plane` of scale 1.

    The padded plane is flattened, so that a shift in any direction is a contiguous slice.
    """
    (height, width), margin, extremes = plane.shape, 2 * LINE_LENGTH, []
    flat, stride = np.pad(plane, margin, constant_values=np.nan).ravel(), width + 2 * margin
    for y, x in LINE_STEPS:
        along, across = y * stride + x, abs(x * stride - y) * (2 // max(abs(y), abs(x)))
        ridges = flat[across:-across] - (flat[: -2 * across] + flat[2 * across :]) / 2
        ridges[np.isnan(ridges)] = 0
        for length in 2 ** np.arange(LINE_LENGTH.bit_length() - 1):
            ridges = ridges[: -length * along] + ridges[length * along :]
        start = margin * (stride + 1) - across - (LINE_LENGTH - 1) // 2 * along
        sums = ridges[start : start + height * stride].reshape(height, stride)[:, :width]
        extremes.append(_pool_extremes(sums, CELL_LEVELS - 1) / LINE_LENGTH)
    return extremes


def compute_context(contrasts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the median of `contrasts` around each cell of CONTEXT_LEVEL.

    Unlike a mean, the median ignores a defect that fills under half of the window, which therefore casts no halo.
    """
    regions, region_weights = pool_cells(contrasts, weights, REGION_LEVEL)
    margin = (CONTEXT_SPAN - 2) // 2
    regions = np.where(region_weights > 0, regions, np.float32(np.inf))  # masked cells sort last
    regions = np.pad(regions, ((0, 0), (margin, margin), (margin, margin)), constant_values=np.inf)
    windows = sliding_window_view(regions, (CONTEXT_SPAN, CONTEXT_SPAN), (1, 2))[:, ::2, ::2]
    ordered = np.sort(windows.reshape(*windows.shape[:3], -1))
    counts = np.isfinite(ordered[:1]).sum(axis=3, keepdims=True)
    lower, upper = (np.take_along_axis(ordered, rank, axis=3) for rank in ((counts - 1) // 2, counts // 2))
    return np.where(counts > 0, (lower + upper) / 2, 0)[..., 0]


def compute_residual(contrasts: np.ndarray, context: np.ndarray, plane_count: int) -> np.ndarray:
    """Return `contrasts` minus a `context` of level 0.

    A loss of energy is bounded, since its logarithm would make a saturated highlight the worst of all defects.
    """
    residual = contrasts - context
    divisor = np.minimum(residual, 0)
    divisor *= np.float32(-LOSS_COMPRESSION) * build_energy_mask(plane_count)[:, None, None]
    divisor += 1
    residual /= divisor
    return residual


def compute_support(weights: np.ndarray) -> np.ndarray:
    """Return the unmasked fraction of the pixels that each cell's features come from. It is 0.47 in a corner."""
    return blur_cells(weights, 2)


def compute_border_features(weights: np.ndarray) -> np.ndarray:
    """Return each cell's support, the unmasked fraction of a wider window, and that fraction's slopes along y and x."""
    wide = blur_cells(pool_weights(weights, 1), 4)
    padded = np.pad(wide, ((0, 0), (1, 1), (1, 1)), "edge")
    slopes = np.abs(padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]), np.abs(padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2])
    return np.concatenate([compute_support(weights), upsample_cells(np.concatenate([wide, *slopes]), 1)])


def compute_regions(residual: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean residual around each cell of REGION_LEVEL, and the unmasked fraction of its window."""
    regions, weights = pool_cells(residual, weights, REGION_LEVEL)
    return smooth_cells(regions, weights, 1), blur_cells(weights, 1)
