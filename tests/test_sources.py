"""Local folders, and the Hub and S3 as servers on loopback."""

import os
import shutil

import huggingface_hub.constants
import pytest
from obstore.store import S3Store

from dora_adapters.errors import AdapterError, TooLargeError
from dora_adapters.files import read_folder
from doraserve.catalog.sources import Sources
from doraserve.errors import ForbiddenSourceError, InvalidRequestError, SourceError
from tests.remotes import serving_hub, serving_s3

WEIGHTS = "adapter_model.safetensors"


def test_nothing_leads_outside_the_roots(adapter_dir, tmp_path):
    root, outside = tmp_path / "root", shutil.copytree(adapter_dir / "dora", tmp_path / "root-not")
    inside = shutil.copytree(outside, root / "inside")
    (root / "link").symlink_to(outside)
    shutil.copytree(outside, root / "file-link")
    (root / "file-link" / WEIGHTS).unlink()
    (root / "file-link" / WEIGHTS).symlink_to(outside / WEIGHTS)
    sources = Sources([root])
    assert sources.fetch(str(inside)) == sources.fetch("inside") == read_folder(outside)
    for source in (outside, root / "../root-not", "../root-not", "link", "file-link"):
        with pytest.raises(ForbiddenSourceError, match=f"--source-root {outside}$"):
            sources.fetch(str(source))
        assert Sources([root, outside]).fetch(str(source)) == read_folder(outside)
    with pytest.raises(ForbiddenSourceError):
        sources.fetch(str(tmp_path / "absent"))
    with pytest.raises(AdapterError, match="No such file"):
        sources.fetch("inside/typo")


def test_the_default_root_is_the_working_folder_unless_that_is_the_top(adapter_dir, monkeypatch):
    monkeypatch.chdir(adapter_dir)
    assert Sources(None).fetch("dora") == read_folder(adapter_dir / "dora")
    monkeypatch.chdir("/")
    with pytest.raises(ForbiddenSourceError):
        Sources(None).fetch(str(adapter_dir / "dora"))


def test_a_named_pipe_is_refused_without_waiting(adapter_dir, tmp_path):
    shutil.copy(adapter_dir / "dora/adapter_config.json", tmp_path)
    os.mkfifo(tmp_path / WEIGHTS)
    with pytest.raises(AdapterError, match="not a regular file"):
        Sources([tmp_path]).fetch(str(tmp_path))


def test_the_hub(adapter_dir, tmp_path, monkeypatch):
    dora, lora = (read_folder(adapter_dir / name) for name in ("dora", "lora"))
    commits = {
        "a" * 40: {**dora, "optimizer.pt": b"large", "adapter_model.bin": b"the same again"},
        "b" * 40: {**lora, **{f"runs/1/{name}": data for name, data in dora.items()}},
    }
    with serving_hub(commits) as hub:
        constants, url = huggingface_hub.constants, hub.url
        for name in ("HUGGINGFACE_CO_URL_TEMPLATE", "ENDPOINT"):
            monkeypatch.setattr(
                constants, name, getattr(constants, name).replace(constants.ENDPOINT, url)
            )
        fetch = Sources([tmp_path]).fetch
        assert fetch("org/repo") == fetch("hf://org/repo@v2/runs/1") == dora
        assert fetch("org/repo@v2") == lora
        assert hub.fetched == set(dora)
        for source in ("org/absent", "org/repo@v3"):
            with pytest.raises(InvalidRequestError, match="no such repository"):
                fetch(source)
        hub.fetched, hub.size = set(), 2**40
        with pytest.raises(TooLargeError):
            fetch("org/repo")
        assert not hub.fetched


def test_s3(adapter_dir, tmp_path, monkeypatch):
    files = read_folder(adapter_dir / "dora")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    fetch = Sources([]).fetch
    with serving_s3(tmp_path / "s3.log") as settings:
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        for name, content in {
            **files,
            "optimizer.pt": b"x",
            f"checkpoint-1/{WEIGHTS}": b"x",
        }.items():
            S3Store("bucket").put(f"team a/v1/{name}", content)
        assert fetch("s3://bucket/team a/v1") == fetch("s3://bucket/team a/v1/") == files
        for source in ("s3://bucket/team", "s3://absent/v1"):
            with pytest.raises(InvalidRequestError, match="holds nothing"):
                fetch(source)
    assert (tmp_path / "s3.log").read_text().count("optimizer.pt") == 1  # Its upload.
    with pytest.raises(SourceError, match="cannot fetch"):
        fetch("s3://bucket/team a/v1")
