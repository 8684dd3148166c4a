"""Each operation once, with its reference in torch. `cpu` has fused kernels in C++, and `gpu` has them in Triton."""
