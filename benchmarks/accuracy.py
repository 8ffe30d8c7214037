"""Errors in log-probability against PEFT in float32. `python -m benchmarks.accuracy`."""

import tempfile
from pathlib import Path

import torch

from doraserve.cli.table import print_table
from doraserve.engine import BlockingEngine, Options
from tests import oracle
from tests.models import SMOLLM

EXAMPLES = Path(__file__).parents[1] / "examples/adapters"


def main():
    names, rows = [None, "pirate", "json", "shout"], []
    exact, rounded = (
        {name: oracle.load_peft(SMOLLM, name and EXAMPLES / name, dtype) for name in names}
        for dtype in (torch.float32, torch.bfloat16)
    )
    for dtype, merge in (("float32", []), ("bfloat16", []), ("bfloat16", ["pirate"])):
        requests = oracle.requests_for(merge or names, (5, 20, 40), 5000, max_tokens=32)
        with tempfile.TemporaryDirectory() as store:
            where = {"adapter_dir": EXAMPLES, "store_dir": Path(store)}
            with BlockingEngine(Options(SMOLLM, dtype=dtype, merge=merge, **where)) as engine:
                ours, theirs = oracle.mean_errors(engine, requests, exact, rounded)
        rows.append([dtype, "merged" if merge else "unmerged", f"{ours:.2g}", f"{theirs:.2g}"])
    print_table(["dtype", "mode", "mean error", "PEFT's in bfloat16"], rows)


if __name__ == "__main__":
    main()
