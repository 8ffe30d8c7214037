"""The batched operator on the CPU. Activations are float32, whatever the weights are stored in.

A matrix [out, in] is stored as panels of PANEL outputs, each [in, PANEL], so that a product
reads it from start to end. The last panel is narrower if it has to be: nothing is padded.

Where the processor multiplies pairs, a bfloat16 matrix with an even `in` is stored as in / 2 pairs
for each output, and its input is rounded to pairs as well.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from dora_adapters.cpu import products
from dora_adapters.cpu.arena import Arena
from dora_adapters.cpu.tape import output
from dora_adapters.cpu.tile import MULTIPLIES_PAIRS, PAIRS, PANEL, ROWS, tile_product
from dora_adapters.dora import Update
from dora_adapters.operator import AdapterRows, Operator, Projection
from dora_adapters.packed import OVERREAD


class CpuOperator(Operator):
    tile_rows = 4 * ROWS

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.activation_dtype = torch.float32
        self._has_pairs = MULTIPLIES_PAIRS and dtype == torch.bfloat16
        self._arena = Arena()

    def linear(self, x: Tensor, projection: Projection, rows: AdapterRows | None) -> Tensor:
        x, rows = self._input(x), rows if rows and rows.capacity else None
        y = self._product(x, projection, 0, projection.out_features, projection.bias, rows)
        if rows:
            self.adapt(y, x, projection, rows)
        return y

    def product(self, x: Tensor, projection: Projection) -> Tensor:
        return self.linear(x, projection, None)

    def adapt(self, y: Tensor, x: Tensor, projection: Projection, rows: AdapterRows) -> None:
        x, plain = self._input(x), tile_product(self.dtype).address
        paired = tile_product(PAIRS).address if self._has_pairs else None
        products.adapt(
            len(x),
            *(plain, self.dtype.itemsize, paired, rows.tiles),
            *(x, projection.in_features, y, projection.bias),
            *_sites(projection),
        )

    def stack(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor | None], first_site: int
    ) -> Projection:
        projection = super().stack(weights, biases, first_site)
        return replace(projection, weight=self._arena.copy(projection.weight))

    def pack_weight(self, weight: Tensor) -> Tensor:
        weight = weight.to(self.dtype).contiguous()
        # Most float32 models are bfloat16 checkpoints widened. Keeping those narrow changes no
        # bit of any result, and halves the bytes that a step reads.
        if self.dtype == torch.float32 and not (weight.view(torch.int16)[:, ::2]).any():
            weight = weight.bfloat16()
        return self._to_panels(weight, spare=OVERREAD)

    def dense(self, projection: Projection, columns: slice) -> Tensor:
        first, last, wanted = _whole_panels(projection, columns)
        flat, depth = projection.weight, projection.in_features
        flat = flat.view(self.dtype) if flat.dtype == PAIRS else flat
        return self._from_panels(flat[first * depth : last * depth], depth)[wanted]

    def project(self, a: Tensor, projection: Projection, columns: slice) -> Tensor:
        first, last, wanted = _whole_panels(projection, columns)
        if projection.weight.dtype != PAIRS:
            return self._product(a.contiguous(), projection, first, last)[:, wanted].T
        # The norm needs more of A than one bfloat16 holds, so the remainder goes in a second.
        parts = self._input(torch.cat([a, a - a.bfloat16()]))
        high, low = self._product(parts, projection, first, last)[:, wanted].chunk(2)
        return (high + low).T

    def pack_update(self, update: Update) -> Update:
        a, b = (
            self._to_panels(m.to(self.dtype)).view(self.dtype).view(m.shape)
            for m in (update.a, update.b)
        )
        return replace(update, a=a, b=b)

    def _unpack_matrices(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        a, b = (self._from_panels(m.flatten(), m.shape[1]) for m in (a, b))
        return a, b

    def is_paired(self, depth: int) -> bool:
        """Whether a sum of `depth` terms is taken in pairs."""
        return self._has_pairs and depth % 2 == 0

    def _input(self, x: Tensor) -> Tensor:
        """x as the products read it."""
        if x.dtype == PAIRS or not self.is_paired(x.shape[1]):
            return x
        pairs = output(len(x), x.shape[1] // 2).view(PAIRS)
        products.to_pairs(len(x), x, x.shape[1], pairs)
        return pairs

    def _to_panels(self, matrix: Tensor, spare: int = 0) -> Tensor:
        if self.is_paired(matrix.shape[1]):
            matrix = matrix.flatten().view(PAIRS).view(len(matrix), -1)
        width, depth = matrix.shape
        whole = width - width % PANEL
        flat = matrix.new_empty(width * depth + spare)
        panels = matrix[:whole].unflatten(0, (whole // PANEL, PANEL))
        flat[: whole * depth].view(whole // PANEL, depth, PANEL).copy_(panels.mT)
        flat[whole * depth : width * depth].view(depth, width - whole).copy_(matrix[whole:].T)
        flat[width * depth :] = 0
        return flat

    def _from_panels(self, flat: Tensor, depth: int) -> Tensor:
        width, dtype = len(flat) // depth, flat.dtype
        if self.is_paired(depth):
            flat, depth = flat.view(PAIRS), depth // 2
        whole = width - width % PANEL
        panels = flat[: whole * depth].view(whole // PANEL, depth, PANEL).mT.flatten(0, 1)
        matrix = torch.cat([panels, flat[whole * depth :].view(depth, width - whole).T])
        return matrix.flatten().view(dtype).view(width, -1)

    def _product(
        self,
        x: Tensor,
        projection: Projection,
        first: int,
        last: int,
        bias: Tensor | None = None,
        coming: AdapterRows | None = None,
    ) -> Tensor:
        weight, (rows, depth) = projection.weight, x.shape
        size, y = weight.element_size(), output(rows, last - first)
        panels = weight.data_ptr() + first * depth * size
        products.multiply(
            rows,
            *(tile_product(weight.dtype).address, size, x, depth, panels, bias, y, last - first),
            *(coming.tiles if coming else None, *_sites(projection), self.dtype.itemsize),
        )
        return y


def _sites(projection: Projection) -> tuple[int, int, Tensor]:
    return projection.first_site, len(projection.bounds) - 1, _words(projection.bounds)


def _whole_panels(projection: Projection, columns: slice) -> tuple[int, int, slice]:
    """The first and last column of the panels around `columns`, and where those lie in them."""
    first = columns.start - columns.start % PANEL
    last = min(columns.stop + -columns.stop % PANEL, projection.out_features)
    return first, last, slice(columns.start - first, columns.stop - first)


@cache
def _words(values: tuple[int, ...]) -> Tensor:
    return torch.tensor(values)
