"""StableHLO takes nearly every primitive. Composites use their default decompositions."""

import math
import operator
from dataclasses import replace
from functools import reduce

from converters.ir import Trait, Value, ops
from converters.ir.builder import DIMENSIONS, uniform_value
from converters.ir.types import I8, compact, is_float
from converters.passes import zero_points
from converters.passes.legalize import Legality
from converters.targets.stablehlo.emitter import EMITTERS, unfolded
from converters.targets.stablehlo.quantized_types import has_quantized_type


def _is_peak_of(peak: Value, x: Value) -> bool:
    return peak.prim is ops.reduce and peak.attrs["kind"] == "max" and peak.operands[0] is x


def _rounds_alike(x: Value) -> bool:
    """True if FMA contraction can't change `x`, because it is a sum or a product with 1/2, 1/4 and so on.

    Most attention scores are of that kind, and so need no `_distance_to_peak`.
    """
    factors = map(uniform_value, x.operands) if x.prim is ops.multiply else ()
    return x.prim is ops.add or any(f and f <= 1 and math.frexp(f)[0] == 0.5 for f in factors)


def _follows_uniform_product(x: Value, depth: int = 4) -> bool:
    """True if `x` closely follows a float convolution or matmul whose weights are all equal.

    On the CPU, jaxlib 0.10 returns garbage for a reduce_window after such a product, which onnx's light networks have.
    That pool is written as slices instead.
    """
    if x.prim in (ops.conv, ops.matmul):
        weights = [compact(operand.array) for operand in x.operands[:2] if operand.is_constant]
        return is_float(x.dtype) and any((array == array.flat[0]).all() for array in weights)
    is_light = x.prim.traits != Trait.NONE or x.prim is ops.pad
    return is_light and depth > 0 and any(_follows_uniform_product(operand, depth - 1) for operand in x.operands)


def _is_wide_and_grouped(op: Value) -> bool:
    """XLA expands such a convolution to a dense one. A depthwise layer of 672 channels then takes 600 times as long."""
    return op.prim is ops.conv and op.attrs["groups"] > 1 and ops.is_wide_convolution(op)


def _why_illegal(op: Value) -> str | None:
    if op.prim not in EMITTERS and op.prim not in (DIMENSIONS, ops.open_iota):
        return f"{op.prim} does not exist"
    if op.prim is ops.convert and op.attrs["nearest"]:
        return "a rounding conversion does not exist"
    if op.prim is ops.subtract and _is_peak_of(op.operands[1], op.operands[0]) and not _rounds_alike(op.operands[0]):
        return "XLA may contract a tensor minus its maximum into an FMA"
    if op.prim is ops.pool and _follows_uniform_product(op.operands[0]):
        return "XLA miscompiles a pool after a product with uniform weights"
    if _is_wide_and_grouped(op):
        return "XLA has no 16-bit convolution in groups"
    if op.prim in (ops.conv, ops.conv_transpose, ops.matmul):
        if any(op.attrs["zeros"]):
            return f"{op.prim} takes no zero points"
        if ops.is_byte(op.operands[0].dtype) and not op.operands[0].dtype == op.operands[1].dtype == I8:
            return f"{op.prim} takes int8, but not uint8"
    return None


LEGALITY = Legality("StableHLO", _why_illegal)
LEGALITY.rule(ops.conv, ops.matmul)(zero_points.with_signed_operands)
LEGALITY.rule(ops.conv)(zero_points.conv_without_zero_points)
LEGALITY.rule(ops.matmul)(zero_points.matmul_without_zero_points)


def conv_by_slices(op: Value) -> Value:
    (x, weight, bias), window, groups = op.operands, op.attrs["window"], op.attrs["groups"]
    taps = list(window.taps(ops.pad_for(x.astype(op.dtype), window, 0)))
    filters, inputs = weight.static_shape[0], weight.static_shape[-1]
    weights = weight.astype(op.dtype).reshape((filters, len(taps), inputs)).transpose((1, 2, 0))
    if inputs == 1 and groups == filters:
        return reduce(operator.add, (tap * weights[n : n + 1].reshape((-1,)) for n, tap in enumerate(taps)), bias)
    results, each = [], filters // groups
    for group in range(groups):
        patches = ops.concat(*(tap[..., group * inputs : (group + 1) * inputs] for tap in taps), axis=x.rank - 1)
        results.append(ops.batched_matmul(patches, weights[..., group * each : (group + 1) * each].reshape((-1, each))))
    return ops.concat(*results, axis=x.rank - 1) + bias


@LEGALITY.rule(ops.conv)
def _wide_groups_by_slices(op: Value) -> Value | None:
    return conv_by_slices(op) if _is_wide_and_grouped(op) and not any(op.attrs["zeros"]) else None


@LEGALITY.rule(ops.subtract)
def _distance_to_peak(op: Value) -> Value:
    """Rewrites x - max(x) as min(x, max(x)) - max(x), which has the same value and prevents FMA contraction.

    XLA would fuse a multiplication that computes x into the subtraction, unrounded. With large x the maximum's own
    difference is then far from 0, and softmax gives NaN.
    """
    x, peak = op.operands
    return ops.minimum(x, peak) - peak


@LEGALITY.rule(ops.project, ops.project_by_expert)
def _unpack_at_run_time(op: Value) -> Value:
    assert op.prim.decompose
    matrix = (x if compact(x.array).size == 1 else unfolded(x) for x in ops.matrix_of(op))
    return op.prim.decompose(*op.operands[:3], *matrix, **op.attrs)


@LEGALITY.rule(ops.convert)
def _round_then_convert(op: Value) -> Value:
    return ops.round_even(op.operands[0]).astype(op.dtype)


WITH_QUANTIZED_TYPES = replace(LEGALITY, why_illegal=lambda op: None if has_quantized_type(op) else _why_illegal(op))
