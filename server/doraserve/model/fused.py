"""Recognised decoder layers, run as a few fused operations each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from doraserve.model.batch import Batch
from doraserve.model.kernels import Activation, AttentionLayer, Kernels, Norm
from doraserve.model.modules import Linear


@dataclass(frozen=True)
class Family:
    """Where a family's decoder layer departs from Llama's. Norms are named as in the layer."""

    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None
    norm_offset: float = 0.0
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")


FAMILIES = {"llama": Family(), "qwen2": Family()}
ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class FusedLayer:
    attention: AttentionLayer
    qkv: Linear
    output: Linear
    gate_up: Linear
    down: Linear
    before_attention: Norm
    before_mlp: Norm


class FusedStack(nn.Module):
    """All of a model's decoder layers and its final norm, in the place of its first layer."""

    def __init__(
        self,
        layers: Sequence[FusedLayer],
        final_norm: Norm,
        activation: Activation,
        kernels: Kernels,
        batch: Batch,
    ) -> None:
        super().__init__()
        self.layers, self.final_norm, self.activation = layers, final_norm, activation
        self.kernels, self.batch = kernels, batch
        self.forget()

    def forget(self) -> None:
        """Drop what was recorded: the KV cache has moved."""
        self._replay = self.kernels.replayable(self._run, self.batch)

    def forward(
        self, hidden: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any
    ) -> Tensor:
        cos, sin = position_embeddings
        return self._replay(hidden[0], cos[0], sin[0])[None]

    def _run(self, residual: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        kernels, batch, x = self.kernels, self.batch, None
        for layer in self.layers:
            qkv = layer.qkv.forward(kernels.add_norm(x, residual, layer.before_attention))
            kernels.rotate_and_store(qkv, (cos, sin), layer.attention, batch)
            x = layer.output.forward(kernels.attention(qkv, layer.attention, batch))
            gate_up = layer.gate_up.forward(kernels.add_norm(x, residual, layer.before_mlp))
            x = layer.down.forward(kernels.gated(gate_up, self.activation))
        return kernels.add_norm(x, residual, self.final_norm)


def fuse(
    decoder: Any,
    attention: dict[nn.Module, AttentionLayer],
    stacked: Callable[..., Linear],
    kernels: Kernels,
    batch: Batch,
) -> FusedStack | None:
    """Replace `decoder`'s layers, if they are recognised. `stacked` makes one `Linear` of many."""
    family = FAMILIES.get(decoder.config.model_type)
    activation = ACTIVATIONS.get(getattr(decoder.config, "hidden_act", ""))
    if family is None or activation is None:
        return None

    def norm(module: Any) -> Norm:
        return Norm(module.weight, decoder.config.rms_norm_eps, family.norm_offset)

    layers = [
        FusedLayer(
            attention[layer.self_attn],
            stacked(*(getattr(layer.self_attn, name) for name in family.qkv)),
            stacked(layer.self_attn.o_proj),
            stacked(*(getattr(layer.mlp, name) for name in family.gate_up)),
            stacked(layer.mlp.down_proj),
            norm(layer.input_layernorm),
            norm(layer.post_attention_layernorm),
        )
        for layer in decoder.layers
    ]
    stack = FusedStack(layers, norm(decoder.norm), activation, kernels, batch)
    decoder.layers, decoder.norm = nn.ModuleList([stack]), nn.Identity()
    return stack
