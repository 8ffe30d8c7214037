"""Launches the model's CPU kernels."""

import math
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dora_adapters.cpu.arena import huge_bytes
from dora_adapters.cpu.operator import CpuOperator
from dora_adapters.cpu.tape import Tape, output
from dora_adapters.cpu.tile import PAIRS, PANEL, tile_product
from dora_adapters.packed import OVERREAD
from doraserve.model.batch import Batch
from doraserve.model.cpu import attention, pointwise, sampling
from doraserve.model.kernels import Activation, AttentionLayer, Kernels, Norm, Stack
from doraserve.model.weights import Weights


class CpuKernels(Kernels):
    name = "numba"
    page_size = PANEL

    def __init__(self, dtype: torch.dtype) -> None:
        operator = CpuOperator(dtype)
        super().__init__(operator)
        self._is_paired = operator.is_paired

    def query_rows(self, group: int) -> int:
        return max(1, attention.TILE_QUERIES // group)

    def empty_cache(self, *shape: int) -> Tensor:
        size = math.prod(shape) * self.dtype.itemsize
        return huge_bytes(size + OVERREAD)[:size].view(self.dtype).view(shape)

    def replayable(self, stack: Stack, batch: Batch) -> Stack:
        # For each set of weights, a tape with the adapters' kernels and one without.
        recorded: WeakKeyDictionary[Weights, dict[bool, tuple[Tape, Tensor]]] = WeakKeyDictionary()
        fixed: list[Tensor] = []

        def replay(*inputs: Tensor) -> Tensor:
            if not fixed:
                fixed.extend(torch.empty(batch.limits.tokens, x.shape[1]) for x in inputs)
            tapes, has_adapters = (
                recorded.setdefault(batch.weights, {}),
                batch.adapters.capacity > 0,
            )
            if has_adapters not in tapes:
                tape = Tape()
                with tape.recording():
                    tapes[has_adapters] = tape, stack(*fixed)
            tape, result = tapes[has_adapters]
            for buffer, x in zip(fixed, inputs, strict=True):
                buffer[: batch.rows] = x
            batch.meanwhile()
            tape.replay(batch.rows)
            return result[: batch.rows]

        return replay

    def add_norm(
        self, x: Tensor | None, residual: Tensor, norm: Norm, scale: float = 1.0
    ) -> Tensor:
        rows, width = residual.shape
        out = output(rows, width)
        pointwise.add_norm(rows, x, scale, residual, out, width, *norm.operands)
        return out

    def norm_columns(self, x: Tensor, first: int, count: int, norm: Norm) -> None:
        rows, stride = x.shape
        pointwise.norm_columns(rows, x, stride, first, count, len(norm.weight), *norm.operands)

    def activate(self, x: Tensor, activation: Activation, is_gated: bool) -> Tensor:
        rows, width = len(x), x.shape[1] // (1 + is_gated)
        out = output(rows, width)
        pointwise.activate(rows, x, out, width, activation == "gelu_tanh", is_gated)
        return out

    def rotate_and_store(
        self, qkv: Tensor, rotary: tuple[Tensor, Tensor] | None, layer: AttentionLayer, batch: Batch
    ) -> None:
        cos, sin = rotary or (None, None)
        attention.rotate_and_store(self.dtype, 1 + self._is_paired(layer.head_dim))(
            len(qkv),
            *(qkv, layer.heads, layer.kv_heads, layer.head_dim),
            *(cos, sin, 0 if cos is None else cos.shape[1]),
            *(batch.slots, layer.keys, layer.values),
        )

    def attention(self, qkv: Tensor, layer: AttentionLayer, batch: Batch) -> Tensor:
        out = output(len(qkv), layer.heads * layer.head_dim)
        is_paired = self._is_paired(layer.head_dim)
        attention.attend(
            len(qkv),
            *(
                tile_product(PAIRS if is_paired else self.dtype).address,
                self.dtype.itemsize,
                1 + is_paired,
            ),
            *(qkv, out, layer.heads, layer.kv_heads, layer.head_dim),
            *(batch.query_tiles, batch.pages, layer.keys, layer.values),
            *(layer.scale, layer.window, layer.soft_cap),
        )
        return out

    def keep_allowed(self, logits: Tensor, masks: Tensor) -> Tensor:
        out = output(*logits.shape)
        sampling.keep_allowed(len(logits), logits, logits.shape[1], masks, out)
        return out

    def pick(self, logits: Tensor, settings: Tensor | None) -> Tensor:
        tokens = torch.empty(len(logits), dtype=torch.int64)
        scratch = None if settings is None else output(*logits.shape)
        sampling.pick(len(logits), logits, logits.shape[1], settings, scratch, tokens)
        return tokens

    def log_probability(self, logits: Tensor, tokens: Tensor) -> Tensor:
        out = torch.empty(len(logits))
        sampling.log_probability(len(logits), logits, logits.shape[1], tokens, out)
        return out
