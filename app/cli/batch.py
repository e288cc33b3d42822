import sys
from argparse import Namespace
from contextlib import closing

from app.cli import Exit, UsageError
from app.cli.batch_summaries import JUNIT, SUMMARY, SUMMARY_DATA, SUMMARY_PLOT, summaries, tally
from app.cli.common import EXIT_BY_VERDICT, read_settings, show_diagnostics
from app.cli.progress import showing_progress
from app.client import batch
from app.client.connection import FAILURES, Connection, explain
from app.client.manifest import BatchManifest, ListedModel, ManifestError, listed_models, read_manifest
from app.results.verdicts import verdict_of
from app.text import printable
from converters.delivery.output_folder import OutputFolder
from converters.diagnostics import ConversionError
from converters.targets import find_target


def main(arguments: Namespace) -> Exit:
    out = arguments.out
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is not a folder")
    try:
        manifest = read_manifest(arguments.manifest)
        models = listed_models(manifest, arguments.manifest.parent, out)
        _check_options(manifest, models)
        folder = OutputFolder(out, "summaries", [arguments.manifest])
        folder.require_free([JUNIT, SUMMARY, SUMMARY_DATA, SUMMARY_PLOT])
        batch.require_room(manifest, models, out)
        out.mkdir(parents=True, exist_ok=True)
        outcomes = (_run_on_server if arguments.server else _run_here)(arguments, manifest, models)
        folder.write(files := summaries(manifest.name or arguments.manifest.stem, outcomes))
    except ManifestError as wrong:
        raise UsageError(printable(str(wrong))) from None
    except ConversionError as wrong:
        show_diagnostics(wrong.diagnostics)
        return Exit.USAGE
    except FAILURES as failure:
        print(printable(f"lowerdeck batch: {' '.join(explain(failure))}"), file=sys.stderr)
        return Exit.INTERNAL
    except KeyboardInterrupt:
        running = " Submitted jobs keep running." if arguments.server else ""
        print(f"Interrupted.{running} Repeat the command to resume.", file=sys.stderr)
        raise

    batch.forget(out)
    for outcome in outcomes:
        if errors := outcome.report.errors:
            print(printable(f"{outcome.folder}: {verdict_of(outcome.report)}: {errors[0].message}"), file=sys.stderr)
    print(tally(outcomes), *(out / name for name in files), sep="\n  ")
    worst = max((verdict_of(outcome.report) for outcome in outcomes), key=lambda x: x.severity, default=None)
    return EXIT_BY_VERDICT[worst] if worst else Exit.INTERNAL


def _check_options(manifest: BatchManifest, models: list[ListedModel]) -> None:
    """Validates every job's options, so that a mistake shows before the models are uploaded."""
    for job in batch.planned_jobs(manifest, models):
        target = find_target(job.target)
        try:
            target.parse_options(job.options)
        except ConversionError as wrong:
            raise ManifestError(f'{job.model.name}, {job.target}, option set "{job.option_set}": {wrong}') from None


def _run_here(arguments: Namespace, manifest: BatchManifest, models: list[ListedModel]) -> list[batch.Outcome]:
    from app.cli.local_batch import LocalBatch  # The client's install lacks what these need.
    from workers.settings import Limits

    local = LocalBatch(arguments.out, read_settings(Limits, arguments), not arguments.no_cache, arguments.retry_failed)
    with showing_progress() as progress:
        return local.run(manifest, models, progress)


def _run_on_server(arguments: Namespace, manifest: BatchManifest, models: list[ListedModel]) -> list[batch.Outcome]:
    with closing(Connection(arguments.server)) as server, showing_progress() as progress:
        request = batch.upload(server, manifest, models, progress)
        batch_id = batch.start(server, request.model_copy(update={"cache": not arguments.no_cache}), arguments.out)
        print(f"Batch {batch_id}", file=sys.stderr)
        if arguments.retry_failed:
            server.call("POST", f"v1/batches/{batch_id}/retry", params={"cancelled": True})
        return batch.download(server, batch_id, batch.wait(server, batch_id, progress), arguments.out, progress)
