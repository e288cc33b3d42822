"""Builds the lookup tables that LiteRT fills from a float function when it loads a model."""

from collections.abc import Callable

import numpy as np

from converters.formats.tflite.tensors import Grid
from converters.importers.tflite.grids import nearly, round_half_away
from converters.ir import Array, DType, Value, constant, ops
from converters.ir.types import F32, F64, I8, I16, I32, highest, lowest

RealFunction = Callable[[Value], Value]

_PIECES = 512
_FLOAT_ERROR = 2.0**-21


def _evaluated(function: RealFunction, reals: Array) -> Array:
    """Evaluates in float64 and then rounds, which is what a C library gives for nearly every float32."""
    with np.errstate(over="ignore"):
        return function(constant(reals.astype(F64))).array.astype(reals.dtype)


def _stored(steps: Array, dtype: DType) -> ops.Entries:
    return ops.Entries(np.clip(np.nan_to_num(steps), lowest(dtype), highest(dtype)).astype(dtype))


def _by_byte_table(x: Value, function: RealFunction, given: Grid, output: Grid) -> Value:
    reals = given.scale32 * (np.arange(lowest(I8), highest(I8) + 1) - given.zero).astype(F32)
    with np.errstate(all="ignore"):
        steps = _evaluated(function, reals) * (1 / output.scale32)
        is_close = (np.abs(steps) < 256) & (np.abs(np.abs(steps) % 1 - 0.5) < np.abs(steps) * _FLOAT_ERROR)
    result = ops.table(x, entries=_stored(round_half_away(steps) + output.zero, I8))
    # If an entry is all but a tie, the last bit of a C library's function decides it.
    return nearly(result) if is_close.any() else result


def interpolation_table(function: RealFunction, given: Grid, output: Grid) -> ops.Entries:
    """Builds a 16-bit lookup table, computing in the scales' type.

    Each entry is offset by half of the interpolation error in the middle of its segment.
    """
    ends = np.array([lowest(I16), highest(I16)], given.scales.dtype)
    (first, last), (least, most) = (grid.scales * (ends - grid.zero) for grid in (given, output))
    step, factor = (last - first) / _PIECES, 2**16 / (most - least)
    edges = first + np.arange(_PIECES + 1, dtype=ends.dtype) * step
    with np.errstate(all="ignore"):
        at_edges, in_middles = (_evaluated(function, x) * factor for x in (edges, edges[:-1] + step / 2))
        samples = round_half_away(at_edges[:-1])
        excess = round_half_away((at_edges[1:] + samples.astype(ends.dtype)) / 2) - round_half_away(in_middles)
        final = round_half_away(_evaluated(function, np.array([last])) * factor)
        return _stored(np.concatenate([samples - round_half_away(excess / 2), final]), I16)


def interpolated(x: Value, entries: ops.Entries, nearly: bool = False) -> Value:
    """Interpolates in a lookup table. The result is int16, with ties rounded up."""
    sums = ops.interpolated_table(x, entries=entries)
    return ops.rescale(sums, constant(1 << 30, I32), constant(37, I8), dtype=I16, nearly=nearly)


def looked_up(x: Value, function: RealFunction, given: Grid, output: Grid) -> Value:
    """Applies a function by lookup table. A 16-bit result may be a step off, as float32 can't settle every entry."""
    if x.dtype == I8:
        return _by_byte_table(x, function, given, output)
    return interpolated(x, interpolation_table(function, given, output), nearly=True)
