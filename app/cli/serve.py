import asyncio
import gc
import logging
import math
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from ipaddress import ip_address
from queue import Empty, SimpleQueue
from types import FrameType

import uvicorn

from app.api import create_app
from app.cli import Exit, UsageError
from app.cli.common import read_settings
from app.cli.startup import SUPERVISED, explaining_failures, start_logging
from app.origins import is_address
from app.service import Service
from converters.engines.isolation import describe_exit, python_command, python_path
from workers.admission import why_not_to_serve
from workers.queue import make_celery
from workers.settings import Settings
from workers.store import Store

logger = logging.getLogger(__name__)

_STOP_SECONDS = 10


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    """Filters out the traceback that uvicorn logs for each request that a forced stop cancels."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        app = create_app(service)
        super().__init__(
            uvicorn.Config(
                app,
                root_path=service.settings.root_path,
                log_config=None,
                access_log=False,
                lifespan="off",
                timeout_graceful_shutdown=_STOP_SECONDS,
            )
        )
        logging.getLogger("uvicorn.error").addFilter(_is_no_cancellation)
        self._service = service
        self.signals: SimpleQueue[int] = SimpleQueue()  # The supervisor forwards these to the worker.

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._service.closing = True
        self.signals.put(sig)
        self.force_exit, self.should_exit = self.should_exit, True  # uvicorn's handler would raise the signal again.


@contextmanager
def _supervised_worker(settings: Settings, signals: SimpleQueue[int]) -> Iterator[None]:
    """Keeps a worker running. It has its own session, so a signal reaches it only once, forwarded from here."""
    command = [
        *python_command("lowerdeck"),
        "worker",
        f"--data-dir={settings.data_dir}",
        f"--workers={settings.workers}",
        *(f"--target={target}" for target in settings.targets),
    ]
    environment = os.environ | {"PYTHONPATH": python_path(), SUPERVISED: "1"}

    def next_signal(seconds: float) -> int | None:
        with suppress(Empty):
            return signals.get(timeout=seconds)
        return None

    def supervise() -> None:
        while True:
            deadline = math.inf
            with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True) as worker:
                while worker.poll() is None:
                    if number := next_signal(0.05):
                        worker.send_signal(number)
                        draining = settings.drain_seconds if number == signal.SIGTERM else 0
                        deadline = time.monotonic() + draining + _STOP_SECONDS
                    if time.monotonic() > deadline:
                        worker.kill()
            if deadline < math.inf or next_signal(1):
                return
            logger.warning("The worker %s. Starting another.", describe_exit(worker.returncode))

    (thread := threading.Thread(target=supervise, daemon=True)).start()
    yield  # If the API fails, the worker sees its stdin close.
    thread.join()


def _check_exposure(listener: socket.socket, service: Service) -> None:
    address, settings = listener.getsockname()[0], service.settings
    if not (ip_address(address).is_loopback or settings.require_keys or service.store.keys.exist()):
        if not settings.allow_no_keys:
            raise UsageError(
                f"anyone who reaches {address} could run and read every job. Create a key first (`lowerdeck keys create"
                " NAME`), or pass --require-keys to create one later, or --allow-no-keys if a proxy guards the service."
            )
        logger.warning("Listening on %s without API keys", address)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as failure:
        raise OSError(f"can't listen on {host} port {port}: {failure}. Choose another with --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def main(arguments: Namespace) -> Exit:
    settings = read_settings(Settings, arguments)
    settings.allowed_hosts = [*settings.allowed_hosts, *([] if is_address(arguments.host) else [arguments.host])]
    start_logging(settings)
    tempfile.tempdir = str(settings.folder("tmp"))  # Uploads spool here, since /tmp may be held in memory.
    with _listen(arguments.host, arguments.port) as listener:
        with explaining_failures():
            service = Service(settings, Store(settings), make_celery(settings))
        _check_exposure(listener, service)
        if settings.workers and (reason := why_not_to_serve(settings, service.store)):
            raise UsageError(reason)
        server = _Server(service)
        gc.freeze()  # A full garbage collection of the imported modules would stall a request for 100 ms.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        with _supervised_worker(settings, server.signals) if settings.workers else nullcontext():
            host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
            url = f"http://{host}:{listener.getsockname()[1]}"
            note = f"for a proxy to serve at {settings.root_path}/" if settings.root_path else f"Swagger UI: {url}/docs"
            print(f"Lowerdeck is at {url} ({note}). Ctrl-C stops it.", flush=True)
            server.run([listener])
    return Exit.OK
