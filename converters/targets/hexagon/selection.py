"""Puts calls of the tuned kernels in place of ops, and leaves the rest to the generic loops."""

from collections.abc import Mapping, Sequence

from converters.ir import Graph, Value, ops
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import I8, U8
from converters.loops.routines import call
from converters.passes import Declined
from converters.targets.hexagon.kernels.plain import quantizes_to_bytes
from converters.targets.hexagon.kernels.record import KernelRecord
from converters.targets.hexagon.kernels.table import KERNELS, TRANSPOSE
from converters.targets.hexagon.layers.layer import kernel_name, layer
from converters.targets.hexagon.layers.recognize import PRODUCTS, layer_of_plain, layer_of_quantized
from converters.targets.hexagon.layers.sixteen_bits import wide_convolution, wide_quantized_product


def route_to_kernel(op: Value) -> tuple[str, Value] | None:
    """For `lower_quantized`. A product becomes layers, which get their calls once they have taken in their users."""
    if op.prim is ops.quantized and op.attrs["kind"] in PRODUCTS:
        if any(grid.dtype != I8 for grid in (*op.attrs["inputs"], op.attrs["output"])):
            first, result = wide_quantized_product(op)
        else:
            first = result = layer_of_quantized(op)
    elif ops.is_wide_convolution(op):
        first, result = wide_convolution(op)
    elif op.prim.name in PRODUCTS and ops.is_byte(op.operands[0].dtype):
        first = result = layer_of_plain(op)
    else:
        return kernel_for(op)
    return (kernel_name(first), result) if first.prim is layer else None


def kernel_for(op: Value, kernels: Sequence[KernelRecord] = KERNELS) -> tuple[str, Value] | None:
    """The kernel's name and its call. None if no kernel is meant for such an op. Raises Declined."""
    for record in kernels:
        if record.matches(op):
            called = record.call_for(op)
            return (called.attrs["routine"].name, called) if called.prim is call else None
    return None


def select_kernels(graph: Graph, kernels: Sequence[KernelRecord]) -> Graph:
    """For the ops that are left. Quantized ones got theirs in `lower_quantized`, which reports why one was declined.

    %1 = matmul(%a, %b)    →    %1 = call(%a, %b, routine=float_matmul)
    """

    def select(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if not any(record.matches(op) for record in kernels):
            return None
        try:
            chosen = kernel_for(op.with_operands(*(new[x] for x in op.operands)), kernels)
        except Declined:
            return None
        return None if chosen is None else chosen[1]

    return rewrite_graph(graph, select)


def select_transpositions(graph: Graph) -> Graph:
    """%1 = transpose(%x: i8[400,64])    →    %1 = call(%x, routine=hvx_transpose)"""
    return select_kernels(graph, [TRANSPOSE]) if any(map(TRANSPOSE.matches, graph.ops)) else graph


def quantize_before_transposing(graph: Graph) -> Graph:
    """Bytes are less to move, and both ops then have a kernel.

    quantize(transpose(%x), %scale, %zero)    →    transpose(quantize(%x, %scale, %zero))
    """

    def swap(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if not quantizes_to_bytes(op):
            return None
        x, scale, zero = (new[operand] for operand in op.operands)
        return ops.quantize(x.operands[0], scale, zero).transpose(x.attrs["perm"]) if x.prim is ops.transpose else None

    return rewrite_graph(graph, swap) if any(map(quantizes_to_bytes, graph.ops)) else graph


def absorb_sign_flips(graph: Graph) -> Graph:
    """Elementwise kernels read and write uint8 themselves, which saves a scalar pass over each uint8 edge.

    flip_sign(hvx_add(flip_sign(%a), %b))    →    hvx_add(%a, %b), which gives uint8
    """

    def takes_any_sign(op: Value) -> bool:
        return op.prim is call and op.attrs["routine"].any_sign

    def absorb(op: Value, new: Mapping[Value, Value]) -> Value | None:
        operands = [new[operand] for operand in op.operands]
        if takes_any_sign(op):
            return op.with_operands(*(x.operands[0] if x.prim is ops.flip_sign else x for x in operands))
        if op.prim is ops.flip_sign and takes_any_sign(operands[0]) and graph.has_one_use(op.operands[0]):
            return operands[0].with_operands(*operands[0].operands, dtype=U8)
        return None

    return rewrite_graph(graph, absorb)
