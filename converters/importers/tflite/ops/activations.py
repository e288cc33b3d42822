"""Imports activations, and the other functions of one quantized tensor."""

import math
from functools import partial

import numpy as np

from converters.diagnostics import NodeError
from converters.formats.tflite.tensors import Grid
from converters.importers.tflite.fixed_point import Q15, inverse_root, multiply_by, rounding_shift
from converters.importers.tflite.grids import centered, clamped, every_value, fixed_point, saturated, scaled, tabulated
from converters.importers.tflite.node import Node, quantized_op, real_op
from converters.importers.tflite.ops.tables import RealFunction, looked_up
from converters.ir import Array, Value, constant, ops
from converters.ir.types import F32, I8, I16, I32, highest, require
from converters.passes.quantized_lowering import fixed_point as fixed
from converters.passes.quantized_lowering.tables import approximated, interpolated

_RELU_BOUNDS = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_CURVES: dict[str, RealFunction] = {
    "ELU": lambda x: ops.select(x < 0, ops.expm1(x), x),
    "LOGISTIC": ops.sigmoid,
    "TANH": ops.tanh,
}


@real_op(*_RELU_BOUNDS)
def relu(x: Value, *, node: Node) -> Value:
    low, high = _RELU_BOUNDS[node.name]
    return ops.clip(x, low, min(high, highest(x.dtype)))


@quantized_op(*_RELU_BOUNDS)
def integer_relu(x: Value, *, node: Node) -> Value:
    given, output = node.grid(), node.output
    if (given.scale, given.zero) != (output.scale, output.zero):
        x = scaled(x, given.scale / output.scale, given.zero, output)
    return clamped(x, output, *_RELU_BOUNDS[node.name])


@real_op("LEAKY_RELU")
def leaky_relu(x: Value, *, alpha: float = 0) -> Value:
    return ops.select(x > 0, x, x * alpha)


@quantized_op("LEAKY_RELU")
def integer_leaky_relu(x: Value, *, alpha: float = 0, node: Node) -> Value:
    given, output = node.grid(), node.output

    def formula(x: Value) -> Value:
        steps = centered(x, given)
        leak = scaled(steps, abs(given.scale * alpha / output.scale))
        kept = scaled(steps, given.scale / output.scale)
        return saturated(ops.select(steps >= 0, kept, -leak if alpha < 0 else leak), output)

    def without_select(x: Value) -> Value:
        return _with_two_slopes(x, lambda x: scaled(x, given.scale * alpha / output.scale, given.zero, output), node)

    return _or_by_table(x, formula, node, exact=formula if alpha < 0 else without_select)


def _with_two_slopes(x: Value, leak: RealFunction, node: Node, steepest: RealFunction | None = None) -> Value:
    """Rescales the elements that are not negative, and takes `leak` of the others, with no comparison or select.

    `steepest` is the leak with the largest slope, if there are several. If that never crosses the other branch, the
    result is the larger of the two.
    """
    given, output = node.grid(), node.output

    def kept(x: Value) -> Value:
        return scaled(x, given.scale / output.scale, given.zero, output)

    every = every_value(x.dtype)
    if (steep := (steepest or leak)(every)).is_constant:
        excess = (steep.array.astype(I32) - kept(every).array) * np.sign(every.array.astype(I32) - given.zero)
        if (excess <= 0).all():
            return ops.maximum(kept(x), leak(x))
    halves = ops.clip(kept(x), output.zero), leak(ops.clip(x, high=given.zero))
    return scaled(centered(halves[0], output) + centered(halves[1], output), 1, onto=output)


@real_op("PRELU")
def prelu(x: Value, slope: Value) -> Value:
    return ops.select(x >= 0, x, x * slope)


@quantized_op("PRELU")
def integer_prelu(x: Value, slope: Value, *, node: Node) -> Value:
    given, slopes, output = node.grid(0), node.grid(1), node.output
    if slope.dtype == I16:
        raise NodeError("its slopes are int16, which LiteRT's kernel reads as bytes", "Quantize the slopes to int8.")

    def leak(x: Value, slope: Value) -> Value:
        products = centered(x, given) * centered(slope, slopes)
        return scaled(products, given.scale * slopes.scale / output.scale, onto=output)

    steepest = partial(leak, slope=ops.max_(slope, range(slope.rank)).reshape(()))
    return _with_two_slopes(x, partial(leak, slope=node.as_stored(slope, x)), node, steepest)


@real_op("HARD_SWISH")
def hard_swish(x: Value) -> Value:
    return x * ops.clip(x + 3, 0, 6) / 6


def _with_16_bits(ratio: np.float32) -> tuple[int, int]:
    """Returns a ratio's 16-bit multiplier, and its power of two."""
    multiplier, shift = map(int, fixed_point(ratio))
    return min((multiplier + (1 << 15)) >> 16, Q15.one), 31 - shift


@quantized_op("HARD_SWISH")
def integer_hard_swish(x: Value, *, node: Node) -> Value:
    """Multiplies x, at the output's scale, by a gate that goes from 0 at −3 to 1 at 3. It computes in 16 bits."""
    require(x.dtype == I8, f"it does not take {x.dtype}")
    given, fine_step = node.grid(), node.grid().scale32 / 128
    to_output, output_power = _with_16_bits(fine_step / node.output.scale32)
    to_gate, gate_power = _with_16_bits(fine_step / np.float32(3 / 32768))
    require(output_power <= 0, "its output scale is too small for its input scale")

    def formula(x: Value) -> Value:
        fine = centered(x, given) * 128
        gate = Q15.multiply(Q15.saturating_shift(fine, min(max(gate_power - 1, 0), 15)), to_gate)
        gate = (Q15.saturating_shift(gate, min(gate_power, 1)) + (1 << 15)) >> 1
        product = gate * Q15.multiply(fine, to_output) / (1 << 15)
        return saturated(rounding_shift(product, -output_power), node.output)

    return tabulated(x, formula)


@real_op(*_CURVES)
def curve(x: Value, *, node: Node) -> Value:
    return _CURVES[node.name](x)


@real_op("GELU")
def gelu(x: Value, *, approximate: bool = False) -> Value:
    return ops.gelu(x, approximate=approximate)


@quantized_op("GELU")
def integer_gelu(x: Value, *, approximate: bool = False, node: Node) -> Value:
    return looked_up(x, partial(ops.gelu, approximate=approximate), node.grid(), node.output)


@quantized_op("ELU", "EXP", "LOG")
def integer_curve(x: Value, *, node: Node) -> Value:
    output = node.output
    least = float((np.iinfo(x.dtype).min - output.zero) * output.scale)
    functions: dict[str, RealFunction] = {
        **_CURVES,
        "EXP": ops.exp,
        "LOG": lambda x: ops.select(x > 0, ops.log(x), least),
    }
    return looked_up(x, functions[node.name], node.grid(), output)


def _logistic_in_steps_of_a_24th() -> Array:
    """Returns the logistic's lookup table, with 16 fraction bits.

    Each entry makes up for half of the interpolation error of the segment after it.
    """
    at = np.arange(256) / 24
    start, middle, end = (2**16 / (1 + np.exp(-at - offset)) for offset in (0, 1 / 48, 1 / 24))
    entries: Array = np.rint(start + (middle - (start + end) / 2) / 2).astype(I32)
    entries[-1] = 2**16 - 1
    return entries


def _place_in_table(x: Value, given: Grid, is_tanh: bool) -> Value:
    """Scales x so that the table's entries lie 256 apart for tanh, and 512 apart for the logistic."""
    power = math.log2(given.scale) + 12
    if abs(power - round(power)) < 1e-3 and round(power) in ((0, 1) if is_tanh else (0,)):
        multiplier, shift = 3.0 * 2 ** round(power), 0
    else:
        multiplier, shift = given.scale * 4096 * 3, 0
        while multiplier <= 32767 / 2 and shift <= 30:
            multiplier, shift = multiplier * 2, shift + 1
    require(multiplier < 2**16, "its input scale is too large")
    return ops.multiply_shift(x.astype(I32), int(multiplier), shift=shift) if shift else x.astype(I32) * int(multiplier)


def _interpolated_logistic_or_tanh(x: Value, given: Grid, is_tanh: bool) -> Value:
    """Uses LiteRT's entries in TOSA's own interpolation, which rounds a little differently."""
    place = abs(_place_in_table(x, given, is_tanh))
    place = place if is_tanh else ops.multiply_shift(place, 1, shift=1)
    doubled = np.interp(np.arange(513), np.arange(256) * 2, 2 * _logistic_in_steps_of_a_24th() - 3 * 2**15)
    size = interpolated(fixed.saturated(place - 2**15, I16), doubled).astype(I32) + 2**15
    signed = size * ops.clip(x, -1, 1).astype(I32) + (0 if is_tanh else 2**16)
    return fixed.shifted_right(signed, 1 if is_tanh else 2, I16)


def _wide_logistic_or_tanh(x: Value, given: Grid, is_tanh: bool) -> Value:
    """Interpolates in one lookup table for both functions, since tanh(x) = 2 logistic(2x) − 1."""
    place, bits = _place_in_table(x, given, is_tanh), 8 if is_tanh else 9
    entries, index = constant(_logistic_in_steps_of_a_24th()), abs(place) >> bits
    below, above = (ops.gather(entries, index + step, axis=0) for step in (0, 1))
    upper = (below << bits) + (abs(place) & ((1 << bits) - 1)) * (above - below)
    if is_tanh:
        upper = ops.select(index >= 255, 0xFFFF << 8, upper) - (1 << 23)
        return (ops.select(place >= 0, upper + 128, 127 - upper) >> 8).astype(I16)
    upper = ops.select(index >= 255, 0x7FFF << 10, upper)
    return (ops.select(place >= 0, upper + 512, (1 << 25) + 511 - upper) >> 10).astype(I16)


@quantized_op("LOGISTIC", "TANH")
def integer_logistic_or_tanh(x: Value, *, node: Node) -> Value:
    if x.dtype == I8:
        return looked_up(x, _CURVES[node.name], node.grid(), node.output)
    exact, quick = (
        partial(formula, given=node.grid(), is_tanh=node.name == "TANH")
        for formula in (_wide_logistic_or_tanh, _interpolated_logistic_or_tanh)
    )
    return node.with_quick_form(tabulated(x, exact), quick, x)


def _or_by_table(x: Value, formula: RealFunction, node: Node, exact: RealFunction | None = None) -> Value:
    """Bytes take a table. For int16, an NPU can only interpolate in one, so that is the quick form.

    `exact` computes the same as `formula`, without a table of all 65,536 results.
    """
    if x.dtype == I8:
        return tabulated(x, formula)
    result = exact(x) if exact else tabulated(x, formula)
    return node.with_quick_form(result, lambda x: approximated(x, formula(every_value(I16)).array), x)


@quantized_op("ABS")
def integer_abs(x: Value, *, node: Node) -> Value:
    def formula(x: Value) -> Value:
        return scaled(abs(centered(x, node.grid())), node.grid().scale / node.output.scale, onto=node.output)

    return _or_by_table(x, formula, node, exact=formula)


@quantized_op("SQRT")
def integer_sqrt(x: Value, *, node: Node) -> Value:
    """Computes the root in float32, and rounds it down."""
    given, output = node.grid(), node.output

    def formula(x: Value) -> Value:
        reals = np.maximum(centered(x, given).array, 0).astype(F32) * given.scale32
        steps = np.minimum(np.sqrt(reals) / output.scale32, 1 << 16)
        return saturated(constant(steps.astype(I32)), output)

    return _or_by_table(x, formula, node)


@quantized_op("RSQRT")
def integer_rsqrt(x: Value, *, node: Node) -> Value:
    given, output = node.grid(), node.output
    if x.dtype == I16:
        most = float(highest(I16) * output.scale)
        return looked_up(x, lambda x: ops.select(x > 0, ops.rsqrt(x), most), given, output)

    def formula(x: Value) -> Value:
        """Computes the root with 20 fraction bits, and then rescales it."""
        steps = centered(x, given)
        multiplier, shift = inverse_root(steps)
        root = multiply_by(constant(1, I32), multiplier, shift - 20)
        result = scaled(root, 2.0**-20 / (math.sqrt(given.scale) * output.scale), onto=output)
        return ops.select(steps > 0, result, highest(I8))

    return tabulated(x, formula)
