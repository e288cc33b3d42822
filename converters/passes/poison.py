"""Makes the outputs of a run that went wrong unmistakable, for callers who check nothing else."""

import math

from converters.ir import DType, Value, ops
from converters.ir.builder import credited_to
from converters.ir.types import Scalar, highest, is_float, lowest


def poison_of(dtype: DType) -> Scalar:
    """Returns NaN, the lowest signed integer, the highest unsigned one, or false."""
    return math.nan if is_float(dtype) else highest(dtype) if dtype.kind == "u" else lowest(dtype)


def poisoned_unless(is_valid: Value, x: Value, poison: Scalar) -> Value:
    """Replaces `x` with poison unless `is_valid`. A quantized value is poisoned as integers, so it needs no float."""
    with credited_to(x):
        if x.prim is ops.dequantize:
            stored, *grid = x.operands
            return x.with_operands(ops.select(is_valid, stored, poison_of(stored.dtype)), *grid)
        return ops.select(is_valid, x, poison)
