"""The statements of one step."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from converters.loops.expressions import Element, Expression, Local, Place, with_parts
from converters.loops.index import ZERO, Index


class Axis(Enum):
    """The dependence between a loop's iterations, which decides how a pass may reorder them."""

    PARALLEL = "parallel"  # No iteration reads what another writes, so they may run in any order.
    VECTOR = "vector"  # The lanes of one vector. They are independent, except that they may add to a total.
    REDUCTION = "reduction"  # Iterations only accumulate into totals that are defined outside the loop.
    SEQUENTIAL = "sequential"


@dataclass(frozen=True, slots=True)
class Define:
    local: Local
    value: Expression
    mutable: bool = False


@dataclass(frozen=True, slots=True)
class Assign:
    place: Place
    value: Expression


@dataclass(frozen=True, slots=True)
class Loop:
    """A loop whose variable counts from `start` up to `stop`, in at most `length` iterations."""

    axis: Axis
    variable: str
    length: int
    start: Expression
    stop: Expression
    body: Sequence[Statement]
    step: Index | None = None

    @property
    def is_whole(self) -> bool:
        """True if the loop counts from 0 to its length in steps of 1."""
        return self.start == ZERO and self.stop == ZERO + self.length and self.step is None


@dataclass(frozen=True, slots=True)
class If:
    """Runs its body when each index lies in its range."""

    ranges: tuple[tuple[Index, range], ...]
    body: Sequence[Statement]


@dataclass(frozen=True, slots=True)
class Call:
    """A call of a tuned routine, which takes its sizes as one struct of the type `<function>_shape`."""

    function: str
    addresses: tuple[Element, ...]
    sizes: Mapping[str, int]
    is_shared: bool = False  # True if every thread calls the routine, which then does that thread's share of the work.


@dataclass(frozen=True, slots=True)
class Barrier:
    """Waits for the whole work-group, and for its writes."""


Statement = Define | Assign | Loop | If | Call | Barrier


def walk(statements: Sequence[Statement]) -> Iterator[Statement]:
    """Yields the statements, including those nested in loops and conditions."""
    for statement in statements:
        yield statement
        if isinstance(statement, Loop | If):
            yield from walk(statement.body)


def map_body(statement: Statement, change: Callable[[Sequence[Statement]], Sequence[Statement]]) -> Statement:
    return replace(statement, body=change(statement.body)) if isinstance(statement, Loop | If) else statement


def own_expressions(statement: Statement) -> Sequence[Expression]:
    """Returns a statement's expressions, without those of its body."""
    match statement:
        case Define():
            return statement.local, statement.value
        case Assign():
            return statement.place, statement.value
        case Loop():
            return statement.start, statement.stop
        case If():
            return [index for index, _ in statement.ranges]
        case Call():
            return statement.addresses
    return ()


def expressions_in(statements: Sequence[Statement]) -> list[Expression]:
    """Returns all expressions and subexpressions in the statements, at any depth."""
    return [part for statement in walk(statements) for x in own_expressions(statement) for part in with_parts(x)]


def outer_parallel_loops(statements: Sequence[Statement]) -> tuple[list[Loop], Sequence[Statement]]:
    return outer_loops(statements, Axis.PARALLEL)


def outer_loops(statements: Sequence[Statement], axis: Axis) -> tuple[list[Loop], Sequence[Statement]]:
    """Returns the outer perfectly nested, full-range loops of the given kind, and the body of the innermost."""
    loops = []
    while len(statements) == 1 and isinstance(loop := statements[0], Loop):
        if loop.axis is not axis or not loop.is_whole:
            break
        loops.append(loop)
        statements = loop.body
    return loops, statements
