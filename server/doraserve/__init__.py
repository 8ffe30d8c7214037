"""Serve many DoRA and LoRA adapters from one frozen model."""
