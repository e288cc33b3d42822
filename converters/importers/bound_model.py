"""A model at fixed input sizes, which is what seeds a sample and what measures its rounding noise."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

from converters.engines.padding import padded_outputs, true_outputs
from converters.engines.reference import Arrays, Reference
from converters.importers.builders.noise import reference_noise
from converters.importers.source import Source
from converters.ir import Array, Graph, Module
from converters.ir.interpreter import interpret
from converters.ir.symbols import most_of, product_of
from converters.ir.types import as_bfloat16
from converters.manifest import Padding, TensorInfo
from converters.passes.interface import describe_padded
from converters.passes.padding.binding import bind_sizes, sizes_in_shapes
from converters.passes.padding.interface import OpenGraph
from converters.passes.poison import poison_of


def seeded_references(source: Source, module: Module) -> Sequence[Reference]:
    """Returns the source's own runtimes. They take the seed, and draw the random numbers that the artifact does."""
    draws = {f"{module.seed}/{number}": draw for number, draw in enumerate(module.draws)}  # By their new inputs.

    def with_noise(sample: Arrays) -> Arrays:
        inputs = {name: x for name, x in sample.items() if name != module.seed}
        for number, (name, draw) in enumerate(draws.items()):
            count = most_of(product_of(draw.shape))
            inputs[name] = reference_noise(sample[module.seed or ""], number, count, draw.is_normal)
        return inputs

    def run(reference: Reference, samples: Sequence[Arrays]) -> list[dict[str, Array]]:
        return reference.run_all(list(map(with_noise, samples)))

    if not draws:
        return source.references
    own = source.references_with_noise({draw.origin.node: name for name, draw in draws.items()})
    return [Reference(reference.name, partial(run, reference), reference.faults) for reference in own]


class BoundModel:
    """A source with its open dimensions bound. Data-dependent outputs are padded, and their sizes are an output."""

    def __init__(self, source: Source, module: Module, sizes: Mapping[str, int]) -> None:
        self.source, self.module, self.sizes = source, module, dict(sizes)
        self.padding: Padding | None = None
        self._padded_outputs: Sequence[TensorInfo] = ()
        if module.measures:
            opened = OpenGraph(module, sizes)
            self.padding, self._with_checks = opened.described, opened.padded(False, poison_of)
            outputs = {name: x for name, x in self._with_checks.outputs.items() if name != self.padding.checks}
            self.graph = Graph(self._with_checks.inputs, outputs)
            self._padded_outputs = describe_padded((), opened.graph.outputs, outputs)
        else:
            self.graph = bind_sizes(module.main, sizes) if module.is_open else module.main

    @classmethod
    def for_sample(cls, source: Source, module: Module, sample: Arrays) -> "BoundModel":
        return cls(source, module, sizes_in_shapes(module.main.inputs, {name: x.shape for name, x in sample.items()}))

    @cached_property
    def references(self) -> Sequence[Reference]:
        """The source's own runtimes, with their results as the graph has them."""
        own = seeded_references(self.source, self.module)
        return [Reference(x.name, partial(self._run, x), x.faults) for x in own] if self.padding else own

    def _run(self, reference: Reference, samples: Sequence[Arrays]) -> list[dict[str, Array]]:
        return list(map(self.as_in_graph, reference.run_all(samples)))

    def rounded(self, arrays: Arrays) -> dict[str, Array]:
        """Rounds the inputs and outputs that are bfloat16 in the source."""
        return {name: as_bfloat16(x) if name in self.source.bfloat16_edges else x for name, x in arrays.items()}

    def as_in_graph(self, outputs: Arrays) -> dict[str, Array]:
        """Turns outputs of their true shapes, as a bundle returns them, into those of the graph."""
        return padded_outputs(outputs, self._padded_outputs, self.padding) if self.padding else dict(outputs)

    def as_in_bundle(self, outputs: Arrays) -> dict[str, Array]:
        """Undoes `as_in_graph`."""
        return true_outputs(outputs, self._padded_outputs, self.padding) if self.padding else dict(outputs)

    def measured_sizes(self, inputs: Arrays) -> list[int]:
        if self.padding is None:
            return []
        name = self.padding.checks
        checks = interpret(Graph(self.graph.inputs, {name: self._with_checks.outputs[name]}), inputs)[name]
        return list(map(int, checks[: len(self.padding.measured)]))
