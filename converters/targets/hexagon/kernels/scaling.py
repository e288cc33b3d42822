"""Fixed-point factors in the form that c/scaling.h applies them."""

from converters.ir import Array
from converters.passes.quantized_lowering.layers import Rescaling

_ROUND_ONCE, _ROUND_TWICE, _ROUND_TWICE_UNSIGNED = range(3)
_HIGH_WORD = 32


def fits_kernels(rescaling: Rescaling) -> bool:
    """True if the kernels can apply this rescaling.

    A shift below 32 first shifts the accumulator left, with saturation. That is only right if the accumulators that
    saturate there would saturate int8 anyway.
    """
    multiplier, shift = rescaling.multiplier, rescaling.shift
    saturates = (shift >= _HIGH_WORD) | (multiplier == 0) | (multiplier >= 2**12)
    return bool(((multiplier >= 0) & (shift >= 2) & (shift <= 62) & saturates).all())


def downs_of(rescaling: Rescaling) -> Array:
    return rescaling.shift - _HIGH_WORD


def grid_fields(rescaling: Rescaling | None) -> dict[str, int]:
    """Returns the kernel's output fields, except for the zero point."""
    if rescaling is None:
        return {"raw": 1}
    twice = _ROUND_TWICE_UNSIGNED if rescaling.low >= rescaling.zero else _ROUND_TWICE
    return {
        "grid.low": rescaling.low,
        "grid.high": rescaling.high,
        "grid.rounding": twice if rescaling.twice else _ROUND_ONCE,
        "grid.lifts": int(downs_of(rescaling).min() < 0),
    }
