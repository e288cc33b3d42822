"""Convolutions and matrix products. A work item computes four channels of up to eight neighbouring pixels or rows.

Each weight is then read once for all of them, and in a window the pixels share their inputs too: seven pixels of a
3×3 convolution read 9 + 12 texels for 336 multiply-adds.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from converters.ir import DType, Value, ops
from converters.ir.types import F32, I32, ceil_divide, is_float
from converters.loops.elements import window_taps
from converters.loops.expressions import (
    Choose,
    Expression,
    Lane,
    Local,
    Number,
    apply,
)
from converters.loops.index import ZERO, Index, Position, always_within
from converters.loops.nest import Nest
from converters.loops.operations import Op
from converters.loops.statements import Axis
from converters.targets.adreno.kernel import Kernel
from converters.targets.adreno.storage import LANES

MOST_ACCUMULATORS = 8  # More would spill out of Adreno's registers.
_MOST_UNROLLED_TAPS = 7
_SHORT_SUM, _WORTH_WRITING_OUT = 64, 4096  # Terms of one output, and outputs.
_TEXELS_SIDE_BY_SIDE = 8  # A wave covers this many output texels of several pixels, so both operands hit the cache.


def is_depthwise(op: Value) -> bool:
    return bool(op.attrs["groups"] == op.shape[-1] > 1 and op.operands[1].shape[-1] == 1)


def _best_run(width: int, reads: Callable[[int], int]) -> int:
    """How many pixels a work item takes, so that a whole row costs the fewest reads."""
    return min(range(1, min(width, MOST_ACCUMULATORS) + 1), key=lambda run: ceil_divide(width, run) * reads(run))


@dataclass
class _Tile:
    """What one work item computes."""

    kernel: Kernel
    op: Value
    outer: Position  # On every axis but the last two.
    first: Index  # The first pixel.
    channel: Index

    @property
    def dtype(self) -> DType:
        return F32 if is_float(self.op.dtype) else I32

    def operand(self, number: int, position: Position, axis: int = -1) -> Expression:
        """A texel, less its zero point."""
        texel = self.kernel.read_texel(self.op.operands[number], position, self.dtype, axis)
        if zero := self.op.attrs["zeros"][number]:
            texel = apply(Op.SUBTRACT, texel, Number(zero, I32))
        return texel if isinstance(texel, Local) else self.kernel.nest.define(texel)

    def pixel(self, position: Position) -> Expression:
        """A texel of the input, or zeros beyond its width."""
        nest, span = self.kernel.nest, (position[-2], range(self.op.operands[0].static_shape[-2]))
        if always_within(span):
            return self.operand(0, position)
        texel = nest.define(self.zeros(), "edge", mutable=True)
        if position[-2].high >= 0 and position[-2].low < span[1].stop:
            with nest.within(span):
                nest.assign(texel, self.operand(0, position))
        return texel

    def zeros(self) -> Expression:
        return Number(0, self.dtype, LANES)

    def totals(self, run: int, start: Expression) -> list[Local]:
        return [self.kernel.nest.define(start, "total", mutable=True) for _ in range(run)]

    def add_products(self, totals: Sequence[Local], inputs: Sequence[Expression], weight: Expression) -> None:
        for total, x in zip(totals, inputs, strict=True):
            self.kernel.nest.assign(total, apply(Op.MULTIPLY_ADD, x, weight, total))

    def lanes(self, texels: Sequence[Expression], lane: int) -> list[Expression]:
        return [Lane(texel, ZERO + lane, self.dtype) for texel in texels]

    def finish(self, totals: Sequence[Local]) -> None:
        """In a loop, so that the fused ops are written once. Choosing by comparison keeps the totals in registers.

        After a short sum that choice would cost about as much as the sum, so then each pixel is written out.
        """
        nest, terms = self.kernel.nest, (ops.multiply_adds(self.op) or 0) // self.op.size
        if terms <= _SHORT_SUM and self.op.size >= _WORTH_WRITING_OUT:
            for number, total in enumerate(totals):
                self._finish_pixel(self.first + number, total)
            return
        with nest.loop(Axis.PARALLEL, len(totals), "p") as pixel:
            self._finish_pixel(self.first + pixel, nest.define(Choose(pixel, tuple(totals))))

    def _finish_pixel(self, pixel: Index, total: Local) -> None:
        with self.kernel.nest.within((pixel, range(self.op.shape[-2]))):
            position = [*self.outer, pixel, self.channel]
            self.kernel.finish(position, lambda lane, _: Lane(total, lane, self.op.dtype))


@contextmanager
def _tiles(kernel: Kernel, op: Value, run: int) -> Iterator[_Tile]:
    texels = ceil_divide(op.static_shape[-1], LANES)
    across = max(count for count in range(1, _TEXELS_SIDE_BY_SIDE + 1) if texels % count == 0)
    shape = (texels // across, *op.static_shape[:-2], ceil_divide(op.static_shape[-2], run), across)
    with kernel.work_items(shape) as (band, *outer, block, texel):
        yield _Tile(kernel, op, outer, block * run, (band * across + texel) * LANES)


def _depth_steps(nest: Nest, depth: int) -> Iterator[tuple[Index, int]]:
    """Goes through the input channels a texel at a time. Gives the first of each, and how many it has."""
    if depth >= LANES:
        with nest.loop(Axis.REDUCTION, depth // LANES, "c") as texel:
            yield texel * LANES, LANES
    if depth % LANES:
        yield ZERO + (depth - depth % LANES), depth % LANES


def matrix_product(kernel: Kernel, op: Value) -> None:
    a, b = op.operands
    run = _best_run(op.static_shape[-2], lambda run: run + LANES)
    with _tiles(kernel, op, run) as tile:
        totals = tile.totals(run, tile.zeros())
        for k, count in _depth_steps(kernel.nest, a.static_shape[-1]):
            rows = [tile.pixel([*tile.outer, tile.first + row, k]) for row in range(run)]
            for lane in range(count):
                weight = tile.operand(1, [*tile.outer[: b.rank - 2], k + lane, tile.channel])
                tile.add_products(totals, tile.lanes(rows, lane), weight)
        tile.finish(totals)


def convolution(kernel: Kernel, op: Value) -> None:
    (x, filters, bias), nest = op.operands, kernel.nest
    window: ops.Window = op.attrs["window"]
    size, stride, gap, depth = window.sizes[-1], window.strides[-1], window.dilations[-1], filters.static_shape[-1]
    unrolled = size if size <= _MOST_UNROLLED_TAPS else 1

    def offsets(run: int, taps: Sequence[int] = range(unrolled)) -> list[int]:
        return [pixel * stride + tap * gap for tap in taps for pixel in range(run)]

    run = _best_run(op.static_shape[-2], lambda run: len(set(offsets(run))) + unrolled * min(depth, LANES))
    with _tiles(kernel, op, run) as tile:
        totals = tile.totals(run, kernel.read_texel(bias, [tile.channel], tile.dtype))
        first_input = (
            tile.channel if is_depthwise(op) else tile.channel // (op.static_shape[-1] // op.attrs["groups"]) * depth
        )
        with (
            window_taps(nest, window, tile.outer[1:], x.static_shape[1:-2]) as (taps, places),
            nest.loop(Axis.REDUCTION, size // unrolled, "k") as column,
        ):
            left = tile.first * stride + column * gap - window.pads[-1][0]
            for channel, count in _depth_steps(nest, depth):
                pixels = {
                    offset: tile.pixel([tile.outer[0], *places, left + offset, first_input + channel])
                    for offset in sorted(set(offsets(run)))
                }
                for lane in range(count):
                    for tap in range(unrolled):
                        weight = tile.operand(1, [tile.channel, *taps, column + tap, channel + lane], axis=0)
                        seen = [pixels[offset] for offset in offsets(run, [tap])]
                        tile.add_products(totals, seen if is_depthwise(op) else tile.lanes(seen, lane), weight)
        tile.finish(totals)
