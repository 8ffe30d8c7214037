"""The engine against PEFT."""

import pytest
import torch

from dora_adapters.binding import bind
from dora_adapters.files import read_folder
from doraserve.engine import Request
from tests import models, oracle
from tests.oracle import MIX, assert_serves, load_peft, requests_for

KiB = 1024


def oracles_for(base, folder, **options):
    return {name: load_peft(base, name and folder / name, **options) for name in (None, *MIX)}


@pytest.mark.parametrize("family", models.FAMILIES)
def test_mixed_requests_match_in_every_mode(family, base_of, start, tmp_path):
    base, folder = base_of(family), tmp_path / "adapters"
    oracles = oracles_for(base, oracle.save_mix(base, folder))
    engine = start(
        base,
        max_batch_tokens=24,
        max_model_len=128,
        kv_cache_memory=100 * KiB * (2 if family == "gpt2" else 1),
    )
    for name in MIX:
        engine.load(name, folder / name)
    requests = requests_for(oracles, max_tokens=40)
    assert {done.mode for done in assert_serves(engine, oracles, requests)} == {"base", "unmerged"}
    assert engine.engine.load.preemptions > 0

    engine.merge("dora")
    modes = {done.adapter: done.mode for done in assert_serves(engine, oracles, requests)}
    assert modes == {None: "base", "dora": "merged", "lora": "unmerged", "wide": "unmerged"}
    assert engine.engine.load.held_pages == 0


@pytest.mark.parametrize("kernels", ["numba", "torch"])
def test_prefixes_are_reused_only_by_the_same_version_mode_and_salt(
    kernels, base, adapter_dir, start
):
    engine, oracles = start(base, kernels=kernels), oracles_for(base, adapter_dir)
    for name in MIX:
        engine.load(name, adapter_dir / name)
    prompt = list(range(2, 72))

    def cached(adapter, **settings):
        request = Request(prompt, adapter=adapter, max_tokens=4, **settings)
        return assert_serves(engine, oracles, [request])[0].usage.cached_tokens

    assert [cached(name) for name in oracles] == [0] * 4
    assert [cached(name) for name in oracles] == [64] * 4
    assert [cached("dora", cache_salt="mine") for _ in range(2)] == [0, 64]
    engine.merge("dora")
    assert [cached("dora") for _ in range(2)] == [0, 64]
    engine.load("lora", adapter_dir / "wide", pinned=False)
    oracles["lora"] = oracles["wide"]
    assert cached("lora") == 64  # The same content under another name.


def test_prompt_logprobs_are_whole_whatever_the_cache_holds(base, adapter_dir, start):
    engine = start(base, adapter_dir=adapter_dir, max_batch_tokens=400)
    prompt = [token % 270 for token in range(600)]
    expected = oracle.logprobs(load_peft(base, adapter_dir / "dora"), prompt[:1], prompt[1:])
    request = Request(prompt, adapter="dora", max_tokens=1, prompt_logprobs=True)
    for _ in range(2):
        for done in engine.generate([request] * 2, progress=False):
            found = torch.tensor([token.logprob for token in done.scored_prompt])
            torch.testing.assert_close(found, expected, atol=oracle.TOLERANCE, rtol=0)


@pytest.mark.parametrize("model", [models.SMOLLM, "distilbert/distilgpt2"])
def test_real_models_match(model, start, tmp_path):
    folder = oracle.save_adapter(model, tmp_path / "a", use_dora=True, r=16, strength=0.02)
    engine = start(model)
    entry = engine.load("a", folder)
    oracles = {None: load_peft(model), "a": load_peft(model, folder)}
    requests = requests_for(oracles, lengths=(5, 40), vocab_size=5000)
    assert_serves(engine, oracles, requests)
    engine.merge("a")
    assert_serves(engine, oracles, requests)
    numbers = sum(p.numel() for name, p in oracles["a"].named_parameters() if "lora_" in name)
    assert entry.bytes <= 1.2 * 4 * numbers


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kernels", ["numba", "torch"])
def test_half_precision_is_about_as_close_as_peft_is(dtype, kernels, base, adapter_dir, start):
    engine = start(base, adapter_dir=adapter_dir, dtype=dtype, kernels=kernels)
    exact = oracles_for(base, adapter_dir)
    rounded = oracles_for(base, adapter_dir, dtype=getattr(torch, dtype))
    ours, theirs = oracle.mean_errors(engine, requests_for(exact, max_tokens=60), exact, rounded)
    assert ours <= 1.25 * theirs


def test_a_fresh_adapter_changes_nothing(base, start, tmp_path):
    folder = oracle.save_adapter(base, tmp_path / "a", use_dora=True, strength=0)
    engine = start(base)
    engine.load("fresh", folder)
    plain, fresh = engine.generate(
        [Request("the answer", adapter=name, max_tokens=30) for name in (None, "fresh")], False
    )
    assert fresh.token_ids == plain.token_ids
    assert fresh.logprobs == pytest.approx(plain.logprobs, abs=2e-5)
    adapter = bind(read_folder(folder), engine.engine.loaded.runner.model)
    assert max((update.gain - 1).abs().max() for update in adapter.updates.values()) < 1e-6


def test_merge_cycles_leave_the_base_bit_for_bit(base, adapter_dir, start):
    engine = start(base, adapter_dir=adapter_dir, dtype="bfloat16")
    model = engine.engine.loaded.runner.model
    before = {name: model.parameter(name).clone() for name in model.layout.shapes}
    [answer] = engine.generate([Request("the answer", max_tokens=20)], False)
    for _ in range(100):
        assert engine.merge("dora").mode == "merged"
        assert engine.unmerge("dora").mode == "unmerged"
    assert all(torch.equal(model.parameter(name), value) for name, value in before.items())
    assert engine.generate([Request("the answer", max_tokens=20)], False) == [answer]
    assert engine.engine.adapters.library.merges.used == 0
