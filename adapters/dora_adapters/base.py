"""The frozen base model, as far as an adapter needs to know it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from dora_adapters.dora import projected, squared_norm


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

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Layout":
        layers = {}
        for path, module in model.named_modules():
            if isinstance(module, nn.Linear):
                layers[path] = Layer(module.out_features, module.in_features, False)
            elif isinstance(module, Conv1D | nn.Embedding):
                layers[path] = Layer(module.weight.shape[1], module.weight.shape[0], True)
        parameters = model.named_parameters(remove_duplicate=False)
        paths = {module: path for path, module in model.named_modules()}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        return cls(
            layers,
            {name: tuple(parameter.shape) for name, parameter in parameters},
            paths[embedding],
            paths[head],
            tied=embedding.weight is head.weight,
        )

    @property
    def vocab_size(self) -> int:
        return self.layers[self.embedding].in_features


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
