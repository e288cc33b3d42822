"""Lowers a graph to kernels. Schedules build each kernel's body through this class."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from converters.ir import DType, Graph, Shape, TensorType, Value
from converters.ir.types import I32, ceil_divide, ceil_log2, is_float
from converters.loops.index import ZERO, Index, Position, flatten, unflatten
from converters.loops.lowering import Lowering
from converters.loops.nest import always_within, apply, dtype_of
from converters.loops.nodes import Apply, Buffer, Expression, Launch, Number, Space, Texel
from converters.loops.texels import LANES
from converters.targets.adreno.fusion import anchor_of, kernel_results
from converters.targets.adreno.storage import TEXEL_TYPES, Storage

_OWN_ARGUMENTS = 4  # A kernel's result and scratch.
_WORTH_TEXELS = 1024


@dataclass(frozen=True)
class Schedule:
    """How the work of an anchor is shared among work items."""

    name: str
    build: Callable[["Kernel", Value], None]
    by_texel: bool = True  # Otherwise it finishes one element at a time.


def lane_of(vector: Expression, lane: Index, dtype: DType) -> Apply:
    return Apply("lane", (lane, vector), dtype)


def packed(lanes: Sequence[Expression], dtype: DType) -> Expression:
    """A vector of float32 or int32. Lanes that are not given are zero."""
    first = lanes[0]
    vector = first.operands[1] if isinstance(first, Apply) and first.name == "lane" else first
    if dtype_of(vector) == dtype and list(lanes) == [lane_of(vector, ZERO + n, dtype_of(first)) for n in range(LANES)]:
        return vector
    widened = [x if is_float(dtype) else apply("convert", x, dtype=dtype) for x in lanes]
    return Apply("pack", (*widened, *[Number(0, dtype)] * (LANES - len(lanes))), dtype, LANES)


def texel_count(shape: Shape) -> Shape:
    return (*shape[:-1], ceil_divide(shape[-1], LANES))


class Kernel(Lowering):
    def __init__(self, graph: Graph, storage: Storage, schedule_for: Callable[[Value], Schedule | None]) -> None:
        self.storage, self.device, self._schedule_for = storage, storage.device, schedule_for
        super().__init__(graph, kernel_results(graph, self._is_anchor, self.device.kernel_arguments - _OWN_ARGUMENTS))
        self._result: Value
        self._anchor: Value | None
        self._anchored: Expression  # The anchor's element in the lane that is being finished.

    def _is_anchor(self, op: Value) -> bool:
        return self._schedule_for(op) is not None

    def _plan(self, op: Value) -> tuple[Value | None, Schedule | None]:
        anchor = None if op in self.buffers else anchor_of(op, self.buffers.__contains__, self._is_anchor)
        return anchor, None if anchor is None else self._schedule_for(anchor)

    def workspace(self, name: str, op: Value) -> Buffer:
        schedule = self._plan(op)[1]
        return self.storage.of_result(name, op, schedule is None or schedule.by_texel)

    def weight(self, name: str, x: Value) -> tuple[Buffer, list[int]]:
        return self.storage.of_weight(name, x)

    def compute(self, op: Value) -> None:
        self._result, (self._anchor, schedule) = op, self._plan(op)
        if schedule and self._anchor is not None:
            self.nest.step.kernel = schedule.name
            self.credit(self._anchor)
            schedule.build(self, self._anchor)
        elif self.nest.step.result.texels or (op.size >= _WORTH_TEXELS and op.shape[-1] % LANES == 0):
            with self.work_items(texel_count(op.shape)) as (*outer, texel):
                self.finish([*outer, texel * LANES])
        else:
            with self.work_items(op.shape) as position:
                self.finish_one(position)

    @contextmanager
    def work_items(self, shape: Sequence[int]) -> Iterator[list[Index]]:
        """One work item for each position. Neighbours differ in the last axis."""
        count = math.prod(shape)
        size = min(self.device.wave_size, 1 << ceil_log2(count))
        self.nest.step.launch, self.nest.repeats = Launch(count, size, counts_groups=False), count
        item = self.nest.define(Apply("global_id", (), I32), "item")
        with self.nest.within((self.nest.named(item, count + size), range(count))):
            yield self.coordinates(self.nest.named(item, count), shape)

    def work_groups(self, shape: Sequence[int], size: int) -> list[Index]:
        """One work-group for each position."""
        count = math.prod(shape)
        self.nest.step.launch, self.nest.repeats = Launch(count, size, counts_groups=True), count
        return self.coordinates(self.nest.index(Apply("group_id", (), I32), count, "group"), shape)

    def coordinates(self, flat: Index, shape: Sequence[int]) -> list[Index]:
        position = zip(unflatten(flat, shape), shape, strict=True)
        return [index if index in (ZERO, flat) else self.nest.index(index, size, "i") for index, size in position]

    def scratch(self, name: str, dtype: DType, size: int, space: Space = "local") -> Buffer:
        return Buffer(name, TensorType(dtype, (size,)), space)

    def _locate(self, buffer: Buffer, position: Position, shape: Shape) -> tuple[tuple[Index, ...], Index]:
        if buffer.texels is None:
            number, lane = divmod(flatten(position, shape), LANES)
            return (number,), lane
        same = shape == buffer.type.shape
        return buffer.texels.locate(position if same else unflatten(flatten(position, shape), buffer.type.shape))

    def _texel(self, buffer: Buffer, coordinates: tuple[Index, ...]) -> Expression:
        if (key := Texel(buffer, coordinates)) not in self.nest.known:
            self.nest.known[key] = self.nest.define(self.nest.texel(buffer, coordinates), "t")
        return self.nest.known[key]

    def load(self, buffer: Buffer, position: Position, shape: Shape) -> Expression:
        """Through a whole texel where the lane is known, so that neighbours share one read."""
        coordinates, lane = self._locate(buffer, position, shape)
        if len(coordinates) == 2 or (not lane.terms and (buffer.texels or _has_whole_texels(buffer))):
            return lane_of(self._texel(buffer, coordinates), lane, buffer.type.dtype)
        if buffer.texels:
            return self.nest.element(buffer, coordinates[0] * LANES + lane)
        return super().load(buffer, position, shape)

    def lanes(self, shape: Shape, position: Position, axis: int = -1) -> Iterator[tuple[int, list[Index]]]:
        """Each of the four positions from this one on. What the caller builds runs only if it exists."""
        for lane in range(min(LANES, shape[axis] - position[axis].low)):
            moved = list(position)
            moved[axis] += lane
            with self.nest.within(*[(moved[axis], range(shape[axis]))] * (lane > 0)):
                yield lane, moved

    def read_texel(self, value: Value, position: Position, dtype: DType, axis: int = -1) -> Expression:
        """Four elements along an axis, as a vector of `dtype`. Lanes past the axis's end hold anything."""
        if (place := self.stored(value, position)) and (texels := place[0].texels):
            following = self.stored(value, [i + (n == axis % value.rank) for n, i in enumerate(position)])
            assert following
            coordinates, lane = self._locate(*place)
            if lane == ZERO and self._locate(*following) == (coordinates, ZERO + 1) and texels.shape[texels.axis] > 1:
                return self._texel(place[0], coordinates)
        return packed(
            self._gathered(value.shape, position, axis, lambda _, at: self.read(value, at), value.dtype), dtype
        )

    def _gathered(
        self, shape: Shape, position: Position, axis: int, read: Callable[[int, Position], Expression], dtype: DType
    ) -> list[Expression]:
        exists = [always_within((position[axis] + lane, range(shape[axis]))) for lane in range(LANES)]
        count = min(LANES, shape[axis] - position[axis].low)
        maybe = {n: self.nest.define(Number(0, dtype), mutable=True) for n in range(1, count) if not exists[n]}
        found: list[Expression] = []
        for lane, at in self.lanes(shape, position, axis):
            element = read(lane, at)
            if lane in maybe:
                self.nest.assign(maybe[lane], element)
            found.append(maybe.get(lane, element))
        return found

    def _element(self, position: Position, anchored: Expression | None) -> Expression:
        if anchored is not None:
            self._anchored = anchored
        return self.read(self._result, position)

    def read(self, value: Value, position: Position) -> Expression:
        return self._anchored if value is self._anchor else super().read(value, position)

    def finish(self, position: Position, anchored: Callable[[int, Position], Expression] | None = None) -> None:
        """Computes and stores the texel that starts here. `anchored` gives the anchor's element in each lane."""
        result, shape = self.nest.step.result, self._result.shape
        if not (result.texels or (result.type.dtype in TEXEL_TYPES and shape[-1] % LANES == 0)):
            for lane, at in self.lanes(shape, position):
                self.finish_one(at, anchored(lane, at) if anchored else None)
            return
        lanes = self._gathered(
            shape,
            position,
            -1,
            lambda n, at: self._element(at, anchored(n, at) if anchored else None),
            self._result.dtype,
        )
        place = self.nest.texel(result, self._locate(result, position, shape)[0], written=True)
        self.nest.assign(place, packed(lanes, place.dtype))

    def finish_one(self, position: Position, anchored: Expression | None = None) -> None:
        element = self._element(position, anchored)
        place = self.nest.element(self.nest.step.result, flatten(position, self._result.shape), written=True)
        self.nest.assign(place, element)


def _has_whole_texels(buffer: Buffer) -> bool:
    return buffer.type.dtype in TEXEL_TYPES and buffer.type.size % LANES == 0
