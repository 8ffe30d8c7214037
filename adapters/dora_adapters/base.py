"""The frozen base model, as far as an adapter needs to know it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from dora_adapters.dora import projected, squared_norm

# Where the decoder is: in a multimodal model, in one before transformers 4.52, and in a text model.
DECODERS = ("model.language_model.", "language_model.model.", "model.")


class Removed(nn.Module):
    """Marks where a multimodal model had a part that text never passes through."""


@dataclass(frozen=True)
class Layer:
    """A module that an adapter can update. An embedding maps `in_features` ids to vectors."""

    out_features: int
    in_features: int
    # Embeddings and GPT-2's Conv1D store W as [in, out].
    transposed: bool

    def oriented(self, weight: Tensor) -> Tensor:
        """A stored weight as [out, in], or the other way round."""
        return weight.T if self.transposed else weight


@dataclass(frozen=True)
class Layout:
    layers: Mapping[str, Layer]
    shapes: Mapping[str, tuple[int, ...]]  # Of every parameter, tied ones included.
    embedding: str
    head: str
    tied: bool
    removed: tuple[str, ...] = ()  # The paths of `Removed` modules.

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Layout":
        layers = {}
        for path, module in model.named_modules():
            # Some routers subclass nn.Linear, and return more than its product.
            if isinstance(module, nn.Linear) and "Router" not in type(module).__name__:
                layers[path] = Layer(module.out_features, module.in_features, False)
            elif isinstance(module, Conv1D | nn.Embedding):
                layers[path] = Layer(module.weight.shape[1], module.weight.shape[0], True)
        shapes = {n: tuple(p.shape) for n, p in model.named_parameters(remove_duplicate=False)}
        for path, layer in layers.items():
            if not layer.transposed:  # A 4-bit weight is stored as one column.
                shapes[f"{path}.weight"] = layer.out_features, layer.in_features
        paths = {module: path for path, module in model.named_modules()}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        return cls(
            layers,
            shapes,
            paths[embedding],
            paths[head],
            tied=embedding.weight is head.weight,
            removed=tuple(path for module, path in paths.items() if isinstance(module, Removed)),
        )

    @property
    def vocab_size(self) -> int:
        return self.layers[self.embedding].in_features

    def spellings(self, path: str) -> list[str]:
        """`path`, then its names where the same decoder is or is not in a multimodal model."""
        for prefix in DECODERS:
            if path.startswith(prefix):
                return [path, *(other + path.removeprefix(prefix) for other in DECODERS)]
        bare = path.removeprefix("language_model.")
        return [path, bare, f"language_model.{bare}"]

    def resolve(self, path: str) -> str | None:
        """This model's name for an adapter's module or parameter. None if it was removed."""
        if any(name.startswith(f"{x}.") for name in (path, f"model.{path}") for x in self.removed):
            return None
        return next((n for n in self.spellings(path) if n in self.layers or n in self.shapes), path)


class Base(ABC):
    """The weights that adapters are bound to. Nothing here writes to them."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout = layout
        self.device = device
        self._squared_norms: dict[str, Tensor] = {}

    @abstractmethod
    def parameter(self, name: str) -> Tensor:
        """A parameter, shaped as in the checkpoint."""

    def weight(self, path: str) -> Tensor:
        """A layer's W: [out, in]."""
        return self.layout.layers[path].oriented(self.parameter(f"{path}.weight"))

    def projected(self, path: str, a: Tensor) -> Tensor:
        """A layer's W A^T."""
        return projected(self.weight(path), a)

    def squared_norm(self, path: str) -> Tensor:
        """A layer's ||W||^2, which all adapters share."""
        if path not in self._squared_norms:
            self._squared_norms[path] = squared_norm(self.weight(path))
        return self._squared_norms[path]
