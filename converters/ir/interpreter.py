"""Runs a graph in NumPy, at any stage. It is a debugging aid, never the reference for verification."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping

import numpy as np

from converters.ir.graph import Graph, Value
from converters.ir.ops.control import Scopes, final, parts_of, while_
from converters.ir.types import Array, TensorType, require

Evaluate = Callable[[Value, list[Array]], Array]


def evaluate(op: Value, operands: list[Array]) -> Array:
    return op.array if op.is_constant else op.prim.evaluate(op, operands)


class _Interpreter:
    def __init__(self, graph: Graph, evaluate: Evaluate) -> None:
        self.scopes, self._evaluate = Scopes(graph), evaluate
        self._final_states: dict[Value, list[Array]] = {}

    def run(self, ops: Iterable[Value], arrays: MutableMapping[Value, Array], running: frozenset[int]) -> None:
        for op in ops:
            if op.prim is while_:
                self._final_states[op] = self._loop(op, arrays, running | {op.attrs["loop"]})
                arrays[op] = np.asarray(False)
            elif op.prim is final:
                arrays[op] = self._final_states[op.operands[0]][op.attrs["number"]]
            else:
                arrays[op] = self._evaluate(op, [arrays[operand] for operand in op.operands])

    def _loop(self, op: Value, arrays: MutableMapping[Value, Array], running: frozenset[int]) -> list[Array]:
        condition, state, following = parts_of(op.operands)
        now = [arrays[x.operands[0]] for x in state]
        while True:
            inner = ChainMap(dict(zip(state, now, strict=True)), arrays)
            self.run(self.scopes.block([condition], inner, running), inner, running)
            if not inner[condition]:
                return now
            self.run(self.scopes.block(following, inner, running), inner, running)
            now = [inner[x] for x in following]


def interpret(graph: Graph, inputs: Mapping[str, Array], evaluate: Evaluate = evaluate) -> dict[str, Array]:
    arrays, interpreter = {}, _Interpreter(graph, evaluate)
    for name, value in graph.inputs.items():
        arrays[value] = array = np.asarray(inputs[name])
        given = TensorType(array.dtype, array.shape)
        require(given == value.type, f'input "{name}" is {given}, not {value.type}')
    for op in interpreter.scopes.outermost:
        interpreter.run([op], arrays, frozenset())
        for operand in set(op.operands) & arrays.keys():
            users = graph.users[operand]
            if users[-1] is op and not graph.is_output(operand) and not any(map(interpreter.scopes.of, users)):
                del arrays[operand]
    return {name: np.array(arrays[value]) for name, value in graph.outputs.items()}
