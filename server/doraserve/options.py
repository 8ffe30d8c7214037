"""Everything that configures an engine. docs/configuration.md describes each option."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from doraserve.sizes import GiB


@dataclass(frozen=True)
class Options:
    """Sizes are in bytes. None means that the engine chooses."""

    model: str
    _: KW_ONLY
    revision: str | None = None
    served_model_name: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None
    trust_remote_code: bool = False
    kernels: str = "auto"
    max_model_len: int | None = None

    adapter_dir: Path | None = None
    store_dir: Path | None = None
    accept_other_base: bool = False
    source_root: Sequence[Path] | None = None
    merge: Sequence[str] = ()

    memory_fraction: float | None = None
    kv_cache_memory: int | None = None
    adapter_memory: int | None = None
    host_adapter_memory: int | None = None
    disk_adapter_space: int = 16 * GiB
    merge_memory: int | None = None

    max_batch_tokens: int | None = None
    max_running: int | None = None
    max_queue: int = 1024
    step_timeout: float = 120.0
