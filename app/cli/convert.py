import json
import os
from argparse import Namespace
from contextlib import closing
from pathlib import Path
from typing import Any

from app.cli import Exit, UsageError
from app.cli.common import exit_status, printable, read_settings, show_diagnostics
from converters.diagnostics import ConversionError
from converters.report import REPORT_NAME, Report
from converters.targets import find_target
from workers.launcher import Launcher
from workers.request import Request
from workers.sandbox import convert_in_child
from workers.settings import Limits


def main(arguments: Namespace) -> Exit:
    options = _options(arguments)
    for path in filter(None, (arguments.model, arguments.inputs)):
        if not path.is_file():
            raise UsageError(f"{path} is not a file")
    if arguments.out.exists() and not arguments.out.is_dir():
        raise UsageError(f"{arguments.out} is not a folder")
    job = {
        "model": arguments.model,
        "target": arguments.target,
        "out": arguments.out,
        "inputs": arguments.inputs,
    }
    try:
        if arguments.server:
            from app.client.convert import convert_on_server

            report = convert_on_server(arguments.server, options=options, cache=not arguments.no_cache, **job)
        else:
            find_target(arguments.target).parse_options(options)
            limits = read_settings(Limits, arguments)
            with closing(Launcher(os.environ)) as launcher:
                report = convert_in_child(launcher, Request(options=options, **job), limits)
    except ConversionError as wrong:
        show_diagnostics(wrong.diagnostics)
        return Exit.USAGE
    show_diagnostics(report.diagnostics)
    _summarize(report, arguments.out)
    return exit_status(report)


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


def _summarize(report: Report, out: Path) -> None:
    check = report.verification
    print(f"{report.target}: {report.status}, verification {check.status}")
    if check.outputs:
        print(f"  ran on {check.engine}, against {check.reference}")
    for output in check.outputs:
        error = "not finite" if output.max_abs_error is None else f"{output.max_abs_error:.3g}"
        print(f"  {printable(output.name)}: largest error {error}")
    for name in (*(artifact.name for artifact in report.artifacts if "/" not in artifact.name), REPORT_NAME):
        print(f"  {out / name}")
