"""Builds lookups from TOSA's 16-bit interpolated table, which an NPU applies for free as it writes a result."""

from contextlib import suppress
from functools import reduce
from itertools import pairwise

import numpy as np

from converters.ir import Array, Value, constant, ops
from converters.ir.builder import building
from converters.ir.types import F64, I16, I32, I64, highest, lowest
from converters.passes import Declined, decline_unless
from converters.passes.quantized_lowering.fixed_point import (
    PLAIN_INT16,
    multiplier_and_shift,
    requantized,
    saturated,
    shifted_right,
)

_KNOTS = np.arange(513) * 128 - 2**15  # The inputs at which the table's entries lie.
_MOST_PIECES = 8
_ZOOMS = 1, 2, 4, 8, 16, 32, 64
_SMALL_BIAS, _BIAS_SPAN = 0.2, 512  # In steps, over so many neighbouring inputs.
_FEWEST_LEVELS = 64  # With fewer, as in a test's 0 and 1, one step is no rounding error but another answer.


def interpolated(x: Value, entries: Array) -> Value:
    """Looks an int16 tensor up in 513 entries, and rounds the result to int16."""
    decline_unless(np.abs(np.diff(entries.astype(I32))).max() < 2**15, "its lookup table is too steep")
    sums = ops.interpolated_table(x, entries=ops.Entries(entries.astype(I16)))
    return shifted_right(sums, 7, I16)


def at_knots(x: Value, values: Array) -> Value:
    """Returns values[x + 128] exactly, for an int8 x and 256 int16 values. They are every other entry of the table."""
    places = ops.rescale(x, *map(constant, multiplier_and_shift(256)), dtype=I16)
    return interpolated(places, np.rint(np.interp(np.arange(513), np.arange(256) * 2, values)))


def by_thresholds(x: Value, table: Array) -> Value | None:
    """Computes a table with an entry for each int16 exactly, if it changes only a few times, as a comparison's does."""
    changes = np.diff(table.astype(I32))
    if np.count_nonzero(changes) > _MOST_PIECES:
        return None
    steps = (ops.clip(x.astype(I32) - (int(at) - 2**15), 0, 1) * int(changes[at]) for at in np.flatnonzero(changes))
    return saturated(reduce(ops.add, steps, ops.full(x.shape, int(table[0]), I32)), table.dtype)


def _piece(x: Value, table: Array, start: int, end: int) -> Value:
    """Approximates table[start:end], of even length. It gives table[start − 1] below that, and table[end − 1] above."""
    indices = np.arange(len(table))
    if end - start == len(table):
        return interpolated(x, np.rint(np.interp(_KNOTS + 2**15, indices, table)))
    center, zoom = (start + end) // 2 - 1, 2**16 / (end - start)
    places = ops.rescale(x.astype(I32) - (center - 2**15), *map(constant, multiplier_and_shift(zoom)), dtype=I16)
    entries = np.rint(np.interp(center + _KNOTS / zoom, indices, table))
    entries[-1] += np.rint((entries[-1] - entries[-2]) / 127)  # The largest int16 falls just short of the last entry.
    return interpolated(places, np.clip(entries, lowest(I16), highest(I16)))


def _largest_error(approximation: Value, table: Array) -> int:
    return int(np.abs(approximation.array.astype(I64) - table).max())


def _gated(x: Value, table: Array, zoom: int) -> Value:
    """Approximates a table as x × gate(x), for a gate that is constant outside the middle 1 / `zoom` of the range.

    That is the shape of SiLU, GELU and their kin.
    """
    last = max(int(np.argmax(table[2**15 :])), 2)  # From here on, the results saturate.
    linear = np.arange(max(last - 128, 1), last)  # One rounded result would give too rough a slope.
    knots, slope = np.minimum(_KNOTS[_KNOTS != 0] // zoom, last), table[linear + 2**15].sum() / linear.sum()
    gates = np.interp(_KNOTS, _KNOTS[_KNOTS != 0], table[knots + 2**15] / knots)  # Zero says nothing of the gate.
    gates[-2:] = slope
    decline_unless(slope > 0, "it does not rise")
    entries = np.rint(gates / np.abs(gates).max() * highest(I16))
    gate = interpolated(ops.rescale(x, *map(constant, multiplier_and_shift(zoom)), dtype=I16), entries)
    return requantized(x.astype(I32) * gate.astype(I32), slope / entries[-1], 2**30, PLAIN_INT16)


def _zoom_of_gate(table: Array, most_error: int) -> int | None:
    """Returns the zoom at which `_gated` has the least bias, or None if it can't serve or one table is good enough.

    Straight segments all lie on one side of a curve, so a table that is within its error may still be biased.
    """
    if not (table.dtype == I16 and table[2**15] == 0 < table[-1]):
        return None
    values, biases = table.astype(F64), dict[int | None, float]()
    with building():
        every = constant(np.arange(lowest(I16), highest(I16) + 1), I16)
        for zoom in (None, *_ZOOMS):
            with suppress(Declined):
                found = _gated(every, values, zoom) if zoom else _piece(every, values, 0, len(table))
                if np.abs(errors := found.array - values).max() <= most_error:
                    biases[zoom] = np.abs(errors.reshape(-1, _BIAS_SPAN).mean(1)).max()
                    if biases[zoom] <= _SMALL_BIAS * most_error:
                        break
    return min(biases, key=biases.__getitem__, default=None)


def approximated(x: Value, table: Array, most_error: int = 1) -> Value:
    """Approximates a table with an entry for each int16, to within `most_error`. Raises Declined.

    Where 512 straight segments are too coarse, as for the knee of a GELU over a wide range, only its gate is looked up.
    Failing that, the range is cut into pieces with a table each. Their results add up, since each is constant outside
    its own piece.
    """
    decline_unless(len(np.unique(table)) >= _FEWEST_LEVELS, "its results are too few to interpolate")
    every, values = np.arange(lowest(I16), highest(I16) + 1).astype(I16), table.astype(F64)

    def fits(start: int, end: int) -> bool:
        return _largest_error(_piece(constant(every[start:end]), values, start, end), table[start:end]) <= most_error

    def whole(x: Value) -> Value:
        pieces = [_piece(x, values, *ends) for ends in pairwise(edges)]
        if len(pieces) == 1:
            return saturated(pieces[0], table.dtype)
        counted_twice = sum(int(table[edge - 1]) for edge in edges[1:-1])
        return saturated(reduce(ops.add, (piece.astype(I32) for piece in pieces)) - counted_twice, table.dtype)

    if zoom := _zoom_of_gate(table, most_error):
        return _gated(x, values, zoom)
    with building():
        edges = [0]
        while (start := edges[-1]) < len(table):
            length = len(table) - start
            while length > 256 and not fits(start, start + length):
                length = length * 3 // 8 * 2
            edges.append(start + length)
            decline_unless(len(edges) <= _MOST_PIECES + 1, "its lookup table is too rough to interpolate")
        error = _largest_error(whole(constant(every)), table)
        decline_unless(error <= most_error, "its lookup table can't be interpolated")
    return whole(x)
