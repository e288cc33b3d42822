"""Imports the operators that scatter elements."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce

from converters.importers.builders.compaction import running_count
from converters.importers.onnx.ops.indexing import wrapped
from converters.importers.onnx.ops.selection import true_coordinates
from converters.importers.onnx.ops.windows import OptionalInts, explicit_window
from converters.importers.onnx.registry import onnx_op
from converters.importers.operands import axis_in, dims, ints, one_of
from converters.ir import Trait, Value, ops
from converters.ir.symbols import (
    guard_at_least,
    product_of,
    static,
)
from converters.ir.types import BOOL, I32, require

_KINDS: dict[str, ops.ReduceKind | None] = {"none": None, "add": "sum", "mul": "product", "max": "max", "min": "min"}


def _placed(x: Value, coordinates: Sequence[Value], updates: Value, reduction: str = "none") -> Value:
    """Scatters `updates` into `x`.

    The coordinates index the leading axes of `x`, and broadcast to those of `updates`.
    """
    one_of("reduction", reduction, *_KINDS)
    kind, depth = _KINDS[reduction], len(coordinates)
    if x.dtype == BOOL and kind in ("sum", "product"):
        kind = "max" if kind == "sum" else "min"
    positions, width = updates.shape[: updates.rank - x.rank + depth], product_of(x.shape[depth:])
    flat = ops.broadcast_to(ops.flat_index([one.astype(I32) for one in coordinates], x.shape[:depth]), positions)
    rows = x.reshape((product_of(x.shape[:depth]), width))
    return ops.scatter(rows, flat.reshape((flat.size,)), updates.reshape((flat.size, width)), kind=kind).reshape(
        x.shape
    )


@onnx_op("Scatter", "ScatterElements")
def scatter_elements(x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    axis = axis_in(axis, x.rank)
    require(indices.rank == x.rank and indices.shape == updates.shape, "the indices don't fit the data or the updates")
    require(
        all(guard_at_least(x.shape[n], indices.shape[n]) for n in range(x.rank) if n != axis),
        "the indices exceed the data",
    )
    coordinates = [wrapped(indices, x.shape[n]) if n == axis else ops.iota(indices.shape, n) for n in range(x.rank)]
    return _placed(x, coordinates, updates, reduction)


def _mask_behind(indices: Value) -> Value | None:
    while indices.prim is ops.reshape and indices.operands[0].shape[-1:] == indices.shape[-1:]:
        indices = indices.operands[0]
    return indices.operands[0] if indices.prim is true_coordinates else None


def _masked_assignment(x: Value, mask: Value, rows: Value) -> Value:
    """Builds x[mask] = rows, which exporters write with NonZero, as a select.

    It needs no indices, and a single value needs no count either.
    """
    source = rows
    while Trait.MOVEMENT in source.prim.traits and source.size != 1:
        source = source.operands[0]
    is_chosen = mask.reshape((*mask.shape, *[1] * (x.rank - mask.rank)))
    if source.size == 1:
        return ops.select(is_chosen, source.reshape(()), x)
    numbers = (running_count(mask.reshape((-1,))) - 1).reshape(mask.shape)
    # Pad, as `rows` may be empty.
    return ops.select(is_chosen, ops.gather(ops.pad_axis(rows, 0, 0, 1, 0), numbers, axis=0), x)


@onnx_op("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    positions, depth = indices.shape[:-1], static(indices.shape[-1])
    require(0 < depth <= x.rank, f"the indices address {depth} axes of {x.rank}")
    if reduction == "none" and (mask := _mask_behind(indices)) is not None and mask.shape == x.shape[:depth]:
        return _masked_assignment(x, mask, updates.reshape((product_of(positions), *x.shape[depth:])))
    columns = [wrapped(indices[..., n : n + 1].reshape(positions), x.shape[n]) for n in range(depth)]
    return _placed(x, columns, updates.reshape((*positions, *x.shape[depth:])), reduction)


@onnx_op("TensorScatter")
def tensor_scatter(
    cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    """Builds a gather and a select: each element of the cache looks up its element of the update, if it has one."""
    one_of("mode", mode, "linear", "circular")
    length, source = cache.shape[axis := axis_in(axis, cache.rank)], ops.iota(cache.shape, axis)
    require(axis > 0, "the sequence axis can't be the batch axis")
    if starts is not None:
        source -= starts.astype(I32).reshape((-1,) + (1,) * (cache.rank - 1))
    if mode == "circular":
        source = ops.wrap_index(ops.remainder(source, length), length=length)
    inside = ops.minimum(ops.maximum(source, 0), update.shape[axis] - 1)
    return ops.select(
        ops.equal(inside, source), ops.take_along(update, ops.broadcast(inside, shape=cache.shape), axis), cache
    )


@onnx_op("MaxUnpool")
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: OptionalInts = None,
    strides: OptionalInts = None,
) -> Value:
    """Scatters by flat indices into the tensor that was pooled, whose shape is `output_shape`."""
    window = explicit_window(kernel_shape, strides, None, pads)
    axes = zip(x.shape[2:], window.strides, window.sizes, window.pads, strict=True)
    shape = [*x.shape[:2], *((size - 1) * stride + kernel - sum(pair) for size, stride, kernel, pair in axes)]
    shape = shape if output_shape is None else dims(output_shape, "output_shape")
    size = product_of(shape)
    return _placed(ops.full((size,), 0, x.dtype), [wrapped(indices, size)], x).reshape(shape)


@onnx_op("Col2Im")
def col2im(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: OptionalInts = None,
    pads: OptionalInts = None,
    strides: OptionalInts = None,
) -> Value:
    space, window = (
        dims(image_shape, "image_shape"),
        explicit_window(ints(block_shape, "block_shape"), strides, dilations, pads),
    )
    blocks, area = window.output_space(tuple(space)), math.prod(window.sizes)
    columns = x.reshape((x.shape[0], x.shape[1] // area, area, product_of(blocks)))

    def share(number: int, position: Sequence[int]) -> Value:
        spaced = ops.spread(
            columns[:, :, number : number + 1].reshape((*columns.shape[:2], *blocks)), (1, 1, *window.strides), 0
        )
        starts = [
            at * gap - before for at, gap, (before, _) in zip(position, window.dilations, window.pads, strict=True)
        ]
        margins = [
            (start, size - start - used) for start, size, used in zip(starts, space, spaced.shape[2:], strict=True)
        ]
        return ops.pad_or_crop(spaced, [(0, 0), (0, 0), *margins], 0)

    return reduce(ops.add, itertools.starmap(share, enumerate(itertools.product(*map(range, window.sizes)))))
