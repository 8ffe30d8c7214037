"""The batched operator, in plain torch: the definition that every kernel is tested against."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dora_adapters.device import Device
from dora_adapters.dora import Update, projected
from dora_adapters.packed import PackedAdapter


@dataclass(frozen=True, eq=False)
class Projection:
    """Up to three frozen linear layers that read the same input (q, k and v), stacked into one.

    Each layer is a *site*: a place where an adapter can act. Layer i is site `first_site + i`,
    and its outputs are columns `bounds[i]` to `bounds[i + 1]`.
    """

    weight: Tensor  # In the operator's own layout; `Operator.dense` reads it back.
    bias: Tensor | None
    in_features: int
    bounds: tuple[int, ...]
    first_site: int

    @property
    def out_features(self) -> int:
        return self.bounds[-1]

    def sites(self) -> Iterator[tuple[int, slice]]:
        for site, (start, stop) in enumerate(pairwise(self.bounds), self.first_site):
            yield site, slice(start, stop)


class Segment(NamedTuple):
    """Neighbouring rows of a batch that have the same adapter."""

    adapter: PackedAdapter
    start: int
    stop: int


TILE_WORDS = 3


@dataclass
class AdapterRows:
    """Which rows of a batch have which adapter. The other rows are the base model's.

    `segments` is the host's view. Kernels read `tiles`, int64 on the device: the number of
    tiles, then (adapter address, first row, rows) for each. A launch makes room for `capacity`
    tiles, which under a graph is more than there are.
    """

    segments: Sequence[Segment]
    tiles: Tensor
    capacity: int = 0


class Operator(Device):
    """Linear layers over a batch whose rows have different adapters, or none."""

    tile_rows = 16

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device)
        self.dtype = dtype
        self.activation_dtype = dtype

    def linear(self, x: Tensor, projection: Projection, rows: AdapterRows | None) -> Tensor:
        """y = g * (Wx + sB(Ax)) + bias, with each row's own A, B, s and g.

        x: [rows, in]; y: [rows, out].
        """
        y = self.product(x, projection)
        if rows is not None and rows.capacity:
            self.adapt(y, x, projection, rows)
        return y

    def product(self, x: Tensor, projection: Projection) -> Tensor:
        """Wx + bias."""
        return F.linear(x, projection.weight, projection.bias)

    def adapt(self, y: Tensor, x: Tensor, projection: Projection, rows: AdapterRows) -> None:
        """y = g * (y - bias + sB(Ax)) + bias', in place, on the rows that have an adapter.

        bias' is the adapter's own bias if it has one, and otherwise the layer's.
        """
        for adapter, start, stop in rows.segments:
            for site, columns in projection.sites():
                entry, width = adapter.entries[site], columns.stop - columns.start
                if not entry.rank:
                    continue
                update = self.unpack_update(adapter, site, width, projection.in_features)
                bias = 0.0 if projection.bias is None else projection.bias[columns].float()
                change = update.scale * (x[start:stop].float() @ update.a.T) @ update.b.T
                adapted = y[start:stop, columns].float() - bias + change
                if update.gain is not None:
                    adapted *= update.gain
                if entry.bias:
                    bias = adapter.read(entry.bias, torch.float32, width)
                y[start:stop, columns] = adapted + bias

    def tiles(self, segments: Iterable[Segment]) -> list[int]:
        """The contents of `AdapterRows.tiles`."""
        words = [0]
        for adapter, start, stop in segments:
            address = adapter.buffer.data_ptr()
            for row in range(start, stop, self.tile_rows):
                words += address, row, min(self.tile_rows, stop - row)
                words[0] += 1
        return words

    def rows(self, segments: Sequence[Segment]) -> AdapterRows:
        tiles = self.tiles(segments)
        return AdapterRows(segments, self.send(tiles), capacity=tiles[0])

    def stack(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor | None], first_site: int
    ) -> Projection:
        """One projection from the weights, each [out, in], and biases of several layers."""
        widths, depth = [len(weight) for weight in weights], weights[0].shape[1]
        weight = self.pack_weight(torch.cat([weight.to(self.device) for weight in weights]))
        return replace(self.outline(widths, depth, biases, first_site), weight=weight)

    def outline(
        self, widths: Sequence[int], depth: int, biases: Sequence[Tensor | None], first_site: int
    ) -> Projection:
        """A projection with no weight: enough for `adapt`, where the product is made elsewhere."""
        bias = None
        if any(part is not None for part in biases):
            pairs = zip(widths, biases, strict=True)
            parts = [torch.zeros(width) if b is None else b.detach() for width, b in pairs]
            bias = torch.cat([part.to(self.device, self.activation_dtype) for part in parts])
        return Projection(torch.empty(0), bias, depth, (0, *accumulate(widths)), first_site)

    def pack_weight(self, weight: Tensor) -> Tensor:
        """W: [out, in], rounded to the serving type and laid out for `product`."""
        return weight.to(self.dtype)

    def dense(self, projection: Projection, columns: slice) -> Tensor:
        """The rows of W that give `columns`, as [columns, in]. Not to be written to."""
        return projection.weight[columns]

    def project(self, a: Tensor, projection: Projection, columns: slice) -> Tensor:
        """W A^T in float32, for the norm. A: [rank, in]; the result: [columns, rank]."""
        return projected(self.dense(projection, columns), a)

    def pack_update(self, update: Update) -> Update:
        """`update` with A and B in the serving type, and ordered in memory for `adapt`."""
        return replace(update, a=update.a.to(self.dtype), b=update.b.to(self.dtype).T.contiguous())

    def unpack_update(self, adapter: PackedAdapter, site: int, width: int, depth: int) -> Update:
        """The float32 update that `adapter` holds for a site whose weight is [width, depth]."""
        entry = adapter.entries[site]
        a = adapter.read(entry.a, self.dtype, entry.rank, depth)
        b = adapter.read(entry.b, self.dtype, width, entry.rank)
        gain = adapter.read(entry.gain, torch.float32, width) if entry.gain else None
        a, b = self._unpack_matrices(a, b)
        return Update(a.float(), b.float(), entry.scale, gain)

    def _unpack_matrices(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return a, b.view(b.T.shape).T
