"""A program: steps that each fill a buffer, and the loops and conditionals around them."""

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
    """How a GPU runs a step. The host may make groups smaller, but keeps them a power of two."""

    count: int
    group_size: int
    counts_groups: bool  # Otherwise `count` is of work items.


@dataclass(frozen=True, eq=False)
class Step:
    """One loop nest or one call, which fills one buffer."""

    name: str
    kernel: str
    origins: tuple[Origin, ...]
    result: Buffer
    body: Sequence[Statement] = ()
    buffers: Mapping[Buffer, bool] = field(default_factory=dict)  # All that it touches, and whether it writes them.
    multiply_adds: int = 0
    bytes_moved: int = 0  # With a perfect cache: no element counts twice.
    vector_body: Sequence[Statement] = ()  # The same work for a vector unit, where a target has both.
    team_size: int = 1  # How many work items share each iteration of its outer parallel loops.
    launch: Launch | None = None  # Once those loops have become work items.
    entry: str | None = None  # In a module that has several.


@dataclass(frozen=True, eq=False)
class While:
    """Runs `test`, and then as long as `flag` holds true, `body` and `test` again."""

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


@dataclass(frozen=True, eq=False)
class Program:
    inputs: Mapping[str, Buffer]
    outputs: Mapping[str, Buffer]
    body: Block
    state: Sequence[Buffer] = ()  # The part of the workspace that lasts from one run to the next.
    entries: Mapping[str, int] = field(default_factory=dict)  # If there are several, the selector's value for each.
    # Once memory is planned: an offset in bytes, or on a GPU, the number of a workspace buffer's memory object.
    places: Mapping[Buffer, int] = field(default_factory=dict)
    weight_bytes: int = 0
    workspace_bytes: int = 0

    @cached_property
    def steps(self) -> list[Step]:
        """In the order of the text. A step's number is its place here."""
        return list(steps_in(self.body))

    def buffers(self, space: Space) -> list[Buffer]:
        return list(dict.fromkeys(buffer for step in self.steps for buffer in step.buffers if buffer.space == space))

    @property
    def scratch_bytes(self) -> int:
        return max((buffer.nbytes for buffer in self.buffers("scratch")), default=0)

    def map_steps(self, change: Callable[[Step], Step]) -> Program:
        return replace(self, body=list(_mapped(self.body, change)))
