"""Shares out the memory that the weights leave: KV pages, adapters and merged copies."""

from dataclasses import dataclass

from doraserve.errors import StartupError
from doraserve.options import Options
from doraserve.sizes import GiB, format_size

GPU_FRACTION, CPU_FRACTION = 0.9, 0.5
ADAPTER_SHARE, HOST_SHARE = 0.15, 0.25
CPU_KV_BYTES = 4 * GiB


@dataclass(frozen=True)
class Usage:
    """Measured once the model is loaded, in bytes."""

    total: int  # Of the device.
    taken: int  # By the weights and the largest step.
    host: int | None  # Of the host, if that is not the device.
    merged_copy: int
    context: int  # The KV pages of one sequence of the greatest length.
    others: int = 0  # Taken by other programs.


@dataclass(frozen=True)
class Budgets:
    kv: int
    adapters: int
    host_adapters: int
    merges: int


def share_out(options: Options, usage: Usage) -> Budgets:
    fraction, on_cpu = options.memory_fraction, usage.host is None
    if fraction is None:
        # A CPU's memory is shared with other programs: take half, unless the model needs more.
        modest = on_cpu and usage.taken < 0.8 * CPU_FRACTION * usage.total
        fraction = CPU_FRACTION if modest else GPU_FRACTION
    allowed = min(int(fraction * usage.total), usage.total - usage.others)
    free = allowed - usage.taken

    def given_or(given: int | None, automatic: float) -> int:
        return max(0, int(automatic)) if given is None else given

    adapters = given_or(options.adapter_memory, ADAPTER_SHARE * free)
    host_default = ADAPTER_SHARE * free if usage.host is None else HOST_SHARE * usage.host
    host_adapters = given_or(options.host_adapter_memory, host_default)
    left = free - adapters - (host_adapters if on_cpu else 0)
    fits = left - usage.merged_copy >= given_or(options.kv_cache_memory, free / 2)
    merges = given_or(options.merge_memory, usage.merged_copy if fits else 0)
    left -= merges
    capped = on_cpu and options.memory_fraction is None
    kv = given_or(
        options.kv_cache_memory, min(left, max(CPU_KV_BYTES, usage.context)) if capped else left
    )
    if not 0 < kv <= left:
        raise StartupError(
            f"--memory-fraction {fraction} allows {format_size(allowed)}, and the "
            f"model takes {format_size(usage.taken)}, which leaves too little for the KV cache, "
            "adapters and merges; raise it, or lower --kv-cache-memory, --adapter-memory, "
            "--host-adapter-memory or --merge-memory"
        )
    return Budgets(kv, adapters, host_adapters, merges)
