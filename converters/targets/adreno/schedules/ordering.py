"""Schedules the order-dependent ops: sorts, prefix scans and scatters."""

import math

from converters.ir import Value, ops
from converters.ir.types import BOOL, F32, I32, ceil_log2, is_float
from converters.loops.elements import accumulate, start_total
from converters.loops.expressions import (
    Expression,
    Number,
    apply,
    dtype_of,
)
from converters.loops.index import ZERO, Index, Position, flatten
from converters.loops.operations import Op
from converters.loops.scatter import scatter_column
from converters.loops.statements import Axis
from converters.targets.adreno.kernel import KernelBuilder
from converters.targets.adreno.schedules.team import Team, teams

_BUSY_DEVICE = 4096  # The work items that fill the device.
_WAVES = 4  # Rows are often few and long, as in top-k over a vocabulary.


def _at(team: Team, axis: int, index: Index) -> Position:
    return [*team.row[:axis], index, *team.row[axis + 1 :]]


def prefix_totals(kernel: KernelBuilder, op: Value) -> None:
    """Scans a row: each member reduces a segment, the team scans those totals, and each member scans its segment."""
    (x,), nest, kind, axis = op.operands, kernel.nest, op.attrs["kind"], op.attrs["axis"]
    length = x.static_shape[axis]
    with teams(kernel, ops.replaced(x.static_shape, axis, 1), length, _WAVES) as team:
        total, first, end = start_total(nest, kind, op.dtype), None, None
        if team.most > 1:
            stretch = nest.define(apply(Op.DIVIDE, team.size + (length - 1), team.size), "stretch")
            first = nest.define(apply(Op.MULTIPLY, team.member, stretch), "first")
            end = nest.define(apply(Op.MINIMUM, apply(Op.ADD, first, stretch), ZERO + length), "end")
            own = start_total(nest, kind, op.dtype)
            with nest.loop(Axis.REDUCTION, length, "j", first, end) as index:
                accumulate(nest, own, kind, kernel.read(x, _at(team, axis, index)))
            board = team.board(own)
            with team.rounds(team.size) as number:
                earlier = team.member - nest.index(apply(Op.SHIFT_LEFT, ZERO + 1, number), team.most, "distance")
                with nest.within((earlier, range(team.most))):
                    accumulate(nest, own, kind, nest.element(board, earlier))
                team.wait()
                nest.assign(nest.element(board, team.member, written=True), own)
                team.wait()
            with nest.within((team.member, range(1, team.most))):
                nest.assign(total, nest.element(board, team.member - 1))
        with nest.loop(Axis.SEQUENTIAL, length, "j", first, end) as index:
            accumulate(nest, total, kind, kernel.read(x, _at(team, axis, index)))
            kernel.finish_one(_at(team, axis, index), total)


def scatter(kernel: KernelBuilder, op: Value) -> None:
    """Splits the rows among owners. Each owner reads every index, so there are only enough to fill the device."""
    owners = max(min(op.static_shape[0], _BUSY_DEVICE // op.static_shape[1]), 1)
    with kernel.work_items((owners, op.static_shape[1])) as (owner, column):
        scatter_column(kernel, op, column, owner, owners)


def _is_larger(a: Expression, b: Expression) -> Expression:
    return apply(Op.LARGER if is_float(dtype_of(a)) else Op.GREATER, a, b)


def sort(kernel: KernelBuilder, op: Value) -> None:
    """Sorts with the bitonic network of `ops.sorting_network`, in local memory if the row fits there."""
    (x,), nest, axis = op.operands, kernel.nest, op.attrs["axis"]
    length, rows = x.static_shape[axis], ops.replaced(x.static_shape, axis, 1)
    key_type, pairs = F32 if is_float(x.dtype) else x.dtype, max(1 << ceil_log2(length) >> 1, 1)
    with teams(kernel, rows, length, _WAVES) as team:
        is_local = team.most > 1 and length * (key_type.itemsize + 4) <= kernel.device.local_memory_bytes // 2
        start, size = (ZERO, length) if is_local else (flatten(team.row, rows) * length, math.prod(x.static_shape))
        keys = kernel.scratch("keys", key_type, size, "local" if is_local else "workspace")
        order = kernel.scratch("order", I32, size, keys.space)
        with team.share(Axis.PARALLEL, length) as index:
            key = kernel.read(x, _at(team, axis, index))
            nest.assign(nest.element(keys, start + index, written=True), key)
            nest.assign(nest.element(order, start + index, written=True), index)
        team.wait()
        with (
            team.rounds(ZERO + length, "merge") as merge,
            nest.loop(Axis.SEQUENTIAL, ceil_log2(length) + 1, "r", stop=merge + 1) as r,
        ):
            with team.share(Axis.PARALLEL, pairs) as pair:
                low = nest.index(apply(Op.BITONIC_LOW, pair, merge - r), 2 * pairs, "low")
                high = nest.index(apply(Op.BITONIC_HIGH, low, merge, r), 2 * pairs + 1, "high")
                with nest.within((high, range(length))):
                    places = [nest.element(b, start + i, written=True) for b in (keys, order) for i in (low, high)]
                    a, b, a_from, b_from = (nest.define(place) for place in places)
                    ahead, behind = _is_larger(a, b), _is_larger(b, a)
                    ahead, behind = (behind, ahead) if op.attrs["descending"] else (ahead, behind)
                    by_origin = apply(Op.SELECT, behind, Number(False, BOOL), apply(Op.GREATER, a_from, b_from))
                    swaps = nest.define(apply(Op.OR, ahead, by_origin), "swaps")
                    for place, own, other in zip(places, (a, b, a_from, b_from), (b, a, b_from, a_from), strict=True):
                        nest.assign(place, apply(Op.SELECT, swaps, other, own))
            team.wait()
        with team.share(Axis.PARALLEL, op.shape[axis]) as index:
            kernel.finish_one(_at(team, axis, index), nest.define(nest.element(order, start + index)))
