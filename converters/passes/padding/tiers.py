"""Makes the work follow the sizes, although every kernel has static shapes.

The part of a graph that depends on a dimension is built several times, each with half the capacity of the one before.
A conditional runs the smallest *tier* that fits the run's sizes. The tiers share their weights and their workspace.
"""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Literal

from converters.ir import Value, ops
from converters.ir.graph import in_order
from converters.ir.symbols import Ranges, most_of
from converters.ir.types import TupleType, ceil_divide
from converters.passes.padding.padder import Padder, fitted, open_names

Tier = Mapping[str, int]  # The capacity of each of its dimensions.
Tiering = Literal["branches", "entries"] | None  # A target without conditionals makes each tier an entry point.

_LEAST_WORK = 1 << 22  # Multiply-adds or elements. Below it, less work would not pay for more code.
_LEAST_SAVING = 0.75  # A tier has at most this share of the work of the one above.
_MOST_TIERS = 6  # Per dimension, and twice as many in all. Each tier takes as long to compile as the whole graph.


@dataclass(frozen=True)
class TieredSegment:
    """A set of ops that share their tiers: those shaped by the inputs' sizes, or by one data-dependent size."""

    ops: Sequence[Value]
    tiers: Sequence[Tier]  # Sorted by work. The last fits every size.


def with_capacities(ranges: Ranges, tier: Tier) -> Ranges:
    return {name: (least, tier.get(name, most)) for name, (least, most) in ranges.items()}


def _work(some_ops: Sequence[Value], ranges: Ranges) -> int:
    """Estimates the ops' work at their capacities. Loops are left out, since their work already follows the sizes."""
    sizes = (op.size if (products := ops.multiply_adds(op)) is None else products for op in some_ops if op.operands)
    return sum(most_of(size, ranges) for size in sizes)


def _tiers(some_ops: Sequence[Value], names: Sequence[str], ranges: Ranges) -> list[Tier]:
    def work(tier: Tier) -> int:
        return _work(some_ops, with_capacities(ranges, tier))

    steps = {name: [ranges[name][1]] for name in names}
    for name, own in steps.items():
        while len(own) < _MOST_TIERS and own[-1] > (half := ceil_divide(own[-1], 2)) >= ranges[name][0]:
            if work({name: own[-1]}) < _LEAST_WORK or work({name: half}) > _LEAST_SAVING * work({name: own[-1]}):
                break
            own.append(half)
    while math.prod(map(len, steps.values())) > 2 * _MOST_TIERS:
        longest = max(steps, key=lambda name: len(steps[name]))
        steps[longest] = steps[longest][::2]
    return sorted((dict(zip(steps, sizes, strict=True)) for sizes in itertools.product(*steps.values())), key=work)


def segments_of(
    roots: Sequence[Value], counts: Mapping[str, Value], given: Sequence[str], ranges: Ranges
) -> list[TieredSegment]:
    """Splits the ops into segments. `counts` has the sizes `given` as inputs, then the data-dependent ones in order.

    The first segment has the ops that no size affects.
    """
    all_ops = [op for op in in_order([*counts.values(), *roots]) if op.operands or open_names(op)]
    mentioned = {op: open_names(op) for op in all_ops}
    owners: list[Sequence[str]] = [[], given]
    for name in (name for name in counts if name not in given):
        if len(_tiers([op for op in all_ops if name in mentioned[op]], [name], ranges)) > 1:
            owners.append([name])
    segment_of_name = {name: number for number, names in enumerate(owners) for name in names}
    segment_of: dict[Value, int] = {}
    for op in all_ops:
        by_names = (segment_of_name.get(name, segment_of.get(counts[name], 0)) for name in mentioned[op])
        segment_of[op] = max([0, *by_names, *(segment_of.get(x, 0) for x in op.operands)])
    members = [[op for op in all_ops if segment_of[op] == number] for number in range(len(owners))]
    return [TieredSegment(own, _tiers(own, names, ranges)) for own, names in zip(members, owners, strict=True)]


def pad_in_tiers(
    pad: Padder, segments: Sequence[TieredSegment], roots: Sequence[Value], counts: Mapping[str, Value]
) -> None:
    """Builds each segment in its tiers, and leaves the roots and the counts in `pad` at their full capacities."""
    for number, segment in enumerate(segments):
        needed = {
            *roots,
            *counts.values(),
            *(x for later in segments[number + 1 :] for op in later.ops for x in op.operands),
        }
        results = [
            op for op in segment.ops if op in needed and op not in pad.padded and not isinstance(op.type, TupleType)
        ]
        if len(segment.tiers) > 1 and results:
            pad.padded |= zip(results, _least_tier(pad, segment.tiers, results, counts), strict=True)
        for op in results:
            pad(op)


def _least_tier(
    pad: Padder, tiers: Sequence[Tier], results: Sequence[Value], counts: Mapping[str, Value]
) -> list[Value]:
    def holds(tier: Tier) -> Value:
        return reduce(operator.and_, (pad(counts[name]) <= capacity for name, capacity in tier.items()))

    if len(tiers) == 1:
        inner = Padder(with_capacities(pad.ranges, tiers[0]), counts, pad)
        return [fitted(inner(op), pad.capacities(op.shape)) for op in results]
    lower, upper = tiers[: len(tiers) // 2], tiers[len(tiers) // 2 :]
    branches = (partial(_least_tier, pad, half, results, counts) for half in (lower, upper))
    return ops.conditional(reduce(operator.or_, map(holds, lower)), *branches)
