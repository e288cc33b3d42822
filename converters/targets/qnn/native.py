"""Brings a legal graph to the form that the ONNX writer gets, with QNN's own operators and workarounds."""

import math
from collections.abc import Mapping
from dataclasses import replace

from converters.ir import Graph, TensorType, Trait, Value, constant, ops
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.types import BOOL, F32, I8, I64, U8, U16
from converters.passes.quantized_lowering.sink import is_known
from converters.targets.hexagon.chips import Chip
from converters.targets.onnx.grids import kept_grid, on_grid, with_grids_restated
from converters.targets.onnx.native import in_native_form
from converters.targets.onnx.native_node import native_node
from converters.targets.qnn.dense_layers import with_vector_biases
from converters.targets.qnn.element_types import is_narrow
from converters.targets.qnn.forms import has_wide_pads
from converters.targets.qnn.groups import Route, output_grid, separate_clips, settle_groups, split_leaky_relus
from converters.targets.qnn.halves import behind_barrier
from converters.targets.qnn.layers import complete_group_norms, whole_form
from converters.targets.qnn.legality import concat_padding

_LONGEST_SAFE_KERNEL = 8
_MOST_SAFE_INDICES, _SHORTEST_SAFE_ROW = 31, 33  # A Gather within either bound is right on any axis.


def _conversion(op: Value, x: Value) -> Value | None:
    """Casts a narrow integer by quantizing with a scale of 1, since most enter and leave QNN in no other way."""
    if x.dtype in (I8, U16):
        return ops.dequantize(x, constant(1, F32), constant(0, x.dtype)).astype(op.dtype)
    if is_narrow(op.dtype) and op.dtype != U8:
        return ops.quantize(x.astype(F32), constant(1, F32), constant(0, op.dtype))
    return None


def _by_channel(x: Value, length: int) -> Value | None:
    if not is_known(x) or x.size != length or x.shape[-1] != length:
        return None
    return x.reshape((length,)) if x.is_constant else x.with_operands(*(part.reshape((-1,)) for part in x.operands))


def _whole_layer_norm(op: Value, graph: Graph, new: Mapping[Value, Value]) -> Value | None:
    """Fuses a layer norm with its scale and bias, so that it can be one QDQ group."""
    for scaled, offsets in (op.operands, op.operands[::-1]):
        for norm, factors in (scaled.operands, scaled.operands[::-1]) if scaled.prim is ops.multiply else ():
            if norm.prim is ops.layer_norm and list(norm.attrs["axes"]) == [op.rank - 1] and norm.shape == op.shape:
                vectors = [
                    x for part in (factors, offsets) if (x := _by_channel(new[part], op.static_shape[-1])) is not None
                ]
                if len(vectors) == 2 and graph.has_one_use(scaled) and graph.has_one_use(norm):
                    absorb(norm, scaled)
                    epsilon = float(norm.attrs["epsilon"])
                    return native_node("LayerNormalization", op.type, new[norm.operands[0]], *vectors, epsilon=epsilon)
    return None


def _would_fold_badly(user: Value, pad: Value) -> bool:
    """True if an optimizer would fold a Pad into its user's window, and make padding that the HTP gets wrong."""
    if (window := user.attrs.get("window")) is None:
        return False
    pads = tuple((a[0] + b[0], a[1] + b[1]) for a, b in zip(window.pads, pad.attrs["pads"][1:-1], strict=False))
    return user.prim is not ops.conv or has_wide_pads(replace(window, pads=pads))


def _only_feeds_windows(graph: Graph, op: Value) -> bool:
    """True if only convolutions and pools read a value, perhaps through a quantize and a dequantize."""
    return not graph.is_output(op) and all(
        _only_feeds_windows(graph, x) if x.prim in (ops.quantize, ops.dequantize) else "window" in x.attrs
        for x in graph.users[op]
    )


def _before_moving(x: Value) -> Value:
    while Trait.MOVEMENT in x.prim.traits:
        x = x.operands[0]
    return x


def _pad(op: Value, graph: Graph, x: Value) -> Value:
    """Keeps a Pad only for the spatial padding of a window, and concatenates any other.

    The HTP leaves garbage where a Pad extends its innermost axis, and its optimizer chooses which axis that is.
    """
    pads, users = op.attrs["pads"], graph.users[op]
    if not any((*pads[0], *pads[-1])) and _only_feeds_windows(graph, op):
        padded = op.with_operands(x)
        return behind_barrier(padded) if any(_would_fold_badly(user, op) for user in users) else padded
    source = _before_moving(x)
    grid = (output_grid(graph, op) or kept_grid(op, source)) if source.prim is ops.dequantize else None
    for axis in (axis for axis, sizes in enumerate(pads) if any(sizes)):
        x = concat_padding(op, x, axis)
        x = on_grid(x, grid) if grid else x
    return x


def _gather(op: Value, x: Value, indices: Value) -> Value:
    """Gathers many short, quantized rows along the last axis, because along a middle one the HTP mixes them up."""
    axis = op.attrs["axis"]
    indices, row = ops.clip(indices, 0, x.static_shape[axis] - 1), math.prod(x.static_shape[axis + 1 :])
    is_narrow_data = x.prim is ops.dequantize or x.dtype == BOOL
    if not (is_narrow_data and axis and 1 < row < _SHORTEST_SAFE_ROW and indices.static_size > _MOST_SAFE_INDICES):
        return native_node("Gather", op.type, x, indices, axis=axis)
    columns = ops.around_axis(x, axis).transpose((0, 2, 1))
    type = TensorType(op.dtype, (*columns.shape[:2], indices.size))
    return native_node("Gather", type, columns, indices.reshape((-1,)), axis=2).transpose((0, 2, 1)).reshape(op.shape)


def _has_long_kernel_on_an_input(conv: Value) -> bool:
    """True for a long, strided kernel right on a graph input. The HTP gets that wrong unless an op comes between."""
    x, window = conv.operands[0], conv.attrs["window"]
    while x.prim in (ops.reshape, ops.transpose, ops.convert):
        x = x.operands[0]
    return not x.operands and max(window.sizes) > _LONGEST_SAFE_KERNEL and max(window.strides) > 1


def _with_own_forms(graph: Graph) -> Graph:
    def native(op: Value, new: Mapping[Value, Value]) -> Value | None:
        operands = [new[x] for x in op.operands]
        if op.prim is ops.convert:
            return _conversion(op, *operands)
        if op.prim is ops.pad:
            return _pad(op, graph, *operands)
        if op.prim is ops.conv and _has_long_kernel_on_an_input(op):
            x, *others = operands
            return op.with_operands(behind_barrier(x), *others)
        if op.prim in (ops.resize_nearest, ops.layer_norm):
            return whole_form(op, graph, *operands)
        if op.prim is ops.gather:
            return _gather(op, *operands)
        return _whole_layer_norm(op, graph, new) if op.prim is ops.add else None

    return rewrite_graph(graph, native)


def _quantized_before_moving(graph: Graph) -> Graph:
    """Quantizes a layer's result before its layout changes, since a QDQ group needs its quantize right after it."""
    grids: dict[Value, ops.Quantization] = {}
    for op in graph.ops:
        x, is_moved = op.operands[0] if op.prim is ops.quantize else op, False
        while (Trait.MOVEMENT in x.prim.traits or x.prim is ops.clamp) and x is not op and graph.has_one_use(x):
            x, is_moved = x.operands[0], is_moved or x.prim is not ops.clamp
        is_layer = any(_before_moving(one).prim is ops.dequantize for one in x.operands) and graph.has_one_use(x)
        if is_moved and is_layer and (grid := ops.Quantization.of(op)):
            grids[x] = grid

    def quantize(op: Value, new: Mapping[Value, Value]) -> Value | None:
        return on_grid(op.with_operands(*(new[x] for x in op.operands)), grids[op]) if op in grids else None

    return rewrite_graph(graph, quantize)


def _transposed_as_reals(graph: Graph) -> Graph:
    """Makes a QDQ group of each transpose that layout propagation has moved behind a quantize."""

    def restate(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is not ops.transpose or (x := new[op.operands[0]]).prim is not ops.quantize:
            return None
        grid = ops.Quantization.of(x)
        return grid.quantize(op.with_operands(grid.dequantize(x))) if grid else None

    return rewrite_graph(graph, restate)


def _widened_last(graph: Graph) -> Graph:
    """Keeps the cast of an int64 output last. The provider gets the output's size wrong if a transpose follows it."""

    def swap(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim not in (ops.transpose, ops.reshape) or op.dtype != I64:
            return None
        cast = new[op.operands[0]]
        return cast.with_operands(op.with_operands(*cast.operands)) if cast.prim is ops.convert else None

    return rewrite_graph(graph, swap)


def _quantized_once(graph: Graph) -> Graph:
    def drop(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is not ops.quantize or (x := new[op.operands[0]]).prim is not ops.dequantize:
            return None
        before, after = ops.Quantization.of(x), ops.Quantization.of(op)
        return x.operands[0] if before and after and before.same_grid(after) else None

    return rewrite_graph(graph, drop)


def in_qnn_form(graph: Graph, chip: Chip) -> tuple[Graph, list[Route]]:
    """Returns the graph that the ONNX writer gets, and how each of its ops on real numbers runs."""
    graph = _widened_last(_transposed_as_reals(in_native_form(_with_own_forms(graph))))
    graph = _quantized_once(with_grids_restated(_quantized_before_moving(graph)))
    graph, routes = settle_groups(split_leaky_relus(separate_clips(graph)), chip)
    return complete_group_norms(with_vector_biases(graph)), routes
