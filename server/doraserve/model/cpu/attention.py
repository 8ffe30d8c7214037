"""Rotary with the KV write, and paged attention. `Kernels` has their definitions.

A page holds PANEL positions. Its keys are stored transposed, [head_dim, PANEL], which makes them
one panel for the tile product; its values are [PANEL, head_dim]. For a product of pairs, each two
neighbouring rows of both are interleaved, and `per`, the values in each element, is 2.
"""

from functools import cache

import numpy as np
import torch

from dora_adapters.cpu.primitives import (
    LOWEST,
    ONE,
    ZERO,
    Bytes,
    Float,
    Floats,
    Words,
    as_bytes,
    as_floats,
    call_packed,
    ceil_div,
    exp,
    from_bits,
    inlined,
    largest,
    narrow,
    prefetch,
    stack_floats,
    store_as,
)
from dora_adapters.cpu.tape import Kernel
from dora_adapters.cpu.tile import LANES, PANEL, ROWS, stream
from doraserve.model.batch import QUERY_TILE_WORDS
from doraserve.model.cpu.pointwise import TASK_ROWS, task_rows

# A task is up to TILE_QUERIES queries of one key head. They share each block of positions while
# it is in the processor's cache, and softmax is carried from block to block.
TILE_QUERIES, BLOCK = 96, 256
# LLVM takes this many floats a turn in a loop, and what remains of them far more slowly.
STRIDE = 4 * LANES
TWO = np.float32(2)


@cache
def rotate_and_store(dtype: torch.dtype, per: int) -> Kernel:
    size, is_brain = dtype.itemsize, dtype == torch.bfloat16

    def kernel(
        task: int,
        rows: int,
        qkv: Floats,
        heads: int,
        kv_heads: int,
        dim: int,
        cos: Floats,
        sin: Floats,
        turning: int,
        slots: Words,
        keys: Bytes,
        values: Bytes,
    ) -> int:
        half, pairs = turning // 2, stack_floats(dim)
        for row in task_rows(task, rows):
            q = qkv + row * (heads + 2 * kv_heads) * dim
            c, s = cos + row * turning, sin + row * turning
            for head in range(heads + kv_heads):
                first, second = q + head * dim, q + head * dim + half
                for i in range(half):
                    x, y = first[i], second[i]
                    first[i], second[i] = x * c[i] - y * s[i], y * c[i] + x * s[i]
            page, offset = slots[row] // PANEL, slots[row] % PANEL
            for head in range(kv_heads):
                k, v = q + (heads + head) * dim, q + (heads + kv_heads + head) * dim
                start = (page * kv_heads + head) * PANEL * dim
                first_value = start + offset // per * per * dim + offset % per
                for i in range(dim):
                    store_as(values, first_value + i * per, v[i], size, is_brain)
                if per == 1:
                    for i in range(dim):
                        store_as(keys, start + i * PANEL + offset, k[i], size, is_brain)
                    continue
                narrow(k, as_bytes(pairs), dim)
                for i in range(dim // 2):
                    as_floats(keys)[start // 2 + i * PANEL + offset] = pairs[i]
                # Half a pair is read whole, and its unwritten half may hold a NaN.
                if offset % 2 == 0 and (row + 1 == rows or slots[row + 1] != slots[row] + 1):
                    for i in range(dim):
                        store_as(values, first_value + 2 * i + 1, ZERO, size, is_brain)
        return ceil_div(rows, TASK_ROWS)

    return Kernel(kernel, f"{dtype}_{per}")


@inlined
def _to_weights(
    scores: Floats,
    count: int,
    low: int,
    high: int,
    cap: Float,
    state: Floats,
    sums: Floats,
    dim: int,
) -> None:
    """Turn one query's scores into softmax numerators, with zeros outside `low` to `high`.

    `state` is its largest score and its denominator so far; `sums`, its weighted values.
    """
    seen, visible = scores + low, high - low
    if cap > ZERO:
        for i in range(visible):
            seen[i] = cap - TWO * cap / (ONE + exp(TWO * seen[i] / cap))
    whole = ceil_div(visible, STRIDE) * STRIDE  # The scratch has room for this.
    for i in range(whole):
        seen[i] = seen[i] if np.int32(i) < np.int32(visible) else LOWEST
    peak, total = max(state[0], largest(seen, whole)), ZERO
    for i in range(whole):
        seen[i] = exp(seen[i] - peak)
        total += seen[i]
    for i in range(low):
        scores[i] = ZERO
    for i in range(low + whole, count):
        scores[i] = ZERO
    fade = exp(state[0] - peak)
    state[0], state[1] = peak, state[1] * fade + total
    for i in range(dim):
        sums[i] *= fade


@inlined
def _tile_of(task: int, tiles: Words, kv_heads: int) -> tuple[Words, int]:
    return tiles + 1 + task // kv_heads * QUERY_TILE_WORDS, task % kv_heads


@Kernel
def attend(
    task: int,
    rows: int,
    product: int,
    size: int,
    per: int,
    qkv: Floats,
    out: Floats,
    heads: int,
    kv_heads: int,
    dim: int,
    tiles: Words,
    all_pages: Words,
    keys: Bytes,
    values: Bytes,
    scale: int,
    window: int,
    soft_cap: int,
) -> int:
    tasks = tiles[0] * kv_heads
    if task >= tasks:
        return tasks
    tile, kv_head = _tile_of(task, tiles, kv_heads)
    next_tile, next_head = _tile_of(min(task + 1, tasks - 1), tiles, kv_heads)
    first_row, position, pages = tile[0], tile[2], all_pages + tile[3]
    group, padded, stride = heads // kv_heads, ceil_div(dim, PANEL) * PANEL, BLOCK + STRIDE
    queries, end, reach = tile[1] * group, position + tile[1], window if window else 1 << 40
    head_bytes = PANEL * dim * size
    page_bytes = kv_heads * head_bytes
    next_keys = keys + next_head * head_bytes
    keys, values = keys + kv_head * head_bytes, values + kv_head * head_bytes

    q, sums = stack_floats(queries * dim), stack_floats(queries * padded)
    state, scores = stack_floats(queries * 2), stack_floats(ROWS * stride)
    depth, line = dim // per, PANEL * size * per
    for query in range(queries):
        row, head = first_row + query // group, kv_head * group + query % group
        source = qkv + (row * (heads + 2 * kv_heads) + head) * dim
        for i in range(dim):
            q[query * dim + i] = source[i] * from_bits(scale)
        if per == 2:
            narrow(q + query * dim, as_bytes(q + query * dim), dim)
        for i in range(padded):
            sums[query * padded + i] = ZERO
        state[2 * query], state[2 * query + 1] = LOWEST, ZERO

    for start in range(max(0, position + 1 - reach) // BLOCK * BLOCK, end, BLOCK):
        block = pages + start // PANEL
        # Scoring fetches this block's values, and weighing the keys of the next block or task.
        # Each is asked for twice, as the processor drops prefetches that come this fast.
        later_keys, later, last = keys, block + BLOCK // PANEL, (end - 1 - start - BLOCK) // PANEL
        if last < 0:
            later_keys, later, last = next_keys, all_pages + next_tile[3], next_tile[2] // PANEL
        for top in range(0, queries, ROWS):
            count = min(ROWS, queries - top)
            length = min(BLOCK, position + (top + count - 1) // group + 1 - start)
            if length <= 0:
                continue
            for page in range(ceil_div(length, PANEL)):
                at = block[page] * page_bytes
                prefetch(values + at, 0 if top else head_bytes)
                operands = (1, count, depth, q + top * dim, dim, keys + at, line)
                result = (scores + page * PANEL, stride, 0, 0, 0)
                call_packed(product, *(operands + result + stream(values + at, line)))
            for r in range(count):
                query = top + r
                after = position + query // group + 1 - start
                low, high = min(max(after - reach, 0), length), min(max(after, 0), length)
                own = (state + 2 * query, sums + query * padded, dim)
                _to_weights(
                    scores + r * stride, length + length % per, low, high, from_bits(soft_cap), *own
                )
                if per == 2:
                    narrow(
                        scores + r * stride,
                        as_bytes(scores + r * stride),
                        ceil_div(length, PANEL) * PANEL,
                    )
            for page in range(ceil_div(length, PANEL)):
                steps = ceil_div(min(PANEL, length - page * PANEL), per)
                coming = later_keys + later[min(page, last)] * page_bytes
                prefetch(coming, 0 if top else head_bytes)
                for column in range(0, dim, PANEL):
                    panel = values + block[page] * page_bytes + column * size * per
                    total = sums + top * padded + column
                    ahead = coming + column * PANEL * size
                    weighing = (
                        1,
                        count,
                        steps,
                        scores + page * PANEL // per,
                        stride,
                        panel,
                        dim * size * per,
                    )
                    summing = (total, padded, total, padded, 0)
                    call_packed(product, *(weighing + summing + stream(ahead, line)))

    for query in range(queries):
        row, head = first_row + query // group, kv_head * group + query % group
        target, inverse = out + (row * heads + head) * dim, ONE / state[2 * query + 1]
        for i in range(dim):
            target[i] = sums[query * padded + i] * inverse
    return tasks
