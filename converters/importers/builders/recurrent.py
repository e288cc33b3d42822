"""Builds RNN, GRU and LSTM layers. A layer is one loop, after one product that projects the inputs of all steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from converters.ir import Value, ops
from converters.ir.types import I32

Activation = Callable[[Value], Value]
# Maps the projected input and the state to the next state, whose first part is the output.
Cell = Callable[..., list[Value]]


@dataclass(frozen=True)
class Gates:
    """The recurrent weights of a layer.

    Its gates lie side by side along the last axis, in the order that its cell states.
    """

    recurrence: Value  # The recurrent weights, [gates × hidden, hidden].
    bias: Value  # The recurrent bias.
    activations: Sequence[Activation]
    clip: float | None = None  # The bound on an activation's input.

    def activate(self, activation: int, x: Value) -> Value:
        return self.activations[activation](x if self.clip is None else ops.clip(x, -self.clip, self.clip))

    def part(self, x: Value, first: int, count: int = 1) -> Value:
        hidden = self.recurrence.shape[1]
        return x[..., first * hidden : (first + count) * hidden]

    def from_state(self, state: Value, first: int, count: int) -> Value:
        """Multiplies the state by the recurrent weights of `count` gates, without their bias."""
        hidden = self.recurrence.shape[1]
        return ops.matmul(state, self.recurrence[first * hidden : (first + count) * hidden].transpose((1, 0)))


def rnn_cell(gates: Gates) -> Cell:
    def cell(share: Value, hidden: Value) -> list[Value]:
        return [gates.activate(0, share + gates.from_state(hidden, 0, 1) + gates.bias)]

    return cell


def gru_cell(gates: Gates, reset_after: bool) -> Cell:
    """Builds a GRU cell, whose gates are update, reset and candidate.

    With `reset_after`, the reset gate scales the recurrent product's result instead of its input.
    """

    def own(state: Value, first: int, count: int) -> Value:
        return gates.from_state(state, first, count) + gates.part(gates.bias, first, count)

    def cell(share: Value, hidden: Value) -> list[Value]:
        both = gates.activate(0, gates.part(share, 0, 2) + own(hidden, 0, 2))
        update, reset = gates.part(both, 0), gates.part(both, 1)
        remembered = reset * own(hidden, 2, 1) if reset_after else own(reset * hidden, 2, 1)
        return [(1 - update) * gates.activate(1, gates.part(share, 2) + remembered) + update * hidden]

    return cell


def lstm_cell(gates: Gates, peepholes: Value | None = None, coupled: bool = False) -> Cell:
    """Builds an LSTM cell, whose gates are input, output, forget and candidate. `coupled` makes forget = 1 − input."""

    def cell(share: Value, hidden: Value, memory: Value) -> list[Value]:
        sums = share + gates.from_state(hidden, 0, 4) + gates.bias

        def gate(number: int, seen: Value) -> Value:
            if peepholes is None:
                return gates.activate(0, gates.part(sums, number))
            return gates.activate(0, gates.part(sums, number) + gates.part(peepholes, number).astype(seen.dtype) * seen)

        admitted = gate(0, memory)
        kept = 1 - admitted if coupled else gate(2, memory)
        memory = kept * memory + admitted * gates.activate(1, gates.part(sums, 3))
        return [gate(1, memory) * gates.activations[2](memory), memory]

    return cell


def recurrent_layer(
    cell: Cell, shares: Value, first: Sequence[Value], lengths: Value | None = None, backward: bool = False
) -> list[Value]:
    """Returns the last state, then the outputs of all steps.

    `shares` is the projected input, [steps, batch, gates × hidden]. Past a sequence's length, its state stays and its
    output is zero.
    """
    steps, batch, _ = shares.shape

    def step(time: Value, state: Sequence[Value]) -> list[Value]:
        following = cell(ops.gather(shares, time, axis=0), *state)
        if lengths is None:
            return [*following, following[0]]
        is_live = time < lengths.astype(I32).reshape((batch, 1))
        kept = [ops.select(is_live, new, old) for new, old in zip(following, state, strict=True)]
        return [*kept, ops.select(is_live, following[0], 0)]

    return ops.scan(steps, first, step, backward)
