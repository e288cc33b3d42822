"""`lowerdeck verify`: checks an existing bundle against a model."""

import os
import tempfile
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from app.cli import Exit, UsageError
from app.cli.common import exit_status, read_settings, show_diagnostics
from app.cli.summary import show_summary
from converters.diagnostics import ConversionError
from converters.targets.bundles import read_report
from workers.launcher import Launcher
from workers.request import JobKind, Request
from workers.sandbox import convert_in_child
from workers.settings import Limits


def main(arguments: Namespace) -> Exit:
    for path in filter(None, (arguments.model, arguments.inputs)):
        if not path.is_file():
            raise UsageError(f"{path} is not a file")
    try:
        target = read_report(arguments.folder).target
    except ConversionError as wrong:
        show_diagnostics(wrong.diagnostics)
        return Exit.USAGE
    limits = read_settings(Limits, arguments)
    with closing(Launcher(os.environ, [target], for_one_job=True)) as launcher, tempfile.TemporaryDirectory() as out:
        request = Request(
            kind=JobKind.VERIFICATION,
            model=arguments.model,
            target=target,
            out=Path(out),
            options={},
            inputs=arguments.inputs,
            bundle=arguments.folder,
        )
        report = convert_in_child(launcher, request, limits)
    show_diagnostics(report.diagnostics)
    if arguments.json:
        print(report.to_json(), end="")
    else:
        show_summary(report, None)
    return exit_status(report)
