"""Turns the masks before a softmax from numbers into conditions, so that no scale has to reach −3e38."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from converters.engines.reference import Arrays
from converters.ir import Graph, Trait, Value, constant, ops
from converters.ir.builder import uniform_value
from converters.ir.graph import in_order
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.types import F32, compact, is_float
from converters.passes.fuse_normalizations import guarded_softmax
from converters.quantize.bounds import Range

FORBIDDING = -100  # A score that is lowered by this has no weight left. Swin uses just this much.
_FORBIDDEN = float(np.finfo(F32).min)


@dataclass(frozen=True)
class _Masked:
    """Scores that count only where they are allowed. None stands for zero, and for everywhere."""

    scores: Value | None
    allowed: Value | None


def additive_masks(graph: Graph, samples: Sequence[Arrays]) -> list[Value]:
    """The float inputs that hold nothing but zero and forbidding numbers."""
    return [
        x
        for name, x in graph.inputs.items()
        if is_float(x.dtype) and all(((one[name] == 0) | (one[name] <= FORBIDDING)).all() for one in samples)
    ]


def _flags_of(op: Value, bounds: Mapping[Value, Range]) -> Value | None:
    """Of `flags × −10000`, the flags."""
    for flags, factor in (op.operands, op.operands[::-1]) if op.prim is ops.multiply else ():
        is_large = abs(uniform_value(factor) or 0) >= -FORBIDDING
        if is_large and flags in bounds and bounds[flags].span == 1 and bounds[op].high <= 0:
            return flags
    return None


def _terms_of(op: Value) -> Sequence[Value]:
    """The operands from which a mask carries over to the result."""
    if op.prim is ops.select:
        return op.operands[1:]
    if op.prim is ops.add:
        return [x for x in op.operands if x.size != 1]
    if op.prim is ops.maximum or op.prim is ops.clamp:  # Keeps a sum of masks from overflowing.
        floors = [op.attrs["low"]] if op.prim is ops.clamp else map(uniform_value, op.operands)
        return [x for x in op.operands if not x.is_constant] if any((x or 0) <= FORBIDDING for x in floors) else ()
    if op.prim in (ops.multiply, ops.divide) and (uniform_value(op.operands[1]) or 0) > 0:
        return op.operands[:1]
    return op.operands[:1] if Trait.MOVEMENT in op.prim.traits else ()


def _holding_masks(graph: Graph, inputs: Sequence[Value], bounds: Mapping[Value, Range]) -> set[Value]:
    found = set(inputs)
    for op in (op for op in graph.ops if op.dtype == F32):
        is_origin = bounds[op].low <= FORBIDDING if op.is_constant else _flags_of(op, bounds) is not None
        is_lookup = op.prim is ops.gather and op.operands[0].is_constant
        if is_origin or (not is_lookup and not found.isdisjoint(_terms_of(op))):
            found.add(op)
    return found


class _Separation:
    """Takes values of the old graph apart, in the new one."""

    def __init__(self, masked: set[Value], bounds: Mapping[Value, Range], new: Mapping[Value, Value]) -> None:
        self._masked, self._bounds, self._new = masked, bounds, new

    def of(self, x: Value) -> _Masked:
        if x not in self._masked:
            return _Masked(None if uniform_value(x) == 0 else self._new[x], None)
        if x.is_constant:
            allowed = compact(x.array) > FORBIDDING
            scores = np.where(allowed, compact(x.array), 0)
            whole = [constant(np.broadcast_to(part, x.static_shape)) for part in (scores, allowed)]
            return _Masked(whole[0] if scores.any() else None, whole[1])
        if not x.operands:
            return _Masked(None, self._new[x] > FORBIDDING / 2)
        if (flags := _flags_of(x, self._bounds)) is not None:
            return _Masked(None, abs(self._new[flags]) < 0.5)
        if x.prim is ops.add:
            return self._of_sum(*map(self.of, x.operands))
        if x.prim is ops.select:
            return self._of_choice(x)
        inner = self.of(_terms_of(x)[0])
        if x.prim in (ops.maximum, ops.clamp):
            return inner
        others = [self._new[operand] for operand in x.operands[1:]]

        def again(part: Value | None) -> Value | None:
            return None if part is None else x.with_operands(ops.broadcast_to(part, x.operands[0].shape), *others)

        moves = Trait.MOVEMENT in x.prim.traits
        return _Masked(again(inner.scores), again(inner.allowed) if moves else inner.allowed)

    @staticmethod
    def _of_sum(a: _Masked, b: _Masked) -> _Masked:
        def joined(prim: ops.Elementwise, x: Value | None, y: Value | None) -> Value | None:
            return y if x is None else x if y is None else prim(x, y)

        return _Masked(joined(ops.add, a.scores, b.scores), joined(ops.and_, a.allowed, b.allowed))

    def _of_choice(self, x: Value) -> _Masked:
        test, *branches = x.operands
        condition, (a, b) = self._new[test], map(self.of, branches)
        if a.allowed is not None and not _is_ever_true(a.allowed):
            is_zero = test.prim is ops.convert and test.operands[0] is branches[1]  # masked_fill(m, m.bool(), min)
            return self._of_sum(_Masked(None, ~condition), _Masked(None, None) if is_zero else b)
        if b.allowed is not None and not _is_ever_true(b.allowed):
            return self._of_sum(_Masked(None, condition), a)
        allowed = ops.select(condition, *(constant(True) if one.allowed is None else one.allowed for one in (a, b)))
        if a.scores is None and b.scores is None:
            return _Masked(None, allowed)
        scores = (constant(0, F32) if one.scores is None else one.scores for one in (a, b))
        return _Masked(ops.select(condition, *scores), allowed)


def _is_ever_true(x: Value) -> bool:
    return not x.is_constant or bool(x.array.any())


def _is_maximum(op: Value) -> bool:
    return op.prim is ops.reduce and op.attrs["kind"] == "max"


def masks_as_conditions(graph: Graph, samples: Sequence[Arrays], bounds: Mapping[Value, Range]) -> Graph:
    """Before and after:

    %1 = (1 - convert(%mask)) × -3e38         %1 = abs(1 - convert(%mask)) < 0.5
    %2 = softmax(%scores + %1)           →    %2 = softmax(select(%1, %scores, -3e38))
    """
    masked = _holding_masks(graph, additive_masks(graph, samples), bounds)

    def has_open_row(x: Value, axes: Sequence[int], separation: _Separation) -> Value:
        allowed = separation.of(x).allowed
        assert allowed is not None
        return ops.max_(allowed.reshape((1,) * (x.rank - allowed.rank) + allowed.shape), axes)

    def rewrite(op: Value, new: Mapping[Value, Value]) -> Value | None:
        separation = _Separation(masked, bounds, new)
        if op.prim is ops.softmax and (x := op.operands[0]) in masked:
            parts = separation.of(x)
            if parts.scores is None or parts.allowed is None:
                return None
            scores = ops.select(parts.allowed, ops.broadcast_to(parts.scores, x.shape), _FORBIDDEN)
            return op.with_operands(scores)
        if (weights := guarded_softmax(op)) is not None:
            terms = in_order(weights.operands, stop=lambda x: x not in masked)
            if not any(x in masked and x.is_constant and bounds[x].low == -np.inf for x in terms):
                return new[weights]
            return ops.select(has_open_row(weights.operands[0], weights.attrs["axes"], separation), new[weights], 0)
        is_row_test = op.prim is ops.greater and uniform_value(op.operands[1]) == -np.inf
        if is_row_test and _is_maximum(peak := op.operands[0]) and peak.operands[0] in masked:
            absorb(peak)
            return ops.broadcast_to(has_open_row(peak.operands[0], peak.attrs["axes"], separation), op.shape)
        return None

    return rewrite_graph(graph, rewrite)
