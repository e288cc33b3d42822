"""Builds the statements of one step."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from converters.ir import DType
from converters.ir.types import I32
from converters.loops.index import Index, Variable
from converters.loops.nodes import Apply, Assign, Buffer, Define, Element, Expression, If, Local, Loop, Statement, Step


def dtype_of(expression: Expression) -> DType:
    return I32 if isinstance(expression, Index) else expression.dtype


def apply(name: str, *operands: Expression, dtype: DType | None = None) -> Apply:
    return Apply(name, operands, dtype or dtype_of(operands[-1]))


class Nest:
    def __init__(self, step: Step) -> None:
        self.step, self._block = step, step.body
        self._counts: Counter[str] = Counter()

    def add(self, statement: Statement) -> None:
        self._block.append(statement)

    def element(self, buffer: Buffer, index: Index, written: bool = False) -> Element:
        self.step.buffers[buffer] = self.step.buffers.get(buffer, False) or written
        return Element(buffer, index)

    def define(self, value: Expression, stem: str = "v", mutable: bool = False) -> Local:
        local = Local(self._name(stem), dtype_of(value))
        self.add(Define(local, value, mutable))
        return local

    def assign(self, place: Local | Element, value: Expression) -> None:
        self.add(Assign(place, value))

    def index(self, value: Expression, length: int) -> Index:
        """A computed int32 that is known to lie below `length`."""
        return Index.of(Variable(self.define(value, "at").name, 0, length - 1))

    @contextmanager
    def loop(
        self, length: int, stem: str, start: Expression | None = None, stop: Expression | None = None
    ) -> Iterator[Index]:
        """`start` and `stop` narrow the range at run time."""
        if length == 1 and start is None and stop is None:
            yield Index()
            return
        loop = Loop(self._name(stem), start or Index(), stop or Index((), length), [])
        with self._inside(loop):
            yield Index.of(Variable(loop.variable, 0, length - 1))

    @contextmanager
    def loops(self, shape: Sequence[int], stem: str) -> Iterator[list[Index]]:
        with ExitStack() as stack:
            yield [stack.enter_context(self.loop(length, stem)) for length in shape]

    @contextmanager
    def within(self, *ranges: tuple[Index, range]) -> Iterator[None]:
        with self._inside(If(ranges, [])):
            yield

    @contextmanager
    def _inside(self, statement: Loop | If) -> Iterator[None]:
        self.add(statement)
        outer, self._block = self._block, statement.body
        yield
        self._block = outer

    def _name(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem] - 1}"
