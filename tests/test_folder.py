"""`--adapter-dir`, as it changes."""

import shutil
import time

import pytest

from dora_adapters.files import digest, read_folder
from doraserve.catalog import folder as folder_module
from doraserve.catalog import resolver
from doraserve.engine import Request
from doraserve.errors import InvalidAdapterError, UnknownAdapterError
from tests.oracle import assert_serves, load_peft
from tests.servers import wait_until

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "adapters").mkdir()
    return tmp_path / "adapters"


def served(engine, name="a"):
    try:
        return engine.generate([Request("x", adapter=name, max_tokens=1)], False)[0].adapter_digest
    except UnknownAdapterError:
        return "gone"


def test_a_folder_is_followed_from_its_arrival_to_its_removal(base, adapter_dir, root, start):
    engine = start(base, adapter_dir=root)
    old, new = (digest(read_folder(adapter_dir / name)) for name in ("dora", "lora"))
    assert served(engine) == "gone"
    shutil.copytree(adapter_dir / "dora", root / "a")
    assert served(engine) == old
    engine.merge("a")

    # A copy that stalls halfway, on top of the files that were read.
    content = (adapter_dir / "lora" / WEIGHTS).read_bytes()
    shutil.copy(adapter_dir / "lora/adapter_config.json", root / "a")
    (root / "a" / WEIGHTS).write_bytes(content[:1000])
    wait_until(lambda: served(engine) != old or engine.adapters()[0].error)
    assert "truncated" in engine.adapters()[0].error
    assert_serves(engine, {"a": load_peft(base, adapter_dir / "dora")})

    (root / "a" / WEIGHTS).write_bytes(content)
    wait_until(lambda: served(engine) == new and engine.adapters()[0].mode == "merged")
    assert engine.adapters()[0].error is None
    assert_serves(engine, {"a": load_peft(base, adapter_dir / "lora")})

    shutil.rmtree(root / "a")
    wait_until(lambda: not engine.engine.adapters.library.versions)
    assert (served(engine), engine.adapters()) == ("gone", [])


def test_a_new_config_is_not_served_with_the_old_weights(
    base, adapter_dir, root, start, monkeypatch
):
    """While rsync or its like is still writing the weights under another name."""
    monkeypatch.setattr(resolver, "FRESH_SECONDS", 0)
    shutil.copytree(adapter_dir / "dora", root / "a")
    engine = start(base, adapter_dir=root)
    old, config = served(engine), root / "a/adapter_config.json"
    config.write_text(config.read_text().replace('"lora_alpha": 8', '"lora_alpha": 16'))
    with (root / f"a/.{WEIGHTS}.x7Yz").open("wb", buffering=0) as partial:
        for _ in range(int(1.5 * folder_module.SETTLE_SECONDS / 0.1)):
            partial.write(b"more")
            time.sleep(0.1)
            assert served(engine) == old
    wait_until(lambda: served(engine) != old)


def test_a_broken_folder_harms_no_other_and_is_listed(base, adapter_dir, root, start):
    for name in ("good", "broken"):
        shutil.copytree(adapter_dir / "dora", root / name)
    (root / "broken" / WEIGHTS).write_bytes(b"")
    (root / "notes.txt").touch()
    before = sorted(root.rglob("*"))
    engine = start(base, adapter_dir=root)
    broken, good = wait_until(lambda: (entries := engine.adapters())[0].error and entries)
    assert "truncated" in broken.error
    assert (good.error, good.residency, good.origin) == (None, "disk", "folder")
    with pytest.raises(InvalidAdapterError, match="truncated"):
        served(engine, "broken")
    assert served(engine, "good") == digest(read_folder(root / "good"))
    assert sorted(root.rglob("*")) == before
