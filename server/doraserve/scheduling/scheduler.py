"""Continuous batching: one budget of tokens for each step, running sequences first."""

from collections import Counter, deque
from dataclasses import dataclass
from itertools import count
from typing import Generic, TypeVar

from doraserve.scheduling.pages import PagePool
from doraserve.scheduling.sequence import Sequence

S = TypeVar("S", bound=Sequence)


@dataclass(frozen=True)
class Limits:
    """What one step may hold."""

    tokens: int
    sequences: int
    scores: int = 256  # Prompt positions to score: each needs a whole row of logits.


@dataclass(slots=True)
class Chunk(Generic[S]):
    """Positions `start` to `stop` of one sequence, in one step."""

    sequence: S
    start: int
    stop: int
    scores: range  # The positions whose logits score the next token of the prompt.
    draw: int | None  # Which generated token the last position samples, if it does.


class Scheduler(Generic[S]):
    """`plan` a step, run it, then `commit` each chunk. One more step may be planned meanwhile.

    A sequence that grows past `short_length` is rotated differently from its first token on, so
    it is preempted there and computed again.
    """

    def __init__(self, pool: PagePool, limits: Limits, short_length: int | None = None) -> None:
        self._short_length = short_length
        self.pool = pool
        self.limits = limits
        self.running: dict[S, None] = {}  # In order of admission.
        self.waiting = 0
        self.preemptions = 0
        self._lanes: dict[str, deque[S]] = {}
        self._running_in = Counter[str]()
        self._arrivals = count()
        self._tokens_left = self._scores_left = 0

    def add(self, sequence: S) -> None:
        sequence.arrival = next(self._arrivals)
        self._lanes.setdefault(sequence.lane, deque()).append(sequence)
        self.waiting += 1

    def remove(self, sequence: S) -> None:
        """Forget a sequence, wherever it is. Its planned chunks must not be committed."""
        if sequence in self.running:
            self._stop_running(sequence)
        elif sequence in self._lanes.get(sequence.lane, ()):
            self._stop_waiting(sequence)

    def plan(self) -> list[Chunk[S]]:
        self._tokens_left, self._scores_left = self.limits.tokens, self.limits.scores
        preemptions, chunks = self.preemptions, []
        for sequence in list(self.running):
            if sequence not in self.running or not self._has_room_for(sequence):
                continue
            if sequence.is_long != self._is_long(sequence):
                self._preempt(sequence)
            elif self._make_pages_for(sequence):
                chunks.append(self._chunk(sequence))
        # A step that had to preempt has no pages to spare. Nor may a sequence come back while its
        # last chunk is in flight, whose commit would index pages that are not yet computed.
        while self.waiting and self.preemptions == preemptions and (sequence_in := self._admit()):
            chunks.append(self._chunk(sequence_in))
        return chunks

    def commit(self, chunk: Chunk[S], token: int | None) -> None:
        """Record that a chunk has run, and the token that it sampled."""
        sequence = chunk.sequence
        self.pool.publish(sequence, chunk.stop)
        if token is None:
            return
        sequence.pending -= 1
        sequence.tokens.append(token)
        if token in sequence.stop_tokens:
            sequence.finish_reason = "stop"
        elif len(sequence.tokens) - sequence.prompt_length == sequence.max_tokens:
            sequence.finish_reason = "length"
        if sequence.finish_reason:
            self.remove(sequence)

    def _has_room_for(self, sequence: S) -> bool:
        return (
            self._tokens_left > 0
            and sequence.generated < sequence.max_tokens
            and (self._scores_left > 0 or not sequence.is_scoring)
        )

    def _make_pages_for(self, sequence: S) -> bool:
        """Preempt the newest sequences until this one has its pages, or is itself preempted."""
        while sequence in self.running and not self.pool.grow(sequence):
            self._preempt(next(reversed(self.running)))
        return sequence in self.running

    def _preempt(self, sequence: S) -> None:
        self._stop_running(sequence)
        self._lanes.setdefault(sequence.lane, deque()).appendleft(sequence)
        self.waiting += 1
        self.preemptions += 1

    def _is_long(self, sequence: S) -> bool:
        return self._short_length is not None and sequence.known > self._short_length

    def _admit(self) -> S | None:
        """Start the oldest sequence of the lane that has the fewest running."""
        if len(self.running) >= self.limits.sequences:
            return None
        heads = (lane[0] for lane in self._lanes.values())
        sequence = min(heads, key=lambda head: (self._running_in[head.lane], head.arrival))
        sequence.is_long = self._is_long(sequence)
        # The last token is always computed, for its logits, and so is any yet to be scored.
        reusable = sequence.scored if sequence.is_scoring else sequence.known - 1
        # Leave the running ones a page each, or the next step would undo this one.
        reserve = len(self.running)
        if not (self._has_room_for(sequence) and self.pool.admit(sequence, reusable, reserve)):
            return None
        if sequence.cached is None:
            sequence.cached = sequence.computed
        self._stop_waiting(sequence)
        self.running[sequence] = None
        self._running_in[sequence.lane] += 1
        return sequence

    def _chunk(self, sequence: S) -> Chunk[S]:
        start, scored = sequence.computed, sequence.scored
        stop = min(sequence.known, start + self._tokens_left)
        if sequence.is_scoring:
            stop = min(stop, scored + self._scores_left)
        scores = range(scored, max(scored, min(stop, sequence.prompt_length - 1)))
        draw = sequence.generated if stop == sequence.known else None
        sequence.computed, sequence.scored = stop, scores.stop
        sequence.pending += draw is not None
        self._tokens_left -= stop - start
        self._scores_left -= len(scores)
        return Chunk(sequence, start, stop, scores, draw)

    def _stop_running(self, sequence: S) -> None:
        del self.running[sequence]
        self.pool.release(sequence)
        self._running_in[sequence.lane] -= 1
        if not self._running_in[sequence.lane]:
            del self._running_in[sequence.lane]

    def _stop_waiting(self, sequence: S) -> None:
        self._lanes[sequence.lane].remove(sequence)
        if not self._lanes[sequence.lane]:
            del self._lanes[sequence.lane]
        self.waiting -= 1
