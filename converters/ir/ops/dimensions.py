"""Arithmetic on shapes that hold open dimensions. It folds as that on constants does, to formulas."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from converters.ir.builder import DIMENSIONS, AnyPrimitive, constant
from converters.ir.graph import Value
from converters.ir.ops import elementwise, movement, reductions
from converters.ir.ops.composites import wrap_index
from converters.ir.symbols import Size
from converters.ir.types import Array, is_integer

_MOST_ELEMENTS = 64


class _Undecided(Exception):
    """Then the op stays, and is computed at run time."""


def known_sizes(value: Value) -> Array | None:
    """The elements, as numbers or formulas, if they are known without data."""
    if value.prim is DIMENSIONS:
        return np.array(value.attrs["sizes"], object).reshape(value.shape)
    return value.array if value.is_constant else None


def _at_least(a: Any, b: Any) -> bool:
    """Unlike `>=`, it assumes nothing."""
    if not isinstance(difference := a - b, Size):
        return bool(difference >= 0)
    if (holds := difference.is_surely_not_negative()) or (-difference - 1).is_surely_not_negative():
        return holds
    raise _Undecided


def _equal(a: Any, b: Any) -> bool:
    for larger, smaller in ((a, b), (b, a)):
        try:
            if _at_least(larger, smaller + 1):
                return False
        except _Undecided:
            pass
    if a != b:
        raise _Undecided
    return True


def _toward_zero(a: Any, b: Any) -> Any:
    return a // b if (a >= 0) == (b >= 0) else -(-a // b)


_BY_ELEMENT: dict[AnyPrimitive, Callable[..., Any]] = {
    elementwise.abs_: abs,
    elementwise.add: operator.add,
    elementwise.divide: _toward_zero,
    elementwise.equal: _equal,
    elementwise.greater: lambda a, b: _at_least(a, b + 1),
    elementwise.greater_equal: _at_least,
    elementwise.maximum: max,
    elementwise.minimum: min,
    elementwise.multiply: operator.mul,
    elementwise.negate: operator.neg,
    elementwise.remainder: lambda a, b: a - _toward_zero(a, b) * b,
    elementwise.select: lambda condition, a, b: a if condition else b,
    elementwise.subtract: operator.sub,
    elementwise.convert: lambda x, dtype, nearest: x,
    elementwise.clamp: lambda x, low, high: min(max(x, low), high),
    wrap_index: lambda index, length: index + length if index < 0 else index,
}


def _total(x: Array, kind: str, axes: tuple[int, ...]) -> Any:
    totals: dict[str, Callable[..., Any]] = {"sum": sum, "product": math.prod, "max": max, "min": min}
    if len(axes) < sum(size > 1 for size in x.shape):
        raise _Undecided
    return totals[kind](x.flat)


def _gathered(x: Array, indices: Array, axis: int) -> Any:
    if any(isinstance(index, Size) for index in indices.flat):
        raise _Undecided
    return np.take(x, indices.astype(int), axis, mode="clip")


_WHOLE: dict[AnyPrimitive, Callable[..., Any]] = {movement.gather: _gathered, reductions.reduce: _total}
_MOVING = movement.reshape, movement.transpose, movement.broadcast, movement.slice_, movement.reverse, movement.concat


def fold_sizes(op: Value) -> Value | None:
    arrays = [known_sizes(x) if isinstance(x.size, int) and x.size <= _MOST_ELEMENTS else None for x in op.operands]
    holds_sizes = op.dtype.kind == "b" and op.prim is not elementwise.convert
    holds_sizes |= is_integer(op.dtype) and op.dtype.itemsize >= 4
    if not holds_sizes or isinstance(op.size, Size) or op.size > _MOST_ELEMENTS or any(x is None for x in arrays):
        return None
    operands = [x.astype(object) for x in arrays if x is not None]
    try:
        if function := _BY_ELEMENT.get(op.prim):
            result = [function(*items, **op.attrs) for items in np.broadcast(*operands)]
        elif evaluate := _WHOLE.get(op.prim) or (op.prim.numpy if op.prim in _MOVING else None):
            result = list(np.asarray(evaluate(*operands, **op.attrs), object).flat)
        else:
            return None
    except _Undecided:
        return None
    return constant(result, op.dtype, op.shape)


DIMENSIONS.fold_users = fold_sizes
