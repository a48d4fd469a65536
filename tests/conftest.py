import gc
import os

import pytest
import torch
from slimtorch import _C

# test_sanitizers.py reruns tests/ops with a library that takes over CPU tensors.
SANITIZED = os.environ.get("SLIMTORCH_KERNELS")
if SANITIZED:
    torch.ops.load_library(SANITIZED)

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

GPU = pytest.param(
    "cuda",
    marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def _no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(params=["cpu", GPU])
def device(request):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield request.param


@pytest.fixture(params=["sanitized"] if SANITIZED else [*_C.instruction_sets(), GPU])
def backend(request):
    """The device of each set of kernels in turn."""
    best = _C.instruction_set()
    if request.param in _C.instruction_sets():
        _C.use_instruction_set(request.param)
    yield "cuda" if request.param == "cuda" else "cpu"
    _C.use_instruction_set(best)
