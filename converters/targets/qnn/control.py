"""Removes control flow, which an HTP graph can't have."""

from collections.abc import Mapping

from converters.ir import Graph, Value, ops
from converters.ir.rewrite import inline_region, rewrite_graph
from converters.passes.unroll_loops import unroll_loops

_DEEPEST = 8


def _with_both_branches(graph: Graph) -> Graph:
    def flatten(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is not ops.if_:
            return None
        flag, *captures = (new[x] for x in op.operands)
        then, otherwise = (inline_region(region, captures) for region in op.regions)
        return ops.tuple_(*(ops.select(flag, a, b) for a, b in zip(then, otherwise, strict=True)))

    return rewrite_graph(graph, flatten)


def flatten_control_flow(graph: Graph) -> Graph:
    """Unrolls loops of a known length, and computes both branches of each conditional.

    %1 = if(%flag, tanh(%0), exp(%0))    →    %1 = select(%flag, tanh(%0), exp(%0))
    """
    for _ in range(_DEEPEST):
        before = sum(bool(op.regions) for op in graph.all_ops)
        graph = unroll_loops(_with_both_branches(graph)) if before else graph
        if sum(bool(op.regions) for op in graph.all_ops) in (0, before):
            break
    return graph
