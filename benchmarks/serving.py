"""Tokens/s and latency over HTTP, beside transformers, PEFT and other servers, in one run.

    python -m benchmarks.serving [--peer NAME=URL ...]

A peer speaks OpenAI's completions API. It serves the base under the model's name, and the LoRA
adapters that `--write-peer-adapters DIR` writes under their folders' names. The peer named
llama.cpp is asked for an adapter by its number instead. A `--base-peer` has no adapters.
"""

import argparse
import tempfile
from collections import defaultdict
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks import baselines, floor
from benchmarks.adapters import random_tensors, write_adapters
from benchmarks.chart import save_chart
from benchmarks.load import completion, drive, interleaved, percentile, prompts
from benchmarks.workloads import NAMES, USUAL, WORKLOADS
from doraserve.cli.table import print_table
from tests.models import SMOLLM
from tests.servers import Server

HEADER = ["clients,adapters", "system", "tokens/s", "our lead", "first token ms", "gap ms", "p99"]


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--baseline-dtype", nargs="*", help="default: --dtype; none: leave out")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(USUAL))
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--ranks", type=int, nargs="+", default=[16], help="taken in turn")
    parser.add_argument("--rounds", type=int, default=5, help="at most; the median is reported")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=URL")
    parser.add_argument("--base-peer", action="append", default=[], metavar="NAME=URL")
    parser.add_argument("--write-peer-adapters", type=Path, metavar="DIR")
    parser.add_argument("--chart", type=Path, metavar="FILE")
    return parser.parse_args()


def base(given, dtype):
    return AutoModelForCausalLM.from_pretrained(given.model, dtype=getattr(torch, dtype))


def write_all(root, names, model, ranks, dora):
    """Returns the mean number of values in an adapter's A and B."""
    sizes = []
    for turn, rank in enumerate(ranks):
        tensors = random_tensors(model, rank, dora)
        write_adapters(root, names[turn :: len(ranks)], tensors)
        sizes.append(sum(tensor.numel() for tensor in tensors.values() if tensor.dim() == 2))
    return sum(sizes) / len(sizes)


def measure(system, url, workload, given):
    def call(adapter, length, tokens):
        own = dict(workload.sampling)
        if system == "llama.cpp":
            own["lora"] = [
                {"id": NAMES.index(adapter) if adapter else 0, "scale": int(bool(adapter))}
            ]
        return completion(*prompts(1, length), adapter or given.model, tokens, **own)

    adapters = workload.adapters
    drive(url, [call(adapter, 2, 2) for adapter in set(adapters)], workload.clients)
    lengths = workload.prompts or [given.prompt_tokens] * len(adapters)
    calls = [call(*each, given.output_tokens) for each in zip(adapters, lengths, strict=True)]
    return drive(url, calls, workload.clients, starts=workload.starts)


def main():
    given = arguments()
    model = base(given, "bfloat16")
    if given.write_peer_adapters:
        return write_all(given.write_peer_adapters, NAMES, model, given.ranks, dora=False)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "adapters")
        adapter_size = write_all(root, [*NAMES, "merged"], model, given.ranks, dora=True)
        flags = ["--adapter-dir", root, "--dtype", given.dtype, "--device", given.device]
        flags += ["--kv-cache-memory", "2GiB"] * (given.device == "cpu")  # As the peers are given.
        flags += ["--merge", "merged"] * ("1,merged" in given.workloads)
        with Server(given.model, Path(scratch), *flags) as server:
            results = {
                name: over_http(server.url, WORKLOADS[name], given) for name in given.workloads
            }

        @cache
        def static_rate(dtype, batch, length, adapted):
            model = base(given, dtype).to(given.device)
            model = baselines.with_adapter(model, root / NAMES[0]) if adapted else model
            return baselines.static_rate(model, batch, length, given.output_tokens)

        for name, found in results.items():
            if not (workload := WORKLOADS[name]).is_static:
                continue
            clients, adapters = workload.clients, workload.adapters
            length = workload.prompts[0] if workload.prompts else given.prompt_tokens
            for dtype in [given.dtype] if given.baseline_dtype is None else given.baseline_dtype:
                if adapters[0] is None:
                    found[f"transformers {dtype}"] = static_rate(dtype, clients, length, False)
                if adapters[0] in NAMES:  # PEFT cannot mix DoRAs, so they go one at a time.
                    batch = clients if len(set(adapters)) == 1 else 1
                    found[f"PEFT {dtype}"] = static_rate(dtype, batch, length, True)
            if given.device == "cpu" and hasattr(model.config, "num_key_value_heads"):
                shape = workload, adapter_size, length, given.output_tokens
                found["floor"] = floor.best_rate(model, getattr(torch, given.dtype), *shape)
    return report(results, given)


def over_http(url, workload, given):
    peers = {None: given.peer + given.base_peer, "merged": []}.get(workload.adapters[0], given.peer)
    urls = {"doraserve": url} | dict(text.split("=", 1) for text in peers)
    runs = {system: partial(measure, system, own, workload, given) for system, own in urls.items()}
    if "merged" in workload.adapters:  # Its peer is our own base.
        plain = replace(workload, adapters=[None] * len(workload.adapters))
        runs["doraserve, base"] = partial(measure, "doraserve", url, plain, given)
    return interleaved(runs, given.rounds, seconds=15)


def report(results, given):
    """A result is a `Result`, or a bare rate."""
    rows, rates = [], defaultdict(dict)
    for name, found in results.items():
        for system, result in found.items():
            rate, latencies = result, [None] * 3
            if not isinstance(result, float):
                shares = (result.first_tokens, 0.5), (result.gaps, 0.5), (result.gaps, 0.99)
                rate, latencies = result.rate, [f"{1000 * percentile(*s):.1f}" for s in shares]
            lead = found["doraserve"].rate / rate
            rows.append([name, system, f"{rate:.1f}", f"{lead:.2f}x", *latencies])
            rates[system][name] = rate
    print_table(HEADER, rows)
    if rates.pop("floor", None):
        flops, bandwidth = floor.ceilings(getattr(torch, given.dtype))
        print(f"The floor is from {flops / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s.")
    if given.chart:
        save_chart(rates, given.chart)


if __name__ == "__main__":
    main()
