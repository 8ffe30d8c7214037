"""The model's kernels on the CPU."""
