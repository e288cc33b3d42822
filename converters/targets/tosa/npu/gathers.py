"""Replaces gathers, which an NPU does a row at a time or not at all, by slices, pads and lookup tables."""

import numpy as np

from converters.ir import Array, Value, ops
from converters.ir.types import I8, I16, I32, I64
from converters.passes.quantized_lowering.fixed_point import saturated
from converters.passes.quantized_lowering.tables import at_knots

_MOST_SLICES = 64  # Beyond this many, a gather is kept where there is one.


def _runs(indices: Array) -> list[range]:
    """Splits indices into ranges with a constant step. A step other than 1 must hold for at least three."""
    runs, start, values = [], 0, indices.tolist()
    while start < len(values):
        step, end = (values[start + 1] - values[start] if start + 1 < len(values) else 0) or 1, start + 1
        while end < len(values) and values[end] - values[end - 1] == step:
            end += 1
        step, end = (step, end) if step == 1 or end - start > 2 else (1, start + 1)
        runs.append(range(values[start], values[end - 1] + (1 if step > 0 else -1), step))
        start = end
    return runs


def _slice_count(indices: Array, period: int) -> int:
    return sum(len(_runs(indices[phase::period])) for phase in range(period)) + period - 1


def _by_slices(rows: Value, indices: Array) -> Value:
    parts = [rows[:, run.start : None if run.stop < 0 else run.stop : run.step] for run in _runs(indices)]
    return ops.concat(*parts, axis=1)


def _with_known_indices(x: Value, indices: Array, axis: int, most_slices: float) -> Value | None:
    """Indices that repeat a pattern, as in an enlargement, are taken one phase at a time, and then interleaved."""
    periods = [period for period in range(1, 17) if len(indices) % period == 0]
    period = min(periods, key=lambda period: _slice_count(indices, period))
    if _slice_count(indices, period) > most_slices:
        return None
    rows = ops.around_axis(x, axis)
    return ops.concat(*(_by_slices(rows, indices[phase::period]) for phase in range(period)), axis=2)


def _byte_lookup(place: Value, values: Array) -> Value:
    """Looks the int8 `place` up in 256 values. An int32 is put together from its two halves."""
    if values.dtype == I8:
        return ops.table(place, entries=ops.Entries(values))
    if values.dtype == I16:
        return at_knots(place, values)
    high, low = np.divmod(values.astype(I64), 2**16)
    result = at_knots(place, low - 2**15).astype(I32) + 2**15
    return result + at_knots(place, high).astype(I32) * 2**16 if high.any() else result


def _in_known_table(table: Array, indices: Value) -> Value | None:
    """Takes 256 values, and for int32 one more, which a softmax keeps for its masked elements."""
    if table.dtype not in (I8, I16, I32) or len(table) > 257 or indices.dtype not in (I8, I16, I32):
        return None
    table = table[: np.flatnonzero(table != table[-1]).max(initial=-1) + 2]  # An index is clamped anyway.
    filled = np.pad(table, (0, 257 - len(table)), "edge")
    if len(table) <= 256:
        return _byte_lookup(saturated(indices, I8, -128), filled[:256])
    if table.dtype != I32 or abs(last_step := int(table[256]) - int(table[255])) >= 2**31:
        return None
    return (
        _byte_lookup(saturated(indices, I8, -128), filled[:256])
        + (ops.clip(indices.astype(I32), 255, 256) - 255) * last_step
    )


def without_gather(op: Value, keeps_irregular: bool) -> Value | None:
    """Before and after:

    gather(%0, [1, 0, 1, 2, 3], axis=1)    →    concat(%0[:, 1:2], %0[:, 0:4], axis=1)
    gather(entries, %0, axis=0)            →    table(%0, entries)
    """
    (x, indices), axis, result = op.operands, op.attrs["axis"], None
    if indices.is_constant:
        taken = np.clip(indices.array.reshape(-1), 0, x.static_shape[axis] - 1)
        result = _with_known_indices(x, taken, axis, _MOST_SLICES if keeps_irregular else np.inf)
    elif x.is_constant and x.size == x.shape[axis]:
        result = _in_known_table(x.array.reshape(-1), indices)
    return None if result is None else result.reshape(op.shape)
