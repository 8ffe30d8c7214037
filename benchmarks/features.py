"""Each feature through its interface, at the usual size and at ten times that.

`python -m benchmarks.features`. Each figure is the median of three.
"""

import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download
from obstore.store import S3Store
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.adapters import random_tensors, write_adapters
from benchmarks.load import prompts
from dora_adapters.files import CHAT_TEMPLATE, read_folder
from doraserve.cli.table import print_table
from tests.models import SMOLLM
from tests.remotes import serving_hub, serving_s3
from tests.servers import TOKEN, Server

REPEATS, RANKS = 3, (16, 160)
SOURCES = ("folder", "upload", "s3", "hub")
SENTENCE = "The quick brown fox jumps over the lazy dog."  # Ten tokens.
PLAIN_LOAD = "import sys, transformers as t; t.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
DORASERVE = [sys.executable, "-m", "doraserve"]


def median_ms(work, after=lambda: None):
    times = []
    for turn in range(REPEATS):
        started = time.perf_counter()
        work(turn)
        times.append(time.perf_counter() - started)
        after()
    return f"{1000 * statistics.median(times):.0f}"


def run(*command):
    subprocess.run([str(word) for word in command], check=True, capture_output=True)


def starting(model, scratch):
    servers = []
    start = median_ms(
        lambda _: servers.append(Server(model, scratch, "--dtype", "bfloat16")),
        after=lambda: servers.pop().__exit__(),
    )
    yield "start to /ready", start
    yield (
        "import and from_pretrained",
        median_ms(lambda _: run(sys.executable, "-c", PLAIN_LOAD, model)),
    )
    yield "--help", median_ms(lambda _: run(*DORASERVE, "--help"))


def loading(server, root):
    def load(source, rank, turn):
        name = f"{source}-{rank}-{turn}"
        if source == "upload":
            files = [("files", (path.name, path.read_bytes())) for path in (root / name).iterdir()]
            return server.admin.put(
                f"/admin/adapters/r{rank}/files", files=files
            ).raise_for_status()
        places = {
            "folder": root / name,
            "s3": f"s3://bucket/{name}",
            "hub": f"hf://org/repo/{name}",
        }
        return server.load(f"r{rank}", places[source]).raise_for_status()

    for source in SOURCES:
        times = (median_ms(lambda turn, s=source, r=rank: load(s, r, turn)) for rank in RANKS)
        yield f"load from {source}, rank 16", *times


def tools(server, model, root):
    def merging(rank):
        path = f"/admin/adapters/r{rank}/merge"
        return median_ms(
            lambda _: server.admin.post(path).raise_for_status(), lambda: server.admin.delete(path)
        )

    def command(name, rank):
        def once(turn):
            output = ["--output", root / f"merged-{rank}-{turn}"] * (name == "merge")
            run(*DORASERVE, name, root / f"folder-{rank}-0", "--base", model, *output)

        return median_ms(once)

    yield "merge in the server, rank 16", *map(merging, RANKS)
    for name in ("inspect", "merge"):
        yield f"doraserve {name}, rank 16", *(command(name, rank) for rank in RANKS)
    os.environ.update(DORASERVE_ADMIN_TOKEN=TOKEN, DORASERVE_URL=server.url)
    yield (
        "doraserve adapters list",
        median_ms(lambda _: run(*DORASERVE, "adapters", "list")),
    )


def requests(server):
    salts = map(str, count())

    def sized(size, body, path="/generate"):
        def time_of(size):
            def post(_):
                server.client.post(path, json={"max_tokens": 1} | body(size)).raise_for_status()

            post(0)  # Where the prompt repeats, its tokens are cached from here on.
            return median_ms(post)

        return time_of(size), time_of(10 * size)

    def chat(adapter):
        message = {"role": "user", "content": SENTENCE}
        return lambda size: {"messages": [message] * size, "adapter": adapter}

    def fresh(**more):
        return lambda size: {"prompt": prompts(1, size)[0], "cache_salt": next(salts), **more}

    def top(size):
        return {"prompt": [1], "max_tokens": size, "logprobs": 20, "ignore_eos": True}

    yield "tokenise 500 cached tokens", *sized(50, lambda size: {"prompt": SENTENCE * size})
    yield "chat template, 30 cached messages", *sized(30, chat(None))
    yield "an adapter's own template, the same", *sized(30, chat("templated"))
    yield "prompt of 200 tokens", *sized(200, fresh())
    yield "the same with prompt_logprobs", *sized(200, fresh(prompt_logprobs=True))
    yield "20 tokens with the top 20 logprobs", *sized(20, top, "/v1/completions")


def refusals(server):
    """The server may take 256 MiB more than it has."""
    process = psutil.Process(server.process.pid)
    process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms + 2**28,) * 2)

    def refused(content):
        def post(_):
            headers = {"Content-Type": "application/json"}
            assert server.client.post("/generate", content=content, headers=headers).is_client_error

        return median_ms(post)

    def gigabyte(_):
        head = "POST /generate HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(f"{head}Transfer-Encoding: chunked\r\n\r\n".encode())
            for _ in range(1024):
                connection.sendall(b"100000\r\n" + b" " * 2**20 + b"\r\n")
                with suppress(BlockingIOError):
                    connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
                    break
            assert connection.recv(12) == b"HTTP/1.1 413"

    yield "refuse a body of 1 GiB", median_ms(gigabyte)
    yield "refuse JSON nested a million deep", refused(b"[" * 10**6)
    yield "refuse a million tokens of text", refused(f'{{"prompt": "{SENTENCE * 10**5}"}}')
    yield "refuse a million token ids", refused(f'{{"prompt": {[1] * 10**6}}}')


def write_all(model, root):
    """Each load is of a version that the server has not seen. Returns those for S3 and the Hub."""
    base, remote = AutoModelForCausalLM.from_pretrained(model), {"s3": {}, "hub": {}}
    for rank in RANKS:
        names = [f"{source}-{rank}-{turn}" for source in SOURCES for turn in range(REPEATS)]
        for name in write_adapters(root, names, random_tensors(base, rank)):
            if (files := remote.get(name.partition("-")[0])) is not None:
                files |= {f"{name}/{file}": data for file, data in read_folder(root / name).items()}
    write_adapters(root, ["templated"], random_tensors(base, RANKS[0]))
    template = AutoTokenizer.from_pretrained(model).chat_template
    (root / "templated" / CHAT_TEMPLATE).write_text(template + "{# its own #}")
    return remote


def main():
    model = snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with tempfile.TemporaryDirectory() as folder:
        scratch, root = Path(folder), Path(folder, "adapters")
        rows, remote = list(starting(model, scratch)), write_all(model, root)
        with serving_s3(scratch / "s3.log") as env, serving_hub({"a" * 40: remote["hub"]}) as hub:
            os.environ.update(env)
            for key, data in remote["s3"].items():
                S3Store("bucket").put(key, data)
            env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(scratch / "hub")}
            flags = ["--dtype", "bfloat16", "--kv-cache-memory", "1GiB"]
            with Server(model, scratch, *flags, env=env) as server:
                server.load("templated", root / "templated").raise_for_status()
                rows += [*loading(server, root), *tools(server, model, root)]
                rows += [*requests(server), *refusals(server)]
    print_table(["feature", "ms", "ten times as large"], [[*row, None][:3] for row in rows])


if __name__ == "__main__":
    main()
