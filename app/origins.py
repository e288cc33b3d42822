"""Keeps other websites away from a service without keys.

A browser lets any page post a form to a loopback address, and lets a page read the answers once its own host name
resolves there (DNS rebinding). An API key stops both, since a browser never sends one by itself.
"""

from fnmatch import fnmatchcase
from ipaddress import ip_address
from urllib.parse import urlsplit

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Receive, Scope, Send

from app.problems import ProblemError, as_problem
from app.service import Service
from workers.store.database import UNAVAILABLE

_HINT = "If that is this service's own name, list it in LOWERDECK_ALLOWED_HOSTS. Or create an API key."


def _host_name(authority: str) -> str:
    try:
        return (urlsplit(f"//{authority}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


class RefuseForeignPages:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    def _is_listed(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern.lower()) for pattern in self._service.settings.allowed_hosts)

    def _refusal(self, request: Request) -> ProblemError | None:
        host, origin = request.headers.get("host", "localhost"), request.headers.get("origin")
        name = _host_name(host)
        if not (name == "localhost" or name.endswith(".localhost") or is_address(name) or self._is_listed(name)):
            return ProblemError(403, "foreign_host", f"The request is for the host {host[:100]!a}. {_HINT}")
        if origin is not None:
            # A proxy may pass the request on under another Host than the page's.
            authority = origin.partition("://")[2]
            if authority.lower() == host.lower() or (authority and self._is_listed(_host_name(authority))):
                return None
            return ProblemError(403, "foreign_origin", f"The request is from a page of {origin[:100]!a}. {_HINT}")
        is_foreign = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if is_foreign and request.headers.get("sec-fetch-dest") != "document":  # Anyone may link to our pages.
            return ProblemError(403, "foreign_origin", "The request is from a page of another site.")
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer, service = self._app, self._service
        health_check = f"{service.settings.root_path}/healthz"
        is_guarded = scope["type"] == "http" and scope["path"] != health_check and not service.settings.require_keys
        if is_guarded and (refusal := self._refusal(request := Request(scope))):
            try:
                if not await run_in_threadpool(service.store.keys.exist):
                    answer = as_problem(request, refusal)
            except UNAVAILABLE as failure:
                answer = as_problem(request, failure)
        await answer(scope, receive, send)
