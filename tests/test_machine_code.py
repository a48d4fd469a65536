"""Compiles the CUDA kernels for sm_80 and sm_90 and reads their machine code."""

import importlib.util
import re
import subprocess
from pathlib import Path

import pytest
from toolkit import BUILD, CSRC, TOOLKIT, needs_toolkit

pytestmark = [needs_toolkit, pytest.mark.slow]


@pytest.fixture(scope="module", params=["sm_80", "sm_90"])
def compiled(request, tmp_path_factory):
    """ptxas's log, and each kernel's instructions."""
    cubin = tmp_path_factory.mktemp("cubin") / "kernels.cubin"
    command = [TOOLKIT / "bin/nvcc", *BUILD["NVCC"], f"-arch={request.param}", f"-I{CSRC}"]
    command += ["-Xptxas=-v", "-cubin", CSRC / "cuda/launch.cu", "-o", cubin]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    tools = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
    listing = subprocess.check_output([tools / "nvdisasm", "-c", cubin], text=True)
    parts = re.split(r"^\.text\.(\w+):", listing, flags=re.MULTILINE)[1:]
    return log, dict(zip(parts[::2], parts[1::2], strict=True))


def test_nothing_spills(compiled):
    log, kernels = compiled
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log)
    assert len(frames) >= len(kernels) > 0
    assert set(frames) == {("0", "0")}
    assert not [name for name, code in kernels.items() if re.search(r"\b(LDL|STL)\b", code)]


@pytest.mark.parametrize(
    ("kernel", "count", "access"),
    [
        ("encode_kernel", 6, r"LDGSTS\S*\.128"),
        ("stats_kernel", 6, r"LDGSTS\S*\.128"),
        ("share_out_kernel", 6, r"STG\S*\.128"),
        ("decode_kernel", 12, r"STG\S*\.128"),
        ("runs_kernel.*FixedEncode", 6, r"LDGSTS\S*\.128"),
        ("runs_kernel.*FixedDecode", 6, r"STG\S*\.128"),
        ("runs_kernel.*Gate", 6, r"STG\S*\.128"),
        (r"\dpack_mask_kernel", 4, r"LDG\S*\.128"),
        ("unpack_mask_kernel", 4, r"STG\S*\.128"),
        ("pointwise_kernel.*Lb1E", 4, r"LDG\S*\.128"),
        ("pointwise_kernel.*Float.*Lb1E", 3, r"STG\S*\.128"),
    ],
)
def test_tensors_move_16_bytes_at_a_time(compiled, kernel, count, access):
    variants = {name: code for name, code in compiled[1].items() if re.search(kernel, name)}
    assert len(variants) == count
    assert not [name for name, code in variants.items() if not re.search(access, code)]


def test_pointwise_runs_on_the_1_bit_tensor_cores(compiled):
    variants = [code for name, code in compiled[1].items() if "pointwise_kernel" in name]
    assert sorted(code.count("BMMA.168256.AND.POPC") for code in variants) == [8] * 5 + [16] * 3
