"""The static memory plan: every buffer gets a fixed place in the weights or in the workspace."""

import bisect
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

from converters.ir.types import digest_of, rounded_up
from converters.loops.buffers import Buffer
from converters.loops.program import Block, Branch, Program, Step, While


def _content(buffer: Buffer) -> Hashable:
    assert buffer.data is not None
    return buffer.type, buffer.packing, buffer.halved, digest_of(buffer.data)


def place_weights(program: Program, alignment: int) -> Program:
    """Lays out the weights in order of first use. Equal weights, which branches often have, are stored once.

    w0: 200 bytes, w1: 8 bytes    →    w0 at weights+0, w1 at weights+256
    """
    has_branches = any(isinstance(node, Branch) for node in program.body)
    places, end, by_content = {}, 0, dict[Hashable, int]()
    for buffer in program.buffers("weights"):
        content = _content(buffer) if has_branches else buffer
        if content not in by_content:
            by_content[content] = end
            end += rounded_up(buffer.nbytes, alignment)
        places[buffer] = by_content[content]
    return replace(program, places={**program.places, **places}, weight_bytes=end)


@dataclass
class _Uses:
    """Records the first and the last step that needs each workspace buffer."""

    first: dict[Buffer, int] = field(default_factory=dict)
    last: dict[Buffer, int] = field(default_factory=dict)
    steps: int = 0

    def visit(self, block: Block) -> None:
        for node in block:
            start = self.steps
            if isinstance(node, Step):
                for buffer in (buffer.owner for buffer in node.buffers if buffer.space == "workspace"):
                    self.first.setdefault(buffer, start)
                    self.last[buffer] = start
                self.steps += 1
                continue
            for inner in node.blocks:
                self.visit(inner)
            kept = [node.flag.owner] if node.flag.space == "workspace" else []
            if isinstance(node, While):  # Buffers from before the loop are read again by every iteration.
                kept += [buffer for buffer, first in self.first.items() if first < start <= self.last[buffer]]
            self.last.update(dict.fromkeys(kept, self.steps - 1))


def lifetimes(program: Program) -> Iterator[tuple[list[Buffer], list[Buffer]]]:
    """Yields, for each step, the workspace buffers that become live there and those that die after it."""
    uses = _Uses()
    uses.first = dict.fromkeys(program.state, 0)
    uses.last = dict(uses.first)
    uses.visit(program.body)
    uses.last |= dict.fromkeys(program.state, uses.steps - 1)
    changes: list[tuple[list[Buffer], list[Buffer]]] = [([], []) for _ in program.steps]
    for buffer, number in uses.first.items():
        changes[number][0].append(buffer)
        changes[uses.last[buffer]][1].append(buffer)
    yield from changes


def place_workspace(program: Program, alignment: int) -> Program:
    """Places each buffer in the lowest gap that fits, and frees it after its last use.

    t0 = f(in0); t1 = g(t0); t2 = h(t1)    →    t0 at workspace+0, t1 after it, and t2 at workspace+0 again
    """
    places: dict[Buffer, int] = {}
    live: list[Buffer] = []  # Sorted by offset.
    total = 0
    for needed, done in lifetimes(program):
        for buffer in needed:
            size, place = rounded_up(buffer.nbytes, alignment), 0
            for other in live:
                if place + size <= places[other]:
                    break
                place = places[other] + rounded_up(other.nbytes, alignment)
            places[buffer] = place
            bisect.insort(live, buffer, key=places.__getitem__)
            total = max(total, place + size)
        live = [buffer for buffer in live if buffer not in done]
    places |= {view: places[view.owner] + view.offset for view in program.buffers("workspace") if view.parent}
    return replace(program, places={**program.places, **places}, workspace_bytes=total)
