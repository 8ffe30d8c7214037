"""An adapter as kernels read it: one buffer, which starts with a table of its own contents.

Kernels are given the buffer's address. So an adapter takes the bytes of its own ranks and
targets, moves to a device in one copy, and needs no slot that was sized in advance.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from dora_adapters.cpu.arena import huge_bytes
from dora_adapters.dora import Update

ALIGNMENT = 32
# CPU kernels load whole vectors, so they read a little past the last matrix.
OVERREAD = 128


class SiteEntry(NamedTuple):
    """The table's row for one linear layer, as int64. All zeros where it is not adapted."""

    rank: int = 0
    scale_bits: int = 0
    # Offsets in bytes from the start of the buffer. 0: no gain (a LoRA), or no bias of its own.
    a: int = 0
    b: int = 0
    gain: int = 0
    bias: int = 0

    @property
    def scale(self) -> float:
        return float(struct.unpack("f", struct.pack("i", self.scale_bits))[0])


ENTRY_WORDS = len(SiteEntry._fields)


def float_bits(value: float) -> int:
    """The bits of `value` as a float32."""
    return int(struct.unpack("i", struct.pack("f", value))[0])


class Extra(NamedTuple):
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class PackedAdapter:
    buffer: Tensor
    entries: Sequence[SiteEntry]
    # Whatever else travels with the adapter, such as an embedding of its own.
    extras: Mapping[str, Extra]

    @classmethod
    def of(
        cls,
        sites: int,
        updates: Mapping[int, Update],
        biases: Mapping[int, Tensor] | None = None,
        extras: Mapping[str, Tensor] | None = None,
    ) -> "PackedAdapter":
        """Pack `updates`, from `Operator.pack_update`, and float32 `biases`, both by site."""
        size = _aligned(sites * ENTRY_WORDS * 8)
        offsets: dict[Tensor, int] = {}

        def place(tensor: Tensor | None) -> int:
            nonlocal size
            if tensor is not None and tensor not in offsets:
                offsets[tensor], size = size, size + _aligned(tensor.nbytes)
            return 0 if tensor is None else offsets[tensor]

        entries = [SiteEntry()] * sites
        for site, update in sorted(updates.items()):
            places = map(place, (update.a, update.b, update.gain, (biases or {}).get(site)))
            entries[site] = SiteEntry(update.rank, float_bits(update.scale), *places)
        named = {k: Extra(place(t), t.dtype, tuple(t.shape)) for k, t in (extras or {}).items()}
        adapter = cls(huge_bytes(size + OVERREAD).zero_(), entries, named)
        for tensor, offset in [(torch.tensor(entries), 0), *offsets.items()]:
            adapter.read(offset, tensor.dtype, *tensor.shape).copy_(tensor)
        return adapter

    @property
    def nbytes(self) -> int:
        return self.buffer.nbytes

    def at(self, buffer: Tensor) -> "PackedAdapter":
        """The same adapter, in a copy of its buffer."""
        return replace(self, buffer=buffer)

    def read(self, offset: int, dtype: torch.dtype, *shape: int) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        return self.buffer[offset : offset + size].view(dtype).view(shape)

    def extra(self, name: str) -> Tensor:
        offset, dtype, shape = self.extras[name]
        return self.read(offset, dtype, *shape)


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
