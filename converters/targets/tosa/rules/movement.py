"""Data movement and reductions: one axis at a time, and within TOSA's rank."""

from converters.ir import Trait, Value, ops
from converters.ir.types import BOOL, I8, I32, U32
from converters.passes import fewer_axes
from converters.targets.tosa import native
from converters.targets.tosa.legality import LEGALITY, MAX_OPERANDS, MAX_RANK
from converters.targets.tosa.resizing import native_resize

LEGALITY.rule(ops.pad)(fewer_axes.pad_by_axis)
LEGALITY.rule(ops.broadcast)(fewer_axes.broadcast_by_axis)
LEGALITY.rule(ops.transpose)(fewer_axes.transpose_by_moves)


@LEGALITY.rule(ops.resize, ops.resize_nearest)
def _native_resize(op: Value) -> Value | None:
    return native_resize(op)


def _every_nth(rows: Value, start: int, size: int, stride: int) -> Value:
    rows = rows[:, start : start + size * stride]
    if stride == 1:
        return rows
    whole = ops.pad_axis(rows, 1, 0, size * stride - rows.static_shape[1], 0)
    return whole.reshape((rows.shape[0], size, stride, -1))[:, :, :1].reshape((rows.shape[0], size, -1))


@LEGALITY.rule(ops.slice_)
def _slice_by_axis(op: Value) -> Value:
    (x,) = op.operands
    for axis, span in enumerate(zip(op.attrs["starts"], op.attrs["sizes"], op.attrs["strides"], strict=True)):
        x = fewer_axes.by_axis(x, axis, lambda rows, span=span: _every_nth(rows, *span))  # type: ignore[misc]
    return x


@LEGALITY.rule(ops.reverse, ops.reduce, ops.argmax)
def _one_axis_at_a_time(op: Value) -> Value | None:
    (x,) = op.operands
    if x.rank > MAX_RANK:
        return fewer_axes.along_each_axis(op)
    if op.prim is ops.argmax or len(op.attrs["axes"]) == 1:
        return None
    for axis in op.attrs["axes"]:
        x = op.with_operands(x, axes=[axis])
    return x


@LEGALITY.rule(ops.concat)
def _smaller_concats(op: Value) -> Value | None:
    parts, axis = op.operands, op.attrs["axis"]
    if op.rank > MAX_RANK:
        return fewer_axes.concat_around_axis(op)
    if len(parts) <= MAX_OPERANDS:
        return None
    chunks = [parts[start : start + MAX_OPERANDS] for start in range(0, len(parts), MAX_OPERANDS)]
    return ops.concat(*(ops.concat(*chunk, axis=axis) for chunk in chunks), axis=axis)


@LEGALITY.rule()
def _flatten_elementwise(op: Value) -> Value | None:
    return fewer_axes.flat_elementwise(op) if Trait.ELEMENTWISE in op.prim.traits and op.rank > MAX_RANK else None


@LEGALITY.rule(ops.gather)
def _gather_rows(op: Value) -> Value:
    (x, indices), axis = op.operands, op.attrs["axis"]
    if x.dtype == BOOL:
        return op.with_operands(x.astype(I8), indices).astype(BOOL)
    last = x.shape[axis] - 1
    flat = indices.reshape((1, -1))
    in_range = ops.clip((ops.minimum(flat, last) if flat.dtype == U32 else flat).astype(I32), 0, last)
    outer, length, inner = (view := ops.around_axis(x, axis)).shape
    rows = native.tosa_gather(view.transpose((1, 0, 2)).reshape((1, length, -1)), in_range)
    return rows.reshape((indices.size, outer, inner)).transpose((1, 0, 2)).reshape(op.shape)
