"""The server's life: listen, start the engine, serve, and drain on a signal."""

import asyncio
import gc
import logging
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from doraserve.api.app import create_app
from doraserve.api.service import Service
from doraserve.engine import Engine, Options
from doraserve.sizes import format_size

log = logging.getLogger(__name__)

# Longer than the 60 s after which most proxies drop an idle connection, so that they close first.
KEEP_ALIVE_SECONDS = 75


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `serve` handles them, to keep answering probes while it drains.


async def serve(
    options: Options, service: Service, listener: socket.socket, drain_timeout: float
) -> None:
    """Returns after SIGTERM or SIGINT, once accepted calls have ended, or at a second signal."""
    config = uvicorn.Config(
        create_app(service),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=2,
    )
    server, signals = _Server(config), asyncio.Queue[None]()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    serving = asyncio.create_task(server.serve([listener]))
    starting, stopping = (
        asyncio.create_task(Engine.start(options)),
        asyncio.create_task(signals.get()),
    )
    try:
        await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
        if starting.done():
            async with starting.result() as engine:
                # What start-up made is here to stay, and collecting it would stall a step.
                gc.freeze()
                service.attach(engine)
                _announce(engine, listener)
                await stopping
                service.is_draining = True
                log.info("Draining %d calls", service.in_progress)
                deadline = time.monotonic() + drain_timeout
                while service.in_progress and signals.empty() and time.monotonic() < deadline:
                    await asyncio.sleep(0.05)
    finally:
        starting.cancel()
        stopping.cancel()
        server.should_exit = True
        await serving


def _announce(engine: Engine, listener: socket.socket) -> None:
    loaded, (host, port, *_) = engine.loaded, listener.getsockname()
    kernels, budgets = loaded.runner.model.kernels, loaded.budgets
    fields = {
        **kernels.description,
        "context": loaded.max_length,
        "kv_tokens": loaded.pages * kernels.page_size,
        "adapter_memory": format_size(budgets.adapters),
        "merge_memory": format_size(budgets.merges),
    }
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    log.info("Serving %s at %s", engine.name, url, extra={"fields": fields})
