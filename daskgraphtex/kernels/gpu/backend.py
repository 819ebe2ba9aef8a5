"""The GPU `Backend`, whose docstrings specify these functions. Intensities on the GPU are always float32."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch.nn.functional import pad

from ...gpu.cuda import stack_on_device, to_device
from ..cpu import DIFFERENCE_SUM_COUNT, LOG_OFFSET
from .micrograph import (
    FMA_OPTIONS,
    WINDOW_PARAMETERS,
    count_windows,
    get_window_arguments,
    locate_windows,
    reduce_partial_sums,
)
from .micrograph import add_moments as add_moments
from .micrograph import add_products as add_products

WINDOWS_PER_PROGRAM = 2048  # longer float32 sums would lose precision
WINDOWS_PER_STEP, WINDOWS_PER_WAVE_PROGRAM = 64, 512


def stack_centred_planes(planes: list[np.ndarray], offsets: np.ndarray) -> torch.Tensor:
    return stack_on_device(planes) - to_device(offsets.astype(np.result_type(offsets, np.float32)))[:, None, None]


@triton.jit(do_not_specialize=["count"])
def _compute_opponent_planes(
    pixels: tl.tensor, offsets: tl.tensor, planes: tl.tensor, count: tl.tensor, SPAN: tl.constexpr
) -> None:
    i = tl.program_id(0).to(tl.int64) * SPAN + tl.arange(0, SPAN)
    red = tl.load(pixels + 3 * i, mask=i < count).to(tl.float32)
    green = tl.load(pixels + 3 * i + 1, mask=i < count).to(tl.float32)
    blue = tl.load(pixels + 3 * i + 2, mask=i < count).to(tl.float32)
    tl.store(planes + i, (red + green + green + blue) * 0.25 - tl.load(offsets), mask=i < count)
    tl.store(planes + i + count, red - green - tl.load(offsets + 1), mask=i < count)
    tl.store(planes + i + count + count, (red + green) * 0.5 - blue - tl.load(offsets + 2), mask=i < count)


def compute_colour_planes(pixels: np.ndarray, offsets: np.ndarray) -> torch.Tensor:
    height, width, channel_count = pixels.shape
    if channel_count != 3:
        return to_device(pixels[..., 0]).float()[None] - float(offsets[0])
    rgb = to_device(pixels).contiguous()
    planes = rgb.new_empty((3, height, width), dtype=torch.float32)
    _compute_opponent_planes[(triton.cdiv(height * width, WINDOWS_PER_PROGRAM),)](
        rgb, to_device(offsets), planes, height * width, WINDOWS_PER_PROGRAM, **FMA_OPTIONS
    )
    return planes


def downsample(planes: torch.Tensor) -> torch.Tensor:
    if planes.dtype == torch.bool:
        return downsample(planes[None].float())[0] == 1
    if any(padding := (0, planes.shape[2] % 2, 0, planes.shape[1] % 2)):
        planes = pad(planes, padding, "replicate")
    pair_sums = planes[..., ::2] + planes[..., 1::2]  # in the CPU's order, since rounding decides ties
    return (pair_sums[:, ::2] + pair_sums[:, 1::2]) * 0.25


def pad_edges(values: torch.Tensor, dtype: type) -> torch.Tensor:
    if dtype is bool:
        return pad_edges(values[None], np.float32)[0] > 0
    return pad(values.float(), (1, 1, 1, 1), "replicate")


@triton.jit
def _store_norms(out: tl.tensor, difference: tl.tensor) -> None:
    tl.store(out, tl.sum(tl.abs(difference)))
    tl.store(out + 5, tl.sum(difference * difference))


@triton.jit(do_not_specialize=WINDOW_PARAMETERS)
def _sum_differences(
    padded: tl.tensor,
    valid: tl.tensor,
    valid_size: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out: tl.tensor,
    SPAN: tl.constexpr,
) -> None:
    part, plane, stride = tl.program_id(0), tl.program_id(1), width + 2
    corner, is_valid = locate_windows(valid, valid_size, part * SPAN, height, width, SPAN)
    centre = padded + plane.to(tl.int64) * (height + 2) * stride + corner + stride + 1
    x = tl.load(centre, mask=is_valid, other=0.0)
    right = tl.load(centre + 1, mask=is_valid, other=0.0) - x
    below = tl.load(centre + stride, mask=is_valid, other=0.0) - x
    left = tl.load(centre - 1, mask=is_valid, other=0.0) - x
    above = tl.load(centre - stride, mask=is_valid, other=0.0) - x
    laplacian = right + below + (left + above)
    out += (plane * tl.num_programs(0) + part) * 15
    tl.store(out, tl.sum(is_valid.to(tl.float32)))
    tl.store(out + 1, tl.sum(x))
    tl.store(out + 2, tl.sum(x * x))
    tl.store(out + 3, tl.sum(x * x * x))
    _store_norms(out + 4, right)
    _store_norms(out + 5, below)
    _store_norms(out + 6, tl.load(centre + stride + 1, mask=is_valid, other=0.0) - x)
    _store_norms(out + 7, tl.load(centre + stride - 1, mask=is_valid, other=0.0) - x)
    _store_norms(out + 8, laplacian)
    tl.store(out + 14, tl.sum(laplacian * tl.abs(laplacian)))


def add_differences(padded: torch.Tensor, valid: torch.Tensor, sums: np.ndarray) -> None:
    grid = triton.cdiv(count_windows(padded), WINDOWS_PER_PROGRAM), len(padded)
    out = padded.new_empty((len(padded), grid[0], DIFFERENCE_SUM_COUNT), dtype=torch.float32)
    _sum_differences[grid](*get_window_arguments(padded, valid), out, WINDOWS_PER_PROGRAM, **FMA_OPTIONS)
    sums[: len(padded)] += reduce_partial_sums(out, 1)


@triton.jit(do_not_specialize=[*WINDOW_PARAMETERS, "plane_count"])
def _sum_cell_products(
    padded: tl.tensor,
    valid: tl.tensor,
    valid_size: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    plane_count: tl.tensor,
    out: tl.tensor,
    STEP: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    part, row = tl.program_id(0), tl.arange(0, 16)[:, None]
    index = tl.maximum(row - 1, 0)
    offset = ((index // 4).to(tl.int64) * (height + 2) + 1 + index % 4 // 2) * (width + 2) + 1 + index % 2
    sums = tl.zeros([16, 16], tl.float64)
    for step in range(0, SPAN, STEP):
        corner, is_valid = locate_windows(valid, valid_size, part * SPAN + step, height, width, STEP)
        values = tl.load(
            padded + offset + corner[None, :], mask=(row <= 4 * plane_count) & is_valid[None, :], other=0.0
        )
        values = tl.where(row == 0, is_valid[None, :].to(tl.float32), values)
        sums += tl.dot(values, tl.trans(values), input_precision="ieee").to(tl.float64)
    tl.store(out + part * 256 + row * 16 + tl.arange(0, 16)[None, :], sums)


def add_cell_products(padded: torch.Tensor, valid: torch.Tensor, products: np.ndarray) -> None:
    part_count = triton.cdiv(count_windows(padded), WINDOWS_PER_PROGRAM)
    out = padded.new_empty((part_count, 16, 16), dtype=torch.float64)
    _sum_cell_products[(part_count,)](
        *get_window_arguments(padded, valid), len(padded), out, WINDOWS_PER_STEP, WINDOWS_PER_PROGRAM, **FMA_OPTIONS
    )
    products += reduce_partial_sums(out, 0)[: len(products), : len(products)]


@triton.jit
def _compute_log_channel(
    row: tl.tensor, plane0: tl.tensor, plane1: tl.tensor, plane2: tl.tensor, OFFSET: tl.constexpr
) -> tl.tensor:
    intensity = tl.load(row) * plane0 + tl.load(row + 1) * plane1 + tl.load(row + 2) * plane2 + tl.load(row + 3)
    return tl.log(tl.maximum(intensity, 0) + OFFSET) - tl.load(row + 4)


@triton.jit(do_not_specialize=[*WINDOW_PARAMETERS, "plane_count"])
def _sum_colour_waves(
    padded: tl.tensor,
    valid: tl.tensor,
    valid_size: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    plane_count: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    OFFSET: tl.constexpr,
    WAVE_COUNT: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Sum each wave over `SPAN` windows. `table` holds the three rows of `to_rgb`, followed by the waves."""
    part, plane_size = tl.program_id(0), (height + 2) * (width + 2)
    corner, is_valid = locate_windows(valid, valid_size, part * SPAN, height, width, SPAN)
    centre = padded + corner + width + 3
    plane0 = tl.load(centre, mask=is_valid, other=0.0)
    has_colour = is_valid & (tl.full([SPAN], plane_count, tl.int32) > 1)
    plane1 = tl.load(centre + plane_size, mask=has_colour, other=0.0)
    plane2 = tl.load(centre + plane_size + plane_size, mask=has_colour, other=0.0)
    red = _compute_log_channel(table, plane0, plane1, plane2, OFFSET)
    green = _compute_log_channel(table + 5, plane0, plane1, plane2, OFFSET)
    blue = _compute_log_channel(table + 10, plane0, plane1, plane2, OFFSET)
    for index in range(WAVE_COUNT):
        wave = table + 15 + 4 * index
        cycles = tl.load(wave) * red + tl.load(wave + 1) * green + tl.load(wave + 2) * blue + tl.load(wave + 3)
        distance = cycles - tl.floor(cycles + 0.5)
        parabola = 1 - 4 * distance * distance
        tl.store(out + part * WAVE_COUNT + index, tl.sum(tl.where(is_valid, 2 * parabola * parabola - 1, 0.0)))


def add_colour_waves(
    padded: torch.Tensor, valid: torch.Tensor, to_rgb: np.ndarray, waves: np.ndarray, sums: np.ndarray
) -> None:
    part_count = triton.cdiv(count_windows(padded), WINDOWS_PER_WAVE_PROGRAM)
    out, table = padded.new_empty((part_count, len(waves)), dtype=torch.float32), to_device(np.append(to_rgb, waves))
    constants = LOG_OFFSET, len(waves), WINDOWS_PER_WAVE_PROGRAM
    _sum_colour_waves[(part_count,)](
        *get_window_arguments(padded, valid), len(padded), table, out, *constants, num_warps=1, **FMA_OPTIONS
    )
    sums += reduce_partial_sums(out, 0)
