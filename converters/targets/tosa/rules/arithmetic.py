"""Float arithmetic and casts."""

import math

from converters.ir import Value, ops
from converters.ir.builder import uniform_value
from converters.ir.types import BOOL, I8, is_float
from converters.targets.tosa import native
from converters.targets.tosa.legality import LEGALITY, MAX_RANK


@LEGALITY.rule(ops.sqrt)
def _sqrt_by_rsqrt(op: Value) -> Value:
    return ops.in_float32(lambda x: ops.reciprocal(ops.rsqrt(x)), *op.operands)


@LEGALITY.rule(ops.divide)
def _divide_by_reciprocal(op: Value) -> Value | None:
    def formula(a: Value, b: Value) -> Value:
        return a * (b.operands[0] if b.prim is ops.reciprocal else ops.reciprocal(b))

    return ops.in_float32(formula, *op.operands) if is_float(op.dtype) else None


@LEGALITY.rule(ops.power)
def _power_in_its_domain(op: Value) -> Value:
    """Handles signs and special values around TOSA's pow, which is unpredictable outside a narrow domain."""
    x, y = op.operands
    size, exponent = abs(x), uniform_value(y)
    is_ordinary = (size > 0) & (size < math.inf) & (abs(y) < math.inf)
    ordinary = native.tosa_pow(ops.select(is_ordinary, size, 1), ops.select(abs(y) < math.inf, y, 1))
    limit = ops.exp(y * ops.log(size))  # Right for zeros, infinities and NaN, except where the answer is 1.
    if exponent is None or exponent == 0 or not math.isfinite(exponent):
        limit = ops.select(ops.equal(y, 0) | ops.equal(size, 1), 1, limit)
    magnitude = ops.select(is_ordinary, ordinary, limit)
    is_whole, is_even = ops.equal(ops.floor(y), y), ops.equal(ops.floor(y * 0.5) * 2, y)
    sign = ops.select(is_whole, ops.select(is_even, ops.full((), 1, op.dtype), -1), math.nan)
    return ops.select(x < 0, magnitude * sign, magnitude)


@LEGALITY.rule(ops.convert)
def _cast_with_floats(op: Value) -> Value | None:
    (x,) = op.operands
    if x.dtype == BOOL and is_float(op.dtype):
        return ops.select(x, ops.full((), 1, op.dtype), 0)
    if is_float(x.dtype) and op.dtype == BOOL:
        return ~ops.equal(x, 0)
    if is_float(x.dtype) and op.dtype.kind == "i" and not op.attrs["nearest"]:  # TOSA's cast rounds.
        return ops.convert(ops.truncate(x), dtype=op.dtype, nearest=True)
    return None


@LEGALITY.rule(ops.sign_bit)
def _sign_without_bits(op: Value) -> Value:
    return ops.sign_without_bits(*op.operands)


@LEGALITY.rule(ops.top_in_total_order)
def _top_without_bits(op: Value) -> Value:
    order = ops.sorting_network(op.operands, op.rank - 1, lambda a, b: ops.is_totally_below(b[0], a[0]))
    return order[..., : op.attrs["count"]]


@LEGALITY.rule(ops.equal)
def _equal_of_bool(op: Value) -> Value | None:
    a, b = op.operands
    return ~(a ^ b) if a.dtype == BOOL else None


@LEGALITY.rule(ops.argmax)
def _native_argmax(op: Value) -> Value | None:
    (x,) = op.operands
    if (x.dtype != I8 and not is_float(x.dtype)) or x.rank > MAX_RANK:
        return None
    return native.tosa_argmax(x, **op.attrs).reshape(op.shape)


@LEGALITY.rule(ops.round_to_bfloat16)
def _round_to_eight_bits(op: Value) -> Value:
    """Rounds without bitcasts, which TOSA lacks: finds the next lower power of two, and scales by it exactly.

    No step goes through a subnormal number, since TOSA may flush those to zero.
    """
    (x,) = op.operands
    is_large = abs(x) >= 2.0**64
    inward = ops.select(is_large, x * 2.0**-64, x)
    unit, inverse = (ops.full((1,) * x.rank, 2.0**n, x.dtype) for n in (-126, 126))
    for bit in (64, 64, 32, 16, 8, 4, 2, 1):
        is_above = abs(inward) >= unit * 2.0**bit
        unit, inverse = ops.select(is_above, unit * 2.0**bit, unit), ops.select(is_above, inverse * 2.0**-bit, inverse)
    rounded = ops.round_even(inward * inverse * 128) * 2.0**-7 * unit
    return ops.select(abs(x) < math.inf, ops.select(is_large, rounded * 2.0**64, rounded), x)
