"""Random adapters in PEFT's format, written quickly and by the thousand."""

import json
import os
import time

import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from dora_adapters.files import CONFIG, WEIGHTS
from doraserve.catalog.folder import SETTLE_SECONDS


def random_tensors(model, rank, dora=True, targets="proj"):
    """For each linear layer of `model` whose name ends in `targets`."""
    tensors = {}
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and path.endswith(targets):
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            key, (width, depth) = f"base_model.model.{path}", weight.shape
            tensors[f"{key}.lora_A.weight"] = torch.randn(rank, depth) * depth**-0.5
            tensors[f"{key}.lora_B.weight"] = torch.randn(width, rank) * 0.01
            if dora:
                norm = weight.detach().float().norm(dim=1).cpu()
                tensors[f"{key}.lora_magnitude_vector"] = norm * (1 + 0.01 * torch.randn(width))
    return tensors


def write_adapters(root, names, tensors):
    """They share one file of weights, and differ in alpha, so each is a version of its own."""
    rank = next(len(tensor) for key, tensor in tensors.items() if "lora_A" in key)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "use_dora": any("magnitude" in key for key in tensors),
        "target_modules": sorted({key.split(".lora_")[0].rpartition(".")[2] for key in tensors}),
    }
    for number, name in enumerate(names):
        (root / name).mkdir(parents=True)
        (root / name / CONFIG).write_text(json.dumps(config | {"lora_alpha": rank + number / 1024}))
        if number:
            os.link(root / names[0] / WEIGHTS[0], root / name / WEIGHTS[0])
        else:
            save_file(tensors, root / name / WEIGHTS[0])
    time.sleep(SETTLE_SECONDS)
    return names
