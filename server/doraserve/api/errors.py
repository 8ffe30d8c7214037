"""Every error as `{"error": {"message", "type", "code", "param"}}`."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from doraserve.errors import DoraserveError

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class Error(BaseModel):
    message: str
    type: str
    code: str
    param: str | None


class ErrorReply(BaseModel):
    error: Error


DOCUMENTED: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorReply, "description": "The message names the cause and the remedy."},
    "5XX": {"model": ErrorReply, "description": "Starting, draining, or out of memory."},
}


def error_body(error: DoraserveError) -> dict[str, Any]:
    kind = TYPES.get(
        error.status, "invalid_request_error" if error.status < 500 else "server_error"
    )
    message = str(error).encode(errors="replace").decode()
    return {"error": {"message": message, "type": kind, "code": error.code, "param": error.param}}


def error_response(error: DoraserveError, headers: Mapping[str, str] | None = None) -> JSONResponse:
    return JSONResponse(error_body(error), error.status, headers or HEADERS.get(error.status))


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(DoraserveError)
    async def ours(request: Request, error: DoraserveError) -> JSONResponse:
        request.state.error = error.code
        return error_response(error)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, found: RequestValidationError) -> JSONResponse:
        problems = found.errors()
        message = "; ".join(dict.fromkeys(map(_describe, problems[:4])))
        error = DoraserveError(message, _place(problems[0]["loc"][:2]) or None)
        # OpenAI's clients expect a 400.
        error.status = 400 if request.url.path.startswith("/v1/") else 422
        error.code = "invalid_request"
        return await ours(request, error)

    @app.exception_handler(HTTPException)
    async def routing(request: Request, found: HTTPException) -> JSONResponse:
        hint = "; /docs lists the routes" if found.status_code in (404, 405) else ""
        error = DoraserveError(f"{found.detail}{hint}")
        error.status = found.status_code
        error.code = {404: "no_such_route", 405: "wrong_method"}.get(
            error.status, "invalid_request"
        )
        return error_response(error, found.headers)


def _describe(problem: Mapping[str, Any]) -> str:
    is_unknown = problem["type"] == "extra_forbidden"
    what = "unknown field, or one that is not implemented" if is_unknown else problem["msg"]
    return f"{_place(problem['loc']) or 'body'}: {what.removeprefix('Value error, ')}"


def _place(location: Sequence[str | int]) -> str:
    """The path to a field, without the names of the types that pydantic tried for it."""
    parts = (str(part)[:60] for part in location[1:])
    return ".".join(part for part in parts if "[" not in part and part not in ("str", "int"))
