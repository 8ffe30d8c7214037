"""Local folders, and the Hub and S3 as servers on loopback."""

import hashlib
import json
import os
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import httpx
import huggingface_hub.constants
import pytest
from obstore.store import S3Store

from dora_adapters.errors import AdapterError, TooLargeError
from dora_adapters.files import read_folder
from doraserve.catalog.sources import Sources
from doraserve.errors import ForbiddenSourceError, InvalidRequestError, SourceError
from tests.servers import Process, free_port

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


class Hub(BaseHTTPRequestHandler):
    """As much of the Hub's API as one repository needs."""

    def do_GET(self):
        parts = [unquote(part) for part in urlsplit(self.path).path.split("/")[1:]]
        commits, headers = self.server.commits, {}
        match parts:
            case ["api", "models", "org", "repo", "tree", commit, *folder]:
                body = [
                    {
                        "type": "file",
                        "path": path,
                        "size": self.server.size or len(data),
                        "oid": "0",
                    }
                    for path, data in commits[commit].items()
                    if path.rpartition("/")[0] == "/".join(folder)
                ]
            case ["api", "models", "org", "repo"]:
                body = {"id": "org/repo", "sha": "a" * 40}
            case ["api", "models", "org", "repo", "revision", "v2"]:
                body = {"id": "org/repo", "sha": "b" * 40}
            case ["org", "repo", "resolve", commit, *path]:
                body = commits[commit]["/".join(path)]
                headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}
                self.server.fetched.add(path[-1])
            case _:
                return self.send_error(404)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(200)
        for header in {"Content-Length": len(body), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        return self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


def test_the_hub(adapter_dir, tmp_path, monkeypatch):
    dora, lora = (read_folder(adapter_dir / name) for name in ("dora", "lora"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.fetched, hub.size = set(), None
        hub.commits = {
            "a" * 40: {**dora, "optimizer.pt": b"large", "adapter_model.bin": b"the same again"},
            "b" * 40: {**lora, **{f"runs/1/{name}": data for name, data in dora.items()}},
        }
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        constants, url = huggingface_hub.constants, f"http://127.0.0.1:{hub.server_port}"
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
        hub.shutdown()


def test_s3(adapter_dir, tmp_path, monkeypatch):
    port, files = free_port(), read_folder(adapter_dir / "dora")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "ALLOW_HTTP": "true"}
    settings |= {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "REGION": "us-east-1"}
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    fetch = Sources([]).fetch
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    with Process(command, tmp_path / "s3.log") as s3:
        s3.wait_for(lambda: httpx.put(f"http://127.0.0.1:{port}/bucket", timeout=60).is_success)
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
    assert s3.log.read_text().count("optimizer.pt") == 1  # Its upload.
    with pytest.raises(SourceError, match="cannot fetch"):
        fetch("s3://bucket/team a/v1")
