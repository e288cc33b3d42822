"""Unrolls short loops with a known trip count, for targets where a loop needs an extension."""

from collections.abc import Mapping, Sequence

from converters.ir import Graph, Value, ops
from converters.ir.builder import uniform_value
from converters.ir.rewrite import inline_region, rewrite_graph

_MOST_OPS = 5000  # In one unrolled loop.


def _unrolled(operands: Sequence[Value], condition: Graph, body: Graph) -> Value | None:
    state, captures = ops.state_and_captures(operands, body)
    size = sum(not op.is_constant for region in (condition, body) for op in region.all_ops)
    for _ in range(_MOST_OPS // max(size, 1) + 1):
        goes_on = uniform_value(inline_region(condition, [*state, *captures])[0])
        if not goes_on:
            return None if goes_on is None else ops.tuple_(*state)
        state = inline_region(body, [*state, *captures])
    return None


def unroll_loops(graph: Graph) -> Graph:
    """Unrolls each loop whose condition folds to a constant at every iteration.

    i, x = 0, %in0                  %0 = tanh(%in0)
    while i < 2:               →    %1 = tanh(%0)
        i, x = i + 1, tanh(x)
    """

    def unroll(op: Value, new: Mapping[Value, Value]) -> Value | None:
        return _unrolled([new[x] for x in op.operands], *op.regions) if op.prim is ops.while_ else None

    return rewrite_graph(graph, unroll) if graph.has_regions else graph
