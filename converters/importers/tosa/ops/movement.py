"""Imports the operators that move data, and control flow."""

from collections.abc import Sequence
from typing import Any

from converters.diagnostics import NodeError
from converters.importers.mlir.walker import MlirNode
from converters.importers.tosa.ops.table import known_ints, tosa_op
from converters.ir import Value, ops
from converters.ir.types import I32, require


@tosa_op("identity", "tensor.cast")
def identity(x: Value) -> Value:
    return x


@tosa_op("concat")
def concat(first: Value, *others: Value, axis: int) -> Value:
    return ops.concat(first, *others, axis=axis)


@tosa_op("pad")
def pad(x: Value, padding: Value, filler: Value) -> Value:
    amounts = known_ints(padding, "padding", 2 * x.rank)
    return ops.padded(x, filler.reshape(()), list(zip(amounts[::2], amounts[1::2], strict=True)), [1] * x.rank)


@tosa_op("reshape")
def reshape(x: Value, shape: Value) -> Value:
    return x.reshape(known_ints(shape, "shape", shape.static_size))


@tosa_op("reverse")
def reverse(x: Value, *, axis: int) -> Value:
    return ops.reverse(x, axes=[axis])


@tosa_op("slice")
def slice_(x: Value, start: Value, size: Value) -> Value:
    """Slices a tensor. A size of −1 takes the rest of its axis."""
    starts = known_ints(start, "start", x.rank)
    sizes = [
        n - first if taken == -1 else taken
        for n, first, taken in zip(x.shape, starts, known_ints(size, "size", x.rank), strict=True)
    ]
    return ops.slice_(x, starts=starts, sizes=sizes, strides=[1] * x.rank)


@tosa_op("tile")
def tile(x: Value, multiples: Value) -> Value:
    return ops.tiled(x, known_ints(multiples, "multiples", x.rank))


@tosa_op("transpose")
def transpose(x: Value, *, perms: Sequence[int]) -> Value:
    return x.transpose(perms)


def _rows(x: Value, indices: Value) -> tuple[Value, Value]:
    """Flattens the batches into one list of rows. Returns the rows, and the indices into them."""
    require(x.rank == 3 and indices.rank == 2, "its operands have the wrong ranks")
    return x.reshape((-1, x.shape[2])), indices.astype(I32) + ops.iota(indices.shape, 0) * x.shape[1]


@tosa_op("gather")
def gather(x: Value, indices: Value) -> Value:
    return ops.gather(*_rows(x, indices), axis=0)


@tosa_op("scatter")
def scatter(x: Value, indices: Value, updates: Value) -> Value:
    rows, places = _rows(x, indices)
    return ops.scatter(rows, places.reshape((-1,)), updates.reshape((-1, x.shape[2])), kind=None).reshape(x.shape)


@tosa_op("cond_if")
def cond_if(condition: Value, *arguments: Value, node: MlirNode) -> list[Value]:
    return node.conditional(condition, arguments)


@tosa_op("while_loop")
def while_loop(*first: Value, node: MlirNode) -> list[Value]:
    return node.loop(first)


@tosa_op("custom")
def custom(*operands: Value, operator_name: str = "", **_: Any) -> Value:
    raise NodeError(f'the custom operator "{operator_name}" is not supported', "Express it with TOSA's own operators.")
