"""Adapts the lowering to Hexagon: which ops fuse, and which slices and concats need no copy."""

import math
from collections.abc import Container

from converters.ir import Graph, Module, Trait, Value, ops
from converters.ir.types import compact
from converters.loops.buffers import Buffer
from converters.loops.fusion import buffered_values
from converters.loops.lowering import Lowering
from converters.loops.program import Program
from converters.loops.routines import call
from converters.targets.hexagon.kernels.record import VECTOR


def _reduces_its_last_axis(op: Value) -> bool:
    """True for a reduction over the innermost axes, which gets a step of its own.

    Its lanes run along the reduced axis, while the ops after it are faster with lanes along the results.
    """
    if op.prim is not ops.reduce or op.static_size < VECTOR // 4:
        return False
    shape = op.operands[0].static_shape
    return bool(op.attrs["axes"]) and math.prod(shape[max(op.attrs["axes"]) + 1 :]) == 1


def _reduced_concats(graph: Graph) -> list[Value]:
    """Returns the concats that would fuse into a reduction, where their conditions keep its loops scalar."""
    reduced: set[Value] = set()
    for op in reversed(graph.ops):
        is_fusing = Trait.ELEMENTWISE in op.prim.traits or op.prim in (ops.reshape, ops.transpose)
        if op.prim is ops.reduce or (is_fusing and op in reduced):
            reduced.update(op.operands)
    return [op for op in reduced if op.prim is ops.concat]


def _regrouped_for_concats(graph: Graph) -> list[Value]:
    """Returns the values whose rows are cut up anew for a concat. If they fused, each lane would need a division."""
    parts = (x for op in graph.ops if op.prim is ops.concat for x in op.operands if x.prim is ops.reshape and x.size)
    lengths = ((x.operands[0], sorted(math.prod(y.static_shape[-1:]) for y in (x, *x.operands))) for x in parts)
    return [whole for whole, (short, long) in lengths if long % short and Trait.ELEMENTWISE in whole.prim.traits]


def _start_of_slice(op: Value) -> int | None:
    """Returns a slice's byte offset if the slice is contiguous and vector-aligned."""
    if op.prim is not ops.slice_ or not op.size:
        return None
    whole, start, step = op.operands[0].static_shape, 0, op.dtype.itemsize
    for axis in reversed(range(op.rank)):
        size = op.static_shape[axis]
        if size > 1 and (op.attrs["strides"][axis] != 1 or op.static_shape[axis + 1 :] != whole[axis + 1 :]):
            return None
        start, step = start + op.attrs["starts"][axis] * step, step * whole[axis]
    return None if start % VECTOR else start


def _joins_runs(op: Value) -> bool:
    """True if every operand of a concat is a contiguous, vector-aligned part of the result."""
    if op.prim is not ops.concat or math.prod(op.static_shape[: op.attrs["axis"]]) > 1:
        return False
    return all(x.size for x in op.operands) and not any(x.type.nbytes % VECTOR for x in op.operands[:-1])


def _producer(graph: Graph, part: Value) -> Value | None:
    """Returns the op that can write an operand of a concat in place, which requires that it has no other user."""
    while part.prim is ops.reshape and graph.has_one_use(part):
        part = part.operands[0]
    is_free = part.operands and not part.is_constant and graph.has_one_use(part)
    return part if is_free and part.prim is not ops.get_result else None


class HexagonLowering(Lowering):
    def __init__(self, module: Module) -> None:
        super().__init__()
        # A loop body may overwrite its state, so slices become views only in the entry graphs.
        self._entries = list(module.entries.values())
        self._parts: dict[Value, tuple[Value, int]] = {}  # Maps a producer to its concat and its offset there.
        self._joined: dict[Value, Buffer] = {}
        calls = (op for graph in self._entries for op in graph.all_ops if op.prim is call)
        self._read_by_kernels = {op.operands[number] for op in calls for number in op.attrs["routine"].reads.values()}

    def weight(self, name: str, x: Value) -> tuple[Buffer, list[int]]:
        """Keeps the layout of a matrix that a kernel reads too, so that entry points share one copy of it."""
        if len(self._entries) > 1 and x in self._read_by_kernels:
            return Buffer.of_weights(name, compact(x.array)), list(range(x.rank))
        return super().weight(name, x)

    def stored_values(self, graph: Graph) -> Container[Value]:
        apart = {*filter(_reduces_its_last_axis, graph.ops), *_reduced_concats(graph), *_regrouped_for_concats(graph)}
        stored = buffered_values(graph, apart=apart)
        for op in graph.ops:
            if op in stored and _joins_runs(op) and not _is_delivered(graph, op):
                self._plan_in_place(graph, op)
        return stored | {producer for producer in self._parts if producer in graph.users}

    def _plan_in_place(self, graph: Graph, concat: Value) -> None:
        parts, offset = {}, 0
        for part in concat.operands:
            producer = _producer(graph, part)
            if producer is None or producer in parts:
                return
            parts[producer], offset = (concat, offset), offset + part.type.nbytes
        self._parts |= parts

    def workspace(self, name: str, op: Value) -> Buffer:
        if op not in self._parts:
            return super().workspace(name, op)
        concat, offset = self._parts[op]
        if concat not in self._joined:
            self._joined[concat] = self.workspace(self.buffer_name(), concat)
        return self._joined[concat].view(name, op.type, offset)

    def in_place(self, op: Value) -> Buffer | None:
        if op in self._joined:
            return self._joined[op]
        if (start := _start_of_slice(op)) is None or op in self._parts:
            return None
        source = self.buffers.get(op.operands[0])
        if source is None or source.space != "workspace" or self.graph not in self._entries:
            return None
        return source.view(self.buffer_name(), op.type, start)


def _is_delivered(graph: Graph, op: Value) -> bool:
    """True if the op is written directly to the caller's buffer or to a loop's state."""
    return any(graph.is_output(x) for x in (op, *(user for user in graph.users[op] if user.prim is ops.reshape)))


def lower_for_hexagon(module: Module) -> Program:
    return HexagonLowering(module).run(module)
