"""Folds arithmetic on shapes with open dimensions into formulas, as constant folding does for numbers."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from converters.ir.builder import DIMENSIONS, AnyPrimitive, constant
from converters.ir.graph import Value
from converters.ir.ops import elementwise, movement, reductions
from converters.ir.ops.composites import wrap_index
from converters.ir.symbols import (
    Dim,
    Size,
    guard_at_least,
    guard_greater,
    guard_max,
    guard_min,
    proved_at_least,
)
from converters.ir.types import Array, is_integer

_MOST_ELEMENTS = 64


class _Undecided(Exception):
    """The result depends on the sizes, so the op stays and is computed at run time."""


def known_sizes(value: Value) -> Array | None:
    """Returns the elements, as numbers or formulas, if they are known without data."""
    if value.prim is DIMENSIONS:
        return np.array(value.attrs["sizes"], object).reshape(value.shape)
    return value.array if value.is_constant else None


def _at_least(a: Dim, b: Dim) -> bool:
    if (holds := proved_at_least(a, b)) is None:
        raise _Undecided
    return holds


def _equal(a: Dim, b: Dim) -> bool:
    if a == b:
        return True
    if proved_at_least(a, b + 1) or proved_at_least(b, a + 1):
        return False
    raise _Undecided


def _toward_zero(a: Dim, b: Dim) -> Dim:
    return a // b if guard_at_least(a, 0) == guard_at_least(b, 0) else -(-a // b)


# A comparison that can't be proved stays in the graph. A choice between sizes is guarded, so shapes stay known.
_BY_ELEMENT: dict[AnyPrimitive, Callable[..., Any]] = {
    elementwise.abs_: lambda x: x if guard_at_least(x, 0) else -x,
    elementwise.add: operator.add,
    elementwise.divide: _toward_zero,
    elementwise.equal: _equal,
    elementwise.greater: lambda a, b: _at_least(a, b + 1),
    elementwise.greater_equal: _at_least,
    elementwise.maximum: guard_max,
    elementwise.minimum: guard_min,
    elementwise.multiply: operator.mul,
    elementwise.negate: operator.neg,
    elementwise.remainder: lambda a, b: a - _toward_zero(a, b) * b,
    elementwise.select: lambda condition, a, b: a if condition else b,
    elementwise.subtract: operator.sub,
    elementwise.convert: lambda x, dtype, nearest: x,
    elementwise.clamp: lambda x, low, high: guard_min(guard_max(x, low), high),
    wrap_index: lambda index, length: index + length if guard_greater(0, index) else index,
}


def _total(x: Array, kind: str, axes: tuple[int, ...]) -> Any:
    combiners = {"sum": operator.add, "product": operator.mul, "max": guard_max, "min": guard_min}
    if len(axes) < sum(size > 1 for size in x.shape):
        raise _Undecided
    return functools.reduce(combiners[kind], x.flat)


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
