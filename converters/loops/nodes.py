"""The nodes of the loop IR."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from converters.ir import Array, DType, Origin, TensorType
from converters.ir.types import F16, F32, I32, Scalar, is_float
from converters.loops.index import Index
from converters.loops.texels import LANES, Texels

Space = Literal["input", "output", "weights", "workspace", "local"]  # A work-group shares local memory.


@dataclass(eq=False)
class Buffer:
    name: str
    type: TensorType
    space: Space
    place: int = 0  # Which input or output; or the offset in bytes, once memory is planned.
    data: Array | None = None
    texels: Texels | None = None  # Without them it is dense and row-major.
    halved: bool = False  # Its floats are stored as float16.

    @property
    def is_image(self) -> bool:
        return self.texels is not None and self.texels.row_axes is not None

    @property
    def stored_dtype(self) -> DType:
        return F16 if self.halved else self.type.dtype

    @property
    def nbytes(self) -> int:
        return (self.texels.count * LANES if self.texels else self.type.size) * self.stored_dtype.itemsize


@dataclass(frozen=True)
class Number:
    value: Scalar
    dtype: DType


@dataclass(frozen=True)
class Local:
    name: str
    dtype: DType
    lanes: int = 1


@dataclass(frozen=True)
class Element:
    """As an expression it is a load, and as an argument of a call, an address."""

    buffer: Buffer
    index: Index

    @property
    def dtype(self) -> DType:
        return self.buffer.type.dtype


@dataclass(frozen=True)
class Texel:
    """Four elements, loaded or stored at once. Bytes widen to int32 on the way, and halves to float32."""

    buffer: Buffer
    coordinates: tuple[Index, ...]  # Column and row in an image; otherwise the texel's number.

    @property
    def dtype(self) -> DType:
        return F32 if is_float(self.buffer.type.dtype) else I32


@dataclass(frozen=True)
class Apply:
    """An elementwise primitive, or a function that the target's printer knows."""

    name: str
    operands: tuple[Expression, ...]
    dtype: DType
    lanes: int = 1


Expression = Number | Local | Element | Texel | Apply | Index


@dataclass(frozen=True)
class Define:
    local: Local
    value: Expression
    mutable: bool = False


@dataclass(frozen=True)
class Assign:
    place: Local | Element | Texel
    value: Expression


@dataclass(frozen=True)
class Loop:
    variable: str
    start: Expression
    stop: Expression
    body: list[Statement]
    step: Index | None = None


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


@dataclass(frozen=True)
class Barrier:
    """Waits for the whole work-group, and for its writes."""


Statement = Define | Assign | Loop | If | Call | Barrier


@dataclass(frozen=True)
class Launch:
    """How a GPU runs a step. The host may make groups smaller, but keeps them a power of two."""

    count: int
    group_size: int
    counts_groups: bool  # Otherwise `count` is of work items.


@dataclass(frozen=True)
class Jump:
    """Which step follows: always, or only if this step's result, one bool, is false."""

    target: int
    if_false: bool = False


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
    accesses: Counter[Buffer] = field(default_factory=Counter)  # In elements, at most.
    launch: Launch | None = None
    jump: Jump | None = None

    @property
    def bytes_moved(self) -> int:
        """With a perfect cache: no element counts twice."""
        return sum(
            min(buffer.nbytes, count * buffer.stored_dtype.itemsize)
            for buffer, count in self.accesses.items()
            if buffer.space != "local"
        )


@dataclass
class Program:
    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]
    steps: list[Step]
    weight_bytes: int = 0
    workspace_bytes: int = 0

    @property
    def loops(self) -> list[range]:
        """The steps of each loop, inner ones first."""
        jumps = [(number, step.jump) for number, step in enumerate(self.steps) if step.jump and not step.jump.if_false]
        return [range(jump.target, number + 1) for number, jump in jumps]

    def buffers(self, space: Space) -> list[Buffer]:
        return list(dict.fromkeys(buffer for step in self.steps for buffer in step.buffers if buffer.space == space))
