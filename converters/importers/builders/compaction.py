"""Selects elements whose number depends on data (stream compaction)."""

from converters.importers.run_time import measured
from converters.ir import Value, ops
from converters.ir.symbols import most_of
from converters.ir.types import I32, ceil_log2


def first_above(totals: Value, wanted: Value) -> Value:
    """Finds by binary search, for each of `wanted`, the first index at which the ascending `totals` exceed it."""
    place = ops.full(wanted.shape, 0, I32)
    for bit in reversed(range(ceil_log2(max(most_of(totals.size), 1)))):
        further = place + (1 << bit)
        place = ops.select(ops.gather(totals, further - 1, axis=0) <= wanted, further, place)
    return place


def running_count(mask: Value) -> Value:
    return ops.cumulative(mask.astype(I32), kind="sum", axis=0)


def true_places(mask: Value) -> Value:
    """Returns the indices at which a boolean vector is true."""
    count = measured(ops.sum_(mask.astype(I32), [0]), most_of(mask.size))
    return first_above(running_count(mask), ops.iota((count,), 0))
