"""What this process may use of its machine: in a container, less than the machine has."""

import math
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_TORCH_THREADS = torch.get_num_threads()


def memory_limit() -> int:
    limits = [*_read("", "memory.max"), *_read("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(int(text) for text in limits if text != "max")])


def memory_in_use() -> int:
    return int(psutil.Process().memory_info().rss)


def threads() -> int:
    """torch's default, or the container's CPU quota if that is lower."""
    quotas = [text.split() for text in _read("", "cpu.max")]
    pairs = zip(_read("cpu", "cpu.cfs_quota_us"), _read("cpu", "cpu.cfs_period_us"), strict=True)
    shares = [int(q) / int(period) for q, period in [*quotas, *pairs] if q not in ("max", "-1")]
    return max(1, math.floor(min([_TORCH_THREADS, *shares])))


def has_native_bfloat16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _read(controller: str, name: str) -> Iterator[str]:
    """A setting of this process's cgroup and of each one above it. Version 2's controller is ""."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            files = (CGROUPS / controller / folder / name for folder in (own, *own.parents))
            yield from (file.read_text().strip() for file in files if file.exists())
