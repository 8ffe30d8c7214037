"""Where an admin load gets its files: a local folder, the Hugging Face Hub, or S3."""

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.hf_api import RepoFile

from dora_adapters.errors import AdapterError
from dora_adapters.files import Files, check_size, needed, read_file
from doraserve.errors import ForbiddenSourceError, InvalidRequestError, SourceError

HUB = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>refs/pr/\d+|[^/]+))?(/(?P<subfolder>.*))?", re.A
)
S3 = re.compile(r"s3://(?P<bucket>[a-z0-9][a-z0-9.-]+)(/(?P<prefix>.*))?")
FORMS = "a folder, org/repo[@revision][/subfolder], hf://org/repo... or s3://bucket/prefix"


class Sources:
    """`fetch` blocks. It reads only the files that an adapter is made of."""

    def __init__(self, roots: Sequence[Path] | None) -> None:
        if roots is None:
            roots = [] if Path.cwd() == Path("/") else [Path.cwd()]
        self._roots = [root.resolve() for root in roots]

    def fetch(self, source: str) -> Files:
        if not source or not source.isprintable() or len(source) > 2048:
            raise InvalidRequestError(f"source must be {FORMS}", "source")
        if match := S3.fullmatch(source):
            return _from_s3(match["bucket"], (match["prefix"] or "").strip("/"))
        if source.startswith("hf://") and (match := HUB.fullmatch(source.removeprefix("hf://"))):
            return _from_hub(match)
        if "://" in source:
            raise InvalidRequestError(f"no other URL is fetched: source must be {FORMS}", "source")
        places = [*self._roots, Path.cwd()]
        # A mistyped folder must not turn into a download from a stranger's repository.
        is_local = any(os.path.lexists(place / source.partition("/")[0]) for place in places)
        if not is_local and (match := HUB.fullmatch(source)):
            return _from_hub(match)
        found = (place / source for place in places if os.path.lexists(place / source))
        return self._from_folder(next(found, places[0] / source))

    def _from_folder(self, path: Path) -> Files:
        try:
            folder = self._inside(path, is_file=False)
            names = needed([child.name for child in folder.iterdir()])
            return {name: read_file(name, self._open(folder / name)) for name in names}
        except OSError as error:
            raise AdapterError(f"cannot read {error.filename}: {error.strerror}") from error

    def _open(self, path: Path) -> int:
        """Open the real path one step at a time, so that a link swapped in meanwhile is refused."""
        *parents, name = self._inside(path, is_file=True).parts
        folder = os.open(parents[0], os.O_RDONLY)
        try:
            for part in parents[1:]:
                flags = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
                folder, above = os.open(part, flags, dir_fd=folder), folder
                os.close(above)
            return os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        finally:
            os.close(folder)

    def _inside(self, path: Path, is_file: bool) -> Path:
        real = Path(os.path.realpath(path))
        if not any(real.is_relative_to(root) for root in self._roots):
            raise ForbiddenSourceError(
                f"{path} leads outside the source roots; start the server with "
                f"--source-root {real.parent if is_file else real}",
                "source",
            )
        return real


def _wanted(sizes: Mapping[str, int]) -> list[str]:
    """The files to fetch, once all of them are known to be within their limits."""
    names = needed(sizes)
    for name in names:
        check_size(name, sizes[name])
    return names


def _from_hub(match: re.Match[str]) -> Files:
    api, repo, subfolder = HfApi(), match["repo"], (match["subfolder"] or "").strip("/")
    if ".." in subfolder.split("/"):
        raise InvalidRequestError("a subfolder cannot hold ..", "source")
    try:
        # By commit, so that a push meanwhile cannot mix two versions.
        commit = api.model_info(repo, revision=match["revision"] and unquote(match["revision"])).sha
        tree = api.list_repo_tree(repo, subfolder or None, revision=commit)
        sizes = {Path(file.path).name: file.size for file in tree if isinstance(file, RepoFile)}
        with tempfile.TemporaryDirectory() as cache:
            where: dict[str, Any] = {
                "subfolder": subfolder or None,
                "revision": commit,
                "cache_dir": cache,
            }
            paths = {name: api.hf_hub_download(repo, name, **where) for name in _wanted(sizes)}
            return {
                name: read_file(name, os.open(path, os.O_RDONLY)) for name, path in paths.items()
            }
    except AdapterError:
        raise
    except Exception as error:
        refused = isinstance(error, HfHubHTTPError) and error.response.status_code in (
            401,
            403,
            404,
        )
        if refused or isinstance(error, HFValidationError):
            raise InvalidRequestError(
                f"{match[0]} is no local folder, and the Hugging Face Hub has no such repository, "
                "revision or subfolder; for a private one, set HF_TOKEN on the server",
                "source",
            ) from error
        raise SourceError(f"cannot fetch {match[0]} from the Hub: {_first_line(error)}") from error


def _from_s3(bucket: str, prefix: str) -> Files:
    try:
        from obstore import exceptions
        from obstore.store import S3Store
    except ImportError as error:
        raise InvalidRequestError(
            "S3 sources need the s3 extra: pip install '.[s3]'", "source"
        ) from error
    try:
        store = S3Store(bucket, prefix=prefix or None, retry_config={"max_retries": 3})
        objects = {found["path"]: found for found in store.list_with_delimiter()["objects"]}
        if not objects:
            raise FileNotFoundError
        return {
            # An object that is overwritten meanwhile fails the load, and cannot mix two versions.
            name: bytes(store.get(name, options={"if_match": objects[name]["e_tag"]}).bytes())
            for name in _wanted({name: found["size"] for name, found in objects.items()})
        }
    except AdapterError:
        raise
    except (exceptions.BaseError, OSError, ValueError) as error:
        missing = isinstance(error, FileNotFoundError | ValueError) or "NoSuchBucket" in str(error)
        if missing:
            raise InvalidRequestError(f"s3://{bucket}/{prefix} holds nothing", "source") from error
        raise SourceError(f"cannot fetch s3://{bucket}/{prefix}: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
