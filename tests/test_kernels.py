import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from dora_adapters.operator import Operator
from doraserve.engine import Request
from doraserve.model.kernels import Kernels
from tests import oracle
from tests.kernel_checks import CHECKS, make_kernels

KINDS = [
    *(("numba", dtype) for dtype in ("float32", "bfloat16", "float16")),
    # The interpreter's bfloat16 product is wrong, so that type is only compiled.
    *(pytest.param("triton", dtype, marks=pytest.mark.triton) for dtype in ("float32", "float16")),
]


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
@pytest.mark.parametrize(("name", "dtype"), KINDS)
def test_kernels_match_their_definitions(name, dtype, check):
    check(make_kernels(name, "cpu", getattr(torch, dtype)))


@pytest.mark.parametrize("depth", [50, 33])
def test_packed_weights_read_back_whole_and_give_the_norm_float32_precision(depth):
    torch.manual_seed(0)
    operator = make_kernels("numba", "cpu", torch.bfloat16).operator
    weight, a = torch.randn(70, depth).bfloat16(), torch.randn(5, depth)
    projection, columns = operator.stack([weight], [None], 0), slice(33, 69)
    assert torch.equal(operator.dense(projection, columns), weight[columns])
    expected = weight[columns].float() @ a.T
    torch.testing.assert_close(
        operator.project(a, projection, columns), expected, atol=1e-4, rtol=0
    )


def test_sampling_kernels_match_their_definitions():
    torch.manual_seed(0)
    kernels = make_kernels("numba", "cpu", torch.float32)
    definition = Kernels(Operator(torch.device("cpu"), torch.float32))
    logits = 3 * torch.randn(300, 1001)
    logits[:, 990:] = -torch.inf
    choices = [[0, 0.3, 1, 2], [1, 5, 300, 1001], [0, 0.3, 0.9, 1], [0, 0, 0.05, 1]]
    columns = [torch.tensor(options)[torch.randint(4, (300,))] for options in choices]
    settings = torch.stack([*columns, torch.rand(300)], dim=1)
    tokens = kernels.pick(logits, settings)
    assert torch.equal(tokens, definition.pick(logits, settings))
    assert torch.equal(kernels.pick(logits, None), logits.argmax(1))
    expected = definition.log_probability(logits, tokens)
    torch.testing.assert_close(kernels.log_probability(logits, tokens), expected)
    for poison in (torch.nan, -torch.nan, torch.inf):
        logits[0, 500] = poison
        assert not kernels.log_probability(logits, kernels.pick(logits, settings))[0].isfinite()


@pytest.mark.parametrize("width", [5, 64, 1001])
@pytest.mark.parametrize("name", ["numba", "torch"])
def test_a_mask_keeps_the_tokens_whose_bits_are_set(name, width):
    torch.manual_seed(0)
    logits, allowed = torch.randn(7, width), torch.rand(7, width) < 0.5
    masks = torch.from_numpy(np.packbits(allowed.numpy(), axis=1, bitorder="little"))
    expected = torch.where(allowed, logits, -torch.inf)
    kept = make_kernels(name, "cpu", torch.float32).keep_allowed(logits, masks)
    assert torch.equal(kept, expected)
    assert logits.isfinite().all()


def test_on_the_cpu_a_reply_is_the_same_to_the_bit_whatever_shares_its_batch(
    base, adapter_dir, start
):
    engine = start(base, adapter_dir=adapter_dir, dtype="bfloat16", max_batch_tokens=20)
    request = Request([5] * 60, adapter="dora", temperature=1, seed=3, cache_salt="alone")
    [alone] = engine.generate([request], False)
    crowd = oracle.requests_for([None, *oracle.MIX], max_tokens=40)
    crowd.append(Request([5] * 60, adapter="dora", temperature=1, seed=3))
    assert engine.generate(crowd, False)[-1].tokens == alone.tokens


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="these are x86 features")
@pytest.mark.parametrize("lanes", [16, 8])
def test_other_vector_widths(lanes, tmp_path):
    """AVX-512's tile shape, and a processor without AVX, whichever this one has."""
    script = (
        "import torch; from dora_adapters.cpu import tile;"
        + ("tile.LANES, tile.ROWS, tile.PANEL = 16, 12, 32;" if lanes == 16 else "")
        + "tile.VECTOR = tile.ir.VectorType(tile.F32, tile.LANES);"
        "from tests.kernel_checks import *; kernels = make_kernels('numba', 'cpu', torch.bfloat16);"
        "[check(kernels) for check in CHECKS.values()]; print(kernels.page_size)"
    )
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_ENABLE_AVX": str(int(lanes == 16))}
    output = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert output.stdout == f"{2 * lanes}\n", output.stderr
