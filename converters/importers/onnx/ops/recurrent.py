"""RNN, GRU and LSTM. Each direction is one loop, and the inputs' share of the gates is one product before it."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from converters.importers.onnx.ops import activations as functions
from converters.importers.onnx.registry import NodeInfo, one_of, onnx_op
from converters.ir import Value, constant, ops
from converters.ir.types import F16, F32, I32, require

Activation = Callable[[Value], Value]


def _affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return alpha * x + beta


def _scaled_tanh(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return alpha * ops.tanh(beta * x)


_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "affine": _affine,
    "elu": functions.elu,
    "hardsigmoid": functions.hard_sigmoid,
    "leakyrelu": functions.leaky_relu,
    "relu": ops.relu,
    "scaledtanh": _scaled_tanh,
    "sigmoid": ops.sigmoid,
    "softplus": functions.softplus,
    "softsign": functions.softsign,
    "tanh": ops.tanh,
    "thresholdedrelu": functions.thresholded_relu,
}


def activation(name: str, alphas: Iterator[float], betas: Iterator[float]) -> Activation:
    """It uses up an alpha or a beta only if it has one."""
    one_of("activation", name.lower(), *_ACTIVATIONS)
    function = _ACTIVATIONS[name.lower()]
    takes = inspect.signature(function).parameters
    given = {key: next(values, None) for key, values in (("alpha", alphas), ("beta", betas)) if key in takes}
    return lambda x: function(x, **{key: number for key, number in given.items() if number is not None})


@dataclass(frozen=True)
class _Direction:
    number: int
    recurrence: Value  # [hidden, gates × hidden]
    bias: Value  # That of the recurrence.
    activations: Sequence[Activation]
    clip: float | None

    def gate(self, activation: int, x: Value) -> Value:
        return self.activations[activation](x if self.clip is None else ops.clip(x, -self.clip, self.clip))

    def part(self, x: Value, first: int, count: int = 1) -> Value:
        hidden = self.recurrence.shape[0]
        return x[..., first * hidden : (first + count) * hidden]


# From a direction, the inputs' share of the gates, and the state: the next state.
Cell = Callable[..., list[Value]]


def _recurrent(
    cell: Cell,
    usual: Sequence[str],
    x: Value,
    weights: Value,
    recurrences: Value,
    biases: Value | None,
    lengths: Value | None,
    initial: Sequence[Value | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[bytes] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    node: NodeInfo,
) -> list[Value]:
    one_of("direction", direction, "forward", "reverse", "bidirectional")
    count, width, hidden = recurrences.shape
    require(
        count == 1 + (direction == "bidirectional") and hidden_size in (None, hidden), "R doesn't fit the attributes"
    )
    working, swap = F32 if x.dtype == F16 else x.dtype, (1, 0, 2) if layout else (0, 1, 2)
    frames = x.transpose(swap).astype(working)
    steps, batch, _ = frames.shape
    names, numbers = (
        [name.decode() for name in activations] or [*usual] * count,
        (iter(activation_alpha), iter(activation_beta)),
    )
    require(len(names) >= len(usual) * count, f"it needs {len(usual) * count} activations")
    chosen = [activation(name, *numbers) for name in names]
    states = [ops.full((count, batch, hidden), 0, working) if s is None else s.transpose(swap) for s in initial]
    biases = ops.full((count, 2 * width), 0, working) if biases is None else biases

    def run(number: int) -> list[Value]:
        w, r, b, *first = (
            ops.gather(t, constant(number), axis=0).astype(working) for t in (weights, recurrences, biases, *states)
        )
        this = _Direction(number, r.transpose((1, 0)), b[width:], chosen[number * len(usual) :], clip)
        shares = ops.matmul(frames, w.transpose((1, 0))) + b[:width]

        def step(time: Value, state: Sequence[Value]) -> list[Value]:
            following = cell(this, ops.gather(shares, time, axis=0), *state)
            if lengths is None:
                return [*following, following[0]]
            is_live = time < lengths.astype(I32).reshape((batch, 1))
            return [
                *(ops.select(is_live, *pair) for pair in zip(following, state, strict=True)),
                ops.select(is_live, following[0], 0),
            ]

        return ops.scan(node.new_loop(), steps, first, step, backward=direction == "reverse" or number == 1)

    *last, outputs = zip(*map(run, range(count)), strict=True)
    finals = [ops.stack(parts) for parts in last]
    if lengths is not None:  # The standard is silent; ONNX Runtime gives zeros for an empty sequence.
        finals = [ops.select(lengths.reshape((batch, 1)) > 0, final, 0) for final in finals]
    y = ops.stack(outputs, 1).transpose((2, 0, 1, 3) if layout else (0, 1, 2, 3))
    return [result.astype(x.dtype) for result in (y, *(final.transpose(swap) for final in finals))]


@onnx_op("RNN", like=_recurrent)
def rnn(
    x: Value,
    weights: Value,
    recurrences: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    initial: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    def cell(it: _Direction, share: Value, hidden: Value) -> list[Value]:
        return [it.gate(0, share + ops.matmul(hidden, it.recurrence) + it.bias)]

    return _recurrent(cell, ["Tanh"], x, weights, recurrences, biases, lengths, [initial], **attributes)


@onnx_op("GRU", like=_recurrent)
def gru(
    x: Value,
    weights: Value,
    recurrences: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    initial: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Value]:
    def cell(it: _Direction, share: Value, hidden: Value) -> list[Value]:
        def own(state: Value, first: int, count: int) -> Value:
            return ops.matmul(state, it.part(it.recurrence, first, count)) + it.part(it.bias, first, count)

        gates = it.gate(0, it.part(share, 0, 2) + own(hidden, 0, 2))
        update, reset = it.part(gates, 0), it.part(gates, 1)
        remembered = reset * own(hidden, 2, 1) if linear_before_reset else own(reset * hidden, 2, 1)
        return [(1 - update) * it.gate(1, it.part(share, 2) + remembered) + update * hidden]

    return _recurrent(cell, ["Sigmoid", "Tanh"], x, weights, recurrences, biases, lengths, [initial], **attributes)


@onnx_op("LSTM", like=_recurrent)
def lstm(
    x: Value,
    weights: Value,
    recurrences: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    initial_hidden: Value | None = None,
    initial_cell: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Value]:
    def cell(it: _Direction, share: Value, hidden: Value, memory: Value) -> list[Value]:
        sums = share + ops.matmul(hidden, it.recurrence) + it.bias

        def gate(number: int, seen: Value) -> Value:
            if peepholes is None:
                return it.gate(0, it.part(sums, number))
            peephole = it.part(peepholes[it.number : it.number + 1], number).astype(seen.dtype)
            return it.gate(0, it.part(sums, number) + peephole * seen)

        admitted = gate(0, memory)
        memory = (1 - admitted if input_forget else gate(2, memory)) * memory + admitted * it.gate(1, it.part(sums, 3))
        return [gate(1, memory) * it.activations[2](memory), memory]

    usual, initial = ["Sigmoid", "Tanh", "Tanh"], [initial_hidden, initial_cell]
    return _recurrent(cell, usual, x, weights, recurrences, biases, lengths, initial, **attributes)
