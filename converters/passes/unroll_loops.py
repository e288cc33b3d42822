"""Writes out short loops whose number of iterations is known, for targets where a loop costs an extension."""

from collections.abc import Mapping, Sequence

from converters.ir import Graph, Value, ops
from converters.ir.builder import uniform_value
from converters.ir.rewrite import rewrite_graph

_MOST_OPS = 5000  # In one unrolled loop.


def _unrolled(operands: Sequence[Value], most_iterations: int) -> list[Value] | None:
    condition, state, following = ops.parts_of(operands)
    now = [x.operands[0] for x in state]
    for _ in range(most_iterations + 1):
        replacements = dict(zip(state, now, strict=True))
        goes_on = uniform_value(ops.substituted([condition], replacements)[0])
        if not goes_on:
            return None if goes_on is None else now
        now = ops.substituted(following, replacements)
    return None


def unroll_loops(graph: Graph) -> Graph:
    scopes = ops.Scopes(graph)
    results: dict[Value, list[Value]] = {}
    sizes: dict[Value, int] = {}

    def unroll(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is ops.final and op.operands[0] in results:
            return results[op.operands[0]][int(op.attrs["number"])]
        if op.prim is ops.while_:
            body = [inner for inner in graph.ops if op.attrs["loop"] in scopes.of(inner)]
            # Copies of an inner loop would share its number.
            if all(inner in results for inner in body if inner.prim is ops.while_):
                size = sum(sizes.get(inner, 1) for inner in body)
                if (unrolled := _unrolled([new[x] for x in op.operands], _MOST_OPS // size)) is not None:
                    results[op], sizes[op] = unrolled, _MOST_OPS // 10
        return None

    return rewrite_graph(graph, unroll) if len(scopes.outermost) < len(graph.ops) else graph
