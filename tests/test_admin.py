"""The admin routes, on a real server."""

import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import oracle
from tests.servers import wait_until

PROMPT = list(range(2, 40))
OPEN = {"/generate", "/health", "/ready", "/metrics", "/v1/completions", "/v1/chat/completions"}
OPEN |= {"/v1/models", "/v1/models/{name}", "/"}


def test_an_adapter_from_load_to_unload(server, adapter_dir, tmp_path):
    source, path = shutil.copytree(adapter_dir / "dora", tmp_path / "a"), "/admin/adapters/Life.1"
    created = server.load("Life.1", source)
    entry = created.json()
    assert created.status_code == 201
    assert (entry["kind"], entry["rank"], entry["residency"]) == ("dora", 8, "device")
    assert "gate_proj" in entry["modules"]
    again = server.load("Life.1", source)
    assert (again.status_code, again.json()) == (200, entry)
    assert entry in server.admin.get("/admin/adapters").json()["adapters"]

    assert server.admin.post(f"{path}/merge").json()["mode"] == "merged"
    assert server.generate(prompt="x", adapter="Life.1")["mode"] == "merged"
    assert server.generate(prompt="x", adapter="dora")["mode"] == "unmerged"
    full = server.admin.post("/admin/adapters/lora/merge")
    assert (full.status_code, "--merge-memory" in full.text) == (507, True)

    replaced = server.load("Life.1", adapter_dir / "lora", pinned=True)
    assert (replaced.status_code, replaced.json()["kind"], replaced.json()["pinned"]) == (
        200,
        "lora",
        True,
    )
    wait_until(
        lambda: server.generate(prompt="x", adapter="Life.1", max_tokens=1)["mode"] == "merged"
    )
    assert server.admin.delete(f"{path}/merge").json()["mode"] == "unmerged"
    assert server.admin.delete(f"{path}/pin").json()["pinned"] is False
    assert [server.admin.delete(path).status_code for _ in range(2)] == [204, 404]
    assert (
        server.client.post("/generate", json={"prompt": "x", "adapter": "Life.1"}).status_code
        == 404
    )
    assert (source / "adapter_model.safetensors").exists()


def test_refusals(server, adapter_dir, tmp_path):
    for response, status, words in (
        (server.load("dora", adapter_dir / "lora"), 409, str(adapter_dir / "dora")),
        (server.admin.delete("/admin/adapters/dora"), 409, "--adapter-dir"),
        (server.load("-x", adapter_dir / "lora"), 400, "must match"),
        (server.load("x" * 129, adapter_dir / "lora"), 400, "must match"),
        (server.load("x", tmp_path), 400, "adapter_config.json is missing"),
        (server.load("x", "/etc"), 403, "--source-root"),
        (server.load("x", "http://127.0.0.1:1/a"), 400, "no other URL"),
        (server.admin.post("/admin/adapters/nope/merge"), 404, "no adapter"),
    ):
        assert (response.status_code, words in response.json()["error"]["message"]) == (
            status,
            True,
        )


def test_every_route_is_closed_without_the_token_or_known_to_be_open(server):
    paths = server.client.get("/openapi.json").json()["paths"]
    closed = [(method, path) for path in paths.keys() - OPEN for method in paths[path]]
    assert len(closed) >= 11
    wrong = ["", "Bearer", "Bearer wrong", "Basic test-admin-token", "Bearer é".encode()]
    for (method, path), header in itertools.product(closed, wrong):
        url, headers = path.replace("{name}", "dora"), {"Authorization": header}
        response = server.client.request(method, url, content=b"{broken", headers=headers)
        assert response.status_code == 401, (method, path)


def test_uploads(server, adapter_dir):
    def upload(names, **data):
        files = [
            ("files", (as_name, (adapter_dir / "wide" / n).read_bytes())) for as_name, n in names
        ]
        return server.admin.put("/admin/adapters/up/files", files=files, data=data)

    config, weights = "adapter_config.json", "adapter_model.safetensors"
    folder = [(f"run/{config}", config), (f"run/{weights}", weights), ("run/optimizer.pt", config)]
    created = upload([*folder, (f"run/checkpoint-1/{config}", weights)], pinned="true")
    assert (created.status_code, created.json()["pinned"]) == (201, True)
    assert created.json()["digest"] == server.generate(prompt="x", adapter="wide")["adapter_digest"]
    for names, words in (
        ([(f"../{config}", config), (f"../{weights}", weights)], ".."),
        ([(config, config)], "missing"),
        ([(config, config), (config, config), (weights, weights)], "same name"),
        ([(config, config), (weights, config)], "damaged"),
    ):
        refused = upload(names)
        assert (refused.status_code, words in refused.text) == (400, True)
    assert server.admin.delete("/admin/adapters/up").status_code == 204


def test_vllm_routes(server, adapter_dir):
    def post(action, **body):
        return server.admin.post(f"/v1/{action}_lora_adapter", json={"lora_name": "v", **body})

    assert post("load", lora_path=str(adapter_dir / "dora"), unknown=1).status_code == 200
    assert post("load", lora_path=str(adapter_dir / "lora")).status_code == 400
    assert server.admin.get("/admin/adapters/v").json()["kind"] == "dora"
    assert post("load", lora_path=str(adapter_dir / "lora"), load_inplace=True).status_code == 200
    assert server.admin.get("/admin/adapters/v").json()["kind"] == "lora"
    assert [post("unload", lora_int_id=1).status_code for _ in range(2)] == [200, 404]


@pytest.mark.parametrize("merged", [False, True])
def test_each_reply_matches_its_digest_while_the_name_is_replaced(merged, server, base, tmp_path):
    folders = [
        oracle.save_adapter(base, tmp_path / str(n), seed=50 + n, use_dora=True) for n in range(3)
    ]
    oracles = {server.load("hot", f).json()["digest"]: oracle.load_peft(base, f) for f in folders}
    if merged:
        server.admin.post("/admin/adapters/hot/merge").raise_for_status()
    done = threading.Event()

    def ask():
        body = {"prompt": PROMPT, "adapter": "hot", "max_tokens": 30, "logprobs": True}
        return [server.generate(**body) for _ in iter(done.is_set, True)]

    with ThreadPoolExecutor(4) as pool:
        askers = [pool.submit(ask) for _ in range(4)]
        statuses = {server.load("hot", folders[n % 3]).status_code for n in range(30)}
        done.set()
    server.admin.delete("/admin/adapters/hot")
    replies = [reply for asker in askers for reply in asker.result()]
    assert statuses == {200}
    assert len({reply["adapter_digest"] for reply in replies}) > 1
    for reply in replies:
        expected = oracles[reply["adapter_digest"]]
        oracle.assert_matches(expected, PROMPT, reply["token_ids"], reply["logprobs"])


def test_the_gauges_that_gateways_read(server):
    server.generate(prompt="x", adapter="dora", max_tokens=2)
    server.client.post("/generate", json={"prompt": "x", "adapter": "never-heard-of"})
    samples = server.samples()
    named = {sample.name: sample for sample in samples}
    assert {name for name in named if not name.startswith("doraserve_")} == {
        *("vllm:num_requests_waiting", "vllm:num_requests_running", "vllm:kv_cache_usage_perc"),
        *("vllm:cache_config_info", "vllm:lora_requests_info"),
    }
    assert set(named["vllm:cache_config_info"].labels) == {"block_size", "num_gpu_blocks"}
    [adapters] = [sample for sample in samples if sample.name == "vllm:lora_requests_info"]
    assert "dora" in adapters.labels["running_lora_adapters"].split(",")
    assert int(adapters.labels["max_lora"]) > 1
    assert adapters.value > 1.7e9
    assert server.metric("doraserve_time_to_first_token_seconds_count", adapter="dora") > 0
    assert "never-heard-of" not in repr(samples)
