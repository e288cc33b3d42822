"""Every HTTP error is an RFC 9457 problem document with a stable `code`."""

import errno
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException

from converters.diagnostics import ConversionError, Diagnostic

MEDIA_TYPE = "application/problem+json"


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    code: str = Field(description="Stable, for programs to match on.")
    diagnostics: list[Diagnostic] = Field([], description="Each cause, where there can be several.")


class ProblemError(Exception):
    def __init__(self, status: int, code: str, detail: str) -> None:
        super().__init__(detail)
        self.status, self.code, self.detail = status, code, detail


def documented(descriptions: Mapping[int, str]) -> dict[int | str, dict[str, Any]]:
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": text, "content": content} for status, text in descriptions.items()}


def _response(
    status: int,
    code: str,
    detail: str,
    diagnostics: Sequence[Diagnostic] = (),
    headers: Mapping[str, str] | None = None,
) -> JSONResponse:
    problem = Problem(
        title=HTTPStatus(status).phrase,
        status=status,
        detail=detail,
        code=code,
        diagnostics=list(diagnostics),
    )
    return JSONResponse(problem.model_dump(), status, headers, MEDIA_TYPE)


def _as_problem(_: Request, failure: Exception) -> JSONResponse:
    match failure:
        case ProblemError():
            return _response(failure.status, failure.code, failure.detail)
        case ConversionError(diagnostics=found):
            detail = " ".join(f"{one.message} {one.hint or ''}".strip() for one in found)
            return _response(422, found[0].code, detail, found)
        case RequestValidationError():
            causes = [f"{'.'.join(map(str, cause['loc'][1:]))}: {cause['msg']}" for cause in failure.errors()]
            return _response(422, "invalid_request", "; ".join(causes))
        case HTTPException(__cause__=OSError() as cause):  # FastAPI calls any failure to read a body a 400.
            return _as_problem(_, cause)
        case HTTPException():
            code = HTTPStatus(failure.status_code).name.lower()
            return _response(failure.status_code, code, str(failure.detail), headers=failure.headers)
        case OperationalError():
            return _response(503, "database_unavailable", "The database can't be reached. Try again shortly.")
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return _response(507, "storage_full", "The server's disk is full.")
    return _response(500, "internal_error", "The server failed unexpectedly. Its log has the details.")


def install_problem_handlers(app: FastAPI) -> None:
    for kind in (
        ProblemError,
        ConversionError,
        RequestValidationError,
        HTTPException,
        OperationalError,
        Exception,
    ):
        app.add_exception_handler(kind, _as_problem)
