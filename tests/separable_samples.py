"""Seeded separable blocks and inputs, and what they must give."""

import copy
import random

import binary_samples
import torch
from slimtorch.nn import FrozenSeparable, SeparableBlock
from slimtorch.ops.layouts import is_planar

# On and just past the edges of vectors, blocks and panels.
CHANNELS = (1, 3, 4, 9, 16, 17, 33, 49, 64, 65, 81, 130)


def case(seed, dtype=torch.float32, channels=CHANNELS):
    """A block in `eval()` and an input for it."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kernel, options, size = binary_samples.window(rng)
    size[1] += rng.choice((0, 0, 0, 23))
    block = SeparableBlock(
        rng.choice(channels), rng.choice(CHANNELS), kernel, **options, bias=rng.random() < 0.5,
        norm=rng.random() < 0.5, depth_multiplier=rng.choice((1, 1, 2, 3)),
    )  # fmt: skip
    x = binary_samples.image(rng, block.in_channels, size, dtype)
    return binary_samples.scramble(block).to(dtype), x


def arguments(block, x):
    """Those of `separable_conv`."""
    frozen = FrozenSeparable(block)
    return x, frozen.depthwise, frozen.pointwise, frozen.bias, frozen._text, is_planar(x)


@torch.no_grad()
def assert_agrees(found, block, x, dtype=None, note=""):
    """With the block in float64, to a few roundings of each channel's largest value."""
    expected = copy.deepcopy(block).cpu().double().eval()(x.cpu().double())
    assert (found.shape, found.dtype) == (expected.shape, dtype or x.dtype), note
    roundings = 4 if found.itemsize == 2 else 32
    largest = expected.abs().amax((-1, -2), keepdim=True).clamp(min=1)
    error = ((found.cpu() - expected).abs() / largest).max()
    assert error <= roundings * torch.finfo(found.dtype).eps, note
