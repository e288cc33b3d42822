"""Imports the fused LSTM, in float and with quantized weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from converters.formats.tflite.tensors import Grid
from converters.importers.tflite.node import Node, real_op
from converters.importers.tflite.ops.common import activated
from converters.importers.tflite.ops.layers import dense
from converters.importers.tflite.ops.recurrent import both_directions, over_time, require_no_auxiliary_input
from converters.ir import Value, ops
from converters.ir.types import F32, require

_GATES = INPUT, FORGET, CELL, OUTPUT = range(4)


@dataclass(frozen=True)
class Operand:
    value: Value
    grid: Grid | None

    @property
    def scale(self) -> np.float32:
        require(self.grid, "a weight or a state has no scale")
        assert self.grid
        return self.grid.scale32


@dataclass(frozen=True)
class _Gate:
    weights: Operand
    recurrent: Operand
    bias: Value
    peephole: Operand | None
    norm: Operand | None


@dataclass(frozen=True)
class LstmLayer:
    gates: dict[int, _Gate]  # A missing input gate is 1 minus the forget gate.
    projection: Operand | None
    projection_bias: Value | None
    hidden: Operand
    memory: Operand

    @classmethod
    def of(cls, given: Sequence[Operand | None]) -> "LstmLayer":
        """Reads 4 input weights, 4 recurrent ones, 3 peepholes, 4 biases, the projection, 2 states and 4 norms."""
        parts = [*given, *[None] * (23 - len(given))]
        peepholes, gates = [parts[8], parts[9], None, parts[10]], {}
        for gate in _GATES:
            weights, recurrent, bias = parts[gate], parts[4 + gate], parts[11 + gate]
            if weights and recurrent and bias:
                gates[gate] = _Gate(weights, recurrent, bias.value, peepholes[gate], parts[19 + gate])
        projection, projection_bias, hidden, memory = parts[15:19]
        require(gates.keys() >= {FORGET, CELL, OUTPUT} and hidden and memory, "a weight or a state is missing")
        assert hidden and memory
        return cls(gates, projection, projection_bias.value if projection_bias else None, hidden, memory)

    def shares_of(self, joined: Value) -> dict[int, Value]:
        """Splits the projected input, which holds all gates side by side."""
        width = joined.shape[-1] // len(self.gates)
        return {gate: joined[..., n * width : (n + 1) * width] for n, gate in enumerate(self.gates)}


def operands_of(values: Sequence[Value | None], node: Node) -> list[Operand | None]:
    """Pairs the operands after the input with their quantization parameters."""
    pairs = zip(values, node.input_grids[1:], strict=True)
    return [None if x is None or x.size == 0 else Operand(x, grid) for x, grid in pairs]


def _float_lstm(
    x: Value,
    layer: LstmLayer,
    backward: bool = False,
    *,
    fused_activation_function: int = 0,
    cell_clip: float = 0,
    proj_clip: float = 0,
    time_major: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> list[Value]:
    def product(rows: Value, weights: Operand) -> Value:
        return dense(rows, weights.value, weights.grid, asymmetric_quantize_inputs)

    def total(gate: _Gate, share: Value, hidden: Value, memory: Value) -> Value:
        sums = share + product(hidden, gate.recurrent)
        if peephole := gate.peephole:
            sums += memory * peephole.value.astype(F32) * (float(peephole.scale) if peephole.grid else 1)
        if gate.norm:
            sums = ops.layer_norm(sums, axes=[1], epsilon=1e-8) * gate.norm.value
        return sums + gate.bias

    def cell(joined: Value, state: Sequence[Value]) -> list[Value]:
        (hidden, memory), shares = state, layer.shares_of(joined)
        sums = {name: total(gate, shares[name], hidden, memory) for name, gate in layer.gates.items()}
        forget = ops.sigmoid(sums[FORGET])
        admit = ops.sigmoid(sums[INPUT]) if INPUT in sums else 1 - forget
        memory = forget * memory + admit * activated(sums[CELL], fused_activation_function)
        memory = ops.clip(memory, -cell_clip, cell_clip) if cell_clip > 0 else memory
        output = ops.sigmoid(total(layer.gates[OUTPUT], shares[OUTPUT], hidden, memory))
        hidden = output * activated(memory, fused_activation_function)
        if layer.projection:
            hidden = product(hidden, layer.projection)
            hidden = hidden if layer.projection_bias is None else hidden + layer.projection_bias
            hidden = ops.clip(hidden, -proj_clip, proj_clip) if proj_clip > 0 else hidden
        return [hidden, memory]

    def project(rows: Value) -> Value:
        return ops.concat(*(product(rows, gate.weights) for gate in layer.gates.values()), axis=1)

    return over_time(x, project, cell, [layer.hidden.value, layer.memory.value], time_major, backward)


@real_op("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", like=_float_lstm)
def lstm(x: Value, *given: Value | None, node: Node, **options: Any) -> list[Value]:
    return _float_lstm(x, LstmLayer.of(operands_of(given, node)), **options)


@real_op("BIDIRECTIONAL_SEQUENCE_LSTM", like=_float_lstm)
def bidirectional_lstm(
    x: Value, *given: Value | None, merge_outputs: bool = False, time_major: bool = True, node: Node, **options: Any
) -> list[Value]:
    """Takes 17 weights for each direction, then the two states of each."""
    require_no_auxiliary_input(given[38:])
    parts = operands_of(given, node)
    forward = _float_lstm(x, LstmLayer.of([*parts[:17], *parts[34:36]]), time_major=time_major, **options)
    backward = _float_lstm(x, LstmLayer.of([*parts[17:34], *parts[36:38]]), True, time_major=time_major, **options)
    return both_directions(forward, backward, merge_outputs)
