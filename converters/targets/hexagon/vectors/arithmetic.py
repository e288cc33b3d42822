"""Rewrites wide arithmetic as ops on 32-bit words. The default decompositions use int64, which HVX lacks."""

import math
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from converters.ir import AnyPrimitive, Array, DType, Graph, TensorType, Value, constant, ops
from converters.ir.builder import primitive, uniform_value
from converters.ir.ops.elementwise import elementwise_op
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import F32, I32, I64, ceil_log2, highest, lowest
from converters.loops.elements import ELEMENT_RULES, Reader, accumulate, start_total
from converters.loops.expressions import Expression, Number, apply
from converters.loops.fusion import work_of
from converters.loops.index import Position, broadcast_position
from converters.loops.operations import Op
from converters.loops.statements import Axis
from converters.passes.activations import GELUS, activation_raiser
from converters.passes.quantized_lowering.layers import layer

_HIGH_WORD = 32
_MOST_TERMS = 512  # A fixed-point matmul still keeps 21 bits at this depth.
_FEWEST_COLUMNS = 16
_FEWEST_LOOKED_UP = 512  # Fewer don't repay arranging the table.
_ERF_DEGREE, _ERF_BITS = 20, 28
_TAIL_DEGREE, _TAIL_SQUARINGS = 9, 3
_LOG_DEGREE, _FEWEST_LOGARITHMS = 9, 256  # Fewer are as quick on the scalar unit.

# These map to the loop IR's SCALE_DOWN, SHIFTED_PRODUCT, SHORT_PRODUCT and LEADING_ZEROS.
short_product = elementwise_op("short_product", lambda a, b: (a.astype(I64) * b) >> 15, "i", 2)
word_scale = elementwise_op("word_scale", None, "i", 3)
word_product = elementwise_op("word_product", None, "i", 3)
word_leading_zeros = elementwise_op("word_leading_zeros", None, "i")


@word_scale.decomposition
def _word_scale(x: Value, multiplier: Value, down: Value, *, twice: bool) -> Value:
    return ops.rescale(x, multiplier, down + _HIGH_WORD, dtype=I32, twice=twice)


@word_product.decomposition
def _word_product(a: Value, b: Value, shift: Value) -> Value:
    return ((((a.astype(I64) * b.astype(I64)) >> (shift - 1).astype(I64)) + 1) >> 1).astype(I32)


@word_leading_zeros.decomposition
def _word_leading_zeros(x: Value) -> Value:
    return ops.count_leading_zeros(x)


_OPERATIONS: dict[AnyPrimitive, Op] = {
    short_product: Op.SHORT_PRODUCT,
    word_product: Op.SHIFTED_PRODUCT,
    word_leading_zeros: Op.LEADING_ZEROS,
}


@ELEMENT_RULES.register(word_scale, *_OPERATIONS)
def _on_words(reader: Reader, op: Value, position: Position, twice: bool = False) -> Expression:
    chosen, read = _OPERATIONS.get(op.prim, Op.SCALE_DOWN_TWICE if twice else Op.SCALE_DOWN), op.operands
    if op.prim is word_product and uniform_value(read[2]) == 31:
        chosen, read = Op.ROUNDED_PRODUCT, read[:2]
    return reader.nest.define(
        apply(chosen, *(reader.read(x, broadcast_position(position, x.static_shape)) for x in read))
    )


def rescale_in_words(op: Value) -> Value | None:
    x, multiplier, shift = op.operands
    if x.dtype == I64 and x.prim is ops.convert and np.can_cast(x.operands[0].dtype, I32):
        x = x.operands[0]
    zeros = op.attrs["zeros"]
    if not (multiplier.is_constant and shift.is_constant and op.size) or I64 in (x.dtype, op.dtype):
        return None
    factor, bits = uniform_value(multiplier), uniform_value(shift)
    is_whole = op.dtype == I32 and factor is not None and bits is not None and factor % 2**bits == 0
    is_legal = (multiplier.array >= 0).all() and (shift.array >= 2).all() and (shift.array <= 62).all()
    if is_whole or not is_legal or (x.dtype == I32 and zeros[0]) or (op.dtype == I32 and zeros[1]):
        return None
    centered, factors, shifts = x.astype(I32) - zeros[0], multiplier.astype(I32), shift.array.astype(I32)
    is_short = shifts < _HIGH_WORD  # Double rounding only affects longer shifts.
    scaled = word_scale(centered, factors, constant(np.maximum(shifts - _HIGH_WORD, 0), I32), twice=op.attrs["twice"])
    if is_short.any():
        reach = highest(x.dtype) + 1 + abs(zeros[0])
        short = _with_short_shift(centered, reach, factors, np.minimum(shifts, _HIGH_WORD - 1), op.dtype)
        scaled = short if is_short.all() else ops.select(constant(is_short), short, scaled)
    return ops.clip(scaled + zeros[1], lowest(op.dtype), highest(op.dtype)).astype(op.dtype)


def _with_short_shift(x: Value, reach: float, multiplier: Value, shift: Array, dtype: DType) -> Value:
    """Computes x × multiplier / 2^shift for |x| ≤ reach. A result beyond int32 becomes one that saturates `dtype`."""
    lift = _HIGH_WORD - shift
    if reach * 2.0 ** lift.max() < 2**31:
        return word_scale(x << constant(lift, I32), multiplier, 0, twice=False)
    edge = 2**31 if dtype == I32 else 2**30 + 2**29  # The latter leaves room for a zero point.
    factors, half = np.maximum(multiplier.array.astype(I64), 1), np.int64(1) << (shift - 1)
    least = constant(np.maximum(-((edge * 2 * half + half) // factors), lowest(I32)), I32)
    most = constant(np.minimum((edge * 2 * half - half - 1) // factors, highest(I32)), I32)
    if dtype != I32:
        return word_product(ops.minimum(ops.maximum(x, least), most), multiplier, constant(shift, I32))
    product = word_product(x, multiplier, constant(shift, I32))
    return ops.select(x > most, highest(I32), ops.select(x < least, lowest(I32), product))


def dequantize_without_float_sums(op: Value) -> Value | None:
    """Looks bytes up in a table, and centers wider integers before they become floats, since HVX emulates floats."""
    x, scale, zero = op.operands
    if x.dtype.itemsize > 2 or op.dtype != F32:
        return None
    grid = ops.Quantization.of(op)
    if ops.is_byte(x.dtype) and grid and grid.per_tensor and x.size >= _FEWEST_LOOKED_UP:
        first = int(lowest(x.dtype))
        reals = (np.arange(first, first + 256) - int(grid.zero)).astype(F32) * grid.scale
        return ops.gather(constant(reals, F32), (x.astype(I32) - first).reshape((-1,)), axis=0).reshape(op.shape)
    return (x.astype(I32) - zero.astype(I32)).astype(F32) * scale


def product_in_words(op: Value) -> Value | None:
    shift = op.attrs["shift"]
    return word_product(*op.operands, shift) if op.dtype == I32 and 2 <= shift < _HIGH_WORD else None


def leading_zeros_in_words(op: Value) -> Value | None:
    return word_leading_zeros(*op.operands) if op.dtype == I32 else None


@primitive()
def high_matmul(a: Value, b: Value, *, multiply_adds: int) -> TensorType:
    """Multiplies int32 matrices, dividing each product by 2^32 with rounding."""
    return TensorType(I32, (*a.shape[:-1], b.shape[-1]))


@high_matmul.decomposition
def _high_matmul(a: Value, b: Value, *, multiply_adds: int) -> Value:
    rows, columns = a.reshape((*a.shape, 1)), b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
    terms = word_scale(rows, columns, 0, twice=False)
    return ops.sum_(terms, [terms.rank - 2]).reshape((*a.shape[:-1], b.shape[-1]))


@ELEMENT_RULES.register(high_matmul)
def _high_matmul_element(reader: Reader, op: Value, position: Position, multiply_adds: int) -> Expression:
    (a, b), total = op.operands, start_total(reader.nest, "sum", I32)
    with reader.nest.loop(Axis.REDUCTION, a.static_shape[-1], "k") as k:
        factors = reader.read(a, [*position[:-1], k]), reader.read(b, [*position[:-2], k, position[-1]])
        accumulate(reader.nest, total, "sum", apply(Op.SCALE_DOWN, *factors, Number(0, I32)))
    return total


def floats_in_fixed_point(graph: Graph) -> Graph:
    """Rewrites a quantized model's float matmuls, erf, GELU and log in fixed point, since they are slowest in floats.

    matmul(%a, %b)    →    high_matmul(i32(%a / %row_unit), i32(%b / %column_unit)) × %row_unit × %column_unit × 2^32
    erf(%x)           →    %x × a polynomial of |%x|, which is worked out in int32
    """

    def fix(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if _is_float_product_of_activations(op):
            return _product_in_fixed_point(new[op.operands[0]], new[op.operands[1]], work_of(op))
        if op.prim is ops.log and op.dtype == F32 and op.static_size >= _FEWEST_LOGARITHMS:
            return _log_in_fixed_point(new[op.operands[0]])
        if op.prim is ops.gelu and op.dtype == F32:
            return _gelu_in_fixed_point(new[op.operands[0]], op.attrs["approximate"])
        return _erf_in_fixed_point(new[op.operands[0]]) if op.prim is ops.erf and op.dtype == F32 else None

    has_layers = any(
        op.prim is layer or ops.is_integer_product(op) or ops.is_packed_product(op) for op in graph.all_ops
    )
    if has_layers and any(op.prim in (ops.erf, ops.tanh) for op in graph.ops):
        graph = rewrite_graph(graph, activation_raiser(graph, lambda _: GELUS))
    return rewrite_graph(graph, fix) if has_layers else graph


def _product_in_fixed_point(a: Value, b: Value, multiply_adds: int) -> Value:
    bits = _HIGH_WORD + 30 - ceil_log2(a.static_shape[-1])  # Bits per product, so that the sum stays below 2^30.
    rows, row_unit = _in_fixed_point(a, a.rank - 1, min(bits // 2, 30))
    columns, column_unit = _in_fixed_point(b, b.rank - 2, min(bits - bits // 2, 30))
    sums = high_matmul(rows, columns, multiply_adds=multiply_adds)
    return sums.astype(F32) * (row_unit * 2.0**_HIGH_WORD) * column_unit


@cache
def _erf_factors() -> list[int]:
    """Returns the coefficients of erf(x) / x on [0, 4], as a polynomial in x / 2 − 1, highest power first."""
    ratio = np.vectorize(lambda u: math.erf(2 * u + 2) / (2 * u + 2))
    series = np.polynomial.Chebyshev.interpolate(ratio, _ERF_DEGREE).convert(kind=np.polynomial.Polynomial)
    return [round(factor * 2**_ERF_BITS) for factor in reversed(series.coef)]


def _erf_in_fixed_point(x: Value) -> Value:
    """Computes erf to within 3e-7, and exactly ±1 for large x. Powers of two are applied to the exponent field."""
    size = ops.minimum(ops.bitcast(abs(x), dtype=I32), int(np.float32(4).view(I32)))
    centered = (ops.bitcast(size + (28 << 23), dtype=F32).astype(I32) - 2**29) << 1
    return ops.clip(x * _as_float(_polynomial(_erf_factors(), centered, 30), _ERF_BITS), -1, 1)


def _polynomial(factors: Sequence[int], x: Value, bits: int) -> Value:
    """Evaluates a polynomial, highest power first, of an `x` that has `bits` bits of fraction."""
    total = constant(factors[0], I32)
    for factor in factors[1:]:
        total = word_product(total, x, bits) + factor
    return total


def _as_float(x: Value, bits: int) -> Value:
    """Converts a number that is not negative from fixed point, with `bits` bits of fraction."""
    return ops.bitcast(ops.maximum(ops.bitcast(x.astype(F32), dtype=I32) - (bits << 23), 0), dtype=F32)


@cache
def _log_factors() -> list[int]:
    """Returns the coefficients of log(1 + f) / f, for 1 + f between √½ and √2, highest power first."""
    f = 0.0607 + 0.354 * np.cos(np.linspace(0, np.pi, 200))
    return [round(factor * 2**30) for factor in np.polyfit(f, np.log1p(f) / f, _LOG_DEGREE)]


def _log_in_fixed_point(x: Value) -> Value:
    """Computes log(2^n × (1 + f)) as n × log(2) + f × a polynomial of f, to within 3e-7 of the result."""
    own = ops.bitcast(x, dtype=I32)
    is_subnormal = own < 1 << 23
    bits = ops.select(is_subnormal, ops.bitcast(own.astype(F32), dtype=I32), own)  # That is 2^149 times as much.
    power = (bits - int(np.float32(math.sqrt(0.5)).view(I32))) >> 23
    f = ops.bitcast(bits - (power << 23), dtype=F32) - 1
    ratio = _as_float(_polynomial(_log_factors(), (f * 2.0**31).astype(I32), 31), 30)
    result = ops.select(is_subnormal, power - 149, power).astype(F32) * math.log(2) + f * ratio
    beyond = ops.select(ops.equal(own & highest(I32), 0), -math.inf, ops.select(own < 0, math.nan, x))
    return ops.select((own > 0) & (own < int(np.float32(math.inf).view(I32))), result, beyond)


@cache
def _tail_factors(approximate: bool) -> list[int]:
    """Returns the coefficients of (1 − Φ(x))^(1/8) on [0, 6], as a polynomial in x / 4 − 3 / 4, highest power first.

    That root is so much smoother than Φ that it needs half the degree.
    """
    u = np.cos(np.linspace(0, np.pi, 200)) * 0.75
    x = 4 * u + 3
    if approximate:
        tail = 1 / (1 + np.exp(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    else:
        tail = np.vectorize(math.erfc)(x * math.sqrt(0.5)) / 2
    root = tail ** (1 / 2**_TAIL_SQUARINGS)
    return [round(factor * 2**30) for factor in np.polyfit(u, root, _TAIL_DEGREE, w=tail / root + 1e-5)]


def _gelu_in_fixed_point(x: Value, approximate: bool) -> Value:
    """Computes x × Φ(x) with one float product. Φ is right to 3e-7, and is exactly 0 or 1 beyond ±6."""
    bits, reach = ops.bitcast(x, dtype=I32), int(np.float32(6).view(I32))
    size = ops.minimum(bits & highest(I32), reach)
    centered = (ops.bitcast(size + (28 << 23), dtype=F32).astype(I32) - (3 << 28)) << 1
    tail = _polynomial(_tail_factors(approximate), centered, 31) << 1
    for _ in range(_TAIL_SQUARINGS):
        tail = word_product(tail, tail, 31)
    tail = ops.select(size < reach, tail, 0)
    return x * _as_float(ops.select(bits < 0, tail, highest(I32) - tail), 31)


def _is_float_product_of_activations(op: Value) -> bool:
    if op.prim is not ops.matmul or op.dtype != F32 or any(x.is_constant for x in op.operands):
        return False
    a, b = op.operands
    is_wide = min(op.static_shape[-2:]) >= _FEWEST_COLUMNS
    return is_wide and a.shape[:-2] == b.shape[:-2] and 0 < a.static_shape[-1] <= _MOST_TERMS


def _in_fixed_point(x: Value, axis: int, bits: int) -> tuple[Value, Value]:
    """Converts to int32 with a scale that follows the largest element. Infinity or NaN propagates through the scale."""
    unit = ops.maximum(ops.max_(abs(x), [axis]) * 2.0**-bits, 2.0**-126)
    return (x * ops.reciprocal(unit)).astype(I32), unit
