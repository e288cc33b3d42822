"""The accumulators of convolutions and matmuls: float32 or int32, float16, or four-byte dot products."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from converters.ir import Array, Value, ops
from converters.ir.types import F16, F32, I8, I32, U8, ceil_divide, is_float
from converters.loops.buffers import Buffer
from converters.loops.elements import clamped, window_taps
from converters.loops.expressions import Apply, Expression, Lane, Local, Number, Pack, apply, convert
from converters.loops.index import ZERO, Index, Position, always_within
from converters.loops.nest import Nest, locate
from converters.loops.operations import Op
from converters.loops.statements import Axis
from converters.targets.adreno.fusion import keeps_zeros
from converters.targets.adreno.kernel import KernelBuilder
from converters.targets.adreno.schedules.tiles import FLOAT_COSTS, HALF_COSTS, WORD_COSTS
from converters.targets.adreno.storage import LANES, is_depthwise, known_filters, takes_words

MOST_HALF_TERMS = 64  # The most terms that are summed in float16 before they are added to a float32 total.

Totals = Sequence[Sequence[Local]]  # Indexed by pixel, and then by texel of output channels.


@dataclass(frozen=True)
class DepthStep:
    """One step along the depth: up to a texel of input terms, and the totals that their products are added to."""

    first: Index
    count: int
    totals: Totals


def depth_steps(nest: Nest, depth: int) -> Iterator[tuple[Index, int]]:
    """Steps through `depth` terms a texel at a time. Yields each texel's first term and its term count."""
    if depth >= LANES:
        with nest.loop(Axis.REDUCTION, depth // LANES, "c") as texel:
            yield texel * LANES, LANES
    if depth % LANES:
        yield ZERO + (depth - depth % LANES), depth % LANES


class Sums:
    """Accumulates in float32, or in int32 from bytes that are widened one by one. A term is an input channel."""

    costs = FLOAT_COSTS

    def __init__(self, kernel: KernelBuilder, op: Value) -> None:
        self.kernel, self.nest, self.op = kernel, kernel.nest, op
        self.x, self.weights = op.operands[:2]
        self.channels = self.weights.static_shape[-1 if op.prim is ops.conv else -2]  # Input channels per output.
        self.total_dtype = F32 if is_float(op.dtype) else I32
        self.dtype, self.terms = self.total_dtype, self.channels

    def bias(self, channel: Index) -> Expression:
        if self.op.prim is ops.matmul:
            return Number(0, self.total_dtype, LANES)
        return self.kernel.read_texel(self.op.operands[2], [channel], self.total_dtype)

    def start(self, run: int, channels: Position) -> Totals:
        biases = [self.bias(channel) for channel in channels]
        return [[self.nest.define(bias, "total", mutable=True) for bias in biases] for _ in range(run)]

    def steps(self, totals: Totals, taps: int) -> Iterator[DepthStep]:
        for first, count in depth_steps(self.nest, self.terms):
            yield DepthStep(first, count, totals)

    def inputs(self, pixel: Position, first_channel: Index, step: DepthStep) -> Sequence[Expression]:
        """Reads the step's input terms. Columns outside the input give the padding value."""
        position = [*pixel, first_channel + step.first]
        texel = self._through_border(position) or self._or_padding(position, step)
        texel = self._centered(texel, 0)
        return [texel] if is_depthwise(self.op) else self._lanes(texel, step.count)

    def weight(self, outer: Position, channel: Index, taps: Position, term: Index) -> Expression:
        """Reads one term's weights for four output channels."""
        if planes := self.planes:
            texel: Expression = self.kernel.read_filters(planes, [channel, *taps, term], self.dtype)
        elif self.op.prim is ops.conv:
            texel = self.kernel.read_texel(self.weights, [channel, *taps, term], self.dtype, axis=0)
        else:
            texel = self.kernel.read_texel(self.weights, [*outer[: self.weights.rank - 2], term, channel], self.dtype)
        return self._centered(texel, 1)

    @cached_property
    def planes(self) -> Sequence[Buffer]:
        filters = known_filters(self.op)
        return [] if filters is None else self.kernel.planes((self.weights, self.op.prim), lambda: filters)

    def add(self, total: Local, x: Expression, weight: Expression) -> None:
        self.nest.assign(total, apply(Op.MULTIPLY_ADD, x, weight, total))

    def note(self, pixel: int, x: Expression, term: Index) -> None:
        """A hook that is called once for each input term of a pixel."""
        return

    def end(self, totals: Totals, outer: Position, channels: Position) -> None:
        """A hook that corrects the totals after the last term."""
        return

    def _lanes(self, texel: Expression, count: int) -> list[Expression]:
        return [Lane(texel, ZERO + lane, self.dtype) for lane in range(count)]

    def _centered(self, texel: Expression, operand: int) -> Expression:
        zero = self.op.attrs["zeros"][operand]
        return self.nest.define(apply(Op.SUBTRACT, texel, Number(zero, I32))) if zero else texel

    def _read(self, position: Position, step: DepthStep) -> Expression:
        return self.kernel.read_texel(self.x, position, self.dtype)

    def _padding(self) -> Number:
        return Number(self.op.attrs["zeros"][0], self.dtype, LANES)

    def _is_inside(self, column: Index) -> Expression | None:
        """Tests whether a column lies inside the input. Returns None if it always does."""
        width = self.x.static_shape[-2]
        if always_within((column, range(width))):
            return None
        return self.nest.define(
            apply(Op.AND, apply(Op.GREATER_EQUAL, column, ZERO), apply(Op.GREATER, ZERO + width, column)), "inside"
        )

    def _through_border(self, position: Position) -> Expression | None:
        """Reads padding as the zero border in an image's row -1, so that the loop over channels needs no test."""
        is_clamped = self.x not in self.kernel.buffers and keeps_zeros(self.x)
        first = self.kernel.packed_along(self.x.operands[0] if is_clamped else self.x, position)
        if first is None or not first.buffer.is_image or self.op.attrs["zeros"][0]:
            return None
        if (inside := self._is_inside(position[-2])) is None:
            return None
        assert first.buffer.packing
        row = self.nest.index(apply(Op.SELECT, inside, first.row, ZERO - 1), first.buffer.packing.extent[1] + 1, "row")
        texel = self.nest.touch(replace(first, row=row, dtype=self.dtype, lanes=LANES))
        read = self.nest.define(apply(Op.TEXEL_OR_ZEROS, texel), "texel")
        if not is_clamped:
            return read
        self.kernel.credit(self.x)
        lanes = (clamped(lane, **self.x.attrs, dtype=self.dtype) for lane in self._lanes(read, LANES))
        return self.nest.define(Pack(tuple(lanes), self.dtype), "texel")

    def _or_padding(self, position: Position, step: DepthStep) -> Expression:
        *outer, column, channel = position
        if (inside := self._is_inside(column)) is None:
            return self._read(position, step)
        column = self.nest.index(apply(Op.SELECT, inside, column, ZERO), self.x.static_shape[-2], "column")
        return self.nest.define(apply(Op.SELECT, inside, self._read([*outer, column, channel], step), self._padding()))


class HalfSums(Sums):
    """Multiplies and sums short runs in float16. Long sums are float32, so their error does not grow with depth."""

    costs = HALF_COSTS

    def __init__(self, kernel: KernelBuilder, op: Value) -> None:
        super().__init__(kernel, op)
        self.dtype = F16

    def steps(self, totals: Totals, taps: int) -> Iterator[DepthStep]:
        texels, rest = divmod(self.terms, LANES)
        if texels:
            length = max(n for n in range(1, MOST_HALF_TERMS // (LANES * taps) + 1) if texels % n == 0)
            with self.nest.loop(Axis.REDUCTION, texels // length, "part") as part:
                yield from self._carried(totals, part * length * LANES, length * LANES)
        if rest:
            yield from self._carried(totals, ZERO + texels * LANES, rest)

    def _carried(self, totals: Totals, start: Index, terms: int) -> Iterator[DepthStep]:
        partials = [[self.nest.define(Number(0, F16, LANES), "partial", mutable=True) for _ in own] for own in totals]
        for first, count in depth_steps(self.nest, terms):
            yield DepthStep(start + first, count, partials)
        for own_totals, own_partials in zip(totals, partials, strict=True):
            for total, partial in zip(own_totals, own_partials, strict=True):
                self.nest.assign(total, apply(Op.ADD, total, convert(partial, F32)))


def _word_of(byte: int, count: int = LANES) -> int:
    return int(np.array([byte % 256] * count + [0] * (LANES - count), U8).view(I32)[0])


class WordSums(Sums):
    """Accumulates four-byte dot products, so a term is a 32-bit word of four channels.

    Every Adreno that has a dot product multiplies unsigned bytes by signed ones.

    With the input x and its zero point a made unsigned, and the weights w and their zero point b signed:

        Σ (x − a)(w − b)  =  Σ x w  −  a Σ (w − b)  −  b Σ x
    """

    costs = WORD_COSTS

    def __init__(self, kernel: KernelBuilder, op: Value) -> None:
        super().__init__(kernel, op)
        filters, (x_zero, weight_zero) = known_filters(op), op.attrs["zeros"]
        assert filters is not None
        self._filters, self.terms = filters, ceil_divide(self.channels, LANES)
        self._x_zero = x_zero + (128 if self.x.dtype == I8 else 0)
        fits_centered = int(filters.min()) - weight_zero >= -128 and int(filters.max()) - weight_zero <= 127
        self._weight_shift = weight_zero if fits_centered else 128 if filters.dtype == U8 else 0
        self._weight_zero = weight_zero - self._weight_shift
        self._input_sums: list[Local] = []

    def start(self, run: int, channels: Position) -> Totals:
        if self._weight_zero:
            self._input_sums = [self.nest.define(Number(0, I32), "input_sum", mutable=True) for _ in range(run)]
        zeros = Number(0, I32, LANES)
        return [[self.nest.define(zeros, "total", mutable=True) for _ in channels] for _ in range(run)]

    def steps(self, totals: Totals, taps: int) -> Iterator[DepthStep]:
        """Steps through the depth. A partial last word stays out of the loop."""
        in_loop = self.channels // (LANES * LANES) * LANES
        for first, count in depth_steps(self.nest, in_loop):
            yield DepthStep(first, count, totals)
        if in_loop < self.terms:
            yield DepthStep(ZERO + in_loop, self.terms - in_loop, totals)

    def inputs(self, pixel: Position, first_channel: Index, step: DepthStep) -> Sequence[Expression]:
        words = self._lanes(self._or_padding([*pixel, first_channel + step.first * LANES], step), step.count)
        if self.x.dtype == U8:
            return words
        return [self.nest.define(apply(Op.XOR, word, Number(_word_of(128), I32)), "word") for word in words]

    def weight(self, outer: Position, channel: Index, taps: Position, term: Index) -> Expression:
        return self.kernel.read_filters(self.planes, [channel, *taps, term], I32)

    @cached_property
    def planes(self) -> Sequence[Buffer]:
        return self.kernel.planes((self.weights, self.op.prim, self._weight_shift), self._filter_words)

    def add(self, total: Local, x: Expression, weight: Expression) -> None:
        self.nest.assign(total, apply(Op.DOT_BYTES, x, weight, total))

    def note(self, pixel: int, x: Expression, term: Index) -> None:
        if self._weight_zero:
            ones = Number(_word_of(1, min(LANES, self.channels - term.high * LANES)), I32)
            self.nest.assign(self._input_sums[pixel], apply(Op.DOT_BYTES, x, ones, self._input_sums[pixel]))

    def end(self, totals: Totals, outer: Position, channels: Position) -> None:
        offsets = [self.nest.define(self.bias(channel), "offset", mutable=True) for channel in channels]
        if self._x_zero:
            self._add_filter_sums(offsets, outer, channels)
        for pixel, own in enumerate(totals):
            for total, offset in zip(own, offsets, strict=True):
                self.nest.assign(total, apply(Op.ADD, total, offset))
                if self._weight_zero:
                    lost = apply(Op.MULTIPLY, self._input_sums[pixel], Number(-self._weight_zero, I32))
                    self.nest.assign(total, apply(Op.ADD, total, Pack((lost,) * LANES, I32)))

    def _add_filter_sums(self, offsets: Sequence[Local], outer: Position, channels: Position) -> None:
        """Adds the input zero point's correction by window row, since rows outside the input are not summed."""
        table = self.kernel.planes((self.weights, self.op.prim, self.op.attrs["zeros"], self.x.dtype), self._row_sums)
        rows: AbstractContextManager[tuple[list[Index], list[Index]]] = nullcontext(([], []))
        if self.op.prim is ops.conv:
            rows = window_taps(self.nest, self.op.attrs["window"], outer[1:], self.x.static_shape[1:-2])
        with rows as (taps, _):
            for offset, channel in zip(offsets, channels, strict=True):
                sums = self.kernel.read_filters(table, [channel, *taps, ZERO], I32)
                self.nest.assign(offset, apply(Op.ADD, offset, sums))

    def _filter_words(self) -> Array:
        padded = np.zeros((*self._filters.shape[:-1], self.terms * LANES), U8)
        padded[..., : self.channels] = self._filters.view(U8) - np.uint8(self._weight_shift % 256)
        return padded.view(I32)

    def _row_sums(self) -> Array:
        axes = (-2, -1) if self.op.prim is ops.conv else (-1,)
        count = np.prod([self._filters.shape[axis] for axis in axes])
        sums = self._filters.sum(axes, np.int64) - count * self.op.attrs["zeros"][1]
        return np.asarray(sums[..., None] * -self._x_zero).astype(I32)

    def _padding(self) -> Number:
        return Number(_word_of(self.op.attrs["zeros"][0]), I32, LANES)

    def _read(self, position: Position, step: DepthStep) -> Expression:
        """Reads the step's words, in one load if the bytes are contiguous in a buffer."""
        *pixel, channel = position
        length = min(step.count * LANES, self.channels - step.first.low * LANES)
        place, last = self.kernel.stored(self.x, position), self.kernel.stored(self.x, [*pixel, channel + length - 1])
        if place and last and not place[0].is_image and (place[0].packing or length % LANES == 0):
            first = locate(*place)
            if divmod(first.index, LANES)[1] == ZERO and locate(*last).index == first.index + length - 1:
                loaded = self.nest.touch(replace(first, lanes=step.count * LANES))
                return self.nest.define(Apply(Op.LOAD_WORDS, (loaded,), I32, LANES), "words")
        texels = [self.kernel.read_texel(self.x, [*pixel, channel + n * LANES], I32) for n in range(step.count)]
        words: list[Expression] = [Apply(Op.WORD_OF_LANES, (texel,), I32) for texel in texels]
        return self.nest.define(Pack((*words, *[Number(0, I32)] * (LANES - step.count)), I32), "words")


def sums_for(kernel: KernelBuilder, op: Value) -> Sums:
    if takes_words(op):
        return WordSums(kernel, op)
    # A depthwise layer is memory-bound, and a product of two activations, such as attention scores, needs precision.
    if kernel.storage.half_arithmetic and not is_depthwise(op) and kernel.is_in_halves(op.operands[0]):
        sums = HalfSums(kernel, op)
        if sums.planes and sums.planes[0].stored_dtype == F16:
            return sums
    return Sums(kernel, op)
