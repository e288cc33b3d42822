"""Settings, diagnostics and exit statuses, which several subcommands share."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from pydantic import ValidationError

from app.cli import Exit, UsageError
from app.text import printable
from converters.diagnostics import Code, ConversionError, Diagnostic, by_cause, first_few
from converters.engines.isolation import EngineError, EngineUnavailable
from converters.formats.recognition import foreign_folder
from converters.report import Report
from workers.settings import Limits

AnySettings = TypeVar("AnySettings", bound=Limits)


def read_settings(kind: type[AnySettings], arguments: Namespace) -> AnySettings:
    """Reads settings from the environment and from the flags, which take precedence."""
    flags = {name: value for name, value in vars(arguments).items() if name in kind.model_fields and value is not None}
    try:
        return kind(**flags)
    except ValidationError as invalid:
        causes = [f"LOWERDECK_{str(cause['loc'][0]).upper()}: {cause['msg']}" for cause in invalid.errors()]
        raise UsageError("; ".join(causes)) from None


def require_model_and_inputs(arguments: Namespace) -> None:
    if arguments.model.is_dir() and (foreign := foreign_folder(arguments.model)):
        raise UsageError(f"{arguments.model} is {foreign[0]}. {foreign[1]}")
    if not arguments.model.is_file():
        raise UsageError(f"{arguments.model} is not a file")
    if arguments.inputs and not (arguments.inputs.is_file() or arguments.inputs.is_dir()):
        raise UsageError(f"{arguments.inputs} is not a file or a folder")


def one_line(group: Sequence[Diagnostic]) -> str:
    """Summarizes diagnostics that have the same cause."""
    if len(group) == 1 or not (first := group[0]).node:
        return str(group[0])
    names = first_few([f'"{found.node}"' for found in group])
    return str(first.model_copy(update={"message": f"{len(group):,} × {first.op} ({names}): {first.reason}"}))


def show_diagnostics(diagnostics: Iterable[Diagnostic]) -> None:
    for group in by_cause(diagnostics):
        print(printable(one_line(group)), file=sys.stderr)


_NOT_THE_MODELS_FAULT = {
    *(Code.CANCELLED, Code.CONVERTER_CRASHED, Code.INTERNAL_ERROR, Code.SERVER_ERROR, Code.WORKER_LOST),
    *(Code.DEVICE_UNAVAILABLE, Code.MEMORY_LIMIT, Code.TIME_LIMIT),
}


def exit_status(report: Report) -> Exit:
    if report.status == "succeeded":
        return Exit.OK
    if report.is_unverified:
        return Exit.NOT_VERIFIED
    if report.verification.status == "failed" or any(found.code == Code.EXPORT_MISMATCH for found in report.errors):
        return Exit.MISMATCH
    return Exit.INTERNAL if any(found.code in _NOT_THE_MODELS_FAULT for found in report.errors) else Exit.REFUSED


def severity(report: Report) -> int:
    """Returns a sort key that is higher for a worse result."""
    return [Exit.OK, Exit.NOT_VERIFIED, Exit.REFUSED, Exit.MISMATCH, Exit.INTERNAL].index(exit_status(report))


def running_a_bundle(command: Callable[[Namespace], Exit]) -> Callable[[Namespace], Exit]:
    """Wraps a command so that a bad folder, bad inputs or a failed engine gives a message and an exit status."""

    def guarded(arguments: Namespace) -> Exit:
        try:
            return command(arguments)
        except ConversionError as wrong:
            show_diagnostics(wrong.diagnostics)
            return Exit.USAGE
        except EngineError as failure:
            hint = failure.hint if isinstance(failure, EngineUnavailable) else ""
            print(printable(f"lowerdeck {arguments.command}: {failure} {hint}"), file=sys.stderr)
            return Exit.INTERNAL

    return guarded
