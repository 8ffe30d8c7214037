"""DoRA and LoRA adapters: checkpoints, the norm, the batched operator and merging."""
