"""One accepted request: it gathers the step loop's outputs, for a reader who may be slow."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field

from doraserve.catalog.library import Mode
from doraserve.engine.loop import Output
from doraserve.engine.request import Completion, Request, Usage
from doraserve.engine.text import Detokenizer, StopStrings
from doraserve.errors import CancelledRequestError, DoraserveError
from doraserve.model.job import Job
from doraserve.model.runner import Token
from doraserve.model.tokenizer import Tokenizer
from doraserve.scheduling.sequence import FinishReason


@dataclass
class Timing:
    """On the monotonic clock."""

    arrived: float
    started: float | None = None
    first_token: float | None = None
    gaps: list[float] = field(default_factory=list)  # Between tokens.
    last_token: float = 0.0


class Generation:
    """Iterate over it for pieces, or await `result`. Leaving either early cancels the request.

    It ends by itself whether or not it is read, and holds nothing then but its text and tokens.
    """

    def __init__(
        self,
        request: Request,
        job: Job,
        tokenizer: Tokenizer,
        served_by: tuple[str | None, Mode],
        arrived: float,
        ended: Callable[["Generation"], None],
    ) -> None:
        self.adapter, (self.digest, self.mode) = request.adapter, served_by
        self.tokenizer, self.prompt = tokenizer, job.tokens[: job.prompt_length]
        self.timing = Timing(arrived)
        self.finish_reason: FinishReason | None = None
        self.error: DoraserveError | None = None
        self.is_open = True
        self._request, self._ended = request, ended
        context = self.prompt if request.messages is None else ()
        self._detokenizer = Detokenizer(tokenizer.vocabulary, context)
        self._stops = StopStrings(stop_strings(request))
        self._text: list[str] = []
        self._tokens: list[Token] = []
        self._scored: list[Token] = []
        self._generated = self._cached = 0
        self._news, self._wants_pieces = asyncio.Event(), False

    @property
    def usage(self) -> Usage:
        return Usage(len(self.prompt), self._generated, self._cached)

    @property
    def outcome(self) -> str:
        """Once it has ended: stop, length, cancelled or error."""
        cancelled = isinstance(self.error, CancelledRequestError)
        return self.finish_reason or ("cancelled" if cancelled else "error")

    async def result(self) -> Completion:
        try:
            while self.is_open:
                await self._news.wait()
                self._news.clear()
        finally:
            self.cancel()
        return self._take()

    async def __aiter__(self) -> AsyncIterator[Completion]:
        """Each piece holds all that has come since the last one."""
        self._wants_pieces = True
        try:
            while self.is_open:
                if self._tokens:
                    yield self._take()
                    continue
                await self._news.wait()
                self._news.clear()
        finally:
            self.cancel()
        yield self._take()

    def cancel(self) -> None:
        self.fail(CancelledRequestError("the request was cancelled"))

    def fail(self, error: DoraserveError) -> None:
        if self.is_open:
            self.error = error
            self._end()

    def receive(self, output: Output) -> None:
        if output.error is not None:
            return self.fail(output.error)
        self._cached = output.job.cached or 0
        self._scored += output.scored
        self.timing.started = self.timing.started or output.started
        if output.token is None:
            return None
        self._time_token()
        if self._request.max_tokens == 0:
            self.finish_reason = "length"
            return self._end()
        self._generated += 1
        self._tokens.append(output.token)
        text = "" if output.finish_reason == "stop" else self._detokenizer.push(output.token.id)
        if output.finish_reason:
            text += self._detokenizer.flush()
        self._text.append(self._stops.push(text, self._generated >= self._request.min_tokens))
        self.finish_reason = "stop" if self._stops.found else output.finish_reason
        if self.finish_reason:
            self._text.append(self._stops.flush())
            self._end()
        elif self._wants_pieces:
            self._news.set()
        return None

    def _time_token(self) -> None:
        timing, now = self.timing, time.monotonic()
        if timing.first_token is None:
            timing.first_token = now
        else:
            timing.gaps.append(now - timing.last_token)
        timing.last_token = now

    def _end(self) -> None:
        self.is_open = False
        self._news.set()
        self._ended(self)
        del self._ended  # It holds the job and its adapter.

    def _take(self) -> Completion:
        if self.error is not None:
            raise self.error
        piece = Completion(
            text="".join(self._text),
            tokens=self._tokens,
            finish_reason=self.finish_reason,
            adapter=self.adapter,
            adapter_digest=self.digest,
            mode=self.mode,
            usage=self.usage,
            scored_prompt=self._scored,
        )
        self._text, self._tokens, self._scored = [], [], []
        return piece


def stop_strings(request: Request) -> Sequence[str]:
    return [request.stop] if isinstance(request.stop, str) else request.stop
