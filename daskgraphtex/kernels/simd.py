"""SIMD intrinsics for Numba, in portable LLVM IR. They check no bounds.

LLVM's loop vectorizer neither fills 512-bit registers nor keeps a block of accumulators in them, so kernels use these
explicit vectors of `LANE_COUNT` floats. Functions named `_emit_*` generate IR, and run at compile time.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .jit import BLOCK_SIDE, REGISTER_WIDTH

LANE_COUNT = 4 * REGISTER_WIDTH  # four registers at a time hide the latency of a chain of multiply-adds
_MANTISSA_BITS = {32: 23, 64: 52}
_INT32_VECTOR = ir.VectorType(cgutils.int32_t, LANE_COUNT)


class SimdVector(types.Type):
    """The Numba type of a vector of `LANE_COUNT` floats."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"SimdVector({dtype})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):
    """The LLVM representation of a `SimdVector`."""

    def __init__(self, manager: Any, vector: SimdVector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), LANE_COUNT))


def _register_operator(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    @type_callable(operation)
    def infer_type(context: Any) -> Any:
        return lambda a, b: a if isinstance(a, SimdVector) and a == b else None

    @lower_builtin(operation, SimdVector, SimdVector)
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args, flags=["contract"])


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")


def _make_constant(vector_type: Any, value: float) -> Any:
    return ir.Constant(vector_type, [value] * vector_type.count)


def _make_rounding_constant(vector_type: Any, bit_width: int) -> Any:
    """Return the constant c for which the low mantissa bits of x + c hold round(x)."""
    return _make_constant(vector_type, 1.5 * 2.0 ** _MANTISSA_BITS[bit_width])


def _emit_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: list[Any], width: int) -> Any:
    """Emit a pointer to the vector of `width` values that starts at `array[index]`."""
    view = context.make_array(array_type)(context, builder, array)
    item_pointer = cgutils.get_item_pointer(context, builder, array_type, view, index)
    return builder.bitcast(item_pointer, ir.VectorType(context.get_value_type(array_type.dtype), width).as_pointer())


def _emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Emit a·b + c, which is fused on a CPU that has FMA."""
    return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])


def _emit_shuffle(builder: Any, vector: Any, lanes: range) -> Any:
    """Emit the vector that consists of these `lanes` of `vector`."""
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(cgutils.int32_t, len(lanes)), list(lanes)))


def _emit_round_to_int16(builder: Any, x: Any) -> Any:
    """Emit the nearest int16 values to `x`, with its two halves interleaved, which takes the fewest instructions."""
    bits = builder.bitcast(builder.fadd(x, _make_rounding_constant(x.type, 32)), _INT32_VECTOR)
    low, high = (_emit_shuffle(builder, bits, range(start, start + LANE_COUNT // 2)) for start in (0, LANE_COUNT // 2))
    low, high = builder.and_(low, _make_constant(low.type, 0xFFFF)), builder.shl(high, _make_constant(high.type, 16))
    return builder.bitcast(builder.or_(low, high), ir.VectorType(ir.IntType(16), LANE_COUNT))


@intrinsic
def load(typing_context: Any, array: Any, row: Any, column: Any) -> Any:
    """Read the vector that starts at `array[row, column]`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_pointer(context, builder, array, args[0], args[1:], LANE_COUNT), align=4)

    return SimdVector(array.dtype)(array, types.intp, types.intp), emit


@intrinsic
def load_pair_sums(typing_context: Any, array: Any, row: Any, column: Any) -> Any:
    """Read 2·LANE_COUNT values from `array[row, column]` on, and return the sums of adjacent pairs."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = builder.load(_emit_pointer(context, builder, array, args[0], args[1:], 2 * LANE_COUNT), align=4)
        return builder.fadd(*(_emit_shuffle(builder, values, range(start, 2 * LANE_COUNT, 2)) for start in (0, 1)))

    return SimdVector(array.dtype)(array, types.intp, types.intp), emit


@intrinsic
def store(typing_context: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
    """Write `vector` from `array[row, column]` on. For an int16 array, float32 lanes are rounded and interleaved."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = _emit_round_to_int16(builder, args[3]) if array.dtype == types.int16 else args[3]
        builder.store(values, _emit_pointer(context, builder, array, args[0], args[1:3], LANE_COUNT), align=4)

    return types.void(array, types.intp, types.intp, vector), emit


@intrinsic
def splat(typing_context: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        undefined = ir.Constant(ir.VectorType(args[0].type, LANE_COUNT), ir.Undefined)
        vector = builder.insert_element(undefined, args[0], cgutils.int32_t(0))
        return builder.shuffle_vector(vector, undefined, _make_constant(_INT32_VECTOR, 0))

    return SimdVector(value)(value), emit


@intrinsic
def maximum(typing_context: Any, a: Any, b: Any) -> Any:
    """Return the maximum in each lane, and `b` where `a` is NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args), *args)

    return a(a, a), emit


@intrinsic
def count_smaller(typing_context: Any, array: Any, row: Any, column: Any) -> Any:
    """Count, in each lane from `column` on, the first nine rows of `array` that are smaller than `array[row]`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, *operands = (
            builder.load(_emit_pointer(context, builder, array, args[0], [row_index, args[2]], LANE_COUNT), align=4)
            for row_index in (args[1], *map(cgutils.intp_t, range(9)))
        )
        flags = (builder.zext(builder.fcmp_ordered(">", value, operand), _INT32_VECTOR) for operand in operands)
        return builder.sitofp(reduce(builder.add, flags), value.type)

    return SimdVector(array.dtype)(array, types.intp, types.intp), emit


def _compute_chebyshev_nodes(count: int) -> np.ndarray:
    """Return `count` nodes in (−½, ½), descending. Interpolation at them has nearly the minimax error."""
    return np.cos((np.arange(count) + 0.5) * np.pi / count) / 2


def _fit_polynomial(function: Callable[[np.ndarray], np.ndarray], nodes: np.ndarray) -> np.ndarray:
    """Return the coefficients, highest degree first, of the polynomial that interpolates `function` at `nodes`."""
    return np.polyfit(nodes, function(nodes), len(nodes) - 1)


def _emit_polynomial(builder: Any, x: Any, coefficients: np.ndarray) -> Any:
    value = _make_constant(x.type, float(coefficients[0]))
    for coefficient in coefficients[1:].tolist():
        value = _emit_multiply_add(builder, value, x, _make_constant(x.type, coefficient))
    return value


def _emit_range_reduction(builder: Any, x: Any, bit_width: int) -> tuple[Any, Callable[[Any], Any]]:
    """Clamp `x` to ±60 and round it to n. Return x − n, and a function that emits a multiplication by 2ⁿ."""
    rounding = _make_rounding_constant(x.type, bit_width)
    integer_type = ir.VectorType(ir.IntType(bit_width), LANE_COUNT)
    for comparison, limit in (("<", _make_constant(x.type, 60.0)), (">", _make_constant(x.type, -60.0))):
        x = builder.select(builder.fcmp_ordered(comparison, x, limit), x, limit)
    rounded, shift = builder.fadd(x, rounding), _make_constant(integer_type, _MANTISSA_BITS[bit_width])
    exponent = builder.shl(builder.bitcast(rounded, integer_type), shift)

    def emit_ldexp(value: Any) -> Any:
        return builder.bitcast(builder.add(builder.bitcast(value, integer_type), exponent), x.type)

    return builder.fsub(x, builder.fsub(rounded, rounding)), emit_ldexp


@intrinsic
def exp2(typing_context: Any, x: Any) -> Any:
    """Return 2ˣ for float32 `x`, which is clamped to ±60. A call to `exp` would not vectorize."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        fraction, emit_ldexp = _emit_range_reduction(builder, args[0], 32)
        return emit_ldexp(_emit_polynomial(builder, fraction, _fit_polynomial(np.exp2, _compute_chebyshev_nodes(6))))

    return x(x), emit


@intrinsic
def sigmoid(typing_context: Any, x: Any) -> Any:
    """Return 1 / (1 + 2ˣ), with an error of 2e-7 in float32 and 1e-14 in float64.

    For the fractional part f of x, 2ᶠ is approximated by P(−f) / P(f), where P has half the degree that a polynomial
    alone would need. That quotient shares the sigmoid's division.
    """
    bit_width = x.dtype.bitwidth
    degree = 2 if bit_width == 32 else 4
    nodes = _compute_chebyshev_nodes(2 * degree + 1)[:degree]
    system = np.vander(-nodes, degree + 1) - np.exp2(nodes)[:, None] * np.vander(nodes, degree + 1)
    coefficients = np.append(1, np.linalg.solve(system[:, 1:], -system[:, 0]))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        fraction, emit_ldexp = _emit_range_reduction(builder, args[0], bit_width)
        denominator = _emit_polynomial(builder, fraction, coefficients)
        odd_terms = _emit_polynomial(builder, builder.fmul(fraction, fraction), -2 * coefficients[1::2])
        numerator = _emit_multiply_add(builder, fraction, odd_terms, denominator)
        return builder.fdiv(denominator, builder.fadd(denominator, emit_ldexp(numerator)))

    return x(x), emit


@intrinsic
def log2(typing_context: Any, x: Any) -> Any:
    """Return log₂ of positive float32 `x`, to about 1e-5, as its exponent plus a polynomial of its mantissa."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits, shift = builder.bitcast(args[0], _INT32_VECTOR), _make_constant(_INT32_VECTOR, 23)
        exponent = builder.sub(builder.lshr(bits, shift), _make_constant(_INT32_VECTOR, 127))
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), args[0].type)
        fraction = _emit_polynomial(builder, mantissa, _fit_polynomial(np.log2, _compute_chebyshev_nodes(7) + 1.5))
        return builder.fadd(builder.sitofp(exponent, mantissa.type), fraction)

    return x(x), emit


def _emit_multiply_add_pairs(builder: Any, a: Any, b: Any, total: Any) -> Any:
    """Emit the addition of two adjacent int16 products to each int32 lane. LLVM lowers this to pmaddwd or vpdpwssd."""
    wide_type = ir.VectorType(total.type.element, a.type.count)
    products = builder.mul(builder.sext(a, wide_type), builder.sext(b, wide_type))
    even, odd = (_emit_shuffle(builder, products, range(start, wide_type.count, 2)) for start in (0, 1))
    return builder.add(total, builder.add(even, odd))


def _define_block_products(pairs: list[tuple[int, int]]) -> Any:
    """Return an intrinsic that multiplies these `pairs` of rows of two blocks, with its accumulators in registers.

    The tile holds floats, or int16, which x86 multiplies twice as fast. Either way, each row of `sums` holds one float
    for each lane of a register.
    """

    @intrinsic
    def add_block_products(
        typing_context: Any, tile: Any, left_row: Any, right_row: Any, start: Any, stop: Any, sums: Any, slot: Any
    ) -> Any:
        """Add tile[left_row + i, start:stop] · tile[right_row + j, start:stop] to sums[slot + i · BLOCK_SIDE + j]."""
        is_integer = tile.dtype == types.int16
        width = 2 * REGISTER_WIDTH if is_integer else REGISTER_WIDTH
        emit_step = _emit_multiply_add_pairs if is_integer else _emit_multiply_add

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            def load_operand(first_row: Any, offset: int, column: Any) -> Any:
                index = [builder.add(first_row, cgutils.intp_t(offset)), column]
                return builder.load(_emit_pointer(context, builder, tile, args[0], index, width), align=4)

            float_type = ir.VectorType(context.get_value_type(sums.dtype), REGISTER_WIDTH)
            zero = _make_constant(ir.VectorType(ir.IntType(32), REGISTER_WIDTH) if is_integer else float_type, 0)
            totals = {pair: cgutils.alloca_once_value(builder, zero) for pair in pairs}
            with cgutils.for_range_slice(builder, args[3], args[4], cgutils.intp_t(width)) as (column, _):
                right = [load_operand(args[2], j, column) for j in range(BLOCK_SIDE)]
                for i in range(BLOCK_SIDE):
                    left = load_operand(args[1], i, column)
                    for j in (j for j in range(BLOCK_SIDE) if (i, j) in totals):
                        builder.store(emit_step(builder, left, right[j], builder.load(totals[i, j])), totals[i, j])
            for (i, j), total in totals.items():
                index = [builder.add(args[6], cgutils.intp_t(i * BLOCK_SIDE + j)), cgutils.intp_t(0)]
                target = _emit_pointer(context, builder, sums, args[5], index, REGISTER_WIDTH)
                value = builder.sitofp(builder.load(total), float_type) if is_integer else builder.load(total)
                builder.store(builder.fadd(builder.load(target, align=4), value), target, align=4)

        return types.void(tile, *[types.intp] * 4, sums, types.intp), emit

    return add_block_products


_BLOCK_PAIRS = [(i, j) for i in range(BLOCK_SIDE) for j in range(BLOCK_SIDE)]
add_square_products = _define_block_products(_BLOCK_PAIRS)
add_triangle_products = _define_block_products([(i, j) for i, j in _BLOCK_PAIRS if j <= i])
add_y_products = _define_block_products([(i, j) for i, j in _BLOCK_PAIRS if j <= 8 % BLOCK_SIDE])  # Y's last block


@intrinsic
def pop_lane_sum(typing_context: Any, sums: Any, slot: Any) -> Any:
    """Return the float64 sum of the lanes of `sums[slot]`, and reset them to zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _emit_pointer(context, builder, sums, args[0], [args[1], cgutils.intp_t(0)], REGISTER_WIDTH)
        value = builder.load(pointer, align=4)
        builder.store(_make_constant(value.type, 0), pointer, align=4)
        value = builder.fpext(value, ir.VectorType(ir.DoubleType(), REGISTER_WIDTH))
        while (half := value.type.count // 2) > 0:
            value = builder.fadd(*(_emit_shuffle(builder, value, range(start, start + half)) for start in (0, half)))
        return builder.extract_element(value, cgutils.int32_t(0))

    return types.float64(sums, types.intp), emit
