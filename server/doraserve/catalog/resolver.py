"""Which version a name stands for now: its folder's last good one, or else the store's."""

import asyncio
import heapq
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from doraserve.catalog.folder import SETTLE_SECONDS, AdapterFolder, Stamp, Watched
from doraserve.catalog.library import Library
from doraserve.catalog.store import Store
from doraserve.catalog.tasks import SharedTasks
from doraserve.catalog.version import Summary, Version, refusing
from doraserve.errors import (
    DoraserveError,
    StoreError,
    UnavailableError,
    UnknownAdapterError,
)
from doraserve.names import is_name

log = logging.getLogger(__name__)

# A request looks at its adapter's folder again if the last look is older than this.
FRESH_SECONDS = 0.5
PATROLLED = 100


class Resolver:
    """Lives on the event loop. `changed` is called when a name has come to mean something else."""

    def __init__(
        self,
        store: Store,
        folder: AdapterFolder | None,
        library: Library,
        changed: Callable[[], object],
    ) -> None:
        self.watched: dict[str, Watched] = {}
        self._store, self._folder, self._library, self._changed = store, folder, library, changed
        self._tasks = SharedTasks()
        # A thousand first requests must not have a thousand adapters' files in memory.
        self._readers = asyncio.Semaphore(2)

    def summary(self, name: str) -> Summary | None:
        """What `name` stands for, as far as is known without looking."""
        if name in self.watched:
            return self.watched[name].summary
        record = self._store.records.get(name)
        return record.version if record else None

    def loaded(self, name: str) -> Version | None:
        summary = self.summary(name)
        return self._library.versions.get(summary.digest) if summary else None

    async def version(self, name: str) -> Version:
        """Load `name` if need be. The caller must become a user of it before its next `await`."""
        await self.require(name)
        while (version := self.loaded(name)) is None:
            await self._tasks.run(("load", name), partial(self._load, name))
        return version

    async def require(self, name: str) -> None:
        """Raise unless `name` exists. Folders, and the store for a new name, are looked at."""
        if is_name(name):
            watched = self.watched.get(name)
            if watched is None or time.monotonic() > watched.checked + FRESH_SECONDS:
                await self.follow(name)
            if name in self.watched or self.summary(name):
                return
            await asyncio.to_thread(self._store.look_up, name)
            if self.summary(name):
                self._changed()
                return
        raise UnknownAdapterError(
            f"there is no adapter {name[:128]!r}; GET /v1/models lists those there are", "adapter"
        )

    async def follow(self, name: str) -> None:
        """Look at the folder `name`, and take up a change that has settled."""
        if self._folder is not None:
            await self._tasks.run(("follow", name), partial(self._follow, self._folder, name))

    async def patrol(self) -> None:
        """Follow the folders of loaded adapters, longest unseen first, with no request."""
        folder = self._folder
        names = (name for name in self.watched if self.loaded(name))
        due = heapq.nsmallest(PATROLLED, names, key=lambda name: self.watched[name].checked)
        if folder is not None and due:
            stamps = await asyncio.to_thread(lambda: [folder.stamp(name) for name in due])
            for name, stamp in zip(due, stamps, strict=True):
                if self._see(name, stamp):
                    self._tasks.start(("follow", name), partial(self._follow, folder, name))

    async def examine(self, name: str) -> None:
        """Find out what the folder `name` holds, or why it cannot serve, without loading it."""
        await self.follow(name)
        watched = self.watched.get(name)
        if self._folder is not None and watched and watched.has_news and not watched.summary:
            stamp = watched.seen or frozenset()
            with self._noting(name, watched, stamp):
                async with self._readers:
                    if files := await asyncio.to_thread(self._folder.read, name, stamp):
                        watched.took(stamp, await self._library.examine(files))

    async def close(self) -> None:
        await self._tasks.close()

    def _see(self, name: str, stamp: Stamp | None) -> bool:
        """Note how a folder looks. Returns whether a version that was read has a successor."""
        if stamp is None and name not in self.watched:
            return False
        watched = self.watched.setdefault(name, Watched())
        watched.see(stamp)
        # A folder that is deleted and copied anew keeps serving meanwhile.
        if stamp is None and (watched.is_settled or not self.loaded(name)):
            del self.watched[name]
            self._changed()
        return stamp is not None and watched.summary is not None and watched.has_news

    async def _follow(self, folder: AdapterFolder, name: str) -> None:
        if self._see(name, await asyncio.to_thread(folder.stamp, name)):
            await self._read_folder(folder, name, self.watched[name])

    async def _load(self, name: str) -> None:
        deadline = time.monotonic() + 3 * SETTLE_SECONDS
        await self.follow(name)
        while self._folder and (watched := self.watched.get(name)) and not self.loaded(name):
            if watched.error and watched.is_settled and not watched.has_news:
                raise watched.error.with_traceback(None)
            if watched.is_settled:
                await self._read_folder(self._folder, name, watched)
            elif time.monotonic() > deadline:
                raise UnavailableError(f"the folder of {name} is still being written; try again")
            else:
                await asyncio.sleep(0.1)
            if not self.loaded(name):
                await self.follow(name)
        if name not in self.watched:
            await self._read_store(name)

    async def _read_folder(self, folder: AdapterFolder, name: str, watched: Watched) -> None:
        stamp = watched.seen or frozenset()
        with self._noting(name, watched, stamp):
            async with self._readers:
                if files := await asyncio.to_thread(folder.read, name, stamp):
                    async with self._library.loading(files) as version:
                        self._library.residency.require_room(version, without=self.loaded(name))
                        watched.took(stamp, version.summary)
                        self._changed()

    async def _read_store(self, name: str) -> None:
        await self.require(name)
        if (summary := self.summary(name)) is None:
            return
        with refusing(name):
            async with self._readers:
                if files := await asyncio.to_thread(self._store.read, summary.digest):
                    async with self._library.loading(files):
                        self._changed()
                    return
        # Another replica has replaced or deleted it.
        record = await asyncio.to_thread(self._store.look_up, name)
        if record and record.version == summary:
            raise StoreError(f"the files of {name} have left the store; load it again")

    @contextmanager
    def _noting(self, name: str, watched: Watched, stamp: Stamp) -> Iterator[None]:
        """Keep a folder's error with the folder. Its last good version stays."""
        try:
            with refusing(name):
                yield
        except DoraserveError as error:
            if str(error) != str(watched.error):
                log.warning("%s", error)
            # A new object, since the traceback would keep the files in memory.
            watched.failed(stamp, type(error)(str(error)))
