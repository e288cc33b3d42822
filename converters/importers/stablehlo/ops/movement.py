"""Imports constants, and the ops that move data to positions known in advance."""

from collections.abc import Sequence

from converters.importers.builders.windows import padded
from converters.importers.mlir.walker import MlirNode
from converters.importers.operands import dim_pairs, dims, ints
from converters.importers.stablehlo.ops.table import stablehlo_op
from converters.ir import Array, DType, Value, constant, ops
from converters.ir.symbols import Dim, is_symbolic
from converters.ir.types import I32, I64

Ints = Sequence[int]


@stablehlo_op("constant", "arith.constant")
def constant_(*, value: Array) -> Value:
    return constant(value)


def counting_up(shape: Sequence[Dim], axis: int, dtype: DType) -> Value:
    return ops.broadcast(ops.iota(shape, axis, I32 if is_symbolic(shape) else I64).astype(dtype), shape=shape)


@stablehlo_op("iota")
def iota(*, iota_dimension: int, node: MlirNode) -> Value:
    return counting_up(node.shape, iota_dimension, node.dtype)


@stablehlo_op("dynamic_iota")
def dynamic_iota(shape: Value, *, iota_dimension: int, node: MlirNode) -> Value:
    return counting_up(dims(shape, "shape"), iota_dimension, node.dtype)


@stablehlo_op("get_dimension_size")
def get_dimension_size(x: Value, *, dimension: int, node: MlirNode) -> Value:
    return constant(x.shape[dimension], node.dtype)


@stablehlo_op("tensor.cast", "builtin.unrealized_conversion_cast")
def cast(x: Value, *, node: MlirNode) -> Value:
    """Changes only the stated type: how much of the shape it fixes, or a shape's int32 to `index`."""
    return x.astype(node.dtype)


@stablehlo_op("reshape")
def reshape(x: Value, *, node: MlirNode) -> Value:
    return ops.reshape(x, shape=node.shape)


@stablehlo_op("dynamic_reshape")
def dynamic_reshape(x: Value, shape: Value) -> Value:
    return ops.reshape(x, shape=dims(shape, "shape"))


@stablehlo_op("transpose")
def transpose(x: Value, *, permutation: Ints) -> Value:
    return x.transpose(permutation)


@stablehlo_op("reverse")
def reverse(x: Value, *, dimensions: Ints) -> Value:
    return ops.reverse(x, axes=dimensions)


def _broadcast(x: Value, axes: Ints, shape: Sequence[Dim]) -> Value:
    sizes, ordered = dict(zip(axes, x.shape, strict=True)), x.transpose(ops.inverse(axes))
    return ops.broadcast(ordered.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape=shape)


@stablehlo_op("broadcast_in_dim")
def broadcast_in_dim(x: Value, *, broadcast_dimensions: Ints, node: MlirNode) -> Value:
    return _broadcast(x, broadcast_dimensions, node.shape)


@stablehlo_op("dynamic_broadcast_in_dim")
def dynamic_broadcast_in_dim(
    x: Value,
    shape: Value,
    *,
    broadcast_dimensions: Ints,
    known_expanding_dimensions: Ints = (),
    known_nonexpanding_dimensions: Ints = (),
) -> Value:
    return _broadcast(x, broadcast_dimensions, dims(shape, "shape"))


@stablehlo_op("slice")
def slice_(x: Value, *, start_indices: Ints, limit_indices: Ints, strides: Ints) -> Value:
    sizes = [len(range(*span)) for span in zip(start_indices, limit_indices, strides, strict=True)]
    return ops.slice_(x, starts=start_indices, sizes=sizes, strides=strides)


@stablehlo_op("concatenate")
def concatenate(*parts: Value, dimension: int) -> Value:
    return ops.concat(*parts, axis=dimension)


def pads_of(padding: Array | Value | None, rank: int) -> Sequence[tuple[Dim, Dim]]:
    """Reads a window's padding, which is an attribute, or an operand in the op's dynamic form."""
    if padding is None:
        return [(0, 0)] * rank
    return dim_pairs(padding if isinstance(padding, Value) else constant(padding), "padding")


@stablehlo_op("pad")
def pad(x: Value, filler: Value, *, edge_padding_low: Ints, edge_padding_high: Ints, interior_padding: Ints) -> Value:
    pads = list(zip(edge_padding_low, edge_padding_high, strict=True))
    return ops.padded(x, filler, pads, [gap + 1 for gap in interior_padding])


@stablehlo_op("dynamic_pad")
def dynamic_pad(x: Value, filler: Value, low: Value, high: Value, interior: Value) -> Value:
    pads = list(zip(dims(low, "padding"), dims(high, "padding"), strict=True))
    return padded(x, filler, pads, [gap + 1 for gap in ints(interior, "interior padding")])
