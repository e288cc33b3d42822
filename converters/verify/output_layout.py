"""Works out, for each element of an output, which part it belongs to and how precisely it is computed.

A detector's output joins boxes of up to 640 with scores of up to 1. One tolerance for both would excuse any score.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from converters.ir import Array, Graph, Trait, Value, ops
from converters.ir.graph import in_order
from converters.ir.types import F16, F64, is_float
from converters.passes.quantized_lowering.sink import data_operands, keeps_values

SATURATING = (ops.sigmoid, ops.tanh, ops.erf)
_MOST_PARTS = 64


@dataclass(frozen=True)
class OutputLayout:
    """Describes the elements of one output. Each array broadcasts to the output."""

    parts: Array = field(default_factory=lambda: np.zeros(()))  # Equal for the elements that one op computed.
    steps: Array | None = None  # The quantization step, or 0 where float ops follow. None in a float model.
    absolute: Array = field(default_factory=lambda: np.zeros(()))  # An error that doesn't shrink with the value.

    def masks(self, shape: tuple[int, ...]) -> Iterator[Array]:
        """Yields a boolean mask for each part."""
        numbers = np.unique(self.parts)
        if len(numbers) > _MOST_PARTS:
            yield np.ones(shape, bool)
            return
        for number in numbers:
            yield np.broadcast_to(self.parts == number, shape)


def saturation_error(op: Value) -> float:
    """Returns the absolute error with which runtimes approximate a saturating function: a few ULPs of 1.

    In float16, 1 / (1 + exp(-x)) is 0 as soon as the result would be subnormal, since the exponential overflows.
    """
    if op.prim not in SATURATING or op.dtype == F64:
        return 0
    return float(np.finfo(F16).smallest_normal) if op.prim is ops.sigmoid and op.dtype == F16 else 2.0**-21


def _data_of(op: Value) -> list[Value]:
    if Trait.ELEMENTWISE in op.prim.traits:
        return [x for x in op.operands if not x.is_constant]
    return list(data_operands(op))


def _keeps_grid(op: Value) -> bool:
    if op.prim is ops.convert:
        return is_float(op.dtype) or not is_float(op.operands[0].dtype)
    if op.prim is ops.dequantize:
        return not op.operands[0].is_constant and ops.Quantization.of(op) is not None
    return keeps_values(op) or op.prim in (ops.clamp, ops.flip_sign)


def _keeps_parts(op: Value) -> bool:
    return keeps_values(op) or (Trait.ELEMENTWISE in op.prim.traits and len(_data_of(op)) == 1)


def _moved(op: Value, notes: list[Array]) -> Array:
    """Rearranges per-element annotations as the op rearranges its data."""
    if all(x.ndim == 0 and x == notes[0] for x in notes) or Trait.ELEMENTWISE in op.prim.traits:
        return notes[0]
    if op.prim in (ops.pool, ops.reduce):
        return np.asarray(notes[0].max(initial=0))
    arrays = [np.broadcast_to(note, x.static_shape) for note, x in zip(notes, _data_of(op), strict=True)]
    if op.prim is ops.gather:
        indices = op.operands[1]
        if indices.is_constant:
            arrays.append(indices.array)
        else:
            arrays = [arrays[0].max(op.attrs["axis"], keepdims=True), np.zeros(indices.static_shape, int)]
    assert op.prim.numpy
    return np.asarray(op.prim.numpy(*arrays, **({**op.attrs, "value": 0} if op.prim is ops.pad else op.attrs)))


def _traced(output: Value, passes_on: Callable[[Value], bool], note: Callable[[Value], float], scaled: bool) -> Array:
    """Annotates each op that computes elements, and carries that through the ops that only pass them on."""
    notes: dict[Value, Array] = {}
    for op in in_order([output], stop=lambda op: not passes_on(op)):
        if not passes_on(op):
            notes[op] = np.asarray(note(op), np.float32)
            continue
        notes[op] = _moved(op, [notes[x] for x in _data_of(op)])
        if scaled and (grid := ops.Quantization.of(op)):
            notes[op] = np.asarray(notes[op] * np.abs(grid.scale.astype(F64)))
    return notes[output]


def computing_ops(output: Value) -> tuple[Array, list[Value]]:
    """Returns an array that maps each element of an output to the op that computed it, and the list of those ops."""
    found: list[Value] = []

    def number(op: Value) -> int:
        found.append(op)
        return len(found) - 1

    def passes_on(op: Value) -> bool:
        return keeps_values(op) or (op.prim is ops.convert and is_float(op.operands[0].dtype))

    return _traced(output, passes_on, number, scaled=False), found


def after_quantization(graph: Graph) -> set[Value]:
    """Returns the values that depend on a quantization."""
    found: set[Value] = set()
    for op in graph.ops:
        inner = (x for region in op.regions for x in region.all_ops)
        if any(map(ops.rounds_to_grid, (op, *inner))) or not found.isdisjoint(op.operands):
            found.add(op)
    return found


def output_layouts(graph: Graph) -> dict[str, OutputLayout]:
    quantized, numbers, layouts = after_quantization(graph), count(), {}
    for name, output in graph.outputs.items():
        parts = _traced(output, _keeps_parts, lambda _: next(numbers), scaled=False)
        absolute = _traced(output, _keeps_grid, saturation_error, scaled=False)
        steps = None
        if output in quantized:
            steps = _traced(output, _keeps_grid, ops.rounds_to_grid, scaled=True)
        layouts[name] = OutputLayout(parts, steps, absolute)
    return layouts
