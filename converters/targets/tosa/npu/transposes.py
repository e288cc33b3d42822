"""Splits each transpose into the cheapest series of transposes of rank 3, which is all that an NPU has."""

import heapq
import itertools
import math
from collections.abc import Iterator, Mapping
from functools import cache

from converters.ir import Graph, StaticShape, Value, ops
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import rounded_up
from converters.passes.permutations import HIGHEST_RANK, Step, as_transpose, composed, factors_of

_LONG_AXIS = 128  # From this length on, an axis is also tried as two.
_CYCLES_TO_START, CYCLES_TO_COPY = 600, 0.4


def _cycles(shape: StaticShape, perm: StaticShape) -> float:
    """Fits Vela's estimates for a U85-256. It writes 16 channels at a time, and is slow between very unlike shapes."""
    result = [shape[axis] for axis in perm]
    mismatch = math.prod(max(shape[axis], result[axis]) / shape[axis] for axis in (0, 1)) if perm[0] else 0
    per_element = max(rounded_up(result[2], 16) / result[2] / 2, shape[2] / result[2] / 20, mismatch / 60)
    return _CYCLES_TO_START + math.prod(shape) * per_element


def _moves(order: StaticShape, sizes: StaticShape) -> Iterator[tuple[StaticShape, Step]]:
    for first, second in itertools.combinations(range(len(order)), 2):
        blocks = order[:first], order[first:second], order[second:]
        shape = tuple(math.prod(sizes[axis] for axis in block) for block in blocks)
        for perm in itertools.islice(itertools.permutations(range(3)), 1, None) if first else [(0, 2, 1)]:
            yield tuple(axis for block in perm for axis in blocks[block]), (shape, perm)


def _with_long_axes_split(shape: StaticShape, perm: StaticShape) -> tuple[StaticShape, StaticShape]:
    for axis in sorted(
        sorted(range(len(shape)), key=lambda axis: -shape[axis])[: max(5 - len(shape), 0)], reverse=True
    ):
        inner = max(n for n in range(1, math.isqrt(shape[axis]) + 1) if shape[axis] % n == 0)
        if shape[axis] >= _LONG_AXIS and inner > 1:
            shape = (*shape[:axis], inner, shape[axis] // inner, *shape[axis + 1 :])
            perm = tuple(new for old in perm for new in ((old, old + 1) if old == axis else (old + (old > axis),)))
    return shape, perm


@cache
def cheapest_steps(shape: StaticShape, perm: StaticShape) -> tuple[float, tuple[Step, ...]]:
    """Returns the estimated cycles and the steps, by Dijkstra's search over the orders of the axes."""
    shape, perm = _with_long_axes_split(shape, perm)
    queue: list[tuple[float, StaticShape, tuple[Step, ...]]] = [(0, tuple(range(len(shape))), ())]
    done = set()
    while (best := heapq.heappop(queue))[1] != perm:
        cycles, order, steps = best
        if order not in done:
            done.add(order)
            for following, step in _moves(order, shape):
                heapq.heappush(queue, (cycles + _cycles(*step), following, (*steps, step)))
    return best[0], best[2]


def _from_own_shape(x: Value, wanted: Step) -> Iterator[tuple[float, Value, tuple[Step, ...]]]:
    """Yields the plans that start with a transpose of `x` in the shape that it has."""
    shape = (1, 1, 1, *x.static_shape)[-3:]
    for perm in itertools.permutations(range(3)) if x.rank > 1 and math.prod(shape) == x.size else ():
        own = [*range(x.rank - 3), *(axis + x.rank - 3 for axis in perm)][-x.rank :]
        rest = composed([(tuple(shape[axis] for axis in perm), ops.inverse(perm)), wanted])
        if min(own) >= 0 and (first := x.transpose(own)).prim is ops.transpose and rest and len(rest) <= HIGHEST_RANK:
            cycles, steps = cheapest_steps(*as_transpose(rest))
            yield cycles + _cycles(shape, perm), first, steps


def split_transposes(graph: Graph) -> Graph:
    """Before and after:

    transpose(%0: [4,7,4,336], perm=[0,2,1,3])    →    %1 = transpose(%0 as [28,4,336], perm=[1,0,2])
                                                       %2 = transpose(%1 as [4,4,2352], perm=[1,0,2])
    """

    def split(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is not ops.transpose or op.size == 0 or len(factors := factors_of([op]) or []) > HIGHEST_RANK:
            return None
        source = op.operands[0].operands[0] if op.operands[0].prim is ops.reshape else op.operands[0]
        x, (cycles, steps) = new[source], cheapest_steps(*(wanted := as_transpose(factors)))
        if not graph.has_one_use(source):  # Vela copies a tensor whose readers see it in different shapes.
            plans = [(cycles + x.static_size * CYCLES_TO_COPY, x, steps), *_from_own_shape(x, wanted)]
            _, x, steps = min(plans, key=lambda plan: plan[0])
        for shape, perm in steps:
            x = x.reshape(shape).transpose(perm)
        return x.reshape(op.shape)

    return rewrite_graph(graph, split)
