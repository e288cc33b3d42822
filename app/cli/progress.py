"""Shows progress on stderr: bars in a terminal, and occasional lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from app.client.progress import Progress

_LINE_SECONDS = 5


class _Lines:
    def __init__(self) -> None:
        self._last, self._time = "", 0.0

    def __call__(self, what: str, done: int, total: int) -> None:
        line = f"{what}: {done:,} of {total:,}" if total else what
        if line != self._last and (done in (0, total) or time.monotonic() - self._time > _LINE_SECONDS):
            print(line, file=sys.stderr)
            self._last, self._time = line, time.monotonic()


@contextmanager
def showing_progress(transient: bool = False) -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield _Lines()
        return
    from rich import progress as rich
    from rich.console import Console

    tasks: dict[str, tuple[rich.TaskID, int]] = {}

    def as_bar(what: str, done: int, total: int) -> None:
        if what not in tasks:
            for task, size in tasks.values():  # A step ends when the next begins.
                bars.update(task, completed=size or 1, total=size or 1)
            tasks[what] = bars.add_task(what, total=total or None), total
        bars.update(tasks[what][0], completed=done)

    columns = rich.TextColumn("{task.description}", markup=False), rich.BarColumn(), rich.TaskProgressColumn()
    console = Console(stderr=True)
    with rich.Progress(
        *columns, rich.TimeElapsedColumn(), console=console, transient=transient, redirect_stdout=False
    ) as bars:
        yield as_bar
