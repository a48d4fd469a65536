"""Where the sources and the CUDA toolkit are."""

import contextlib
import resource
import runpy
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
CSRC = ROOT / "csrc"
BUILD = runpy.run_path(str(ROOT / "setup.py"))
TOOLKIT = BUILD["find_toolkit"]()

needs_toolkit = pytest.mark.skipif(TOOLKIT is None, reason="no CUDA toolkit")


@contextlib.contextmanager
def memory_cap(nbytes):
    """Allocations fail beyond this many more bytes of addresses."""
    torch.ones(1 << 22).exp_()  # starts the threads of torch, whose stacks count
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (in_use + nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
