"""Decode steps of a random model of Llama-3.1-8B's shape, beside the memory floor and PEFT."""

import asyncio
import gc
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks import baselines
from benchmarks.adapters import random_tensors, write_adapters
from benchmarks.load import prompts
from doraserve.engine import BlockingEngine, Options, Request
from doraserve.model.variants import Variants
from tests import models

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
TINY = models.SHARED | models.GATED | {"num_hidden_layers": 1}


def steps(device):
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(device, Path(scratch))
        yield "start", bench.start
        yield "memory bandwidth", bench.measure_bandwidth
        for clients in (1, bench.many):
            for kind in ("base", "lora", "dora"):
                yield f"decode, {clients} on {kind}", lambda c=clients, k=kind: bench.decode(c, k)
        yield "host to device", bench.place
        yield "merged", bench.merged
        yield "PEFT", bench.peft


class Bench:
    def __init__(self, device, scratch):
        self.device, self.scratch, on_cpu = torch.device(device), scratch, device == "cpu"
        self.config = LlamaConfig(**TINY if on_cpu else LLAMA_8B)
        self.dtype = torch.float32 if on_cpu else torch.bfloat16
        self.many, self.context, self.tokens = (2, 4, 3) if on_cpu else (32, 512, 128)
        self.engine, self.results = None, {}

    def model(self, *_):
        with self.device:
            model = AutoModelForCausalLM.from_config(
                self.config, dtype=self.dtype, attn_implementation="eager"
            )
        return model.eval().requires_grad_(False)

    def start(self):
        def source(*_):
            model = self.model()
            for kind in ("lora", "dora"):
                tensors = random_tensors(model, 16, dora=kind == "dora")
                names = [f"{kind}{number}" for number in range(self.many)]
                write_adapters(
                    self.scratch / "all", names, {k: t.to(self.dtype) for k, t in tensors.items()}
                )
            return model

        models.tiny_tokenizer().save_pretrained(self.scratch / "base")
        options = Options(
            str(self.scratch / "base"),
            device=str(self.device),
            dtype=str(self.dtype).removeprefix("torch."),
            kernels="triton",
            adapter_dir=self.scratch / "all",
            store_dir=self.scratch / "store",
            max_running=self.many if self.device.type == "cpu" else None,
        )
        self.engine = BlockingEngine(options, source)
        return self.engine.engine.loaded.budgets

    def wait(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def measure_bandwidth(self):
        size = 2**20 if self.device.type == "cpu" else 2**28
        data, times = torch.ones(size, device=self.device), []
        for _ in range(10):
            self.wait()
            started = time.perf_counter()
            for _ in range(10):
                data.sum()
            self.wait()
            times.append((time.perf_counter() - started) / 10)
        self.bandwidth = data.nbytes / min(times)
        return f"{self.bandwidth / 1e9:.0f} GB/s read"

    def decode(self, clients, kind):
        engine = self.engine.engine
        names = [None if kind == "base" else f"{kind}{number}" for number in range(clients)]
        requests = [
            Request(prompt, adapter=name, max_tokens=self.tokens, ignore_eos=True)
            for prompt, name in zip(prompts(clients, self.context, 250), names, strict=True)
        ]
        warm = [replace(request, max_tokens=2, cache_salt="warm") for request in requests]
        self.engine.generate(warm, progress=False)

        async def run():
            generations = [await engine.submit(request) for request in requests]
            await asyncio.gather(*(generation.result() for generation in generations))
            return generations

        started = time.perf_counter()
        generations = self.engine.run(run())
        rate = clients * self.tokens / (time.perf_counter() - started)
        step = statistics.median(gap for each in generations for gap in each.timing.gaps)
        self.results[clients, kind] = step, rate

        model = engine.loaded.runner.model
        read = sum(projection.weight.nbytes for projection in model.projections)
        read += (
            clients * (self.context + self.tokens / 2) * model.page_bytes / model.kernels.page_size
        )
        versions = engine.adapters.library.versions
        read += sum(versions[g.digest].summary.bytes for g in generations if g.mode == "unmerged")
        floor = read / self.bandwidth
        text = f"{1e3 * step:.2f} ms a step, floor {1e3 * floor:.2f}; {rate:.0f} tokens/s"
        if kind == "dora":
            text += f"; {step / self.results[clients, 'lora'][0] - 1:+.1%} over LoRA"
        return text

    def place(self):
        engine, times = self.engine.engine, []
        for version in list(engine.adapters.library.versions.values())[-5:]:
            started = time.perf_counter()
            Variants(engine.loaded.runner.model).place(version.host, version.vocab_size)
            times.append(time.perf_counter() - started)
        return f"{1e3 * statistics.median(times):.1f} ms for {version.summary.bytes / 1e6:.0f} MB"

    def merged(self):
        started = time.perf_counter()
        self.engine.merge("dora0")
        return f"{time.perf_counter() - started:.1f} s to merge; then {self.decode(1, 'dora')}"

    def peft(self):
        """It cannot mix DoRAs in a batch, so it takes the same requests one at a time."""
        if self.engine is not None:
            self.engine.close()
        self.engine = None
        gc.collect()
        torch.cuda.empty_cache()
        model = self.model()
        model.set_attn_implementation("sdpa")
        model = baselines.with_adapter(model, self.scratch / "all/dora0")
        rate = baselines.static_rate(model, 1, self.context, self.tokens)
        lead = self.results[self.many, "dora"][1] / rate
        return (
            f"{rate:.1f} tokens/s with its cache on; {self.many} on dora was {lead:.3g} times that"
        )
