"""Runs a graph in NumPy, at any stage. It is a debugging aid, never the reference for verification."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from converters.ir.graph import Graph, Value
from converters.ir.ops.control import get_result, if_, while_
from converters.ir.types import Array, TensorType, require

Evaluate = Callable[[Value, list[Array]], Array]
Enter = Callable[[Value, int], None]  # Called with a loop or a conditional and a region's index, as that region starts.


def evaluate(op: Value, operands: list[Array]) -> Array:
    return op.array if op.is_constant else op.prim.evaluate(op, operands)


@dataclass(frozen=True)
class _Interpreter:
    evaluate: Evaluate
    enter: Enter | None

    def region(self, op: Value, number: int, arguments: Sequence[Array]) -> list[Array]:
        if self.enter:
            self.enter(op, number)
        return self.graph(op.regions[number], arguments)

    def loop(self, op: Value, operands: Sequence[Array]) -> list[Array]:
        count = len(op.regions[1].outputs)
        state, captures = list(operands[:count]), operands[count:]
        while self.region(op, 0, [*state, *captures])[0]:
            state = self.region(op, 1, [*state, *captures])
        return state

    def graph(self, graph: Graph, arguments: Sequence[Array]) -> list[Array]:
        known: dict[Value, Any] = dict(zip(graph.inputs.values(), arguments, strict=True))  # A tuple is a list.
        for op in graph.ops:
            operands = [known[x] for x in op.operands]
            if op.prim is while_:
                known[op] = self.loop(op, operands)
            elif op.prim is if_:
                known[op] = self.region(op, 0 if operands[0] else 1, operands[1:])
            elif op.prim is get_result:
                known[op] = operands[0][op.attrs["number"]]
            else:
                known[op] = self.evaluate(op, operands)
            for x in set(op.operands):
                if graph.users[x][-1] is op and not graph.is_output(x):
                    del known[x]
        return [known[x] for x in graph.outputs.values()]


def interpret(
    graph: Graph, inputs: Mapping[str, Array], evaluate: Evaluate = evaluate, enter: Enter | None = None
) -> dict[str, Array]:
    arguments = [np.asarray(inputs[name]) for name in graph.inputs]
    for (name, value), array in zip(graph.inputs.items(), arguments, strict=True):
        given = TensorType(array.dtype, array.shape)
        require(given == value.type, f'input "{name}" is {given}, not {value.type}')
    results = _Interpreter(evaluate, enter).graph(graph, arguments)
    return dict(zip(graph.outputs, map(np.array, results), strict=True))
