"""Imports the fused integer LSTM, bit for bit."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from converters.diagnostics import NodeError
from converters.importers.tflite.fixed_point import Q15, inverse_root, multiply_by, rounding_shift
from converters.importers.tflite.grids import every_value, scaled
from converters.importers.tflite.node import Node, quantized_op
from converters.importers.tflite.ops.layers import dense_sums
from converters.importers.tflite.ops.lstm import CELL, FORGET, INPUT, OUTPUT, LstmLayer, Operand, operands_of
from converters.importers.tflite.ops.recurrent import over_time
from converters.ir import DType, Value, ops
from converters.ir.builder import building
from converters.ir.symbols import static
from converters.ir.types import I8, I16, I32, highest, lowest, require
from converters.passes.zero_points import sum_of_bytes

_GATE_BITS = 3  # The integer bits of a gate's 16-bit sum.


@cache
def _curve(is_tanh: bool, integer_bits: int) -> ops.Entries:
    with building():
        function = Q15.tanh if is_tanh else Q15.logistic
        return ops.Entries(function(every_value(I16).astype(I32), integer_bits).astype(I16).array)


def _looked_up(x: Value, is_tanh: bool, integer_bits: int = _GATE_BITS) -> Value:
    """Looks up tanh or the logistic. The operand and the result are int32 that hold 16 bits."""
    return ops.table(x.astype(I16), entries=_curve(is_tanh, integer_bits)).astype(I32)


def _within(x: Value, dtype: DType, clip: float | np.float32 = 0) -> Value:
    """Clamps to the type's range, or to ±`clip` quantization steps if that is at least 1."""
    limit = int(min(float(clip), highest(dtype)))
    return ops.clip(x, -limit, limit) if limit > 0 else ops.clip(x, lowest(dtype), highest(dtype))


def _product(rows: Value, weights: Operand, bias: Value | None, zero: int, ratio: np.float32) -> Value:
    return scaled(dense_sums(rows, weights.value, bias, (zero, 0)), ratio).reshape((rows.shape[0], -1))


def _variance(x: Value, mean: Value) -> Value:
    """Returns (Σx² × (2^20 // n) − mean²) / 2^20. That needs 50 bits, so it is computed in 10-bit digits."""
    weight, squares = (1 << 20) // static(x.shape[1]), x * x
    high, middle, low = (
        ops.sum_(digit, [1]) * weight for digit in (squares >> 20, (squares >> 10) & 1023, squares & 1023)
    )
    whole, fraction = abs(mean) >> 10, abs(mean) & 1023
    carry = (low - fraction * fraction) >> 10
    return high - whole * whole + ((middle - 2 * whole * fraction + carry) >> 10)


def _normalized(x: Value, norm: Operand, bias: Value) -> Value:
    """Applies layer normalization to a gate's sums. The mean and the normalized values have 10 fraction bits."""
    count, total = static(x.shape[1]), ops.sum_(x, [1])
    mean = total / count * 1024 + ops.remainder(total, count) * 1024 / count
    variance = _variance(x, mean)
    multiplier, shift = inverse_root(ops.select(variance > 0, variance, max(1, int(10000 * norm.scale))))
    weighted = multiply_by(x * 1024 - mean, multiplier, shift) * norm.value.astype(I32) + bias
    return _within(scaled(rounding_shift(weighted, 10), norm.scale * 2.0**12), I16)


@quantized_op("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def integer_lstm(
    x: Value,
    *given: Value | None,
    fused_activation_function: int = 0,
    cell_clip: float = 0,
    proj_clip: float = 0,
    time_major: bool = False,
    asymmetric_quantize_inputs: bool = False,
    node: Node,
) -> list[Value]:
    """Takes and returns int8. The gates and the cell state have 16 bits."""
    layer, inner = LstmLayer.of(operands_of(given, node)), node.intermediate_grids
    if x.dtype != I8 or len(inner) != 5:
        hint = "Quantize it to int8 with TensorFlow's converter, or quantize only its weights."
        raise NodeError("this form of the integer LSTM is not supported", hint)
    require(inner[4] and layer.hidden.grid, "its hidden state has no scale")
    assert inner[4] and layer.hidden.grid
    data, unprojected, kept = node.grid(0), inner[4], layer.hidden.grid
    memory_power = round(math.log2(layer.memory.scale))
    require(-15 <= memory_power <= -9, "the scale of its cell state is not between 2^-15 and 2^-9")

    def step_of(name: int) -> np.float32:
        """Returns the scale of a gate's sum."""
        if not layer.gates[name].norm:
            return np.float32(2.0 ** (_GATE_BITS - 15))
        grid = inner[name]
        require(grid, "the sum of a gate has no scale")
        assert grid
        return grid.scale32

    def share_of(name: int, rows: Value) -> Value:
        gate = layer.gates[name]
        ratio = gate.weights.scale * data.scale32 / step_of(name)
        return _within(_product(rows, gate.weights, None if gate.norm else gate.bias, data.zero, ratio), I16)

    def project(rows: Value) -> Value:
        return ops.concat(*(share_of(name, rows) for name in layer.gates), axis=1)

    def opening(name: int, share: Value, hidden: Value, memory: Value) -> Value:
        gate = layer.gates[name]
        ratio = gate.recurrent.scale * kept.scale32 / step_of(name)
        sums = _within(share + _product(hidden, gate.recurrent, None, kept.zero, ratio), I16)
        if peephole := gate.peephole:
            ratio = peephole.scale * 2.0**memory_power / step_of(name)
            sums = _within(sums + scaled(memory * peephole.value.astype(I32), ratio), I16)
        if gate.norm:
            sums = _normalized(sums, gate.norm, gate.bias)
        return _looked_up(sums, is_tanh=name == CELL)

    def cell(joined: Value, state: Sequence[Value]) -> list[Value]:
        hidden, memory, shares = state[0], state[1].astype(I32), layer.shares_of(joined)
        gates = {name: opening(name, shares[name], hidden, memory) for name in shares if name != OUTPUT}
        admit = gates[INPUT] if INPUT in gates else Q15.one - gates[FORGET]
        memory = rounding_shift(gates[FORGET] * memory, 15) + rounding_shift(admit * gates[CELL], 30 + memory_power)
        memory = _within(memory, I16, np.float32(cell_clip) / layer.memory.scale)
        shown = opening(OUTPUT, shares[OUTPUT], hidden, memory) * _looked_up(memory, True, 15 + memory_power)
        steps = scaled(shown, np.float32(2.0**-30 / unprojected.scale))
        if not layer.projection:
            return [_within(steps + unprojected.zero, I8).astype(I8), memory.astype(I16)]
        rows = _within(steps - unprojected.zero, I8).astype(I8)
        ratio = layer.projection.scale * unprojected.scale32 / kept.scale32
        # LiteRT has this zero point's sign the other way round. That may not fit a byte, so it goes into the bias.
        bias = sum_of_bytes(layer.projection.value, [1]).reshape((-1,)) * unprojected.zero
        bias = bias if layer.projection_bias is None else bias + layer.projection_bias
        hidden = _product(rows, layer.projection, bias, 0, ratio) + kept.zero
        return [_within(hidden, I8, np.float32(proj_clip) / node.output.scale32).astype(I8), memory.astype(I16)]

    return over_time(x, project, cell, [layer.hidden.value, layer.memory.value], time_major, backward=False)
