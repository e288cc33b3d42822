"""Interval analysis: bounds of each tensor that hold for every input. They say nothing about NaN."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from converters.ir import DType, Graph, Value, ops
from converters.ir.symbols import most_of, product_of
from converters.ir.types import F64, VOID, compact, highest, is_float, is_integer, lowest
from converters.passes.quantized_lowering.sink import data_operands, keeps_values

_RISING = (ops.floor, ops.ceil, ops.round_even, ops.exp, ops.tanh, ops.sigmoid, ops.erf)
_BOUNDED_BY_CORNERS = (ops.add, ops.subtract, ops.multiply, ops.maximum, ops.minimum, ops.negate)
_AVERAGES = (ops.mean, ops.average_pool)
_MOST_SCANNED = 1 << 16  # Elements. A larger constant is a weight, and reading it would cost more than it tells.
_LEAST_GELU = -0.171


class Range(NamedTuple):
    low: float
    high: float

    @classmethod
    def of_type(cls, dtype: DType) -> "Range":
        return UNBOUNDED if dtype == VOID else cls(lowest(dtype), highest(dtype))

    @property
    def span(self) -> float:
        """The width of the range once it is extended to include zero, as every quantization range is."""
        return max(self.high, 0) - min(self.low, 0)

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def absolute(self) -> "Range":
        return Range(max(self.low, -self.high, 0), self.magnitude)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    def times(self, factor: float) -> "Range":
        return Range(self.low * factor, self.high * factor)

    def is_within(self, other: "Range") -> bool:
        return other.low <= self.low and self.high <= other.high

    def clipped(self, other: "Range") -> "Range":
        return Range(*(min(max(end, other.low), other.high) for end in self))


UNBOUNDED = Range(-math.inf, math.inf)


def hull(ranges: Sequence[Range]) -> Range:
    return Range(min(one.low for one in ranges), max(one.high for one in ranges))


def _range_of_numbers(numbers: Iterable[float]) -> Range:
    array = np.array(list(numbers), F64)
    return UNBOUNDED if np.isnan(array).any() else Range(float(array.min()), float(array.max()))


def _at_corners(function: Callable[..., float], ranges: Sequence[Range]) -> Range:
    with np.errstate(all="ignore"):
        return _range_of_numbers(function(*map(np.float64, corner)) for corner in itertools.product(*ranges))


def _product(a: float, b: float) -> float:
    """Multiplies two bounds. An infinite bound stands for any finite number, so zero times it is zero."""
    return a * b if a and b else 0


def term_count(op: Value) -> int:
    """Returns the most elements that a reduction or a running total combines."""
    axes = op.attrs["axes"] if "axes" in op.attrs else [op.attrs["axis"]]
    return most_of(product_of(op.operands[0].shape[axis] for axis in axes))


def _is_maximum_of(peak: Value, x: Value) -> bool:
    return peak.prim is ops.reduce and peak.attrs["kind"] == "max" and peak.operands[0] is x


def _of_arithmetic(op: Value, ranges: Sequence[Range]) -> Range:
    first = ranges[0]
    if op.prim is ops.multiply:
        return _at_corners(_product, [first.absolute] * 2 if op.operands[0] is op.operands[1] else ranges)
    if op.prim is ops.subtract and op.operands[0] is op.operands[1]:
        return Range(0, 0)
    if op.prim is ops.subtract and _is_maximum_of(op.operands[1], op.operands[0]):
        return Range(first.low - first.high, 0)
    assert op.prim.numpy
    return _at_corners(op.prim.numpy, ranges)  # type: ignore[arg-type]


def _of_integer_op(op: Value, ranges: Sequence[Range]) -> Range:
    first, last = ranges[0], ranges[-1]
    if op.prim is ops.remainder:
        most = min(first.magnitude, last.magnitude - 1)
        return Range(-most if first.low < 0 else 0, most if first.high > 0 else 0)
    if op.prim is ops.shift_right or (op.prim is ops.divide and last.low >= 0):
        return hull([first, Range(0, 0)])
    if op.prim is ops.divide:
        return Range(-first.magnitude, first.magnitude)
    if op.prim is ops.rescale:
        before, after = op.attrs["zeros"]
        scaled = _at_corners(lambda x, multiplier, shift: (x - before) * multiplier / 2**shift + after, ranges)
        return Range(math.floor(scaled.low), math.ceil(scaled.high)).clipped(Range.of_type(op.dtype))
    if op.prim is ops.stored_constant:
        return first
    if op.prim is ops.shift_left:
        return _at_corners(lambda x, amount: x * 2**amount, [first, last.clipped(Range(0, 63))])
    if op.prim is ops.wrap_index:
        return Range(0, most_of(op.attrs["length"]) - 1)  # Any other index is invalid in the source too.
    if op.prim is ops.and_ and max(first.low, last.low) >= 0:
        return Range(0, min(one.high for one in ranges if one.low >= 0))
    if op.prim in (ops.and_, ops.or_, ops.xor) or (op.prim is ops.not_ and op.dtype.kind == "i"):
        power = 1 << max(int(max(one.high, -one.low - 1)) for one in ranges).bit_length()
        return Range(-power if op.prim is ops.not_ or min(first.low, last.low) < 0 else 0, power - 1)
    if op.prim in (ops.argmax, ops.argsort):
        return Range(0, most_of(op.operands[0].shape[op.attrs["axis"]]) - 1)
    return Range.of_type(op.dtype)


def _of_float_op(op: Value, ranges: Sequence[Range]) -> Range:
    first, last = ranges[0], ranges[-1]
    if op.prim in _RISING:
        return _at_corners(op.prim.numpy, ranges)  # type: ignore[arg-type]
    if op.prim in (ops.sqrt, ops.log, ops.rsqrt):
        return _at_corners(op.prim.numpy, [first.clipped(Range(0, math.inf))])  # type: ignore[arg-type]
    if op.prim in (ops.divide, ops.reciprocal) and not last.low <= 0 <= last.high:
        inverse = _at_corners(np.reciprocal, [last])
        return _at_corners(_product, [first, inverse]) if op.prim is ops.divide else inverse
    if op.prim in (ops.sin, ops.cos):
        return Range(-1, 1)
    if op.prim is ops.gelu:
        return Range(_LEAST_GELU, max(first.high, 0))
    if op.prim is ops.softmax:
        return Range(1 if term_count(op) == 1 else 0, 1)
    if op.prim in (ops.layer_norm, ops.rms_norm):
        most = math.sqrt(term_count(op) - (op.prim is ops.layer_norm))
        return Range(-most, most)
    if op.prim is ops.dequantize:
        return _at_corners(lambda x, scale, zero: (x - zero) * scale, ranges)
    return UNBOUNDED


def exact_range(op: Value, ranges: Sequence[Range]) -> Range:
    """Returns bounds of an op's mathematical result, given those of its operands. They may exceed its type."""
    if op.is_constant:
        data = compact(op.array)
        is_scanned = 0 < data.size <= _MOST_SCANNED or (data.size and data.dtype.itemsize == 8)
        return _range_of_numbers([data.min(), data.max()]) if is_scanned else Range.of_type(op.dtype)
    if not op.operands or op.regions or op.prim is ops.get_result:
        return Range.of_type(op.dtype)
    if op.prim is ops.select:
        return hull(ranges[1:])
    if op.prim is ops.clamp:
        return ranges[0].clipped(Range(op.attrs["low"], op.attrs["high"]))
    if op.dtype.kind == "b":
        return Range(0, 1)
    if op.prim is ops.convert:
        return Range(np.floor(ranges[0].low), np.ceil(ranges[0].high)) if is_integer(op.dtype) else ranges[0]
    if keeps_values(op):
        padding = [Range(*[op.attrs["value"]] * 2)] if op.prim is ops.pad else []
        return hull([*ranges[: len(data_operands(op))], *padding])
    if op.prim in _AVERAGES:
        return hull([ranges[0], Range(0, 0)]) if op.prim is ops.average_pool else ranges[0]
    if op.prim in (ops.reduce, ops.cumulative):
        count = term_count(op)
        if op.attrs["kind"] == "product":
            most = math.inf if ranges[0].magnitude > 1 and count > 1023 / math.log2(ranges[0].magnitude) else None
            most = most or max(ranges[0].magnitude, 1) ** count
            return Range(-most if ranges[0].low < 0 else 0, most)
        return hull([ranges[0], ranges[0].times(count)]) if op.attrs["kind"] == "sum" else ranges[0]
    if op.prim is ops.matmul and not any(op.attrs.get("zeros", ())):
        return _at_corners(_product, ranges).times(most_of(op.operands[0].shape[-1]))
    if op.prim is ops.abs_:
        return ranges[0].absolute
    if op.prim in _BOUNDED_BY_CORNERS:
        return _of_arithmetic(op, ranges)
    return (_of_float_op if is_float(op.dtype) else _of_integer_op)(op, ranges)


def value_ranges(graph: Graph, limits: Callable[[DType], Range] = Range.of_type) -> dict[Value, Range]:
    """Bounds every value. `limits` gives each type's range, beyond which an integer wraps and a float saturates."""
    found = {x: limits(x.dtype) for x in graph.inputs.values()}
    for op in graph.ops:
        exact, limit = exact_range(op, [found[x] for x in op.operands]), limits(op.dtype)
        found[op] = exact.clipped(limit) if is_float(op.dtype) or exact.is_within(limit) else limit
    return found
