"""Many adapters: start-up, eviction and loading. `python -m benchmarks.catalog [PART ...]`."""

import statistics
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import psutil
import torch
from transformers import AutoModelForCausalLM

from benchmarks import baselines
from benchmarks.adapters import random_tensors, write_adapters
from benchmarks.load import completion, drive, percentile, prompts, zipf
from tests.models import SMOLLM
from tests.servers import Server


def serve(scratch, *flags):
    return Server(SMOLLM, scratch, "--dtype", "bfloat16", *flags)


def start_and_idle(scratch, names):
    (scratch / "none").mkdir()
    seconds = {"none": [], "adapters": []}
    for turn in range(2):
        for folder, times in seconds.items():
            started = time.perf_counter()
            with serve(scratch, "--adapter-dir", scratch / folder) as server:
                times.append(time.perf_counter() - started)
                if folder == "adapters" and turn:
                    for route in ("/v1/models", "/admin/adapters"):
                        elapsed = server.admin.get(route).raise_for_status().elapsed
                        print(f"GET {route}: {elapsed.total_seconds():.2f} s")
                    idle = psutil.Process(server.process.pid).cpu_percent(interval=10)
    none, many = map(min, seconds.values())
    print(f"start to /ready: {none:.1f} s with no adapters, {many:.1f} s with {len(names)}")
    print(f"idle: {idle:.1f}% of one core")


def eviction(scratch, names):
    traffic, rates = zipf(names[:1000], 160), []
    for room in (1000, 64):
        flags = ["--adapter-dir", scratch / "adapters", "--memory-fraction", 0.9]
        # The host has no room either, so an evicted adapter comes back from disk.
        with serve(
            scratch, *flags, "--adapter-memory", f"{room * 10.4}MB", "--host-adapter-memory", 0
        ) as server:
            drive(server.url, [completion([1], name, 1) for name in set(traffic)], 8)
            before = server.metric("doraserve_adapter_evictions_total", tier="device")
            calls = map(completion, prompts(len(traffic), 32), traffic, [32] * len(traffic))
            result = drive(server.url, calls, 32)
            evictions = server.metric("doraserve_adapter_evictions_total", tier="device") - before
        rates.append(result.rate)
        print(
            f"Zipf, {len(set(traffic))} of 1000 adapters drawn, room for {room}: "
            f"{result.rate:.0f} tokens/s ({result.rate / rates[0]:.0%}), "
            f"{evictions:.0f} evictions, slowest first token {max(result.first_tokens):.1f} s"
        )


def first_use(server, name):
    """How much longer a request takes if its adapter has to be loaded from the folder."""
    body = {"adapter": name, "prompt": [1], "max_tokens": 1}
    first, second = (server.client.post("/generate", json=body).raise_for_status() for _ in "12")
    return (first.elapsed - second.elapsed).total_seconds()


def loading(scratch, names):
    root, unused = scratch / "adapters", iter(names[1:])
    with serve(scratch, "--adapter-dir", root, "--kv-cache-memory", "1GiB") as server:
        loads = [server.load(f"new{n}", root / next(unused)).raise_for_status() for n in range(6)]
        stored = statistics.median(response.elapsed.total_seconds() for response in loads)
        ours = statistics.median(first_use(server, next(unused)) for _ in range(6))
        done = count()

        async def keep_loading(session):
            for name in unused:
                options = {"json": {"source": str(root / name)}, "raise_for_status": True}
                headers = {"Authorization": server.admin.headers["Authorization"]}
                await session.put("/admin/adapters/churn", headers=headers, **options)
                next(done)

        gaps = []
        for beside in (None, keep_loading):
            calls = [completion([n + 1], f"new{n % 6}", 400) for n in range(8)]
            gaps.append(1000 * percentile(drive(server.url, calls, 8, beside).gaps, 0.99))
    print(f"p99 between tokens: {gaps[0]:.0f} ms, and {gaps[1]:.0f} ms during {next(done)} loads")
    base = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    model, theirs = baselines.with_adapter(base, root / names[0]), []
    for name in names[1:4]:
        started = time.perf_counter()
        model.load_adapter(root / name, name)
        theirs.append(time.perf_counter() - started)
    peft = statistics.median(theirs)
    print(f"a load: {ours:.3f} s; PEFT's load_adapter: {peft:.3f} s ({ours / peft:.2f})")
    print(f"a load that is also stored durably: {stored:.3f} s ({stored / peft:.2f})")


def main():
    parts = {part.__name__: part for part in (start_and_idle, eviction, loading)}
    with tempfile.TemporaryDirectory() as scratch:
        tensors = random_tensors(AutoModelForCausalLM.from_pretrained(SMOLLM), 16)
        names = write_adapters(Path(scratch, "adapters"), [f"a{n}" for n in range(10_000)], tensors)
        for name in sys.argv[1:] or parts:
            parts[name](Path(scratch), names)


if __name__ == "__main__":
    main()
