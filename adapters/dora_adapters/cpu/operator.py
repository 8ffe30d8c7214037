"""The batched operator on the CPU. Activations are float32, whatever the weights are stored in.

A matrix [out, in] is stored as panels of PANEL outputs, each [in, PANEL], so that a product
reads it from start to end. The last panel is narrower if it has to be: nothing is padded.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from dora_adapters.cpu.arena import Arena
from dora_adapters.cpu.primitives import (
    ZERO,
    Bytes,
    Floats,
    Words,
    address,
    as_bytes,
    as_floats,
    as_words,
    call,
    ceil_div,
    from_bits,
    inlined,
    stack_floats,
)
from dora_adapters.cpu.tape import Kernel, output
from dora_adapters.cpu.tile import PANEL, ROWS, tile_product
from dora_adapters.dora import Update
from dora_adapters.operator import TILE_WORDS, AdapterRows, Operator, Projection
from dora_adapters.packed import ENTRY_WORDS, OVERREAD

# A task of the base product: BLOCK_ROWS rows of x, DEPTH_BLOCK inputs at a time, which stay in the
# L2 cache, times about TASK_BYTES of panels.
BLOCK_ROWS, DEPTH_BLOCK, TASK_BYTES = 8 * ROWS, 2048, 64 * 1024
EXPAND_COLUMNS = 512
PREFETCH_BYTES = 2048


class CpuOperator(Operator):
    tile_rows = 4 * ROWS

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.activation_dtype = torch.float32
        self._arena = Arena()

    def product(self, x: Tensor, projection: Projection) -> Tensor:
        return _product(x, projection, 0, projection.out_features, projection.bias)

    def adapt(self, y: Tensor, x: Tensor, projection: Projection, rows: AdapterRows) -> None:
        _adapt(
            len(x),
            *(tile_product(self.dtype).address, self.dtype.itemsize, rows.tiles),
            *(x, projection.in_features, y, projection.bias),
            *(projection.first_site, len(projection.bounds) - 1, _words(projection.bounds)),
        )

    def stack(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor | None], first_site: int
    ) -> Projection:
        projection = super().stack(weights, biases, first_site)
        return replace(projection, weight=self._arena.copy(projection.weight))

    def pack_weight(self, weight: Tensor) -> Tensor:
        weight = weight.to(self.dtype).contiguous()
        # Most float32 models are bfloat16 checkpoints widened. Keeping those narrow changes no
        # bit of any result, and halves the bytes that a step reads.
        if self.dtype == torch.float32 and not (weight.view(torch.int16)[:, ::2]).any():
            weight = weight.bfloat16()
        return _to_panels(weight, spare=OVERREAD)

    def dense(self, projection: Projection, columns: slice) -> Tensor:
        first, last, wanted = _whole_panels(projection, columns)
        depth = projection.in_features
        return _from_panels(projection.weight[first * depth : last * depth], depth)[wanted]

    def project(self, a: Tensor, projection: Projection, columns: slice) -> Tensor:
        first, last, wanted = _whole_panels(projection, columns)
        return _product(a.contiguous(), projection, first, last, None)[:, wanted].T

    def pack_update(self, update: Update) -> Update:
        a, b = (_to_panels(m.to(self.dtype)).view(m.shape) for m in (update.a, update.b))
        return replace(update, a=a, b=b)

    def _unpack_matrices(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return _from_panels(a.flatten(), a.shape[1]), _from_panels(b.flatten(), b.shape[1])


def _product(
    x: Tensor, projection: Projection, first: int, last: int, bias: Tensor | None
) -> Tensor:
    weight, depth = projection.weight, projection.in_features
    size, y = weight.element_size(), output(len(x), last - first)
    panels = weight.data_ptr() + first * depth * size
    code = tile_product(weight.dtype).address
    _multiply(len(x), code, size, x, depth, panels, bias, y, last - first)
    return y


def _to_panels(matrix: Tensor, spare: int = 0) -> Tensor:
    width, depth = matrix.shape
    whole = width - width % PANEL
    flat = matrix.new_empty(width * depth + spare)
    panels = matrix[:whole].unflatten(0, (whole // PANEL, PANEL))
    flat[: whole * depth].view(whole // PANEL, depth, PANEL).copy_(panels.mT)
    flat[whole * depth : width * depth].view(depth, width - whole).copy_(matrix[whole:].T)
    flat[width * depth :] = 0
    return flat


def _from_panels(flat: Tensor, depth: int) -> Tensor:
    width = len(flat) // depth
    whole = width - width % PANEL
    panels = flat[: whole * depth].view(whole // PANEL, depth, PANEL).mT.flatten(0, 1)
    return torch.cat([panels, flat[whole * depth :].view(depth, width - whole).T])


def _whole_panels(projection: Projection, columns: slice) -> tuple[int, int, slice]:
    """The first and last column of the panels around `columns`, and where those lie in them."""
    first = columns.start - columns.start % PANEL
    last = min(columns.stop + -columns.stop % PANEL, projection.out_features)
    return first, last, slice(columns.start - first, columns.stop - first)


@cache
def _words(values: tuple[int, ...]) -> Tensor:
    return torch.tensor(values)


@Kernel
def _multiply(
    task: int,
    rows: int,
    product: int,
    size: int,
    x: Floats,
    depth: int,
    weight: Bytes,
    bias: Floats,
    y: Floats,
    width: int,
) -> int:
    """y = x W^T + bias."""
    span = max(TASK_BYTES // (depth * size * PANEL), 2) * PANEL
    spans, blocks = ceil_div(width, span), ceil_div(rows, BLOCK_ROWS)
    if task >= spans * blocks:
        return spans * blocks
    block, first = task // spans, task % spans * span
    top = rows * block // blocks
    height = rows * (block + 1) // blocks - top
    groups = ceil_div(height, ROWS)
    edge = stack_floats(ROWS * PANEL)
    for k in range(0, depth, DEPTH_BLOCK):
        steps = min(DEPTH_BLOCK, depth - k)
        for column in range(first, min(first + span, width), PANEL):
            columns = min(PANEL, width - column)
            stride = columns * size
            panel = weight + column * depth * size + k * stride
            # While the row groups work on this panel, each fetches its share of the next.
            share = ceil_div(stride, groups)
            following = panel + (PREFETCH_BYTES if groups == 1 else depth * stride)
            for group in range(groups):
                row = top + height * group // groups
                count = top + height * (group + 1) // groups - row
                out, ahead = y + row * width + column, following + group * steps * share
                addend, addend_stride = (out, width) if k else (bias + column, 0)
                if not k and not address(bias):
                    addend = bias
                operands = (count, steps, x + row * depth + k, depth, panel, stride)
                if columns == PANEL:
                    result = (out, width, addend, addend_stride, ahead, share, 0, 0)
                    call(product, *(operands + result))
                    continue
                call(product, *(operands + (edge, PANEL, 0, 0, ahead, share, 0, 0)))  # noqa: RUF005
                for r in range(count):
                    for c in range(columns):
                        extra = addend[r * addend_stride + c] if address(addend) else ZERO
                        out[r * width + c] = edge[r * PANEL + c] + extra
    return spans * blocks


@inlined
def _panels_product(
    product: int,
    size: int,
    rows: int,
    x: Floats,
    x_stride: int,
    depth: int,
    panels: Bytes,
    width: int,
    out: Floats,
    out_stride: int,
) -> None:
    """out = x M^T for at most ROWS rows. `out` has room for whole panels."""
    for column in range(0, width, PANEL):
        panel, stride = panels + column * depth * size, min(PANEL, width - column) * size
        operands = (rows, depth, x, x_stride, panel, stride)
        result = (out + column, out_stride, 0, 0, panel + PREFETCH_BYTES, stride, 0, 0)
        call(product, *(operands + result))


@Kernel
def _adapt(
    task: int,
    rows: int,
    product: int,
    size: int,
    tiles: Words,
    x: Floats,
    depth: int,
    y: Floats,
    bias: Floats,
    first_site: int,
    sites: int,
    bounds: Words,
) -> int:
    """y = g * (y - bias + sB(Ax)) + bias'. A task is one tile of rows at one site."""
    tasks = tiles[0] * sites
    if task >= tasks:
        return tasks
    tile, part = tiles + 1 + task // sites * TILE_WORDS, task % sites
    adapter, top, bottom = as_bytes(tile[0]), tile[1], tile[1] + tile[2]
    entry = as_words(adapter) + (first_site + part) * ENTRY_WORDS
    rank, scale, a, b = entry[0], from_bits(entry[1]), adapter + entry[2], adapter + entry[3]
    if not rank:
        return tasks
    left, width, y_stride = bounds[part], bounds[part + 1] - bounds[part], bounds[sites]
    padded = ceil_div(rank, PANEL) * PANEL
    low, update = stack_floats(ROWS * padded), stack_floats(ROWS * EXPAND_COLUMNS)
    for row in range(top, bottom, ROWS):
        count = min(ROWS, bottom - row)
        _panels_product(product, size, count, x + row * depth, depth, depth, a, rank, low, padded)
        for column in range(0, width, EXPAND_COLUMNS):
            columns, panels = min(EXPAND_COLUMNS, width - column), b + column * rank * size
            _panels_product(
                product, size, count, low, padded, rank, panels, columns, update, EXPAND_COLUMNS
            )
            gain, old_bias = as_floats(adapter + entry[4]) + column, bias + left + column
            new_bias = as_floats(adapter + entry[5]) + column if entry[5] else old_bias
            for r in range(count):
                out, delta = y + (row + r) * y_stride + left + column, update + r * EXPAND_COLUMNS
                if address(bias):
                    for c in range(columns):
                        out[c] -= old_bias[c]
                if entry[4]:
                    for c in range(columns):
                        out[c] = gain[c] * (out[c] + scale * delta[c])
                else:
                    for c in range(columns):
                        out[c] += scale * delta[c]
                if address(bias) or entry[5]:
                    for c in range(columns):
                        out[c] += new_bias[c]
    return tasks
