"""Merged copies, within their budget."""

import asyncio

import torch

from doraserve.catalog.version import Version
from doraserve.catalog.worker import Worker
from doraserve.errors import NoRoomError
from doraserve.model.variants import Variants
from doraserve.model.weights import Variant
from doraserve.sizes import format_size


class Merges:
    """A copy that is dropped still counts against the budget until its last request has ended."""

    def __init__(self, variants: Variants, budget: int) -> None:
        self.budget, self.used = budget, 0
        self.versions: set[Version] = set()
        self._variants = variants
        self._worker = Worker("merger", variants.operator.device)
        self._holds: dict[Variant, int] = {}
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    async def merge(self, version: Version, unmerged: Variant) -> None:
        async with self._turn:
            if version.merged is not None:
                return
            taken = sum(other.merged_bytes for other in self.versions)
            if taken + version.merged_bytes > self.budget:
                raise NoRoomError(
                    f"a merged copy takes {format_size(version.merged_bytes)}, and --merge-memory "
                    f"is {format_size(self.budget)}, of which {format_size(taken)} is taken; "
                    "raise it, or unmerge another adapter"
                )
            while self.used + version.merged_bytes > self.budget:
                self._freed.clear()
                await self._freed.wait()
            version.merged = await self._worker.run(torch.no_grad()(self._variants.merge), unmerged)
            self.used += version.merged_bytes
            self.versions.add(version)
            self._holds[version.merged] = 1

    def drop(self, version: Version) -> None:
        merged, version.merged = version.merged, None
        if merged is not None:
            self.versions.remove(version)
            self.release(version, merged)

    def hold(self, merged: Variant) -> None:
        self._holds[merged] += 1

    def release(self, version: Version, merged: Variant) -> None:
        self._holds[merged] -= 1
        if not self._holds[merged]:
            del self._holds[merged]
            self.used -= version.merged_bytes
            self._freed.set()

    def close(self) -> None:
        self._worker.close()
