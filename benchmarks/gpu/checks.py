"""Every kernel against its definition, and the whole engine against PEFT."""

import tempfile
from functools import partial
from pathlib import Path

import torch

from doraserve.engine import BlockingEngine, Options
from tests import models, oracle
from tests.kernel_checks import CHECKS, make_kernels

TABLES = {"use_dora": True, "target_modules": ["embed_tokens", "wte", "lm_head", "q_proj"]}


def kernels(device):
    # The interpreter's bfloat16 product is wrong.
    for dtype in ("float16",) if device == "cpu" else ("bfloat16", "float16"):
        for name, check in CHECKS.items():
            made = partial(make_kernels, "triton", device, getattr(torch, dtype))
            yield f"{name}, {dtype}", lambda check=check, made=made: check(made())


def engine(device):
    half = "float16" if device == "cpu" else "bfloat16"
    for family, dtype in (("llama", "float32"), ("llama", half), ("gpt2", "float32")):
        yield f"{family} against PEFT, {dtype}", partial(against_peft, device, family, dtype)


def against_peft(device, family, dtype):
    """Mixed requests with chunked prefill, unmerged and merged. There is no fallback to hide in."""
    lengths, tokens = ([5], 3) if device == "cpu" else ([1, 17, 45], 30)
    with tempfile.TemporaryDirectory() as scratch:
        base = models.save_tiny(Path(scratch, "base"), family)
        root = oracle.save_mix(base, Path(scratch, "adapters"))
        oracle.save_adapter(base, root / "tables", **TABLES)
        exact, rounded = (
            {
                name: oracle.load_peft(base, name and root / name, each)
                for name in (None, *oracle.MIX, "tables")
            }
            for each in (torch.float32, getattr(torch, dtype))
        )
        limits = {"max_batch_tokens": 24, "max_running": 6, "max_model_len": 80}
        where = {"device": device, "dtype": dtype, "store_dir": Path(scratch, "store")}
        options = Options(str(base), adapter_dir=root, kernels="triton", **where, **limits)
        with BlockingEngine(options) as served:
            requests = oracle.requests_for(exact, lengths, max_tokens=tokens)
            if dtype != "float32":
                ours, theirs = oracle.mean_errors(served, requests, exact, rounded)
                assert ours <= 1.25 * theirs, f"mean error {ours:.2g}, and PEFT's {theirs:.2g}"
                return f"mean error {ours:.2g}; PEFT's own in {dtype} is {theirs:.2g}"
            oracle.assert_serves(served, exact, requests)
            served.merge("dora")
            # Without the adapter of the tables, decode steps run in graphs.
            oracle.assert_serves(served, exact, [r for r in requests if r.adapter != "tables"])
            return f"within {oracle.TOLERANCE}"
