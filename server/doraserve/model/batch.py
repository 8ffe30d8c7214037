"""The packed batch: the tokens of all chunks in one row, and the integers that place them."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from dora_adapters.operator import TILE_WORDS, AdapterRows, Operator, Segment
from doraserve.model.job import Job
from doraserve.model.weights import Variant, Weights
from doraserve.scheduling.scheduler import Chunk, Limits


class Span(NamedTuple):
    """Neighbouring rows that run on one variant."""

    variant: Variant
    start: int
    stop: int


class QueryTile(NamedTuple):
    """Neighbouring rows of one sequence, which attend together."""

    row: int
    rows: int
    position: int  # Of the first row.
    first_page: int  # Where the sequence's pages start in `Batch.pages`.


QUERY_TILE_WORDS = len(QueryTile._fields)


class Bucket(NamedTuple):
    """All that a graph knows of a batch: its rows, each of one token, and if any has an adapter."""

    rows: int
    has_adapters: bool


class Batch:
    """Refilled for each forward pass. Its tensors never move, so graphs and tapes may keep them.

    They are sections of one int64 buffer, which reaches the device in one copy.
    """

    def __init__(
        self, operator: Operator, limits: Limits, page_size: int, max_length: int, query_rows: int
    ) -> None:
        self._operator = operator
        self.limits, self.page_size, self.query_rows = limits, page_size, query_rows
        sequences = max(limits.sequences, 2)  # The start-up check runs two.
        logits = sequences + limits.scores

        def tiles(rows: int, rows_in_each: int, words: int) -> int:
            return 1 + (sequences + rows // rows_in_each) * words

        sizes = {
            "tokens": limits.tokens,
            "positions": limits.tokens,
            "is_long": limits.tokens,
            "slots": limits.tokens,
            "logit_rows": logits,
            "adapters": tiles(limits.tokens, operator.tile_rows, TILE_WORDS),
            "logit_adapters": tiles(logits, operator.tile_rows, TILE_WORDS),
            "queries": tiles(limits.tokens, query_rows, QUERY_TILE_WORDS),
            "pages": sequences * -(-max_length // page_size),
        }
        # Even sizes keep each section on 16 bytes, so Triton compiles one form of each kernel.
        even = [size + size % 2 for size in sizes.values()]
        self._starts = dict(zip(sizes, accumulate(even, initial=0), strict=False))
        self._words = torch.empty(sum(even), dtype=torch.int64, device=operator.device)
        section = dict(zip(sizes, self._words.split(even), strict=True))

        self.tokens, self.positions = section["tokens"], section["positions"]
        self.is_long = section["is_long"]  # Whether the row's request is in the long rotary regime.
        self.slots = section["slots"]  # page * page_size + offset, or -1 for a row of padding
        self.logit_rows = section["logit_rows"]
        self.query_tiles = section["queries"]  # Their number, then each `QueryTile`.
        self.pages = section["pages"]
        self.adapters = AdapterRows([], section["adapters"])
        self.logit_adapters = AdapterRows([], section["logit_adapters"])
        # Called just before the layers are replayed, which leaves the GIL free for a long time.
        self.meanwhile: Callable[[], None] = lambda: None
        self.clear()

    def clear(self) -> None:
        """Let go of the last pass's adapters and weights, which may be waiting to be freed."""
        self.weights = Weights([])
        self.rows = self.logits = self.query_capacity = 0
        self.adapters.segments = self.logit_adapters.segments = []
        self.chunks: Sequence[Chunk[Job]] = []
        self.spans: list[Span] = []
        self.logit_spans: list[Span] = []
        self.queries: list[QueryTile] = []

    @property
    def layer_adapters(self) -> AdapterRows | None:
        """The adapters that the layers apply: none, if they are merged in already."""
        return None if self.weights.merged else self.adapters

    def fill(
        self,
        chunks: Sequence[Chunk[Job]],
        weights: Weights,
        in_flight: Mapping[Job, int],
        bucket: Bucket | None = None,
    ) -> None:
        """Pack `chunks`, padded to `bucket` if there is one.

        A token that the step in flight is still sampling is written as -1 less its index there.
        """
        sections = self.describe(chunks, weights, in_flight, bucket)
        host = np.empty(self._starts["pages"] + len(sections["pages"]), dtype=np.int64)
        for name, values in sections.items():
            host[self._starts[name] : self._starts[name] + len(values)] = values
        staged = self._operator.staged(torch.from_numpy(host))
        self._words[: len(host)].copy_(staged, non_blocking=True)

    def describe(
        self,
        chunks: Sequence[Chunk[Job]],
        weights: Weights,
        in_flight: Mapping[Job, int],
        bucket: Bucket | None,
    ) -> dict[str, Sequence[int]]:
        """Set the host's view of the batch. Returns what the buffer's sections are to hold."""
        size = self.page_size
        tokens, positions, is_long, slots, logit_rows, pages = (array("q") for _ in range(6))
        self.clear()
        self.chunks = chunks
        for chunk in chunks:
            job, start, stop = chunk.sequence, chunk.start, chunk.stop
            row, first_logit = len(tokens), len(logit_rows)
            tokens.extend(job.tokens[start:stop])
            if stop > len(job.tokens):
                tokens.append(-1 - in_flight[job])
            positions.extend(range(start, stop))
            is_long.extend([job.is_long] * (stop - start))
            slots.extend(job.pages[p // size] * size + p % size for p in range(start, stop))
            logit_rows.extend(row + position - start for position in chunk.scores)
            if chunk.draw is not None:
                logit_rows.append(len(tokens) - 1)
            for position in range(start, stop, self.query_rows):
                count = min(self.query_rows, stop - position)
                self.queries.append(QueryTile(row + position - start, count, position, len(pages)))
            pages.extend(job.pages[: -(-stop // size)])
            _extend(self.spans, job.variant, row, len(tokens))
            _extend(self.logit_spans, job.variant, first_logit, len(logit_rows))

        fillers = (tokens, 0), (positions, 0), (is_long, 0), (slots, -1), (logit_rows, 0)
        for values, filler in fillers:
            values.extend([filler] * (bucket.rows - len(values) if bucket else 0))
        self.weights, self.rows, self.logits = weights, len(tokens), len(logit_rows)
        self.query_capacity = bucket.rows if bucket else len(self.queries)
        return {
            "tokens": tokens,
            "positions": positions,
            "is_long": is_long,
            "slots": slots,
            "logit_rows": logit_rows,
            "adapters": self._tiles(self.adapters, self.spans, bucket),
            "logit_adapters": self._tiles(self.logit_adapters, self.logit_spans, bucket),
            "queries": [len(self.queries), *(word for tile in self.queries for word in tile)],
            "pages": pages,
        }

    def _tiles(self, rows: AdapterRows, spans: list[Span], bucket: Bucket | None) -> list[int]:
        rows.segments = [Segment(v.adapter, start, stop) for v, start, stop in spans if v.adapter]
        tiles = self._operator.tiles(rows.segments)
        rows.capacity = bucket.rows * bucket.has_adapters if bucket else tiles[0]
        return tiles


def _extend(spans: list[Span], variant: Variant, start: int, stop: int) -> None:
    if spans and spans[-1].variant is variant:
        start = spans.pop().start
    if stop > start:
        spans.append(Span(variant, start, stop))
