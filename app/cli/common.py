"""Settings, diagnostics and exit statuses, which several subcommands share."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from app.cli import Exit, UsageError
from app.pytorch.sources import is_hugging_face
from app.results.verdicts import Verdict, merged, verdict_of
from app.text import printable
from converters.diagnostics import ConversionError, Diagnostic, by_cause
from converters.engines.isolation import EngineError, EngineUnavailable
from converters.formats.recognition import foreign_folder
from converters.report import Report

AnySettings = TypeVar("AnySettings", bound=BaseModel)


def read_settings(kind: type[AnySettings], arguments: Namespace) -> AnySettings:
    """Reads settings from the environment and from the flags, which take precedence."""
    flags = {name: value for name, value in vars(arguments).items() if name in kind.model_fields and value is not None}
    try:
        return kind(**flags)
    except ValidationError as invalid:
        causes = [f"LOWERDECK_{str(cause['loc'][0]).upper()}: {cause['msg']}" for cause in invalid.errors()]
        raise UsageError("; ".join(causes)) from None


def require_model_and_inputs(arguments: Namespace) -> None:
    if (
        arguments.model.is_dir()
        and not is_hugging_face(arguments.model)
        and (foreign := foreign_folder(arguments.model))
    ):
        raise UsageError(f"{arguments.model} is {foreign[0]}. {foreign[1]}")
    if not (arguments.model.is_file() or arguments.model.is_dir() or is_hugging_face(arguments.model)):
        raise UsageError(f"{arguments.model} is not a file or a folder")
    if arguments.inputs and not (arguments.inputs.is_file() or arguments.inputs.is_dir()):
        raise UsageError(f"{arguments.inputs} is not a file or a folder")


def show_diagnostics(diagnostics: Iterable[Diagnostic]) -> None:
    for group in by_cause(diagnostics):
        print(printable(str(merged(group))), file=sys.stderr)


EXIT_BY_VERDICT = {
    Verdict.VERIFIED: Exit.OK,
    Verdict.UNVERIFIED: Exit.OK,
    Verdict.NOT_VERIFIED: Exit.NOT_VERIFIED,
    Verdict.REFUSED: Exit.REFUSED,
    Verdict.MISMATCH: Exit.MISMATCH,
    Verdict.ERROR: Exit.INTERNAL,
}


def exit_status(report: Report) -> Exit:
    return EXIT_BY_VERDICT[verdict_of(report)]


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
