"""Checks an existing bundle against a model. It only reads the bundle's folder."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from converters.diagnostics import Code, ConversionError, Diagnostic, error, first_few, warning
from converters.engines.bundle import Bundle, with_seed
from converters.engines.devices.connection import connection_to
from converters.engines.devices.engine import Device
from converters.formats.artifacts import QUANTIZED_MODEL
from converters.importers.dimensions import variables_of
from converters.importers.formats import open_source, unpacked
from converters.importers.run_time import RunTime
from converters.importers.samples.reading import Samples
from converters.importers.signature import DeclaredInput
from converters.importers.source import Source
from converters.ir.symbols import Symbols
from converters.manifest import MANIFEST_NAME, Artifact, Manifest, TensorInfo
from converters.options import Options, Scope, parse_options
from converters.passes.state import pairs_to_state
from converters.pipeline.conversion import Conversion
from converters.pipeline.entries import JointConversion, entry_names, has_several_entries
from converters.pipeline.language import decoder_passes
from converters.pipeline.opening import open_model, samples_in
from converters.pipeline.recording import recording
from converters.report import Report, inside
from converters.targets import find_target
from converters.targets.bundles import open_bundle, read_report
from converters.targets.compiler import Compiler
from converters.targets.onnx.writer import measuring_node
from converters.targets.recorder import Progress, Recorder
from converters.verify.findings import not_verified
from converters.version import build_digest

_CODE_OR_WEIGHTS = re.compile(r"^(model|host|skeleton|kernels|weights|lib|runner)(?!\.quantized)")
_OTHER_MODEL = "Give the model that the bundle was converted from."


def recheck(
    model: Path,
    folder: Path,
    out: Path,
    inputs: Samples = None,
    progress: Progress | None = None,
    device: str | None = None,
    device_libraries: Sequence[str] = (),
) -> Report:
    """Verifies the bundle in `folder`, and writes the report into `out`. `device` is the value of --device."""
    report = Report(target="")
    with recording(report, out, progress) as recorder:
        stored, bundle = read_report(folder), open_bundle(folder)
        report.target, report.options = recorder.manifest.target, recorder.manifest.options = (
            stored.target,
            stored.options,
        )
        changed, report.cost = _changed_files(folder, stored, report), stored.cost
        options = find_target(stored.target).parse_options(bundle.manifest.options)
        # A device may round differently from the local engine, and an export differently from its graph.
        # That is no excuse for files that were changed.
        may_differ = device or (options.quantize and set(changed).isdisjoint(bundle.engine.files))
        is_reproducible = stored.converter_build == build_digest() and not may_differ
        if device:
            reached = Device(connection_to(device), device_libraries)
            bundle = _on_device(bundle, find_target(stored.target).compiler(options), folder, reached)
        with unpacked(model, options.archive_member, options.llm) as paths, tempfile.TemporaryDirectory() as scratch:
            with recorder.stage("import"):
                if has_several_entries(paths, options):
                    conversion = _read_entries(paths, bundle.manifest, options, inputs, recorder, Path(scratch))
                else:
                    conversion = _read(paths[0], folder, stored, options, inputs, recorder, Path(scratch))
            report.artifacts, report.stages[0].ir = [], None  # Nothing of this check is kept but its report.
            recorder.stop_on_errors()
            _require_same_interface(recorder.manifest, bundle.manifest)
            recorder.manifest = bundle.manifest.model_copy(update={"kernels": [], "quantized_ops": []})
            with recorder.stage("verify"):
                verdict, ran = conversion.judge(conversion.check(bundle, True, is_reproducible)), {*bundle.engine.files}
                if not device:
                    verdict = conversion.judge_further_chips(folder, bundle.manifest, True, is_reproducible)
                    others = conversion.compiler.for_further_chips().values()
                    ran |= {name for other in others for name in other.engine(folder, bundle.manifest).files}
                known = len(verdict.diagnostics)
                verdict.doubt(list(_gaps(paths[0], folder, stored, [x for x in changed if x not in ran])))
                report.diagnostics += verdict.diagnostics[known:]
        recorder.stop_on_errors()
    return report


def _on_device(bundle: Bundle, compiler: Compiler[Any], folder: Path, device: Device) -> Bundle:
    if (engine := compiler.device_engine(folder, bundle, device)) is None:
        message = "Only bundles for Adreno and Hexagon run on a device."
        raise ConversionError(error(Code.INVALID_OPTION, message, "Leave --device out."))
    return replace(bundle, engine=engine)


def _gaps(path: Path, folder: Path, stored: Report, unchecked: Sequence[str]) -> Iterator[Diagnostic]:
    """Yields what the check can't vouch for. `unchecked` lists the changed files that the engine does not read."""
    if edited := [name for name in unchecked if _CODE_OR_WEIGHTS.search(name) and (folder / name).exists()]:
        reason = f"{first_few(edited)} changed since the conversion, and this engine does not run that"
        yield not_verified(reason, "Convert the model again, or check host code with --device.")
    is_untraced = stored.options.get("quantize") and not stored.quantized_from
    if is_untraced and Artifact.of(path.parent, path.name).sha256 != Artifact.of(folder, QUANTIZED_MODEL).sha256:
        reason = "the bundle does not record which model it was quantized from"
        yield not_verified(reason, f"Convert the model again, or give the bundle's {QUANTIZED_MODEL} as the model.")


def _changed_files(folder: Path, stored: Report, report: Report) -> list[str]:
    changed = [
        artifact.name
        for artifact in stored.artifacts
        if not artifact.name.startswith("ir/")
        if not inside(folder, artifact.name).is_file() or Artifact.of(folder, artifact.name) != artifact
    ]
    if changed:
        message = f"Changed or removed since the conversion: {first_few(changed)}."
        report.diagnostics.append(
            warning(Code.BUNDLE_CHANGED, message, "Only the files that the engine runs are checked.")
        )
    return changed


def _read(
    path: Path, folder: Path, stored: Report, options: Options, inputs: Samples, recorder: Recorder, scratch: Path
) -> Conversion:
    if options.quantize:
        _require_origin(path, folder, stored)
    is_earlier_release = not (folder / MANIFEST_NAME).exists()
    opened = open_model(path, options, numbers_inputs=is_earlier_release)
    source, shapes = opened.source, {} if options.llm else _stored_shapes(opened.inputs, stored)
    given = opened.read_samples(inputs, options.model_copy(update={"input_shapes": shapes}), scratch)
    recorder.diagnostics += given.notes
    run_time = RunTime(Symbols(keeps_choices=True), options.max_dims)
    if options.quantize:
        source, options = _open_export(folder, options)
        given.stacked = given.stacked and with_seed(given.stacked, stored.seed)
        given.samples = [with_seed(sample, stored.seed) for sample in given.samples]
        # The export checks its sizes with Min or Max nodes, which must become constraints again, and not formulas.
        run_time.symbols.keeps_choices = stored.padding is not None
        if padding := stored.padding:
            run_time.max_dims = {measuring_node(x.name): x.most for x in padding.measured}
    options = options.model_copy(update={"input_shapes": options.input_shapes | shapes, "verify": True})
    compiler = find_target(stored.target).compiler(options)
    compiler.warm_up()
    samples = samples_in(given, source, options, opened.state)
    conversion = Conversion(source, compiler, recorder, samples, path.parent, scratch, state=opened.state)
    try:
        conversion.read(run_time)
        if (module := conversion.module) and conversion.decoder:  # Its interface is that of its entry points.
            for one in decoder_passes(conversion.decoder):
                module = one.run(module, recorder.context)
        elif module and opened.state:
            pairs_to_state(module, recorder.context, opened.state.pairs)
    except ConversionError as failure:
        if misfit := next((x for x in failure.diagnostics if x.code == Code.INVALID_OPTION), None):
            raise _other_model(misfit.message) from None
        raise
    return conversion


def _read_entries(
    paths: Sequence[Path], stored: Manifest, options: Options, inputs: Samples, recorder: Recorder, scratch: Path
) -> Conversion:
    shapes = {
        f"{entry}/{point.source_name(name)}": shape
        for entry, point in stored.entries.items()
        for name, shape in point.inputs.items()
        if point.source_name(name) not in stored.preprocess
    }
    if list(stored.entries) != (own := entry_names(paths, options)):
        raise _other_model(f"Its entry points are {own}, and the bundle's {list(stored.entries)}.")
    options = options.model_copy(update={"input_shapes": options.input_shapes | shapes, "verify": True})
    compiler = find_target(stored.target).compiler(options)
    conversion = JointConversion.of(paths, compiler, recorder, inputs, scratch)
    conversion.read()
    if conversion.module and conversion.state:
        pairs_to_state(conversion.module, recorder.context, conversion.state.pairs)
    return conversion


def _open_export(folder: Path, options: Options) -> tuple[Source, Options]:
    """Opens the model that `quantize` wrote. The options lose the quantizer's, and the sizes that are fixed in it."""
    source = open_source(folder / QUANTIZED_MODEL)
    names = {x for one in source.inputs for dim in one.dims or () if isinstance(dim, str) for x in variables_of(dim)}
    kept = options.model_dump(exclude=options.names_in(Scope.NEEDS_QUANTIZE))
    kept["dims"] = {name: size for name, size in options.dims.items() if name in names}
    return source, parse_options(type(options), kept)


def _stored_shapes(inputs: Sequence[DeclaredInput], stored: Report) -> dict[str, list[int]]:
    names = {one.name for one in inputs} - {stored.seed}
    own = [info for info in stored.inputs if info.name not in (stored.seed, stored.padding and stored.padding.sizes)]
    if names != {info.name for info in own}:
        raise _other_model(f"Its inputs are {sorted(names)}, and the bundle's {sorted(x.name for x in own)}.")
    return {info.name: info.shape for info in own if not (info.symbolic_shape or info.padded_shape)}


def _require_origin(path: Path, folder: Path, stored: Report) -> None:
    """Checks that the bundle's quantized model came from this file, since the bundle is compared with the former."""
    digest = Artifact.of(path.parent, path.name).sha256
    if digest == stored.quantized_from or digest == Artifact.of(folder, QUANTIZED_MODEL).sha256:
        return
    if stored.quantized_from:
        raise _other_model("The bundle was quantized from another file.")


def _require_same_interface(model: Manifest, bundle: Manifest) -> None:
    def describe(info: TensorInfo) -> str:
        shape = (
            "?" if isinstance(size, str) else str(size)
            for size in info.symbolic_shape or info.padded_shape or info.shape
        )
        return f'"{info.name}" {info.dtype}[{", ".join(shape)}]'

    padding, used = (
        bundle.padding,
        {name for entry in bundle.entries.values() for name in (*entry.inputs, *entry.outputs)},
    )
    used -= {padding.sizes, padding.output_sizes, padding.checks} if padding else set()
    for side, own, stored in (("inputs", model.inputs, bundle.inputs), ("outputs", model.outputs, bundle.outputs)):
        of_model, of_bundle = set(map(describe, own)), {describe(info) for info in stored if info.name in used}
        if of_model != of_bundle:
            listings = [first_few(sorted(x)) or "no more" for x in (of_model - of_bundle, of_bundle - of_model)]
            raise _other_model(f"Its {side} have {listings[0]}, and the bundle's {listings[1]}.")


def _other_model(why: str) -> ConversionError:
    return ConversionError(error(Code.WRONG_MODEL, f"This is not the bundle's model. {why}", _OTHER_MODEL))
