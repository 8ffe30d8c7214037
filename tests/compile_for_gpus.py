"""Compiles every Triton kernel, with the arguments that real models give it, for several GPUs.

Run as a script, outside the interpreter. It prints each kernel's shared memory as JSON lines.
"""

import json
import sys
from array import array

import torch
import triton
from triton.backends.compiler import GPUTarget

from dora_adapters.operator import AdapterRows, Projection
from doraserve.model.batch import Batch
from doraserve.model.gpu.kernels import TritonKernels
from doraserve.model.job import Job
from doraserve.model.kernels import AttentionLayer, Norm
from doraserve.model.weights import Variant, Weights
from doraserve.scheduling.scheduler import Chunk, Limits

LAYERS = [
    AttentionLayer(32, 8, 128, 0.1),  # Llama 3.1 8B
    AttentionLayer(16, 8, 256, 0.1, window=4096, soft_cap=50.0),  # Gemma 2 9B
]


class Driver:
    """Stands in for a GPU's driver, as far as compiling needs one."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


def launch_everything(dtype):
    kernels = TritonKernels(torch.device("cpu"), dtype)
    kernels.programs = 100

    def empty(*shape):
        return torch.empty(shape, dtype=dtype)

    for rows, bias in ((1, None), (300, empty(6144))):
        projection = Projection(empty(1), bias, 4096, (0, 4096, 5120, 6144), 0)
        adapters = AdapterRows([], torch.zeros(4, dtype=torch.int64), 1)
        kernels.operator.adapt(empty(rows, 6144), empty(rows, 4096), projection, adapters)
        for layer in LAYERS:
            variant, tile = (
                Variant(Weights([]), 1),
                kernels.query_rows(layer.heads // layer.kv_heads),
            )
            job = Job(tokens=[0] * rows, max_tokens=1, variant=variant, pages=array("q", [0] * 20))
            batch = Batch(kernels.operator, Limits(300, 2), 16, 300, tile)
            batch.fill([Chunk(job, 0, rows, range(0), 0)], variant.weights, {})
            layer.keys = layer.values = empty(16)
            qkv = empty(rows, (layer.heads + 2 * layer.kv_heads) * layer.head_dim)
            rotary = (empty(rows, layer.head_dim),) * 2 if layer is LAYERS[0] else None
            kernels.rotate_and_store(qkv, rotary, layer, batch)
            kernels.attention(qkv, layer, batch)
    for x in (None, empty(1, 4096)):
        kernels.add_norm(x, empty(1, 4096), Norm(empty(4096), 1e-5))
    kernels.norm_columns(empty(1, 6144), 0, 32, Norm(empty(128), 1e-5))
    kernels.add_norm(None, empty(1, 768), Norm(empty(768), 1e-5, bias=empty(768)))
    for activation, is_gated in (("silu", True), ("gelu_tanh", True), ("gelu_tanh", False)):
        kernels.activate(empty(1, 28672), activation, is_gated)


def main(capability, dtype):
    run = triton.JITFunction.run

    def compile_only(self, *arguments, **options):
        built = run(self, *arguments, **options | {"warmup": True})
        facts = {"shared": built.metadata.shared, "atomics": "atom." in built.asm["ptx"]}
        print(json.dumps({"name": built.name, "bytes": len(built.asm["cubin"]), **facts}))

    triton.JITFunction.run = compile_only
    triton.runtime.driver.set_active(Driver(int(capability)))
    for name in dtype.split(","):
        launch_everything(getattr(torch, name))


if __name__ == "__main__":
    main(*sys.argv[1:])
