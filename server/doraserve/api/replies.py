"""The one path from HTTP to the engine: submit, then reply whole or as server-sent events."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

import pydantic_core
from fastapi import Response
from starlette.types import Receive, Scope, Send

from doraserve.api.errors import error_body
from doraserve.engine import Completion, Engine, Request
from doraserve.engine.generation import Generation
from doraserve.errors import DoraserveError

STALL_SECONDS = 60
EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


class Format:
    """How one route writes its completions."""

    end_of_stream = b""

    def begin(self, generations: Sequence[Generation]) -> None:
        """The requests are accepted, and nothing has been sent yet."""

    def whole(self, completions: Sequence[Completion]) -> Any:
        raise NotImplementedError

    def events(self, index: int, piece: Completion) -> Sequence[Any]:
        raise NotImplementedError

    def last_events(self) -> Sequence[Any]:
        return ()


class Reply(Response):
    """Does its work while it is sent, where it can see the client leave and cancel that work."""

    def __init__(
        self, engine: Engine, requests: Sequence[Request], form: Format, stream: bool
    ) -> None:
        super().__init__()
        self._engine, self._requests, self._form, self._stream = engine, requests, form, stream
        self._stalls_at = math.inf  # When the send that is under way will have taken too long.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generations: list[Generation] = []
        work = asyncio.create_task(self._work(generations, scope, receive, send))
        leaving = asyncio.create_task(_disconnect(receive))
        try:
            # A reader that stalls is dropped. Looking now and then spares each token a timer.
            while not (work.done() or leaving.done() or time.monotonic() > self._stalls_at):
                await asyncio.wait(
                    [work, leaving], timeout=STALL_SECONDS / 4, return_when=asyncio.FIRST_COMPLETED
                )
        finally:
            leaving.cancel()
            work.cancel()
            for generation in generations:
                generation.cancel()
            scope["state"]["generations"] = generations
        if work.done():
            work.result()

    async def _work(
        self, generations: list[Generation], scope: Scope, receive: Receive, send: Send
    ) -> None:
        for request in self._requests:
            generations.append(await self._engine.submit(request))
        self._form.begin(generations)
        if not self._stream:
            completions = [await generation.result() for generation in generations]
            body = _json(self._form.whole(completions))
            return await Response(body, media_type="application/json")(scope, receive, send)
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        return await self._send_events(generations, send)

    async def _send_events(self, generations: Sequence[Generation], send: Send) -> None:
        form = self._form
        try:
            async with aclosing(_interleaved(generations)) as pieces:
                async for index, piece in pieces:
                    if events := form.events(index, piece):
                        await self._send(send, _events(events), more=True)
            ending = _events(form.last_events())
        except DoraserveError as error:
            ending = _events([error_body(error)])
        await self._send(send, ending + form.end_of_stream, more=False)

    async def _send(self, send: Send, content: bytes, more: bool) -> None:
        self._stalls_at = time.monotonic() + STALL_SECONDS
        await send({"type": "http.response.body", "body": content, "more_body": more})
        self._stalls_at = math.inf


async def _interleaved(
    generations: Sequence[Generation],
) -> AsyncGenerator[tuple[int, Completion], None]:
    if len(generations) == 1:
        async for piece in generations[0]:
            yield 0, piece
        return
    streams = [aiter(generation) for generation in generations]
    waiting = {asyncio.ensure_future(anext(stream)): i for i, stream in enumerate(streams)}
    try:
        while waiting:
            done, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            for future in sorted(done, key=waiting.__getitem__):
                index, piece = waiting.pop(future), future.result()
                if piece.finish_reason is None:
                    waiting[asyncio.ensure_future(anext(streams[index]))] = index
                yield index, piece
    finally:
        for future in waiting:
            if not future.cancel():
                future.exception()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _json(value: Any) -> bytes:
    return pydantic_core.to_json(value, inf_nan_mode="null")


def _events(values: Sequence[Any]) -> bytes:
    return b"".join(b"data: " + _json(value) + b"\n\n" for value in values)
