"""Fixed-point factors in the form that c/vector.h applies them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from converters.ir import Array, ops
from converters.ir.types import F64, I16, I32
from converters.passes import Declined
from converters.targets.hexagon.kernels.record import defined_in

_FRACTION_BITS = defined_in("vector.h", "FRACTION_BITS")
_LARGEST_RATIO = 256  # From here on, any sum but zero saturates a byte.


@dataclass(frozen=True)
class Scaling:
    shift: Array
    multiplier: Array
    rounding: Array  # Added to the sum, so that the shift rounds.


def scaling_for(ratio: ArrayLike, bound: ArrayLike) -> Scaling:
    """A ratio of 0.003 is 0.768 × 2^−8: a shift by 8 − 6 = 2, and a multiplier of 0.768 × 2^15."""
    real = np.minimum(np.asarray(ratio, F64), _LARGEST_RATIO) * 2**_FRACTION_BITS
    shift = np.minimum(-np.frexp(real)[1], 24)
    multiplier = np.minimum(np.rint(np.ldexp(real, shift + 15)), 2**15 - 1)
    rounding = np.where(shift > 0, np.ldexp(1.0, shift - 1), 0)
    if (np.ldexp(bound + rounding, np.maximum(-shift, 0)) >= 2**31).any():
        raise Declined("its sums could overflow int32")
    return Scaling(np.asarray(shift, I32), np.asarray(multiplier, I16), np.asarray(rounding, I32))


def grid_fields(output: ops.Quantization) -> dict[str, int]:
    return {"grid.zero": int(output.zero), "grid.low": output.low, "grid.high": output.high}
