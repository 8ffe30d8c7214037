"""The disk tier: packed adapters that the host has no room for. It ends with the process."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from dora_adapters.cpu.arena import huge_bytes
from dora_adapters.packed import PackedAdapter


class Spill:
    """A folder under `root`, made at first use and locked for as long as this process lives."""

    def __init__(self, root: Callable[[], Path]) -> None:
        self._root = root
        self._folder: Path | None = None
        self._lock = -1
        self._shells: dict[str, PackedAdapter] = {}

    def write(self, digest: str, packed: PackedAdapter) -> None:
        path = self._path(digest)
        try:
            path.write_bytes(packed.buffer.numpy().data)
        except OSError:
            path.unlink(missing_ok=True)
            raise
        self._shells[digest] = packed.at(
            torch.empty(packed.nbytes, dtype=torch.uint8, device="meta")
        )

    def read(self, digest: str) -> PackedAdapter:
        with self._path(digest).open("rb") as file:
            shell = self._shells[digest]
            buffer = huge_bytes(shell.nbytes)
            if file.readinto(buffer.numpy().data) != shell.nbytes:
                raise OSError(f"{file.name} is truncated")
        return shell.at(buffer)

    def remove(self, digest: str) -> None:
        self._shells.pop(digest, None)
        self._path(digest).unlink(missing_ok=True)

    def close(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
            os.close(self._lock)

    def _path(self, digest: str) -> Path:
        if self._folder is None:
            self._root().mkdir(parents=True, exist_ok=True, mode=0o700)
            self._clear_abandoned()
            folder = Path(tempfile.mkdtemp(dir=self._root()))
            self._lock = os.open(folder / "new", os.O_CREAT | os.O_RDWR)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            (folder / "new").rename(folder / "lock")
            self._folder = folder
        return self._folder / digest.removeprefix("sha256:")

    def _clear_abandoned(self) -> None:
        for lock in self._root().glob("*/lock"):
            with suppress(OSError), lock.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(lock.parent)
