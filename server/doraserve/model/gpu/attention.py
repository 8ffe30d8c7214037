"""Paged attention, for decode and chunked prefill alike. `Kernels` has its definition."""

import triton
import triton.language as tl

from doraserve.model import batch

QUERY_TILE_WORDS = tl.constexpr(batch.QUERY_TILE_WORDS)
MAX_SPLITS = tl.constexpr(32)
LOWEST = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["window", "splits"])
def attend(
    qkv: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    splits: tl.tensor,
    SOFT_CAP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:
    """A program is one tile's queries for one key head, over one split of the positions.

    out: [rows, heads, splits, dim]. If there are splits, `log_sums` gets the logarithm of each
    one's softmax denominator, for `combine`.
    """
    if tl.program_id(0) >= tl.load(tiles):
        return
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile, kv_head, split = (
        tiles + 1 + tl.program_id(0) * QUERY_TILE_WORDS,
        tl.program_id(1),
        tl.program_id(2),
    )
    count, first_position = tl.load(tile + 1).to(tl.int32), tl.load(tile + 2).to(tl.int32)
    own_pages = pages + tl.load(tile + 3)
    query, dim = tl.arange(0, QUERIES), tl.arange(0, BLOCK_DIM)
    row, head = tl.load(tile) + query // GROUP, kv_head * GROUP + query % GROUP
    position, is_query = first_position + query // GROUP, query // GROUP < count
    inside = is_query[:, None] & (dim < DIM)[None, :]
    q = tl.load(
        qkv + ((row * (HEADS + 2 * KV_HEADS) + head) * DIM)[:, None] + dim[None, :], inside, 0.0
    )

    low, high = tl.maximum(first_position + 1 - window, 0), first_position + count
    share = tl.cdiv(tl.cdiv(high - low, splits), POSITIONS) * POSITIONS
    low += split * share
    high = tl.minimum(high, low + share)
    peak = tl.full((QUERIES,), LOWEST, tl.float32)
    denominator = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, BLOCK_DIM), tl.float32)
    for start in range(low, high, POSITIONS):
        seen = start + tl.arange(0, POSITIONS)
        page = tl.load(own_pages + seen // PAGE, seen < high, 0)
        at = (((page * KV_HEADS + kv_head) * PAGE + seen % PAGE) * DIM)[:, None] + dim[None, :]
        cached = (seen < high)[:, None] & (dim < DIM)[None, :]
        k, v = tl.load(keys + at, cached, 0.0), tl.load(values + at, cached, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFT_CAP > 0:
            scores = SOFT_CAP * (2 * tl.sigmoid(scores * (2 / SOFT_CAP)) - 1)
        behind = position[:, None] - seen[None, :]
        visible = (behind >= 0) & (behind < window) & (seen < high)[None, :]
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        denominator = denominator * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
        peak = new_peak

    # A split may hold nothing that a query sees. Its peak then gives it no weight.
    denominator = tl.where(denominator == 0, 1.0, denominator)
    index = (row * HEADS + head) * splits + split
    result = (total / denominator[:, None]).to(out.dtype.element_ty)
    tl.store(out + index[:, None] * DIM + dim[None, :], result, inside)
    if log_sums is not None:
        tl.store(log_sums + index, peak + tl.log(denominator), is_query)


@triton.jit(do_not_specialize=["splits"])
def combine(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """One head of one row: the mean of its splits, weighted by their denominators."""
    index, split, dim = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, MAX_SPLITS),
        tl.arange(0, BLOCK_DIM),
    )
    logs = tl.load(log_sums + index * splits + split, split < splits, float("-inf"))
    weights = tl.exp(logs - tl.max(logs, 0))
    inside = (split < splits)[:, None] & (dim < DIM)[None, :]
    values = tl.load(parts + (index * splits + split)[:, None] * DIM + dim[None, :], inside, 0.0)
    result = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + index * DIM + dim, result.to(out.dtype.element_ty), dim < DIM)
