"""Merged parameters, some rows at a time: in float32, a large embedding outweighs its model."""

import math
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from dora_adapters.adapter import Adapter, TokenRows
from dora_adapters.base import Base

BLOCK_ELEMENTS = 2**20


def merged_blocks(adapter: Adapter, base: Base, name: str) -> Iterator[tuple[Tensor, Tensor]]:
    """Consecutive rows of the parameter `name`, as stored: before the merge, and after it.

    Rows that the adapter adds to a table are only in the second.
    """
    path, _, leaf = name.rpartition(".")
    before = adapter.parameters[name] if name in adapter.parameters else base.parameter(name)
    if leaf != "weight" or before.dim() != 2:
        yield before, before
        return
    is_table = path in (base.layout.embedding, base.layout.head)
    length = adapter.vocab_size if is_table else len(before)
    step = math.ceil(BLOCK_ELEMENTS / before.shape[1])
    for start in range(0, length, step):
        rows = slice(start, min(start + step, length))
        part = replace(_narrowed(adapter, base, path, rows), parameters={name: before[rows]})
        yield before[rows], part.merged_parameter(base, name)


def _narrowed(adapter: Adapter, base: Base, path: str, rows: slice) -> Adapter:
    """The adapter of a model whose module `path` has only these rows."""
    updates, token_rows = {}, {}
    if (update := adapter.updates.get(path)) and base.layout.layers[path].transposed:
        updates[path] = replace(update, a=update.a[:, rows])
    elif update:
        gain = None if update.gain is None else update.gain[rows]
        updates[path] = replace(update, b=update.b[rows], gain=gain)
    if path in adapter.token_rows:
        ids, values = adapter.token_rows[path]
        inside = (ids >= rows.start) & (ids < rows.stop)
        token_rows[path] = TokenRows(ids[inside] - rows.start, values[inside])
    size = rows.stop - rows.start
    return replace(adapter, vocab_size=size, updates=updates, token_rows=token_rows)
