"""Plans the kernel for layer norms and RMS norms. c/norm.h describes its arithmetic."""

import math

import numpy as np

from converters.ir import Array, Value, constant, ops
from converters.ir.builder import uniform_value
from converters.ir.types import F64, I32, ceil_divide, rounded_up
from converters.passes import decline_unless
from converters.passes.quantized_lowering.ratios import row_of
from converters.targets.hexagon.kernels.image import padded_to
from converters.targets.hexagon.kernels.projection import LANES, float_bits
from converters.targets.hexagon.kernels.record import VECTOR, Plan

_LONGEST_ROW = 2**14
_LONGEST_UNIFORM_ROW = 2**23  # One scale and one bias for a whole row, as in an instance norm or a group norm.
_BLOCK_WORDS = 2**13  # A block's inputs and results then take 64 KB.
_ROW_BITS = 28  # The fractional bits of a normalized row.


def normalization(op: Value) -> Plan:
    (x, *constants), (grid,), output, (axes, length) = op.operands, op.attrs["inputs"], op.attrs["output"], row_of(op)
    first = min(axes)
    decline_unless(math.prod(op.static_shape[first:]) == length, "it does not normalize the last axes")
    is_long = length > _BLOCK_WORDS // 4 and all(uniform_value(one) is not None for one in constants)
    longest = _LONGEST_UNIFORM_ROW if is_long else _LONGEST_ROW
    decline_unless(1 < length <= longest, f"its rows have {length:,} elements")
    piece = _BLOCK_WORDS // LANES if is_long else length
    decline_unless(
        all(one.size == math.prod(one.shape[first - op.rank :]) for one in constants),
        "its scale or its bias differs from row to row",
    )

    def for_a_row(one: Value) -> Array:
        row = one.array.reshape(one.static_shape[first - op.rank :]).astype(F64) / float(output.scale)
        return np.broadcast_to(row, op.static_shape[first:]).flat[:piece]

    factors, offsets = map(for_a_row, constants)
    factors, offsets = factors * math.sqrt(length), offsets + int(output.zero) + 0.5
    epsilon = ops.core_attributes(op)["epsilon"] * length / float(grid.scale) ** 2
    gain, largest = float(np.abs(factors).max()), float(np.abs(offsets).max())
    decline_unless(gain < 2**23 and largest < 2**24, "its output is far finer than its scale and its bias")
    decline_unless(epsilon < 2**56, "its epsilon is far larger than its inputs")
    shift = min(_ROW_BITS - 1 - math.frexp(gain)[1], 30 - math.frexp(largest)[1], 24)
    # A coarse factor is within 2⁻¹⁵ of the largest, and a coarse root within 2⁻¹³. Each costs an eighth of a step.
    is_coarse = gain < 2**12 and output.reach + largest < 2**10 and shift == _ROW_BITS - 1 - math.frexp(gain)[1]
    factors = np.ldexp(factors, shift + 31 - _ROW_BITS) + 2**15 * is_coarse
    operands = {
        "in": x,
        "factors": padded_to(constant(np.rint(factors), I32), LANES),
        "offsets": padded_to(constant(np.rint(np.ldexp(offsets, shift)), I32), LANES),
        "numbers": constant([int(grid.zero), float_bits(epsilon), shift, output.low, output.high], I32),
    }
    rows = op.static_size // length
    block = LANES if is_long else rounded_up(min(LANES, rows, max(_BLOCK_WORDS // length, 8)), 4)
    fields = {"rows": rows, "length": piece, "long_length": length * is_long}
    fields |= {"in_item": x.dtype.itemsize, "out_item": op.dtype.itemsize}
    fields |= {"centers": int(op.attrs["kind"] == "layer_norm"), "coarse": int(is_coarse), "block": block}
    scratch = (2 * LANES + 4 + 2 * (ceil_divide(block * piece, LANES) + 4)) * VECTOR
    return Plan(f"hvx_{op.attrs['kind']}", op, operands, lambda _: fields, scratch)
