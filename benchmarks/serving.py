"""Tokens/s and latency over HTTP, beside transformers, PEFT and other servers, in one run.

    python -m benchmarks.serving [--peer NAME=URL ...]

A peer speaks OpenAI's completions API. It serves the base under the model's name, and the LoRA
adapters that `--write-peer-adapters DIR` writes under their folders' names.
"""

import argparse
import tempfile
from functools import cache
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks import baselines
from benchmarks.adapters import random_tensors, write_adapters
from benchmarks.load import completion, drive, percentile, prompts, zipf
from doraserve.cli.table import print_table
from tests.models import SMOLLM
from tests.servers import Server

NAMES = [f"a{number}" for number in range(32)]
# For each: the clients, and the adapter of each request.
WORKLOADS = {
    "1,none": (1, [None] * 4),
    "32,none": (32, [None] * 32),
    "1,1": (1, NAMES[:1] * 4),
    "1,merged": (1, ["merged"] * 4),
    "32,1": (32, NAMES[:1] * 32),
    "8,8": (8, NAMES[:8] * 2),
    "32,32": (32, NAMES),
    "32,zipf": (32, zipf(NAMES, 32)),
}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--baseline-dtype", nargs="*", help="default: --dtype; none: leave out")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=URL")
    parser.add_argument("--write-peer-adapters", type=Path, metavar="DIR")
    return parser.parse_args()


def measure(url, workload, given):
    clients, adapters = WORKLOADS[workload]

    def calls(adapters, length, tokens):
        pairs = zip(prompts(len(adapters), length), adapters, strict=True)
        return [completion(prompt, adapter or given.model, tokens) for prompt, adapter in pairs]

    drive(url, calls(set(adapters), 2, 2), clients)
    return drive(url, calls(adapters, given.prompt_tokens, given.output_tokens), clients)


def main():
    given = arguments()

    def base(dtype):
        return AutoModelForCausalLM.from_pretrained(given.model, dtype=getattr(torch, dtype))

    if given.write_peer_adapters:
        tensors = random_tensors(base("float32"), given.rank, dora=False)
        return write_adapters(given.write_peer_adapters, NAMES, tensors)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "adapters")
        write_adapters(root, [*NAMES, "merged"], random_tensors(base("float32"), given.rank))
        flags = ["--adapter-dir", root, "--merge", "merged", "--dtype", given.dtype]
        with Server(given.model, Path(scratch), *flags, "--device", given.device) as server:
            ours = {name: measure(server.url, name, given) for name in given.workloads}

        @cache
        def in_process(dtype, batch, adapted):
            model = base(dtype).to(given.device)
            model = baselines.with_adapter(model, root / NAMES[0]) if adapted else model
            return baselines.static_rate(model, batch, given.prompt_tokens, given.output_tokens)

        rows = []
        for name, result in ours.items():
            clients, adapters = WORKLOADS[name]
            others = {}
            for peer, url in (text.split("=", 1) for text in given.peer):
                if "merged" not in adapters:
                    others[peer] = measure(url, name, given)
            for dtype in [given.dtype] if given.baseline_dtype is None else given.baseline_dtype:
                if adapters[0] is None or name == "32,32":
                    others[f"transformers {dtype}, no adapter"] = in_process(dtype, clients, False)
                if adapters[0] in NAMES:  # PEFT cannot mix DoRAs, so they go one at a time.
                    batch = clients if len(set(adapters)) == 1 else 1
                    others[f"PEFT {dtype}"] = in_process(dtype, batch, True)
            for system, found in {"doraserve": result, **others}.items():
                rows.append([name, system, *cells(found, result.rate)])
    header = [
        "clients,adapters",
        "system",
        "tokens/s",
        "our lead",
        "first token ms",
        "gap ms",
        "p99",
    ]
    return print_table(header, rows)


def cells(found, ours):
    rate, latencies = found, [None] * 3
    if not isinstance(found, float):
        shares = (found.first_tokens, 0.5), (found.gaps, 0.5), (found.gaps, 0.99)
        rate, latencies = found.rate, [f"{1000 * percentile(*each):.1f}" for each in shares]
    return [f"{rate:.1f}", f"{ours / rate:.2f}x", *latencies]


if __name__ == "__main__":
    main()
