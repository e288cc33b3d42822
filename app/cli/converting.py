"""Implements `lowerdeck convert`, from its flags to its exit status."""

import json
import re
import sys
from argparse import Namespace
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from app.cli import Exit, UsageError, require_whole_install
from app.cli.common import exit_status, read_settings, require_model_and_inputs, show_diagnostics
from app.cli.progress import showing_progress
from app.cli.summary import show_summary
from app.client.progress import Progress
from app.pytorch.sources import is_hugging_face
from app.text import printable
from converters.delivery.bundle_folder import BundleFolder
from converters.diagnostics import ConversionError
from converters.formats.artifacts import EXPORTED_MODEL
from converters.formats.recognition import is_pytorch_export
from converters.manifest import Artifact
from converters.report import Report
from converters.targets import find_target
from workers.launcher import JobLauncher
from workers.request import Request


def convert(arguments: Namespace, launcher: JobLauncher | None) -> Exit:
    """Converts locally through `launcher`, or on the server if `launcher` is None."""
    options = _options(arguments)
    require_model_and_inputs(arguments)
    if arguments.out.exists() and not arguments.out.is_dir():
        raise UsageError(f"{arguments.out} is not a folder")
    folder = BundleFolder(arguments.out, arguments.model, arguments.inputs)
    is_export, needs_transformers = is_pytorch_export(arguments.model), is_hugging_face(arguments.model)
    try:
        if launcher or needs_transformers:
            _check_options(arguments.target, options, may_imply_llm=needs_transformers)
        folder.require_room_for(arguments.target, options, *([f"{EXPORTED_MODEL}*"] if is_export else []))
        route = _convert_hugging_face if needs_transformers else _convert_export if is_export else _convert
        with showing_progress(transient=True) as progress:
            report, delivered = folder.deliver(partial(route, arguments, options, launcher, progress, arguments.model))
    except ConversionError as wrong:
        show_diagnostics(wrong.diagnostics)
        return Exit.USAGE
    show_diagnostics(report.diagnostics)
    if delivered != arguments.out:
        print(printable(f"{arguments.out} was left unchanged. This run's files are in {delivered}."), file=sys.stderr)
    if arguments.json:
        print(report.to_json(), end="")
    else:
        show_summary(report, delivered)
    return exit_status(report)


def _check_options(target: str, options: dict[str, Any], may_imply_llm: bool) -> None:
    """Raises ConversionError. Whether `llm` is implied shows only after the export, so either case may hold."""
    if may_imply_llm:
        with suppress(ConversionError):
            find_target(target).parse_options({"llm": True} | options)
            return
    find_target(target).parse_options(options)


def _convert(
    arguments: Namespace,
    options: dict[str, Any],
    launcher: JobLauncher | None,
    progress: Progress,
    model: Path,
    out: Path,
) -> Report:
    job = {"model": model, "target": arguments.target, "out": out, "inputs": arguments.inputs, "options": options}
    if launcher is None:
        from app.client.convert import convert_on_server

        return convert_on_server(arguments.server, cache=not arguments.no_cache, progress=progress, **job)

    from workers.sandbox import convert_in_child  # The client's install lacks what these need.
    from workers.settings import Limits

    def watch(stages: list[str]) -> None:
        if stages:
            progress(f"Stage {stages[-1]}", 0, 0)

    return convert_in_child(launcher, Request(**job), read_settings(Limits, arguments), watch)


def _convert_export(
    arguments: Namespace,
    options: dict[str, Any],
    launcher: JobLauncher | None,
    progress: Progress,
    model: Path,
    out: Path,
) -> Report:
    """Exports a .pt2 file to ONNX with PyTorch, converts that, and adds the ONNX file to the bundle."""
    require_whole_install()
    from app.pytorch.export import export_to_onnx

    progress("Exporting with PyTorch", 0, 0)
    try:
        exported = export_to_onnx(model, out)
    except ConversionError as failure:
        report = Report(target=arguments.target).fail(*failure.diagnostics)
    else:
        report = _convert(arguments, options, launcher, progress, exported, out)
    report.artifacts += [Artifact.of(out, path.name) for path in sorted(out.glob(f"{EXPORTED_MODEL}*"))]
    return report


def _convert_hugging_face(
    arguments: Namespace,
    options: dict[str, Any],
    launcher: JobLauncher | None,
    progress: Progress,
    model: Path,
    out: Path,
) -> Report:
    """Exports a Hugging Face model to ONNX with transformers, and converts that."""
    require_whole_install()
    from app.pytorch.hugging_face import export_hugging_face

    try:
        export = export_hugging_face(model, progress, uses_cache=not arguments.no_cache)
    except ConversionError as failure:
        return Report(target=arguments.target).fail(*failure.diagnostics)
    options = export.with_implied(options, has_samples=bool(arguments.inputs))
    find_target(arguments.target).parse_options(options)
    BundleFolder(arguments.out, export.model, arguments.inputs).require_room_for(arguments.target, options)
    return _convert(arguments, options, launcher, progress, export.model, out)


def _sizes(flag: str, pair: str) -> tuple[str, list[int]]:
    name, _, text = pair.rpartition("=")
    inner = text.strip("[]() ").removesuffix(",").strip()
    sizes = re.split(r"\s*[,xX×*]\s*|\s+", inner) if inner else []
    if not name or not all(size.isdecimal() for size in sizes) or (flag == "--dim" and len(sizes) != 1):
        raise UsageError(f'{flag} takes {"NAME=N" if flag == "--dim" else "NAME=N,N,..."}, got "{pair}"')
    return name, list(map(int, sizes))


def _options(arguments: Namespace) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for pair in arguments.option:
        key, equals, text = pair.partition("=")
        if not equals:
            raise UsageError(f'--option takes KEY=VALUE, got "{pair}"')
        try:
            options[key] = json.loads(text)
        except ValueError:
            options[key] = text
    bound: dict[str, dict[str, Any]] = {
        "dims": {name: sizes[0] for name, sizes in (_sizes("--dim", pair) for pair in arguments.dim)},
        "input_shapes": dict(_sizes("--input-shape", pair) for pair in arguments.input_shape),
    }
    for key, sizes in bound.items():
        if sizes and isinstance(given := options.get(key, {}), dict):
            options[key] = given | sizes
    return options | {"verify": False} if arguments.no_verify else options
