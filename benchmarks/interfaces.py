"""What each route, a JSON schema and scraping cost. `python -m benchmarks.interfaces [ROUNDS]`."""

import asyncio
import sys
import tempfile
import uuid
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.adapters import random_tensors, write_adapters
from benchmarks.load import completion, drive, interleaved
from doraserve.cli.table import print_table
from tests.models import SMOLLM
from tests.servers import Server

CLIENTS, TURNS, TOKENS = 8, 6, 64
MESSAGES = [{"role": "user", "content": "List the people in a long novel, as JSON."}]
PERSON = {"properties": {"name": {"type": "string"}, "age": {"type": "integer"}}, "type": "object"}
SCHEMA = {"type": "array", "items": PERSON | {"required": ["name", "age"]}, "minItems": 50}


async def scrape(session):
    while True:
        await asyncio.sleep(0.05)
        async with session.get("/metrics", raise_for_status=True) as response:
            await response.read()


def main(rounds=5):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    tensors = random_tensors(
        AutoModelForCausalLM.from_pretrained(SMOLLM), 4, targets="0.mlp.up_proj"
    )
    plain = {"prompt": prompt, "ignore_eos": True}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    with tempfile.TemporaryDirectory() as scratch:
        names = write_adapters(Path(scratch, "all"), [f"a{n}" for n in range(1000)], tensors)
        flags = ["--adapter-dir", "all", "--dtype", "bfloat16", "--kv-cache-memory", "2GiB"]
        with Server(SMOLLM, Path(scratch), *flags) as server:
            drive(server.url, [completion([1], name, 2) for name in names], 32)
            server.generate(prompt=prompt, json_schema=SCHEMA, max_tokens=1)

            def runner(path, body, beside=None):
                field = "adapter" if path == "/generate" else "model"

                def call(name):
                    own = {field: name, "max_tokens": TOKENS, "cache_salt": uuid.uuid4().hex}
                    return path, body | own

                return lambda: drive(
                    server.url, map(call, names[:CLIENTS] * TURNS), CLIENTS, beside
                )

            chat = {"messages": MESSAGES, "ignore_eos": True}
            runs = {
                "/generate": runner("/generate", plain),
                "/generate, streamed": runner("/generate", plain | {"stream": True}),
                "/v1/completions": runner("/v1/completions", plain),
                "/v1/completions, streamed": runner("/v1/completions", plain | stream),
                "/v1/chat/completions, streamed": runner("/v1/chat/completions", chat | stream),
                "JSON schema": runner("/generate", {"prompt": prompt, "json_schema": SCHEMA}),
                "top_p 0.9": runner("/generate", plain | {"top_p": 0.9}),
                "scraped every 50 ms": runner("/generate", plain, scrape),
            }
            rates = {name: result.rate for name, result in interleaved(runs, int(rounds)).items()}
    rows = [[name, f"{r:.0f}", f"{r / rates['/generate']:.1%}"] for name, r in rates.items()]
    print_table(["interface", "tokens/s", "of /generate"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
