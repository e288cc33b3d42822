"""Fuses dequantize → op → quantize.

Each quantize asks for its operand as integers. The float ops are never removed here, only bypassed, so a value
that has other users, or is an output, stays as it was.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from converters.ir import Graph, TensorType, Trait, Value, constant, ops, parameter
from converters.ir.builder import building, current_builder, uniform_value
from converters.ir.graph import in_order
from converters.ir.ops import Quantization
from converters.ir.rewrite import absorb, rebuilt, rewrite_graph
from converters.ir.types import BOOL, F32, I8, I16, I32, highest, is_float, lowest
from converters.passes.fuse_normalizations import as_composite
from converters.passes.quantization.integer_forms import table_of
from converters.passes.quantization.sink import (
    data_operands,
    is_known,
    keeps_values,
    known_value,
    with_constant,
    with_data,
)

_MAX_LOOK_BACK = 32
_WHOLE_TENSOR_OPS = (ops.average_pool, ops.mean, ops.resize)


def _grid(x: Value, per_tensor: bool = True) -> Quantization | None:
    """How a dequantized value is stored."""
    grid = Quantization.of(x) if x.prim is ops.dequantize else None
    return grid if grid and grid.dtype.itemsize <= 2 and (grid.per_tensor or not per_tensor) else None


def _fused(
    kind: ops.QuantizedKind,
    reals: Sequence[Value],
    extras: Sequence[Value],
    formula: Callable[..., Value],
    output: Quantization,
) -> Value:
    inputs = {f"x{i}": parameter(TensorType(x.dtype, x.shape)) for i, x in enumerate((*reals, *extras))}
    with building():
        body = Graph(inputs, {"y": formula(*inputs.values())})
    grids = [grid for x in reals if (grid := Quantization.of(x))]
    return ops.quantized(*(x.operands[0] for x in reals), *extras, kind=kind, body=body, inputs=grids, output=output)


def _linear(value: Value, output: Quantization) -> Value | None:
    layer, bias = value, None
    if value.prim is ops.add and (parts := with_constant(value)) and parts[1].size == parts[1].shape[-1]:
        layer, bias = parts[0], known_value(parts[1]).reshape((-1,))
    if layer.prim not in (ops.conv, ops.conv_transpose, ops.matmul):
        return None
    x, weight, *own_bias = layer.operands
    if not all(map(is_known, own_bias)) or not _grid(x) or not _grid(weight, per_tensor=False):
        return None
    total = known_value(own_bias[0]) if own_bias else ops.full(layer.shape[-1:], 0, layer.dtype)
    absorb(layer, value)
    extras = [total if bias is None else total + bias]
    if layer.prim is ops.matmul:
        return _fused("matmul", (x, weight), extras, lambda x, w, b: ops.matmul(x, w) + b, output)
    return _fused(
        "conv" if layer.prim is ops.conv else "conv_transpose", (x, weight), extras, layer.with_operands, output
    )


def _unary(value: Value, output: Quantization) -> Value | None:
    """Any chain of elementwise ops whose only tensor is one dequantized value."""

    def is_leaf(op: Value) -> bool:
        return Trait.ELEMENTWISE not in op.prim.traits or op.prim is ops.dequantize

    region = in_order([value], stop=is_leaf)
    leaves = [op for op in region if is_leaf(op)]
    numbers = {op: known_value(op) for op in leaves if op.size == 1 and is_known(op)}
    tensors = [op for op in leaves if op not in numbers]
    if len(tensors) != 1 or not _grid(tensors[0]):
        return None

    def formula(x: Value) -> Value:
        new = {tensors[0]: x, **numbers}
        for op in region:
            if op not in new:
                new[op] = rebuilt(op, [new[operand] for operand in op.operands])
        return new[value]

    absorb(*(op for op in region if not is_leaf(op)))
    fused, stored = _fused("unary", tensors, (), formula, output), tensors[0].operands[0]
    only_scales = (
        value.prim in (ops.multiply, ops.divide) and tensors[0] in value.operands and fused.type == stored.type
    )
    if only_scales and fused.prim is ops.quantized and (np.diff(table_of(fused).array.astype(int)) == 1).all():
        return stored  # The new scale is the old one times the factor.
    return fused


def _binary(value: Value, output: Quantization) -> Value | None:
    kinds: dict[object, ops.QuantizedKind] = {
        ops.add: "add",
        ops.subtract: "subtract",
        ops.multiply: "multiply",
        ops.divide: "divide",
    }
    if value.prim not in kinds or not all(map(_grid, value.operands)):
        return None
    absorb(value)
    return _fused(kinds[value.prim], value.operands, (), value.prim, output)


def _factors_and_offsets(value: Value) -> tuple[Value, list[Value], list[Value]]:
    """Of arithmetic with constant tensors, as x × factors + offsets: x, those two, and the ops that it took."""
    x, factors, offsets, taken = value, constant(1, value.dtype), constant(0, value.dtype), []
    while split := with_constant(x):
        inner, known = split[0], known_value(split[1])
        if x.prim in (ops.multiply, ops.divide):
            factors = x.prim(factors, known)
        elif x.prim is ops.add or inner is x.operands[0]:
            offsets = x.prim(offsets, factors * known)
        else:
            factors, offsets = -factors, offsets + factors * known
        taken.append(x)
        x = inner
    return x, [factors, offsets], taken


def _affine(value: Value, output: Quantization) -> Value | None:
    """As a batch norm that was not folded leaves."""
    x, constants, taken = _factors_and_offsets(value)
    if not taken or not _grid(x):
        return None
    absorb(*taken)
    return _fused("affine", [x], constants, lambda x, factors, offsets: x * factors + offsets, output)


def _norm(value: Value, output: Quantization) -> Value | None:
    norm, constants, taken = _factors_and_offsets(value)
    if (composite := as_composite(norm)) is not None:
        norm = composite
    if norm.prim not in (ops.layer_norm, ops.rms_norm) or not _grid(norm.operands[0]):
        return None
    absorb(norm, *taken)
    kind: ops.QuantizedKind = "layer_norm" if norm.prim is ops.layer_norm else "rms_norm"
    return _fused(
        kind, norm.operands, constants, lambda x, factors, offsets: norm.with_operands(x) * factors + offsets, output
    )


def _softmax(value: Value, output: Quantization) -> Value | None:
    composite = as_composite(value)
    if (softmax := value if composite is None else composite).prim is not ops.softmax:
        return None
    (x,) = softmax.operands
    if _grid(x):
        absorb(softmax)
        return _fused("softmax", [x], (), softmax.with_operands, output)
    if x.prim is not ops.select:
        return None
    allowed, scores, filler = x.operands
    if _grid(filler):
        allowed, scores, filler = ~allowed, filler, scores
    if (
        not _grid(scores)
        or scores.shape != x.shape
        or not -math.inf < (forbidden := uniform_value(filler) or 0) < -1e30
    ):
        return None
    absorb(softmax, x)
    return _fused(
        "softmax",
        [scores],
        [allowed],
        lambda x, allowed: softmax.with_operands(ops.select(allowed, x, forbidden)),
        output,
    )


def _embedding(value: Value, output: Quantization) -> Value | None:
    if value.prim is not ops.gather or not is_known(table := value.operands[0]):
        return None
    grid, axis = _grid(table, per_tensor=False), value.attrs["axis"]
    if not grid or grid.scale.size == 1 or grid.scale.size != grid.scale.shape[axis]:
        return None
    absorb(value)
    return _fused("gather", [table], value.operands[1:], value.with_operands, output)


def _whole_tensor(value: Value, output: Quantization) -> Value | None:
    is_sum = value.prim is ops.reduce and value.attrs["kind"] == "sum"
    if not (is_sum or value.prim in _WHOLE_TENSOR_OPS) or not _grid(value.operands[0]):
        return None
    absorb(value)
    return _fused(value.prim.name, value.operands, (), value.with_operands, output)  # type: ignore[arg-type]


def _cast(value: Value, output: Quantization) -> Value | None:
    """An integer that is cast to float is on a grid with a scale of 1."""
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
    """What quantizing `value` gives, computed with no float tensor. None if that can't be done."""
    if depth > _MAX_LOOK_BACK:
        return None
    if (grid := _grid(value)) and grid.same_grid(output):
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
        if (fused := _embedding(value, output)) is not None:
            return fused
        if keeps_values(value) or value.prim in (ops.maximum, ops.minimum):
            parts = [_as_integers(x, output, depth + 1) for x in data_operands(value)]
            if len(data := [part for part in parts if part is not None]) == len(parts):
                builder.origins = value.origins
                padding = output.stored(value.attrs["value"]) if value.prim is ops.pad else None
                return with_data(value, data, list(value.operands), padding)
        for match in (_linear, _unary, _norm, _softmax, _binary, _whole_tensor, _affine, _cast):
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
    """Before and after:

    %1: f32 = dequantize(%0, s, z)
    %2: f32 = tanh(%1)                →    %3: i8 = quantized(%0), whose body is those three ops
    %3: i8 = quantize(%2, t, y)
    """

    def fuse(op: Value, new: Mapping[Value, Value]) -> Value | None:
        output = Quantization.of(op) if op.prim is ops.quantize else None
        return _as_integers(new[op.operands[0]], output) if output and output.per_tensor else None

    return rewrite_graph(graph, fuse)


def decide_on_integers(graph: Graph) -> Graph:
    """Orders and comparisons of a dequantized tensor need no float either:

    argmax(dequantize(%0))               →    argmax(%0)
    tanh(dequantize(%0)) > 0.5           →    quantized(%0) > 0, whose table holds 0 or 1
    """
    flags = Quantization(np.asarray(1, F32), np.asarray(0, I8), -128, 127)

    def decide(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if not any(is_float(x.dtype) for x in op.operands):
            return None
        if op.prim in (ops.argmax, ops.argsort) and _grid(x := new[op.operands[0]]):
            return op.with_operands(x.operands[0])
        if op.dtype == BOOL and Trait.ELEMENTWISE in op.prim.traits:
            looked_up = _unary(op.with_operands(*(new[x] for x in op.operands)).astype(F32), flags)
            return None if looked_up is None else looked_up > 0
        return None

    return rewrite_graph(graph, decide)
