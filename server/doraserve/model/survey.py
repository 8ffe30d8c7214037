"""Finds a model's attention layers by running tokens through it, with attention left out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from doraserve.errors import StartupError
from doraserve.model.kernels import AttentionLayer
from doraserve.model.modules import ATTEND, ATTENTION, delegate_attention

SURVEY = "doraserve_survey"
# The attribute of a stand-in for a mask that says what the mask would have been.
ASKED_FOR = "doraserve_mask"
POSITIONS = ("position_ids", "cache_position")


class Found(NamedTuple):
    layer: AttentionLayer
    # (batch, head, query position, key position) -> whether the query sees the key.
    sees: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def survey_attention(model: PreTrainedModel) -> dict[nn.Module, AttentionLayer]:
    """What each attention module asks of the attention function. Leaves ours selected."""
    with recording(model) as found:
        model(torch.zeros((1, 1), dtype=torch.int64, device=model.device), use_cache=False)
    model.set_attn_implementation(ATTENTION)
    return {module: layer for module, (layer, _) in found.items()}


@contextmanager
def recording(model: PreTrainedModel) -> Iterator[dict[nn.Module, Found]]:
    """For one forward pass, attention returns zeros and notes what it was asked for."""
    found: dict[nn.Module, Found] = {}
    for module in model.modules():
        setattr(module, ATTEND, partial(_record, found, module))
    model.set_attn_implementation(SURVEY)
    try:
        yield found
    finally:
        model.set_attn_implementation("eager")
        for module in model.modules():
            vars(module).pop(ATTEND, None)


def _record(
    found: dict[nn.Module, Found],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    **options: Any,
) -> Tensor:
    extra = [n for n, option in options.items() if torch.is_tensor(option) and n not in POSITIONS]
    problems = {
        "attends more than once in a pass": module in found,
        "has keys and values of different shapes": key.shape != value.shape,
        "has not one key for each token": key.shape[2] != query.shape[2],
        f"attends with {', '.join(extra)}": bool(extra),
        "has a mask of its own making, or none": not hasattr(mask, ASKED_FOR),
    }
    for problem, is_so in problems.items():
        if is_so:
            raise StartupError(f"{type(module).__name__} {problem}, which is not served")
    # The mask defines the window: some modules do not tell the attention function of theirs.
    sees, window = getattr(mask, ASKED_FOR)
    _, heads, _, head_dim = query.shape
    scale, soft_cap = options.get("scaling") or head_dim**-0.5, options.get("softcap") or 0
    layer = AttentionLayer(heads, key.shape[1], head_dim, float(scale), window, float(soft_cap))
    found[module] = Found(layer, sees)
    return torch.zeros_like(query).transpose(1, 2).contiguous()


def _mask(mask_function: Any, local_size: int | None = None, **_: Any) -> Tensor:
    stand_in = torch.zeros(1, 1, 1, 1)
    setattr(stand_in, ASKED_FOR, (mask_function, local_size or 0))
    return stand_in


AttentionInterface.register(SURVEY, delegate_attention)
AttentionMaskInterface.register(SURVEY, _mask)
