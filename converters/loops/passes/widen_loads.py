"""Loads whole vectors, so that neighbouring elements share one read."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from converters.loops.buffers import Buffer
from converters.loops.expressions import Element, Expression, Lane, Local, Pack, map_parts
from converters.loops.index import ZERO
from converters.loops.passes.vector_loops import VectorType
from converters.loops.program import Program, Step
from converters.loops.statements import Assign, Define, If, Loop, Statement


class _Widener:
    def __init__(self, step: Step, lanes: int, vector_type: VectorType) -> None:
        self._lanes, self._numbers = lanes, itertools.count()
        readable = (x for x, written in step.buffers.items() if not written and _has_whole_vectors(x, lanes))
        self._types = {buffer: vector_type(buffer) for buffer in readable}

    def block(self, statements: Sequence[Statement], outer: dict[Element, Local]) -> list[Statement]:
        """Widens the loads of a block. `outer` holds the vectors that were loaded before it."""
        loaded, result = dict(outer), list[Statement]()

        def widened(x: Expression) -> Expression:
            if not isinstance(x, Element):
                return _unpacked(map_parts(x, widened))
            if x.lanes > 1 or (dtype := self._types.get(x.buffer)) is None:
                return x
            number, lane = divmod(x.index, self._lanes)
            if lane.terms and not x.buffer.is_image:  # An image can't be read by element.
                return x
            vector = Element(x.buffer, number * self._lanes, dtype, x.row, self._lanes)
            if vector not in loaded:
                loaded[vector] = Local(f"vector{next(self._numbers)}", dtype, self._lanes)
                result.append(Define(loaded[vector], vector))
            return Lane(loaded[vector], lane, x.dtype)

        for statement in statements:
            if isinstance(statement, Define):
                if isinstance(statement.value, Element) and statement.value.lanes > 1 and not statement.mutable:
                    loaded[statement.value] = statement.local
                statement = Define(statement.local, widened(statement.value), statement.mutable)
            elif isinstance(statement, Assign):
                statement = Assign(statement.place, widened(statement.value))
            elif isinstance(statement, Loop | If):
                statement = replace(statement, body=self.block(statement.body, loaded))
            result.append(statement)
        return result


def _has_whole_vectors(buffer: Buffer, lanes: int) -> bool:
    return buffer.packing.lanes == lanes if buffer.packing else buffer.type.size % lanes == 0


def _unpacked(x: Expression) -> Expression:
    """Simplifies a pack of all lanes of a vector, in order, to that vector."""
    if isinstance(x, Pack) and isinstance(first := x.elements[0], Lane) and isinstance(vector := first.vector, Local):
        lanes = tuple(Lane(vector, ZERO + lane, x.dtype) for lane in range(vector.lanes))
        if vector.dtype == x.dtype and x.elements == lanes:
            return vector
    return x


def widen_loads(program: Program, lanes: int, vector_type: VectorType) -> Program:
    """Replaces element loads by vector loads where the lane is known and the step doesn't write the buffer.

    let v0 = exp(in0[2 * b])               let vector0 = in0[2 * b : 2]
    let v1 = exp(in0[2 * b + 1])      →    let v0 = exp(vector0[0])
                                           let v1 = exp(vector0[1])
    """
    return program.map_steps(lambda step: replace(step, body=_Widener(step, lanes, vector_type).block(step.body, {})))
