"""Quantization: real = (stored − zero) × scale.

Scales and zero points are operands that broadcast, so one form serves per tensor, per axis, per block and
computed at run time. They belong to ops and not to types, since two ops may read one tensor differently.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from converters.ir.builder import constant, primitive, uniform_value
from converters.ir.graph import Graph, Value
from converters.ir.ops.elementwise import (
    Elementwise,
    bitcast,
    broadcast_shape,
    clip,
    convert,
    elementwise_op,
    minimum,
    select,
)
from converters.ir.ops.formulas import round_half_away
from converters.ir.ops.linear import is_integer_product
from converters.ir.ops.movement import gather
from converters.ir.ops.windows import Window, pool
from converters.ir.printer import describe_array
from converters.ir.rewrite import inline
from converters.ir.types import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Array,
    DType,
    TensorType,
    ceil_log2,
    highest,
    is_float,
    is_integer,
    lowest,
    require,
)


def _quantize_type(x: Value, scale: Value, zero: Value, *, ties_away: bool = False) -> TensorType:
    require(is_float(x.dtype) and scale.dtype == x.dtype, f"can't quantize {x.dtype} with a scale of {scale.dtype}")
    require(is_integer(zero.dtype) and zero.dtype.itemsize <= 2, f"can't quantize to {zero.dtype}")
    return TensorType(zero.dtype, broadcast_shape(x, scale, zero))


def _dequantize_type(x: Value, scale: Value, zero: Value) -> TensorType:
    require(is_integer(x.dtype) and x.dtype.itemsize <= 4, f"can't dequantize {x.dtype}")
    require(zero.dtype == x.dtype, f"the zero point is {zero.dtype}, but the data is {x.dtype}")
    require(is_float(scale.dtype), f"the scale is {scale.dtype}")
    return TensorType(scale.dtype, broadcast_shape(x, scale, zero))


quantize = Elementwise("quantize", _quantize_type, None)
dequantize = Elementwise("dequantize", _dequantize_type, None)
dequantize.worth_folding = lambda *_: False  # That would lose the integer weights before they are fused.


@quantize.decomposition
def _quantize(x: Value, scale: Value, zero: Value, *, ties_away: bool) -> Value:
    """Rounds half to even, or away from zero, and saturates. NaN becomes the lowest value, as in ONNX Runtime."""
    steps, limit = x.astype(F32) / scale.astype(F32), 2.0**17
    steps = round_half_away(steps) if ties_away else steps
    whole = convert(select(steps > -limit, minimum(steps, limit), -limit), dtype=I32, nearest=True)
    return clip(whole + zero.astype(I32), lowest(zero.dtype), highest(zero.dtype)).astype(zero.dtype)


@dequantize.decomposition
def _dequantize(x: Value, scale: Value, zero: Value) -> Value:
    return ((x.astype(F32) - zero.astype(F32)) * scale.astype(F32)).astype(scale.dtype)


def _other_sign(dtype: DType) -> DType:
    return np.dtype(f"{'i' if dtype.kind == 'u' else 'u'}{dtype.itemsize}")


# Between a signed and an unsigned type, keeping the order: uint8 0 is int8 −128.
flip_sign = Elementwise("flip_sign", lambda x: TensorType(_other_sign(x.dtype), x.shape), None)


@flip_sign.simplifier
def _flip_twice(x: Value) -> Value | None:
    return x.operands[0] if x.prim is flip_sign else None


@flip_sign.decomposition
def _flip_top_bit(x: Value) -> Value:
    signed = np.dtype(f"i{x.dtype.itemsize}")
    return bitcast(bitcast(x, dtype=signed) ^ lowest(signed), dtype=_other_sign(x.dtype))


def _rescale_type(
    x: Value,
    multiplier: Value,
    shift: Value,
    *,
    dtype: DType,
    zeros: Sequence[int] = (0, 0),
    twice: bool = False,
    nearly: bool = False,
) -> TensorType:
    require(x.dtype.kind == dtype.kind == "i" and multiplier.dtype in (I16, I32), "rescale takes signed integers")
    return TensorType(dtype, broadcast_shape(x, multiplier, shift))


# (x − zeros[0]) × multiplier / 2^shift, rounded half up, plus zeros[1], saturated. `twice` is TOSA's double rounding.
# `nearly` changes no result. It tells the check that the source multiplies by a float here, and may be a step away.
rescale = Elementwise("rescale", _rescale_type, None)


def is_plain_shift(multiplier: Value, shift: Value, bits: int) -> bool:
    """True if a rescale with these factors divides by 2^bits."""
    factor, amount = uniform_value(multiplier), uniform_value(shift)
    return factor is not None and amount is not None and factor == 2.0 ** (amount - bits)


@rescale.simplifier
def _rescale_by_one(
    x: Value, multiplier: Value, shift: Value, *, dtype: DType, zeros: Sequence[int], twice: bool, nearly: bool
) -> Value | None:
    return x if zeros[0] == zeros[1] and not nearly and is_plain_shift(multiplier, shift, 0) else None


@rescale.decomposition
def _rescale(
    x: Value, multiplier: Value, shift: Value, *, dtype: DType, zeros: Sequence[int], twice: bool, nearly: bool
) -> Value:
    factor, bits = uniform_value(multiplier), uniform_value(shift)
    if dtype == I32 and factor is not None and bits is not None and factor % 2**bits == 0:
        return (x.astype(I32) - zeros[0]) * (int(factor) >> int(bits)) + zeros[1]
    amount, centered = shift.astype(I64), x.astype(I64) - zeros[0]
    total = centered * multiplier.astype(I64) + (constant(1, I64) << (amount - 1))
    if twice and uniform_value(amount > 31) is not False:
        nudge = select(amount > 31, constant(1 << 30, I64), 0)
        total += select(centered >= 0, nudge, -nudge)
    return clip((total >> amount) + zeros[1], lowest(dtype), highest(dtype)).astype(dtype)


# a × b / 2^shift of int32, rounded half up, with no overflow on the way.
multiply_shift = elementwise_op("multiply_shift", None, "i", 2)


# x / 2^amount of int32, rounded half up, for an amount from 0 to 31. Its decomposition needs an x within ±2^30.
rounding_shift = elementwise_op("rounding_shift", lambda x, n: (x + (1 << n.astype(I64) >> 1)) >> n, "i", 2)
rounding_shift.decomposition(lambda x, amount: (x + (constant(2**30, I32) >> (31 - amount))) >> amount)


@multiply_shift.decomposition
def _multiply_shift(a: Value, b: Value, *, shift: int) -> Value:
    return ((a.astype(I64) * b.astype(I64) + (1 << (shift - 1))) >> shift).astype(a.dtype)


@primitive()
def integer_average_pool(x: Value, *, window: Window, zeros: Sequence[int]) -> TensorType:
    """Averages as TOSA's AVG_POOL2D does, with a fixed-point reciprocal of the count."""
    require(x.dtype in (I8, I16), f"integer_average_pool does not take {x.dtype}")
    return TensorType(x.dtype, (x.shape[0], *window.output_space(x.shape[1:-1]), x.shape[-1]))


def reciprocal_of_counts(counts: Array) -> tuple[Array, Array]:
    """Returns 1 / counts as the multiplier and the shift of a rescale."""
    bits = np.vectorize(ceil_log2, [I64])(counts.astype(object))
    return np.asarray((((1 << 30) + 1) << bits) // counts, I32), np.asarray(30 + bits, I8)


@integer_average_pool.decomposition
def _average_by_rescale(x: Value, *, window: Window, zeros: Sequence[int]) -> Value:
    counts = np.maximum(window.counts(x.shape[1:-1]), 1).astype(I64)
    counts = counts.max() if counts.min() == counts.max() else counts
    multiplier, shift = map(constant, reciprocal_of_counts(counts))
    total = pool(x.astype(I32) - zeros[0], kind="sum", window=window)
    return rescale(total, multiplier, shift, dtype=x.dtype, zeros=(0, zeros[1]))


@dataclass(frozen=True, eq=False)
class Entries:
    """A lookup table, with an entry for each value of a signed type, from the lowest up."""

    array: Array

    def __str__(self) -> str:
        return f"<{self.array.size} entries>"


def _table_type(x: Value, *, entries: Entries) -> TensorType:
    require(x.dtype.kind == "i" and entries.array.size == 256**x.dtype.itemsize, f"the table doesn't cover {x.dtype}")
    return TensorType(entries.array.dtype, x.shape)


def _look_up(x: Array, entries: Entries) -> ArrayLike:
    return np.asarray(np.take(entries.array, x.astype(I32) + entries.array.size // 2))


table = Elementwise("table", _table_type, _look_up)


@table.simplifier
def _table_of_table(x: Value, *, entries: Entries) -> Value | None:
    if x.prim is not table:
        return None
    return table(x.operands[0], entries=Entries(np.asarray(_look_up(x.attrs["entries"].array, entries))))


@table.decomposition
def _table_by_gather(x: Value, *, entries: Entries) -> Value:
    return gather(constant(entries.array), x.astype(I32) + entries.array.size // 2, axis=0)


def _interpolation_type(x: Value, *, entries: Entries) -> TensorType:
    fits = x.dtype == entries.array.dtype == I16 and entries.array.shape == (513,)
    require(fits, f"a table of {entries.array.size} {entries.array.dtype} entries does not fit {x.dtype}")
    return TensorType(I32, x.shape)


# TOSA's 16-bit table: 512 straight pieces. The result has 7 bits of fraction.
interpolated_table = Elementwise("interpolated_table", _interpolation_type, None)


def interpolate_entries(x: Value, entries: Value) -> Value:
    index, fraction = (x.astype(I32) >> 7) + 256, x.astype(I32) & 127
    base, following = (gather(entries.astype(I32), index + step, axis=0) for step in (0, 1))
    return (base << 7) + (following - base) * fraction


interpolated_table.decomposition(lambda x, entries: interpolate_entries(x, constant(entries.array)))


# Keeps a quantized constant in its own type. An NPU rescales it as it reads it, and can't mix it with a wider one.
stored_constant = Elementwise("stored_constant", lambda x: x.type, lambda x: x)
stored_constant.worth_folding = lambda _: False
stored_constant.decomposition(lambda x: x)

QuickForms = Literal["ignored", "compared", "allowed"]


@dataclass(frozen=True, eq=False)
class QuickForm:
    build: Callable[..., Value]

    def __str__(self) -> str:
        return "<within one step>"


@primitive(lambda exact, *_, quick: exact)
def with_quick_form(exact: Value, *operands: Value, quick: QuickForm) -> TensorType:
    """Gives `exact`, the result of a node on `operands`. A target may build the quick form of the node in its place."""
    return exact.type


with_quick_form.decomposition(lambda exact, *_, quick: exact)


def rounds_to_grid(op: Value) -> bool:
    """True if two correct implementations of the op may differ by one quantization step."""
    return op.prim is quantize or (op.prim is rescale and op.attrs["nearly"])


@dataclass(frozen=True, eq=False)
class Quantization:
    """The scale and zero point of one tensor of a fused op. A fused activation narrows `low` and `high`."""

    scale: Array
    zero: Array
    low: int
    high: int

    @classmethod
    def of(cls, op: Value) -> Self | None:
        """Returns the parameters of a quantize or dequantize op, if they are constant."""
        if op.prim not in (quantize, dequantize) or not all(x.is_constant for x in op.operands[1:]):
            return None
        scale, zero = (x.array.reshape(()) if x.size == 1 else x.array for x in op.operands[1:])
        return cls(scale, zero, int(lowest(zero.dtype)), int(highest(zero.dtype)))

    def __str__(self) -> str:
        bounds = f", within {self.low}..{self.high}" if self.is_narrowed else ""
        return f"(scale {describe_array(self.scale)}, zero {describe_array(self.zero)}{bounds})"

    @property
    def dtype(self) -> DType:
        return self.zero.dtype

    @property
    def per_tensor(self) -> bool:
        return self.scale.size == self.zero.size == 1

    @property
    def is_narrowed(self) -> bool:
        return (self.low, self.high) != (lowest(self.dtype), highest(self.dtype))

    @property
    def reach(self) -> int:
        """The largest distance of a stored value from the zero point."""
        return max(int(highest(self.dtype)) - int(self.zero.min()), int(self.zero.max()) - int(lowest(self.dtype)))

    def same_grid(self, other: "Quantization") -> bool:
        return (
            self.dtype == other.dtype
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.zero, other.zero)
        )

    def quantize(self, x: Value) -> Value:
        return self.clamp(quantize(x, constant(self.scale), constant(self.zero)))

    def dequantize(self, x: Value) -> Value:
        return dequantize(x, constant(self.scale), constant(self.zero))

    def clamp(self, x: Value) -> Value:
        return clip(x, self.low, self.high)

    def stored(self, real: float) -> int:
        return int(self.quantize(constant(real, self.scale.dtype)).array.item())

    def within(self, low: float, high: float) -> Self:
        return replace(self, low=self.stored(low), high=self.stored(high))


QuantizedKind = Literal[
    "conv", "conv_transpose", "matmul", "add", "subtract", "multiply", "divide", "affine", "unary", "gather",
    "average_pool", "mean", "reduce", "resize", "softmax", "layer_norm", "rms_norm", "grid_sample",
]  # fmt: skip


@primitive()
def quantized(
    *operands: Value, kind: QuantizedKind, body: Graph, inputs: Sequence[Quantization], output: Quantization
) -> TensorType:
    """Computes a float `body` between integer operands and an integer result.

    Operands beyond `inputs`, such as a bias or a mask, are passed to the body unchanged.
    """
    (result,) = body.outputs.values()
    return TensorType(output.dtype, result.shape)


@quantized.decomposition
def _through_float(
    *operands: Value, body: Graph, inputs: Sequence[Quantization], output: Quantization, **_: Any
) -> Value:
    reals = [stored.dequantize(x) for stored, x in zip(inputs, operands, strict=False)]
    return output.quantize(*inline(body, [*reals, *operands[len(inputs) :]]))


def core_attributes(op: Value) -> dict[str, Any]:
    """Returns the attributes of the float op that gives a `quantized` op its kind."""
    return next(dict(inner.attrs) for inner in op.attrs["body"].ops if inner.prim.name == op.attrs["kind"])


def is_quantized(graph: Graph) -> bool:
    return any(op.prim in (quantize, dequantize) or is_integer_product(op) for op in graph.all_ops)
