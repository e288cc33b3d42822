"""The calibration methods, which turn a tensor's histogram into a range, and a range into a scale and zero point."""

import math
from collections.abc import Callable

import numpy as np

from converters.engines.onnx.observing import Histogram
from converters.ir import Array
from converters.ir.ops import Quantization
from converters.ir.types import F32, I8, I16
from converters.options import Calibration
from converters.passes.value_ranges import Range

_KEPT_SHARE = 0.99999  # On each side.
_SHRINKING = np.geomspace(1, 1 / 16, 33)
_POINTS = 2049
_FLAT = 2.0**-15  # A change below this share of a function's range counts as flat.
_SMALLEST_SCALE = 1e-30


def _min_max(seen: Histogram) -> Range:
    return Range(seen.low, seen.high)


def _percentile(seen: Histogram) -> Range:
    shares = np.cumsum(seen.counts) / seen.counts.sum()
    first, last = np.searchsorted(shares, [1 - _KEPT_SHARE, _KEPT_SHARE])
    return Range(seen.values[first] if first else seen.low, seen.values[last] if last < len(shares) - 1 else seen.high)


def _least_error(seen: Histogram) -> Range:
    """Weighs the error of clipping against that of rounding to 8 bits."""

    def error(candidate: Range) -> float:
        clipped = np.clip(seen.values, *candidate) - seen.values
        rounded = np.minimum(seen.values**2, (candidate.span / 255) ** 2 / 12)
        return float(seen.counts @ (clipped**2 + rounded))

    low, high = min(seen.low, 0), max(seen.high, 0)
    best = min((Range(low * share, high * share) for share in _SHRINKING), key=error)
    best = min((Range(low * share, best.high) for share in _SHRINKING), key=error)
    return min((Range(best.low, high * share) for share in _SHRINKING), key=error)


METHODS: dict[Calibration, Callable[[Histogram], Range]] = {
    "minmax": _min_max,
    "percentile": _percentile,
    "mse": _least_error,
}


def without_flat_ends(whole: Range, function: Callable[[Array], Array]) -> Range:
    """Trims a range to where its only reader's result still changes. SiLU is flat below −10, for example."""
    points = np.linspace(*whole, _POINTS, dtype=F32)
    results = function(points).astype(float)
    if not np.isfinite(results).all():
        return whole
    slack = np.ptp(results) * _FLAT
    rising, falling = (np.flatnonzero(np.abs(results - results[end]) > slack) for end in (0, -1))
    return (
        Range(float(points[rising[0] - 1]), float(points[falling[-1] + 1])) if rising.size and falling.size else whole
    )


def _grid(scale: float, zero: int, bits: int) -> Quantization:
    stored = np.asarray(zero, I8 if bits == 8 else I16)
    return Quantization(np.asarray(max(scale, _SMALLEST_SCALE), F32), stored, -(1 << (bits - 1)), (1 << (bits - 1)) - 1)


def grid_over(covered: Range, bits: int) -> Quantization:
    """Returns the quantization for a range. 16 bits are symmetric, as on TOSA and NPUs. An all-zero tensor gets ±1."""
    low, high = (min(covered.low, 0), max(covered.high, 0)) if covered.span else (-1, 1)
    if bits == 16:
        return _grid(max(-low, high) / 32767, 0, bits)
    scale = (high - low) / 255
    return _grid(scale, round(-128 - low / scale), bits)


def exact_grid_over(covered: Range, bits: int) -> Quantization:
    """Returns a quantization with a power-of-two scale, which holds integers exactly if it has enough steps."""
    wanted = float(grid_over(covered, bits).scale)
    scale = 2.0 ** math.ceil(math.log2(wanted) - 1e-6)
    return _grid(scale, 0 if bits == 16 else round(-128 - min(covered.low, 0) / scale), bits)
