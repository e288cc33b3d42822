"""Fuses dequantize → op → quantize.

Each quantize asks for its operand as integers. The float ops are never removed here, only bypassed, so a value
that has other users, or is an output, stays as it was.
"""

from collections.abc import Callable, Mapping, Sequence

from converters.ir import Graph, TensorType, Trait, Value, constant, ops, parameter
from converters.ir.builder import building, current_builder
from converters.ir.graph import in_order
from converters.ir.ops import Quantization
from converters.ir.rewrite import absorb, rebuilt, rewrite_graph
from converters.passes.quantization.sink import (
    data_operands,
    is_known,
    keeps_values,
    known_value,
    with_data,
)

_MAX_LOOK_BACK = 32
_WHOLE_TENSOR_OPS = (ops.average_pool, ops.mean, ops.resize, ops.softmax)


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


def _split_constant(op: Value) -> tuple[Value, Value] | None:
    """The run-time operand and the known one of a commutative op."""
    for x, other in (op.operands, op.operands[::-1]):
        if is_known(other) and x.shape == op.shape:
            return x, known_value(other)
    return None


def _linear(value: Value, output: Quantization) -> Value | None:
    layer, bias = value, None
    if value.prim is ops.add and (parts := _split_constant(value)) and parts[1].size == parts[1].shape[-1]:
        layer, bias = parts[0], parts[1].reshape((-1,))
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
    return _fused("unary", tensors, (), formula, output)


def _binary(value: Value, output: Quantization) -> Value | None:
    kinds: dict[object, ops.QuantizedKind] = {ops.add: "add", ops.subtract: "subtract", ops.multiply: "multiply"}
    if value.prim not in kinds or not all(map(_grid, value.operands)):
        return None
    absorb(value)
    return _fused(kinds[value.prim], value.operands, (), value.prim, output)


def _affine(value: Value, output: Quantization) -> Value | None:
    """x × factor + offset with constant tensors, as a batch norm that was not folded leaves."""
    x, parts, replaced = value, {ops.add: constant(0, value.dtype), ops.multiply: constant(1, value.dtype)}, []
    for prim in parts:
        if x.prim is prim and (split := _split_constant(x)):
            replaced.append(x)
            x, parts[prim] = split
    if not replaced or not _grid(x):
        return None
    absorb(*replaced)
    return _fused(
        "affine", [x], [parts[ops.multiply], parts[ops.add]], lambda x, factor, offset: x * factor + offset, output
    )


def _whole_tensor(value: Value, output: Quantization) -> Value | None:
    if value.prim not in _WHOLE_TENSOR_OPS or not _grid(value.operands[0]):
        return None
    absorb(value)
    return _fused(value.prim.name, value.operands, (), value.with_operands, output)  # type: ignore[arg-type]


def _as_integers(value: Value, output: Quantization, depth: int = 0) -> Value | None:
    """What quantizing `value` gives, computed with no float tensor. None if that can't be done."""
    if depth > _MAX_LOOK_BACK:
        return None
    if (grid := _grid(value)) and grid.same_grid(output):
        return output.clamp(value.operands[0])
    if value.is_constant or (depth and value.prim.name == "parameter"):
        return output.quantize(value)
    builder = current_builder()
    origins = builder.origins
    try:
        # Quantizing never reverses an order, so it commutes with all of these.
        if value.prim is ops.clamp:
            absorb(value)
            return _as_integers(value.operands[0], output.within(**value.attrs), depth + 1)
        if keeps_values(value) or value.prim in (ops.maximum, ops.minimum):
            parts = [_as_integers(x, output, depth + 1) for x in data_operands(value)]
            if len(data := [part for part in parts if part is not None]) == len(parts):
                builder.origins = value.origins
                padding = output.stored(value.attrs["value"]) if value.prim is ops.pad else None
                return with_data(value, data, list(value.operands), padding)
        for match in (_linear, _unary, _binary, _whole_tensor, _affine):
            if (fused := match(value, output)) is not None:
                return fused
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
