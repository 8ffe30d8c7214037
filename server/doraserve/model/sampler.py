"""From logits to tokens and log-probabilities, on the device."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from doraserve.model.job import Job
from doraserve.model.kernels import Kernels
from doraserve.scheduling.scheduler import Chunk


class Sampled(NamedTuple):
    """For each row of logits: the token that was drawn or scored, and the likeliest others."""

    tokens: Tensor
    logprobs: Tensor
    top_tokens: Tensor
    top_logprobs: Tensor


class Sampler:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels, self._send = kernels, kernels.operator.send

    def sample(self, logits: Tensor, chunks: Sequence[Chunk[Job]]) -> Sampled:
        """`logits` has a row for each position that `chunks` score or draw from, in order."""
        known: list[int] = []
        draws: list[tuple[Job, int]] = []
        for chunk in chunks:
            known += chunk.sequence.tokens[chunk.scores.start + 1 : chunk.scores.stop + 1]
            if chunk.draw is not None:
                known.append(-1)
                draws.append((chunk.sequence, chunk.draw))
        if len(draws) == len(known):
            tokens = self._draw(logits, draws)
        else:
            tokens = self._send(known)
            if draws:
                rows = self._send([row for row, token in enumerate(known) if token < 0])
                tokens[rows] = self._draw(logits[rows], draws)
        logprobs = self._kernels.log_probability(logits, tokens)
        count = min(max(chunk.sequence.sampling.top_logprobs for chunk in chunks), logits.shape[1])
        if not count:
            return Sampled(tokens, logprobs, tokens[:, None][:, :0], logprobs[:, None][:, :0])
        top = logits.topk(count)
        shift = self._kernels.log_probability(logits, top.indices[:, 0].contiguous())
        return Sampled(
            tokens, logprobs, top.indices, top.values - top.values[:, :1] + shift[:, None]
        )

    def _draw(self, logits: Tensor, draws: list[tuple[Job, int]]) -> Tensor:
        adjusted = [
            (row, job, draw) for row, (job, draw) in enumerate(draws) if job.sampling.adjusts(draw)
        ]
        if any(job.constraint for job, _ in draws):
            scores = self._constrained(logits, [job for job, _ in draws])
        else:
            scores = logits.clone() if adjusted else logits
        for row, job, draw in adjusted:
            self._adjust(scores[row], job, draw)
        if all(job.sampling.is_greedy for job, _ in draws):
            return self._kernels.pick(scores, None)
        width, settings = logits.shape[1], []
        for job, draw in draws:
            s = job.sampling
            top_k = s.top_k if 0 < s.top_k < width else width
            temperature = 0.0 if s.is_greedy else s.temperature
            settings.append((temperature, top_k, s.top_p, s.min_p, s.uniform(draw)))
        return self._kernels.pick(scores, self._send(settings, torch.float32))

    def _constrained(self, logits: Tensor, jobs: list[Job]) -> Tensor:
        size, masks = -(-logits.shape[1] // 8), bytearray()
        for job in jobs:
            if job.constraint:
                mask = job.constraint.allowed(job.tokens[job.prompt_length :])
                masks += mask[:size].ljust(size, b"\0")  # Vocabularies differ between adapters.
            else:
                masks += b"\xff" * size
        on_host = torch.frombuffer(masks, dtype=torch.uint8).view(-1, size)
        return self._kernels.keep_allowed(logits, self._send(on_host, torch.uint8))

    def _adjust(self, scores: Tensor, job: Job, draw: int) -> None:
        sampling, generated = job.sampling, job.tokens[job.prompt_length :]
        if sampling.repetition_penalty != 1:
            seen, penalty = self._send(list(set(job.tokens))), sampling.repetition_penalty
            values = scores[seen]
            scores[seen] = torch.where(values > 0, values / penalty, values * penalty)
        change = dict(sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in Counter(generated).items():
                cost = sampling.presence_penalty + count * sampling.frequency_penalty
                change[token] = change.get(token, 0.0) - cost
        if draw < sampling.min_tokens:
            change |= dict.fromkeys(job.stop_tokens, -1e30)  # A grammar may leave nothing else.
        if change:
            amounts = self._send(list(change.values()), torch.float32)
            scores.index_add_(0, self._send(list(change)), amounts)
