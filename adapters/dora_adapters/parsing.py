"""From the bytes of an adapter's files to JSON, text and tensors. No error quotes a file."""

import ctypes
import io
import json
import os
import sys
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from dora_adapters.errors import AdapterError
from dora_adapters.files import WEIGHTS, Files

BRIEF_COPY_BYTES = 32 * 2**20
MFD_CLOEXEC = 1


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
            tensors = _safetensors(content)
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


def _safetensors(content: bytes) -> dict[str, Tensor]:
    """`load` is quickest, but holds the GIL while it copies, so a large file would stall steps."""
    if len(content) <= BRIEF_COPY_BYTES or sys.platform != "linux":
        return safetensors.torch.load(content)
    # From the C library, because conda's Python has no os.memfd_create.
    with os.fdopen(ctypes.CDLL(None).memfd_create(b"adapter", MFD_CLOEXEC), "wb") as file:
        file.write(content)
        file.flush()
        return safetensors.torch.load_file(f"/proc/self/fd/{file.fileno()}")


def _content(files: Files, name: str) -> bytes:
    if files[name].startswith(b"version https://git-lfs"):
        raise AdapterError(f"{name} is a Git LFS pointer; run `git lfs pull` in its repository")
    return files[name]
