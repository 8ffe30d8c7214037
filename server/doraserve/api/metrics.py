"""Prometheus metrics. docs/metrics.md lists them."""

import time

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from doraserve.api.gauges import render_gauges
from doraserve.engine import Engine
from doraserve.engine.generation import Generation

# Neither is a valid name for an adapter.
BASE, OTHER = "(base)", "(other)"
# Histograms take ten times the lines of counters, so fewer adapters have their own.
LABELLED_ADAPTERS, TIMED_ADAPTERS = 100, 32
SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
GAP_SECONDS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1, 5)
# Gateways scrape every 50 ms, for the gauges alone. Under load, the series of each adapter are
# reused for this many times as long as they took to render, and for at most MAX_AGE seconds.
REUSE, MAX_AGE = 500, 5.0


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()
        self._series = CollectorRegistry()
        self._engine: Engine | None = None
        self._labelled: set[str] = set()
        self._timed: set[str] = set()
        self._rendered, self._rendered_at, self._cost, self._is_stale = b"", 0.0, 0.0, True

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"doraserve_{name}", text, labels, registry=self._series)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            name = f"doraserve_{name}_seconds"
            return Histogram(name, text, ["adapter"], buckets=buckets, registry=self._series)

        ProcessCollector("doraserve", registry=self._series)
        self._calls = counter("http_requests", "HTTP calls.", "route", "status")
        self._requests = counter("requests", "Requests that were accepted.", "adapter", "outcome")
        self._prompt = counter("prompt_tokens", "Tokens of prompts.", "adapter")
        self._cached = counter("cached_tokens", "Of those, found in the prefix cache.", "adapter")
        self._generated = counter("generated_tokens", "Tokens generated.", "adapter")
        self._queue = histogram("queue", "From arrival to the first step.", SECONDS)
        self._first = histogram("time_to_first_token", "From arrival to the first token.", SECONDS)
        self._gap = histogram("time_between_tokens", "From one token to the next.", GAP_SECONDS)

    def attach(self, engine: Engine) -> None:
        self._engine = engine
        engine.observers.append(self._observe)

    def count_call(self, route: str, status: int) -> None:
        self._calls.labels(route, status).inc()
        self._is_stale = True

    def render(self) -> bytes:
        engine, started = self._engine, time.monotonic()
        age, is_idle = started - self._rendered_at, not (engine and engine.open_requests)
        if age > MAX_AGE or (self._is_stale and (is_idle or age > REUSE * self._cost)):
            self._rendered, self._is_stale = generate_latest(self._series), False
            self._rendered_at, self._cost = started, time.monotonic() - started
        return (render_gauges(engine) if engine else b"") + self._rendered

    def _observe(self, generation: Generation) -> None:
        usage, timing = generation.usage, generation.timing
        label = _label(generation.adapter, self._labelled, LABELLED_ADAPTERS)
        self._requests.labels(label, generation.outcome).inc()
        self._prompt.labels(label).inc(usage.prompt_tokens)
        self._cached.labels(label).inc(usage.cached_tokens)
        self._generated.labels(label).inc(usage.completion_tokens)
        label = _label(generation.adapter, self._timed, TIMED_ADAPTERS)
        for histogram, moment in ((self._queue, timing.started), (self._first, timing.first_token)):
            if moment is not None:
                histogram.labels(label).observe(moment - timing.arrived)
        observe = self._gap.labels(label).observe
        for gap in timing.gaps:
            observe(gap)
        self._is_stale = True


def _label(adapter: str | None, labelled: set[str], limit: int) -> str:
    if adapter is not None and len(labelled) < limit:
        labelled.add(adapter)
    return BASE if adapter is None else adapter if adapter in labelled else OTHER
