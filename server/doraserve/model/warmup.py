"""Runs the largest step there can be, to compile its kernels and measure what memory is left."""

from array import array

import torch

from doraserve.model import host
from doraserve.model.job import Job, Sampling
from doraserve.model.memory import Usage
from doraserve.model.runner import Runner
from doraserve.model.variants import Variants
from doraserve.model.weights import Variant
from doraserve.scheduling.scheduler import Chunk
from doraserve.sizes import GiB, MiB

# What the allocator does not see: the CUDA context, loaded kernels and graphs.
GPU_OVERHEAD, CPU_OVERHEAD = int(1.5 * GiB), 128 * MiB
COSTLIEST = Sampling(temperature=1, top_p=0.9, logit_bias={0: 1}, top_logprobs=20)


def measure(runner: Runner, probe: Variant, max_length: int) -> Usage:
    model, limits = runner.model, runner.model.batch.limits
    merged_copy = Variants(model).merged_bytes()
    context = -(-max_length // model.kernels.page_size) * model.page_bytes
    # Loads and merges hold a layer in float32, twice over, and again in the serving type.
    scratch = 12 * max(p.in_features * p.out_features for p in model.projections[1:])
    scratch += limits.sequences * model.state_bytes
    if model.device.type == "cpu":
        # A step takes little here but its logits, and running the largest one would take seconds.
        logits = (limits.sequences + limits.scores) * model.layout.vocab_size * 4
        taken = host.memory_in_use() + 2 * logits + scratch + CPU_OVERHEAD
        return Usage(host.memory_limit(), taken, None, merged_copy, context)

    model.allocate_cache(1)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(model.device)
    runner.launch(largest_step(runner, probe, max_length)).results()
    peak = torch.cuda.max_memory_reserved(model.device)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(model.device)
    others = max(0, total - free - torch.cuda.memory_reserved(model.device) - GPU_OVERHEAD)
    taken = peak + scratch + GPU_OVERHEAD
    return Usage(total, taken, host.memory_limit(), merged_copy, context, others)


def largest_step(runner: Runner, probe: Variant, max_length: int) -> list[Chunk[Job]]:
    """All the tokens, sequences and logits that a step may hold, with one at the context's end."""
    limits, chunks = runner.model.batch.limits, list[Chunk[Job]]()
    tokens_left, scores_left = limits.tokens, limits.scores
    for left in range(limits.sequences, 0, -1):
        count = min(tokens_left - left + 1, max_length)
        count = count if chunks else min(count, 64)
        # A recurrent layer cannot start in the middle.
        stop = count if chunks or runner.model.state_bytes else max_length
        pages = array("q", [0] * -(-stop // runner.model.kernels.page_size))
        job = Job(tokens=[0] * stop, max_tokens=1, variant=probe, sampling=COSTLIEST, pages=pages)
        scores = range(stop - count, stop - count + min(count - 1, scores_left))
        chunks.append(Chunk(job, stop - count, stop, scores, draw=0))
        tokens_left, scores_left = tokens_left - count, scores_left - len(scores)
    return chunks
