"""What surrounds every call: its id, its log line, its count, and a last resort for errors."""

import logging
import re
import time
import uuid
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from doraserve.api.errors import error_response
from doraserve.api.service import Service
from doraserve.engine.generation import Generation
from doraserve.errors import DoraserveError
from doraserve.logs import request_id

log = logging.getLogger("doraserve.access")

UNLOGGED = {"/health", "/ready", "/metrics"}
CLIENT_LEFT = 499


class Access:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in UNLOGGED:
            return await self._app(scope, receive, send)
        service, started, status = self._service, time.monotonic(), CLIENT_LEFT
        given = dict(scope["headers"]).get(b"x-request-id", b"")
        call = given if re.fullmatch(rb"[\w.:-]{1,128}", given) else uuid.uuid4().hex.encode()
        request_id.set(call.decode())

        async def send_marked(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                closing = [(b"connection", b"close")] if service.is_draining else []
                message["headers"] = [*message["headers"], (b"x-request-id", call), *closing]
            await send(message)

        scope.setdefault("state", {})
        service.in_progress += 1
        try:
            await self._app(scope, receive, send_marked)
        except ClientDisconnect:
            pass
        except Exception:
            log.exception("A call failed")
            if status == CLIENT_LEFT:
                error = DoraserveError(f"internal error; see the log for request {call.decode()}")
                await error_response(error)(scope, receive, send_marked)
        finally:
            service.in_progress -= 1
            route = getattr(scope.get("route"), "path", "other")
            service.metrics.count_call(route, status)
            fields = {"status": status, "seconds": round(time.monotonic() - started, 4)}
            log.info("%s %s", scope["method"], route, extra={"fields": fields | _details(scope)})
        return None


def _details(scope: Scope) -> dict[str, Any]:
    """What the log may say of a call. Never its text."""
    state, name = scope["state"], scope.get("path_params", {}).get("name")
    details = {"error": state.get("error"), "adapter": name and name[:128]}
    generations: list[Generation] = state.get("generations", [])
    if generations:
        details |= {
            "adapter": generations[0].adapter,
            "mode": generations[0].mode,
            "outcome": generations[0].outcome,
            "prompt_tokens": sum(each.usage.prompt_tokens for each in generations),
            "completion_tokens": sum(each.usage.completion_tokens for each in generations),
        }
    return {key: value for key, value in details.items() if value is not None}
