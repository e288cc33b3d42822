"""Rewrites other integer types in terms of int32, the only one that TOSA computes in."""

from converters.ir import Trait, Value, ops
from converters.ir.types import BOOL, F32, I8, I32, I64, U8, U32, highest, is_float, is_integer, lowest, signless
from converters.targets.tosa.legality import LEGALITY, has_zero_point_too_wide, operand_type

_KEEP_THEIR_TYPES = {
    ops.convert,
    ops.bitcast,
    ops.flip_sign,
    ops.dequantize,
    ops.rescale,
    ops.table,
    ops.count_leading_zeros,
}


@LEGALITY.rule(ops.convert)
def _cast_from_unsigned(op: Value) -> Value | None:
    (x,) = op.operands
    if x.dtype.kind != "u":
        return None
    if x.dtype == U32 and is_float(op.dtype):
        return (ops.as_signed(x >> 16).astype(F32) * 65536 + ops.as_signed(x & 0xFFFF).astype(F32)).astype(op.dtype)
    if op.dtype == BOOL or (is_integer(op.dtype) and op.dtype.itemsize <= x.dtype.itemsize):
        return ops.as_signed(x).astype(op.dtype)
    return (ops.as_signed(x).astype(I32) & highest(x.dtype)).astype(op.dtype)


@LEGALITY.rule(ops.convert)
def _cast_to_unsigned(op: Value) -> Value | None:
    (x,) = op.operands
    if op.dtype.kind != "u":
        return None
    if is_float(x.dtype) and op.dtype == U32:
        x = ops.relu(x.astype(F32))
        low, high = (op.with_operands(part, dtype=I32) for part in (x, x - 2.0**31))
        x = ops.select(x >= 2.0**31, high | -(2**31), low)
    elif is_float(x.dtype):
        x = op.with_operands(ops.clip(x.astype(F32), 0, highest(op.dtype)), dtype=I32)
    return ops.bitcast(x.astype(signless(op.dtype)), dtype=op.dtype)


@LEGALITY.rule(ops.add, ops.subtract)
def _wrapping_uint32(op: Value) -> Value | None:
    """Computes the top bit apart from the other 31, since signed overflow is unpredictable in TOSA."""
    if op.dtype != U32:
        return None
    (a, b), top, rest = map(ops.as_signed, op.operands), -(2**31), 2**31 - 1
    if op.prim is ops.add:
        return ops.bitcast(((a | top) + (b & rest)) ^ (~(a ^ b) & top), dtype=U32)
    return ops.bitcast(((a & rest) - (b & rest)) ^ ((a ^ b) & top), dtype=U32)


@LEGALITY.rule(ops.negate)
def _negate_uint32(op: Value) -> Value | None:
    return 0 - op.operands[0] if op.dtype == U32 else None


@LEGALITY.rule(ops.multiply, ops.equal)
def _same_for_uint32_bits(op: Value) -> Value | None:
    if operand_type(op) != U32:
        return None
    result = op.with_operands(*map(ops.as_signed, op.operands))
    return result if op.dtype == BOOL else ops.bitcast(result, dtype=U32)


@LEGALITY.rule(ops.greater, ops.greater_equal, ops.maximum, ops.minimum, ops.argmax, ops.pool)
def _order_of_unsigned(op: Value) -> Value | None:
    native_type = U8 if op.prim in (ops.argmax, ops.pool) else U32
    if operand_type(op) != native_type or op.attrs.get("kind", "max") != "max":
        return None
    result = op.with_operands(*map(ops.flip_sign, op.operands))
    return ops.flip_sign(result) if op.dtype == native_type else result


@LEGALITY.rule(ops.divide)
def _divide_uint32(op: Value) -> Value | None:
    """Divides half the dividend, which fits int32, and doubles the quotient. That falls short by at most one."""
    if op.dtype != U32:
        return None
    a, b = op.operands
    estimate = ops.select(
        ops.as_signed(b) < 0, 0, ops.bitcast(ops.as_signed(a >> 1) / ops.as_signed(b), dtype=U32) << 1
    )
    return estimate + (a - estimate * b >= b).astype(U32)


@LEGALITY.rule(ops.rescale)
def _plainer_rescale(op: Value) -> Value | None:
    """Fits a rescale to TOSA's, in which only int8 has zero points and factors vary only along the last axis."""
    (x, *factors), (before, after) = op.operands, op.attrs["zeros"]
    if has_zero_point_too_wide(op):
        x, before = (x, before) if x.dtype in (I8, I64) else (x.astype(I32) - before, 0)
        scaled = op.with_operands(x, *factors, dtype=I32, zeros=(before, 0)) + after
        return ops.clip(scaled, lowest(op.dtype), highest(op.dtype)).astype(op.dtype)
    if not all(factor.is_constant for factor in factors) or op.rank == 1:
        return None
    whole = (ops.broadcast(operand, shape=op.static_shape).reshape((-1,)) for operand in op.operands)
    return op.with_operands(*whole).reshape(op.shape)


@LEGALITY.rule()
def _compute_in_int32(op: Value) -> Value | None:
    dtype = operand_type(op)
    computes = Trait.ELEMENTWISE in op.prim.traits or op.prim in (ops.reduce, ops.concat)
    if not computes or op.prim in _KEEP_THEIR_TYPES or not is_integer(dtype) or dtype.itemsize >= 4:
        return None
    return op.with_operands(*(x.astype(I32) if x.dtype == dtype else x for x in op.operands)).astype(op.dtype)
