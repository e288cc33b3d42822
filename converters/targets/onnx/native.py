"""Brings a legal graph to ONNX's own forms: channels first, and indices that must be in range."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from converters.ir import Graph, TensorType, Value, constant, ops
from converters.ir.builder import ByPrimitive
from converters.ir.rewrite import absorb, in_every_region, rewrite_graph
from converters.ir.symbols import Dim, Size, product_of
from converters.ir.types import F32, I32, I64
from converters.passes.propagate_layout import propagate_layout
from converters.targets.onnx.legality import linear_convention
from converters.targets.onnx.native_node import native_node

_REDUCTIONS = {None: "none", "sum": "add", "product": "mul", "max": "max", "min": "min"}
_FORMS = ByPrimitive[Value]()  # Each takes the op, and its new operands.


def _moved(x: Value, source: int, destination: int) -> Value:
    """Moves an axis. Quantized weights are moved as integers, so that their dequantize stays next to their layer."""
    if x.prim is ops.dequantize and x.operands[0].is_constant:
        return x.with_operands(*(ops.move_axis(part, source, destination) for part in x.operands))
    return ops.move_axis(x, source, destination)


def _on_channels_first(op: Value, op_type: str, x: Value, *others: Value, **attributes: Any) -> Value:
    type = TensorType(op.dtype, (op.shape[0], op.shape[-1], *op.shape[1:-1]))
    return ops.move_axis(native_node(op_type, type, ops.move_axis(x, -1, 1), *others, **attributes), 1, -1)


def _window_attributes(window: ops.Window) -> dict[str, Any]:
    pads = [max(pair[side], 0) for side in (0, 1) for pair in window.pads]
    return {"kernel_shape": window.sizes, "strides": window.strides, "dilations": window.dilations, "pads": pads}


@_FORMS.register(ops.conv)
def _conv(op: Value, x: Value, weight: Value, bias: Value) -> Value:
    attributes = _window_attributes(op.attrs["window"])
    return _on_channels_first(op, "Conv", x, _moved(weight, -1, 1), bias, group=op.attrs["groups"], **attributes)


@_FORMS.register(ops.conv_transpose)
def _conv_transpose(op: Value, x: Value, weight: Value, bias: Value) -> Value:
    window = op.attrs["window"]
    attributes = _window_attributes(window) | {"output_padding": [max(-after, 0) for _, after in window.pads]}
    return _on_channels_first(op, "ConvTranspose", x, _moved(weight, -1, 0), bias, **attributes)


@_FORMS.register(ops.pool, ops.average_pool)
def _pool(op: Value, x: Value) -> Value:
    op_type = "MaxPool" if op.prim is ops.pool else "AveragePool"
    return _on_channels_first(op, op_type, x, **_window_attributes(op.attrs["window"]))


@_FORMS.register(ops.resize)
def _resize(op: Value, x: Value) -> Value:
    nothing, is_channels_first = constant(np.zeros(0, F32)), 3 in op.attrs["axes"]
    sizes = constant(op.shape[2:] if is_channels_first else op.shape[1:3], I64)
    attributes = {"mode": "linear", "coordinate_transformation_mode": linear_convention(op), "axes": (2, 3)}
    if is_channels_first:
        return native_node("Resize", op.type, x, nothing, nothing, sizes, **attributes)
    return _on_channels_first(op, "Resize", x, nothing, nothing, sizes, **attributes)


@_FORMS.register(ops.grid_sample)
def _grid_sample(op: Value, image: Value, points: Value) -> Value:
    if op.attrs["coordinates"] == "pixels":
        points = (2 * points + 1) / constant(list(image.shape[-2:0:-1]), F32) - 1
    attributes = {"padding_mode": op.attrs["padding"], "align_corners": int(op.attrs["coordinates"] == "centres")}
    return _on_channels_first(op, "GridSample", image, points, mode=op.attrs["mode"], **attributes)


@_FORMS.register(ops.resize_nearest)
def _resize_nearest(op: Value, x: Value) -> Value:
    for axis, taps in zip(op.attrs["axes"], op.attrs["taps"], strict=True):
        type = TensorType(x.dtype, ops.replaced(x.shape, axis, taps.size))
        x = native_node("Gather", type, x, constant(taps.indices[0], I64), axis=axis)
    return x


@_FORMS.register(ops.layer_norm)
def _layer_norm(op: Value, x: Value) -> Value:
    axes = sorted(op.attrs["axes"])
    perm = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    rows = x.transpose(perm)
    ones = ops.full(rows.shape[-len(axes) :], 1, x.dtype)
    normalized = native_node(
        "LayerNormalization", rows.type, rows, ones, axis=-len(axes), epsilon=float(op.attrs["epsilon"])
    )
    return normalized.transpose(ops.inverse(perm))


@_FORMS.register(ops.rms_norm, ops.wrap_index)
def _written_out(op: Value, x: Value) -> Value:
    assert op.prim.decompose
    return op.prim.decompose(x, **op.attrs)


def _indices_in_range(indices: Value, length: Dim, new: Mapping[Value, Value]) -> Value:
    if indices.prim is ops.wrap_index and indices.attrs["length"] == length:  # ONNX counts from the end by itself.
        return new[indices.operands[0]].astype(I64)
    if isinstance(length, Size):
        return ops.minimum(ops.maximum(new[indices].astype(I64), 0), length - 1)
    return ops.clip(new[indices].astype(I64), 0, length - 1)


def _gather(op: Value, new: Mapping[Value, Value]) -> Value:
    (x, indices), axis = op.operands, op.attrs["axis"]
    return native_node("Gather", op.type, new[x], _indices_in_range(indices, x.shape[axis], new), axis=axis)


def _with_blocks(op: Value, new: Mapping[Value, Value]) -> Value:
    """Builds a MatMulNBits or a GatherBlockQuantized. Both read the same bytes, so a tied embedding is stored once."""
    (packed, scales, _), bits = (new[x] for x in ops.matrix_of(op)), op.attrs["bits"]
    rows, blocks, block_bytes = packed.static_shape
    common = {"domain": "com.microsoft", "bits": bits, "block_size": (size := block_bytes * 8 // bits)}
    if op.prim is ops.project:
        return native_node(
            "MatMulNBits", op.type, new[op.operands[0]], packed, scales, K=blocks * size, N=rows, **common
        )
    flat = TensorType(packed.dtype, (rows, blocks * block_bytes))
    table, indices = native_node("Reshape", flat, packed, constant(flat.shape, I64)), op.operands[0]
    return native_node("GatherBlockQuantized", op.type, table, _indices_in_range(indices, rows, new), scales, **common)


@_FORMS.register(ops.scatter)
def _scatter(op: Value, x: Value, indices: Value, updates: Value) -> Value:
    """Builds a ScatterND. Updates that are out of range go to a spare row, which is then cut off."""
    rows, longer = x.shape[0], ops.pad_axis(x, 0, 0, 1, 0)
    places = ops.select((indices >= 0) & (indices < rows), indices, rows).astype(I64)
    places = places.reshape((product_of(indices.shape), 1))
    scattered = native_node("ScatterND", longer.type, longer, places, updates, reduction=_REDUCTIONS[op.attrs["kind"]])
    return scattered[:rows]


def _gemm(op: Value, new: Mapping[Value, Value]) -> Value | None:
    """Fuses a product with its int32 bias, which other tools take only as an operand of a Gemm."""
    product, bias = op.operands if op.operands[0].prim is ops.matmul else op.operands[::-1]
    if product.prim is not ops.matmul or bias.prim is not ops.dequantize or bias.operands[0].dtype != I32:
        return None
    x, weight = (new[operand] for operand in product.operands)
    if weight.rank != 2:
        return None
    absorb(product)
    rows = x.reshape((product_of(x.shape[:-1]), x.shape[-1]))
    vector = bias.with_operands(*(part.reshape((-1,)) for part in bias.operands))
    flat = TensorType(op.dtype, (rows.shape[0], op.shape[-1]))
    return native_node("Gemm", flat, rows, weight, vector).reshape(op.shape)


def _with_native_ops(graph: Graph) -> Graph:
    def native(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is ops.gather:
            return _gather(op, new)
        if op.prim in (ops.project, ops.block_rows):
            return _with_blocks(op, new)
        if op.prim is ops.add:
            return _gemm(op, new)
        return _FORMS[op.prim](op, *(new[x] for x in op.operands)) if op.prim in _FORMS else None

    return propagate_layout(rewrite_graph(graph, native))


def in_native_form(graph: Graph) -> Graph:
    """Replaces ops with ONNX's own. The new transposes cancel, except at the edges of a channels-last model.

    %1 = conv(%0, w, b)    →    %1 = transpose(Conv(transpose(%0), w, b))
    """
    return in_every_region(_with_native_ops, graph)
