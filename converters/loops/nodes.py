"""The nodes of the loop IR."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from converters.ir import Array, DType, Origin, TensorType
from converters.ir.types import Scalar
from converters.loops.index import Index

Space = Literal["input", "output", "weights", "workspace"]


@dataclass(eq=False)
class Buffer:
    name: str
    type: TensorType
    space: Space
    place: int = 0  # Which input or output; or the offset in bytes, once memory is planned.
    data: Array | None = None


@dataclass(frozen=True)
class Number:
    value: Scalar
    dtype: DType


@dataclass(frozen=True)
class Local:
    name: str
    dtype: DType


@dataclass(frozen=True)
class Element:
    """As an expression it is a load, and as an argument of a call, an address."""

    buffer: Buffer
    index: Index

    @property
    def dtype(self) -> DType:
        return self.buffer.type.dtype


@dataclass(frozen=True)
class Apply:
    """An elementwise primitive, on scalars."""

    name: str
    operands: tuple[Expression, ...]
    dtype: DType


Expression = Number | Local | Element | Apply | Index


@dataclass(frozen=True)
class Define:
    local: Local
    value: Expression
    mutable: bool = False


@dataclass(frozen=True)
class Assign:
    place: Local | Element
    value: Expression


@dataclass(frozen=True)
class Loop:
    variable: str
    start: Expression
    stop: Expression
    body: list[Statement]


@dataclass(frozen=True)
class If:
    """Runs its body when each index lies in its range."""

    ranges: tuple[tuple[Index, range], ...]
    body: list[Statement]


@dataclass(frozen=True)
class Call:
    """Of a tuned routine, which takes its sizes as one struct of the type `<function>_shape`."""

    function: str
    addresses: tuple[Element, ...]
    sizes: Mapping[str, int]


Statement = Define | Assign | Loop | If | Call


@dataclass
class Step:
    """One loop nest or one call, which fills one buffer."""

    name: str
    kernel: str
    origins: tuple[Origin, ...]
    result: Buffer
    body: list[Statement] = field(default_factory=list)
    buffers: dict[Buffer, bool] = field(default_factory=dict)  # All that it touches, and whether it writes them.
    multiply_adds: int = 0


@dataclass
class Program:
    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]
    steps: list[Step]
    weight_bytes: int = 0
    workspace_bytes: int = 0

    def buffers(self, space: Space) -> list[Buffer]:
        return list(dict.fromkeys(buffer for step in self.steps for buffer in step.buffers if buffer.space == space))
