"""Routed experts. They run as transformers wrote them, frozen, and take no adapters."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def is_experts(module: nn.Module) -> bool:
    stacked = any(parameter.dim() == 3 for parameter in module.parameters(recurse=False))
    return stacked and "Experts" in type(module).__name__


def keep_narrow(experts: nn.Module, activation_dtype: torch.dtype) -> None:
    """Compute in the weights' own type. They are most of the model, and too large to widen."""
    dtype = next(experts.parameters()).dtype
    if dtype != activation_dtype:
        experts.register_forward_pre_hook(lambda _, inputs: (inputs[0].to(dtype), *inputs[1:]))
        experts.register_forward_hook(lambda _module, _inputs, y: y.to(activation_dtype))


@contextmanager
def fixed_routes(model: nn.Module) -> Iterator[None]:
    """Send every token to the same experts, with the weights that its router gave.

    A router's choice jumps at a near tie, so rounding alone can part two correct runs by any
    amount. Its sorted weights do not jump.
    """

    def reroute(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Tensor, ...] | None:
        if len(inputs) != 3 or inputs[1].is_floating_point() or inputs[1].shape != inputs[2].shape:
            return None
        x, chosen, weights = inputs
        first = torch.arange(chosen.shape[-1], device=chosen.device).expand_as(chosen)
        return x, first.contiguous(), weights.sort().values

    with ExitStack() as hooks:
        for module in filter(is_experts, model.modules()):
            hooks.enter_context(module.register_forward_pre_hook(reroute))
        yield
