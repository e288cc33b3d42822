"""The stages that a quantized model goes through before it is legalized."""

from collections.abc import Iterator
from functools import partial

from converters.ir import Graph, ops
from converters.passes import Pass
from converters.passes.quantization.edges import drop_float_edges
from converters.passes.quantization.fuse import fuse_quantized
from converters.passes.quantization.routes import Routing, lower_quantized
from converters.report import Report


def is_quantized(graph: Graph) -> bool:
    return any(op.prim in (ops.quantize, ops.dequantize) or ops.is_product_of_bytes(op) for op in graph.ops)


def quantization_stages(graph: Graph, quantized_io: bool, routing: Routing) -> Iterator[tuple[str, Pass]]:
    def fuse(graph: Graph, report: Report) -> Graph:
        fused = fuse_quantized(graph)
        return drop_float_edges(fused, report) if quantized_io else fused

    if quantized_io or is_quantized(graph):
        yield "fuse-quantized", fuse
        yield "lower-quantized", partial(lower_quantized, routing=routing)
