"""Rewrites scalar statements to do several iterations of their loops at once, one in each lane."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from converters.ir import Array
from converters.ir.types import I32, ceil_divide
from converters.loops.expressions import Apply, Element, Expression, Gather, Local, Number, Numbers, apply, lanes_of
from converters.loops.index import ZERO, Index, Variable
from converters.loops.operations import Op
from converters.loops.statements import Assign, Define, If, Loop, Statement
from converters.loops.vectorize.boxes import Box, counter


class StaysScalar(Exception):
    """Raised when lanes would take different branches or store to scattered addresses."""


@dataclass(frozen=True)
class Tiling:
    """A tiling whose lanes cover `rows` iterations of one loop of a box, and all iterations of the loops inside it."""

    box: Box
    variable: str
    rows: int

    @property
    def length(self) -> int:
        return self.box.lengths[self.variable]

    @property
    def tiles(self) -> int:
        return ceil_divide(self.length, self.rows)

    @property
    def covered(self) -> dict[str, int]:
        names = list(self.box.lengths)
        inner = names[names.index(self.variable) + 1 :]
        return {self.variable: self.rows} | {name: self.box.lengths[name] for name in inner}

    @property
    def lanes(self) -> int:
        return math.prod(self.covered.values())

    @property
    def steps_back(self) -> bool:
        """True if the last tile is moved back to end with the loop, so that it overlaps the tile before it."""
        return self.length % self.rows > 0

    @property
    def planned_row(self) -> Index:
        return counter(self.variable, self.tiles) * self.rows

    @property
    def first_row(self) -> Index:
        return counter(f"{self.variable}_first", self.length - self.rows + 1) if self.steps_back else self.planned_row

    def around(self, body: Sequence[Statement]) -> Sequence[Statement]:
        """Wraps a body in the loops over all tiles."""
        if self.steps_back:
            first = apply(Op.MINIMUM, self.planned_row, ZERO + (self.length - self.rows))
            body = [Define(Local(f"{self.variable}_first", I32), first), *body]
        outer = {name: length for name, length in self.box.lengths.items() if name not in self.covered}
        return Box(self.box.axis, outer | {self.variable: self.tiles}, body).statements


@dataclass(frozen=True)
class _Spread:
    """An index across lanes: a part that all lanes share, a constant offset per lane, and multiples of vectors."""

    shared: Index
    offsets: Array
    computed: Sequence[tuple[Variable, int]]

    @property
    def is_uniform(self) -> bool:
        return not self.computed and not self.offsets.any()

    @property
    def is_contiguous(self) -> bool:
        return not self.computed and bool((self.offsets == np.arange(len(self.offsets))).all())


class Widener:
    """Widens scalar statements to vectors. Lane-invariant values stay scalar, and each vector load gets a local."""

    def __init__(self, tiling: Tiling, vectors: Sequence[Local] = ()) -> None:
        self._tiling, self._lanes = tiling, tiling.lanes
        positions = np.unravel_index(np.arange(self._lanes), list(tiling.covered.values()))
        self._positions = dict(zip(tiling.covered, positions, strict=True))
        self._vectors = {local.name for local in vectors}
        self._loads = 0

    def block(self, statements: Sequence[Statement]) -> list[Statement]:
        block: list[Statement] = []
        for statement in statements:
            block.append(self._statement(statement, block))
        return block

    def _statement(self, node: Statement, block: list[Statement]) -> Statement:
        match node:
            case Define():
                value = self._value(node.value, block)
                if node.mutable or lanes_of(value) > 1:
                    self._vectors.add(node.local.name)
                return Define(self._local(node.local), value, node.mutable)
            case Assign(Local() as local):
                return Assign(self._local(local), self._value(node.value, block))
            case Assign(Element() as place) if (spread := self._spread(place.index)).is_contiguous:
                return Assign(replace(place, index=spread.shared, lanes=self._lanes), self._value(node.value, block))
            case Loop():
                start, stop = self._value(node.start, block), self._value(node.stop, block)
                if lanes_of(start) == lanes_of(stop) == 1:
                    return replace(node, start=start, stop=stop, body=self.block(node.body))
            case If():
                spreads = [(self._spread(index), wanted) for index, wanted in node.ranges]
                if all(spread.is_uniform for spread, _ in spreads):
                    return If(tuple((spread.shared, wanted) for spread, wanted in spreads), self.block(node.body))
        raise StaysScalar

    def _local(self, local: Local) -> Local:
        return Local(local.name, local.dtype, self._lanes) if local.name in self._vectors else local

    def _value(self, x: Expression, block: list[Statement]) -> Expression:
        match x:
            case Number():
                return x
            case Local():
                return self._local(x)
            case Apply():
                operands = tuple(self._value(operand, block) for operand in x.operands)
                return Apply(x.op, operands, x.dtype, max(map(lanes_of, operands)))
            case Index():
                spread = self._spread(x)
                return spread.shared if spread.is_uniform else apply(Op.ADD, self._offsets(spread, 0), spread.shared)
            case Element():
                return self._load(x, block)
        raise StaysScalar

    def _load(self, x: Element, block: list[Statement]) -> Expression:
        spread = self._spread(x.index)
        if spread.is_uniform:
            return Element(x.buffer, spread.shared, x.dtype)
        load: Expression = Element(x.buffer, spread.shared, x.dtype, lanes=self._lanes)
        if not spread.is_contiguous:
            computed = Index(tuple(spread.computed))
            low, high = computed.low + int(spread.offsets.min()), computed.high + int(spread.offsets.max())
            load = Gather(Element(x.buffer, spread.shared + low, x.dtype), self._offsets(spread, low), high - low + 1)
        local = Local(f"{self._tiling.variable}_load{self._loads}", x.dtype, self._lanes)
        self._loads += 1
        block.append(Define(local, load))
        return local

    def _offsets(self, spread: _Spread, origin: int) -> Expression:
        known = spread.offsets - origin
        terms: list[Expression] = [Numbers(tuple(known.tolist()))] if known.any() else []
        for variable, factor in spread.computed:
            vector = Local(variable.name, I32, self._lanes)
            terms.append(vector if factor == 1 else apply(Op.MULTIPLY, vector, Number(factor, I32)))
        return reduce(lambda a, b: apply(Op.ADD, a, b), terms)

    def _spread(self, index: Index) -> _Spread:
        shared, offsets, computed = ZERO + index.offset, np.zeros(self._lanes, np.int64), []
        for term, factor in index.terms:
            alone = Index(((term, factor),))
            names = alone.names
            if names.isdisjoint(self._positions) and names.isdisjoint(self._vectors):
                shared += alone
            elif isinstance(term, Variable) and term.name in self._vectors:
                computed.append((term, factor))
            elif isinstance(term, Variable) and term.name == self._tiling.variable:
                shared += self._tiling.first_row * factor
                offsets += self._positions[term.name] * factor
            elif names <= self._positions.keys() and (self._tiling.variable not in names or self._tiling.tiles == 1):
                offsets += _evaluated(alone, self._positions)
            else:
                raise StaysScalar
        return _Spread(shared + int(offsets[0]), offsets - offsets[0], computed)


def _evaluated(index: Index, values: Mapping[str, Array]) -> Array:
    total = np.asarray(index.offset)
    for term, factor in index.terms:
        if isinstance(term, Variable):
            total = total + values[term.name] * factor
        else:
            quotient, remainder = np.divmod(_evaluated(term.dividend, values), term.divisor)
            total = total + (quotient if term.operator == "/" else remainder) * factor
    return total
