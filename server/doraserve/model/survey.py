"""Finds a model's attention layers by running one token through it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from doraserve.errors import StartupError
from doraserve.model.kernels import AttentionLayer
from doraserve.model.modules import ATTEND, ATTENTION


def survey_attention(model: PreTrainedModel) -> dict[nn.Module, AttentionLayer]:
    """What each attention module asks of the attention function. Leaves ours selected."""
    found: dict[nn.Module, AttentionLayer] = {}

    def recorder(module: nn.Module) -> Any:
        def record(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
            if module in found or key.shape != value.shape or options.get("s_aux") is not None:
                raise StartupError(f"{type(module).__name__} is a form of attention not served")
            _, heads, _, head_dim = query.shape
            found[module] = AttentionLayer(
                heads,
                key.shape[1],
                head_dim,
                scale=float(options.get("scaling") or head_dim**-0.5),
                window=options.get("sliding_window") or 0,
                soft_cap=float(options.get("softcap") or 0),
            )
            return torch.zeros_like(query).transpose(1, 2)

        return record

    for module in model.modules():
        setattr(module, ATTEND, recorder(module))
    model.set_attn_implementation(ATTENTION)
    model(torch.zeros((1, 1), dtype=torch.int64, device=model.device), use_cache=False)
    for module in model.modules():
        delattr(module, ATTEND)
    return found
