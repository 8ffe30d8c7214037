"""What the routes share: the engine, once it is there, and the server's own settings."""

from dataclasses import dataclass, field

from starlette.requests import HTTPConnection

from doraserve.api.metrics import Metrics
from doraserve.engine import Engine
from doraserve.errors import UnavailableError
from doraserve.sizes import MiB


@dataclass
class Service:
    admin_token: str = field(repr=False)
    api_key: str | None = field(default=None, repr=False)
    max_body_size: int = 8 * MiB
    metrics: Metrics = field(default_factory=Metrics)
    started: Engine | None = None
    is_draining: bool = False
    in_progress: int = 0  # Calls that a drain waits for.

    def attach(self, engine: Engine) -> None:
        self.started = engine
        self.metrics.attach(engine)

    @property
    def engine(self) -> Engine:
        if self.started is None:
            raise UnavailableError("the server is starting; try again when /ready answers 200")
        return self.started

    def require_ready(self) -> None:
        if self.is_draining:
            raise UnavailableError("the server is shutting down; try another replica")
        if self.engine.failure is not None:
            raise UnavailableError(self.engine.failure)


def service_of(connection: HTTPConnection) -> Service:
    service: Service = connection.app.state.service
    return service
