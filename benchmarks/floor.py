"""The most tokens/s that this CPU's measured arithmetic and memory allow a workload."""

import time
from functools import cache

import torch

from dora_adapters.cpu.operator import CpuOperator


def _best_seconds(work, repeats):
    def once():
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return min(once() for _ in range(repeats))


@cache
def ceilings(dtype):
    """FLOP/s and bytes/s: for each, the better of torch's kernel and ours."""
    operator = CpuOperator(dtype)

    def seconds(rows, width, depth, repeats):
        x, weight = torch.randn(rows, depth), torch.randn(depth, dtype=dtype).repeat(width, 1)
        projection, same = operator.stack([weight], [None], 0), x.to(dtype)
        ways = lambda: operator.product(x, projection), lambda: same @ weight.T
        return min(_best_seconds(way, repeats) for way in ways)

    flops = 2 * 528 * 1024 * 1024 / seconds(528, 1024, 1024, repeats=50)
    return flops, 2**29 * dtype.itemsize / seconds(1, 2**18, 2**11, repeats=5)


def best_rate(model, dtype, workload, adapter_size, length, tokens):
    """If prompts took only their arithmetic, and a step its arithmetic or its reads."""
    flops, bandwidth = ceilings(dtype)
    config, clients = model.config, workload.clients
    head = model.get_output_embeddings().weight.numel()
    layers = model.num_parameters(exclude_embeddings=True)
    layers -= 0 if config.tie_word_embeddings else head
    adapters = set(workload.adapters[:clients]) - {None, "merged"}
    own = adapter_size if adapters else 0
    queries = config.num_hidden_layers * config.hidden_size
    keys = queries // config.num_attention_heads * config.num_key_value_heads
    context = length + tokens / 2
    # Weights that are bfloat16 values are read as such in float32 too.
    read = 2 * (layers + head) + dtype.itemsize * (
        len(adapters) * own + clients * context * 2 * keys
    )
    step = max(
        read / bandwidth, clients * 2 * (layers + head + own + 2 * queries * context) / flops
    )
    prompt = 2 * (length * (layers + own + queries * length) + head) / flops
    return clients * tokens / (clients * prompt + (tokens - 1) * step)
