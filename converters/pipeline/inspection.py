"""Describes a model, and tries it against every target as far as legalization."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from converters.diagnostics import Code, ConversionError, Diagnostic
from converters.importers.dimensions import variables_of
from converters.importers.formats import find_format, unpacked
from converters.importers.open_inputs import open_dimension_names
from converters.importers.signature import DeclaredInput, batch_dimensions
from converters.importers.source import Source
from converters.ir.symbols import example_of
from converters.options import Options, parse_options
from converters.pipeline.conversion import Conversion
from converters.pipeline.description import (
    DESCRIPTION_NAME,
    READING_OPTIONS,
    DescribedDimension,
    DescribedInput,
    Description,
    TargetOutlook,
)
from converters.pipeline.entries import has_several_entries, open_entries, placed, require_support
from converters.pipeline.opening import OpenedModel, open_model
from converters.pipeline.reading import describe_interface
from converters.pipeline.recording import failures_of, recording
from converters.report import QuantizationForm, Report
from converters.targets import TARGETS
from converters.targets.recorder import Recorder
from converters.targets.target import Target

_TEXT_SIZES, _IMAGE_SIZES = (32, 224, 1), (224, 32, 1)  # To try for open dimensions. A decoding step has 1.
_SIZE_CODES = {Code.INVALID_NODE, Code.INVALID_MODEL, Code.UNBOUND_DIMENSION, Code.SIZE_LIMIT}


_LARGE_BYTES = 2**30  # Below this, for all tensors together, no target refuses a model for its size.


@dataclass
class _Trial:
    """An import at one guess of the open dimensions."""

    conversion: Conversion

    @property
    def errors(self) -> list[Diagnostic]:
        return self.conversion.recorder.report.errors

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
        unpacked(model, options.archive_member, options.llm) as paths,
        recorder.stage("inspect"),
    ):
        format = find_format(paths[0]).name
        if has_several_entries(paths, options):
            entries = open_entries(paths, options).items()
            description = _of_entries({name: _describe(format, x.model, x.options, out) for name, x in entries})
        else:
            description = _describe(format, open_model(paths[0], options), options, out)
        (out / DESCRIPTION_NAME).write_text(description.model_dump_json(), encoding="utf-8")
        recorder.keep_files(DESCRIPTION_NAME)
    return report


def _names(dims: Iterable[int | str | None]) -> list[str]:
    return [name for dim in dims if isinstance(dim, str) for name in variables_of(dim)]


def _describe(format: str, model: OpenedModel, options: Options, out: Path) -> Description:
    source = model.source
    unbound = list(dict.fromkeys(_names(dim for one in source.inputs for dim in one.dims or ())))
    nameless = [one.name for one in source.inputs if one.dims is None or None in one.dims]
    sizes = _IMAGE_SIZES if any(len(one.dims or ()) == 4 for one in source.inputs) else _TEXT_SIZES
    guesses = [options if options.llm else _guessed(source.inputs, options, size) for size in sizes]
    is_guess = guesses[0] != guesses[1] or any(
        one.dims is None and one.name not in options.input_shapes for one in source.inputs
    )
    trials, importing = [], next(target for target in TARGETS.values() if not _refusals(target, options))
    for guess in guesses if is_guess else guesses[:1]:
        trials.append(trial := _Trial(_conversion(source, importing, guess, model.folder, out)))
        with failures_of(trial.conversion.recorder.report), trial.conversion.recorder.stage("import"):
            trial.conversion.read()
        if not trials[-1].misfits:
            break
    best = min(trials, key=lambda trial: (trial.conversion.module is None, len(trial.errors)))
    manifest = best.conversion.recorder.manifest
    return Description(
        format=format,
        inputs=[
            DescribedInput(name=one.name, dtype=one.dtype.name, shape=None if one.dims is None else list(one.dims))
            for one in source.inputs
        ],
        outputs=list(source.outputs),
        signatures=list(model.signatures),
        dimensions=_open_dimensions(source.inputs, options, best),
        unbound_dimensions=unbound,
        needs_input_shapes=nameless,
        assumed_shapes={info.name: info.shape for info in manifest.inputs if info.name != manifest.seed},
        operators=dict(sorted(source.operators.items())),
        quantization=_quantization(source.quantization_forms()),
        targets={name: _outlook(target, best, is_guess) for name, target in TARGETS.items()},
    )


def _open_dimensions(inputs: Sequence[DeclaredInput], options: Options, trial: _Trial) -> list[DescribedDimension]:
    if options.llm and not any(found.code == Code.UNBOUND_DIMENSION for found in trial.errors):
        return []  # A language model's sizes follow from its context length.
    batches, module = batch_dimensions(inputs), trial.conversion.module
    names = {one.name: open_dimension_names([one], Options()) for one in inputs}
    of_inputs = [
        DescribedDimension(
            name=name, kind="batch" if name in batches else "input", inputs=[x for x in names if name in names[x]]
        )
        for name in open_dimension_names(inputs, Options())
    ]
    nodes = dict.fromkeys(origin.node for origin in module.measures.values()) if module else {}
    return of_inputs + [DescribedDimension(name=node, kind="computed") for node in nodes]


def _joint_dimensions(entries: Mapping[str, Description]) -> list[DescribedDimension]:
    """Entry points share a dimension by its name. A nameless one is each entry point's own."""
    joint: dict[str, DescribedDimension] = {}
    for entry, one in entries.items():
        for own in one.dimensions:
            name = own.name if own.name in one.unbound_dimensions else f"{entry}/{own.name}"
            shared = joint.setdefault(name, DescribedDimension(name=name, kind=own.kind))
            shared.kind = own.kind if shared.kind == "batch" else shared.kind
            shared.inputs += [f"{entry}/{x}" for x in own.inputs]
    return list(joint.values())


def _of_entries(entries: Mapping[str, Description]) -> Description:
    """Describes a bundle of several entry points. Each tensor is named ENTRY/NAME, as the options take it."""

    def outlook(target: Target) -> TargetOutlook:
        own = {entry: one.targets[target.name] for entry, one in entries.items()}
        blockers = [placed(found, entry) for entry, one in own.items() for found in one.blockers]
        try:
            require_support(list(entries), target.parse_options({}))
        except ConversionError as refusal:
            return TargetOutlook(convertible=False, blockers=list(refusal.diagnostics), warnings=[])
        return TargetOutlook(
            convertible=not blockers,
            depends_on_sizes=bool(blockers) and all(one.depends_on_sizes for one in own.values() if one.blockers),
            blockers=blockers,
            warnings=[placed(found, entry) for entry, one in own.items() for found in one.warnings],
        )

    pairs = entries.items()
    return Description(
        format=next(iter(entries.values())).format,
        inputs=[x.model_copy(update={"name": f"{entry}/{x.name}"}) for entry, one in pairs for x in one.inputs],
        outputs=[f"{entry}/{name}" for entry, one in pairs for name in one.outputs],
        signatures=next(iter(entries.values())).signatures,
        entry_points=list(entries),
        dimensions=_joint_dimensions(entries),
        unbound_dimensions=list(dict.fromkeys(name for _, one in pairs for name in one.unbound_dimensions)),
        needs_input_shapes=[f"{entry}/{name}" for entry, one in pairs for name in one.needs_input_shapes],
        assumed_shapes={f"{entry}/{name}": x for entry, one in pairs for name, x in one.assumed_shapes.items()},
        operators=dict(sorted(sum((Counter(one.operators) for _, one in pairs), Counter[str]()).items())),
        quantization=list(dict.fromkeys(form for _, one in pairs for form in one.quantization)),
        targets={name: outlook(target) for name, target in TARGETS.items()},
    )


def _guessed(inputs: Sequence[DeclaredInput], options: Options, size: int) -> Options:
    """Binds every dimension that the options leave open: a batch size to 1, and any other to `size`."""
    still_open = [one for one in inputs if one.name not in options.input_shapes]
    batches = batch_dimensions(inputs)
    dims = {name: 1 if name in batches else size for one in still_open for name in _names(one.dims or ())}
    for one in inputs:
        stated = zip(one.dims or (), options.input_shapes.get(one.name, ()), strict=False)
        dims |= {dim: length for dim, length in stated if isinstance(dim, str)}
    dims |= options.dims | options.max_dims
    shapes = {
        one.name: [
            d if isinstance(d, int) else dims.get(d or "", 1 if d in batches else size)
            for d in one.with_names().dims or ()
        ]
        for one in still_open
        if one.dims and None in one.dims
    }
    for one in (one for one in still_open if one.name in shapes):  # An axis that is named needs the others by name.
        axes = {f"{one.name}_{n}" if d is None else d: shapes[one.name][n] for n, d in enumerate(one.dims or ())}
        if axes.keys() & {*options.max_dims, *options.dims}:
            dims |= {name: size for name, size in axes.items() if isinstance(name, str)}
            del shapes[one.name]
    dims = {name: size for name, size in dims.items() if name not in options.max_dims}
    return options.model_copy(update={"dims": dims, "input_shapes": shapes | options.input_shapes})


def _refusals(target: Target, options: Options) -> list[Diagnostic]:
    """Returns the errors of a target that does not take these options, as TOSA does not take `llm`."""
    try:
        target.parse_options(options.model_dump(include=READING_OPTIONS))
    except ConversionError as refusal:
        return list(refusal.diagnostics)
    return []


def _conversion(source: Source, target: Target, options: Options, folder: Path, out: Path) -> Conversion:
    parsed = target.parse_options(options.model_dump(include=READING_OPTIONS) | {"verify": False})
    recorder = Recorder(Report(target=target.name, options=parsed.model_dump(mode="json")), out, is_delivered=False)
    return Conversion(source, target.compiler(parsed), recorder, None, folder, out)


def _quantization(forms: list[QuantizationForm]) -> list[QuantizationForm]:
    """Drops the forms "integer" and "weights" if there is another, since every other form includes their operators."""
    return [form for form in forms if form not in ("integer", "weights")] or forms


def _outlook(target: Target, trial: _Trial, is_guess: bool) -> TargetOutlook:
    """Runs the conversion's own passes. With default options, every target starts from the same import."""
    imported = trial.conversion
    if refusals := _refusals(target, imported.compiler.options):
        return TargetOutlook(convertible=False, blockers=refusals, warnings=[])
    conversion = _conversion(imported.upload, target, imported.compiler.options, imported.folder, imported.scratch)
    report, conversion.module, conversion.decoder = conversion.recorder.report, imported.module, imported.decoder
    conversion.recorder.manifest.language = imported.recorder.manifest.language
    report.diagnostics += imported.recorder.diagnostics
    if imported.module:
        describe_interface(imported.module, imported.upload, conversion.recorder.manifest)
        with failures_of(report):
            legal = conversion.legalized()
            if sum(example_of(op.size) * op.dtype.itemsize for op in legal.as_one_graph().all_ops) > _LARGE_BYTES:
                conversion.compiler.check_limits(legal, conversion.recorder)
    warnings = [found for found in report.diagnostics if found.severity == "warning"]
    depends_on_sizes = is_guess and bool(trial.misfits) and trial.misfits == trial.errors
    return TargetOutlook(
        convertible=not report.errors, depends_on_sizes=depends_on_sizes, blockers=report.errors, warnings=warnings
    )
