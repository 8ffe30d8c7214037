"""`doraserve merge`: what it writes loads in plain transformers, and matches PEFT."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, GenerationConfig

from dora_adapters import blocks, export
from doraserve.errors import DoraserveError
from tests import models, oracle
from tests.commands import run

DORA = {"use_dora": True, "r": 4}
GROWN = models.VOCAB + 5
TABLES = ["embed_tokens", "lm_head"]
PEAK = """
import re, sys
from tests.commands import run
for adapter, output in (sys.argv[1:3], sys.argv[3:5]):
    run("merge", adapter, "--output", output)
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that even a tiny model's weights are merged in several."""
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 1100)


def assert_matches_peft(merged, base, adapter, vocab_size=None):
    model, report = AutoModelForCausalLM.from_pretrained(merged, output_loading_info=True)
    assert not any(report.values()), report
    tokens = list(range(vocab_size or models.VOCAB))
    expected = oracle.log_softmax(oracle.load_peft(base, adapter, vocab_size=vocab_size), tokens)
    found = oracle.log_softmax(model, tokens)
    torch.testing.assert_close(found, expected, atol=oracle.TOLERANCE, rtol=0)
    return model


@pytest.mark.parametrize(
    ("family", "config", "is_tied"),
    [
        ("llama", DORA, True),
        ("llama", DORA | {"target_modules": ["embed_tokens", "q_proj"]}, False),
        ("llama", {"target_modules": ["lm_head"]}, False),
        ("llama", DORA | {"vocab_size": GROWN}, True),
        ("llama", {"vocab_size": GROWN, "modules_to_save": [*TABLES, "norm"]}, False),
        ("llama", {"vocab_size": GROWN, "trainable_token_indices": [3, GROWN - 1]}, True),
        ("qwen2", DORA | {"vocab_size": GROWN, "target_modules": TABLES}, False),
        ("qwen2", {"target_modules": ["q_proj"], "lora_bias": True}, False),
        ("gpt2", DORA | {"bias": "all"}, True),
        ("mixtral", DORA | {"target_modules": ["q_proj"]}, False),
        ("qwen3_5_text", DORA, False),
        ("gemma3", DORA | {"target_modules": ["q_proj"]}, True),  # In its vision tower too.
    ],
)
def test_the_merged_model_matches_peft(base_of, tmp_path, family, config, is_tied):
    base = base_of(family)
    adapter = oracle.save_adapter(base, tmp_path / "adapter", **config)
    run("merge", adapter, "--output", tmp_path / "merged")
    model = assert_matches_peft(tmp_path / "merged", base, adapter, config.get("vocab_size"))
    assert model.config.tie_word_embeddings == is_tied


@pytest.mark.parametrize("form", ["sharded", "pickled", "without its prefix"])
def test_other_forms_of_checkpoint(base_of, tmp_path, monkeypatch, form):
    base = shutil.copytree(base_of("gpt2"), tmp_path / "base")
    tensors = {key: value.clone() for key, value in load_file(base / "model.safetensors").items()}
    (base / "model.safetensors").unlink()
    if form == "sharded":
        oracle.load_base(base_of("gpt2")).save_pretrained(base, max_shard_size="60KB")
    elif form == "pickled":
        torch.save(tensors, base / "pytorch_model.bin")
    else:
        tensors = {key.removeprefix("transformer."): value for key, value in tensors.items()}
        save_file(tensors, base / "model.safetensors")
    monkeypatch.setattr(export, "SHARD_BYTES", 200_000)
    adapter = oracle.save_adapter(base, tmp_path / "adapter", **DORA)
    run("merge", adapter, "--output", tmp_path / "merged")
    assert_matches_peft(tmp_path / "merged", base, adapter)
    assert len([*(tmp_path / "merged").glob("model-*.safetensors")]) > 1


def test_a_quantised_base_is_written_dequantised(base_of, tmp_path):
    plain = base_of(hidden_size=64, intermediate_size=128)
    base = shutil.copytree(plain, tmp_path / "base")
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(plain, quantization_config=nf4, device_map="cpu")
    model.save_pretrained(base)
    reference = oracle.load_base(plain)
    reference.load_state_dict(model.dequantize(torch.float32).state_dict())
    reference.save_pretrained(tmp_path / "reference")
    adapter = oracle.save_adapter(tmp_path / "reference", tmp_path / "adapter", **DORA)
    run("inspect", adapter, "--base", base)
    run("merge", adapter, "--base", base, "--output", tmp_path / "merged")
    assert_matches_peft(tmp_path / "merged", tmp_path / "reference", adapter)


def test_the_type_is_the_bases_and_is_rounded_to_once(base, tmp_path, capsys):
    rounded = shutil.copytree(base, tmp_path / "base")
    oracle.load_base(base, torch.bfloat16).save_pretrained(rounded)
    adapter = oracle.save_adapter(rounded, tmp_path / "adapter", **DORA)
    run("merge", adapter, "--output", tmp_path / "narrow")
    assert "Merging: 100%" in capsys.readouterr().err
    run("merge", adapter, "--output", tmp_path / "wide", "--dtype", "float32")
    wide = assert_matches_peft(tmp_path / "wide", rounded, adapter)
    narrow = AutoModelForCausalLM.from_pretrained(tmp_path / "narrow")
    torch.testing.assert_close(narrow.state_dict(), wide.bfloat16().state_dict(), atol=0, rtol=0)


def test_it_takes_the_adapters_own_files_or_else_the_bases(base, adapter_dir, tmp_path):
    adapter = oracle.save_adapter(base, tmp_path / "adapter", vocab_size=GROWN)
    own = models.tiny_tokenizer()
    own.add_special_tokens({"eos_token": "<done>"})
    own.chat_template = "own {{ messages[0].content }}"
    own.save_pretrained(adapter)
    (adapter / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.3}')
    run("merge", adapter, "--output", tmp_path / "own")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "own")
    assert tokenizer.encode("the<done>") == own.encode("the<done>")
    assert tokenizer.chat_template == own.chat_template
    config = GenerationConfig.from_pretrained(tmp_path / "own")
    assert (config.temperature, config.eos_token_id) == (0.3, [models.EOS, models.VOCAB])

    run("merge", adapter_dir / "dora", "--output", tmp_path / "plain")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "plain")
    assert (len(tokenizer), tokenizer.chat_template) == (models.VOCAB, models.TEMPLATE)
    assert GenerationConfig.from_pretrained(tmp_path / "plain").eos_token_id == models.EOS


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"lora_bias": True}, r"adds .*\.bias, and LlamaForCausalLM has no such parameter"),
        ({"strength": 1e7}, "overflows torch.float16"),
    ],
)
def test_a_refusal_leaves_nothing(base, tmp_path, config, reason):
    adapter = oracle.save_adapter(base, tmp_path / "adapter", **config)
    with pytest.raises(DoraserveError, match=reason):
        run("merge", adapter, "--output", tmp_path / "merged", "--dtype", "float16")
    assert [*tmp_path.iterdir()] == [adapter]


def test_it_never_overwrites(adapter_dir, tmp_path, monkeypatch):
    output, write = tmp_path / "merged", export.Export.write
    output.mkdir()

    def overtaken(*arguments):
        (output / "config.json").write_text("mine")
        write(*arguments)

    monkeypatch.setattr(export.Export, "write", overtaken)
    with pytest.raises(DoraserveError, match="cannot write"):
        run("merge", adapter_dir / "dora", "--output", output)
    for taken in (output, output / "config.json"):
        with pytest.raises(DoraserveError, match="never overwritten"):
            run("merge", adapter_dir / "dora", "--output", taken)
    assert sorted(tmp_path.rglob("*")) == [output, output / "config.json"]
    assert (output / "config.json").read_text() == "mine"


def test_sigterm_leaves_nothing(adapter_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(export.Export, "write", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        run("merge", adapter_dir / "dora", "--output", tmp_path / "merged")
    assert not [*tmp_path.iterdir()]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_it_takes_less_memory_than_1_3_models(base, adapter_dir, tmp_path, pytestconfig):
    """On top of what a tiny merge takes, which is Python's and torch's own.

    The hard case: an adapted embedding that in float32 is as large as the whole model.
    """
    large = shutil.copytree(base, tmp_path / "base")
    config = json.loads((large / "config.json").read_text())
    config |= {"vocab_size": 60_000, "hidden_size": 1024, "intermediate_size": 10_000}
    (large / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    sizes = {models.VOCAB: 60_000, 72: 10_000}
    tensors = {}
    for key, tensor in load_file(base / "model.safetensors").items():
        shape = [sizes.get(size, size) for size in tensor.shape]
        hidden = 0 if "o_proj" in key or "down_proj" in key else -1
        shape[hidden] = 1024
        tensors[key] = torch.full(shape, 0.02, dtype=torch.bfloat16)
    save_file(tensors, large / "model.safetensors")
    adapter = tmp_path / "adapter"
    model = oracle.make_adapter(large, target_modules=["embed_tokens", "up_proj"], **DORA)
    model.save_pretrained(adapter, save_embedding_layers=False)
    words = [adapter_dir / "dora", tmp_path / "tiny", adapter, tmp_path / "large"]
    command = [sys.executable, "-c", PEAK, *words]
    printed = subprocess.check_output(command, text=True, cwd=pytestconfig.rootpath)
    floor, peak = (1024 * int(line) for line in printed.splitlines() if line.isdigit())
    assert peak - floor < 1.3 * (large / "model.safetensors").stat().st_size
