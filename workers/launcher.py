"""Starts jobs' processes through a launcher process (see `forking`), and replaces the launcher if it dies."""

from __future__ import annotations

import os
import pickle
import select
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from typing import IO, TYPE_CHECKING

from converters.engines.isolation import python_command, python_path

if TYPE_CHECKING:
    from workers.request import Request

# The variables that Python, the compilers and OpenCL drivers read. A deny list would miss somebody's secret.
_ALLOWED_VARIABLES = (
    *("PATH", "HOME", "LANG", "LC_*", "TZ", "LD_LIBRARY_PATH", "XDG_CACHE_HOME", "PYTHONHOME", "PYTHONUSERBASE"),
    *("PYTHONPYCACHEPREFIX", "PYTHONDONTWRITEBYTECODE", "OMP_*", "OPENBLAS_*", "XLA_FLAGS", "ZIG_*_CACHE_DIR"),
    *("OCL_ICD_*", "OPENCL_VENDOR_PATH", "POCL_*", "ADRENO_MESA", "CUDA_VISIBLE_DEVICES"),
)
# OpenBLAS's idle threads would spin on the cores that imports need. Pydantic would search all packages for plugins.
_QUICK_START = {"OPENBLAS_THREAD_TIMEOUT": "18", "PYDANTIC_DISABLE_PLUGINS": "1"}
_LOADING_SECONDS = 120  # This allows for a cold disk and no compiled bytecode.


def without_secrets(also_pass: Sequence[str]) -> dict[str, str]:
    patterns = (*_ALLOWED_VARIABLES, *also_pass)
    return {name: x for name, x in os.environ.items() if any(fnmatchcase(name, pattern) for pattern in patterns)}


class Child:
    """A job's processes, as their keeper reports on them."""

    def __init__(self, keeper: socket.socket) -> None:
        self._keeper, self._heard = keeper, b""
        self.pid: int | None = None  # The keeper's pid is also the id of the session and the process group.
        self.returncode: int | None = None

    def wait(self, seconds: float) -> None:
        if not select.select([self._keeper], [], [], seconds)[0]:
            return
        try:
            said = self._keeper.recv(64)
        except ConnectionError:
            said = b""
        self._heard += said
        numbers = [int(line) for line in self._heard.split(b"\n")[:-1]]
        self.pid = numbers[0] if numbers else None
        self.returncode = numbers[1] if len(numbers) > 1 else None if said else -signal.SIGKILL


class JobLauncher:
    def __init__(self, environment: Mapping[str, str], warm_for: Sequence[str], for_one_job: bool = False) -> None:
        """Starts the launcher. `for_one_job` skips preloading the engines, since that one job may not need them."""
        self._environment = {name: x for name, x in environment.items() if not name.startswith("LOWERDECK_")}
        self._arguments, self._lock = ["compilers" if for_one_job else "engines", *warm_for], threading.Lock()
        self._start()

    def _start(self) -> None:
        self._started_at = time.monotonic()
        self._orders, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*python_command("workers.forking"), *self._arguments],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=_QUICK_START | self._environment | {"PYTHONPATH": python_path()},
                start_new_session=True,
            )

    @property
    def may_be_loading(self) -> bool:
        import psutil  # The client's install lacks it.

        with suppress(psutil.NoSuchProcess):
            if psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED:
                return False
        return time.monotonic() - self._started_at < _LOADING_SECONDS

    def replace(self) -> None:
        with self._lock:
            self.close()
            self._start()

    def close(self) -> None:
        self._orders.close()
        self._process.kill()
        self._process.wait()

    @contextmanager
    def launch(self, request: Request, log: IO[bytes]) -> Iterator[Child]:
        """Starts a job's processes, and kills them when the block is left."""
        ours, theirs = socket.socketpair()
        # The request goes in a file, since a stuck launcher would block a write to the socket.
        # It is pickled, since a path need not be UTF-8.
        with ours, tempfile.TemporaryFile(dir=request.scratch) as order:
            pickle.dump(request, order)
            order.seek(0)
            with theirs, self._lock:
                if self._process.poll() is not None:
                    self.close()
                    self._start()
                socket.send_fds(self._orders, [b"."], [theirs.fileno(), order.fileno(), log.fileno()])
            child = Child(ours)
            try:
                yield child
            finally:
                if child.pid:  # The keeper kills them too, but may have been killed itself.
                    with suppress(ProcessLookupError):
                        os.killpg(child.pid, signal.SIGKILL)
