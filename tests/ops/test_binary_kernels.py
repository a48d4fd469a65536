"""Each set of binary kernels gives the exact sums, and the reference's bits."""

import itertools
import random

import binary_samples as samples
import pytest
import slimtorch
import torch
from binary_samples import assert_equal, exact
from slimtorch.nn import BinaryBlock, BinarySeparableConv2d
from slimtorch.ops import chain, gpu_stages, layouts, signs, stages
from slimtorch.ops.library import FLOAT_DTYPES


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_special_values_pack_alike(backend, dtype):
    values = torch.tensor(samples.SPECIAL).to(dtype)
    x = values[torch.arange(3 * 45) % len(values)].view(1, 1, 3, 45)
    bits, window = signs.pack_signs(x.to(backend), None, None, True)
    assert_equal(signs.to_bits(bits, 64)[..., :45], x.double() < 0)
    assert_equal(signs.to_bits(window, 64)[..., :45], x.double().abs() <= 1)
    assert not signs.to_bits(bits | window, 64)[..., 45:].any()


def test_the_stored_layout(backend):
    weight = torch.ones(33, 34, 1, 1, device=backend)
    weight[2, 0] = weight[32, 33] = weight[5, 31] = -1
    expected = torch.zeros(2, 33, dtype=torch.int32)
    expected[0, 2], expected[1, 32], expected[0, 5] = 1, 2, -(2**31)
    assert_equal(stages.pack_weight(weight, stages.Spec(34, 33)), expected)
    weight = torch.ones(33, 1, 1, 3, device=backend)
    weight[1, 0, 0, 2] = weight[32, 0, 0, 0] = -1
    packed = stages.pack_weight(weight, stages.Spec(33, 33, 33, (1, 3)))
    assert packed.tolist() == [[0, 1], [0, 0], [2, 0]]
    weight = torch.ones(1, 3, 2, 2, device=backend)
    weight[0, 1, 1, 0] = -1
    assert stages.pack_weight(weight, stages.Spec(3, 1, 1, (2, 2))).tolist() == [[1 << 7]]


def test_random_convolutions(backend):
    for seed in samples.seeds(200, backend):
        rng = random.Random(seed)
        channels, dtype = rng.choice(samples.CHANNELS), rng.choice(FLOAT_DTYPES)
        kernel, options, size = samples.window(rng)
        if seed % 5 < 2:
            groups = options["groups"] = rng.choice((1, 1, 2, 5))
            weight = torch.randn(
                groups * rng.choice((1, 16, 24, 70)), rng.choice((2, 3, 22, 32, 45, 96)), *kernel
            )
            channels = groups * weight.size(1)
        elif seed % 2:
            weight = torch.randn(channels * rng.choice((1, 1, 2, 5)), 1, *kernel)
            options["groups"] = channels
        else:
            weight = torch.randn(rng.choice(samples.CHANNELS), channels, 1, 1)
            options = {"stride": options["stride"]}
        weight = weight.contiguous(memory_format=layouts.layout(rng.random() < 0.5))
        x, bias = samples.image(rng, channels, size, dtype), torch.randn(len(weight))
        operands = [x, weight.to(dtype), bias.to(dtype)][: rng.randint(2, 3)]
        with torch.set_grad_enabled(seed % 3 == 0):
            found = slimtorch.binary_conv2d(*(t.to(backend) for t in operands), **options)
        assert_equal(found, exact(*operands, **options), f"seed {seed}")


@pytest.mark.parametrize("channels", [1, 31, 33, 48, 65])
@pytest.mark.parametrize("stride", [1, 2])
def test_odd_channels_at_width_7(backend, channels, stride):
    x = torch.randn(2, channels, 7, 7, device=backend)
    for shape, options in [
        ((channels, 1, 3, 3), {"groups": channels, "padding": 1}),
        ((channels, channels, 1, 1), {}),
    ]:
        weight = torch.randn(shape, device=backend)
        found = slimtorch.binary_conv2d(x, weight, stride=stride, **options)
        assert_equal(found, exact(x, weight, stride=stride, **options))


@pytest.mark.parametrize("shape", [(65536, 1, 1), (1, 256, 256), (2, 13, 13)])
@pytest.mark.parametrize("value", [1, -1])
def test_all_bits_agreeing_do_not_overflow(backend, shape, value):
    x, groups = torch.ones(1, *shape, device=backend), 1 if shape[1] == 1 else shape[0]
    weight = x.new_full((2, shape[0] // groups, *shape[1:]), value)
    found = slimtorch.binary_conv2d(x, weight, groups=groups)
    assert found.flatten().tolist() == [value * weight[0].numel()] * 2


def test_random_chains_match_the_reference(backend):
    for seed in samples.seeds(60, backend):
        rng = random.Random(seed)
        channels = rng.choice(samples.CHANNELS[:-2])
        first, size = samples.block(rng, channels)
        blocks = [first]
        for _ in range(rng.randint(0, 3)):
            before = blocks[-1].out_channels
            after, stride = rng.choice((before, before, 40)), rng.choice((1, 1, 2))
            blocks.append(
                BinarySeparableConv2d(before, after, 3, stride, 1, shortcut=rng.random() < 0.6)
            )
        frozen = slimtorch.freeze(
            samples.scramble(torch.nn.Sequential(*blocks, torch.nn.Identity()))
        )
        [fused] = frozen.plan.steps
        code = rng.randrange(3)
        x = samples.image(rng, channels, size, FLOAT_DTYPES[code])
        expected = chain.reference(x, fused.tensors(), fused.specs, code, False)
        assert_equal(frozen.to(backend)(x.to(backend)), expected, f"seed {seed}")


def test_pointwise_stages_match_the_reference(device):
    """Under the emulator, this runs the CUDA kernel on both kinds of tensor core."""
    for seed in range(160):
        arguments = samples.stage(seed, False, device)
        assert_equal(gpu_stages.run(*arguments), stages.reference(*arguments), f"seed {seed}")


def test_dense_and_grouped_blocks_match_the_reference(backend):
    for seed in samples.seeds(48, backend):
        rng = random.Random(seed)
        kernel, options, size = samples.window(rng)
        groups, code = rng.choice((1, 1, 3)), rng.randrange(3)
        channels, out = (groups * rng.choice((2, 7, 16, 32, 40)) for _ in range(2))
        if seed % 2:
            block = BinaryBlock(channels, out, kernel if seed % 3 else 1, groups=groups, **options)
        else:
            block = BinarySeparableConv2d(channels, out, kernel, groups=groups, **options)
        frozen = slimtorch.freeze(samples.scramble(block)).to(backend)
        x = samples.image(rng, channels, size, FLOAT_DTYPES[code]).to(backend)
        operands = (x, list(frozen.buffers()), frozen._specs, code, False)
        expected = chain.reference(*operands)
        assert_equal(frozen(x), expected, f"seed {seed}")
        if seed % 2:  # under the emulator, on the CUDA kernel
            assert_equal(chain._run(signs.pack_signs, gpu_stages.run)(*operands), expected)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_signs_unpack_and_layouts_change_exactly(backend, dtype):
    for channels, height in zip(samples.CHANNELS, itertools.cycle((1, 2, 3, 7, 19))):
        x = torch.randn(2, channels, height, 3, device=backend).to(dtype)
        moved = layouts.relayout(x, False)
        assert moved.is_contiguous(memory_format=torch.channels_last)
        assert layouts.relayout(moved, True).is_contiguous()
        assert_equal([moved, layouts.relayout(moved, True)], [x, x])
        assert_equal(layouts.relayout(x[..., 1:], False), x[..., 1:])
        x = moved.permute(0, 2, 3, 1)
        bits, _ = signs.pack_signs(x, None, None, False)
        assert_equal(signs.to_signs(bits, channels, dtype), samples.sign(x).to(dtype))
        assert_equal(signs.where_set(bits, x), x.clamp(max=0))


def test_pointwise_sums_do_not_overflow(device):
    spec = stages.Spec(65536, 2)
    weight = torch.tensor([1.0, -1.0], device=device).view(2, 1, 1, 1).expand(2, 65536, 1, 1)
    stage = stages.Stage(spec, None, stages.pack_weight(weight, spec), None)
    bits = torch.zeros(1, 1, 1, 2048, dtype=torch.int32, device=device)
    sums, _ = gpu_stages.run(stage, bits, None, stages.Wanted(torch.float32, True, False, None))
    assert sums.flatten().tolist() == [65536, -65536]


@pytest.mark.parametrize("batch", [1, 2, 3, 13])
@pytest.mark.parametrize("shortcut", [True, False])
def test_results_do_not_depend_on_the_number_of_threads(batch, shortcut):
    blocks = [(40, 96, 3, 1, 1), (96, 96, 3, 1, 1), (96, 48, 3, 2, 1)]
    model = torch.nn.Sequential(*(BinarySeparableConv2d(*b, shortcut=shortcut) for b in blocks))
    frozen, x = slimtorch.freeze(samples.scramble(model)), torch.randn(batch, 40, 37, 29)
    threads, expected = torch.get_num_threads(), model(x)
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            assert_equal(frozen(x), expected)
    finally:
        torch.set_num_threads(threads)


def test_a_chain_refuses_tensors_that_do_not_fit():
    frozen = slimtorch.freeze(BinarySeparableConv2d(8, 8, 3))
    parts, x = frozen.stages(), torch.randn(1, 8, 5, 5)
    tensors = [tensor for stage in parts for tensor in stage.tensors()]
    specs = "".join(stage.spec.text() for stage in parts)
    for at, tensor in enumerate(tensors):
        with pytest.raises(RuntimeError, match=rf"must have {tensor.numel()} elements, got 0"):
            chain.binary_chain(x, [*tensors[:at], tensor[:0], *tensors[at + 1 :]], specs, 0, False)
    for damaged in ("", specs[:-1], specs[:-4] + ";", specs.replace("8", "x")):
        with pytest.raises(RuntimeError, match="specs must be 17 numbers"):
            chain.binary_chain(x, tensors, damaged, 0, False)
    with pytest.raises(RuntimeError, match="need more than 5 tensors"):
        chain.binary_chain(x, tensors[:-1], specs, 0, False)
    with pytest.raises(RuntimeError, match="a shortcut needs floats of the output's dtype"):
        chain.binary_chain(x.half(), tensors, specs, 0, False)
