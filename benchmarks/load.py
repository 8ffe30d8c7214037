"""Drives a server over HTTP, and measures what its clients see."""

import asyncio
import json
import math
import random
import time
from dataclasses import dataclass, field
from itertools import pairwise, repeat

import aiohttp
import uvloop


@dataclass
class Result:
    tokens: int = 0
    seconds: float = 0.0
    first_tokens: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)

    @property
    def rate(self):
        return self.tokens / self.seconds


def percentile(values, share):
    return sorted(values)[int(share * (len(values) - 1))] if values else float("nan")


def prompts(count, length, vocab_size=10_000):
    """Random each time, so that no server's prefix cache helps."""
    return [random.choices(range(100, vocab_size), k=length) for _ in range(count)]


def zipf(names, count):
    weights = [1 / place for place in range(1, len(names) + 1)]
    return random.Random(0).choices(names, weights, k=count)


def completion(prompt, model, tokens, **more):
    """A streamed call of /v1/completions, which every peer answers."""
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    return "/v1/completions", body | streaming | {"ignore_eos": True} | more


def drive(url, calls, clients, beside=None, starts=None):
    """`clients` clients work through `calls`, each a path and a body. `beside` runs meanwhile.

    `starts` has the second before which each call is not sent.
    """

    async def run():
        result, pending = Result(), zip(calls, starts or repeat(0), strict=False)
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=3600)
        async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:

            async def client():
                for (path, body), start in pending:
                    await asyncio.sleep(started + start - time.perf_counter())
                    await _call(session, path, body, result)

            background = asyncio.create_task(beside(session)) if beside else None
            started = time.perf_counter()
            await asyncio.gather(*(client() for _ in range(clients)))
            result.seconds = time.perf_counter() - started
            if background and not background.cancel():
                background.result()
        return result

    return uvloop.run(run())


async def _call(session, path, body, result):
    started, moments, last, rest = time.perf_counter(), [], None, b""
    async with session.post(path, json=body) as response:
        if not response.ok:
            raise RuntimeError(f"{response.status}: {await response.text()}")
        if not body.get("stream"):
            last = await response.read()
        while data := await response.content.readany():
            *events, rest = (rest + data).split(b"\n\n")
            for event in events:
                if event.startswith(b"data: {"):
                    last = event[6:]
                    if b'"choices":[]' not in event:
                        moments.append(time.perf_counter())
    result.tokens += json.loads(last)["usage"]["completion_tokens"]
    result.first_tokens += [moment - started for moment in moments[:1]]
    result.gaps += [later - earlier for earlier, later in pairwise(moments)]


def interleaved(runs, rounds, seconds=math.inf):
    """The median result of each of `runs`. They take turns, so that drift favours none.

    One that has had `seconds` in all takes no more turns.
    """
    results = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            if sum(result.seconds for result in results[name]) < seconds:
                results[name].append(run())
    return {name: sorted(own, key=lambda r: r.rate)[len(own) // 2] for name, own in results.items()}
