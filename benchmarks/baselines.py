"""transformers and PEFT, in this process."""

import time
import warnings

import torch
from peft import PeftModel
from peft.helpers import DoraCaching


def static_rate(model, batch, length, tokens):
    """Output tokens/s of one static batch, after a short warm-up."""

    def generate(length, tokens):
        inputs = torch.randint(100, min(10_000, model.config.vocab_size), (batch, length))
        options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        inputs = inputs.to(model.device)
        mask = torch.ones_like(inputs)
        model.generate(input_ids=inputs, attention_mask=mask, do_sample=False, **options).cpu()

    with torch.inference_mode(), DoraCaching():
        generate(2, 2)
        started = time.perf_counter()
        generate(length, tokens)
        return batch * tokens / (time.perf_counter() - started)


def with_adapter(model, folder):
    """`model` under PEFT, with the adapter in the model's own type, as PEFT is fastest."""
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(model, folder, autocast_adapter_dtype=False).eval()
