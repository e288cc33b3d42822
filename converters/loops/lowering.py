"""Lowers a legalized graph to steps over buffers."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from converters.ir import Graph, Module, Origin, TensorType, Value, ops, parameter
from converters.ir.builder import Trait
from converters.ir.module import SELECTOR
from converters.ir.types import U8, compact
from converters.loops.buffers import Buffer
from converters.loops.elements import ELEMENT_RULES
from converters.loops.expressions import Expression, Number
from converters.loops.fusion import buffered_values, is_product, work_of
from converters.loops.index import Position
from converters.loops.nest import Nest
from converters.loops.program import GENERIC, Block, Branch, Entry, Node, Program, Step, While
from converters.loops.routines import RESULT, SCRATCH, Routine, call
from converters.loops.scatter import scatter_column
from converters.loops.state import writable_at_once
from converters.loops.statements import Axis

_WHOLE_STEPS = (call, ops.scatter, ops.while_, ops.if_)


def why_not_lowerable(op: Value) -> str | None:
    return None if op.prim in ELEMENT_RULES or op.prim in _WHOLE_STEPS else f"{op.prim} has no loop nest"


def _identifier(number: int, origins: Sequence[Origin]) -> str:
    """Names a step after its source node. Only the letters and digits of the node's name reach the generated code."""
    words = re.findall(r"[A-Za-z0-9]+", origins[0].node if origins else "")
    return "_".join([f"step{number}", *words])[:56].rstrip("_")


@dataclass
class _Scope:
    """The state of lowering one graph, which is an entry point or a control-flow region."""

    graph: Graph
    buffered: Container[Value]  # The values that get a step of their own.
    buffers: dict[Value, Buffer]  # The buffers of the values computed so far.
    destinations: dict[Value, Buffer]  # Values to compute directly into a given buffer, such as an output.
    block: list[Node] = field(default_factory=list)
    results: dict[Value, list[Buffer]] = field(default_factory=dict)  # The results of loops and conditionals.


class Lowering:
    """Lowers for one processor with dense buffers. Other layouts and schedules override the public methods."""

    nest: Nest  # The nest of the step being built.
    _scope: _Scope

    def __init__(self) -> None:
        self._weights: dict[tuple[Value, bool], tuple[Buffer, list[int]]] = {}
        self._step_count = self._buffer_count = 0
        self._computed: dict[Value, None] = {}  # The ops that the step being built computes.
        self._entry: str | None = None

    @property
    def graph(self) -> Graph:
        return self._scope.graph

    @property
    def buffers(self) -> Mapping[Value, Buffer]:
        return self._scope.buffers

    def run(self, module: Module) -> Program:
        """Lowers a module. Entry points share inputs and outputs by name; if there are several, a byte selects one."""
        has_several = len(module.entries) > 1
        taken = module.input_types | ({SELECTOR: TensorType(U8, ())} if has_several else {})
        inputs = {name: Buffer(f"in{i}", type, "input", i) for i, (name, type) in enumerate(taken.items())}
        outputs = {name: Buffer(f"out{i}", x, "output", i) for i, (name, x) in enumerate(module.output_types.items())}
        kept = enumerate(module.state_types.items())
        state = {name: self.state(Buffer(f"state{i}", type, "workspace"), name) for i, (name, type) in kept}
        blocks = {}
        for entry, graph in module.entries.items():
            self._entry = entry if has_several else None
            blocks[module.numbers[entry]] = self._lower_entry(graph, inputs, outputs, state)
        body = blocks[0]
        for number in range(1, len(blocks)):
            body = [Branch(inputs[SELECTOR], blocks[number], body, equals=number)]
        entries = {
            name: Entry(
                module.numbers[name],
                [*_bytes_of(module.input_types, graph.inputs), 1],
                _bytes_of(outputs, graph.outputs),
            )
            for name, graph in module.entries.items()
            if has_several
        }
        program = Program(inputs, outputs, body, entries=entries)
        return replace(program, state=list(state.values())) if program.steps else program

    def _lower_entry(
        self, graph: Graph, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer], state: Mapping[str, Buffer]
    ) -> Block:
        buffered = self.stored_values(graph)
        direct = {**outputs, **{name: state[name] for name in writable_at_once(graph, state, buffered)}}
        arguments = [state.get(name) or inputs[name] for name in graph.inputs]
        self._scope = self._enter(graph, arguments, list(map(direct.get, graph.outputs)), buffered)
        self._lower_ops()
        self._deliver((x, direct[name]) for name, x in graph.outputs.items() if name in direct)
        self._hand_on([(x, state[name]) for name, x in graph.outputs.items() if name not in direct and x.size])
        return self._scope.block

    def state(self, buffer: Buffer, name: str) -> Buffer:
        """Returns the buffer for the state of this name, given a dense one."""
        return buffer

    def stored_values(self, graph: Graph) -> Container[Value]:
        return buffered_values(graph)

    def workspace(self, name: str, op: Value) -> Buffer:
        return Buffer(name, op.type, "workspace")

    def in_place(self, op: Value) -> Buffer | None:
        """Returns a buffer that already holds the op's result, if there is one. The op then needs no step."""
        return None

    def weight(self, name: str, x: Value) -> tuple[Buffer, list[int]]:
        """Returns a buffer for a constant, and the order in which it stores the constant's axes."""
        order = list(range(x.rank))
        if all(user.prim is ops.matmul and user.operands[0] is not x for user in self.graph.users[x]):
            order[-2:] = order[:-3:-1]  # Column-major, since a matmul reads whole columns.
        return Buffer.of_weights(name, compact(x.array).transpose(order)), order

    def compute(self, op: Value) -> str:
        """Adds the statements that fill the step's result, and returns the kernel's name."""
        if op.prim is call and op not in self.buffers:
            return self._call(op, op.attrs["routine"])
        if op.prim is ops.scatter and op not in self.buffers:
            self.credit(op)
            with self.nest.loop(Axis.PARALLEL, op.static_shape[1], "column") as column:
                scatter_column(self, op, column)
        else:
            with self.nest.loops(Axis.PARALLEL, op.static_shape, "i") as position:
                self.store(op, position)
        return GENERIC

    def store(self, op: Value, position: Position) -> None:
        """Computes one element of the step's result."""
        element = self.read(op, position)
        self.nest.assign(self.nest.element_at(self.nest.result, position, op.static_shape, written=True), element)

    def credit(self, op: Value) -> None:
        """Records that the current step computes this op."""
        self._computed[op] = None

    def stored(self, value: Value, position: Position) -> tuple[Buffer, Position, Sequence[int]] | None:
        """Locates a value in memory. Returns its buffer, the position, and the shape that the position refers to."""
        if value.is_constant:
            if compact(value.array).size == 1:
                return None
            buffer, order = self._weight(value, whole=False)
            return buffer, [position[axis] for axis in order], buffer.type.static_shape
        viewed = value.operands[0] if value.prim is ops.reshape and value not in self.buffers else value
        return (self.buffers[viewed], position, value.static_shape) if viewed in self.buffers else None

    def read(self, value: Value, position: Position) -> Expression:
        if place := self.stored(value, position):
            return self.nest.element_at(*place)
        if value.is_constant:
            return Number(np.asarray(compact(value.array)).item(), value.dtype)
        key = value, tuple(position)
        if key not in self.nest.known:
            self.nest.known[key] = ELEMENT_RULES[value.prim](self, value, position, **value.attrs)
            self.credit(value)
        return self.nest.known[key]

    def _enter(
        self,
        graph: Graph,
        arguments: Sequence[Buffer],
        wanted: Sequence[Buffer | None],
        buffered: Container[Value] | None = None,
    ) -> _Scope:
        buffered = self.stored_values(graph) if buffered is None else buffered
        destinations = {x: buffer for x, buffer in zip(graph.outputs.values(), wanted, strict=True) if buffer}
        for value, buffer in list(destinations.items()):
            source = value.operands[0] if value.prim is ops.reshape else None
            if source is not None and source in buffered and source.prim is not ops.get_result:
                destinations.setdefault(source, buffer)
        return _Scope(graph, buffered, dict(zip(graph.inputs.values(), arguments, strict=True)), destinations)

    def _lower_ops(self) -> None:
        scope = self._scope
        for op in scope.graph.ops:
            destination = scope.destinations.get(op)
            if op.prim is ops.while_:
                scope.results[op] = self._loop(op)
            elif op.prim is ops.if_:
                scope.results[op] = self._conditional(op)
            elif op.prim is ops.get_result:
                scope.buffers[op] = scope.results[op.operands[0]][op.attrs["number"]]
            elif op.prim is ops.reshape and destination and destination is scope.buffers.get(op.operands[0]):
                scope.buffers[op] = destination
            elif op in scope.buffered:
                scope.buffers[op] = (destination is None and self.in_place(op)) or self._step(op, destination)

    def _deliver(self, wanted: Iterable[tuple[Value, Buffer]]) -> None:
        """Copies the outputs that could not be computed directly into their buffers."""
        for value, buffer in wanted:
            if self.buffers.get(value) is not buffer and value.size:
                self._step(value, buffer)

    def _address_of(self, x: Value) -> Buffer:
        while x not in self.buffers and x.prim is ops.reshape:
            x = x.operands[0]
        return self._weight(x, whole=True)[0] if x.is_constant else self.buffers[x]

    def _conditional(self, op: Value) -> list[Buffer]:
        """Lowers a conditional. Both branches write their results to the same buffers."""
        outer, (flag, *captures) = self._scope, map(self._address_of, op.operands)
        wanted = {reader.attrs["number"]: outer.destinations.get(reader) for reader in self.graph.users[op]}
        results = [
            wanted.get(number) or Buffer(self.buffer_name(), x.type, "workspace")
            for number, x in enumerate(op.regions[0].outputs.values())
        ]
        blocks = []
        for region in op.regions:
            self._scope = self._enter(region, captures, results)
            self._lower_ops()
            self._deliver(zip(region.outputs.values(), results, strict=True))
            blocks.append(self._scope.block)
        self._scope = outer
        outer.block.append(Branch(flag, blocks[0], blocks[1]))
        return results

    def _loop(self, op: Value) -> list[Buffer]:
        outer, (condition, body) = self._scope, op.regions
        first, captures = ops.state_and_captures(op.operands, body)
        parts = list(zip(body.inputs.values(), body.outputs.values(), strict=False))
        in_place = [_only_scatters_into(body, now, following) for now, following in parts]
        state = [
            self._step(x, self.workspace(self.buffer_name(), following if is_in_place else now))
            for x, (now, following), is_in_place in zip(first, parts, in_place, strict=True)
        ]
        arguments = [*state, *map(self._address_of, captures)]
        test, flag = self._loop_test(condition, arguments)
        updated = [buffer if is_in_place else None for buffer, is_in_place in zip(state, in_place, strict=True)]
        self._scope = self._enter(body, arguments, updated)
        self._lower_ops()
        self._hand_on(list(zip(body.outputs.values(), state, strict=True)))
        outer.block.append(While(test, flag, self._scope.block))
        self._scope = outer
        return state

    def _loop_test(self, condition: Graph, arguments: Sequence[Buffer]) -> tuple[Block, Buffer]:
        self._scope = self._enter(condition, arguments, [None])
        self._lower_ops()
        (goes_on,) = condition.outputs.values()
        return self._scope.block, self.buffers.get(goes_on) or self._step(goes_on)

    def _hand_on(self, updates: Sequence[tuple[Value, Buffer]]) -> None:
        """Copies new values into a loop's or a module's state. All are computed before any old state is overwritten."""
        copies, state = [], {buffer for _, buffer in updates}
        for following, buffer in updates:
            source = self.buffers.get(following)
            if source is not buffer:
                copies.append((self._step(following) if source is None or source.owner in state else source, buffer))
        for source, buffer in copies:
            self._scope.buffers[copied := parameter(buffer.type)] = source
            self._step(copied, buffer)

    def buffer_name(self) -> str:
        self._buffer_count += 1
        return f"t{self._buffer_count - 1}"

    def _step(self, op: Value, result: Buffer | None = None) -> Buffer:
        """Adds a step that computes the op, or that copies it if it is already in memory."""
        self.nest = nest = Nest(result or self.workspace(self.buffer_name(), op))
        self._computed = {}
        kernel = self.compute(op)
        origins = _origins_of(self._computed)
        step = Step(
            name=_identifier(self._step_count, origins),
            kernel=kernel,
            origins=origins,
            result=nest.result,
            body=nest.body,
            buffers=nest.buffers,
            credited=_origins_of(sorted(self._computed, key=lambda x: (not _multiplies(x), _only_moves(x)))),
            multiply_adds=sum(work_of(inner) for inner in self._computed if _multiplies(inner)),
            bytes_moved=nest.bytes_moved,
            team_size=nest.team_size,
            entry=self._entry,
        )
        self._step_count += 1
        self._scope.block.append(step)
        return nest.result

    def _call(self, op: Value, routine: Routine) -> str:
        self.credit(op)
        read = {name: self._address_of(op.operands[number]) for name, number in routine.reads.items()}
        written = {RESULT: self.nest.result}
        if routine.scratch_bytes:
            written[SCRATCH] = Buffer("scratch", TensorType(U8, (routine.scratch_bytes,)), "scratch")
        self.nest.buffers |= dict.fromkeys(read.values(), False) | dict.fromkeys(written.values(), True)
        routine.emit(self.nest, read | written)
        return routine.name

    def _weight(self, x: Value, whole: bool) -> tuple[Buffer, list[int]]:
        if (x, whole) not in self._weights:
            name = f"w{len(self._weights)}"
            self._weights[x, whole] = (Buffer.of_weights(name, x.array), []) if whole else self.weight(name, x)
        return self._weights[x, whole]


def _bytes_of(names: Iterable[str], used: Mapping[str, Value]) -> list[int]:
    return [used[name].type.nbytes if name in used else 0 for name in names]


def _origins_of(computed: Iterable[Value]) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(origin for op in computed for origin in op.origins))


def _only_moves(op: Value) -> bool:
    return Trait.MOVEMENT in op.prim.traits or not op.operands


def _multiplies(op: Value) -> bool:
    return is_product(op.attrs["routine"].meaning if op.prim is call else op)


def _only_scatters_into(body: Graph, now: Value, following: Value) -> bool:
    """True if this loop state can be updated in place, so that appending a row does not copy all rows."""
    is_update = following.prim is ops.scatter and following.operands[0] is now is not following.operands[2]
    is_alone = body.users[now] == [following] and not body.users[following] and not body.is_output(now)
    return is_update and is_alone and list(body.outputs.values()).count(following) == 1


def lower_to_loops(graph: Graph) -> Program:
    return Lowering().run(Module.of(graph))
