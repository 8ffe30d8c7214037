"""An adapter checked as a server checks it, against a base model that stays on disk."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import GenerationConfig

from dora_adapters.adapter import Adapter
from dora_adapters.base import Layout
from dora_adapters.checkpoint import Checkpoint
from dora_adapters.config import AdapterConfig
from dora_adapters.files import CONFIG, GENERATION_CONFIG, WEIGHTS, Files, digest
from dora_adapters.packed import PackedAdapter
from dora_adapters.parsing import read_json
from doraserve.catalog.sources import Sources
from doraserve.catalog.version import Preparer, Version, refusing
from doraserve.errors import InvalidRequestError, StartupError
from doraserve.model import vetting
from doraserve.model.defaults import GenerationDefaults
from doraserve.model.pretrained import prepare, pretrained
from doraserve.model.tokenizer import Tokenizers
from doraserve.options import Options


@dataclass(frozen=True)
class Checked:
    adapter: Adapter
    base: Checkpoint
    version: Version
    files: Files  # All but the weights.
    base_generation_config: dict[str, Any]


def check(source: str, model: str | None, revision: str | None, to_serve: bool) -> Checked:
    """Raises what a server would. `model` defaults to the one that the adapter names.

    Unless it is `to_serve`, the base may be one that no server takes, and keeps its vision tower.
    """
    with refusing(source):
        files = Sources([Path.cwd(), Path("/")]).fetch(source)
        model = model or AdapterConfig.parse(read_json(files, CONFIG)).base_model
        if not model:
            raise InvalidRequestError(f"{source} does not name its base model; give --base")
        base, generation, defaults = _open(model, revision)
        if to_serve:
            base.layout = _served_layout(base)
        measure = _Measure(base)
        preparer = Preparer(base, measure, Tokenizers(model, revision), defaults, model)
        version = preparer.prepare(files, digest(files))
    small = {name: content for name, content in files.items() if name not in WEIGHTS}
    return Checked(measure.adapter, base, version, small, generation)


def _open(
    model: str, revision: str | None
) -> tuple[Checkpoint, dict[str, Any], GenerationDefaults]:
    try:
        base = Checkpoint(model, revision)
        if found := base.file(GENERATION_CONFIG):
            generation = GenerationConfig.from_pretrained(found.parent).to_diff_dict()
        else:
            generation = GenerationConfig.from_model_config(base.config).to_diff_dict()
        return base, generation, GenerationDefaults.parse(generation, frozenset())
    except (OSError, ValueError, RuntimeError, ImportError, KeyError, SafetensorError) as error:
        raise StartupError(f"cannot load the base model {model} (see --base): {error}") from error


@torch.no_grad()
def _served_layout(base: Checkpoint) -> Layout:
    """What a server keeps of the base. Refuses an architecture whose requests cannot be batched."""
    options = Options(base.name, revision=base.revision)
    plain = pretrained(options, torch.device("cpu"), base.dtype)
    try:
        prepare(plain, options)
        vetting.require_packable(plain)
    except Exception as error:  # An architecture that is unfit may fail in any way.
        kind = base.config.model_type
        raise StartupError(f"cannot serve {base.name} ({kind}): {error}") from error
    return Layout.of(plain)


class _Measure:
    """Keeps the adapter that a `Preparer` has bound, and counts its bytes in place of packing it.

    The counts are for serving in the base's type, and leave out the kernels' padding.
    """

    adapter: Adapter

    def __init__(self, base: Checkpoint) -> None:
        self.layout = base.layout
        self._itemsize, self._can_merge = base.dtype.itemsize, not base.is_quantized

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

    def merged_bytes(self, packed: PackedAdapter) -> int:
        if not self._can_merge:
            return 0
        paths = self.adapter.updates.keys() - {self.layout.embedding, self.layout.head}
        layers = (self.layout.layers[path] for path in paths)
        return self._itemsize * sum(layer.in_features * layer.out_features for layer in layers)
