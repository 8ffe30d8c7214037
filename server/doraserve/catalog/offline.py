"""An adapter checked as a server checks it, against a base model that stays on disk."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, GenerationConfig

from dora_adapters.adapter import Adapter
from dora_adapters.checkpoint import Checkpoint
from dora_adapters.config import AdapterConfig
from dora_adapters.files import CONFIG, GENERATION_CONFIG, WEIGHTS, Files, digest
from dora_adapters.packed import PackedAdapter
from dora_adapters.parsing import read_json
from doraserve.catalog.sources import Sources
from doraserve.catalog.version import Preparer, Version, refusing
from doraserve.errors import InvalidRequestError, StartupError
from doraserve.model.defaults import GenerationDefaults
from doraserve.model.loading import _refuse_unhandled
from doraserve.model.served import ServedModel
from doraserve.model.tokenizer import Tokenizers
from doraserve.model.variants import Variants


@dataclass(frozen=True)
class Checked:
    adapter: Adapter
    base: Checkpoint
    version: Version
    files: Files  # All but the weights.
    base_generation_config: dict[str, Any]


def check(source: str, model: str | None, revision: str | None) -> Checked:
    """Raises what a server would. `model` defaults to the one that the adapter names."""
    with refusing(source):
        files = Sources([Path.cwd(), Path("/")]).fetch(source)
        model = model or AdapterConfig.parse(read_json(files, CONFIG)).base_model
        if not model:
            raise InvalidRequestError(f"{source} does not name its base model; give --base")
        base, generation, defaults = _open(model, revision)
        measure = _Measure(base)
        preparer = Preparer(measure, Tokenizers(model, revision), defaults, model)
        version = preparer.prepare(files, digest(files))
    small = {name: content for name, content in files.items() if name not in WEIGHTS}
    return Checked(measure.adapter, base, version, small, generation)


def _open(
    model: str, revision: str | None
) -> tuple[Checkpoint, dict[str, Any], GenerationDefaults]:
    try:
        config = AutoConfig.from_pretrained(model, revision=revision, trust_remote_code=False)
        _refuse_unhandled(config)
        base = Checkpoint(model, revision, config)
        if found := base.file(GENERATION_CONFIG):
            generation = GenerationConfig.from_pretrained(found.parent).to_diff_dict()
        else:
            generation = GenerationConfig.from_model_config(config).to_diff_dict()
        return base, generation, GenerationDefaults.parse(generation, frozenset())
    except (OSError, ValueError, RuntimeError, ImportError, KeyError, SafetensorError) as error:
        raise StartupError(f"cannot load the base model {model} (see --base): {error}") from error


class _Measure(Variants):
    """Keeps the adapter that a `Preparer` has bound, and counts its bytes in place of packing it.

    The counts are for serving in the base's type, and leave out the kernels' padding.
    """

    adapter: Adapter

    def __init__(self, base: Checkpoint) -> None:
        # Binding asks no more of it than of any `Base`.
        self.model, self.layout = cast(ServedModel, base), base.layout
        self._itemsize = base.dtype.itemsize

    def pack(self, adapter: Adapter) -> PackedAdapter:
        self.adapter, updates = adapter, adapter.updates.values()
        tensors = [
            *(matrix for update in updates for matrix in (update.a, update.b)),
            *(rows for _, rows in adapter.token_rows.values()),
            *adapter.parameters.values(),
        ]
        gains = sum(update.gain.nbytes for update in updates if update.gain is not None)
        size = gains + self._itemsize * sum(tensor.numel() for tensor in tensors)
        return PackedAdapter(torch.empty(size, dtype=torch.uint8, device="meta"), [], {})

    def merged_bytes(self, packed: PackedAdapter | None = None) -> int:
        paths = self.adapter.updates.keys() - {self.layout.embedding, self.layout.head}
        layers = (self.layout.layers[path] for path in paths)
        return self._itemsize * sum(layer.in_features * layer.out_features for layer in layers)
