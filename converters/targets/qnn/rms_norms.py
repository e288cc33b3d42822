"""Hands an RMS norm to the HTP whole. Its kernel is right over all of float16's range, so it needs no guard."""

from collections.abc import Mapping

from converters.ir import Graph, Value, ops
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.types import F32
from converters.targets.onnx.native_node import native_node
from converters.targets.qnn.dense_layers import with_channel_constant

_LEAST_EPSILON = 1e-12  # With none, a row of zeros would be divided by zero.


def _is_taken(op: Value) -> bool:
    if op.prim is not ops.rms_norm or op.dtype != F32 or op.operands[0].prim is ops.dequantize:
        return False
    # The compiler gets some norms of each head wrong, where a reshape has split a product's last axis.
    (x,) = op.operands
    is_of_heads = op.rank > 3 or (x.prim is ops.reshape and x.operands[0].shape[-1] != x.shape[-1])
    return (
        op.rank > 1 and not is_of_heads and op.attrs["axes"] == (op.rank - 1,) and op.attrs["epsilon"] >= _LEAST_EPSILON
    )


def keep_rms_norms_whole(graph: Graph) -> Graph:
    def keep(op: Value, new: Mapping[Value, Value]) -> Value | None:
        norm, gain = (op.prim is ops.multiply and with_channel_constant(op)) or (op, None)
        if not _is_taken(norm) or not (norm is op or graph.has_one_use(norm)):
            return None
        absorb(norm)
        gain = ops.broadcast_to(ops.full((1,), 1, F32) if gain is None else gain, op.shape[-1:])
        x, epsilon = new[norm.operands[0]], float(norm.attrs["epsilon"])
        return native_node("SimplifiedLayerNormalization", op.type, x, gain, axis=-1, epsilon=epsilon)

    return rewrite_graph(graph, keep)
