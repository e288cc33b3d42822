"""Fuses dequantize → op → quantize.

Each quantize asks for its operand as integers. The float ops are never removed here, only bypassed, so a value
that has other users, or is an output, stays as it was.
"""

import math
from collections.abc import Mapping

import numpy as np

from converters.ir import Graph, Trait, Value, constant, ops
from converters.ir.builder import current_builder
from converters.ir.ops import Quantization
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.types import BOOL, F32, I8, I16, I32, highest, is_float, lowest
from converters.passes.quantized_lowering.patterns import MATCHERS, embedding, stored_grid, unary
from converters.passes.quantized_lowering.sink import (
    data_operands,
    is_known,
    keeps_values,
    known_value,
    with_data,
)

_MAX_LOOK_BACK = 32


def _cast(value: Value, output: Quantization) -> Value | None:
    """Treats an integer that is cast to float as quantized with a scale of 1."""
    if value.prim is not ops.convert or is_float((x := value.operands[0]).dtype):
        return None
    absorb(value)
    if x.dtype == BOOL:
        return ops.select(x, *(constant(output.stored(number), output.dtype) for number in (1, 0)))
    ends = [(end - int(output.zero)) * float(output.scale) for end in (output.low, output.high)]
    low, high = max(math.floor(ends[0]), lowest(x.dtype)), min(math.ceil(ends[1]), highest(x.dtype))
    if high - low >= 2**16:
        return None
    dtype = I8 if high - low < 2**8 else I16
    zero = 0 if lowest(dtype) <= low and high <= highest(dtype) else int(lowest(dtype) - low)
    stored = (ops.clip(x, low, high).astype(I32) + zero).astype(dtype)
    return _as_integers(ops.dequantize(stored, constant(1, value.dtype), constant(zero, dtype)), output)


def _as_integers(value: Value, output: Quantization, depth: int = 0) -> Value | None:
    """Computes quantize(value) with no float tensor, or returns None if that can't be done."""
    if depth > _MAX_LOOK_BACK:
        return None
    if (grid := stored_grid(value)) and grid.same_grid(output):
        return output.clamp(value.operands[0])
    if is_known(value) and value.size == 1:
        value = known_value(value)
    if value.is_constant or (depth and value.prim.name == "parameter"):
        return output.quantize(value)
    builder = current_builder()
    origins = builder.origins
    try:
        # Quantizing never reverses an order, so it commutes with all of these.
        if value.prim is ops.clamp:
            absorb(value)
            return _as_integers(value.operands[0], output.within(**value.attrs), depth + 1)
        if value.prim is ops.prelu and is_known(value.operands[1]):
            absorb(value)
            x, slopes = value.operands[0], known_value(value.operands[1])
            written = ops.maximum(x, x * slopes) if (slopes.array <= 1).all() else ops.select(x < 0, x * slopes, x)
            return _as_integers(written, output, depth + 1)
        if (fused := embedding(value, output)) is not None:
            return fused
        if keeps_values(value) or value.prim in (ops.maximum, ops.minimum):
            parts = [_as_integers(x, output, depth + 1) for x in data_operands(value)]
            if len(data := [part for part in parts if part is not None]) == len(parts):
                builder.origins = value.origins
                padding = output.stored(value.attrs["value"]) if value.prim is ops.pad else None
                return with_data(value, data, list(value.operands), padding)
        for match in (*MATCHERS, _cast):
            if (fused := match(value, output)) is not None:
                return fused
        if value.prim is ops.select:
            parts = [_as_integers(x, output, depth + 1) for x in value.operands[1:]]
            if all(part is not None for part in parts):
                builder.origins = value.origins
                return ops.select(value.operands[0], *parts)
        return None
    finally:
        builder.origins = origins


def fuse_quantized(graph: Graph) -> Graph:
    """Replaces each float formula between a dequantize and a quantize with one `quantized` op.

    %1: f32 = dequantize(%0, s, z)
    %2: f32 = tanh(%1)                →    %3: i8 = quantized(%0), whose body is those three ops
    %3: i8 = quantize(%2, t, y)
    """

    def fuse(op: Value, new: Mapping[Value, Value]) -> Value | None:
        output = Quantization.of(op) if op.prim is ops.quantize else None
        return _as_integers(new[op.operands[0]], output) if output and output.per_tensor else None

    return rewrite_graph(graph, fuse)


def decide_on_integers(graph: Graph) -> Graph:
    """Computes sorts and comparisons of a dequantized tensor on its integers.

    argmax(dequantize(%0))               →    argmax(%0)
    tanh(dequantize(%0)) > 0.5           →    quantized(%0) > 0, whose table holds 0 or 1
    """
    flags = Quantization(np.asarray(1, F32), np.asarray(0, I8), -128, 127)

    def decide(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if not any(is_float(x.dtype) for x in op.operands):
            return None
        if op.prim in (ops.argmax, ops.argsort) and stored_grid(x := new[op.operands[0]]):
            return op.with_operands(x.operands[0])
        if op.dtype == BOOL and Trait.ELEMENTWISE in op.prim.traits:
            looked_up = unary(op.with_operands(*(new[x] for x in op.operands)).astype(F32), flags)
            return None if looked_up is None else looked_up > 0
        return None

    return rewrite_graph(graph, decide)
