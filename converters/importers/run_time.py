"""Collects what an importer leaves to run time: data-dependent sizes, and random numbers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from converters.diagnostics import Code, Diagnostic, NodeError
from converters.ir import Graph, Module, Origin, Shape, TensorType, Value, ops, parameter
from converters.ir.builder import OPAQUE, current_builder
from converters.ir.graph import in_order
from converters.ir.module import MAIN, Draw, count_output
from converters.ir.symbols import LARGEST, Dim, Symbols
from converters.ir.types import I32
from converters.passes.padding.interface import unused_name

CUT_BEFORE_IT = 'Cut the model before it with the option "cut_outputs", and do this step in the application.'
_STAND_IN_BOUND = 1024  # For a size that has none, so that the nodes after it are still looked at.


class Measure(NamedTuple):
    """A size that the data decides."""

    value: Value  # An int32 scalar.
    origin: Origin


@dataclass
class RunTime:
    symbols: Symbols
    max_dims: Mapping[str, int]
    instead_of_measuring: str | None = None  # A hint, where the artifact can have no size that the data decides.
    measures: dict[str, Measure] = field(default_factory=dict)
    draws: list[Draw] = field(default_factory=list)
    seed: Value = field(default_factory=lambda: parameter(TensorType(I32, (1,))))
    asked_for: set[str] = field(default_factory=set)  # The entries of `max_dims` that nodes looked for.
    refusals: list[Diagnostic] = field(default_factory=list)

    def module_of(self, graph: Graph) -> Module:
        """Adds what the import left to the run: the seed as an input, and each measured size as an output."""
        seed = unused_name("seed", {*graph.inputs, *graph.outputs}) if self.draws else None
        inputs = {**graph.inputs, **({seed: self.seed} if seed else {})}
        counts = {count_output(name): measure.value for name, measure in self.measures.items()}
        graph = Graph(inputs, counts | dict(graph.outputs)) if seed or counts else graph
        measures = {name: measure.origin for name, measure in self.measures.items()}
        return Module({MAIN: graph}, (), self.symbols, measures, seed, self.draws)


_current: ContextVar[RunTime | None] = ContextVar("run_time", default=None)


@contextmanager
def importing_for(run_time: RunTime) -> Iterator[None]:
    token = _current.set(run_time)
    try:
        yield
    finally:
        _current.reset(token)


def _run_time(reason: str) -> RunTime:
    if (run_time := _current.get()) is None:
        raise NodeError(f"{reason}, and the model must be static here", CUT_BEFORE_IT)
    if current_builder().made is not None:
        raise NodeError(f"{reason}, which is not supported inside a loop or a conditional", CUT_BEFORE_IT)
    return run_time


def measured(count: Value, most: int | None = None) -> Dim:
    """Turns a computed number into a size. `most` is the bound that follows from the model, if any does."""
    if (known := ops.known_sizes(count)) is not None:
        size: Dim = known.item()
        return size
    run_time, origin = _run_time("its output shape depends on data"), current_builder().origins[0]
    if hint := run_time.instead_of_measuring:
        raise NodeError("its output shape depends on data", f"{hint} Or: {CUT_BEFORE_IT}")
    count = ops.clip(count.reshape(()), 0, LARGEST).astype(I32)
    run_time.asked_for.add(origin.node)
    bounds = [x for x in (most, run_time.max_dims.get(origin.node)) if x is not None and x < LARGEST]
    name = next((name for name, earlier in run_time.measures.items() if earlier.value is count), None)
    if name is None:
        if not bounds:
            hint = f"Give the most that it may be: --option 'max_dims={{\"{origin.node}\": N}}'."
            refusal = NodeError("its length depends on data, and has no bound", hint, Code.UNBOUND_DIMENSION)
            if not any(x.prim is OPAQUE for x in in_order([count])):  # After a refused node, it may only seem so.
                run_time.refusals.append(origin.blame(refusal))
            bounds = [_STAND_IN_BOUND]
        name = unused_name(origin.node, run_time.symbols.examples)
        run_time.measures[name] = Measure(count, origin)
        run_time.symbols.measured.add(name)
    return run_time.symbols.size(name, example=min(bounds, default=0), least=0, most=min(bounds, default=0))


def next_draw(shape: Shape, is_normal: bool) -> tuple[Value, int]:
    """Registers a random operator, and returns the seed and the operator's number."""
    run_time = _run_time("its result is random")
    run_time.draws.append(Draw(current_builder().origins[0], is_normal, shape))
    return run_time.seed, len(run_time.draws) - 1
