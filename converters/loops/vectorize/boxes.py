"""Reshapes a loop nest so that its innermost loop is long, and its body has no condition and no division."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product

from converters.ir.types import ceil_divide
from converters.loops.expressions import Element, Expression, map_parts
from converters.loops.index import ZERO, Division, Index, Variable, always_within
from converters.loops.statements import Assign, Axis, Define, If, Loop, Statement, expressions_in, outer_loops, walk

_MOST_PIECES = 32


def counter(name: str, length: int) -> Index:
    return Index.of(Variable(name, 0, length - 1))


def substituted(statements: Sequence[Statement], values: Mapping[str, Index]) -> list[Statement]:
    """Replaces variables by indices, and removes the conditions that this decides."""

    def index(old: Index) -> Index:
        return old.substituted(lambda variable: values.get(variable.name))

    def change(x: Expression) -> Expression:
        return index(x) if isinstance(x, Index) else map_parts(x, change)

    changed: list[Statement] = []
    for node in statements:
        match node:
            case Define():
                changed.append(Define(node.local, change(node.value), node.mutable))
            case Assign(Element() as place):
                changed.append(Assign(replace(place, index=index(place.index)), change(node.value)))
            case Assign():
                changed.append(Assign(node.place, change(node.value)))
            case Loop():
                body = substituted(node.body, values)
                changed.append(replace(node, start=change(node.start), stop=change(node.stop), body=body))
            case If():
                ranges = [(index(tested), wanted) for tested, wanted in node.ranges]
                if all(tested.high >= wanted.start and tested.low < wanted.stop for tested, wanted in ranges):
                    undecided = tuple(one for one in ranges if not always_within(one))
                    body = substituted(node.body, values)
                    changed += [If(undecided, body)] if undecided else body
    return changed


def _settled(body: Sequence[Statement]) -> Sequence[Statement]:
    """Makes a constant of a variable that is overwritten once before anything reads it, as a concat's is."""
    for start, first in enumerate(body):
        if not (isinstance(first, Define) and first.mutable):
            continue
        writes = [x for x in walk(body) if isinstance(x, Assign) and x.place == first.local]
        end = next((at for at, x in enumerate(body) if writes and x is writes[0]), None)
        if len(writes) != 1 or end is None:
            continue
        between = [*body[start + 1 : end], Define(first.local, writes[0].value)]
        if expressions_in(between).count(first.local) == 1:
            return _settled([*body[:start], *between, *body[end + 1 :]])
    return body


@dataclass(frozen=True)
class Box:
    """A perfect nest of full-range loops of one kind, with the body of the innermost."""

    axis: Axis
    lengths: Mapping[str, int]  # The length of each loop by its variable, outermost first.
    body: Sequence[Statement]

    @classmethod
    def of(cls, statements: Sequence[Statement], axis: Axis) -> "Box":
        loops, body = outer_loops(statements, axis)
        return cls(axis, {loop.variable: loop.length for loop in loops}, body)

    @property
    def statements(self) -> Sequence[Statement]:
        body = self.body
        for name, length in reversed(list(self.lengths.items())):
            body = [Loop(self.axis, name, length, ZERO, ZERO + length, body)]
        return body

    def pieces(self) -> list["Box"]:
        """Splits the box into pieces within which the conditions on its variables are constant."""
        done: list[Box] = []
        waiting = [self]
        while waiting:
            box = waiting.pop()
            if (cut := next(box._cuts(), None)) and len(done) + len(waiting) + 2 <= _MOST_PIECES:
                name, at = cut
                waiting += [box._narrowed(name, range(at, box.lengths[name])), box._narrowed(name, range(at))]
            elif (split := box.without_divisions()) is not box:
                waiting.append(split)
            else:
                done.append(replace(box, body=_settled(box.body)).merged())
        return done

    def without_divisions(self) -> "Box":
        """Splits loops to remove divisions: a loop of 12 whose variable is divided by 3 becomes loops of 4 and 3."""
        divisions = [term for index in self._indices() for term, _ in index.terms if isinstance(term, Division)]
        for division in divisions:
            for term, factor in division.dividend.terms:
                if isinstance(term, Variable) and (length := self.lengths.get(term.name)):
                    period = division.divisor // math.gcd(factor, division.divisor)
                    if 1 < period < length and length % period == 0:
                        return self._split(term.name, period).without_divisions()
        return self

    def merged(self) -> "Box":
        """Merges adjacent loops where every index is contiguous across both."""
        names, indices = list(self.lengths), self._indices()
        factors = [{term.name: n for term, n in index.terms if isinstance(term, Variable)} for index in indices]
        lengths, values = dict(self.lengths), dict[str, Index]()
        for outer, inner in pairwise(names):
            if all(found.get(outer, 0) == found.get(inner, 0) * self.lengths[inner] for found in factors):
                lengths[inner] *= lengths.pop(outer)
                values |= {outer: ZERO, inner: counter(inner, lengths[inner])}
        return Box(self.axis, lengths, substituted(self.body, values)) if values else self

    def _indices(self) -> list[Index]:
        """Returns the indices in the body, including the dividends of divisions."""
        found = [x for x in expressions_in(self.body) if isinstance(x, Index) and x.terms]
        for index in found:
            found += [term.dividend for term, _ in index.terms if isinstance(term, Division)]
        return found

    def _cuts(self) -> Iterator[tuple[str, int]]:
        """Yields each variable and value at which a condition changes."""
        for tested, wanted in (one for node in walk(self.body) if isinstance(node, If) for one in node.ranges):
            if not tested.terms:
                continue
            term, factor = max(tested.terms, key=lambda pair: abs(pair[1]))
            rest = tested - Index(((term, factor),))
            if isinstance(term, Variable) and term.name in self.lengths and rest.high - rest.low < abs(factor):
                for edge, other in product((wanted.start, wanted.stop), (rest.low, rest.high)):
                    at = ceil_divide(edge - other, factor) if factor > 0 else (edge - other) // factor + 1
                    if 0 < at < self.lengths[term.name]:
                        yield term.name, at

    def _narrowed(self, name: str, kept: range) -> "Box":
        lengths = {other: length for other, length in {**self.lengths, name: len(kept)}.items() if length > 1}
        return Box(self.axis, lengths, substituted(self.body, {name: counter(name, len(kept)) + kept.start}))

    def _split(self, name: str, period: int) -> "Box":
        outer, inner, count = f"{name}a", f"{name}b", self.lengths[name] // period
        lengths: dict[str, int] = {}
        for other, length in self.lengths.items():
            lengths |= {outer: count, inner: period} if other == name else {other: length}
        value = counter(outer, count) * period + counter(inner, period)
        return Box(self.axis, lengths, substituted(self.body, {name: value}))
