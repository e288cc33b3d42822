"""Runs outside engines in a helper process, because native code aborts on input that it dislikes.

A helper stays alive between calls, so an engine is imported once. After a crash the next call starts another.
`engine_process` runs engines, and `auxiliary_process` does a second task meanwhile, such as validating a file.
"""

import atexit
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
Result = TypeVar("Result")

_LOG_TAIL = 1500
_seconds_per_call: ContextVar[float | None] = ContextVar("seconds_per_call", default=None)


class EngineError(Exception):
    """An outside engine or tool refused its input, or crashed on it."""


class EngineUnavailable(EngineError):
    """An outside engine or tool is not installed."""

    def __init__(self, reason: str, hint: str) -> None:
        super().__init__(reason, hint)
        self.reason, self.hint = reason, hint

    def __str__(self) -> str:
        return self.reason


class EngineTimeout(EngineError):
    """An outside engine was ended at its time limit."""


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Limits the duration of each call to a helper process inside the block."""
    token = _seconds_per_call.set(seconds)
    try:
        yield
    finally:
        _seconds_per_call.reset(token)


def python_command(module: str) -> list[str]:
    """Returns the command that runs a module. -P keeps a user's app.py in the current folder from shadowing ours."""
    return [sys.executable, "-P", "-m", module]


def python_path() -> str:
    """Returns a PYTHONPATH with which a child imports this copy of the project, installed or not."""
    return os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))


def describe_exit(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode}"
    return f"was ended by signal {-returncode} ({signal.strsignal(-returncode)})"


@dataclass(frozen=True)
class EngineLauncher:
    """A command prefix and extra environment variables to start a program with."""

    command: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)


class _Forked:
    """A forked helper process, with the part of Popen's interface that `_Connection` uses."""

    def __init__(self, log: int) -> None:
        (requests, stdin), (stdout, answers) = os.pipe(), os.pipe()
        if (pid := os.fork()) == 0:
            try:
                for old, new in ((requests, 0), (answers, 1), (log, 2)):
                    os.dup2(old, new)
                for spare in (requests, stdin, stdout, answers):
                    os.close(spare)
                _serve()
            finally:
                os._exit(1)
        os.close(requests)
        os.close(answers)
        self.pid, self.stdin, self.stdout = pid, os.fdopen(stdin, "wb"), os.fdopen(stdout, "rb")
        self._returncode: int | None = None

    def poll(self, flags: int = os.WNOHANG) -> int | None:
        if self._returncode is None and (ended := os.waitpid(self.pid, flags))[0]:
            self._returncode = os.waitstatus_to_exitcode(ended[1])
        return self._returncode

    def wait(self) -> int:
        return self.poll(0) or 0

    def kill(self) -> None:
        if self._returncode is None:
            os.kill(self.pid, signal.SIGKILL)


class _Connection:
    """One running helper process, with its pipes and its log."""

    def __init__(self, launcher: EngineLauncher, forked: bool = False) -> None:
        self.owner = os.getpid()
        self.log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (lives as long as the helper)
        self.process: _Forked | subprocess.Popen[bytes]
        if forked:
            self.process = _Forked(self.log.fileno())
        else:
            command, pipe = [*launcher.command, *python_command(__name__)], subprocess.PIPE
            environment = {**os.environ, **launcher.environment, "PYTHONPATH": python_path()}
            self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self.log, env=environment)

    def call(self, request: tuple[Any, ...]) -> tuple[bool, Any]:
        assert self.process.stdin and self.process.stdout
        self.log.truncate(self.log.seek(0))
        try:
            pickle.dump(request, self.process.stdin, pickle.HIGHEST_PROTOCOL)
            self.process.stdin.flush()
            seconds = _seconds_per_call.get()
            if seconds is not None and not select.select([self.process.stdout], [], [], seconds)[0]:
                raise EngineTimeout(f"it did not end within {seconds:g} s.")
            succeeded, answer = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            return False, f"the engine {describe_exit(self.process.wait())}. {self.output()}".strip()
        except BaseException:  # An interrupt or a time limit leaves the exchange half done.
            self.close()
            raise
        return (True, answer) if succeeded else (False, f"{answer} {self.output()}".strip())

    def output(self) -> str:
        self.log.seek(0)
        return " ".join(self.log.read(_LOG_TAIL).decode(errors="replace").split())

    def close(self) -> None:
        if self.owner == os.getpid():
            self.process.kill()
            self.process.wait()
            for stream in (self.process.stdin, self.process.stdout, self.log):
                with suppress(BrokenPipeError):
                    assert stream
                    stream.close()


class HelperProcess:
    """Calls a module-level function in another process. Any failure there is an EngineError here."""

    def __init__(self, launcher: EngineLauncher | None = None) -> None:
        self._launcher = launcher or EngineLauncher()
        self._lock = threading.Lock()
        self._connection: _Connection | None = None
        atexit.register(self.close)
        # The caller may fork while a warm-up still holds the lock, which no thread of the child would release.
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.Lock()))

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def fork(self) -> None:
        self.close()
        self._connection = _Connection(self._launcher, forked=True)

    def __call__(self, function: Callable[P, Result], *args: P.args, **kwargs: P.kwargs) -> Result:
        with self._lock:
            if (
                self._connection is None
                or self._connection.owner != os.getpid()
                or self._connection.process.poll() is not None
            ):
                self.close()
                self._connection = _Connection(self._launcher)
            succeeded, answer = self._connection.call((Path.cwd(), function, args, kwargs))
        if not succeeded:
            raise EngineError(answer)
        result: Result = answer
        return result

    def warm_up(self, function: Callable[[], object]) -> None:
        """Calls `function` in the background. A failure is ignored, since the call that needs the engine reports it."""

        def quietly() -> None:
            with suppress(Exception):
                self(function)

        threading.Thread(target=quietly, daemon=True).start()


engine_process = HelperProcess()
auxiliary_process = HelperProcess()


def fork_helpers() -> None:
    """Forks both helpers, so that they inherit this process's imports. Call it before any thread starts."""
    engine_process.fork()
    auxiliary_process.fork()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    requests, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What engines print must not mix with the answers.
    while True:
        try:
            folder, function, args, kwargs = pickle.load(requests)
        except EOFError:
            os._exit(0)
        try:
            os.chdir(folder)
            answer = (True, function(*args, **kwargs))
        except Exception as failure:
            answer = (False, " ".join(str(failure).split())[:_LOG_TAIL] or type(failure).__name__)
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
        del answer, args, kwargs


if __name__ == "__main__":
    _serve()
