"""The CPU's reductions agree with float64."""

import math
import random

import pytest
import torch
from slimtorch.ops import scores, spread
from slimtorch.ops.library import FLOAT_DTYPES

SIDES = (1, 2, 3, 9, 16, 17, 49, 70, 131)


def test_deviations(backend):
    for seed in range(60):
        rng = random.Random(seed)
        shape = rng.choice(SIDES), rng.choice(SIDES), rng.choice((1, 1, 1, *SIDES))
        x = (torch.randn(shape) + rng.choice((0, 50))).to(backend, rng.choice(FLOAT_DTYPES))
        rtol = 1e-6 if backend == "cpu" else max(1e-4, torch.finfo(x.dtype).eps)
        expected = x.double().std((0, 2), correction=0).float()
        torch.testing.assert_close(spread.channel_deviations(x), expected, rtol=rtol, atol=0)


@pytest.mark.parametrize("shape", [(5000, 4, 1), (50, 4, 100)])
def test_deviations_of_odd_channels(backend, shape):
    x = torch.full(shape, 3e4, device=backend)
    x[0, 0, 0], x[7, 1, 0], x[9, 2, 0] = 1e9, math.nan, math.inf
    expected = [x[:, 0].double().std(correction=0).item(), 0, 0, 0]
    assert spread.channel_deviations(x).tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("power", [scores.MAX, 1, 2])
def test_attention_norms(backend, power):
    rng, weights = random.Random(power), []
    for _ in range(60):
        window = rng.choice(((), (1, 1), (3, 3), (4, 4), (7, 5), (2, 3, 3)))
        weight = torch.randn(rng.choice((1, 5, 33)), rng.choice(SIDES), *window)
        weight = weight.to(backend, rng.choice(FLOAT_DTYPES))
        if rng.random() < 0.3:
            weight.view(-1)[rng.randrange(weight.numel())] = rng.choice((math.nan, -math.inf))
        innermost = weight.movedim(1, -1).contiguous().movedim(-1, 1)
        weights.append(rng.choice((weight, innermost, innermost[::2], weight.transpose(0, 1))))
    expected = torch.cat([scores.reference(w.double(), None, power) for w in weights]).float()
    found = scores.attention_norms(weights, power)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0, equal_nan=True)
