"""An adapter that has been checked and bound to a base model."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from dora_adapters.base import Base
from dora_adapters.dora import Update, merged_weight

Kind = Literal["dora", "lora"]


class TokenRows(NamedTuple):
    """Rows that replace those of an embedding or a head, or are added to it."""

    ids: Tensor
    rows: Tensor


@dataclass(frozen=True)
class Adapter:
    """All that an adapter changes. Its tensors are on the CPU."""

    kind: Kind
    base_model: str | None
    vocab_size: int
    # By the path of a layer.
    updates: dict[str, Update]
    token_rows: dict[str, TokenRows]
    # Parameters that differ from the base's, by name. Updates and token rows apply on top.
    parameters: dict[str, Tensor]

    @property
    def rank(self) -> int:
        return max((update.rank for update in self.updates.values()), default=0)

    @property
    def modules(self) -> list[str]:
        """The names of the modules that it changes, without their parents'."""
        owners = (name.rpartition(".")[0] for name in self.parameters)
        paths = [*self.updates, *self.token_rows, *owners]
        return sorted({path.rpartition(".")[2] for path in paths})

    def merged_parameter(self, base: Base, name: str) -> Tensor:
        """A parameter with everything folded in, shaped as in a checkpoint, and not yet rounded."""
        path, _, leaf = name.rpartition(".")
        value = self.parameters[name] if name in self.parameters else base.parameter(name)
        if leaf != "weight":
            return value
        if path in (base.layout.embedding, base.layout.head):
            value = value[: self.vocab_size]
        if path in self.token_rows:
            ids, rows = self.token_rows[path]
            grown = torch.zeros(self.vocab_size, rows.shape[1])
            grown[: len(value)] = value.cpu()
            return grown.index_copy_(0, ids, rows.float())
        if path in self.updates:
            layer, update = base.layout.layers[path], self.updates[path].to(value.device)
            return layer.oriented(merged_weight(layer.oriented(value), update))
        return value
