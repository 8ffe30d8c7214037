"""Memory in huge pages, for what every step reads or writes from end to end."""

import weakref
from collections import defaultdict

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


class Pool:
    """Hands out the memory of matrices that their users have let go of. It frees none."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def matrix(self, rows: int, width: int) -> Tensor:
        """Uninitialised float32."""
        size = 4 << (rows * width - 1).bit_length()
        free = self._free[size]
        block = free.pop() if free else huge_bytes(size).view(torch.float32).numpy()
        lease = block[: rows * width].reshape(rows, width)
        weakref.finalize(lease, free.append, block)
        return torch.from_numpy(lease)
