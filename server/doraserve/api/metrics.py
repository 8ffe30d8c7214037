"""Prometheus metrics. docs/metrics.md lists them."""

import time
from collections.abc import Iterator, Mapping

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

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
REUSE, MAX_AGE = 200, 5.0


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()
        self._gauges, self._series = CollectorRegistry(), CollectorRegistry()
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
        self._gauges.register(_Gateway(engine))
        self._gauges.register(_Residency(engine))
        engine.observers.append(self._observe)

    def count_call(self, route: str, status: int) -> None:
        self._calls.labels(route, status).inc()
        self._is_stale = True

    def render(self) -> bytes:
        started = time.monotonic()
        age, is_idle = (
            started - self._rendered_at,
            not (self._engine and self._engine.open_requests),
        )
        if age > MAX_AGE or (self._is_stale and (is_idle or age > REUSE * self._cost)):
            self._rendered, self._is_stale = generate_latest(self._series), False
            self._rendered_at, self._cost = started, time.monotonic() - started
        return generate_latest(self._gauges) + self._rendered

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


class _Gateway(Collector):
    """The gauges that gateways route by, under vLLM's names."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine, load, loaded = self._engine, self._engine.load, self._engine.loaded
        yield _gauge(
            "vllm:num_requests_waiting", "Requests that are not running yet.", load.waiting
        )
        yield _gauge("vllm:num_requests_running", "Requests in the batch.", load.running)
        used = load.held_pages / loaded.pages
        yield _gauge("vllm:kv_cache_usage_perc", "KV pages that requests hold, from 0 to 1.", used)
        page_size = loaded.runner.model.kernels.page_size
        cache = {"block_size": str(page_size), "num_gpu_blocks": str(loaded.pages)}
        yield _gauge("vllm:cache_config_info", "The size of the KV cache.", 1, cache)

        catalog, device = engine.adapters, engine.adapters.library.residency.tiers["device"]
        running = catalog.on_device()
        waiting = [n for n in engine.open_requests if n and n not in running and catalog.knows(n)]
        # There are no slots: this is how many fit if the rest are like those that are there.
        free = device.budget - device.used
        room = free * len(device) // device.used if device.used else len(waiting) + 1
        adapters = {
            "max_lora": str(len(running) + room),
            "running_lora_adapters": ",".join(running),
            "waiting_lora_adapters": ",".join(waiting),
        }
        yield _gauge("vllm:lora_requests_info", "Adapters on the device.", time.time(), adapters)


class _Residency(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine, library = self._engine, self._engine.adapters.library
        tiers, merges = library.residency.tiers, library.merges
        used = GaugeMetricFamily("doraserve_adapter_bytes", "Bytes in use.", labels=["tier"])
        budget = GaugeMetricFamily(
            "doraserve_adapter_budget_bytes", "Bytes allowed.", labels=["tier"]
        )
        held = GaugeMetricFamily("doraserve_adapters", "Versions held.", labels=["tier"])
        evicted = CounterMetricFamily("doraserve_adapter_evictions", "Evictions.", labels=["tier"])
        for name, tier in tiers.items():
            used.add_metric([name], tier.used)
            budget.add_metric([name], tier.budget)
            held.add_metric([name], len(tier))
            evicted.add_metric([name], tier.evictions)
        used.add_metric(["merged"], merges.used)
        budget.add_metric(["merged"], merges.budget)
        held.add_metric(["merged"], len(merges.versions))
        yield from (used, budget, held, evicted)
        yield CounterMetricFamily(
            "doraserve_adapter_loads", "Versions read and prepared.", library.loads
        )
        yield CounterMetricFamily(
            "doraserve_preemptions", "Requests set back.", engine.load.preemptions
        )
        kernels = engine.loaded.runner.model.kernels
        about = {
            "kernels": kernels.name,
            "device": str(kernels.device),
            "dtype": str(kernels.dtype)[6:],
        }
        yield _gauge("doraserve_info", "What serves.", 1, about)
        fell_back = engine.loaded.fallback is not None
        yield _gauge("doraserve_kernel_fallback", "1 if a fast path failed its check.", fell_back)


def _gauge(name: str, text: str, value: float, labels: Mapping[str, str] | None = None) -> Metric:
    family = GaugeMetricFamily(name, text, labels=list(labels or ()))
    family.add_metric(list((labels or {}).values()), value)
    return family
