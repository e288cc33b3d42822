"""Represents an MLIR module as plain data."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from converters.formats.mlir.writer import tensor_type
from converters.ir import Array, DType, TensorType
from converters.ir.types import BOOL, DTYPES, I64

_ELEMENTS = {"i1": BOOL, "index": I64, "i48": I64} | {
    f"{prefix}{dtype.itemsize * 8}": dtype
    for dtype in DTYPES
    for prefix in {"f": ["f"], "i": ["i", "si"], "u": ["ui", "u"], "b": []}[dtype.kind]
}
_QUANTIZED = re.compile(r"!quant\.uniform<(\w+)(?:<(-?\d+):(-?\d+)>)?:(\w+)(?::(\d+))?,\s*\{?([-+.:\w,\s]+)\}?>")


@dataclass(frozen=True, eq=False)
class Quantized:
    """The parameters of a `!quant.uniform` type: real = (stored − zero point) × scale."""

    expressed: DType
    scales: Array
    zeros: Array
    axis: int | None
    bounds: tuple[int, int] | None


@dataclass(frozen=True)
class Type:
    text: str
    element: str | None = None  # The element type, if this is a tensor.
    dims: tuple[int | None, ...] | None = None  # None when even the rank is unknown.

    @classmethod
    def of(cls, type: TensorType) -> "Type":
        text = tensor_type(type)
        return cls(text, text[:-1].rpartition("x")[2].removeprefix("tensor<"), type.static_shape)

    @property
    def dtype(self) -> DType | None:
        """The storage type, or None if the core IR has no such type."""
        quantized = _QUANTIZED.fullmatch(self.element or "")
        return _ELEMENTS.get(quantized[1] if quantized else self.element or "")

    @property
    def shape(self) -> tuple[int, ...] | None:
        return None if self.dims is None or None in self.dims else tuple(size or 0 for size in self.dims)

    @property
    def quantized(self) -> Quantized | None:
        if not (found := _QUANTIZED.fullmatch(self.element or "")):
            return None
        _, low, high, expressed, axis, listed = found.groups()
        pairs = [pair.partition(":") for pair in listed.split(",")]
        return Quantized(
            _ELEMENTS[expressed],
            np.array([float(scale) for scale, _, _ in pairs]),
            np.array([int(zero or 0) for _, _, zero in pairs]),
            None if axis is None else int(axis),
            None if low is None else (int(low), int(high)),
        )


@dataclass(frozen=True)
class Unreadable:
    """A constant whose data is unavailable. Only an op that needs the data fails."""

    reason: str


@dataclass
class Block:
    arguments: dict[str, Type] = field(default_factory=dict)
    operations: list["Operation"] = field(default_factory=list)

    def walk(self) -> Iterator["Operation"]:
        for operation in self.operations:
            yield operation
            for region in operation.regions:
                yield from region.walk()


@dataclass(eq=False)
class Operation:
    """A parsed op. Its attributes are numbers, strings, lists, dicts and arrays, and an enum is its member's name."""

    name: str
    operands: list[str] = field(default_factory=list)
    results: dict[str, Type] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    regions: list[Block] = field(default_factory=list)
    location: str = ""


@dataclass
class Function:
    name: str
    body: Block
    is_public: bool = True
    argument_attributes: list[dict[str, Any]] = field(default_factory=list)
    result_attributes: list[dict[str, Any]] = field(default_factory=list)
