"""`lowerdeck verify`: checks an existing bundle against a model."""

import os
import tempfile
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from app.cli import Exit, UsageError
from app.cli.common import exit_status, read_settings, require_model_and_inputs, show_diagnostics
from app.cli.progress import showing_progress
from app.cli.summary import show_summary
from app.pytorch.sources import is_hugging_face
from converters.delivery.output_folder import reading
from converters.diagnostics import ConversionError
from converters.engines.devices.connection import connection_to
from converters.report import Report
from converters.targets.bundles import read_report
from workers.launcher import JobLauncher
from workers.request import JobKind, Request
from workers.sandbox import convert_in_child
from workers.settings import Limits


def _check_usage(arguments: Namespace) -> None:
    require_model_and_inputs(arguments)
    if (arguments.server or arguments.job) and not (arguments.server and arguments.job and arguments.device):
        raise UsageError("storing a result needs --device, --server and --job together")
    if arguments.device_libraries and not arguments.device:
        raise UsageError("--device-libraries needs --device")
    if relative := [x for x in arguments.device_libraries if not x.startswith("/")]:
        raise UsageError(f'--device-libraries takes an absolute path on the device, not "{relative[0]}"')
    if arguments.device is not None:
        try:
            connection_to(arguments.device)
        except ValueError as wrong:
            raise UsageError(str(wrong)) from None


def _check(arguments: Namespace, target: str) -> Report:
    limits, model = read_settings(Limits, arguments), arguments.model
    if is_hugging_face(model):
        from app.pytorch.hugging_face import export_hugging_face

        try:
            with showing_progress(transient=True) as progress:
                model = export_hugging_face(model, progress).model
        except ConversionError as failure:
            return Report(target=target).fail(*failure.diagnostics)
    with closing(JobLauncher(os.environ, [target], for_one_job=True)) as launcher, tempfile.TemporaryDirectory() as out:
        request = Request(
            kind=JobKind.VERIFICATION,
            model=model,
            target=target,
            out=Path(out),
            options={},
            inputs=arguments.inputs,
            bundle=arguments.folder,
            device=arguments.device,
            device_libraries=arguments.device_libraries,
        )
        return convert_in_child(launcher, request, limits)


def _check_and_store(arguments: Namespace, target: str) -> Report:
    from app.client.device_check import StoredJob

    job, report = StoredJob(arguments.server, arguments.job, arguments.folder), Report(target=target)
    try:
        job.require_same_bundle()
        report = _check(arguments, target)
        if report.verification.device:
            job.store(report.verification)
    except ConversionError as failure:
        report.fail(*failure.diagnostics)
    return report


def main(arguments: Namespace) -> Exit:
    _check_usage(arguments)
    try:
        with reading(arguments.folder):
            target = read_report(arguments.folder).target
            report = (_check_and_store if arguments.server else _check)(arguments, target)
    except ConversionError as wrong:
        show_diagnostics(wrong.diagnostics)
        return Exit.USAGE
    show_diagnostics(report.diagnostics)
    if arguments.json:
        print(report.to_json(), end="")
    else:
        show_summary(report, None)
    return exit_status(report)
