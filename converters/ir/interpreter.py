"""Runs a graph in NumPy, at any stage. It is a debugging aid, never the reference for verification."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from converters.ir.graph import Graph, Value
from converters.ir.ops.control import get_result, if_, while_
from converters.ir.types import Array, TensorType, require

Evaluate = Callable[[Value, list[Array]], Array]


def evaluate(op: Value, operands: list[Array]) -> Array:
    return op.array if op.is_constant else op.prim.evaluate(op, operands)


def _run_loop(op: Value, operands: Sequence[Array], evaluate: Evaluate) -> list[Array]:
    condition, body = op.regions
    state, captures = list(operands[: len(body.outputs)]), operands[len(body.outputs) :]
    while _run(condition, [*state, *captures], evaluate)[0]:
        state = _run(body, [*state, *captures], evaluate)
    return state


def _run(graph: Graph, arguments: Sequence[Array], evaluate: Evaluate) -> list[Array]:
    known: dict[Value, Any] = dict(zip(graph.inputs.values(), arguments, strict=True))  # A tuple is a list.
    for op in graph.ops:
        operands = [known[x] for x in op.operands]
        if op.prim is while_:
            known[op] = _run_loop(op, operands, evaluate)
        elif op.prim is if_:
            known[op] = _run(op.regions[0 if operands[0] else 1], operands[1:], evaluate)
        elif op.prim is get_result:
            known[op] = operands[0][op.attrs["number"]]
        else:
            known[op] = evaluate(op, operands)
        for x in set(op.operands):
            if graph.users[x][-1] is op and not graph.is_output(x):
                del known[x]
    return [known[x] for x in graph.outputs.values()]


def interpret(graph: Graph, inputs: Mapping[str, Array], evaluate: Evaluate = evaluate) -> dict[str, Array]:
    arguments = [np.asarray(inputs[name]) for name in graph.inputs]
    for (name, value), array in zip(graph.inputs.items(), arguments, strict=True):
        given = TensorType(array.dtype, array.shape)
        require(given == value.type, f'input "{name}" is {given}, not {value.type}')
    return dict(zip(graph.outputs, map(np.array, _run(graph, arguments, evaluate)), strict=True))
