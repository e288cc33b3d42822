"""Converts a model on a Lowerdeck server, and downloads the result."""

import hashlib
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx

from app.bundle import is_program
from converters.diagnostics import Code, ConversionError, error
from converters.report import Artifact, Report, clear_previous, inside

_WAIT_SECONDS = 20  # Short enough for proxies that drop idle requests.


class ServerError(Exception):
    pass


def convert_on_server(
    url: str, model: Path, target: str, out: Path, options: dict[str, Any], inputs: Path | None
) -> Report:
    """Raises ConversionError when the server refuses the request itself. Other failures are reports."""
    clear_previous(out, model)
    try:
        with httpx.Client(
            base_url=url if "://" in url else f"http://{url}", timeout=httpx.Timeout(600, connect=10)
        ) as http:
            job = _submit(http, model, target, options, inputs)
            while job["report"] is None:
                job = _checked(http.get(f"v1/jobs/{job['id']}", params={"wait": _WAIT_SECONDS})).json()
            report = Report.model_validate(job["report"])
            for artifact in report.artifacts:
                _download(http, job["id"], artifact, out)
    except (ServerError, httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError, TypeError) as failure:
        message = f"The conversion on the server failed: {type(failure).__name__}: {failure}."
        hint = "Check the address given to --server, and that `lowerdeck serve` runs there."
        report = Report(target=target, options=options).fail(error(Code.SERVER_ERROR, message, hint))
    report.save(out)
    return report


def _submit(http: httpx.Client, model: Path, target: str, options: dict[str, Any], inputs: Path | None) -> Any:
    with ExitStack() as stack:
        paths = {"model": model, "inputs": inputs}
        files = {field: stack.enter_context(path.open("rb")) for field, path in paths.items() if path}
        response = http.post("v1/jobs", data={"target": target, "options": json.dumps(options)}, files=files)
    if response.status_code == 422 and (found := response.json().get("diagnostics")):
        raise ConversionError(*Report(target=target, diagnostics=found).diagnostics)
    return _checked(response).json()


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    response.read()
    is_problem = "problem+json" in response.headers.get("content-type", "")
    raise ServerError(
        f"HTTP {response.status_code}, {response.json()['detail'] if is_problem else response.reason_phrase}"
    )


def _download(http: httpx.Client, job_id: str, artifact: Artifact, out: Path) -> None:
    path = inside(out, artifact.name)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial, digest = path.with_name(f".{path.name}.partial"), hashlib.sha256()
    try:
        with (
            http.stream("GET", f"v1/jobs/{job_id}/artifacts/{artifact.name}") as response,
            partial.open("wb") as file,
        ):
            for chunk in _checked(response).iter_bytes():
                digest.update(chunk)
                file.write(chunk)
        if digest.hexdigest() != artifact.sha256:
            raise ServerError(f"{artifact.name} arrived damaged")
        if is_program(partial):
            partial.chmod(partial.stat().st_mode | 0o111)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
