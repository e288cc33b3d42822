"""Scatters, and padding whose value is known only at run time."""

import numpy as np
from numpy.typing import ArrayLike

from converters.ir.builder import constant, primitive
from converters.ir.graph import Value
from converters.ir.ops.elementwise import equal, minimum, select
from converters.ir.ops.movement import Ints, Pads, full, gather, iota, pad_axis, pad_or_crop, spread
from converters.ir.ops.reductions import UFUNCS, ReduceKind, combiner_of, identity_of, max_, reduce
from converters.ir.ops.sorting import argsort
from converters.ir.symbols import (
    guard_greater,
    static,
)
from converters.ir.types import BOOL, I32, Array, TensorType, ceil_log2, require

_LARGEST_MASK = 1 << 22
_MOST_ROUNDS = 8


def padded(x: Value, filler: Value, pads: Pads, steps: Ints) -> Value:
    """Spreads the elements `steps` apart, then pads or crops, with a scalar that may be known only at run time."""
    if filler.is_constant:
        return pad_or_crop(spread(x, steps, number := filler.array.item()), pads, number)
    is_own = padded(full(x.shape, True, BOOL), constant(False), pads, steps)
    return select(is_own, padded(x, constant(0, x.dtype), pads, steps), filler)


def _scatter(x: Array, indices: Array, updates: Array, kind: ReduceKind | None) -> ArrayLike:
    result, inside = np.array(x), (indices >= 0) & (indices < len(x))
    if kind is None:
        result[indices[inside]] = updates[inside]
    else:
        UFUNCS[kind].at(result, indices[inside], updates[inside])
    return result


@primitive(_scatter)
def scatter(x: Value, indices: Value, updates: Value, *, kind: ReduceKind | None) -> TensorType:
    """Combines row i of `updates` into row indices[i] of `x`, or with no `kind`, replaces it. An index out of range
    is skipped. Of several replacements of one row, any may win."""
    fits = x.rank == 2 and indices.rank == 1 and updates.type == TensorType(x.dtype, (indices.size, x.shape[1]))
    require(fits and indices.dtype == I32, f"can't scatter {updates.type} into {x.type} at {indices.type}")
    require(x.dtype != BOOL or kind in (None, "max", "min"), f"can't take the {kind} of bool")
    return x.type


@scatter.simplifier
def _no_updates(x: Value, indices: Value, updates: Value, *, kind: ReduceKind | None) -> Value | None:
    return x if indices.size == 0 else None


def _merged(x: Value, updates: Value, source: Value, kind: ReduceKind | None) -> Value:
    """Merges row source[i] of `updates` into row i of `x`, unless that index is negative."""
    taken = gather(updates, source, axis=0)
    return select(source.reshape((-1, 1)) >= 0, combiner_of(kind, x.dtype)(x, taken) if kind else taken, x)


@scatter.decomposition
def _scatter_by_gathers(x: Value, indices: Value, updates: Value, *, kind: ReduceKind | None) -> Value:
    if indices.is_constant and (rounds := _rounds(indices.array, static(x.shape[0]), kind)) is not None:
        for source in rounds:
            x = _merged(x, updates, constant(source), kind)
        return x
    if guard_greater(x.shape[0] * (updates.size if kind else indices.size), _LARGEST_MASK):
        return _scatter_by_sorting(x, indices, updates, kind)
    hits = equal(iota((x.shape[0], 1), 0), indices.reshape((1, -1)))
    if kind is None:
        return _merged(x, updates, max_(select(hits, iota(hits.shape, 1), -1), [1]).reshape((-1,)), kind)
    terms = select(hits.reshape((*hits.shape, 1)), updates, identity_of(kind, x.dtype))
    return combiner_of(kind, x.dtype)(x, reduce(terms, kind=kind, axes=[1]).reshape(x.shape))


def _rounds(indices: Array, rows: int, kind: ReduceKind | None) -> list[Array] | None:
    """Splits constant indices into a few batches, none of which writes a row twice."""
    pending, rounds = np.flatnonzero((indices >= 0) & (indices < rows)), list[Array]()
    while pending.size and len(rounds) < (_MOST_ROUNDS if kind else 1):
        rounds.append(source := np.full(rows, -1, I32))
        source[indices[pending]] = pending
        pending = np.setdiff1d(pending, source)
    return None if kind and pending.size else rounds


def _scatter_by_sorting(x: Value, indices: Value, updates: Value, kind: ReduceKind | None) -> Value:
    """Sorts the updates by row, totals each run of one row, and finds each row's last update by bisection."""
    count = indices.static_size
    order = argsort(indices, axis=0, descending=False, count=count)
    rows, totals = gather(indices, order, axis=0), gather(updates, order, axis=0)
    for distance in (1 << bit for bit in range(ceil_log2(count) if kind else 0)):
        assert kind
        same_row = pad_axis(equal(rows[distance:], rows[:-distance]), 0, distance, 0, False).reshape((-1, 1))
        totals = select(
            same_row, combiner_of(kind, x.dtype)(pad_axis(totals[:-distance], 0, distance, 0, 0), totals), totals
        )
    wanted = iota(x.shape[:1], 0)
    last = constant(np.zeros(wanted.shape, I32))
    for bit in reversed(range(ceil_log2(count))):
        further = minimum(last + (1 << bit), count - 1)
        last = select(gather(rows, further, axis=0) <= wanted, further, last)
    return _merged(x, totals, select(equal(gather(rows, last, axis=0), wanted), last, -1), kind)
