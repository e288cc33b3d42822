"""Convolutions and matrix products. A work item computes a tile: a few texels of channels, of a run of pixels or rows.

Each weight is then read once for the whole run, and in a window the pixels share their inputs too. A matrix product
is a convolution whose window is one pixel.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from converters.ir import Value, ops
from converters.ir.types import ceil_divide, is_float
from converters.loops.elements import window_taps
from converters.loops.expressions import Choose, Expression, Lane, Local
from converters.loops.index import ZERO, Index, Position
from converters.loops.statements import Axis
from converters.targets.adreno.kernel import Kernel
from converters.targets.adreno.schedules.sums import DepthStep, Sums, Totals, sums_for
from converters.targets.adreno.schedules.tiles import Tile, Work, best_tile
from converters.targets.adreno.storage import LANES, is_depthwise

_MOST_UNROLLED_TAPS = 7
_SHORT_SUM, _WORTH_WRITING_OUT = 64, 4096  # Terms of one output, and outputs.
_ITEMS_SIDE_BY_SIDE = 8  # A wave covers this many tiles of the same pixels, so both operands hit the cache.


@dataclass(frozen=True)
class _Place:
    """Where a work item's tile lies."""

    outer: Position  # On every axis but the last two.
    first: Index  # Its first pixel. The last run of a line is moved back until it fits,
    first_own: Index  # and stores only from here on.
    channels: Position  # The first of each texel.


def _work_of(op: Value, sums: Sums) -> Work:
    *lines, width, channels = op.static_shape
    window = op.attrs["window"] if op.prim is ops.conv else ops.Window.plain((1,))
    return Work(
        lines=math.prod(lines),
        width=width,
        texels=ceil_divide(channels, LANES),
        sharing=ceil_divide(channels // op.attrs.get("groups", 1), LANES),
        taps=window.sizes[-1] if window.sizes[-1] <= _MOST_UNROLLED_TAPS else 1,
        stride=window.strides[-1],
        gap=window.dilations[-1],
        terms=min(sums.terms, LANES),
        costs=sums.costs,
    )


@contextmanager
def _places(kernel: Kernel, op: Value, work: Work, tile: Tile) -> Iterator[_Place]:
    columns = work.texels // tile.texels
    across = max(count for count in range(1, _ITEMS_SIDE_BY_SIDE + 1) if columns % count == 0)
    shape = (columns // across, *op.static_shape[:-2], ceil_divide(work.width, tile.run), across)
    with kernel.work_items(shape) as (band, *outer, block, column):
        texel = (band * across + column) * tile.texels
        first = kernel.at_most(block * tile.run, work.width - tile.run, "first")
        yield _Place(outer, first, block * tile.run, [(texel + number) * LANES for number in range(tile.texels)])


@contextmanager
def _taps(kernel: Kernel, op: Value, work: Work, place: _Place) -> Iterator[tuple[Position, Position]]:
    """Loops over the taps that are not written out. Gives them, and the first input pixel of the run."""
    if op.prim is ops.matmul:
        yield [], [*place.outer, place.first]
        return
    window: ops.Window = op.attrs["window"]
    with (
        window_taps(kernel.nest, window, place.outer[1:], op.operands[0].static_shape[1:-2]) as (taps, rows),
        kernel.nest.loop(Axis.REDUCTION, window.sizes[-1] // work.taps, "k") as column,
    ):
        left = place.first * work.stride + column * work.gap - window.pads[-1][0]
        yield [*taps, column], [place.outer[0], *rows, left]


def _shifted(position: Position, by: int) -> Position:
    """Along the last axis, if it has any."""
    return [*position[:-1], *(last + by for last in position[-1:])]


def _add_terms(sums: Sums, work: Work, place: _Place, taps: Position, pixel: Position, step: DepthStep) -> None:
    op, run = sums.op, len(step.totals)
    per_group = op.static_shape[-1] // op.attrs.get("groups", 1)
    first_channel = place.channels[0] if is_depthwise(op) else place.channels[0] // per_group * sums.channels
    inputs: dict[int, Sequence[Expression]] = {}
    for tap in range(work.taps):
        for column in (column for column in work.columns(run, tap) if column not in inputs):
            inputs[column] = sums.inputs(_shifted(pixel, column), first_channel, step)
        for lane in range(step.count):
            term = step.first + lane
            weights = [sums.weight(place.outer, channel, _shifted(taps, tap), term) for channel in place.channels]
            for number, column in enumerate(work.columns(run, tap)):
                sums.note(number, inputs[column][lane], term)
                for total, weight in zip(step.totals[number], weights, strict=True):
                    sums.add(total, inputs[column][lane], weight)


def _finish(kernel: Kernel, op: Value, place: _Place, totals: Totals) -> None:
    """In a loop, so that the fused ops are written once. Choosing by comparison keeps the totals in registers.

    After a short sum of floats that choice would cost about as much as the sum, so then each texel is written out.
    Requantization is so long that the choice doesn't count, and written out it would spill.
    """
    nest, texels = kernel.nest, len(place.channels)
    in_order: Sequence[Local] = [total for own in totals for total in own]

    def finish_texel(number: Index, total: Expression) -> None:
        pixel, texel = divmod(number, texels)
        with nest.within((place.first + pixel - place.first_own, range(len(totals)))):
            position = [*place.outer, place.first + pixel, place.channels[0] + texel * LANES]
            kernel.finish(position, lambda lane, _: Lane(total, lane, op.dtype))

    is_short = is_float(op.dtype) and (ops.multiply_adds(op) or 0) // op.size <= _SHORT_SUM
    if is_short and op.size >= _WORTH_WRITING_OUT:
        for number, total in enumerate(in_order):
            finish_texel(ZERO + number, total)
        return
    with nest.loop(Axis.PARALLEL, len(in_order), "p") as chosen:
        finish_texel(chosen, nest.define(Choose(chosen, tuple(in_order))))


def product(kernel: Kernel, op: Value) -> None:
    sums = sums_for(kernel, op)
    work = _work_of(op, sums)
    tile = best_tile(work, kernel.device)
    with _places(kernel, op, work, tile) as place:
        totals = sums.start(tile.run, place.channels)
        with _taps(kernel, op, work, place) as (taps, pixel):
            for step in sums.steps(totals, work.taps):
                _add_terms(sums, work, place, taps, pixel, step)
        sums.end(totals, place.outer, place.channels)
        _finish(kernel, op, place, totals)
