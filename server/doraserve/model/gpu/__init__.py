"""The model's kernels in Triton."""
