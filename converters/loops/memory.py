"""The static memory plan: every buffer gets a fixed place in the weights or in the workspace."""

import bisect
from typing import BinaryIO

import numpy as np

from converters.loops.nodes import Buffer, Program


def _aligned(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def plan_memory(program: Program, alignment: int) -> None:
    """A workspace buffer takes the lowest gap that fits, and gives it back after its last use."""
    for buffer in program.buffers("weights"):
        buffer.place = program.weight_bytes
        program.weight_bytes += _aligned(buffer.type.nbytes, alignment)

    last_use = {buffer: step for step in program.steps for buffer in step.buffers}
    live: list[Buffer] = []  # In the order of their places.
    for step in program.steps:
        for buffer in (buffer for buffer, written in step.buffers.items() if written and buffer.space == "workspace"):
            size, buffer.place = _aligned(buffer.type.nbytes, alignment), 0
            for other in live:
                if buffer.place + size <= other.place:
                    break
                buffer.place = other.place + _aligned(other.type.nbytes, alignment)
            bisect.insort(live, buffer, key=lambda one: one.place)
            program.workspace_bytes = max(program.workspace_bytes, buffer.place + size)
        live = [buffer for buffer in live if last_use[buffer] is not step]


def write_weights(program: Program, file: BinaryIO) -> None:
    for buffer in program.buffers("weights"):
        file.write(bytes(buffer.place - file.tell()))
        file.write(np.ascontiguousarray(buffer.data).reshape(-1).view(np.uint8).data)
    file.write(bytes(program.weight_bytes - file.tell()))
