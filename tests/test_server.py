"""The server as a process: starting, secrets, logs, overload, draining and being killed."""

import json
import random
import socket
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import httpx
import openai
import pytest

from doraserve.cli.main import parser
from doraserve.options import Options
from doraserve.places import token_file
from tests import oracle
from tests.servers import Server, wait_until

LONG = {"prompt": "a private prompt", "max_tokens": 1000, "ignore_eos": True}


def test_every_flag_is_a_variable_and_is_documented(monkeypatch):
    variables = {
        "ADAPTER_MEMORY": "1KiB",
        "MERGE": "a, b",
        "SOURCE_ROOT": "/x",
        "PORT": "tcp://a:1",
    }
    for name, value in (variables | {"ACCEPT_OTHER_BASE": "true", "DTYPE": "float16"}).items():
        monkeypatch.setenv(f"DORASERVE_{name}", value)
    given = parser().parse_args(["serve", "m", "--source-root", "/y", "--dtype", "float32"])
    assert (given.adapter_memory, given.merge, given.accept_other_base) == (1024, ["a", "b"], True)
    assert (given.source_root, given.dtype, given.port) == ([Path("/y")], "float32", 8000)
    manual = (Path(__file__).parents[1] / "docs/configuration.md").read_text()
    for name in {*vars(given), *(field.name for field in fields(Options))} - {"run", "model"}:
        assert f"--{name.replace('_', '-')}" in manual


def test_a_start_that_fails_says_why_in_one_line(tmp_path):
    with Server(tmp_path, tmp_path, wait=False) as server:
        assert server.process.wait(120) == 1
    assert server.log.read_text().startswith(f"doraserve: cannot load {tmp_path}")


def test_secrets_logs_overload_and_draining(base, adapter_dir, tmp_path):
    env = {"DORASERVE_ADMIN_TOKEN": None, "DORASERVE_API_KEY": "the-key\n"}
    flags = ["--max-running", 2, "--max-queue", 40, "--served-model-name", "tiny"]
    with Server(base, tmp_path, *flags, env=env) as server:
        path = token_file(server.port)
        token = path.read_text()
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="wrong", max_retries=0)
        with pytest.raises(openai.AuthenticationError):
            client.models.list()
        client.api_key = "the-key"
        server.client.headers["Authorization"] = "Bearer the-key"
        assert server.client.get("/admin/adapters").status_code == 401
        server.admin.headers["Authorization"] = f"Bearer {token}"
        assert server.admin.get("/admin/adapters").json() == {"adapters": []}
        assert server.load("a", adapter_dir / "dora").status_code == 403

        with pytest.raises(openai.RateLimitError) as refusal:
            client.completions.create(model="tiny", prompt="x", n=100, max_tokens=1000)
        assert refusal.value.response.headers["Retry-After"] == "1"
        with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
            head = "POST /generate HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer the-key\r\n"
            kind = "Content-Type: application/json\r\nContent-Length: 1000000000\r\n\r\n"
            connection.sendall((head + kind).encode())
            assert connection.recv(100).startswith(b"HTTP/1.1 413")
        endless = (b" " * 2**20 for _ in range(64))
        headers = {"Content-Type": "application/json", "X-Request-Id": "mine-1"}
        assert server.client.post("/generate", content=endless, headers=headers).status_code == 413

        with ThreadPoolExecutor(8) as pool:
            accepted = [pool.submit(server.generate, **LONG) for _ in range(8)]
            wait_until(lambda: server.metric("vllm:num_requests_waiting") == 6)
            server.process.terminate()
            wait_until(lambda: server.client.get("/ready").status_code == 503)
            assert server.client.get("/health").is_success
            with pytest.raises(openai.InternalServerError, match="shutting down"):
                client.completions.create(model="tiny", prompt="x")
        assert [len(reply.result()["token_ids"]) for reply in accepted] == [1000] * 8
        assert server.process.wait(30) == 0

    text = server.log.read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    assert not any(secret in text for secret in (token, "the-key", "private"))
    assert [line["status"] for line in lines if line.get("request_id") == "mine-1"] == [413]
    assert sum(line.get("completion_tokens") == 1000 for line in lines) == 8


def test_a_drain_that_times_out_ends_its_streams_with_an_error(base, tmp_path):
    with Server(base, tmp_path, "--drain-timeout", 0, "--max-running", 1) as server:
        body = LONG | {"n": 50, "stream": True}
        with server.client.stream("POST", "/v1/completions", json=body) as response:
            server.process.terminate()
            *_, error, done = filter(None, response.iter_lines())
        assert (json.loads(error[6:])["error"]["code"], done) == ("unavailable", "data: [DONE]")


def test_acknowledged_loads_survive_kill_9(base, adapter_dir, tmp_path):
    acknowledged, unsure, rng = {}, {}, random.Random(0)
    kinds = {"dora": 8, "lora": 3, "wide": 40}

    def churn(server):
        with suppress(httpx.TransportError):
            while True:
                name, source = rng.choice("abc"), rng.choice([*kinds, None])
                unsure[name] = kinds.get(source)
                if source:
                    server.load(name, adapter_dir / source).raise_for_status()
                else:
                    server.admin.delete(f"/admin/adapters/{name}")
                acknowledged[name] = unsure.pop(name)

    oracles = {rank: oracle.load_peft(base, adapter_dir / name) for name, rank in kinds.items()}
    for _ in range(4):
        with Server(base, tmp_path, "--source-root", adapter_dir) as server:
            found = {
                e["name"]: e["rank"] for e in server.admin.get("/admin/adapters").json()["adapters"]
            }
            for name in "abc":
                assert found.get(name) in (
                    acknowledged.get(name),
                    unsure.get(name, acknowledged.get(name)),
                )
            for name, rank in found.items():
                reply = server.generate(prompt=[3], adapter=name, max_tokens=3, logprobs=True)
                oracle.assert_matches(oracles[rank], [3], reply["token_ids"], reply["logprobs"])
            acknowledged, unsure = found, {}
            writer = threading.Thread(target=churn, args=[server])
            writer.start()
            time.sleep(rng.uniform(0.3, 0.8))
            server.kill()
            writer.join()
