"""Seeded inputs that reach every form, edge and layout of the codec."""

import math
import random

import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SPECIALS = [0.0, -0.0, math.inf, -math.inf, math.nan, 65504.0, -65504.0, 1e-41, 6e-8, 3e38]


def bits(x):
    return x.cpu().view({4: torch.int32, 2: torch.int16}[x.element_size()])


def assert_same_bits(actual, expected):
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    wrong = (bits(actual) != bits(expected)).nonzero()
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(f"{len(wrong)} differ, first at {at}: {actual[at]} != {expected[at]}")


def assert_within(restored, x, threshold):
    restored, x = restored.cpu(), x.cpu()
    odd = ~x.isfinite()
    assert_same_bits(restored[odd], x[odd])
    error = (restored.double() - x.double()).abs().masked_fill(odd, 0)
    wrong = (~(error <= threshold)).nonzero()
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(f"{x[at]} came back as {restored[at]} at {at}")


def values(shape, dtype, rng):
    """Noise, ramps, plateaus, spikes, zeros and special values, in proportions that vary."""
    count = math.prod(shape)
    x = torch.randn(count) * rng.choice([0.02, 0.3, 1, 1, 20])
    if rng.random() < 0.3:
        x = x.cumsum(0) / 8
    if rng.random() < 0.3:
        x = x * (torch.rand(count) < 0.03) * 10 + 1
    x += rng.choice([0, 0, 0, 3, -100])
    if rng.random() < 0.4:
        x = x.relu()
    if rng.random() < 0.3 and count:
        x[torch.randint(count, (8,))] = torch.tensor(rng.choices(SPECIALS, k=8))
    return x.view(shape).to(dtype)


def laid_out(x, rng, device):
    """`x` on the device, its dimensions in some order in memory, at some offset in a buffer."""
    order = list(range(x.ndim))
    kind = rng.random()
    if kind < 0.4 and x.ndim > 2:
        order.append(order.pop(1))
    elif kind < 0.55:
        rng.shuffle(order)
    offset = rng.choice([0, 0, 0, 1, 4])
    buffer = torch.empty(x.numel() + offset, dtype=x.dtype, device=device)
    moved = buffer[offset:].view([x.size(d) for d in order])
    return moved.permute([order.index(d) for d in range(x.ndim)]).copy_(x)


def tensor(rng, device):
    shape = rng.choice(
        [
            (2, 32, 8, 8), (3, 48, 7, 7), (2, 16, 14, 14), (1, 33, 5, 13), (70, 40, 1, 1),
            (9, 24, 2, 2), (2, 3, 33, 17), (2, 8, 3, 6, 8), (2, 65, 40), (3, 5, 192), (129, 33),
            (4096,), (2049,), (63,), (1,), (1, 1, 9, 130),
        ]
    )  # fmt: skip
    return laid_out(values(shape, rng.choice(DTYPES), rng), rng, device)


def window(x, rng):
    options = [(2,), (7,), (64,), (16,), (2, 2), (4, 4), (8, 1), (3, 5), (2, 2, 2), (4, 1, 4)]
    return rng.choice([w for w in options if len(w) <= x.ndim])


def case(seed, device):
    """A tensor, a threshold and options for `pack`."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    x = tensor(rng, device)
    threshold = rng.choice([0, 1e-5, 0.003, 0.05, 0.2, 0.5, 0.5, 0.5, 2, 30])
    options = {"seed": rng.getrandbits(62), "graded": rng.random() < 0.7}
    if rng.random() < 0.4:
        options["group"] = window(x, rng)
    if rng.random() < 0.4:
        options["difference"] = rng.choice(["max-min", "max-mean", "mean-min"])
        options["representative"] = rng.choice(["mean", "max", "min"])
    if x.ndim > 1 and len(options.get("group", ())) < x.ndim - 1 and rng.random() < 0.5:
        threshold = threshold * torch.rand(x.size(1)).mul(4).round() / 2
    if rng.random() < 0.35:
        options["partial_threshold"] = threshold * rng.choice([2, 8, 1000])
        options["keep"] = rng.choice(["both", "max", "min"])
    return x, threshold, options


def per_value(threshold, x):
    if isinstance(threshold, torch.Tensor):
        return threshold.double().view(-1, *[1] * (x.ndim - 2))
    return threshold
