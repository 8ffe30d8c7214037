"""Refuses architectures for what a short comparison of logits could miss, and names the cause."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from dora_adapters.base import Layout
from doraserve.errors import StartupError
from doraserve.model.recurrent import is_delta_net
from doraserve.model.survey import Found, recording

TOKENS = 7


def require_packable(model: PreTrainedModel) -> dict[nn.Module, Found]:
    """Only the layers that know where a request ends may let one token affect another.

    With those left out, the first token is made NaN. That spreads through any other mixing,
    however weak, and through no amount of rounding.
    """
    layout, device = Layout.of(model), model.device
    mixing: list[str] = []
    rows: dict[str, list[int]] = {}

    def watch(path: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        y = output[0] if isinstance(output, tuple) and output else output
        if not torch.is_tensor(y) or y.dim() < 2:
            return
        if path in layout.layers and not isinstance(module, nn.Embedding):
            rows.setdefault(path, []).append(y.shape[:-1].numel())
        elif y.shape[:2] == (1, TOKENS) and y[0, 1:].isnan().any():
            mixing.append(f"{path} ({type(module).__name__})")

    def poison(_module: nn.Module, _inputs: Any, vectors: Tensor) -> Tensor:
        return vectors.index_fill(1, torch.zeros(1, dtype=torch.int64, device=device), torch.nan)

    with recording(model) as found, ExitStack() as hooks:
        hooks.enter_context(model.get_submodule(layout.embedding).register_forward_hook(poison))
        for path, module in model.named_modules():
            if is_delta_net(module):
                hooks.enter_context(module.register_forward_hook(_left_out))
            elif not any(map(is_delta_net, _parents(model, path))) or path in layout.layers:
                hooks.enter_context(module.register_forward_hook(partial(watch, path)))
        tokens = torch.arange(TOKENS, device=device)
        logits = model(tokens[None], use_cache=False, logits_to_keep=tokens[1:]).logits
    if mixing or logits[0, 1 - TOKENS :].isnan().any():
        if model(tokens[None], use_cache=False).logits.isnan().any():
            raise StartupError("its output is NaN; check its weights, or serve a wider --dtype")
        raise StartupError(
            f"{mixing[0] if mixing else 'the model'} carries state from token to token outside "
            "transformers' attention interface, so requests in a batch would leak into each other"
        )
    if not found:
        raise StartupError("no layer goes through transformers' attention interface")
    if rows.pop(layout.head, None) != [TOKENS - 1]:
        raise StartupError("the model does not apply its head to just the rows in logits_to_keep")
    for path in sorted(layout.layers.keys() - {layout.head}):
        is_linear = not isinstance(model.get_submodule(path), nn.Embedding)
        if is_linear and set(rows.get(path, ())) != {TOKENS}:
            raise StartupError(
                f"{path} does not take one row for each token, so adapters cannot be told apart"
            )
    return found


def require_plain_masks(found: dict[nn.Module, Found], length: int, device: torch.device) -> None:
    """Up to `length`, each mask must be the causal one, with at most a sliding window."""
    keys, zero = torch.arange(length, device=device), torch.zeros((), device=device).long()
    for module, (layer, sees) in found.items():
        window = layer.window or length
        places = [0, 1, window - 1, window, window + 1, length // 2, length - 1]
        queries = torch.tensor(places, device=device).clamp(max=length - 1)[:, None]
        wrong = sees(zero, zero, queries, keys) != ((keys <= queries) & (keys > queries - window))
        if wrong.any():
            first = int(queries[wrong.any(1)].min())
            remedy = f"; --max-model-len {first} stops short of it" if first == window else ""
            raise StartupError(
                f"the mask of {type(module).__name__} is neither causal nor a sliding window at "
                f"position {first}{remedy}"
            )


def _left_out(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    return torch.zeros_like(output)


def _parents(model: nn.Module, path: str) -> list[nn.Module]:
    names = path.split(".")
    return [model.get_submodule(".".join(names[:end])) for end in range(1, len(names))]
