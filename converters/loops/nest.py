"""Builds the statements of one step."""

from collections import ChainMap, Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from converters.ir import DType
from converters.ir.types import I32
from converters.loops.index import Index, Variable
from converters.loops.nodes import (
    Apply,
    Assign,
    Buffer,
    Define,
    Element,
    Expression,
    If,
    Local,
    Loop,
    Statement,
    Step,
    Texel,
)
from converters.loops.texels import LANES


def dtype_of(expression: Expression) -> DType:
    return I32 if isinstance(expression, Index) else expression.dtype


def lanes_of(expression: Expression) -> int:
    return LANES if isinstance(expression, Texel) else expression.lanes if isinstance(expression, Local | Apply) else 1


def apply(name: str, *operands: Expression, dtype: DType | None = None) -> Apply:
    return Apply(name, operands, dtype or dtype_of(operands[-1]), max(map(lanes_of, operands)))


class Nest:
    def __init__(self, step: Step) -> None:
        self.step, self._block = step, step.body
        self.known: ChainMap[Hashable, Expression] = ChainMap()  # What has been computed, and is still in scope.
        self.repeats = 1  # How often the current block runs, at most.
        self._counts: Counter[str] = Counter()

    def add(self, statement: Statement) -> None:
        self._block.append(statement)

    def element(self, buffer: Buffer, index: Index, written: bool = False) -> Element:
        self._touch(buffer, written, 1)
        return Element(buffer, index)

    def texel(self, buffer: Buffer, coordinates: tuple[Index, ...], written: bool = False) -> Texel:
        self._touch(buffer, written, LANES)
        return Texel(buffer, coordinates)

    def _touch(self, buffer: Buffer, written: bool, elements: int) -> None:
        self.step.buffers[buffer] = self.step.buffers.get(buffer, False) or written
        self.step.accesses[buffer] += elements * self.repeats

    def define(self, value: Expression, stem: str = "v", mutable: bool = False) -> Local:
        local = Local(self._name(stem), dtype_of(value), lanes_of(value))
        self.add(Define(local, value, mutable))
        return local

    def assign(self, place: Local | Element | Texel, value: Expression) -> None:
        self.add(Assign(place, value))

    def index(self, value: Expression, length: int, stem: str = "at") -> Index:
        """A computed int32 that is known to lie below `length`."""
        return self.named(self.define(value, stem), length)

    def named(self, local: Local, length: int) -> Index:
        return Index.of(Variable(local.name, 0, length - 1))

    @contextmanager
    def loop(
        self,
        length: int,
        stem: str,
        start: Expression | None = None,
        stop: Expression | None = None,
        step: Index | None = None,
    ) -> Iterator[Index]:
        """`start`, `stop` and `step` narrow the range at run time."""
        if length == 1 and start is None and stop is None:
            yield Index()
            return
        loop = Loop(self._name(stem), start or Index(), stop or Index((), length), [], step)
        self.repeats *= length
        with self._inside(loop):
            yield Index.of(Variable(loop.variable, 0, length - 1))
        self.repeats //= length

    @contextmanager
    def loops(self, shape: Sequence[int], stem: str) -> Iterator[list[Index]]:
        with ExitStack() as stack:
            yield [stack.enter_context(self.loop(length, stem)) for length in shape]

    @contextmanager
    def within(self, *ranges: tuple[Index, range]) -> Iterator[None]:
        with ExitStack() as stack:
            if not always_within(*ranges):
                stack.enter_context(self._inside(If(ranges, [])))
            yield

    @contextmanager
    def _inside(self, statement: Loop | If) -> Iterator[None]:
        self.add(statement)
        outer, self._block, self.known = self._block, statement.body, self.known.new_child()
        yield
        self._block, self.known = outer, self.known.parents

    def _name(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem] - 1}"


def always_within(*ranges: tuple[Index, range]) -> bool:
    return all(index.low in wanted and index.high in wanted for index, wanted in ranges)
