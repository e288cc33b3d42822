"""Writes bit operations as arithmetic, which is all that the HTP has for int32."""

import numpy as np

from converters.ir import Value, constant, ops
from converters.ir.builder import uniform_value
from converters.ir.types import I32

_POWERS = 2 ** np.arange(31, dtype=I32)


def floor_quotient(x: Value, divisor: Value | int) -> Value:
    """Divides by a positive divisor, rounding toward minus infinity."""
    quotient = x / divisor
    return quotient - (x - quotient * divisor < 0).astype(I32)


def floor_remainder(x: Value, divisor: Value | int) -> Value:
    rest = x - x / divisor * divisor
    return ops.select(rest < 0, rest + divisor, rest)


def _power_of_two(exponent: Value) -> Value:
    return ops.gather(constant(_POWERS), exponent, axis=0)


def shift_left(op: Value) -> Value:
    x, amount = op.operands
    return x * _power_of_two(amount)


def shift_right(op: Value) -> Value:
    x, amount = op.operands
    return ops.select(amount > 30, -(x < 0).astype(I32), floor_quotient(x, _power_of_two(amount)))


def _bits(x: Value) -> Value:
    """Returns the 31 bits below the sign, as booleans of shape [elements, 31]."""
    return floor_remainder(floor_quotient(x.reshape((-1, 1)), constant(_POWERS[None])), 2) > 0


def bitwise(op: Value) -> Value | None:
    if op.dtype != I32:
        return None
    if op.prim is ops.not_:
        return -1 - op.operands[0]
    mask = uniform_value(op.operands[1]) if op.prim is ops.and_ and op.operands[0].shape == op.shape else None
    if mask is not None and int(mask) + 1 in _POWERS:
        return floor_remainder(op.operands[0], int(mask) + 1)
    a, b = (ops.broadcast_to(x, op.shape) for x in op.operands)
    size = ops.sum_(ops.select(op.with_operands(_bits(a), _bits(b)), constant(_POWERS[None]), 0), [1]).reshape(op.shape)
    return ops.select(op.with_operands(a < 0, b < 0), size - _POWERS[-1].item() - _POWERS[-1].item(), size)
