"""Each kernel against its torch definition in float32. pytest and the GPU check both run these."""

import random
from array import array
from dataclasses import replace
from functools import partial

import torch

from dora_adapters.dora import Update
from dora_adapters.operator import Operator, Segment
from dora_adapters.packed import PackedAdapter
from doraserve.model.batch import Batch
from doraserve.model.job import Job
from doraserve.model.kernels import AttentionLayer, Kernels, Norm
from doraserve.model.weights import Variant, Weights
from doraserve.scheduling.scheduler import Chunk, Limits


def make_kernels(name, device, dtype):
    if name == "triton":
        from doraserve.model.gpu.kernels import TritonKernels

        return TritonKernels(torch.device(device), dtype)
    from doraserve.model.cpu.kernels import CpuKernels

    return CpuKernels(dtype)


def compare(kernels, run):
    """`run(kernels, random)` gives tensors. Its inputs are exact in the kernels' type."""
    definition = Kernels(Operator(torch.device("cpu"), torch.float32))
    results = []
    for each in (kernels, definition):
        generator = torch.Generator().manual_seed(0)

        def normal(*shape, scale=1.0, host=False, each=each, generator=generator):
            values = (scale * torch.randn(shape, generator=generator)).to(kernels.dtype).float()
            return values if host else values.to(each.device, each.operator.activation_dtype)

        results.append(run(each, normal))
    # Outputs are rounded to the kernels' type, and so is at most one value on the way to them.
    tolerance = max(2 * torch.finfo(kernels.dtype).eps, 1e-5)
    for found, expected in zip(*results, strict=True):
        atol = tolerance * float(expected.abs().max())
        torch.testing.assert_close(found.cpu().float(), expected, atol=atol, rtol=0)


# Runs of rows: (index of the adapter or None, rows).
MIXES = {
    "one row": [(0, 1)],
    "identical": [(1, 37)],
    "distinct": [(index, 1) for index in range(6)],
    "skewed": [(None, 3), (2, 53), (5, 1), (None, 1), (3, 2), (2, 1)],
    "prefill": [(None, 250), (4, 19)],
    "empty": [(None, 5)],
}
RANKS = (16, 1, 7, 512, 33, 80)


def check_linear(kernels, mix, depth, widths, has_bias):
    def run(each, normal):
        operator = each.operator
        weights = [normal(width, depth, scale=depth**-0.5) for width in widths]
        biases = [normal(width) if has_bias else None for width in widths]
        projection = operator.stack(weights, biases, first_site=2)
        adapters = {}
        for index in sorted({index for index, _ in mix} - {None}):
            updates, own_biases = {}, {}
            for site, width in enumerate(widths, 2):
                if (index + site) % 4 == 1 and len(widths) > 1:
                    continue
                rank = max(1, RANKS[index] - site + 2)
                a = normal(rank, depth, scale=depth**-0.5, host=True)
                b = normal(width, rank, scale=rank**-0.5, host=True)
                gain = 1 + normal(width, scale=0.2, host=True) if index % 3 < 2 else None
                updates[site] = operator.pack_update(Update(a, b, 0.7 - index / 3, gain))
                if index == 2:
                    own_biases[site] = normal(width, host=True)
            packed = PackedAdapter.of(5, updates, own_biases)
            adapters[index] = packed.at(packed.buffer.to(each.device))
        segments, row = [], 0
        for index, count in mix:
            if index is not None:
                segments.append(Segment(adapters[index], row, row + count))
            row += count
        return [operator.linear(normal(row, depth), projection, operator.rows(segments))]

    compare(kernels, run)


def check_norms(kernels, rows, width, offset, has_bias=False):
    def run(each, normal):
        norm = Norm(normal(width), 1e-3, offset, normal(width) if has_bias else None)
        residual, heads = normal(rows, width), normal(rows, 4 * width + 3)
        first = each.add_norm(None, residual, norm)
        second = each.add_norm(normal(rows, width), residual, norm, scale=0.3)
        each.norm_columns(heads, 3, 3, norm)
        return first, second, residual, heads

    compare(kernels, run)


def check_activation(kernels, rows, width, activation, is_gated=True):
    def run(each, normal):
        return [each.activate(normal(rows, 2 * width, scale=4), activation, is_gated)]

    compare(kernels, run)


def check_attention(kernels, layer, turning, steps):
    """`steps` gives each sequence's length after each step. The cache starts as NaN."""

    def run(each, normal):
        own, longest = replace(layer), max(steps[-1])
        pages = -(-longest // each.page_size)
        order = random.Random(0).sample(range(pages * len(steps[0])), pages * len(steps[0]))
        shape = (len(order), own.kv_heads, each.page_size, own.head_dim)
        own.keys, own.values = (each.empty_cache(*shape).fill_(torch.nan) for _ in range(2))
        tile = each.query_rows(own.heads // own.kv_heads)
        batch = Batch(each.operator, Limits(sum(steps[-1]), 8), each.page_size, longest, tile)
        variant, done, results = Variant(Weights([]), 1), [0] * len(steps[0]), []
        jobs = [
            Job(
                tokens=[0] * longest,
                max_tokens=1,
                variant=variant,
                pages=array("q", order[i :: len(done)]),
            )
            for i in range(len(done))
        ]
        for lengths in steps:
            spans = zip(jobs, done, lengths, strict=True)
            batch.fill(
                [Chunk(j, a, b, range(0), None) for j, a, b in spans if b > a], variant.weights, {}
            )
            qkv = normal(batch.rows, (own.heads + 2 * own.kv_heads) * own.head_dim)
            tables = (normal(batch.rows, turning // 2, scale=0.6).repeat(1, 2) for _ in range(2))
            each.rotate_and_store(qkv, tuple(tables) if turning else None, own, batch)
            results.append(each.attention(qkv, own, batch))
            done = lengths
        return results

    compare(kernels, run)


SHORT = [(1, 20, 33), (2, 50, 34), (3, 51, 35)]
LONG = [(290,), (300,), (301,)]
CHECKS = {
    **{
        f"linear, {name}": partial(
            check_linear, mix=mix, depth=50, widths=(33, 7, 150), has_bias=True
        )
        for name, mix in MIXES.items()
    },
    "linear, odd": partial(
        check_linear, mix=MIXES["skewed"], depth=33, widths=(17, 40), has_bias=False
    ),
    "linear, deep": partial(
        check_linear, mix=MIXES["identical"], depth=2100, widths=(48,), has_bias=True
    ),
    "linear, wide": partial(
        check_linear, mix=MIXES["skewed"], depth=64, widths=(528, 528), has_bias=False
    ),
    "norms, narrow": partial(check_norms, rows=5, width=12, offset=0.0),
    "norms, wide": partial(check_norms, rows=2, width=1100, offset=1.0),
    "norms, with a bias": partial(check_norms, rows=5, width=100, offset=0.0, has_bias=True),
    "gelu, not gated": partial(
        check_activation, rows=5, width=35, activation="gelu_tanh", is_gated=False
    ),
    "silu": partial(check_activation, rows=5, width=1100, activation="silu"),
    "gelu": partial(check_activation, rows=1, width=7, activation="gelu_tanh"),
    **{
        f"attention, {name}": partial(check_attention, layer=layer, turning=turning, steps=steps)
        for name, layer, turning, steps in [
            ("grouped", AttentionLayer(6, 2, 24, 0.2), 24, SHORT),
            ("not grouped or rotated", AttentionLayer(3, 3, 10, 0.3), 0, SHORT),
            ("odd", AttentionLayer(2, 1, 7, 0.3), 0, SHORT),
            ("window and cap", AttentionLayer(4, 1, 16, 0.4, window=9, soft_cap=1.5), 8, SHORT),
            ("long", AttentionLayer(2, 1, 128, 0.09), 128, LONG),
            ("long with a window", AttentionLayer(2, 1, 16, 0.25, window=270), 16, LONG),
        ]
    },
}
