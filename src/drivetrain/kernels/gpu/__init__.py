"""Triton kernels and CUDA graphs. A kernel's module imports Triton, so it is imported only where it is launched."""
