"""Twice the server's capacity, with disconnects, replaces, merges and bad input.

`python -m tests.soak 900` runs it for 15 minutes. test_soak.py runs a short form.
"""

import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp

from tests import models, oracle
from tests.servers import TOKEN, Server, wait_until

RUNNING, QUEUE = 8, 8
FLAGS = ["--max-running", RUNNING, "--max-queue", QUEUE, "--kv-cache-memory", "400KB"]
FLAGS += ["--max-model-len", 256, "--adapter-memory", "200KB", "--log-level", "warning"]
NAMES = ["x", "y", "z"]
BAD = [
    b"{",
    b'{"prompt": []}',
    b'{"prompt": [9999]}',
    b'{"prompt": "x", "adapter": "?"}',
    b"[" * 999,
]


async def generate(session, rng, statuses):
    body = {
        "prompt": [rng.randrange(4)] * rng.randint(1, 100),
        "adapter": rng.choice([None, *NAMES]),
        "max_tokens": rng.randint(1, 100),
        "stream": rng.random() < 0.5,
        "prompt_logprobs": rng.random() < 0.1,
        "top_p": 0.9,
    }
    options = {"data": rng.choice(BAD)} if rng.random() < 0.05 else {"json": body}
    with suppress(TimeoutError):
        async with asyncio.timeout(rng.random() / 5 if rng.random() < 0.15 else None):
            async with session.post("/generate", **options) as response:
                statuses["generate", response.status] += 1
                assert response.status != 200 or b'"error"' not in await response.read()
            await asyncio.sleep(0.1 if response.status == 429 else 0)


async def operate(session, rng, statuses, folders):
    path, source = f"/admin/adapters/{rng.choice(NAMES)}", {"source": str(rng.choice(folders))}
    action, method, route, body = rng.choice(
        [
            *[("load", "PUT", path, source)] * 4,
            ("load", "PUT", path, {"source": str(folders[0].parent)}),
            ("unload", "DELETE", path, None),
            ("merge", "POST", f"{path}/merge", None),
            ("unmerge", "DELETE", f"{path}/merge", None),
        ]
    )
    async with session.request(method, route, json=body) as response:
        statuses[action, response.status] += 1
    await asyncio.sleep(0.05)


def soak(server, folders, seconds):
    """Returns the count of each call's statuses, and the server's memory at ten moments."""
    statuses, memory, deadline = Counter(), [], time.monotonic() + seconds

    async def repeat(seed, work, *arguments):
        rng, headers = random.Random(seed), {"Authorization": f"Bearer {TOKEN}"}
        headers["Content-Type"] = "application/json"
        async with aiohttp.ClientSession(server.url, headers=headers) as session:
            while time.monotonic() < deadline:
                await asyncio.wait_for(work(session, rng, statuses, *arguments), 60)

    async def run():
        async with asyncio.TaskGroup() as group:
            for seed in range(2 * (RUNNING + QUEUE)):
                group.create_task(repeat(seed, generate))
            for seed in range(2):
                group.create_task(repeat(seed, operate, folders))
            for _ in range(10):
                await asyncio.sleep(seconds / 10)
                memory.append(server.memory)

    asyncio.run(run())
    wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
    assert (
        server.metric("vllm:num_requests_waiting") + server.metric("vllm:num_requests_running") == 0
    )
    assert not any(
        entry["in_flight"] for entry in server.admin.get("/admin/adapters").json()["adapters"]
    )
    assert {call for call in statuses if call[1] >= 500} <= {("merge", 507)}, statuses
    assert statuses["generate", 200] and statuses["generate", 429] and statuses["merge", 200]
    assert "Traceback" not in server.log.read_text(), server.log.read_text()
    assert memory[-1] - memory[3] < 16 * 2**20, memory
    return statuses, memory


def run(base, scratch, seconds):
    folders = [
        oracle.save_adapter(base, scratch / f"a{rank}", r=rank, use_dora=rank > 4)
        for rank in range(3, 9)
    ]
    with Server(base, scratch, *FLAGS) as server:
        return soak(server, folders, seconds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        statuses, memory = run(
            models.save_tiny(Path(name, "base"), "llama"), Path(name), int(sys.argv[1])
        )
    print(dict(sorted(statuses.items())), [f"{size / 2**20:.0f} MiB" for size in memory], sep="\n")
