"""Writes grid samples out as gathers, for the passes and checks that must see their arithmetic."""

from collections.abc import Mapping

from converters.ir import Graph, Value, ops
from converters.ir.rewrite import rewrite_graph


def expand_grid_samples(graph: Graph) -> Graph:
    def expand(op: Value, new: Mapping[Value, Value]) -> Value | None:
        decompose = op.prim.decompose if op.prim is ops.grid_sample else None
        return decompose(*(new[x] for x in op.operands), **op.attrs) if decompose else None

    is_needed = any(op.prim is ops.grid_sample for op in graph.all_ops)
    return rewrite_graph(graph, expand, regions=expand_grid_samples) if is_needed else graph
