"""The launcher's process. It imports the compilers once, and forks for each job, so that a job starts warm and
leaves nothing behind. It never sees a model, and starts no thread.

Each job gets two processes in a session of their own. The keeper only waits: it reports how the other one ended,
and kills the session when the worker closes its socket, which also happens if the worker dies.
"""

import gc
import importlib
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_ALWAYS = ["workers.child", "converters.importers.onnx.source"]
_VERIFYING = [
    "converters.verify.checker",
    "converters.verify.sample_scenario",
    "converters.explain.first_wrong",
    "converters.pipeline.inspection",
    "onnxruntime",
]
_ENGINES = {
    "tosa": ["tosa_tools.tosa_reference_model", "unittest.mock"],
    "stablehlo": ["jax", "jaxlib.mlir.dialects.stablehlo"],
}


def _load(targets: list[str], with_engines: bool) -> None:
    gc.disable()  # Imports make no garbage.
    from converters.targets import TARGETS

    modules = [*_ALWAYS, *(TARGETS[name].compiler_class.partition(":")[0] for name in targets if name in TARGETS)]
    if with_engines:
        from converters.engines.stablehlo.xla import start_jax
        from workers.confinement.files import landlock_abi

        start_jax()
        landlock_abi()  # The first call starts `ldconfig` to find libc, which no job should do before it is confined.
        modules += [*_VERIFYING, *(module for name in targets for module in _ENGINES.get(name, ()))]
    for module in modules:
        with suppress(Exception):  # The job that needs the module reports the error.
            importlib.import_module(module)
    gc.freeze()  # Otherwise each job's garbage collector touches, and so copies, every page.
    gc.set_threshold(100_000, 50, 50)  # Graphs are many small objects without cycles, so scanning them is wasted.
    gc.enable()


def _fork(name: str, work: Callable[[], None]) -> int:
    if pid := os.fork():
        return pid
    try:
        with suppress(OSError):
            Path("/proc/self/comm").write_text(name)
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _keep(worker: socket.socket, order: int, log: int) -> None:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for old, new in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
        os.dup2(old, new)

    def convert() -> None:
        worker.close()
        from workers.child import run

        with os.fdopen(order, "rb") as file:
            request = pickle.load(file)
        run(request)

    def report_the_end() -> None:
        worker.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(job, 0)[1]))

    try:
        job = _fork("lowerdeck-job", convert)
        worker.sendall(b"%d\n" % os.getpid())
        threading.Thread(target=report_the_end, daemon=True).start()
        worker.recv(1)
    finally:
        os.killpg(0, signal.SIGKILL)


def main() -> None:
    _load(sys.argv[2:], with_engines=sys.argv[1] == "engines")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody waits for the keepers.
    orders = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(orders, 1, 3)[1]:
        worker, order, log = descriptors
        _fork("lowerdeck-keep", lambda: _keep(socket.socket(fileno=worker), order, log))  # noqa: B023
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


if __name__ == "__main__":
    main()
