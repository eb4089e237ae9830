"""Counts what the CUDA kernels execute, without a GPU. docs/gpu.md describes the method."""
