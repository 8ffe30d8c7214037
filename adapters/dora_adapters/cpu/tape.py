"""Runs CPU kernels, one at a time or as a recorded sequence, on torch's own OpenMP threads.

A kernel is `kernel(task, rows, *arguments) -> tasks`: it does one task, or nothing if there is
no such task, and returns how many there are. Threads claim tasks as they come free and wait for
tasks, not for each other, so one that loses its core between tasks holds nobody up.

A `Tape` is to the CPU what a graph is to CUDA. Replaying one runs all of a model's layers in one
call, without the GIL, for any number of rows.
"""

import ctypes
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dora_adapters.cpu.primitives import (
    Words,
    call,
    compiled,
    fetch_add,
    load_acquire,
    yield_core,
)
from dora_adapters.packed import float_bits

Argument = Tensor | int | float | None

# A tape is a header of (calls, rows), then a record for each call: the kernel's address, up to 18
# arguments, and the counts of tasks claimed and done, in a cache line of their own.
RECORD, CLAIMED, DONE = 32, 24, 25
SPINS_BEFORE_YIELD = 20_000


class Kernel:
    """Decorates a kernel. A call runs it, or records it if this thread is recording a tape.

    Tensors are passed as pointers, None as null and floats as their bits.
    """

    def __init__(self, function: Callable[..., int], variant: str = "") -> None:
        self._function, self._variant = function, variant

    @cached_property
    def _code(self) -> Any:
        return compiled(self._function, self._variant)

    def __call__(self, rows: int, *arguments: Argument) -> None:
        record = [self._code.address, *map(_word, arguments)]
        if _thread.tape is None:
            _thread.single[RECORD : RECORD + len(record)] = record
            _run(_thread.single, rows)
        else:
            _thread.tape.append(record)


class Tape:
    """A sequence of kernel calls. Whoever records it keeps their arguments alive."""

    def __init__(self) -> None:
        self._records: list[list[int]] = []
        self._blocks: list[Tensor] = []
        self._free: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)

    @contextmanager
    def recording(self) -> Iterator[None]:
        _thread.tape = self
        try:
            yield
        finally:
            _thread.tape = None

    def append(self, record: list[int]) -> None:
        self._records.append(record)

    def replay(self, rows: int) -> None:
        _run(self._words, rows)

    def allocate(self, rows: int, width: int) -> Tensor:
        """An output, which reuses the memory of one that the recording code has let go of."""
        free = self._free[rows, width]
        if not free:
            self._blocks.append(torch.empty(rows, width))
            free.append(self._blocks[-1])
        block = free.pop()
        lease = block.numpy()
        weakref.finalize(lease, free.append, block)
        return torch.from_numpy(lease)

    @cached_property
    def _words(self) -> np.ndarray:
        words = _blank(len(self._records))
        for row, record in zip(words.reshape(-1, RECORD)[1:], self._records, strict=True):
            row[: len(record)] = record
        return words


def output(rows: int, width: int) -> Tensor:
    """A float32 matrix for a kernel to fill."""
    tape = _thread.tape
    return torch.empty(rows, width) if tape is None else tape.allocate(rows, width)


def _blank(calls: int) -> np.ndarray:
    words = torch.zeros((calls + 1) * RECORD, dtype=torch.int64).numpy()  # torch aligns it
    words[0] = calls
    return words


def _word(argument: Argument) -> int:
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    return float_bits(argument) if isinstance(argument, float) else argument or 0


def _work(tape: Words) -> int:
    rows = tape[1]
    for index in range(1, tape[0] + 1):
        r = tape + index * RECORD
        while True:
            task = fetch_add(r + CLAIMED, 1)
            first = (r[1], r[2], r[3], r[4], r[5], r[6], r[7], r[8], r[9])
            second = (r[10], r[11], r[12], r[13], r[14], r[15], r[16], r[17], r[18])
            tasks = call(r[0], *((task, rows) + first + second))  # noqa: RUF005
            if task >= tasks:
                break
            fetch_add(r + DONE, 1)
        spins = 0
        while load_acquire(r + DONE) < tasks:
            spins += 1
            if spins > SPINS_BEFORE_YIELD:
                yield_core()
    return 0


def _run(words: np.ndarray, rows: int) -> None:
    words[1] = rows
    words[CLAIMED::RECORD] = words[DONE::RECORD] = 0
    _parallel(_worker.address, words.ctypes.data, torch.get_num_threads(), 0)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tape: Tape | None = None
        self.single = _blank(1)


_thread = _Thread()
_worker = compiled(_work)
# Looked up through torch, so that there is one pool of threads and not two that spin against
# each other.
_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
_parallel.restype = None
