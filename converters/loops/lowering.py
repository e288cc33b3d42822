"""From a legal graph to steps over buffers."""

import re
from collections.abc import Container, Sequence

import numpy as np

from converters.ir import Array, Graph, Origin, Shape, TensorType, Value, ops, parameter
from converters.ir.types import U8, compact
from converters.loops.elements import ELEMENT_RULES
from converters.loops.fusion import buffered_values, is_product, work_of
from converters.loops.index import Position, flatten
from converters.loops.nest import Nest
from converters.loops.nodes import Buffer, Expression, Jump, Number, Program, Step
from converters.loops.routines import Routine, call
from converters.loops.scatter import scatter_column
from converters.report import Kernel

GENERIC = "loops"

_WHOLE_STEPS = (call, ops.scatter, ops.carried, ops.while_, ops.final)


def why_not_lowerable(op: Value) -> str | None:
    return None if op.prim in ELEMENT_RULES or op.prim in _WHOLE_STEPS else f"{op.prim} has no loop nest"


def _identifier(number: int, origins: Sequence[Origin]) -> str:
    """Only letters and digits of a node's name reach the code."""
    words = re.findall(r"[A-Za-z0-9]+", origins[0].node if origins else "")
    return "_".join([f"step{number}", *words])[:56].rstrip("_")


class Lowering:
    """For one processor, with dense buffers. A target that stores or schedules otherwise overrides the public parts."""

    def __init__(self, graph: Graph, buffered: Container[Value]) -> None:
        self.graph, self.buffered = graph, buffered
        inputs = {name: Buffer(f"in{i}", x.type, "input", i) for i, (name, x) in enumerate(graph.inputs.items())}
        outputs = {name: Buffer(f"out{i}", x.type, "output", i) for i, (name, x) in enumerate(graph.outputs.items())}
        self.program = Program(inputs, outputs, [])
        self.buffers = {graph.inputs[name]: buffer for name, buffer in inputs.items()}
        self._weights: dict[tuple[Value, bool], tuple[Buffer, list[int]]] = {}
        self._scopes, self._done = ops.Scopes(graph), set(graph.inputs.values())
        # An output is computed straight into the caller's buffer.
        self._homes = {value: outputs[name] for name, value in graph.outputs.items()}
        for value, home in list(self._homes.items()):
            if value.prim is ops.reshape and value.operands[0] in buffered and value.operands[0].prim is not ops.final:
                self._homes.setdefault(value.operands[0], home)
        self.nest: Nest

    def run(self) -> Program:
        self._lower(self._scopes.outermost, frozenset())
        for name, value in self.graph.outputs.items():
            if self.buffers.get(value) is not self.program.outputs[name] and value.size:
                self._fill(value, self.program.outputs[name])
        return self.program

    def _lower(self, block: Sequence[Value], running: frozenset[int]) -> None:
        for op in block:
            self._done.add(op)
            home = self._homes.get(op)
            if op.prim is ops.while_:
                self._loop(op, running | {op.attrs["loop"]})
            elif op.prim is ops.final:
                self.buffers[op] = self.buffers[ops.parts_of(op.operands[0].operands).state[op.attrs["number"]]]
            elif op.prim is ops.reshape and home and home is self._homes.get(op.operands[0]):
                self.buffers[op] = home
            elif op in self.buffered:
                self.buffers[op] = self._fill(op, home)

    def _loop(self, op: Value, running: frozenset[int]) -> None:
        (condition, state, following), steps = ops.parts_of(op.operands), self.program.steps
        in_place = {x: y for x, y in zip(state, following, strict=True) if self._only_scatters_into(y, x, op)}
        for x in state:
            self.buffers[x] = self._fill(x.operands[0], self.workspace(f"t{len(steps)}", in_place.get(x, x)))
        self._homes |= {y: self.buffers[x] for x, y in in_place.items()}
        self._done.update(state)
        top = len(steps)
        self._lower(self._scopes.block([condition], self._done, running), running)
        self._fill(condition)
        test = steps[-1]
        self._lower(self._scopes.block(following, self._done, running), running)
        # All of the next state is computed before any of the old one is overwritten.
        staged = [self._fill(y) if y in state or y not in self.buffers else self.buffers[y] for y in following]
        for x, buffer in zip(state, staged, strict=True):
            if x not in in_place:
                self.buffers[source := parameter(x.type)] = buffer
                self._fill(source, self.buffers[x])
        test.jump, steps[-1].jump = Jump(len(steps), if_false=True), Jump(top)

    def _only_scatters_into(self, following: Value, state: Value, loop: Value) -> bool:
        """Then the state is updated where it lies, and stacking a row doesn't cost a copy of all rows."""
        is_update = following.prim is ops.scatter and following.operands[0] is state is not following.operands[2]
        is_alone = set(self.graph.users[state]) == {following, loop} and self.graph.users[following] == [loop]
        return is_update and is_alone and loop.operands.count(following) == 1

    def workspace(self, name: str, op: Value) -> Buffer:
        return Buffer(name, op.type, "workspace")

    def weight(self, name: str, x: Value) -> tuple[Buffer, list[int]]:
        """A buffer for a constant, and the order in which it holds the constant's axes."""
        order = list(range(x.rank))
        if all(user.prim is ops.matmul and user.operands[0] is not x for user in self.graph.users[x]):
            order[-2:] = order[:-3:-1]  # A column of a matrix is read from end to end.
        return weight_buffer(name, compact(x.array).transpose(order)), order

    def load(self, buffer: Buffer, position: Position, shape: Shape) -> Expression:
        """`shape` is the buffer's, or another of as many elements."""
        return self.nest.element(buffer, flatten(position, shape))

    def compute(self, op: Value) -> None:
        """Adds the statements that fill the step's result."""
        if op.prim is ops.scatter and op not in self.buffers:
            self.credit(op)
            with self.nest.loop(op.shape[1], "column") as column:
                scatter_column(self, op, column)
            return
        with self.nest.loops(op.shape, "i") as position:
            value = self.read(op, position)
            place = self.nest.element(self.nest.step.result, flatten(position, op.shape), written=True)
            self.nest.assign(place, value)

    def _fill(self, op: Value, buffer: Buffer | None = None) -> Buffer:
        buffer = buffer or self.workspace(f"t{len(self.program.steps)}", op)
        step = Step("", GENERIC, (), buffer)
        self.nest, self._credited = Nest(step), set[Value]()
        if op.prim is call and op not in self.buffers:
            self._call(op, op.attrs["routine"])
        else:
            self.compute(op)
        step.name = _identifier(len(self.program.steps), step.origins)
        self.program.steps.append(step)
        return buffer

    def _call(self, op: Value, routine: Routine) -> None:
        step, read = self.nest.step, [op.operands[index] for index in routine.reads]
        step.kernel = routine.name
        self.credit(op)
        buffers = []
        for x in read:
            while x not in self.buffers and x.prim is ops.reshape:
                x = x.operands[0]
            buffers.append(self._weight(x, whole=True)[0] if x.is_constant else self.buffers[x])
        buffers.append(step.result)
        if routine.scratch_bytes:
            buffers.append(Buffer("scratch", TensorType(U8, (routine.scratch_bytes,)), "workspace"))
        step.buffers.update({buffer: index >= len(read) for index, buffer in enumerate(buffers)})
        routine.emit(self.nest, buffers)

    def credit(self, op: Value) -> None:
        """Notes that the step computes this op."""
        step, inner = self.nest.step, op.attrs["routine"].meaning if op.prim is call else op
        step.origins = tuple(dict.fromkeys((*step.origins, *op.origins)))
        if op not in self._credited and (is_product(inner) or inner.attrs.get("kind") in ("conv", "matmul")):
            step.multiply_adds += work_of(op)
        self._credited.add(op)

    def _weight(self, x: Value, whole: bool) -> tuple[Buffer, list[int]]:
        if (x, whole) not in self._weights:
            name = f"w{len(self._weights)}"
            self._weights[x, whole] = (weight_buffer(name, x.array), []) if whole else self.weight(name, x)
        return self._weights[x, whole]

    def stored(self, value: Value, position: Position) -> tuple[Buffer, Position, Shape] | None:
        """The arguments of `load`, if the value is in memory."""
        if value.is_constant:
            if compact(value.array).size == 1:
                return None
            buffer, order = self._weight(value, whole=False)
            return buffer, [position[axis] for axis in order], buffer.type.shape
        viewed = value.operands[0] if value.prim is ops.reshape and value not in self.buffers else value
        return (self.buffers[viewed], position, value.shape) if viewed in self.buffers else None

    def read(self, value: Value, position: Position) -> Expression:
        if place := self.stored(value, position):
            return self.load(*place)
        if value.is_constant:
            return Number(np.asarray(compact(value.array)).item(), value.dtype)
        key = value, tuple(position)
        if key not in self.nest.known:
            self.nest.known[key] = ELEMENT_RULES[value.prim](self, value, position, **value.attrs)
            self.credit(value)
        return self.nest.known[key]


def describe_step(step: Step) -> Kernel:
    nodes = [origin.node for origin in step.origins]
    return Kernel(name=step.name, kernel=step.kernel, nodes=nodes, multiply_adds=step.multiply_adds)


def weight_buffer(name: str, data: Array) -> Buffer:
    return Buffer(name, TensorType(data.dtype, data.shape), "weights", data=data)


def lower_to_loops(graph: Graph) -> Program:
    return Lowering(graph, buffered_values(graph)).run()
