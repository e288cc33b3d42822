"""Imports RNN, GRU and LSTM: their attributes, directions and layouts."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from converters.importers.builders.recurrent import (
    Activation,
    Cell,
    Gates,
    gru_cell,
    lstm_cell,
    recurrent_layer,
    rnn_cell,
)
from converters.importers.onnx.ops import activations as functions
from converters.importers.onnx.registry import onnx_op
from converters.importers.operands import one_of
from converters.ir import Value, constant, ops
from converters.ir.symbols import (
    static,
)
from converters.ir.types import F16, F32, require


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
    """Returns the named activation. It consumes an alpha or a beta only if it has that parameter."""
    one_of("activation", name.lower(), *_ACTIVATIONS)
    function = _ACTIVATIONS[name.lower()]
    takes = inspect.signature(function).parameters
    given = {key: next(values, None) for key, values in (("alpha", alphas), ("beta", betas)) if key in takes}
    return lambda x: function(x, **{key: number for key, number in given.items() if number is not None})


def _recurrent(
    cell_for: Callable[[Gates, int], Cell],  # The second argument is the direction's index.
    gate_count: int,
    usual_activations: Sequence[str],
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
) -> list[Value]:
    one_of("direction", direction, "forward", "reverse", "bidirectional")
    count, width, hidden = recurrences.shape
    count = static(count)
    require(
        width == gate_count * hidden,
        f"R has {width} rows, and {gate_count} gates of {hidden} need {gate_count * hidden}",
    )
    require(
        count == (2 if direction == "bidirectional" else 1) and hidden_size in (None, hidden),
        "the shape of R does not fit direction or hidden_size",
    )
    working, swap = F32 if x.dtype == F16 else x.dtype, (1, 0, 2) if layout else (0, 1, 2)
    frames = x.transpose(swap).astype(working)
    batch = frames.shape[1]
    names = [name.decode(errors="replace") for name in activations] or [*usual_activations] * count
    numbers = iter(activation_alpha), iter(activation_beta)
    require(len(names) >= len(usual_activations) * count, f"it needs {len(usual_activations) * count} activations")
    chosen = [activation(name, *numbers) for name in names]
    states = [ops.full((count, batch, hidden), 0, working) if s is None else s.transpose(swap) for s in initial]
    biases = ops.full((count, 2 * width), 0, working) if biases is None else biases

    def run(number: int) -> list[Value]:
        w, r, b, *first = (
            ops.gather(t, constant(number), axis=0).astype(working) for t in (weights, recurrences, biases, *states)
        )
        gates = Gates(r, b[width:], chosen[number * len(usual_activations) :], clip)
        shares = ops.matmul(frames, w.transpose((1, 0))) + b[:width]
        return recurrent_layer(cell_for(gates, number), shares, first, lengths, direction == "reverse" or number == 1)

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
    return _recurrent(
        lambda gates, _: rnn_cell(gates), 1, ["Tanh"], x, weights, recurrences, biases, lengths, [initial], **attributes
    )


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
    def cell(gates: Gates, _: int) -> Cell:
        return gru_cell(gates, reset_after=bool(linear_before_reset))

    return _recurrent(cell, 3, ["Sigmoid", "Tanh"], x, weights, recurrences, biases, lengths, [initial], **attributes)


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
    def cell(gates: Gates, direction: int) -> Cell:
        own = None if peepholes is None else peepholes[direction : direction + 1]
        return lstm_cell(gates, own, coupled=bool(input_forget))

    usual, initial = ["Sigmoid", "Tanh", "Tanh"], [initial_hidden, initial_cell]
    return _recurrent(cell, 4, usual, x, weights, recurrences, biases, lengths, initial, **attributes)
