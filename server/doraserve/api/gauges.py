"""The metrics that are read from the engine at each scrape."""

import time
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from doraserve.engine import Engine


class Family(NamedTuple):
    """A metric and its values. It is a counter if its name ends in `_total`."""

    name: str
    text: str
    labels: tuple[str, ...]
    samples: tuple[tuple[tuple[str, ...], float], ...]

    def collect(self) -> Iterator[Metric]:
        kind = CounterMetricFamily if self.name.endswith("_total") else GaugeMetricFamily
        family = kind(self.name, self.text, labels=self.labels)
        for labels, value in self.samples:
            family.add_metric(labels, value)
        yield family


def render_gauges(engine: Engine) -> bytes:
    return b"".join(map(_render, (*_for_gateways(engine), *_residency(engine))))


@lru_cache(maxsize=64)  # Gateways scrape every 50 ms, and few values change in that time.
def _render(family: Family) -> bytes:
    return generate_latest(family)


def _for_gateways(engine: Engine) -> Iterator[Family]:
    """What gateways route by, under vLLM's names."""
    load, loaded = engine.load, engine.loaded
    yield _one("vllm:num_requests_waiting", "Requests that are not running yet.", load.waiting)
    yield _one("vllm:num_requests_running", "Requests in the batch.", load.running)
    used = load.held_pages / loaded.pages
    yield _one("vllm:kv_cache_usage_perc", "KV pages that requests hold, from 0 to 1.", used)
    page_size = loaded.runner.model.kernels.page_size
    cache = {"block_size": str(page_size), "num_gpu_blocks": str(loaded.pages)}
    yield _one("vllm:cache_config_info", "The size of the KV cache.", 1, cache)

    catalog, device = engine.adapters, engine.adapters.library.residency.tiers["device"]
    running = catalog.on_device()
    waiting = [n for n in engine.open_requests if n and n not in running and catalog.knows(n)]
    # There are no slots: this is how many fit if the rest are like those that are there.
    free = device.budget - device.used
    room = free * len(device) // device.used if device.used else len(waiting) + 1
    adapters = {
        "max_lora": str(len(running) + room),
        "running_lora_adapters": _listed(running),
        "waiting_lora_adapters": ",".join(waiting),
    }
    yield _one("vllm:lora_requests_info", "Adapters on the device.", int(time.time()), adapters)


@lru_cache(maxsize=1)
def _listed(names: frozenset[str]) -> str:
    return ",".join(sorted(names))


def _residency(engine: Engine) -> Iterator[Family]:
    library, kernels = engine.adapters.library, engine.loaded.runner.model.kernels
    tiers, merges = library.residency.tiers.items(), library.merges
    used = {name: tier.used for name, tier in tiers} | {"merged": merges.used}
    yield _by_tier("doraserve_adapter_bytes", "Bytes in use.", used)
    budget = {name: tier.budget for name, tier in tiers} | {"merged": merges.budget}
    yield _by_tier("doraserve_adapter_budget_bytes", "Bytes allowed.", budget)
    held = {name: len(tier) for name, tier in tiers} | {"merged": len(merges.versions)}
    yield _by_tier("doraserve_adapters", "Versions held.", held)
    evicted: dict[str, int] = {name: tier.evictions for name, tier in tiers}
    yield _by_tier("doraserve_adapter_evictions_total", "Evictions.", evicted)
    yield _one("doraserve_adapter_loads_total", "Versions read and prepared.", library.loads)
    yield _one("doraserve_preemptions_total", "Requests set back.", engine.load.preemptions)
    yield _one("doraserve_info", "What serves.", 1, kernels.description)
    fell_back = engine.loaded.fallback is not None
    yield _one("doraserve_kernel_fallback", "1 if a fast path failed its check.", fell_back)


def _one(name: str, text: str, value: float, labels: Mapping[str, str] | None = None) -> Family:
    labels = labels or {}
    return Family(name, text, tuple(labels), ((tuple(labels.values()), value),))


def _by_tier(name: str, text: str, values: Mapping[str, float]) -> Family:
    return Family(name, text, ("tier",), tuple(((tier,), value) for tier, value in values.items()))
