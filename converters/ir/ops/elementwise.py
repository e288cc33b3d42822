"""Elementwise primitives. They take Python numbers, and broadcast as NumPy does."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from converters.ir.builder import Primitive, Trait, constant, scalar, uniform_value
from converters.ir.graph import Value
from converters.ir.ops.movement import common_shape
from converters.ir.types import (
    BOOL,
    F32,
    F64,
    Array,
    DType,
    Scalar,
    Shape,
    TensorType,
    compact,
    highest,
    is_float,
    is_integer,
    lowest,
    require,
)

# Sets of NumPy dtype kinds.
FLOATS, INTEGERS, NUMBERS, BITS, ANY = "f", "iu", "iuf", "biu", "biuf"


def broadcast_shape(*operands: Value) -> Shape:
    shapes = {operand.shape for operand in operands}
    if len(shapes) == 1:
        return operands[0].shape
    return common_shape(*(operand.shape for operand in operands))


def _unexpanded(value: Value) -> Value:
    if value.prim.name == "broadcast":
        return value.operands[0]
    if value.is_constant and value.size != 0 and (distinct := compact(value.array)).shape != value.shape:
        return constant(distinct)
    return value


class Elementwise(Primitive[...]):
    def __init__(
        self, name: str, type_rule: Callable[..., TensorType], evaluate: Callable[..., ArrayLike] | None
    ) -> None:
        super().__init__(name, type_rule, evaluate, Trait.ELEMENTWISE)

    def prepare(self, operands: tuple[Any, ...]) -> tuple[Value, ...]:
        # A Python number takes the type of the last value, which for select is never the condition.
        dtype = [operand for operand in operands if isinstance(operand, Value)][-1].dtype
        values = [x if isinstance(x, Value) else scalar(x, dtype) for x in operands]
        rank = max(value.rank for value in values)
        values = [x if x.rank == rank else x.reshape((1,) * (rank - x.rank) + x.shape) for x in values]
        for index, value in enumerate(values if len(values) > 1 else ()):
            if (small := _unexpanded(value)) is not value:
                others = [*values[:index], small, *values[index + 1 :]]
                values = others if broadcast_shape(*values) == broadcast_shape(*others) else values
        return tuple(values)


def elementwise_op(
    name: str,
    evaluate: Callable[..., ArrayLike] | None,
    kinds: str,
    arity: int = 1,
    result: DType | None = None,
) -> Elementwise:
    """Defines an op whose operands share one element type."""

    def type_rule(*operands: Value, **_: Any) -> TensorType:
        require(len(operands) == arity, f"{name} takes {arity} operands, got {len(operands)}")
        dtype = operands[0].dtype
        if any(operand.dtype != dtype for operand in operands):
            require(False, f"operand types differ: {' and '.join(str(x.dtype) for x in operands)}")
        if dtype.kind not in kinds:
            require(False, f"{name} does not take {dtype}")
        return TensorType(result or dtype, broadcast_shape(*operands))

    return Elementwise(name, type_rule, evaluate)


def _divide(a: Array, b: Array) -> ArrayLike:
    """Divides, and rounds integer quotients toward zero."""
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


def _erf(x: Array) -> ArrayLike:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x.astype(F64)), F64)


negate = elementwise_op("negate", np.negative, NUMBERS)
abs_ = elementwise_op("abs", np.abs, NUMBERS)
floor = elementwise_op("floor", np.floor, FLOATS)
ceil = elementwise_op("ceil", np.ceil, FLOATS)
round_even = elementwise_op("round_even", np.rint, FLOATS)
exp = elementwise_op("exp", np.exp, FLOATS)
log = elementwise_op("log", np.log, FLOATS)
sqrt = elementwise_op("sqrt", np.sqrt, FLOATS)
rsqrt = elementwise_op("rsqrt", lambda x: 1 / np.sqrt(x), FLOATS)
reciprocal = elementwise_op("reciprocal", lambda x: 1 / x, FLOATS)
sin = elementwise_op("sin", np.sin, FLOATS)
cos = elementwise_op("cos", np.cos, FLOATS)
tanh = elementwise_op("tanh", np.tanh, FLOATS)
erf = elementwise_op("erf", _erf, FLOATS)
sigmoid = elementwise_op("sigmoid", lambda x: 1 / (1 + np.exp(-x.astype(F64))), FLOATS)
not_ = elementwise_op("not", np.invert, BITS)

add = elementwise_op("add", np.add, NUMBERS, 2)
subtract = elementwise_op("subtract", np.subtract, NUMBERS, 2)
multiply = elementwise_op("multiply", np.multiply, NUMBERS, 2)
divide = elementwise_op("divide", _divide, NUMBERS, 2)
remainder = elementwise_op("remainder", np.fmod, NUMBERS, 2)  # Has the dividend's sign, as in C.
power = elementwise_op("power", np.power, FLOATS, 2)
maximum = elementwise_op("maximum", np.maximum, NUMBERS, 2)  # NaN wins, here and in every max and min.
minimum = elementwise_op("minimum", np.minimum, NUMBERS, 2)
and_ = elementwise_op("and", np.bitwise_and, BITS, 2)
or_ = elementwise_op("or", np.bitwise_or, BITS, 2)
xor = elementwise_op("xor", np.bitwise_xor, BITS, 2)
shift_left = elementwise_op("shift_left", np.left_shift, INTEGERS, 2)  # By 0 up to the width minus 1.
shift_right = elementwise_op("shift_right", np.right_shift, INTEGERS, 2)  # Arithmetic on signed types.
equal = elementwise_op("equal", np.equal, ANY, 2, BOOL)
greater = elementwise_op("greater", np.greater, NUMBERS, 2, BOOL)
greater_equal = elementwise_op("greater_equal", np.greater_equal, NUMBERS, 2, BOOL)
clamp = elementwise_op("clamp", lambda x, low, high: np.minimum(np.maximum(x, low), high), NUMBERS)


def _select_type(condition: Value, if_true: Value, if_false: Value) -> TensorType:
    require(condition.dtype == BOOL, f"the condition is {condition.dtype}, not bool")
    require(if_true.dtype == if_false.dtype, f"operand types differ: {if_true.dtype} and {if_false.dtype}")
    return TensorType(if_true.dtype, broadcast_shape(condition, if_true, if_false))


def _convert_type(x: Value, *, dtype: DType, nearest: bool = False) -> TensorType:
    return TensorType(dtype, x.shape)


def _convert(x: Array, dtype: DType, nearest: bool) -> ArrayLike:
    """Float to integer truncates, or rounds half to even with `nearest`, and saturates. Integers wrap."""
    if not (is_float(x.dtype) and is_integer(dtype)):
        return x.astype(dtype)
    whole = np.nan_to_num((np.rint if nearest else np.trunc)(x).astype(F64))
    inside = np.maximum(whole, lowest(dtype)).astype(dtype)
    return np.where(whole >= highest(dtype), np.asarray(highest(dtype), dtype), inside)


def _bitcast_type(x: Value, *, dtype: DType) -> TensorType:
    require(x.dtype.itemsize == dtype.itemsize, f"{x.dtype} and {dtype} differ in width")
    return TensorType(dtype, x.shape)


select = Elementwise("select", _select_type, np.where)
convert = Elementwise("convert", _convert_type, _convert)
bitcast = Elementwise("bitcast", _bitcast_type, lambda x, dtype: x.view(dtype))

# Widening 8-bit weights ahead of time would multiply the size of the artifact.
convert.worth_folding = lambda x, dtype, nearest: (
    not (x.dtype.itemsize == 1 and is_integer(x.dtype) and is_float(dtype) and compact(x.array).size > 4096)
)


def clip(x: Value, low: Scalar | None = None, high: Scalar | None = None) -> Value:
    low, high = lowest(x.dtype) if low is None else low, highest(x.dtype) if high is None else high
    low, high = (scalar(bound, x.dtype).array.item() for bound in (low, high))
    return clamp(x, low=min(low, high), high=high)


def relu(x: Value) -> Value:
    return clip(x, 0)


def is_nan(x: Value) -> Value:
    return ~equal(x, x)


def truncate(x: Value) -> Value:
    return select(x < 0, ceil(x), floor(x))


def in_float32(function: Callable[..., Value], *operands: Value) -> Value:
    """Evaluates a formula in at least float32, since its intermediates would overflow or lose precision in float16."""
    dtype = operands[0].dtype
    working = F64 if dtype == F64 else F32
    return function(*(operand.astype(working) for operand in operands)).astype(dtype)


def _with_identity(op: Elementwise, identity: int, commutes: bool) -> None:
    @op.simplifier
    def drop_identity(a: Value, b: Value) -> Value | None:
        if uniform_value(b) == identity:
            return a
        return b if commutes and uniform_value(a) == identity else None


_with_identity(add, 0, commutes=True)
_with_identity(subtract, 0, commutes=False)
_with_identity(multiply, 1, commutes=True)
_with_identity(divide, 1, commutes=False)


@maximum.simplifier
def _maximum_with_the_lowest(a: Value, b: Value) -> Value | None:
    return a if uniform_value(b) == lowest(a.dtype) else b if uniform_value(a) == lowest(a.dtype) else None


@divide.simplifier
def _one_over(a: Value, b: Value) -> Value | None:
    return reciprocal(b) if is_float(a.dtype) and uniform_value(a) == 1 else None


@reciprocal.simplifier
def _reciprocal_of_root(x: Value) -> Value | None:
    return rsqrt(x.operands[0]) if x.prim is sqrt else None


@power.simplifier
def _small_power(x: Value, exponent: Value) -> Value | None:
    forms: dict[Scalar | None, Callable[[], Value]] = {
        -1: lambda: reciprocal(x),
        -0.5: lambda: rsqrt(x),
        0.5: lambda: sqrt(x),
        1: lambda: x,
        2: lambda: x * x,
        3: lambda: x * x * x,
    }
    form = forms.get(uniform_value(exponent))
    return form() if form else None


@not_.simplifier
def _double_negation(x: Value) -> Value | None:
    return x.operands[0] if x.prim is not_ else None


@select.simplifier
def _known_condition(condition: Value, if_true: Value, if_false: Value) -> Value | None:
    known = uniform_value(condition)
    return None if known is None else if_true if known else if_false


@clamp.simplifier
def _redundant_clamp(x: Value, *, low: Scalar, high: Scalar) -> Value | None:
    if low <= lowest(x.dtype) and high >= highest(x.dtype):
        return x
    if x.prim is clamp:
        inner = [min(max(x.attrs[bound], low), high) for bound in ("low", "high")]
        return clamp(x.operands[0], low=inner[0], high=inner[1])
    return None


@convert.simplifier
def _needless_conversion(x: Value, *, dtype: DType, nearest: bool) -> Value | None:
    if x.dtype == dtype:
        return x
    if nearest and not (is_float(x.dtype) and is_integer(dtype)):
        return x.astype(dtype)
    if x.prim is convert and x.operands[0].dtype == dtype and np.can_cast(dtype, x.dtype, "safe"):
        return None if dtype.itemsize == 8 else x.operands[0]  # NumPy calls int64 to float64 safe.
    return None


@bitcast.simplifier
def _needless_bitcast(x: Value, *, dtype: DType) -> Value | None:
    if x.prim is bitcast:
        return bitcast(x.operands[0], dtype=dtype)
    return x if x.dtype == dtype else None


@clamp.decomposition
def _clamp_by_min_and_max(x: Value, *, low: Scalar, high: Scalar) -> Value:
    x = maximum(x, low) if low > lowest(x.dtype) else x
    return minimum(x, high) if high < highest(x.dtype) else x


@round_even.decomposition
def _round_by_floor(x: Value) -> Value:
    below = floor(x)
    fraction = x - below
    is_odd = below > 2 * floor(below * 0.5)
    return select((fraction > 0.5) | (equal(fraction, 0.5) & is_odd), below + 1, below)


@xor.simplifier
def _xor_twice(a: Value, b: Value) -> Value | None:
    return a.operands[0] if a.prim is xor and a.operands[1] is b else None


@abs_.simplifier
def _abs_of_unsigned(x: Value) -> Value | None:
    return x if x.dtype.kind == "u" else None
