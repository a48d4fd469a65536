"""Seeded binary layers and inputs, and what they must give."""

import random

import torch
import torch.nn.functional as F
from slimtorch.nn import BinarySeparableConv2d
from slimtorch.ops import signs, stages
from slimtorch.ops.binary_conv import spec_of
from slimtorch.ops.library import FLOAT_DTYPES

CHANNELS = (1, 2, 7, 16, 31, 32, 33, 48, 64, 65, 96, 128, 160, 288)
SPECIAL = (0.0, -0.0, 1e-45, -1e-45, 6e-8, -6e-8, 1e-39, -1e-39, float("inf"), -float("inf"))
SPECIAL += (float("nan"), -float("nan"), 1.0, -1.0)


def seeds(count, device):
    """Fewer on a GPU, where each new shape compiles its kernels."""
    return range(count // 16 if device == "cuda" else count)


def sign(x):
    return torch.where(x < 0, -1.0, 1.0).double()


def exact(x, weight, bias=None, **options):
    sums = F.conv2d(sign(x.cpu()), sign(weight.cpu()), **options).float()
    return (sums if bias is None else sums + bias.cpu().float().view(-1, 1, 1)).to(x.dtype)


def window(rng):
    """A kernel size, the other arguments of a convolution, and an image size that suits them."""
    if rng.random() < 0.5:
        kernel, stride, padding, dilation = (3, 3), (rng.randint(1, 2),) * 2, (1, 1), (1, 1)
    else:
        kernel, stride, padding, dilation = (
            (rng.randint(low, high), rng.randint(low, high))
            for low, high in ((1, 6), (1, 3), (0, 4), (1, 2))
        )
    size = [
        max(1, d * (k - 1) + 1 - 2 * p) + rng.choice((0, 1, 6, 9))
        for k, p, d in zip(kernel, padding, dilation, strict=True)
    ]
    return kernel, {"stride": stride, "padding": padding, "dilation": dilation}, size


def image(rng, channels, size, dtype=torch.float32):
    x = torch.randn(rng.choice((1, 2, 3, 9)), channels, *size).to(dtype)
    layout = rng.choice(("contiguous", "channels_last", "sliced"))
    if layout == "sliced":
        return F.pad(x, (1, 2))[..., 1:-2]
    return x if layout == "contiguous" else x.contiguous(memory_format=torch.channels_last)


def scramble(model):
    """Gives norms, thresholds and slopes values of both signs, with ties and zeros."""
    with torch.no_grad():
        for name, value in model.state_dict().items():
            if name.endswith(("running_var", "running_spread")):
                value.uniform_(0.5, 9)
            elif value.ndim == 1:
                value.normal_()
                value[torch.rand(len(value)) < 0.2] = 0
    return model.eval()


def block(rng, channels, **options):
    """A block for that many channels, and an image size that suits it."""
    kernel, arguments, size = window(rng)
    options = {
        "shortcut": rng.random() < 0.6,
        "depth_multiplier": rng.choice((1, 1, 2, 3)),
    } | options
    out = rng.choice((channels, channels, 2 * channels, *CHANNELS))
    return scramble(BinarySeparableConv2d(channels, out, kernel, **arguments, **options)), size


def stage(seed, depthwise, device="cpu"):
    """The arguments of `stages.reference`, with any mix of terms and results."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    channels, dtype = (
        rng.choice(CHANNELS[1:] if depthwise else (*CHANNELS[1:], 520)),
        rng.choice(FLOAT_DTYPES),
    )
    kernel, options, size = window(rng)
    has_cuts = rng.random() < 0.3
    has_shortcut = not has_cuts and rng.random() < 0.6
    if depthwise:
        shape, groups = (channels * rng.choice((1, 1, 2, 3)), 1, *kernel), channels
    else:
        shape, groups = (rng.choice((channels, *CHANNELS)), channels, 1, 1), 1
        options = {"stride": 1 if has_shortcut else options["stride"], "padding": 0, "dilation": 1}
    spec = spec_of(shape, **options, groups=groups)
    spec = spec._replace(has_shortcut=has_shortcut, is_inner=depthwise and rng.random() < 0.5)
    made = stages.Stage(spec, None, stages.pack_weight(torch.randn(shape).to(device), spec), None)
    rows = list(torch.randn(rng.randint(0, 3), shape[0]).to(device))
    made = (
        made.with_cuts(lambda sums: stages.finish(sums, rows[:2]) < 0)
        if has_cuts
        else made.with_rows(rows)
    )
    x = torch.randn(rng.randint(1, 2), *size, channels).to(device, dtype)
    threshold = rng.choice((None, torch.randn(shape[0]).to(device).view(torch.int32)))
    wants_bits = has_cuts or rng.random() < 0.7
    wants_floats = not has_cuts and (not wants_bits or rng.random() < 0.7)
    wanted = stages.Wanted(dtype, wants_floats, wants_bits, None if has_cuts else threshold)
    return made, signs.reference(x, None, None, False)[0], x if has_shortcut else None, wanted


def assert_equal(found, expected, note=""):
    torch.testing.assert_close(
        found,
        expected,
        rtol=0,
        atol=0,
        equal_nan=True,
        check_device=False,
        msg=lambda text: f"{note} {text}",
    )
