"""Reads the operands and attributes that decide a shape or an axis."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from converters.diagnostics import Code, NodeError
from converters.ir import Array, Value, constant, ops
from converters.ir.builder import DIMENSIONS, OPAQUE, PARAMETER
from converters.ir.graph import in_order
from converters.ir.symbols import (
    LARGEST,
    Dim,
    NeedsStaticShape,
    Size,
    guard_at_least,
    guard_greater,
    static,
)
from converters.ir.types import I32, highest, require


def known(value: Value, what: str) -> Array:
    """Returns the data of an operand that decides a shape or an axis. Its elements may be open sizes."""
    if (data := ops.known_sizes(value)) is not None:
        return data
    sources = in_order([value])
    if not any(x.prim in (PARAMETER, OPAQUE) for x in sources):  # It would fold if its sizes were numbers.
        for size in (n for x in sources for n in (*x.shape, *(x.attrs["sizes"] if x.prim is DIMENSIONS else ()))):
            if isinstance(size, Size):
                raise NeedsStaticShape(size)
    hint = "Make it a constant (for an input, with the option fixed_inputs), or compute it from input shapes alone."
    raise NodeError(f"its {what} must be known at conversion time", hint, Code.DYNAMIC_OPERAND)


def on_sizes(function: Callable[[Dim, Dim], Dim], a: Value, b: Value) -> Value | None:
    """Applies `function` elementwise if both operands are known and one holds open sizes. Otherwise returns None."""
    first, second = ops.known_sizes(a), ops.known_sizes(b)
    if first is None or second is None or DIMENSIONS not in (a.prim, b.prim):
        return None
    pairs = np.broadcast(first.astype(object), second.astype(object))
    return constant([function(*pair) for pair in pairs], a.dtype, pairs.shape)


def floor_divide(a: Dim, b: Dim) -> Dim:
    """Returns `a // b`, as the formula with the tightest bounds, since those decide how much is padded.

    `(-n) // 4` would be `floordiv(3*n, 4) - n`. This gives `-floordiv(n + 3, 4)`.
    """
    require(b != 0, "it divides a size by zero")
    if isinstance(a, Size) and isinstance(b, int) and b > 0 and all(n < 0 for x, n in a.terms.items() if x and n % b):
        return -((b - 1 - a) // b)
    return a // b


def floor_remainder(a: Dim, b: Dim) -> Dim:
    return a - floor_divide(a, b) * b


def known_number(value: Value, what: str) -> Any:
    require(value.size == 1, f"its {what} has the shape {list(value.shape)}, and must be one number")
    return known(value, what).item()


def dims(value: Value | Sequence[int], what: str) -> list[Dim]:
    """Reads a list of sizes, which may be open, from an operand or an attribute."""
    listed = known(value, what).reshape(-1) if isinstance(value, Value) else value
    return [n if isinstance(n, Size) else int(n) for n in listed]


def ints(value: Value | Sequence[int], what: str) -> list[int]:
    return list(map(static, dims(value, what)))


def dim_pairs(value: Value, what: str) -> list[tuple[Dim, Dim]]:
    """Reads the rows of an [n, 2] operand, such as paddings."""
    flat = dims(value, what)
    return list(zip(flat[::2], flat[1::2], strict=True))


def clamped_start(start: Value, last: Dim) -> Value:
    """Clamps a run-time start index to the range from 0 to `last`, as int32."""
    require(guard_at_least(last, 0), "its slice is larger than its operand")
    if isinstance(last, Size):
        return ops.minimum(clamped_start(start, LARGEST), last)
    return ops.clip(start, 0, min(last, highest(start.dtype))).astype(I32)


def unit_axes(x: Value) -> list[int]:
    """Returns the axes of length 1. An open axis gets the constraint that it is always 1, or never."""
    return [axis for axis, size in enumerate(x.shape) if guard_greater(size, 0) and guard_greater(2, size)]


def either(operand: Value | None, attribute: Sequence[int] | None, what: str) -> list[int] | None:
    """Reads a list that is an attribute in old opsets and an input in new ones."""
    given = attribute if operand is None else operand
    return None if given is None else ints(given, what)


def axis_in(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_in(axes: Sequence[int], rank: int) -> list[int]:
    return [axis_in(axis, rank) for axis in axes]


def one_of(name: str, given: Any, *choices: Any) -> None:
    require(given in choices, f"{name}={given} is not one of {', '.join(map(str, choices))}")
