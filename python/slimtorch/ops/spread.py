"""Each channel's spread: exactly, and from a sample as thresholds in proportion to it."""

import torch
from torch import Tensor

from slimtorch.ops.library import define

SAMPLES = 256


def reference(x: Tensor, scale: float, limit: float) -> Tensor:
    """x: (outer, channels, inner). Returns (2, channels), as the codec takes its thresholds.

    The first row is `scale` times the standard deviation of a fixed sample of each channel, up to
    `limit`, or 0 where that is not finite. The second, for the partial form, is 0.
    """
    positions = x.size(0) * x.size(2)
    places = torch.arange(min(positions, SAMPLES), device=x.device)
    if positions > SAMPLES:
        places = (places << 16 | places * 40503 & 0xFFFF) * positions >> 24
    sample = x[places // x.size(2), :, places % x.size(2)].float()
    thresholds = (sample.std(0, correction=0) * scale).nan_to_num(0, 0).clamp(max=limit)
    return torch.stack([thresholds, torch.zeros_like(thresholds)])


channel_thresholds = define(
    "channel_thresholds(Tensor x, float scale, float limit) -> Tensor",
    reference,
    lambda x, scale, limit: x.new_empty(2, x.size(1), dtype=torch.float32),
)


def _deviations(x: Tensor) -> Tensor:
    """x: (outer, channels, inner). Each channel's standard deviation, or 0 if it is not finite."""
    return x.std((0, 2), correction=0).float().nan_to_num_(0, 0)


channel_deviations = define("channel_deviations(Tensor x) -> Tensor", *[_deviations] * 3)
