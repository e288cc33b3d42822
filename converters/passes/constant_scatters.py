"""Turns scatters with constant indices into data movement, which a quantized model does on its integers."""

from collections.abc import Mapping

from converters.ir import Graph, Value, ops
from converters.ir.rewrite import rewrite_graph
from converters.ir.symbols import is_symbolic


def join_constant_scatters(graph: Graph) -> Graph:
    """Rewrites each as slices and concats, or where its indices are irregular, as a gather from a concat.

    %2 = scatter(%0, [1, 2], %1)    →    %2 = concat(%0[:1], %1, %0[3:])
    """

    def join(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is not ops.scatter or is_symbolic(op.shape):
            return None
        return ops.scatter_by_joining(*(new[x] for x in op.operands), **op.attrs)

    return rewrite_graph(graph, join) if any(op.prim is ops.scatter for op in graph.ops) else graph
