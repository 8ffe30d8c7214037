"""The mathematics of DoRA, for one weight. Everything here is float32.

    W' = m * (W + sBA) / ||W + sBA||        one norm per output feature
    y  = g * (Wx + sB(Ax)) + bias           g = m / ||W + sBA||

LoRA is g = 1.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Update:
    """What an adapter does to one weight. A: [rank, in]; B: [out, rank]; g: [out], or None."""

    a: Tensor
    b: Tensor
    scale: float
    gain: Tensor | None = None

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @classmethod
    def nothing(cls, out_features: int, in_features: int) -> "Update":
        """BA = 0, for a layer where only the magnitude or the bias changes."""
        return cls(torch.zeros(1, in_features), torch.zeros(out_features, 1), 0.0)

    def to(self, device: torch.device) -> "Update":
        gain = None if self.gain is None else self.gain.to(device)
        return Update(self.a.to(device), self.b.to(device), self.scale, gain)


def squared_norm(weight: Tensor) -> Tensor:
    """||W||^2 per output feature. W: [out, in], in any type."""
    return torch.cat([block.square().sum(1) for block in _blocks(weight)])


def projected(weight: Tensor, a: Tensor) -> Tensor:
    """W A^T: [out, rank]. W: [out, in], in any type."""
    return torch.cat([block @ a.T for block in _blocks(weight)])


def adapted_norm(update: Update, squared_norm: Tensor, projected: Tensor) -> Tensor:
    """||W + sBA|| per output feature, given ||W||^2: [out] and W A^T: [out, rank].

    ||W + sBA||^2 = ||W||^2 + 2s rowsum((W A^T) * B) + s^2 rowsum((B (A A^T)) * B)

    No dense BA is formed. The sum cancels where the update nearly erases a row of W; such rows
    come back as NaN, to be computed by `dense_norm`.
    """
    scaled = update.scale * update.b
    own = ((scaled @ (update.a @ update.a.T)) * scaled).sum(1) + squared_norm
    total = own + 2 * (projected * scaled).sum(1)
    return torch.where(total > own / 100, total, torch.nan).sqrt()


def dense_norm(weight: Tensor, update: Update) -> Tensor:
    """||W + sBA|| per output feature, the slow way. W: [out, in]."""
    return squared_norm(_direction(weight, update)).sqrt()


def merged_weight(weight: Tensor, update: Update) -> Tensor:
    """W' = g * (W + sBA), in a new tensor. W: [out, in]."""
    direction = _direction(weight, update)
    return direction if update.gain is None else direction.mul_(update.gain[:, None])


def is_finite(tensor: Tensor) -> bool:
    return all(math.isfinite(extreme) for extreme in torch.aminmax(tensor))


def _blocks(weight: Tensor) -> Iterator[Tensor]:
    """W in float32, some rows at a time: all of a large head would take gigabytes."""
    return (block.float() for block in weight.split(max(1, 2**24 // weight.shape[1])))


def _direction(weight: Tensor, update: Update) -> Tensor:
    return torch.addmm(weight.float(), update.b, update.a, alpha=update.scale)
