"""A model with run-time sizes or random operators, as the static one that its artifact is."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from converters.diagnostics import Diagnostic
from converters.engines.padding import by_name, sizes_in, with_padding, without_padding
from converters.engines.reference import Arrays, Reference
from converters.importers.builders.noise import reference_noise
from converters.importers.run_time import Draw
from converters.importers.signature import DeclaredInput
from converters.importers.source import Source
from converters.ir import Array, Graph, TensorType
from converters.ir.symbols import most_of, product_of
from converters.ir.types import I32
from converters.report import Report


class PaddedSource(Source):
    """Its references are the model's own, given the true shapes and the artifact's noise."""

    def __init__(self, source: Source, graph: Graph, draws: Sequence[Draw], report: Report) -> None:
        """The report has described the graph's inputs and outputs."""
        self._source, self._graph, self._report = source, graph, report
        self._draws = {f"{report.seed}/{number}": draw for number, draw in enumerate(draws)}  # By input.
        self.inputs = [DeclaredInput(name, x.dtype, x.static_shape) for name, x in graph.inputs.items()]
        self.outputs, self.operators = list(graph.outputs), source.operators
        self.has_bfloat16, self.bfloat16_edges = source.has_bfloat16, source.bfloat16_edges
        noise = {draw.origin.node: name for name, draw in self._draws.items()}
        references = source.references_with_noise(noise) if draws else source.references
        self.references = [Reference(x.name, partial(self._run, x), x.faults) for x in references]

    def import_graph(self, types: Mapping[str, TensorType]) -> tuple[Graph | None, list[Diagnostic]]:
        return self._graph, []

    def release_pages(self) -> None:
        self._source.release_pages()

    def _run(self, reference: Reference, samples: Sequence[Arrays]) -> list[dict[str, Array]]:
        return list(map(self._padded_results, reference.run_all(list(map(self._true_inputs, samples)))))

    def _true_inputs(self, sample: Arrays) -> Arrays:
        inputs, padding = dict(sample), self._report.padding
        if self._report.seed:
            seed = inputs.pop(self._report.seed)
            for number, (name, draw) in enumerate(self._draws.items()):
                inputs[name] = reference_noise(seed, number, most_of(product_of(draw.shape)), draw.is_normal)
        if padding and padding.sizes:
            sizes = by_name(padding.input_dimensions, inputs.pop(padding.sizes))
            return without_padding(inputs, self._report.inputs, sizes)
        return inputs

    def _padded_results(self, results: dict[str, Array]) -> dict[str, Array]:
        padding, infos = self._report.padding, self._report.outputs
        if padding is None or padding.output_sizes is None:
            return results
        sizes = sizes_in(results, infos)
        listed = np.array([sizes[dimension.name] for dimension in padding.output_dimensions], I32)
        return with_padding(results, infos) | {padding.output_sizes: listed}
