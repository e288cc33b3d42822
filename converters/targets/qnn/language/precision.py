"""Avoids the HTP's coarsest kernels. Logits amplify their errors to several times that of float16 itself."""

from collections.abc import Mapping

from converters.ir import Graph, Value, ops
from converters.ir.rewrite import rewrite_graph
from converters.manifest.language import PAST
from converters.targets.qnn.halves import behind_barrier

_LEAST_EXPONENT = -20  # Its power is 0 in float16, and the HTP's Exp gives garbage far below it.
_MOST_KEYS = 16_383  # The HTP's Div gives 0 for any larger divisor.


def refine_kernels(graph: Graph) -> Graph:
    """Rewrites a legal graph, with ops that need no guard.

    A sigmoid or a GELU that is fused into the product before it has a table that is 20 dB coarser, so a barrier goes
    between. The HTP's softmax is 10 dB coarser than its parts, so it is written out, except in an encoder, where the
    scores are so many that it would be dear.
    """
    is_decoder = any(name.startswith(PAST) for name in graph.inputs)

    def refine(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim in (ops.sigmoid, ops.gelu):
            return op.with_operands(behind_barrier(new[op.operands[0]]))
        if not (is_decoder and op.prim is ops.softmax and op.attrs["axes"] == (op.rank - 1,)):
            return None
        x, axes = new[op.operands[0]], op.attrs["axes"]
        powers = ops.exp(ops.maximum(x - ops.max_(x, axes), _LEAST_EXPONENT))
        return powers / ops.sum_(powers, axes) if op.static_shape[-1] <= _MOST_KEYS else None

    return rewrite_graph(graph, refine)
