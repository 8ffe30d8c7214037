"""Moving data to a device without making the host wait for it."""

from typing import Any

import torch
from torch import Tensor


class Device:
    """On the CPU, all of this does nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def staged(self, tensor: Tensor) -> Tensor:
        """A host tensor in memory that the device can copy from by itself."""
        return tensor.pin_memory() if self.device.type == "cuda" else tensor

    def send(self, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return self.staged(torch.as_tensor(values, dtype=dtype)).to(self.device, non_blocking=True)

    def mark(self) -> torch.cuda.Event | None:
        """An event for the work that this thread has launched so far."""
        if self.device.type != "cuda":
            return None
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.device))
        return event

    def synchronize(self) -> None:
        """Wait for this thread's work, and for no other's."""
        if event := self.mark():
            event.synchronize()
