"""Rewrites ops to work on tensors of rank 4 or less, between reshapes, for targets that limit ranks."""

import math
from collections.abc import Callable
from functools import partial

from converters.ir import Value, ops


def by_axis(x: Value, axis: int, change: Callable[[Value], Value]) -> Value:
    """Applies `change` to a view of rank 3 that has `axis` in the middle."""
    changed = change(ops.around_axis(x, axis))
    return changed.reshape(ops.replaced(x.static_shape, axis, changed.static_shape[1]))


def along_each_axis(op: Value) -> Value:
    """Applies an op to a view of rank 3, once for its `axis` or for each of its `axes`."""
    (x,), is_single = op.operands, "axis" in op.attrs
    for axis in [op.attrs["axis"]] if is_single else op.attrs["axes"]:
        x = by_axis(x, axis, partial(op.with_operands, **({"axis": 1} if is_single else {"axes": [1]})))
    return x


def pad_by_axis(op: Value) -> Value:
    (x,) = op.operands
    for axis, pads in enumerate(op.attrs["pads"]):
        padded = op.with_operands(ops.around_axis(x, axis), pads=[(0, 0), pads, (0, 0)])
        x = padded.reshape(ops.replaced(x.static_shape, axis, op.static_shape[axis]))
    return x


def broadcast_by_axis(op: Value) -> Value:
    (x,) = op.operands
    for axis, size in enumerate(op.shape):
        rows = ops.around_axis(x, axis)
        wider = ops.broadcast(rows, shape=ops.replaced(rows.static_shape, 1, size))
        x = wider.reshape(ops.replaced(x.static_shape, axis, size))
    return x


def concat_around_axis(op: Value) -> Value:
    return ops.concat(*(ops.around_axis(part, op.attrs["axis"]) for part in op.operands), axis=1).reshape(op.shape)


def transpose_by_moves(op: Value) -> Value:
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


def flat_elementwise(op: Value) -> Value:
    whole = (x if x.static_size == 1 else ops.broadcast(x, shape=op.static_shape) for x in op.operands)
    return op.with_operands(*(x.reshape((-1,)) for x in whole)).reshape(op.shape)


def matmul_of_rank_3(op: Value) -> Value | None:
    a, b = op.operands
    if a.rank == b.rank == 3:
        return None
    batch = math.prod(b.shape[:-2])
    matrices = a.reshape((batch, -1, a.shape[-1])), b.reshape((batch, *b.shape[-2:]))
    return op.with_operands(*matrices).reshape(op.shape)
