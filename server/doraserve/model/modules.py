"""The modules that stand in for a transformers model's own, and read the packed batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface

from dora_adapters.operator import Operator, Projection, Segment
from doraserve.model.batch import Batch
from doraserve.model.kernels import AttentionLayer, Kernels
from doraserve.model.weights import OwnEmbedding

ATTENTION = "doraserve"
# The attribute of an attention module that the registered function hands the work to.
ATTEND = "doraserve_attend"


class Linear(nn.Module):
    """Projection `index` of the batch's weights, with each row's adapter."""

    def __init__(self, operator: Operator, batch: Batch, index: int) -> None:
        super().__init__()
        self.operator, self.batch, self.index = operator, batch, index

    def forward(self, x: Tensor) -> Tensor:
        projection = self.batch.weights.projections[self.index]
        rows = x.flatten(0, -2).contiguous()
        y = self.operator.linear(rows, projection, self.batch.layer_adapters)
        return y.view(*x.shape[:-1], projection.out_features)


class Embedding(nn.Module):
    def __init__(self, table: Tensor, scale: float, operator: Operator, batch: Batch) -> None:
        super().__init__()
        self.table, self.scale, self.batch = table, scale, batch
        self.dtype = operator.activation_dtype

    def forward(self, ids: Tensor) -> Tensor:
        if not any(span.variant.embedding for span in self.batch.spans):
            vectors = F.embedding(ids, self.table).to(self.dtype)
        else:
            vectors = F.embedding(ids.clamp(max=len(self.table) - 1), self.table).to(self.dtype)
            for variant, start, stop in self.batch.spans:
                if variant.embedding:
                    rows = vectors[0, start:stop]
                    rows.copy_(_own_vectors(variant.embedding, ids[0, start:stop], rows))
        return vectors if self.scale == 1 else vectors * self.scale


def _own_vectors(own: OwnEmbedding, ids: Tensor, frozen: Tensor) -> Tensor:
    vectors = frozen if own.table is None else own.table[ids]
    if own.update is not None:
        change = own.update.a[:, ids].T.float() @ own.update.b.T.float()
        vectors = vectors + own.update.scale * change
        if own.update.gain is not None:
            vectors = vectors * own.update.gain
    if own.token_rows is not None:
        known, rows = own.token_rows
        index = torch.searchsorted(known, ids).clamp(max=len(known) - 1)
        vectors = torch.where((known[index] == ids)[:, None], rows[index], vectors)
    return vectors


class Head(nn.Module):
    """Logits, as wide as the largest vocabulary in the batch. The runner masks the surplus."""

    def __init__(self, projection: Projection, operator: Operator, batch: Batch) -> None:
        super().__init__()
        self.projection, self.operator, self.batch = projection, operator, batch

    def forward(self, hidden: Tensor) -> Tensor:
        x, operator, spans = hidden[0].contiguous(), self.operator, self.batch.logit_spans
        logits = operator.linear(x, self.projection, self.batch.logit_adapters)
        width = max((span.variant.vocab_size for span in spans), default=0)
        if width > logits.shape[1]:
            logits = F.pad(logits, (0, width - logits.shape[1]))
        for variant, start, stop in spans:
            own, rows = variant.head, x[start:stop]
            if own is None or variant.adapter is None:
                continue
            if own.projection is not None:
                adapted = operator.rows([Segment(variant.adapter, 0, len(rows))])
                own_logits = operator.linear(rows, own.projection, adapted)
                logits[start:stop, : variant.vocab_size] = own_logits
            if own.token_rows is not None:
                ids, weight = own.token_rows
                logits[start:stop, ids] = F.linear(rows, weight, own.token_bias)
        return logits[None]


def paged_attention(kernels: Kernels, layer: AttentionLayer, batch: Batch) -> Callable[..., Tensor]:
    """Attention for a block that runs as transformers wrote it, and has rotated q and k itself."""

    def attend(query: Tensor, key: Tensor, value: Tensor, _mask: None, **_: Any) -> Tensor:
        qkv = torch.cat([part[0].transpose(0, 1) for part in (query, key, value)], dim=1).flatten(1)
        kernels.rotate_and_store(qkv, None, layer, batch)
        return kernels.attention(qkv, layer, batch).view(1, len(qkv), layer.heads, layer.head_dim)

    return attend


def delegate_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    return getattr(module, ATTEND)(query, key, value, attention_mask, **options), None


AttentionInterface.register(ATTENTION, delegate_attention)
