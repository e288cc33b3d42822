"""A source with pre-processing in front of it. Its graph and its references both take the camera's bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from converters.diagnostics import Diagnostic
from converters.engines.pixels import preprocessed
from converters.engines.reference import Arrays, Reference
from converters.importers.preprocess.settings import ResolvedImage, by_input, resolved_image
from converters.importers.preprocess.steps import model_input
from converters.importers.run_time import RunTime
from converters.importers.source import PREPROCESS_OP, Cut, LayeredSource, Source, SourceNode
from converters.ir import Array, Graph, Module, Origin, TensorType, Value, parameter
from converters.ir.builder import building
from converters.ir.rewrite import substituted
from converters.options import Options
from converters.report import QuantizationForm

_MOST_BYTES = 1 << 25  # Of frames that are turned into floats at a time.


class PreprocessedSource(Source):
    def __init__(self, inner: Source, images: Mapping[str, ResolvedImage]) -> None:
        self._inner, self._images, self._values = inner, images, dict[str, Value]()
        self.inputs = [images[one.name].declared if one.name in images else one for one in inner.inputs]
        self.outputs, self.operators, self.upgrades = inner.outputs, inner.operators, inner.upgrades
        self.has_bfloat16, self.bfloat16_edges = inner.has_bfloat16, inner.bfloat16_edges
        self.quick_forms, self.class_names = inner.quick_forms, inner.class_names
        self.preprocess = {name: one.image.settings for name, one in images.items()}
        self.references = self._taking_bytes(inner.references)

    def _taking_bytes(self, references: Sequence[Reference]) -> list[Reference]:
        return [
            Reference(f"{x.name}, after NumPy's pre-processing", partial(self._run, x), x.faults) for x in references
        ]

    def _run(self, reference: Reference, samples: Sequence[Arrays]) -> list[dict[str, Array]]:
        def converted(sample: Arrays) -> Arrays:
            return {**sample, **{name: preprocessed(sample[name], one.image) for name, one in self._images.items()}}

        step = max(_MOST_BYTES // (4 * sum(samples[0][name].size for name in self._images) + 1), 1)
        shares = (samples[at : at + step] for at in range(0, len(samples), step))
        return [results for share in shares for results in reference.run_all(list(map(converted, share)))]

    def _steps(self, types: Mapping[str, TensorType]) -> tuple[dict[str, Value], dict[str, Value]]:
        """Returns the parameters for the bytes, and the model's inputs that are computed from them."""
        frames, computed = {name: parameter(types[name]) for name in self._images}, {}
        with building() as builder:
            for name, one in self._images.items():
                builder.origins = (Origin(name, PREPROCESS_OP),)
                computed[name] = model_input(frames[name], one.image)
        self._inner.quick_forms = self.quick_forms
        return frames, computed

    def _joined(self, graph: Graph, frames: Mapping[str, Value], computed: Mapping[str, Value]) -> Graph:
        named = self._inner.values if isinstance(self._inner, LayeredSource) and not self._values else {}
        with building():
            values = substituted(
                [*graph.outputs.values(), *named.values()], {graph.inputs[name]: x for name, x in computed.items()}
            )
        self._values = self._values or dict(zip(named, values[len(graph.outputs) :], strict=True)) | dict(frames)
        self.operators = self._inner.operators
        return Graph({**graph.inputs, **frames}, dict(zip(graph.outputs, values, strict=False)))

    def import_module(
        self, types: Mapping[str, TensorType], run_time: RunTime, with_grids: bool = False
    ) -> tuple[Module | None, list[Diagnostic]]:
        frames, computed = self._steps(types)
        own = {**types, **{name: x.type for name, x in computed.items()}}
        module, found = self._inner.import_module(own, run_time, with_grids)
        found += [note for one in self._images.values() for note in one.notes]
        return module and module.with_main(self._joined(module.main, frames, computed)), found

    def import_graph(self, types: Mapping[str, TensorType]) -> tuple[Graph | None, list[Diagnostic]]:
        frames, computed = self._steps(types)
        graph, found = self._inner.import_graph({**types, **{name: x.type for name, x in computed.items()}})
        return graph and self._joined(graph, frames, computed), found

    def references_with_noise(self, inputs: Mapping[str, str]) -> Sequence[Reference]:
        return self._taking_bytes(self._inner.references_with_noise(inputs))

    def may_be_empty(self, input: str) -> bool:
        return self._inner.may_be_empty(input)

    def quantization_forms(self) -> list[QuantizationForm]:
        return self._inner.quantization_forms()

    def release_pages(self) -> None:
        self._inner.release_pages()


class _LayeredPreprocessedSource(PreprocessedSource, LayeredSource):
    """In a part, the pre-processing goes with the nodes that read the image."""

    _inner: LayeredSource

    @property
    def nodes(self) -> Sequence[SourceNode]:
        return [*(SourceNode(name, PREPROCESS_OP, [name], []) for name in self._images), *self._inner.nodes]

    @property
    def values(self) -> Mapping[str, Value]:
        return self._values

    def _around(self, part: LayeredSource) -> LayeredSource:
        images = {one.name: self._images[one.name] for one in part.inputs if one.name in self._images}
        return _LayeredPreprocessedSource(part, images) if images else part

    def part(self, cut: Cut) -> LayeredSource:
        self._inner.quick_forms = self.quick_forms
        return self._around(self._inner.part(replace(cut, inputs=[x for x in cut.inputs if x not in self._images])))

    def unchained(self, names: Sequence[str]) -> Source:
        return PreprocessedSource(self._inner.unchained(names), self._images)


def with_preprocessing(source: Source, options: Options, folder: Path, stays_open: bool) -> Source:
    """Applies the option `preprocess`. `folder` is where the model's configuration lies."""
    wanted = by_input(source, options)
    images = {
        name: resolved_image(source, name, settings, options, folder, stays_open)
        for name, settings in wanted.items()
        if settings.pixels
    }
    whole = source
    if images:
        whole = (_LayeredPreprocessedSource if isinstance(source, LayeredSource) else PreprocessedSource)(
            source, images
        )
        whole.used_sizes = source.used_sizes.union(*(one.used_sizes for one in images.values()))
    whole.preprocess = {**wanted, **whole.preprocess}
    return whole
