"""The files of an adapter folder: which ones matter, their limits, their digest and tensors."""

import hashlib
import io
import json
import os
import stat
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import safetensors.torch
import torch
from torch import Tensor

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
        raise AdapterError(f"{CONFIG} is missing; give the folder that PEFT's save_pretrained wrote")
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


def read_json(files: Files, name: str) -> dict[str, Any]:
    content = _content(files, name)
    try:
        value = json.loads(content)
    except json.JSONDecodeError as error:
        raise AdapterError(f"{name} is not JSON: {error}") from error
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"{name} is not JSON") from error
    if not isinstance(value, dict):
        raise AdapterError(f"{name} must hold a JSON object")
    return value


def read_text(files: Files, name: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(_content(files, name)), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise AdapterError(f"{name} is not UTF-8") from error


def read_tensors(files: Files) -> dict[str, Tensor]:
    name = next(name for name in WEIGHTS if name in files)
    content = _content(files, name)
    try:
        if name.endswith(".safetensors"):
            tensors = safetensors.torch.load(content)
        else:
            tensors = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # Their messages may quote the file, so they are not passed on.
        raise AdapterError(
            f"{name} is truncated or damaged, or holds more than tensors; copy or save it again"
        ) from error
    if not isinstance(tensors, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) and value.layout == torch.strided
        for key, value in tensors.items()
    ):
        raise AdapterError(f"{name} must hold a state dict: names and their tensors")
    # A pickle can describe a huge tensor as a view of a few bytes. Tied weights are two views.
    if sum(tensor.nbytes for tensor in tensors.values()) > 4 * len(content):
        raise AdapterError(f"{name} describes far more data than it holds; save it again")
    return {key: tensor.detach() for key, tensor in tensors.items()}


def _content(files: Files, name: str) -> bytes:
    if files[name].startswith(b"version https://git-lfs"):
        raise AdapterError(f"{name} is a Git LFS pointer; run `git lfs pull` in its repository")
    return files[name]
