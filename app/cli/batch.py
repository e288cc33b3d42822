import sys
from argparse import Namespace
from contextlib import closing

from app.batch_request import options_for
from app.cli import Exit, UsageError
from app.cli.batch_summaries import junit_xml, markdown, tally, verdict
from app.cli.common import exit_status, severity, show_diagnostics
from app.cli.progress import showing_progress
from app.client import batch
from app.client.connection import FAILURES, Connection, explain
from app.client.manifest import BatchManifest, ListedModel, ManifestError, listed_models, read_manifest
from app.text import printable
from converters.delivery.output_folder import OutputFolder
from converters.diagnostics import ConversionError
from converters.targets import find_target

_JUNIT, _SUMMARY = "junit.xml", "summary.md"


def main(arguments: Namespace) -> Exit:
    out = arguments.out
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is not a folder")
    try:
        manifest = read_manifest(arguments.manifest)
        models = listed_models(manifest, arguments.manifest.parent, out)
        _check_options(manifest, models)
        summaries = OutputFolder(out, "summaries", [arguments.manifest])
        summaries.require_free([_JUNIT, _SUMMARY])
        batch.require_room(manifest, models, out)
        out.mkdir(parents=True, exist_ok=True)
        outcomes, name = _run(arguments, manifest, models), manifest.name or arguments.manifest.stem
        summaries.write({_JUNIT: junit_xml(name, outcomes), _SUMMARY: markdown(name, outcomes).encode()})
    except ManifestError as wrong:
        raise UsageError(printable(str(wrong))) from None
    except ConversionError as wrong:
        show_diagnostics(wrong.diagnostics)
        return Exit.USAGE
    except FAILURES as failure:
        print(printable(f"lowerdeck batch: {' '.join(explain(failure))}"), file=sys.stderr)
        return Exit.INTERNAL
    except KeyboardInterrupt:
        print("Interrupted. Submitted jobs keep running. Repeat the command to resume.", file=sys.stderr)
        raise

    batch.forget(out)
    for outcome in outcomes:
        if errors := outcome.report.errors:
            print(printable(f"{outcome.folder}: {verdict(outcome.report)}: {errors[0].message}"), file=sys.stderr)
    print(f"{tally(outcomes)}\n  {out / _SUMMARY}\n  {out / _JUNIT}")
    return exit_status(max((outcome.report for outcome in outcomes), key=severity)) if outcomes else Exit.INTERNAL


def _check_options(manifest: BatchManifest, models: list[ListedModel]) -> None:
    """Validates every job's options, so that a mistake shows before the models are uploaded."""
    for target in map(find_target, manifest.targets):
        for name, options in manifest.option_sets.items():
            for model in models:
                try:
                    target.parse_options(options_for(target.name, manifest.options, options, model.options))
                except ConversionError as wrong:
                    raise ManifestError(f'{model.name}, {target.name}, option set "{name}": {wrong}') from None


def _run(arguments: Namespace, manifest: BatchManifest, models: list[ListedModel]) -> list[batch.Outcome]:
    with closing(Connection(arguments.server)) as server, showing_progress() as progress:
        request = batch.upload(server, manifest, models, progress)
        batch_id = batch.start(server, request.model_copy(update={"cache": not arguments.no_cache}), arguments.out)
        print(f"Batch {batch_id}", file=sys.stderr)
        if arguments.retry_failed:
            server.call("POST", f"v1/batches/{batch_id}/retry", params={"cancelled": True})
        return batch.download(server, batch_id, batch.wait(server, batch_id, progress), arguments.out, progress)
