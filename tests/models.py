"""Tiny random models, with a byte-level tokenizer and a chat template that takes tools."""

from copy import deepcopy

import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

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
GEMMA = GATED | WINDOW | {"head_dim": 16, "query_pre_attn_scalar": 5, "attention_bias": True}
EXPERTS = GATED | {"num_experts_per_tok": 2}
QWEN_EXPERTS = EXPERTS | {"num_experts": 4, "moe_intermediate_size": 24}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
# Each with its special features turned on. `model_type` is given where it is not the name.
MORE_FAMILIES = {
    "llama3": GATED | {"model_type": "llama", "rope_parameters": LLAMA3_ROPE, "mlp_bias": True},
    "qwen3": FAMILIES["qwen2"] | {"head_dim": 16, "tie_word_embeddings": True},
    "mistral": GATED | {"sliding_window": 11},
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": GEMMA | {"final_logit_softcapping": 2.0},
    "phi3": GATED | {"sliding_window": 11, "partial_rotary_factor": 0.5},
    "olmo2": GATED | {"attention_bias": True},
    "granite": GATED
    | {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2}
    | {"logits_scaling": 2.0, "tie_word_embeddings": True},
    "smollm3": FAMILIES["qwen2"] | {"no_rope_layers": [1, 0]},
    "mixtral": EXPERTS | {"num_local_experts": 4, "sliding_window": 11},
    "qwen2_moe": QWEN_EXPERTS | FAMILIES["qwen2"] | {"shared_expert_intermediate_size": 40},
    "qwen3_moe": QWEN_EXPERTS | {"head_dim": 16, "norm_topk_prob": True},
    "qwen3_5_text": GATED | HYBRID,
    "qwen3_5_moe_text": QWEN_EXPERTS | HYBRID | {"shared_expert_intermediate_size": 40},
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "patch_size": 4}
TOWER |= {"num_attention_heads": 2, "image_size": 8}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
QWEN_TOWER |= {"out_hidden_size": 48}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}
# Decoders that exist only inside a multimodal model.
INNER_FAMILIES = {
    "qwen2_5_vl_text": GATED | {"rope_parameters": MROPE},
    "qwen3_vl_text": GATED | {"rope_parameters": MROPE, "head_dim": 12},
}
# The family of the decoder, and the vision tower.
MULTIMODAL = {
    "gemma3": ("gemma3_text", TOWER),
    "mistral3": ("mistral", TOWER | {"model_type": "pixtral", "head_dim": 8}),
    "qwen2_5_vl": ("qwen2_5_vl_text", QWEN_TOWER),
    "qwen3_vl": ("qwen3_vl_text", QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": ("qwen3_5_text", QWEN_TOWER),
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


def tiny_config(family, **config):
    special = (FAMILIES | MORE_FAMILIES | INNER_FAMILIES).get(family, {})
    return deepcopy({"model_type": family} | SHARED | special | config)


def save_tiny(folder, family, seed=0, **config):
    torch.manual_seed(seed)
    if family in MULTIMODAL:
        decoder, tower = MULTIMODAL[family]
        parts = {"text_config": tiny_config(decoder, **config), "vision_config": dict(tower)}
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **parts))
    else:
        config = AutoConfig.for_model(**tiny_config(family, **config))
        model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # A slow decay, so that a state matters for many tokens.
            parameter.data -= 4
        if parameter.dim() == 1:  # At their initial values, norms and biases hide mistakes.
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
