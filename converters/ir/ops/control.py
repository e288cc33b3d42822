"""Loops and conditionals, and the tuples that hold their several results."""

from collections.abc import Callable, Sequence
from functools import partial

from converters.ir.builder import credited_to, parameter, primitive, uniform_value
from converters.ir.graph import Graph, Value
from converters.ir.ops.elementwise import select
from converters.ir.regions import close, numbered_graph, trace, with_fewer_captures
from converters.ir.rewrite import inline_region, rebuilt
from converters.ir.types import BOOL, TensorType, TupleType, require

_ONE_BOOL = TensorType(BOOL, ())


@primitive()
def tuple_(*parts: Value) -> TensorType:
    """Bundles values, so that a rewrite can replace an op with several results. `get_result` folds it away."""
    return TupleType.of(x.type for x in parts)


@primitive()
def get_result(op: Value, *, number: int) -> TensorType:
    assert isinstance(op.type, TupleType)
    return op.type.parts[number]


@get_result.simplifier
def _part_of_tuple(op: Value, *, number: int) -> Value | None:
    return op.operands[number] if op.prim is tuple_ else None


def results_of(op: Value) -> list[Value]:
    assert isinstance(op.type, TupleType)
    return [get_result(op, number=number) for number in range(len(op.type.parts))]


def _output_types(region: Graph) -> list[TensorType]:
    return [x.type for x in region.outputs.values()]


def _check_inputs(operands: Sequence[Value], regions: Sequence[Graph]) -> None:
    for region in regions:
        fits = [x.type for x in region.inputs.values()] == [x.type for x in operands]
        require(fits, "a region's inputs do not have the types of its operands")


@primitive()
def while_(*operands: Value, regions: Sequence[Graph]) -> TensorType:
    """Runs a loop. The operands are the initial state, then the captures. It means:

    condition, body = regions
    while condition(*state, *captures):
        state = body(*state, *captures)
    return state
    """
    condition, body = regions
    _check_inputs(operands, regions)
    require(_output_types(condition) == [_ONE_BOOL], "the condition is not one bool")
    state = [x.type for x in operands[: len(body.outputs)]]
    require(_output_types(body) == state, "the body changes the types of the loop's state")
    return TupleType.of(state)


def state_and_captures(loop_operands: Sequence[Value], body: Graph) -> tuple[Sequence[Value], Sequence[Value]]:
    return loop_operands[: len(body.outputs)], loop_operands[len(body.outputs) :]


@while_.simplifier
def _unchanged_state_as_captures(*operands: Value, regions: Sequence[Graph]) -> Value | None:
    condition, body = regions
    inputs, outputs = list(body.inputs.values()), list(body.outputs.values())
    changing = [n for n, following in enumerate(outputs) if following is not inputs[n] and following.size != 0]
    if len(changing) == len(outputs):
        return None
    results = list(operands[: len(outputs)])
    if changing:
        order = [*changing, *(n for n in range(len(operands)) if n not in changing)]

        def reordered(region: Graph, kept: Sequence[Value]) -> Graph:
            own = list(region.inputs.values())
            return numbered_graph([own[n] for n in order], kept)

        smaller = [reordered(condition, [*condition.outputs.values()]), reordered(body, [outputs[n] for n in changing])]
        loop = while_(*(operands[n] for n in order), regions=smaller)
        for number, final in zip(changing, results_of(loop), strict=True):
            results[number] = final
    return tuple_(*results)


@while_.simplifier
def _loop_with_fewer_captures(*operands: Value, regions: Sequence[Graph]) -> Value | None:
    state, captures = state_and_captures(operands, regions[1])
    fewer = with_fewer_captures(captures, regions)
    return None if fewer is None else while_(*state, *fewer[0], regions=fewer[1])


@primitive()
def if_(condition: Value, *captures: Value, regions: Sequence[Graph]) -> TensorType:
    """Runs exactly one of two regions. It means:

    then, otherwise = regions
    return then(*captures) if condition else otherwise(*captures)
    """
    then, otherwise = regions
    _check_inputs(captures, regions)
    require(condition.type == _ONE_BOOL, f"the condition is {condition.type}, not one bool")
    require(_output_types(then) == _output_types(otherwise), "its branches give different types")
    return TupleType.of(_output_types(then))


@if_.simplifier
def _known_branch(condition: Value, *captures: Value, regions: Sequence[Graph]) -> Value | None:
    if (known := uniform_value(condition)) is None:
        return None
    return tuple_(*inline_region(regions[0 if known else 1], captures))


@if_.simplifier
def _nothing_to_skip(condition: Value, *captures: Value, regions: Sequence[Graph]) -> Value | None:
    computes = any(op.operands for region in regions for op in region.ops)
    return None if computes else both_branches(condition, *captures, regions=regions)


@if_.simplifier
def _conditional_with_fewer_captures(condition: Value, *captures: Value, regions: Sequence[Graph]) -> Value | None:
    fewer = with_fewer_captures(captures, regions)
    return None if fewer is None else if_(condition, *fewer[0], regions=fewer[1])


for _prim in (tuple_, while_, if_):
    _prim.worth_folding = lambda *_, **__: False


def both_branches(condition: Value, *captures: Value, regions: Sequence[Graph]) -> Value:
    """Rewrites a conditional, and those nested in it, as selects. Both branches then run."""
    sides = []
    for region in regions:
        new = dict(zip(region.inputs.values(), captures, strict=True))
        for op in region.ops:
            operands = [new[x] for x in op.operands]
            with credited_to(op):
                new[op] = both_branches(*operands, **op.attrs) if op.prim is if_ else rebuilt(op, operands)
        sides.append([new[x] for x in region.outputs.values()])
    return tuple_(*(select(condition, a, b) for a, b in zip(*sides, strict=True)))


def while_loop(
    first: Sequence[Value], condition: Callable[[list[Value]], Value], body: Callable[[list[Value]], Sequence[Value]]
) -> list[Value]:
    """Builds a loop and returns its final state. Both functions take the state, and may capture outer values."""
    state = [parameter(x.type) for x in first]
    traces = [trace(lambda: [condition(state)]), trace(partial(body, state))]
    require(len(traces[1].results) == len(state), f"the body gives {len(traces[1].results)} values for {len(state)}")
    captures, regions = close(traces, state)
    return results_of(while_(*first, *captures, regions=regions))


def conditional(
    condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
) -> list[Value]:
    """Builds a conditional and returns its results. If the condition is constant, only its branch is traced."""
    if condition.is_constant:
        return list(then() if condition.array.item() else otherwise())
    captures, regions = close([trace(then), trace(otherwise)])
    return results_of(if_(condition, *captures, regions=regions))
