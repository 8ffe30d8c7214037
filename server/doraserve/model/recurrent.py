"""Qwen3.5's linear attention, whose cache is a state for each request in place of KV pages."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import ACT2FN

from doraserve.model.batch import Batch

DELTA_NETS = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")
BLOCK = 64


def is_delta_net(module: nn.Module) -> bool:
    return type(module).__name__ in DELTA_NETS


def state_bytes(model: nn.Module) -> int:
    """What one request holds: its state before the step, for a retry, and its state after."""
    nets: list[Any] = [module for module in model.modules() if is_delta_net(module)]
    return 2 * sum(4 * shape.numel() for net in nets for shape in _state_shapes(net))


class DeltaNet(nn.Module):
    """Runs the parts of transformers' module, but keeps the packed row's requests apart.

    A state is never written in place, so a chunk can be run again.
    """

    def __init__(self, net: Any, batch: Batch) -> None:
        super().__init__()
        self.net, self.batch, self.activation = net, batch, ACT2FN[net.activation]

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        net, x = self.net, hidden_states[0]
        chunks = self.batch.chunks
        lengths = [chunk.stop - chunk.start for chunk in chunks]
        before = [
            chunk.sequence.states[chunk.start][self]
            if chunk.start
            else tuple(x.new_zeros(shape, dtype=torch.float32) for shape in _state_shapes(net))
            for chunk in chunks
        ]
        inputs = net.in_proj_qkv(x).float().split(lengths)
        windows = [torch.cat([tail, new]) for (tail, _), new in zip(before, inputs, strict=True)]
        taps = net.conv1d.weight[:, 0].T.float().contiguous()
        mixed = self.activation(torch.cat([_convolved(window, taps) for window in windows]))

        q, k, v = mixed.split([net.key_dim, net.key_dim, net.value_dim], dim=1)
        q, k = (_unit_heads(part, net.head_k_dim, net.num_v_heads) for part in (q, k))
        beta = net.in_proj_b(x).float().sigmoid()
        log_decay = -net.A_log.float().exp() * F.softplus(net.in_proj_a(x).float() + net.dt_bias)
        v = v.unflatten(1, (-1, net.head_v_dim))
        by_row = q * net.head_k_dim**-0.5, k, v, log_decay[..., None], beta[..., None]
        by_chunk = zip(*(part.transpose(0, 1).split(lengths, 1) for part in by_row), strict=True)

        outputs = []
        for chunk, window, (tail, memory), parts in zip(
            chunks, windows, before, by_chunk, strict=True
        ):
            for block in zip(*(part.split(BLOCK, 1) for part in parts), strict=True):
                output, memory = gated_delta_rule(memory, *block)
                outputs.append(output)
            after = window[len(window) - len(tail) :].clone(), memory
            chunk.sequence.state_after(chunk.start, chunk.stop)[self] = after
        y = torch.cat(outputs, 1).transpose(0, 1).flatten(0, 1).to(x.dtype)
        gated = net.norm(y, net.in_proj_z(x).view(y.shape))
        result: Tensor = net.out_proj(gated.view(1, len(x), -1))
        return result


def gated_delta_rule(
    memory: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """For each token: S = decay * S; S += k^T beta (v - k S); o = q S. Returns all o, and S.

    S: [heads, key, value]; q, k: [heads, tokens, key]; v, o: [heads, tokens, value];
    log_decay, beta: [heads, tokens, 1].
    """
    if q.shape[1] == 1:
        memory = memory * log_decay.exp()
        memory.addcmul_(k.mT, beta * (v - k @ memory))
        return q @ memory, memory
    # Each token's correction depends linearly on those before it, so one solve gives them all.
    total = log_decay.cumsum(1)
    between = (total - total.mT).tril().exp().tril()
    surprise = beta * (v - total.exp() * (k @ memory))
    corrections = torch.linalg.solve_triangular(
        beta * (k @ k.mT) * between, surprise, upper=False, unitriangular=True
    )
    output = total.exp() * (q @ memory) + ((q @ k.mT) * between) @ corrections
    last = total[:, -1:]
    return output, torch.baddbmm(memory * last.exp(), (k * (last - total).exp()).mT, corrections)


def _state_shapes(net: Any) -> tuple[torch.Size, torch.Size]:
    """The convolution's last inputs, and the memory."""
    return (
        torch.Size([net.conv_kernel_size - 1, net.conv_dim]),
        torch.Size([net.num_v_heads, net.head_k_dim, net.head_v_dim]),
    )


def _convolved(window: Tensor, taps: Tensor) -> Tensor:
    """Each channel with its own taps. window: [taps - 1 + tokens, channels]."""
    return (window.unfold(0, len(taps), 1).mT * taps).sum(1)


def _unit_heads(x: Tensor, width: int, heads: int) -> Tensor:
    x = x.unflatten(1, (-1, width))
    unit = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return unit.repeat_interleave(heads // x.shape[1], dim=1)
