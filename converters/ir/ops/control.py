"""Loops. A loop's body lies in the same graph as everything else, so passes rewrite it without knowing of loops.

An op is inside a loop if it depends on one of the loop's `carried` values. All others are computed before it.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from converters.ir.builder import credited_to, primitive
from converters.ir.graph import Graph, Value, in_order
from converters.ir.rewrite import rebuilt
from converters.ir.types import BOOL, TensorType, require

_NO_LOOPS: frozenset[int] = frozenset()


@primitive()
def carried(first: Value, *, loop: int, number: int) -> TensorType:
    """One part of a loop's state, as it is at the top of an iteration."""
    return first.type


carried.worth_folding = lambda *_, **__: False


class LoopParts(NamedTuple):
    condition: Value
    state: Sequence[Value]
    following: Sequence[Value]  # The state of the next iteration.


def parts_of(operands: Sequence[Value]) -> LoopParts:
    count = len(operands) // 2
    return LoopParts(operands[0], operands[1 : 1 + count], operands[1 + count :])


@primitive()
def while_(*operands: Value, loop: int) -> TensorType:
    """Takes the parts of a loop, flattened. Only `final` reads it."""
    condition, state, following = parts_of(operands)
    require(condition.type == TensorType(BOOL, ()), f"the condition is {condition.type}, not one bool")
    require([x.type for x in state] == [x.type for x in following], "the body changes the types of the loop's state")
    return condition.type


@primitive()
def final(loop: Value, *, number: int) -> TensorType:
    """One part of the state, once the condition is false."""
    return parts_of(loop.operands).state[number].type


def while_loop(
    loop: int,
    first: Sequence[Value],
    condition: Callable[[list[Value]], Value],
    body: Callable[[list[Value]], Sequence[Value]],
) -> list[Value]:
    """`loop` is a number that no other loop in the graph has. What the body hands on unchanged is no state."""
    state = [carried(x, loop=loop, number=number) for number, x in enumerate(first)]
    goes_on, following = condition(state), body(state)
    require(len(following) == len(state), f"the body gives {len(following)} values for {len(state)}")
    fixed = {x: start for x, start, y in zip(state, first, following, strict=True) if x is y and x.size}
    goes_on, *following = substituted([goes_on, *following], fixed)
    changing = [number for number, x in enumerate(state) if x.size and x not in fixed]
    if not changing:
        return list(first)
    op = while_(goes_on, *(state[n] for n in changing), *(following[n] for n in changing), loop=loop)
    return [final(op, number=changing.index(n)) if n in changing else x for n, x in enumerate(first)]


def substituted(roots: Sequence[Value], replacements: Mapping[Value, Value]) -> list[Value]:
    """The roots as they would be, had they been built from other values."""
    new = dict(replacements)
    for op in in_order(roots, stop=replacements.__contains__) if new else ():
        if op not in new and any(x in new for x in op.operands):
            with credited_to(op):
                new[op] = rebuilt(op, [new.get(x, x) for x in op.operands])
    return [new.get(root, root) for root in roots]


class Scopes:
    """Which loops each op of a graph is inside."""

    def __init__(self, graph: Graph) -> None:
        self._inside: dict[Value, frozenset[int]] = {}
        for op in graph.ops:
            loops = _NO_LOOPS.union(*(self._inside[x] for x in op.operands if x in self._inside))
            if op.prim in (carried, while_):
                loops = loops | {op.attrs["loop"]} if op.prim is carried else loops - {op.attrs["loop"]}
            if loops:
                self._inside[op] = loops
        self.outermost = [op for op in graph.ops if op not in self._inside]

    def of(self, op: Value) -> frozenset[int]:
        return self._inside.get(op, _NO_LOOPS)

    def block(self, roots: Iterable[Value], known: Container[Value], running: frozenset[int]) -> list[Value]:
        """What is left to compute for the roots while these loops run. Inner loops compute their own."""
        return [op for op in in_order(roots, stop=known.__contains__) if op not in known and self.of(op) <= running]
