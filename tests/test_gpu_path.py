"""The GPU path, as far as it can be checked without a GPU."""

import json
import logging
import os
import subprocess
import sys
from array import array
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from transformers import AutoConfig, AutoModelForCausalLM

from dora_adapters.packed import PackedAdapter
from doraserve.engine import Options
from doraserve.errors import NoRoomError, StartupError
from doraserve.model import warmup
from doraserve.model.graphs import Graphs
from doraserve.model.job import Job, Sampling
from doraserve.model.memory import Usage, share_out
from doraserve.model.runner import Runner
from doraserve.model.served import ServedModel
from doraserve.model.variants import Variants
from doraserve.model.weights import Variant
from doraserve.scheduling.scheduler import Chunk, Limits
from doraserve.sizes import GiB
from tests import oracle
from tests.kernel_checks import make_kernels
from tests.oracle import assert_serves, load_peft, requests_for

pytestmark = pytest.mark.triton
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
KERNELS = {"_shrink", "_expand", "attend", "combine", "rotate_and_store"}
KERNELS |= {"add_norm", "norm_columns", "activate"}


def test_the_engine_matches_peft_through_padded_buffers(base, adapter_dir, start, tmp_path):
    options = {"max_batch_tokens": 48, "max_model_len": 48, "kv_cache_memory": 31_000}
    engine = start(base, adapter_dir=adapter_dir, kernels="triton", max_running=4, **options)
    graphs = engine.engine.loaded.runner.graphs
    captured, replayed = graphs.captures, []
    graphs.replay = lambda bucket, replay=graphs.replay: replayed.append(bucket) or replay(bucket)
    oracles = {
        name: load_peft(base, name and adapter_dir / name) for name in (None, "dora", "wide")
    }
    assert_serves(engine, oracles, requests_for(oracles, lengths=[13], max_tokens=6))
    assert (4, True) in replayed
    assert engine.engine.load.preemptions > 0

    oracles["new"] = load_peft(base, oracle.save_adapter(base, tmp_path / "new", r=5))
    engine.load("new", tmp_path / "new")
    requests = requests_for(["new", None], lengths=[3], max_tokens=3, repetition_penalty=1.3)
    assert_serves(engine, oracles, requests)
    assert graphs.captures == captured

    engine.merge("dora")
    done = assert_serves(engine, oracles, requests_for([None, "dora"], lengths=[3], max_tokens=3))
    assert done[1].mode == "merged"
    assert (1, False) in replayed
    assert engine.engine.load.held_pages == 0


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles(capability):
    command = [sys.executable, "-m", "tests.compile_for_gpus", str(capability), "bfloat16,float16"]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.run(command, env=env, capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    built = [json.loads(line) for line in output.stdout.splitlines()]
    assert {kernel["name"] for kernel in built} == KERNELS
    assert all(kernel["bytes"] and not kernel["atomics"] for kernel in built)
    assert max(kernel["shared"] for kernel in built) <= SHARED_MEMORY[capability]


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_steps_have_no_device_mismatch_and_no_host_sync(family, base_of, monkeypatch):
    """On fake tensors of the "meta" device: a CPU build of torch cannot index "cuda" ones."""
    from triton.runtime.interpreter import InterpretedFunction

    devices = set()

    def launch(self, *arguments, **options):
        devices.update(value.device.type for value in arguments if isinstance(value, torch.Tensor))

    monkeypatch.setattr(InterpretedFunction, "run", launch)
    config = AutoConfig.from_pretrained(base_of(family), pad_token_id=1)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        with pytest.raises(DataDependentOutputException):
            torch.ones(1, device="meta").item()
        with pytest.raises(RuntimeError, match=r"[Dd]evice"):
            torch.ones(2, device="meta") + torch.ones(2)
        with torch.device("meta"):
            plain = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        model = ServedModel(
            plain, make_kernels("triton", "meta", torch.bfloat16), Limits(64, 4), 64
        )
        model.allocate_cache(4)
        runner = Runner(model)
        runner.graphs = Graphs(model)
        packed = PackedAdapter(torch.empty(64, dtype=torch.uint8, device="meta"), [], {})
        adapted = Variant(model.base.weights, model.base.vocab_size, packed)
        jobs = [
            Job(tokens=[1, 2], max_tokens=9, variant=variant, sampling=how, pages=array("q", [0]))
            for variant, how in [(model.base, Sampling()), (adapted, warmup.COSTLIEST)]
        ]
        jobs[1].constraint = SimpleNamespace(allowed=lambda _: b"\x0f")
        runner.launch(warmup.largest_step(runner, adapted, 64))
        first = runner.launch([Chunk(job, 0, 2, range(1), 0) for job in jobs])
        second = runner.launch([Chunk(job, 2, 3, range(0), 1) for job in jobs], first)
    assert runner.graphs.captures == 1
    assert second.tokens[0].device.type == "meta"
    assert devices == {"meta"}


def test_an_8b_model_on_80_gb_can_merge():
    usage = Usage(81559 * 2**20, 22 * GiB, 128 * GiB, merged_copy=13 * GiB, context=16 * GiB)
    budgets = share_out(Options("any"), usage)
    assert budgets.merges == 13 * GiB
    assert budgets.kv >= (0.9 * usage.total - usage.taken) / 2
    assert usage.taken + budgets.kv + budgets.adapters + budgets.merges <= 0.9 * usage.total


def broken(*_):
    raise RuntimeError("it does not build")


@pytest.mark.parametrize("activate", [broken, lambda self, x, *_: x.chunk(2, 1)[0].clone()])
def test_a_kernel_that_fails_or_disagrees_is_never_used(activate, base, start, monkeypatch, caplog):
    from doraserve.model import loading
    from doraserve.model.gpu.kernels import TritonKernels

    monkeypatch.setattr(TritonKernels, "activate", activate)
    monkeypatch.setattr(loading, "_fast_kernels", lambda _, *where: TritonKernels(*where))
    with pytest.raises(StartupError, match="triton kernels cannot serve"):
        start(base, kernels="triton")
    with caplog.at_level(logging.ERROR):
        engine = start(base, kernels="auto")
    assert "plain torch" in caplog.text
    assert engine.engine.loaded.fallback
    assert_serves(engine, {None: load_peft(base)})


@pytest.mark.parametrize("step", ["pack", "merge"])
def test_running_out_of_memory_fails_that_call_alone(step, base, adapter_dir, start, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    engine = start(base, adapter_dir=adapter_dir)
    with monkeypatch.context() as patch, pytest.raises(NoRoomError):
        patch.setattr(Variants, step, exhausted)
        engine.load("new", adapter_dir / "dora")
        engine.merge("new")
    engine.load("new", adapter_dir / "dora")
    assert engine.merge("new").mode == "merged"
    assert_serves(engine, {None: load_peft(base), "new": load_peft(base, adapter_dir / "dora")})


def test_the_gpu_check_runs_on_the_cpu_without_the_web_stack(tmp_path):
    for absent in ("fastapi", "pydantic", "prometheus_client", "platformdirs", "llguidance"):
        (tmp_path / f"{absent}.py").write_text(f"raise ModuleNotFoundError(name={absent!r})")
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-m", "benchmarks.gpu", "--device", "cpu"]
    command += ["--only", "^(?!attention|linear|gpt2|llama.*float16)"]  # Other tests run those.
    output = subprocess.run(command, env=env, capture_output=True, text=True)
    assert output.stdout.endswith("All passed\n"), output.stdout + output.stderr
    assert "ok    PEFT" in output.stdout
