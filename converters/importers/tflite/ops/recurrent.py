"""Imports the plain recurrent layer and SVDF, and builds the loop over time that they share with the LSTM."""

from collections.abc import Callable, Sequence

from converters.diagnostics import NodeError
from converters.formats.tflite.tensors import Grid
from converters.importers.tflite.grids import centered, scaled
from converters.importers.tflite.node import Node, quantized_op, real_op
from converters.importers.tflite.ops.common import activated
from converters.importers.tflite.ops.layers import dense, dense_sums
from converters.ir import Value, constant, ops
from converters.ir.symbols import guard_greater, static
from converters.ir.types import I32, require

# Maps one step's projected input, [batch, n], and the state to the next state, whose first part is the output.
Cell = Callable[[Value, Sequence[Value]], list[Value]]


def over_time(
    x: Value, project: Callable[[Value], Value], cell: Cell, state: Sequence[Value], time_major: bool, backward: bool
) -> list[Value]:
    """Runs a cell over time. Returns the outputs, then the last state.

    `project` gets the rows of all steps at once. An input of rank 2 is a single step.
    """
    require(x.rank in (2, 3), f"its input has rank {x.rank}")
    sequence = ops.stack([x]) if x.rank == 2 else x if time_major else x.transpose((1, 0, 2))
    times, (batch, depth) = sequence.shape[0], map(static, sequence.shape[1:])  # The state has a fixed batch size.
    require(guard_greater(times, 0) and batch, "its input is empty")
    shares = project(sequence.reshape((-1, depth))).reshape((times, batch, -1))
    first = [part.reshape((batch, -1)) for part in state]

    def step(time: Value, now: Sequence[Value]) -> list[Value]:
        following = cell(ops.gather(shares, time, axis=0), now)
        return [*following, following[0]]

    if times == 1:
        *last, output = step(constant(0, I32), first)
        outputs = ops.stack([output])
    else:
        *last, outputs = ops.scan(times, first, step, backward)
    outputs = outputs.reshape((batch, -1)) if x.rank == 2 else outputs if time_major else outputs.transpose((1, 0, 2))
    return [outputs, *(new.reshape(old.shape) for new, old in zip(last, state, strict=True))]


def both_directions(forward: Sequence[Value], backward: Sequence[Value], merge_outputs: bool) -> list[Value]:
    outputs = [forward[0], backward[0]]
    return [*([ops.concat(*outputs, axis=2)] if merge_outputs else outputs), *forward[1:], *backward[1:]]


def _rnn(
    x: Value,
    parts: Sequence[Value],
    grids: Sequence[Grid | None],
    activation: int,
    asymmetric: bool,
    time_major: bool,
    backward: bool = False,
) -> list[Value]:
    weights, recurrent, bias, state = parts

    def cell(share: Value, now: Sequence[Value]) -> list[Value]:
        return [activated(share + dense(now[0], recurrent, grids[1], asymmetric), activation)]

    return over_time(
        x, lambda rows: dense(rows, weights, grids[0], asymmetric) + bias, cell, [state], time_major, backward
    )


@real_op("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(
    x: Value,
    *parts: Value,
    time_major: bool = False,
    fused_activation_function: int = 0,
    asymmetric_quantize_inputs: bool = False,
    node: Node,
) -> list[Value]:
    require(len(parts) == 4, "it takes 5 operands")
    return _rnn(x, parts, node.input_grids[1:], fused_activation_function, asymmetric_quantize_inputs, time_major)


@real_op("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(
    x: Value,
    *given: Value | None,
    time_major: bool = False,
    fused_activation_function: int = 0,
    merge_outputs: bool = False,
    asymmetric_quantize_inputs: bool = False,
    node: Node,
) -> list[Value]:
    parts = [part for part in given[:8] if part is not None]
    require(len(parts) == 8, "it takes 9 operands")
    require_no_auxiliary_input(given[8:])
    settings = fused_activation_function, asymmetric_quantize_inputs, time_major
    forward = _rnn(x, parts[:4], node.input_grids[1:], *settings)
    return both_directions(forward, _rnn(x, parts[4:], node.input_grids[5:], *settings, backward=True), merge_outputs)


def require_no_auxiliary_input(operands: Sequence[Value | None]) -> None:
    if any(x is not None and x.size != 0 for x in operands):
        raise NodeError("an auxiliary input is not supported", "Join the outputs of the layer before into one input.")


def _remembered(state: Value, features: Value, time_weights: Value) -> Value:
    """Shifts each filter's memory, [batch, filters, length], by one step, and appends the new features."""
    require(time_weights.rank == 2, "its time weights are not a matrix")
    memory = state.reshape((-1, *time_weights.shape))
    return ops.concat(memory[..., 1:], features.reshape((*memory.shape[:2], 1)), axis=2)


def _by_unit(products: Value, rank: int) -> Value:
    """Regroups the products as [batch, units, terms]. A unit has `rank` filters."""
    require(rank > 0, "its rank is not positive")
    return products.reshape((products.shape[0], -1, rank * products.shape[2]))


def _wrapping_sums(terms: Value, bias: Value | None) -> Value:
    """Sums int32 terms with wraparound, as LiteRT does.

    TOSA's sums must not wrap, so the two halves of each term are summed apart.
    """
    high, low = (ops.sum_(half, [2]).reshape(terms.shape[:2]) for half in (terms >> 16, terms & 0xFFFF))
    if bias is not None:
        high, low = high + (bias >> 16), low + (bias & 0xFFFF)
    return ((high + (low >> 16)) << 16) | (low & 0xFFFF)


@real_op("SVDF")
def svdf(
    x: Value,
    feature_weights: Value,
    time_weights: Value,
    bias: Value | None,
    state: Value,
    *,
    rank: int = 0,
    fused_activation_function: int = 0,
    asymmetric_quantize_inputs: bool = False,
    node: Node,
) -> list[Value]:
    memory = _remembered(
        state, dense(x, feature_weights, node.input_grids[1], asymmetric_quantize_inputs), time_weights
    )
    if node.input_grids[2]:
        time_weights = ops.as_signed(time_weights).astype(x.dtype) * node.grid(2).scale
    sums = ops.sum_(_by_unit(memory * time_weights, rank), [2]).reshape((memory.shape[0], -1))
    sums = sums if bias is None else sums + bias
    return [activated(sums, fused_activation_function), memory.reshape(state.shape)]


@quantized_op("SVDF")
def integer_svdf(
    x: Value,
    feature_weights: Value,
    time_weights: Value,
    bias: Value | None,
    state: Value,
    *,
    rank: int = 0,
    fused_activation_function: int = 0,
    asymmetric_quantize_inputs: bool = False,
    node: Node,
) -> list[Value]:
    """Applies no activation, like LiteRT: saturating to the output's range does the ReLU."""
    given, kept, output = node.grid(0), node.grid(4), node.output
    sums = dense_sums(x, feature_weights, None, (given.zero, 0))
    memory = _remembered(state, scaled(sums, given.scale * node.grid(1).scale / kept.scale, onto=kept), time_weights)
    sums = _wrapping_sums(_by_unit(centered(memory, kept) * time_weights.astype(I32), rank), bias)
    return [scaled(sums, kept.scale * node.grid(2).scale / output.scale, onto=output), memory.reshape(state.shape)]
