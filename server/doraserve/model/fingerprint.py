"""Tells base models apart by their weights, whatever type they are served in."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch
from torch import nn

Fingerprint: TypeAlias = Mapping[str, Sequence[float]]
SAMPLES = 8
# Rounding to bfloat16 moves a value by up to 2^-8 of itself, and float16 loses tiny ones.
RELATIVE, ABSOLUTE = 2**-7, 1e-6


def fingerprint(model: nn.Module) -> Fingerprint:
    """A few values, spread over each parameter. Quantised parameters are left out."""
    samples = {}
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and type(parameter) is nn.Parameter:
            places = torch.arange(1, SAMPLES + 1) * 2654435761 % parameter.numel()
            samples[name] = parameter.data.take(places.to(parameter.device)).float().tolist()
    return samples


def same_weights(one: Fingerprint, other: Fingerprint) -> bool:
    shared = one.keys() & other.keys()
    return bool(shared) and all(
        abs(a - b) <= RELATIVE * abs(a) + ABSOLUTE
        for name in shared
        for a, b in zip(one[name], other[name], strict=True)
    )
