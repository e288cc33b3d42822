"""Builds the statements of one step."""

from collections import ChainMap, Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from converters.ir.types import ceil_divide, require
from converters.loops.buffers import Buffer
from converters.loops.expressions import Element, Expression, Local, Place, are_alike, dtype_of, lanes_of
from converters.loops.index import ZERO, Index, Position, Variable, always_within, flatten, unflatten
from converters.loops.statements import Assign, Axis, Define, If, Loop, Statement


class Nest:
    def __init__(self, result: Buffer) -> None:
        self.result = result
        self.body: list[Statement] = []
        self.buffers: dict[Buffer, bool] = {}  # Maps each buffer that the step uses to whether it writes it.
        self.known: ChainMap[Hashable, Expression] = ChainMap()  # Computed expressions that are still in scope.
        self.team_size = 1
        self._block = self.body
        self._repeats = 1  # An upper bound on how often the current block runs.
        self._accesses: Counter[Buffer] = Counter()  # An upper bound on the elements accessed.
        self._names: Counter[str] = Counter()

    @property
    def bytes_moved(self) -> int:
        counts = ((buffer, count) for buffer, count in self._accesses.items() if buffer.space != "local")
        return sum(min(buffer.nbytes, count * buffer.stored_dtype.itemsize) for buffer, count in counts)

    def add(self, statement: Statement) -> None:
        self._block.append(statement)

    def touch(self, element: Element, written: bool = False) -> Element:
        """Records an access to the element's buffer."""
        self.buffers[element.buffer] = self.buffers.get(element.buffer, False) or written
        self._accesses[element.buffer] += element.lanes * self._repeats
        return element

    def element(self, buffer: Buffer, index: Index, written: bool = False) -> Element:
        """Accesses an element of a dense buffer by its flat index."""
        return self.touch(Element(buffer, index, buffer.type.dtype), written)

    def element_at(self, buffer: Buffer, position: Position, shape: Sequence[int], written: bool = False) -> Element:
        return self.touch(locate(buffer, position, shape), written)

    def define(self, value: Expression, stem: str = "v", mutable: bool = False) -> Local:
        local = Local(self._name(stem), dtype_of(value), lanes_of(value))
        self.add(Define(local, value, mutable))
        return local

    def assign(self, place: Place, value: Expression) -> None:
        if not (are_alike(place.dtype, dtype_of(value)) and place.lanes == lanes_of(value)):
            require(False, f"can't assign {dtype_of(value)}x{lanes_of(value)} to {place.dtype}x{place.lanes}")
        self.add(Assign(place, value))

    def index(self, value: Expression, length: int, stem: str = "at") -> Index:
        """Turns a run-time int32 that is known to lie in [0, `length`) into an index."""
        return self.named(self.define(value, stem), length)

    def named(self, local: Local, length: int) -> Index:
        return Index.of(Variable(local.name, 0, length - 1))

    @contextmanager
    def loop(
        self,
        axis: Axis,
        length: int,
        stem: str,
        start: Expression | None = None,
        stop: Expression | None = None,
        step: Index | None = None,
    ) -> Iterator[Index]:
        """Opens a loop of at most `length` iterations. `start`, `stop` and `step` narrow its range at run time."""
        if length == 1 and start is None and stop is None:
            yield ZERO
            return
        name, body = self._name(stem), list[Statement]()
        times = length if step is None or step.terms else ceil_divide(length, step.offset)
        with self._inside(Loop(axis, name, length, start or ZERO, stop or ZERO + length, body, step), body, times):
            yield Index.of(Variable(name, 0, length - 1))

    @contextmanager
    def loops(self, axis: Axis, shape: Sequence[int], stem: str) -> Iterator[list[Index]]:
        with ExitStack() as stack:
            yield [stack.enter_context(self.loop(axis, length, stem)) for length in shape]

    @contextmanager
    def vector_loop(self, first: Index, lanes: int, end: int) -> Iterator[Index]:
        """Opens a loop over the `lanes` indices that start at `first`, leaving out those at or beyond `end`."""
        name, body = self._name("lane"), list[Statement]()
        with self._inside(Loop(Axis.VECTOR, name, lanes, first, ZERO + end, body), body, min(lanes, end - first.low)):
            yield Index.of(Variable(name, first.low, min(first.high + lanes, end) - 1))

    @contextmanager
    def within(self, *ranges: tuple[Index, range]) -> Iterator[None]:
        with ExitStack() as stack:
            if not always_within(*ranges):
                body: list[Statement] = []
                stack.enter_context(self._inside(If(ranges, body), body, 1))
            yield

    @contextmanager
    def _inside(self, statement: Loop | If, body: list[Statement], times: int) -> Iterator[None]:
        self.add(statement)
        outer = self._block, self.known, self._repeats
        self._block, self.known, self._repeats = body, self.known.new_child(), self._repeats * times
        yield
        self._block, self.known, self._repeats = outer

    def _name(self, stem: str) -> str:
        self._names[stem] += 1
        return f"{stem}{self._names[stem] - 1}"


def locate(buffer: Buffer, position: Position, shape: Sequence[int]) -> Element:
    """Returns the element at a position in `shape`, which is the buffer's shape or a reshape of it."""
    if buffer.packing is None or buffer.packing.is_dense:
        return Element(buffer, flatten(position, shape), buffer.type.dtype)
    if tuple(shape) != buffer.packing.shape:
        position = unflatten(flatten(position, shape), buffer.packing.shape)
    index, row = buffer.packing.locate(position)
    return Element(buffer, index, buffer.type.dtype, row)
