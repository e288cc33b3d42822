"""The process in which a model is parsed and converted. `sandbox` starts it."""

import os
import signal
import sys
import threading

from converters.pipeline import run_pipeline
from converters.report import Report
from workers.sandbox import CHECKPOINT_NAME, Request


def _end_with_parent() -> None:
    """The parent holds our stdin open. If it dies, nothing else would stop us and what we started."""
    while os.read(0, 1):
        pass
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    request = Request.model_validate_json(sys.stdin.buffer.readline())
    threading.Thread(target=_end_with_parent, daemon=True).start()

    def checkpoint(report: Report) -> None:
        report.save(request.scratch, CHECKPOINT_NAME)

    run_pipeline(request.model, request.target, request.out, request.options, request.inputs, checkpoint)


if __name__ == "__main__":
    main()
