"""The integer forms that are cheaper on HVX than the general ones. Each is within one step of the float result.

HVX multiplies a word by 16 bits in one instruction, and by a word in two. So stored numbers stay 16-bit operands, and
every constant factor is the word.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np
from numpy.typing import ArrayLike

from converters.ir import Array, Graph, Value, constant, ops
from converters.ir.builder import building
from converters.ir.ops import Quantization
from converters.ir.types import F64, I8, I16, I32, highest
from converters.passes import Declined, decline_unless
from converters.passes.attention import as_scaling
from converters.passes.quantized_lowering.fixed_point import multiplier_and_shift, reciprocal
from converters.passes.quantized_lowering.integer_forms import INTEGER_FORMS, sum_factors, table_of
from converters.passes.quantized_lowering.ratios import row_of
from converters.targets.hexagon.vectors.arithmetic import short_product, word_product, word_scale
from converters.targets.hexagon.vectors.curves import by_polynomials

MASKED = -(2**30)
# With so few elements after an axis, a tap leaves most lanes empty, and transposing the image costs less.
_NARROW_RUNS, _FEWEST_ROWS = (1, 2, 4, 8, 16, 32), 8
_FEWEST_FRACTION_BITS = 4
# With so many, rounding the two factors of a sum of bytes moves it by a quarter of a step at most.
_FEWEST_BYTE_FRACTION_BITS = 10


@dataclass(frozen=True)
class LinearForm:
    """Computes (Σ factor × operand / 2¹⁵ + offset) >> shift, with stored numbers as the operands."""

    factors: Sequence[Array]
    offset: Array
    shift: int
    output: Quantization

    @classmethod
    def of(
        cls, slopes: Sequence[ArrayLike], grids: Sequence[Quantization], offset: ArrayLike, output: Quantization
    ) -> "LinearForm":
        """Plans Σ slope × (operand − its zero point) + offset, all in steps of the output. Raises Declined."""
        pairs = [(np.asarray(slope, F64), grid) for slope, grid in zip(slopes, grids, strict=True)]
        constant_part = np.asarray(offset, F64) + int(output.zero) - sum(x * int(grid.zero) for x, grid in pairs)
        largest = np.max(sum(np.abs(x) * (highest(grid.dtype) + 1) for x, grid in pairs) + np.abs(constant_part))
        decline_unless(np.isfinite(largest), "its factors are not finite")
        steepest = max(float(np.abs(x).max()) for x, _ in pairs)
        shift = min(15 - math.frexp(steepest)[1], 30 - math.frexp(largest)[1], 24)
        decline_unless(shift >= _FEWEST_FRACTION_BITS + len(pairs) // 4, "its inputs are far coarser than its output")
        rounded = np.rint(np.ldexp(constant_part + 0.5, shift) + len(pairs) / 2)  # Each product is rounded down.
        return cls([np.rint(np.ldexp(x, 15 + shift)) for x, _ in pairs], rounded, shift, output)

    def term(self, number: int, x: Value) -> Value:
        return short_product(constant(self.factors[number], I32), x.astype(I32))

    def __call__(self, *operands: Value) -> Value:
        total = reduce(ops.add, (self.term(number, x) for number, x in enumerate(operands)))
        return self.output.clamp((total + constant(self.offset, I32)) >> self.shift).astype(self.output.dtype)


def sum_of_bytes(op: Value) -> LinearForm:
    """Plans an 8-bit add or subtract with factors of 16 bits, as its kernel needs them. Raises Declined."""
    factors = sum_factors(op)
    shift = min(15 - math.frexp(max(factors) * (1 + 2**-14))[1], 15)
    decline_unless(shift >= _FEWEST_BYTE_FRACTION_BITS, "its input scales are far larger than its output scale")
    a, b = (round(factor * 2**shift) for factor in factors)
    b = -b if op.attrs["kind"] == "subtract" else b
    a_zero, b_zero, zero = (int(grid.zero) for grid in (*op.attrs["inputs"], op.attrs["output"]))
    offset = (zero << shift) + (1 << (shift - 1)) - a * a_zero - b * b_zero
    return LinearForm([np.asarray(a << 15), np.asarray(b << 15)], np.asarray(offset), shift, op.attrs["output"])


def linear_form(op: Value) -> LinearForm:
    """Plans a quantized add, subtract, affine op or change of scale. Raises Declined."""
    kind, grids, output = op.attrs["kind"], op.attrs["inputs"], op.attrs["output"]
    if kind in ("add", "subtract"):
        with suppress(Declined):
            decline_unless(all(grid.dtype == I8 for grid in (*grids, output)), "it has 16 bits")
            return sum_of_bytes(op)
        a, b = sum_factors(op)
        return LinearForm.of([a, b if kind == "add" else -b], grids, 0, output)
    if kind == "affine":
        factors, offsets = (x.array.astype(F64) for x in op.operands[1:])
    else:
        factors, offsets = np.asarray(_slope_of(op.attrs["body"])), np.zeros(())
    form = LinearForm.of([factors * float(grids[0].scale) / float(output.scale)], grids, offsets / output.scale, output)
    if kind == "unary" and grids[0].dtype == output.dtype == I8:  # On its own, such an op is a lookup table.
        with building():
            every = form(constant(np.arange(-128, 128), I8)).array
        decline_unless(np.array_equal(every, table_of(op).array), "it rounds ties to even")
    return form


def _slope_of(body: Graph) -> float:
    """Returns the factor of a function that only scales. Raises Declined."""
    (x,), slope = body.outputs.values(), 1.0
    while scaling := as_scaling(x):
        x, slope = scaling[0], slope * scaling[1]
    decline_unless(x in body.inputs.values(), "it is not linear")
    return slope


def _linear(op: Value) -> Value:
    return ops.broadcast_to(linear_form(op)(*op.operands[: len(op.attrs["inputs"])]), op.shape)


def _unary(op: Value) -> Value:
    decline_unless(I16 in (op.dtype, op.operands[0].dtype), "a table of bytes is cheaper")
    with suppress(Declined):
        return _linear(op)
    return by_polynomials(op)


def _resize(op: Value) -> Value:
    """Interpolates bytes one axis at a time, with 16 bits between the axes.

    Along an inner axis a tap is only a pixel's channels, so that axis goes first, while there are fewer rows.
    """
    (x,), (grid,), output, attrs = op.operands, op.attrs["inputs"], op.attrs["output"], ops.core_attributes(op)
    steps = sorted(zip(attrs["axes"], attrs["taps"], strict=True), key=lambda pair: -pair[0])
    gain = math.prod(float(np.abs(taps.weights).sum(0).max()) for _, taps in steps)
    between = Quantization(grid.scale * (gain * grid.reach / 32000), np.zeros((), I16), -(2**15), 2**15 - 1)
    is_fine = len(steps) * gain * between.scale <= output.scale / 2
    decline_unless(is_fine or len(steps) == 1, "its output is nearly as fine as 16 bits")
    for number, (axis, taps) in enumerate(steps, 1):
        result = output if number == len(steps) else between
        x, grid = _interpolated(x, axis, taps, grid, result), result
    return x


def _interpolated(x: Value, axis: int, taps: ops.Taps, grid: Quantization, result: Quantization) -> Value:
    run = math.prod(x.static_shape[axis + 1 :])
    if run in _NARROW_RUNS and math.prod(x.static_shape[:axis]) >= _FEWEST_ROWS:
        lines = x.reshape((-1, x.shape[axis], run)).transpose((1, 0, 2))
        resized = _interpolated(lines, 0, taps, grid, result).transpose((1, 0, 2))
        return resized.reshape(ops.replaced(x.shape, axis, taps.size))
    slopes = taps.weights.astype(F64) * float(grid.scale) / float(result.scale)
    slopes = slopes.reshape(-1, *ops.replaced([1] * x.rank, axis, taps.size))
    form = LinearForm.of(list(slopes), [grid] * len(slopes), 0, result)
    return form(*(ops.gather(x, constant(indices), axis=axis) for indices in taps.indices))


@cache
def _halving_factors(degree: int) -> list[int]:
    """Returns the coefficients of 2^(30 − x) for x from 0 to 1, highest power first."""
    series = np.polynomial.Chebyshev.interpolate(lambda x: 2 ** (30 - x), degree, domain=[0, 1])
    return [round(factor) for factor in reversed(series.convert(kind=np.polynomial.Polynomial).coef)]


@dataclass(frozen=True)
class SoftmaxForm:
    """A softmax with exponentials from a polynomial. c/heads.h computes the same bits."""

    farthest: int  # From this distance to the largest score on, a weight is zero.
    lift: int
    slope: int  # Turns a lifted distance into an exponent of two, with 23 fractional bits.
    multiplier: int
    down: int
    factors: Sequence[int]

    @classmethod
    def of(cls, op: Value) -> "SoftmaxForm":
        (grid,), output, (_, count) = op.attrs["inputs"], op.attrs["output"], row_of(op)
        decline_unless(count < 2**14, f"it is over {count:,} classes")
        decline_unless(grid.scale >= 2.0**-24 and 2.0**-26 <= output.scale < 2**8, "its steps are too fine")
        per_step = min(float(grid.scale) / math.log(2), 31)
        lift = 30 - (farthest := math.ceil(31 / per_step)).bit_length()
        multiplier, shift = multiplier_and_shift(1 / float(output.scale))
        factors = _halving_factors(3 if output.reach < 2**8 else 4 if output.reach <= 2**15 else 5)
        return cls(farthest, lift, round(per_step * 2 ** (54 - lift)), int(multiplier), int(shift) + 11, factors)

    @property
    def is_coarse(self) -> bool:
        """True for weights of 8 bits, for which 16 bits of each multiplier are enough."""
        return len(self.factors) == 4

    def weights(self, distances: Value) -> Value:
        """Computes exp(−distance × scale), with 30 fractional bits."""
        exponents = word_product(ops.minimum(distances, self.farthest) << self.lift, self.slope, 31)
        fractions, powers = (exponents << 8) & (2**31 - 1), constant(self.factors[0], I32)
        for factor in self.factors[1:]:
            product = short_product(powers, fractions >> 16) if self.is_coarse else word_product(powers, fractions, 31)
            powers = product + factor
        return powers >> ops.minimum(exponents >> 23, 31)


def _softmax(op: Value) -> Value:
    (x, *mask), form, output, (axes, _) = op.operands, SoftmaxForm.of(op), op.attrs["output"], row_of(op)
    scores = ops.select(mask[0], x.astype(I32), MASKED) if mask else x
    weights = form.weights(ops.max_(scores, axes).astype(I32) - scores.astype(I32))
    # The sum needs up to 45 bits. Its upper bits are summed apart, and the wrapped total gives the rest.
    upper = ops.sum_(weights >> 15, axes)
    rest = ops.sum_(weights, axes) - (upper << 15)
    spare = ops.count_leading_zeros(whole := upper + (rest >> 15)) - 2
    inverse = reciprocal((whole << spare) + (((rest & 32767) << spare) >> 15))
    factor, down = word_product(inverse, form.multiplier, 31), ops.minimum(form.down - spare, 31)
    factor = factor & -(2**16) if form.is_coarse else factor
    stored: Value = output.clamp(word_scale(weights, factor, down, twice=False) + int(output.zero))
    return stored.astype(output.dtype)


_FORMS: dict[ops.QuantizedKind, Callable[[Value], Value]] = {
    "add": _linear,
    "affine": _linear,
    "resize": _resize,
    "softmax": _softmax,
    "subtract": _linear,
    "unary": _unary,
}


def integer_form(op: Value) -> Value:
    if form := _FORMS.get(op.attrs["kind"]):
        with suppress(Declined):
            return form(op)
    return INTEGER_FORMS[op.attrs["kind"]](op)
