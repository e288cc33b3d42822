"""From a legal graph to steps over buffers."""

import re
from collections.abc import Sequence

import numpy as np

from converters.ir import Graph, Origin, TensorType, Value, ops
from converters.ir.types import U8, compact
from converters.loops.elements import ELEMENT_RULES, Position
from converters.loops.fusion import buffered_values, is_product, work_of
from converters.loops.index import Index, flatten
from converters.loops.nest import Nest
from converters.loops.nodes import Buffer, Expression, Number, Program, Step
from converters.loops.routines import Routine, call

GENERIC = "loops"


def why_not_lowerable(op: Value) -> str | None:
    return None if op.prim in ELEMENT_RULES or op.prim is call else f"{op.prim} has no loop nest"


def _identifier(number: int, origins: Sequence[Origin]) -> str:
    """Only letters and digits of a node's name reach the code."""
    words = re.findall(r"[A-Za-z0-9]+", origins[0].node if origins else "")
    return "_".join([f"step{number}", *words])[:56].rstrip("_")


class _Lowering:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        inputs = {name: Buffer(f"in{i}", x.type, "input", i) for i, (name, x) in enumerate(graph.inputs.items())}
        outputs = {name: Buffer(f"out{i}", x.type, "output", i) for i, (name, x) in enumerate(graph.outputs.items())}
        self.program = Program(inputs, outputs, [])
        self.buffers = {graph.inputs[name]: buffer for name, buffer in inputs.items()}
        self._weights: dict[tuple[Value, bool], tuple[Buffer, list[int]]] = {}
        self.nest: Nest
        self._computed: dict[tuple[Value, tuple[Index, ...]], Expression] = {}

    def run(self) -> Program:
        buffered = buffered_values(self.graph)
        # An output is computed straight into the caller's buffer.
        homes = {value: self.program.outputs[name] for name, value in self.graph.outputs.items()}
        for op in self.graph.ops:
            if op in buffered:
                self._fill(homes.get(op) or Buffer(f"t{len(self.program.steps)}", op.type, "workspace"), op)
        for name, value in self.graph.outputs.items():
            if self.buffers.get(value) is not self.program.outputs[name] and value.size:
                self._fill(self.program.outputs[name], value)
        return self.program

    def _fill(self, buffer: Buffer, op: Value) -> None:
        step = Step("", GENERIC, (), buffer)
        self.nest, self._computed = Nest(step), {}
        if op.prim is call and op not in self.buffers:
            self._call(op, op.attrs["routine"])
        else:
            with self.nest.loops(op.shape, "i") as position:
                value = self.read(op, position)
                self.nest.assign(self.nest.element(buffer, flatten(position, op.shape), written=True), value)
        step.name = _identifier(len(self.program.steps), step.origins)
        self.program.steps.append(step)
        if not op.is_constant:
            self.buffers.setdefault(op, buffer)

    def _call(self, op: Value, routine: Routine) -> None:
        step, read = self.nest.step, [op.operands[index] for index in routine.reads]
        step.kernel = routine.name
        self._credit(op)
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

    def _credit(self, op: Value) -> None:
        step, inner = self.nest.step, op.attrs["routine"].meaning if op.prim is call else op
        step.origins = tuple(dict.fromkeys((*step.origins, *op.origins)))
        if is_product(inner) or inner.attrs.get("kind") in ("conv", "matmul"):
            step.multiply_adds += work_of(op)

    def _weight(self, x: Value, whole: bool) -> tuple[Buffer, list[int]]:
        """The buffer, and the order in which it holds the constant's axes."""
        if (x, whole) not in self._weights:
            order = list(range(x.rank))
            if not whole and all(user.prim is ops.matmul and user.operands[0] is not x for user in self.graph.users[x]):
                order[-2:] = order[:-3:-1]  # A column of a matrix is read from end to end.
            data = (x.array if whole else compact(x.array)).transpose(order)
            self._weights[x, whole] = (
                Buffer(f"w{len(self._weights)}", TensorType(x.dtype, data.shape), "weights", data=data),
                order,
            )
        return self._weights[x, whole]

    def read(self, value: Value, position: Position) -> Expression:
        if value.is_constant:
            if (distinct := compact(value.array)).size == 1:
                return Number(np.asarray(distinct).item(), value.dtype)
            buffer, order = self._weight(value, whole=False)
            return self.nest.element(buffer, flatten([position[axis] for axis in order], buffer.type.shape))
        viewed = value.operands[0] if value.prim is ops.reshape and value not in self.buffers else value
        if viewed in self.buffers:
            return self.nest.element(self.buffers[viewed], flatten(position, value.shape))
        key = value, tuple(position)
        if key not in self._computed:
            self._computed[key] = ELEMENT_RULES[value.prim](self, value, position, **value.attrs)
            self._credit(value)
        return self._computed[key]


def lower_to_loops(graph: Graph) -> Program:
    return _Lowering(graph).run()
