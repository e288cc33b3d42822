"""The expressions of the loop IR. An expression has an element type and one or more vector lanes.

A float16 scalar is held in float32 until it is stored or converted, so those two types mix freely. Only a vector of
float16 is computed in halves.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass

from converters.ir import DType
from converters.ir.types import BOOL, I32, Scalar, is_float, require
from converters.loops.buffers import Buffer
from converters.loops.index import ZERO, Index
from converters.loops.operations import Op


@dataclass(frozen=True, slots=True)
class Number:
    value: Scalar
    dtype: DType
    lanes: int = 1


@dataclass(frozen=True, slots=True)
class Local:
    name: str
    dtype: DType
    lanes: int = 1


@dataclass(frozen=True, slots=True)
class Element:
    """Refers to `lanes` adjacent elements of a buffer, as a load, the target of a store, or an address in a call."""

    buffer: Buffer
    index: Index  # The first element's offset, in elements. On a GPU it is a multiple of `lanes`.
    dtype: DType  # The type in registers, which for a vector may be wider than the buffer's.
    row: Index = ZERO  # The row, if the buffer is an image.
    lanes: int = 1


@dataclass(frozen=True, slots=True)
class Apply:
    op: Op
    operands: tuple[Expression, ...]
    dtype: DType
    lanes: int = 1  # Scalar operands are broadcast to all lanes.


@dataclass(frozen=True, slots=True)
class Lane:
    """Selects one lane of a vector, as a `dtype` that holds its value. A lane of a mutable local can be assigned."""

    vector: Expression
    lane: Index
    dtype: DType
    lanes: int = 1


@dataclass(frozen=True, slots=True)
class Pack:
    """Builds a vector from scalars."""

    elements: tuple[Expression, ...]
    dtype: DType

    @property
    def lanes(self) -> int:
        return len(self.elements)


@dataclass(frozen=True, slots=True)
class Choose:
    """Selects `options[index]` by comparisons, so that the options stay in registers."""

    index: Index
    options: tuple[Expression, ...]

    @property
    def dtype(self) -> DType:
        return dtype_of(self.options[0])

    @property
    def lanes(self) -> int:
        return lanes_of(self.options[0])


@dataclass(frozen=True, slots=True)
class Numbers:
    """A constant int32 vector."""

    values: tuple[int, ...]
    dtype: DType = I32

    @property
    def lanes(self) -> int:
        return len(self.values)


@dataclass(frozen=True, slots=True)
class Gather:
    """Loads, in each lane, the element at `first` plus that lane's offset. Offsets lie in [0, `span`)."""

    first: Element
    offsets: Expression
    span: int

    @property
    def dtype(self) -> DType:
        return self.first.dtype

    @property
    def lanes(self) -> int:
        return lanes_of(self.offsets)


@dataclass(frozen=True, slots=True)
class Total:
    """Reduces the lanes of a vector to a scalar, in any order."""

    op: Op
    vector: Local
    identity: Number
    lanes: int = 1

    @property
    def dtype(self) -> DType:
        return self.vector.dtype


Expression = Number | Local | Element | Apply | Lane | Pack | Choose | Numbers | Gather | Total | Index
Place = Local | Element | Lane


def dtype_of(expression: Expression) -> DType:
    return I32 if isinstance(expression, Index) else expression.dtype


def lanes_of(expression: Expression) -> int:
    return 1 if isinstance(expression, Index) else expression.lanes


def are_alike(a: DType, b: DType) -> bool:
    return a == b or (is_float(a) and is_float(b))


def apply(op: Op, *operands: Expression) -> Apply:
    """Builds an operation, checking the operands and inferring the result's type."""
    dtypes, widths = list(map(dtype_of, operands)), {1, *map(lanes_of, operands)}
    data = dtypes[1:] if op is Op.SELECT else dtypes
    fits = len(operands) == op.arity and len(widths) <= 2 and all(are_alike(dtype, data[0]) for dtype in data)
    if not fits or (op is Op.SELECT and dtypes[0] != BOOL):
        require(False, f"{op.text} does not take {', '.join(f'{dtype_of(x)}x{lanes_of(x)}' for x in operands)}")
    return Apply(op, operands, dtypes[-1] if op.result is None else op.result, max(widths))


def convert(x: Expression, dtype: DType) -> Expression:
    return x if dtype_of(x) == dtype else Apply(Op.CONVERT, (x,), dtype, lanes_of(x))


def bitcast(x: Expression, dtype: DType) -> Expression:
    require(dtype_of(x).itemsize == dtype.itemsize, f"{dtype_of(x)} and {dtype} differ in width")
    return Apply(Op.BITCAST, (x,), dtype, lanes_of(x))


def map_parts(x: Expression, change: Callable[[Expression], Expression]) -> Expression:
    """Applies `change` to the direct subexpressions and indices of `x`. Returns `x` itself if none of them changes."""

    def index(old: Index) -> Index:
        new = change(old)
        assert isinstance(new, Index)
        return new

    if isinstance(x, Apply):
        operands = tuple(map(change, x.operands))
        return x if _same(operands, x.operands) else Apply(x.op, operands, x.dtype, x.lanes)
    if isinstance(x, Element):
        first, row = index(x.index), index(x.row)
        return x if first is x.index and row is x.row else Element(x.buffer, first, x.dtype, row, x.lanes)
    if isinstance(x, Lane):
        vector, lane = change(x.vector), index(x.lane)
        return x if vector is x.vector and lane is x.lane else Lane(vector, lane, x.dtype)
    if isinstance(x, Pack):
        elements = tuple(map(change, x.elements))
        return x if _same(elements, x.elements) else Pack(elements, x.dtype)
    if isinstance(x, Choose):
        chosen, options = index(x.index), tuple(map(change, x.options))
        return x if chosen is x.index and _same(options, x.options) else Choose(chosen, options)
    if isinstance(x, Gather):
        first, offsets = index(x.first.index), change(x.offsets)
        is_same = first is x.first.index and offsets is x.offsets
        return x if is_same else Gather(Element(x.first.buffer, first, x.dtype), offsets, x.span)
    return x


def with_parts(x: Expression) -> list[Expression]:
    """Returns the expression and all its subexpressions."""
    found = [x]

    def note(part: Expression) -> Expression:
        found.append(part)
        return part

    for expression in found:
        map_parts(expression, note)
    return found


def _same(new: tuple[Expression, ...], old: tuple[Expression, ...]) -> bool:
    return all(map(operator.is_, new, old))
