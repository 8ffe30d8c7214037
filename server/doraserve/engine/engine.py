"""The engine's async face: it accepts requests, and hands the step loop's outputs to them."""

import asyncio
import logging
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, TypeVar

import torch
from transformers import GenerationConfig

from doraserve.catalog.catalog import Catalog
from doraserve.catalog.version import Preparer
from doraserve.engine.generation import Generation
from doraserve.engine.intake import Intake, Target, check
from doraserve.engine.loop import Output, StepLoop
from doraserve.engine.request import Completion, Request
from doraserve.errors import QueueFullError, StartupError, UnavailableError
from doraserve.model import host
from doraserve.model.defaults import GenerationDefaults
from doraserve.model.job import Job
from doraserve.model.loading import Loaded, ModelSource, load
from doraserve.model.tokenizer import Tokenizers
from doraserve.model.variants import Variants
from doraserve.options import Options
from doraserve.scheduling.pages import PagePool
from doraserve.scheduling.scheduler import Scheduler

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Load:
    """How busy the engine is."""

    running: int
    waiting: int
    held_pages: int
    preemptions: int


class Engine:
    """Make one with `await Engine.start(options)`, and use it on that event loop only."""

    def __init__(self, options: Options, loaded: Loaded, tokenizers: Tokenizers) -> None:
        model = loaded.runner.model
        config: GenerationConfig = model.module.generation_config
        try:
            defaults = GenerationDefaults.parse(config.to_diff_dict(), frozenset())
        except ValueError as error:
            raise StartupError(f"the model's generation_config.json: {error}") from error
        self.options, self.loaded = options, loaded
        self.name = options.served_model_name or options.model
        variants = Variants(model)
        preparer = Preparer(model, variants, tokenizers, defaults, options.model)
        self.adapters = Catalog(options, variants, preparer, loaded.budgets, loaded.fingerprint)
        self.failure: str | None = None
        self.open_requests = Counter[str | None]()  # By adapter.
        self.observers: list[Callable[[Generation], None]] = []  # Told of each request that ends.

        self._base = Target(model.base, tokenizers.base, defaults, None, "base")
        self._intake = Intake(tokenizers.base, loaded.max_length)
        self._generations: dict[Job, Generation] = {}
        self._capacity = model.batch.limits.sequences + options.max_queue
        self._open = 0
        pool = PagePool(loaded.pages, model.kernels.page_size, shares=not model.state_bytes)
        scheduler = Scheduler[Job](pool, model.batch.limits, model.short_length)
        hand_over = asyncio.get_running_loop().call_soon_threadsafe
        self._loop = StepLoop(loaded.runner, scheduler, lambda done: hand_over(self._receive, done))
        self._watchdog: asyncio.Task[None] | None = None

    @classmethod
    async def start(cls, options: Options, source: ModelSource | None = None) -> Self:
        """Load the model, or take the one that `source` makes. It is warm when this returns."""
        # The model is loaded on the thread that will run it, so that there is one thread pool.
        loading, stepper, ended = Future[Loaded](), Future[StepLoop | None](), Future[None]()

        def main() -> None:
            torch.set_num_threads(host.threads())
            if _settle(loading, partial(load, options, source)) and (loop := stepper.result()):
                _settle(ended, loop.run)

        threading.Thread(target=main, name="doraserve-steps", daemon=True).start()
        try:
            loaded = await asyncio.wrap_future(loading)
            tokenizers = await asyncio.to_thread(
                Tokenizers, options.model, options.revision, options.trust_remote_code
            )
            engine = cls(options, loaded, tokenizers)
        except BaseException:
            stepper.set_result(None)
            raise
        stepper.set_result(engine._loop)
        engine._watchdog = asyncio.create_task(engine._watch(asyncio.wrap_future(ended)))
        try:
            await engine.adapters.open()
        except BaseException:
            await engine.close()
            raise
        return engine

    async def close(self) -> None:
        """Fail the requests that are open, and stop."""
        self._fail("the server is shutting down")
        if self._watchdog is not None:
            await self._watchdog
        await self._intake.close()
        await self.adapters.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def load(self) -> Load:
        scheduler = self._loop.scheduler
        running = min(len(scheduler.running), self._open)
        return Load(running, self._open - running, scheduler.pool.held, scheduler.preemptions)

    async def generate(self, request: Request) -> Completion:
        return await (await self.submit(request)).result()

    async def stream(self, request: Request) -> AsyncIterator[Completion]:
        generation = await self.submit(request)
        try:
            async for piece in generation:
                yield piece
        finally:
            generation.cancel()

    async def submit(self, request: Request) -> Generation:
        """Accept `request`, or raise. From here on it keeps its adapter's version and mode."""
        arrived = time.monotonic()
        check(request)
        if request.adapter == self.name:
            request = replace(request, adapter=None)
        with ExitStack() as held:
            self._enter(request.adapter)
            held.callback(self._leave, request.adapter)
            target = self._base
            if request.adapter is not None:
                lease = await self.adapters.lease(request.adapter)
                held.callback(lease.release)
                version = lease.version
                digest = version.summary.digest
                target = Target(
                    lease.variant, version.tokenizer, version.defaults, digest, lease.mode
                )
            job = await self._intake.job(request, target)
            self._require_health()
            ended = partial(self._end, job, held.pop_all())
        served_by = target.digest, target.mode
        generation = Generation(request, job, target.tokenizer, served_by, arrived, ended)
        self._generations[job] = generation
        self._loop.add(job)
        return generation

    def _enter(self, adapter: str | None) -> None:
        self._require_health()
        free = self._capacity - self._open
        # One adapter alone may fill 4/5 of the queue, which leaves the others a way in.
        queued = self.open_requests[adapter] - self._loop.scheduler.limits.sequences
        if free <= 0 or queued >= 4 * free:
            raise QueueFullError(
                f"the queue is full (--max-queue {self.options.max_queue}); try again shortly"
            )
        self.open_requests[adapter] += 1
        self._open += 1

    def _leave(self, adapter: str | None) -> None:
        self._open -= 1
        self.open_requests[adapter] -= 1
        if not self.open_requests[adapter]:
            del self.open_requests[adapter]

    def _require_health(self) -> None:
        if self.failure is not None:
            raise UnavailableError(self.failure)

    def _receive(self, outputs: list[Output]) -> None:
        for output in outputs:
            if generation := self._generations.get(output.job):
                generation.receive(output)

    def _end(self, job: Job, held: ExitStack, generation: Generation) -> None:
        del self._generations[job]
        if job.finish_reason is None:
            self._loop.cancel(job)
        held.close()
        for observe in self.observers:
            observe(generation)

    async def _watch(self, ended: asyncio.Future[None]) -> None:
        limit = self.options.step_timeout
        while not (await asyncio.wait([ended], timeout=min(1, limit / 4)))[0]:
            since = self._loop.busy_since
            if since is not None and time.monotonic() - since > limit:
                log.error("A step has run for over %g s (--step-timeout)", limit)
                return self._fail(f"the engine is stuck: a step has run for over {limit:g} s")
        if error := ended.exception():
            log.error("The engine has died", exc_info=error)
            self._fail(f"the engine has died: {type(error).__name__}")
        return None

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        for generation in list(self._generations.values()):
            generation.fail(UnavailableError(self.failure))
        self._loop.stop()


def _settle(future: Future[T], work: Callable[[], T]) -> bool:
    """Put what `work` returns or raises into `future`. Returns whether it returned."""
    if not future.set_running_or_notify_cancel():
        return False
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)
    return future.exception() is None
