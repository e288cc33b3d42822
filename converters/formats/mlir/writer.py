"""Writes MLIR text with ops in the generic form, which parses alike in every LLVM version."""

import binascii
import io
import itertools
import json
import math
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from converters.formats.streaming import LARGE_BYTES, Sink, pieces_of
from converters.ir import Array, DType, Origin, TensorType
from converters.ir.symbols import (
    Dim,
    Size,
)
from converters.ir.types import BOOL, compact, is_float

_LITERAL_ELEMENTS = 16  # A constant with more elements is written in hex, not as numbers.

# Returns the text to write in place of a constant's elements, or None to keep them.
StandIn = Callable[["Dense"], str | None]


def string(text: str) -> str:
    """Escapes every byte that could end the literal or the line."""
    if text.isascii() and text.isprintable() and '"' not in text and "\\" not in text:
        return f'"{text}"'
    escaped = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in text.encode())
    return f'"{"".join(escaped)}"'


@cache
def element_type(dtype: DType) -> str:
    return "i1" if dtype == BOOL else f"{'ui' if dtype.kind == 'u' else dtype.kind}{dtype.itemsize * 8}"


def shaped(shape: Sequence[Dim], element: str) -> str:
    return f"tensor<{''.join('?x' if isinstance(size, Size) else f'{size}x' for size in shape)}{element}>"


def tensor_type(type: TensorType) -> str:
    return shaped(type.shape, element_type(type.dtype))


def number(value: Any, dtype: DType) -> str:
    return _literal(np.asarray(value, dtype))


def _float(scalar: Any) -> str:
    if math.isfinite(scalar):
        return np.format_float_scientific(scalar, unique=True, trim="0")
    return f"0x{scalar.view(f'u{scalar.itemsize}').item():X}"


def _literal(array: Array) -> str:
    if not is_float(array.dtype):
        return json.dumps(array.tolist())
    return f"[{', '.join(map(_literal if array.ndim > 1 else _float, array))}]" if array.ndim else _float(array[()])


def int_array(values: Sequence[int], element: str = "i64") -> str:
    return f"array<{element}{': ' if values else ''}{', '.join(map(str, values))}>"


@cache
def _hex_of_pairs() -> Array:
    return np.frombuffer(binascii.hexlify(np.arange(1 << 16, dtype=np.uint16).tobytes()), np.uint32)


def _hex(data: Array) -> bytes | memoryview:
    """Encodes bytes as hex. NumPy is quicker on large data, and lets other threads run meanwhile."""
    if len(data) < LARGE_BYTES or len(data) % 2:
        return binascii.hexlify(data.data)
    return _hex_of_pairs().take(data.view(np.uint16), mode="wrap").view(np.uint8).data


@dataclass(frozen=True, eq=False)
class Dense:
    array: Array
    type: str

    @cached_property
    def _readable(self) -> str | None:
        if self.array.size == 0:
            return ""
        if (distinct := compact(self.array)).size == 1:
            return _literal(distinct.reshape(()))
        return _literal(self.array) if self.array.size <= _LITERAL_ELEMENTS else None

    def write(self, file: Sink, stand_in: StandIn) -> None:
        text = stand_in(self) if self._readable is None else self._readable
        # The hex form of i1 differs between LLVM versions, and that of i48 has 6 bytes where the array has 8.
        if text is None and (self.array.dtype == BOOL or self.type.endswith("i48>")):
            text = _literal(self.array)
        if text is not None:
            file.write(f"dense<{text}> : {self.type}".encode())
            return
        file.write(b'dense<"0x')
        for piece in pieces_of(self.array):
            file.write(_hex(piece))
        file.write(f'"> : {self.type}'.encode())


class Ref(NamedTuple):
    name: str
    type: str


@dataclass
class Region:
    arguments: list[Ref]
    ops: list["WrittenOp"] = field(default_factory=list)  # The last one is its terminator.

    def write(self, file: Sink, stand_in: StandIn, indent: str) -> None:
        file.write(f"{{\n{indent}^bb0({', '.join(f'{x.name}: {x.type}' for x in self.arguments)}):\n".encode())
        for op in self.ops:
            op.write(file, stand_in, indent + "  ")
        file.write(f"{indent}}}".encode())


@dataclass(frozen=True)
class WrittenOp:
    name: str
    operands: Sequence[Ref]
    results: Sequence[Ref]
    attributes: Mapping[str, Any]  # Each is a Dense, or anything whose str() is MLIR.
    regions: Sequence[Region]
    origins: Sequence[Origin]

    @property
    def location(self) -> str:
        names = [string(origin.node) for origin in self.origins]
        return f"loc(fused[{', '.join(names)}])" if len(names) > 1 else f"loc({names[0] if names else 'unknown'})"

    @cached_property
    def _ends(self) -> tuple[str, bytes]:
        """The text before the op's regions and after its attributes.

        It is cached, as a module is written several times.
        """
        defined = ", ".join([x.name for x in self.results]) + " = " if self.results else ""
        taken, given = (", ".join([x.type for x in refs]) for refs in (self.operands, self.results))
        signature = f"({taken}) -> {given if len(self.results) == 1 else f'({given})'}"
        return (
            f'{defined}"{self.name}"({", ".join([x.name for x in self.operands])})',
            f"{'}' if self.attributes else ''} : {signature} {self.location}\n".encode(),
        )

    def write(self, file: Sink, stand_in: StandIn, indent: str = "    ") -> None:
        file.write((indent + self._ends[0]).encode())
        for index, region in enumerate(self.regions):
            file.write(b", " if index else b" (")
            region.write(file, stand_in, indent)
        if self.regions:
            file.write(b")")
        for index, (name, attribute) in enumerate(self.attributes.items()):
            is_dense = isinstance(attribute, Dense)
            file.write(f"{', ' if index else ' {'}{name} = {'' if is_dense else attribute}".encode())
            if is_dense:
                attribute.write(file, stand_in)
        file.write(self._ends[1])


@dataclass
class ModuleOp:
    """A module of one function and its `siblings`. The first two fields name the attributes that carry tensor names."""

    input_attribute: str
    output_attribute: str
    inputs: dict[str, Ref] = field(default_factory=dict)
    outputs: dict[str, Ref] = field(default_factory=dict)
    ops: list[WrittenOp] = field(default_factory=list)
    origins: Sequence[Origin] = ()  # The source nodes of the ops that are added next.
    name: str = "main"
    donated: Container[str] = ()  # Inputs whose memory is reused for the output of the same name.
    siblings: Sequence["ModuleOp"] = ()
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def add_input(self, name: str, type: str) -> Ref:
        self.inputs[name] = Ref(f"%arg{len(self.inputs)}", type)
        return self.inputs[name]

    def add(
        self, name: str, operands: Sequence[Ref], type: str, regions: Sequence[Region] = (), **attributes: Any
    ) -> Ref:
        return self.add_several(name, operands, [type], regions, **attributes)[0]

    def add_several(
        self,
        name: str,
        operands: Sequence[Ref],
        types: Sequence[str],
        regions: Sequence[Region] = (),
        **attributes: Any,
    ) -> list[Ref]:
        results = self._fresh(types)
        self.ops.append(WrittenOp(name, operands, results, attributes, regions, self.origins))
        return results

    @contextmanager
    def region(self, argument_types: Sequence[str]) -> Iterator[Region]:
        """Opens a region, which receives the ops that are added within the block."""
        region, outer, origins = Region(self._fresh(argument_types)), self.ops, self.origins
        self.ops = region.ops
        yield region
        self.ops, self.origins = outer, origins

    def _fresh(self, types: Sequence[str]) -> list[Ref]:
        return [Ref(f"%{next(self._numbers)}", type) for type in types]

    def write(self, file: Sink, stand_in: StandIn = lambda _: None) -> None:
        file.write(b"module {\n")
        for function in (self, *self.siblings):
            function._write_function(file, stand_in)
        file.write(b"}\n")

    def _write_function(self, file: Sink, stand_in: StandIn) -> None:
        def argument(name: str, x: Ref) -> str:
            alias = f", tf.aliasing_output = {list(self.outputs).index(name)} : i32" if name in self.donated else ""
            return f"{x.name}: {x.type} {{{self.input_attribute} = {string(name)}{alias}}}"

        arguments = ", ".join(argument(name, x) for name, x in self.inputs.items())
        results = ", ".join(
            f"{x.type} {{{self.output_attribute} = {string(name)}}}" for name, x in self.outputs.items()
        )
        file.write(f"  func.func @{self.name}({arguments}) -> ({results}) {{\n".encode())
        for op in self.ops:
            op.write(file, stand_in)
        names = ", ".join(x.name for x in self.outputs.values())
        types = ", ".join(x.type for x in self.outputs.values())
        file.write(f'    "func.return"({names}) : ({types}) -> ()\n  }}\n'.encode())

    def text(self, stand_in: StandIn) -> bytes:
        self.write(buffer := io.BytesIO(), stand_in)
        return buffer.getvalue()

    def listing(self) -> str:
        return self.text(lambda _: "elided").decode()

    def op_counts(self) -> dict[str, int]:
        return dict(sorted(Counter(op.name for op in self.walk()).items()))

    def walk(self) -> Iterator[WrittenOp]:
        """Yields every op, including those in regions."""
        pending = [op for function in (self, *self.siblings) for op in function.ops]
        while pending:
            yield (op := pending.pop())
            pending += (inner for region in op.regions for inner in region.ops)
