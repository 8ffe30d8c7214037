import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from doraserve.scheduling.pages import PagePool
from doraserve.scheduling.scheduler import Limits, Scheduler
from doraserve.scheduling.sequence import Sequence


class FakeModel:
    """Each KV slot remembers the whole prefix that was computed into it."""

    def __init__(self, page_size):
        self.page_size, self.slots, self.tokens, self.scored = page_size, {}, {}, {}

    def run(self, chunk):
        sequence = chunk.sequence
        tokens = self.tokens.setdefault(sequence, list(sequence.tokens))
        for position in range(chunk.stop):
            slot = sequence.pages[position // self.page_size], position % self.page_size
            prefix = sequence.namespace, tuple(tokens[: position + 1])
            if position >= chunk.start:
                self.slots[slot] = prefix
            assert self.slots[slot] == prefix
        assert all(chunk.start <= position < chunk.stop for position in chunk.scores)
        self.scored.setdefault(sequence, []).extend(chunk.scores)
        if chunk.draw is None:
            return None
        assert chunk.draw == len(tokens) - sequence.prompt_length
        tokens.append(sum(tokens) * 7 % 11)
        return tokens[-1]


@settings(max_examples=200)
@given(st.integers(0, 2**32), st.booleans())
def test_no_page_is_leaked_or_shared_wrongly_and_every_request_ends(seed, overlaps):
    rng = random.Random(seed)
    pool = PagePool(rng.randint(4, 20), rng.choice([2, 4]))
    tokens = rng.randint(2, 20)
    limits = Limits(tokens, rng.randint(1, tokens), scores=rng.randint(1, 6))
    scheduler, model = Scheduler(pool, limits), FakeModel(pool.page_size)
    capacity = pool.size * pool.page_size
    stems = [rng.choices(range(3), k=capacity) for _ in range(2)]
    arriving = []
    for _ in range(rng.randint(1, 25)):
        length = rng.randint(1, capacity - 1)
        arriving.append(
            Sequence(
                tokens=rng.choice(stems)[:length],
                max_tokens=rng.randint(1, capacity - length),
                stop_tokens=frozenset(rng.choice([(), (5,)])),
                namespace=rng.choice([b"a", b"b"]),
                lane=rng.choice("xyz"),
                scores_prompt=rng.random() < 0.3,
            )
        )
    everyone, live, cancelled, in_flight = list(arriving), [], set(), []

    def commit(results):
        for chunk, token in results:
            if chunk.sequence in live:
                scheduler.commit(chunk, token)
                if chunk.sequence.finish_reason:
                    live.remove(chunk.sequence)

    while arriving or live:
        while arriving and (not live or rng.random() < 0.3):
            live.append(arriving.pop())
            scheduler.add(live[-1])
        if rng.random() < 0.02:
            victim = live.pop(rng.randrange(len(live)))
            cancelled.add(victim)
            scheduler.remove(victim)
        plan = scheduler.plan()
        assert plan or in_flight or not live, "there is work, and none was planned"
        assert sum(chunk.stop - chunk.start for chunk in plan) <= limits.tokens
        assert sum(len(chunk.scores) for chunk in plan) <= limits.scores
        assert len(plan) <= limits.sequences
        results = [(chunk, model.run(chunk)) for chunk in plan]
        commit(in_flight if overlaps else results)
        in_flight = results if overlaps else []
        pool.check(scheduler.running)

    assert pool.held == scheduler.waiting == len(scheduler.running) == 0
    for sequence in set(everyone) - cancelled:
        assert sequence.tokens == model.tokens[sequence][: len(sequence.tokens)]
        assert len(sequence.tokens) - sequence.prompt_length <= sequence.max_tokens
        wanted = range(sequence.prompt_length - 1 if sequence.scores_prompt else 0)
        assert model.scored[sequence] == list(wanted)


def run(scheduler, *sequences):
    for sequence in sequences:
        scheduler.add(sequence)
    while plan := scheduler.plan():
        for chunk in plan:
            scheduler.commit(chunk, None if chunk.draw is None else 0)


@pytest.mark.parametrize(("namespace", "cached"), [(b"same", 8), (b"other", 0)])
def test_prefixes_are_shared_within_a_namespace(namespace, cached):
    scheduler = Scheduler(PagePool(16, 4), Limits(8, 4))
    run(scheduler, Sequence(tokens=list(range(12)), max_tokens=1, namespace=b"same"))
    again = Sequence(tokens=list(range(12)), max_tokens=1, namespace=namespace)
    run(scheduler, again)
    assert again.cached == cached


def test_a_flood_in_one_lane_does_not_starve_another():
    scheduler = Scheduler(PagePool(64, 4), Limits(8, 2))
    for _ in range(20):
        scheduler.add(Sequence(tokens=[1], max_tokens=3, lane="flood"))
    scheduler.add(late := Sequence(tokens=[1], max_tokens=3, lane="quiet"))
    assert late in [chunk.sequence for chunk in scheduler.plan()]
