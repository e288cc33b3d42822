"""Writes a legal graph as ONNX, with the forms that are QNN's own."""

from collections.abc import Mapping
from dataclasses import replace

from onnx import ModelProto

from converters.ir import Graph, Value, constant, ops
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.types import F32, I8, U8, U16, is_integer
from converters.passes.quantization.sink import is_known
from converters.targets.hexagon.qnn.forms import has_wide_pads
from converters.targets.hexagon.qnn.legality import pad_by_concat
from converters.targets.onnx.grids import with_grids_restated
from converters.targets.onnx.native import in_native_form, native_node
from converters.targets.onnx.writer import write_native


def _conversion(op: Value, x: Value) -> Value | None:
    """Most narrow integers enter and leave QNN only as quantized tensors, here with a scale of 1."""
    if x.dtype in (I8, U16):
        return ops.dequantize(x, constant(1, F32), constant(0, x.dtype)).astype(op.dtype)
    if is_integer(op.dtype) and op.dtype.itemsize <= 2 and op.dtype != U8:
        return ops.quantize(x.astype(F32), constant(1, F32), constant(0, op.dtype))
    return None


def _by_channel(x: Value, length: int) -> Value | None:
    if not is_known(x) or x.size != length or x.shape[-1] != length:
        return None
    return x.reshape((length,)) if x.is_constant else x.with_operands(*(part.reshape((-1,)) for part in x.operands))


def _whole_layer_norm(op: Value, graph: Graph, new: Mapping[Value, Value]) -> Value | None:
    """With its factors and its offsets, it is one op between a dequantize and a quantize."""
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


def _would_take_in(user: Value, pad: Value) -> bool:
    """ONNX Runtime moves a Pad into the window that follows it, where the HTP gets some padding wrong."""
    if (window := user.attrs.get("window")) is None:
        return False
    pads = tuple((a[0] + b[0], a[1] + b[1]) for a, b in zip(window.pads, pad.attrs["pads"][1:-1], strict=False))
    return user.prim is not ops.conv or has_wide_pads(replace(window, pads=pads))


def _with_own_forms(graph: Graph) -> Graph:
    def native(op: Value, new: Mapping[Value, Value]) -> Value | None:
        operands = [new[x] for x in op.operands]
        if op.prim is ops.convert:
            return _conversion(op, *operands)
        if op.prim is ops.pad and any(_would_take_in(user, op) for user in graph.users[op]):
            return pad_by_concat(op.with_operands(*operands))
        if op.prim is ops.gather:
            (x, indices), axis = operands, op.attrs["axis"]
            return native_node("Gather", op.type, x, ops.clip(indices, 0, x.static_shape[axis] - 1), axis=axis)
        return _whole_layer_norm(op, graph, new) if op.prim is ops.add else None

    return rewrite_graph(graph, native)


def write_for_qnn(graph: Graph) -> ModelProto:
    return write_native(with_grids_restated(in_native_form(_with_own_forms(graph))))
