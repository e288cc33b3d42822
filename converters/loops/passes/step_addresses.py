"""Strength-reduces the address arithmetic in innermost reduction loops, which GPU compilers leave as written."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from converters.ir.types import I32
from converters.loops.expressions import Element, Expression, Local, map_parts, with_parts
from converters.loops.index import ZERO, Index, Variable
from converters.loops.program import Program, Step
from converters.loops.statements import Assign, Axis, Define, If, Loop, Statement, map_body, walk

_MOST_HELD = 12  # A held address takes a register. Beyond this many, addresses that differ by a constant share one.


def _names_in(x: Expression) -> set[str]:
    parts = with_parts(x)
    return {part.name for part in parts if isinstance(part, Local)}.union(
        *(part.names for part in parts if isinstance(part, Index))
    )


class _Stepper:
    """Rewrites one loop."""

    def __init__(self, loop: Loop, lanes: int, numbers: Iterator[int], shares: bool) -> None:
        self._loop, self._lanes, self._numbers, self._shares = loop, lanes, numbers, shares
        self._before: list[Statement] = []
        self.held: dict[Index, Index] = {}
        self._advances: list[Statement] = []
        self._changing = {loop.variable}
        for statement in walk(loop.body):
            if isinstance(statement, Define):
                self._changing.add(statement.local.name)
            elif isinstance(statement, Assign):
                self._changing |= {x.name for x in with_parts(statement.place) if isinstance(x, Local)}

    def run(self) -> list[Statement]:
        body = self._block([statement for statement in self._loop.body if not self._hoist(statement)])
        return [*self._before, replace(self._loop, body=[*body, *self._advances])]

    def _hoist(self, statement: Statement) -> bool:
        if not isinstance(statement, Define) or statement.mutable or self._changing & _names_in(statement.value):
            return False
        if any(isinstance(part, Element) for part in with_parts(statement.value)):  # The loop may not run at all.
            return False
        self._before.append(statement)
        self._changing.remove(statement.local.name)
        return True

    def _block(self, statements: Sequence[Statement]) -> list[Statement]:
        return [
            replace(x, value=self._expression(x.value)) if isinstance(x, Define | Assign) else map_body(x, self._block)
            for x in statements
        ]

    def _expression(self, x: Expression) -> Expression:
        if not isinstance(x, Element) or x.lanes == 1:
            return map_parts(x, self._expression)
        unit = x.lanes if divmod(x.index, x.lanes)[1] == ZERO else self._lanes
        return replace(x, index=self._coordinate(x.index // unit) * unit, row=self._coordinate(x.row))

    def _coordinate(self, index: Index) -> Index:
        counter = Variable(self._loop.variable, 0, self._loop.length - 1)
        stride = dict(index.terms).get(counter, 0)
        fixed = index - Index(((counter, 1),)) * stride
        if self._changing & fixed.names or not index.terms or max(-index.low, index.high) >= 2**30:
            return index
        offset = index.offset if self._shares else 0
        if (whole := index - offset) not in self.held:
            self.held[whole] = self._hold(whole, fixed - offset, stride)
        return self.held[whole] + offset

    def _hold(self, index: Index, fixed: Index, stride: int) -> Index:
        """Puts the index in a variable that advances with the loop."""
        local, start = Local(f"address{next(self._numbers)}", I32), self._loop.start
        if not isinstance(start, Index):
            self._before.append(Define(first := Local(f"{local.name}_start", I32), start))
            start = Index.of(Variable(first.name, 0, self._loop.length))
        self._before.append(Define(local, fixed + start * stride, mutable=stride != 0))
        held = Index.of(Variable(local.name, index.low, index.high))
        if stride:
            self._advances.append(Assign(local, held + stride))
        return held


def _is_innermost_sum(statement: Statement) -> bool:
    if not isinstance(statement, Loop) or statement.axis is not Axis.REDUCTION or statement.step is not None:
        return False
    return all(isinstance(x, Define | Assign | If) for x in walk(statement.body))


def step_addresses(program: Program, lanes: int) -> Program:
    """Steps the addresses of vector loads in innermost reduction loops, and hoists loop invariants.

    for reduction c in 0 .. 8                          var address0 = i * 8
        let texel = t0[j * 7, i * 32 + c * 4 : 4]      let address1 = j * 7
                                                  →    for reduction c in 0 .. 8
                                                           let texel = t0[address1, address0 * 4 : 4]
                                                           address0 = address0 + 1
    """

    def stepped(step: Step) -> Step:
        numbers = itertools.count()

        def block(statements: Sequence[Statement]) -> list[Statement]:
            result: list[Statement] = []
            for statement in statements:
                if isinstance(statement, Loop) and _is_innermost_sum(statement):
                    trial = _Stepper(statement, lanes, itertools.count(), shares=False)
                    trial.run()
                    result += _Stepper(statement, lanes, numbers, len(trial.held) > _MOST_HELD).run()
                else:
                    result.append(map_body(statement, block))
            return result

        return replace(step, body=block(step.body))

    return program.map_steps(stepped)
