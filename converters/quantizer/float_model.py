"""The float model in the form that is quantized: simplified, in float32, and in ops that ONNX has."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from converters.diagnostics import Code, ConversionError, error
from converters.engines.inputs import matched_to
from converters.engines.reference import Arrays
from converters.importers.open_inputs import open_inputs
from converters.importers.signature import bind_inputs
from converters.importers.source import Source
from converters.ir import Graph, Value, ops, parameter
from converters.ir.builder import building
from converters.ir.rewrite import in_every_region, inline_region
from converters.ir.symbols import NeedsStaticShape, Symbols
from converters.ir.types import BF16, F16, F32, F64, is_float
from converters.options import Options
from converters.passes import reporting, rewriting
from converters.passes.blocks import expand_blocks
from converters.passes.fuse_normalizations import fuse_normalizations
from converters.passes.legalize import legalize
from converters.passes.narrow_types import narrow_types, without_half_rounding
from converters.passes.slice_parts import slice_parts
from converters.passes.value_ranges import Range
from converters.quantizer.bounds import bookkeeping
from converters.quantizer.layers import Layers
from converters.quantizer.masks import MASK_LIKE, is_added_to_logits, rewrite_masks
from converters.quantizer.simulator import Simulator
from converters.report import Report
from converters.targets.compiler import SIMPLIFY, Compiler
from converters.targets.onnx.legality import LEGALITY
from converters.verify.comparison import default_tolerance
from converters.verify.judge import Judge, Trial


def import_float_model(source: Source, samples: Sequence[Arrays], options: Options) -> tuple[Graph, list[Arrays]]:
    """At the shapes of the samples, which it gives in the model's types. Raises ConversionError."""
    shapes = {name: np.shape(x) for name, x in samples[0].items()} if samples else {}
    types, _ = bind_inputs(source.inputs, options, shapes)
    graph, found = source.import_graph(types)
    if graph is None or any(one.severity == "error" for one in found):
        raise ConversionError(*found)
    if ops.is_quantized(graph):
        hint = 'Drop the option "quantize".'
        raise ConversionError(error(Code.INVALID_OPTION, "The model is quantized already.", hint))
    return graph, [matched_to(types, sample, source.bfloat16_edges) for sample in samples]


def _in_float32(graph: Graph, report: Report) -> Graph:
    """The inputs and outputs keep their types. Half precision saves memory as quantizing does, and one is enough."""
    if all(x.dtype not in (F16, F64) for x in (*graph.inputs.values(), *graph.all_ops)):
        return in_every_region(without_half_rounding, graph)
    inner = in_every_region(without_half_rounding, narrow_types(graph, report, {F16: F32, F64: F32}, "the quantizer"))
    inputs = {name: parameter(x.type) for name, x in graph.inputs.items()}
    with building():
        results = inline_region(inner, [x.astype(F32) if is_float(x.dtype) else x for x in inputs.values()])
        outputs = {name: x.astype(old.dtype) for (name, old), x in zip(graph.outputs.items(), results, strict=True)}
    return Graph(inputs, outputs)


_PASSES = [
    rewriting(expand_blocks),
    reporting(_in_float32),
    rewriting(slice_parts),
    rewriting(fuse_normalizations),
    *SIMPLIFY,
    reporting(legalize, LEGALITY),
]


def legal_form(graph: Graph) -> Graph:
    """It computes what the source does. Raises ConversionError."""
    report = Report(target="")
    for one in _PASSES:
        graph = one.run(graph, report)
    if report.errors:
        raise ConversionError(*report.errors)
    return graph


def _layers_in(legal: Graph, samples: Sequence[Arrays], compiler: Compiler[Any], simulator: Simulator) -> Layers:
    def peaks(graph: Graph, values: Sequence[Value]) -> dict[Value, float]:
        histograms, _ = simulator.observe(graph, {x: x for x in values}, {}, samples)
        return {x: max(-seen.low, seen.high) for x, seen in histograms.items()}

    mask_inputs = [
        x
        for name, x in legal.inputs.items()
        if is_float(x.dtype) and any((one[name] <= MASK_LIKE).any() for one in samples)
        if is_added_to_logits(legal, x)
    ]
    masks = rewrite_masks(legal, mask_inputs, bookkeeping(legal, samples), peaks, compiler.takes_floats)
    return Layers(replace(masks, graph=legalize(masks.graph, Report(target=""), LEGALITY)), samples)


def _bindings(source: Source, sample: Arrays) -> list[Options]:
    """Of no dimension, and then of all but the leading ones."""
    inner = {
        f"{one.name}_{axis}" if dim is None else dim: size
        for one in source.inputs
        for axis, (dim, size) in enumerate(zip(one.dims or (), sample[one.name].shape, strict=False))
        if axis and not isinstance(dim, int)
    }
    return [Options(), Options(dims=inner)] if inner else [Options()]


def _open_graph(source: Source, options: Options, samples: Sequence[Arrays]) -> Graph | None:
    """None if no dimension is open. Raises if the source can't be read with them open."""
    shapes = {name: x.shape for name, x in samples[0].items()}
    types, _ = open_inputs(source, options, shapes, symbols := Symbols())
    if not symbols.examples:
        return None
    graph, found = source.import_graph(types)
    if graph is None or any(one.severity == "error" for one in found):
        raise ConversionError(*found)
    return legal_form(graph)


def require_same_results(source: Source, imported: Graph, legal: Graph, sample: Arrays, simulator: Simulator) -> None:
    """The artifact is verified against the quantized model, which is made from our reading of the source."""
    reference, dtypes = source.references[0], [x.dtype for x in (*imported.inputs.values(), *imported.all_ops)]
    judge = Judge(imported, default_tolerance([*dtypes, BF16 if source.has_bfloat16 else F32]))
    results = judge.with_leeway(Trial(sample, reference.run(sample), *simulator.run(legal, [sample])))
    if wrong := next((output for output in results if not output.passed), None):
        message = f'Even in float, output "{wrong.name}" is not what {reference.name} computes.'
        hint = "Convert the model without `quantize` to find the node."
        if reference.faults:
            hint = f'At "{reference.faults[0].node}", {reference.faults[0].what}. {reference.faults[0].remedy}'
        raise ConversionError(error(Code.VERIFICATION_MISMATCH, message, hint))


def _census(layers: Layers) -> list[tuple[str, str, Range | None]]:
    return [(layer.kind, layer.origins[0].node, layers.bounds.get(layer.result)) for layer in layers.all]


def layers_of(
    source: Source, legal: Graph, samples: Sequence[Arrays], compiler: Compiler[Any], simulator: Simulator
) -> Layers:
    """With open dimensions only if the artifact has them, since every trial is slower for it."""
    opened = _open_graph(source, compiler.options, samples) if compiler.keeps_dimensions_open else None
    return _layers_in(opened or legal, samples, compiler, simulator)


def open_twins(
    source: Source, layers: Layers, samples: Sequence[Arrays], compiler: Compiler[Any], simulator: Simulator
) -> Iterator[Layers]:
    """The same layers with the source's open dimensions, for each way in which it can be read so."""
    for options in _bindings(source, samples[0]):
        try:
            opened = _open_graph(source, options, samples)
            twin = opened and _layers_in(opened, samples, compiler, simulator)
        except (ConversionError, NeedsStaticShape):
            continue
        if twin and _census(twin) == _census(layers):
            yield twin
