"""The start-up check: the served model against the plain one, on the real device.

Two sequences run packed together, in chunks and then token by token, over interleaved pages. One
has a random DoRA on every linear layer.
"""

from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from dora_adapters.adapter import Adapter
from dora_adapters.base import Layout
from dora_adapters.dora import Update
from doraserve.model.experts import fixed_routes
from doraserve.model.job import Job
from doraserve.model.kernels import Kernels
from doraserve.model.runner import Runner
from doraserve.model.weights import Variant
from doraserve.scheduling.scheduler import Chunk

LENGTH, DECODED = 36, 2
PAGES = 6
STRENGTH = 0.05


class DisagreementError(Exception):
    """The served model does not compute what the plain one does."""


@dataclass(frozen=True)
class Reference:
    tokens: Tensor  # [2, length]: for the base, and for the probe.
    probe: Adapter
    logits: Tensor  # [2, length, vocabulary], computed in float32.
    tolerance: float

    @classmethod
    @torch.no_grad()
    def of(cls, model: PreTrainedModel, dtype: torch.dtype, max_length: int) -> "Reference":
        """Run the plain model. A third row rounds to `dtype` everywhere, to measure that noise."""
        layout, generator = Layout.of(model), torch.Generator().manual_seed(0)
        tokens = torch.randint(layout.vocab_size, (2, min(LENGTH, max_length)), generator=generator)
        updates = {}
        with ExitStack() as hooks:
            hooks.enter_context(_in_float32(model))
            hooks.enter_context(fixed_routes(model))
            for path, module in model.named_modules():
                if path in layout.layers and not isinstance(module, nn.Embedding):
                    layer = layout.layers[path]
                    shape = layer.out_features, layer.in_features
                    updates[path] = _random_update(*shape, module, generator)
                    hook = partial(_apply, updates[path].to(model.device), dtype)
                    hooks.enter_context(module.register_forward_hook(hook))
            rows = tokens[[0, 1, 1]].to(model.device)
            logits = model(rows, use_cache=False).logits.cpu()
        probe = Adapter("dora", None, layout.vocab_size, updates, {}, {})
        rounding = 4 * _error(logits[2], logits[1]) + 2 * torch.finfo(dtype).eps
        return cls(tokens, probe, logits[:2], 1e-3 + rounding)

    def verify(self, runner: Runner, probe: Variant) -> float:
        """The served model's error. Raises if it is too large. Overwrites `PAGES` pages."""
        with fixed_routes(runner.model.module):
            worst = self._verify_logits(runner, probe)
        _verify_sampling(runner.model.kernels)
        return worst

    def _verify_logits(self, runner: Runner, probe: Variant) -> float:
        model = runner.model
        jobs = [
            Job(tokens=tokens, max_tokens=1, variant=variant, pages=array("q", range(i, PAGES, 2)))
            for i, (tokens, variant) in enumerate(
                zip(self.tokens.tolist(), (model.base, probe), strict=True)
            )
        ]
        length, limits = self.tokens.shape[1], model.batch.limits
        for job in jobs:
            job.is_long = length > (model.short_length or length)
        step = min(13, limits.tokens // 2)
        cuts = [*range(0, length - DECODED, step), *range(length - DECODED, length + 1)]
        worst = 0.0
        for start, stop in pairwise(cuts):
            chunks = [Chunk(job, start, stop, range(start, stop - 1), draw=0) for job in jobs]
            served = runner.logits(chunks).cpu().view(2, stop - start, -1)
            error = _error(served, self.logits[:, start:stop])
            if not error <= self.tolerance:
                raise DisagreementError(
                    f"its logits at positions {start} to {stop} are off by {error:.2g} of their "
                    f"spread, where rounding explains {self.tolerance:.2g}"
                )
            worst = max(worst, error)
        # The base alone has a graph of its own.
        alone = runner.logits([Chunk(jobs[0], length - 1, length, range(0), draw=0)]).cpu()
        if not _error(alone, self.logits[0, -1:]) <= self.tolerance:
            raise DisagreementError("its logits for a batch without adapters are off")
        return worst


def _verify_sampling(kernels: Kernels) -> None:
    send = kernels.operator.send
    logits = send(torch.linspace(0, 40, 300).sin().mul(4).expand(3, -1).contiguous(), torch.float32)
    rows = [[0, 300, 1, 0, 0], [1, 5, 1, 0, 0.5], [0.7, 300, 0.6, 0.1, 0.8]]
    masks = send(torch.arange(3 * 38).view(3, 38) * 37 % 256, torch.uint8)
    kept = kernels.keep_allowed(logits, masks)
    if not torch.equal(kept, Kernels.keep_allowed(kernels, logits, masks)):
        raise DisagreementError("its grammar masks differ from the definition")
    for settings in (None, send(rows, torch.float32)):
        tokens = kernels.pick(logits, settings)
        logprobs = kernels.log_probability(logits, tokens)
        if not torch.equal(tokens, Kernels.pick(kernels, logits, settings)) or not torch.allclose(
            logprobs, Kernels.log_probability(kernels, logits, tokens), atol=1e-4
        ):
            raise DisagreementError("its sampling differs from the definition")


def _error(found: Tensor, expected: Tensor) -> float:
    """The root mean square of the difference in log-probabilities, over the logits' spread."""
    difference = found - expected
    return float(difference.var(-1).mean().sqrt() / expected.var(-1).mean().sqrt())


def _random_update(width: int, depth: int, module: Any, generator: torch.Generator) -> Update:
    def normal(*shape: int) -> Tensor:
        # Rounded here, so that the served model holds the very same values in any type.
        return (torch.randn(shape, generator=generator) * 16).round() / 16

    typical = float(module.weight[:4].float().std()) if module.weight.is_floating_point() else 0.02
    scale = STRENGTH * typical / 2
    return Update(normal(4, depth), normal(width, 4), scale, 1 + STRENGTH * normal(width))


def _apply(update: Update, dtype: torch.dtype, module: Any, inputs: Any, y: Tensor) -> Tensor:
    x, rows = inputs[0].reshape(3, -1, inputs[0].shape[-1]), y.reshape(3, -1, y.shape[-1])
    bias = 0.0 if module.bias is None else module.bias.float()
    change = update.scale * (x[1:] @ update.a.T) @ update.b.T
    rows[1:] = update.gain * (rows[1:] - bias + change) + bias
    rows[2] = rows[2].to(dtype)
    return rows.view(y.shape)


@contextmanager
def _in_float32(model: nn.Module) -> Iterator[None]:
    """Widen each layer's parameters while it runs: all of them at once may not fit."""
    narrow: dict[nn.Parameter, Tensor] = {}

    def widen(module: nn.Module, *_: Any) -> None:
        whole = isinstance(module, GradientCheckpointingLayer)
        for parameter in module.parameters(recurse=whole):
            if parameter.is_floating_point() and parameter not in narrow:
                narrow[parameter], parameter.data = parameter.data, parameter.data.float()

    def restore(module: nn.Module, *_: Any) -> None:
        for parameter in module.parameters(recurse=isinstance(module, GradientCheckpointingLayer)):
            parameter.data = narrow.pop(parameter, parameter.data)

    def units(module: nn.Module) -> Iterator[nn.Module]:
        yield module
        if not isinstance(module, GradientCheckpointingLayer):
            for child in module.children():
                yield from units(child)

    with ExitStack() as hooks:
        for unit in units(model):
            hooks.enter_context(unit.register_forward_pre_hook(widen))
            hooks.enter_context(unit.register_forward_hook(restore))
        yield
