"""The device, host and disk tiers."""

import asyncio
import gc
import shutil
import weakref

import psutil
import pytest

from dora_adapters.files import read_folder
from doraserve.engine import Request
from doraserve.errors import NoRoomError, StartupError
from doraserve.places import adapter_cache
from tests import oracle
from tests.oracle import assert_serves, load_peft, requests_for
from tests.servers import wait_until

SIZE = 29_000  # Room for one of the rank-4 adapters below.
NAMES = [f"a{number}" for number in range(6)]


@pytest.fixture(scope="module")
def many(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("many")
    for seed, name in enumerate(NAMES):
        oracle.save_adapter(base, root / name, seed=seed, r=4, use_dora=True)
    return root


def ask(engine, *names):
    for name in names:
        engine.generate([Request("x", adapter=name, max_tokens=1)], False)


def tiers(engine):
    return {entry.name: entry.residency for entry in engine.adapters()}


def test_least_recently_used_go_down_the_tiers_and_come_back(base, many, start):
    engine = start(base, adapter_dir=many, adapter_memory=2 * SIZE, host_adapter_memory=2 * SIZE)
    library = engine.engine.adapters.library
    engine.run(engine.engine.adapters.pin("a0"))
    ask(engine, *NAMES)
    expected = dict(zip(NAMES, ["device", "disk", "disk", "host", "host", "device"], strict=True))
    wait_until(lambda: tiers(engine) == expected)
    assert_serves(engine, {name: load_peft(base, many / name) for name in NAMES})
    assert library.loads == len(NAMES)
    wait_until(lambda: all(tier.used <= tier.budget for tier in library.residency.tiers.values()))
    assert any(adapter_cache().glob("*/*"))
    engine.close()
    assert not any(adapter_cache().glob("*/*"))


@pytest.mark.parametrize("disk", [0, SIZE])
def test_what_no_tier_has_room_for_is_read_again(disk, base, many, start):
    budgets = {"adapter_memory": SIZE, "host_adapter_memory": 0, "disk_adapter_space": disk}
    engine = start(base, adapter_dir=many, **budgets)
    engine.load("stored", oracle.save_adapter(base, many.parent / f"stored{disk}", r=2))
    oracles = {name: load_peft(base, many / name) for name in NAMES[:3]}
    oracles["stored"] = load_peft(base, many.parent / f"stored{disk}")
    for _ in range(2):
        assert_serves(engine, oracles)
    assert engine.engine.adapters.library.loads > 4


def test_many_first_requests_cause_one_load(base, many, start):
    engine = start(base, adapter_dir=many)
    engine.generate(requests_for(["a1"] * 20), False)
    assert engine.engine.adapters.library.loads == 1


def test_a_cold_adapter_does_not_starve_behind_a_hot_one(base, many, start):
    blocking = start(base, adapter_dir=many, adapter_memory=SIZE)
    engine = blocking.engine

    async def hot(length):
        while True:
            await engine.generate(Request("x", adapter="a0", max_tokens=length, ignore_eos=True))

    async def scenario():
        await engine.generate(Request("x", adapter="a0", max_tokens=1))
        clients = [asyncio.create_task(hot(length)) for length in (31, 47, 59, 83)]
        await asyncio.sleep(0.1)
        cold = await asyncio.wait_for(engine.generate(Request("x", adapter="a1")), 60)
        assert all(client.cancel() for client in clients)
        return cold

    assert blocking.run(scenario()).adapter == "a1"


def test_budgets_are_refusals_that_name_their_flag(base, many, adapter_dir, start):
    engine = start(base, adapter_memory=SIZE, merge_memory=1000)
    with pytest.raises(NoRoomError, match="--adapter-memory"):
        engine.load("large", adapter_dir / "dora")
    engine.load("one", many / "a0", pinned=True)
    with pytest.raises(NoRoomError, match="pinned"):
        engine.load("two", many / "a1")
    engine.load("one", many / "a1")
    with pytest.raises(NoRoomError, match="--merge-memory"):
        engine.merge("one")
    assert [(entry.name, entry.mode) for entry in engine.adapters()] == [("one", "unmerged")]
    with pytest.raises(StartupError, match="--merge-memory"):
        start(base, merge=["one"], merge_memory=1000)
    assert start(base, merge=["one"]).adapters()[0].mode == "merged"


def test_a_running_request_keeps_its_version_and_mode(base, many, start, tmp_path):
    blocking = start(base)
    blocking.load("a", shutil.copytree(many / "a0", tmp_path / "a"))
    blocking.merge("a")
    engine, prompt = blocking.engine, [3, 4]

    async def scenario():
        running = await engine.submit(
            Request(prompt, adapter="a", max_tokens=1000, ignore_eos=True)
        )
        buffer = weakref.ref(next(iter(engine.adapters.library.versions.values())).host.buffer)
        await engine.adapters.unload("a")
        return await running.result(), buffer

    done, buffer = blocking.run(scenario())
    assert done.mode == "merged"
    oracle.assert_matches(load_peft(base, many / "a0"), prompt, done.token_ids, done.logprobs)
    wait_until(lambda: buffer() is None)
    assert engine.adapters.library.merges.used == 0


def test_a_thousand_cycles_leave_memory_flat(base, start, tmp_path):
    config = {"r": 256, "use_dora": True, "target_modules": ["up_proj"]}  # 250 KB
    files = dict(read_folder(oracle.save_adapter(base, tmp_path / "a", **config)))
    blocking = start(base)

    async def cycles(numbers):
        for number in numbers:
            own = files | {"generation_config.json": b'{"number": %d}' % number}
            await blocking.engine.adapters.load("a", own)
            await blocking.engine.generate(Request("x", adapter="a", max_tokens=1))
            await blocking.engine.adapters.unload("a")
        gc.collect()
        return psutil.Process().memory_info().rss

    warm = blocking.run(cycles(range(100)))
    assert blocking.run(cycles(range(100, 1100))) - warm < 10 * 2**20
