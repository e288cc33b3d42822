"""Imports the operators that gather or scatter elements."""

from collections.abc import Sequence
from dataclasses import replace

from converters.importers.operands import axis_in, clamped_start, dims, ints, known_number
from converters.importers.tflite.grids import dequantized
from converters.importers.tflite.node import Node, any_op
from converters.importers.tflite.ops.hybrid import packed_matrix
from converters.ir import Value, constant, ops
from converters.ir.symbols import Dim, guard_at_least, guard_same_shape, product_of, static
from converters.ir.types import I8, I32, is_float, require


def _window_at(x: Value, starts: Value, sizes: Sequence[Dim]) -> Value:
    """Slices at starts that are known only at run time."""
    for axis, size in enumerate(sizes):
        if size != x.shape[axis]:
            x = ops.gather(x, starts[axis : axis + 1].astype(I32) + ops.iota((size,), 0), axis=axis)
    return x


@any_op("SLICE")
def slice_(x: Value, starts: Value, given_sizes: Value) -> Value:
    sizes = dims(given_sizes, "sizes")
    require(starts.shape == (len(sizes),) == (x.rank,), "its starts and sizes do not fit its rank")
    if ops.known_sizes(starts) is None and all(guard_at_least(size, 0) for size in sizes):
        return _window_at(x, starts, sizes)
    firsts = dims(starts, "starts")
    sizes = [n - first if size == -1 else size for n, first, size in zip(x.shape, firsts, sizes, strict=True)]
    return ops.slice_(x, starts=firsts, sizes=sizes, strides=[1] * x.rank)


@any_op("STRIDED_SLICE")
def strided_slice(
    x: Value,
    starts: Value,
    ends: Value,
    given_strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Value:
    """Treats each entry as one item of a Python index. The entry's bits in the masks say of which kind."""
    strides = ints(given_strides, "strides")
    require(starts.shape == ends.shape == (len(strides),), "its starts, ends and strides differ in length")
    named = [n for n in range(len(strides)) if not (ellipsis_mask | new_axis_mask) >> n & 1]
    require(len(named) <= x.rank, "it has more entries than its input has axes")
    unnamed, axis = x.rank - len(named), 0
    for n, stride in enumerate(strides):
        start = starts[n : n + 1]
        if ellipsis_mask >> n & 1:
            axis, unnamed = axis + unnamed, 0
        elif new_axis_mask >> n & 1:
            x, axis = ops.stack([x], axis), axis + 1
        elif shrink_axis_mask >> n & 1:
            index = constant(0, I32) if begin_mask >> n & 1 else start.reshape(())
            x = ops.gather(x, ops.wrap_index(index, length=x.shape[axis]), axis=axis)
        else:
            first = None if begin_mask >> n & 1 else dims(start, "start")[0]
            last = None if end_mask >> n & 1 else dims(ends[n : n + 1], "end")[0]
            if offset and last is not None:  # The end counts from the start.
                last += slice(first, None, stride or 1).indices(static(x.shape[axis]))[0]
            x, axis = ops.along(x, axis, slice(first, last, stride)), axis + 1
    return x


@any_op("GATHER")
def gather(x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Value:
    axis, batched = axis_in(axis, x.rank), batch_dims + indices.rank if batch_dims < 0 else batch_dims
    if batched == 0:
        return ops.gather(x, indices, axis=axis)
    fits = 0 < batched <= axis and guard_same_shape(x.shape[:batched], indices.shape[:batched])
    require(fits, "the batch axes of its data and its indices differ")
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    rows = ops.iota((product_of(before),), 0).reshape((product_of(before[:batched]), -1, 1))
    flat = rows * length + indices.astype(I32).reshape((rows.shape[0], 1, -1))
    return ops.gather(x.reshape((-1, *after)), flat, axis=0).reshape((*before, *indices.shape[batched:], *after))


def _flat_index(indices: Value, shape: Sequence[Dim]) -> tuple[Value, int]:
    """Turns the coordinates on the last axis of `indices` into flat indices. Also returns how many axes they index."""
    depth = static(indices.shape[-1]) if indices.rank else 0
    require(0 < depth <= len(shape), "its indices do not fit its data")
    columns = [indices[..., n : n + 1].reshape(indices.shape[:-1]).astype(I32) for n in range(depth)]
    return ops.flat_index(columns, shape[:depth]), depth


@any_op("GATHER_ND")
def gather_nd(x: Value, indices: Value) -> Value:
    flat, depth = _flat_index(indices, x.shape)
    return ops.gather(x.reshape((-1, *x.shape[depth:])), flat, axis=0)


@any_op("SCATTER_ND")
def scatter_nd(indices: Value, updates: Value, given_shape: Value) -> Value:
    shape = dims(given_shape, "shape")
    flat, depth = _flat_index(indices, shape)
    rows = ops.full((product_of(shape[:depth]), product_of(shape[depth:])), 0, updates.dtype)
    return ops.scatter(rows, flat.reshape((-1,)), updates.reshape((flat.size, rows.shape[1])), kind="sum").reshape(
        shape
    )


@any_op("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(x: Value, update: Value, starts: Value) -> Value:
    """Builds a gather and a select in place of a scatter. Each start is clamped so that the update fits."""
    require(starts.shape == (x.rank,) == (update.rank,), "its update and its starts do not fit its rank")
    is_inside, spread = constant(True), update
    for axis, (length, size) in enumerate(zip(x.shape, update.shape, strict=True)):
        if size != length:
            source = ops.iota((length,), 0) - clamped_start(starts[axis : axis + 1], length - size)
            spread = ops.gather(spread, source, axis=axis)
            is_inside &= ((source >= 0) & (source < size)).reshape(ops.replaced([1] * x.rank, axis, length))
    return ops.select(is_inside, spread, x)


@any_op("EMBEDDING_LOOKUP")
def embedding_lookup(indices: Value, rows: Value, *, node: Node) -> Value:
    if node.block_scales is not None:
        matrix, bits = packed_matrix(rows, node.block_scales)
        return ops.block_rows(indices, *matrix, bits=bits, dtype=node.stated.dtype)
    taken, grid = ops.gather(rows, indices, axis=0), node.input_grids[1]
    if grid is None or not is_float(node.stated.dtype):
        return taken
    if grid.scales.size == 1:
        return dequantized(ops.as_signed(taken), replace(grid, dtype=I8, zeros=grid.zeros * 0))
    scales = ops.gather(constant(grid.scales), indices, axis=0)
    return taken.astype(scales.dtype) * scales.reshape((*indices.shape, *[1] * (rows.rank - 1)))


@any_op("ONE_HOT")
def one_hot(indices: Value, depth: Value, on: Value, off: Value, *, axis: int = 0) -> Value:
    axis = axis_in(axis, indices.rank + 1)
    index = ops.stack([indices], axis)
    classes = ops.iota(ops.replaced(index.shape, axis, known_number(depth, "depth")), axis, indices.dtype)
    return ops.select(ops.equal(index, classes), on.reshape(()), off.reshape(()))


@any_op("SELECT", "SELECT_V2")
def select(condition: Value, a: Value, b: Value, *, node: Node) -> Value:
    if node.name == "SELECT" and condition.rank == 1:  # A vector picks whole rows.
        condition = condition.reshape((-1, *[1] * (a.rank - 1)))
    return ops.select(condition, a, b)


@any_op("REVERSE_SEQUENCE")
def reverse_sequence(x: Value, lengths: Value, *, seq_dim: int = 0, batch_dim: int = 0) -> Value:
    time = ops.iota(x.shape, axis_in(seq_dim, x.rank))
    ends = lengths.astype(I32).reshape(ops.iota(x.shape, axis_in(batch_dim, x.rank)).shape)
    source = ops.broadcast_to(ops.select(time < ends, ends - 1 - time, time), x.shape)
    return ops.take_along(x, source, axis_in(seq_dim, x.rank))


@any_op("MATRIX_DIAG", "MATRIX_SET_DIAG")
def set_diagonal(first: Value, diagonal: Value | None = None) -> Value:
    if diagonal is None:
        first, diagonal = ops.full((*first.shape, *first.shape[-1:]), 0, first.dtype), first
    require(first.rank == diagonal.rank + 1 >= 2, "its diagonal does not fit its matrices")
    rows, columns = (ops.iota(first.shape[-2:], axis) for axis in (0, 1))
    return ops.select(ops.equal(rows, columns), ops.gather(diagonal, rows, axis=diagonal.rank - 1), first)
