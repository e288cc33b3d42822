"""Loops of a known length that stack what each iteration gives."""

from collections.abc import Callable, Sequence

from converters.ir.builder import constant, parameter
from converters.ir.graph import Value
from converters.ir.ops.control import while_loop
from converters.ir.ops.movement import full
from converters.ir.ops.scatters import scatter
from converters.ir.regions import trace
from converters.ir.symbols import (
    Dim,
)
from converters.ir.types import I32

# Takes the iteration's number and the state. Returns the next state, then the values to stack.
ScanStep = Callable[[Value, Sequence[Value]], Sequence[Value]]


def scan(length: Dim, first: Sequence[Value], step: ScanStep, backward: bool = False) -> list[Value]:
    """Builds the loop, and returns its final state followed by the stacked values."""
    parts, zero = len(first), constant(0, I32)
    trial = trace(lambda: step(parameter(zero.type), [parameter(x.type) for x in first]))
    stacked = [x.type for x in trial.results[parts:]]

    def body(now: list[Value]) -> list[Value]:
        number = length - 1 - now[0] if backward else now[0]
        results = step(number, now[1 : 1 + parts])
        stacks = [
            scatter(stack, number.reshape((1,)), row.reshape((1, row.size)), kind=None)
            for stack, row in zip(now[1 + parts :], results[parts:], strict=True)
        ]
        return [now[0] + 1, *results[:parts], *stacks]

    empty = [full((length, type.size), 0, type.dtype) for type in stacked]
    _, *last = while_loop([zero, *first, *empty], lambda now: now[0] < length, body)
    return [*last[:parts], *(x.reshape((length, *type.shape)) for x, type in zip(last[parts:], stacked, strict=True))]
