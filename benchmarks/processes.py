"""Runs commands as whole processes, for their wall time and their peak memory."""

import os
import re
import select
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

MOST_MEGABYTES = 20_000
# A file's device and inode, then kilobytes.
_MAPPING = re.compile(r" (\w+:\w+ [1-9]\d*) .*\n(?:.*\n)+?Rss: +(\d+).*\n(?:.*\n)+?Anonymous: +(\d+)")


@dataclass
class Run:
    seconds: float
    megabytes: float
    output: str
    failure: str | None


def _megabytes(processes: list[psutil.Process]) -> float:
    """Returns the processes' resident memory, mapped files included. Shared pages count once."""
    own, files = 0, Counter()
    for process in processes:
        with suppress(OSError, IndexError):
            maps, mapped = Path(f"/proc/{process.pid}/smaps").read_text(), Counter()
            for place, resident, anonymous in _MAPPING.findall(maps):
                mapped[place] += int(resident) - int(anonymous)
            files |= mapped
            own += int(re.findall(r"Pss_Anon: +(\d+)", Path(f"/proc/{process.pid}/smaps_rollup").read_text())[0])
    return (own + files.total()) * 1024 / 1e6


def _run_one(command: list, sample_seconds: float, limit_seconds: float) -> Run:
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        started, peak, failure = time.perf_counter(), 0.0, None
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        ended = os.pidfd_open(process.pid)
        while not select.select([ended], [], [], sample_seconds)[0]:
            tree = [process, *process.children(recursive=True)]
            peak = max(peak, _megabytes(tree))
            if peak > MOST_MEGABYTES or time.perf_counter() - started > limit_seconds:
                failure = f"stopped at {MOST_MEGABYTES // 1000} GB" if peak > MOST_MEGABYTES else "stopped unfinished"
                for member in tree:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
        seconds = time.perf_counter() - started
        os.close(ended)
        log.seek(0)
        output = log.read(1 << 20)
        if process.wait() and not failure:
            errors = re.findall(r"(?:error(?:\[\w+\])?|Error): (.+)", output)
            failure = errors[-1][:110] if errors else f"exit status {int(process.returncode)}"
        return Run(seconds, peak, output, failure)


def run(commands: list[list], sample_seconds: float, limit_seconds: float) -> Run:
    """Runs the commands in sequence. Frequent memory sampling slows them down."""
    runs: list[Run] = []
    for command in commands:
        runs.append(_run_one(command, sample_seconds, limit_seconds - sum(x.seconds for x in runs)))
        if runs[-1].failure:
            break
    return Run(sum(x.seconds for x in runs), max(x.megabytes for x in runs), runs[-1].output, runs[-1].failure)
