"""Helpers with which importers read the operands and attributes that decide a shape or an axis."""

from collections.abc import Sequence
from typing import Any

from converters.diagnostics import Code, NodeError
from converters.ir import Array, Value, ops
from converters.ir.symbols import (
    Dim,
    Size,
    static,
)
from converters.ir.types import require


def known(value: Value, what: str) -> Array:
    """The data of an operand that decides a shape or an axis."""
    if (data := ops.known_sizes(value)) is None:
        hint = "Make it a constant (for an input, with the option fixed_inputs), or compute it from input shapes alone."
        raise NodeError(f"its {what} must be known at conversion time", hint, Code.DYNAMIC_OPERAND)
    return data


def known_number(value: Value, what: str) -> Any:
    require(value.size == 1, f"its {what} has the shape {list(value.shape)}, and must be one number")
    return known(value, what).item()


def dims(value: Value | Sequence[int], what: str) -> list[Dim]:
    """A list that is an attribute in old opsets and an input in new ones. Its sizes may be open."""
    listed = known(value, what).reshape(-1) if isinstance(value, Value) else value
    return [n if isinstance(n, Size) else int(n) for n in listed]


def ints(value: Value | Sequence[int], what: str) -> list[int]:
    return list(map(static, dims(value, what)))


def either(operand: Value | None, attribute: Sequence[int] | None, what: str) -> list[int] | None:
    given = attribute if operand is None else operand
    return None if given is None else ints(given, what)


def axis_in(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_in(axes: Sequence[int], rank: int) -> list[int]:
    return [axis_in(axis, rank) for axis in axes]


def one_of(name: str, given: Any, *choices: Any) -> None:
    require(given in choices, f"{name}={given} is not one of {', '.join(map(str, choices))}")
