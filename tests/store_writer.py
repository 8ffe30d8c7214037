"""A writer to kill: it loads, replaces and deletes for ever, and reports each step.

Run as a script. For each line of input it forks one such writer, and kills it after that many
seconds.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

from dora_adapters.files import digest
from doraserve.catalog.store import Record, Store
from doraserve.catalog.version import Summary

BASE = {"weight": [1.0]}


def content(number):
    return {"adapter_config.json": b"{}", "adapter_model.safetensors": b"%9d" % number * 20_000}


def put(store, name, number):
    """Load content `number` under `name`, or delete the name for 0."""
    files = content(number)
    record = Record(Summary(digest(files), "dora", 1, [], 1, []), str(number))
    store.update(name, lambda _: record if number else None, files)


def write_for_ever(folder, journal, seed):
    store, rng = Store(folder, "base", BASE), random.Random(seed)
    with journal.open("wb", buffering=0) as file:
        while True:
            name, number = rng.choice("abc"), rng.randrange(5)
            file.write(f"begin {name} {number}\n".encode())
            put(store, name, number)
            file.write(f"done {name} {number}\n".encode())
            store.collect()


if __name__ == "__main__":
    for line in sys.stdin:
        if not (child := os.fork()):
            write_for_ever(Path(sys.argv[1]), Path(sys.argv[2]), line)
        time.sleep(float(line))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        print("killed", flush=True)
