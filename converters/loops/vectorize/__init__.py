"""The vectorizer gives a loop nest a second body for the vector unit, where that is faster.

The lanes run either along neighbouring elements of the result, or along the terms of a reduction. Both bodies give
the same values.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

from converters.ir import ops
from converters.ir.types import ceil_divide, is_float, rounded_up
from converters.loops.expressions import Apply, Element, Local, Number, Numbers, Total, apply
from converters.loops.operations import Op, combiner
from converters.loops.program import GENERIC, Program, Step
from converters.loops.statements import Assign, Axis, Define, Loop, Statement, expressions_in, map_body, walk
from converters.loops.vectorize.boxes import Box
from converters.loops.vectorize.lanes import StaysScalar, Tiling, Widener

Body = Sequence[Statement]


@dataclass(frozen=True)
class Cost:
    """Estimated time on the vector and scalar units. It is infinite for code that the vector unit can't run."""

    vector: float = 0
    scalar: float = 0

    @property
    def total(self) -> float:
        return self.vector + self.scalar


class VectorUnit(Protocol):
    kernel: str  # The kernel name reported for a step that spends most of its time on this unit.
    most_lanes: int
    fewest_lanes: int  # Fewer lanes than this cost the same.
    least_gain: float  # Below this gain, a second body is not worth its code size.

    def lanes_for(self, body: Body) -> int:
        """Returns the best lane count for a body that has been widened to `most_lanes`."""

    def cost(self, body: Body) -> Cost: ...


def vectorize(program: Program, unit: VectorUnit) -> Program:
    """Vectorizes the generic loop nests, after splitting loops at their conditions and merging adjacent loops.

    for parallel i in 0 .. 8 {                     for parallel j in 0 .. 4 {
        for parallel j in 0 .. 64 {           →        let load0: i8x128 = t0[j * 128 : 128];
            t1[i * 64 + j] = abs(t0[..]);              t1[j * 128 : 128] = abs(load0);
    """
    return program.map_steps(lambda step: _vectorized(step, unit) if step.kernel == GENERIC else step)


def _vectorized(step: Step, unit: VectorUnit) -> Step:
    before = unit.cost(step.body).total
    if before < unit.least_gain or not _writes_each_element_once(step):
        return step
    body: list[Statement] = []
    vector = scalar = 0.0
    for box in Box.of(step.body, Axis.PARALLEL).pieces():
        choices = [box.statements, *_along_results(box, unit), *_along_terms(box, unit)]
        cost, chosen = min(((unit.cost(choice), choice) for choice in choices), key=lambda pair: pair[0].total)
        # A single-element piece has no loop. A one-trip loop gives its locals a scope of their own.
        body += chosen if box.lengths else Box(Axis.PARALLEL, {"once": 1}, chosen).statements
        vector, scalar = vector + cost.vector, scalar + cost.scalar
    if not vector or vector + scalar > before - unit.least_gain:
        return step
    return replace(step, vector_body=body, kernel=unit.kernel if vector >= scalar else GENERIC)


def _writes_each_element_once(step: Step) -> bool:
    """True if the step writes each result element once and reads none, so that tiles may overlap."""
    uses = [x for x in expressions_in(step.body) if isinstance(x, Element) and x.buffer is step.result]
    return len(uses) == 1 and not any(isinstance(x, Loop) and x.axis is Axis.SEQUENTIAL for x in walk(step.body))


def _tiling(box: Box, variable: str, lanes: int, unit: VectorUnit) -> Tiling:
    length, each = box.lengths[variable], Tiling(box, variable, 1).lanes
    if each > lanes:
        raise StaysScalar
    even = ceil_divide(length, ceil_divide(length, lanes // each))  # The same number of tiles, with less overlap.
    return Tiling(box, variable, min(rounded_up(even * each, unit.fewest_lanes) // each, length))


def _widened(box: Box, variable: str, unit: VectorUnit, widen: Callable[[Tiling], Body]) -> Body:
    widest = _tiling(box, variable, unit.most_lanes, unit)
    body = widen(widest)
    lanes = unit.lanes_for(body)
    return body if lanes >= widest.lanes else widen(_tiling(box, variable, lanes, unit))


def _along_results(box: Box, unit: VectorUnit) -> Iterator[Body]:
    for variable in reversed(list(box.lengths)):
        with suppress(StaysScalar):
            yield _widened(box, variable, unit, _tiled)


def _tiled(tiling: Tiling) -> Body:
    if tiling.lanes == 1:
        raise StaysScalar
    return tiling.around(Widener(tiling).block(tiling.box.body))


def _along_terms(box: Box, unit: VectorUnit) -> Iterator[Body]:
    def change(statements: Body) -> Body:
        changed: list[Statement] = []
        for statement in statements:
            terms = Box.of([statement], Axis.REDUCTION)
            if terms.lengths and not any(isinstance(inner, Loop) for inner in walk(terms.body)):
                terms = terms.without_divisions().merged()
                changed += _widened(terms, list(terms.lengths)[-1], unit, _reduced)
            else:
                changed.append(map_body(statement, change))
        return changed

    if any(isinstance(statement, Loop) for statement in walk(box.body)):
        with suppress(StaysScalar):
            yield replace(box, body=change(box.body)).statements


def _reduced(tiling: Tiling) -> Body:
    """Vectorizes a reduction by keeping a partial total in each lane."""
    *before, last = tiling.box.body
    match last:
        case Assign(Local() as total, Apply(op, (same, term))) if same == total:
            identity = _identity(op, total)
        case _:
            raise StaysScalar
    totals = Local(f"{tiling.variable}_totals", total.dtype, tiling.lanes)
    *before, last = Widener(tiling, [totals]).block([*before, Assign(totals, term)])
    assert isinstance(last, Assign)
    term = last.value
    if tiling.steps_back and op in (Op.ADD, Op.MULTIPLY):  # Terms in the overlap of two tiles must count only once.
        is_new = apply(Op.GREATER_EQUAL, Numbers(tuple(range(tiling.lanes))), tiling.planned_row - tiling.first_row)
        term = apply(Op.SELECT, is_new, term, identity)
    return [
        Define(totals, identity, mutable=True),
        *tiling.around([*before, Assign(totals, apply(op, totals, term))]),
        Assign(total, apply(op, total, Total(op, totals, identity))),
    ]


def _identity(op: Op, total: Local) -> Number:
    """Returns a reduction's identity. Float sums and products stay scalar, since reordering changes their rounding."""
    kinds: list[ops.ReduceKind] = ["max", "min"] if is_float(total.dtype) else ["max", "min", "sum", "product"]
    for kind in kinds:
        if combiner(kind, total.dtype) is op:
            return Number(ops.identity_of(kind, total.dtype), total.dtype)
    raise StaysScalar
