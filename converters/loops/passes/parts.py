"""Lets threads share each step."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from converters.ir.types import I32, ceil_divide
from converters.loops.expressions import Apply, Local, Number
from converters.loops.index import ZERO
from converters.loops.operations import Op
from converters.loops.program import Program, Step
from converters.loops.statements import Axis, Call, Define, Loop, Statement, map_body, outer_parallel_loops

PLANNED_PARTS = 4  # Any number of parts is right. This is the one that the work is balanced for.
_WELL_BALANCED = 0.9


def balance(units: int, parts: int) -> float:
    """The share of the threads' time that is spent on work, for so many equal units of it."""
    return units / (ceil_divide(units, parts) * parts)


def split_into_parts(program: Program) -> Program:
    """In each loop nest, the part at hand takes its range of one parallel loop. A routine may split its own work.

    for parallel i in 0 .. 64    →    for parallel i in first_of_part(64) .. end_of_part(64)
    """

    def split(step: Step) -> Step:
        return replace(step, body=list(_shared(step.body)), vector_body=list(_shared(step.vector_body)))

    return program.map_steps(split)


def _shared(body: Sequence[Statement]) -> Iterator[Statement]:
    """Loops at the top of a step are independent of each other if they all are parallel, and otherwise one nest."""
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
