"""Merges the query, key and value matmuls of an attention into one, where they share an input."""

from converters.ir import Graph, ops
from converters.ir.types import is_float
from converters.passes.merge_layers import DenseLayer, merge_layers
from converters.targets.adreno.fuse_attention import fused_attention
from converters.targets.adreno.storage import LANES


def _is_plain(layer: DenseLayer) -> bool:
    if (product := layer.product).prim is not ops.matmul or not is_float(product.dtype):
        return False
    return product.operands[1].is_constant and product.operands[1].rank == 2 and layer.width % LANES == 0


def merge_attention_inputs(graph: Graph) -> Graph:
    """Merges the matmuls that feed a fused attention.

    %q = matmul(%x, %a)              %0 = matmul(%x, concat(%a, %b))
    %k = matmul(%x, %b)         →    fused_attention(slice(%0), slice(%0), %v)
    fused_attention(%q, %k, %v)
    """
    layers = []
    for attention in (op for op in graph.ops if op.prim is fused_attention):
        for x in attention.operands[:3]:
            while x.prim in (ops.reshape, ops.transpose) and graph.has_one_use(x):
                x = x.operands[0]
            layer = DenseLayer.ending_in(x, graph)
            if _is_plain(layer) and graph.has_one_use(x):
                layers.append(((attention, layer.product.operands[0]), layer))
    return merge_layers(graph, layers)
