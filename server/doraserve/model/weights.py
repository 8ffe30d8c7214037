"""What a request runs on: a set of weights, and an adapter on top of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from dora_adapters.adapter import TokenRows
from dora_adapters.dora import Update
from dora_adapters.operator import Projection
from dora_adapters.packed import PackedAdapter


@dataclass(frozen=True, eq=False)
class Weights:
    """The weights between the embedding and the head. One forward pass reads one set.

    The base's set serves nearly all adapters. A merged adapter has its own, and so has one that
    replaces a norm or a whole linear layer. Sets share whatever they do not change.
    """

    projections: Sequence[Projection]
    parameters: Mapping[str, Tensor] = field(default_factory=dict)
    merged: bool = False


@dataclass(frozen=True)
class OwnEmbedding:
    table: Tensor | None
    update: Update | None
    token_rows: TokenRows | None  # Sorted by id.


@dataclass(frozen=True)
class OwnHead:
    projection: Projection | None
    token_rows: TokenRows | None
    token_bias: Tensor | None


@dataclass(frozen=True, eq=False)
class Variant:
    """The base model, or one version of an adapter in one mode, ready on the device."""

    weights: Weights
    vocab_size: int
    adapter: PackedAdapter | None = None
    embedding: OwnEmbedding | None = None
    head: OwnHead | None = None
