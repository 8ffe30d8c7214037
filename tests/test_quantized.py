"""A base that bitsandbytes has quantised, against PEFT on the same base."""

import json
import shutil
from functools import partial

import pytest
import torch
from bitsandbytes.nn import Linear4bit, Linear8bitLt
from peft.utils.integrations import dequantize_module_weight
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from doraserve.errors import InvalidAdapterError, StartupError
from tests import models, oracle
from tests.oracle import assert_serves, requests_for
from tests.test_families import adapted, assert_serves_cramped, served, start_cramped

# Rows are whole blocks of 64, as in real models.
SIZES = {"hidden_size": 64, "intermediate_size": 128}
SHORT = {"max_model_len": 4, "max_running": 1}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def load_quantized(base, **config):
    given = {"quantization_config": BitsAndBytesConfig(**config)} if config else {}
    model = AutoModelForCausalLM.from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager", device_map="cpu", **given
    )
    for module in model.modules():
        if isinstance(module, Linear4bit):  # Or on some CPUs it would compute in bfloat16.
            module.support_avx512bf16_for_cpu = False
    return model


def load_int8_weights(base):
    """The int8 weights in float32 layers: bitsandbytes' own would round the activations too."""
    model = oracle.load_base(base)
    for path, module in load_quantized(base, load_in_8bit=True).named_modules():
        if isinstance(module, Linear8bitLt):
            model.get_submodule(path).weight.data = dequantize_module_weight(module).float()
    return model


def save_quantized(base, folder, **config):
    load_quantized(base, **config).save_pretrained(folder)
    models.tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "qwen3_5_text"])
def test_nf4_matches_peft_on_the_same_base(family, base_of, start, tmp_path):
    base, folder = base_of(family, **SIZES), tmp_path / "adapters"
    oracles = adapted(base, folder, family, partial(load_quantized, **NF4))
    engine = start_cramped(start, base, folder, quantization="nf4")
    assert_serves_cramped(engine, oracles)
    assert {layer.weight.dtype for layer in served(engine).quantized.values()} == {torch.uint8}


@pytest.mark.parametrize("kernels", ["numba", pytest.param("triton", marks=pytest.mark.triton)])
def test_a_checkpoint_that_is_partly_quantised_matches(kernels, base_of, start, tmp_path):
    config = NF4 | {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["k_proj"]}
    base = save_quantized(base_of("qwen2", **SIZES), tmp_path / "base", **config)
    oracles = adapted(base, tmp_path / "adapters", "qwen2", load_quantized)
    engine = start(base, adapter_dir=tmp_path / "adapters", kernels=kernels, **SHORT)
    assert_serves(engine, oracles, requests_for(["dora"], lengths=[2], max_tokens=2))
    with pytest.raises(StartupError, match="--quantization is int8, but the model is nf4"):
        start(base, quantization="int8")


@pytest.mark.parametrize("is_saved", [False, True])
def test_int8_matches_peft_on_the_same_weights(is_saved, base_of, start, tmp_path):
    base, folder = base_of("qwen2", **SIZES), tmp_path / "adapters"
    oracles = adapted(base, folder, "qwen2", load_int8_weights)
    if is_saved:
        base = save_quantized(base, tmp_path / "base", load_in_8bit=True)
    engine = start(base, adapter_dir=folder, quantization=None if is_saved else "int8")
    assert_serves(engine, oracles)
    assert {layer.weight.dtype for layer in served(engine).quantized.values()} == {torch.int8}


def test_what_needs_dense_weights_is_refused_with_the_reason(base_of, start, tmp_path):
    base = base_of("qwen2", **SIZES)
    engine = start(base, quantization="nf4", dtype="bfloat16", merge_memory=0)
    engine.load("a", oracle.save_adapter(base, tmp_path / "a", use_dora=True))
    with pytest.raises(InvalidAdapterError, match="cannot be merged into a quantised base"):
        engine.merge("a")
    [done] = engine.generate(requests_for(["a"], lengths=[3]), progress=False)
    assert done.mode == "unmerged"
    whole = {"target_modules": ["q_proj"], "modules_to_save": ["down_proj"]}
    with pytest.raises(InvalidAdapterError, match="down_proj, which is quantised"):
        engine.load("b", oracle.save_adapter(base, tmp_path / "b", **whole))


def test_other_quantisations_are_refused(base, start, tmp_path):
    with pytest.raises(StartupError, match="must be nf4 or int8"):
        start(base, quantization="fp8")
    config = shutil.copytree(base, tmp_path / "awq") / "config.json"
    awq = {"quantization_config": {"quant_method": "awq"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | awq))
    with pytest.raises(StartupError, match="quantised with awq"):
        start(config.parent)
