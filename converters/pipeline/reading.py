"""Imports a source, and makes a static graph of one whose sizes or noise are known only at run time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from converters.diagnostics import Code, Diagnostic, NodeError, warning
from converters.engines.inputs import matched_to
from converters.engines.padding import padded_inputs
from converters.engines.reference import Arrays
from converters.importers.open_inputs import bounded_inputs, open_inputs
from converters.importers.padded_source import PaddedSource
from converters.importers.run_time import RunTime, importing_for
from converters.importers.source import Source
from converters.ir import Graph, Origin, TensorType
from converters.ir.builder import current_builder
from converters.ir.symbols import Constraint, Size, Symbols, is_symbolic
from converters.ir.types import I32
from converters.options import suggestion
from converters.passes.padding.interface import OpenGraph, unused_name
from converters.report import Report
from converters.targets.compiler import Compiler
from converters.verify.interface import describe_interface

_BOUND_THEM = 'Bound the dimensions with "max_dims", without "dynamic".'


@dataclass
class Reading:
    source: Source
    graph: Graph | None
    samples: Sequence[Arrays] | None
    opened: OpenGraph | None = None  # What the graph was padded from.


def read(
    source: Source, samples: Sequence[Arrays] | None, compiler: Compiler[Any], symbols: Symbols, report: Report
) -> Reading:
    """Also describes the inputs and outputs in the report."""
    options, stays_open = compiler.options, compiler.keeps_dimensions_open
    shapes = {name: np.shape(x) for name, x in samples[0].items()} if samples else {}
    # The quantizer's model checks its sizes with Max nodes, which must become constraints again and not formulas.
    symbols.keeps_choices = not options.quantize
    types, notes = (open_inputs if stays_open else bounded_inputs)(source, options, shapes, symbols)
    report.diagnostics += notes
    if samples:
        samples = [matched_to(types, sample, source.bfloat16_edges) for sample in samples]
    report.upgrades = list(source.upgrades)

    is_open = stays_open and bool(symbols.examples)
    run_time = RunTime(symbols, options.max_dims, _BOUND_THEM if is_open else compiler.instead_of_measuring)
    graph = _imported(source, types, compiler, run_time, report)
    reading = Reading(source, graph, samples)
    if graph is None:
        return reading
    report.inputs, report.outputs = describe_interface(graph, source)
    if is_open and run_time.draws:
        refusal = NodeError("its result is random", _BOUND_THEM)
        report.diagnostics += [draw.origin.blame(refusal) for draw in run_time.draws]
    is_padded = bool(symbols.examples) and not is_open
    if not (is_padded or run_time.draws):
        return reading
    if report.errors:  # Only a whole graph can be padded, and the passes take no other.
        return replace(reading, graph=None)
    return _made_static(reading, graph, run_time, is_padded, compiler, report)


def _imported(
    source: Source, types: Mapping[str, TensorType], compiler: Compiler[Any], run_time: RunTime, report: Report
) -> Graph | None:
    symbols, given = run_time.symbols, set(run_time.symbols.examples)

    def note_pin(equality: Constraint) -> None:
        if len(names := equality.slack.names) == 1 and names[0] in given and equality.slack.is_linear:
            origin = next(iter(current_builder().origins), Origin("?", "Node"))
            hint = f"Bind it (--dim {names[0]}=N), or export the model without that size built in."
            found = origin.blame(
                NodeError(f"it only works if {equality}, so that stays fixed", hint, Code.PINNED_DIMENSION)
            )
            report.diagnostics.append(found.model_copy(update={"severity": "warning"}))
            given.remove(names[0])

    symbols.on_equality = note_pin
    with importing_for(run_time):
        graph, refusals = (source.import_with_grids if compiler.needs_grids else source.import_graph)(types)
    report.diagnostics += [*run_time.refusals, *refusals]
    report.diagnostics += _unused_bounds(source, run_time)
    return graph


def _unused_bounds(source: Source, run_time: RunTime) -> list[Diagnostic]:
    names = [*(dim for one in source.inputs for dim in one.dims or () if isinstance(dim, str)), *run_time.asked_for]
    return [
        warning(
            Code.INVALID_OPTION,
            f'max_dims names "{name}", which nothing here has.',
            suggestion(name, dict.fromkeys(names)),
        )
        for name in run_time.max_dims
        if name not in run_time.asked_for and name not in run_time.symbols.examples
    ]


def _made_static(
    reading: Reading, graph: Graph, run_time: RunTime, is_padded: bool, compiler: Compiler[Any], report: Report
) -> Reading:
    source, samples, opened = reading.source, reading.samples, None
    if run_time.draws:
        report.seed = unused_name("seed", {*graph.inputs, *graph.outputs})
        graph = Graph({**graph.inputs, report.seed: run_time.seed}, graph.outputs)
        samples = samples and [
            {**sample, report.seed: np.array([number], I32)} for number, sample in enumerate(samples)
        ]
    shapes = {name: x.shape for name, x in (*graph.inputs.items(), *graph.outputs.items())}
    if is_padded:
        opened = OpenGraph(graph, run_time.symbols, run_time.measures)
        graph, report.padding = opened.padded(False, compiler.poison), opened.described
    padded = PaddedSource(source, graph, run_time.draws, report)
    report.inputs, report.outputs = describe_interface(graph, padded)
    for info in (*report.inputs, *report.outputs):
        if is_symbolic(shape := shapes.get(info.name, ())):
            info.padded_shape = [size.label if isinstance(size, Size) else size for size in shape]
    if samples and report.padding:
        samples = [padded_inputs(sample, report.inputs, report.padding) for sample in samples]
    return Reading(padded, graph, samples, opened)
