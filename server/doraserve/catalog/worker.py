"""Threads for tensor work that must not hold up the step loop."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

import torch

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
NICENESS = 5


class Worker:
    """One thread, on one core at a low priority, with a CUDA stream of its own."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._pool = ThreadPoolExecutor(1, f"doraserve-{name}", _step_aside, (device,))

    def submit(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> Future[T]:
        return self._pool.submit(work, *arguments)

    async def run(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return await asyncio.wrap_future(self.submit(work, *arguments))

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def _step_aside(device: torch.device) -> None:
    # A thread takes its count from the last call in any thread, at its first use of torch. So the
    # count is set for this thread, and then set back, from one that ends, for those to come.
    restore = threading.Thread(target=torch.set_num_threads, args=[torch.get_num_threads()])
    torch.set_num_threads(1)
    restore.start()
    restore.join()
    if sys.platform == "linux":  # Elsewhere this would slow the whole process.
        os.nice(NICENESS)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))
