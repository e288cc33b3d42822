"""Splits each step into parts, one for each thread."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from converters.ir.types import I32, ceil_divide
from converters.loops.expressions import Apply, Local, Number
from converters.loops.index import ZERO
from converters.loops.operations import Op
from converters.loops.program import Program, Step
from converters.loops.statements import Axis, Call, Define, Loop, Statement, map_body, outer_parallel_loops

PLANNED_PARTS = 4  # The work is balanced for this many parts. Any other number still gives the right result.
_WELL_BALANCED = 0.9


def balance(units: int, parts: int) -> float:
    """Returns the threads' utilization when `units` equal units of work are split into `parts`."""
    return units / (ceil_divide(units, parts) * parts)


def split_into_parts(program: Program) -> Program:
    """Gives each part a range of one parallel loop in every loop nest. A routine may split its own work instead.

    for parallel i in 0 .. 64    →    for parallel i in first_of_part(64) .. end_of_part(64)
    """

    def split(step: Step) -> Step:
        return replace(step, body=list(_shared(step.body)), vector_body=list(_shared(step.vector_body)))

    return program.map_steps(split)


def _shared(body: Sequence[Statement]) -> Iterator[Statement]:
    """Splits top-level loops one by one if they are all parallel. Otherwise one part runs the whole body."""
    work = [statement for statement in body if not (isinstance(statement, Define) and not statement.mutable)]
    if all(isinstance(statement, Call) or outer_parallel_loops([statement])[0] for statement in work):
        for number, statement in enumerate(body):
            yield from [statement] if isinstance(statement, Define) else _shared_nest(statement, number)
    else:
        yield from _narrowed([Loop(Axis.PARALLEL, "once", 1, ZERO, ZERO + 1, body)], 0, 0)


def _shared_nest(nest: Statement, number: int) -> Sequence[Statement]:
    loops, inner = outer_parallel_loops([nest])
    balances = [min(balance(loop.length, PLANNED_PARTS), _WELL_BALANCED) for loop in loops]
    if isinstance(inner[0], Call) and _WELL_BALANCED not in balances:
        return [_with_shared_call(nest)]
    return _narrowed(loops, balances.index(max(balances)), number)


def _with_shared_call(statement: Statement) -> Statement:
    if isinstance(statement, Call):
        return replace(statement, is_shared=True)
    return map_body(statement, lambda body: list(map(_with_shared_call, body)))


def _narrowed(loops: Sequence[Loop], chosen: int, number: int) -> list[Statement]:
    first, end, length = Local(f"first{number}", I32), Local(f"end{number}", I32), Number(loops[chosen].length, I32)
    nest = replace(loops[chosen], start=first, stop=end)
    for outer in reversed(loops[:chosen]):
        nest = replace(outer, body=[nest])
    return [
        Define(first, Apply(Op.FIRST_OF_PART, (length,), I32)),
        Define(end, Apply(Op.END_OF_PART, (length,), I32)),
        nest,
    ]
