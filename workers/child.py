"""What runs in a job's own process: the only place where a model is parsed. `launcher` starts it."""

import os
import sys
import tempfile

from converters.engines.isolation import fork_helpers
from converters.limits import limited_by
from converters.pipeline import run_pipeline
from converters.report import Report
from workers.request import CHECKPOINT_NAME, JobKind, Request


def run(request: Request) -> None:
    tempfile.tempdir = os.environ["TMPDIR"] = str(request.scratch)
    os.environ.setdefault("POCL_CACHE_DIR", str(request.scratch))  # Or PoCL keeps every job's kernels for ever.
    fork_helpers()
    sys.setswitchinterval(2e-4)  # Threads that write files need Python for moments only, and must not wait long for it.

    def checkpoint(report: Report) -> None:
        report.save(request.scratch, CHECKPOINT_NAME)

    with limited_by(request.limits):
        if request.kind is JobKind.INSPECTION:
            from converters.inspection.trials import inspect_model

            inspect_model(request.model, request.out, request.options.get("archive_member"))
        elif request.kind is JobKind.VERIFICATION:
            from converters.recheck import recheck

            assert request.bundle
            recheck(request.model, request.bundle, request.out, request.inputs, checkpoint)
        else:
            job = request.model, request.target, request.out, request.options, request.inputs
            run_pipeline(*job, checkpoint, request.references)
