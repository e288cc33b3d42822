"""`lowerdeck convert`, from its flags to its exit status."""

import json
from argparse import Namespace
from typing import Any

from app.cli import Exit, UsageError
from app.cli.common import exit_status, read_settings, show_diagnostics
from app.cli.progress import showing_progress
from app.cli.summary import show_summary
from app.client.progress import Progress
from converters.diagnostics import ConversionError
from converters.formats.recognition import is_pytorch_export
from converters.report import Report, clear_previous
from converters.targets import find_target
from workers.launcher import Launcher
from workers.request import Request
from workers.sandbox import convert_in_child
from workers.settings import Limits


def convert(arguments: Namespace, launcher: Launcher | None) -> Exit:
    """On the server, if there is no launcher."""
    options = _options(arguments)
    for path in filter(None, (arguments.model, arguments.inputs)):
        if not path.is_file():
            raise UsageError(f"{path} is not a file")
    if arguments.out.exists() and not arguments.out.is_dir():
        raise UsageError(f"{arguments.out} is not a folder")
    model = arguments.model
    if is_pytorch_export(model):
        from app.pytorch.export import export_to_onnx

        try:
            with showing_progress(transient=True) as progress:
                progress("Exporting with PyTorch", 0, 0)
                model = export_to_onnx(model, arguments.out)
        except ConversionError as failure:
            report = Report(target=arguments.target)
            report.fail(*failure.diagnostics)
            clear_previous(arguments.out, model)
            report.save(arguments.out)
            return _show(report, arguments)
    job = {
        "model": model,
        "target": arguments.target,
        "out": arguments.out,
        "inputs": arguments.inputs,
    }
    try:
        with showing_progress(transient=True) as progress:
            if launcher is None:
                from app.client.convert import convert_on_server

                report = convert_on_server(
                    arguments.server, options=options, cache=not arguments.no_cache, progress=progress, **job
                )
            else:
                limits = read_settings(Limits, arguments)
                report = _convert_here(launcher, Request(options=options, **job), limits, progress)
    except ConversionError as wrong:
        show_diagnostics(wrong.diagnostics)
        return Exit.USAGE
    return _show(report, arguments)


def _show(report: Report, arguments: Namespace) -> Exit:
    show_diagnostics(report.diagnostics)
    if arguments.json:
        print(report.to_json(), end="")
    else:
        show_summary(report, arguments.out)
    return exit_status(report)


def _convert_here(launcher: Launcher, request: Request, limits: Limits, progress: Progress) -> Report:
    def watch(stages: list[str]) -> None:
        if stages:
            progress(f"Stage {stages[-1]}", 0, 0)

    find_target(request.target).parse_options(request.options)
    return convert_in_child(launcher, request, limits, watch)


def _sizes(flag: str, pair: str) -> tuple[str, list[int]]:
    name, _, text = pair.rpartition("=")
    sizes = [part.strip() for part in text.strip("[]() ").replace("x", ",").split(",") if part.strip()]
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
