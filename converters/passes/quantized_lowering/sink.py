"""Prepares for fusion: every quantized tensor becomes signed, and each dequantize moves up to the op that computes.

Moving data, and taking a maximum, commute with dequantization, so they are done on the integers.
"""

from collections.abc import Mapping

import numpy as np

from converters.ir import Array, Graph, Trait, Value, constant, ops
from converters.ir.interpreter import evaluate
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import compact, is_float


def keeps_values(op: Value) -> bool:
    """True if the op only selects elements of its data or its padding, by position or by order."""
    if op.prim in (ops.pool, ops.reduce):
        return op.attrs["kind"] in ("max", "min")
    return Trait.MOVEMENT in op.prim.traits or op.prim in (ops.concat, ops.pad)


def is_float_cast(op: Value) -> bool:
    return op.prim is ops.convert and is_float(op.dtype) and is_float(op.operands[0].dtype)


def data_operands(op: Value) -> tuple[Value, ...]:
    return op.operands[:1] if op.prim is ops.gather else op.operands


def with_data(op: Value, data: list[Value], operands: list[Value], padding: int | None = None) -> Value:
    changed = {"value": padding} if op.prim is ops.pad else {}
    return op.with_operands(*data, *operands[len(data) :], **changed)


def tightest(array: Array) -> Array:
    """Returns the smallest array that broadcasts to this one."""
    array = compact(array)
    for axis in range(array.ndim):
        first = array.take([0], axis)
        array = first if (array == first).all() else array
    return array


def _signed(op: Value, operands: list[Value]) -> Value:
    x, scale, zero = operands
    scale, zero = (constant(tightest(v.array)) if v.is_constant else v for v in (scale, zero))
    if zero.dtype.kind != "u":
        return op.with_operands(x, scale, zero)
    if op.prim is ops.quantize:
        return ops.flip_sign(op.with_operands(x, scale, ops.flip_sign(zero)))
    return ops.dequantize(ops.flip_sign(x), scale, ops.flip_sign(zero))


def _below_flip(op: Value, operands: list[Value]) -> Value | None:
    data = operands[: len(data_operands(op))]
    if any(x.prim is not ops.flip_sign for x in data):
        return None
    padding = ops.flip_sign(constant(op.attrs.get("value", 0), op.dtype)).array.item()
    return ops.flip_sign(with_data(op, [x.operands[0] for x in data], operands, padding))


def below_dequantize(op: Value, operands: list[Value]) -> Value | None:
    data = operands[: len(data_operands(op))]
    grids = [ops.Quantization.of(x) if x.prim is ops.dequantize else None for x in data]
    if (grid := grids[0]) is None or not all(other and grid.same_grid(other) for other in grids):
        return None
    stored = [x.operands[0] for x in data]
    if not grid.per_tensor:
        return _moved_with_its_scales(op, stored[0], grid)
    padding = None
    if op.prim is ops.pad:
        if grid.dtype.itemsize > 2:
            return None
        padding = grid.stored(op.attrs["value"])
        if (padding - int(grid.zero)) * grid.scale != op.attrs["value"]:
            return None
    return grid.dequantize(with_data(op, stored, operands, padding))


def _moved_with_its_scales(op: Value, stored: Value, grid: ops.Quantization) -> Value | None:
    if op.prim not in (ops.transpose, ops.reshape, ops.reverse, ops.slice_):
        return None
    spread = (
        op.with_operands(constant(np.broadcast_to(part, stored.static_shape))) for part in (grid.scale, grid.zero)
    )
    scale, zero = (tightest(part.array) for part in spread)
    if scale.size > grid.scale.size or zero.size > grid.zero.size:  # Blocks that no longer line up with an axis.
        return None
    return ops.dequantize(op.with_operands(stored), constant(scale), constant(zero))


def is_known(x: Value) -> bool:
    return x.is_constant or (x.prim is ops.dequantize and all(operand.is_constant for operand in x.operands))


def with_constant(op: Value) -> tuple[Value, Value] | None:
    """Splits an op that is affine in one tensor into that tensor and its constant operand, which is no larger."""
    if op.prim not in (ops.add, ops.subtract, ops.multiply, ops.divide):
        return None
    orders = [op.operands] if op.prim is ops.divide else [op.operands, op.operands[::-1]]
    return next(((x, other) for x, other in orders if is_known(other) and x.shape == op.shape), None)


def known_value(x: Value) -> Value:
    """Evaluates a constant, or a dequantized one, to a plain constant."""
    return constant(evaluate(x, [operand.array for operand in x.operands]))


def sink_dequantize(graph: Graph) -> Graph:
    """Moves each dequantize past the ops that only select elements.

    %1: f32 = dequantize(%0, s, z)    →    %1: i8 = pool(%0, kind=max)
    %2: f32 = pool(%1, kind=max)           %2: f32 = dequantize(%1, s, z)
    """

    def sink(op: Value, new: Mapping[Value, Value]) -> Value | None:
        operands = [new[operand] for operand in op.operands]
        if op.prim in (ops.quantize, ops.dequantize):
            return _signed(op, operands)
        if keeps_values(op):
            sunk = _below_flip(op, operands)
            return below_dequantize(op, operands) if sunk is None else sunk
        # Arithmetic on weights alone, such as that of a batch norm whose parameters were quantized.
        if Trait.ELEMENTWISE in op.prim.traits and all(map(is_known, operands)):
            return op.with_operands(*map(known_value, operands))
        return None

    return rewrite_graph(graph, sink)
