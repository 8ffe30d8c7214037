"""Which versions are on the device, on the host and on disk: three tiers with byte budgets."""

import asyncio
import logging
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Literal

from dora_adapters.packed import PackedAdapter
from doraserve.catalog.spill import Spill
from doraserve.catalog.tasks import SharedTasks
from doraserve.catalog.version import Version
from doraserve.catalog.worker import Worker
from doraserve.errors import NoRoomError, UnavailableError
from doraserve.model.variants import Variants
from doraserve.model.weights import Variant
from doraserve.sizes import format_size

log = logging.getLogger(__name__)

TierName = Literal["device", "host", "disk"]
# How long a version waits for room on the device before those in its way get no new requests.
PATIENCE = 0.5


class Tier:
    """Versions, least recently used first."""

    def __init__(self, budget: int) -> None:
        self.budget, self.used, self.evictions = budget, 0, 0
        self.changes = 0  # Of which versions it holds.
        self._versions: OrderedDict[Version, None] = OrderedDict()

    def __contains__(self, version: Version) -> bool:
        return version in self._versions

    def __iter__(self) -> Iterator[Version]:
        return iter(self._versions)

    def __len__(self) -> int:
        return len(self._versions)

    def touch(self, version: Version) -> None:
        """Add `version`, or make it the most recently used."""
        if version not in self:
            self._versions[version] = None
            self.used += version.summary.bytes
            self.changes += 1
        self._versions.move_to_end(version)

    def discard(self, version: Version) -> None:
        if version in self:
            del self._versions[version]
            self.used -= version.summary.bytes
            self.changes += 1

    def victims(self, needed: int, may_go: Callable[[Version], bool]) -> list[Version] | None:
        """The least recently used that must go to make room for `needed` bytes, if enough may."""
        excess, chosen = self.used + needed - self.budget, []
        for version in self:
            if excess <= 0:
                break
            if may_go(version):
                chosen.append(version)
                excess -= version.summary.bytes
        return chosen if excess <= 0 else None


class Residency:
    """Lives on the event loop. `lost` is told of a version that has left every tier."""

    def __init__(
        self,
        variants: Variants,
        budgets: dict[TierName, int],
        spill: Spill,
        lost: Callable[[Version], None],
    ) -> None:
        self.tiers = {name: Tier(budget) for name, budget in budgets.items()}
        self._device, self._host, self._disk = (self.tiers[n] for n in ("device", "host", "disk"))
        self._variants, self._spill, self._lost = variants, spill, lost
        # On a CPU, a version on the device is in the same memory, and counts only there.
        self._one_memory = variants.operator.device.type == "cpu"
        self._worker = Worker("mover", variants.operator.device)
        self._tasks = SharedTasks()
        self._holds = Counter[Version]()
        self._kept: frozenset[Version] = frozenset()
        self._queue, self._trimming, self._changed = asyncio.Lock(), asyncio.Lock(), asyncio.Event()
        self._first_in_line: tuple[Version, float] | None = None

    def tier_of(self, version: Version) -> TierName:
        return "device" if version.device else "host" if version.host else "disk"

    def admit(self, version: Version) -> None:
        """Take in a version that was just prepared. `trim` then makes room for it."""
        self._host.touch(version)

    def require_room(self, version: Version, without: Version | None = None) -> None:
        """Raise if `version` could never reach the device, even with `without` gone."""
        others = self._kept - {version, without}
        kept = sum(other.summary.bytes for other in others if other in self._device)
        if version.summary.bytes + kept > self._device.budget:
            raise NoRoomError(
                f"the adapter takes {format_size(version.summary.bytes)}, and --adapter-memory is "
                f"{format_size(self._device.budget)}, of which pinned and merged adapters take "
                f"{format_size(kept)}; raise it, or unpin some"
            )

    def has_idle_room(self, version: Version) -> bool:
        victims = self._device.victims(version.summary.bytes, self._is_idle)
        return not self._queue.locked() and victims is not None

    def keep(self, versions: frozenset[Version]) -> None:
        """Never evict these from the device."""
        self._kept = versions
        self._notify()

    async def acquire(self, version: Version) -> Variant:
        """Hold `version` on the device until `release`. The caller counts as one of its users."""
        while version in self._in_the_way():
            await self._changed.wait()
        self._holds[version] += 1
        try:
            while version.device is None:
                await self._tasks.run(version, lambda: self._bring(version))
        except BaseException:
            self.release(version)
            raise
        self._device.touch(version)
        return version.device

    def release(self, version: Version) -> None:
        self._holds[version] -= 1
        if not self._holds[version]:
            del self._holds[version]
            self._notify()

    def is_busy(self, version: Version) -> bool:
        return bool(version.users) or version in self._tasks

    def forget(self, version: Version) -> None:
        """Free every copy of a version that is not busy."""
        self._drop_from_disk(version)
        self._device.discard(version)
        self._host.discard(version)
        version.host = version.device = None
        self._lost(version)
        self._notify()

    async def close(self) -> None:
        await self._tasks.close()
        await self._worker.run(self._spill.close)
        self._worker.close()

    def _is_idle(self, version: Version) -> bool:
        return (
            version.device is not None and version not in self._holds and version not in self._kept
        )

    def _in_the_way(self) -> list[Version]:
        if self._first_in_line is None or time.monotonic() < self._first_in_line[1] + PATIENCE:
            return []
        needed = self._first_in_line[0].summary.bytes
        return self._device.victims(needed, lambda version: version not in self._kept) or []

    async def _bring(self, version: Version) -> None:
        async with self._queue:
            self._first_in_line = version, time.monotonic()
            try:
                while (idle := self._device.victims(version.summary.bytes, self._is_idle)) is None:
                    self.require_room(version)
                    await self._changed.wait()
                for victim in idle:
                    self._evict(victim)
                self._device.touch(version)
            finally:
                self._first_in_line = None
                self._notify()
        try:
            version.host, version.device = await self._worker.run(
                self._place, version, version.host
            )
        except BaseException as error:
            self._device.discard(version)
            self._notify()
            if isinstance(error, OSError):
                self.forget(version)
                raise UnavailableError(f"cannot read the adapter's cached copy: {error}") from error
            raise
        if self._one_memory:
            self._host.discard(version)
        else:
            self._host.touch(version)
        self._notify()
        self._tasks.start("trim", self.trim)

    def _place(self, version: Version, host: PackedAdapter | None) -> tuple[PackedAdapter, Variant]:
        if host is None:
            host = self._spill.read(version.summary.digest)
            host = host.at(self._variants.operator.staged(host.buffer))
        return host, self._variants.place(host, version.vocab_size)

    def _evict(self, version: Version) -> None:
        self._device.discard(version)
        self._device.evictions += 1
        version.device = None
        if version.host is not None:
            self._host.touch(version)

    async def trim(self) -> None:
        """Bring the host within its budget. What is needed and cannot be spilled stays."""
        async with self._trimming:
            staying: set[Version] = set()
            while self._host.used > self._host.budget:
                version = next((each for each in self._host if each not in staying), None)
                if version is None:
                    return
                if not (await self._spilled(version) or self._is_spare(version)):
                    staying.add(version)
                elif version in self._host:
                    self._host.discard(version)
                    self._host.evictions += 1
                    version.host = None
                    if version not in self._disk and version not in self._device:
                        self.forget(version)

    def _is_spare(self, version: Version) -> bool:
        return version not in self._device and not self.is_busy(version)

    async def _spilled(self, version: Version) -> bool:
        if version not in self._disk:
            victims = self._disk.victims(version.summary.bytes, self._may_leave_disk)
            if victims is None or version.host is None:
                return False
            for victim in victims:
                self._disk.evictions += 1
                self._drop_from_disk(victim)
                if victim.host is None:
                    self.forget(victim)
            self._disk.touch(version)
            try:
                await self._worker.run(self._spill.write, version.summary.digest, version.host)
            except OSError as error:
                log.warning("Cannot cache an adapter on disk: %s", error)
                self._disk.discard(version)
        if version in self._disk:
            self._disk.touch(version)
        return version in self._disk

    def _may_leave_disk(self, version: Version) -> bool:
        return version.host is not None or self._is_spare(version)

    def _drop_from_disk(self, version: Version) -> None:
        if version in self._disk:
            self._disk.discard(version)
            self._worker.submit(self._spill.remove, version.summary.digest)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
