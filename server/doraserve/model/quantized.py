"""Linear layers whose weights bitsandbytes has quantised. Activations are never quantised.

bitsandbytes' own int8 product picks outlier columns over the whole batch, so with it one request
would change another's answer.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from dora_adapters.operator import Operator
from doraserve.model.batch import Batch
from doraserve.model.modules import Linear


class Quantized(nn.Linear):
    """Takes over a bitsandbytes layer, which would rewrite its weight at its first call."""

    def __init__(self, layer: Any, codes: Tensor, kind: str) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        # A copy, because the loaded tensor may be a mapping of the checkpoint's file.
        self.weight, self.bias = nn.Parameter(codes.clone(), requires_grad=False), layer.bias
        self.kind = kind

    def dense(self) -> Tensor:
        """W: [out, in]."""
        raise NotImplementedError

    def product(self, x: Tensor) -> Tensor:
        """Wx."""
        return F.linear(x, self.dense().to(x.dtype))

    def forward(self, x: Tensor) -> Tensor:
        y = self.product(x)
        return y if self.bias is None else y + self.bias.to(y.dtype)


class FourBit(Quantized):
    def __init__(self, layer: Any) -> None:
        state = layer.weight.quant_state
        super().__init__(layer, layer.weight.data.view(torch.uint8), state.quant_type)
        self.state, self._library = state, import_module("bitsandbytes")  # It is an extra.

    def dense(self) -> Tensor:
        weight: Tensor = self._library.functional.dequantize_4bit(self.weight.data, self.state)
        return weight

    def product(self, x: Tensor) -> Tensor:
        y: Tensor = self._library.matmul_4bit(x, self.weight.data.t(), quant_state=self.state)
        return y


class EightBit(Quantized):
    def __init__(self, layer: Any) -> None:
        super().__init__(layer, layer.weight.data, "int8")
        largest = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
        self.steps: Tensor = largest.to(self.weight.device, torch.float32)[:, None] / 127

    def dense(self) -> Tensor:
        return self.weight * self.steps


class QuantizedLinear(Linear):
    """A projection whose weights stay in `layers`. A checkpoint may leave some unquantised."""

    def __init__(
        self, operator: Operator, batch: Batch, index: int, layers: Sequence[nn.Linear]
    ) -> None:
        super().__init__(operator, batch, index)
        self.layers = layers
        for layer in layers:
            if not isinstance(layer, Quantized):  # It too may be a mapping of the file.
                layer.weight.data = layer.weight.data.clone()

    def forward(self, x: Tensor) -> Tensor:
        projection, adapters = self.batch.weights.projections[self.index], self.batch.layer_adapters
        rows = x.flatten(0, -2).contiguous()
        y = torch.cat([_product(layer, rows) for layer in self.layers], dim=1)
        if projection.bias is not None:
            y += projection.bias
        if adapters is not None and adapters.capacity:
            self.operator.adapt(y, rows, projection, adapters)
        return y.view(*x.shape[:-1], projection.out_features)


def dense_weight(layer: nn.Linear) -> Tensor:
    return layer.dense() if isinstance(layer, Quantized) else layer.weight.data


def take_over_quantized(model: PreTrainedModel) -> set[str]:
    """Replace bitsandbytes' layers. Returns the kinds of quantisation found."""
    head, kinds = model.get_output_embeddings(), set()
    for path in [path for path, _ in model.named_modules()]:
        module = model.get_submodule(path)  # Not held in the list: each is freed as it goes.
        taker = {"Linear4bit": FourBit, "Linear8bitLt": EightBit}.get(type(module).__name__)
        if taker is None:
            continue
        layer: Any = taker(module)
        kinds.add(layer.kind)
        if module is head:  # Adapters may resize the head, or replace its rows.
            weight = nn.Parameter(layer.dense().to(model.dtype), requires_grad=False)
            layer = nn.Linear(layer.in_features, layer.out_features, device="meta")
            layer.weight, layer.bias = weight, module.bias
        model.set_submodule(path, layer)
    return kinds


def _product(layer: nn.Linear, x: Tensor) -> Tensor:
    if isinstance(layer, Quantized):
        return layer.product(x)
    return F.linear(x, layer.weight.to(x.dtype))
