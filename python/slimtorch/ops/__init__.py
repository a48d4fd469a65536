"""Thin ops over the kernels, each with its fake kernel and its PyTorch reference."""
