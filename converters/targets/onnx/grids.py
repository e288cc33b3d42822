"""Places quantize and dequantize ops where ONNX's other tools look for them. A grid is a scale with a zero point."""

import math
from collections.abc import Mapping

from converters.ir import Graph, Value, ops
from converters.ir.builder import credited_to
from converters.ir.ops import Quantization
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import F32
from converters.passes.quantized_lowering.sink import keeps_values


def on_grid(x: Value, grid: Quantization) -> Value:
    return grid.dequantize(grid.quantize(x.astype(F32)))


def kept_grid(op: Value, x: Value) -> Quantization | None:
    """Returns the scale and zero point of `x`, if they hold every element that a data movement op makes of it."""
    if x.prim is not ops.dequantize or (grid := Quantization.of(x)) is None or not grid.per_tensor:
        return None
    if op.prim is not ops.pad:
        return grid
    rounded = (grid.stored(op.attrs["value"]) - int(grid.zero)) * float(grid.scale)
    return grid if math.isclose(rounded, op.attrs["value"], rel_tol=1e-6) else None


def _quantized_before_reshaping(op: Value, x: Value) -> Value | None:
    """Quantizes a product that was flattened to a Gemm before its shape is restored."""
    grid, unclamped = Quantization.of(op), x.operands[0] if x.prim is ops.clamp else x
    if grid is None or unclamped.prim is not ops.reshape or unclamped.operands[0].attrs.get("op_type") != "Gemm":
        return None
    with credited_to(x):
        flat = x.with_operands(*unclamped.operands) if x.prim is ops.clamp else unclamped.operands[0]
    return grid.quantize(on_grid(flat, grid).reshape(x.shape))


def with_grids_restated(graph: Graph) -> Graph:
    """Puts each data movement op between a dequantize and a quantize, by which other tools know a quantized op."""

    def restate(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is ops.quantize:
            return _quantized_before_reshaping(op, new[op.operands[0]])
        moves = op.attrs["op_type"] in ("MaxPool", "Gather") if "op_type" in op.attrs else keeps_values(op)
        if not moves or op.prim is ops.concat:
            return None
        if (grid := kept_grid(op, x := new[op.operands[0]])) is None or x.operands[0].is_constant:
            return None
        return on_grid(op.with_operands(*(new[one] for one in op.operands)), grid)

    return rewrite_graph(graph, restate)
