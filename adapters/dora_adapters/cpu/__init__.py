"""The batched operator on the CPU, and the Numba toolkit that its kernels are written in."""
