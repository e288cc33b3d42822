"""Affine index arithmetic with known ranges, in which most of the divisions that reshapes introduce cancel out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Variable:
    name: str
    low: int
    high: int

    def text(self, wide_type: str = "") -> str:
        return self.name


@dataclass(frozen=True)
class Division:
    """A quotient or remainder. The dividend is never negative, so C's `/` and `%` agree with Python's."""

    dividend: Index
    operator: Literal["/", "%"]
    divisor: int
    low: int
    high: int

    def substituted(self, replace: Callable[[Variable], Index | None]) -> Index | None:
        if (dividend := self.dividend.substituted(replace)) is self.dividend:
            return None
        quotient, remainder = divmod(dividend, self.divisor)
        return quotient if self.operator == "/" else remainder

    def text(self, wide_type: str = "") -> str:
        dividend = self.dividend.text(wide_type)
        is_one_term = self.dividend.offset == 0 and [factor for _, factor in self.dividend.terms] == [1]
        return f"({dividend if is_one_term else f'({dividend})'} {self.operator} {self.divisor})"


@dataclass(frozen=True)
class Index:
    """An affine index: a sum of terms with integer factors, plus an offset."""

    terms: tuple[tuple[Variable | Division, int], ...] = ()
    offset: int = 0

    @classmethod
    def of(cls, term: Variable | Division) -> Index:
        return cls((), term.low) if term.low == term.high else cls(((term, 1),))

    @property
    def low(self) -> int:
        return self.offset + sum(min(term.low * factor, term.high * factor) for term, factor in self.terms)

    @property
    def high(self) -> int:
        return self.offset + sum(max(term.low * factor, term.high * factor) for term, factor in self.terms)

    @property
    def names(self) -> set[str]:
        """The names of the index's variables, including those inside divisions."""
        inner = ({term.name} if isinstance(term, Variable) else term.dividend.names for term, _ in self.terms)
        return set[str]().union(*inner)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        factors = dict(self.terms)
        for term, factor in other.terms:
            factors[term] = factors.get(term, 0) + factor
        return Index(tuple(item for item in factors.items() if item[1]), self.offset + other.offset)

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        return Index(tuple((term, own * factor) for term, own in self.terms if factor), self.offset * factor)

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        """Divides, simplifying by ranges: divmod(6i + j, 3) is (2i, j) if j is below 3."""
        whole = Index(tuple((term, factor // divisor) for term, factor in self.terms if factor % divisor == 0))
        rest = self - whole * divisor
        carried = rest.low // divisor
        whole, rest = whole + carried, rest - carried * divisor
        if rest.high < divisor:
            return whole, rest
        quotient = Division(rest, "/", divisor, 0, rest.high // divisor)
        return whole + Index.of(quotient), Index.of(Division(rest, "%", divisor, 0, divisor - 1))

    def __floordiv__(self, divisor: int) -> Index:
        return divmod(self, divisor)[0]

    def substituted(self, replace: Callable[[Variable], Index | None]) -> Index:
        """Replaces variables by indices. Divisions are simplified again, so they may cancel."""
        total, changed = Index((), self.offset), False
        for term, factor in self.terms:
            new = replace(term) if isinstance(term, Variable) else term.substituted(replace)
            changed = changed or new is not None
            total += Index(((term, factor),)) if new is None else new * factor
        return total if changed else self

    def __str__(self) -> str:
        return self.text()

    def text(self, wide_type: str = "") -> str:
        """Prints the index as C. Terms are cast to `wide_type` only if their sum might overflow 32 bits."""
        reach = abs(self.offset) + sum(max(-term.low, term.high) * abs(factor) for term, factor in self.terms)
        cast = f"({wide_type})" if wide_type and reach >= 2**31 else ""
        parts = [
            (factor, cast + term.text(wide_type) + ("" if abs(factor) == 1 else f" * {abs(factor)}"))
            for term, factor in self.terms
        ]
        parts += [(self.offset, str(abs(self.offset)))] if self.offset or not parts else []
        text = "".join(f" {'-' if sign < 0 else '+'} {part}" for sign, part in parts)
        return text[3:] if text.startswith(" +") else f"-{text[3:]}"


ZERO = Index()

Position = Sequence[Index]


def broadcast_position(position: Position, shape: Sequence[int]) -> list[Index]:
    return [index if size > 1 else ZERO for index, size in zip(position, shape, strict=True)]


def flatten(position: Position, shape: Sequence[int]) -> Index:
    """Returns the row-major offset of a position. Axes of length 1 broadcast."""
    flat = ZERO
    for index, size in zip(position, shape, strict=True):
        flat = flat * size + (index if size > 1 else ZERO)
    return flat


def unflatten(flat: Index, shape: Sequence[int]) -> list[Index]:
    position = []
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:
            position.append(ZERO)
        elif math.prod(shape[:axis]) == 1:
            position.append(flat)
        else:
            flat, index = divmod(flat, shape[axis])
            position.append(index)
    return position[::-1]


def always_within(*ranges: tuple[Index, range]) -> bool:
    return all(index.low in wanted and index.high in wanted for index, wanted in ranges)
