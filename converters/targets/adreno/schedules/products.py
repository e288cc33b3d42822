"""Schedules convolutions and matmuls.

A work item computes a tile: a few texels of channels, for a run of pixels or rows. Each weight is then read once for
the whole run, and overlapping windows share their inputs. A matmul is a convolution with a one-pixel window.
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
from converters.targets.adreno.kernel import KernelBuilder
from converters.targets.adreno.schedules.sums import DepthStep, Sums, Totals, sums_for
from converters.targets.adreno.schedules.tiles import Tile, Work, best_tile
from converters.targets.adreno.storage import LANES, is_depthwise

_MOST_UNROLLED_TAPS = 7
_SHORT_SUM, _WORTH_WRITING_OUT = 64, 4096  # At most this many terms per output, and at least this many outputs.
_ITEMS_SIDE_BY_SIDE = 8  # A wave covers this many tiles of the same pixels, so both operands hit the cache.


@dataclass(frozen=True)
class _Place:
    """The position of a work item's tile."""

    outer: Position  # The position on every axis but the last two.
    first: Index  # The first pixel. The last run of a line is moved back until it fits.
    first_own: Index  # The first pixel to store, which skips that overlap.
    channels: Position  # The first channel of each texel.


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
def _places(kernel: KernelBuilder, op: Value, work: Work, tile: Tile) -> Iterator[_Place]:
    columns = work.texels // tile.texels
    across = max(count for count in range(1, _ITEMS_SIDE_BY_SIDE + 1) if columns % count == 0)
    shape = (columns // across, *op.static_shape[:-2], ceil_divide(work.width, tile.run), across)
    with kernel.work_items(shape) as (band, *outer, block, column):
        texel = (band * across + column) * tile.texels
        first = kernel.at_most(block * tile.run, work.width - tile.run, "first")
        yield _Place(outer, first, block * tile.run, [(texel + number) * LANES for number in range(tile.texels)])


@contextmanager
def _taps(kernel: KernelBuilder, op: Value, work: Work, place: _Place) -> Iterator[tuple[Position, Position]]:
    """Loops over the taps that are not unrolled. Yields them, and the run's first input pixel."""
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
    """Moves a position along its last axis, if it has any axes."""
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


def _finish(kernel: KernelBuilder, op: Value, place: _Place, totals: Totals) -> None:
    """Applies the fused ops to a tile and stores it.

    A loop does that, so that the fused ops are emitted once, and it selects by comparison to keep the totals in
    registers. After a short float sum the selection would cost about as much as the sum, so there the loop is unrolled.
    Requantization is long enough to hide the selection, and unrolled it would spill.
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


def product(kernel: KernelBuilder, op: Value) -> None:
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
