"""Each family at about 0.5B random parameters, with 8 clients on 8 adapters, in this process.

`python -m benchmarks.families [FAMILY ...]`. Dense families are compared with Llama for their size,
and the hybrid with PEFT.
"""

import argparse
import gc
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from benchmarks import baselines
from benchmarks.adapters import random_tensors, write_adapters
from doraserve.engine import BlockingEngine, Options, Request
from doraserve.model import host
from tests.models import LLAMA3_ROPE, tiny_tokenizer

CLIENTS, RANK, PROMPT, OUTPUT, ROUNDS = 8, 16, 8, 16, 5
HYBRID = "qwen3_5_text"
TARGETS = ("proj", "c_attn", "c_fc", "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b")
DENSE_TARGET, HYBRID_TARGET = 0.8, 2.0


def configs(width, layers):
    heads = width // 64
    shared = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    shared |= {"vocab_size": 32 * width, "tie_word_embeddings": True}
    shared |= {"pad_token_id": None, "bos_token_id": 0, "eos_token_id": 1}
    gated = shared | {"intermediate_size": 4 * width, "num_key_value_heads": max(1, heads // 4)}
    gated |= {"head_dim": 64}
    linear_heads = {"linear_num_key_heads": heads // 2, "linear_num_value_heads": heads // 2}
    like_llama = ("qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "phi3", "olmo2", "granite")
    return {
        "llama": gated | {"rope_parameters": LLAMA3_ROPE},
        **dict.fromkeys((*like_llama, "smollm3"), gated),
        "gpt2": shared | {"n_inner": 5 * width},
        HYBRID: gated | linear_heads,
    }


def random_model(family, config, dtype):
    """Its values are those of bfloat16, as a released checkpoint's are."""
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(family, **config), dtype=dtype, attn_implementation="eager"
        )
    model.tie_weights()
    matrices = [parameter.data for parameter in model.parameters() if parameter.dim() > 1]
    # Drawing each value would take longer than the measurement.
    values = (0.02 * torch.randn(2 * max(map(torch.numel, matrices)))).bfloat16()
    for matrix in matrices:
        start = int(torch.randint(len(values) // 2, ()))
        matrix.copy_(values[start : start + matrix.numel()].view_as(matrix))
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.data.zero_()
        elif ".ln_" in name:
            parameter.data.fill_(1)
    return model.eval().requires_grad_(False)


def served_rate(model, dtype, scratch, names):
    def requests(length, tokens):
        prompts = torch.randint(2, 256, (CLIENTS, length)).tolist()
        return [
            Request(prompt, adapter=name, max_tokens=tokens, temperature=0, ignore_eos=True)
            for prompt, name in zip(prompts, names, strict=True)
        ]

    tiny_tokenizer().save_pretrained(scratch / "base")
    folders = {"adapter_dir": scratch / "adapters", "store_dir": scratch / "store"}
    settings = {"device": "cpu", "dtype": dtype, "kernels": "numba", "max_model_len": 64}
    options = Options(str(scratch / "base"), max_running=CLIENTS, **folders, **settings)
    with BlockingEngine(options, lambda *_: model) as engine:
        engine.generate(requests(1, 1), progress=False)  # Loads the adapters.
        rates = []
        for _ in range(ROUNDS):
            batch, started = requests(PROMPT, OUTPUT), time.perf_counter()
            done = engine.generate(batch, progress=False)
            rates.append(sum(len(each.tokens) for each in done) / (time.perf_counter() - started))
        return statistics.median(rates)


def measure(family, config, dtype):
    """Parameters, tokens/s, and for the hybrid PEFT's tokens/s."""
    torch.manual_seed(0)
    model = random_model(family, config, getattr(torch, dtype))
    size, peft = model.num_parameters(), None
    with tempfile.TemporaryDirectory() as folder:
        scratch, names = Path(folder), [f"a{number}" for number in range(CLIENTS)]
        tensors = random_tensors(model, RANK, targets=TARGETS)
        write_adapters(scratch / "adapters", names, tensors)
        rate = served_rate(model, dtype, scratch, names)
        if family == HYBRID:  # PEFT cannot mix DoRA adapters, so it serves one client at a time.
            model = random_model(family, config, getattr(torch, dtype))
            model.set_attn_implementation("sdpa")
            adapted = baselines.with_adapter(model, scratch / "adapters" / names[0])
            peft = baselines.static_rate(adapted, 1, PROMPT, OUTPUT)
    return size, rate, peft


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="default: all")
    parser.add_argument("--width", type=int, default=1024, help="a multiple of 128")
    parser.add_argument("--layers", type=int, default=30, help="at least 4")
    arguments = parser.parse_args()
    known = configs(arguments.width, arguments.layers)
    if unknown := set(arguments.families) - known.keys():
        parser.error(f"{', '.join(unknown)}: the families are {', '.join(known)}")
    dtype = "bfloat16" if host.has_native_bfloat16() else "float32"
    print(f"{dtype}, {host.threads()} threads, rank {RANK}, {PROMPT} tokens in and {OUTPUT} out")
    llama = None
    for family in dict.fromkeys(["llama", *(arguments.families or known)]):
        size, rate, peft = measure(family, known[family], dtype)
        gc.collect()
        llama = llama or rate * size
        ratio = f"{rate * size / llama:.2f}x Llama for its size (target {DENSE_TARGET})"
        if peft:
            ratio = f"{rate / peft:.2f}x PEFT's {peft:.1f} tokens/s (target {HYBRID_TARGET})"
        print(f"{family:13} {size / 1e9:.2f}B {rate:7.1f} tokens/s  {ratio}", flush=True)


if __name__ == "__main__":
    main()
