"""Imports sequences and optionals. Their lengths are known while importing, so none reaches the core IR."""

import itertools
from typing import Any

from converters.importers.onnx.registry import ABSENT, Subgraph, Tensors, onnx_op
from converters.importers.operands import axis_in, dims, known_number
from converters.ir import Value, constant, ops
from converters.ir.symbols import (
    Dim,
    guard_at_least,
    guard_min,
    static,
    sum_of,
)
from converters.ir.types import I64, require


def _position(position: Value, length: int, end: int) -> int:
    number = int(known_number(position, "position"))
    require(-length <= number < end, f"position {number} is outside a sequence of {length}")
    return number + length if number < 0 else number


@onnx_op("SequenceEmpty")
def empty(*, dtype: int = 1) -> Tensors:
    return Tensors(())


@onnx_op("SequenceConstruct")
def construct(*items: Value) -> Tensors:
    return Tensors(items)


@onnx_op("SequenceLength")
def length_of(sequence: Tensors) -> Value:
    return constant(len(sequence.items), I64)


@onnx_op("SequenceAt")
def item_at(sequence: Tensors, position: Value) -> Value:
    items = sequence.items
    if not position.is_constant and len({x.type for x in items}) == 1:
        return ops.gather(ops.stack(items), ops.wrap_index(position.reshape(()), length=len(items)), axis=0)
    return items[_position(position, len(items), len(items))]


@onnx_op("SequenceInsert")
def insert(sequence: Tensors, item: Value, position: Value | None = None) -> Tensors:
    items = sequence.items
    place = len(items) if position is None else _position(position, len(items), len(items) + 1)
    return Tensors((*items[:place], item, *items[place:]))


@onnx_op("SequenceErase")
def erase(sequence: Tensors, position: Value | None = None) -> Tensors:
    items = sequence.items
    place = _position(constant(-1) if position is None else position, len(items), len(items))
    return Tensors((*items[:place], *items[place + 1 :]))


@onnx_op("SplitToSequence")
def split(x: Value, sizes: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Tensors:
    length = x.shape[axis := axis_in(axis, x.rank)]
    given: list[Dim] = [1] if sizes is None else dims(sizes, "split")
    if sizes is None or sizes.rank == 0:
        require((each := static(given[0])) > 0, "the size of the parts is not positive")
        given = [guard_min(each, length - start) for start in range(0, length, each)]
    adds_up = sum_of(given) == length and all(guard_at_least(size, 0) for size in given)
    require(adds_up, f"the sizes {given} do not add up to {length}")
    parts = [ops.along(x, axis, slice(*span)) for span in itertools.pairwise(itertools.accumulate(given, initial=0))]
    if sizes is None and not keepdims:
        parts = [part.reshape(x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]
    return Tensors(tuple(parts))


@onnx_op("ConcatFromSequence")
def concat(sequence: Tensors, *, axis: int, new_axis: int = 0) -> Value:
    require(sequence.items, "the sequence is empty")
    axis = axis_in(axis, sequence.items[0].rank + new_axis)
    return ops.stack(sequence.items, axis) if new_axis else ops.concat(*sequence.items, axis=axis)


@onnx_op("SequenceMap")
def map_(sequence: Tensors, *others: Tensors | Value, body: Subgraph) -> list[Tensors]:
    columns = [x.items if isinstance(x, Tensors) else [x] * len(sequence.items) for x in (sequence, *others)]
    rows = [body(*arguments) for arguments in zip(*columns, strict=True)]
    return [Tensors(tuple(row[number] for row in rows)) for number in range(body.outputs)]


@onnx_op("Optional")
def optional(content: Any = ABSENT, *, type: object = None) -> list[Any]:
    """Represents an optional that has content by the content itself."""
    return [content]


@onnx_op("OptionalHasElement")
def has_element(content: Any = ABSENT) -> Value:
    return constant(content is not ABSENT)


@onnx_op("OptionalGetElement")
def get_element(content: Any) -> list[Any]:
    require(content is not ABSENT, "the optional is empty")
    return [content]
