import math
import random

import pytest
import samples
import torch
import torch.nn.functional as F
from slimtorch import group_stats
from slimtorch.ops import stats


def by_pooling(x, window):
    x3 = x.reshape(-1, 1, *(1, 1, *x.shape)[-3:])
    extents = [min(k, n) for k, n in zip((1, 1, *window)[-3:], x3.shape[2:], strict=True)]
    high, low = (s * F.max_pool3d(s * x3, extents, ceil_mode=True) for s in (1, -1))
    mean = F.avg_pool3d(x3, extents, ceil_mode=True)
    return [t.reshape(*x.shape[:-3], *t.shape[-min(3, x.ndim) :]) for t in (low, high, mean)]


def test_values_match_pooling(backend):
    for seed in range(150):
        rng = random.Random(seed)
        x = samples.tensor(rng, backend)
        x.clamp_(-1e4, 1e4) if seed % 2 else x.masked_fill_(x.isfinite() & (x.abs() > 1e4), 0)
        window = samples.window(x, rng)
        low, high, mean = (t.to(x.dtype) for t in by_pooling(x.cpu().double(), window))
        result = [t.cpu() for t in group_stats(x, window)]
        torch.testing.assert_close(result[:2], [low, high], rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(
            result[2], mean, rtol=torch.finfo(x.dtype).eps * 4, atol=2e-4, equal_nan=True
        )


@pytest.mark.parametrize(("channels", "window"), [(3, (2, 3, 4)), (37, (1, 3, 3)), (48, (2, 2, 4))])
def test_the_reference_agrees(backend, channels, window):
    x = torch.randn(2, 5, 7, 9, channels).relu().to(backend)
    x[0, 1, 2, 3, 1] = math.nan
    found = stats.group_stats_op(x, window)
    torch.testing.assert_close(found, stats.reference(x, window), equal_nan=True)
    operands = torch.randn_like(found), x, found, window
    torch.testing.assert_close(
        stats.group_stats_backward(*operands), stats.backward_reference(*operands), equal_nan=True
    )


def test_gradients_match_the_reference(backend):
    for seed in range(100):
        rng = random.Random(seed)
        x = samples.tensor(rng, backend).requires_grad_()
        found = group_stats(x, samples.window(x, rng))
        weights = [torch.randn_like(t) for t in found]
        torch.testing.assert_close(
            torch.autograd.grad(found, x, weights, retain_graph=True),
            torch.autograd.grad(found, x, weights, create_graph=True),
            equal_nan=True,
        )


@pytest.mark.parametrize("window", [(4,), (2, 2), (2, 3, 4)])
def test_gradients_match_pooling(device, window):
    x = torch.randn(2, 5, 7, 9, device=device).contiguous(memory_format=torch.channels_last)
    x.requires_grad_()
    weights = [torch.randn_like(t) for t in by_pooling(x, window)]
    torch.testing.assert_close(
        torch.autograd.grad(group_stats(x, window), x, weights),
        torch.autograd.grad(by_pooling(x, window), x, weights),
    )


def test_ties_share_the_gradient():
    x = torch.tensor([1.0, 3, 3, 2, 5], requires_grad=True)
    group_stats(x, 4).max.sum().backward()
    assert x.grad.tolist() == [0, 0.5, 0.5, 0, 1]


def test_both_infinities_are_not_a_nan(backend):
    low, high, mean = group_stats(torch.tensor([math.inf, -math.inf], device=backend), 2)
    assert (low.item(), high.item()) == (-math.inf, math.inf)
    assert mean.isnan()


@pytest.mark.parametrize(("shape", "pooled"), [((0, 8), (0, 2)), ((3, 0), (3, 0)), ((), ())])
def test_empty_and_scalar(backend, shape, pooled):
    assert group_stats(torch.ones(shape, device=backend), 4).mean.shape == pooled
