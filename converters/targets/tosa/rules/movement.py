"""Data movement and reductions: one axis at a time, and within TOSA's rank."""

import math
from collections.abc import Callable

from converters.ir import Trait, Value, ops
from converters.ir.types import BOOL, I8, I32, U32
from converters.targets.tosa import native
from converters.targets.tosa.legality import LEGALITY, MAX_OPERANDS, MAX_RANK


def _by_axis(x: Value, axis: int, change: Callable[[Value], Value]) -> Value:
    """Changes one axis, as the middle one of three."""
    changed = change(ops.around_axis(x, axis))
    return changed.reshape(ops.replaced(x.static_shape, axis, changed.static_shape[1]))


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
        x = _by_axis(x, axis, lambda rows, span=span: _every_nth(rows, *span))  # type: ignore[misc]
    return x


@LEGALITY.rule(ops.reverse, ops.reduce, ops.argmax)
def _one_axis_at_a_time(op: Value) -> Value | None:
    (x,) = op.operands
    key = "axis" if op.prim is ops.argmax else "axes"
    axes = [op.attrs[key]] if key == "axis" else op.attrs[key]
    if len(axes) == 1 and x.rank <= MAX_RANK:
        return None
    for axis in axes:
        if x.rank <= MAX_RANK:
            x = op.with_operands(x, axes=[axis])
        else:
            x = _by_axis(x, axis, lambda rows: op.with_operands(rows, **{key: 1 if key == "axis" else [1]}))
    return x


@LEGALITY.rule(ops.pad)
def _pad_by_axis(op: Value) -> Value:
    (x,) = op.operands
    for axis, pads in enumerate(op.attrs["pads"]):
        padded = op.with_operands(ops.around_axis(x, axis), pads=[(0, 0), pads, (0, 0)])
        x = padded.reshape(ops.replaced(x.static_shape, axis, op.static_shape[axis]))
    return x


@LEGALITY.rule(ops.broadcast)
def _broadcast_by_axis(op: Value) -> Value:
    (x,) = op.operands
    for axis, size in enumerate(op.shape):
        rows = ops.around_axis(x, axis)
        x = ops.broadcast(rows, shape=ops.replaced(rows.static_shape, 1, size)).reshape(
            ops.replaced(x.static_shape, axis, size)
        )
    return x


@LEGALITY.rule(ops.concat)
def _smaller_concats(op: Value) -> Value | None:
    parts, axis = op.operands, op.attrs["axis"]
    if op.rank > MAX_RANK:
        return ops.concat(*(ops.around_axis(part, axis) for part in parts), axis=1).reshape(op.shape)
    if len(parts) <= MAX_OPERANDS:
        return None
    chunks = [parts[start : start + MAX_OPERANDS] for start in range(0, len(parts), MAX_OPERANDS)]
    return ops.concat(*(ops.concat(*chunk, axis=axis) for chunk in chunks), axis=axis)


@LEGALITY.rule(ops.transpose)
def _transpose_by_moves(op: Value) -> Value:
    """Brings each axis forward to its place with a transpose of rank 4."""
    (x,) = op.operands
    order, sizes = list(range(x.rank)), list(x.shape)
    for place, axis in enumerate(op.attrs["perm"]):
        at = order.index(axis)
        blocks = (math.prod(sizes[:place]), math.prod(sizes[place:at]), sizes[at], -1)
        x = x.reshape(blocks).transpose((0, 2, 1, 3))
        order.insert(place, order.pop(at))
        sizes.insert(place, sizes.pop(at))
    return x.reshape(op.shape)


@LEGALITY.rule()
def _flatten_elementwise(op: Value) -> Value | None:
    if Trait.ELEMENTWISE not in op.prim.traits or op.rank <= MAX_RANK:
        return None
    whole = (x if x.static_size == 1 else ops.broadcast(x, shape=op.static_shape) for x in op.operands)
    return op.with_operands(*(x.reshape((-1,)) for x in whole)).reshape(op.shape)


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
