import logging
import os
import signal
import socket
import subprocess
import tempfile
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType

import uvicorn

from app.api import create_app
from app.cli import Exit
from app.cli.common import read_settings, start_logging
from app.cli.startup import SUPERVISED, explaining_failures
from app.service import Service
from converters.isolation import describe_exit, python_command, python_path
from workers.queue import make_celery
from workers.settings import Settings
from workers.store import Store

logger = logging.getLogger(__name__)

_STOP_SECONDS = 10


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(create_app(service), log_level="warning", timeout_graceful_shutdown=_STOP_SECONDS)
        super().__init__(config)
        self._service = service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._service.closing = True
        super().handle_exit(sig, frame)


@contextmanager
def _supervised_worker(settings: Settings) -> Iterator[None]:
    """Keeps a worker running. It has its own session, so Ctrl-C reaches it once, through us."""
    command = [
        *python_command("app"),
        "worker",
        f"--data-dir={settings.data_dir}",
        f"--workers={settings.workers}",
    ]
    environment = os.environ | {"PYTHONPATH": python_path(), SUPERVISED: "1"}
    stopping = threading.Event()

    def supervise() -> None:
        while not stopping.is_set():
            with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True) as worker:
                while worker.poll() is None and not stopping.wait(0.2):
                    pass
                worker.terminate()
                try:
                    worker.wait(_STOP_SECONDS)
                except subprocess.TimeoutExpired:
                    worker.kill()
            if not stopping.wait(1):
                logger.warning("The worker %s. Starting another.", describe_exit(worker.returncode))

    (thread := threading.Thread(target=supervise, daemon=True)).start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as failure:
        raise OSError(f"can't listen on {host} port {port}: {failure}. Choose another with --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def main(arguments: Namespace) -> Exit:
    settings = read_settings(Settings, arguments)
    start_logging()
    tempfile.tempdir = str(settings.folder("tmp"))  # Uploads spool here, since /tmp may be memory.
    with _listen(arguments.host, arguments.port) as listener:
        with explaining_failures():
            server = _Server(Service(Store.open(settings), make_celery(settings)))
        # uvicorn raises the signal again once it has stopped, and the worker must be stopped after that.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        with _supervised_worker(settings) if settings.workers else nullcontext():
            host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
            url = f"http://{host}:{listener.getsockname()[1]}"
            print(f"Lowerdeck is at {url} (Swagger UI: {url}/docs). Ctrl-C stops it.", flush=True)
            server.run([listener])
    return Exit.OK
