"""The entry point of a job's process, which is the only place where a model is parsed. `launcher` starts it."""

import os
import sys
import tempfile

from converters.engines.isolation import fork_helpers
from converters.engines.zig import zig_cache
from converters.limits import limited_by
from converters.pipeline.convert import run_pipeline
from converters.report import Report
from workers.request import CHECKPOINT_NAME, JobKind, Request


def run(request: Request) -> None:
    if not request.confinement:  # The cache may be among the temporary files, and must outlast the scratch folder.
        os.environ["ZIG_GLOBAL_CACHE_DIR"] = str(zig_cache() or request.scratch)
    tempfile.tempdir = os.environ["TMPDIR"] = str(request.scratch)
    os.environ.setdefault("POCL_CACHE_DIR", str(request.scratch))  # Otherwise PoCL keeps all jobs' kernels forever.
    if request.confinement:
        from workers.confinement import confine

        os.environ.pop("ZIG_GLOBAL_CACHE_DIR", None)
        os.environ["HOME"] = str(request.scratch)
        os.environ["XDG_CACHE_HOME"] = str(request.tool_cache or request.scratch)
        confine(request.confinement)
    fork_helpers()
    sys.setswitchinterval(2e-4)  # Threads that write files need the GIL only briefly, and must not wait long for it.

    def checkpoint(report: Report) -> None:
        report.save(request.scratch, CHECKPOINT_NAME)

    with limited_by(request.limits):
        if request.kind is JobKind.INSPECTION:
            from converters.pipeline.inspection import inspect_model

            inspect_model(request.model, request.out, request.options)
        elif request.kind is JobKind.VERIFICATION:
            from converters.pipeline.recheck import recheck

            assert request.bundle
            device = request.device, request.device_libraries
            recheck(request.model, request.bundle, request.out, request.inputs, checkpoint, *device)
        else:
            job = request.model, request.target, request.out, request.options, request.inputs
            run_pipeline(*job, checkpoint, request.references, request.keeps_pictures)
