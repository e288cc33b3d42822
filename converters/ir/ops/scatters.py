"""Scatters, and padding whose value is known only at run time."""

import numpy as np
from numpy.typing import ArrayLike

from converters.ir.builder import constant, primitive
from converters.ir.graph import Value
from converters.ir.ops.elementwise import equal, minimum, select
from converters.ir.ops.movement import Ints, Pads, concat, full, gather, iota, pad_axis, pad_or_crop, spread
from converters.ir.ops.reductions import UFUNCS, ReduceKind, combiner_of, identity_of, max_, reduce
from converters.ir.ops.sorting import argsort
from converters.ir.symbols import (
    guard_greater,
    static,
)
from converters.ir.types import BOOL, I32, Array, TensorType, ceil_log2, require

_LARGEST_MASK = 1 << 22
_MOST_ROUNDS = 8
_MOST_RUNS = 8  # Of adjacent rows that are replaced. Each costs up to two slices.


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


def _rows_at(x: Value, rows: Array) -> Value:
    steps = np.unique(np.diff(rows))
    if len(steps) == 1 and steps[0] > 0:
        return x[:, int(rows[0]) : int(rows[-1]) + 1 : int(steps[0])]
    return gather(x, constant(rows, I32), axis=1)


def _with_rows_replaced(x: Value, updates: Value, is_replaced: Array, kind: ReduceKind | None) -> Value:
    """Combines the rows of `updates`, in order, into the marked rows of `x`. Both are [batch, rows, width].

    Marks that repeat come from an assignment to a slice of several axes, and are taken one axis at a time.
    """

    def combined(rows: Array, new: Value) -> Value:
        return combiner_of(kind, x.dtype)(_rows_at(x, rows), new) if kind else new

    (batch, _, width), count, every_row = x.shape, int(is_replaced.sum()), np.arange(len(is_replaced))
    edges = np.flatnonzero(np.diff(is_replaced, prepend=False, append=False)).tolist()
    starts, ends = edges[::2], edges[1::2]
    lengths = every_row[:1:-1]
    for length in lengths[len(is_replaced) % lengths == 0].tolist() if len(starts) > 1 else ():
        blocks = is_replaced.reshape(-1, length)
        outer, inner = blocks.any(1), blocks.any(0)
        if (used := int(outer.sum())) > 1 and used * inner.sum() == count:
            whole = x.reshape((batch, len(outer), length * width))
            old = _rows_at(whole, np.flatnonzero(outer)).reshape((batch * used, length, width))
            new = _with_rows_replaced(old, updates.reshape((batch * used, count // used, width)), inner, kind)
            return _with_rows_replaced(whole, new.reshape((batch, used, length * width)), outer, None).reshape(x.shape)
    if len(starts) <= _MOST_RUNS:
        parts, done, taken = [], 0, 0
        for start, end in zip(starts, ends, strict=True):
            parts += [x[:, done:start], combined(every_row[start:end], updates[:, taken : taken + end - start])]
            done, taken = end, taken + end - start
        return concat(*parts, x[:, done:], axis=1)
    if np.ptp(np.diff(starts)) == np.ptp(np.subtract(ends, starts)) == 0:  # The stride does not divide the axis.
        span, last = slice(starts[0], starts[-1]), ends[0] - starts[0]
        strided = _with_rows_replaced(x[:, span], updates[:, :-last], is_replaced[span], kind)
        final = combined(every_row[starts[-1] : ends[-1]], updates[:, -last:])
        return concat(x[:, : starts[0]], strided, final, x[:, ends[-1] :], axis=1)
    source = np.where(is_replaced, len(every_row) + is_replaced.cumsum() - 1, every_row)
    return _rows_at(concat(x, combined(every_row[is_replaced], updates), axis=1), source)


def scatter_by_joining(x: Value, indices: Value, updates: Value, *, kind: ReduceKind | None) -> Value | None:
    """Builds a scatter with constant indices from slices and concats, and gathers where the indices are irregular.

    Returns None for other indices, and for a reduction that writes one row many times.
    """
    if not indices.is_constant or (rounds := _rounds(indices.array, static(x.shape[0]), kind)) is None:
        return None
    result, updates = x.reshape((1, *x.shape)), updates.reshape((1, *updates.shape))
    for source in rounds:
        result = _with_rows_replaced(result, _rows_at(updates, source[source >= 0]), source >= 0, kind)
    return result.reshape(x.shape)


@scatter.decomposition
def _scatter_by_gathers(x: Value, indices: Value, updates: Value, *, kind: ReduceKind | None) -> Value:
    if (joined := scatter_by_joining(x, indices, updates, kind=kind)) is not None:
        return joined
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
