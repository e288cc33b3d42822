"""A program consists of steps that each fill a buffer, and of the loops and conditionals around them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from converters.ir import Origin
from converters.loops.buffers import Buffer, Space
from converters.loops.statements import Statement

GENERIC = "loops"  # The `kernel` of a step that has no tuned one.


@dataclass(frozen=True)
class Launch:
    """The GPU launch size of a step. The host may shrink the work-groups, but keeps their size a power of two."""

    count: int
    group_size: int
    counts_groups: bool  # True if `count` counts work-groups, and False if it counts work items.


@dataclass(frozen=True, eq=False)
class Step:
    """A loop nest or a routine call that fills one buffer."""

    name: str
    kernel: str
    origins: tuple[Origin, ...]
    result: Buffer
    body: Sequence[Statement] = ()
    buffers: Mapping[Buffer, bool] = field(default_factory=dict)  # Maps each buffer used to whether it is written.
    credited: tuple[Origin, ...] = ()  # The origins, with those of its product, or else of its arithmetic, first.
    multiply_adds: int = 0
    bytes_moved: int = 0  # Assumes a perfect cache, so no element counts twice.
    vector_body: Sequence[Statement] = ()  # An equivalent body for the vector unit, if the target has one.
    team_size: int = 1  # The work items that share one iteration of the outer parallel loops.
    launch: Launch | None = None  # Set once the outer parallel loops have become work items.
    entry: str | None = None  # The step's entry point, if the module has several.


@dataclass(frozen=True, eq=False)
class While:
    """Runs `test`, and then repeats `body` and `test` while `flag` is true."""

    test: Block
    flag: Buffer  # One bool.
    body: Block

    @property
    def blocks(self) -> tuple[Block, Block]:
        return self.test, self.body


@dataclass(frozen=True, eq=False)
class Branch:
    flag: Buffer  # One byte.
    then: Block
    otherwise: Block
    equals: int | None = None  # The flag's value for which `then` runs. None means any but zero.

    @property
    def comparison(self) -> str:
        """The text that follows the flag in a C condition."""
        return "" if self.equals is None else f" == {self.equals}"

    @property
    def blocks(self) -> tuple[Block, Block]:
        return self.then, self.otherwise


Node = Step | While | Branch
Block = Sequence[Node]


def steps_in(block: Block) -> Iterator[Step]:
    for node in block:
        if isinstance(node, Step):
            yield node
        else:
            for inner in node.blocks:
                yield from steps_in(inner)


def _mapped(block: Block, change: Callable[[Step], Step]) -> Iterator[Node]:
    for node in block:
        if isinstance(node, Step):
            yield change(node)
        elif isinstance(node, While):
            yield While([*_mapped(node.test, change)], node.flag, [*_mapped(node.body, change)])
        else:
            yield replace(node, then=[*_mapped(node.then, change)], otherwise=[*_mapped(node.otherwise, change)])


@dataclass(frozen=True)
class Entry:
    """One of several entry points."""

    number: int  # The selector's value.
    bytes_read: Sequence[int]  # Of each of the program's inputs, from its start.
    bytes_written: Sequence[int]


@dataclass(frozen=True, eq=False)
class Program:
    inputs: Mapping[str, Buffer]
    outputs: Mapping[str, Buffer]
    body: Block
    state: Sequence[Buffer] = ()  # The part of the workspace that persists between runs.
    entries: Mapping[str, Entry] = field(default_factory=dict)  # Empty unless there are several.
    # Set by memory planning: a byte offset or, for a workspace buffer on a GPU, the number of its memory object.
    places: Mapping[Buffer, int] = field(default_factory=dict)
    weight_bytes: int = 0
    workspace_bytes: int = 0

    @cached_property
    def steps(self) -> list[Step]:
        """All steps in program order. A step's number is its position in this list."""
        return list(steps_in(self.body))

    def buffers(self, space: Space) -> list[Buffer]:
        return list(dict.fromkeys(buffer for step in self.steps for buffer in step.buffers if buffer.space == space))

    @property
    def scratch_bytes(self) -> int:
        return max((buffer.nbytes for buffer in self.buffers("scratch")), default=0)

    def map_steps(self, change: Callable[[Step], Step]) -> Program:
        return replace(self, body=list(_mapped(self.body, change)))
