"""One immutable version of an adapter, and how files become one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Protocol

import torch

from dora_adapters.adapter import Adapter, Kind
from dora_adapters.base import Base
from dora_adapters.binding import bind
from dora_adapters.errors import AdapterError, TooLargeError
from dora_adapters.files import GENERATION_CONFIG, Files
from dora_adapters.packed import PackedAdapter
from dora_adapters.parsing import read_json
from doraserve.errors import InvalidAdapterError, NoRoomError, OverLimitError
from doraserve.model.defaults import GenerationDefaults
from doraserve.model.tokenizer import Tokenizer, Tokenizers
from doraserve.model.weights import Variant


@dataclass(frozen=True)
class Summary:
    """What the listing says about a version."""

    digest: str
    kind: Kind
    rank: int
    modules: list[str]
    bytes: int
    warnings: list[str]


@dataclass(eq=False)
class Version:
    summary: Summary
    vocab_size: int
    merged_bytes: int
    tokenizer: Tokenizer
    defaults: GenerationDefaults

    # Its copies. `Residency` keeps these, and one that is in use always has at least one.
    host: PackedAdapter | None
    device: Variant | None = None
    merged: Variant | None = None
    users: int = 0
    requests: int = 0  # Those of its users that are requests, and have it on the device.


@contextmanager
def refusing(name: str) -> Iterator[None]:
    """Report why the adapter `name` cannot be read, placed or merged, as the caller's error."""
    try:
        yield
    except TooLargeError as error:
        raise OverLimitError(f"adapter {name}: {error}") from error
    except AdapterError as error:
        raise InvalidAdapterError(f"adapter {name}: {error}") from error
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise NoRoomError(
            f"adapter {name}: out of memory; lower --memory-fraction or --kv-cache-memory"
        ) from error


class Packer(Protocol):
    """`Variants` in a server. `inspect` only counts the bytes."""

    def pack(self, adapter: Adapter) -> PackedAdapter: ...
    def merged_bytes(self, packed: PackedAdapter) -> int: ...


@dataclass(frozen=True)
class Preparer:
    base: Base
    packer: Packer
    tokenizers: Tokenizers
    base_defaults: GenerationDefaults
    base_name: str

    @torch.no_grad()
    def prepare(self, files: Files, digest: str) -> Version:
        """Check the files against the base, compute the gains, and pack it all on the host."""
        adapter = bind(files, self.base)
        tokenizer, defaults = self.tokenizers.for_adapter(files), self.base_defaults
        if GENERATION_CONFIG in files:
            config = read_json(files, GENERATION_CONFIG)
            try:
                defaults = GenerationDefaults.parse(config, defaults.eos)
            except ValueError as error:
                raise AdapterError(f"{GENERATION_CONFIG}: {error}") from error
        warnings = []
        if adapter.base_model and _stem(adapter.base_model) != _stem(self.base_name):
            warnings.append(f"trained on {adapter.base_model[:200]}, served on {self.base_name}")
        vocabulary = tokenizer.vocabulary
        is_own = vocabulary is not self.tokenizers.base.vocabulary
        if is_own and vocabulary.backend.get_vocab_size() > adapter.vocab_size:
            warnings.append("its tokenizer has tokens with no embedding; prompts with them fail")
        packed = self.packer.pack(adapter)
        summary = Summary(
            digest, adapter.kind, adapter.rank, adapter.modules, packed.nbytes, warnings
        )
        merged_bytes = self.packer.merged_bytes(packed)
        return Version(summary, adapter.vocab_size, merged_bytes, tokenizer, defaults, packed)


def _stem(model: str) -> str:
    return PurePosixPath(model).name.lower()
