"""Authenticates a request and limits its size, both before its body is read."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from python_multipart.exceptions import FormParserError
from starlette.requests import ClientDisconnect
from starlette.types import Message

from app.problems import ProblemError, documented
from app.service import Service, service_of
from workers.store import Store
from workers.store.tables import NOBODY

_LARGEST_JSON_MB = 16  # A JSON body is read into memory, unlike an uploaded file.
_bearer = HTTPBearer(auto_error=False, scheme_name="ApiKey", description="A key from `lowerdeck keys create`.")


@dataclass(frozen=True)
class Caller:
    service: Service
    owner: str
    key_name: str | None
    request: Request
    secret: str | None = field(repr=False)

    @property
    def store(self) -> Store:
        return self.service.store

    def confirm(self) -> None:
        """Raises ProblemError if the API key has been revoked since the request began."""
        _identify(self.service, self.request, self.secret)


def _identify(service: Service, request: Request, secret: str | None) -> Caller:
    if secret and (key := service.store.keys.find(secret)):
        return Caller(service, key.id, key.name, request, secret)
    if not service.settings.require_keys and not service.store.keys.exist():
        return Caller(service, NOBODY, None, request, secret)
    detail = "This API key is unknown or revoked." if secret else "Send an API key, as `Authorization: Bearer KEY`."
    raise ProblemError(401, "unauthorized", detail, {"WWW-Authenticate": "Bearer"})


def _with_size_limit(request: Request, megabytes: int, advice: str) -> Request:
    too_large = ProblemError(413, "upload_too_large", f"The request is over the limit of {megabytes:,} MB. {advice}")
    if int(request.headers.get("content-length", 0)) > megabytes << 20:
        raise too_large
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        if (received := received + len(message.get("body", b""))) > megabytes << 20:
            raise too_large
        return message

    return Request(request.scope, receive)


class _GuardedRoute(APIRoute):
    """Checks the key and the body's size. A dependency can't: FastAPI reads the body before it runs dependencies."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            service, given = await service_of(request), await _bearer(request)
            secret = given.credentials if given else None
            request.state.caller = await run_in_threadpool(_identify, service, request, secret)
            takes = getattr(self.body_field and self.body_field.field_info, "media_type", None)
            try:
                if takes == request.headers.get("content-type", "").partition(";")[0].lower() == "multipart/form-data":
                    advice = "To allow more, raise LOWERDECK_MAX_UPLOAD_MB on the server."
                    request = _with_size_limit(request, service.settings.max_upload_mb, advice)
                    await request.form(max_files=8, max_fields=16)  # Each part may keep 1 MB in memory.
                elif takes:
                    request = _with_size_limit(request, _LARGEST_JSON_MB, "Only file uploads may be larger.")
                    await request.body()
            except (ClientDisconnect, FormParserError, UnicodeError, LookupError):
                raise HTTPException(400, "The request's body is truncated or malformed.") from None
            return await handle(request)

        return guarded


def guarded_router(prefix: str, tag: str) -> APIRouter:
    problems = {401: "`unauthorized`", 422: "`invalid_request`", 503: "`database_unavailable` or `storage_unavailable`"}
    return APIRouter(
        prefix=prefix,
        tags=[tag],
        route_class=_GuardedRoute,
        dependencies=[Depends(_bearer)],  # Makes Swagger UI show its Authorize button.
        responses=documented(problems),
    )


async def _caller_of(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


CallerDependency = Annotated[Caller, Depends(_caller_of)]
