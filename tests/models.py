"""Tiny random models, with a byte-level tokenizer and a chat template that takes tools."""

import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS, VOCAB = 0, 1, 275
TEMPLATE = (
    "{{ bos_token }}{% if tools %}Call in <tool_call>: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}\n{% endfor %}"
    "{% if add_generation_prompt %}{{ speaker | default('assistant') }}:{% endif %}"
)
SHARED = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
GATED = {"intermediate_size": 72, "num_key_value_heads": 2}
WINDOW = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": GATED | {"tie_word_embeddings": True},
    "qwen2": GATED | WINDOW | {"use_sliding_window": True},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}


def tiny_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("i", "n"), ("e", "r"), ("Ã", "©")]
    pieces = ["<bos>", "<eos>", *alphabet, *("".join(pair) for pair in merges)]
    backend = Tokenizer(BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", BOS)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=TEMPLATE
    )
    tokenizer.add_tokens([f"word{n}" for n in range(VOCAB - len(pieces))])
    return tokenizer


def save_tiny(folder, family, seed=0, **config):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **SHARED | FAMILIES.get(family, {}) | config)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # At their initial values, norms and biases hide mistakes.
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
