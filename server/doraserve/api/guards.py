"""Route classes that check the token, the server's state and the body's size before any parsing."""

import secrets
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any

import pydantic_core
from fastapi import APIRouter, Request, Response, Security
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer

from doraserve.api.errors import DOCUMENTED
from doraserve.api.service import Service, service_of
from doraserve.errors import InvalidRequestError, OverLimitError, UnauthorizedError
from doraserve.sizes import format_size


class BoundedRequest(Request):
    limit: int
    remedy = "see --max-body-size"
    _parsed: tuple[Any] | None = None

    async def stream(self) -> AsyncGenerator[bytes, None]:
        self._check(int(self.headers.get("content-length", 0)))
        size = 0
        async for chunk in super().stream():
            size += len(chunk)
            self._check(size)
            yield chunk

    async def json(self) -> Any:
        if self._parsed is None:
            body = (await self.body()).removeprefix(b"\xef\xbb\xbf")
            try:
                self._parsed = (pydantic_core.from_json(body, allow_inf_nan=False),)
            except ValueError as error:
                raise InvalidRequestError(f"the body is not JSON: {error}") from error
        return self._parsed[0]

    def _check(self, size: int) -> None:
        if size > self.limit:
            raise OverLimitError(f"the body is over {format_size(self.limit)}; {self.remedy}")


class GuardedRoute(APIRoute):
    def authorize(self, service: Service, request: Request) -> None:
        raise NotImplementedError

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(original: Request) -> Response:
            service = service_of(original)
            self.authorize(service, original)
            service.require_ready()
            request = BoundedRequest(original.scope, original.receive)
            request.limit = service.max_body_size
            if self.body_field is not None:
                # A web page can send the other types to a local server without asking.
                if (
                    not request.headers.get("content-type", "")
                    .lower()
                    .startswith("application/json")
                ):
                    raise InvalidRequestError("send the header Content-Type: application/json")
                await request.json()
            return await handle(request)

        return guarded


class ClientRoute(GuardedRoute):
    def authorize(self, service: Service, request: Request) -> None:
        if service.api_key and not _bears(request, service.api_key, service.admin_token):
            raise UnauthorizedError("send the API key, as Authorization: Bearer KEY")


class AdminRoute(GuardedRoute):
    def authorize(self, service: Service, request: Request) -> None:
        if not _bears(request, service.admin_token):
            raise UnauthorizedError("send the admin token, as Authorization: Bearer TOKEN")


def client_router(tag: str) -> APIRouter:
    return _router(ClientRoute, "API key", "DORASERVE_API_KEY, if it is set", tag)


def admin_router(tag: str) -> APIRouter:
    return _router(AdminRoute, "Admin token", "DORASERVE_ADMIN_TOKEN", tag)


def _router(route: type[GuardedRoute], scheme: str, description: str, tag: str) -> APIRouter:
    # This dependency only describes the token in the OpenAPI document. `route` enforces it.
    name = scheme.replace(" ", "-")
    bearer = Security(HTTPBearer(scheme_name=name, description=description, auto_error=False))
    return APIRouter(route_class=route, dependencies=[bearer], responses=DOCUMENTED, tags=[tag])


def _bears(request: Request, *tokens: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    raw = given.strip().encode("latin-1")
    return scheme.lower() == "bearer" and any(
        secrets.compare_digest(raw, t.encode()) for t in tokens
    )
