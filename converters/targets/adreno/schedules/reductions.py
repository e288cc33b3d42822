"""Pools, reductions, softmax and layer normalization."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from converters.ir import Shape, Value, ops
from converters.loops.elements import accumulate, start_total, window_taps
from converters.loops.index import Position
from converters.loops.nest import apply
from converters.loops.nodes import Expression, Number
from converters.loops.texels import LANES
from converters.targets.adreno.kernel import Kernel, texel_count
from converters.targets.adreno.schedules.team import Team, teams

# Takes a lane, and the element in it.
Term = Callable[[int, Expression], Expression]


def pool(kernel: Kernel, op: Value) -> None:
    (x,), nest, kind = op.operands, kernel.nest, op.attrs["kind"]
    with kernel.work_items(texel_count(op.shape)) as (batch, *space, texel):
        totals = [start_total(nest, kind, op.dtype) for _ in range(min(LANES, op.shape[-1]))]
        with window_taps(nest, op.attrs["window"], space, x.shape[1:-1]) as (_, places):
            for lane, position in kernel.lanes(x.shape, [batch, *places, texel * LANES]):
                accumulate(nest, totals[lane], kind, kernel.read(x, position))
        kernel.finish([batch, *space, texel * LANES], lambda lane, _: totals[lane])


@dataclass
class _Row:
    """The elements of `x` that differ only along `axes`. If the last axis is not one, four such rows side by side."""

    kernel: Kernel
    team: Team
    x: Value
    axes: Shape

    @property
    def start(self) -> Position:
        return [*self.team.row[:-1], self.team.row[-1] * LANES]

    @contextmanager
    def texels(self) -> Iterator[Position]:
        """This member's share."""
        extent = [size if axis in self.axes else 1 for axis, size in enumerate(texel_count(self.x.shape))]
        with self.team.share(math.prod(extent)) as number:
            *outer, texel = (a + b for a, b in zip(self.team.row, self.kernel.coordinates(number, extent), strict=True))
            yield [*outer, texel * LANES]

    def total(self, kind: ops.ReduceKind, term: Term = lambda _, x: x) -> list[Expression]:
        """For each lane, of its row."""
        nest, is_one_row = self.kernel.nest, self.x.rank - 1 in self.axes
        totals = [
            start_total(nest, kind, self.x.dtype) for _ in range(1 if is_one_row else min(LANES, self.x.shape[-1]))
        ]
        with self.texels() as first:
            for lane, position in self.kernel.lanes(self.x.shape, first):
                accumulate(nest, totals[lane % len(totals)], kind, term(lane, self.kernel.read(self.x, position)))
        self.team.combine(kind, totals)
        return [totals[lane % len(totals)] for lane in range(LANES)]

    def each(self, totals: list[Expression], formula: Callable[[Expression], Expression]) -> list[Expression]:
        results = {total: self.kernel.nest.define(formula(total)) for total in dict.fromkeys(totals)}
        return [results[total] for total in totals]

    def finish(self, term: Term) -> None:
        with self.texels() as first:
            nest = self.kernel.nest
            self.kernel.finish(first, lambda lane, at: nest.define(term(lane, self.kernel.read(self.x, at))))


@contextmanager
def _rows(kernel: Kernel, op: Value) -> Iterator[_Row]:
    x, axes = op.operands[0], op.attrs["axes"]
    rows = [1 if axis in axes else size for axis, size in enumerate(texel_count(x.shape))]
    with teams(kernel, rows, math.prod(texel_count(x.shape)) // math.prod(rows)) as team:
        yield _Row(kernel, team, x, axes)


def reduce(kernel: Kernel, op: Value) -> None:
    with _rows(kernel, op) as row:
        totals = row.total(op.attrs["kind"])
        with kernel.nest.within((row.team.member, range(1))):
            kernel.finish(row.start, lambda lane, _: totals[lane])


def softmax(kernel: Kernel, op: Value) -> None:
    with _rows(kernel, op) as row:
        peak = row.total("max")

        def weight(lane: int, x: Expression) -> Expression:
            return apply("exp", apply("subtract", x, peak[lane]))

        share = row.each(row.total("sum", weight), lambda total: apply("reciprocal", total))
        row.finish(lambda lane, x: apply("multiply", weight(lane, x), share[lane]))


def layer_norm(kernel: Kernel, op: Value) -> None:
    """Two passes, since the mean of squares less the squared mean cancels."""
    count, epsilon = (
        Number(n, op.dtype) for n in (math.prod(op.shape[i] for i in op.attrs["axes"]), op.attrs["epsilon"])
    )
    with _rows(kernel, op) as row:
        mean = row.each(row.total("sum"), lambda total: apply("divide", total, count))

        def square(lane: int, x: Expression) -> Expression:
            deviation = kernel.nest.define(apply("subtract", x, mean[lane]))
            return apply("multiply", deviation, deviation)

        scale = row.each(
            row.total("sum", square), lambda total: apply("rsqrt", apply("add", apply("divide", total, count), epsilon))
        )
        row.finish(lambda lane, x: apply("multiply", apply("subtract", x, mean[lane]), scale[lane]))
