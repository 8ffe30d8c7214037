"""The files of an adapter folder: which ones matter, their limits, and their digest."""

import hashlib
import os
import stat
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TypeAlias

from dora_adapters.errors import AdapterError, TooLargeError

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
)
CHAT_TEMPLATE = "chat_template.jinja"

MiB = 2**20
SIZE_LIMITS = {
    **dict.fromkeys((CONFIG, GENERATION_CONFIG, CHAT_TEMPLATE), MiB),
    **dict.fromkeys(TOKENIZER, 64 * MiB),
    **dict.fromkeys(WEIGHTS, 8192 * MiB),
}
FOLDER_LIMIT = sum(SIZE_LIMITS.values()) - SIZE_LIMITS[WEIGHTS[1]]

Files: TypeAlias = Mapping[str, bytes]


def needed(names: Collection[str]) -> list[str]:
    """Those of a folder's file names that make up the adapter. Refuses what is not one."""
    if "adapters.safetensors" in names:
        raise AdapterError("this is an MLX adapter; convert it to PEFT's format")
    if CONFIG not in names:
        if "config.json" in names:
            raise AdapterError(
                f"this is a full model (config.json, and no {CONFIG}); serve it as the base "
                "model, or give the folder that PEFT's save_pretrained wrote"
            )
        raise AdapterError(
            f"{CONFIG} is missing; give the folder that PEFT's save_pretrained wrote"
        )
    weights = [name for name in WEIGHTS if name in names]
    if not weights:
        raise AdapterError(f"{WEIGHTS[0]} is missing, and so is {WEIGHTS[1]}")
    return sorted(name for name in SIZE_LIMITS if name in names and name not in weights[1:])


def check_size(name: str, size: int) -> None:
    if size > SIZE_LIMITS[name]:
        raise TooLargeError(f"{name} is over the limit of {SIZE_LIMITS[name] // MiB} MiB")


def read_file(name: str, descriptor: int) -> bytes:
    """A private copy of an open file, so that overwriting it later changes nothing."""
    with os.fdopen(descriptor, "rb") as file:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise AdapterError(f"{name} is not a regular file")
        check_size(name, status.st_size)
        return file.read(status.st_size)


def read_folder(folder: Path) -> Files:
    try:
        return {
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            name: read_file(name, os.open(folder / name, os.O_RDONLY | os.O_NONBLOCK))
            for name in needed([path.name for path in folder.iterdir()])
        }
    except OSError as error:
        raise AdapterError(f"cannot read {error.filename or folder}: {error.strerror}") from error


def digest(files: Files) -> str:
    """The SHA-256 of what `sha256sum` prints for the files, in order of name."""
    lines = (f"{hashlib.sha256(files[name]).hexdigest()}  {name}\n" for name in sorted(files))
    return "sha256:" + hashlib.sha256("".join(lines).encode()).hexdigest()
