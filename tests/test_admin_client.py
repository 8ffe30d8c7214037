"""`doraserve adapters`, against a real server."""

import json
import shutil

import pytest

from doraserve.cli.token import VARIABLE, save_token
from doraserve.errors import DoraserveError
from tests.commands import run, spawn
from tests.servers import TOKEN, free_port


@pytest.fixture
def adapters(server, monkeypatch, capsys):
    def adapters(*words):
        capsys.readouterr()
        run("adapters", *words)
        return capsys.readouterr().out

    monkeypatch.setenv("DORASERVE_URL", server.url)
    monkeypatch.setenv(VARIABLE, TOKEN)
    yield adapters
    server.admin.delete("/admin/adapters/mine")


@pytest.mark.parametrize("how", [[], ["--upload"]])
def test_an_adapters_life(adapters, server, adapter_dir, monkeypatch, how):
    monkeypatch.chdir(adapter_dir)
    entry = json.loads(adapters("load", "mine", "dora", "--pinned", "--json", *how))
    assert entry["pinned"]
    assert entry["digest"] == server.admin.get("/admin/adapters/dora").json()["digest"]
    [row] = (line for line in adapters("list").splitlines() if line.startswith("mine"))
    assert row.split()[:3] == ["mine", "dora", "8"]
    assert "device, pinned" in row
    for action, mode in {"merge": "merged", "unmerge": "unmerged"}.items():
        assert mode in adapters(action, "mine").split()
        assert server.generate(prompt="a", adapter="mine", max_tokens=1)["mode"] == mode
    assert "pinned" not in adapters("unpin", "mine")
    assert "pinned" in adapters("pin", "mine")
    entry = json.loads(adapters("load", "mine", "lora", "--no-pinned", "--json", *how))
    assert (entry["kind"], entry["pinned"]) == ("lora", False)
    assert adapters("unload", "mine") == "Unloaded mine\n"
    assert "mine" not in [e["name"] for e in json.loads(adapters("list", "--json"))["adapters"]]


def test_errors_name_their_cause(adapters, server, tmp_path, monkeypatch):
    refused = {
        "there is no adapter": ["merge", "nobody"],
        "comes from --adapter-dir": ["unload", "dora"],
        "name must match": ["unload", "a/b"],
        "cannot upload .* is missing": ["load", "mine", tmp_path, "--upload"],
        "cannot reach": ["list", "--url", f"http://127.0.0.1:{free_port()}"],
        "is not a URL": ["list", "--url", "http://127.0.0.1:port"],
        "is not a URL such as": ["list", "--url", f"localhost:{server.port}"],
    }
    for reason, words in refused.items():
        with pytest.raises(DoraserveError, match=reason):
            adapters(*words)
    for token in ("wrong", "wröng", "two\nlines"):
        monkeypatch.setenv(VARIABLE, token)
        with pytest.raises(DoraserveError, match=VARIABLE) as caught:
            adapters("list")
        assert "lines" not in str(caught.value)


def test_it_finds_the_token_that_a_local_server_made(adapters, server, monkeypatch, tmp_path):
    monkeypatch.delenv(VARIABLE)
    with pytest.raises(DoraserveError, match=f"set {VARIABLE}"):
        adapters("list")
    path = save_token(TOKEN, server.port)
    try:
        assert "dora" in adapters("list")
    finally:
        shutil.move(path, tmp_path)


@pytest.mark.parametrize("words", ["--help", "inspect --help", "merge --help", "adapters list"])
def test_it_starts_without_torch(server, words):
    env = {"DORASERVE_URL": server.url, VARIABLE: TOKEN}
    done = spawn(*words.split(), env=env, python=["-X", "importtime"])
    assert done.returncode == 0
    assert done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "transformers", "numpy", "fastapi", "huggingface_hub"}
