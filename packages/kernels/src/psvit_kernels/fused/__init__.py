"""The Triton backend. Only the kernels and their launches import triton, and only on first use."""
