"""Runs a graph in NumPy, at any stage. It is a debugging aid, never the reference for verification."""

from collections.abc import Callable, Mapping

import numpy as np

from converters.ir.graph import Graph, Value
from converters.ir.types import Array, TensorType, require


def evaluate(op: Value, operands: list[Array]) -> Array:
    return op.array if op.is_constant else op.prim.evaluate(op, operands)


def interpret(
    graph: Graph, inputs: Mapping[str, Array], evaluate: Callable[[Value, list[Array]], Array] = evaluate
) -> dict[str, Array]:
    arrays = {}
    for name, value in graph.inputs.items():
        arrays[value] = array = np.asarray(inputs[name])
        given = TensorType(array.dtype, array.shape)
        require(given == value.type, f'input "{name}" is {given}, not {value.type}')
    for op in graph.ops:
        arrays[op] = evaluate(op, [arrays[operand] for operand in op.operands])
        for operand in set(op.operands):
            if graph.users[operand][-1] is op and not graph.is_output(operand):
                del arrays[operand]
    return {name: np.array(arrays[value]) for name, value in graph.outputs.items()}
