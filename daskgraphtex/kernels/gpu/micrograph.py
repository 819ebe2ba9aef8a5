"""The micro-graph's sums on tensor cores, and the indexing of 3×3 windows that all GPU kernels share.

Tensor cores multiply in float16, so each operand is split into a float16 and a remainder, which preserves 22 bits.
Neurons are grouped in blocks of 64, which small networks share. Each program multiplies one pair of blocks over a
part of one plane.
"""

from functools import cache
from itertools import product
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from ...gpu.cuda import to_device, to_host
from ...gpu.selection import is_simulated
from ..jit import Y_ROWS

# The leading parameters of each kernel. If it specialized on them, Triton would recompile whenever 16 divides one.
WINDOW_PARAMETERS = ["padded", "valid", "valid_size", "height", "width"]
FMA_OPTIONS = {"enable_fp_fusion": True}  # Triton's default differs between releases
PRODUCT_OPTIONS = FMA_OPTIONS | {"num_warps": 4, "num_stages": 1}
NEURONS_PER_BLOCK = 64
WINDOWS_PER_STEP = 512 if is_simulated() else 128  # the interpreter's time per step does not depend on this
WINDOWS_PER_SUM = 1024  # a tensor core rounds towards zero, so a longer sum would drift
WINDOWS_PER_PROGRAM, MAX_PROGRAMS_PER_PLANE = 8192, 1024
SATURATING_BIAS = 60  # makes a neuron's sigmoid constantly 1


@triton.jit
def locate_windows(
    valid: tl.tensor, valid_size: tl.tensor, start: tl.tensor, height: tl.tensor, width: tl.tensor, COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets in a padded plane of `COUNT` windows from index `start` on, and which of them are valid."""
    window = start + tl.arange(0, COUNT)
    is_valid = window < height * width
    is_valid &= tl.load(valid + window, mask=window < valid_size, other=1) != 0
    return window + 2 * (window // width), is_valid


def get_window_arguments(padded: torch.Tensor, valid: torch.Tensor) -> tuple[Any, ...]:
    """Return the values of `WINDOW_PARAMETERS`. `valid_size` is 0 if there is no mask."""
    valid_size = count_windows(padded) if len(valid) else 0
    mask = valid.contiguous() if valid_size else padded  # never read, but the kernel needs a pointer of one type
    return padded, mask.view(torch.uint8), valid_size, padded.shape[-2] - 2, padded.shape[-1] - 2


def count_windows(padded: torch.Tensor) -> int:
    """Return the number of windows in one plane."""
    return (padded.shape[-2] - 2) * (padded.shape[-1] - 2)


def reduce_partial_sums(partial_sums: torch.Tensor, axis: int) -> np.ndarray:
    """Sum the programs' results along `axis`, in float64. Atomic additions would round differently in each run."""
    return to_host(partial_sums.sum(axis, dtype=torch.float64))


@triton.jit
def _load_windows(plane: tl.tensor, corner: tl.tensor, is_valid: tl.tensor, width: tl.tensor) -> tl.tuple:
    """Return each window's nine intensities, or zeros if it is invalid. A window stays within one thread."""
    values: tl.tuple = ()
    for node in tl.static_range(9):
        values += (tl.load(plane + corner + (node // 3 * (width + 2) + node % 3), mask=is_valid, other=0.0),)
    return values


@triton.jit
def _stack_rows(rows: tl.tuple, tenth_row: tl.tensor) -> tl.tensor:
    """Stack ten rows and pad them to 16, a tensor core's minimum. Each join adds the lowest bit of the row index."""
    zero = tl.zeros_like(tenth_row)
    even = tl.join(
        tl.join(tl.join(rows[0], rows[8]), tl.join(rows[4], zero)),
        tl.join(tl.join(rows[2], zero), tl.join(rows[6], zero)),
    )
    odd = tl.join(
        tl.join(tl.join(rows[1], tenth_row), tl.join(rows[5], zero)),
        tl.join(tl.join(rows[3], zero), tl.join(rows[7], zero)),
    )
    return tl.trans(tl.reshape(tl.join(even, odd), [tenth_row.shape[0], 16]))


@triton.jit
def _build_matrices(values: tl.tuple, is_valid: tl.tensor, scaling: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the standardized X, with the bias input as its tenth row, and the out-degrees Y."""
    x: tl.tuple = ()
    y: tl.tuple = ()
    for node in tl.static_range(9):
        x += (tl.where(is_valid, (values[node] - tl.load(scaling + node)) * tl.load(scaling + 9 + node), 0.0),)
        degree = tl.zeros_like(values[0])
        for neighbour in tl.static_range(9):
            degree += (values[node] > values[neighbour]).to(tl.float32)
        y += (degree,)
    return _stack_rows(x, -is_valid.to(tl.float32)), _stack_rows(y, tl.zeros_like(values[0]))


@triton.jit(do_not_specialize=WINDOW_PARAMETERS)
def _sum_moments(
    padded: tl.tensor,
    valid: tl.tensor,
    valid_size: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    part, part_count, plane = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    padded += plane.to(tl.int64) * (height + 2) * (width + 2)
    count = tl.zeros([STEP], tl.int32)
    sums, square_sums = tl.zeros([16, STEP], tl.float64), tl.zeros([16, STEP], tl.float64)
    start = part * STEP
    while start < height * width:
        corner, is_valid = locate_windows(valid, valid_size, start, height, width, STEP)
        x = _stack_rows(_load_windows(padded, corner, is_valid, width), tl.zeros([STEP], tl.float32)).to(tl.float64)
        count, sums, square_sums = count + is_valid.to(tl.int32), sums + x, square_sums + x * x
        start += part_count * STEP
    out += (plane * part_count + part) * 48 + tl.arange(0, 16)
    tl.store(out, tl.sum(count).to(tl.float64))
    tl.store(out + 16, tl.sum(sums, 1))
    tl.store(out + 32, tl.sum(square_sums, 1))


def add_moments(padded: torch.Tensor, valid: torch.Tensor, moments: np.ndarray) -> None:
    """Implement `Backend.add_moments`."""
    plane_count = moments.size // 27
    part_count = min(triton.cdiv(count_windows(padded), WINDOWS_PER_PROGRAM // 2), MAX_PROGRAMS_PER_PLANE)
    out = padded.new_empty((plane_count, part_count, 3, 16), dtype=torch.float64)
    _sum_moments[part_count, plane_count](*get_window_arguments(padded, valid), out, WINDOWS_PER_STEP, **FMA_OPTIONS)
    moments += reduce_partial_sums(out, 1)[..., :9].reshape(moments.shape)


@triton.jit
def _split_float16(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    rounded = values.to(tl.float16)
    return rounded, values - rounded.to(tl.float32)


@triton.jit
def _load_weights(weights: tl.tensor, block: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    neuron = block * BLOCK + tl.arange(0, BLOCK)
    high, low = _split_float16(tl.load(weights + neuron[:, None] * 16 + tl.arange(0, 16)[None, :]))
    return high, low.to(tl.float16)


@triton.jit
def _compute_centred_sigmoid(
    weights: tl.tensor, weights_low: tl.tensor, x: tl.tensor, x_low: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return sigmoid − ½, split. It is 0 for an invalid window, whose inputs are all 0."""
    exponent = tl.dot(weights, x, tl.dot(weights, x_low, tl.dot(weights_low, x)))
    root = tl.rsqrt(1 + tl.exp2(exponent))  # faster than a reciprocal
    return _split_float16(root * root - 0.5)


@triton.jit(do_not_specialize=WINDOW_PARAMETERS)
def _sum_products(
    padded: tl.tensor,
    valid: tl.tensor,
    valid_size: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    scaling: tl.tensor,
    weights: tl.tensor,
    pairs: tl.tensor,
    out: tl.tensor,
    HAS_OFF_DIAGONAL: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Sum (s + 2·s_low)·sᵀ, whose symmetric part is the exact product except for s_low², and (s + s_low)·Yᵀ."""
    part, part_count, pair, plane = tl.program_id(0), tl.num_programs(0), tl.program_id(1), tl.program_id(2)
    padded += plane.to(tl.int64) * (height + 2) * (width + 2)
    left, left_low = _load_weights(weights, tl.load(pairs + 2 * pair), BLOCK)
    right, right_low = _load_weights(weights, tl.load(pairs + 2 * pair + 1), BLOCK)
    gram_total, cross_total = tl.zeros([BLOCK, BLOCK], tl.float32), tl.zeros([BLOCK, 16], tl.float32)
    start = part * SPAN
    while start < height * width:
        gram = tl.zeros([BLOCK, BLOCK], tl.float32)
        cross, cross_low = tl.zeros([BLOCK, 16], tl.float32), tl.zeros([BLOCK, 16], tl.float32)
        for step in range(0, SPAN, STEP):
            corner, is_valid = locate_windows(valid, valid_size, start + step, height, width, STEP)
            values = _load_windows(padded, corner, is_valid, width)
            inputs, degrees = _build_matrices(values, is_valid, scaling + plane * 18)
            x, x_low = _split_float16(inputs)
            y = tl.trans(degrees.to(tl.float16))
            s, s_low = _compute_centred_sigmoid(left, left_low, x, x_low.to(tl.float16))
            twice_low, s_right = (2 * s_low).to(tl.float16), s
            if HAS_OFF_DIAGONAL:
                s_right, _ = _compute_centred_sigmoid(right, right_low, x, x_low.to(tl.float16))
            gram = tl.dot(s, tl.trans(s_right), tl.dot(twice_low, tl.trans(s_right), gram))
            cross, cross_low = tl.dot(s, y, cross), tl.dot(twice_low, y, cross_low)
        gram_total, cross_total = gram_total + gram, cross_total + (cross + 0.5 * cross_low)
        start += part_count * SPAN
    program = (plane * tl.num_programs(1) + pair).to(tl.int64) * part_count + part
    rows = out + (program * BLOCK + tl.arange(0, BLOCK)[:, None]) * (BLOCK + 16)
    tl.store(rows + tl.arange(0, BLOCK)[None, :], gram_total)
    tl.store(rows + BLOCK + tl.arange(0, 16)[None, :], cross_total)


@cache
def _plan_blocks(neuron_counts: tuple[int, ...]) -> tuple[list[slice], list[tuple[int, int]]]:
    """Return each network's rows, the first of which is its bias, and the pairs of blocks that hold its products."""
    network_rows, pairs, end = [], set[tuple[int, int]](), 0
    for neuron_count in neuron_counts:
        fits_in_block = end % NEURONS_PER_BLOCK + neuron_count < NEURONS_PER_BLOCK
        start = end if fits_in_block else triton.cdiv(end, NEURONS_PER_BLOCK) * NEURONS_PER_BLOCK
        end = start + 1 + neuron_count
        network_rows.append(slice(start, end))
        blocks = range(start // NEURONS_PER_BLOCK, triton.cdiv(end, NEURONS_PER_BLOCK))
        pairs.update(product(blocks, blocks))
    return network_rows, sorted(pairs)


def _compute_scaling(moments: np.ndarray) -> np.ndarray:
    """Return each plane's nine means and nine inverse standard deviations, with shape (planes, 18)."""
    count, sums, square_sums = np.moveaxis(moments.reshape(-1, 3, 9), 1, 0)
    variance = np.maximum(square_sums - sums * sums / count, 0) / np.maximum(count - 1, 1)
    return np.hstack([sums / count, 1 / (np.sqrt(variance) + 0.001)], dtype=np.float32)


def _pack_weights(hidden_weights: np.ndarray, network_rows: list[slice]) -> np.ndarray:
    """Return the weights in their blocks, with the bias last, and scaled so that e⁻ᵃ is a power of two."""
    row_count = triton.cdiv(network_rows[-1].stop, NEURONS_PER_BLOCK) * NEURONS_PER_BLOCK
    weights = np.zeros((row_count, 16), np.float32)
    neuron_rows = np.concatenate([np.arange(rows.start + 1, rows.stop) for rows in network_rows])
    weights[neuron_rows, :10] = np.roll(hidden_weights, -1, axis=1) / -np.log(2)
    weights[[rows.start for rows in network_rows], 9] = SATURATING_BIAS
    return weights


def add_products(
    padded: torch.Tensor,
    valid: torch.Tensor,
    moments: np.ndarray,
    hidden_weights: np.ndarray,
    neuron_counts: np.ndarray,
    products: np.ndarray,
) -> None:
    """Implement `Backend.add_products`."""
    (network_rows, pairs), scaling = _plan_blocks(tuple(neuron_counts.tolist())), _compute_scaling(moments)
    weights, plane_count, block = _pack_weights(hidden_weights, network_rows), len(scaling), NEURONS_PER_BLOCK
    max_part_count = triton.cdiv(MAX_PROGRAMS_PER_PLANE, len(pairs))
    part_count = min(triton.cdiv(count_windows(padded), WINDOWS_PER_PROGRAM), max_part_count)
    out = padded.new_empty((plane_count, len(pairs), part_count, block, block + 16), dtype=torch.float32)
    tables = map(to_device, (scaling, weights, np.array(pairs, np.int32)))
    constants = any(left != right for left, right in pairs), block, WINDOWS_PER_STEP, WINDOWS_PER_SUM
    _sum_products[part_count, len(pairs), plane_count](
        *get_window_arguments(padded, valid), *tables, out, *constants, **PRODUCT_OPTIONS
    )

    grams, crosses = np.empty((plane_count, len(weights), len(weights))), np.empty((plane_count, len(weights), 9))
    for (left, right), sums in zip(pairs, reduce_partial_sums(out, 2).swapaxes(0, 1), strict=True):
        rows, columns = slice(left * block, (left + 1) * block), slice(right * block, (right + 1) * block)
        grams[:, rows, columns], crosses[:, rows] = sums[..., :block], sums[..., block : block + 9]
    for network, rows in enumerate(network_rows):
        gram, cross, end = grams[:, rows, rows], crosses[:, rows], Y_ROWS + rows.stop - rows.start
        for bias_terms in (gram[:, 0], gram[:, :, 0], cross[:, 0]):  # the bias neuron's centred sigmoid is ½, not 1
            bias_terms *= 2
        target = products[..., network, Y_ROWS:end, :].reshape(plane_count, end - Y_ROWS, -1, copy=False)
        target[..., :9] += cross
        target[..., Y_ROWS:end] += (gram + gram.swapaxes(1, 2)) / 2
