"""The Python API, and what the engine does when things go wrong."""

import asyncio
import subprocess
import sys
import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families

from doraserve.api import metrics, replies
from doraserve.api.generate import GenerateFormat, GenerateRequest
from doraserve.engine import Engine, Options, Request, templates
from doraserve.engine.loop import StepLoop
from doraserve.errors import (
    DoraserveError,
    InvalidRequestError,
    NumericalError,
    QueueFullError,
    StartupError,
    UnavailableError,
)
from doraserve.model import host
from doraserve.model.sampler import Sampler
from doraserve.sizes import GiB, parse_size
from tests import oracle

LONG = {"max_tokens": 1000, "ignore_eos": True}


def gather(blocking, requests):
    async def run():
        return await asyncio.gather(
            *map(blocking.engine.generate, requests), return_exceptions=True
        )

    return blocking.run(run())


def test_async_streaming(base, adapter_dir, tmp_path):
    async def main():
        options = Options(str(base), device="cpu", store_dir=tmp_path, source_root=[adapter_dir])
        async with await Engine.start(options) as engine:
            await engine.adapters.load("a", "dora")
            request = Request("the", adapter="a", max_tokens=50)
            return [piece async for piece in engine.stream(request)], await engine.generate(request)

    pieces, whole = asyncio.run(main())
    assert "".join(piece.text for piece in pieces) == whole.text


def test_batch_generation_keeps_its_order_and_shows_progress(base, adapter_dir, start, capsys):
    engine = start(base, adapter_dir=adapter_dir, max_running=2, max_queue=0)
    names = ["wide", None, "dora"] * 4
    done = engine.generate(Request("x", adapter=name, max_tokens=2) for name in names)
    assert [completion.adapter for completion in done] == names
    assert "12/12" in capsys.readouterr().err


def test_the_engine_imports_without_the_web_stack():
    absent = ["fastapi", "pydantic", "uvicorn", "prometheus_client", "peft", "llguidance"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); import doraserve.engine"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_request_that_fails_fails_alone(base, start, tmp_path, monkeypatch):
    folder = oracle.save_adapter(base, tmp_path / "a")
    oracle.edit_tensors(folder, lambda tensors: {key: 1e30 * t for key, t in tensors.items()})
    engine, adjust = start(base), Sampler._adjust
    engine.load("overflows", folder)

    def faulty(self, scores, job, draw):
        return 1 / 0 if draw == 5 else adjust(self, scores, job, draw)

    monkeypatch.setattr(Sampler, "_adjust", faulty)
    good = Request([3, 4], max_tokens=200, temperature=1, seed=1, ignore_eos=True)
    bad = [Request("x", adapter="overflows"), Request("x", logit_bias={3: 1}, **LONG)]
    done, overflowed, crashed = gather(engine, [good, *bad])
    assert (type(overflowed), type(crashed)) == (NumericalError, DoraserveError)
    assert done.tokens == engine.generate([good], False)[0].tokens
    assert engine.engine.load.held_pages == 0


@pytest.mark.parametrize("fate", ["died", "stuck"])
def test_a_dead_or_stuck_engine_answers_every_open_request(fate, base, start, monkeypatch):
    engine, release = start(base, step_timeout=0.5), threading.Event()
    monkeypatch.setattr(StepLoop, "step", lambda _: release.wait() if fate == "stuck" else 1 / 0)
    results = gather(engine, [Request("x")] * 3)
    release.set()
    assert [type(result) for result in results] == [UnavailableError] * 3
    assert fate in engine.engine.failure


def test_a_reader_that_stalls_is_dropped(base, tmp_path, monkeypatch):
    monkeypatch.setattr(replies, "STALL_SECONDS", 0.05)
    sent = []

    async def send(message):
        sent.append(message["type"])
        if "body" in message:
            await asyncio.Event().wait()

    async def main():
        options = Options(str(base), device="cpu", store_dir=tmp_path)
        async with await Engine.start(options) as engine, asyncio.timeout(60):
            request, form = Request("x", ignore_eos=True), GenerateFormat(GenerateRequest())
            reply = replies.Reply(engine, [request], form, stream=True)
            await reply({"state": {}}, asyncio.Event().wait, send)
            assert not engine.open_requests

    asyncio.run(main())
    assert sent == ["http.response.start", "http.response.body"]


def test_adapters_past_the_limits_share_a_label(base, adapter_dir, start, monkeypatch):
    monkeypatch.setattr(metrics, "LABELLED_ADAPTERS", 2)
    monkeypatch.setattr(metrics, "TIMED_ADAPTERS", 1)
    engine, kept = start(base, adapter_dir=adapter_dir), metrics.Metrics()
    kept.attach(engine.engine)
    first, second, third = sorted(path.name for path in adapter_dir.iterdir())[:3]
    for name in (None, first, second, third):
        engine.generate([Request("x", adapter=name, max_tokens=1)], False)
    labels = {
        family.name: {sample.labels.get("adapter") for sample in family.samples}
        for family in text_string_to_metric_families(kept.render().decode())
    }
    assert labels["doraserve_requests"] == {"(base)", first, second, "(other)"}
    assert labels["doraserve_queue_seconds"] == {"(base)", first, "(other)"}


def test_a_flood_fills_the_queue_but_leaves_others_a_way_in(base, adapter_dir, start):
    engine = start(base, adapter_dir=adapter_dir, max_running=2, max_queue=10)
    *flood, other = gather(
        engine, [Request("x", max_tokens=5)] * 20 + [Request("x", adapter="dora")]
    )
    assert sum(isinstance(result, QueueFullError) for result in flood) == 10
    assert other.adapter == "dora"


TEMPLATES = {
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}": "more than",
    "{{ 'a' * 10 ** 10 }}": "MemoryError|too large",
    "{{ 'a' * 10 ** 8 }}": "characters|too large",
    "{{ ''.__class__.__mro__ }}": "unsafe",
    "{{ raise_exception('roles must alternate') }}": "roles must alternate",
    "{% if %}": "Expected an expression",
}


def test_an_adapters_template_is_bounded_and_sandboxed(base, start, tmp_path, monkeypatch):
    monkeypatch.setattr(templates, "SECONDS", 3)
    engine, folder = start(base), oracle.save_adapter(base, tmp_path / "a")
    request = Request(messages=[{"role": "user", "content": "x"}], adapter="a", max_tokens=1)
    for template, message in TEMPLATES.items():
        (folder / "chat_template.jinja").write_text(template)
        engine.load("a", folder)
        with pytest.raises(InvalidRequestError, match=message):
            engine.generate([request], False)
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\ny")
    engine.load("a", folder)
    assert engine.generate([request], False)[0].usage.prompt_tokens == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 2000}, "model's 1024"),
        ({"max_model_len": 1000, "kv_cache_memory": 100_000}, "KV cache"),
        ({"kv_cache_memory": 10**15}, "--memory-fraction"),
        ({"device": "cuda:99"}, "CUDA devices"),
        ({"merge": ["absent"]}, "no adapter 'absent'"),
    ],
)
def test_options_that_cannot_be_honoured_stop_the_start(options, message, base, start):
    with pytest.raises(StartupError, match=message):
        start(base, **options)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/app", {"pod/memory.max": GiB, "pod/app/memory.max": "max", "cpu.max": "150 100"}),
        (
            "4:memory:/elsewhere\n2:cpu,cpuacct:/",
            {
                "memory/memory.limit_in_bytes": GiB,
                "cpu/cpu.cfs_quota_us": 50,
                "cpu/cpu.cfs_period_us": 100,
            },
        ),
    ],
)
def test_a_containers_limits_are_found(membership, files, tmp_path, monkeypatch):
    for name, value in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host, "_TORCH_THREADS", 64)
    assert (host.memory_limit(), host.threads()) == (GiB, 1)


@pytest.mark.parametrize(("native", "dtype"), [(True, "torch.bfloat16"), (False, "torch.float32")])
def test_auto_is_bfloat16_only_where_it_is_native(native, dtype, base, start, monkeypatch):
    monkeypatch.setattr(host, "has_native_bfloat16", lambda: native)
    assert str(start(base, dtype="auto").engine.loaded.runner.model.kernels.dtype) == dtype


def test_sizes():
    sizes = {"4GiB": 4 * GiB, "4Gi": 4 * GiB, "1.5 kb": 1500, "0": 0}
    assert {text: parse_size(text) for text in sizes} == sizes
