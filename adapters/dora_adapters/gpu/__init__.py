"""The batched operator in Triton."""
