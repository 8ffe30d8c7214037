"""The model's hot operations, in plain torch: the definitions that kernels are tested against.

They also serve wherever no kernel can. `CpuKernels` and `TritonKernels` override them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from dora_adapters.operator import Operator
from doraserve.model.batch import Batch

Activation = Literal["silu", "gelu_tanh"]
Stack = Callable[..., Tensor]


@dataclass(eq=False)
class AttentionLayer:
    """One layer's attention. Its keys and values are [pages, kv_heads, page_size, head_dim]."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int = 0  # A query sees this many positions, its own included. 0: all.
    soft_cap: float = 0.0
    keys: Tensor = field(default_factory=Tensor)
    values: Tensor = field(default_factory=Tensor)

    def split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Views of q, k and v, each [rows, its heads, head_dim]."""
        heads = qkv.unflatten(1, (-1, self.head_dim))
        return torch.split(heads, [self.heads, self.kv_heads, self.kv_heads], dim=1)


@dataclass(frozen=True)
class Norm:
    """RMS norm: (offset + weight) * x / sqrt(mean(x^2) + eps).

    With a bias it is layer norm: x first loses its mean, and the bias is added last.
    """

    weight: Tensor
    eps: float
    offset: float = 0.0
    bias: Tensor | None = None

    @property
    def operands(self) -> tuple[Tensor, Tensor | None, float, float]:
        return self.weight, self.bias, self.eps, self.offset


class Kernels:
    name = "torch"
    page_size = 16
    can_be_captured = False  # In a CUDA graph: whether they read nothing of the batch on the host.

    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self.device, self.dtype = operator.device, operator.dtype
        dtype = str(self.dtype).removeprefix("torch.")
        self.description = {"device": str(self.device), "dtype": dtype, "kernels": self.name}

    def query_rows(self, group: int) -> int:
        """The most rows in a `QueryTile`, where `group` query heads share a key head."""
        return 64

    def empty_cache(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def replayable(self, stack: Stack, batch: Batch) -> Stack:
        """`stack`, faster to call again and again. It may call nothing but these operations."""
        return stack

    def add_norm(
        self, x: Tensor | None, residual: Tensor, norm: Norm, scale: float = 1.0
    ) -> Tensor:
        """residual += scale * x, in place, unless x is None. Returns norm(residual).

        x, residual: [rows, hidden].
        """
        if x is not None:
            residual.add_(x, alpha=scale)
        return _normed(residual, norm)

    def norm_columns(self, x: Tensor, first: int, count: int, norm: Norm) -> None:
        """Normalise in place `count` groups of columns, as wide as the norm, from `first` on."""
        groups = x[:, first : first + count * len(norm.weight)].unflatten(1, (count, -1))
        groups.copy_(_normed(groups, norm))

    def activate(self, x: Tensor, activation: Activation, is_gated: bool) -> Tensor:
        """activation(x), or if x is gated, activation(its first half) * its second half."""
        gate, up = x.chunk(2, dim=1) if is_gated else (x, 1.0)
        return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up

    def rotate_and_store(
        self, qkv: Tensor, rotary: tuple[Tensor, Tensor] | None, layer: AttentionLayer, batch: Batch
    ) -> None:
        """Rotate q in place, and write the rotated k and v to each row's slot in the cache.

        qkv: [rows, (heads + 2 kv_heads) * head_dim]. rotary: cos and sin, [rows, rotated dims];
        dimension i turns with dimension i + half of those.
        """
        q, k, v = layer.split(qkv)
        if rotary is not None:
            cos, sin = (table[:, None].float() for table in rotary)
            for heads in (q, k):
                turning = heads[..., : cos.shape[-1]]
                first, second = turning.chunk(2, dim=-1)
                turning.copy_(turning * cos + torch.cat([-second, first], dim=-1) * sin)
        slots = batch.slots[: len(qkv)]
        pages, offsets = slots // self.page_size, slots % self.page_size
        layer.keys[pages, :, offsets] = k.to(self.dtype)
        layer.values[pages, :, offsets] = v.to(self.dtype)

    def attention(self, qkv: Tensor, layer: AttentionLayer, batch: Batch) -> Tensor:
        """softmax(cap(scale * q K^T)) V, over the cached positions that each row may see.

        The result: [rows, heads * head_dim].
        """
        q = layer.split(qkv)[0].unflatten(1, (layer.kv_heads, -1))
        out = torch.zeros_like(q)
        for row, rows, position, first_page in batch.queries:
            start = max(0, position + 1 - layer.window) if layer.window else 0
            seen = torch.arange(start, position + rows, device=q.device)
            at = (
                batch.pages[first_page + seen // self.page_size],
                slice(None),
                seen % self.page_size,
            )
            keys, values = layer.keys[at].float(), layer.values[at].float()
            scores = torch.einsum("rhgd,khd->hgrk", q[row : row + rows].float(), keys) * layer.scale
            if layer.soft_cap:
                scores = layer.soft_cap * torch.tanh(scores / layer.soft_cap)
            behind = seen[-rows:, None] - seen
            hidden = (behind < 0) | (behind >= (layer.window or position + rows))
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            out[row : row + rows] = torch.einsum("hgrk,khd->rhgd", weights, values)
        return out.flatten(1)

    def keep_allowed(self, logits: Tensor, masks: Tensor) -> Tensor:
        """A copy of `logits`, with -inf for each token whose bit in `masks` is clear.

        logits: float32 [rows, vocabulary]. masks: uint8 [rows, ceil(vocabulary / 8)].
        """
        bits = masks[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=masks.device) & 1
        return logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)

    def pick(self, logits: Tensor, settings: Tensor | None) -> Tensor:
        """Each row's token. logits: float32 [rows, vocabulary].

        settings: float32 [rows, 5], or None if all rows are greedy: temperature (0 is greedy),
        top_k, top_p, min_p and a uniform number u. The filters act in that order and keep ties.
        The token is the first at which the running sum of what is kept passes u times the total.
        """
        best = logits.argmax(1)
        if settings is None:
            return best
        temperature, top_k, top_p, min_p, uniform = settings[:, :, None].unbind(1)
        weights = ((logits - logits.amax(1, keepdim=True)) / temperature.clamp(min=1e-5)).exp()
        ranked = weights.sort(descending=True).values
        kth = ranked.gather(1, top_k.long() - 1)
        mass = ranked.masked_fill(ranked < kth, 0).cumsum(1)
        nucleus = ranked.gather(1, (mass < top_p * mass[:, -1:]).sum(1, keepdim=True))
        kept = weights.masked_fill(weights < kth.maximum(nucleus).maximum(min_p), 0)
        running = kept.cumsum(1)
        passed = (running > uniform * running[:, -1:]) & (kept > 0)
        drawn = passed.to(torch.uint8).argmax(1)
        return torch.where((temperature[:, 0] > 0) & passed.any(1), drawn, best)

    def log_probability(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """log softmax(logits)[token] for each row. NaN where the logits are not numbers."""
        return logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]


def _normed(x: Tensor, norm: Norm) -> Tensor:
    shape, weight = x.shape[-1:], norm.offset + norm.weight.float()
    if norm.bias is None:
        return F.rms_norm(x.float(), shape, weight, norm.eps).to(x.dtype)
    return F.layer_norm(x.float(), shape, weight, norm.bias.float(), norm.eps).to(x.dtype)
