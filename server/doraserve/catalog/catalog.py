"""The adapters of one engine, by name: what operators change, and what requests lease."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from dora_adapters.adapter import Kind
from dora_adapters.analysis import Analysis
from dora_adapters.files import Files, read_folder
from doraserve.catalog.folder import AdapterFolder
from doraserve.catalog.library import Lease, Library
from doraserve.catalog.residency import TierName
from doraserve.catalog.resolver import Resolver
from doraserve.catalog.sources import Sources
from doraserve.catalog.spill import Spill
from doraserve.catalog.store import Record, Store
from doraserve.catalog.tasks import SharedTasks
from doraserve.catalog.version import Preparer, refusing
from doraserve.errors import (
    ConflictError,
    DoraserveError,
    InvalidRequestError,
    StartupError,
    StoreError,
    UnknownAdapterError,
)
from doraserve.model.fingerprint import Fingerprint
from doraserve.model.memory import Budgets
from doraserve.model.variants import Variants
from doraserve.names import NAME, is_name
from doraserve.options import Options
from doraserve.places import adapter_cache, default_store

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
RETRY_SECONDS = 10.0
# A listing spends this long on folders that have not been read yet.
EXAMINE_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One adapter. For a folder that has not been read yet, what is in it is null."""

    name: str
    digest: str | None = None
    kind: Kind | None = None
    rank: int | None = None
    modules: list[str] = field(default_factory=list)
    bytes: int | None = None
    residency: TierName
    mode: Literal["unmerged", "merged"]
    pinned: bool
    in_flight: int
    warnings: list[str] = field(default_factory=list)
    origin: Literal["folder", "store"]
    source: str | None
    error: str | None


class Catalog:
    """Lives on the event loop, and leaves all that blocks to threads."""

    def __init__(
        self,
        options: Options,
        variants: Variants,
        preparer: Preparer,
        budgets: Budgets,
        base: Fingerprint,
    ) -> None:
        self._options = options
        self._base_name = options.served_model_name or options.model
        self._sources = Sources(options.source_root)
        self._store = Store(options.store_dir or default_store(options.model), options.model, base)
        self._folder = AdapterFolder(options.adapter_dir) if options.adapter_dir else None
        self.library = Library(
            variants,
            preparer,
            {
                "device": budgets.adapters,
                "host": budgets.host_adapters,
                "disk": options.disk_adapter_space,
            },
            budgets.merges,
            Spill(adapter_cache),
            lambda digest: digest in self._named,
        )
        self._resolver = Resolver(self._store, self._folder, self.library, self._changed)
        self._tasks = SharedTasks()
        self._analysing = asyncio.Lock()  # Each analysis holds an adapter's files in memory.
        self._named: dict[str, list[str]] = {}  # By digest.
        self._on_device: tuple[int, frozenset[str]] | None = None
        self._wanted: dict[str, bool] = {}
        self._arranged = self._store.records
        self._merged_by_flag = set(options.merge)
        self._trials: list[tuple[str, bool]] = []  # Pins, and merges, that are not stored yet.
        self._failures: dict[str, tuple[str, float]] = {}  # Why a wish is unmet, and since when.

    async def open(self) -> None:
        """Read the store, and wait for what is to be pinned or merged from the start."""
        if self._folder and not self._folder.root.is_dir():
            raise StartupError(f"--adapter-dir {self._folder.root} is not a folder")
        try:
            await asyncio.to_thread(self._store.open, self._options.accept_other_base)
            for name in self._options.merge:
                await self._fulfil(name, merge=True)
        except DoraserveError as error:
            raise StartupError(str(error)) from error
        await asyncio.gather(*self._changed())
        self._tasks.start("poll", self._poll)

    async def close(self) -> None:
        await self._tasks.close()
        await self._resolver.close()
        await self.library.close()

    async def lease(self, name: str) -> Lease:
        version = await self._resolver.version(name)
        with refusing(name):
            return await self.library.lease(version, self._wishes(name).merged)

    async def load(
        self, name: str, source: str | Files, pinned: bool | None = None, overwrite: bool = True
    ) -> tuple[Entry, bool]:
        """Load or replace `name`, durably. Returns its entry, and whether the name is new."""
        await self._require_ours(name)
        with refusing(name):
            if isinstance(source, str):
                place, files = source, await asyncio.to_thread(self._sources.fetch, source)
            else:
                place, files = None, source
            async with self.library.loading(files) as version:
                self.library.residency.require_room(version, self._resolver.loaded(name))

                def change(before: Record | None) -> Record:
                    old = before if before and before.version else Record()
                    if old.version and not overwrite:
                        raise ConflictError(f"adapter {name} has already been loaded")
                    if not old.version or old.version.digest != version.summary.digest:
                        old = replace(old, version=version.summary, source=place)
                    return old if pinned is None else replace(old, pinned=pinned)

                before = await self._update(name, change, files)
                if self._wishes(name).pinned or self.library.residency.has_idle_room(version):
                    await self._pursue(name, merge=False)
        return self._entry(name), not (before and before.version)

    async def unload(self, name: str) -> None:
        """Forget `name`. Its running requests finish, and its source is not touched."""
        await self._require_ours(name)

        def change(before: Record | None) -> None:
            if not (before and before.version) and name not in self._store.damaged:
                raise UnknownAdapterError(f"there is no adapter {name!r}")

        await self._update(name, change)
        self._merged_by_flag.discard(name)

    async def merge(self, name: str) -> Entry:
        """Serve `name` from a merged copy of the weights that it adapts."""
        with self._trying(name, merge=True):
            await self._fulfil(name, merge=True)
            return await self._wish(name, lambda record: replace(record, merged=True))

    async def unmerge(self, name: str) -> Entry:
        await self._wish(name, lambda record: replace(record, merged=False))
        self._merged_by_flag.discard(name)
        self._changed()
        return self._entry(name)

    async def pin(self, name: str) -> Entry:
        """Keep `name` on the device."""
        with self._trying(name, merge=False):
            await self._fulfil(name, merge=False)
            return await self._wish(name, lambda record: replace(record, pinned=True))

    async def unpin(self, name: str) -> Entry:
        return await self._wish(name, lambda record: replace(record, pinned=False))

    async def names(self) -> list[str]:
        in_folder = await asyncio.to_thread(self._folder.names) if self._folder else []
        stored = (name for name, record in self._store.records.items() if record.version)
        return sorted({*in_folder, *stored})

    async def require(self, name: str) -> None:
        """Raise unless there is such an adapter."""
        await self._resolver.require(name)

    def knows(self, name: str) -> bool:
        """Whether `name` has been seen in the folder or the store."""
        return name in self._resolver.watched or name in self._store.records

    async def entry(self, name: str) -> Entry:
        await self._resolver.require(name)
        await self._resolver.examine(name)
        return self._entry(name)

    async def entries(self) -> list[Entry]:
        in_folder = await asyncio.to_thread(self._folder.names) if self._folder else []
        deadline, watched = time.monotonic() + EXAMINE_SECONDS, self._resolver.watched
        for name in sorted(in_folder, key=lambda n: watched[n].checked if n in watched else 0):
            if time.monotonic() > deadline:
                break
            await self._resolver.examine(name)
        stored = {name for name, record in self._store.records.items() if record.version}
        return [self._entry(n) for n in sorted({*in_folder, *stored, *self._store.damaged})]

    async def analysis(self, name: str) -> Analysis:
        """Of the files that `name` has now, in its folder or in the store."""
        async with self._analysing:
            await self._resolver.require(name)
            files, summary = None, self._resolver.summary(name)
            with refusing(name):
                if self._folder and name in self._resolver.watched:
                    files = await asyncio.to_thread(read_folder, self._folder.root / name)
                elif summary:
                    files = await asyncio.to_thread(self._store.read, summary.digest)
                if not files:
                    raise StoreError(f"the files of {name} have left the store; load it again")
                return await self.library.analyse(files)

    def on_device(self) -> frozenset[str]:
        """The names whose versions are on the device. Gateways ask twenty times a second."""
        tier = self.library.residency.tiers["device"]
        if self._on_device is None or self._on_device[0] != tier.changes:
            names = (name for v in tier for name in self._named.get(v.summary.digest, ()))
            self._on_device = tier.changes, frozenset(names)
        return self._on_device[1]

    def _entry(self, name: str) -> Entry:
        version, wishes = self._resolver.loaded(name), self._wishes(name)
        summary = version.summary if version else self._resolver.summary(name)
        watched = self._resolver.watched.get(name)
        is_stored = watched is None and (wishes.version is not None or name in self._store.damaged)
        error = str(watched.error) if watched and watched.error else None
        if name in self._store.damaged:
            error = "its record in the store is damaged; load it again"
        return Entry(
            name=name,
            **(vars(summary) if summary else {}),
            residency=self.library.residency.tier_of(version) if version else "disk",
            mode="merged" if version and version.merged and wishes.merged else "unmerged",
            pinned=wishes.pinned,
            in_flight=version.requests if version else 0,
            origin="store" if is_stored else "folder",
            source=wishes.source if is_stored else None,
            error=error or self._failures.get(name, (None,))[0],
        )

    def _wishes(self, name: str) -> Record:
        record = self._store.records.get(name, Record())
        return replace(record, merged=True) if name in self._merged_by_flag else record

    async def _require_ours(self, name: str) -> None:
        if not is_name(name):
            raise InvalidRequestError(f"an adapter's name must match {NAME}", "name")
        if name == self._base_name:
            raise ConflictError(f"{name} is the base model's name; choose another", "name")
        await self._resolver.follow(name)
        if self._folder and name in self._resolver.watched:
            raise ConflictError(
                f"{name} comes from --adapter-dir; change or remove {self._folder.root / name}"
            )

    async def _wish(self, name: str, wished: Callable[[Record], Record]) -> Entry:
        await self._resolver.require(name)

        def change(before: Record | None) -> Record | None:
            if not (before and before.version) and name not in self._resolver.watched:
                raise UnknownAdapterError(f"there is no adapter {name!r}")
            after = wished(before or Record())
            return None if after == Record() else after

        await self._update(name, change)
        return self._entry(name)

    async def _update(
        self,
        name: str,
        change: Callable[[Record | None], Record | None],
        files: Files | None = None,
    ) -> Record | None:
        before = await asyncio.to_thread(self._store.update, name, change, files)
        self._failures.pop(name, None)
        self._changed()
        return before

    @contextmanager
    def _trying(self, name: str, merge: bool) -> Iterator[None]:
        self._trials.append((name, merge))
        try:
            yield
        finally:
            self._trials.remove((name, merge))
            self._changed()

    async def _fulfil(self, name: str, merge: bool) -> None:
        version = await self._resolver.version(name)
        self.library.residency.require_room(version)
        with refusing(name):
            async with self.library.using(version):
                await self.library.place(version)
                self._arrange()
                await self.library.place(version, merge)
        self._arrange()

    async def _pursue(self, name: str, merge: bool) -> None:
        """`_fulfil` for a wish that nobody waits for. It is tried again later if it fails."""
        try:
            await self._fulfil(name, merge)
            self._failures.pop(name, None)
        except DoraserveError as error:
            if name not in self._failures and not isinstance(error, UnknownAdapterError):
                log.warning("Cannot %s %s: %s", "merge" if merge else "place", name, error)
            self._failures[name] = str(error), time.monotonic()

    def _arrange(self) -> dict[str, bool]:
        """Tell the library what is wanted. Returns the names to keep, and whether to merge each."""
        records, summary = self._store.records, self._resolver.summary
        self._named, self._on_device = {}, None
        for name in records.keys() | self._resolver.watched.keys():
            if found := summary(name):
                self._named.setdefault(found.digest, []).append(name)
        wanted = {name: r.merged for name, r in records.items() if r.pinned or r.merged}
        wanted |= dict.fromkeys(self._merged_by_flag, True)
        held = [*wanted.items(), *self._trials]
        digests = [(found.digest, merge) for name, merge in held if (found := summary(name))]
        self.library.arrange({d for d, _ in digests}, {d for d, merge in digests if merge})
        self._arranged = records
        return wanted

    def _changed(self) -> list[asyncio.Task[None]]:
        """Free what is no longer wanted, and start on the wishes that are unmet."""
        self._wanted = self._arrange()
        self._failures = {n: f for n, f in self._failures.items() if n in self._wanted}
        return self._pursue_unmet()

    def _pursue_unmet(self) -> list[asyncio.Task[None]]:
        started = []
        for name, merge in self._wanted.items():
            version = self._resolver.loaded(name)
            is_met = version is not None and (version.merged if merge else version.device)
            failed = self._failures.get(name)
            if not is_met and not (failed and time.monotonic() < failed[1] + RETRY_SECONDS):
                key = name, version
                started.append(self._tasks.start(key, partial(self._pursue, name, merge)))
        return started

    async def _poll(self) -> None:
        collected, trouble = None, None
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                await self._resolver.patrol()
                await asyncio.to_thread(self._store.refresh)
                records = self._store.records
                if records is not self._arranged:
                    self._changed()
                self._pursue_unmet()
                if records is not collected and await asyncio.to_thread(self._store.collect):
                    collected = records
                trouble = None
            except Exception as error:  # Following must outlive an outage of a volume.
                if str(error) != trouble:
                    log.warning("%s", error, exc_info=not isinstance(error, DoraserveError))
                trouble = str(error)
