"""The batched operator on a GPU: cuBLAS for the base product, then a shrink and an expand.

Each launch covers all sites of a projection and all tiles of rows that have an adapter. Programs
find their adapter by address and read its rank from its table, so a launch, and a graph that has
captured one, fits any adapters. Sums are float32 and in a fixed order: there are no atomics.
"""

from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from dora_adapters import config, operator, packed
from dora_adapters.operator import AdapterRows, Operator, Projection

TILE_ROWS = tl.constexpr(Operator.tile_rows)
TILE_WORDS = tl.constexpr(operator.TILE_WORDS)
ENTRY_WORDS = tl.constexpr(packed.ENTRY_WORDS)
MAX_RANK = tl.constexpr(config.MAX_RANK)
BLOCK_RANK, BLOCK_IN, BLOCK_OUT = tl.constexpr(16), tl.constexpr(128), tl.constexpr(128)
RANK_LANES = tl.constexpr(4)  # Programs that share the blocks of a large rank.
# With few rows, the inputs are split over programs, or most of the GPU would stand idle.
FEW_ROWS, SPLITS = 256, 16


class TritonOperator(Operator):
    def adapt(self, y: Tensor, x: Tensor, projection: Projection, rows: AdapterRows) -> None:
        sites, blocks = len(projection.bounds) - 1, triton.cdiv(x.shape[1], BLOCK_IN.value)
        splits = min(SPLITS, blocks) if len(x) <= FEW_ROWS else 1
        low = x.new_empty((len(x), sites, splits, config.MAX_RANK), dtype=torch.float32)
        where = rows.tiles, projection.first_site, sites
        _shrink[rows.capacity, sites, splits * RANK_LANES.value](
            *where, x, projection.in_features, low, SPLITS=splits
        )
        widest = max(stop - start for start, stop in pairwise(projection.bounds))
        _, second, third = (*projection.bounds, projection.out_features)[:3]
        _expand[rows.capacity, sites, triton.cdiv(widest, BLOCK_OUT.value)](
            *where, low, y, second, third, projection.out_features, projection.bias, SPLITS=splits
        )


@triton.jit
def _locate(
    tiles: tl.tensor, first_site: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's adapter, its table's entry, its rows, and which of those are there."""
    tile = tiles + 1 + tl.program_id(0) * TILE_WORDS
    adapter = tl.load(tile)
    entry = adapter.to(tl.pointer_type(tl.int64)) + (first_site + tl.program_id(1)) * ENTRY_WORDS
    offsets = tl.arange(0, TILE_ROWS)
    return adapter, entry, tl.load(tile + 1) + offsets, offsets < tl.load(tile + 2)


@triton.jit
def _array(adapter: tl.tensor, offset: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.multiple_of((adapter + offset).to(tl.pointer_type(dtype)), 16)


@triton.jit
def _vector(
    adapter: tl.tensor, offset: tl.tensor, columns: tl.tensor, width: tl.tensor, default: tl.tensor
) -> tl.tensor:
    """The adapter's float32 vector at `offset`, or `default` if that is 0."""
    inside = columns < tl.where(offset == 0, 0, width)
    return tl.where(inside, tl.load(_array(adapter, offset, tl.float32) + columns, inside), default)


@triton.jit(do_not_specialize=["first_site", "sites"])
def _shrink(
    tiles: tl.tensor,
    first_site: tl.tensor,
    sites: tl.tensor,
    x: tl.tensor,
    depth: tl.tensor,
    low: tl.tensor,
    SPLITS: tl.constexpr,
) -> None:
    """low[row, site, split, :rank] = A x, over this split's share of the inputs."""
    if tl.program_id(0) >= tl.load(tiles):
        return
    adapter, entry, rows, is_row = _locate(tiles, first_site)
    rank = tl.load(entry).to(tl.int32)
    a = _array(adapter, tl.load(entry + 2), x.dtype.element_ty)
    split, lane = tl.program_id(2) % SPLITS, tl.program_id(2) // SPLITS
    out = low + ((rows * sites + tl.program_id(1)) * SPLITS + split) * MAX_RANK
    for first in range(lane * BLOCK_RANK, rank, RANK_LANES * BLOCK_RANK):
        ranks = first + tl.arange(0, BLOCK_RANK)
        total = tl.zeros((TILE_ROWS, BLOCK_RANK), tl.float32)
        for block in range(split, tl.cdiv(depth, BLOCK_IN), SPLITS):
            k = block * BLOCK_IN + tl.arange(0, BLOCK_IN)
            left = tl.load(
                x + rows[:, None] * depth + k[None, :], is_row[:, None] & (k < depth)[None, :], 0.0
            )
            right = tl.load(
                a + ranks[None, :] * depth + k[:, None],
                (ranks < rank)[None, :] & (k < depth)[:, None],
                0.0,
            )
            total = tl.dot(left, right, total, input_precision="ieee")
        tl.store(out[:, None] + ranks[None, :], total, is_row[:, None])


@triton.jit(do_not_specialize=["first_site", "sites"])
def _expand(
    tiles: tl.tensor,
    first_site: tl.tensor,
    sites: tl.tensor,
    low: tl.tensor,
    y: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    stride: tl.tensor,
    bias: tl.tensor,
    SPLITS: tl.constexpr,
) -> None:
    """y = g * (y - bias + s B low) + bias'. The sites start at columns 0, `second` and `third`."""
    if tl.program_id(0) >= tl.load(tiles):
        return
    adapter, entry, rows, is_row = _locate(tiles, first_site)
    site, rank = tl.program_id(1), tl.load(entry).to(tl.int32)
    start = tl.where(site == 0, 0, tl.where(site == 1, second, third))
    width = tl.where(site == 0, second, tl.where(site == 1, third, stride)) - start
    if (rank == 0) | (tl.program_id(2) * BLOCK_OUT >= width):
        return
    columns = tl.program_id(2) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    is_column = columns < width
    b = _array(adapter, tl.load(entry + 3), y.dtype.element_ty)
    partial = low + (rows * sites + site) * SPLITS * MAX_RANK
    total = tl.zeros((TILE_ROWS, BLOCK_OUT), tl.float32)
    for block in range(tl.cdiv(rank, BLOCK_RANK)):
        ranks = block * BLOCK_RANK + tl.arange(0, BLOCK_RANK)
        left = tl.zeros((TILE_ROWS, BLOCK_RANK), tl.float32)
        for split in tl.static_range(SPLITS):
            left += tl.load(
                partial[:, None] + split * MAX_RANK + ranks[None, :], is_row[:, None], 0.0
            )
        right = tl.load(
            b + ranks[:, None] * width + columns[None, :],
            (ranks < rank)[:, None] & is_column[None, :],
            0.0,
        )
        if y.dtype.element_ty == tl.float32:
            total = tl.dot(left, right, total, input_precision="ieee")
        else:  # TF32 has float16's precision and float32's range.
            total = tl.dot(left, right.to(tl.float32), total, input_precision="tf32")

    target = y + rows[:, None] * stride + start + columns[None, :]
    inside = is_row[:, None] & is_column[None, :]
    old_bias = tl.zeros((BLOCK_OUT,), tl.float32)
    if bias is not None:
        old_bias = tl.load(bias + start + columns, is_column, 0.0).to(tl.float32)
    scale = tl.load(entry + 1).to(tl.int32).to(tl.float32, bitcast=True)
    gain = _vector(adapter, tl.load(entry + 4), columns, width, 1.0)
    new_bias = _vector(adapter, tl.load(entry + 5), columns, width, old_bias)
    base = tl.load(target, inside, 0.0).to(tl.float32)
    result = gain[None, :] * (base - old_bias[None, :] + scale * total) + new_bias[None, :]
    tl.store(target, result.to(y.dtype.element_ty), inside)
