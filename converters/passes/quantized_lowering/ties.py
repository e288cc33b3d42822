"""Lowers quantization with ties away from zero, since targets round ties to even."""

from collections.abc import Mapping

from converters.ir import Graph, Value, constant, ops
from converters.ir.rewrite import rewrite_graph


def _has_ties_away(op: Value) -> bool:
    return op.prim is ops.quantize and op.attrs["ties_away"]


def settle_ties(graph: Graph) -> Graph:
    """Rounds explicitly before each such quantize.

    quantize(%0, s, z, ties_away=True)    →    quantize(round_half_away(%0 / s), 1, z)
    """

    def settle(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if not _has_ties_away(op):
            return None
        x, scale, zero = (new[operand] for operand in op.operands)
        return ops.quantize(ops.round_half_away(x / scale), constant(1, x.dtype), zero)

    return rewrite_graph(graph, settle) if any(map(_has_ties_away, graph.ops)) else graph
