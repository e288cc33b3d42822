"""Runs one conversion in a child process, under time and memory limits. Whatever happens, there is a report."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from pydantic import BaseModel

from converters.diagnostics import Code, Diagnostic, error
from converters.isolation import describe_exit, python_command, python_path
from converters.report import Report, clear_previous
from workers.settings import Limits

CHECKPOINT_NAME = "progress.json"
_POLL_SECONDS = 0.05

# Called often, with the names of the stages started so far. Returning a diagnostic stops the conversion.
Watcher = Callable[[list[str]], Diagnostic | None]


class Request(BaseModel):
    model: Path
    target: str
    out: Path
    options: dict[str, Any]
    inputs: Path | None = None
    scratch: Path = Path()


def convert_in_child(request: Request, limits: Limits, watch: Watcher = lambda _: None) -> Report:
    clear_previous(request.out, request.model)
    with tempfile.TemporaryDirectory(prefix="lowerdeck-") as folder, Path(folder, "log").open("w+b") as log:
        request = request.model_copy(update={"scratch": Path(folder)})
        # The child runs code generated from an upload, so it gets none of the service's settings.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LOWERDECK_")}
        environment |= {"PYTHONPATH": python_path(), "TMPDIR": folder}
        environment.setdefault("POCL_CACHE_DIR", folder)  # Or PoCL keeps every job's kernels for ever.
        command = python_command("workers.child")
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=environment,
            start_new_session=True,
            bufsize=0,
        ) as child:
            try:
                assert child.stdin
                with suppress(BrokenPipeError):
                    child.stdin.write(request.model_dump_json().encode() + b"\n")
                stopped = _supervise(child.pid, request, limits, watch)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)  # It is not reaped yet, so the id is still its own.
        if stopped is None and child.returncode == 0:
            return Report.load(request.out)
        log.seek(max(log.seek(0, os.SEEK_END) - 400, 0))
        last_words = " ".join(log.read().decode(errors="replace").strip().splitlines()[-1:])
        report = _progress(request)
    stage = f' in stage "{report.stages[-1].name}"' if report.stages else ""
    message = f"The converter {describe_exit(child.returncode)}{stage}. {last_words}".strip()
    hint = "Signal 9 usually means that the machine ran out of memory. Otherwise, please report this."
    report.fail(stopped or error(Code.CONVERTER_CRASHED, message, hint)).save(request.out)
    return report


def _progress(request: Request) -> Report:
    try:
        return Report.load(request.scratch, CHECKPOINT_NAME)
    except FileNotFoundError:
        return Report(target=request.target, options=request.options)


def _supervise(pid: int, request: Request, limits: Limits, watch: Watcher) -> Diagnostic | None:
    """Returns when the child has ended, or with the reason to end it."""
    deadline, process = time.monotonic() + limits.job_seconds, psutil.Process(pid)
    while os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
        if time.monotonic() > deadline:
            message = f"The conversion ran longer than its limit of {limits.job_seconds:g} s."
            return error(Code.TIME_LIMIT, message, "Raise LOWERDECK_JOB_SECONDS, or set verify=false.")
        if _resident_bytes(process) > limits.job_memory_mb << 20:
            message = f"The conversion used more than its limit of {limits.job_memory_mb:,} MB of memory."
            return error(Code.MEMORY_LIMIT, message, "Raise LOWERDECK_JOB_MEMORY_MB, or bind smaller dimensions.")
        if reason := watch([stage.name for stage in _progress(request).stages]):
            return reason
        time.sleep(_POLL_SECONDS)
    return None


def _resident_bytes(root: psutil.Process) -> int:
    """Of the whole tree. An address-space limit won't do: XLA reserves far more than it uses."""
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                usage = process.memory_info()
                total += usage.rss - getattr(usage, "shared", 0)  # Mapped weights can be paged out.
    return total
