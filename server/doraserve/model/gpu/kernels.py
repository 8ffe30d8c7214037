"""Launches the model's Triton kernels. Grids depend only on what a graph holds fixed."""

import torch
import triton
from torch import Tensor

from dora_adapters.gpu.operator import TritonOperator
from doraserve.model.batch import Batch
from doraserve.model.gpu import attention, pointwise
from doraserve.model.kernels import Activation, AttentionLayer, Kernels, Norm

PREFILL_QUERIES = 64
NO_WINDOW = 2**30


class TritonKernels(Kernels):
    name = "triton"
    can_be_captured = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(TritonOperator(device, dtype))
        # Attention splits its positions until there are about this many programs.
        self.programs = 16
        if device.type == "cuda":
            self.programs = 4 * torch.cuda.get_device_properties(device).multi_processor_count

    def query_rows(self, group: int) -> int:
        return max(1, PREFILL_QUERIES // group)

    def add_norm(
        self, x: Tensor | None, residual: Tensor, norm: Norm, scale: float = 1.0
    ) -> Tensor:
        (rows, width), out = residual.shape, torch.empty_like(residual)
        pointwise.add_norm[(rows,)](
            x, scale, residual, out, width, *norm.operands, **_row_block(width)
        )
        return out

    def norm_columns(self, x: Tensor, first: int, count: int, norm: Norm) -> None:
        (rows, stride), width = x.shape, len(norm.weight)
        pointwise.norm_columns[rows, count](
            x, stride, first, width, *norm.operands, **_row_block(width)
        )

    def activate(self, x: Tensor, activation: Activation, is_gated: bool) -> Tensor:
        rows, width = len(x), x.shape[1] // (1 + is_gated)
        out = x.new_empty(rows, width)
        grid = rows, triton.cdiv(width, pointwise.ACTIVATE_BLOCK.value)
        pointwise.activate[grid](
            x, out, width, IS_GELU=activation == "gelu_tanh", IS_GATED=is_gated
        )
        return out

    def rotate_and_store(
        self, qkv: Tensor, rotary: tuple[Tensor, Tensor] | None, layer: AttentionLayer, batch: Batch
    ) -> None:
        cos, sin = (table.contiguous() for table in rotary) if rotary else (None, None)
        grid = len(qkv), triton.cdiv(layer.heads + 2 * layer.kv_heads, pointwise.ROTARY_HEADS.value)
        pointwise.rotate_and_store[grid](
            *(qkv, cos, sin, batch.slots, layer.keys, layer.values),
            TURNING=0 if cos is None else cos.shape[1],
            **self._shape(layer),
        )

    def attention(self, qkv: Tensor, layer: AttentionLayer, batch: Batch) -> Tensor:
        rows, tiles, shape = len(qkv), batch.query_capacity, self._shape(layer)
        splits = max(1, min(self.programs // (tiles * layer.kv_heads), attention.MAX_SPLITS.value))
        out = parts = qkv.new_empty(rows, layer.heads * layer.head_dim)
        log_sums = None
        if splits > 1:
            parts = qkv.new_empty((rows, layer.heads, splits, layer.head_dim), dtype=torch.float32)
            log_sums = qkv.new_empty((rows, layer.heads, splits), dtype=torch.float32)
        queries = (1 if tiles == rows else batch.query_rows) * layer.heads // layer.kv_heads
        # Sized for the 99 KiB of shared memory that the smaller GPUs have.
        head_bytes = shape["BLOCK_DIM"] * self.dtype.itemsize
        attention.attend[tiles, layer.kv_heads, splits](
            *(qkv, parts, log_sums, batch.query_tiles, batch.pages, layer.keys, layer.values),
            *(layer.scale, layer.window or NO_WINDOW, splits),
            SOFT_CAP=layer.soft_cap,
            QUERIES=_block(queries),
            POSITIONS=max(16, min(64, 16384 // head_bytes)),
            num_stages=2,
            **shape,
        )
        if splits > 1:
            attention.combine[(rows * layer.heads,)](
                parts, log_sums, out, splits, DIM=layer.head_dim, BLOCK_DIM=shape["BLOCK_DIM"]
            )
        return out

    def _shape(self, layer: AttentionLayer) -> dict[str, int]:
        return {
            "HEADS": layer.heads,
            "KV_HEADS": layer.kv_heads,
            "DIM": layer.head_dim,
            "PAGE": self.page_size,
            "BLOCK_DIM": _block(layer.head_dim),
        }


def _block(size: int) -> int:
    """A power of two, and at least the 16 that `tl.dot` needs."""
    return max(16, 1 << (size - 1).bit_length())


def _row_block(width: int) -> dict[str, int]:
    return {"BLOCK": _block(width), "num_warps": max(1, min(8, _block(width) // 256))}
