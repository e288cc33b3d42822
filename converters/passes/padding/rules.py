"""The padding rules, which say how each primitive is computed at its capacity."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from converters.ir import AnyPrimitive, DType, Graph, StaticShape, Trait, Value, constant, ops
from converters.ir.builder import DIMENSIONS
from converters.ir.graph import PRIMITIVES
from converters.ir.symbols import Dim, Size, example_of, is_symbolic, product_of, proved_at_least, static, sum_of
from converters.ir.types import I64, U64, Scalar, Shape, is_float, is_integer
from converters.passes.padding.padder import PADDING_RULES, Padder, fitted

_rule = PADDING_RULES.register
_ELEMENTWISE: list[AnyPrimitive] = [prim for prim in PRIMITIVES.values() if Trait.ELEMENTWISE in prim.traits]


def _fitted_axis(x: Value, axis: int, length: int, filler: Scalar = 0) -> Value:
    return fitted(x, ops.replaced(x.static_shape, axis, length), filler)


def _broadcastable(pad: Padder, x: Value, shape: Shape) -> Value:
    """Fits an operand to the result's capacities. Two sizes that are constrained to be equal may differ in capacity."""
    return fitted(pad(x), [1 if own == 1 else pad.capacity(size) for own, size in zip(x.shape, shape, strict=True)])


@_rule(*_ELEMENTWISE)
def _elementwise(pad: Padder, op: Value, **attrs: Any) -> Value | None:
    if is_symbolic(attrs.values()):
        return None
    operands = [_broadcastable(pad, x, op.shape) for x in op.operands]
    if op.prim in (ops.divide, ops.remainder) and is_integer(op.dtype):  # An engine may stop at a zero divisor.
        operands[1] = fitted(pad.masked(op.operands[1], range(op.rank), 1), operands[1].static_shape, 1)
    return op.with_operands(*operands)


@_rule(ops.wrap_index)
def _wrap_index(pad: Padder, op: Value, length: Dim) -> Value | None:
    return None if isinstance(length, Size) else pad.same_op(op)


@_rule(DIMENSIONS)
def _dimensions(pad: Padder, op: Value, sizes: Shape, shape: Shape, dtype: DType) -> Value:
    return ops.stack([pad.extent(size) for size in sizes]).reshape(shape).astype(dtype)


@_rule(ops.open_iota)
def _iota(pad: Padder, op: Value, length: Dim, dtype: DType) -> Value:
    return ops.iota((pad.capacity(length),), 0, dtype)


@_rule(ops.broadcast)
def _broadcast(pad: Padder, op: Value, shape: Shape) -> Value:
    return ops.broadcast(_broadcastable(pad, op.operands[0], shape), shape=pad.capacities(shape))


@_rule(ops.transpose, ops.cumulative, ops.get_result)
@_rule(ops.project, ops.block_rows, ops.write_cache, ops.cached_attention)
def _needs_no_mask(pad: Padder, op: Value, **_: Any) -> Value:
    return pad.same_op(op)


@_rule(ops.project_by_expert)
def _experts_of_real_tokens(pad: Padder, op: Value, **_: Any) -> Value | None:
    """Leaves out the padding's tokens, each of which would have more experts read."""
    if is_symbolic(op.shape[1:]):
        return None
    (x, _used, chosen, *matrix), shape = map(pad, op.operands), pad.capacities(op.shape)
    return op.with_operands(fitted(x, (shape[0], *x.static_shape[1:])), pad.extent(op.shape[0]), chosen, *matrix)


def _matching_axes(before: Shape, after: Shape) -> Iterator[tuple[Shape, Shape]]:
    """Cuts both shapes into runs of axes that hold the same elements."""
    sides, taken = [[size for size in shape if size != 1] for shape in (before, after)], [1, 1]
    while taken[0] < len(sides[0]) or taken[1] < len(sides[1]):
        first, second = (product_of(side[:count]) for side, count in zip(sides, taken, strict=True))
        can_grow = [count < len(side) for side, count in zip(sides, taken, strict=True)]
        if first == second and all(can_grow):
            yield tuple(sides[0][: taken[0]]), tuple(sides[1][: taken[1]])
            sides, taken = [side[count:] for side, count in zip(sides, taken, strict=True)], [1, 1]
        else:
            taken[0 if can_grow[0] and (example_of(first) <= example_of(second) or not can_grow[1]) else 1] += 1
    yield tuple(sides[0]) or (1,), tuple(sides[1]) or (1,)


def _sources_of_reshape(pad: Padder, before: Shape, after: Shape) -> Value:
    """Returns, for each index of the padded result, the index in the padded operand that holds its element."""
    number = pad.places(after, 0)
    for axis in range(1, len(after)):
        number = number * pad.extent(after[axis]) + pad.places(after, axis)
    source, stride = constant(0, number.dtype), 1
    for size in reversed(before[1:] if is_symbolic(before[1:]) else ()):
        length = ops.maximum(pad.extent(size), 1)
        rest = number / length
        number, source, stride = rest, source + (number - rest * length) * stride, stride * pad.capacity(size)
    return (source + number * stride).reshape((-1,))


@_rule(ops.reshape)
def _reshape(pad: Padder, op: Value, shape: Shape) -> Value:
    """Reshapes, with a gather only where an open axis is the inner one of a merge or a split."""
    runs = list(_matching_axes(op.operands[0].shape, shape))
    x = pad(op.operands[0]).reshape([math.prod(pad.capacities(before)) for before, _ in runs])
    for axis, (before, after) in enumerate(runs):
        if is_symbolic((before[1:], after[1:])):
            x = ops.gather(x, _sources_of_reshape(pad, before, after), axis=axis)
        else:
            x = _fitted_axis(x, axis, math.prod(pad.capacities(after)))
    return x.reshape(pad.capacities(shape))


@_rule(ops.slice_)
def _slice(pad: Padder, op: Value, starts: Shape, sizes: Shape, strides: Shape) -> Value:
    x, spans = pad(op.operands[0]), []
    for axis, (start, size, stride) in enumerate(zip(starts, pad.capacities(sizes), strides, strict=True)):
        if isinstance(start, Size) or isinstance(stride, Size):
            x = ops.gather(x, ops.iota((size,), 0) * pad.extent(stride) + pad.extent(start), axis=axis)
            spans.append(slice(None))
        else:
            spans.append(slice(start, start + (size - 1) * stride + 1, stride))
    return x[tuple(spans)]


@_rule(ops.reverse)
def _reverse(pad: Padder, op: Value, axes: StaticShape) -> Value:
    x = ops.reverse(pad(op.operands[0]), axes=[axis for axis in axes if not isinstance(op.shape[axis], Size)])
    for axis in (axis for axis in axes if isinstance(op.shape[axis], Size)):
        x = ops.gather(x, pad.extent(op.shape[axis] - 1) - ops.iota((x.shape[axis],), 0), axis=axis)
    return x


@_rule(ops.pad)
def _pad(pad: Padder, op: Value, pads: ops.Pads, value: Scalar) -> Value:
    x = pad.masked(op.operands[0], [axis for axis, (_, after) in enumerate(pads) if after != 0], value)
    x = ops.pad(x, pads=[(0 if isinstance(before, Size) else before, 0) for before, _ in pads], value=value)
    x = fitted(x, pad.capacities(op.shape), value)
    for axis, (before, _) in enumerate(pads):
        if isinstance(before, Size):
            source = pad.places(op.shape, axis) - pad.extent(before)
            x = ops.select(source >= 0, ops.gather(x, source.reshape((-1,)), axis=axis), value)
    return x


@_rule(ops.concat)
def _concat(pad: Padder, op: Value, axis: int) -> Value:
    lengths, shape = [x.shape[axis] for x in op.operands], pad.capacities(op.shape)
    parts = [fitted(pad(x), ops.replaced(shape, axis, pad.capacity(x.shape[axis]))) for x in op.operands]
    if not is_symbolic(lengths[:-1]):
        return ops.concat(*parts, axis=axis)
    source = place = ops.iota((shape[axis],), 0)
    for number in range(1, len(parts)):
        start, padded_start = pad.extent(sum_of(lengths[:number])), sum(pad.capacities(tuple(lengths[:number])))
        source = ops.select(place >= start, place - start + padded_start, source)
    return ops.gather(ops.concat(*parts, axis=axis), source, axis=axis)


@_rule(ops.gather)
def _gather(pad: Padder, op: Value, axis: int) -> Value:
    x, indices = map(pad, op.operands)
    if isinstance(length := op.operands[0].shape[axis], Size) and indices.dtype.itemsize >= 4:
        indices = ops.minimum(indices, (ops.maximum(pad.extent(length), 1) - 1).astype(indices.dtype))
    return ops.gather(x, indices, axis=axis)


@_rule(ops.scatter)
def _scatter(pad: Padder, op: Value, kind: ops.ReduceKind | None) -> Value:
    x, indices = pad(op.operands[0]), pad.masked(op.operands[1], [0], -1)
    return ops.scatter(x, indices, fitted(pad(op.operands[2]), (indices.static_size, x.static_shape[1])), kind=kind)


def _masked_with_identity(pad: Padder, x: Value, axes: Sequence[int], kind: ops.ReduceKind, count: Dim = 1) -> Value:
    """Fills the padding with a reduction's identity. That becomes the result if the `count` of terms is 0."""
    filler: Any = ops.identity_of(kind, x.dtype)
    if x.dtype in (I64, U64) and abs(filler) > 1:
        is_empty = constant(False) if proved_at_least(count, 1) else ops.equal(pad.extent(count), 0)
        filler = ops.late_identity(is_empty, kind=kind, dtype=x.dtype)
    return pad.masked(x, axes, filler)


@_rule(ops.reduce)
def _reduce(pad: Padder, op: Value, kind: ops.ReduceKind, axes: StaticShape) -> Value:
    (x,) = op.operands
    return pad.same_op(op, _masked_with_identity(pad, x, axes, kind, product_of(x.shape[axis] for axis in axes)))


@_rule(ops.softmax)
def _softmax(pad: Padder, op: Value, axes: StaticShape) -> Value:
    return pad.same_op(op, pad.masked_logits(op.operands[0], axes))


@_rule(ops.mean, ops.layer_norm, ops.rms_norm, ops.resize, ops.resize_nearest)
def _along_axes(pad: Padder, op: Value, axes: StaticShape, **_: Any) -> Value | None:
    return None if is_symbolic(op.operands[0].shape[axis] for axis in axes) else pad.same_op(op)


@_rule(ops.grid_sample)
def _grid_sample(pad: Padder, op: Value, **_: Any) -> Value | None:
    if is_symbolic(op.operands[0].shape[1:-1]):
        return None
    image, points = map(pad, op.operands)
    return op.with_operands(image, _fitted_axis(points, 0, image.static_shape[0]))


@_rule(ops.argmax)
def _argmax(pad: Padder, op: Value, axis: int) -> Value:
    return pad.same_op(op, _masked_with_identity(pad, op.operands[0], [axis], "max"))


@_rule(ops.argsort)
def _argsort(pad: Padder, op: Value, axis: int, descending: bool, count: Dim) -> Value:
    """Fills the padding with the value that sorts last. The sort is stable, so equal real elements come before it."""
    if is_float(op.operands[0].dtype) and not descending:
        x = pad.masked(op.operands[0], [axis], math.nan)
    else:
        x = _masked_with_identity(pad, op.operands[0], [axis], "max" if descending else "min")
    return op.with_operands(x, count=min(pad.capacity(count), x.static_shape[axis]))


@_rule(ops.matmul)
def _matmul(pad: Padder, op: Value, zeros: StaticShape) -> Value:
    (a, b), (a_zero, b_zero) = op.operands, zeros
    left = pad.masked(a, [a.rank - 1], a_zero)
    right = pad.masked(b, [b.rank - 2], b_zero)
    shape = (*left.static_shape[: b.rank - 2], left.static_shape[-1], right.static_shape[-1])
    return op.with_operands(left, fitted(right, shape, b_zero))


def _padded_after(window: ops.Window) -> list[int]:
    """Returns the axes on which a window reaches beyond the extent."""
    return [axis for axis, (_, after) in enumerate(window.pads, 1) if after]


@_rule(ops.conv, ops.conv_transpose)
def _convolution(pad: Padder, op: Value, window: ops.Window, groups: int, zeros: StaticShape) -> Value:
    for size in op.operands[1].shape:
        static(size)
    axes = _padded_after(window) if op.prim is ops.conv else range(1, op.rank - 1)
    return pad.same_op(op, pad.masked(op.operands[0], axes, zeros[0]))


@_rule(ops.pool)
def _pool(pad: Padder, op: Value, kind: ops.ReduceKind, window: ops.Window) -> Value:
    return pad.same_op(op, _masked_with_identity(pad, op.operands[0], _padded_after(window), kind))


@_rule(ops.average_pool)
def _average_pool(pad: Padder, op: Value, window: ops.Window) -> Value | None:
    return None if is_symbolic(op.operands[0].shape[axis] for axis in _padded_after(window)) else pad.same_op(op)


@_rule(ops.while_)
def _loop(pad: Padder, op: Value, regions: Sequence[Graph]) -> Value:
    condition, body = regions
    first, captures = ops.state_and_captures(list(map(pad, op.operands)), body)
    last = ops.while_loop(
        first, lambda now: pad.region(condition, [*now, *captures])[0], lambda now: pad.region(body, [*now, *captures])
    )
    return ops.tuple_(*last)


@_rule(ops.if_)
def _conditional(pad: Padder, op: Value, regions: Sequence[Graph]) -> Value:
    condition, *captures = map(pad, op.operands)
    then, otherwise = (partial(pad.region, region, captures) for region in regions)
    return ops.tuple_(*ops.conditional(condition, then, otherwise))
