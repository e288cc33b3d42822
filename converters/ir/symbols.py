"""Dimensions that stay open: polynomials over named sizes, and over quotients of such polynomials.

A `Size` stands in shapes where an int does, so importers and type rules need not know of it. Each name has an example
value. A comparison that can't be proved is decided by the examples, and what was assumed becomes a constraint, which
the artifact checks. `==` assumes nothing: it holds only for the same formula. Whatever needs a plain number is refused.
"""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn

from converters.diagnostics import Code, NodeError

if TYPE_CHECKING:
    from converters.ir.graph import Origin

LARGEST = 2**31 - 1


class NeedsStaticShape(NodeError):
    origin: Origin | None = None  # Set by a pass that knows which node it was working on.

    def __init__(self, size: Size) -> None:
        flags = " ".join(f"--dim {name}=N" for name in size.names)
        super().__init__(f"it needs the size {size} as a number", f"Bind it: {flags}.", Code.UNBOUND_DIMENSION)


@dataclass(eq=False)
class Symbols:
    """The open dimensions of one conversion, and what it has assumed of them."""

    examples: dict[str, int] = field(default_factory=dict)
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    assumed: dict[Constraint, None] = field(default_factory=dict)

    def size(self, name: str, example: int) -> Any:
        self.examples.setdefault(name, example)
        self.ranges.setdefault(name, (1, LARGEST))
        return Size(self, {(name,): 1})

    @property
    def constraints(self) -> list[Constraint]:
        found = []
        for name, (low, high) in self.ranges.items():
            found += [Constraint(self.size(name, 0) - low)] * (low > 1)
            found += [Constraint(high - self.size(name, 0))] * (high < LARGEST)
        return found + [one for one in self.assumed if one.is_equality or not one.slack.is_surely_not_negative()]

    def allow(self, sizes: Mapping[str, int]) -> bool:
        return all(one.holds_at(sizes) for one in self.constraints)


@dataclass(frozen=True)
class Constraint:
    slack: Size  # At least zero, or for an equality, zero.
    is_equality: bool = False

    def holds_at(self, sizes: Mapping[str, int]) -> bool:
        return self.slack.at(sizes) == 0 if self.is_equality else self.slack.at(sizes) >= 0

    def __str__(self) -> str:
        more, less = (
            self.slack.like({term: sign * n for term, n in self.slack.terms.items() if sign * n > 0})
            for sign in (1, -1)
        )
        if isinstance(more, int):
            return f"{less} {'==' if self.is_equality else '<='} {more}"
        return f"{more} {'==' if self.is_equality else '>='} {less}"


@dataclass(frozen=True)
class Quotient:
    """Rounded down. Neither part is negative."""

    dividend: Any
    divisor: Any

    def __str__(self) -> str:
        return f"floordiv({self.dividend}, {self.divisor})"


Atom = str | Quotient
Term = tuple[Atom, ...]  # A product, sorted by text.
Terms = Mapping[Term, int]


def _terms_of(size: Any) -> Terms | None:
    return size.terms if isinstance(size, Size) else {(): int(size)} if isinstance(size, Integral) else None


def _product(a: Terms, b: Terms) -> Counter[Term]:
    total = Counter[Term]()
    for first, m in a.items():
        for second, n in b.items():
            total[tuple(sorted(first + second, key=str))] += m * n
    return total


def _comparison(slack: Callable[[Size, Any], Any]) -> Callable[[Size, Any], Any]:
    def compare(self: Size, other: Any) -> Any:
        if _terms_of(other) is None:
            return NotImplemented
        difference = slack(self, other)
        return difference.assume_sign() if isinstance(difference, Size) else difference >= 0

    return compare


class Size:
    def __init__(self, symbols: Symbols, terms: Terms) -> None:
        self.symbols, self.terms = symbols, terms
        self._hash = hash(frozenset(terms.items()))

    def like(self, terms: Terms) -> Any:
        """A plain int where no name is left."""
        terms = {term: n for term, n in terms.items() if n}
        return Size(self.symbols, terms) if any(terms) else terms.get((), 0)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __repr__(self) -> str:
        def text(term: Term, n: int) -> str:
            factors = [json.dumps(x) if isinstance(x, str) and not x.isidentifier() else str(x) for x in term]
            return "*".join([str(n)] * (n != 1 or not term) + factors)

        ordered = sorted(self.terms.items(), key=lambda item: (item[1] < 0, -len(item[0]), str(item[0])))
        return (
            "".join(f" {'-' if n < 0 else '+'} {text(term, abs(n))}" for term, n in ordered).removeprefix(" + ").strip()
        )

    @property
    def names(self) -> list[str]:
        found: list[str] = []
        for atom in (atom for term in self.terms for atom in term):
            parts = [] if isinstance(atom, str) else [x for x in (atom.dividend, atom.divisor) if isinstance(x, Size)]
            found += [atom] if isinstance(atom, str) else [name for part in parts for name in part.names]
        return list(dict.fromkeys(found))

    def at(self, sizes: Mapping[str, int]) -> int:
        def value(atom: Atom) -> int:
            return (
                sizes[atom]
                if isinstance(atom, str)
                else size_at(atom.dividend, sizes) // max(size_at(atom.divisor, sizes), 1)
            )

        return sum(n * math.prod(map(value, term)) for term, n in self.terms.items())

    def __add__(self, other: Any) -> Any:
        if (added := _terms_of(other)) is None:
            return NotImplemented
        return self.like({term: self.terms.get(term, 0) + added.get(term, 0) for term in {**self.terms, **added}})

    def __mul__(self, other: Any) -> Any:
        return NotImplemented if (factor := _terms_of(other)) is None else self.like(_product(self.terms, factor))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return NotImplemented if _terms_of(other) is None else self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __floordiv__(self, divisor: Any) -> Any:
        if isinstance(divisor, Integral) and (number := int(divisor)) > 0:
            rest = self.like({term: n % number for term, n in self.terms.items()})
            whole = self.like({term: n // number for term, n in self.terms.items()})
            return whole + self.like({(Quotient(rest, number),): 1}) if isinstance(rest, Size) else whole
        if divisor < 0:
            return -self // -divisor
        if not divisor:
            raise ZeroDivisionError("a size is divided by zero")
        exact = self._divided_exactly(divisor)
        return _quotient(self, self, divisor) if exact is None else exact

    def __rfloordiv__(self, dividend: Any) -> Any:
        return dividend and (_quotient(self, dividend, self) if self > 0 else -dividend // -self)

    def __mod__(self, divisor: Any) -> Any:
        return self - self // divisor * divisor

    def __rmod__(self, dividend: Any) -> Any:
        return dividend - dividend // self * self

    def _divided_exactly(self, divisor: Size) -> Any:
        def leading(size: Any) -> tuple[Term, int]:
            return max((_terms_of(size) or {}).items(), key=lambda item: (len(item[0]), list(map(str, item[0]))))

        quotient, rest, (divisor_term, divisor_n) = 0, self, leading(divisor)
        while rest != 0:
            term, n = leading(rest)
            if n % divisor_n or Counter(divisor_term) - Counter(term):
                return None
            part = self.like({tuple((Counter(term) - Counter(divisor_term)).elements()): n // divisor_n})
            quotient, rest = quotient + part, rest - part * divisor
        return quotient

    __ge__ = _comparison(lambda a, b: a - b)
    __gt__ = _comparison(lambda a, b: a - b - 1)
    __le__ = _comparison(lambda a, b: b - a)
    __lt__ = _comparison(lambda a, b: b - a - 1)

    def __bool__(self) -> bool:
        return bool(self > 0 or self < 0)

    def _refuse(self, *_: object) -> NoReturn:
        raise NeedsStaticShape(self)

    __index__ = __int__ = __float__ = _refuse

    def __truediv__(self, other: Any) -> Any:
        return self._refuse() if isinstance(other, int | float | Size) else NotImplemented

    __rtruediv__ = __truediv__

    def _range(self, atom: Atom) -> tuple[int, int]:
        if isinstance(atom, str):
            return self.symbols.ranges[atom]
        (low, high), (least, most) = (
            x.bounds() if isinstance(x, Size) else (x, x) for x in (atom.dividend, atom.divisor)
        )
        return max(low, 0) // max(most, 1), high // max(least, 1)

    def bounds(self) -> tuple[int, int]:
        ends = [
            sorted(n * math.prod(self._range(x)[side] for x in term) for side in (0, 1))
            for term, n in self.terms.items()
        ]
        return sum(low for low, _ in ends), sum(high for _, high in ends)

    def is_surely_not_negative(self) -> bool:
        """By its bounds; or, with each atom counted from its least value, no term takes anything away."""
        shifted = Counter[Term]()
        for term, n in self.terms.items():
            product: Terms = {(): n}
            for atom in term:
                product = _product(product, {(atom,): 1, (): self._range(atom)[0]})
            shifted.update(product)
        return self.bounds()[0] >= 0 or min(shifted.values()) >= 0

    def assume_sign(self) -> bool:
        """Whether it is at least zero. From now on that must stay so."""
        holds = example_of(self) >= 0
        slack: Size = self if holds else -self - 1
        if not slack.is_surely_not_negative():
            (term, n), *others = (item for item in slack.terms.items() if item[0])
            if not others and len(term) == 1 and isinstance(name := term[0], str):
                (low, high), offset = self.symbols.ranges[name], slack.terms.get((), 0)
                self.symbols.ranges[name] = (-(offset // n), high) if n > 0 else (low, offset // -n)
            else:
                self.symbols.assumed[Constraint(slack)] = None
        return holds


def _quotient(some: Size, dividend: Any, divisor: Any) -> Any:
    if dividend < 0:
        return -((divisor - 1 - dividend) // divisor)
    return some.like({(Quotient(dividend, divisor),): 1})


def size_at(size: Any, sizes: Mapping[str, int]) -> int:
    return size.at(sizes) if isinstance(size, Size) else int(size)


def example_of(size: Any) -> int:
    """For choices that are right either way, and so should assume nothing."""
    return size.at(size.symbols.examples) if isinstance(size, Size) else int(size)


def is_symbolic(sizes: Iterable[Any]) -> bool:
    return any(isinstance(x, Size) or (type(x) is tuple and is_symbolic(x)) for x in sizes)


def must_equal(a: Any, b: Any) -> bool:
    """For sizes that a type rule needs to be equal. If the examples are, it is assumed."""
    if a == b or not isinstance(difference := a - b, Size) or example_of(difference):
        return bool(a == b)
    if Constraint(-difference, is_equality=True) not in difference.symbols.assumed:
        difference.symbols.assumed[Constraint(difference, is_equality=True)] = None
    return True


def must_match(a: Iterable[Any], b: Iterable[Any]) -> bool:
    first, second = tuple(a), tuple(b)
    return first == second or (len(first) == len(second) and all(map(must_equal, first, second)))
