"""A buffer is a tensor with a place in memory."""

from dataclasses import dataclass
from typing import Literal

from converters.ir import Array, DType, TensorType
from converters.ir.types import F16
from converters.loops.packing import Packing

# Scratch memory is private to one thread for one step. Local memory is shared by a GPU work-group.
Space = Literal["input", "output", "weights", "workspace", "scratch", "local"]


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    type: TensorType
    space: Space
    number: int = 0  # The position among the program's inputs or outputs.
    data: Array | None = None  # Only weights have data.
    packing: Packing | None = None  # None means dense and row-major.
    halved: bool = False  # True if its floats are stored as float16.
    parent: "Buffer | None" = None  # A view aliases its parent's bytes, starting at `offset`.
    offset: int = 0

    @classmethod
    def of_weights(cls, name: str, data: Array) -> "Buffer":
        return cls(name, TensorType(data.dtype, data.shape), "weights", data=data)

    @property
    def owner(self) -> "Buffer":
        return self.parent or self

    def view(self, name: str, type: TensorType, offset: int) -> "Buffer":
        return Buffer(name, type, self.space, parent=self.owner, offset=self.offset + offset)

    @property
    def is_image(self) -> bool:
        return self.packing is not None and self.packing.row_axes is not None

    @property
    def stored_dtype(self) -> DType:
        return F16 if self.halved else self.type.dtype

    @property
    def nbytes(self) -> int:
        elements = self.packing.vectors * self.packing.lanes if self.packing else self.type.static_size
        return elements * self.stored_dtype.itemsize
