"""Keeps pairs of an output and an input inside the artifact, as state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from converters.diagnostics import Code, ConversionError, error
from converters.ir import Array, Graph, Module, TensorType, Value, constant, ops, parameter
from converters.ir.builder import building
from converters.ir.rewrite import substituted
from converters.ir.symbols import is_symbolic
from converters.ir.types import I32
from converters.passes import PassContext
from converters.passes.padding.interface import unused_name


@dataclass(frozen=True, eq=False)
class StatePair:
    """An output whose value is an input of the calls that follow. The state has the input's name."""

    output: str
    input: str
    initial: Array  # It broadcasts to the input's shape.


def invalid_state(problem: str, hint: str) -> ConversionError:
    return ConversionError(error(Code.INVALID_OPTION, f'Option "state": {problem}.', hint))


def require_fitting(module: Module, pairs: Sequence[StatePair]) -> None:
    """Refuses pairs whose tensors don't have one fixed type."""
    if pairs and (origin := next(iter(module.measures.values()), None)):
        problem = f'the size of "{origin.node}" depends on the data, and a run that exceeds it would spoil the state'
        raise invalid_state(problem, "Pass the state in and out, or cut the model before that node.")
    graphs = module.entries.values()
    for pair in pairs:
        taken = [(f'input "{pair.input}"', x.inputs[pair.input]) for x in graphs if pair.input in x.inputs]
        given = [(f'output "{pair.output}"', x.outputs[pair.output]) for x in graphs if pair.output in x.outputs]
        for what, x in (ends := [*taken, *given]):
            if is_symbolic(x.shape):
                problem = f"{what} is {x.type}, and state needs a fixed shape"
                raise invalid_state(problem, 'Bind its dimensions with "dims". For a KV cache, use the option "llm".')
            if x.type != ends[0][1].type:
                problem = f"{ends[0][0]} is {ends[0][1].type}, but {what} is {x.type}"
                raise invalid_state(problem, 'Pair tensors of one type. For a KV cache, use the option "llm".')


def initial_state(module: Module, pairs: Sequence[StatePair]) -> dict[str, Array]:
    inputs = {name: x for graph in module.entries.values() for name, x in graph.inputs.items()}
    read = ((pair, inputs[pair.input]) for pair in pairs if pair.input in inputs)
    return {pair.input: np.broadcast_to(pair.initial, x.static_shape).astype(x.dtype) for pair, x in read}


def _with_state(graph: Graph, pairs: Sequence[StatePair], flags: Mapping[str, str]) -> Graph:
    inputs, starts = dict(graph.inputs), dict[Value, Value]()
    written = {pair.input: graph.outputs[pair.output] for pair in pairs if pair.output in graph.outputs}
    outputs = {name: x for name, x in graph.outputs.items() if all(name != pair.output for pair in pairs)}
    if taken := sorted(outputs.keys() & {pair.input for pair in pairs}):
        raise invalid_state(f'"{taken[0]}" is also the name of an output', "Pair that output too, or rename it.")
    with building():
        for name, initial in {pair.input: pair.initial for pair in pairs if pair.input in flags}.items():
            if name in inputs:
                old = inputs[name]
                inputs[name], inputs[flags[name]] = parameter(old.type), parameter(TensorType(I32, ()))
                first = constant(np.broadcast_to(initial.astype(old.dtype), old.static_shape))
                starts[old] = ops.select(inputs[flags[name]] > 0, inputs[name], first)
        outputs |= written | {flags[name]: constant(1, I32) for name in written if name in flags}
        return Graph(inputs, dict(zip(outputs, substituted(list(outputs.values()), starts), strict=True)))


def pairs_to_state(module: Module, context: PassContext, pairs: Sequence[StatePair]) -> Module:
    """Takes the pairs out of the interface. State starts as zeros, so any other initial value gets a flag.

    h/next = f(x, h)    →    h = f(x, select(h/is set, h, initial)); h/is set = 1
    """
    context.stop_on_errors()  # A refused node's results have guessed types.
    names = {name for graph in module.entries.values() for name in (*graph.inputs, *graph.outputs)}
    flags = {pair.input: unused_name(f"{pair.input}/is set", names) for pair in pairs if pair.initial.any()}
    state, manifest = [*dict.fromkeys(pair.input for pair in pairs), *flags.values()], context.manifest
    manifest.inputs = [info for info in manifest.inputs if info.name not in state]
    manifest.outputs = [info for info in manifest.outputs if all(info.name != pair.output for pair in pairs)]
    if not manifest.outputs:
        raise invalid_state(
            "it leaves the model without an output", "Export a copy of that tensor as a further output."
        )
    return replace(module.map(lambda graph: _with_state(graph, pairs, flags)), state=state)
