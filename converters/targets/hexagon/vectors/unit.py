"""Estimates the packets of a loop nest, so that the vectorizer can choose among its forms."""

import math
from collections.abc import Iterator, Sequence

from converters.ir.types import U32, ceil_divide, is_float
from converters.loops.expressions import (
    Apply,
    Element,
    Expression,
    Gather,
    Numbers,
    Total,
    dtype_of,
    lanes_of,
    with_parts,
)
from converters.loops.operations import Op
from converters.loops.statements import If, Loop, Statement, expressions_in, own_expressions
from converters.loops.vectorize import Cost
from converters.targets.hexagon.kernels.record import VECTOR
from converters.targets.hexagon.vectors.registers import (
    WORD,
    gather_strategy,
    lane_bytes,
    vectors_for,
    windows_of_pattern,
    windows_of_run,
)

# The operations of c/words.h and c/floats.h, with their rough instruction counts.
_ON_WORDS = {
    **dict.fromkeys([Op.ABS, Op.ADD, Op.AND, Op.NEGATE, Op.NOT, Op.OR, Op.SUBTRACT, Op.XOR, Op.LEADING_ZEROS], 1),
    **dict.fromkeys([Op.MAXIMUM, Op.MINIMUM, Op.SHIFT_LEFT, Op.SHIFT_RIGHT, Op.CONVERT], 1),
    **dict.fromkeys([Op.EQUAL, Op.GREATER, Op.GREATER_EQUAL, Op.MULTIPLY, Op.SHORT_PRODUCT, Op.ROUNDED_PRODUCT], 2),
    **dict.fromkeys([Op.SCALE_DOWN, Op.SCALE_DOWN_TWICE, Op.SHIFTED_PRODUCT], 6),
    **dict.fromkeys([Op.DIVIDE, Op.REMAINDER], 300),
}
_ON_FLOATS = {
    **dict.fromkeys([Op.ABS, Op.NEGATE], 1),
    **dict.fromkeys([Op.MAXIMUM, Op.MINIMUM, Op.EQUAL, Op.GREATER, Op.GREATER_EQUAL], 10),
    **dict.fromkeys([Op.CONVERT, Op.STEPS], 16),
    **dict.fromkeys([Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.EXP, Op.ROUND_EVEN], 40),
    **dict.fromkeys([Op.DIVIDE, Op.RECIPROCAL], 70),
    Op.SIGMOID: 150,
    Op.TANH: 550,
}
_ON_ANY = {Op.BITCAST: 0, Op.SELECT: 2}
_INSTRUCTIONS_A_PACKET = 2.5

# Costs in packets. Other scalar operations take half a packet on integers, and a whole one on floats.
_SLOW_SCALARS = {Op.DIVIDE: 10, Op.RECIPROCAL: 10, Op.REMAINDER: 15, Op.EXP: 15, Op.SIGMOID: 25, Op.TANH: 25}
_SCALAR_GATHER = 1.6
_MOST_INSTRUCTIONS = 160  # A longer loop body fills its packets without unrolling, and compiles slowly.


def is_on_floats(x: Apply | Total) -> bool:
    if x.op in _ON_ANY:
        return False
    return is_float(x.dtype) or (isinstance(x, Apply) and is_float(dtype_of(x.operands[0])))


class Hvx:
    kernel = "hvx_loops"
    most_lanes = VECTOR
    fewest_lanes = VECTOR // WORD
    least_gain = 100.0

    def __init__(self, takes_floats: bool) -> None:
        self._on_floats = _ON_FLOATS if takes_floats else {}

    def lanes_for(self, body: Sequence[Statement]) -> int:
        expressions = expressions_in(body)
        if (size := lane_bytes(expressions)) < WORD:
            return VECTOR // size
        if any(isinstance(x, Gather) and gather_strategy(x) == "table" for x in expressions):
            return VECTOR  # A table lookup takes as long for fewer lanes.
        each = sum(self._instructions(x) for x in expressions if isinstance(x, Apply) and x.lanes > 1)
        return self.fewest_lanes * next((count for count in (4, 2) if count * each <= _MOST_INSTRUCTIONS), 1)

    def cost(self, body: Sequence[Statement]) -> Cost:
        parts = list(_with_repeats(body, 1))
        size = lane_bytes([x for x, _ in parts])
        vector = sum(self._vector_instructions(x, size) * times for x, times in parts) / _INSTRUCTIONS_A_PACKET
        own = sum(_scalar_packets(x) * times for x, times in parts)
        gathered = sum(
            x.lanes * times for x, times in parts if isinstance(x, Gather) and gather_strategy(x) == "scalar"
        )
        # Scalar instructions fill free slots among the vector ones.
        return Cost(vector + own / 2, gathered * _SCALAR_GATHER) if vector else Cost(0, own)

    def _instructions(self, x: Apply | Total) -> float:
        """Returns the instructions that the operation takes per vector."""
        dtypes = [x.dtype, *map(dtype_of, x.operands)] if isinstance(x, Apply) else [x.dtype]
        if is_on_floats(x):
            return math.inf if U32 in dtypes else self._on_floats.get(x.op, math.inf)
        if U32 in dtypes and x.op in (Op.DIVIDE, Op.REMAINDER, Op.ABS):
            return math.inf
        return _ON_ANY[x.op] if x.op in _ON_ANY else _ON_WORDS.get(x.op, math.inf)

    def _vector_instructions(self, x: Expression, size: int) -> float:
        if isinstance(x, Total):
            # Each round of the reduction waits for the one before.
            return _INSTRUCTIONS_A_PACKET * 6 * (1 + min(self._instructions(x), 6))
        if lanes_of(x) == 1:
            return 0
        vectors = vectors_for(lanes_of(x), size)
        if any(dtype_of(part).itemsize > WORD for part in (x, *(x.operands if isinstance(x, Apply) else ()))):
            return math.inf
        if isinstance(x, Apply):
            return vectors * self._instructions(x)
        if isinstance(x, Element | Gather):
            return _access_instructions(x) + (vectors if x.dtype.itemsize < size else 0)
        return 0


def _access_instructions(x: Element | Gather) -> float:
    if isinstance(x, Element):
        return sum(
            2 if window.count == VECTOR else 4 if window.lies_in_one_vector(x) else 6 for window in windows_of_run(x)
        )
    if (way := gather_strategy(x)) != "pattern":
        return x.dtype.itemsize * (2 + 2 * ceil_divide(x.span, 32)) if way == "table" else 12
    assert isinstance(x.offsets, Numbers)
    if not x.first.index.terms:  # It is loaded once, before the loops.
        return 0
    windows = windows_of_pattern(x.offsets, x.dtype.itemsize)
    return sum(4 + 2.5 * ceil_divide(window.count, 32) for vector in windows for window in vector)


def _scalar_packets(x: Expression) -> float:
    if lanes_of(x) > 1 or not isinstance(x, Apply | Element):
        return 0
    if isinstance(x, Element):
        return 0.7
    return _SLOW_SCALARS.get(x.op, 1 if is_on_floats(x) else 0.5)


def _with_repeats(body: Sequence[Statement], times: int) -> Iterator[tuple[Expression, int]]:
    for statement in body:
        yield from ((part, times) for x in own_expressions(statement) for part in with_parts(x))
        if isinstance(statement, Loop | If):
            yield from _with_repeats(statement.body, times * (statement.length if isinstance(statement, Loop) else 1))
