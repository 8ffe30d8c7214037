"""Runs the scheduler's plans: forward passes, then sampling, without waiting for the device."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from doraserve.model.graphs import Graphs
from doraserve.model.job import Job
from doraserve.model.sampler import Sampled, Sampler
from doraserve.model.served import ServedModel
from doraserve.model.weights import Weights
from doraserve.scheduling.scheduler import Chunk


class Token(NamedTuple):
    id: int
    logprob: float
    top: list[tuple[int, float]]  # The likeliest tokens at this position, if any were asked for.


class Result(NamedTuple):
    chunk: Chunk[Job]
    scored: list[Token]
    drawn: Token | None


@dataclass
class Launched:
    """A step that the device may still be running."""

    passes: list[tuple[list[Chunk[Job]], Sampled]] = field(default_factory=list)
    # The next step takes its input from here, on the device: the tokens, and each job's index.
    tokens: list[Tensor] = field(default_factory=list)
    index_of: dict[Job, int] = field(default_factory=dict)
    done: torch.cuda.Event | None = None

    def results(self) -> list[Result]:
        if self.done is not None:
            self.done.synchronize()
        results = []
        for chunks, sampled in self.passes:
            rows = zip(*(tensor.tolist() for tensor in sampled), strict=True)
            for chunk in chunks:
                count, tokens = chunk.sequence.sampling.top_logprobs, []
                for _ in range(len(chunk.scores) + (chunk.draw is not None)):
                    token, logprob, others, theirs = next(rows)
                    tokens.append(
                        Token(token, logprob, [*zip(others, theirs, strict=True)][:count])
                    )
                drawn = None if chunk.draw is None else tokens.pop()
                results.append(Result(chunk, tokens, drawn))
        return results


class Runner:
    def __init__(self, model: ServedModel) -> None:
        self.model = model
        self.graphs: Graphs | None = None
        # Whether to plan each step before the last one has ended. Under Triton's interpreter this
        # gains nothing, but runs what a GPU would.
        self.is_asynchronous = model.device.type == "cuda" or model.kernels.can_be_captured
        self._sampler = Sampler(model.kernels)

    @torch.inference_mode()
    def launch(self, plan: Sequence[Chunk[Job]], previous: Launched | None = None) -> Launched:
        """One forward pass for each set of weights in `plan`. `previous` is the step in flight."""
        groups: defaultdict[Weights, list[Chunk[Job]]] = defaultdict(list)
        # Rows with the same adapter go side by side, so that it is read once for all of them.
        for chunk in sorted(plan, key=lambda chunk: id(chunk.sequence.variant)):
            groups[chunk.sequence.variant.weights].append(chunk)
        launched, row = Launched(), 0
        for chunks in groups.values():
            sampled = self._sampler.sample(self.logits(chunks, previous), chunks)
            launched.tokens.append(sampled.tokens)
            on_host = Sampled(*(tensor.to("cpu", non_blocking=True) for tensor in sampled))
            launched.passes.append((chunks, on_host))
            for chunk in chunks:
                row += len(chunk.scores) + (chunk.draw is not None)
                launched.index_of[chunk.sequence] = row - 1
        launched.done = self.model.operator.mark()
        return launched

    @torch.inference_mode()
    def logits(self, chunks: Sequence[Chunk[Job]], previous: Launched | None = None) -> Tensor:
        """A row for each position that `chunks` score or draw from. They share their weights."""
        batch, weights = self.model.batch, chunks[0].sequence.variant.weights
        bucket = self.graphs.bucket_for(chunks) if self.graphs else None
        batch.fill(chunks, weights, previous.index_of if previous else {}, bucket)
        if previous and any(chunk.stop > len(chunk.sequence.tokens) for chunk in chunks):
            tokens = batch.tokens[: batch.rows]
            fed = torch.cat(previous.tokens)[(-1 - tokens).clamp(min=0)]
            tokens.copy_(torch.where(tokens < 0, fed, tokens))
        spans = batch.logit_spans
        if self.graphs and bucket:
            logits = self.graphs.replay(bucket)[: len(chunks)]
        else:
            logits = self.model.logits()
        for variant, start, stop in spans:
            if variant.vocab_size < logits.shape[1]:
                logits[start:stop, variant.vocab_size :] = -torch.inf
        return logits
