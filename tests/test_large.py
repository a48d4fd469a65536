"""Offsets past 2^31 elements."""

import math

import pytest
import slimtorch
import torch
from slimtorch.ops import fields

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("channel_dim", [0, 1])
def test_more_than_two_billion_values(device, channel_dim):
    x = torch.zeros(2**21 + 64, 1024, dtype=torch.bfloat16, device=device)
    tail = torch.randn(128, 1024, device=device).bfloat16()
    x[-128:], x[0] = tail, 3
    packed = slimtorch.pack(x, 0.1, channel_dim=channel_dim)
    highs = slimtorch.group_stats(x, (8, 8)).max
    mask = fields.pack_mask(x, 0, math.nan)
    assert packed.nbytes < x.nbytes / 20
    assert torch.equal(highs[-16:], tail.view(16, 8, 128, 8).amax((1, 3)))

    slimtorch.unpack(packed, out=x.fill_(7))
    assert (x[-128:].float() - tail).abs().max() <= 0.1
    assert (x[0].float() - 3).abs().max() <= 0.1
    assert x[1:-128].view(torch.int64).count_nonzero() == 0
    fields.unpack_mask(x, mask, x.new_tensor([0, 1]), None)
    assert torch.equal(x[-128:] > 0, tail > 0)
