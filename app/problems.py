"""Every HTTP error is an RFC 9457 problem document with a stable `code`."""

import errno
import json
import logging
import re
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from pydantic import BaseModel, Field
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException

from app.validation import describe_mistake
from converters.diagnostics import ConversionError, Diagnostic
from workers.store.database import UNAVAILABLE
from workers.store.submission import KeyReused, NotStored, QueueFull

MEDIA_TYPE = "application/problem+json"
_SOON = {"Retry-After": "2"}

logger = logging.getLogger(__name__)


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    code: str = Field(description="A stable identifier for programs to match on.")
    diagnostics: list[Diagnostic] = Field([], description="The individual causes, where there can be several.")


class ProblemError(Exception):
    def __init__(self, status: int, code: str, detail: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status, self.code, self.detail, self.headers = status, code, detail, headers


def documented(descriptions: Mapping[int, str]) -> dict[int | str, dict[str, Any]]:
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": text, "content": content} for status, text in descriptions.items()}


def _response(
    status: int,
    code: str,
    detail: str,
    diagnostics: Sequence[Diagnostic] = (),
    headers: Mapping[str, str] | None = None,
) -> Response:
    problem = Problem(
        title=HTTPStatus(status).phrase,
        status=status,
        detail=detail,
        code=code,
        diagnostics=list(diagnostics),
    )
    # json.dumps escapes to ASCII, which matters because a detail may quote a lone surrogate from the request.
    return Response(json.dumps(problem.model_dump()), status, headers, MEDIA_TYPE)


def as_problem(_: Request, failure: Exception) -> Response:
    match failure:
        case ProblemError():
            return _response(failure.status, failure.code, failure.detail, headers=failure.headers)
        case NotStored(kind=kind, digest=digest):
            return _response(404, f"{kind}_not_found", f"Nothing is stored as {kind} {digest[:64]!a}. Upload it first.")
        case KeyReused():
            return _response(422, "key_reused", "This Idempotency-Key was used for a different request. Use a new key.")
        case QueueFull():
            return _response(429, "queue_full", f"{failure} Try again later.", headers={"Retry-After": "10"})
        case ConversionError(diagnostics=found):
            detail = " ".join(f"{one.message} {one.hint or ''}".strip() for one in found)
            return _response(422, found[0].code, detail, found)
        case RequestValidationError():
            causes = [describe_mistake(cause["loc"][1:], cause) for cause in failure.errors()]
            return _response(422, "invalid_request", "; ".join(causes))
        case HTTPException(__cause__=OSError() as cause):  # FastAPI wraps any failure to read a body in a 400.
            return as_problem(_, cause)
        case HTTPException():
            code = HTTPStatus(failure.status_code).name.lower()
            return _response(failure.status_code, code, str(failure.detail), headers=failure.headers)
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return _response(507, "storage_full", "The server's disk is full.", headers=_SOON)
        case OSError():
            logger.warning("The storage failed: %s", failure)
            return _response(503, "storage_unavailable", "The blob store failed. Try again shortly.", headers=_SOON)
        case OperationalError() if re.search("disk is full|No space left", str(failure.orig)):
            return _response(507, "storage_full", "The database's disk is full.", headers=_SOON)
        case _ if isinstance(failure, UNAVAILABLE):
            detail = "The database can't be reached. Try again shortly."
            return _response(503, "database_unavailable", detail, headers=_SOON)
    return _response(500, "internal_error", "The server failed unexpectedly. Its log has the details.")


def install_problem_handlers(app: FastAPI) -> None:
    ours = ProblemError, ConversionError, NotStored, KeyReused, QueueFull
    for kind in (*ours, RequestValidationError, HTTPException, OSError, *UNAVAILABLE, Exception):
        app.add_exception_handler(kind, as_problem)
