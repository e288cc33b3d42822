"""Converts one model on a server, and downloads the result."""

import json
import uuid
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from app.client.connection import FAILURES, Connection, explain
from app.client.packing import member_option, packed_inputs, packed_model
from app.client.progress import Progress
from converters.diagnostics import Code, error
from converters.report import Report


def convert_on_server(
    url: str,
    model: Path,
    target: str,
    out: Path,
    options: dict[str, Any],
    inputs: Path | None,
    cache: bool,
    progress: Progress,
) -> Report:
    """Returns the job's report, or one of the failure. Raises ConversionError if the server rejects the request."""
    form = {"target": target, "options": json.dumps(options | member_option(model, [options])), "cache": cache}
    try:
        with closing(Connection(url)) as server:
            with ExitStack() as packing:
                upload = packing.enter_context(packed_model(model, inputs, [options]))
                files = {"model": (model.absolute().name, upload)}
                if inputs:
                    files["inputs"] = inputs.absolute().name, packing.enter_context(packed_inputs(inputs))
                job = server.call(
                    "POST", "v1/jobs", files, progress, data=form, headers={"Idempotency-Key": uuid.uuid4().hex}
                )
            while job["report"] is None:
                progress(f"Stage {job['stages'][-1]}" if job.get("stages") else "Waiting for a worker", 0, 0)
                job = server.call("GET", f"v1/jobs/{job['id']}", params={"wait": 1})
            progress("Downloading", 0, 0)
            server.download(job["id"], report := Report.model_validate(job["report"]), out)
    except FAILURES as failure:
        report = Report(target=target, options=options).fail(error(Code.SERVER_ERROR, *explain(failure)))
    return report
