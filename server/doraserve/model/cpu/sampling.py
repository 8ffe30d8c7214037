"""Choosing and scoring tokens, without a sort. `Kernels` has the definitions."""

import numpy as np

from dora_adapters.cpu.primitives import (
    ONE,
    RUN,
    ZERO,
    Bytes,
    Float,
    Floats,
    Words,
    address,
    ceil_div,
    exp,
    from_bits,
    inlined,
    largest,
    select_run,
    to_bits,
)
from dora_adapters.cpu.tape import Kernel

SETTINGS = 5
STRETCH = 256  # Searches skip this many tokens at a time, with vector instructions.


@inlined
def _mass(weights: Floats, count: int, floor: Float, as_count: bool) -> Float:
    """The sum, or the number, of the weights that reach `floor`."""
    total = ZERO
    for i in range(count):
        total += (ONE if as_count else weights[i]) if weights[i] >= floor else ZERO
    return total


@inlined
def _highest_floor(weights: Floats, count: int, low: Float, needed: Float, as_count: bool) -> Float:
    """The highest floor, from `low` to 1, at which `_mass` is still `needed`.

    Positive floats are ordered as their bits are, so bisecting the bits is exact.
    """
    good, bad = np.int64(to_bits(low)), np.int64(to_bits(ONE)) + 1
    while bad - good > 1:
        middle = (good + bad) // 2
        if _mass(weights, count, from_bits(middle), as_count) >= needed:
            good = middle
        else:
            bad = middle
    return from_bits(good)


@inlined
def _draw(weights: Floats, count: int, floor: Float, uniform: Float) -> int:
    """The token at which the running sum passes `uniform` times the total, or -1 if none does."""
    left = uniform * _mass(weights, count, floor, False)
    for start in range(0, count, STRETCH):
        stop = min(start + STRETCH, count)
        stretch = _mass(weights + start, stop - start, floor, False)
        if stretch <= left:
            left -= stretch
            continue
        for token in range(start, stop):
            if weights[token] >= floor and weights[token] > ZERO:
                left -= weights[token]
                if left < ZERO:
                    return token
    return -1


@inlined
def _first(values: Floats, count: int, peak: Float) -> int:
    for start in range(0, count, STRETCH):
        stop = min(start + STRETCH, count)
        if largest(values + start, stop - start) >= peak:
            for token in range(start, stop):
                if values[token] >= peak:
                    return token
    return 0


@Kernel
def keep_allowed(row: int, rows: int, logits: Floats, count: int, masks: Bytes, out: Floats) -> int:
    if row >= rows:
        return rows
    values, mask, kept = logits + row * count, masks + row * ceil_div(count, 8), out + row * count
    whole = count - count % RUN
    for i in range(0, whole, RUN):
        select_run(mask + i // 8, values + i, kept + i)
    for i in range(whole, count):
        kept[i] = values[i] if mask[i // 8] >> i % 8 & 1 else -np.inf
    return rows


@Kernel
def pick(
    row: int,
    rows: int,
    logits: Floats,
    count: int,
    settings: Floats,
    scratch: Floats,
    tokens: Words,
) -> int:
    if row >= rows:
        return rows
    values, own, weights = logits + row * count, settings + row * SETTINGS, scratch + row * count
    peak, token = largest(values, count), -1
    if address(settings) and own[0] > ZERO:
        inverse, top_k, top_p, min_p, uniform = ONE / own[0], own[1], own[2], own[3], own[4]
        for i in range(count):
            weights[i] = exp((values[i] - peak) * inverse)
        floor = _highest_floor(weights, count, ZERO, top_k, True) if top_k < count else ZERO
        if top_p < ONE:
            needed = top_p * _mass(weights, count, floor, False)
            floor = _highest_floor(weights, count, floor, needed, False)
        token = _draw(weights, count, max(floor, min_p), uniform)
    tokens[row] = token if token >= 0 else _first(values, count, peak)
    return rows


@Kernel
def log_probability(
    row: int, rows: int, logits: Floats, count: int, tokens: Words, out: Floats
) -> int:
    if row >= rows:
        return rows
    values = logits + row * count
    peak, total = largest(values, count), ZERO
    for i in range(count):
        total += exp(values[i] - peak)
    out[row] = values[tokens[row]] - peak - np.log(total)
    return rows
