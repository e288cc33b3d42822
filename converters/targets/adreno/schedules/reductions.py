"""Schedules pools, reductions, softmax and the norms."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from converters.ir import DType, Value, ops
from converters.ir.types import F32, is_float
from converters.loops.elements import accumulate, start_total, window_taps
from converters.loops.expressions import Expression, Lane, Local, Number, Pack, apply
from converters.loops.index import ZERO, Index, Position, unflatten
from converters.loops.operations import Op
from converters.loops.statements import Axis
from converters.targets.adreno.kernel import KernelBuilder, texel_count
from converters.targets.adreno.schedules.team import Team, teams
from converters.targets.adreno.storage import LANES

# Maps a lane and its element to the term to reduce.
Term = Callable[[Index, Expression], Expression]


def _total_type(dtype: DType) -> DType:
    return F32 if is_float(dtype) else dtype


def _in_lane(total: Local, lane: Index) -> Local | Lane:
    """Returns a lane of a total. A scalar total serves all lanes."""
    return total if total.lanes == 1 else Lane(total, lane, total.dtype)


def pool(kernel: KernelBuilder, op: Value) -> None:
    (x,), nest, kind = op.operands, kernel.nest, op.attrs["kind"]
    with kernel.work_items(texel_count(op.static_shape)) as (batch, *space, texel):
        total = start_total(nest, kind, _total_type(op.dtype), min(LANES, op.static_shape[-1]))
        with (
            window_taps(nest, op.attrs["window"], space, x.static_shape[1:-1]) as (_, places),
            kernel.lanes(x.static_shape, [batch, *places, texel * LANES]) as (lane, position),
        ):
            accumulate(nest, _in_lane(total, lane), kind, kernel.read(x, position))
        kernel.finish([batch, *space, texel * LANES], lambda lane, _: _in_lane(total, lane))


@dataclass
class _Row:
    """The elements of `x` that differ only along `axes`. Unless those include the last axis, a texel has four rows."""

    kernel: KernelBuilder
    team: Team
    x: Value
    axes: Sequence[int]

    @property
    def start(self) -> Position:
        return [*self.team.row[:-1], self.team.row[-1] * LANES]

    @contextmanager
    def texels(self, kind: Axis) -> Iterator[Position]:
        """Loops over this team member's share of the row's texels."""
        extent = [size if axis in self.axes else 1 for axis, size in enumerate(texel_count(self.x.static_shape))]
        with self.team.share(kind, math.prod(extent)) as number:
            steps = zip(unflatten(number, extent), extent, strict=True)
            named = [at if at in (ZERO, number) else self.kernel.nest.index(at, size, "i") for at, size in steps]
            *outer, texel = (a + b for a, b in zip(self.team.row, named, strict=True))
            yield [*outer, texel * LANES]

    def total(self, kind: ops.ReduceKind, term: Term = lambda _, x: x) -> Local:
        """Reduces the row. The result has a lane for each row of the texel."""
        nest, is_one_row = self.kernel.nest, self.x.rank - 1 in self.axes
        total = start_total(
            nest, kind, _total_type(self.x.dtype), 1 if is_one_row else min(LANES, self.x.static_shape[-1])
        )
        with self.texels(Axis.REDUCTION) as first, self.kernel.lanes(self.x.static_shape, first) as (lane, position):
            accumulate(nest, _in_lane(total, lane), kind, term(lane, self.kernel.read(self.x, position)))
        self.team.combine(kind, total)
        return total

    def each(self, total: Local, formula: Callable[[Expression], Expression]) -> Local:
        results = tuple(formula(_in_lane(total, ZERO + lane)) for lane in range(total.lanes))
        return self.kernel.nest.define(results[0] if total.lanes == 1 else Pack(results, total.dtype))

    def finish(self, term: Term) -> None:
        with self.texels(Axis.PARALLEL) as first:
            nest = self.kernel.nest
            self.kernel.finish(first, lambda lane, at: nest.define(term(lane, self.kernel.read(self.x, at))))


@contextmanager
def _rows(kernel: KernelBuilder, op: Value) -> Iterator[_Row]:
    x, axes = op.operands[0], op.attrs["axes"]
    rows = [1 if axis in axes else size for axis, size in enumerate(texel_count(x.static_shape))]
    with teams(kernel, rows, math.prod(texel_count(x.static_shape)) // math.prod(rows)) as team:
        yield _Row(kernel, team, x, axes)


def reduce(kernel: KernelBuilder, op: Value) -> None:
    with _rows(kernel, op) as row:
        total = row.total(op.attrs["kind"])
        with kernel.nest.within((row.team.member, range(1))):
            kernel.finish(row.start, lambda lane, _: _in_lane(total, lane))


def softmax(kernel: KernelBuilder, op: Value) -> None:
    with _rows(kernel, op) as row:
        peak = row.total("max")

        def weight(lane: Index, x: Expression) -> Expression:
            return apply(Op.EXP, apply(Op.SUBTRACT, x, _in_lane(peak, lane)))

        share = row.each(row.total("sum", weight), lambda total: apply(Op.RECIPROCAL, total))
        row.finish(lambda lane, x: apply(Op.MULTIPLY, weight(lane, x), _in_lane(share, lane)))


def layer_norm(kernel: KernelBuilder, op: Value) -> None:
    """Computes the variance in a second pass, since E[x²] − E[x]² suffers from cancellation."""
    count = Number(math.prod(op.shape[axis] for axis in op.attrs["axes"]), op.dtype)
    epsilon = Number(op.attrs["epsilon"], op.dtype)
    with _rows(kernel, op) as row:
        mean = row.each(row.total("sum"), lambda total: apply(Op.DIVIDE, total, count))

        def deviation(lane: Index, x: Expression) -> Expression:
            return apply(Op.SUBTRACT, x, _in_lane(mean, lane))

        def square(lane: Index, x: Expression) -> Expression:
            named = kernel.nest.define(deviation(lane, x))
            return apply(Op.MULTIPLY, named, named)

        def inverse_deviation(squares: Expression) -> Expression:
            return apply(Op.RSQRT, apply(Op.ADD, apply(Op.DIVIDE, squares, count), epsilon))

        scale = row.each(row.total("sum", square), inverse_deviation)
        row.finish(lambda lane, x: apply(Op.MULTIPLY, deviation(lane, x), _in_lane(scale, lane)))


def rms_norm(kernel: KernelBuilder, op: Value) -> None:
    count = Number(math.prod(op.shape[axis] for axis in op.attrs["axes"]), op.dtype)
    epsilon = Number(op.attrs["epsilon"], op.dtype)

    def inverse_root(squares: Expression) -> Expression:
        return apply(Op.RSQRT, apply(Op.ADD, apply(Op.DIVIDE, squares, count), epsilon))

    with _rows(kernel, op) as row:
        scale = row.each(row.total("sum", lambda _, x: apply(Op.MULTIPLY, x, x)), inverse_root)
        row.finish(lambda lane, x: apply(Op.MULTIPLY, x, _in_lane(scale, lane)))
