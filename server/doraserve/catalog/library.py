"""The versions that this process has loaded, by digest, and the leases that requests hold."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Literal

from dora_adapters import files as adapter_files
from dora_adapters.analysis import Analysis, analyse
from dora_adapters.binding import bind
from dora_adapters.files import Files
from doraserve.catalog.merges import Merges
from doraserve.catalog.residency import Residency, TierName
from doraserve.catalog.spill import Spill
from doraserve.catalog.version import Preparer, Summary, Version
from doraserve.catalog.worker import Worker
from doraserve.model.variants import Variants
from doraserve.model.weights import Variant

Mode = Literal["base", "unmerged", "merged"]


@dataclass(frozen=True)
class Lease:
    """A request's hold on one version in one mode, from admission to its end."""

    version: Version
    variant: Variant
    mode: Mode
    release: Callable[[], None]


class Library:
    """Lives on the event loop. A version stays while it has users or a name."""

    def __init__(
        self,
        variants: Variants,
        preparer: Preparer,
        budgets: dict[TierName, int],
        merge_budget: int,
        spill: Spill,
        is_named: Callable[[str], bool],
    ) -> None:
        self.versions: dict[str, Version] = {}
        self.loads = 0
        self.residency = Residency(variants, budgets, spill, self._lost)
        self.merges = Merges(variants, merge_budget)
        self._preparer, self._is_named = preparer, is_named
        self._worker = Worker("loader", variants.operator.device)
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def using(self, version: Version) -> AsyncIterator[Version]:
        version.users += 1
        try:
            yield version
        finally:
            self._leave(version)

    @asynccontextmanager
    async def loading(self, files: Files) -> AsyncIterator[Version]:
        """Use the version that `files` hold, which is prepared unless it is loaded already."""
        async with self._turn:
            digest = await self._worker.run(adapter_files.digest, files)
            if (version := self.versions.get(digest)) is None:
                version = await self._worker.run(self._preparer.prepare, files, digest)
                self.versions[digest] = version
                self.loads += 1
                self.residency.admit(version)
        async with self.using(version):
            await self.residency.trim()
            yield version

    async def examine(self, files: Files) -> Summary:
        """Check `files`, and keep nothing of them."""
        digest = await self._worker.run(adapter_files.digest, files)
        return (await self._worker.run(self._preparer.prepare, files, digest)).summary

    async def analyse(self, files: Files) -> Analysis:
        """From the files, since a version holds its matrices rounded and packed."""
        base = self._preparer.base
        return await self._worker.run(lambda: analyse(bind(files, base), base))

    async def lease(self, version: Version, merged: bool) -> Lease:
        version.users += 1
        try:
            variant = await self.residency.acquire(version)
        except BaseException:
            self._leave(version)
            raise
        version.requests += 1
        copy = version.merged if merged else None
        if copy is not None:
            self.merges.hold(copy)

        def release() -> None:
            if copy is not None:
                self.merges.release(version, copy)
            version.requests -= 1
            self.residency.release(version)
            self._leave(version)

        return Lease(version, copy or variant, "merged" if copy else "unmerged", release)

    async def place(self, version: Version, merge: bool = False) -> None:
        """Bring `version` to the device, and merge it if asked. The caller is `using` it."""
        variant = await self.residency.acquire(version)
        try:
            if merge:
                await self.merges.merge(version, variant)
        finally:
            self.residency.release(version)

    def arrange(self, kept: Collection[str], merged: Collection[str]) -> None:
        """Keep these digests on the device and those merged, and free what nothing names."""
        for version in [v for v in self.merges.versions if v.summary.digest not in merged]:
            self.merges.drop(version)
        self.residency.keep(frozenset(self.versions[d] for d in kept if d in self.versions))
        for version in list(self.versions.values()):
            self._free_if_unwanted(version)

    async def close(self) -> None:
        self._worker.close()
        self.merges.close()
        await self.residency.close()
        self.versions.clear()

    def _leave(self, version: Version) -> None:
        version.users -= 1
        self._free_if_unwanted(version)

    def _free_if_unwanted(self, version: Version) -> None:
        if not self.residency.is_busy(version) and not self._is_named(version.summary.digest):
            self.residency.forget(version)

    def _lost(self, version: Version) -> None:
        self.merges.drop(version)
        if self.versions.get(version.summary.digest) is version:
            del self.versions[version.summary.digest]
