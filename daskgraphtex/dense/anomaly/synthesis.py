"""Synthetic defects: blobs and scratches that are drawn into good images, as positive examples for a classifier."""

import math

import numpy as np
lazy from scipy import ndimage

from . import cells
from .cells import CELL_SIZE, CONTEXT_LEVEL, CellFeatures
from .grids import gather_cells, upsample_cells
from .heads import CellRows

CROP_SIZE = 256  # in working pixels
PIXELS_PER_DEFECT = 10_000
MIN_COVERAGE = 0.12  # the fraction of a cell that a defect must cover


def synthesize_rows(planes: np.ndarray, features: CellFeatures, crop_count: int, rng: np.random.Generator) -> CellRows:
    """Draw defects into `crop_count` crops of working `planes`, and return the cells that they cover.

    `features` are those of `planes`. Their context serves the crops too, as a defect hardly moves a median.
    """
    context, border = upsample_cells(features.context, CONTEXT_LEVEL), cells.compute_border_features(features.weights)
    valid_cells, side, rows = np.argwhere(features.weights[0] > 0), CROP_SIZE // CELL_SIZE, []
    for centre in valid_cells[rng.integers(len(valid_cells), size=crop_count)]:
        top, left = np.clip(centre - side // 2, 0, np.maximum(np.subtract(context.shape[1:], side), 0))
        window = np.s_[:, top : top + side, left : left + side]
        crop = planes[:, top * CELL_SIZE :, left * CELL_SIZE :][:, :CROP_SIZE, :CROP_SIZE].copy()
        opacity = draw_defects(crop, rng)
        contrasts, weights = cells.compute_contrasts(crop)
        coverage = opacity.reshape(len(opacity) // CELL_SIZE, CELL_SIZE, -1, CELL_SIZE).mean(axis=(1, 3))
        is_uncut = cells.compute_support(weights)[0] == border[window][0]  # false near an edge of the crop alone
        indices = np.flatnonzero((coverage > MIN_COVERAGE) & is_uncut)
        grids = cells.compute_residual(contrasts, context[window], len(planes)), context[window], border[window]
        rows.append(CellRows(*(gather_cells(grid, indices) for grid in grids)))
    return CellRows.concatenate(rows)


def draw_defects(planes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw random defects into the unmasked pixels of `planes`, in place. Return their opacity at each pixel."""
    is_valid = ~np.isnan(planes[0])
    source, opacity = (
        np.where(is_valid, planes, planes[:, is_valid].mean(axis=1)[:, None, None]),
        np.zeros(is_valid.shape),
    )
    valid_indices = np.flatnonzero(is_valid)
    for index in rng.choice(valid_indices, math.ceil(len(valid_indices) / PIXELS_PER_DEFECT)):
        alpha = _generate_blob(rng) if rng.random() < 0.5 else _generate_scratch(rng)
        top, left = np.subtract(np.unravel_index(index, is_valid.shape), len(alpha) // 2)
        window = np.s_[max(top, 0) : top + len(alpha), max(left, 0) : left + len(alpha)]
        target = planes[:, *window]
        alpha = alpha[max(-top, 0) :, max(-left, 0) :][: target.shape[1], : target.shape[2]]
        target += alpha * (_alter_texture(source[:, *window], rng) - target)
        opacity[window] = np.maximum(opacity[window], alpha)
    return opacity * is_valid


def _draw_log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _generate_axes(radius: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the coordinates of a square's pixels along and across a random direction, from its centre."""
    steps, angle = np.arange(-int(radius) - 3, int(radius) + 3, dtype=np.float32), rng.uniform(0, math.pi)
    y, x, cos, sin = steps[:, None], steps, math.cos(angle), math.sin(angle)
    return x * cos + y * sin, y * cos - x * sin


def _generate_blob(rng: np.random.Generator) -> np.ndarray:
    """Return the opacity of an irregular ellipse with a sharp or soft edge."""
    radius = _draw_log_uniform(3, 36, rng)
    along, across = _generate_axes(1.5 * radius, rng)
    angles = np.arctan2(across, along)
    ripple = sum(rng.uniform(0, 0.35 / k**0.5) * np.cos(k * angles + rng.uniform(0, math.tau)) for k in (2, 3, 5))
    depth = radius * (1 + ripple) - np.hypot(along, across * _draw_log_uniform(1, 2.5, rng))
    return np.clip(depth / max(1, radius * rng.uniform(0, 0.4)) + 0.5, 0, 1)


def _generate_scratch(rng: np.random.Generator) -> np.ndarray:
    """Return the opacity of a thin, slightly curved line."""
    half_length, half_width = _draw_log_uniform(10, 50, rng), _draw_log_uniform(0.7, 3, rng)
    along, across = _generate_axes(half_length, rng)
    distance = np.abs(across + 0.3 * rng.normal() * along**2 / half_length)
    return np.clip(half_width - distance + 0.5, 0, 1) * np.clip((half_length - np.abs(along)) / 3, 0, 1)


def _alter_texture(planes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `planes` rotated, blurred, enlarged, tinted or changed in contrast, and with another lightness."""
    mean, stds = planes.mean(axis=(1, 2), keepdims=True), planes.std(axis=(1, 2)) + 1
    detail, offset = planes - mean, np.zeros_like(mean)
    offset[0] = rng.choice([-1, 1]) * stds[0] * _draw_log_uniform(0.8, 6, rng)
    match rng.integers(6):
        case 0:
            detail = ndimage.rotate(detail, rng.uniform(30, 150), (1, 2), reshape=False, order=0, mode="reflect")
            offset *= rng.uniform(0, 0.5)
        case 1:
            detail = ndimage.gaussian_filter(detail, (0, 2, 2))
            offset *= rng.uniform(0, 1)
        case 2:
            step = 1 / _draw_log_uniform(1.5, 3, rng)
            detail = ndimage.affine_transform(detail, [1, step, step], order=1)
            offset *= rng.uniform(0, 0.5)
        case 3 if len(planes) >= 3:
            hue, saturation = rng.uniform(0, math.tau), stds[1:3].mean() * _draw_log_uniform(1, 5, rng)
            offset *= rng.uniform(0, 0.5)
            offset[1:3, 0, 0] = saturation * math.cos(hue), saturation * math.sin(hue)
        case _:
            detail *= _draw_log_uniform(0.4, 1.6, rng)
    return mean + offset + detail
