"""Imports the operators that pick elements."""

from collections.abc import Sequence

from converters.importers.onnx.registry import NodeInfo, onnx_op
from converters.importers.operands import axes_in, axis_in, dims, ints, known_number
from converters.importers.run_time import measured
from converters.ir import Value, constant, ops
from converters.ir.symbols import Dim, guard_at_least, guard_greater, guard_max, most_of, product_of, static
from converters.ir.types import I32, I64, require


@onnx_op("Slice")
def slice_by_attributes(
    x: Value, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Value:
    return slice_(x, constant(starts, I64), constant(ends, I64), None if axes is None else constant(axes, I64))


@onnx_op("Slice", since=10)
def slice_(x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None) -> Value:
    firsts, lasts = dims(starts, "starts"), dims(ends, "ends")
    sliced = range(len(firsts)) if axes is None else axes_in(ints(axes, "axes"), x.rank)
    strides = [1] * len(firsts) if steps is None else ints(steps, "steps")
    index = [slice(None)] * x.rank
    for axis, first, last, stride in zip(sliced, firsts, lasts, strides, strict=True):
        # Going backward, ONNX clamps a start before the beginning to 0, where Python takes nothing.
        index[axis] = slice(guard_max(first, -x.shape[axis]), last, stride)
    return x[tuple(index)]


def wrapped(indices: Value, length: Dim) -> Value:
    if indices.is_constant and indices.size:
        extremes = int(indices.array.min()), int(indices.array.max())
        is_inside = guard_at_least(extremes[0], -length) and guard_greater(length, extremes[1])
        require(is_inside, f"an index is out of range for length {length}")
        if extremes[0] >= 0:
            return indices
    return ops.wrap_index(indices, length=length)


@onnx_op("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = axis_in(axis, x.rank)
    return ops.gather(x, wrapped(indices, x.shape[axis]), axis=axis)


def _flat_index(coordinates: Sequence[Value], shape: Sequence[Dim]) -> Value:
    return ops.flat_index([coordinate.astype(I64) for coordinate in coordinates], shape)


@onnx_op("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = axis_in(axis, x.rank)
    require(indices.rank == x.rank, "the data and the indices differ in rank")
    return ops.take_along(x, wrapped(indices, x.shape[axis]).astype(I64), axis)


@onnx_op("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    positions, depth = indices.shape[:-1], batch_dims + static(indices.shape[-1])
    require(depth <= x.rank, "the indices address more axes than the data has")
    coordinates = [ops.iota(positions, axis) for axis in range(batch_dims)]
    for column, length in enumerate(x.shape[batch_dims:depth]):
        coordinates.append(wrapped(indices[..., column : column + 1].reshape(positions), length))
    rows = x.reshape((product_of(x.shape[:depth]), *x.shape[depth:]))
    return ops.gather(rows, _flat_index(coordinates, x.shape[:depth]), axis=0)


@onnx_op("TopK")
def top_k_by_attribute(x: Value, *, k: int, axis: int = -1) -> tuple[Value, Value]:
    return top_k(x, constant(k, I64), axis=axis)


@onnx_op("TopK", since=10)
def top_k(x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    """Sorts the results even if `sorted` is 0, which allows any order."""
    require(k.size == 1, f"its k has the shape {list(k.shape)}, and must be one number")
    axis = axis_in(axis, x.rank)
    count = measured(k, most_of(x.shape[axis]))
    positions = ops.argsort(x, axis=axis, descending=bool(largest), count=count)
    return ops.take_along(x, positions, axis), positions.astype(I64)


@onnx_op("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1, node: NodeInfo) -> Value:
    classes, axis = int(known_number(depth, "depth")), axis_in(axis, indices.rank + 1)
    index = indices.astype(I64).reshape((*indices.shape[:axis], 1, *indices.shape[axis:]))
    index = ops.wrap_index(index, length=classes) if node.opset >= 11 else index
    is_hot = ops.equal(index, ops.iota(ops.replaced(index.shape, axis, classes), axis, I64))
    return ops.select(is_hot, values[1:2].reshape(()), values[0:1].reshape(()))


@onnx_op("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    diagonal = ops.iota(x.shape[-2:], 1, I64) - ops.iota(x.shape[-2:], 0, I64)
    offset = 0 if k is None else k.reshape(())
    return ops.select(diagonal >= offset if upper else diagonal <= offset, x, 0)


@onnx_op("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    require({batch_axis, time_axis} == {0, 1}, "the batch and time axes must be the first two")
    time, batch = ops.iota(x.shape[:2], time_axis), ops.iota(x.shape[:2], batch_axis)
    ends = lengths.astype(I32).reshape(batch.shape)
    source = ops.select(time < ends, ends - 1 - time, time)
    rows = x.reshape((x.shape[0] * x.shape[1], *x.shape[2:]))
    return ops.gather(rows, ops.flat_index([batch, source] if time_axis else [source, batch], x.shape[:2]), axis=0)
