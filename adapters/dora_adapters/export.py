"""Writes an adapter, merged into its base, as transformers' config and safetensors files."""

import json
import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from dora_adapters.adapter import Adapter
from dora_adapters.blocks import merged_blocks
from dora_adapters.checkpoint import Checkpoint
from dora_adapters.dora import is_finite
from dora_adapters.errors import AdapterError

SHARD_BYTES = 5 * 10**9
FLOATS = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
TYPES = FLOATS | {torch.int64: "I64", torch.int32: "I32", torch.uint8: "U8", torch.bool: "BOOL"}


class Export:
    """The files are written as their contents are computed, so the model is never in memory."""

    def __init__(self, adapter: Adapter, base: Checkpoint, dtype: torch.dtype) -> None:
        if dtype not in FLOATS:
            raise AdapterError(f"a model cannot be written as {dtype}; choose another --dtype")
        for name in sorted(adapter.parameters.keys() - base.shapes.keys()):
            if adapter.parameters[name].any():
                raise AdapterError(
                    f"it adds {name}, and {base.architecture} has no such parameter to merge it "
                    "into; serve it as an adapter, or train it without lora_bias"
                )
        self._adapter, self._base, self._dtype = adapter, base, dtype
        layout = base.layout
        embedding, head = f"{layout.embedding}.weight", f"{layout.head}.weight"
        self.is_tied = layout.tied and all(
            map(torch.equal, self._rounded(embedding, dtype), self._rounded(head, dtype))
        )
        self._outlines: dict[str, Tensor] = {}
        for name, shape in base.shapes.items():
            if name.rpartition(".")[0] in (layout.embedding, layout.head):
                shape = (adapter.vocab_size, *shape[1:])
            if name != head or not self.is_tied:
                # A buffer keeps its type.
                kind = dtype if name in layout.shapes else base.parameter(name).dtype
                self._outlines[name] = torch.empty(shape, dtype=kind, device="meta")
        self.nbytes = sum(outline.nbytes for outline in self._outlines.values())

    def write(self, folder: Path, advance: Callable[[int], object]) -> None:
        """`advance` is told of the bytes as they are written. They add up to `nbytes`."""
        config = deepcopy(self._base.config)
        config.architectures = [self._base.architecture]
        config.get_text_config().vocab_size = self._adapter.vocab_size
        for part in (config, config.get_text_config()):
            part.dtype, part.tie_word_embeddings = self._dtype, self.is_tied
        config.save_pretrained(folder)
        shards = self._shards()
        for file_name, names in shards.items():
            self._write_shard(folder / file_name, names, advance)
        if len(shards) > 1:
            places = {name: file_name for file_name, names in shards.items() for name in names}
            index = {"metadata": {"total_size": self.nbytes}, "weight_map": places}
            (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2))

    def _shards(self) -> dict[str, list[str]]:
        groups: list[list[str]] = []
        used = math.inf
        for name, outline in self._outlines.items():
            if used + outline.nbytes > SHARD_BYTES:
                groups.append([])
                used = 0
            groups[-1].append(name)
            used += outline.nbytes
        if len(groups) == 1:
            return {SAFE_WEIGHTS_NAME: groups[0]}
        return {f"model-{n:05}-of-{len(groups):05}.safetensors": g for n, g in enumerate(groups, 1)}

    def _write_shard(self, path: Path, names: list[str], advance: Callable[[int], object]) -> None:
        """The safetensors library would want all the tensors at once."""
        # The widest types go first, so that every tensor is aligned.
        names = sorted(names, key=lambda name: -self._outlines[name].itemsize)
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        end = 0
        for name in names:
            outline = self._outlines[name]
            span, end = [end, end + outline.nbytes], end + outline.nbytes
            kind = TYPES[outline.dtype]
            header[name] = {"dtype": kind, "shape": outline.shape, "data_offsets": span}
        encoded = json.dumps(header).encode()
        encoded += b" " * (-len(encoded) % 8)
        with path.open("xb") as file:
            file.write(len(encoded).to_bytes(8, "little") + encoded)
            for name in names:
                for block in self._rounded(name, self._outlines[name].dtype):
                    advance(file.write(block.reshape(-1).view(torch.uint8).numpy().data))

    def _rounded(self, name: str, dtype: torch.dtype) -> Iterator[Tensor]:
        for _, block in merged_blocks(self._adapter, self._base, name):
            rounded = block.to(dtype).contiguous()
            if name in self._base.layout.shapes and not is_finite(rounded):
                raise AdapterError(f"{name} overflows {dtype}; choose a wider --dtype")
            yield rounded
