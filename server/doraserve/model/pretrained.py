"""Reads a checkpoint with transformers, and leaves of it the model that serves text."""

import logging
from importlib.util import find_spec
from typing import Any

import torch
from transformers import (
    AutoConfig,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from dora_adapters.base import Removed
from dora_adapters.checkpoint import auto_class
from doraserve.errors import StartupError
from doraserve.model.experts import is_experts
from doraserve.model.quantized import take_over_quantized
from doraserve.options import Options

log = logging.getLogger(__name__)

QUANTIZATIONS: dict[str, dict[str, Any]] = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "int8": {"load_in_8bit": True},
}


def pretrained(options: Options, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    where: dict[str, Any] = {
        "revision": options.revision,
        "trust_remote_code": options.trust_remote_code,
    }
    try:
        config = AutoConfig.from_pretrained(options.model, **where)
        if config.is_encoder_decoder:
            raise StartupError(f"{options.model} is an encoder-decoder model, which is not served")
        # Whole, since what a multimodal model adds around its decoder may change the logits.
        auto = auto_class(config)
        quantization = _quantization(options, config, device)
        loaded: Any = auto.from_pretrained(
            options.model,
            config=config,
            dtype=dtype,
            attn_implementation="eager",
            output_loading_info=True,
            **where | quantization,
        )
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        if "trust_remote_code" in str(error) and not options.trust_remote_code:
            raise StartupError(
                f"{options.model} needs code of its own; read it, then pass --trust-remote-code"
            ) from error
        raise StartupError(f"cannot load {options.model}: {error}") from error
    model, report = loaded
    _remove_towers(model)
    if missing := sorted(model.state_dict().keys() & set(report["missing_keys"])):
        raise StartupError(f"{options.model} has no weights for {', '.join(missing[:3])}")
    served: PreTrainedModel = model if quantization else model.to(device)
    served.eval().requires_grad_(False)
    return served


def prepare(model: PreTrainedModel, options: Options) -> None:
    """Bring a model from any source to the form that is checked and converted."""
    _remove_towers(model)
    kinds = take_over_quantized(model)
    if options.quantization and kinds != {options.quantization}:
        found = ", ".join(sorted(kinds)) or "not quantised"
        raise StartupError(f"--quantization is {options.quantization}, but the model is {found}")
    if kinds and any(map(is_experts, model.modules())):
        log.warning("bitsandbytes quantises only linear layers: the experts keep their full size")


def _quantization(
    options: Options, config: PreTrainedConfig, device: torch.device
) -> dict[str, Any]:
    """What `from_pretrained` needs for a quantised model."""
    saved, wanted = getattr(config, "quantization_config", None), options.quantization
    if wanted is not None and wanted not in QUANTIZATIONS:
        raise StartupError(f"--quantization must be {' or '.join(QUANTIZATIONS)}, not {wanted}")
    if not (saved or wanted):
        return {}
    if saved and (method := saved.get("quant_method", "bitsandbytes")) != "bitsandbytes":
        raise StartupError(f"checkpoints quantised with {method} are not served; use bitsandbytes")
    if not (find_spec("bitsandbytes") and find_spec("accelerate")):
        raise StartupError("a quantised base needs an extra: pip install '.[quantization]'")
    arguments: dict[str, Any] = {"device_map": {"": device}}
    if wanted and not saved:
        arguments["quantization_config"] = BitsAndBytesConfig(**QUANTIZATIONS[wanted])
    return arguments


def _remove_towers(model: PreTrainedModel) -> None:
    """Drop what a multimodal model has beside its decoder, which text never passes through."""
    whole, decoder = model.base_model, model.get_decoder()
    if model.config.get_text_config() is not model.config and decoder in whole.children():
        for name, child in list(whole.named_children()):
            if child not in (decoder, model.get_output_embeddings()):
                setattr(whole, name, Removed())
