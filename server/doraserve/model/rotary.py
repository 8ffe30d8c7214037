"""Rotary scaling that transformers chooses by the longest position in the whole batch."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from doraserve.errors import StartupError
from doraserve.model.batch import Batch


class TwoRegimes(nn.Module):
    """LongRoPE: each row takes the short or the long factors, by its own request's length."""

    def __init__(self, short: nn.Module, long: nn.Module, batch: Batch) -> None:
        super().__init__()
        self.short, self.long, self.batch = short, long, batch

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        is_long = self.batch.is_long[: self.batch.rows, None] > 0
        pairs = zip(self.long(x, position_ids), self.short(x, position_ids), strict=True)
        return tuple(torch.where(is_long, long, short) for long, short in pairs)


def isolate_rotary(model: PreTrainedModel, batch: Batch, max_length: int) -> int | None:
    """Make each row's rotation its own. Returns the length past which a request's changes.

    Dynamic scaling starts only past `max_position_embeddings`, which is as far as is served.
    """
    short_length = None
    for path, module in list(model.named_modules()):
        kind = getattr(module, "rope_type", "")
        if not any(name in str(kind) for name in ("dynamic", "longrope")):
            continue
        if not isinstance(kind, str):
            raise StartupError(f"rotary scaling by length is not served for each layer: {kind}")
        switch = max_length
        if kind == "longrope":
            rope = model.config.get_text_config().rope_parameters
            switch = min(switch, rope["original_max_position_embeddings"])
        fixed = _fixed(module, switch, model.device)
        if switch < max_length:
            fixed = TwoRegimes(fixed, _fixed(module, max_length, model.device), batch)
            short_length = switch
        model.set_submodule(path, fixed)
    return short_length


def _fixed(rotary: nn.Module, length: int, device: torch.device) -> nn.Module:
    """A copy that rotates every position as `rotary` does in a sequence of `length`."""
    fixed: Any = deepcopy(rotary)
    x, positions = torch.zeros(1, device=device), torch.tensor([[1, length - 1]], device=device)
    expected = fixed(x, positions)
    fixed.rope_type = "default"  # It keeps the frequencies that it has just chosen.
    for count in (1, 2):
        for table, whole in zip(fixed(x, positions[:, :count]), expected, strict=True):
            if not torch.allclose(table, whole[..., :count, :], atol=1e-6):
                raise StartupError(
                    f"{type(rotary).__name__} scales by the longest position in a batch in a way "
                    "of its own, so requests would change each other's answers"
                )
    module: nn.Module = fixed
    return module
