"""Fused CPU kernels in C++, built on first use."""
