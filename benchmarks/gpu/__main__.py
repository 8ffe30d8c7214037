"""Checks the GPU path, then times it: `make gpu-check`. It needs no network and no web stack.

Each part runs in a process of its own, since one bad kernel spoils a CUDA context. On a machine
without a GPU, `--device cpu` runs the same parts on tiny models, under Triton's interpreter.
"""

import argparse
import os
import subprocess
import sys
import time
import traceback

# Each part's limit in seconds. Together they stay under 10 minutes.
PARTS = {"kernels": 130, "engine": 150, "speed": 300}


def run_part(name, given):
    from benchmarks.gpu import checks, speed

    failures = 0
    parts = {"kernels": checks.kernels, "engine": checks.engine, "speed": speed.steps}
    for title, step in parts[name](given.device):
        if given.only not in title:
            continue
        started = time.monotonic()
        try:
            outcome = f"ok    {title}: {step() or 'matches'}"
        except Exception:
            failures += 1
            outcome = f"FAIL  {title}\n{traceback.format_exc(limit=-6)}"
        print(f"{outcome} ({time.monotonic() - started:.1f} s)", flush=True)
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", default="", help="run the steps whose titles hold this")
    parser.add_argument("--inline", action="store_true", help="in this process, with no limit")
    given = parser.parse_args()
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    os.environ["TRITON_INTERPRET"] = str(int(given.device == "cpu"))
    failed = []
    for name in given.parts or PARTS:
        flags = [name, "--inline", "--device", given.device, "--only", given.only]
        try:
            if given.inline:
                status = run_part(name, given)
            else:
                print(f"== {name}", flush=True)
                command = [sys.executable, "-m", "benchmarks.gpu", *flags]
                status = subprocess.run(command, timeout=PARTS[name]).returncode
        except subprocess.TimeoutExpired:
            status = 1
            print(f"FAIL  {name} ran past {PARTS[name]} s; run it alone, with --inline")
        failed += [name] if status else []
    if not given.inline:
        print(f"Failed: {', '.join(failed)}" if failed else "All passed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
