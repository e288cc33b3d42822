"""Imports the operators that reshape, join, split and pad, and those that compute on shapes."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from converters.importers.builders.windows import padded
from converters.importers.operands import axes_in, axis_in, dim_pairs, dims, floor_divide, ints, known_number, unit_axes
from converters.importers.tflite.grids import dequantized, quantized
from converters.importers.tflite.node import Node, any_op
from converters.importers.tflite.ops.common import activated
from converters.ir import Shape, TensorType, Value, constant, ops
from converters.ir.builder import check_constant_size
from converters.ir.symbols import Dim, guard_at_least, guard_equal, is_symbolic, sum_of
from converters.ir.types import I32, U8, require


@any_op("DENSIFY")
def densify(x: Value) -> Value:
    """Returns its operand, since a sparse constant is expanded when it is read."""
    return x


@any_op("SHAPE")
def shape_of(x: Value, *, out_type: int = 0, node: Node) -> Value:
    return constant(x.shape, node.stated.dtype)


@any_op("RANK")
def rank_of(x: Value) -> Value:
    return constant(x.rank, I32)


@any_op("BROADCAST_ARGS")
def broadcast_args(a: Value, b: Value) -> Value:
    return constant(ops.common_shape(dims(a, "shape"), dims(b, "shape")), a.dtype)


@any_op("BROADCAST_TO")
def broadcast_to(x: Value, shape: Value) -> Value:
    return ops.broadcast_to(x, dims(shape, "shape"))


@any_op("FILL")
def fill(shape: Value, filler: Value) -> Value:
    return ops.broadcast_to(filler.reshape(()), dims(shape, "shape"))


@any_op("ZEROS_LIKE")
def zeros_like(x: Value) -> Value:
    return ops.full(x.shape, 0, x.dtype)


@any_op("RANGE")
def range_(start: Value, limit: Value, delta: Value) -> Value:
    first, end, step = known_number(start, "start"), known_number(limit, "limit"), known_number(delta, "delta")
    if is_symbolic((first, end, step)):
        open_count = -floor_divide(first - end, step)
        require(guard_at_least(open_count, 0), "its step does not lead from its start to its limit")
        return ops.iota((open_count,), 0, start.dtype) * delta.reshape(()) + start.reshape(())
    require(step and 0 <= (end - first) / step < 2**62, "its step does not lead from its start to its limit")
    count = math.ceil((end - first) / step)
    check_constant_size(TensorType(start.dtype, (count,)))
    return constant(first + np.arange(count) * step, start.dtype)


@any_op("RESHAPE")
def reshape(x: Value, shape: Value | None = None, *, new_shape: Sequence[int] = ()) -> Value:
    """Takes the shape from an operand, or from an option in old files, which write a scalar's as [0]."""
    if shape is not None and shape.rank == 1 and shape.dtype == I32:
        return x.reshape(dims(shape, "shape"))
    return x.reshape(() if list(new_shape) == [0] else new_shape)


@any_op("SQUEEZE")
def squeeze(x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    dropped = axes_in(squeeze_dims, x.rank) or unit_axes(x)
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


@any_op("EXPAND_DIMS")
def expand_dims(x: Value, axis: Value) -> Value:
    return ops.stack([x], axis_in(int(known_number(axis, "axis")), x.rank + 1))


@any_op("TRANSPOSE")
def transpose(x: Value, perm: Value) -> Value:
    return x.transpose(axes_in(ints(perm, "permutation"), x.rank))


@any_op("REVERSE_V2")
def reverse(x: Value, axes: Value) -> Value:
    return ops.reverse(x, axes=sorted(axes_in(ints(axes, "axes"), x.rank)))


@any_op("TILE")
def tile(x: Value, multiples: Value) -> Value:
    require(multiples.size == x.rank, f"it has {multiples.size} multiples for rank {x.rank}")
    return ops.tiled(x, dims(multiples, "multiples"))


@any_op("CONCATENATION")
def concatenation(first: Value, *others: Value, axis: int = 0, fused_activation_function: int = 0, node: Node) -> Value:
    parts, output = [first, *others], node.output_grid
    for number, grid in enumerate(node.input_grids):  # Only uint8 parts may have scales of their own.
        if grid and output and grid.dtype == U8 and (grid.scale, grid.zero) != (output.scale, output.zero):
            parts[number] = quantized(dequantized(parts[number], grid), output)
    return activated(ops.concat(*parts, axis=axis_in(axis, first.rank)), fused_activation_function, output)


@any_op("PACK")
def pack(first: Value, *others: Value, values_count: int = 0, axis: int = 0) -> Value:
    return ops.stack([first, *others], axis_in(axis, first.rank + 1))


def _pieces(x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    fits = guard_equal(sum_of(sizes), x.shape[axis]) and all(guard_at_least(size, 0) for size in sizes)
    require(fits, f"it can't split {x.shape[axis]} into {list(sizes)}")
    starts = itertools.accumulate(sizes, initial=0)
    return [_part(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def _part(x: Value, axis: int, start: Dim, size: Dim) -> Value:
    starts: list[Dim] = [0] * x.rank
    starts[axis] = start
    return ops.slice_(x, starts=starts, sizes=ops.replaced(x.shape, axis, size), strides=[1] * x.rank)


@any_op("UNPACK")
def unpack(x: Value, *, num: int = 0, axis: int = 0) -> list[Value]:
    axis = axis_in(axis, x.rank)
    require(num > 0 and guard_equal(num, x.shape[axis]), f"it can't unpack {x.shape[axis]} into {num}")
    return [part.reshape(x.shape[:axis] + x.shape[axis + 1 :]) for part in _pieces(x, axis, [1] * num)]


@any_op("SPLIT")
def split(given_axis: Value, x: Value, *, num_splits: int = 0) -> list[Value]:
    axis = axis_in(int(known_number(given_axis, "axis")), x.rank)
    length = x.shape[axis]
    require(num_splits > 0 and guard_at_least(length, num_splits), f"it can't split {length} into {num_splits}")
    return _pieces(x, axis, [length // num_splits] * num_splits)


@any_op("SPLIT_V")
def split_by_sizes(x: Value, given_sizes: Value, given_axis: Value, *, num_splits: int = 0) -> list[Value]:
    axis, sizes = axis_in(int(known_number(given_axis, "axis")), x.rank), dims(given_sizes, "sizes")
    require(sizes, "it has no sizes")
    rest = x.shape[axis] - sum_of(size for size in sizes if size != -1)
    return _pieces(x, axis, [rest if size == -1 else size for size in sizes])


def _pairs(amounts: Value, count: int, what: str) -> list[tuple[Dim, Dim]]:
    require(amounts.shape == (count, 2), f"its {what} have the shape {list(amounts.shape)}, not [{count}, 2]")
    return dim_pairs(amounts, what)


def _stored_zero(node: Node) -> int:
    return node.output_grid.zero if node.output_grid else 0


@any_op("PAD", "PADV2")
def pad(x: Value, amounts: Value, filler: Value | None = None, *, node: Node) -> Value:
    pads = _pairs(amounts, x.rank, "paddings")
    if filler is None:
        return ops.pad(x, pads=pads, value=_stored_zero(node))
    return padded(x, filler.reshape(()), pads)


@any_op("STABLEHLO_PAD")
def pad_between(
    x: Value,
    filler: Value,
    *,
    edge_padding_low: Sequence[int] = (),
    edge_padding_high: Sequence[int] = (),
    interior_padding: Sequence[int] = (),
) -> Value:
    fits = len(edge_padding_low) == len(edge_padding_high) == len(interior_padding) == x.rank
    require(fits, "its paddings do not fit its rank")
    pads = list(zip(edge_padding_low, edge_padding_high, strict=True))
    return ops.padded(x, filler.reshape(()), pads, [gap + 1 for gap in interior_padding])


@any_op("DILATE")
def dilate(x: Value, steps: Value, filler: Value) -> Value:
    require(steps.size == x.rank, "its dilations do not fit its rank")
    return ops.padded(x, filler.reshape(()), [(0, 0)] * x.rank, ints(steps, "dilations"))


@any_op("MIRROR_PAD")
def mirror_pad(x: Value, amounts: Value, *, mode: int = 0) -> Value:
    """Pads with a mirror image, which includes the edge itself in mode 1."""
    skipped = 0 if mode else 1
    for axis, (before, after) in enumerate(_pairs(amounts, x.rank, "paddings")):
        room = x.shape[axis] - skipped
        fits = all(guard_at_least(n, 0) and guard_at_least(room, n) for n in (before, after))
        require(fits, "its paddings exceed its input")
        ends = _part(x, axis, skipped, before), _part(x, axis, room - after, after)
        head, tail = (ops.reverse(end, axes=[axis]) for end in ends)
        x = ops.concat(head, x, tail, axis=axis)
    return x


def _image_shape(x: Value, block_size: int) -> Shape:
    require(x.rank == 4 and block_size > 0, "it needs an input of rank 4 and a positive block size")
    return x.shape


@any_op("DEPTH_TO_SPACE")
def depth_to_space(x: Value, *, block_size: int = 0) -> Value:
    batch, height, width, _ = _image_shape(x, block_size)
    if is_symbolic(x.shape):  # Joining open axes would make padding move every element.
        blocks = x.reshape((batch, height, width, block_size, -1)).transpose((0, 1, 3, 2, 4))
    else:
        blocks = x.reshape((batch * height, width, block_size, -1)).transpose((0, 2, 1, 3))
    return blocks.reshape((batch, height * block_size, width * block_size, -1))


@any_op("SPACE_TO_DEPTH")
def space_to_depth(x: Value, *, block_size: int = 0) -> Value:
    batch, height, width, channels = _image_shape(x, block_size)
    rows, columns = height // block_size, width // block_size
    blocks = x.reshape((batch * rows, block_size, columns, block_size * channels)).transpose((0, 2, 1, 3))
    return blocks.reshape((batch, rows, columns, -1))


def _blocks_of(x: Value, block_shape: Value) -> list[int]:
    blocks = ints(block_shape, "block shape")
    require(0 < len(blocks) == x.rank - 2 and min(blocks) > 0, "its block shape does not fit its input")
    return blocks


@any_op("SPACE_TO_BATCH_ND")
def space_to_batch(x: Value, block_shape: Value, amounts: Value, *, node: Node) -> Value:
    blocks = _blocks_of(x, block_shape)
    x = ops.pad(x, pads=[(0, 0), *_pairs(amounts, len(blocks), "paddings"), (0, 0)], value=_stored_zero(node))
    batch, *space, channels = x.shape
    counts, last = [size // block for size, block in zip(space, blocks, strict=True)], 2 * len(blocks) + 1
    x = x.reshape((batch, *(n for pair in zip(counts, blocks, strict=True) for n in pair), channels))
    return x.transpose((*range(2, last, 2), 0, *range(1, last, 2), last)).reshape((-1, *counts, channels))


@any_op("BATCH_TO_SPACE_ND")
def batch_to_space(x: Value, block_shape: Value, crops: Value) -> Value:
    blocks = _blocks_of(x, block_shape)
    (_, *counts, channels), rank = x.shape, len(blocks)
    paired = [axis for number in range(rank) for axis in (rank + 1 + number, number)]
    x = x.reshape((*blocks, -1, *counts, channels)).transpose((rank, *paired, 2 * rank + 1))
    x = x.reshape((-1, *(count * block for count, block in zip(counts, blocks, strict=True)), channels))
    for axis, (before, after) in enumerate(_pairs(crops, rank, "crops"), 1):
        x = _part(x, axis, before, x.shape[axis] - before - after)
    return x
