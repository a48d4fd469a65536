"""Triton kernels. Only an op that gets a CUDA tensor imports them."""
