"""What each route, a JSON schema and scraping cost. `python -m benchmarks.interfaces [PAIRS]`."""

import asyncio
import random
import sys
import tempfile
import time
import uuid
from itertools import count, cycle, islice
from pathlib import Path
from statistics import median

from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.adapters import random_tensors, write_adapters
from benchmarks.load import completion, drive, percentile
from doraserve.cli.table import print_table
from tests.models import SMOLLM
from tests.servers import Server

CLIENTS, TOKENS = 8, 64
MESSAGES = [{"role": "user", "content": "List the people in a long novel, as JSON."}]
PERSON = {"properties": {"name": {"type": "string"}, "age": {"type": "integer"}}, "type": "object"}
SCHEMA = {"type": "array", "items": PERSON | {"required": ["name", "age"]}, "minItems": 50}


async def scrape(session):
    """Every 50 ms. It starts half a beat in, as a gateway would on average."""
    for due in count(time.monotonic() + 0.025, 0.05):
        await asyncio.sleep(due - time.monotonic())
        async with session.get("/metrics", raise_for_status=True) as response:
            await response.read()


def compare(run, baseline, pairs):
    """`run`'s median rate, its median share of `baseline`'s, and that share's 95% interval.

    A shared host slows down for seconds at a time. So rounds are short, and each is compared
    with one of the baseline just before or after it.
    """
    rates, shares = [], []
    for _ in range(pairs):
        rate = {each: each().rate for each in random.sample([run, baseline], 2)}
        rates.append(rate[run])
        shares.append(rate[run] / rate[baseline])
    resampled = [median(random.choices(shares, k=pairs)) for _ in range(2000)]
    low, high = percentile(resampled, 0.025), percentile(resampled, 0.975)
    return f"{median(rates):.0f}", f"{median(shares):.1%}", f"{low:.1%} to {high:.1%}"


def main(pairs=100):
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
            adapters = cycle(names)

            def runner(path, body, beside=None):
                field = "adapter" if path == "/generate" else "model"

                def call(name):
                    own = {field: name, "max_tokens": TOKENS, "cache_salt": uuid.uuid4().hex}
                    return path, body | own

                return lambda: drive(
                    server.url, map(call, islice(adapters, CLIENTS)), CLIENTS, beside
                )

            chat = {"messages": MESSAGES, "ignore_eos": True}
            baseline = runner("/generate", plain)
            runs = {
                "/generate, as a control": runner("/generate", plain),
                "/generate, streamed": runner("/generate", plain | {"stream": True}),
                "/v1/completions": runner("/v1/completions", plain),
                "/v1/completions, streamed": runner("/v1/completions", plain | stream),
                "/v1/chat/completions": runner("/v1/chat/completions", chat),
                "/v1/chat/completions, streamed": runner("/v1/chat/completions", chat | stream),
                "JSON schema": runner("/generate", {"prompt": prompt, "json_schema": SCHEMA}),
                "top_p 0.9": runner("/generate", plain | {"top_p": 0.9}),
                "scraped every 50 ms": runner("/generate", plain, scrape),
            }
            rows = [[name, *compare(run, baseline, int(pairs))] for name, run in runs.items()]
    print_table(["interface", "tokens/s", "of /generate", "95% interval"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
