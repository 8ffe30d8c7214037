"""Recognised decoder layers, run as a few fused operations each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from doraserve.model.batch import Batch
from doraserve.model.kernels import Activation, AttentionLayer, Kernels, Norm
from doraserve.model.modules import Linear


@dataclass(frozen=True)
class Family:
    """Where a family's decoder layer departs from Llama's. Modules are named as in the layer."""

    layers: str = "layers"
    final_norm: str = "norm"
    attention: str = "self_attn"
    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None
    norm_offset: float = 0.0
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output: str = "o_proj"
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    is_gated: bool = True
    has_rotary: bool = True
    # The config's attributes for the activation, and for the factor on what each half adds.
    activation: str = "hidden_act"
    residual_scale: str | None = None
    rotary_by_layer_type: bool = False


LLAMA = Family()
GEMMA2 = Family(
    after_attention="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
    norm_offset=1.0,
    activation="hidden_activation",
)
FAMILIES = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "smollm3"], LLAMA),
    "gemma2": GEMMA2,
    "gemma3_text": replace(GEMMA2, rotary_by_layer_type=True),
    "gpt2": Family(
        layers="h",
        final_norm="ln_f",
        attention="attn",
        before_attention="ln_1",
        before_mlp="ln_2",
        qkv=("c_attn",),
        output="c_proj",
        gate_up=("c_fc",),
        down="c_proj",
        is_gated=False,
        has_rotary=False,
        activation="activation_function",
    ),
    "granite": Family(residual_scale="residual_multiplier"),
    "olmo2": Family(
        before_attention=None,
        after_attention="post_attention_layernorm",
        before_mlp=None,
        after_mlp="post_feedforward_layernorm",
    ),
    "phi3": Family(qkv=("qkv_proj",), gate_up=("gate_up_proj",)),
}
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class FusedLayer:
    attention: AttentionLayer
    qkv: Linear
    output: Linear
    gate_up: Linear
    down: Linear
    before_attention: Norm | None
    after_attention: Norm | None
    before_mlp: Norm | None
    after_mlp: Norm | None
    query_norm: Norm | None  # Over each head, or over all of them: its width says which.
    key_norm: Norm | None
    rotary: int | None  # Which pair of tables turns its queries and keys, if any does.


@dataclass(eq=False)
class FusedStack(nn.Module):
    """All of a model's decoder layers and its final norm, in the place of its first layer."""

    layers: Sequence[FusedLayer]
    final_norm: Norm
    activation: Activation
    is_gated: bool
    residual_scale: float
    # Given the hidden states, the rotary tables other than the first layer's.
    other_tables: Callable[[Tensor], list[Tensor]]
    kernels: Kernels
    batch: Batch

    def __post_init__(self) -> None:
        super().__init__()
        self.forget()

    def forget(self) -> None:
        """Drop what was recorded: the KV cache has moved."""
        linears = (x for y in self.layers for x in (y.qkv, y.output, y.gate_up, y.down))
        only_kernels = all(type(linear) is Linear for linear in linears)
        self._replay = self.kernels.replayable(self._run, self.batch) if only_kernels else self._run
        self.is_replayed = self._replay != self._run

    def forward(
        self, hidden: Tensor, *_: Any, position_embeddings: tuple[Tensor, ...] = (), **__: Any
    ) -> Tensor:
        inputs = hidden, *position_embeddings, *self.other_tables(hidden)
        return self._replay(*(x[0].contiguous() for x in inputs))[None]

    def _run(self, residual: Tensor, *tables: Tensor) -> Tensor:
        kernels, batch, x = self.kernels, self.batch, None
        rotaries = list(zip(tables[::2], tables[1::2], strict=True))
        for layer in self.layers:
            attention = layer.attention
            queries, keys = (n * attention.head_dim for n in (attention.heads, attention.kv_heads))
            qkv = layer.qkv.forward(self._add(x, residual, layer.before_attention))
            self._normalise(qkv, 0, queries, layer.query_norm)
            self._normalise(qkv, queries, keys, layer.key_norm)
            rotary = None if layer.rotary is None else rotaries[layer.rotary]
            kernels.rotate_and_store(qkv, rotary, attention, batch)
            x = layer.output.forward(kernels.attention(qkv, attention, batch))
            self._normalise(x, 0, x.shape[1], layer.after_attention)
            gate_up = layer.gate_up.forward(self._add(x, residual, layer.before_mlp))
            x = layer.down.forward(kernels.activate(gate_up, self.activation, self.is_gated))
            self._normalise(x, 0, x.shape[1], layer.after_mlp)
        return self._add(x, residual, self.final_norm)

    def _add(self, x: Tensor | None, residual: Tensor, norm: Norm | None) -> Tensor:
        """Add x to the residual, and return what the next half of a layer reads."""
        # There is no kernel for the sum alone, so without a norm one is computed and ignored.
        normed = self.kernels.add_norm(x, residual, norm or self.final_norm, self.residual_scale)
        return normed if norm else residual

    def _normalise(self, x: Tensor, first: int, width: int, norm: Norm | None) -> None:
        if norm:
            self.kernels.norm_columns(x, first, width // len(norm.weight), norm)


def fuse(
    decoder: Any,
    attention: dict[nn.Module, AttentionLayer],
    stacked: Callable[..., Linear],
    kernels: Kernels,
    batch: Batch,
) -> FusedStack | None:
    """Replace `decoder`'s layers, if they are recognised. `stacked` makes one `Linear` of many."""
    config = decoder.config
    family = FAMILIES.get(config.model_type)
    # Remote code may take a family's name for layers of its own.
    if family is None or not type(decoder).__module__.startswith("transformers.models."):
        return None
    activation = ACTIVATIONS.get(getattr(config, family.activation))
    if activation is None or getattr(config, "add_cross_attention", False):
        return None
    blocks = getattr(decoder, family.layers)
    attentions = [getattr(block, family.attention) for block in blocks]
    kinds = config.layer_types if family.rotary_by_layer_type else [None] * len(blocks)
    rotaries = list(dict.fromkeys(kinds))

    def norm(module: Any) -> Norm:
        if isinstance(module, nn.LayerNorm):
            return Norm(module.weight, module.eps, bias=module.bias)
        return Norm(module.weight, config.rms_norm_eps, family.norm_offset)

    def norm_in(parent: nn.Module, name: str | None) -> Norm | None:
        return norm(getattr(parent, name)) if name and hasattr(parent, name) else None

    def other_tables(hidden: Tensor) -> list[Tensor]:
        positions = batch.positions[None, : batch.rows]
        return [x for kind in rotaries[1:] for x in decoder.rotary_emb(hidden, positions, kind)]

    layers = [
        FusedLayer(
            attention[own],
            stacked(*(getattr(own, name) for name in family.qkv)),
            stacked(getattr(own, family.output)),
            stacked(*(getattr(layer.mlp, name) for name in family.gate_up)),
            stacked(getattr(layer.mlp, family.down)),
            norm_in(layer, family.before_attention),
            norm_in(layer, family.after_attention),
            norm_in(layer, family.before_mlp),
            norm_in(layer, family.after_mlp),
            norm_in(own, "q_norm"),
            norm_in(own, "k_norm"),
            rotaries.index(kind) if getattr(own, "use_rope", family.has_rotary) else None,
        )
        for layer, own, kind in zip(blocks, attentions, kinds, strict=True)
    ]
    scale = float(getattr(config, family.residual_scale)) if family.residual_scale else 1.0
    final_norm = norm(getattr(decoder, family.final_norm))
    stack = FusedStack(
        layers, final_norm, activation, family.is_gated, scale, other_tables, kernels, batch
    )
    setattr(decoder, family.layers, nn.ModuleList([stack]))
    setattr(decoder, family.final_norm, nn.Identity())
    return stack
