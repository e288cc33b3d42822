"""Imports elementwise operators and reductions. Integer results match the specification's pseudocode bit for bit."""

import math
from collections.abc import Callable
from functools import partial

from converters.importers.mlir.walker import MlirNode
from converters.importers.tosa.ops.table import known_ints, tosa_op, zero_points
from converters.ir import Array, Value, constant, ops
from converters.ir.types import I8, I16, I32, Scalar, highest, is_float, is_integer, lowest, require

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{prim.name: prim for prim in (ops.abs_, ops.add, ops.ceil, ops.cos, ops.equal, ops.erf, ops.exp, ops.floor)},
    **{prim.name: prim for prim in (ops.greater, ops.greater_equal, ops.log, ops.reciprocal, ops.rsqrt)},
    **{prim.name: prim for prim in (ops.select, ops.sigmoid, ops.sin, ops.tanh)},
    **{
        f"{kind}_{prim.name}": prim
        for prim in (ops.and_, ops.not_, ops.or_, ops.xor)
        for kind in ("bitwise", "logical")
    },
    "clz": ops.count_leading_zeros,
    "intdiv": ops.divide,
    "logical_left_shift": ops.shift_left,
    "logical_right_shift": ops.shift_in_zeros,
    "pow": ops.power,
    "sub": ops.subtract,
}
for _name, _function in _FUNCTIONS.items():
    tosa_op(_name)(partial(lambda function, *operands: function(*operands), _function))


def _ignores_nan(x: Value, nan_mode: str) -> bool:
    require(nan_mode in ("PROPAGATE", "IGNORE"), f"nan_mode is {nan_mode}")
    return nan_mode == "IGNORE" and is_float(x.dtype)


def extreme_of(x: Value, reduction: Callable[[Value], Value], kind: ops.ReduceKind, nan_mode: str) -> Value:
    """Applies a maximum or minimum under `nan_mode`. With IGNORE, a result is NaN only if every element is."""
    if not _ignores_nan(x, nan_mode):
        return reduction(x)
    neutral = ops.identity_of(kind, x.dtype)
    has_number = ops.equal(reduction(ops.select(ops.is_nan(x), ops.full((), neutral, x.dtype), 0)), 0)
    return ops.select(has_number, reduction(ops.select(ops.is_nan(x), neutral, x)), math.nan)


@tosa_op("maximum", "minimum")
def extreme(a: Value, b: Value, *, nan_mode: str = "PROPAGATE", node: MlirNode) -> Value:
    result = (ops.maximum if node.operation.name == "tosa.maximum" else ops.minimum)(a, b)
    return ops.select(ops.is_nan(a), b, ops.select(ops.is_nan(b), a, result)) if _ignores_nan(a, nan_mode) else result


@tosa_op("clamp")
def clamp(x: Value, *, min_val: Scalar, max_val: Scalar, nan_mode: str = "PROPAGATE") -> Value:
    return ops.clip(ops.select(ops.is_nan(x), min_val, x) if _ignores_nan(x, nan_mode) else x, min_val, max_val)


@tosa_op("reduce_all", "reduce_any", "reduce_max", "reduce_min", "reduce_product", "reduce_sum")
def reduce(x: Value, *, axis: int, nan_mode: str = "PROPAGATE", node: MlirNode) -> Value:
    kinds: dict[str, ops.ReduceKind] = {"all": "min", "any": "max", **{kind: kind for kind in ops.UFUNCS}}
    kind = kinds[node.operation.name.removeprefix("tosa.reduce_")]
    return extreme_of(x, partial(ops.reduce, kind=kind, axes=[axis]), kind, nan_mode)


@tosa_op("argmax")
def argmax(x: Value, *, axis: int, nan_mode: str = "PROPAGATE", node: MlirNode) -> Value:
    if _ignores_nan(x, nan_mode):
        x = ops.equal(x, ops.max_(ops.select(ops.is_nan(x), -math.inf, x), [axis])).astype(I8)
    return ops.argmax(x, axis=axis).reshape(x.shape[:axis] + x.shape[axis + 1 :]).astype(node.dtype)


@tosa_op("arithmetic_right_shift")
def arithmetic_right_shift(x: Value, amount: Value, *, round: bool) -> Value:
    if not round:
        return x >> amount
    return (x >> amount) + ops.select(amount > 0, (x >> ops.maximum(amount - 1, 0)) & 1, 0)


@tosa_op("mul")
def mul(a: Value, b: Value, shift: Value, *, node: MlirNode) -> Value:
    (bits,) = known_ints(shift, "shift", 1)
    require(bits == 0 or (0 < bits < 64 and a.dtype == I32), f"it can't shift {a.dtype} by {bits}")
    return ops.multiply_shift(a, b, shift=bits) if bits else a.astype(node.dtype) * b.astype(node.dtype)


@tosa_op("negate")
def negate(x: Value, input_zero: Value, output_zero: Value) -> Value:
    if x.dtype not in (I8, I16):
        return -x
    return ops.clip(
        sum(zero_points(input_zero, output_zero)) - x.astype(I32), lowest(x.dtype), highest(x.dtype)
    ).astype(x.dtype)


@tosa_op("cast")
def cast(x: Value, *, input_unsigned: bool = False, node: MlirNode) -> Value:
    x = ops.as_unsigned(x) if input_unsigned else x
    return ops.convert(x, dtype=node.dtype, nearest=is_float(x.dtype) and is_integer(node.dtype))


@tosa_op("table")
def table(x: Value, entries: Value) -> Value:
    if x.dtype == I8:
        if entries.is_constant:
            return ops.table(x, entries=ops.Entries(entries.array))
        return ops.gather(entries, x.astype(I32) + 128, axis=0)
    require(x.dtype == I16 and entries.shape == (513,), f"a table of {entries.type} does not fit {x.dtype}")
    if entries.is_constant:
        return ops.interpolated_table(x, entries=ops.Entries(entries.array))
    return ops.interpolate_entries(x, entries)


@tosa_op("rescale")
def rescale(
    x: Value,
    multiplier: Value,
    shift: Value,
    input_zero: Value,
    output_zero: Value,
    *,
    scale32: bool,
    rounding_mode: str,
    per_channel: bool,
    input_unsigned: bool,
    output_unsigned: bool,
    node: MlirNode,
) -> Value:
    """Computes an unsigned input or output as a signed one, half its range lower. INEXACT_ROUND is single rounding."""

    def signed(value: Value, is_unsigned: bool) -> Value:
        return ops.flip_sign(ops.as_unsigned(value)) if is_unsigned else value

    require(rounding_mode in ("SINGLE_ROUND", "INEXACT_ROUND", "DOUBLE_ROUND"), f"rounding_mode is {rounding_mode}")
    require(multiplier.dtype == (I32 if scale32 else I16), f"its multiplier is {multiplier.dtype}")
    require(
        multiplier.shape == shift.shape == (x.shape[-1:] if per_channel else (1,)),
        "its multiplier or shift has the wrong length",
    )
    if shift.is_constant and multiplier.is_constant:
        require(
            2 <= shift.array.min() <= shift.array.max() <= 62 and multiplier.array.min() >= 0,
            "its multiplier is negative, or its shift is not from 2 to 62",
        )
    before, after = signed(input_zero, input_unsigned), signed(output_zero, output_unsigned)
    factors = (factor if per_channel else factor.reshape(()) for factor in (multiplier, shift))
    twice = rounding_mode == "DOUBLE_ROUND" and scale32
    scaled = ops.rescale(
        signed(x, input_unsigned), *factors, dtype=after.dtype, zeros=zero_points(before, after), twice=twice
    )
    return ops.bitcast(ops.flip_sign(scaled) if output_unsigned else scaled, dtype=node.dtype)


@tosa_op("const", "const_shape")
def const(*, values: Array) -> Value:
    return constant(values)
