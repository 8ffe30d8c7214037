import fcntl
import json
import random
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from doraserve.catalog.store import Record, Store
from doraserve.catalog.version import Summary
from doraserve.engine import Request
from doraserve.errors import StartupError, StoreError, UnknownAdapterError
from tests import oracle
from tests.oracle import assert_serves, load_peft
from tests.servers import wait_until
from tests.store_writer import BASE, content, put


def opened(folder):
    store = Store(folder, "base", BASE)
    store.open(accept_other_base=False)
    return store


def holdings(folder):
    """Each name's content number, once its files are seen to be whole."""
    store = opened(folder)
    assert not store.damaged
    for record in store.records.values():
        assert store.read(record.version.digest) == content(int(record.source))
    return {name: int(record.source) for name, record in store.records.items()}


def test_200_kills_leave_each_name_wholly_old_or_wholly_new(tmp_path):
    folder, journal, rng = tmp_path / "store", tmp_path / "journal", random.Random(0)
    command = [sys.executable, "-m", "tests.store_writer", folder, journal]
    acknowledged, interrupted = {}, 0
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as killer:
        for _ in range(200):
            journal.write_text("")
            print(rng.uniform(0.01, 0.06), file=killer.stdin, flush=True)
            assert killer.stdout.readline() == "killed\n"
            unsure = {}
            for step, name, number in map(str.split, journal.read_text().splitlines()):
                unsure = {name: int(number)} if step == "begin" else {}
                acknowledged |= {} if unsure else {name: int(number)}
            found = dict.fromkeys("abc", 0) | holdings(folder)
            expected = dict.fromkeys("abc", 0) | acknowledged
            assert found in (expected, expected | unsure)
            acknowledged, interrupted = found, interrupted + bool(unsure)
    assert interrupted > 20
    opened(folder).collect()
    assert len(list((folder / "versions").iterdir())) == len(set(holdings(folder).values()))
    assert not (folder / "tmp").exists()


def test_concurrent_writers(tmp_path):
    def write(writer):
        store = opened(tmp_path)
        for number in range(1, 13):
            put(store, "shared", number)
            put(store, f"own{writer}", number)
            store.collect()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert holdings(tmp_path) == dict.fromkeys(["shared", "own0", "own1", "own2", "own3"], 12)


def test_a_write_that_fails_says_so_and_loses_nothing(tmp_path):
    store, limits = opened(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    put(store, "a", 1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(StoreError, match="cannot write the store"):
            put(store, "a", 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert holdings(tmp_path) == {"a": 1}
    assert not (tmp_path / "tmp").exists()


def test_a_version_is_not_removed_while_a_replica_reads_it(tmp_path):
    store = opened(tmp_path)
    put(store, "a", 1)
    [config] = tmp_path.glob("versions/*/adapter_config.json")
    put(store, "a", 0)
    with config.open("rb") as lease:
        fcntl.flock(lease, fcntl.LOCK_SH)
        assert (store.collect(), config.exists()) == (False, True)
    assert (store.collect(), config.exists()) == (True, False)


def test_damage_is_reported_and_mended_by_loading_again(tmp_path):
    put(opened(tmp_path), "a", 1)
    [weights] = tmp_path.glob("versions/*/*.safetensors")
    weights.write_bytes(b"rot")
    with pytest.raises(StoreError, match="damaged"):
        holdings(tmp_path)
    (tmp_path / "names/a.json").write_text("{")
    store = opened(tmp_path)
    store.collect()
    assert (store.damaged, weights.exists()) == ({"a"}, True)
    put(store, "a", 1)
    assert holdings(tmp_path) == {"a": 1}


def test_a_format_1_store_opens(tmp_path):
    """The sample is as the first release wrote it. It must never be regenerated."""
    store = opened(shutil.copytree(Path(__file__).parent / "stores/format-1", tmp_path / "store"))
    digest = store.records["Support-de"].version.digest
    summary = Summary(digest, "dora", 4, ["q_proj"], 1024, ["a warning"])
    assert store.records == {
        "Support-de": Record(summary, "org/repo", pinned=True),
        "from-folder": Record(merged=True),
    }
    assert store.read(digest) == {"adapter_config.json": b"{}", "adapter_model.safetensors": b"x"}


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "store.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(StoreError, match="upgrade doraserve"):
        opened(tmp_path)


def test_a_load_outlives_its_source_and_a_restart_in_another_dtype(
    base, adapter_dir, start, tmp_path
):
    first = start(base, dtype="bfloat16")
    first.load("kept", shutil.copytree(adapter_dir / "dora", tmp_path / "source"), pinned=True)
    first.merge("kept")
    first.close()
    shutil.rmtree(tmp_path / "source")
    second = start(base)
    [entry] = second.adapters()
    assert (entry.mode, entry.pinned, entry.residency) == ("merged", True, "device")
    assert_serves(second, {"kept": load_peft(base, adapter_dir / "dora")})


def test_other_weights_are_refused_until_accepted(base, base_of, adapter_dir, start):
    start(base).load("a", adapter_dir / "dora")
    other = base_of(seed=1)
    with pytest.raises(StartupError, match="--accept-other-base"):
        start(other)
    start(other, accept_other_base=True)
    assert_serves(start(other), {"a": load_peft(other, adapter_dir / "dora")})


def test_a_store_that_cannot_be_written_fails_loads_only(base, adapter_dir, start, tmp_path):
    (tmp_path / "file").touch()
    engine = start(base, adapter_dir=adapter_dir, store_dir=tmp_path / "file/store")
    with pytest.raises(StoreError, match="cannot write the store"):
        engine.load("a", adapter_dir / "dora")
    assert [entry.name for entry in engine.adapters()] == sorted(oracle.MIX)
    assert_serves(engine, {"dora": load_peft(base, adapter_dir / "dora")})


def test_replicas_converge(base, adapter_dir, start, tmp_path):
    one, two = start(base), start(base)

    def served():
        try:
            [done] = two.generate([Request("x", adapter="a", max_tokens=1)], False)
        except UnknownAdapterError:
            return "gone"
        return done.adapter_digest, done.mode

    first = one.load("a", adapter_dir / "dora").digest
    assert served() == (first, "unmerged")
    second = one.load("a", adapter_dir / "lora", pinned=True).digest
    wait_until(lambda: served() == (second, "unmerged") and two.adapters()[0].pinned, 5)
    one.merge("a")
    wait_until(lambda: served() == (second, "merged"), 5)
    one.unload("a")
    wait_until(lambda: served() == "gone", 5)
    wait_until(lambda: not any((tmp_path / "store/versions").iterdir()))
    assert not two.engine.adapters.library.versions
