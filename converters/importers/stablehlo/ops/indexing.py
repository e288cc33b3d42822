"""Imports the ops that read or write at positions known only at run time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from converters.diagnostics import NodeError
from converters.importers.mlir.walker import MlirNode
from converters.importers.operands import clamped_start, dims, ints
from converters.importers.stablehlo.ops.movement import Ints
from converters.importers.stablehlo.ops.regions import ScalarFunction
from converters.importers.stablehlo.ops.table import stablehlo_op
from converters.ir import Shape, Value, constant, ops
from converters.ir.symbols import Dim, Size, guard_at_least, guard_max, guard_min, product_of
from converters.ir.types import BOOL, I8, I32, highest, is_float, require

_MOST_SEQUENTIAL_UPDATES = 256


def _slice_at(x: Value, axis: int, start: Value, size: Dim, stride: int = 1) -> Value:
    """Takes `size` elements along one axis. The start is clamped so that they all lie inside."""
    if (last := x.shape[axis] - (size - 1) * stride - 1) == 0 and stride == 1:
        return x
    if ops.known_sizes(start) is None or size == 0:
        return ops.gather(x, ops.iota((size,), 0) * stride + clamped_start(start.reshape(()), last), axis=axis)
    starts: list[Dim] = [0] * x.rank
    starts[axis] = guard_min(guard_max(dims(start, "start")[0], 0), last)
    sizes, strides = ops.replaced(x.shape, axis, size), ops.replaced([1] * x.rank, axis, stride)
    return ops.slice_(x, starts=starts, sizes=sizes, strides=strides)


@stablehlo_op("dynamic_slice")
def dynamic_slice(x: Value, *starts: Value, slice_sizes: Ints) -> Value:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        x = _slice_at(x, axis, start, size)
    return x


@stablehlo_op("real_dynamic_slice")
def real_dynamic_slice(x: Value, starts: Value, limits: Value, given_strides: Value) -> Value:
    """Slices by operands. The starts may depend on data if the limits are written as the starts plus known sizes."""
    if limits.prim is ops.add and starts in limits.operands:
        spans = dims(limits.operands[limits.operands[0] is starts], "sizes")
    else:
        spans = [limit - start for start, limit in zip(dims(starts, "starts"), dims(limits, "limits"), strict=True)]
    for axis, (span, stride) in enumerate(zip(spans, ints(given_strides, "strides"), strict=True)):
        require(stride > 0 and guard_at_least(span, 0), "a stride is not positive, or a limit is below its start")
        x = _slice_at(x, axis, starts[axis : axis + 1], (span + stride - 1) // stride, stride)
    return x


@stablehlo_op("dynamic_update_slice")
def dynamic_update_slice(x: Value, update: Value, *starts: Value) -> Value:
    if update.size == 0:
        return x
    inside = constant(True, BOOL)
    for axis, (start, size, length) in enumerate(zip(starts, update.shape, x.shape, strict=True)):
        if size != length:
            offset = ops.iota((length,), 0) - clamped_start(start, length - size)
            update = update if size == 1 else ops.gather(update, offset, axis=axis)
            inside &= ((offset >= 0) & (offset < size)).reshape(ops.replaced([1] * x.rank, axis, length))
    return ops.broadcast(ops.select(inside, update, x), shape=x.shape)


@dataclass
class _Windows:
    """Locates the windows of a gather or a scatter in its operand."""

    axes: list[int]  # The axes along which a window is not the whole operand.
    rest: list[int]
    rows: Value  # Flat indices into `axes`, as [*batch, *window along `axes`].
    inside: Value  # True where a window needed no clamping.

    @classmethod
    def of(
        cls,
        shape: Shape,
        sizes: Sequence[Dim],
        indices: Value,
        vector_axis: int,
        mapped: Ints,
        batching: Mapping[int, int],
    ) -> "_Windows":
        vectors = indices.reshape((*indices.shape, 1)) if vector_axis == indices.rank else indices
        vectors = ops.move_axis(vectors, vector_axis, -1)
        batch = vectors.shape[:-1]
        axes = [axis for axis, size in enumerate(sizes) if size != shape[axis]]
        whole, column = (*batch, *(sizes[axis] for axis in axes)), (*batch, *[1] * len(axes))
        starts = {axis: vectors[..., n : n + 1].reshape(column) for n, axis in enumerate(mapped)}
        starts |= {axis: ops.iota(whole, along - (along > vector_axis)) for axis, along in batching.items()}
        inside, coordinates = constant(True, BOOL), []
        for axis, start in starts.items():
            if isinstance(last := shape[axis] - sizes[axis], Size):
                inside &= (start >= 0) & ((start if start.dtype.itemsize >= 4 else start.astype(I32)) <= last)
            else:
                inside &= (start >= 0) & (start <= min(last, highest(start.dtype)))
        for number, axis in enumerate(axes):
            start = clamped_start(starts.get(axis, constant(0, I32)), shape[axis] - sizes[axis])
            coordinates.append(start + ops.iota(whole, len(batch) + number))
        rows = ops.flat_index(coordinates, [shape[axis] for axis in axes]) if axes else constant(0, I32)
        return cls(axes, [n for n in range(len(shape)) if n not in axes], ops.broadcast_to(rows, whole), inside)

    def as_rows(self, x: Value) -> Value:
        turned = x.transpose([*self.axes, *self.rest])
        return turned.reshape((product_of(turned.shape[: len(self.axes)]), product_of(turned.shape[len(self.axes) :])))

    def layout(self, sizes: Sequence[Dim], dropped: Ints, window_axes: Ints) -> tuple[list[Dim], list[int]]:
        """Returns the shape of the gathered windows, and the transpose from that to the op's own order of axes."""
        kept = [axis for axis in (*self.axes, *self.rest) if axis not in dropped]
        batch = self.rows.shape[: self.rows.rank - len(self.axes)]
        windows, batches = iter(len(batch) + kept.index(axis) for axis in sorted(kept)), iter(range(len(batch)))
        order = [next(windows if axis in window_axes else batches) for axis in range(len(batch) + len(kept))]
        return [*batch, *(sizes[axis] for axis in kept)], order


@stablehlo_op("gather", "dynamic_gather")
def gather(
    x: Value,
    indices: Value,
    sizes_operand: Value | None = None,
    *,
    dimension_numbers: Mapping[str, Any],
    slice_sizes: Ints = (),
    indices_are_sorted: bool = False,
    node: MlirNode,
) -> Value:
    if 0 in (node.type.shape or ()):
        return ops.full(node.shape, 0, x.dtype)
    sizes = dims(slice_sizes if sizes_operand is None else sizes_operand, "slice sizes")
    numbers = dimension_numbers.get
    batching = dict(zip(numbers("operand_batching_dims", []), numbers("start_indices_batching_dims", []), strict=True))
    windows = _Windows.of(
        x.shape, sizes, indices, numbers("index_vector_dim", 0), numbers("start_index_map", []), batching
    )
    shape, order = windows.layout(sizes, [*numbers("collapsed_slice_dims", []), *batching], numbers("offset_dims", []))
    return ops.gather(windows.as_rows(x), windows.rows, axis=0).reshape(shape).transpose(order)


def scattered(
    tensors: list[Value], rows: Value, updates: list[Value], body: ScalarFunction, is_unique: bool
) -> list[Value]:
    """Scatters rows as `ops.scatter` does, and combines them with any region."""
    if body.kind or body.results == body.arguments[len(tensors) :]:
        return [ops.scatter(x, rows, update, kind=body.kind) for x, update in zip(tensors, updates, strict=True)]
    if not is_unique and rows.static_size > _MOST_SEQUENTIAL_UPDATES:
        hint = "Combine with one of add, multiply, maximum and minimum, or promise unique_indices."
        raise NodeError(f"its region must be applied to {rows.size:,} updates one after another", hint)
    for part in [slice(None)] if is_unique else (slice(n, n + 1) for n in range(rows.static_size)):
        merged = body(*(ops.gather(x, rows[part], axis=0) for x in tensors), *(update[part] for update in updates))
        tensors = [ops.scatter(x, rows[part], update, kind=None) for x, update in zip(tensors, merged, strict=True)]
    return tensors


@stablehlo_op("scatter")
def scatter(
    *operands: Value,
    scatter_dimension_numbers: Mapping[str, Any],
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    node: MlirNode,
) -> list[Value]:
    """Skips a window whole if it is partly out of bounds, as XLA does and JAX relies on."""
    count, numbers = len(operands) // 2, scatter_dimension_numbers.get
    dtypes = [node.walker.dtype_of(type) for type in node.operation.results.values()]
    tensors, updates = (list(map(Value.astype, part, dtypes)) for part in (operands[:count], operands[count + 1 :]))
    shape, window_axes = tensors[0].shape, numbers("update_window_dims", [])
    if 0 in (tensors[0].size, updates[0].size):
        return tensors
    batching = dict(zip(numbers("input_batching_dims", []), numbers("scatter_indices_batching_dims", []), strict=True))
    dropped, lengths = (
        [*numbers("inserted_window_dims", []), *batching],
        (updates[0].shape[n] for n in window_axes),
    )
    sizes = [1 if axis in dropped else next(lengths) for axis in range(len(shape))]
    mapped = numbers("scatter_dims_to_operand_dims", [])
    windows = _Windows.of(shape, sizes, operands[count], numbers("index_vector_dim", 0), mapped, batching)
    rows = ops.select(windows.inside, windows.rows, -1).reshape((-1,))
    order = ops.inverse(windows.layout(sizes, dropped, window_axes)[1])
    results = scattered(
        list(map(windows.as_rows, tensors)),
        rows,
        [
            update.transpose(order).reshape((rows.size, product_of(shape[n] for n in windows.rest)))
            for update in updates
        ],
        ScalarFunction.of(node.regions[0], dtypes * 2),
        unique_indices,
    )
    turned = [*windows.axes, *windows.rest]
    return [x.reshape([shape[axis] for axis in turned]).transpose(ops.inverse(turned)) for x in results]


def top_k(x: Value, count: Dim) -> Sequence[Value]:
    if is_float(x.dtype):
        positions = ops.top_in_total_order(x, count=count)
    else:
        positions = ops.argsort(x.astype(I8) if x.dtype == BOOL else x, axis=x.rank - 1, descending=True, count=count)
    return [ops.take_along(x, positions, x.rank - 1), positions]
