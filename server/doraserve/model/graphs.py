"""CUDA graphs for decode steps, in buckets of rows, with and without adapters.

A graph reads the batch's fixed buffers, and finds adapters through the addresses in them. So
loading, replacing or evicting an adapter captures nothing again. Only a merged copy, whose
weights lie elsewhere, gets graphs of its own, each at its first use.
"""

import logging
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from doraserve.model.batch import Bucket
from doraserve.model.job import Job
from doraserve.model.served import ServedModel
from doraserve.model.weights import Weights
from doraserve.scheduling.scheduler import Chunk

log = logging.getLogger(__name__)

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)


class Graphs:
    """Make it once the KV cache is in its final place."""

    def __init__(self, model: ServedModel) -> None:
        self.captures = 0
        self._model, self._batch = model, model.batch
        most = min(model.batch.limits.sequences, SIZES[-1])
        self._sizes = [*(size for size in SIZES if size < most), most]
        self._logits = torch.empty(most, model.layout.vocab_size, device=model.device)
        self._replays: WeakKeyDictionary[Weights, dict[Bucket, Callable[[], None]]]
        self._replays, self._refused = WeakKeyDictionary(), WeakSet[Weights]()
        if model.device.type == "cuda":
            self._stream, self._pool = (
                torch.cuda.Stream(model.device),
                torch.cuda.graph_pool_handle(),
            )

    @torch.inference_mode()
    def capture_base(self) -> None:
        for size in reversed(self._sizes):  # The largest first: the others reuse its memory.
            for has_adapters in (True, False):
                self._capture(self._model.base.weights, Bucket(size, has_adapters))

    def bucket_for(self, chunks: Sequence[Chunk[Job]]) -> Bucket | None:
        """The bucket whose graph can run `chunks`, if one can. This may refill the batch."""
        weights, has_adapters = chunks[0].sequence.variant.weights, False
        is_shared = weights is self._model.base.weights
        if len(chunks) > self._sizes[-1] or not (is_shared or weights.merged):
            return None
        for chunk in chunks:
            variant = chunk.sequence.variant
            if (
                chunk.stop - chunk.start > 1
                or chunk.draw is None
                or variant.embedding
                or variant.head
            ):
                return None
            has_adapters |= variant.adapter is not None
        bucket = Bucket(next(size for size in self._sizes if size >= len(chunks)), has_adapters)
        if bucket not in self._replays.get(weights, ()) and weights not in self._refused:
            try:
                self._capture(weights, bucket)
            except Exception:
                log.exception("Cannot capture a graph for a merged adapter; it runs without")
                self._refused.add(weights)
        return bucket if bucket in self._replays.get(weights, ()) else None

    def replay(self, bucket: Bucket) -> Tensor:
        """Run the batch, filled for `bucket`. The logits are good until the next replay."""
        self._replays[self._batch.weights][bucket]()
        return self._logits

    def _capture(self, weights: Weights, bucket: Bucket) -> None:
        def run() -> None:
            self._logits[: bucket.rows] = self._model.logits()

        self._batch.fill([], weights, {}, bucket)  # All padding, which writes no KV.
        on_gpu = self._model.device.type == "cuda"
        replay = self._graph(run) if on_gpu else self._rehearsal(run, bucket)
        self._replays.setdefault(weights, {})[bucket] = replay
        self.captures += 1

    def _graph(self, run: Callable[[], None]) -> Callable[[], None]:
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            run()  # Compiles kernels and sets up cuBLAS, which a capture does not allow.
            self._stream.synchronize()
            # Other threads go on loading adapters meanwhile.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                run()
            finally:
                graph.capture_end()
        main.wait_stream(self._stream)
        return graph.replay

    def _rehearsal(self, run: Callable[[], None], bucket: Bucket) -> Callable[[], None]:
        """A graph's stand-in under Triton's interpreter. Like a graph, it sees only the buffers."""

        def replay() -> None:
            self._batch.describe([], self._batch.weights, {}, bucket)
            run()

        return replay
