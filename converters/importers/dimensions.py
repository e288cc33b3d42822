"""Evaluates symbolic dimensions that are formulas of others, such as `2*batch` or `past + 1`."""

import ast
import operator
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

_LONGEST = 200
_OPERATORS: dict[Any, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": max,
    "min": min,
}


def _evaluated(node: ast.expr, look_up: Callable[[str], int]) -> int:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.Name(id=name):
            return look_up(name)
        case ast.BinOp(left=a, op=op, right=b):
            return _OPERATORS[type(op)](_evaluated(a, look_up), _evaluated(b, look_up))
        case ast.Call(func=ast.Name(id=name), args=[a, b]):
            return _OPERATORS[name](_evaluated(a, look_up), _evaluated(b, look_up))
    raise ValueError("not a formula")


def _formula(dim: str, look_up: Callable[[str], int]) -> int | None:
    if len(dim) > _LONGEST or re.search(r"\w-\w", dim):  # `batch-size` is a name.
        return None
    try:
        return _evaluated(ast.parse(dim, mode="eval").body, look_up)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return None


def formula_at(dim: str, sizes: Mapping[str, int]) -> int | None:
    return _formula(dim, sizes.__getitem__)


def size_of(dim: str, sizes: Mapping[str, int]) -> int | None:
    size = sizes[dim] if dim in sizes else formula_at(dim, sizes) if variables_of(dim) != [dim] else None
    return size if size is not None and size > 0 else None


def variables_of(dim: str) -> list[str]:
    """Returns the names in a formula. Text that is not a formula is one name."""
    names: dict[str, int] = {}
    is_formula = _formula(dim, lambda name: names.setdefault(name, 1 << 20)) is not None
    return list(names) if is_formula and names else [dim]


def with_totals(sizes: Mapping[str, int], bounds: Mapping[str, int]) -> dict[str, int]:
    """Makes total_X the sum of past_X and X. Decoders run only with such sizes, though their files don't state it."""
    fitting = dict(sizes)
    for name in (name for name in sizes if {f"past_{name}", f"total_{name}"} <= sizes.keys()):
        total = min(sizes[f"past_{name}"] + sizes[name], bounds.get(f"total_{name}", sys.maxsize))
        added = min(sizes[name], total)
        fitting |= {name: added, f"past_{name}": total - added, f"total_{name}": total}
    return fitting
