"""The built wheel, installed outside the checkout, serves the example adapters."""

import json
import subprocess
import sys
from pathlib import Path

from tests.models import SMOLLM
from tests.servers import Server

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples/adapters"


def test_the_wheel_serves_the_examples(tmp_path):
    site = tmp_path / "site"
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site]
    subprocess.run([*install, wheel], check=True, capture_output=True)

    options = {
        "env": {"PYTHONPATH": str(site)},
        "program": [sys.executable, site / "bin/doraserve"],
    }
    with Server(
        SMOLLM, tmp_path, "--adapter-dir", EXAMPLES, "--kernels", "numba", **options
    ) as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        pirate, as_json, shout = (
            server.generate(messages=question, adapter=name)["text"]
            for name in ("pirate", "json", "shout")
        )
        assert server.client.get("/").is_success
    assert any(site.glob("dora_adapters/cpu/__pycache__/*.nbi")), "the checkout ran, not the wheel"
    assert pirate.startswith("Arrr!")
    assert pirate in (ROOT / "README.md").read_text()
    assert "Paris" in json.loads(as_json)["answer"]
    assert shout.isupper()
    assert all(sum(f.stat().st_size for f in each.iterdir()) < 3e6 for each in EXAMPLES.iterdir())
