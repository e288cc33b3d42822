"""Sorting. The ops return indices, so that one serves keys, payloads and top-k alike."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from converters.ir.builder import constant, primitive
from converters.ir.graph import Value
from converters.ir.ops.bits import as_signed
from converters.ir.ops.control import while_loop
from converters.ir.ops.elementwise import is_nan, select
from converters.ir.ops.movement import along, broadcast, gather, iota, replaced
from converters.ir.symbols import (
    Dim,
    guard_at_least,
    static,
)
from converters.ir.types import BOOL, I32, Array, TensorType, ceil_log2, highest, is_float, require

# Given the keys of two elements, whether the first must come before the second.
Precedes = Callable[[Sequence[Value], Sequence[Value]], Value]


def _argsort(x: Array, axis: int, descending: bool, count: int) -> ArrayLike:
    if descending:
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    return np.asarray(np.take(order, range(count), axis))


def _can_take(count: Dim, length: Dim) -> bool:
    return guard_at_least(count, 0) and guard_at_least(length, count)


@primitive(_argsort)
def argsort(x: Value, *, axis: int, descending: bool, count: Dim) -> TensorType:
    """Returns the indices of the first `count` elements of a stable sort. NaN counts as the largest."""
    require(0 <= axis < x.rank, f"axis {axis} is out of range for rank {x.rank}")
    require(_can_take(count, x.shape[axis]), f"can't take {count} of {x.shape[axis]} elements")
    require(x.dtype != BOOL, "can't sort bool")
    return TensorType(I32, replaced(x.shape, axis, count))


def is_larger(a: Value, b: Value) -> Value:
    return (a > b) | (is_nan(a) & ~is_nan(b)) if is_float(a.dtype) else a > b


@argsort.decomposition
def _argsort_by_network(x: Value, *, axis: int, descending: bool, count: Dim) -> Value:
    def precedes(first: Sequence[Value], second: Sequence[Value]) -> Value:
        return is_larger(first[0], second[0]) if descending else is_larger(second[0], first[0])

    return along(sorting_network([x], axis, precedes), axis, slice(count))


@primitive()
def top_in_total_order(x: Value, *, count: Dim) -> TensorType:
    """Returns the indices of the largest floats along the last axis, with −0 below +0 and NaNs ordered by sign."""
    require(is_float(x.dtype) and x.rank and _can_take(count, x.shape[-1]), f"can't take the top {count} of {x.type}")
    return TensorType(I32, (*x.shape[:-1], count))


@top_in_total_order.decomposition
def _top_by_bits(x: Value, *, count: Dim) -> Value:
    bits = as_signed(x)
    return argsort(select(bits < 0, bits ^ highest(bits.dtype), bits), axis=x.rank - 1, descending=True, count=count)


def _bitonic_masks(length: int) -> Iterator[int]:
    """Yields a bitonic sort's rounds, in which element i meets element i ^ mask.

    Every exchange goes the same way, so any length works.
    """
    for merge in range(ceil_log2(length)):
        yield (2 << merge) - 1
        yield from (1 << bit for bit in reversed(range(merge)))


def sorting_network(keys: Sequence[Value], axis: int, precedes: Precedes, as_loop: bool = False) -> Value:
    """Returns the indices of a stable sort by any comparison, in log² rounds of whole-tensor ops.

    With `as_loop` the rounds are one loop. XLA takes exponential time to fuse them if they are written out.
    """
    shape = keys[0].shape
    own, masks = iota(shape[axis : axis + 1], 0), constant(list(_bitonic_masks(static(shape[axis]))), I32)

    def exchange(number: Value, *tensors: Value) -> list[Value]:
        mirrored = own ^ gather(masks, number, axis=0)
        partner = select(mirrored < shape[axis], mirrored, own)
        others = [gather(x, partner, axis=axis) for x in tensors]
        # A comparison such as <= holds both ways for equal keys.
        ahead, behind = precedes(others[1:], tensors[1:]), precedes(tensors[1:], others[1:])
        other_is_first = select(ahead ^ behind, ahead, others[0] < tensors[0])
        takes_other = other_is_first ^ (own > partner).reshape(iota(shape, axis).shape)
        return [number + 1, *(select(takes_other, other, x) for other, x in zip(others, tensors, strict=True))]

    state = [constant(0, I32), broadcast(iota(shape, axis), shape=shape), *keys]
    if as_loop and masks.size:
        return while_loop(state, lambda now: now[0] < masks.size, lambda now: exchange(*now))[1]
    for _ in range(masks.size):
        state = exchange(*state)
    return state[1]


def flat_index(coordinates: Sequence[Value], shape: Sequence[Dim]) -> Value:
    flat = coordinates[0]
    for coordinate, length in zip(coordinates[1:], shape[1:], strict=True):
        flat = flat * length + coordinate
    return flat


def take_along(x: Value, indices: Value, axis: int) -> Value:
    """Gathers as NumPy's `take_along_axis` does. The indices must be in range."""
    coordinates = [iota(indices.shape, other, indices.dtype) for other in range(x.rank)]
    coordinates[axis] = indices
    return gather(x.reshape((-1,)), flat_index(coordinates, x.shape), axis=0)
