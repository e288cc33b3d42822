"""Imports elementwise ops. Where the specification leaves a result to the implementation, it is XLA's."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from converters.diagnostics import NodeError
from converters.importers.mlir.walker import MlirNode
from converters.importers.stablehlo.ops.table import stablehlo_op
from converters.ir import Role, Value, ops
from converters.ir.builder import uniform_value
from converters.ir.types import BOOL, F32, I8, is_float, lowest


def _register(name: str, function: Callable[..., Value]) -> None:
    @stablehlo_op(name)
    def elementwise(*operands: Value, result_accuracy: Any = None) -> Value:
        return function(*operands)


def add(a: Value, b: Value) -> Value:
    return a | b if a.dtype == BOOL else a + b


def multiply(a: Value, b: Value) -> Value:
    return a & b if a.dtype == BOOL else a * b


def _bound(x: Value) -> Any:
    """Returns the one number that fills `x`, or None if there is none or it is NaN."""
    number = uniform_value(x.operands[0] if x.prim is ops.broadcast else x)
    return None if number != number else number


def maximum(a: Value, b: Value) -> Value:
    x, other = (a, b) if _bound(a) is None else (b, a)
    if x.dtype == BOOL:
        return a | b
    return ops.maximum(a, b) if _bound(other) is None or x.shape != other.shape else ops.clip(x, low=_bound(other))


def minimum(a: Value, b: Value) -> Value:
    x, other = (a, b) if _bound(a) is None else (b, a)
    if x.dtype == BOOL:
        return a & b
    return ops.minimum(a, b) if _bound(other) is None or x.shape != other.shape else ops.clip(x, high=_bound(other))


def _clamp(low: Value, x: Value, high: Value) -> Value:
    return minimum(maximum(x, ops.broadcast_to(low, x.shape)), ops.broadcast_to(high, x.shape))


def _safe_divisor(a: Value, b: Value) -> Value:
    """Returns `b` with 1 wherever a division could trap: by zero, or of the lowest value by −1."""
    traps = ops.equal(b, 0)
    if a.dtype.kind == "i" and uniform_value(ops.equal(b, -1)) is not False:
        traps |= ops.equal(b, -1) & ops.equal(a, lowest(a.dtype))
    return ops.select(traps, 1, b)


def _divide(a: Value, b: Value) -> Value:
    if is_float(a.dtype):
        return a / b
    quotient = a / _safe_divisor(a, b)
    return ops.select(ops.equal(b, 0), quotient | ~quotient, quotient)


def _remainder(a: Value, b: Value) -> Value:
    if is_float(a.dtype):
        return ops.remainder(a, b)
    return ops.select(ops.equal(b, 0), a, ops.remainder(a, _safe_divisor(a, b)))


def _shift(move: Callable[[Value, Value], Value], x: Value, amount: Value) -> Value:
    fits = (amount >= 0) & (amount < ops.width_of(x.dtype))
    return ops.select(fits, move(x, ops.select(fits, amount, 0)), 0)


def _shift_right_arithmetic(x: Value, amount: Value) -> Value:
    last = ops.width_of(x.dtype) - 1
    moved = ops.as_signed(x) >> ops.as_signed(ops.select((amount >= 0) & (amount <= last), amount, last))
    return ops.bitcast(moved, dtype=x.dtype)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "abs": ops.abs_,
    "add": add,
    "and": ops.and_,
    "atan2": partial(ops.in_float32, ops.atan2),
    "cbrt": partial(ops.in_float32, ops.cube_root),
    "ceil": ops.ceil,
    "clamp": _clamp,
    "cosine": ops.cos,
    "count_leading_zeros": ops.count_leading_zeros,
    "divide": _divide,
    "exponential": ops.exp,
    "exponential_minus_one": ops.expm1,
    "floor": ops.floor,
    "is_finite": lambda x: abs(x) < math.inf,
    "log": ops.log,
    "log_plus_one": ops.log1p,
    "logistic": ops.sigmoid,
    "maximum": maximum,
    "minimum": minimum,
    "multiply": multiply,
    "negate": ops.negate,
    "not": ops.not_,
    "or": ops.or_,
    "popcnt": ops.count_ones,
    "power": lambda x, y: ops.power(x, y) if is_float(x.dtype) else ops.integer_power(x, y, wraps=True),
    "remainder": _remainder,
    "round_nearest_afz": ops.round_half_away,
    "round_nearest_even": ops.round_even,
    "rsqrt": ops.rsqrt,
    "select": ops.select,
    "shift_left": partial(_shift, ops.shift_left),
    "shift_right_arithmetic": _shift_right_arithmetic,
    "shift_right_logical": partial(_shift, ops.shift_in_zeros),
    "sign": ops.sign,
    "sine": ops.sin,
    "sqrt": ops.sqrt,
    "subtract": ops.subtract,
    "tan": partial(ops.in_float32, ops.tan),
    "tanh": ops.tanh,
    "xor": ops.xor,
}
for _name, _function in _FUNCTIONS.items():
    _register(_name, _function)


@stablehlo_op("compare")
def compare(a: Value, b: Value, *, comparison_direction: str, compare_type: str = "") -> Value:
    if a.dtype == BOOL:
        a, b = a.astype(I8), b.astype(I8)
    if compare_type == "TOTALORDER" and is_float(a.dtype):
        below, above = ops.is_totally_below(a, b), ops.is_totally_below(b, a)
        total = {"LT": below, "GT": above, "LE": ~above, "GE": ~below, "NE": below | above, "EQ": ~(below | above)}
        return total[comparison_direction]
    equal = ops.equal(a, b)
    return {"LT": a < b, "GT": a > b, "LE": a <= b, "GE": a >= b, "NE": ~equal, "EQ": equal}[comparison_direction]


@stablehlo_op("convert")
@stablehlo_op("uniform_quantize", role=Role.QUANTIZE)
@stablehlo_op("uniform_dequantize", role=Role.DEQUANTIZE)
def convert(x: Value, *, node: MlirNode) -> Value:
    return x.astype(node.dtype)


@stablehlo_op("bitcast_convert")
def bitcast_convert(x: Value, *, node: MlirNode) -> Value:
    """Reinterprets bits. Between widths, the narrow parts lie along a last axis, with the lowest bits first."""
    source, result = x.dtype, node.dtype
    if source == result:
        return x
    if BOOL in (source, result):
        raise NodeError("the bits of bool can't be reinterpreted", "Use convert.")
    if source.itemsize == result.itemsize:
        return ops.bitcast(x, dtype=result)
    bits, unsigned = ops.as_unsigned(x), np.dtype(f"u{result.itemsize}")
    if source.itemsize > result.itemsize:
        shifts = ops.iota((source.itemsize // result.itemsize,), 0, bits.dtype) * ops.width_of(result)
        return ops.bitcast((bits.reshape((*x.shape, 1)) >> shifts).astype(unsigned), dtype=result)
    parts = [bits[..., n : n + 1].astype(unsigned) << n * ops.width_of(source) for n in range(x.shape[-1])]
    return ops.bitcast(reduce(ops.or_, parts).reshape(x.shape[:-1]), dtype=result)


@stablehlo_op("reduce_precision")
def reduce_precision(x: Value, *, exponent_bits: int, mantissa_bits: int) -> Value:
    if (x.dtype, exponent_bits, mantissa_bits) == (F32, 8, 7):
        return ops.round_to_bfloat16(x)
    own, rounded = np.finfo(x.dtype), x
    if (dropped := own.nmant - mantissa_bits) > 0:
        bits = ops.as_unsigned(x)
        to_even = bits + (2 ** (dropped - 1) - 1) + ((bits >> dropped) & 1)
        rounded = ops.bitcast(to_even >> dropped << dropped, dtype=x.dtype)
    if exponent_bits < own.nexp:
        bias = 2 ** (exponent_bits - 1) - 1
        rounded = ops.select(abs(rounded) >= 2.0 ** (bias + 1), rounded * math.inf, rounded)
        rounded = ops.select(abs(rounded) < 2.0 ** (1 - bias), rounded * 0, rounded)
    return ops.select(ops.is_nan(x), x, rounded) if rounded is not x else x


@stablehlo_op("batch_norm_inference")
def batch_norm_inference(x: Value, *statistics: Value, epsilon: float, feature_index: int) -> Value:
    scale, offset, mean, variance = (v.reshape(ops.replaced([1] * x.rank, feature_index, -1)) for v in statistics)
    factor = scale * ops.rsqrt(variance + epsilon)
    return x * factor + (offset - mean * factor)
