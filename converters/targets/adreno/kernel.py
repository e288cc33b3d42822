"""Lowers a graph to OpenCL kernels. Schedules build each kernel's body through `KernelBuilder`."""

from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from converters.ir import Array, DType, Graph, TensorType, Value, ops
from converters.ir.types import F16, ceil_divide, is_float
from converters.loops.buffers import Buffer, Space
from converters.loops.expressions import Element, Expression, Lane, Local, Number, apply, convert
from converters.loops.index import ZERO, Index, Position
from converters.loops.lowering import Lowering
from converters.loops.nest import locate
from converters.loops.operations import Op
from converters.loops.statements import Axis
from converters.targets.adreno.fusion import anchor_of, kernel_results
from converters.targets.adreno.storage import LANES, Storage

_OWN_ARGUMENTS = 8  # Arguments reserved for a kernel's result, scratch and filter planes.
_WORTH_PLANES = 16  # The shortest filter row that is split into planes.
_VIEWS = (ops.reshape, ops.transpose, ops.slice_)


@dataclass(frozen=True)
class Schedule:
    """A strategy for dividing an anchor op's work among work items."""

    name: str
    build: Callable[["KernelBuilder", Value], None]
    by_texel: bool = True  # False if it produces one element at a time.


def texel_count(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-1], ceil_divide(shape[-1], LANES))


class KernelBuilder(Lowering):
    _result: Value
    _anchor: Value | None

    def __init__(self, storage: Storage, schedule_for: Callable[[Value], Schedule | None]) -> None:
        super().__init__()
        self.storage, self.device, self._schedule_for = storage, storage.device, schedule_for
        # The elements that the schedule has already computed at the current position.
        self.given: dict[Value, Expression] = {}
        self._planes: dict[Hashable, list[Buffer]] = {}

    def _is_anchor(self, op: Value) -> bool:
        return self._schedule_for(op) is not None

    def _plan(self, op: Value) -> tuple[Value | None, Schedule | None]:
        anchor = None if op in self.buffers else anchor_of(op, self.buffers.__contains__, self._is_anchor)
        return anchor, None if anchor is None else self._schedule_for(anchor)

    def stored_values(self, graph: Graph) -> Container[Value]:
        # Half arithmetic takes its operands as they are stored.
        most_arguments, has_prologues = self.device.kernel_arguments - _OWN_ARGUMENTS, not self.storage.half_arithmetic
        return kernel_results(graph, self._is_anchor, most_arguments, has_prologues)

    def workspace(self, name: str, op: Value) -> Buffer:
        schedule = self._plan(op)[1]
        return self.storage.of_result(name, op, schedule is None or schedule.by_texel, self.graph)

    def state(self, buffer: Buffer, name: str) -> Buffer:
        return replace(buffer, halved=self.storage.halves_state(name))

    def weight(self, name: str, x: Value) -> tuple[Buffer, list[int]]:
        return self.storage.of_weight(name, x, self.graph)

    def compute(self, op: Value) -> str:
        self._result, (self._anchor, schedule) = op, self._plan(op)
        self.given = {}
        if schedule is None or self._anchor is None:
            return super().compute(op)
        self.credit(self._anchor)
        schedule.build(self, self._anchor)
        return schedule.name

    def read(self, value: Value, position: Position) -> Expression:
        return self.given[value] if value in self.given else super().read(value, position)

    def is_in_halves(self, value: Value) -> bool:
        while value not in self.buffers and value.prim in _VIEWS:
            value = value.operands[0]
        return value in self.buffers and self.buffers[value].stored_dtype == F16

    def planes(self, key: Hashable, make_filters: Callable[[], Array]) -> list[Buffer]:
        """Stores filters once per key. A long row is interleaved across four images, so four reads share an address."""
        if key not in self._planes:
            filters, name = make_filters(), f"filters{len(self._planes)}"
            count, halved = LANES if filters.shape[-1] >= _WORTH_PLANES else 1, self.storage.can_halve(filters)
            self._planes[key] = [
                self.storage.of_filters(f"{name}_{n}", filters[..., n::count], halved) for n in range(count)
            ]
        return self._planes[key]

    def read_filters(self, planes: Sequence[Buffer], position: Position, dtype: DType) -> Local:
        """Reads one filter term for four output channels."""
        term, number = divmod(position[-1], len(planes))
        assert not number.terms
        plane = planes[number.offset]
        return self.load(locate(plane, [*position[:-1], term], plane.type.static_shape), dtype)

    def load(self, first: Element, dtype: DType) -> Local:
        """Loads the texel that starts at `first`, unless it is already in a local."""
        texel = replace(first, dtype=dtype, lanes=LANES)
        if not isinstance(known := self.nest.known.get(texel), Local):
            known = self.nest.known[texel] = self.nest.define(self.nest.touch(texel), "texel")
        return known

    def at_most(self, index: Index, last: int, stem: str = "at") -> Index:
        """Clamps a non-negative index to `last`."""
        return index if index.high <= last else self.nest.index(apply(Op.MINIMUM, index, ZERO + last), last + 1, stem)

    def count(self, scalar: Value, most: int, stem: str) -> Index:
        """Reads a run-time int32 scalar, clamped to [0, `most`]."""
        if scalar.is_constant:
            return ZERO + min(max(int(scalar.array), 0), most)
        held = apply(Op.MINIMUM, apply(Op.MAXIMUM, self.read(scalar, []), ZERO), ZERO + most)
        return self.nest.index(held, most + 1, stem)

    @contextmanager
    def work_items(self, shape: Sequence[int]) -> Iterator[list[Index]]:
        """Opens loops with a work item per position. They become the launch, so they must hold the whole kernel."""
        with self.nest.loops(Axis.PARALLEL, shape, "i") as position:
            yield position

    def scratch(self, name: str, dtype: DType, size: int, space: Space = "local") -> Buffer:
        return Buffer(name, TensorType(dtype, (size,)), space)

    @contextmanager
    def lanes(self, shape: Sequence[int], first: Position, axis: int = -1) -> Iterator[tuple[Index, Position]]:
        """Loops over the lanes of the texel at `first` that lie in the tensor. Yields the lane and its position."""
        with self.nest.vector_loop(first[axis], LANES, shape[axis]) as index:
            position = list(first)
            position[axis] = index
            yield index - first[axis], position

    def read_texel(self, value: Value, position: Position, dtype: DType, axis: int = -1) -> Expression:
        """Reads four elements along an axis as a vector of `dtype`. Lanes past the axis's end are undefined."""
        if (first := self.packed_along(value, position, axis)) is not None:
            return self.load(first, dtype)
        gathered = self.nest.define(Number(0, dtype, LANES), "texel", mutable=True)
        with self.lanes(value.static_shape, position, axis) as (lane, at):
            element = self.read(value, at)
            self.nest.assign(Lane(gathered, lane, dtype), element if is_float(dtype) else convert(element, dtype))
        return gathered

    def packed_along(self, value: Value, position: Position, axis: int = -1) -> Element | None:
        """Returns the element at `position` if it starts a stored texel that runs along `axis`."""
        place = self.stored(value, position)
        following = self.stored(value, [i + 1 if n == axis % value.rank else i for n, i in enumerate(position)])
        if not (place and following and (packing := place[0].packing)) or packing.shape[packing.axis] == 1:
            return None
        first = locate(*place)
        is_first = divmod(first.index, LANES)[1] == ZERO
        return first if is_first and locate(*following) == replace(first, index=first.index + 1) else None

    def finish(self, first: Position, anchored: Callable[[Index, Position], Expression]) -> None:
        """Applies the fused ops to the texel at `first` and stores it. `anchored` gives the anchor's lanes."""
        with self.lanes(self._result.static_shape, first) as (lane, position):
            self.finish_one(position, anchored(lane, position))

    def finish_one(self, position: Position, anchored: Expression) -> None:
        assert self._anchor is not None
        self.given[self._anchor] = anchored
        self.store(self._result, position)
