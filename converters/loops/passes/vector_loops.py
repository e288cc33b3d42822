"""Creates and unrolls vector loops, for a processor that has vector loads but scalar arithmetic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from converters.ir import DType
from converters.ir.types import ceil_divide, is_float
from converters.loops.buffers import Buffer
from converters.loops.expressions import Element, Expression, Lane, Local, Number, Pack, convert, map_parts
from converters.loops.index import ZERO, Index, Variable, always_within
from converters.loops.program import Program, Step
from converters.loops.statements import Assign, Axis, Define, If, Loop, Statement, map_body, outer_parallel_loops

# Gives the register element type for vectors of a buffer, or None if the buffer is only accessed by element.
VectorType = Callable[[Buffer], DType | None]


def split_vector_loops(program: Program, lanes_for: Callable[[Step, int], int]) -> Program:
    """Splits a step's innermost parallel loop into vectors. `lanes_for` gets its length, and returns 1 to keep it.

    for parallel i in 0 .. 10    →    for parallel i_block in 0 .. 3
                                          for vector(4) i in i_block * 4 .. 10
    """

    def split(step: Step) -> Step:
        loops, body = outer_parallel_loops(step.body)
        if not loops or (lanes := lanes_for(step, loops[-1].length)) == 1:
            return step
        *outer, inner = loops
        count, name = ceil_divide(inner.length, lanes), f"{inner.variable}_block"
        first = Index.of(Variable(name, 0, count - 1)) * lanes
        body = [Loop(Axis.VECTOR, inner.variable, lanes, first, inner.stop, body)]
        if count > 1:
            body = [Loop(Axis.PARALLEL, name, count, ZERO, ZERO + count, body)]
        for loop in reversed(outer):
            body = [replace(loop, body=body)]
        return replace(step, body=body)

    return program.map_steps(split)


@dataclass
class _LaneCopy:
    """Copies the body of a vector loop for one of its lanes."""

    variable: str
    value: Index
    suffix: str
    renamed: dict[str, str] = field(default_factory=dict)

    def _replacement(self, variable: Variable) -> Index | None:
        if variable.name == self.variable:
            return self.value
        name = self.renamed.get(variable.name)
        return None if name is None else Index.of(Variable(name, variable.low, variable.high))

    def index(self, x: Index) -> Index:
        return x.substituted(self._replacement) if x.terms else x

    def expression(self, x: Expression) -> Expression:
        if isinstance(x, Local):
            return Local(self.renamed[x.name], x.dtype, x.lanes) if x.name in self.renamed else x
        return self.index(x) if isinstance(x, Index) else map_parts(x, self.expression)

    def block(self, statements: Sequence[Statement], shared: set[str] | None = None) -> list[Statement]:
        """Copies statements. `shared` holds the lane-invariant locals that are already defined."""
        copied: list[Statement] = []
        for statement in statements:
            if isinstance(statement, Define):
                copied += self._definition(statement, shared)
            elif isinstance(statement, Assign):
                place = self.expression(statement.place)
                assert isinstance(place, Local | Element | Lane)
                copied.append(Assign(place, self.expression(statement.value)))
            elif isinstance(statement, If):
                copied += _guarded(
                    [(self.index(x), wanted) for x, wanted in statement.ranges], self.block(statement.body)
                )
            else:
                assert isinstance(statement, Loop), "a vector loop holds no call and no barrier"
                start, stop = self.expression(statement.start), self.expression(statement.stop)
                copied.append(replace(statement, start=start, stop=stop, body=self.block(statement.body)))
        return copied

    def _definition(self, statement: Define, shared: set[str] | None) -> list[Statement]:
        local, value = statement.local, self.expression(statement.value)
        if shared is not None and value is statement.value and not statement.mutable:
            if local.name in shared:
                return []
            shared.add(local.name)
            return [statement]
        self.renamed[local.name] = name = local.name + self.suffix
        return [Define(Local(name, local.dtype, local.lanes), value, statement.mutable)]


def _guarded(ranges: Sequence[tuple[Index, range]], body: list[Statement]) -> list[Statement]:
    if any(index.high < wanted.start or index.low >= wanted.stop for index, wanted in ranges):
        return []
    return body if always_within(*ranges) else [If(tuple(ranges), body)]


def _whole_vector(bodies: Sequence[Sequence[Statement]], lanes: int, vector_type: VectorType) -> Element | None:
    """Returns the vector that the lanes' last statements fill, if they store adjacent elements of one."""
    places = [body[-1].place if body and isinstance(body[-1], Assign) else None for body in bodies]
    first = places[0]
    if not isinstance(first, Element) or (dtype := vector_type(first.buffer)) is None:
        return None
    in_order = all(place == replace(first, index=first.index + lane) for lane, place in enumerate(places))
    if not in_order or divmod(first.index, lanes)[1] != ZERO:
        return None
    return replace(first, dtype=dtype, lanes=lanes)


def _unrolled(loop: Loop, vector_type: VectorType) -> list[Statement]:
    assert isinstance(loop.start, Index) and isinstance(loop.stop, Index)
    end, shared = loop.stop.offset, set[str]()
    indices = [loop.start + lane for lane in range(min(loop.length, end - loop.start.low))]
    bodies = [_LaneCopy(loop.variable, x, f"_{lane}").block(loop.body, shared) for lane, x in enumerate(indices)]
    # The first lane always exists, so what the lanes share is defined outside any guard.
    guards = [[(x, range(end))] if lane else [] for lane, x in enumerate(indices)]
    is_full = len(indices) == loop.length and all(always_within(*guard) for guard in guards)
    vector = _whole_vector(bodies, loop.length, vector_type)
    if vector is None or not (is_full or vector.buffer.packing):  # Only packed buffers have room for missing lanes.
        return [statement for guard, body in zip(guards, bodies, strict=True) for statement in _guarded(guard, body)]

    statements: list[Statement] = []
    elements: list[Expression] = [Number(0, vector.dtype)] * loop.length
    for lane, (guard, (*body, store)) in enumerate(zip(guards, bodies, strict=True)):
        assert isinstance(store, Assign)
        value = store.value if is_float(vector.dtype) else convert(store.value, vector.dtype)
        if always_within(*guard):
            statements += body
            elements[lane] = value
        else:
            elements[lane] = maybe = Local(f"{loop.variable}_value{lane}", vector.dtype)
            statements.append(Define(maybe, Number(0, vector.dtype), mutable=True))
            statements += _guarded(guard, [*body, Assign(maybe, value)])
    return [*statements, Assign(vector, Pack(tuple(elements), vector.dtype))]


def unroll_vector_loops(program: Program, vector_type: VectorType) -> Program:
    """Unrolls vector loops. Lane-invariant values are computed once, and the lanes' stores are merged into one.

    for vector(2) i in 2 * b .. 10         let v0_0 = exp(in0[2 * b])
        let v0 = exp(in0[i])          →    let v0_1 = exp(in0[2 * b + 1])
        out0[i] = v0                       out0[2 * b : 2] = (v0_0, v0_1)
    """

    def block(statements: Sequence[Statement]) -> list[Statement]:
        result: list[Statement] = []
        for statement in statements:
            statement = map_body(statement, block)
            if isinstance(statement, Loop) and statement.axis is Axis.VECTOR:
                result += _unrolled(statement, vector_type)
            else:
                result.append(statement)
        return result

    return program.map_steps(lambda step: replace(step, body=block(step.body)))
