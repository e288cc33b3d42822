"""Runs one conversion in a child process, under time and memory limits. Whatever happens, there is a report."""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from converters.diagnostics import Code, Diagnostic, error
from converters.engines.isolation import describe_exit
from converters.limits import ModelLimits
from converters.report import Report
from workers.launcher import Child, JobLauncher
from workers.request import CHECKPOINT_NAME, JobKind, Request
from workers.settings import Limits

_POLL_SECONDS = 0.05

# A watcher is called often, with the names of the stages started so far. Returning a diagnostic stops the conversion.
Watcher = Callable[[list[str]], Diagnostic | None]


def convert_in_child(
    launcher: JobLauncher,
    request: Request,
    limits: Limits,
    watch: Watcher = lambda _: None,
    scratch: Path | None = None,
) -> Report:
    request.out.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="lowerdeck-", dir=scratch, ignore_cleanup_errors=True) as folder,
        Path(folder, "log").open("w+b") as log,
    ):
        request = request.model_copy(update={"scratch": Path(folder), "limits": ModelLimits(**dict(limits))})
        with launcher.launch(request, log) as child:
            stopped = _supervise(launcher, child, request, limits, watch)
        if stopped is None and child.returncode == 0:
            return Report.load(request.out)
        log.seek(max(log.seek(0, os.SEEK_END) - 400, 0))
        last_line = " ".join(log.read().decode(errors="replace").strip().splitlines()[-1:])
        report = _progress(request)
    stage = f' in stage "{report.stages[-1].name}"' if report.stages else ""
    message = f"The converter {describe_exit(child.returncode or 0)}{stage}. {last_line}".strip()
    hint = "Signal 9 usually means that the machine ran out of memory. Otherwise, please report this."
    report.fail(stopped or error(Code.CONVERTER_CRASHED, message, hint)).save(request.out)
    return report


def _progress(request: Request) -> Report:
    try:
        return Report.load(request.scratch, CHECKPOINT_NAME)
    except FileNotFoundError:
        return Report(target=request.target, options=request.options)


def _supervise(
    launcher: JobLauncher, child: Child, request: Request, limits: Limits, watch: Watcher
) -> Diagnostic | None:
    """Waits for the child. Returns None once it has ended, or a diagnostic if it must be stopped."""
    deadline = time.monotonic() + limits.job_seconds
    while child.returncode is None:
        if child.pid is None and launcher.may_be_loading:  # Loading doesn't count toward the job's time.
            deadline = time.monotonic() + limits.job_seconds
        if child.pid is None and time.monotonic() > deadline:
            launcher.replace()
            message = f"The converter did not start within the limit of {limits.job_seconds:g} s, and was replaced."
            return error(Code.TIME_LIMIT, message, "The model is not at fault. Convert it again.")
        if time.monotonic() > deadline:
            message = f"The conversion ran longer than its limit of {limits.job_seconds:g} s."
            can_skip = request.kind is JobKind.CONVERSION and request.options.get("verify", True)
            hint = f"Raise LOWERDECK_JOB_SECONDS, or {'set verify=false' if can_skip else 'bind smaller dimensions'}."
            return error(Code.TIME_LIMIT, message, hint)
        if child.pid and _resident_bytes(child.pid) > limits.job_memory_mb << 20:
            message = f"The conversion used more than its limit of {limits.job_memory_mb:,} MB of memory."
            return error(Code.MEMORY_LIMIT, message, "Raise LOWERDECK_JOB_MEMORY_MB, or bind smaller dimensions.")
        if reason := watch([stage.name for stage in _progress(request).stages]):
            return reason
        child.wait(_POLL_SECONDS)
    return None


def _resident_bytes(keeper: int) -> int:
    """Returns the resident memory of a job's processes, less what they inherited from the launcher.

    A limit on the address space would not work, because XLA reserves far more than it uses.
    """

    def resident(process: psutil.Process) -> int:
        usage = process.memory_info()
        return int(usage.rss - getattr(usage, "shared", 0))  # Mapped weights can be paged out.

    total = 0
    with suppress(psutil.Error):
        root = psutil.Process(keeper)
        inherited = resident(root)
        for process in root.children(recursive=True):
            with suppress(psutil.Error):
                is_fork = process.exe() == root.exe()
                total += resident(process) - (inherited if is_fork else 0)
    return total
