"""The static memory plan: every buffer gets a fixed place in the weights or in the workspace."""

import bisect
from collections.abc import Iterator

from converters.ir.types import rounded_up
from converters.loops.nodes import Buffer, Program


def place_weights(program: Program, alignment: int) -> None:
    for buffer in program.buffers("weights"):
        buffer.place = program.weight_bytes
        program.weight_bytes += rounded_up(buffer.nbytes, alignment)


def lifetimes(program: Program) -> Iterator[tuple[list[Buffer], list[Buffer]]]:
    """For each step, the workspace buffers that it is the first to need, and those that it is the last to."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for number, step in enumerate(program.steps):
        for buffer in (buffer for buffer in step.buffers if buffer.space == "workspace"):
            first.setdefault(buffer, number)
            last[buffer] = number
    for loop in program.loops:  # The next iteration reads again what was there before the first.
        last.update({buffer: loop[-1] for buffer in first if first[buffer] < loop[0] and last[buffer] in loop})
    changes: list[tuple[list[Buffer], list[Buffer]]] = [([], []) for _ in program.steps]
    for buffer, number in first.items():
        changes[number][0].append(buffer)
        changes[last[buffer]][1].append(buffer)
    yield from changes


def plan_memory(program: Program, alignment: int) -> None:
    """A workspace buffer takes the lowest gap that fits, and gives it back after its last use."""
    place_weights(program, alignment)
    live: list[Buffer] = []  # In the order of their places.
    for needed, done in lifetimes(program):
        for buffer in needed:
            size, buffer.place = rounded_up(buffer.nbytes, alignment), 0
            for other in live:
                if buffer.place + size <= other.place:
                    break
                buffer.place = other.place + rounded_up(other.nbytes, alignment)
            bisect.insort(live, buffer, key=lambda one: one.place)
            program.workspace_bytes = max(program.workspace_bytes, buffer.place + size)
        live = [buffer for buffer in live if buffer not in done]
