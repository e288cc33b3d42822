"""Describes a model, and tries it against every target as far as legalization."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from converters.diagnostics import Code, ConversionError, Diagnostic
from converters.importers.dimensions import variables_of
from converters.importers.formats import find_format, unpacked
from converters.importers.run_time import RunTime, importing_for
from converters.importers.signature import DeclaredInput, bind_inputs
from converters.importers.source import Source
from converters.ir import Graph, TensorType
from converters.ir.symbols import Symbols
from converters.options import Options, parse_options
from converters.passes.padding.interface import OpenGraph, unused_name
from converters.passes.poison import poison_of
from converters.pipeline.description import (
    DESCRIPTION_NAME,
    READING_OPTIONS,
    DescribedInput,
    Description,
    TargetOutlook,
)
from converters.pipeline.opening import open_model
from converters.pipeline.recording import recording
from converters.report import QuantizationForm, Report
from converters.targets import TARGETS
from converters.targets.target import Target
from converters.verify.interface import describe_interface

_TEXT_SIZES, _IMAGE_SIZES = (32, 224, 1), (224, 32, 1)  # To try for open dimensions. A decoding step has 1.
_SIZE_CODES = {Code.INVALID_NODE, Code.INVALID_MODEL, Code.UNBOUND_DIMENSION, Code.SIZE_LIMIT}


@dataclass
class _Trial:
    found: list[Diagnostic]
    graph: Graph | None = None
    types: dict[str, TensorType] = field(default_factory=dict)

    @property
    def errors(self) -> list[Diagnostic]:
        return [found for found in self.found if found.severity == "error"]

    @property
    def misfits(self) -> list[Diagnostic]:
        """The errors that other sizes might not have."""
        return [found for found in self.errors if found.code in _SIZE_CODES]


def inspect_model(model: Path, out: Path, given: Mapping[str, Any]) -> Report:
    """Writes description.json into `out`. The report fails only if the file can't be read as a model."""
    report = Report(target="")
    options = parse_options(Options, {key: given[key] for key in READING_OPTIONS & given.keys()})
    with (
        recording(report, out) as recorder,
        unpacked(model, options.archive_member) as path,
        recorder.stage("inspect"),
    ):
        description = _describe(find_format(path).name, open_model(path, options, None)[0], options)
        (out / DESCRIPTION_NAME).write_text(description.model_dump_json(), encoding="utf-8")
        recorder.keep_files(DESCRIPTION_NAME)
    return report


def _names(dims: Iterable[int | str | None]) -> list[str]:
    return [name for dim in dims if isinstance(dim, str) for name in variables_of(dim)]


def _describe(format: str, source: Source, options: Options) -> Description:
    unbound = list(dict.fromkeys(_names(dim for one in source.inputs for dim in one.dims or ())))
    nameless = [one.name for one in source.inputs if one.dims is None or None in one.dims]
    sizes = _IMAGE_SIZES if any(len(one.dims or ()) == 4 for one in source.inputs) else _TEXT_SIZES
    guesses = [_guessed(source.inputs, options, size) for size in sizes]
    is_guess = guesses[0] != guesses[1] or any(
        one.dims is None and one.name not in options.input_shapes for one in source.inputs
    )
    trials = []
    for guess in guesses if is_guess else guesses[:1]:
        trials.append(_try_import(source, guess))
        if not trials[-1].misfits:
            break
    best = min(trials, key=lambda trial: (trial.graph is None, len(trial.errors)))
    return Description(
        format=format,
        inputs=[
            DescribedInput(name=one.name, dtype=one.dtype.name, shape=None if one.dims is None else list(one.dims))
            for one in source.inputs
        ],
        outputs=list(source.outputs),
        unbound_dimensions=unbound,
        needs_input_shapes=nameless,
        assumed_shapes={name: list(type.shape) for name, type in best.types.items()},
        operators=dict(sorted(source.operators.items())),
        quantization=_quantization(source.quantization_forms()),
        targets={name: _outlook(target, source, best, is_guess) for name, target in TARGETS.items()},
    )


def _guessed(inputs: Sequence[DeclaredInput], options: Options, size: int) -> Options:
    """The options, with every dimension that they leave open bound: a leading one to 1, any other to `size`."""
    still_open = [one for one in inputs if one.name not in options.input_shapes]
    leading = _names(one.dims[0] for one in inputs if one.dims)
    dims = {name: 1 if name in leading else size for one in still_open for name in _names(one.dims or ())}
    for one in inputs:
        stated = zip(one.dims or (), options.input_shapes.get(one.name, ()), strict=False)
        dims |= {dim: length for dim, length in stated if isinstance(dim, str)}
    dims |= options.dims
    shapes = {
        one.name: [
            d if isinstance(d, int) else dims.get(d or "", size if axis else 1) for axis, d in enumerate(one.dims)
        ]
        for one in still_open
        if one.dims and None in one.dims
    }
    return options.model_copy(update={"dims": dims, "input_shapes": shapes | options.input_shapes})


def _try_import(source: Source, options: Options) -> _Trial:
    try:
        types, _ = bind_inputs(source.inputs, options, {})
        with importing_for(run_time := RunTime(Symbols(keeps_choices=True), options.max_dims)):
            graph, found = source.import_graph(types)
        if graph and run_time.draws:
            graph = Graph({**graph.inputs, unused_name("seed", graph.inputs): run_time.seed}, graph.outputs)
        if graph and run_time.measures:  # Only a graph without refused nodes can be padded.
            is_whole = not any(one.severity == "error" for one in found)
            graph = OpenGraph(graph, run_time.symbols, run_time.measures).padded(False, poison_of) if is_whole else None
    except ConversionError as refusal:
        return _Trial(list(refusal.diagnostics))
    return _Trial([*run_time.refusals, *found], graph, types)


def _quantization(forms: list[QuantizationForm]) -> list[QuantizationForm]:
    """Every other form has some operators of these two as well."""
    return [form for form in forms if form not in ("integer", "weights")] or forms


def _outlook(target: Target, source: Source, trial: _Trial, is_guess: bool) -> TargetOutlook:
    report = Report(target=target.name, diagnostics=list(trial.found))
    if graph := trial.graph:
        report.inputs, report.outputs = describe_interface(graph, source)
        try:
            for stage in target.compiler(target.parse_options({})).stages(graph):
                for one in stage.passes:
                    graph = one.run(graph, report)
        except ConversionError as refusal:
            report.fail(*refusal.diagnostics)
    warnings = [found for found in report.diagnostics if found.severity == "warning"]
    depends_on_sizes = is_guess and bool(trial.misfits) and trial.misfits == trial.errors
    return TargetOutlook(
        convertible=not report.errors, depends_on_sizes=depends_on_sizes, blockers=report.errors, warnings=warnings
    )
