"""The home of slimtorch's Triton kernels. Activation compression has its kernels in csrc/."""
