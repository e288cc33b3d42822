"""Open (symbolic) dimensions: polynomials over named sizes, and over quotients of such polynomials.

A dimension, `Dim`, is a number or a `Size`, and arithmetic works on both. There are three ways to compare them:

- `==` holds for the same formula, and `<` and its kin answer what can be proved. Where the answer depends on the
  size they raise `NeedsStaticShape`, as does whatever needs a plain number.
- A guard (`guard_at_least`, `guard_equal` and so on) goes by each name's example value, and records its answer as a
  constraint. The artifact checks its constraints on each run.
- `example_of` is for a choice that is right either way, and so needs no constraint.
"""

from __future__ import annotations

import itertools
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, NoReturn

from converters.diagnostics import Code, NodeError

if TYPE_CHECKING:
    from converters.ir.graph import Origin

LARGEST = 2**31 - 1
_MOST_CHOICES = 3  # The most `min` atoms in one formula. Each doubles the time of a proof.
# The largest offset that is added to make both sides of a `min` positive. With more, formulas could overflow.
_MOST_SHIFT = 1 << 20
_MOST_TRIED = 4096  # A constraint with at most this many combinations of sizes is checked exhaustively.


class NeedsStaticShape(NodeError):
    origin: Origin | None = None  # Set by a pass that knows which node it was working on.

    def __init__(self, size: Size) -> None:
        flags = " ".join(f"--dim {name}=N" for name in size.names)
        cut = 'The size depends on the data. Cut the model before this node with the option "cut_outputs".'
        hint = f"Bind it: {flags}." if size.symbols.measured.isdisjoint(size.names) else cut
        super().__init__(f"it needs the size {size} as a number", hint, Code.UNBOUND_DIMENSION)


@dataclass(eq=False)
class Symbols:
    """The open dimensions of one conversion, and what it has assumed of them."""

    examples: dict[str, int] = field(default_factory=dict)
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    assumed: dict[Constraint, None] = field(default_factory=dict)
    keeps_choices: bool = False  # If true, min and max of sizes stay formulas, and need no constraint.
    declared: dict[str, tuple[int, int]] = field(default_factory=dict)  # The ranges before any guard.
    measured: set[str] = field(default_factory=set)  # The data-dependent sizes.
    on_equality: Callable[[Constraint], object] = lambda _: None

    def size(self, name: str, example: int, least: int = 1, most: int = LARGEST) -> Size:
        self.examples.setdefault(name, example)
        self.ranges.setdefault(name, (least, most))
        self.declared.setdefault(name, (least, most))
        return Size(self, {(name,): 1})

    @property
    def constraints(self) -> list[Constraint]:
        found = []
        for name, (low, high) in self.ranges.items():
            if low > self.declared[name][0]:
                found.append(Constraint(Size(self, {(name,): 1, (): -low})))
            if high < self.declared[name][1]:
                found.append(Constraint(Size(self, {(name,): -1, (): high})))
        return found + [one for one in self.assumed if not self._always_holds(one)]

    def _always_holds(self, constraint: Constraint) -> bool:
        if not constraint.is_equality and constraint.slack.is_surely_not_negative():
            return True
        choices = {name: range(self.ranges[name][0], self.ranges[name][1] + 1) for name in constraint.slack.names}
        if math.prod(map(len, choices.values())) > _MOST_TRIED:
            return False
        return all(
            constraint.holds_at(dict(zip(choices, x, strict=True))) for x in itertools.product(*choices.values())
        )

    def allow(self, sizes: Mapping[str, int]) -> bool:
        return all(one.holds_at(sizes) for one in self.constraints)


@dataclass(frozen=True)
class Constraint:
    slack: Size  # Must be at least zero, or exactly zero for an equality.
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
    """The floor of a quotient of two non-negative sizes."""

    dividend: Dim
    divisor: Dim

    def __str__(self) -> str:
        return f"floordiv({self.dividend}, {self.divisor})"

    @property
    def parts(self) -> tuple[Dim, Dim]:
        return self.dividend, self.divisor


@dataclass(frozen=True)
class Least:
    """The minimum of two non-negative sizes."""

    parts: tuple[Dim, Dim]

    def __str__(self) -> str:
        return "min({}, {})".format(*self.parts)


Atom = str | Quotient | Least
Ranges = Mapping[str, tuple[int, int]]  # The least and the most of each name.
Term = tuple[Atom, ...]  # A product, sorted by text.
Terms = Mapping[Term, int]


def _terms_of(size: object) -> Terms | None:
    return size.terms if isinstance(size, Size) else {(): int(size)} if isinstance(size, Integral) else None


def _product(a: Terms, b: Terms) -> Counter[Term]:
    total = Counter[Term]()
    for first, m in a.items():
        for second, n in b.items():
            total[tuple(sorted(first + second, key=str))] += m * n
    return total


class Size:
    def __init__(self, symbols: Symbols, terms: Terms) -> None:
        self.symbols, self.terms = symbols, terms
        self._hash = hash(frozenset(terms.items()))

    def like(self, terms: Terms) -> Dim:
        """Returns a size with these terms, or a plain int if they have no symbol."""
        terms = {term: n for term, n in terms.items() if n}
        return Size(self.symbols, terms) if any(terms) else terms.get((), 0)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __repr__(self) -> str:
        def text(term: Term, n: int) -> str:
            factors = [json.dumps(x) if isinstance(x, str) and not x.isidentifier() else str(x) for x in term]
            return "*".join(factors if n == 1 and factors else [str(n), *factors])

        ordered = sorted(self.terms.items(), key=lambda item: (item[1] < 0, -len(item[0]), str(item[0])))
        return (
            "".join(f" {'-' if n < 0 else '+'} {text(term, abs(n))}" for term, n in ordered).removeprefix(" + ").strip()
        )

    @property
    def choices(self) -> int:
        """The number of `min` atoms in the formula."""
        atoms = [atom for term in self.terms for atom in term if not isinstance(atom, str)]
        inner = sum(x.choices for atom in atoms for x in atom.parts if isinstance(x, Size))
        return inner + sum(isinstance(atom, Least) for atom in atoms)

    @property
    def is_linear(self) -> bool:
        return all(len(term) <= 1 and all(isinstance(atom, str) for atom in term) for term in self.terms)

    @property
    def label(self) -> str:
        """The formula, or the unquoted name if the size is a single symbol."""
        return self.names[0] if self.terms == {(self.names[0],): 1} else str(self)

    @property
    def names(self) -> list[str]:
        found: list[str] = []
        for atom in (atom for term in self.terms for atom in term):
            parts = [] if isinstance(atom, str) else [x for x in atom.parts if isinstance(x, Size)]
            found += [atom] if isinstance(atom, str) else [name for part in parts for name in part.names]
        return list(dict.fromkeys(found))

    def at(self, sizes: Mapping[str, int]) -> int:
        def value(atom: Atom) -> int:
            if isinstance(atom, str):
                return sizes[atom]
            first, second = (size_at(x, sizes) for x in atom.parts)
            return min(first, second) if isinstance(atom, Least) else first // max(second, 1)

        return sum(n * math.prod(map(value, term)) for term, n in self.terms.items())

    def __add__(self, other: Dim) -> Dim:
        if (added := _terms_of(other)) is None:
            return NotImplemented
        return self.like({term: self.terms.get(term, 0) + added.get(term, 0) for term in {**self.terms, **added}})

    def __radd__(self, other: int) -> Dim:
        return self.__add__(other)

    def __mul__(self, other: Dim) -> Dim:
        if (factor := _terms_of(other)) is None:
            return NotImplemented
        return self.like(_product(self.terms, factor))

    def __rmul__(self, other: int) -> Dim:
        return self.__mul__(other)

    def __neg__(self) -> Size:
        return Size(self.symbols, {term: -n for term, n in self.terms.items()})

    def __sub__(self, other: Dim) -> Dim:
        if _terms_of(other) is None:
            return NotImplemented
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, divisor: Dim) -> Dim:
        if isinstance(divisor, Size):
            return self._divided_by_size(divisor)
        if (number := int(divisor)) < 0:
            return -self // -number
        rest = self.like({term: n % number for term, n in self.terms.items()})
        whole = self.like({term: n // number for term, n in self.terms.items()})
        return whole + self.like({(Quotient(rest, number),): 1}) if isinstance(rest, Size) else whole

    def __rfloordiv__(self, dividend: int) -> Dim:
        return _quotient(dividend, self) if dividend else 0

    def __mod__(self, divisor: Dim) -> Dim:
        return self - self // divisor * divisor

    def __rmod__(self, dividend: int) -> Dim:
        return dividend - dividend // self * self

    def _divided_by_size(self, divisor: Size) -> Dim:
        """Does polynomial long division. If that leaves a remainder, the result is a `Quotient`."""

        def leading(size: Dim) -> tuple[Term, int]:
            return max((_terms_of(size) or {}).items(), key=lambda item: (len(item[0]), list(map(str, item[0]))))

        quotient: Dim = 0
        rest: Dim = self
        divisor_term, divisor_n = leading(divisor)
        while rest != 0:
            term, n = leading(rest)
            if n % divisor_n or Counter(divisor_term) - Counter(term):
                return _quotient(self, divisor)
            part = self.like({tuple((Counter(term) - Counter(divisor_term)).elements()): n // divisor_n})
            quotient, rest = quotient + part, rest - part * divisor
        return quotient

    def _is_at_least(self, other: Dim, margin: int = 0) -> bool:
        if _terms_of(other) is None:  # A tensor, whose own operator takes over.
            return NotImplemented  # type: ignore[no-any-return]
        if (holds := proved_at_least(self, other + margin)) is None:
            raise NeedsStaticShape(self)
        return holds

    def __ge__(self, other: Dim) -> bool:
        return self._is_at_least(other)

    def __gt__(self, other: Dim) -> bool:
        return self._is_at_least(other, margin=1)

    def __le__(self, other: Dim) -> bool:
        return NotImplemented if _terms_of(other) is None else not self > other

    def __lt__(self, other: Dim) -> bool:
        return NotImplemented if _terms_of(other) is None else not self >= other

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __index__(self) -> NoReturn:
        """Refuses to give a number. `int`, `float`, `range` and NumPy all call this."""
        raise NeedsStaticShape(self)

    def _range(self, atom: Atom, ranges: Ranges) -> tuple[int, int]:
        if isinstance(atom, str):
            return ranges[atom]
        (low, high), (least, most) = (x.bounds(ranges) if isinstance(x, Size) else (x, x) for x in atom.parts)
        if isinstance(atom, Least):
            return max(min(low, least), 0), min(high, most)
        return max(low, 0) // max(most, 1), high // max(least, 1)

    def bounds(self, ranges: Ranges | None = None) -> tuple[int, int]:
        ranges = ranges or self.symbols.ranges
        ends = []
        for term, n in self.terms.items():
            factors = [self._range(x, ranges) for x in term]
            ends.append(sorted(n * math.prod(factor[side] for factor in factors) for side in (0, 1)))
        return sum(low for low, _ in ends), sum(high for _, high in ends)

    def is_surely_not_negative(self) -> bool:
        """Tries to prove the size non-negative, by its bounds or by its signs once each atom starts at its minimum."""
        shifted = Counter[Term]()
        for term, n in self.terms.items():
            product: Terms = {(): n}
            for atom in term:
                product = _product(product, {(atom,): 1, (): self._range(atom, self.symbols.ranges)[0]})
            shifted.update(product)
        if self.bounds()[0] >= 0 or min(shifted.values()) >= 0:
            return True
        return self._holds_for_either_choice() or self._holds_for_any_remainder()

    def _holds_for_any_remainder(self) -> bool:
        """Tries a proof from the fact that quotient × divisor = dividend − remainder."""
        for term, n in self.terms.items():
            if (
                len(term) == 1
                and isinstance(x := term[0], Quotient)
                and isinstance(x.divisor, int)
                and not n % x.divisor
            ):
                product = x.dividend if n < 0 else x.dividend - (x.divisor - 1)
                return bool(proved_at_least(self - self.like({term: n}) + product * (n // x.divisor), 0))
        return False

    def _holds_for_either_choice(self) -> bool:
        """Tries a proof by cases on a `min`, which equals one operand and is at most the other."""
        for term, n in self.terms.items() if self.choices <= 2 * _MOST_CHOICES else ():
            if len(term) == 1 and isinstance(choice := term[0], Least):
                cases = [self - self.like({term: n}) + part * n for part in choice.parts]
                return (any if n < 0 else all)(
                    x.is_surely_not_negative() if isinstance(x, Size) else x >= 0 for x in cases
                )
        return False

    def as_order(self) -> tuple[Dim, Dim] | None:
        """Returns a and b if the size is a multiple of min(a, b) − b, which is 0 exactly when a ≥ b."""
        for term, n in self.terms.items():
            if len(term) == 1 and isinstance(choice := term[0], Least):
                for a, b in itertools.permutations(choice.parts):
                    if self - self.like({term: n}) + b * n == 0:
                        return a, b
        return None

    def constrain_not_negative(self) -> None:
        if self.is_surely_not_negative():
            return
        (term, n), *others = (item for item in self.terms.items() if item[0])
        if not others and len(term) == 1 and isinstance(name := term[0], str):
            (low, high), offset = self.symbols.ranges[name], self.terms.get((), 0)
            self.symbols.ranges[name] = (-(offset // n), high) if n > 0 else (low, offset // -n)
        else:
            self.symbols.assumed[Constraint(self)] = None


Dim = int | Size


def _quotient(dividend: Dim, divisor: Size) -> Dim:
    """Divides by a size. The signs are guarded, since the artifact divides only non-negative numbers."""
    if not guard_greater(divisor, 0):
        if not guard_greater(0, divisor):
            raise ZeroDivisionError("a size is divided by zero")
        return -dividend // -divisor
    if guard_greater(0, dividend):
        return -((divisor - 1 - dividend) // divisor)
    return divisor.like({(Quotient(dividend, divisor),): 1})


def product_of(dims: Iterable[Dim]) -> Dim:
    numbers, sizes = 1, []  # Numbers first, since each product with an open dimension is slow.
    for dim in dims:
        if isinstance(dim, Size):
            sizes.append(dim)
        else:
            numbers *= dim
    return math.prod(sizes, start=numbers)


def sum_of(dims: Iterable[Dim]) -> Dim:
    return sum(dims)


def static(dim: Dim) -> int:
    if isinstance(dim, Size):
        raise NeedsStaticShape(dim)
    return dim


def size_at(dim: Dim, sizes: Mapping[str, int]) -> int:
    return dim.at(sizes) if isinstance(dim, Size) else int(dim)


def example_of(dim: Dim) -> int:
    return dim.at(dim.symbols.examples) if isinstance(dim, Size) else int(dim)


def is_symbolic(sizes: Iterable[object]) -> bool:
    return any(isinstance(x, Size) or (type(x) is tuple and is_symbolic(x)) for x in sizes)


def proved_at_least(a: Dim, b: Dim) -> bool | None:
    """Decides a ≥ b for all sizes, or returns None if the answer depends on them."""
    if not isinstance(difference := a - b, Size):
        return bool(difference >= 0)
    if difference.is_surely_not_negative():
        return True
    shortfall = -difference - 1
    assert isinstance(shortfall, Size)
    return False if shortfall.is_surely_not_negative() else None


def guard_at_least(a: Dim, b: Dim) -> bool:
    if not isinstance(difference := a - b, Size):
        return bool(difference >= 0)
    holds = example_of(difference) >= 0
    slack = difference if holds else -difference - 1
    assert isinstance(slack, Size)
    slack.constrain_not_negative()
    return holds


def guard_greater(a: Dim, b: Dim) -> bool:
    return guard_at_least(a, b + 1)


def _open_choice(a: Dim, b: Dim) -> Dim | None:
    """Returns min(a, b) if that is proved, or else as a formula if `keeps_choices` is set and that stays small."""
    if proved_at_least(a, b) or proved_at_least(b, a):
        return b if proved_at_least(a, b) else a
    if not isinstance(difference := a - b, Size) or not difference.symbols.keeps_choices:
        return None
    if sum(x.choices for x in (a, b) if isinstance(x, Size)) >= _MOST_CHOICES:
        return None
    floor = min(0, *(x.bounds()[0] if isinstance(x, Size) else x for x in (a, b)))
    if floor < -_MOST_SHIFT:
        return None
    first, second = sorted((a - floor, b - floor), key=str)
    return difference.like({(Least((first, second)),): 1}) + floor


def guard_min(a: Dim, b: Dim) -> Dim:
    if (lesser := _open_choice(a, b)) is not None:
        return lesser
    return b if guard_greater(a, b) else a


def guard_max(a: Dim, b: Dim) -> Dim:
    if (lesser := _open_choice(a, b)) is not None:
        return a + b - lesser
    return b if guard_greater(b, a) else a


def most_of(dim: Dim, ranges: Ranges | None = None) -> int:
    return dim.bounds(ranges)[1] if isinstance(dim, Size) else int(dim)


def guard_equal(a: Dim, b: Dim) -> bool:
    """Compares sizes that a type rule needs to be equal. Only equality is recorded: otherwise the node is refused."""
    if a == b or not isinstance(difference := a - b, Size) or example_of(difference):
        return bool(a == b)
    if (order := difference.as_order()) is not None:
        return guard_at_least(*order)
    if Constraint(-difference, is_equality=True) not in difference.symbols.assumed:
        difference.symbols.assumed[equality := Constraint(difference, is_equality=True)] = None
        difference.symbols.on_equality(equality)
    return True


def guard_number(dim: Dim) -> int:
    """Pins a size that must be static, such as a kernel's, to its example. The artifact then takes only that value."""
    guard_equal(dim, number := example_of(dim))
    return number


def guard_same_shape(a: Iterable[Dim], b: Iterable[Dim]) -> bool:
    first, second = tuple(a), tuple(b)
    return first == second or (len(first) == len(second) and all(map(guard_equal, first, second)))
