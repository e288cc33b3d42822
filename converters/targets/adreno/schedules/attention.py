"""Schedules fused attention with an online softmax.

A work item takes a few queries through all keys, a block at a time, with their results in registers. It tracks each
query's largest score so far, and rescales its sums whenever that grows. So it needs no local memory and no barrier,
however many keys there are. The queries share each read of a key and of a value.
"""

import math
from collections.abc import Sequence
from itertools import chain, pairwise, product

from converters.ir import Value, parameter
from converters.ir.builder import building
from converters.ir.rewrite import inline
from converters.ir.types import F32, TensorType, ceil_divide
from converters.loops.elements import accumulate, start_total
from converters.loops.expressions import Choose, Expression, Lane, Local, Number, apply
from converters.loops.index import ZERO, Index, Position
from converters.loops.operations import Op
from converters.loops.statements import Axis
from converters.targets.adreno.devices import Device
from converters.targets.adreno.kernel import KernelBuilder
from converters.targets.adreno.schedules.sums import depth_steps
from converters.targets.adreno.storage import LANES

_KEYS_IN_A_BLOCK = 8
_MOST_TEXELS = 16  # The most texels of one query's result in a work item.
_MOST_QUERIES, _MOST_TOTALS = 4, 24  # The latter is in texels. With more, Mesa spills.
_SLOTS_A_READ = 4


def _queries_per_item(op: Value, items: int, texels: int, device: Device) -> int:
    """Chooses like `best_tile`: more queries waste fewer slots, but a launch that doesn't fill the GPU is no faster."""
    count = op.operands[0].static_shape[-2]

    def cost(together: int) -> int:
        return (LANES * together + _SLOTS_A_READ) * max(items * ceil_divide(count, together), device.full_launch)

    return min(range(1, min(_MOST_QUERIES, _MOST_TOTALS // texels, count) + 1), key=cost)


def _scores(kernel: KernelBuilder, op: Value, head: Position, rows: Position, block: Position) -> list[list[Local]]:
    (queries, keys, _, *others), nest = op.operands, kernel.nest
    totals = [[start_total(nest, "sum", F32) for _ in block] for _ in rows]
    for first, count in depth_steps(nest, queries.static_shape[-1]):
        own = [kernel.read_texel(queries, [*head, row, first], F32) for row in rows]
        texels = [kernel.read_texel(keys, [*head[: keys.rank - 2], first, key], F32, axis=-2) for key in block]
        for lane, (query, sums) in product((ZERO + lane for lane in range(count)), zip(own, totals, strict=True)):
            for total, texel in zip(sums, texels, strict=True):
                nest.assign(total, apply(Op.MULTIPLY_ADD, Lane(query, lane, F32), Lane(texel, lane, F32), total))
    raw = parameter(TensorType(queries.dtype, (*queries.shape[:-1], keys.shape[-1])))
    with building():
        (formula,) = inline(op.attrs["formula"], [raw, *others])

    def score(row: Index, key: Index, total: Local) -> Local:
        kernel.given[raw] = total
        return nest.define(kernel.read(formula, [*head, row, key]), "score")

    return [
        [score(row, *pair) for pair in zip(block, sums, strict=True)] for row, sums in zip(rows, totals, strict=True)
    ]


def _raise_peak(kernel: KernelBuilder, peak: Local, scores: Sequence[Local], totals: Sequence[Local]) -> Local:
    """Updates the running maximum and rescales the totals.

    Returns the value to subtract from the scores: the maximum, or 0 while that is −∞, which would make masked keys NaN.
    """
    nest = kernel.nest
    before = nest.define(peak, "before")
    for score in scores:
        accumulate(nest, peak, "max", score)
    base = nest.define(apply(Op.SELECT, apply(Op.EQUAL, peak, Number(-math.inf, F32)), Number(0, F32), peak), "base")
    kept = nest.define(apply(Op.DECAY, apply(Op.SUBTRACT, before, base)), "kept")
    for total in totals:
        nest.assign(total, apply(Op.MULTIPLY, total, kept))
    return base


def _weigh(kernel: KernelBuilder, scores: Sequence[Local], base: Local, total: Local, left: Index) -> list[Local]:
    """Returns a block's attention weights, and adds those of the `left` keys that exist to the total."""
    nest, shares = kernel.nest, []
    for number, score in enumerate(scores):
        shares.append(nest.define(apply(Op.DECAY, apply(Op.SUBTRACT, score, base)), "weight", mutable=True))
        with nest.within((left, range(number + 1, left.high + 1))):
            accumulate(nest, total, "sum", shares[-1])
    return shares


def _finish(
    kernel: KernelBuilder, op: Value, first: Position, totals: Sequence[Sequence[Local]], weights: Sequence[Local]
) -> None:
    (*head, top, channel), nest, width = first, kernel.nest, op.operands[2].static_shape[-1]
    with nest.loop(Axis.PARALLEL, len(totals) * len(totals[0]), "p") as number:
        query, texel = divmod(number, len(totals[0]))
        total = nest.define(Choose(number, tuple(chain(*totals))))
        weight = nest.define(Choose(query, tuple(weights)))

        def element(lane: Index, _: Position) -> Expression:
            mean = apply(Op.DIVIDE, Lane(total, lane, F32), weight)
            if op.attrs["zeroes_nan"]:
                return apply(Op.SELECT, apply(Op.GREATER, weight, Number(0, F32)), mean, Number(0, F32))
            return mean

        row, at = top + query, channel + texel * LANES
        with nest.within((row, range(op.operands[0].static_shape[-2]))):
            kernel.finish(
                [head[0], row, head[1] * width + at] if op.attrs["merges_heads"] else [*head, row, at], element
            )


def attention(kernel: KernelBuilder, op: Value) -> None:
    (queries, _, values, *_), nest = op.operands, kernel.nest
    (*heads, count, _), length = queries.static_shape, values.static_shape[-2]
    texels, size = ceil_divide(values.static_shape[-1], LANES), min(_KEYS_IN_A_BLOCK, length)
    own = max(number for number in range(1, _MOST_TEXELS + 1) if texels % number == 0)
    together = _queries_per_item(op, texels // own * math.prod(heads), own, kernel.device)
    with kernel.work_items((texels // own, *heads, ceil_divide(count, together))) as (part, *head, group):
        channel, rows = part * own * LANES, [kernel.at_most(group * together + n, count - 1) for n in range(together)]
        peaks, weights = ([start_total(nest, kind, F32) for _ in rows] for kind in ("max", "sum"))
        totals = [[start_total(nest, "sum", F32, LANES) for _ in range(own)] for _ in rows]
        with nest.loop(Axis.SEQUENTIAL, ceil_divide(length, size), "block") as block:
            first = block * size  # A partial last block repeats its last key.
            scores = _scores(
                kernel, op, head, rows, [kernel.at_most(first + n, length - 1, "key") for n in range(size)]
            )
            bases = [_raise_peak(kernel, peaks[n], scores[n], [weights[n], *totals[n]]) for n in range(together)]
            shares = [_weigh(kernel, scores[n], bases[n], weights[n], ZERO + length - first) for n in range(together)]
            stop = apply(Op.MINIMUM, ZERO + length - first, ZERO + size) if length % size else None
            with nest.loop(Axis.REDUCTION, size, "k", stop=stop) as key:
                for number in range(own):
                    position = [*head[: values.rank - 2], first + key, channel + number * LANES]
                    value = kernel.read_texel(values, position, F32)
                    for (share, *_), sums in zip(shares, totals, strict=True):
                        nest.assign(sums[number], apply(Op.MULTIPLY_ADD, share, value, sums[number]))
                for now, following in chain(*map(pairwise, shares)):  # Moves are cheaper than selecting by `key`.
                    nest.assign(now, following)
        _finish(kernel, op, [*head, group * together, channel], totals, weights)
