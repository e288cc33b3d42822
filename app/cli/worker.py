import os
import signal
import tempfile
import threading
from argparse import Namespace

from app.cli import UsageError
from app.cli.common import read_settings
from app.cli.startup import SUPERVISED, explaining_failures, start_logging
from workers.settings import Settings
from workers.worker import MustNotServe, run_worker


def _stop_with_parent() -> None:
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGINT)


def main(arguments: Namespace) -> int:
    settings = read_settings(Settings, arguments)
    if settings.workers == 0:
        raise UsageError("a worker needs --workers 1 or more")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs start with it ignored.
    start_logging(settings)
    tempfile.tempdir = str(settings.folder("tmp"))
    if os.environ.get(SUPERVISED):
        threading.Thread(target=_stop_with_parent, daemon=True).start()
    with explaining_failures():
        try:
            return run_worker(settings)
        except MustNotServe as reason:
            raise UsageError(str(reason)) from None
