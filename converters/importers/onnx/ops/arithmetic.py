"""Imports elementwise arithmetic, logic and casts."""

import math
from collections.abc import Callable
from functools import reduce

from onnx import TensorProto

from converters.diagnostics import Code, NodeError
from converters.formats.onnx.tensors import dtype_of
from converters.importers.onnx.registry import onnx_op
from converters.importers.operands import one_of
from converters.ir import Value, ops
from converters.ir.builder import uniform_value
from converters.ir.types import BOOL, F32, F64, I32, is_float, require


def _register_unary(name: str, op: Callable[[Value], Value]) -> None:
    onnx_op(name)(lambda x: op(x))


def _register_binary(name: str, op: Callable[[Value, Value], Value]) -> None:
    onnx_op(name)(lambda a, b: op(a, b))


_UNARY: dict[str, Callable[[Value], Value]] = {
    "Abs": ops.abs_,
    "BitwiseNot": ops.not_,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Floor": ops.floor,
    "IsNaN": ops.is_nan,
    "Log": ops.log,
    "Neg": ops.negate,
    "Not": ops.not_,
    "Reciprocal": ops.reciprocal,
    "Round": ops.round_even,
    "Sigmoid": ops.sigmoid,
    "Sin": ops.sin,
    "Sqrt": ops.sqrt,
    "Tanh": ops.tanh,
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "Add": ops.add,
    "And": ops.and_,
    "BitwiseAnd": ops.and_,
    "BitwiseOr": ops.or_,
    "BitwiseXor": ops.xor,
    "Div": ops.divide,
    "Equal": ops.equal,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Mul": ops.multiply,
    "Or": ops.or_,
    "Sub": ops.subtract,
    "Xor": ops.xor,
}
for _name, _unary in _UNARY.items():
    _register_unary(_name, _unary)
for _name, _binary in _BINARY.items():
    _register_binary(_name, _binary)


@onnx_op("Sum")
def sum_(*terms: Value) -> Value:
    return reduce(ops.add, terms)


@onnx_op("Mean")
def mean(*terms: Value) -> Value:
    return sum_(*terms) / len(terms)


@onnx_op("Max")
def max_(*terms: Value) -> Value:
    return reduce(ops.maximum, terms)


@onnx_op("Min")
def min_(*terms: Value) -> Value:
    return reduce(ops.minimum, terms)


@onnx_op("Where")
def where(condition: Value, if_true: Value, if_false: Value) -> Value:
    return ops.select(condition, if_true, if_false)


onnx_op("Sign")(ops.sign)


@onnx_op("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    rest = ops.remainder(a, b)
    if fmod or a.dtype.kind == "u":
        return rest
    return rest + ops.select(((rest < 0) ^ (b < 0)) & ~ops.equal(rest, 0), b, 0)


@onnx_op("Pow")
def pow_(base: Value, exponent: Value) -> Value:
    if is_float(base.dtype):
        working = F64 if F64 in (base.dtype, exponent.dtype) else F32 if base.dtype != exponent.dtype else base.dtype
        return ops.power(base.astype(working), exponent.astype(working)).astype(base.dtype)
    whole = uniform_value(exponent)
    if whole is not None and whole in range(64):
        factors = [ops.full(base.shape, 1, base.dtype), *[base] * int(whole)]
        return reduce(ops.multiply, factors) * ops.full(exponent.shape, 1, base.dtype)
    if is_float(exponent.dtype):  # A target without float64 can't hold every int32, so whole powers stay in integers.
        is_whole = ops.equal(ops.floor(exponent), exponent) & (exponent >= 0) & (exponent < 64)
        exact = ops.integer_power(base, ops.select(is_whole, exponent, 0).astype(I32))
        return ops.select(is_whole, exact, ops.power(base.astype(F64), exponent.astype(F64)).astype(base.dtype))
    return ops.integer_power(base, exponent)


@onnx_op("BitShift")
def bit_shift(x: Value, amount: Value, *, direction: str) -> Value:
    one_of("direction", direction, "LEFT", "RIGHT")
    last = x.dtype.itemsize * 8 - 1
    is_beyond = (amount > last) | (amount < 0)
    bounded = ops.select(is_beyond, last, amount)
    if direction == "RIGHT" and x.dtype.kind == "i":  # A long shift fills it with the sign bit.
        return x >> bounded
    return ops.select(is_beyond, 0, x << bounded if direction == "LEFT" else x >> bounded)


@onnx_op("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return (ops.equal(x, -math.inf) & bool(detect_negative)) | (ops.equal(x, math.inf) & bool(detect_positive))


@onnx_op("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """Ignores `saturate` and `round_mode`, which concern only 8-bit floats."""
    y = x.astype(dtype_of(to))
    return ops.round_to_bfloat16(y) if to == TensorProto.BFLOAT16 else y


@onnx_op("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    if to == TensorProto.BFLOAT16:
        raise NodeError("the bits of bfloat16 are not kept", "Use Cast.", Code.UNSUPPORTED_TYPE)
    dtype = dtype_of(to)
    if BOOL in (x.dtype, dtype):
        require(x.dtype.itemsize == dtype.itemsize, f"{x.dtype} and {dtype} differ in width")
        return x.astype(dtype)
    return ops.bitcast(x, dtype=dtype)


@onnx_op("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return x.astype(like.dtype)
