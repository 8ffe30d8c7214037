"""The probes and `/metrics`. They need no token."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.types import ASGIApp, Receive, Scope, Send

from doraserve.api.errors import DOCUMENTED
from doraserve.api.service import Service, service_of
from doraserve.errors import UnavailableError

router = APIRouter(tags=["Operations"], responses=DOCUMENTED)


@router.get("/health")
async def health(request: Request) -> dict[str, str]:
    """200 unless the engine has died or is stuck. Starting and draining are healthy."""
    engine = service_of(request).started
    if engine is not None and engine.failure is not None:
        raise UnavailableError(engine.failure)
    return {"status": "ok"}


@router.get("/ready")
async def ready(request: Request) -> dict[str, str]:
    """200 once the model is loaded and warm, until the server starts to drain."""
    service_of(request).require_ready()
    return {"status": "ready"}


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """In Prometheus' text format."""
    return _scrape(service_of(request))


def scrapes_first(app: ASGIApp, service: Service) -> ASGIApp:
    """Gateways scrape every 50 ms, and middleware and routing cost more than the answer does."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        is_scrape = (scope.get("method"), scope.get("path")) == ("GET", "/metrics")
        await (_scrape(service) if is_scrape else app)(scope, receive, send)

    return answer


def _scrape(service: Service) -> Response:
    return Response(service.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
