"""`--adapter-dir`: one folder for each adapter, followed by looking, since events may not come."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dora_adapters.files import SIZE_LIMITS, Files, read_folder
from doraserve.catalog.version import Summary
from doraserve.errors import DoraserveError
from doraserve.names import is_name

# A folder is whole once nothing in it has changed for this long.
SETTLE_SECONDS = 2.0
RETRY_SECONDS = 30.0
# Each file's name, inode, size and time of change.
Stamp = frozenset[tuple[str, int, int, int]]


@dataclass
class Watched:
    """What is known of one adapter's folder."""

    summary: Summary | None = None  # The last good version.
    error: DoraserveError | None = None  # Why the files as last read cannot serve.
    read: Stamp | None = None  # The files as they were last read.
    seen: Stamp | None = None  # As they were last seen; None if the folder is gone.
    seen_since: float = 0.0
    checked: float = float("-inf")
    is_settled: bool = False
    retry_at: float = float("inf")

    @property
    def has_news(self) -> bool:
        """Whether reading the folder now may give something new."""
        return self.is_settled and (self.seen != self.read or self.checked > self.retry_at)

    def see(self, stamp: Stamp | None) -> None:
        self.checked = time.monotonic()
        if stamp != self.seen:
            self.seen, self.seen_since = stamp, self.checked
        # The files' own times spare the wait for a folder that changed long ago.
        is_old = stamp and time.time_ns() - max(file[3] for file in stamp) > SETTLE_SECONDS * 1e9
        self.is_settled = bool(is_old) or self.checked - self.seen_since >= SETTLE_SECONDS

    def took(self, stamp: Stamp, summary: Summary) -> None:
        self.read, self.summary, self.error, self.retry_at = stamp, summary, None, float("inf")

    def failed(self, stamp: Stamp, error: DoraserveError) -> None:
        """The cause may pass, as a volume's outage does, so the same files get another try."""
        self.read, self.error, self.retry_at = stamp, error, time.monotonic() + RETRY_SECONDS


@dataclass(frozen=True)
class AdapterFolder:
    """Its methods block. It never writes."""

    root: Path

    def names(self) -> list[str]:
        with suppress(OSError):
            return [e.name for e in os.scandir(self.root) if is_name(e.name) and e.is_dir()]
        return []

    def stamp(self, name: str) -> Stamp | None:
        """How the folder looks, or None if there is none."""
        files = set()
        try:
            for entry in os.scandir(self.root / name):
                if _matters(entry.name):
                    with suppress(OSError):
                        status = entry.stat()
                        files.add((entry.name, status.st_ino, status.st_size, status.st_ctime_ns))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:
            return frozenset()  # Reading it will say why.
        return frozenset(files)

    def read(self, name: str, stamp: Stamp) -> Files | None:
        """The files, or None if they no longer look like `stamp`."""
        files = read_folder(self.root / name)
        return files if self.stamp(name) == stamp else None


def _matters(name: str) -> bool:
    """An adapter's file, or the longer name that rsync and others write it under at first."""
    return any(known in name for known in SIZE_LIMITS)
