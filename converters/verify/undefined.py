"""Finds where a sample makes a model's result undefined, as by an overflow or a division by zero."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from converters.ir import Array, Graph, Origin, Value, ops
from converters.ir.interpreter import evaluate, interpret
from converters.ir.types import F16, F64, I32, highest, is_float, is_integer, lowest
from converters.verify.coverage import EndlessLoop, LoopBudget

_LARGEST_HALF = float(np.finfo(F16).max)
_MASK = 1e8  # What is larger was meant as "minus infinity", and is no loss.


class Undefined(NamedTuple):
    origin: Origin
    what: str
    overflows_half: bool = False


def _what_is_undefined(op: Value, operands: list[Array]) -> str | None:
    if not is_integer(op.dtype):
        return None
    if op.prim is ops.convert and is_float(operands[0].dtype):
        x = operands[0].astype(F64)
        is_inside = (x > lowest(op.dtype) - 1.0) & (x < highest(op.dtype) + 1.0)
        return None if is_inside.all() else f"it casts a float that {op.dtype} can't hold"
    if op.prim in (ops.divide, ops.remainder) and not operands[1].all():
        return "it divides an integer by zero"
    if op.prim in (ops.add, ops.subtract, ops.multiply) and op.dtype == I32:
        assert op.prim.numpy
        exact = np.asarray(op.prim.numpy(*(x.astype(F64) for x in operands)))
        return "it overflows int32" if (np.abs(exact) > highest(I32)).any() else None
    return None


def _overflows_half(op: Value, operands: list[Array], result: Array, in_half: bool) -> bool:
    if not is_float(op.dtype) or not operands:
        return False
    if op.dtype == F16:
        return bool(np.isinf(result).any()) and all(np.isfinite(x).all() for x in operands)
    if not in_half:
        return False
    is_masked = any((np.abs(x) > _MASK).any() for x in operands if is_float(x.dtype))
    return not is_masked and bool((np.isfinite(result) & (np.abs(result) > _LARGEST_HALF)).any())


def _results_of_nodes(graph: Graph) -> Iterator[Value]:
    """Yields the values that the source has too. An overflow inside a node is the conversion's fault."""
    for op in graph.ops:
        if graph.is_output(op) or any(user.origins != op.origins for user in graph.users[op]):
            yield op
        yield from (x for region in op.regions for x in _results_of_nodes(region))


def first_undefined(graph: Graph, inputs: Mapping[str, Array], in_half: bool) -> Undefined | None:
    """Returns the first node with an undefined result. `in_half` says that the engine holds floats in float16."""
    found: list[Undefined] = []
    visible = set(_results_of_nodes(graph))

    def checked(op: Value, operands: list[Array]) -> Array:
        result = evaluate(op, operands)
        if not found and op.origins:
            if what := _what_is_undefined(op, operands):
                found.append(Undefined(op.origins[0], what))
            elif op in visible and _overflows_half(op, operands, result, in_half):
                found.append(Undefined(op.origins[0], "it exceeds 65504, the largest float16", overflows_half=True))
        return result

    with suppress(EndlessLoop), np.errstate(all="ignore"):
        interpret(graph, inputs, checked, LoopBudget(graph).spend)
    return found[0] if found else None
