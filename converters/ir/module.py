"""The unit that passes transform: entry points that share weights, state and symbolic dimensions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from converters.ir.graph import Graph, Origin, Value
from converters.ir.symbols import Symbols, example_of
from converters.ir.types import Shape, TensorType

MAIN = "main"
SELECTOR = "entry"  # With several entry points, generated code takes this byte as its last input.
_COUNT = "the measured size "


def count_output(symbol: str) -> str:
    """Names the graph output that computes a data-dependent size. As an output, it survives every rewrite."""
    return _COUNT + symbol


def counts_of(graph: Graph) -> dict[str, Value]:
    """Returns the int32 scalar behind each data-dependent size, in the order in which they are computed."""
    return {name.removeprefix(_COUNT): x for name, x in graph.outputs.items() if name.startswith(_COUNT)}


def own_outputs(graph: Graph) -> dict[str, Value]:
    """Returns the outputs without the counts."""
    return {name: x for name, x in graph.outputs.items() if not name.startswith(_COUNT)}


def with_outputs(graph: Graph, outputs: Mapping[str, Value]) -> Graph:
    """Replaces the outputs. The counts stay, and come first, so that they are computed before the shapes they give."""
    return Graph(graph.inputs, {count_output(name): x for name, x in counts_of(graph).items()} | dict(outputs))


@dataclass(frozen=True)
class Draw:
    """One random operator's use of the seed."""

    origin: Origin
    is_normal: bool  # Otherwise it is uniform, between 0 and 1.
    shape: Shape


@dataclass(frozen=True)
class Module:
    entries: Mapping[str, Graph]
    # A state tensor starts as zeros. It is an input of the entry points that read it, and an output of those that write
    # it. Only `write_cache` requires that no op reads the input once the output is computed.
    state: Sequence[str] = ()
    symbols: Symbols = field(default_factory=Symbols)  # The dimensions that are still open.
    measures: Mapping[str, Origin] = field(default_factory=dict)  # The node that decides each data-dependent size.
    seed: str | None = None  # The input that random operators draw from.
    draws: Sequence[Draw] = ()
    tiers: Mapping[str, Mapping[str, int]] = field(
        default_factory=dict
    )  # Entries that are `main` at smaller capacities.

    source_names: Mapping[str, str] = field(default_factory=dict)  # Of tensors that were renamed to keep them apart.

    @classmethod
    def of(cls, graph: Graph) -> "Module":
        return cls({MAIN: graph})

    @property
    def main(self) -> Graph:
        """The graph of a module that has one entry point."""
        return self.entries[MAIN]

    @property
    def is_open(self) -> bool:
        return bool(self.symbols.examples)

    def as_one_graph(self) -> Graph:
        """Returns all entry points side by side, for questions about the ops of any of them."""
        if len(self.entries) == 1:
            return next(iter(self.entries.values()))
        inputs = {f"{entry}/{name}": x for entry, graph in self.entries.items() for name, x in graph.inputs.items()}
        outputs = {f"{entry}/{name}": x for entry, graph in self.entries.items() for name, x in graph.outputs.items()}
        return Graph(inputs, outputs)

    def with_main(self, graph: Graph) -> "Module":
        return replace(self, entries={MAIN: graph})

    def map(self, change: Callable[[Graph], Graph]) -> "Module":
        return replace(self, entries={name: change(graph) for name, graph in self.entries.items()})

    @property
    def numbers(self) -> dict[str, int]:
        """The selector's value for each entry point. The last is 0."""
        return {name: len(self.entries) - place for place, name in enumerate(self.entries, 1)}

    @property
    def input_types(self) -> dict[str, TensorType]:
        """The inputs of all entry points. Where they share a name, a shorter input is the start of the longest."""
        return self._longest([graph.inputs for graph in self.entries.values()], is_state=False)

    @property
    def output_types(self) -> dict[str, TensorType]:
        return self._longest([graph.outputs for graph in self.entries.values()], is_state=False)

    @property
    def state_types(self) -> dict[str, TensorType]:
        sides = [side for graph in self.entries.values() for side in (graph.inputs, graph.outputs)]
        types = self._longest(sides, is_state=True)
        return {name: types[name] for name in self.state if name in types}

    def _longest(self, sides: Sequence[Mapping[str, Value]], is_state: bool) -> dict[str, TensorType]:
        types: dict[str, TensorType] = {}
        for name, x in (pair for side in sides for pair in side.items() if (pair[0] in self.state) == is_state):
            types[name] = max(types.get(name, x.type), x.type, key=lambda type: example_of(type.size))
        return types
