"""Imports the operators that run subgraphs."""

from collections.abc import Sequence
from functools import partial

from converters.importers.tflite.node import Node, any_op
from converters.ir import Value, ops
from converters.ir.types import require


@any_op("IF")
def if_(
    condition: Value, *arguments: Value, then_subgraph_index: int = 0, else_subgraph_index: int = 0, node: Node
) -> list[Value]:
    then, otherwise = (partial(node.call, index, arguments) for index in (then_subgraph_index, else_subgraph_index))
    return ops.conditional(condition.reshape(()), then, otherwise)


@any_op("WHILE")
def while_(*first: Value, cond_subgraph_index: int = 0, body_subgraph_index: int = 0, node: Node) -> list[Value]:
    def goes_on(state: Sequence[Value]) -> Value:
        results = node.call(cond_subgraph_index, state)
        require(len(results) == 1, "its condition does not give one value")
        return results[0].reshape(())

    return ops.while_loop(first, goes_on, partial(node.call, body_subgraph_index))


@any_op("STABLEHLO_COMPOSITE")
def composite(*operands: Value, decomposition_subgraph_index: int = 0, node: Node, **_: object) -> list[Value]:
    return node.call(decomposition_subgraph_index, operands)
