"""Sorting. It gives positions, so that one op serves keys, payloads and top-k alike."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from converters.ir.builder import constant, primitive
from converters.ir.graph import Value
from converters.ir.ops.elementwise import is_nan, select
from converters.ir.ops.movement import along, broadcast, gather, iota, replaced
from converters.ir.types import BOOL, I32, Array, TensorType, ceil_log2, is_float, require

# Given the keys of two elements, whether the first must come before the second.
Precedes = Callable[[Sequence[Value], Sequence[Value]], Value]


def _argsort(x: Array, axis: int, descending: bool, count: int) -> ArrayLike:
    if descending:
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    return np.asarray(np.take(order, range(count), axis))


@primitive(_argsort)
def argsort(x: Value, *, axis: int, descending: bool, count: int) -> TensorType:
    """Where the first `count` elements in order are. Equal ones keep their order, and NaN counts as the largest."""
    require(0 <= axis < x.rank, f"axis {axis} is out of range for rank {x.rank}")
    require(0 <= count <= x.shape[axis], f"can't take {count} of {x.shape[axis]} elements")
    require(x.dtype != BOOL, "can't sort bool")
    return TensorType(I32, replaced(x.shape, axis, count))


def is_larger(a: Value, b: Value) -> Value:
    return (a > b) | (is_nan(a) & ~is_nan(b)) if is_float(a.dtype) else a > b


@argsort.decomposition
def _argsort_by_network(x: Value, *, axis: int, descending: bool, count: int) -> Value:
    def precedes(first: Sequence[Value], second: Sequence[Value]) -> Value:
        return is_larger(first[0], second[0]) if descending else is_larger(second[0], first[0])

    return along(sorting_network([x], axis, precedes), axis, slice(count))


def _bitonic_masks(length: int) -> Iterator[int]:
    """In each round element i meets element i ^ mask. Every exchange goes the same way, so any length works."""
    for merge in range(ceil_log2(length)):
        yield (2 << merge) - 1
        yield from (1 << bit for bit in reversed(range(merge)))


def sorting_network(keys: Sequence[Value], axis: int, precedes: Precedes) -> Value:
    """The positions of a stable sort by any comparison, in log² rounds of whole-tensor ops."""
    shape = keys[0].shape
    own = np.arange(shape[axis], dtype=I32)
    order = broadcast(iota(shape, axis), shape=shape)
    for mask in _bitonic_masks(shape[axis]):
        partner = np.where(own ^ mask < shape[axis], own ^ mask, own)
        *others, other_order = (gather(x, constant(partner), axis=axis) for x in (*keys, order))
        # A comparison such as <= holds both ways for equal keys.
        ahead, behind = precedes(others, keys), precedes(keys, others)
        other_is_first = select(ahead ^ behind, ahead, other_order < order)
        takes_other = other_is_first ^ constant((own > partner).reshape(iota(shape, axis).shape))
        keys = [select(takes_other, other, key) for other, key in zip(others, keys, strict=True)]
        order = select(takes_other, other_order, order)
    return order


def flat_index(coordinates: Sequence[Value], shape: Sequence[int]) -> Value:
    flat = coordinates[0]
    for coordinate, length in zip(coordinates[1:], shape[1:], strict=True):
        flat = flat * length + coordinate
    return flat


def take_along(x: Value, indices: Value, axis: int) -> Value:
    """NumPy's `take_along_axis`, for indices that are in range."""
    coordinates = [iota(indices.shape, other, indices.dtype) for other in range(x.rank)]
    coordinates[axis] = indices
    return gather(x.reshape((-1,)), flat_index(coordinates, x.shape), axis=0)
