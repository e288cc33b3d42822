"""`lowerdeck compare`: says what changed between two bundles, two batches or two jobs, and is a gate for CI."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from app.cli import Exit, UsageError
from app.cli.batch_summaries import SUMMARY_DATA, VARIANTS
from app.cli.markdown import as_text, table
from app.client.connection import FAILURES, Connection, explain
from app.results.comparison import Change, Thresholds, compare, regressions
from app.results.verdicts import verdict_of
from app.text import printable
from converters.delivery.bundle_folder import FAILED
from converters.delivery.output_folder import reading
from converters.report import REPORT_NAME, Report, inside
from converters.targets.released import with_cost

_ONE_JOB = ""


class _Compared(NamedTuple):
    name: str
    changes: Sequence[Change]
    regressions: Sequence[str]


def _latest_report(folder: Path) -> Report:
    """A failed run leaves the earlier bundle in place. It is the failure that CI must see."""
    with reading(folder):
        return with_cost(Report.load(folder / FAILED if (folder / FAILED / REPORT_NAME).is_file() else folder))


def _reports_in(folder: Path) -> dict[str, Report]:
    try:
        if (folder / REPORT_NAME).is_file():
            return {_ONE_JOB: _latest_report(folder)}
        if (folder / SUMMARY_DATA).is_file():  # The folder may still hold jobs that the manifest has dropped.
            names = [one.folder for one in VARIANTS.validate_json((folder / SUMMARY_DATA).read_bytes())]
        else:
            names = [path.parent.relative_to(folder).as_posix() for path in folder.glob(f"*/*/*/{REPORT_NAME}")]
        reports = {
            name.removesuffix(f"/{FAILED}") if name.count("/") > 2 else name: inside(folder, name) for name in names
        }
        if reports:
            return {name: _latest_report(path) for name, path in reports.items()}
    except (OSError, ValueError) as failure:
        raise UsageError(printable(f"{folder} has a report that can't be read: {str(failure)[:200]}")) from None
    raise UsageError(printable(f"{folder} holds neither a bundle nor the results of a batch"))


def _reports_of(given: str, server: str | None) -> dict[str, Report]:
    if Path(given).is_dir():
        return _reports_in(Path(given))
    if server is None:
        raise UsageError(printable(f"{given} is not a folder. For a job's id, add --server"))
    with closing(Connection(server)) as connection:
        if not connection.has(path := f"v1/jobs/{quote(given, safe='')}"):
            raise UsageError(printable(f"{given} is neither a folder nor a job on that server"))
        if (report := connection.call("GET", path)["report"]) is None:
            raise UsageError(printable(f"the job {given} has not ended"))
    return {_ONE_JOB: Report.model_validate(report)}


def _compared(name: str, old: Report | None, new: Report | None, limits: Thresholds) -> _Compared:
    past = list(regressions(old, new, limits)) if old else []
    if old and new:
        return _Compared(name, compare(old, new).changes, past)
    was, now = (verdict_of(report) if report else "no job" for report in (old, new))
    return _Compared(name, [Change(topic="verdict", what="", old=was, new=now, is_worse=new is None)], past)


def _label(change: Change) -> str:
    return ", ".join(filter(None, (change.topic, change.what)))


def _conclusion(jobs: Sequence[_Compared], limits: Thresholds) -> str:
    changed, past = sum(bool(job.changes) for job in jobs), sum(bool(job.regressions) for job in jobs)
    if len(jobs) != 1:
        return f"{changed} of {len(jobs)} jobs changed" + (f", {past} past a threshold." if limits else ".")
    if past:
        return "Past a threshold."
    if not changed:
        return "Nothing changed."
    return "Within the thresholds." if limits else "Changed."


def _as_plain_text(jobs: Sequence[_Compared]) -> Iterator[str]:
    for job in jobs:
        yield from [job.name] if job.name else []
        for change in job.changes:
            difference = f" ({change.difference})" if change.difference else ""
            yield f"  {_label(change)}: {change.old} -> {change.new}{difference}"
            yield from (f"      {cause}" for cause in change.causes)
        yield from (f"  REGRESSION: {text}" for text in job.regressions)


def _as_markdown(jobs: Sequence[_Compared]) -> Iterator[str]:
    for job in jobs:
        yield from [f"### {as_text(job.name)}", ""] if job.name else []
        for text in job.regressions:
            yield from (f"**Regression:** {as_text(text)}", "")
        rows = [(_label(x), x.old, x.new, x.difference, x.causes) for x in job.changes]
        yield from [*table(["What", "Old", "New", "Difference", "Because of"], rows), ""] if rows else []


def main(arguments: Namespace) -> Exit:
    limits = Thresholds(arguments.max_cost_increase, arguments.max_size_increase, arguments.max_accuracy_drop)
    try:
        old, new = (_reports_of(given, arguments.server) for given in (arguments.old, arguments.new))
    except FAILURES as failure:
        print(printable(f"lowerdeck compare: {' '.join(explain(failure))}"), file=sys.stderr)
        return Exit.INTERNAL
    if (_ONE_JOB in old) != (_ONE_JOB in new):
        raise UsageError("one side is a single job, and the other a batch. Give the folder of one of its jobs")
    jobs = [_compared(name, old.get(name), new.get(name), limits) for name in sorted({*old, *new})]
    shown = sorted((job for job in jobs if job.changes or job.regressions), key=lambda job: not job.regressions)
    lines = _as_markdown(shown) if arguments.markdown else map(printable, _as_plain_text(shown))
    print(*lines, _conclusion(jobs, limits), sep="\n")
    return Exit.MISMATCH if any(job.regressions for job in jobs) else Exit.OK
