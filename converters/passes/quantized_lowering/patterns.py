"""Matches the float formulas that have an integer form. Each matcher returns one `quantized` op, or None."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from converters.ir import Graph, TensorType, Trait, Value, constant, ops, parameter
from converters.ir.builder import building, uniform_value
from converters.ir.graph import in_order
from converters.ir.ops import Quantization
from converters.ir.rewrite import absorb, rebuilt
from converters.passes.fuse_normalizations import as_composite
from converters.passes.quantized_lowering.integer_forms import table_of
from converters.passes.quantized_lowering.sink import (
    is_known,
    known_value,
    with_constant,
)

_WHOLE_TENSOR_OPS = (ops.average_pool, ops.mean, ops.resize)


def stored_grid(x: Value, per_tensor: bool = True) -> Quantization | None:
    """Returns the scale and zero point of a dequantized value, if they are constant."""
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
    if not all(map(is_known, own_bias)) or not stored_grid(x) or not stored_grid(weight, per_tensor=False):
        return None
    total = known_value(own_bias[0]) if own_bias else ops.full(layer.shape[-1:], 0, layer.dtype)
    absorb(layer, value)
    extras = [total if bias is None else total + bias]
    if layer.prim is ops.matmul:
        return _fused("matmul", (x, weight), extras, lambda x, w, b: ops.matmul(x, w) + b, output)
    return _fused(
        "conv" if layer.prim is ops.conv else "conv_transpose", (x, weight), extras, layer.with_operands, output
    )


def unary(value: Value, output: Quantization) -> Value | None:
    """Matches any chain of elementwise ops whose only tensor input is one dequantized value."""

    def is_leaf(op: Value) -> bool:
        return Trait.ELEMENTWISE not in op.prim.traits or op.prim is ops.dequantize

    region = in_order([value], stop=is_leaf)
    leaves = [op for op in region if is_leaf(op)]
    numbers = {op: known_value(op) for op in leaves if op.size == 1 and is_known(op)}
    tensors = [op for op in leaves if op not in numbers]
    if len(tensors) != 1 or not stored_grid(tensors[0]):
        return None

    def formula(x: Value) -> Value:
        new = {tensors[0]: x, **numbers}
        for op in region:
            if op not in new:
                new[op] = rebuilt(op, [new[operand] for operand in op.operands])
        return new[value]

    absorb(*(op for op in region if not is_leaf(op)))
    fused, stored = _fused("unary", tensors, (), formula, output), tensors[0].operands[0]
    only_scales = value.prim in (ops.multiply, ops.divide) and tensors[0] in value.operands
    return stored if only_scales and _changes_nothing(fused, stored) else fused


def _changes_nothing(fused: Value, stored: Value) -> bool:
    """True if the fused op is the identity on integers, as when the output's scale absorbs a constant factor."""
    if fused.prim is not ops.quantized or fused.type != stored.type:
        return False
    return bool((np.diff(table_of(fused).array.astype(int)) == 1).all())


def _binary(value: Value, output: Quantization) -> Value | None:
    kinds: dict[object, ops.QuantizedKind] = {
        ops.add: "add",
        ops.subtract: "subtract",
        ops.multiply: "multiply",
        ops.divide: "divide",
    }
    if value.prim not in kinds or not all(map(stored_grid, value.operands)):
        return None
    absorb(value)
    return _fused(kinds[value.prim], value.operands, (), value.prim, output)


def _factors_and_offsets(value: Value) -> tuple[Value, list[Value], list[Value]]:
    """Matches arithmetic with constants as x × factors + offsets. Returns x, the two constants and the matched ops."""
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
    """Matches x × factors + offsets, which is what an unfolded batch norm leaves."""
    x, constants, taken = _factors_and_offsets(value)
    if not taken or not stored_grid(x):
        return None
    absorb(*taken)
    return _fused("affine", [x], constants, lambda x, factors, offsets: x * factors + offsets, output)


def _norm(value: Value, output: Quantization) -> Value | None:
    norm, constants, taken = _factors_and_offsets(value)
    if (composite := as_composite(norm)) is not None:
        norm = composite
    if norm.prim not in (ops.layer_norm, ops.rms_norm) or not stored_grid(norm.operands[0]):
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
    if stored_grid(x):
        absorb(softmax)
        return _fused("softmax", [x], (), softmax.with_operands, output)
    if x.prim is not ops.select:
        return None
    allowed, scores, filler = x.operands
    if stored_grid(filler):
        allowed, scores, filler = ~allowed, filler, scores
    forbidden = uniform_value(filler) or 0  # Minus infinity would make NaN of a row that allows nothing.
    if not stored_grid(scores) or scores.shape != x.shape or not -math.inf < forbidden < -1e30:
        return None

    def formula(x: Value, allowed: Value) -> Value:
        return softmax.with_operands(ops.select(allowed, x, forbidden))

    absorb(softmax, x)
    return _fused("softmax", [scores], [allowed], formula, output)


def embedding(value: Value, output: Quantization) -> Value | None:
    if value.prim is not ops.gather or not is_known(table := value.operands[0]):
        return None
    grid, axis = stored_grid(table, per_tensor=False), value.attrs["axis"]
    if not grid or grid.scale.size == 1 or grid.scale.size != grid.scale.shape[axis]:
        return None
    absorb(value)
    return _fused("gather", [table], value.operands[1:], value.with_operands, output)


def _whole_tensor(value: Value, output: Quantization) -> Value | None:
    is_sum = value.prim is ops.reduce and value.attrs["kind"] == "sum"
    if not (is_sum or value.prim in _WHOLE_TENSOR_OPS) or not stored_grid(value.operands[0]):
        return None
    absorb(value)
    return _fused(value.prim.name, value.operands, (), value.with_operands, output)  # type: ignore[arg-type]


def _grid_sample(value: Value, output: Quantization) -> Value | None:
    if value.prim is not ops.grid_sample or not stored_grid(value.operands[0]):
        return None
    image, points = value.operands
    if not (is_known(points) or stored_grid(points)):
        return None
    absorb(value)
    reals, extras = ([image], [known_value(points)]) if is_known(points) else ([image, points], [])
    return _fused("grid_sample", reals, extras, value.with_operands, output)


MATCHERS = [_linear, _grid_sample, unary, _norm, _softmax, _binary, _whole_tensor, _affine]
