import os
import warnings

import pytest
import torch

from slimtorch import _C

# test_cuda_source.py reruns tests/ops with a library that takes over CPU tensors.
EMULATOR = os.environ.get("SLIMTORCH_EMULATOR")
if EMULATOR:
    with warnings.catch_warnings(action="ignore"):
        torch.ops.load_library(EMULATOR)

GPU = pytest.param(
    "cuda",
    marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", GPU])
def device(request):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield request.param


@pytest.fixture(params=["emulator"] if EMULATOR else [*_C.instruction_sets(), GPU])
def backend(request):
    """The device of each set of kernels in turn."""
    best = _C.instruction_set()
    if request.param in _C.instruction_sets():
        _C.use_instruction_set(request.param)
    yield "cuda" if request.param == "cuda" else "cpu"
    _C.use_instruction_set(best)
