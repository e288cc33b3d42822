"""Imports constants, shapes, and the operators that rearrange a tensor."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from converters.formats.onnx.tensors import dtype_of
from converters.importers.onnx.registry import NodeInfo, onnx_op
from converters.importers.operands import axes_in, axis_in, dims, either, ints, known_number, one_of, unit_axes
from converters.importers.run_time import measured
from converters.ir import Array, Value, constant, ops
from converters.ir.builder import check_constant_size
from converters.ir.symbols import (
    Dim,
    Size,
    guard_at_least,
    guard_equal,
    guard_max,
    guard_min,
    is_symbolic,
    product_of,
    static,
    sum_of,
)
from converters.ir.types import F32, F64, I32, I64, TensorType, ceil_divide, is_float, require


@onnx_op("Constant")
def constant_(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Value:
    forms = [
        (value, None),
        (sparse_value, None),
        (value_float, F32),
        (value_floats, F32),
        (value_int, I64),
        (value_ints, I64),
    ]
    given = [constant(data, dtype) for data, dtype in forms if data is not None]
    require(len(given) == 1, "it needs exactly one value")
    return given[0]


@onnx_op("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Array | None = None) -> Value:
    fill = np.zeros((), F32) if value is None else value
    return ops.full(dims(shape, "shape"), fill.item(), fill.dtype)


def _whole_number(x: Value) -> Value | None:
    """Returns a float as int64 if it is a whole constant or was cast from a size, and otherwise None."""
    if x.is_constant:
        return x.astype(I64) if float(x.array.item()).is_integer() else None
    while x.prim in (ops.convert, ops.reshape):
        x = x.operands[0]
    return x.astype(I64) if ops.known_sizes(x) is not None else None


def _range_at_run_time(start: Value, limit: Value, delta: Value) -> Value:
    if is_float(start.dtype):
        if len(whole := [x for x in map(_whole_number, (start, limit, delta)) if x is not None]) == 3:
            return range_(*whole).astype(start.dtype)
        count = ops.ceil((limit - start) / delta)
    else:
        distance, step = ops.select(delta < 0, start - limit, limit - start), ops.maximum(abs(delta), 1)
        count = (distance + step - 1) / step
    return ops.iota((measured(count.astype(I64)),), 0, start.dtype) * delta + start


@onnx_op("Range")
def range_(start: Value, limit: Value, delta: Value) -> Value:
    if any(ops.known_sizes(bound) is None for bound in (start, limit, delta)):
        return _range_at_run_time(*(bound.reshape(()) for bound in (start, limit, delta)))
    first, last, step = (known_number(bound, "bound") for bound in (start, limit, delta))
    require(step != 0, "delta is 0")
    count = math.ceil((last - first) / step) if is_float(start.dtype) else -((first - last) // step)
    if is_symbolic((first, count, step)):
        return ops.iota((guard_max(count, 0),), 0, start.dtype) * delta.reshape(()) + start.reshape(())
    check_constant_size(TensorType(start.dtype, (max(count, 0),)))
    return constant(first + np.arange(max(count, 0)) * step, start.dtype)


@onnx_op("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = x.static_shape
    check_constant_size(TensorType(F64, x.shape))
    return constant(np.eye(rows, columns, k), x.dtype if dtype is None else dtype_of(dtype))


@onnx_op("Identity")
def identity(x: object) -> list[object]:
    """Passes on a tensor, a sequence or an optional."""
    return [x]


@onnx_op("Shape")
def shape_(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return constant(x.shape[start:end], I64)


@onnx_op("Size")
def size_(x: Value) -> Value:
    return constant(x.size, I64)


@onnx_op("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = dims(shape, "shape")
    require(sizes.count(-1) <= 1, "more than one dimension is -1")
    require(all(size == -1 or guard_at_least(size, 0) for size in sizes), "a dimension is negative")
    return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(sizes)])


@onnx_op("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
    return x.reshape((product_of(x.shape[:axis]), product_of(x.shape[axis:])))


@onnx_op("Squeeze")
def squeeze(x: Value, axes_input: Value | None = None, *, axes: Sequence[int] | None = None) -> Value:
    given = either(axes_input, axes, "axes")
    dropped = axes_in(given, x.rank) if given else unit_axes(x)
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


@onnx_op("Unsqueeze")
def unsqueeze(x: Value, axes_input: Value | None = None, *, axes: Sequence[int] | None = None) -> Value:
    added = either(axes_input, axes, "axes") or []
    shape = list(x.shape)
    for axis in sorted(axes_in(added, x.rank + len(added))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@onnx_op("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return x.transpose(range(x.rank)[::-1] if perm is None else perm)


@onnx_op("Expand")
def expand(x: Value, shape: Value) -> Value:
    return ops.broadcast_to(x, ops.common_shape(x.shape, dims(shape, "shape")))


@onnx_op("Tile")
def tile(x: Value, repeats: Value) -> Value:
    counts = dims(repeats, "repeats")
    require(len(counts) == x.rank, f"{len(counts)} repeats for {x.rank} axes")
    return ops.tiled(x, counts)


@onnx_op("Concat")
def concat(*parts: Value, axis: int) -> Value:
    filled = [part for part in parts if part.size != 0] or parts  # Exporters write an empty part with any shape.
    return ops.concat(*filled, axis=axis_in(axis, filled[0].rank))


@onnx_op("Split")
def split_(
    x: Value,
    sizes_input: Value | None = None,
    *,
    axis: int = 0,
    split: Sequence[int] | None = None,
    num_outputs: int | None = None,
    node: NodeInfo,
) -> list[Value]:
    axis = axis_in(axis, x.rank)
    length, count = x.shape[axis], num_outputs or len(node.outputs)
    sizes = dims((split or []) if sizes_input is None else sizes_input, "split")
    if not sizes:
        chunk = ceil_divide(length, count)
        sizes = [guard_max(guard_min(chunk, length - index * chunk), 0) for index in range(len(node.outputs))]
    require(
        guard_equal(sum_of(sizes), length) and all(guard_at_least(size, 0) for size in sizes),
        f"the sizes {sizes} do not add up to {length}",
    )
    edges = itertools.accumulate(sizes, initial=0)
    return [ops.along(x, axis, slice(start, stop)) for start, stop in itertools.pairwise(edges)]


@onnx_op("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    one_of("mode", mode, "DCR", "CRD")
    n, _, h, w = x.shape
    if mode == "DCR":
        blocks = x.reshape((n, blocksize, blocksize, -1, h, w)).transpose((0, 3, 4, 1, 5, 2))
    else:
        blocks = x.reshape((n, -1, blocksize, blocksize, h, w)).transpose((0, 1, 4, 2, 5, 3))
    return blocks.reshape((n, -1, h * blocksize, w * blocksize))


@onnx_op("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int) -> Value:
    n, c, h, w = x.shape
    blocks = x.reshape((n, c, h // blocksize, blocksize, w // blocksize, blocksize))
    return blocks.transpose((0, 3, 5, 1, 2, 4)).reshape((n, -1, h // blocksize, w // blocksize))


def _sources_of_padding(length: Dim, added: tuple[int, int], mode: str) -> Value:
    if not isinstance(length, Size):
        check_constant_size(TensorType(I64, (length + sum(added),)))
        return constant(np.pad(np.arange(length), added, mode))  # type: ignore[call-overload]
    place, last = ops.iota((length + sum(added),), 0) - added[0], constant(length - 1, I32)
    if mode == "edge":
        return ops.minimum(ops.maximum(place, 0), last)
    require(guard_at_least(length, max(added) + (mode == "reflect")), "its padding is longer than the open axis")
    if mode == "reflect":
        return last - abs(last - abs(place))
    return ops.remainder(place + last + 1, last + 1)


@onnx_op("Pad")
def pad_by_attributes(x: Value, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0) -> Value:
    return pad(x, constant(pads, I64), constant(value, x.dtype), mode=mode)


@onnx_op("Pad", since=11)
def pad(
    x: Value, pads: Value, value: Value | None = None, axes: Value | None = None, *, mode: str = "constant"
) -> Value:
    one_of("mode", mode, "constant", "reflect", "edge", "wrap")
    padded_axes = range(x.rank) if axes is None else axes_in(ints(axes, "axes"), x.rank)
    amounts = dims(pads, "pads")
    require(len(amounts) == 2 * len(padded_axes), f"{len(amounts)} pads for {len(padded_axes)} axes")
    by_axis = {axis: (amounts[i], amounts[i + len(padded_axes)]) for i, axis in enumerate(padded_axes)}
    pairs = [by_axis.get(axis, (0, 0)) for axis in range(x.rank)]
    if mode != "constant":
        x = ops.pad_or_crop(x, [(guard_min(before, 0), guard_min(after, 0)) for before, after in pairs], 0)
        for axis, (before, after) in enumerate(pairs):
            added = max(static(before), 0), max(static(after), 0)
            if added == (0, 0):
                continue
            x = ops.gather(x, _sources_of_padding(x.shape[axis], added, mode), axis=axis)
        return x
    if value is None or value.size == 0 or value.is_constant:
        return ops.pad_or_crop(x, pairs, value.array.item() if value is not None and value.size else 0)
    inside = ops.pad_or_crop(ops.full(x.shape, True, np.dtype(bool)), pairs, False)
    return ops.select(inside, ops.pad_or_crop(x, pairs, 0), value.reshape(()))
