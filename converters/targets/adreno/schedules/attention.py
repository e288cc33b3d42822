"""Schedules fused attention with an online softmax.

A work item takes one query through all keys, a block at a time, with its result in registers. It tracks the largest
score so far, and rescales its sums whenever that grows. So it needs no local memory and no barrier, however many keys
there are.
"""

import math
from collections.abc import Sequence

from converters.ir import Value, parameter
from converters.ir.builder import building
from converters.ir.rewrite import inline
from converters.ir.types import F32, TensorType, ceil_divide
from converters.loops.elements import accumulate, start_total
from converters.loops.expressions import Choose, Expression, Lane, Local, Number, apply
from converters.loops.index import ZERO, Index, Position
from converters.loops.operations import Op
from converters.loops.statements import Axis
from converters.targets.adreno.kernel import KernelBuilder
from converters.targets.adreno.schedules.sums import depth_steps
from converters.targets.adreno.storage import LANES

_KEYS_IN_A_BLOCK = 8
_MOST_TEXELS = 16  # The most texels in one work item's result.


def _scores(kernel: KernelBuilder, op: Value, head: Position, row: Index, block: Position) -> list[Local]:
    (queries, keys, _, *others), nest = op.operands, kernel.nest
    totals = [start_total(nest, "sum", F32) for _ in block]
    for first, count in depth_steps(nest, queries.static_shape[-1]):
        query = kernel.read_texel(queries, [*head, row, first], F32)
        texels = [kernel.read_texel(keys, [*head[: keys.rank - 2], first, key], F32, axis=-2) for key in block]
        for lane in (ZERO + lane for lane in range(count)):
            for total, texel in zip(totals, texels, strict=True):
                nest.assign(total, apply(Op.MULTIPLY_ADD, Lane(query, lane, F32), Lane(texel, lane, F32), total))
    product = parameter(TensorType(queries.dtype, (*queries.shape[:-1], keys.shape[-1])))
    with building():
        (formula,) = inline(op.attrs["formula"], [product, *others])
    scores = []
    for key, total in zip(block, totals, strict=True):
        kernel.given[product] = total
        scores.append(nest.define(kernel.read(formula, [*head, row, key]), "score"))
    return scores


def _raise_peak(kernel: KernelBuilder, peak: Local, scores: Sequence[Local], totals: Sequence[Local]) -> Local:
    """Updates the running maximum and rescales the totals.

    Returns the value to subtract from the scores: the maximum, or 0 while that is −∞, which would make masked keys NaN.
    """
    nest = kernel.nest
    before = nest.define(peak, "before")
    for score in scores:
        accumulate(nest, peak, "max", score)
    base = nest.define(apply(Op.SELECT, apply(Op.EQUAL, peak, Number(-math.inf, F32)), Number(0, F32), peak), "base")
    kept = nest.define(apply(Op.EXP, apply(Op.SUBTRACT, before, base)), "kept")
    for total in totals:
        nest.assign(total, apply(Op.MULTIPLY, total, kept))
    return base


def _finish(kernel: KernelBuilder, op: Value, first: Position, totals: Sequence[Local], weights: Local) -> None:
    (*head, row, channel), nest, width = first, kernel.nest, op.operands[2].static_shape[-1]

    def element(total: Local, lane: Index) -> Expression:
        mean = apply(Op.DIVIDE, Lane(total, lane, F32), weights)
        if op.attrs["zeroes_nan"]:
            return apply(Op.SELECT, apply(Op.GREATER, weights, Number(0, F32)), mean, Number(0, F32))
        return mean

    with nest.loop(Axis.PARALLEL, len(totals), "p") as texel:
        total, at = nest.define(Choose(texel, tuple(totals))), channel + texel * LANES
        position = [head[0], row, head[1] * width + at] if op.attrs["merges_heads"] else [*head, row, at]
        kernel.finish(position, lambda lane, _: element(total, lane))


def attention(kernel: KernelBuilder, op: Value) -> None:
    (queries, _, values, *_), nest = op.operands, kernel.nest
    length, texels = values.static_shape[-2], ceil_divide(values.static_shape[-1], LANES)
    own = max(count for count in range(1, _MOST_TEXELS + 1) if texels % count == 0)
    size = min(_KEYS_IN_A_BLOCK, length)
    with kernel.work_items((texels // own, *queries.static_shape[:-1])) as (part, *head, row):
        channel = part * own * LANES
        peak, weights = start_total(nest, "max", F32), start_total(nest, "sum", F32)
        totals = [start_total(nest, "sum", F32, LANES) for _ in range(own)]
        with nest.loop(Axis.SEQUENTIAL, ceil_divide(length, size), "block") as block:
            first = block * size  # A partial last block repeats its last key.
            scores = _scores(kernel, op, head, row, [kernel.at_most(first + n, length - 1, "key") for n in range(size)])
            base = _raise_peak(kernel, peak, scores, [weights, *totals])
            stop = apply(Op.MINIMUM, ZERO + length - first, ZERO + size) if length % size else None
            with nest.loop(Axis.REDUCTION, size, "k", stop=stop) as key:
                score = nest.define(Choose(key, tuple(scores)))
                weight = nest.define(apply(Op.EXP, apply(Op.SUBTRACT, score, base)), "weight")
                accumulate(nest, weights, "sum", weight)
                for number, total in enumerate(totals):
                    position = [*head[: values.rank - 2], first + key, channel + number * LANES]
                    nest.assign(total, apply(Op.MULTIPLY_ADD, weight, kernel.read_texel(values, position, F32), total))
        _finish(kernel, op, [*head, row, channel], totals, weights)
