"""Each family of base model against PEFT, and the refusal of what cannot be served exactly."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForImageTextToText

from doraserve.engine import Request
from doraserve.errors import InvalidAdapterError, StartupError
from doraserve.model.fused import FAMILIES as FUSED
from doraserve.model.fused import FusedStack
from doraserve.model.recurrent import DeltaNet
from tests import models, oracle, test_gpu_path
from tests.oracle import assert_serves, load_peft, requests_for

# Given the names of an MLP's layers, PEFT would adapt the routed experts too.
ATTENTION = r".*(attn\.\w*proj\w*|shared_expert_gate)"


def adapted(base, folder, family, load=oracle.load_base):
    """The base, a DoRA and a LoRA as PEFT runs them. The adapters are saved in `folder`."""
    has_experts = "num_experts_per_tok" in models.tiny_config(family)
    targets = ATTENTION if has_experts else "all-linear"
    if family == "qwen3_5_moe_text":
        targets += r"|.*shared_expert\.\w+_proj"
    oracles = {None: load(base)}
    for seed, name in enumerate(["dora", "lora"]):
        config = oracle.MIX[name] | {"target_modules": targets}
        oracles[name] = oracle.make_adapter(load(base), seed, **config)
        oracles[name].save_pretrained(folder / name)
    return oracles


def start_cramped(start, base, folder, **options):
    """An engine that has to chunk prompts, and has so few pages that it preempts."""
    engine = start(base, adapter_dir=folder, max_batch_tokens=24, max_model_len=64, **options)
    engine.engine._loop.scheduler.pool.size = 96 // served(engine).kernels.page_size
    return engine


def assert_serves_cramped(engine, oracles):
    """Two of these requests fit at first, and no two to their end."""
    requests = requests_for(oracles, lengths=(26, 27), max_tokens=26)
    assert_serves(engine, oracles, requests)
    assert engine.engine.load.preemptions > 0


def served(engine):
    return engine.engine.loaded.runner.model


@pytest.mark.parametrize("family", models.MORE_FAMILIES)
def test_mixed_requests_match_unmerged_and_merged(family, base_of, start, tmp_path):
    base, folder = base_of(family), tmp_path / "adapters"
    oracles = adapted(base, folder, family)
    engine = start_cramped(start, base, folder)
    assert_serves_cramped(engine, oracles)
    engine.merge("dora")
    done = assert_serves(engine, oracles, requests_for(oracles, lengths=[30], max_tokens=4))
    assert [each.mode for each in done] == ["base", "merged", "unmerged"]
    is_fused = any(isinstance(module, FusedStack) for module in served(engine).module.modules())
    assert is_fused == (models.tiny_config(family)["model_type"] in FUSED)


@pytest.mark.triton
@pytest.mark.parametrize(
    "family", ["qwen2", "gpt2", *sorted(models.MORE_FAMILIES.keys() - {"llama3"})]
)
def test_families_pass_through_the_triton_kernels(family, base_of, start):
    """The start-up check compares them, with a DoRA on every layer, at a length of 4."""
    config = models.tiny_config(family)
    small = {"sliding_window": 2} if "sliding_window" in config else {}
    small |= {} if "layer_types" in config else {"num_hidden_layers": 1}
    base = base_of(family, **small)
    engine = start(base, kernels="triton", max_model_len=4, max_running=1)
    assert served(engine).kernels.name == "triton"
    assert_serves(engine, {None: load_peft(base)}, requests_for([None], [3], max_tokens=1))


@pytest.mark.triton
@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
@pytest.mark.parametrize("family", ["gemma3_text", "olmo2", "phi3", "granite"])
def test_fused_families_never_wait_for_the_device(family, base_of, monkeypatch):
    test_gpu_path.test_steps_have_no_device_mismatch_and_no_host_sync(family, base_of, monkeypatch)


@pytest.mark.parametrize("family", ["gemma3_text", "olmo2", "qwen2_moe", "qwen3_5_text"])
@pytest.mark.parametrize("kernels", ["numba", "torch"])
def test_half_precision_passes_the_check_and_keeps_experts_narrow(family, kernels, base_of, start):
    engine = start(base_of(family), dtype="bfloat16", kernels=kernels)
    [done] = engine.generate(requests_for([None], lengths=[20]), progress=False)
    assert len(done.token_ids) == 10
    experts = [p for name, p in served(engine).module.named_parameters() if ".experts." in name]
    assert {p.dtype for p in experts} == ({torch.bfloat16} if "moe" in family else set())


def test_an_adapter_may_replace_every_kind_of_norm(base_of, start, tmp_path):
    base = base_of("gemma3_text")
    norms = ["q_norm", "k_norm", "post_attention_layernorm", "post_feedforward_layernorm"]
    folder = oracle.save_adapter(base, tmp_path / "a", use_dora=True, modules_to_save=norms)
    engine = start(base)
    engine.load("a", folder)
    assert_serves(engine, {None: load_peft(base), "a": load_peft(base, folder)})


@pytest.mark.parametrize(
    "config",
    [
        {"use_dora": True, "target_modules": ["embed_tokens", "lm_head", "q_proj"]},
        {"trainable_token_indices": [3, 50, 120]},
    ],
)
def test_adapters_on_a_scaled_embedding_match(config, base_of, start, tmp_path):
    base = base_of("gemma3_text")
    folder = oracle.save_adapter(base, tmp_path / "a", **config)
    engine = start(base)
    engine.load("a", folder)
    assert_serves(
        engine,
        {"a": load_peft(base, folder)},
        [Request([3, 9, 50, 120], adapter="a", max_tokens=3)],
    )


def test_adapters_on_experts_are_refused(base_of, start, tmp_path):
    base = base_of("qwen3_moe")
    targets = {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]}
    with pytest.raises(InvalidAdapterError, match="target_parameters"):
        start(base).load("a", oracle.save_adapter(base, tmp_path / "a", **targets))


def load_multimodal(base):
    return AutoModelForImageTextToText.from_pretrained(base, attn_implementation="eager")


@pytest.mark.parametrize("family", models.MULTIMODAL)
def test_multimodal_checkpoints_take_adapters_under_any_prefix(family, base_of, start, tmp_path):
    base = base_of(family)
    engine, oracles = start(base), {None: load_multimodal(base)}
    for seed, prefix in enumerate(["model.language_model.", "language_model.model.", "model."]):
        pattern = "layers.1.mlp.up_proj"
        name, ranks = f"a{seed}", {"rank_pattern": {f"model.language_model.{pattern}": 3}}
        # "all-linear" adapts the vision tower too.
        oracles[name] = oracle.make_adapter(load_multimodal(base), seed, use_dora=True, **ranks)
        oracles[name].save_pretrained(tmp_path / name)
        oracle.edit_tensors(
            tmp_path / name,
            lambda tensors, prefix=prefix: {
                key.replace("model.language_model.", prefix): x for key, x in tensors.items()
            },
        )
        oracle.edit_config(tmp_path / name, rank_pattern={prefix + pattern: 3})
        engine.load(name, tmp_path / name)
    engine.merge("a1")
    assert_serves(engine, oracles, requests_for(oracles, lengths=[3, 30], max_tokens=4))
    assert not any("vis" in name for name in served(engine).layout.shapes)


def test_a_text_checkpoint_takes_an_adapter_from_the_multimodal_one(base, start, tmp_path):
    folder = oracle.save_adapter(base, tmp_path / "a", use_dora=True, modules_to_save=["norm"])
    oracles = {"a": load_peft(base, folder)}
    inner = "base_model.model.model."
    oracle.edit_tensors(
        folder, lambda saved: {k.replace(inner, f"{inner}language_model."): saved[k] for k in saved}
    )
    engine = start(base)
    engine.load("a", folder)
    assert_serves(engine, oracles)


def test_a_hybrid_step_that_fails_halfway_is_run_again_exactly(base_of, start, monkeypatch):
    base = base_of("qwen3_5_text")
    engine, forward, calls = start(base), DeltaNet.forward, []

    def flaky(self, *arguments, **options):
        calls.append(forward(self, *arguments, **options))
        if len(calls) in (3, 16):  # After the state has moved on.
            raise RuntimeError("once")
        return calls[-1]

    monkeypatch.setattr(DeltaNet, "forward", flaky)
    requests = requests_for([None], lengths=[150, 70])
    assert_serves(engine, {None: load_peft(base)}, requests)
    assert len(calls) > 16
    again = assert_serves(engine, {None: load_peft(base)}, requests)
    assert [done.usage.cached_tokens for done in again] == [0, 0]


LONG = {"short_factor": [1.0, 1.1, 1.2], "long_factor": [2.0, 5.0, 9.0], "rope_theta": 100.0}
LONG |= {"rope_type": "longrope", "partial_rotary_factor": 0.5}


@pytest.mark.parametrize("overlapped", [False, True])
def test_longrope_follows_each_request_s_own_length(overlapped, base_of, start, tmp_path):
    base = base_of("phi3", rope_parameters=LONG, original_max_position_embeddings=40)
    oracles = adapted(base, tmp_path / "adapters", "phi3")
    engine = start(base, adapter_dir=tmp_path / "adapters", max_batch_tokens=24)
    engine.engine.loaded.runner.is_asynchronous = overlapped
    prompt = list(range(2, 72))
    # They share a prefix. One stays short, one crosses over, and one starts long.
    requests = [Request(prompt[:n], adapter="dora", max_tokens=5) for n in (34, 38, 70)]
    for _ in range(2):
        completions = engine.generate(requests, progress=False)
        for request, done in zip(requests, completions, strict=True):
            for i, token in enumerate(done.token_ids):
                known = [*request.prompt, *done.token_ids[:i]]
                expected = float(oracle.log_softmax(oracles["dora"], known)[-1, token])
                assert done.logprobs[i] == pytest.approx(expected, abs=oracle.TOLERANCE)
    assert [done.usage.cached_tokens for done in completions] == [32, 32, 64]


def test_dynamic_scaling_is_served_up_to_where_it_would_start(base_of, start):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    base = base_of(rope_parameters=rope, max_position_embeddings=64)
    assert_serves(start(base), {None: load_peft(base)}, requests_for([None], lengths=[3, 54]))
    with pytest.raises(StartupError, match="the model's 64"):
        start(base, max_model_len=65)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gpt_neox", {"intermediate_size": 72}),
        ("cohere", models.GATED),
        # Its router is a subclass of nn.Linear, and its window is only in the mask.
        ("phimoe", models.EXPERTS | {"num_local_experts": 4, "sliding_window": 40}),
    ],
)
def test_other_architectures_are_served_if_they_pass(family, config, base_of, start, tmp_path):
    base = base_of(family, **config)
    targets = ["q_proj", "query_key_value"]
    folder = oracle.save_adapter(base, tmp_path / "a", use_dora=True, target_modules=targets)
    engine = start(base)
    engine.load("a", folder)
    assert_serves(engine, {None: load_peft(base), "a": load_peft(base, folder)})


CHUNKED = {"attention_chunk_size": 100, "moe_layers": [], "intermediate_size_mlp": 72}


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("mamba", {}, "MambaMixer.*leak"),
        ("lfm2", models.GATED | {"layer_types": ["conv", "full_attention"]}, "ShortConv.*leak"),
        ("bloom", {}, "BloomAttention.*leak"),
        ("gpt_oss", models.EXPERTS | {"num_local_experts": 4}, "attends with s_aux"),
        ("llama4_text", models.GATED | CHUNKED, "neither causal nor.*position 100"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "neither causal|own making"),
    ],
)
def test_other_architectures_are_refused_with_the_cause(family, config, cause, base_of, start):
    with pytest.raises(StartupError, match=cause):
        start(base_of(family, **config))


def test_a_model_that_overflows_is_not_said_to_leak(base_of, start):
    with pytest.raises(StartupError, match="output is NaN"):
        start(base_of("granite", embedding_multiplier=1e6), dtype="float16")


REMOTE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

Path({marker!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

class OwnTokenizer(PreTrainedTokenizerFast):
    pass
"""


def test_remote_code_runs_only_when_asked_for(base, start, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    own, marker = shutil.copytree(base, tmp_path / "own"), tmp_path / "ran"
    (own / "own.py").write_text(REMOTE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    tokenizer = {"AutoTokenizer": [None, "own.OwnTokenizer"]}
    for name, changes in {
        "config.json": {"model_type": "own", "auto_map": classes},
        "tokenizer_config.json": {"tokenizer_class": "OwnTokenizer", "auto_map": tokenizer},
    }.items():
        (own / name).write_text(json.dumps(json.loads((own / name).read_text()) | changes))
    with pytest.raises(StartupError, match="--trust-remote-code"):
        start(own)
    assert not marker.exists()
    assert_serves(start(own, trust_remote_code=True), {None: load_peft(base)})
    assert marker.exists()
