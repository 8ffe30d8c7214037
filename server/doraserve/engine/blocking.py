"""The engine for programs without an event loop, such as batch jobs."""

import asyncio
import threading
from collections.abc import Coroutine, Iterable
from pathlib import Path
from typing import Any, Self, TypeVar

from tqdm.auto import tqdm

from doraserve.catalog.catalog import Entry
from doraserve.engine.engine import Engine
from doraserve.engine.request import Completion, Request
from doraserve.model.loading import ModelSource
from doraserve.options import Options

T = TypeVar("T")


class BlockingEngine:
    """Runs an `Engine` on an event loop of its own, so it also works in a notebook."""

    def __init__(self, options: Options, source: ModelSource | None = None) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        try:
            self.engine = self.run(Engine.start(options, source))
        except BaseException:
            self._stop()
            raise

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for one of `engine`'s coroutines. An interrupt cancels it."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def generate(self, requests: Iterable[Request], progress: bool = True) -> list[Completion]:
        """The completions, in the order of `requests`. The first error cancels the rest."""
        batch = list(requests)
        with tqdm(total=len(batch), unit="request", disable=not progress) as bar:
            return self.run(self._generate(batch, bar))

    def load(self, name: str, source: str | Path, pinned: bool | None = None) -> Entry:
        return self.run(self.engine.adapters.load(name, str(source), pinned))[0]

    def unload(self, name: str) -> None:
        self.run(self.engine.adapters.unload(name))

    def merge(self, name: str) -> Entry:
        return self.run(self.engine.adapters.merge(name))

    def unmerge(self, name: str) -> Entry:
        return self.run(self.engine.adapters.unmerge(name))

    def adapters(self) -> list[Entry]:
        return self.run(self.engine.adapters.entries())

    def close(self) -> None:
        if self._thread.is_alive():
            self.run(self.engine.close())
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _generate(self, requests: list[Request], bar: "tqdm[Any]") -> list[Completion]:
        results: dict[int, Completion] = {}
        # By adapter, so that each is brought to the device once.
        pending = iter(sorted(enumerate(requests), key=lambda pair: pair[1].adapter or ""))

        async def work() -> None:
            for index, request in pending:
                results[index] = await self.engine.generate(request)
                bar.update()

        count = self.engine.loaded.runner.model.batch.limits.sequences
        workers = [asyncio.create_task(work()) for _ in range(count)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        return [results[index] for index in range(len(requests))]

    def _stop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
