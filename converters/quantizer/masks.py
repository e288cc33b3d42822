"""Rewrites the masks before a softmax, so that no scale has to cover −3e38.

A mask that is only ever on or off, and that outweighs any quantized score, becomes a boolean condition.
Any other stays a number, and is clipped where a lower value could no longer change a weight.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from converters.ir import Graph, Origin, Trait, Value, constant, ops
from converters.ir.builder import building, uniform_value
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.types import F32, compact, is_float
from converters.passes.fuse_normalizations import guarded_softmax
from converters.passes.value_ranges import Range

MASK_LIKE = -100  # A value this low is examined as a possible mask. Swin's masks are exactly this.
_LOWEST = float(np.finfo(F32).min)
_OVERFLOW_GUARD = -1e4  # A lower bound under this only keeps a sum of masks finite.
_ABSORBING = 1e12
_GRID_SPAN = 4  # The widest grid spans this many times the largest calibrated magnitude.
_NEGLIGIBLE = 24  # A score this far below the best has a weight under 2⁻³⁴.

# Returns the largest magnitude that each of these values takes on the calibration samples.
MeasurePeaks = Callable[[Graph, Sequence[Value]], Mapping[Value, float]]


@dataclass(frozen=True)
class _Condition:
    """The mask is 0 where `allowed` is true, and `-strength` or less elsewhere."""

    allowed: Value
    strength: float
    replaces_scores: bool = False  # A masked logit is the mask alone, and not the score plus the mask.


@dataclass(frozen=True)
class _Logits:
    """Logits, split into `scores + mask`. None means zeros."""

    scores: Value | None = None
    mask: Value | None = None
    condition: _Condition | None = None  # Set if the mask has only two values.


def _mask_operands(op: Value) -> Sequence[Value]:
    """Returns the operands from which a mask carries over to the result."""
    if op.prim is ops.select:
        return op.operands[1:]
    if op.prim is ops.add:
        return [x for x in op.operands if x.size != 1]
    if op.prim is ops.maximum or op.prim is ops.clamp:
        is_floor = op.prim is ops.maximum or op.attrs["high"] == np.inf
        floors = [op.attrs["low"]] if op.prim is ops.clamp else map(uniform_value, op.operands)
        is_guard = is_floor and any((x or 0) <= _OVERFLOW_GUARD for x in floors)
        return [x for x in op.operands if not x.is_constant] if is_guard else ()
    if op.prim in (ops.multiply, ops.divide) and (uniform_value(op.operands[1]) or 0) > 0:
        return op.operands[:1]
    is_lookup = op.prim is ops.gather and op.operands[0].is_constant
    return op.operands[:1] if Trait.MOVEMENT in op.prim.traits and not is_lookup else ()


def _carrying(graph: Graph, origins: Iterable[Value]) -> set[Value]:
    found = set(origins)
    for op in graph.ops:
        if op.dtype == F32 and not found.isdisjoint(_mask_operands(op)):
            found.add(op)
    return found


def is_added_to_logits(graph: Graph, x: Value) -> bool:
    """True if a float input is added to what a softmax or a maximum reads, as an additive mask is."""
    carrying = _carrying(graph, [x, *(op for op in graph.users[x] if op.prim is ops.convert)])
    sums = _carrying(graph, (op for op in carrying if op.prim is ops.add))
    return any((op.prim is ops.softmax or _is_maximum(op)) and op.operands[0] in sums for op in graph.ops)


def _scaled_flags(op: Value, bounds: Mapping[Value, Range]) -> tuple[Value, float] | None:
    """Matches `flags × −10000`, and returns the flags and the factor."""
    for flags, factor in (op.operands, op.operands[::-1]) if op.prim is ops.multiply else ():
        is_large = abs(number := uniform_value(factor) or 0) >= -MASK_LIKE
        if is_large and flags in bounds and bounds[flags].span == 1 and bounds[op].high <= 0:
            return flags, number
    return None


def _is_integral(x: Value) -> bool:
    """True if every element is a whole number, for every input."""
    while is_float(x.dtype):
        tensors = [one for one in x.operands if (uniform_value(one) or 0.5) % 1]
        keeps_whole = x.prim in (ops.add, ops.subtract, ops.negate, ops.convert) or Trait.MOVEMENT in x.prim.traits
        if not keeps_whole or len(tensors) != 1:
            return False
        x = tensors[0]
    return True


def _sum(a: Value | None, b: Value | None) -> Value | None:
    return b if a is None else a if b is None else a + b


def _or_zero(x: Value | None) -> Value:
    return constant(0, F32) if x is None else x


class _Splitter:
    """Splits logits of the old graph into scores and a mask, which it builds from the `new` values."""

    def __init__(self, masked: set[Value], bounds: Mapping[Value, Range], new: Callable[[Value], Value]) -> None:
        self._masked, self._bounds, self._new = masked, bounds, new

    def split(self, x: Value) -> _Logits:
        if x not in self._masked:
            return _Logits(None if uniform_value(x) == 0 else self._new(x))
        if x.is_constant:
            return self._split_constant(x)
        if not x.operands:
            return _Logits(mask=self._new(x))
        if scaled := _scaled_flags(x, self._bounds):
            flags, factor = self._new(scaled[0]), scaled[1]
            condition = _Condition(flags < 0.5 if factor < 0 else flags > -0.5, abs(factor))
            return _Logits(None, self._new(x), condition if _is_integral(scaled[0]) else None)
        if x.prim is ops.add:
            a, b = map(self.split, x.operands)
            single = a.condition if b.mask is None else b.condition if a.mask is None else None
            if single and single.replaces_scores:  # The addend reaches masked logits too, unless rounding absorbs it.
                single = single if single.strength > _ABSORBING else None
            return _Logits(_sum(a.scores, b.scores), _sum(a.mask, b.mask), single)
        if x.prim is ops.select:
            return self._split_choice(x)
        inner = self.split(_mask_operands(x)[0])
        return inner if x.prim in (ops.maximum, ops.clamp) else self._moved_or_scaled(x, inner)

    @staticmethod
    def _split_constant(x: Value) -> _Logits:
        data = compact(x.array)
        allowed = data > MASK_LIKE
        scores, mask, flags = (
            constant(np.broadcast_to(part, x.static_shape))
            for part in (np.where(allowed, data, 0), np.where(allowed, 0, data), allowed)
        )
        levels = np.unique(data[~allowed])
        condition = _Condition(flags, -float(levels[0])) if len(levels) == 1 else None
        return _Logits(scores if data[allowed].any() else None, mask, condition)

    def _moved_or_scaled(self, x: Value, inner: _Logits) -> _Logits:
        def again(part: Value) -> Value:
            return x.with_operands(ops.broadcast_to(part, x.operands[0].shape), *map(self._new, x.operands[1:]))

        condition = inner.condition
        if condition and Trait.MOVEMENT in x.prim.traits:
            condition = replace(condition, allowed=again(condition.allowed))
        elif condition:
            factor = float(uniform_value(x.operands[1]) or 1) ** (1 if x.prim is ops.multiply else -1)
            condition = replace(condition, strength=condition.strength * factor)
        scores, mask = (None if part is None else again(part) for part in (inner.scores, inner.mask))
        return _Logits(scores, mask, condition)

    def _split_choice(self, x: Value) -> _Logits:
        test, *branches = x.operands
        chosen, (a, b) = self._new(test), map(self.split, branches)
        if test.prim is ops.convert and test.operands[0] is branches[1]:  # masked_fill(m, m.bool(), lowest)
            b = _Logits()
        mask, condition = ops.select(chosen, _or_zero(a.mask), _or_zero(b.mask)), None
        for filler, kept, is_first in ((branches[0], b, True), (branches[1], a, False)):
            if (number := uniform_value(filler) or 0) <= MASK_LIKE and kept.mask is None:
                allowed = ~chosen if is_first else chosen
                condition = _Condition(allowed, -number, replaces_scores=kept.scores is not None)
        if a.scores is None and b.scores is None:
            return _Logits(None, mask, condition)
        return _Logits(ops.select(chosen, _or_zero(a.scores), _or_zero(b.scores)), mask, condition)


def _is_maximum(op: Value) -> bool:
    return op.prim is ops.reduce and op.attrs["kind"] == "max"


def _with_rank(x: Value, rank: int) -> Value:
    return x.reshape((1,) * (rank - x.rank) + x.shape)


@dataclass(frozen=True)
class RewrittenMasks:
    graph: Graph
    input_ranges: Mapping[Value, Range]  # The ranges of the additive mask inputs.
    wide_softmaxes: frozenset[Origin]  # Their logits include a clipped mask, and so need 16 bits.


def rewrite_masks(
    graph: Graph,
    mask_inputs: Sequence[Value],
    bounds: Mapping[Value, Range],
    measure: MeasurePeaks,
    takes_floats: bool,
) -> RewrittenMasks:
    """Rewrites each masked softmax. The first line shows an integer mask, and the second any other:

    softmax(%scores + (1 - convert(%flags)) × -3e38)    →    softmax(select(1 - convert(%flags) < 0.5, %scores, -3e38))
    softmax(%scores + %mask)                            →    softmax(%scores + maximum(%mask - max(%mask), -64))

    Without floats the row's maximum can't be subtracted first, so a row needs one element that is not masked.
    """
    is_origin = (x for x in graph.ops if x.dtype == F32 and (x.is_constant or _scaled_flags(x, bounds)))
    masked = _carrying(graph, [*mask_inputs, *(x for x in is_origin if bounds[x].low <= MASK_LIKE)])
    logits = [op.operands[0] for op in graph.ops if op.prim is ops.softmax and op.operands[0] in masked]
    with building():
        splitter = _Splitter(masked, bounds, lambda x: x)
        scores_of = {x: scores for x in logits if (scores := splitter.split(x).scores) is not None}
    peaks = measure(graph, list(scores_of.values()))
    peak_of = {x: peaks[scores] for x, scores in scores_of.items() if math.isfinite(peaks[scores])}
    cutoffs = {x: 2.0 ** math.ceil(math.log2(_GRID_SPAN * peak + _NEGLIGIBLE)) for x, peak in peak_of.items()}
    wide: set[Origin] = set()

    def masked_softmax(op: Value, parts: _Logits) -> Value | None:
        (x,), axes, condition = op.operands, op.attrs["axes"], parts.condition
        assert parts.scores is not None and parts.mask is not None
        if condition and condition.strength >= _GRID_SPAN * peak_of[x] + _NEGLIGIBLE:
            allowed, scores = _with_rank(condition.allowed, x.rank), _without_choice(parts.scores, condition)
            # In a row that is masked throughout, the scores still count unless rounding the sum absorbs them.
            if not condition.replaces_scores and condition.strength * 2.0**-25 < peak_of[x]:
                allowed = allowed | ~ops.max_(allowed, axes)
            return op.with_operands(ops.select(allowed, ops.broadcast_to(scores, x.shape), _LOWEST))
        if parts.mask.is_constant and compact(parts.mask.array).min() >= -cutoffs[x]:
            return None
        mask = _with_rank(parts.mask, x.rank)
        if takes_floats or mask.is_constant:
            mask = ops.clip(mask, _LOWEST, np.inf)
            mask = ops.clip(mask - ops.max_(mask, axes), -cutoffs[x], np.inf)
        else:
            mask = _with_clipped_terms(mask, cutoffs[x])
        wide.update(op.origins)
        return op.with_operands(ops.broadcast_to(parts.scores + mask, x.shape))

    def has_open_row(parts: _Logits, rank: int, axes: Sequence[int]) -> Value:
        """Tests whether each row of logits has an element above minus infinity."""
        if parts.condition and parts.condition.strength < np.inf:
            return constant(True)
        allowed = parts.condition.allowed if parts.condition else _or_zero(parts.mask) > -np.inf
        return ops.max_(_with_rank(allowed, rank), axes)

    def rewrite(op: Value, new: Mapping[Value, Value]) -> Value | None:
        split = _Splitter(masked, bounds, new.__getitem__).split
        if op.prim is ops.softmax and op.operands[0] in cutoffs:
            return masked_softmax(op, split(op.operands[0]))
        if (weights := guarded_softmax(op)) is not None and (x := weights.operands[0]) not in masked:
            return new[weights]  # Quantized logits are finite, so no weight is NaN.
        if weights is not None and x in cutoffs:
            return ops.select(has_open_row(split(x), x.rank, weights.attrs["axes"]), new[weights], 0)
        is_row_test = op.prim is ops.greater and uniform_value(op.operands[1]) == -np.inf
        if is_row_test and _is_maximum(peak := op.operands[0]) and (x := peak.operands[0]) in cutoffs:
            absorb(peak)
            return ops.broadcast_to(has_open_row(split(x), x.rank, peak.attrs["axes"]), op.shape)
        return None

    rewritten = rewrite_graph(graph, rewrite)
    reach = np.inf if takes_floats else max(cutoffs.values(), default=np.inf)
    return RewrittenMasks(rewritten, dict.fromkeys(mask_inputs, Range(-reach, reach)), frozenset(wide))


def _with_clipped_terms(x: Value, cutoff: float) -> Value:
    """Clips each term of a sum of masks to a range that can be quantized."""
    if x.dtype == F32 and x.prim in (ops.add, ops.select, ops.reshape):
        return x.with_operands(*(_with_clipped_terms(operand, cutoff) for operand in x.operands))
    return ops.clip(x, -cutoff, np.inf) if x.dtype == F32 else x


def _without_choice(scores: Value, condition: _Condition) -> Value:
    """Drops the select from the scores, since the condition repeats it."""
    if condition.replaces_scores and scores.prim is ops.select:
        kept = [x for x in scores.operands[1:] if uniform_value(x) != 0]
        return kept[0] if len(kept) == 1 else scores
    return scores
