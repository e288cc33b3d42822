"""Describes a model, and tries it against every target as far as legalization."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from converters.conversion.recording import recording
from converters.diagnostics import ConversionError, Diagnostic
from converters.importers.dimensions import variables_of
from converters.importers.formats import find_format, open_source, unpacked
from converters.importers.signature import DeclaredInput, bind_inputs
from converters.importers.source import Source
from converters.inspection.description import DESCRIPTION_NAME, DescribedInput, Description, TargetOutlook
from converters.ir import Graph, TensorType
from converters.options import Options
from converters.report import QuantizationForm, Report
from converters.targets import TARGETS
from converters.targets.target import Target
from converters.verify.interface import describe_interface

_TRIAL_SIZES = (32, 224, 1)  # A text, an image, a decoding step.


@dataclass
class _Trial:
    found: list[Diagnostic]
    graph: Graph | None = None
    types: dict[str, TensorType] = field(default_factory=dict)

    @property
    def errors(self) -> list[Diagnostic]:
        return [found for found in self.found if found.severity == "error"]


def inspect_model(model: Path, out: Path, archive_member: str | None = None) -> Report:
    """Writes description.json into `out`. The report fails only if the file can't be read as a model."""
    report = Report(target="")
    with recording(report, model, out) as recorder, unpacked(model, archive_member) as path, recorder.stage("inspect"):
        description = _describe(find_format(path).name, open_source(path))
        (out / DESCRIPTION_NAME).write_text(description.model_dump_json(), encoding="utf-8")
        recorder.keep_files(DESCRIPTION_NAME)
    return report


def _names(dims: Iterable[int | str | None]) -> list[str]:
    return [name for dim in dims if isinstance(dim, str) for name in variables_of(dim)]


def _describe(format: str, source: Source) -> Description:
    unbound = list(dict.fromkeys(_names(dim for one in source.inputs for dim in one.dims or ())))
    nameless = [one.name for one in source.inputs if one.dims is None or None in one.dims]
    trials = []
    for size in _TRIAL_SIZES if unbound or nameless else _TRIAL_SIZES[:1]:
        trials.append(_try_import(source, size))
        if not any(found.code.startswith("invalid_") for found in trials[-1].errors):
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
        targets={name: _outlook(target, source, best) for name, target in TARGETS.items()},
    )


def _trial_options(inputs: Sequence[DeclaredInput], size: int) -> Options:
    leading = _names(one.dims[0] for one in inputs if one.dims)
    dims = {name: 1 if name in leading else size for one in inputs for name in _names(one.dims or ())}
    shapes = {
        one.name: [
            d if isinstance(d, int) else dims.get(d or "", size if axis else 1) for axis, d in enumerate(one.dims)
        ]
        for one in inputs
        if one.dims and None in one.dims
    }
    return Options.model_construct(dims=dims, input_shapes=shapes)


def _try_import(source: Source, size: int) -> _Trial:
    try:
        types, _ = bind_inputs(source.inputs, _trial_options(source.inputs, size), {})
        graph, found = source.import_graph(types)
    except ConversionError as refusal:
        return _Trial(list(refusal.diagnostics))
    return _Trial(found, graph, types)


def _quantization(forms: list[QuantizationForm]) -> list[QuantizationForm]:
    """Every other form has some operators of these two as well."""
    return [form for form in forms if form not in ("integer", "weights")] or forms


def _outlook(target: Target, source: Source, trial: _Trial) -> TargetOutlook:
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
    return TargetOutlook(convertible=not report.errors, blockers=report.errors, warnings=warnings)
