"""Masks, pooling indices and channel thresholds against their references."""

import math

import pytest
import samples
import torch
import torch.nn.functional as F
from slimtorch.ops import fields, spread


@pytest.mark.parametrize("dtype", [*samples.DTYPES, torch.bool])
@pytest.mark.parametrize(("count", "offset"), [(0, 0), (5, 0), (33, 0), (4107, 0), (70001, 1)])
def test_masks(backend, dtype, count, offset):
    x = torch.randn(count + offset).mul(4).round()
    x[::7] = torch.tensor(samples.SPECIALS).repeat(count // 10 + 1)[: len(x[::7])]
    x = x.to(backend, dtype)[offset:]
    for low, high in ((0, math.nan), (-1, 6)):
        mask = fields.pack_mask(x, low, high)
        assert torch.equal(mask.cpu(), fields.pack_mask_reference(x.cpu(), low, high))
        levels = torch.tensor([0, 1.25]).to(dtype)
        for gradient in (None, torch.randn(count + offset).to(backend, dtype)[offset:]):
            passed = levels[1] if gradient is None else gradient.cpu()
            expected = torch.where(((x <= low) | (x >= high)).cpu(), levels[0], passed)
            out, reference = (x.new_empty(count + offset)[offset:] for _ in range(2))
            fields.unpack_mask(out, mask, levels.to(backend), gradient)
            fields.unpack_mask_reference(reference, mask, levels.to(backend), gradient)
            assert torch.equal(out.cpu(), expected)
            assert torch.equal(reference.cpu(), expected)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("window", "stride", "padding", "width"),
    [
        ((1, 3, 3), (1, 2, 2), (0, 1, 1), 4),
        ((1, 2, 2), (1, 2, 2), (0, 0, 0), 3),
        ((3, 2, 5), (2, 1, 3), (1, 1, 2), 5),
        ((4, 17, 19), (4, 17, 19), (0, 0, 0), 11),
    ],
)
def test_indices(backend, channels_last, window, stride, padding, width):
    x = torch.randn(3, 5, 4, 17, 19)
    _, indices = F.max_pool3d(x, window, stride, padding, ceil_mode=True, return_indices=True)
    indices[-1, -1, -1, -1, -1] = 0
    shaped = indices.movedim(1, -1) if channels_last else indices.flatten(0, 1)[..., None]
    shaped, pooling = shaped.contiguous(), (x.shape[2:], window, stride, padding)
    packed = fields.pack_indices(shaped.to(backend), *pooling)
    assert packed.numel() == math.ceil(indices.numel() / 8) * width
    assert torch.equal(packed.cpu(), fields.pack_indices_reference(shaped, *pooling))
    out, reference = torch.empty_like(shaped, device=backend), torch.empty_like(shaped)
    fields.unpack_indices(out, *pooling, packed)
    fields.unpack_indices_reference(reference, *pooling, packed.cpu())
    assert torch.equal(out.cpu(), shaped)
    assert torch.equal(reference, shaped)


@pytest.mark.parametrize("dtype", samples.DTYPES)
@pytest.mark.parametrize("shape", [(5000, 35, 1), (6, 35, 49), (9, 70, 1), (1, 4, 4096)])
def test_channel_thresholds(backend, dtype, shape):
    deviation = torch.rand(shape[1]) + 0.5
    x = (torch.randn(shape) * deviation[:, None] + 5).to(dtype)
    x[:, 0], x[:, 1] = 3, math.inf
    thresholds = spread.channel_thresholds(x.to(backend), 0.5, 0.7).cpu()
    torch.testing.assert_close(thresholds, spread.reference(x, 0.5, 0.7), rtol=1e-4, atol=0)
    assert thresholds[0, :2].tolist() == [0, 0]
    if shape[0] * shape[2] > 256:
        torch.testing.assert_close(thresholds[0, 2:], deviation[2:] * 0.5, rtol=0.2, atol=0)
