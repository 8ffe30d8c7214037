"""Runs CPU kernels, one at a time or as a recorded sequence, on torch's own OpenMP threads.

A kernel is `kernel(task, rows, *arguments) -> tasks`: it does one task, or nothing if there is
no such task, and returns how many there are. Each thread has a run of neighbouring tasks, so that
it reads memory in order, and then helps with the others' runs. Threads wait for tasks, not for
each other, so one that loses its core between calls holds nobody up.

A `Tape` is to the CPU what a graph is to CUDA. Replaying one runs all of a model's layers in one
call, without the GIL, for any number of rows.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dora_adapters.cpu.arena import Pool
from dora_adapters.cpu.primitives import (
    Words,
    as_words,
    call,
    ceil_div,
    compiled,
    fetch_add,
    load_acquire,
    yield_core,
)
from dora_adapters.packed import float_bits

Argument = Tensor | int | float | None

# A tape is a header of (calls, rows, threads, counters, threads arrived), then a record for each
# call: the kernel's address and up to 18 arguments. A call's counters have a cache line each: the
# tasks done, then the tasks claimed of each thread's run.
RECORD, LINE = 24, 8
NO_TASK = 1 << 40
# malloc gives a block this large back to the system, and each step would fault it in again.
POOLED_FLOATS = 2**15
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
        self.pool = Pool()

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

    @cached_property
    def _words(self) -> np.ndarray:
        words = _blank(len(self._records))
        for row, record in zip(words.reshape(-1, RECORD)[1:], self._records, strict=True):
            row[: len(record)] = record
        return words


def output(rows: int, width: int) -> Tensor:
    """A float32 matrix for a kernel to fill."""
    if _thread.tape is None and rows * width < POOLED_FLOATS:
        return torch.empty(rows, width)
    return (_thread.tape or _thread).pool.matrix(rows, width)


def _blank(calls: int) -> np.ndarray:
    words = np.zeros((calls + 1) * RECORD, dtype=np.int64)
    words[0] = calls
    return words


def _word(argument: Argument) -> int:
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    return float_bits(argument) if isinstance(argument, float) else argument or 0


def _work(tape: Words) -> int:
    rows, threads, own = tape[1], tape[2], fetch_add(tape + 4, 1)
    for index in range(tape[0]):
        r, done = tape + (index + 1) * RECORD, as_words(tape[3]) + index * (threads + 1) * LINE
        first = (rows, r[1], r[2], r[3], r[4], r[5], r[6], r[7], r[8], r[9])
        second = (r[10], r[11], r[12], r[13], r[14], r[15], r[16], r[17], r[18])
        tasks = call(r[0], *((NO_TASK,) + first + second))
        for turn in range(threads):
            run, finished = (own + turn) % threads, 0
            start, stop = ceil_div(tasks * run, threads), ceil_div(tasks * (run + 1), threads)
            while start < stop:
                task = start + fetch_add(done + (run + 1) * LINE, 1)
                if task >= stop:
                    break
                call(r[0], *((task,) + first + second))
                finished += 1
            if finished and fetch_add(done, finished) + finished == tasks:
                break
        spins = 0
        while load_acquire(done) < tasks:
            spins += 1
            if spins > SPINS_BEFORE_YIELD:
                yield_core()
    return 0


def _run(words: np.ndarray, rows: int) -> None:
    threads = torch.get_num_threads()
    counters = np.zeros((words[0] * (threads + 1) + 1) * LINE, dtype=np.int64)
    start = counters.ctypes.data
    words[1:5] = rows, threads, start + -start % (8 * LINE), 0
    _parallel(_worker.address, words.ctypes.data, threads, 0)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tape: Tape | None = None
        self.single, self.pool = _blank(1), Pool()


_thread = _Thread()
_worker = compiled(_work)
# Looked up through torch, so that there is one pool of threads and not two that spin against
# each other.
_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
_parallel.restype = None
