"""`BinaryBlock` and `BinaryLinear`."""

import random

import binary_samples as samples
import pytest
import slimtorch
import torch
import torch.nn.functional as F
from slimtorch.nn import BinaryBlock, BinaryLinear
from slimtorch.ops.binary_conv import sign


def test_a_block_is_its_formula():
    block, x = samples.scramble(BinaryBlock(6, 6, 3, padding=1, groups=6)), torch.randn(2, 6, 5, 5)
    signs = sign(x - block.threshold.running()[0].view(-1, 1, 1))
    sums = F.conv2d(signs, sign(block.conv.weight), padding=1, groups=6)
    torch.testing.assert_close(block.eval()(x), block.activation(block.norm(sums) + x))


def test_random_blocks_freeze_bit_for_bit(device):
    rng = random.Random(0)
    for _ in range(30):
        before, kernel = rng.choice([2, 31, 32, 66]), rng.choice([1, 1, 3])
        groups = rng.choice([1, 1, before])
        block = BinaryBlock(
            before, groups * rng.choice([1, 2]) if groups > 1 else rng.choice([5, 33, 64]), kernel,
            stride=rng.choice([1, 2]), padding=rng.choice([0, kernel // 2]), groups=groups,
            shortcut=rng.random() < 0.7,
        )  # fmt: skip
        block, x = (
            samples.scramble(block).to(device).eval(),
            torch.randn(2, before, 7, 6).to(device),
        )
        with torch.autocast(device, torch.bfloat16, rng.random() < 0.3):
            assert torch.equal(slimtorch.freeze(block)(x), block(x))


@pytest.mark.parametrize("rows", [(), (0,), (1,), (5,), (2, 3, 4)])
def test_a_linear_layer_treats_each_row_alike(rows, device):
    layer, x = (
        samples.scramble(BinaryLinear(40, 9)).to(device).eval(),
        torch.randn(*rows, 40).to(device),
    )
    expected = layer.block(x.reshape(-1, 40, 1, 1)).reshape(*rows, 9)
    assert torch.equal(layer(x), expected)
    assert torch.equal(slimtorch.freeze(layer)(x), expected)


def test_a_linear_layer_names_a_wrong_width():
    with pytest.raises(RuntimeError, match=r"must end in 40 features, got shape \(2, 20\)"):
        BinaryLinear(40, 9)(torch.zeros(2, 20))
