"""Constants, and ops that move data to places known in advance."""

from collections.abc import Sequence

from converters.importers.mlir.walker import Node
from converters.importers.stablehlo.ops.table import stablehlo_op
from converters.ir import Array, Value, constant, ops
from converters.ir.types import I64

Ints = Sequence[int]


@stablehlo_op("constant", "arith.constant")
def constant_(*, value: Array) -> Value:
    return constant(value)


@stablehlo_op("iota")
def iota(*, iota_dimension: int, node: Node) -> Value:
    return ops.broadcast(ops.iota(node.shape, iota_dimension, I64).astype(node.dtype), shape=node.shape)


@stablehlo_op("get_dimension_size")
def get_dimension_size(x: Value, *, dimension: int, node: Node) -> Value:
    return constant(x.shape[dimension], node.dtype)


@stablehlo_op("reshape", "tensor.cast")
def reshape(x: Value, *, node: Node) -> Value:
    return ops.reshape(x, shape=node.shape)


@stablehlo_op("transpose")
def transpose(x: Value, *, permutation: Ints) -> Value:
    return x.transpose(permutation)


@stablehlo_op("reverse")
def reverse(x: Value, *, dimensions: Ints) -> Value:
    return ops.reverse(x, axes=dimensions)


@stablehlo_op("broadcast_in_dim")
def broadcast_in_dim(x: Value, *, broadcast_dimensions: Ints, node: Node) -> Value:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    ordered = x.transpose(ops.inverse(broadcast_dimensions))
    return ops.broadcast(ordered.reshape([sizes.get(axis, 1) for axis in range(len(node.shape))]), shape=node.shape)


@stablehlo_op("slice")
def slice_(x: Value, *, start_indices: Ints, limit_indices: Ints, strides: Ints) -> Value:
    return x[tuple(map(slice, start_indices, limit_indices, strides))]


@stablehlo_op("concatenate")
def concatenate(*parts: Value, dimension: int) -> Value:
    return ops.concat(*parts, axis=dimension)


@stablehlo_op("pad")
def pad(x: Value, filler: Value, *, edge_padding_low: Ints, edge_padding_high: Ints, interior_padding: Ints) -> Value:
    pads = list(zip(edge_padding_low, edge_padding_high, strict=True))
    return ops.padded(x, filler, pads, [gap + 1 for gap in interior_padding])
