"""A base model that stays on disk, and is read one tensor at a time."""

import json
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from dora_adapters.base import Base, Layout

Readers = dict[str, Callable[[], Tensor]]


class Checkpoint(Base):
    """Raises `OSError` or `ValueError` if `model`, a folder or a Hub id, cannot be read.

    A checkpoint that transformers has to convert (pickled, quantised, or with its tensors under
    other names) is loaded whole instead.
    """

    def __init__(self, model: str, revision: str | None) -> None:
        config = AutoConfig.from_pretrained(model, revision=revision, trust_remote_code=False)
        self.name, self.revision, self.config = model, revision, config
        self.is_quantized = bool(getattr(config, "quantization_config", None))
        with torch.device("meta"):
            outline = auto_class(config).from_config(deepcopy(config), trust_remote_code=False)
        readers = None if self.is_quantized else self._on_disk(outline)
        if readers is None:
            outline = self._loaded()
            readers = {name: tensor.detach for name, tensor in outline.state_dict().items()}
        super().__init__(Layout.of(outline), torch.device("cpu"))
        self._readers = readers
        self.architecture = type(outline).__name__
        # Of the parameters and the saved buffers, in the model's order.
        self.shapes = {name: tuple(tensor.shape) for name, tensor in outline.state_dict().items()}
        self.dtype = self.parameter(f"{self.layout.embedding}.weight").dtype

    def parameter(self, name: str) -> Tensor:
        return self._readers[name]()

    def file(self, name: str) -> Path | None:
        found = cached_file(
            self.name, name, revision=self.revision, _raise_exceptions_for_missing_entries=False
        )
        return Path(found) if found else None

    def _shards(self) -> list[Path]:
        if single := self.file(SAFE_WEIGHTS_NAME):
            return [single]
        index = self.file(SAFE_WEIGHTS_INDEX_NAME)
        names = set(json.loads(index.read_bytes())["weight_map"].values()) if index else ()
        return [path for name in names if (path := self.file(name))]

    def _on_disk(self, outline: PreTrainedModel) -> Readers | None:
        """A reader for each of the model's tensors, if all are stored as they are used."""
        state, found = outline.state_dict(), {}
        for shard in self._shards():
            with safe_open(shard, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    # GPT-2 was saved without its head, and so without the prefix.
                    name = key if key in state else f"{outline.base_model_prefix}.{key}"
                    if name in state and [*state[name].shape] == file.get_slice(key).get_shape():
                        found[name] = partial(_read, shard, key)
        layout = Layout.of(outline)
        tables = f"{layout.embedding}.weight", f"{layout.head}.weight"
        if layout.tied and (stored := [found[name] for name in tables if name in found]):
            if len(stored) == 2 and not torch.equal(stored[0](), stored[1]()):
                return None
            found |= dict.fromkeys(tables, stored[0])
        return dict(found) if found.keys() == state.keys() else None

    def _loaded(self) -> PreTrainedModel:
        loaded: Any = auto_class(self.config).from_pretrained(
            self.name,
            revision=self.revision,
            dtype="auto",
            device_map="cpu" if self.is_quantized else None,
            trust_remote_code=False,
            output_loading_info=True,
        )
        model, report = loaded
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"it has no weights for {', '.join(missing[:3])}")
        if self.is_quantized:
            model = model.dequantize(model.dtype)
            del self.config.quantization_config
        plain: PreTrainedModel = model
        return plain


def auto_class(config: PreTrainedConfig) -> Any:
    """The class that makes the whole model, with its vision tower if it has one."""
    is_multimodal = (
        config.get_text_config() is not config
        and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    return AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM


def _read(shard: Path, key: str) -> Tensor:
    """Each tensor gets a mapping of its own, so that its pages leave memory with it."""
    with safe_open(shard, "pt") as file:
        tensor: Tensor = file.get_tensor(key)
    return tensor
