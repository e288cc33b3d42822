"""Replaces ops by calls of the tuned kernels, and leaves the rest to the generic loops."""

from collections.abc import Mapping, Sequence

from converters.ir import Graph, Value, ops
from converters.ir.builder import current_builder
from converters.ir.rewrite import absorb, rewrite_graph, substituted
from converters.ir.types import I8, U8
from converters.loops.routines import call
from converters.passes import Declined, decline_unless
from converters.passes.quantized_lowering.layers import LayerForm, layer
from converters.passes.quantized_lowering.raise_layers import as_layer, is_quantized_layer
from converters.targets.hexagon.kernels.heads import QuantizedAttention
from converters.targets.hexagon.kernels.image import kernel_name
from converters.targets.hexagon.kernels.plain import quantizes_by_one_scale
from converters.targets.hexagon.kernels.record import KernelRecord
from converters.targets.hexagon.kernels.table import HEADS, KERNELS, TRANSPOSE
from converters.targets.hexagon.layers.sixteen_bits import wide_convolution, wide_quantized_product


def route_to_kernel(op: Value) -> tuple[str, Value] | None:
    """Chooses a kernel for `lower_quantized`. A layer gets its call later, once its bias and rescale are fused."""
    if not is_quantized_layer(op):
        return kernel_for(op)
    form, is_wide = LayerForm.of(op), ops.is_wide_convolution(op)
    decline_unless(form.window.rank <= 3, "the kernels take windows of up to three axes")
    packed = op.operands[1:2] if is_wide else op.operands[1:]  # An int64 bias is added outside the kernel.
    is_known = all(x.is_constant for x in packed)
    decline_unless(form.groups == 1 or is_known, "it is grouped, and its filters or its bias are computed at run time")
    if is_wide:
        first, result = wide_convolution(op, form)
    elif op.prim is ops.quantized and any(grid.dtype != I8 for grid in (*op.attrs["inputs"], op.attrs["output"])):
        first, result = wide_quantized_product(op, form)
    else:
        first = result = as_layer(op)
    return (kernel_name(first), result) if first.prim is layer else None


def route_attention(mix: Value, graph: Graph, new: Mapping[Value, Value]) -> tuple[str, Value, Sequence[Value]] | None:
    """Takes quantized attention whole, also where its scores have other readers, such as the check by layers."""
    if (found := QuantizedAttention.ending_in(mix)) is None:
        return None
    own = {
        x for op in found.ops for x in (op, *graph.users[op]) if x is op or (op is not mix and x.prim is ops.reshape)
    }
    (rebuilt,) = substituted([mix], {x: new[x] for op in own for x in op.operands if x not in own})
    # The kernel writes the heads in the order that the next op wants.
    wanted = [
        op.attrs["perm"] for op in graph.users[mix] if op.prim is ops.transpose and op.attrs["perm"][-1] == op.rank - 1
    ]
    result = rebuilt.transpose(wanted[0]) if wanted else rebuilt
    result = result if result.prim is ops.transpose else rebuilt
    origins = current_builder().origins
    absorb(*found.ops)
    try:
        called = HEADS.call_for(result)
    except Declined:
        current_builder().origins = origins
        return None
    return "hvx_heads", called if result is rebuilt else called.transpose(ops.inverse(wanted[0])), found.ops


def kernel_for(op: Value, kernels: Sequence[KernelRecord] = KERNELS) -> tuple[str, Value] | None:
    """Returns the kernel's name and its call, or None if no kernel matches the op. Raises Declined."""
    for record in kernels:
        if record.matches(op):
            called = record.call_for(op)
            return (called.attrs["routine"].name, called) if called.prim is call else None
    return None


def select_kernels(graph: Graph, kernels: Sequence[KernelRecord]) -> Graph:
    """Selects kernels for the remaining ops. `lower_quantized` has done so for quantized ops, and reported why not.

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
    """Quantizes before a transpose, so that fewer bytes move and both ops have a kernel.

    quantize(transpose(%x), %scale, %zero)    →    transpose(quantize(%x, %scale, %zero))
    """

    def swap(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if not quantizes_by_one_scale(op):
            return None
        x, scale, zero = (new[operand] for operand in op.operands)
        return ops.quantize(x.operands[0], scale, zero).transpose(x.attrs["perm"]) if x.prim is ops.transpose else None

    return rewrite_graph(graph, swap) if any(map(quantizes_by_one_scale, graph.ops)) else graph


def absorb_sign_flips(graph: Graph) -> Graph:
    """Folds uint8 conversions into elementwise kernels, which saves a scalar pass over each uint8 input and output.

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
