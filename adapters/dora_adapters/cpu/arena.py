"""Memory in huge pages, for weights that every step reads from end to end."""

import numpy as np
import torch
from torch import Tensor

BLOCK_BYTES = 32 * 2**20


def huge_bytes(size: int) -> Tensor:
    """Uninitialised, and aligned to a cache line. NumPy asks for huge pages; torch does not."""
    memory = torch.from_numpy(np.empty(size + 64, dtype=np.uint8))
    return memory[-memory.data_ptr() % 64 :][:size]


class Arena:
    """Small layers share blocks, to fill huge pages. A block is freed with its last layer."""

    def __init__(self) -> None:
        self._left = huge_bytes(0)

    def copy(self, flat: Tensor) -> Tensor:
        size = flat.nbytes + -flat.nbytes % 64
        if size > BLOCK_BYTES // 4:
            place = huge_bytes(size)
        else:
            left = self._left if len(self._left) >= size else huge_bytes(BLOCK_BYTES)
            place, self._left = left[:size], left[size:]
        return place[: flat.nbytes].view(flat.dtype).copy_(flat)
