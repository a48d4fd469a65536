"""The separable Triton kernel: on a GPU or in the interpreter, and as machine code for sm_90."""

import re

import pytest
import torch
from conftest import GPU
from separable_samples import arguments, assert_agrees, case
from slimtorch.kernels.separable import tile
from slimtorch.nn import SeparableBlock
from slimtorch.ops import separable
from triton_code import compile_for_sm90

HAS_GPU = torch.cuda.is_available()
# The interpreter has no bfloat16 arithmetic.
DTYPES = (torch.float32, torch.float16, torch.bfloat16)[: 3 if HAS_GPU else 2]

on_one_device = pytest.mark.parametrize("device", [GPU if HAS_GPU else "cpu"], indirect=True)


def check(block, x, device):
    x, *operands, _ = arguments(block.to(device), x.to(device))
    for planar in (False, True):
        found = separable.with_triton(x, *operands, planar)
        assert found.permute((0, 1, 2, 3) if planar else (0, 2, 3, 1)).is_contiguous()
        assert_agrees(found, block, x)


@on_one_device
@pytest.mark.parametrize("seed", range(4))
def test_random_blocks(device, seed):
    block, x = case(seed, DTYPES[seed % len(DTYPES)], (1, 8, 17))
    check(block, x[:2, ..., :12], device)


@on_one_device
@pytest.mark.parametrize("dtype", DTYPES)
def test_just_past_a_tile_on_each_side(device, dtype):
    block = SeparableBlock(72, 257, 3, 1, 1, dtype=dtype)
    check(block, torch.randn(5, 72, 1, 13, dtype=dtype), device)


@on_one_device
def test_what_it_leaves_to_torch(device):
    check(SeparableBlock(4, 6, 3, groups=2), torch.randn(2, 4, 5, 5), device)
    check(SeparableBlock(4, 6, 3).double(), torch.randn(2, 4, 5, 5).double(), device)


def variant(channels, kind, planar=False):
    shape = tile(channels, channels, 4 if kind == "fp32" else 2, planar)
    options = {name: shape.pop(name) for name in ("num_warps", "num_stages")}
    types = dict.fromkeys(("x", "depthwise", "pointwise", "bias", "out"), f"*{kind}:16")
    types |= dict.fromkeys(("pixels", "height", "width", "out_height", "out_width"), "i32")
    constants = dict.fromkeys(("CHANNELS", "INNER", "OUT_CHANNELS"), channels) | shape
    constants |= dict.fromkeys(("STRIDE", "BEFORE", "DILATION"), (1, 1))
    constants |= {"KERNEL": (3, 3), "PANEL": separable.PANEL, "PLANAR": planar, "PRECISION": None}
    return types, constants, options


@pytest.mark.slow
def test_machine_code():
    variants = [variant(256, "bf16"), variant(64, "fp16", planar=True)]
    compiled = compile_for_sm90("slimtorch.kernels.separable", "separable_kernel", variants)
    for (_, constants, _), code in zip(variants, compiled, strict=True):
        assert not re.search(r"\b(LDL|STL)\b", code["sass"])
        assert "HGMMA" in code["sass"]
        assert code["ptx"].count("bar.sync") <= 12  # no tap passes through shared memory
        if not constants["PLANAR"]:
            assert len(re.findall(r"LDG\S*\.128", code["sass"])) >= 18
            assert re.search(r"STG\S*\.128", code["sass"])
