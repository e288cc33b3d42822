"""Sends requests to a server, retries them through a restart or a full queue, and checks downloads."""

import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import httpx

from app.client.progress import Progress
from app.text import printable
from converters.diagnostics import ConversionError
from converters.manifest import Artifact
from converters.report import Report, inside, is_program

Result = TypeVar("Result")
Files = Mapping[str, tuple[str, Path]]  # Maps a form field to the file name to send, and the file.

_RETRY_SECONDS = 300
_TRANSIENT_STATUSES = {429, 502, 503, 504, 507}


class ServerError(Exception):
    def __init__(self, message: str, status: int = 0, retry_after: str = "") -> None:
        super().__init__(message)
        self.status, self.retry_after = status, int(retry_after) if retry_after.isdecimal() else 1


# The errors that a server, or another program that answers at its address, can cause.
FAILURES = (ServerError, httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError, TypeError)


def explain(failure: Exception) -> tuple[str, str]:
    """Returns a message and a hint for a failed request."""
    status = getattr(failure, "status", 0)
    if status == 401:
        return f"The server answered {failure}", "Put a valid key into LOWERDECK_API_KEY."
    if status == 413 or status in _TRANSIENT_STATUSES:
        return f"The server answered {failure}", "Ask the server's operator."
    hint = "Check the address given to --server, and that `lowerdeck serve` runs there."
    return f"The request to the server failed: {type(failure).__name__}: {failure}.", hint


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    response.read()
    problem = response.json() if "problem+json" in response.headers.get("content-type", "") else {}
    if response.status_code == 422 and problem.get("diagnostics"):
        raise ConversionError(*Report(target="", diagnostics=problem["diagnostics"]).diagnostics)
    message = f"HTTP {response.status_code}, {problem.get('detail', response.reason_phrase)}"
    raise ServerError(message, response.status_code, response.headers.get("retry-after", ""))


class _Counted(httpx.SyncByteStream):
    def __init__(self, request: httpx.Request, progress: Progress) -> None:
        self._body: Any = request.stream
        self._total, self._progress = int(request.headers["content-length"]), progress

    def __iter__(self) -> Iterator[bytes]:
        sent = 0
        for chunk in self._body:
            yield chunk
            self._progress("Uploading bytes", sent := sent + len(chunk), self._total)


class Connection:
    def __init__(self, url: str) -> None:
        key = os.environ.get("LOWERDECK_API_KEY", "").strip()
        if not (key.isascii() and key.isprintable()):  # httpx would quote it in its error.
            raise ServerError("nothing, as no request was sent: LOWERDECK_API_KEY has invalid characters.", 401)
        self._http = httpx.Client(
            base_url=url if "://" in url else f"http://{url}",
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(600, connect=10),
        )
        self._has_answered = False

    def close(self) -> None:
        self._http.close()

    def _with_retries(self, attempt: Callable[[], Result]) -> Result:
        """Retries transient failures. An address that has never answered is probably wrong, and fails at once."""
        deadline = None
        while True:
            try:
                result, self._has_answered = attempt(), True
                return result
            except (ServerError, httpx.TransportError) as failure:
                if isinstance(failure, ServerError):
                    is_transient, pause = failure.status in _TRANSIENT_STATUSES, failure.retry_after
                else:
                    is_transient, pause = (
                        self._has_answered or isinstance(failure, httpx.ReadError | httpx.WriteError),
                        1,
                    )
                if not is_transient or (deadline and time.monotonic() > deadline):
                    raise
                if deadline is None:
                    print(f"Trying again for up to {_RETRY_SECONDS} s: {failure!r}", file=sys.stderr)
                self._has_answered, deadline = True, deadline or time.monotonic() + _RETRY_SECONDS
                time.sleep(min(pause, 30))

    def call(
        self, method: str, path: str, uploads: Files | None = None, progress: Progress | None = None, **request: Any
    ) -> Any:
        """Sends a request, which must be idempotent, and returns the JSON answer."""

        def attempt() -> Any:
            with ExitStack() as stack:
                files = {
                    field: (printable(name), stack.enter_context(x.open("rb")))
                    for field, (name, x) in (uploads or {}).items()
                }
                prepared = self._http.build_request(method, path, files=files or None, **request)
                if progress:
                    prepared.stream = _Counted(prepared, progress)
                return _checked(self._http.send(prepared)).json()

        return self._with_retries(attempt)

    def has(self, path: str, **parameters: Any) -> bool:
        try:
            self.call("GET", path, params=parameters)
        except ServerError as failure:
            if failure.status != 404:
                raise
            self._has_answered = True
            return False
        return True

    def download(self, job_id: str, report: Report, out: Path) -> None:
        """Downloads a job's artifacts into the staging folder `out`, and checks their digests."""
        for artifact in report.artifacts:
            path = inside(out, artifact.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"")
            self._download(f"v1/jobs/{job_id}/artifacts/{artifact.name}", artifact, path)

    def _download(self, url: str, artifact: Artifact, path: Path) -> None:
        def fetch_the_rest() -> None:
            have = path.stat().st_size
            headers = {"Range": f"bytes={have}-"} if 0 < have < artifact.bytes else {}
            with (
                self._http.stream("GET", url, headers=headers) as response,
                path.open("ab" if _checked(response).status_code == 206 else "wb") as file,
            ):
                file.writelines(response.iter_bytes())

        self._with_retries(fetch_the_rest)
        with path.open("rb") as file:
            if is_program(file.read(4)):
                path.chmod(path.stat().st_mode | 0o111)
            file.seek(0)
            if hashlib.file_digest(file, "sha256").hexdigest() != artifact.sha256:
                raise ServerError(f"{artifact.name} was damaged in transfer: its SHA-256 differs from the report's")
