"""The store: admin loads, kept on disk and shared by replicas. docs/store.md gives the format.

Writers take turns under one lock, and publish by renaming what they have synced. Readers take no
part in that lock: they see a name wholly old or wholly new.
"""

import fcntl
import json
import logging
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from dora_adapters import files as adapter_files
from dora_adapters.errors import AdapterError
from dora_adapters.files import CONFIG, Files
from doraserve.catalog.version import Summary
from doraserve.errors import OverLimitError, StoreError
from doraserve.model.fingerprint import Fingerprint, same_weights
from doraserve.names import is_name

log = logging.getLogger(__name__)

FORMAT = 1
MAX_NAMES = 100_000
# A folder's time of change may be this coarse, so a change is looked into for this long.
TIME_STEP = 2.5


@dataclass(frozen=True)
class Record:
    """A name. One that `--adapter-dir` provides has only the wishes, and no `version`."""

    version: Summary | None = None
    source: str | None = None
    pinned: bool = False
    merged: bool = False


class Store:
    """Its methods block, and may be called from any thread. Nothing is written until needed."""

    def __init__(self, folder: Path, base_name: str, base: Fingerprint) -> None:
        self.folder = folder
        # Replaced on each change, never changed in place, so that it can be read without a lock.
        self.records: Mapping[str, Record] = {}
        self.damaged: frozenset[str] = frozenset()
        self._names, self._versions, self._scratch = (
            folder / n for n in ("names", "versions", "tmp")
        )
        self._header = {"format": FORMAT, "base": {"name": base_name, "fingerprint": base}}
        self._base = base
        self._stamps: dict[str, tuple[int, int, int]] = {}
        self._folder_stamp: tuple[int, float] = (-1, 0.0)
        self._cache_lock = threading.Lock()

    def open(self, accept_other_base: bool) -> None:
        self.refresh()
        with self._reporting("read"):
            if self._base_mismatch() is None:
                return
        with self._writing(accept_other_base):
            pass

    def refresh(self) -> None:
        """Read what other replicas have changed."""
        with self._cache_lock, self._reporting("read"):
            if not self._may_have_changed():
                return
            stamps = {}
            for entry in os.scandir(self._names):
                with suppress(FileNotFoundError):
                    status = entry.stat()
                    stamps[entry.name] = status.st_ino, status.st_ctime_ns, status.st_size
            records, damaged = {}, set()
            for file_name, stamp in stamps.items():
                name = _name_of(file_name)
                if name in self.records and self._stamps.get(file_name) == stamp:
                    records[name] = self.records[name]
                elif is_name(name):
                    try:
                        if record := self._read_record(name):
                            records[name] = record
                    except StoreError as error:
                        if name not in self.damaged:
                            log.error("%s", error)
                        damaged.add(name)
            self._stamps, self.damaged = stamps, frozenset(damaged)
            if records != self.records:
                self.records = records

    def look_up(self, name: str) -> Record | None:
        """The record as it is on disk now."""
        with self._cache_lock, self._reporting("read"):
            self._revalidate()
            record = self._read_record(name)
            self._remember(name, record)
            return record

    def read(self, digest: str) -> Files | None:
        """A version's files, or None if it has been removed. It is not removed meanwhile."""
        with self._reporting("read"):
            self._require_base()
            try:
                with (self._folder_of(digest) / CONFIG).open("rb") as lease:
                    fcntl.flock(lease, fcntl.LOCK_SH)
                    files = self._intact(digest)
            except FileNotFoundError:
                return None
            if files is None and self._folder_of(digest).exists():
                raise StoreError(f"{self._folder_of(digest)} is damaged; load the adapter again")
            return files

    def update(
        self,
        name: str,
        change: Callable[[Record | None], Record | None],
        files: Files | None = None,
    ) -> Record | None:
        """Durably replace the name's record by `change(record)`. Returns the record as it was.

        `files` are those of the new record's version, if it may not be stored yet.
        """
        with self._writing():
            is_damaged = name in self.damaged
            before = None if is_damaged else self.look_up(name)
            after = change(before)
            if before is None and len(self.records) >= MAX_NAMES:
                raise OverLimitError(f"the store holds {MAX_NAMES} names, its limit; unload some")
            if files is not None and after is not None and after.version is not None:
                self._write_version(after.version.digest, files)
            if after != before or is_damaged:
                staged = None if after is None else self._stage(asdict(after))
                with self._cache_lock:
                    if staged is None:
                        self._path_of(name).unlink()
                    else:
                        staged.replace(self._path_of(name))
                    _sync(self._names)
                    self._remember(name, after)
            return before

    def collect(self) -> bool:
        """Remove versions that nothing names. Returns False if one is still being read."""
        if not self._versions.exists():
            return True
        with self._writing():
            self._folder_stamp = (-1, 0.0)
            self.refresh()
            if self.damaged:  # It may name any of them.
                return True
            named = {self._folder_of(r.version.digest) for r in self.records.values() if r.version}
            return all([self._remove(f) for f in self._versions.iterdir() if f not in named])  # noqa: C419

    def _remove(self, folder: Path) -> bool:
        with (
            suppress(FileNotFoundError, NotADirectoryError),
            (folder / CONFIG).open("r+b") as lease,
        ):
            try:
                fcntl.flock(lease, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            folder = folder.rename(self._scratch / uuid.uuid4().hex)
        shutil.rmtree(folder, ignore_errors=True)
        return True

    @contextmanager
    def _writing(self, accept_other_base: bool = False) -> Iterator[None]:
        with self._reporting("write"):
            for folder in (self._names, self._versions):
                folder.mkdir(parents=True, exist_ok=True)
            with (self.folder / "lock").open("a+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                self._scratch.mkdir(exist_ok=True)
                try:
                    self._claim(accept_other_base)
                    yield
                finally:  # Also what a writer that was killed has left.
                    shutil.rmtree(self._scratch, ignore_errors=True)

    def _claim(self, accept_other_base: bool) -> None:
        """Record this base, if the store has none, holds nothing, or is to be taken over."""
        header = self.folder / "store.json"
        if header.exists() and self._base_mismatch() is None:
            return
        if not accept_other_base and any(self._names.iterdir()):
            self._require_base()
        self._stage(self._header).replace(header)
        for folder in (self.folder, self.folder.parent):
            _sync(folder)

    def _base_mismatch(self) -> str | None:
        """The name of the base that the store belongs to, if that is not this one."""
        path = self.folder / "store.json"
        try:
            header = json.loads(path.read_bytes())
            if header["format"] != FORMAT:
                raise StoreError(f"{path} has format {header['format']}; upgrade doraserve")
            base = header["base"]
            return None if same_weights(base["fingerprint"], self._base) else str(base["name"])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise StoreError(f"{path} is damaged; remove it to record this base anew") from error

    def _require_base(self) -> None:
        if (other := self._base_mismatch()) is not None:
            raise StoreError(
                f"the adapters in {self.folder} were loaded on other weights ({other}); give "
                "another --store-dir, or --accept-other-base to serve them on these"
            )

    def _write_version(self, digest: str, files: Files) -> None:
        folder = self._folder_of(digest)
        if folder.exists():
            if self._intact(digest) is not None:
                return
            folder.rename(self._scratch / uuid.uuid4().hex)
        staged = self._scratch / uuid.uuid4().hex
        staged.mkdir()
        for name, content in files.items():
            _write(staged / name, content)
        _sync(staged)
        staged.rename(folder)
        _sync(self._versions)

    def _intact(self, digest: str) -> Files | None:
        try:
            files = adapter_files.read_folder(self._folder_of(digest))
        except AdapterError:
            return None
        return files if adapter_files.digest(files) == digest else None

    def _stage(self, value: object) -> Path:
        path = self._scratch / uuid.uuid4().hex
        _write(path, json.dumps(value, indent=1).encode())
        return path

    def _read_record(self, name: str) -> Record | None:
        try:
            fields = json.loads(self._path_of(name).read_bytes())
            version = fields["version"] and Summary(**fields["version"])
            return Record(version, fields["source"], fields["pinned"], fields["merged"])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise StoreError(f"{self._path_of(name)} is damaged; load {name} again") from error

    def _remember(self, name: str, record: Record | None) -> None:
        self.damaged -= {name}
        if self.records.get(name) != record:
            others = dict(self.records)
            others.pop(name, None)
            self.records = others if record is None else others | {name: record}

    def _may_have_changed(self) -> bool:
        if (changed := self._revalidate()) is None:
            return False
        if changed != self._folder_stamp[0]:
            self._folder_stamp = changed, time.monotonic()
        return time.monotonic() < self._folder_stamp[1] + TIME_STEP

    def _revalidate(self) -> int | None:
        """When the names last changed. Opening their folder makes NFS drop what it has cached."""
        try:
            descriptor = os.open(self._names, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            return os.fstat(descriptor).st_mtime_ns
        finally:
            os.close(descriptor)

    @contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"cannot {verb} the store in {self.folder}: {error.strerror}; mend that, or give "
                "another --store-dir"
            ) from error

    def _folder_of(self, digest: str) -> Path:
        return self._versions / digest.removeprefix("sha256:")

    def _path_of(self, name: str) -> Path:
        # Some file systems do not tell A from a, so the places of the capitals are spelt out.
        capitals = sum(letter.isupper() << place for place, letter in enumerate(name))
        return self._names / (f"{name}+{capitals:x}.json" if capitals else f"{name}.json")


def _name_of(file_name: str) -> str:
    return file_name.removesuffix(".json").partition("+")[0]


def _write(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
