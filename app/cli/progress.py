"""Progress on stderr: bars in a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TimeElapsedColumn
from rich.progress import Progress as Bars

from app.client.batch import Progress

_LINE_SECONDS = 5


@contextmanager
def showing_progress() -> Iterator[Progress]:
    tasks: dict[str, TaskID] = {}
    last_line, last_time = "", 0.0

    def as_line(what: str, done: int, total: int) -> None:
        nonlocal last_line, last_time
        line = f"{what}: {done} of {total}"
        if line != last_line and (done in (0, total) or time.monotonic() - last_time > _LINE_SECONDS):
            print(line, file=sys.stderr)
            last_line, last_time = line, time.monotonic()

    def as_bar(what: str, done: int, total: int) -> None:
        if what not in tasks:
            tasks[what] = bars.add_task(what)
        bars.update(tasks[what], completed=done, total=total)

    if not sys.stderr.isatty():
        yield as_line
        return
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Bars(*columns, console=Console(stderr=True), redirect_stdout=False) as bars:
        yield as_bar
