"""PEFT: it makes the tests' adapters, and in float32 it says what the right answer is."""

import json
import random
import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from doraserve.engine import Request

TOLERANCE = 1e-3
MIX = {
    "dora": {"use_dora": True, "r": 8},
    "lora": {"r": 3, "lora_alpha": 5},
    "wide": {"use_dora": True, "r": 40, "use_rslora": True, "layers_to_transform": [1]},
}


def load_base(base, dtype=torch.float32, vocab_size=None):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype, attn_implementation="eager")
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return model


def make_adapter(base, seed=0, strength=0.1, vocab_size=None, **config):
    """A PEFT model with all that trains moved off its initial value."""
    torch.manual_seed(seed)
    model = base if isinstance(base, torch.nn.Module) else load_base(base, vocab_size=vocab_size)
    if "layers_to_transform" in config and "target_modules" not in config:
        config["target_modules"] = ["q_proj", "v_proj", "up_proj", "qkv_proj", "c_attn"]
    config = {"task_type": "CAUSAL_LM", "target_modules": "all-linear"} | config
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(model, LoraConfig(**config))
    for name, parameter in model.named_parameters():
        if "magnitude" in name:
            parameter.data *= 1 + strength * torch.randn_like(parameter)
        elif parameter.requires_grad and "lora_A" not in name:
            parameter.data += strength * torch.randn_like(parameter)
    return model.eval()


def save_adapter(base, folder, **config):
    with warnings.catch_warnings(action="ignore"):
        make_adapter(base, **config).save_pretrained(folder)
    return folder


def save_mix(base, folder):
    for seed, (name, config) in enumerate(MIX.items()):
        save_adapter(base, folder / name, seed=seed, **config)
    return folder


def load_peft(base, adapter=None, dtype=torch.float32, vocab_size=None):
    model = load_base(base, dtype, vocab_size)
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(model, adapter).eval() if adapter else model


@torch.no_grad()
def log_softmax(model, tokens):
    return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def logprobs(model, prompt, generated):
    """Of each generated token, teacher-forced."""
    rows = log_softmax(model, [*prompt, *generated])[len(prompt) - 1 : -1]
    return rows.gather(1, torch.tensor(generated)[:, None])[:, 0]


def assert_matches(model, prompt, generated, found):
    expected = logprobs(model, prompt, generated)
    torch.testing.assert_close(torch.tensor(found), expected, atol=TOLERANCE, rtol=0)


def requests_for(adapters, lengths=(1, 17, 45), vocab_size=200, seed=0, **settings):
    """Sampled requests, for each adapter and each length of prompt."""
    rng = random.Random(seed)
    settings = {"max_tokens": 10, "temperature": 1, "ignore_eos": True} | settings
    return [
        Request(rng.choices(range(vocab_size), k=length), adapter=adapter, seed=length, **settings)
        for length in lengths
        for adapter in adapters
    ]


def assert_serves(engine, oracles, requests=None):
    """Run concurrent requests, and compare each with `oracles[its adapter]`."""
    requests = requests or requests_for(oracles)
    completions = engine.generate(requests, progress=False)
    for request, done in zip(requests, completions, strict=True):
        assert_matches(oracles[request.adapter], request.prompt, done.token_ids, done.logprobs)
    return completions


def mean_errors(engine, requests, exact, rounded):
    """Against float32 PEFT: the engine's, and that of PEFT itself in a narrower type."""
    ours, theirs = [], []
    for request, done in zip(requests, engine.generate(requests, progress=False), strict=True):
        expected, peft = (
            logprobs(each[request.adapter], request.prompt, done.token_ids)
            for each in (exact, rounded)
        )
        ours.append(torch.tensor(done.logprobs) - expected)
        theirs.append(peft - expected)
    return float(torch.cat(ours).abs().mean()), float(torch.cat(theirs).abs().mean())


def edit_config(folder, remove=(), **changes):
    path = folder / "adapter_config.json"
    config = {k: v for k, v in json.loads(path.read_text()).items() if k not in remove}
    path.write_text(json.dumps(config | changes))


def edit_tensors(folder, change):
    path = folder / "adapter_model.safetensors"
    tensors = change({key: tensor.clone() for key, tensor in load_file(path).items()})
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path)
