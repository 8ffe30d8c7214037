"""A transformers model, converted to run a packed batch over a paged KV cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from dora_adapters.base import Base, Layout
from dora_adapters.operator import Projection
from doraserve.model.batch import Batch
from doraserve.model.experts import is_experts, keep_narrow
from doraserve.model.fused import fuse
from doraserve.model.kernels import Kernels
from doraserve.model.modules import ATTEND, Embedding, Head, Linear, paged_attention
from doraserve.model.quantized import Quantized, QuantizedLinear, dense_weight
from doraserve.model.recurrent import DeltaNet, is_delta_net, state_bytes
from doraserve.model.rotary import isolate_rotary
from doraserve.model.survey import survey_attention
from doraserve.model.weights import Variant, Weights
from doraserve.scheduling.scheduler import Limits


class Site(NamedTuple):
    """Where a linear layer went: its number in adapters' tables, and its place in a projection."""

    number: int
    projection: int
    columns: slice


class ServedModel(Base):
    """Takes `model` over. Its linear layers become projections, and are held only in that form."""

    def __init__(
        self, model: PreTrainedModel, kernels: Kernels, limits: Limits, max_length: int
    ) -> None:
        super().__init__(Layout.of(model), kernels.device)
        self.module, self.kernels, self.operator = model, kernels, kernels.operator
        self.projections: list[Projection] = []
        self.sites: dict[str, Site] = {}
        # By path: the layers of each projection that has a quantised one.
        self.quantized: dict[str, nn.Linear] = {}
        self.state_bytes = state_bytes(model)  # For each running request, beside its pages.
        attention = survey_attention(model)
        self.attention = list(attention.values())
        query_rows = min(kernels.query_rows(a.heads // a.kv_heads) for a in self.attention)
        self.batch = Batch(self.operator, limits, kernels.page_size, max_length, query_rows)

        self.short_length = isolate_rotary(model, self.batch, max_length)
        self._paths = {module: path for path, module in model.named_modules()}
        self._convert_tables()
        self._parameters = self._convert_small_parameters()
        self._frozen = {name: parameter.data for name, parameter in self._parameters.items()}
        self._stack = fuse(model.get_decoder(), attention, self._stacked, kernels, self.batch)
        if self._stack is None:
            for module, layer in attention.items():
                setattr(module, ATTEND, paged_attention(kernels, layer, self.batch))
            for module, path in self._paths.items():
                if self._is_linear(module) and path not in self.sites:
                    model.set_submodule(path, self._stacked(module))
            for module, path in self._paths.items():
                if is_delta_net(module):
                    model.set_submodule(path, DeltaNet(module, self.batch))
        del self._paths
        # Or transformers would look for padding among the tokens, and wait for the device to do so.
        model.config.get_text_config().pad_token_id = None
        self.base = Variant(Weights(self.projections), self.layout.vocab_size)

    @property
    def can_be_captured(self) -> bool:
        """Whether a pass is known not to wait for the device, as routing to experts may."""
        return self.kernels.can_be_captured and self._stack is not None and not self.quantized

    @property
    def is_replayed(self) -> bool:
        """Whether each pass calls `batch.meanwhile`."""
        return self._stack is not None and self._stack.is_replayed

    @property
    def page_bytes(self) -> int:
        elements = sum(2 * layer.kv_heads * layer.head_dim for layer in self.attention)
        return elements * self.kernels.page_size * self.kernels.dtype.itemsize

    def allocate_cache(self, pages: int) -> None:
        for layer in self.attention:
            shape = (pages, layer.kv_heads, self.kernels.page_size, layer.head_dim)
            layer.keys, layer.values = (self.kernels.empty_cache(*shape) for _ in range(2))
        if self._stack is not None:
            self._stack.forget()

    def logits(self) -> Tensor:
        """Run the batch as it is filled. The result: float32 [batch.logits, vocabulary]."""
        batch = self.batch
        with self._parameters_of(batch.weights):
            output = self.module(
                input_ids=batch.tokens[None, : batch.rows],
                position_ids=batch.positions[None, : batch.rows],
                logits_to_keep=batch.logit_rows[: batch.logits],
                use_cache=False,
            )
        logits: Tensor = output.logits[0].float()
        return logits

    def parameter(self, name: str) -> Tensor:
        path, _, leaf = name.rpartition(".")
        if path == self.layout.embedding:
            return self._table
        if path not in self.sites:
            return self._frozen[name]
        _, index, columns = self.sites[path]
        projection = self.projections[index]
        if leaf == "bias" and projection.bias is not None:
            return projection.bias[columns]
        if path in self.quantized:
            return dense_weight(self.quantized[path])
        weight = self.operator.dense(projection, columns).to(self.kernels.dtype)
        return self.layout.layers[path].oriented(weight)

    def projected(self, path: str, a: Tensor) -> Tensor:
        if path not in self.sites or path in self.quantized:
            return super().projected(path, a)
        _, index, columns = self.sites[path]
        return self.operator.project(a, self.projections[index], columns)

    @contextmanager
    def _parameters_of(self, weights: Weights) -> Iterator[None]:
        try:
            for name, value in weights.parameters.items():
                self._parameters[name].data = value
            yield
        finally:
            for name in weights.parameters:
                self._parameters[name].data = self._frozen[name]

    def _is_linear(self, module: nn.Module) -> bool:
        return self._paths[module] in self.layout.layers and not isinstance(module, nn.Embedding)

    def _convert_tables(self) -> None:
        model, layout = self.module, self.layout
        embedding: Any = model.get_input_embeddings()
        head = self.projections[self._stacked(model.get_output_embeddings()).index]
        # A copy, because the loaded tensor may be a mapping of the checkpoint's file.
        on_cpu = self.device.type == "cpu"
        self._table = head.weight if layout.tied and not on_cpu else embedding.weight.data.clone()
        scale = float(getattr(embedding, "scalar_embed_scale", 1))
        model.set_submodule(layout.head, Head(head, self.operator, self.batch))
        model.set_submodule(
            layout.embedding, Embedding(self._table, scale, self.operator, self.batch)
        )

    def _convert_small_parameters(self) -> dict[str, nn.Parameter]:
        """Norms and the like stay in their modules, in the type of the activations."""
        parameters = {}
        for module, path in self._paths.items():
            if not self._is_linear(module) and path != self.layout.embedding:
                if is_narrow := is_experts(module):
                    keep_narrow(module, self.operator.activation_dtype)
                for name, parameter in module.named_parameters(path, recurse=False):
                    wide = torch.promote_types(parameter.dtype, self.operator.activation_dtype)
                    parameter.data = parameter.data.to(
                        parameter.dtype if is_narrow else wide, copy=True
                    )
                    parameters[name] = parameter
        return parameters

    def _stacked(self, *modules: Any) -> Linear:
        paths = [self._paths[module] for module in modules]
        layers = [self.layout.layers[path] for path in paths]
        biases, index = [module.bias for module in modules], len(self.projections)
        if any(isinstance(module, Quantized) for module in modules):
            widths, depth = [layer.out_features for layer in layers], layers[0].in_features
            projection = self.operator.outline(widths, depth, biases, len(self.sites))
            self.quantized.update(zip(paths, modules, strict=True))
            linear: Linear = QuantizedLinear(self.operator, self.batch, index, modules)
        else:
            weights = [x.oriented(m.weight.data) for x, m in zip(layers, modules, strict=True)]
            projection = self.operator.stack(weights, biases, first_site=len(self.sites))
            for module in modules:  # Free each as it goes, so that the model is never held twice.
                module.weight = None
            linear = Linear(self.operator, self.batch, index)
        for path, (number, columns) in zip(paths, projection.sites(), strict=True):
            self.sites[path] = Site(number, index, columns)
        self.projections.append(projection)
        return linear
