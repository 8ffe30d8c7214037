"""What an adapter does to each weight's magnitude and direction, as in the DoRA paper.

    magnitude change = mean | ||W'|| - ||W|| |        over output features
    direction change = mean (1 - cos(W', W))

Like the norm, both need only ||W||^2 and W A^T, and no dense W'.
"""

import math
import statistics
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dora_adapters import dora
from dora_adapters.adapter import Adapter
from dora_adapters.base import Base
from dora_adapters.blocks import merged_blocks
from dora_adapters.dora import Update

# Two float32 computations of one norm differ by this much, so such a g is 1.
GAIN_NOISE = 1e-6
# Training starts from m = ||W||, and stays near it. These are rules of thumb for "near".
LEAST_CORRELATION, GREATEST_RATIO = 0.5, 1.5


@dataclass(frozen=True)
class ModuleChange:
    path: str
    rank: int
    magnitude_change: float
    direction_change: float
    gain_min: float
    gain_max: float


@dataclass(frozen=True)
class MagnitudeFit:
    """How a DoRA's magnitudes m compare with the base's norms ||W||."""

    looks_trained_on_base: bool
    # Of log m with log ||W||, within modules. Null if the norms do not vary.
    correlation: float | None
    median_ratio: float


@dataclass(frozen=True)
class Analysis:
    modules: list[ModuleChange]
    # Pearson's, of the two changes over modules. Null unless both vary.
    correlation: float | None
    magnitudes: MagnitudeFit | None


@dataclass(frozen=True)
class Rounding:
    """What a merge into bfloat16 does to the update W' - W."""

    # The norm of the error in the update, over the norm of the update.
    relative_error: float
    # Of the weights that the update changes, those that round back to what they were.
    unchanged_share: float


@torch.no_grad()
def analyse(adapter: Adapter, base: Base) -> Analysis:
    modules, log_norms = [], []
    for path in filter(adapter.updates.__contains__, base.layout.layers):
        update = _denoised(adapter.updates[path])
        before, after, turn = _rows(adapter, base, path)
        gain = torch.ones_like(after) if update.gain is None else update.gain.double()
        after, turn = after * gain.abs(), torch.where(gain < 0, 2 - turn, turn)
        figures = (after - before).abs().mean(), turn.mean(), gain.min(), gain.max()
        modules.append(ModuleChange(path, update.rank, *map(float, figures)))
        if update.gain is not None:
            log_norms.append(torch.stack([before, after])[:, before * after > 0].log())
    changes = [m.magnitude_change for m in modules], [m.direction_change for m in modules]
    return Analysis(modules, _pearson(*changes), _fit(log_norms))


@torch.no_grad()
def bfloat16_rounding(adapter: Adapter, base: Base) -> Rounding | None:
    """None if the adapter's updates change nothing. This forms every W', so it is slow."""
    adapter = replace(adapter, updates={p: _denoised(u) for p, u in adapter.updates.items()})
    size = error = changed = lost = 0.0
    for path in adapter.updates:
        for before, after in merged_blocks(adapter, base, f"{path}.weight"):
            wanted = after - before.float()
            kept = after.bfloat16().float() - before.bfloat16().float()
            size += float(wanted.square().sum())
            error += float((kept - wanted).square().sum())
            changed += int(wanted.count_nonzero())
            lost += int(wanted.count_nonzero() - kept.count_nonzero())
    return Rounding(math.sqrt(error / size), lost / changed) if size else None


def _denoised(update: Update) -> Update:
    if update.gain is not None and (update.gain - 1).abs().max() < GAIN_NOISE:
        return replace(update, gain=torch.ones_like(update.gain))
    return update


def _rows(adapter: Adapter, base: Base, path: str) -> tuple[Tensor, Tensor, Tensor]:
    """||W||, ||W + sBA|| and 1 - their cosine, per output feature, in float64.

    W is the adapter's own weight, if it has one.
    """
    update = adapter.updates[path]
    if (own := adapter.parameters.get(f"{path}.weight")) is None:
        terms = base.squared_norm(path), base.projected(path, update.a.to(base.device))
    else:
        own = base.layout.layers[path].oriented(own)
        terms = dora.squared_norm(own), dora.projected(own, update.a)
    squared, projected = (term.cpu().double() for term in terms)
    a, b = update.a.double(), update.scale * update.b.double()
    before = squared.sqrt()
    # The update's parts along W and across it. Their angle keeps its digits when it is tiny,
    # where a cosine would round to 1.
    along = torch.where(before > 0, (projected * b).sum(1) / before, 0)
    across = (((b @ (a @ a.T)) * b).sum(1) - along.square()).clamp(min=0).sqrt()
    angle = torch.where(before > 0, torch.atan2(across, before + along), 0)
    return before, torch.hypot(across, before + along), 2 * (angle / 2).sin().square()


def _fit(log_norms: list[Tensor]) -> MagnitudeFit | None:
    """`log_norms`: for each module, log ||W|| and log m as [2, out]."""
    if not any(pair.numel() for pair in log_norms):
        return None
    ratio = float(torch.cat([after - before for before, after in log_norms]).median().exp())
    centred = torch.cat([pair - pair.mean(1, keepdim=True) for pair in log_norms], 1)
    found = float(centred.corrcoef()[0, 1])
    correlation = found if math.isfinite(found) else None
    is_related = correlation is None or correlation >= LEAST_CORRELATION
    is_near = 1 / GREATEST_RATIO <= ratio <= GREATEST_RATIO
    return MagnitudeFit(is_related and is_near, correlation, ratio)


def _pearson(xs: list[float], ys: list[float]) -> float | None:
    return statistics.correlation(xs, ys) if min(len(set(xs)), len(set(ys))) > 1 else None
