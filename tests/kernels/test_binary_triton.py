"""The Triton kernels: on a GPU or in the interpreter, and as machine code for sm_90."""

import random
import re

import binary_samples as samples
import pytest
import slimtorch
import torch
from binary_samples import assert_equal
from conftest import GPU
from slimtorch.kernels.tiles import tile
from slimtorch.nn import BinarySeparableConv2d
from slimtorch.ops import chain, gpu_stages, signs, stages
from slimtorch.ops.library import FLOAT_DTYPES
from triton_code import compile_for_sm90


@pytest.fixture(params=[GPU if torch.cuda.is_available() else "cpu"])
def device(request):
    return request.param


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("channels", [1, 33, 64, 256])
def test_packing(device, dtype, channels):
    x = torch.randn(2, 7, 5, channels)
    x.view(-1)[: len(samples.SPECIAL)] = torch.tensor(samples.SPECIAL)
    x, terms = x.to(device, dtype), torch.rand(2, channels, device=device)
    for arguments in [(x, None, None, False), (x, None, None, True), (x, *terms, True)]:
        assert_equal(signs.with_triton(*arguments), signs.reference(*arguments))


@pytest.mark.parametrize("seed", range(24))
def test_depthwise_stages_match_the_reference(device, seed):
    stage, bits, floats, wanted = samples.stage(seed, True, device)
    if device == "cpu" and wanted.dtype == torch.bfloat16:  # which the interpreter rounds wrongly
        floats, wanted = (
            None if floats is None else floats.half(),
            wanted._replace(dtype=torch.half),
        )
    arguments = stage, bits, floats, wanted
    assert_equal(gpu_stages.run(*arguments), stages.reference(*arguments))


@pytest.mark.parametrize("kernel", [(11, 11), (12, 12)])
def test_the_largest_kernel_and_one_past_it(device, kernel):
    spec = stages.Spec(2, 2, 2, kernel, before=(1, 0))
    weight = torch.tensor([1.0, -1.0], device=device).view(2, 1, 1, 1).expand(2, 1, *kernel)
    x = torch.ones(1, 2, *kernel, device=device)
    found = chain.on_gpu(x, [stages.pack_weight(weight, spec)], spec.text(), 0, True)
    sums = [kernel[1] * (kernel[0] - 1), kernel[1] * kernel[0]]
    assert found.flatten().tolist() == [*sums, *(-s for s in sums)]


def test_a_chain_agrees_with_eval(device):
    blocks = [
        BinarySeparableConv2d(24, 48, 3, 2, 1),
        BinarySeparableConv2d(48, 48, 3, 1, 1),
        BinarySeparableConv2d(48, 64, 3, 1, 1, shortcut=False, depth_multiplier=2),
        BinarySeparableConv2d(64, 33, 3, 2, 1, shortcut=False),
        BinarySeparableConv2d(33, 16, 3, 1, 1),
    ]
    model = samples.scramble(torch.nn.Sequential(*blocks)).to(device)
    [fused] = slimtorch.freeze(model).plan.steps
    x = samples.image(random.Random(0), 24, (9, 7)).to(device)
    assert_equal(chain.on_gpu(x, fused.tensors(), fused.specs, 0, True), model(x))


def variant(pointers, absent, sizes, has_floats=True, **constants):
    """For 256 channels, as the kernels are launched."""
    shape = tile(8, has_floats)
    options = {"num_warps": shape.pop("num_warps"), "enable_fp_fusion": False}
    types = {name: f"*{kind}:16" for name, kind in pointers.items()} | dict.fromkeys(sizes, "i32")
    return types, dict.fromkeys(absent) | {"CHANNELS": 256} | shape | constants, options


def depthwise(*given, stride=1):
    names = ("cuts", "shift", "scale", "slope", "threshold", "floats", "out", "out_bits")
    kinds = {"floats": "fp16", "out": "fp16", "shift": "fp32", "scale": "fp32"}
    pointers = {n: kinds.get(n, "i32") for n in ("bits", "weight", *given)}
    return variant(
        pointers, set(names) - set(given), ("pixels", "height", "width", "out_height", "out_width"),
        "cuts" not in given, IN_CHANNELS=256, KERNEL=(3, 3), STRIDE=(stride, stride), BEFORE=(1, 1),
        DILATION=(1, 1), PLANES=5, IDENTITY="floats" in given and stride == 1,
        ROUNDED="torch.float32",
    )  # fmt: skip


BLOCK = ("shift", "scale", "threshold", "floats", "out", "out_bits")
PACK = {"x": "fp16", "threshold": "fp32", "signs": "i32"}
# A variant, its 16-byte accesses, and the most instructions that it may spend on a value.
MACHINE_CODE = {
    ("signs", "pack_kernel"): [(variant(PACK, ("width", "window"), ["pixels"]), ["LDG"], 10)],
    ("depthwise", "depthwise_kernel"): [
        (depthwise("cuts", "out_bits"), ["LDG", "STG"], 4),
        (depthwise("out"), ["STG"], 24),
        (depthwise(*BLOCK), ["LDG", "STG"], 34),
        (depthwise(*BLOCK, stride=2), ["LDG", "STG"], 56),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize(("module", "kernel"), MACHINE_CODE)
def test_machine_code(module, kernel):
    cases = MACHINE_CODE[module, kernel]
    compiled = compile_for_sm90(f"slimtorch.kernels.{module}", kernel, [c[0] for c in cases])
    for ((_, constants, options), accesses, most), code in zip(cases, compiled, strict=True):
        assert not re.search(r"\b(LDL|STL)\b", code["sass"])
        assert "fma." not in code["ptx"]
        assert all(re.search(rf"{access}\S*\.128", code["sass"]) for access in accesses)
        values = constants["PIXELS"] * constants["WORDS"] / options["num_warps"]
        assert values < code["sass"].count(";") <= most * values
